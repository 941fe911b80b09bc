"""Defaults that depend on other keys or on `lora.adapter`, but not on the data or the hardware."""

import math
import re
from pathlib import Path
from typing import Any

from titanlite.config.objectives import stated_name, with_objective_defaults
from titanlite.config.schema import PROJECTIONS, Data, DataFormat, Job, Lora, MixPart
from titanlite.errors import JobError
from titanlite.files import read_json

ADAPTER_CONFIG = "adapter_config.json"

# The config keys of PEFT's LoRA variants, which train other weights or use them differently.
PEFT_VARIANTS = (
    *("use_dora", "use_qalora", "rank_pattern", "alpha_pattern", "alora_invocation_tokens"),
    *("layer_replication", "modules_to_save", "target_parameters", "lora_bias"),
)
# The names that PEFT saves with every classifier's adapter.
PEFT_HEADS = {"score", "classifier", "pre_classifier"}
# PEFT's other initializations (PiSSA, OLoRA, LoftQ and more) rewrite the base's weights.
PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
PLAIN_LORA_ONLY = (
    "Only plain LoRA on this model can be continued. Merge it with PEFT, and name the result in "
    "model.pretrained."
)


def with_defaults(job: Job, stem: str) -> Job:
    """`stem` is the job file's name without its suffix, and names the run's folder."""
    if job.lora.adapter:
        job = _with_adapter(job, Path(job.lora.adapter))
    job = with_lora_defaults(job)
    fine_tunes = job.lora.rank or job.model.pretrained or job.checkpoint.initial_load_path
    job = job.filled(
        optimizer={"weight_decay": 0.0 if fine_tunes else 0.1},
        training={"epochs": None if job.training.steps else 1.0},
        validation={"enable": job.validation.has_data},
    ).updated(
        job={"dump_folder": job.job.dump_folder or f"outputs/{stem}"},
        data={"mix": mix_parts(job.data)},
    )
    if job.validation.patience and job.validation.enable:
        job = job.updated(checkpoint={"keep_best": True})
    name = stated_name(job)
    return with_objective_defaults(job, name) if name else job


def with_lora_defaults(job: Job) -> Job:
    if not job.lora.rank:
        return job
    defaults = {"alpha": 2.0 * job.lora.rank, "dropout": 0.0, "targets": list(PROJECTIONS)}
    return job.filled(lora=defaults)


def mix_parts(data: Data) -> list[MixPart]:
    """The sets of a mix, with the keys that they leave out taken from `[data]`."""
    parts = []
    for part in data.mix:
        own = set(part.model_fields_set)
        if part.text is not None:
            own |= {"prompt", "response", "system", "chosen", "rejected"}
        if part.response is not None:
            own |= {"text", "chosen", "rejected"}
        if part.chosen is not None:
            own |= {"text", "response"}
        shared = {name: getattr(data, name) for name in DataFormat.model_fields if name not in own}
        parts.append(part.model_copy(update=shared))
    return parts


def _with_adapter(job: Job, folder: Path) -> Job:
    settings = adapter_settings(folder)
    if job.lora.rank not in (None, settings["rank"]):
        raise JobError(
            f"lora.adapter: {folder} has rank {settings['rank']} on "
            f"{', '.join(settings['targets'])}, but lora.rank is {job.lora.rank}. Leave it out."
        )
    token_ids = sorted({*job.lora.token_ids, *settings.pop("token_ids")})
    return job.filled(lora=settings).updated(lora={"token_ids": token_ids})


def adapter_settings(folder: Path) -> dict[str, Any]:
    """The `[lora]` keys that a PEFT folder's config stands for."""
    path = folder / ADAPTER_CONFIG
    try:
        peft = read_json(path)
        rank, alpha, modules = peft["r"], float(peft["lora_alpha"]), peft["target_modules"]
        if peft.get("use_rslora"):  # It scales by alpha / sqrt(rank).
            alpha *= math.sqrt(rank)
        settings = Lora(
            rank=rank,
            alpha=alpha,
            dropout=peft.get("lora_dropout"),
            targets=sorted(_matching(modules) if isinstance(modules, str) else modules),
            token_ids=[token for ids in trained_tokens(peft).values() for token in ids],
        )
    except (JobError, ValueError, KeyError, TypeError, re.error) as error:
        raise JobError(f"lora.adapter: {path} is not a PEFT LoRA config ({error}).") from None
    if set(peft.get("modules_to_save") or ()) <= PEFT_HEADS:
        peft["modules_to_save"] = None
    variants = [name for name in PEFT_VARIANTS if peft.get(name)]
    if (method := peft.get("init_lora_weights", True)) not in PLAIN_INITIALIZATIONS:
        variants.append(f"init_lora_weights = {method!r}")
    if variants:
        raise JobError(f"lora.adapter: {path} sets {variants[0]}. {PLAIN_LORA_ONLY}")
    return settings.model_dump(exclude={"adapter"})


def trained_tokens(peft: dict[str, Any]) -> dict[str, list[int]]:
    """For the embedding and the head, the tokens whose vectors a PEFT config trains."""
    ids = peft.get("trainable_token_indices") or {}
    tables = ids if isinstance(ids, dict) else {"embed_tokens": ids}
    return {
        "model.embed_tokens" if "embed" in name or name.endswith("wte") else name: v
        for name, v in tables.items()
    }


def _matching(pattern: str) -> list[str]:
    """The kinds of module that a pattern over full names matches in the first layer.

    Which layers have an adapter is read from its weights, once the architecture is known.
    """
    names = [f"model.layers.0.self_attn.{name}" for name in PROJECTIONS[:4]]
    names += [f"model.layers.0.mlp.{name}" for name in PROJECTIONS[4:]]
    names += ["model.embed_tokens", "lm_head"]
    return [n.rpartition(".")[2] for n in names if re.fullmatch(pattern, n)] or list(PROJECTIONS)
