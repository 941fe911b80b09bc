"""Writing `export/` and `adapter/` from a checkpoint, with one file's tensors in memory at most."""

import json
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from titanlite.config.defaults import ADAPTER_CONFIG
from titanlite.config.schema import Lora
from titanlite.errors import JobError
from titanlite.models import peft as adapter
from titanlite.models.architecture import EMBEDDING, HEAD, SCORE
from titanlite.models.parameters import TOKEN_UPDATES, parameters, token_update_scale
from titanlite.models.pretrained import BaseTables, base_weights
from titanlite.models.shard import Shard
from titanlite.models.source import INDEX, SINGLE_FILE
from titanlite.run.checkpoints.catalog import Saved
from titanlite.run.checkpoints.tensors import Reader
from titanlite.run.export.folder import replacing
from titanlite.run.export.rounding import rounded
from titanlite.run.export.tokens import TOKEN_IDS, generation_config, pad_token, save_tokenizer
from titanlite.run.folder import RunFolder
from titanlite.run.inputs import Inputs

FILE_BYTES = 2 * 2**30
_EXPORTED = ".exported"  # Marks a checkpoint whose export was completed.
_STORED_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def export(inputs: Inputs, saved: Saved, merge: bool = False) -> list[Path]:
    """Write the checkpoint's weights into the run's folder, and return the folders written."""
    run, lora, reader = RunFolder(inputs.job), inputs.job.lora.enabled, Reader(saved)
    writers: dict[Path, Callable[..., None]] = {run.adapter: _write_adapter} if lora else {}
    if merge or not lora or _has_merged_model(run):
        computed_in = None if lora else saved.progress["job"]["training"]["mixed_precision_param"]
        writers[run.export] = partial(
            _write_model, trained_in=getattr(torch, computed_in or "float32")
        )
    run.refuse_overwriting_inputs(*writers)
    for folder, write in writers.items():
        with replacing(folder) as draft:
            write(inputs, reader, draft)
            save_tokenizer(inputs, draft)
            if not inputs.architecture.score_labels:
                _write_json(draft / "generation_config.json", generation_config(inputs))
    with suppress(OSError):
        (saved.path / _EXPORTED).touch()
    return list(writers)


def _has_merged_model(run: RunFolder) -> bool:
    """Such a model is merged again with each new adapter, so that the two never disagree."""
    try:
        run.refuse_overwriting_inputs(run.export)
    except JobError:
        return False  # It is the base that this job starts from.
    return (run.export / "config.json").is_file()


def is_exported(inputs: Inputs, saved: Saved) -> bool:
    """False for a run that was stopped between its last save and the end of its export."""
    return RunFolder(inputs.job).result.is_dir() and (saved.path / _EXPORTED).exists()


def export_type(inputs: Inputs) -> str:
    """The type that the job asks for, or else that of the pretrained weights, or else bfloat16."""
    return inputs.job.checkpoint.export_dtype or _base_type(inputs)


def _base_type(inputs: Inputs) -> str:
    if not inputs.source.folder:
        return "bfloat16"
    # The weights' files are more reliable than the config, but are not downloaded just for this.
    for path in sorted(inputs.source.folder.glob("model*.safetensors")):
        with safe_open(path, "pt") as file:
            largest = max(map(file.get_slice, file.keys()), key=lambda t: math.prod(t.get_shape()))
            return _STORED_TYPES.get(largest.get_dtype(), "bfloat16")
    config = inputs.architecture.to_config()
    declared = config.get("dtype") or config.get("torch_dtype")
    return str(declared) if declared in _STORED_TYPES.values() else "bfloat16"


def _write_adapter(inputs: Inputs, reader: Reader, folder: Path) -> None:
    job, source, model = inputs.job, inputs.source, inputs.architecture
    table = parameters(model, job.lora)
    weights = {
        adapter.peft_key(model, name): model.to_checkpoint(
            name, _read_trained(reader, name, parameter.shape)
        )
        for name, parameter in table.items()
        if parameter.trainable
    }
    base_size = min(source.base_vocab_size or math.inf, model.vocab_size)
    for module in (EMBEDDING, HEAD):
        if (name := f"{module}.{TOKEN_UPDATES}") in table:
            base = BaseTables(source, job.debug.seed).vectors(module, job.lora.token_ids)
            updates = _token_updates(reader, name, base.shape)
            weights[adapter.peft_key(model, name)] = base + updates
        elif f"{module}.lora_A" in table and base_size < model.vocab_size:
            # Transformers draws the new tokens' vectors at random, so PEFT needs our grown table.
            dtype = getattr(torch, _base_type(inputs))
            blocks = [b.to(dtype) for b in BaseTables(source, job.debug.seed).blocks(module)]
            key = f"{adapter.PREFIX}{model.checkpoint_name(module)}.base_layer.weight"
            weights[key] = torch.cat(blocks)
    _write_tensors(folder / adapter.WEIGHTS, weights)
    _write_json(folder / ADAPTER_CONFIG, adapter.peft_config(job, model, table))
    # Only if needed: Transformers takes a folder with a config.json for a whole model.
    # A score head always needs it, because PEFT's own config has no place for the labels.
    if model.score_labels or (job.model.pretrained and job.model.config.keys() - {"vocab_size"}):
        _write_json(folder / "config.json", _config(inputs) | {"vocab_size": base_size})


def _config(inputs: Inputs) -> dict[str, Any]:
    config = inputs.architecture.to_config()
    if inputs.tokenizer and inputs.source.tokenizer != inputs.source.pretrained:
        ids = (inputs.tokenizer.bos_id, inputs.tokenizer.eos_id, None)
        config |= dict(zip(TOKEN_IDS, ids, strict=True))
    if inputs.architecture.score_labels:
        config["tie_word_embeddings"] = inputs.source.architecture.tie_word_embeddings
        if inputs.tokenizer:
            config["pad_token_id"] = inputs.tokenizer.backend.token_to_id(pad_token(inputs))
    config.pop("auto_map", None)  # It names code that the folder does not have.
    return config


def _write_model(inputs: Inputs, reader: Reader, folder: Path, trained_in: torch.dtype) -> None:
    model = inputs.architecture
    table = parameters(model, inputs.job.lora)
    shapes = {name: weight.shape for name, weight in parameters(model, Lora()).items()}
    if model.tie_word_embeddings and (f"{EMBEDDING}.lora_A" in table or f"{HEAD}.lora_A" in table):
        shapes[f"{HEAD}.weight"] = shapes[f"{EMBEDDING}.weight"]  # An adapter unties the two.
    kind = export_type(inputs)
    dtype = getattr(torch, kind)
    sizes = {name: math.prod(shape) * dtype.itemsize for name, shape in shapes.items()}
    read = (
        _merged_reader(inputs, reader)
        if inputs.job.lora.enabled
        else partial(_read_trained, reader)
    )

    def stored(name: str) -> torch.Tensor:
        return model.to_checkpoint(name, rounded(name, read(name, shapes[name]), dtype, trained_in))

    files = _group_into_files(sizes)
    for file, names in files.items():
        _write_tensors(folder / file, {model.checkpoint_name(name): stored(name) for name in names})
    if len(files) > 1:
        weight_map = {
            model.checkpoint_name(n): file for file, names in files.items() for n in names
        }
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        _write_json(folder / INDEX, index)

    config = _config(inputs) | {"dtype": kind, "torch_dtype": kind}  # For Transformers 5 and 4.
    if not model.score_labels:
        config["tie_word_embeddings"] = f"{HEAD}.weight" not in shapes
    _write_json(folder / "config.json", config)


def _read_trained(reader: Reader, name: str, shape: tuple[int, ...]) -> torch.Tensor:
    weight = torch.empty(shape)
    reader.fill(f"model.{name}", Shard.whole(weight))
    return weight


def _token_updates(reader: Reader, name: str, shape: tuple[int, ...]) -> torch.Tensor:
    return _read_trained(reader, name, shape) * token_update_scale(shape[1])


def _merged_reader(
    inputs: Inputs, reader: Reader
) -> Callable[[str, tuple[int, ...]], torch.Tensor]:
    """A function that reads a weight of the base and adds its adapter, in float32."""
    base, lora = base_weights(inputs.source, inputs.job.debug.seed), inputs.job.lora
    table = parameters(inputs.architecture, lora)
    assert lora.alpha and lora.rank
    scale = lora.alpha / lora.rank

    def merged(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if name == f"{SCORE}.weight":
            return _read_trained(reader, name, shape)
        weight = torch.empty(shape)
        base(name if name in table else f"{EMBEDDING}.weight", Shard.whole(weight))
        module, _, kind = name.rpartition(".")
        if (updates := f"{module}.{TOKEN_UPDATES}") in table:
            weight[lora.token_ids] += _token_updates(reader, updates, table[updates].shape)
        if kind != "weight" or f"{module}.lora_A" not in table:
            return weight
        a, b = (
            _read_trained(reader, n, table[n].shape) for n in (f"{module}.lora_{x}" for x in "AB")
        )
        return weight.addmm_(*((a.T, b.T) if module == EMBEDDING else (b, a)), alpha=scale)

    return merged


def _group_into_files(sizes: dict[str, int]) -> dict[str, list[str]]:
    groups: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            groups.append([])
            room = FILE_BYTES
        groups[-1].append(name)
        room -= size
    if len(groups) == 1:
        return {SINGLE_FILE: groups[0]}
    return {f"model-{n:05}-of-{len(groups):05}.safetensors": g for n, g in enumerate(groups, 1)}


def _write_tensors(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    # safetensors writes through a private temporary file, whose mode lets no other user read it.
    with suppress(OSError):
        path.chmod(path.parent.stat().st_mode & 0o666)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
