"""A job's base weights: checked against the architecture, then read a shard at a time."""

from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from titanlite.config.schema import Lora
from titanlite.errors import JobError
from titanlite.models.architecture import EMBEDDING, HEAD
from titanlite.models.initial import draw
from titanlite.models.parameters import parameters
from titanlite.models.shard import Shard
from titanlite.models.source import ModelSource

FLOAT_TYPES = ("F16", "BF16", "F32", "F64")
TOKENS_AT_ONCE = 8192
_TABLES = (f"{EMBEDDING}.weight", f"{HEAD}.weight")


def base_weights(source: ModelSource, seed: int) -> Callable[[str, Shard], None]:
    """A function that fills a shard of the named weight, from the pretrained model or at random.

    Where the embedding and head have grown, each new token starts at the mean of the old ones.
    """
    if not source.pretrained:
        weights = parameters(source.architecture, Lora())
        return lambda name, shard: draw(weights[name].init, seed, name, shard)
    locations, mean_vector = _locate_weights(source), cache(_mean_vector)

    def read(name: str, shard: Shard) -> None:
        path, key = locations[name]
        if not shard.local.numel():
            return
        # The file is opened for each weight, so that the pages read do not stay mapped.
        with safe_open(path, "pt") as file:
            stored, (wanted, *rest) = file.get_slice(key), shard.box
            stop = min(wanted.stop, stored.get_shape()[0]) if name in _TABLES else wanted.stop
            if count := max(0, stop - wanted.start):
                whole = source.architecture.from_checkpoint(name, stored)
                shard.local[:count].copy_(whole[(slice(wanted.start, stop), *rest)])
        if count < len(shard.local):
            shard.local[count:].copy_(mean_vector(path, key)[rest[0]])

    return read


def _mean_vector(path: Path, key: str) -> torch.Tensor:
    """Rounded to the table's own type, so that it is the same in training and in an export."""
    with safe_open(path, "pt") as file:
        table = file.get_slice(key)
        size = table.get_shape()[0]
        blocks = (
            table[at : min(size, at + TOKENS_AT_ONCE)] for at in range(0, size, TOKENS_AT_ONCE)
        )
        total = torch.stack([block.double().sum(0) for block in blocks]).sum(0)
        return (total / size).to(table[:1].dtype)


class BaseTables:
    """Reads tokens' vectors from the base's embedding or head, in float32."""

    def __init__(self, source: ModelSource, seed: int) -> None:
        self._read, model = base_weights(source, seed), source.architecture
        self._tied, self.shape = model.tie_word_embeddings, (model.vocab_size, model.hidden_size)

    def vectors(self, table: str, ids: list[int]) -> torch.Tensor:
        return torch.cat([self._block(table, token, 1) for token in ids])

    def blocks(self, table: str) -> Iterator[torch.Tensor]:
        """The whole table, a few thousand tokens at a time."""
        starts = range(0, self.shape[0], TOKENS_AT_ONCE)
        return (self._block(table, start, TOKENS_AT_ONCE) for start in starts)

    def _block(self, table: str, start: int, count: int) -> torch.Tensor:
        block = torch.empty(min(count, self.shape[0] - start), self.shape[1])
        name = f"{EMBEDDING if self._tied else table}.weight"
        self._read(name, Shard(block, self.shape, (start, 0)))
        return block


def _locate_weights(source: ModelSource) -> dict[str, tuple[Path, str]]:
    """Each weight's file and key. A missing or extra weight, or a wrong shape, is an error."""
    model = source.architecture
    expected = {
        name: tuple(model.to_checkpoint(name, torch.empty(weight.shape, device="meta")).shape)
        for name, weight in parameters(model, Lora()).items()
    }
    our_names = {model.checkpoint_name(name): name for name in (*expected, *_TABLES)}
    locations, shapes, faults = {}, {}, []
    for path in source.weight_files():
        try:
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    if standard := model.standard_key(key):
                        name, stored = our_names.get(standard, key), file.get_slice(key)
                        locations[name], shapes[name] = (path, key), tuple(stored.get_shape())
                        if stored.get_dtype() not in FLOAT_TYPES:
                            faults.append(f"{key} is quantized ({stored.get_dtype()})")
        except SafetensorError as error:
            raise JobError(f"{path} is damaged ({error}). Download or copy it again.") from None

    embedding, head = _TABLES
    if model.tie_word_embeddings and head in locations:
        shapes.setdefault(embedding, shapes.pop(head))
        if not _equal(locations.setdefault(embedding, locations[head]), locations[head]):
            raise JobError(
                f"{source.pretrained} says tie_word_embeddings, but its {head} differs "
                "from its embedding. Set model.config.tie_word_embeddings = false to keep both."
            )
    faults += [
        f"{model.checkpoint_name(name)} is missing" for name in expected if name not in shapes
    ]
    for name, shape in shapes.items():
        if name in _TABLES and shape[:1] == (source.base_vocab_size,):  # The table may grow.
            shape = (max(shape[0], model.vocab_size), *shape[1:])
        if name not in expected:
            faults.append(f"{name} is unexpected")
        elif shape != expected[name]:
            faults.append(f"{locations[name][1]} is {list(shape)}, not {list(expected[name])}")
    if faults:
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise JobError(
            f"The weights of {source.pretrained} do not fit its config.json and "
            f"[model.config]: {'; '.join(faults[:3])}{more}. To train another shape from "
            "random weights, name a config.json in model.flavor."
        )
    return locations


def _equal(one: tuple[Path, str], other: tuple[Path, str]) -> bool:
    with safe_open(one[0], "pt") as first, safe_open(other[0], "pt") as second:
        return torch.equal(first.get_tensor(one[1]), second.get_tensor(other[1]))
