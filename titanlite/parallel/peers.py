"""Messages between the ranks' host processes.

They go over gloo, so they never wait for a device. They are JSON: torch's object collectives use
pickle, with which anyone who reached a rank's socket could run code in it.
"""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from titanlite.errors import JobError, RunError

POLL_SECONDS = 0.5
_ERROR = "titanlite error"  # The key under which a JobError travels.


def host_group(timeout_seconds: int) -> dist.ProcessGroup | None:
    """A new gloo group of all ranks, or None for a process that runs alone."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return None
    return dist.new_group(backend="gloo", timeout=timedelta(seconds=timeout_seconds))


def gather(value: Any, group: dist.ProcessGroup | None, to_leader: bool = False) -> list[Any]:
    """Every rank's `value`, in rank order. With `to_leader`, the other ranks get an empty list.

    The value must be JSON data, in which tuples become lists, or a `JobError`.
    """
    if group is None:
        return [value]
    content = json.dumps(value, default=_encode).encode()
    sizes = [torch.zeros(1, dtype=torch.int64) for _ in range(group.size())]
    dist.all_gather(sizes, torch.tensor([len(content)]), group)
    # A collective needs equal sizes, and JSON ignores trailing spaces.
    padded = bytearray(content.ljust(max(map(int, sizes))))
    mine = torch.frombuffer(padded, dtype=torch.uint8)
    parts = [] if to_leader and group.rank() else [torch.empty_like(mine) for _ in sizes]
    if to_leader:
        dist.gather(mine, parts or None, group=group, group_dst=0)
    else:
        dist.all_gather(parts, mine, group)
    return [json.loads(part.numpy().tobytes(), object_hook=_decode) for part in parts]


def _encode(value: Any) -> Any:
    if isinstance(value, JobError):
        return {_ERROR: str(value), "status": value.status}
    return str(value)


def _decode(table: dict[str, Any]) -> Any:
    if _ERROR not in table:
        return table
    return (JobError if table["status"] == JobError.status else RunError)(table[_ERROR])


class Peers:
    """The main threads of all ranks. Every rank must make the same calls in the same order."""

    def __init__(self, timeout_seconds: int) -> None:
        self.group = host_group(timeout_seconds)
        self.leads = self.group is None or self.group.rank() == 0

    def any(self, flag: bool) -> bool:
        return bool(self.most(flag, torch.uint8))

    def most(self, number: int, dtype: torch.dtype = torch.int32) -> int:
        """The largest of every rank's `number`."""
        if self.group is None:
            return number
        largest = torch.tensor([number], dtype=dtype)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        return int(largest)

    def gather(self, value: Any) -> list[Any]:
        return gather(value, self.group)

    def on_leader(self, action: Callable[[], Any]) -> None:
        """Run `action` on rank 0 while the others wait. Every rank raises its `JobError`."""
        fault = None
        try:
            if self.leads:
                action()
        except JobError as error:
            fault = error
        if fault := self.gather(fault)[0]:
            raise fault

    def on_leader_without_timeout(self, action: Callable[[], Any]) -> None:
        """As `on_leader`, for long work. Rank 0 keeps telling the others that it is still busy."""
        if self.group is None:
            action()
            return
        with ThreadPoolExecutor(1) as thread:
            work = thread.submit(action if self.leads else lambda: None)
            while self.any(not wait([work], POLL_SECONDS).done):
                pass
        self.on_leader(work.result)
