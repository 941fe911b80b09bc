"""Opens a job's model and tokenizer, and fills in the keys that they or a checkpoint decide."""

import datetime
import logging
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from titanlite.config.defaults import adapter_settings
from titanlite.config.schema import PROJECTIONS, Job
from titanlite.data.task import with_labels
from titanlite.errors import JobError
from titanlite.files import read_json
from titanlite.models.architecture import EMBEDDING, Architecture
from titanlite.models.parameters import TOKEN_UPDATES, adaptable_modules, is_target, parameters
from titanlite.models.peft import adapted_modules, check_adapter
from titanlite.models.read_config import read_architecture, unnamed_labels
from titanlite.models.source import ModelSource, open_model
from titanlite.models.vocabulary import open_tokenizer
from titanlite.run.checkpoints import catalog
from titanlite.run.checkpoints.catalog import Saved
from titanlite.run.choose_checkpoint import initial_checkpoint
from titanlite.run.folder import RunFolder
from titanlite.run.inputs import Inputs, inherited_labels

log = logging.getLogger(__name__)

# The fields of a config that can be overridden without changing any weight's shape.
_ADAPTER_OVERRIDES = (
    *("max_position_embeddings", "rope_theta", "rope_scaling", "rms_norm_eps", "sliding_window"),
    *("use_sliding_window", "max_window_layers", "layer_types", "tie_word_embeddings"),
)


def open_inputs(job: Job) -> Inputs:
    """Pin what the run must keep, and check the model against the tokenizer and the job."""
    folder = RunFolder(job)
    job = folder.pinned_job()
    resumes = folder.has_checkpoints() and not job.job.restart
    saved = next(catalog.described(folder.checkpoints), None) if resumes else None

    source = open_model(job.model)
    today = job.data.date or datetime.date.today().isoformat()
    mix = [part.model_copy(update={"date": part.date or today}) for part in job.data.mix]
    job = job.updated(
        model={"revision": source.revision or job.model.revision}, data={"date": today, "mix": mix}
    )
    if overrides := _adapters_overrides(job, source.architecture):
        job = job.updated(model={"config": overrides | job.model.config})
        source = open_model(job.model)
    if job.lora.targets == list(PROJECTIONS):  # The default stands for each family's projections.
        job = job.updated(lora={"targets": source.architecture.projections})
    if source.pretrained or source.architecture.learned_positions:
        job = _within_context(job, source.architecture, saved)
    job = _with_labels(job, source, saved)
    source, tokenizer, new_ids = open_tokenizer(source, job.model, job.lora.adapter)

    inputs = Inputs(job, source, tokenizer, resumes)
    if not resumes:
        _mention_attention_dropout(inputs.architecture)
    # A run that has saved no longer reads the weights that it started from.
    if job.checkpoint.initial_load_path and not resumes:
        saved = initial_checkpoint(inputs, job.checkpoint.initial_load_path)
    if job.lora.enabled:
        model = inputs.architecture
        job = _with_adapters_targets(job, model, saved)
        stored_ids = saved.progress["job"]["lora"].get("token_ids", []) if saved else []
        added_ids = [] if resumes else new_ids
        job = with_trained_tokens(job, model, [*stored_ids, *added_ids])
        table = parameters(model, job.lora)  # Refuses a target that matches nothing.
        if job.lora.adapter and not resumes:
            check_adapter(job.lora.adapter, model, table)
    return replace(inputs, job=job)


def with_trained_tokens(job: Job, architecture: Architecture, more: Iterable[int]) -> Job:
    """The job with `more` in `lora.token_ids`, unless the tables' own adapters train them."""
    ids = sorted({*job.lora.token_ids, *more})
    if not ids:
        return job
    if ids[-1] >= architecture.vocab_size:
        raise JobError(
            f"lora.token_ids has {ids[-1]}, but the model's ids end at "
            f"{architecture.vocab_size - 1}. Name new tokens in model.add_tokens."
        )
    job = job.updated(lora={"token_ids": ids})
    table = parameters(architecture, job.lora)
    if any(name.endswith(TOKEN_UPDATES) for name in table):
        return job
    if f"{EMBEDDING}.lora_A" not in table:
        raise JobError(
            f"The embedding of token {ids[0]} must be trained, which PEFT cannot do while the head "
            "that is tied to it has an adapter. Add embed_tokens to lora.targets, or remove "
            "lm_head."
        )
    return job.updated(lora={"token_ids": []})


def _mention_attention_dropout(model: Architecture) -> None:
    if model.ATTENTION_DROPOUT and model.uses_dropout and getattr(model, model.ATTENTION_DROPOUT):
        log.info(
            "The model's config sets %s, but titanlite trains without dropout on the attention "
            "weights.",
            model.ATTENTION_DROPOUT,
        )


def _with_labels(job: Job, source: ModelSource, saved: Saved | None) -> Job:
    """Settle a classifier's labels. Unless the job lists them, they are those of its checkpoint,
    else those of the classifier that it starts from, else those of the training rows."""
    if saved:
        labels = saved.progress["job"].get("objective", {}).get("labels")
        inherited = source.architecture.score_labels  # The adapter may have been deleted since.
    else:
        labels = inherited = inherited_labels(job, source)
    if inherited and job.objective.name not in ("classify", "reward"):
        raise JobError(
            f"{job.lora.adapter or source.pretrained or job.model.flavor} has a score head, so it "
            "cannot be trained to write text. Set objective.name = "
            f'"{"classify" if inherited[1:] else "reward"}", or start from a language model.'
        )
    if job.objective.name != "classify":
        return job
    if labels and len(labels) > 1 and (saved or labels != unnamed_labels(len(labels))):
        job = job.filled(objective={"labels": labels})
    return with_labels(job)


def _within_context(job: Job, model: Architecture, saved: Saved | None) -> Job:
    """The default `seq_len` is at most the model's context."""
    context = model.max_position_embeddings
    if job.training.seq_len <= context:
        return job
    if "seq_len" not in job.training.model_fields_set:
        seq_len = saved.progress["job"]["training"]["seq_len"] if saved else context
        return job.updated(training={"seq_len": seq_len})
    if model.learned_positions:  # The limit is on each example, so the data checks it.
        return job
    log.warning(
        "training.seq_len = %d is past the model's context of %d tokens. To extend the context, "
        "set max_position_embeddings and rope_scaling in [model.config].",
        job.training.seq_len,
        context,
    )
    return job


def _adapters_overrides(job: Job, base: Architecture) -> dict[str, object]:
    """The `[model.config]` that `lora.adapter` was trained with, from its `config.json`."""
    if not (job.lora.adapter and (path := Path(job.lora.adapter, "config.json")).is_file()):
        return {}
    trained = read_architecture(read_json(path), origin=str(path))
    fields = (name for name in _ADAPTER_OVERRIDES if name not in job.model.config)
    return {n: getattr(trained, n) for n in fields if getattr(trained, n) != getattr(base, n)}


def _with_adapters_targets(job: Job, architecture: Architecture, saved: Saved | None) -> Job:
    """Target exactly the modules that `lora.adapter` has weights for.

    Its `target_modules` may name more: PEFT can limit them to some layers or exclude some.
    """
    folder = job.lora.adapter
    if not folder or job.lora.targets != (declared := adapter_settings(Path(folder))["targets"]):
        return job
    if saved:
        return job.updated(lora={"targets": saved.progress["job"]["lora"]["targets"]})
    stored, matches = adapted_modules(folder, architecture), partial(is_target, architecture)
    targets = [target for target in declared if any(matches(name, target) for name in stored)]
    modules = adaptable_modules(architecture)
    if {name for name in modules if any(matches(name, t) for t in targets)} != set(stored):
        targets = stored
    return job.updated(lora={"targets": targets or declared})
