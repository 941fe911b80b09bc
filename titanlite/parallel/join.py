"""Joining the job's other ranks, and naming the one that keeps them waiting."""

import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from urllib.parse import urlsplit

import torch.distributed as dist

from titanlite.config.schema import Comm
from titanlite.errors import RunError
from titanlite.launch.interfaces import is_loopback
from titanlite.launch.ranks import Rank, torchrun_hosts_store
from titanlite.launch.workers import LOST_A_PEER

ROLL_CALL_SECONDS = 2.0  # Less than our launcher gives the other ranks after one has failed.
MOST_RANKS_NAMED = 8

# How gloo, the stores and NCCL report a timeout.
_TIMED_OUT = re.compile(
    r"Timed out waiting|[Ww]ait timeout|timed out after|Application timeout|operation timeout"
)


@contextmanager
def joined(backend: str, rank: Rank, limits: Comm) -> Iterator[None]:
    """Create the default process group for the block. A process that runs alone needs none."""
    if rank.world_size == 1:
        yield
        return
    timeout = timedelta(seconds=limits.init_timeout_seconds)
    try:
        store = _open_store(rank, timeout)
    except (dist.DistError, OSError) as error:
        raise RunError(
            f"Rank {rank.rank} could not meet rank 0 within comm.init_timeout_seconds = "
            f"{limits.init_timeout_seconds}: {error}\nCheck that rank 0 is running, and that "
            "MASTER_ADDR and MASTER_PORT name a free port that every rank can reach."
        ) from None
    try:
        store.set(f"joined/{rank.rank}", "")
        dist.init_process_group(
            backend,
            timeout=timeout,
            world_size=rank.world_size,
            rank=rank.rank,
            store=dist.PrefixStore("groups", store),
        )
        yield
    except RuntimeError as error:
        timed_out = _TIMED_OUT.search(str(error))
        if not (timed_out or LOST_A_PEER.search(str(error))):
            raise
        absent = _named(_roll_call(store, rank))
        if not timed_out:
            raise RunError(f"Lost the connection to {absent}. Its own error says why.") from None
        in_training = f" {limits.train_timeout_seconds * 1000}ms" in str(error)
        keys = ["train_timeout_seconds"] * in_training
        if not in_training or limits.init_timeout_seconds == limits.train_timeout_seconds:
            keys.append("init_timeout_seconds")
        raise RunError(
            f"Waited {getattr(limits, keys[0])} s for {absent}, and got no answer. Look at that "
            f"rank's machine and log. If it is only slow, raise comm.{' and comm.'.join(keys)}. "
            "Run the same command again to resume from the latest checkpoint."
        ) from None
    dist.destroy_process_group()  # Not after an error, because it may wait for the other ranks.


def _open_store(rank: Rank, timeout: timedelta) -> dist.Store:
    """The key-value store through which the ranks exchange their addresses."""
    url = urlsplit(rank.init_method)
    if url.scheme == "file" or torchrun_hosts_store():
        meeting = dist.rendezvous(rank.init_method, rank.rank, rank.world_size, timeout=timeout)
        # torchrun's store may still hold the keys of an earlier attempt.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return dist.PrefixStore(f"attempt-{attempt}", next(meeting)[0])
    host = url.hostname or os.environ["MASTER_ADDR"]
    port = url.port or int(os.environ["MASTER_PORT"])
    listener = None
    if rank.nodes == 1 or is_loopback(host):  # Left to itself, the store listens on the network.
        host = "127.0.0.1"
        listener = None if rank.rank else socket.create_server((host, port)).detach()
    return dist.TCPStore(
        host,
        port,
        rank.world_size,
        is_master=rank.rank == 0,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener,
    )


def _roll_call(store: dist.Store, rank: Rank) -> list[int]:
    """Find the ranks to blame: those that never joined, or else those that do not get here.

    When one rank gives up, gloo closes its connections, so every rank that was waiting gets here
    at about the same time. The rank that they were waiting for does not.
    """
    absent = [0] if rank.rank else []  # If the store itself hangs, its host has stalled.

    def call() -> None:
        found: list[int] = []
        with suppress(RuntimeError):  # The store's host may have exited.
            store.set(f"waiting/{rank.rank}", "")
            time.sleep(ROLL_CALL_SECONDS)
            for state in ("joined", "waiting"):
                ranks = range(rank.world_size)
                found = found or [n for n in ranks if not store.check([f"{state}/{n}"])]
        absent[:] = found

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(3 * ROLL_CALL_SECONDS)
    return absent


def _named(ranks: list[int]) -> str:
    if not ranks:
        return "another rank"
    more = len(ranks) - MOST_RANKS_NAMED
    names = ", ".join(map(str, ranks[:MOST_RANKS_NAMED])) + f" and {more} more" * (more > 0)
    return f"rank{'s' * (len(ranks) > 1)} {names}"
