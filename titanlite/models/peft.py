"""PEFT's folder format: its names and config, and reading an adapter to continue from.

Checking an adapter needs no torch, so that `preview` and `prepare` start quickly.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from titanlite.config.defaults import ADAPTER_CONFIG, PLAIN_LORA_ONLY, trained_tokens
from titanlite.config.schema import Job
from titanlite.errors import JobError
from titanlite.files import read_json
from titanlite.models.architecture import EMBEDDING, HEAD, SCORE, Architecture
from titanlite.models.parameters import (
    TOKEN_UPDATES,
    adaptable_modules,
    ends_with,
    is_target,
    token_update_scale,
)
from titanlite.models.weight import Weight

if TYPE_CHECKING:
    from collections.abc import Callable

    from torch import Tensor

    from titanlite.models.shard import Shard

WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."
SCORE_KEY = f"{PREFIX}{SCORE}.weight"


def _base_copies(model: Architecture) -> dict[str, str]:
    """PEFT stores the base's embedding and head too, if they have an adapter or were resized."""
    return {
        f"{PREFIX}{model.checkpoint_name(table)}{wrapper}.weight": table
        for table in (EMBEDDING, HEAD)
        for wrapper in ("", ".base_layer", ".token_adapter.base_layer")
    }


def peft_key(model: Architecture, name: str) -> str:
    """PEFT's name for one of our trained parameters."""
    module, _, kind = name.rpartition(".")
    theirs = PREFIX + model.checkpoint_name(module)
    if kind == TOKEN_UPDATES:  # Despite its name, PEFT's holds whole vectors and not their change.
        return f"{theirs}.token_adapter.trainable_tokens_delta"
    if module == EMBEDDING:
        return f"{theirs}.{kind.replace('lora_', 'lora_embedding_')}"
    return SCORE_KEY if module == SCORE else f"{theirs}.{kind}.weight"


def peft_config(job: Job, model: Architecture, table: dict[str, Weight]) -> dict[str, Any]:
    base = job.model.pretrained
    if base and Path(base).is_dir():
        base = str(Path(base).resolve())
    assert job.lora.alpha and job.lora.targets
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.score_labels else "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": job.model.revision,
        "r": job.lora.rank,
        "lora_alpha": int(job.lora.alpha) if job.lora.alpha % 1 == 0 else job.lora.alpha,
        "lora_dropout": job.lora.dropout,
        "target_modules": _target_modules(model, job.lora.targets),
        "bias": "none",
        "inference_mode": True,
    }
    if model.TRANSPOSED_PROJECTIONS:
        config["fan_in_fan_out"] = True
    if model.score_labels:
        config["modules_to_save"] = [SCORE]
    if updated := [name for name in (EMBEDDING, HEAD) if f"{name}.{TOKEN_UPDATES}" in table]:
        modules = (model.checkpoint_name(name).rpartition(".")[2] for name in updated)
        config["trainable_token_indices"] = dict.fromkeys(modules, job.lora.token_ids)
    return config


def _target_modules(model: Architecture, targets: list[str]) -> list[str]:
    """The targets as PEFT must be given them. It knows only Transformers' names for modules."""
    found = set()
    for module in adaptable_modules(model):
        theirs = model.checkpoint_name(module)
        matching = (target for target in targets if is_target(model, module, target))
        found |= {target if ends_with(theirs, target) else theirs for target in matching}
    return sorted(found)


def adapted_modules(folder: str, model: Architecture) -> list[str]:
    """Our names of the model's modules for which the folder has LoRA weights."""
    stored = {key.partition(".lora_")[0] for key in _stored_shapes(folder) if ".lora_" in key}
    return sorted(
        n for n in adaptable_modules(model) if PREFIX + model.checkpoint_name(n) in stored
    )


def score_count(folder: str) -> int:
    """How many outputs the folder's score head has, or 0 if it has none."""
    return (_stored_shapes(folder).get(SCORE_KEY) or [0])[0]


def read_scores(folder: str) -> "Tensor":
    with safe_open(Path(folder, WEIGHTS), "pt") as file:
        return file.get_tensor(SCORE_KEY)


def check_adapter(folder: str, model: Architecture, table: dict[str, Weight]) -> None:
    """Refuse a PEFT folder whose tensors do not fit this job. Only the file's header is read."""
    stored, vocabulary = _stored_shapes(folder), table[f"{EMBEDDING}.weight"].shape
    required = {peft_key(model, name): w.shape for name, w in table.items() if ".lora_" in name}
    allowed = required | dict.fromkeys(_base_copies(model), vocabulary)
    if model.score_labels:  # The job may have other labels than the adapter.
        allowed[SCORE_KEY] = (score_count(folder), model.hidden_size)
    trained = _token_ids(folder)
    for module, ids in trained.items():
        if (name := f"{module}.{TOKEN_UPDATES}") in table:
            allowed[peft_key(model, name)] = size = (len(ids), vocabulary[1])
            if f"{HEAD}.weight" not in table and trained.get(HEAD, ids) == ids:
                # For a tied head, PEFT may store the embedding's trained vectors a second time.
                allowed[peft_key(model, f"{HEAD}.{TOKEN_UPDATES}")] = size
    for key, shape in stored.items():
        if key not in allowed:
            raise _refusal(folder, f"it has {key}, which this job does not train")
        if shape != list(allowed[key]):
            raise _refusal(folder, f"{key} has the shape {shape}, not {list(allowed[key])}")
    if missing := required.keys() - stored.keys():
        raise _refusal(folder, f"it lacks {min(missing)}")


def load_adapter(folder: str, model: Architecture, shards: "dict[str, Shard]") -> None:
    """Fill the LoRA shards from a folder that has passed `check_adapter`.

    `shards` also holds the loaded base, with which any copy of it in the folder is compared.
    """
    with safe_open(Path(folder, WEIGHTS), "pt") as file:
        for name, shard in shards.items():
            if ".lora_" in name and shard.local.numel():
                stored = model.from_checkpoint(name, file.get_slice(peft_key(model, name)))
                shard.local.detach().copy_(stored[shard.box])
        copies = _base_copies(model)
        for key in copies.keys() & file.keys():
            base = shards.get(f"{copies[key]}.weight") or shards[f"{EMBEDDING}.weight"]
            if not (ours := base.local.detach().cpu()).numel():
                continue
            theirs, span = file.get_slice(key)[base.box], base.box[0]
            # The base's vectors for trained tokens are never used, so they may differ.
            trained = _token_ids(folder)
            for token in trained.get(copies[key]) or trained.get(EMBEDDING, []):
                if span.start <= token < span.stop:
                    theirs[token - span.start] = ours[token - span.start]
            if not _equal_after_rounding(theirs, ours):
                raise _refusal(folder, f"{key} differs from the base's")


def token_updates(
    folder: str,
    model: Architecture,
    module: str,
    base_vectors: "Callable[[str, list[int]], Tensor]",
) -> "dict[int, Tensor]":
    """For each token that the adapter trains in one table, our parameter's value."""
    key = peft_key(model, f"{module}.{TOKEN_UPDATES}")
    if key not in _stored_shapes(folder):
        return {}
    ids = _token_ids(folder)[module]
    with safe_open(Path(folder, WEIGHTS), "pt") as file:
        changes = file.get_tensor(key) - base_vectors(module, ids)
    return dict(zip(ids, changes / token_update_scale(changes.shape[1]), strict=True))


def _token_ids(folder: str) -> dict[str, list[int]]:
    return trained_tokens(read_json(Path(folder, ADAPTER_CONFIG)))


def _stored_shapes(folder: str) -> dict[str, list[int]]:
    path = Path(folder, WEIGHTS)
    if not path.is_file():
        raise JobError(
            f"lora.adapter: {folder} has no {WEIGHTS}. Only safetensors weights are read, because "
            "a pickle (.bin) can run code. Save the adapter again with PEFT."
        )
    try:
        with safe_open(path, "numpy") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise JobError(f"lora.adapter: {path} is damaged ({error}).") from None


def _refusal(folder: str, fault: str) -> JobError:
    return JobError(f"lora.adapter: cannot continue from {folder}: {fault}. {PLAIN_LORA_ONLY}")


def _equal_after_rounding(one: "Tensor", other: "Tensor") -> bool:
    return one.to(other.dtype).equal(other) or one.equal(other.to(one.dtype))
