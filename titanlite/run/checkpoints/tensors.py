"""The tensor files of PyTorch's distributed checkpoint format.

`torch.distributed.checkpoint.load` opens what is written here. We do not read through it: it
unpickles the index, which can run code, and it does not notice corrupted weights.
"""

import io
import math
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from titanlite.errors import JobError
from titanlite.models.shard import Shard
from titanlite.run.checkpoints.catalog import INDEX, Saved, damaged

# A chunk is always read whole, so its size limits both the memory used and the bytes that a rank
# reads beyond its own shard.
CHUNK_BYTES = 32 * 2**20

_CHECKSUMS = "titanlite.crc32"  # A key of the index's `planner_data`. Release 0.1.0 wrote none.
_INDEX_NAMES = {
    "torch": {"Size", "float32", "bfloat16", "float16", "float64", "int64", "int32"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    dcp.__name__: {*dcp.__all__, "_MEM_FORMAT_ENCODING"},
}


class Chunk(NamedTuple):
    """A box of a whole tensor, and where its bytes are. It is plain data, which ranks can send."""

    key: str
    dtype: str
    shape: Sequence[int]
    """Of the whole tensor."""
    offsets: Sequence[int]
    sizes: Sequence[int]
    file: str
    start: int
    length: int
    crc32: int
    """Of the tensor's values."""


def write_shards(file: Path, shards: dict[str, Shard]) -> list[Chunk]:
    chunks = []
    with file.open("wb") as stream:
        for key, shard in shards.items():
            for offsets, piece in _pieces(shard):
                start = stream.tell()
                torch.save(piece, stream)
                tensor = key, str(piece.dtype).removeprefix("torch."), shard.shape
                place = file.name, start, stream.tell() - start
                crc32 = zlib.crc32(piece.view(-1).view(torch.uint8).numpy().data)
                chunks.append(Chunk(*tensor, offsets, piece.shape, *place, crc32))
        stream.flush()
        os.fsync(stream.fileno())
    return chunks


def _pieces(shard: Shard) -> Iterable[tuple[tuple[int, ...], torch.Tensor]]:
    local = shard.local.detach().cpu().contiguous()
    if local.dim() == 0:
        yield (), local.clone()
        return
    rows = max(1, CHUNK_BYTES // local[0].nbytes)
    for number, piece in enumerate(local.split(rows)):
        # torch.save writes a view's whole storage.
        if piece.untyped_storage().nbytes() != piece.nbytes:
            piece = piece.clone()
        yield (shard.offset[0] + number * rows, *shard.offset[1:]), piece


def write_index(folder: Path, chunks: Iterable[Chunk]) -> int:
    """Write the index of all ranks' chunks, and return its checksum."""
    tensors: dict[str, Any] = {}
    places, checksums = {}, {}
    for chunk in chunks:
        if chunk.key not in tensors:
            kind = dcp.TensorProperties(getattr(torch, chunk.dtype))
            tensors[chunk.key] = dcp.TensorStorageMetadata(kind, torch.Size(chunk.shape), [])
        box = dcp.ChunkStorageMetadata(torch.Size(chunk.offsets), torch.Size(chunk.sizes))
        tensors[chunk.key].chunks.append(box)
        place = _StorageInfo(chunk.file, chunk.start, chunk.length)
        places[dcp.MetadataIndex(chunk.key, box.offsets)] = place
        checksums[chunk.file, chunk.start] = chunk.crc32
    for key, tensor in tensors.items():
        if sum(box.sizes.numel() for box in tensor.chunks) != tensor.size.numel():
            raise ValueError(f"the ranks' shards do not make up {key}")
    # The checksums tie each file to this index, so that one from another save is noticed.
    index = dcp.Metadata(tensors, {_CHECKSUMS: checksums}, places, version="1.0.0")
    content = pickle.dumps(index, protocol=4)
    (folder / INDEX).write_bytes(content)
    return zlib.crc32(content)


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _INDEX_NAMES.get(module, ()):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module, name)


class Reader:
    """Reads any box of any tensor of a checkpoint, whatever layout saved it."""

    def __init__(self, saved: Saved):
        self.path = saved.path
        content = (saved.path / INDEX).read_bytes()
        if zlib.crc32(content) != saved.index_crc32:
            raise damaged(saved.path, f"{INDEX} does not match its checksum")
        try:
            index = _IndexUnpickler(io.BytesIO(content)).load()
        except pickle.UnpicklingError as error:
            raise damaged(saved.path, f"{INDEX} is not a plain index: {error}") from None
        self._tensors, self._places = index.state_dict_metadata, index.storage_data
        self._checksums = (index.planner_data or {}).get(_CHECKSUMS)
        self.shapes = {key: tuple(tensor.size) for key, tensor in self._tensors.items()}

    def fill(self, key: str, shard: Shard) -> None:
        if self.shapes.get(key) != tuple(shard.shape):
            found = f"has the shape {list(self.shapes[key])}" if key in self.shapes else "is absent"
            raise JobError(
                f"The checkpoint {self.path} does not fit this job: {key}, of shape "
                f"{list(shard.shape)}, {found} there. Use the [model], [lora] and [optimizer] "
                "settings of the run that saved it."
            )
        # Assemble the shard on the host and copy it once. XLA would compile each slice's copy.
        local = shard.local.detach()
        host = local if local.is_cpu else torch.empty(local.shape, dtype=local.dtype)
        for box in self._tensors[key].chunks:
            shared = [
                range(max(want.start, at), min(want.stop, at + size))
                for want, at, size in zip(shard.box, box.offsets, box.sizes, strict=True)
            ]
            if math.prod(map(len, shared)):
                chunk = self._read(key, box)
                host[_within(shared, shard.offset)] = chunk[_within(shared, box.offsets)]
        if host is not local:
            local.copy_(host)

    def _read(self, key: str, box: dcp.ChunkStorageMetadata) -> torch.Tensor:
        place = self._places[dcp.MetadataIndex(key, box.offsets)]
        try:
            with (self.path / place.relative_path).open("rb") as stream:
                stream.seek(place.offset)
                content = stream.read(place.length)
            # torch.save writes a zip archive with checksums, which torch.load does not check.
            archive = zipfile.ZipFile(io.BytesIO(content))
            if archive.testzip():
                raise ValueError("its checksum does not match")
            found = {member.CRC for member in archive.infolist()}
            if self._checksums and self._checksums[place.relative_path, place.offset] not in found:
                raise ValueError("the file is from another save")
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except Exception as error:  # Corrupted archives fail in many ways.
            fault = f"{key} cannot be read from {place.relative_path} ({error})"
            raise damaged(self.path, fault) from None


def _within(ranges: list[range], origin: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(r.start - at, r.stop - at) for r, at in zip(ranges, origin, strict=True))
