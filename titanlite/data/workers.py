"""Work on several chunks at once, with the results in order."""

import logging
import multiprocessing
import os
import pickle
import signal
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import (
    BrokenExecutor,
    Executor,
    Future,
    ProcessPoolExecutor,
    ThreadPoolExecutor,
)
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from titanlite.cores import allowed_cores
from titanlite.errors import RunError

T = TypeVar("T")
R = TypeVar("R")

THREADS = 3
MOST_PROCESSES = 6  # Each holds a tokenizer of its own.
WORTH_PROCESSES = 2**25  # Bytes. Less is done before they have paid for their start.
MOST_AT_ONCE = 2**25  # Characters, so that huge documents take turns.

_work: Callable[[Any], Any]


def process_count(size: int) -> int:
    """The processes for `size` bytes of data, or 0 where threads will do.

    A tokenizer spreads its work over every core, but Python's share, which is parsing and
    templates, has one core in each process. That is enough to keep two cores busy.
    """
    cores = allowed_cores()
    return min(cores, MOST_PROCESSES) if cores > 2 and size >= WORTH_PROCESSES else 0


def worked(
    work: Callable[[T], R], items: Iterator[T], size: Callable[[T], int], processes: int
) -> Iterator[R]:
    running: deque[Future[R]] = deque()
    sizes: deque[int] = deque()
    with _processes(work, processes) if processes else ThreadPoolExecutor(THREADS) as pool:
        for item in items:
            running.append(pool.submit(_call if processes else work, item))
            sizes.append(size(item))
            while len(running) > (2 * processes or THREADS) or sum(sizes) > MOST_AT_ONCE:
                sizes.popleft()
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


@contextmanager
def _processes(work: Callable[[Any], Any], count: int) -> Iterator[Executor]:
    # A fork would inherit the cache's lock, and a tokenizer whose threads are gone.
    context = multiprocessing.get_context("spawn")
    # In a file, because a start waits for its pipe to be read, for ever if the process dies.
    with tempfile.NamedTemporaryFile() as file:
        pickle.dump(work, file)
        file.flush()
        try:
            with ProcessPoolExecutor(count, context, _start, (file.name,)) as pool:
                yield pool
        except BrokenExecutor:
            raise RunError("A tokenizing process was killed. Did memory run out?") from None


def _start(path: str) -> None:
    global _work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    logging.disable()  # The parent gives the notices, once.
    _work = pickle.loads(Path(path).read_bytes())


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _call(item: Any) -> Any:
    return _work(item)
