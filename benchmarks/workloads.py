"""The workloads that are timed.

A titanlite job sets only the keys that define the work, and leaves the rest to titanlite. A peer is
given its fastest settings.
"""

import json
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import inputs

from titanlite.config.schema import PROJECTIONS
from titanlite.models.sizes import SIZES

SMOL = "HuggingFaceTB/SmolLM2-135M"
FLOAT8 = {"model.converters": ["float8"]}
BFLOAT16 = {"training.mixed_precision_param": "bfloat16"}
SPEED = {"checkpoint.enable": False, "training.dataset": "data.jsonl", **BFLOAT16}
FIRST_RATE = 2e-3
MAX_EXTRA_RATES = 4  # How many more learning rates the search may try for each optimizer.
TINY = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 192,
    "vocab_size": 512,
}
NARROW = {
    "hidden_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 384,
}
QWEN3 = SIZES["qwen3"]["8B"]
QWEN2_5 = SIZES["llama3"]["8B"] | {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "intermediate_size": 18944,
    "vocab_size": 152064,
    "rope_scaling": None,
}
MISTRAL = SIZES["llama3"]["8B"] | {
    "model_type": "mistral",
    "vocab_size": 32000,
    "sliding_window": 4096,
    "rope_scaling": None,
}
CONFIGS = {
    "qwen3.json": QWEN3,
    "qwen3-0.6b.json": SIZES["qwen3"]["0.6B"],
    "qwen2.5.json": QWEN2_5,
    "mistral.json": MISTRAL,
}


@dataclass(frozen=True)
class Run:
    label: str
    settings: dict
    """For titanlite, the job's keys, as `section.key`. For a peer, its script's settings."""
    tool: str = "titanlite"


@dataclass(frozen=True)
class Workload:
    title: str
    figure: str
    """The measurement that the runs are compared by."""
    runs: list[Run]
    prepare: Callable[[Path], None] = lambda folder: None
    gpu: bool = True
    more: Callable[[dict], Iterator[Run]] = lambda results: iter(())
    """Gives further runs, each chosen from the results so far."""


def _steps(args: Namespace) -> int:
    return 10 if args.small else 25


def _sized(args: Namespace, config: dict) -> dict:
    return config | TINY if args.small else config


def _lora_job(args: Namespace, seq_len: int = 8192) -> dict:
    """Workload A's job. A step has 16,384 tokens, or one sequence if that is longer."""
    return SPEED | {
        "training.seq_len": seq_len // 32 if args.small else seq_len,
        "training.global_batch_size": max(1, 16384 // seq_len),
        "training.steps": _steps(args),
        "lora.rank": 64,
    }


def _lora_inputs(args: Namespace, folder: Path) -> None:
    length, vocabulary = (16, 512) if args.small else (512, MISTRAL["vocab_size"])
    count, mixed = 32 * _steps(args), [length * eighths // 8 for eighths in (2, 5, 11, 14)]
    inputs.random_tokens(folder / "data.jsonl", [length] * count, vocabulary)
    inputs.random_tokens(folder / "mixed.jsonl", mixed * (count // len(mixed)), vocabulary)
    for name, config in CONFIGS.items():
        (folder / name).write_text(json.dumps(_sized(args, config)))


def _unsloth(args: Namespace, label: str, **settings) -> Run:
    """Unsloth starts only on a GPU. On a CPU, plain TRL rehearses the rest of its script."""
    tool = "unsloth" if args.gpu else "trl"
    return Run(label, {"rank": 64, "learning_rate": 2e-4, "bf16": True, **settings}, tool)


def lora(args: Namespace) -> Workload:
    def prepare(folder: Path) -> None:
        _lora_inputs(args, folder)
        inputs.model_without_weights(folder, _sized(args, QWEN3), "bytes")

    job = _lora_job(args) | {"model.pretrained": "model"}
    best = {
        "max_length": 512,
        "per_device_train_batch_size": 16,
        "gradient_accumulation_steps": 2,
        "optim": "adamw_torch_fused",
        "logging_nan_inf_filter": False,  # It waits for the GPU after every micro-batch.
    }
    runs = [
        Run("titanlite", job),
        Run("titanlite, float8", job | FLOAT8),
        Run("titanlite, 24 GiB", job | {"job.memory_gib": 24}),
        _unsloth(args, "Unsloth, no checkpointing", recompute=False, **best),
        _unsloth(args, "Unsloth, its checkpointing", **best),
    ]
    title = "A: LoRA rank 64 on Qwen3-8B, bfloat16, steps of 32 examples of 512 tokens"
    return Workload(title, "tokens_per_second", runs, prepare)


def lora_on_dolly(args: Namespace) -> Workload:
    def prepare(folder: Path) -> None:
        tokenizer = args.tokenizer or (f"{SMOL}-Instruct" if args.small else "Qwen/Qwen3-8B")
        inputs.model_without_weights(folder, _sized(args, QWEN3), tokenizer)
        inputs.conversations(folder, args.dolly, *((96, 160) if args.small else (2048, 1400)))

    job = SPEED | {"model.pretrained": "model", "lora.rank": 64}
    shorter = {"training.seq_len": 512} if args.small else {}
    runs = [Run("titanlite", job | shorter), _unsloth(args, "Unsloth", max_length=2048)]
    title = "A's model on 1,400 Dolly examples, loss on answers, each tool's default batches"
    title += ", with a tokenizer other than its own" if args.tokenizer else ""
    return Workload(title, "tokens_per_second", runs, prepare)


def first_step(args: Namespace) -> Workload:
    job = _lora_job(args) | {"model.flavor": "qwen3.json"} | {"training.steps": 1}
    runs = [Run("cold", job), Run("warm", job)]  # A workload's runs share one new compile cache.
    title = "The first step of A, by the state of the compile cache"
    return Workload(title, "first_step_seconds", runs, partial(_lora_inputs, args))


def shapes(args: Namespace) -> Workload:
    job = _lora_job(args) | {"model.flavor": "qwen3.json"}
    extras = {"lora.dropout": 0.05, "lora.targets": [*PROJECTIONS, "embed_tokens"]}
    runs = [
        Run("as A", job),
        Run("examples of mixed lengths", job | {"training.dataset": "mixed.jsonl"}),
        Run("Qwen3-0.6B", job | {"model.flavor": "qwen3-0.6b.json"}),
        Run("sequences of 2,048", job | _lora_job(args, 2048)),
        Run("sequences of 32,768", job | _lora_job(args, 32768)),
        Run("dropout, and the embedding as a target", job | extras),
        Run("Qwen2.5-7B", job | {"model.flavor": "qwen2.5.json"}),
        Run("Mistral-7B", job | {"model.flavor": "mistral.json"}),
    ]
    return Workload("A in other shapes", "tokens_per_second", runs, partial(_lora_inputs, args))


def pretraining(args: Namespace) -> Workload:
    model = _sized(args, SIZES["llama3"]["8B"] | {"num_hidden_layers": 8})
    seq_len, steps = 64 if args.small else 8192, _steps(args)
    work = {"training.seq_len": seq_len, "training.global_batch_size": 4, "training.steps": steps}
    job = SPEED | work | {"model.name": "llama3", "model.flavor": "8B", "model.config": model}
    best = work | {
        "training.local_batch_size": 1,
        "compile.enable": args.gpu,
        "activation_checkpoint.mode": "none",
        "metrics.log_freq": 5,
        "optimizer.lr": 3e-4,
        "lr_scheduler.warmup_steps": 1,
    }
    float8 = {
        "model.converters": ["quantize.linear.float8"],
        "quantize.linear.float8.filter_fqns": ["output"],
        "quantize.linear.float8.emulate": not args.gpu,
    }
    runs = [
        Run("titanlite", job),
        Run("titanlite, float8", job | FLOAT8),
        Run("torchtitan", {"model": model, "job": best}, "torchtitan"),
        Run("torchtitan, float8", {"model": model, "job": best | float8}, "torchtitan"),
    ]

    def prepare(folder: Path) -> None:
        inputs.random_tokens(folder / "data.jsonl", [seq_len] * 4 * steps, model["vocab_size"])

    title = "B: pretraining Llama 3 8B cut to 8 layers, bfloat16, steps of 4 sequences of 8,192"
    return Workload(title, "tokens_per_second", runs, prepare)


def laptop(args: Namespace, work: str, examples: int = 96) -> Workload:
    """TRL is at its fastest: one example at a time, so no padding, and no recomputation."""
    count = 24 if work == "pairs" else examples
    count, held_out = (4, 2) if args.small else (count, 24)

    def prepare(folder: Path) -> None:
        inputs.pretrained_model(folder, f"{SMOL}-Instruct")
        if work == "pairs":
            inputs.short_pairs(folder, args.pairs, count)
        else:
            inputs.short_answers(folder, args.dolly, count, held_out, labels=work == "labels")

    rate = 5e-5 if work == "pairs" else 2e-4
    job = {
        "model.pretrained": "model",
        "training.dataset": "data.jsonl",
        "training.global_batch_size": 2,  # Of 2,048 tokens: about as many examples as TRL's step.
        "lora.rank": 16,
        "optimizer.lr": rate,
    }
    best = {
        "rank": 16,
        "bf16": False,
        "learning_rate": rate,
        "recompute": False,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 8 if work == "pairs" else 16,
    }
    runs = [Run("titanlite", job), Run("TRL, best", best, "trl")]
    what = {
        "answers": "Dolly examples",
        "labels": "Dolly instructions and their categories, after one system prompt",
        "pairs": "preference pairs, with DPO",
    }
    title = f"C, {work}: LoRA rank 16 on SmolLM2-135M-Instruct, float32, {count} {what[work]}"
    return Workload(title, "command_seconds", runs, prepare, gpu=False)


def precision(args: Namespace) -> Workload:
    job = {
        "model.pretrained": "model",
        "checkpoint.enable": False,
        "training.dataset": args.text,
        "training.seq_len": 64 if args.small else 256,
        "training.global_batch_size": 1,
        "training.steps": 2 if args.small else 48,
        "optimizer.lr": 1e-4,  # At the default rate, bfloat16 rounds so short a run's gain away.
        "validation.holdout": 0.1,
        "validation.steps": 1 if args.small else 12,
        "validation.freq": 1000,
    }
    runs = [
        Run("float32", job | {"training.mixed_precision_param": "float32"}),
        Run("bfloat16", job | BFLOAT16),
        Run("float8", job | BFLOAT16 | FLOAT8),
    ]
    prepare = partial(inputs.pretrained_model, name=SMOL)
    title = "Precision: SmolLM2-135M, fully fine-tuned on text"
    return Workload(title, "validation_loss", runs, prepare, gpu=False)


def muon(args: Namespace, gpu: bool) -> Workload:
    """How soon Muon reaches the loss at which AdamW ends.

    The learning rate decays to zero, so the middle of a long run says little about a short run.
    Muon therefore gets whole runs with fewer steps.
    """
    job = {"checkpoint.enable": False, "validation.freq": 10**6}
    if gpu and not args.small:
        steps = 1000
        job |= {"model.flavor": "s", "model.config": {"vocab_size": 49152}}
        job |= {"model.hf_assets_path": SMOL, "training.dataset": args.corpus}
        job |= {"training.global_batch_size": 32, "validation.steps": 20}
        from_hub = args.corpus == "c4"  # Holding out 1% of a stream would read 100 times as much.
        job |= {"validation.dataset": "c4_validation"} if from_hub else {"validation.holdout": 0.02}
    else:
        steps = 5 if args.small else 300
        job |= {"model.flavor": "debugmodel", "model.config": NARROW, "training.dataset": args.text}
        job |= {"training.seq_len": 128, "training.global_batch_size": 2 if args.small else 24}
        job |= {"validation.holdout": 0.05, "validation.steps": 1 if args.small else 8}

    def run(name: str, rate: float, share: float) -> Run:
        length = round(steps * share)
        keys = {"optimizer.name": name, "optimizer.lr": rate}
        keys["lr_scheduler.warmup_steps"] = length // 8  # A short warm-up would hurt AdamW most.
        return Run(f"{name}, {rate:g}, {length} steps", job | keys | {"training.steps": length})

    def tuning(results: dict) -> Iterator[Run]:
        """Halve or double each rate until both its neighbours are worse; then vary Muon's steps."""
        for name, share in shares.items():
            for _ in range(MAX_EXTRA_RATES):
                best, tried = _best_rate(results, name), _losses_by_rate(results, name)
                if untried := [rate for rate in (best / 2, best * 2) if rate not in tried]:
                    yield run(name, untried[0], share)
        best = _best_rate(results, "Muon")
        for share in (0.4,) if muon_and_adamw(results)[0] else (0.7, 0.85, 1):
            yield run("Muon", best, share)
            if muon_and_adamw(results)[0]:
                return

    shares = {"AdamW": 1, "Muon": 0.55}
    runs = [run(name, FIRST_RATE * k, share) for name, share in shares.items() for k in (1, 2)]
    title = f"Muon against AdamW: {'size s' if gpu else '4 layers, 128 wide, on bytes'}"
    return Workload(title, "training_seconds", runs, gpu=gpu, more=tuning)


def _best_rate(results: dict, name: str) -> float:
    losses = _losses_by_rate(results, name)
    return min(losses, key=losses.get, default=FIRST_RATE)


def _losses_by_rate(results: dict, name: str) -> dict[float, float]:
    runs = with_optimizer(results, name)
    return {run["settings"]["optimizer.lr"]: run["validation_loss"] for run in runs}


def with_optimizer(results: dict, name: str) -> list[dict]:
    return [run for label, run in results.items() if label.startswith(name)]


def muon_and_adamw(results: dict) -> tuple[dict | None, dict | None]:
    """The quickest Muon run that ends as low as AdamW's best run, and that run."""
    adamws, muons = with_optimizer(results, "AdamW"), with_optimizer(results, "Muon")
    adamw = min(adamws, key=lambda run: run["validation_loss"], default=None)
    as_low = [run for run in muons if adamw and run["validation_loss"] <= adamw["validation_loss"]]
    return min(as_low, key=lambda run: run["training_seconds"], default=None), adamw


WORKLOADS = {
    "a": lora,
    "a-dolly": lora_on_dolly,
    "b": pretraining,
    "c": partial(laptop, work="answers"),
    "c-labels": partial(laptop, work="labels"),
    "c-pairs": partial(laptop, work="pairs"),
    "muon-cpu": partial(muon, gpu=False),
    "muon-gpu": partial(muon, gpu=True),
    "first-step": first_step,
    "precision": precision,
    "shapes": shapes,
}
