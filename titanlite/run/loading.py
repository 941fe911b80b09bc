"""Loading a model's weights from a checkpoint, a pretrained base or a PEFT folder, or at random."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch

from titanlite.backends.choose import find_hardware
from titanlite.backends.trainium.detect import find_trainium
from titanlite.config.schema import Job
from titanlite.models import peft as adapter
from titanlite.models.architecture import SCORE
from titanlite.models.decoder import Decoder
from titanlite.models.dither import dither
from titanlite.models.initial import draw
from titanlite.models.parameters import TOKEN_UPDATES, parameters
from titanlite.models.pretrained import BaseTables, base_weights
from titanlite.models.read_config import unnamed_labels
from titanlite.models.shard import Shard
from titanlite.models.tensor_parallel import TensorParallel
from titanlite.models.weight import Weight
from titanlite.run.checkpoints.catalog import Saved
from titanlite.run.checkpoints.store import load
from titanlite.run.checkpoints.tensors import Reader
from titanlite.run.inputs import Inputs, inherited_labels

log = logging.getLogger(__name__)


def load_weights(inputs: Inputs, weights: dict[str, Shard], saved: Saved | None) -> None:
    """Fill `weights` from the checkpoint or, if there is none, with what the job starts from."""
    job = inputs.job
    if saved is None and job.checkpoint.initial_load_path:
        saved = Saved.at(job.checkpoint.initial_load_path)
    table = parameters(inputs.architecture, job.lora)
    trained = {name: shard for name, shard in weights.items() if table[name].trainable}
    if saved is None or job.lora.enabled:
        read_base = base_weights(inputs.source, job.debug.seed)
        for name, shard in weights.items():
            if name.endswith(TOKEN_UPDATES):
                _load_token_updates(inputs, name, trained.pop(name), saved)
            elif name == f"{SCORE}.weight":
                if saved is None:
                    shard.local.copy_(_initial_scores(inputs, table[name], read_base)[shard.box])
            elif ".lora_" in name:
                draw(table[name].init, job.debug.seed, name, shard)
            else:
                read_base(name, shard)
                if name in trained and job.model.pretrained and _computes_in_bfloat16(job, shard):
                    dither(job.debug.seed, name, shard)
    if saved is not None:
        load(saved, {f"model.{name}": shard for name, shard in trained.items()})
    elif job.lora.adapter:
        adapter.load_adapter(job.lora.adapter, inputs.architecture, weights)


def _initial_scores(
    inputs: Inputs, weight: Weight, read_base: Callable[[str, Shard], None]
) -> torch.Tensor:
    """The whole score head. A label that the adapter or the base already has keeps its weights."""
    job, name, scores = inputs.job, f"{SCORE}.weight", torch.empty(weight.shape)
    draw(weight.init, job.debug.seed, name, Shard.whole(scores))
    labels, known = inputs.architecture.score_labels, inherited_labels(job, inputs.source)
    if not (labels and known):
        return scores
    if job.lora.adapter and adapter.score_count(job.lora.adapter):
        stored = adapter.read_scores(job.lora.adapter)
    else:
        read_base(name, Shard.whole(stored := torch.empty(len(known), weight.shape[1])))
    if len(known) == len(labels) and (len(known) == 1 or known == unnamed_labels(len(known))):
        return stored
    for index, label in enumerate(labels):
        if label in known:
            scores[index] = stored[known.index(label)]
    if new := [label for label in labels if label not in known]:
        log.warning("The model has no weights for %s, so they start at random.", ", ".join(new))
    return scores


def _computes_in_bfloat16(job: Job, master: Shard) -> bool:
    return job.training.mixed_precision_param == "bfloat16" and master.local.dtype == torch.float32


def _load_token_updates(inputs: Inputs, name: str, shard: Shard, saved: Saved | None) -> None:
    """The job may train more tokens than what it starts from did. Their updates start at zero."""
    job, stored = inputs.job, {}
    if saved and (ids := saved.progress["job"]["lora"].get("token_ids")):
        updates = torch.empty(len(ids), shard.shape[1])
        Reader(saved).fill(f"model.{name}", Shard.whole(updates))
        stored = dict(zip(ids, updates, strict=True))
    elif not saved and job.lora.adapter:
        tables = BaseTables(inputs.source, job.debug.seed)
        module = name.rpartition(".")[0]
        stored = adapter.token_updates(
            job.lora.adapter, inputs.architecture, module, tables.vectors
        )
    zero = torch.zeros(shard.shape[1])
    shard.local.copy_(torch.stack([stored.get(id, zero) for id in job.lora.token_ids])[shard.box])


def load_for_inference(inputs: Inputs, saved: Saved | None) -> Decoder:
    """The whole model in this process, uncompiled: on one GPU if there is one, else on the CPU."""
    job = inputs.job
    if find_trainium() or job.job.device in ("neuron", "xla"):
        job = job.updated(job={"device": "cpu"})
    hardware = find_hardware(job, 1)
    bfloat16 = hardware.bfloat16 and job.training.mixed_precision_param != "float32"
    if not bfloat16:
        inputs = replace(inputs, job=job.updated(training={"mixed_precision_param": "float32"}))
    model = Decoder(inputs.architecture, job.lora, TensorParallel())
    model.to(torch.bfloat16 if bfloat16 else torch.float32).allocate(torch.device(hardware.kind))
    weights = {name: Shard.whole(weight.detach()) for name, weight in model.named_parameters()}
    load_weights(inputs, weights, saved)
    return model.eval().requires_grad_(False)
