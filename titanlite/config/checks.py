"""Checks that the schema's types cannot make: keys that conflict, are missing or have no effect.

Each check yields a dotted key and a sentence about it. They see the job before defaults are filled.
"""

import datetime
import os
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path

from titanlite.config.defaults import mix_parts
from titanlite.config.files import flatten
from titanlite.config.keys import KEYS
from titanlite.config.objectives import formats, objective_faults, stated_name
from titanlite.config.schema import DataFormat, Job

Findings = Iterator[tuple[str, str]]

LONGEST_FILE_NAME = 255
NOT_BUILT = (
    "parallelism.enable_async_tensor_parallel",
    "quantize.linear.float8.enable_fsdp_float8_all_gather",
    "quantize.linear.float8.precompute_float8_dynamic_scale_for_fsdp",
)


def is_path(name: str) -> bool:
    """Whether this key's value may be a path."""
    ends = ("_path", "folder", ".dataset", ".pretrained", ".flavor", ".adapter", ".chat_template")
    return name.endswith(ends)


def input_paths(job: Job) -> Findings:
    """Each key that may name a file or folder that the job reads, with its value."""
    for name, value in flatten(job.model_dump(exclude_defaults=True)):
        if is_path(name) and not name.endswith("folder") and isinstance(value, str):
            yield name, value


def faults(job: Job) -> Findings:
    """What stops the job."""
    model, training, validation = job.model, job.training, job.validation
    if model.pretrained and (model.name or model.flavor):
        yield "model.pretrained", "model.name and model.flavor ask for random weights. Keep one."
    if not model.pretrained and not model.flavor:
        yield (
            "model.flavor" if model.name else "model.pretrained",
            'a model is required: model.pretrained = "Qwen/Qwen3-0.6B", or for random weights '
            'model.name = "llama3" and model.flavor = "debugmodel".',
        )
    if model.revision and not model.pretrained:
        yield "model.revision", "it is a revision of model.pretrained, which is not set."

    if not training.dataset and not job.data.mix:
        yield "training.dataset", 'data is required: a file, a Hub id or "python_docs".'
    for name in ("dataset", "dataset_path"):
        if job.data.mix and getattr(training, name):
            yield f"training.{name}", "data.mix takes its place. Move it into a [[data.mix]]."
    with_mix = job.updated(data={"mix": mix_parts(job.data)})
    for section, data in formats(with_mix).items():
        yield from _format_faults(data, section)
    if objective := stated_name(with_mix):
        yield from objective_faults(with_mix, objective)

    if validation.enable and not validation.has_data:
        yield "validation.enable", "set validation.dataset, validation.split or validation.holdout."
    if validation.enable is not False:
        if validation.holdout and (validation.dataset or validation.split):
            yield "validation.holdout", "validation also names a set or a split. Keep one."
        for name in ("dataset_path", "subset", "revision"):
            if getattr(validation, name) and not validation.dataset:
                yield f"validation.{name}", "it belongs to validation.dataset, which is not set."
        if job.checkpoint.keep_best and job.checkpoint.enable and not validation.has_data:
            yield "checkpoint.keep_best", "it needs validation. Set validation.holdout = 0.05, say."
        if validation.patience and not validation.has_data:
            yield "validation.patience", "it needs validation. Set validation.holdout = 0.05, say."
        elif validation.patience and not job.checkpoint.enable:
            yield "validation.patience", "it needs checkpoint.enable, to keep the best step."

    for kind in ("pipeline", "context"):
        if getattr(job.parallelism, f"{kind}_parallel_degree") != 1:
            yield (
                f"parallelism.{kind}_parallel_degree",
                f"there is no {kind} parallelism. Set it to 1, and use "
                "data_parallel_shard_degree and tensor_parallel_degree.",
            )
    option = job.activation_checkpoint.selective_ac_option
    if option != "op" and not (option.isdecimal() and len(option) < 9 and int(option) > 0):
        yield "activation_checkpoint.selective_ac_option", 'expected "op" or a number from 1.'
    for name in ("alpha", "dropout", "targets", "token_ids"):
        if not job.lora.enabled and getattr(job.lora, name) not in (None, []):
            yield (
                f"lora.{name}",
                "LoRA is off without lora.rank. Set lora.rank = 16, say, or remove this key to "
                "train every weight.",
            )
    if job.lora.enabled and job.lora.targets == []:
        yield "lora.targets", "name a module, or leave the key out for the seven projections."
    if job.lora.adapter and job.checkpoint.initial_load_path:
        yield "lora.adapter", "checkpoint.initial_load_path also names weights. Keep one."
    if Path(job.checkpoint.folder).parts[:1] in (("export",), ("adapter",)):
        yield "checkpoint.folder", "the finished model is written there. Name another folder."
    profiling = job.profiling
    traced = profiling.profiler_warmup + profiling.profiler_active
    if profiling.enable_profiling and profiling.profile_freq < traced:
        yield "profiling.profile_freq", f"profiler_warmup and profiler_active take {traced} steps."
    yield from _path_faults(job)


def _format_faults(data: DataFormat, section: str) -> Findings:
    if data.text is not None and (data.prompt, data.response, data.system) != (None, None, None):
        yield (
            f"{section}.text",
            "it makes each row a document, so leave out prompt, response and system.",
        )
    elif (data.chosen is None) != (data.rejected is None):
        given, missing = ("chosen", "rejected") if data.rejected is None else ("rejected", "chosen")
        yield f"{section}.{missing}", f"{section}.{given} needs it: the pair's other answer."
    elif data.prompt is not None and data.response is None and data.chosen is None:
        yield (
            f"{section}.response",
            f"{section}.prompt needs it: a template for the answer. For pairs, "
            f"set {section}.chosen and {section}.rejected.",
        )
    elif data.response is not None and data.prompt is None:
        yield (
            f"{section}.prompt",
            f"{section}.response needs it: a template for the user's message.",
        )
    if data.date is not None:
        try:
            datetime.date.fromisoformat(data.date)
        except ValueError:
            yield f"{section}.date", "expected a date as YYYY-MM-DD."


def _path_faults(job: Job) -> Findings:
    for name, path in flatten(job.model_dump(exclude_defaults=True)):
        if not is_path(name) or not isinstance(path, str):
            continue
        if "://" not in path and max(map(len, os.fsencode(path).split(b"/"))) > LONGEST_FILE_NAME:
            yield name, f"a file's name has at most {LONGEST_FILE_NAME} bytes."
        elif not path.strip():
            yield name, "it is empty. Give a value, or leave the key out."
        # In double quotes, the \t of "data\train.csv" is a tab.
        elif min(path) < " " or ("\\" in path and os.sep == "/" and not Path(path).exists()):
            yield name, "this looks like a path with backslashes. Write it with forward slashes."


def notices(job: Job) -> Findings:
    """Settings that have no effect, but cannot change the result either."""

    def changed(*names: str) -> list[str]:
        return [name for name in names if attrgetter(name)(job) != KEYS[name].default]

    for name in changed(*NOT_BUILT):
        if job.model.converters or not name.startswith("quantize"):
            yield name, "this speed-up is not implemented; the results are the same without it."
    # The user has not switched these features off, and may have forgotten to switch them on.
    if job.validation.enable is None and not job.validation.has_data:
        for name in changed("validation.freq", "validation.steps"):
            yield name, "no effect without validation.dataset, .split or .holdout."
    if job.activation_checkpoint.mode is None:
        section = "activation_checkpoint"
        for name in changed(f"{section}.selective_ac_option", f"{section}.memory_budget"):
            yield name, f"no effect without {section}.mode."
    if job.validation.enable is False and job.checkpoint.keep_best:
        yield "checkpoint.keep_best", "no effect while validation is off."
    if job.validation.enable is False and job.validation.patience:
        yield "validation.patience", "no effect while validation is off."
