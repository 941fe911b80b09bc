"""Saving checkpoints during training, and loading them under any parallel layout."""

import json
import logging
import math
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from titanlite import files
from titanlite.config import schema
from titanlite.errors import RunError
from titanlite.models.shard import Shard
from titanlite.parallel.peers import gather
from titanlite.run.checkpoints import catalog, tensors
from titanlite.run.checkpoints.catalog import Saved

log = logging.getLogger(__name__)


def load(saved: Saved, state: dict[str, Shard]) -> None:
    """Fill the shards in place. Ranks do not communicate, and may ask for any of the keys."""
    reader = tensors.Reader(saved)
    for key, shard in state.items():
        reader.fill(key, shard)


class Checkpoints:
    """Saves one run's checkpoints. Every rank must make the same calls.

    Background saves use the gloo `group` from their own thread, so nothing else may use it then.
    `run` holds the keys of `progress` that say what the run validates on.
    """

    def __init__(
        self,
        folder: Path,
        settings: schema.Checkpoint,
        group: dist.ProcessGroup | None,
        run: dict[str, Any] | None = None,
    ):
        self._folder, self._settings, self._group = folder, settings, group
        self._rank = group.rank() if group else 0
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None
        self._writes: dict[str, bool] = {}
        self._buffers: dict[str, torch.Tensor] = {}
        best = catalog.best_in(folder, run)
        self._lowest_loss = best.validation_loss if best else None

    def is_best(self, validation_loss: float | None) -> bool:
        """Whether `keep_best` wants a checkpoint of a step with this loss."""
        lowest = math.inf if self._lowest_loss is None else self._lowest_loss
        return self._settings.keep_best and validation_loss is not None and validation_loss < lowest

    def save(
        self,
        step: int,
        state: dict[str, Shard],
        progress: dict[str, Any],
        validation_loss: float | None = None,
        last: bool = False,
    ) -> None:
        """Write `step-N`. In the background, this returns once the state is in host memory.

        No training follows the `last` save, so it is written directly, without a host copy.
        """
        self.wait()
        if self.is_best(validation_loss):
            self._lowest_loss = validation_loss
        if self._writes.keys() != state.keys():
            self._writes = self._assign_writers(state)
        mine = {key: shard for key, shard in state.items() if self._writes[key]}
        manifest = {
            "step": step,
            "validation_loss": validation_loss,
            "has_optimizer": any(key.startswith("optimizer.") for key in state),
            "progress": json.loads(json.dumps(progress, default=str)),  # A deep copy.
        }
        if last or self._settings.async_mode == "disabled":
            self._write(mine, manifest)
        else:
            self._pending = self._thread.submit(self._write, self._copy_to_host(mine), manifest)

    def check(self) -> None:
        """Raise RunError if a background save has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Return when the latest save is complete on disk."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _assign_writers(self, state: dict[str, Shard]) -> dict[str, bool]:
        """Whether this rank writes each key.

        Where several ranks hold the same shard, the one with the least to write so far writes it.
        """
        boxes = [(key, shard.offset, shard.local.numel()) for key, shard in state.items()]
        holders: dict[tuple[str, tuple[int, ...], int], list[int]] = {}
        for rank, held in enumerate(by_rank := gather(boxes, self._group)):
            for key, offset, size in held:
                holders.setdefault((key, tuple(offset), size), []).append(rank)
        loads = [0] * len(by_rank)
        writes = dict.fromkeys(state, False)
        for (key, _, size), ranks in holders.items():
            writer = min(ranks, key=loads.__getitem__)
            loads[writer] += size
            if writer == self._rank and size:
                writes[key] = True
        return writes

    def _copy_to_host(self, shards: dict[str, Shard]) -> dict[str, Shard]:
        pin = self._settings.async_mode == "async_with_pinned_mem"
        for key, shard in shards.items():
            local = shard.local.detach()
            if key not in self._buffers:
                self._buffers[key] = torch.empty(
                    local.shape, dtype=local.dtype, device="cpu", pin_memory=pin and local.is_cuda
                )
            self._buffers[key].copy_(local)
        return {key: shard.holding(self._buffers[key]) for key, shard in shards.items()}

    def _write(self, shards: dict[str, Shard], manifest: dict[str, Any]) -> None:
        path = self._folder / f"step-{manifest['step']}"
        draft = files.draft_of(path)
        chunks, fault = [], None
        try:
            draft.mkdir(parents=True, exist_ok=True)
            chunks = tensors.write_shards(draft / f"__{self._rank}_0.distcp", shards)
        except Exception as error:  # The other ranks must be told of any failure.
            fault = _reason(error)
        self._raise_together(path, fault)
        by_rank = gather(chunks, self._group, to_leader=True)
        try:
            if self._rank == 0:
                self._commit(path, [tensors.Chunk(*fields) for fields in chain(*by_rank)], manifest)
        except Exception as error:
            fault = _reason(error)
        self._raise_together(path, fault)

    def _commit(self, path: Path, chunks: list[tensors.Chunk], manifest: dict[str, Any]) -> None:
        """On rank 0: write the index and manifest, publish the draft, and delete old saves."""
        draft = files.draft_of(path)
        sizes = {chunk.file: chunk.start + chunk.length for chunk in chunks}
        if unseen := [name for name in sizes if not (draft / name).exists()]:
            raise OSError(f"rank 0 does not see {unseen[0]}; all nodes must share the folder")
        checksum = tensors.write_index(draft, chunks)
        sizes[catalog.INDEX] = (draft / catalog.INDEX).stat().st_size
        Saved(path, file_sizes=sizes, index_crc32=checksum, **manifest).write_manifest(draft)
        files.publish(path)
        log.info("Saved %s", path)
        if keep := self._settings.keep_latest_k:
            best = catalog.best_of_each_set(self._folder) if self._settings.keep_best else []
            # A folder that is damaged, renamed or not ours is not listed, and so is never deleted.
            for old in list(catalog.described(self._folder))[keep:]:
                if old not in best:
                    files.remove(old.path)

    def _raise_together(self, path: Path, fault: str | None) -> None:
        """If any rank has a fault, delete the draft and raise on every rank."""
        if fault := next(filter(None, gather(fault, self._group)), None):
            shutil.rmtree(files.draft_of(path), ignore_errors=True)
            raise RunError(
                f"Could not save {path}: {fault}. Earlier checkpoints are intact. Fix that, and "
                "run the same command again to resume from the latest."
            )


def _reason(error: Exception) -> str:
    # When a write fails, torch.save raises a second error on closing its archive.
    return str(error.__context__ if isinstance(error.__context__, OSError) else error)
