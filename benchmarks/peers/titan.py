"""torchtitan 0.2.2's own Trainer on the rows of `data.jsonl`.

python titan.py torchtitan FOLDER SETTINGS_JSON. It writes FOLDER/metrics.jsonl.
"""

import dataclasses
import itertools
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore


def allow_cpu() -> None:
    """Replace the parts of torchtitan that need an accelerator. Its training step is unchanged."""
    sys.modules["torchtitan.models.moe.kernels"] = mock.Mock()  # It imports Triton.
    with mock.patch("torch._utils._get_available_device_type", lambda: "cpu"):
        from torchtitan.components import metrics
        from torchtitan.distributed import utils

    no_memory = metrics.DeviceMemStats(0, 0, 0, 0, 0, 0)
    metrics.build_device_memory_monitor = lambda: SimpleNamespace(
        device_name="CPU", get_peak_stats=lambda: no_memory, reset_peak_stats=lambda: None
    )
    utils.set_pg_timeouts = lambda **_: None


def build(model: dict, job: dict, input_ids: torch.Tensor):
    """`model` is a Hugging Face config, and `job` has torchtitan's dotted keys."""
    os.environ["LOCAL_RANK"] = "0"
    if not torch.cuda.is_available():
        allow_cpu()
    from torchtitan.config import JobConfig
    from torchtitan.models import llama3
    from torchtitan.protocols.train_spec import register_train_spec
    from torchtitan.train import Trainer

    config = JobConfig()
    for key, value in (job | {"model.name": "benchmark", "model.flavor": "benchmark"}).items():
        *sections, name = key.split(".")
        section = config
        for part in sections:
            section = getattr(section, part)
        if not hasattr(section, name):
            raise KeyError(f"torchtitan has no key {key}")
        setattr(section, name, value)

    size = llama3.TransformerModelArgs(
        dim=model["hidden_size"],
        n_layers=model["num_hidden_layers"],
        n_heads=model["num_attention_heads"],
        n_kv_heads=model["num_key_value_heads"],
        vocab_size=model["vocab_size"],
        rope_theta=model["rope_theta"],
        multiple_of=model["intermediate_size"],  # It rounds 8/3 of the width up to this.
    )
    labels = torch.nn.functional.pad(input_ids[:, 1:], (0, 1), value=-100)
    rows = config.training.local_batch_size
    batches = list(zip(input_ids.split(rows), labels.split(rows), strict=True))
    loader = (({"input": inputs}, targets) for inputs, targets in itertools.cycle(batches))
    spec = dataclasses.replace(
        llama3.get_train_spec(),
        model_args={"benchmark": size},
        build_dataloader_fn=lambda **_: loader,
        build_tokenizer_fn=None,
        state_dict_adapter=None,
    )
    with mock.patch.dict("torchtitan.protocols.train_spec._extra_train_specs"):
        register_train_spec("benchmark", spec)
        return Trainer(config)


def main(folder: str, settings: dict) -> None:
    gpu = torch.cuda.is_available()
    backend, store = ("nccl", dist.HashStore()) if gpu else ("fake", FakeStore())
    dist.init_process_group(backend, store=store, rank=0, world_size=1)
    rows = [json.loads(line)["input_ids"] for line in Path("data.jsonl").read_text().splitlines()]
    job = settings["job"] | {"job.dump_folder": folder}
    trainer, start = build(settings["model"], job, torch.tensor(rows)), time.perf_counter()

    def log(metrics: dict, step: int) -> None:
        record = {
            "step": step,
            "loss": metrics["loss_metrics/global_avg_loss"],
            "tokens": metrics["n_tokens_seen"],
            "elapsed": time.perf_counter() - start,  # Reading the loss waited for the GPU.
            "memory_gib": torch.cuda.max_memory_allocated() / 2**30,
        }
        with Path(folder, "metrics.jsonl").open("a") as file:
            print(json.dumps(record), file=file)

    trainer.metrics_processor.logger = SimpleNamespace(log=log)
    trainer.train()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[2], json.loads(sys.argv[3]))
