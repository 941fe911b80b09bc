"""Tokenize several chunks of rows at once, in threads or processes, and keep their order."""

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
MAX_PROCESSES = 6  # Each process holds its own copy of the tokenizer.
MIN_BYTES_FOR_PROCESSES = 2**25  # For less data, starting processes takes longer than it saves.
MAX_PENDING_CHARACTERS = 2**25  # This bounds the memory when single documents are huge.

_work: Callable[[Any], Any]


def process_count(size: int) -> int:
    """How many processes should tokenize `size` bytes of data, or 0 if threads are enough.

    The tokenizer uses every core by itself, but parsing and templates run in Python, on one core
    for each process. One process does that fast enough to keep two cores busy.
    """
    cores = allowed_cores()
    return min(cores, MAX_PROCESSES) if cores > 2 and size >= MIN_BYTES_FOR_PROCESSES else 0


def map_in_order(
    work: Callable[[T], R], items: Iterator[T], size: Callable[[T], int], processes: int
) -> Iterator[R]:
    """`work(item)` for each item, in order, with only a few items read ahead."""
    running: deque[Future[R]] = deque()
    sizes: deque[int] = deque()
    with _process_pool(work, processes) if processes else ThreadPoolExecutor(THREADS) as pool:
        for item in items:
            running.append(pool.submit(_call if processes else work, item))
            sizes.append(size(item))
            while len(running) > (2 * processes or THREADS) or sum(sizes) > MAX_PENDING_CHARACTERS:
                sizes.popleft()
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


@contextmanager
def _process_pool(work: Callable[[Any], Any], count: int) -> Iterator[Executor]:
    # A forked process would inherit the cache's lock, and a tokenizer whose threads are gone.
    context = multiprocessing.get_context("spawn")
    # `work` is passed in a file. Passed as an argument, it would fill the pipe to the new process,
    # and we would wait for ever if that process died before reading it.
    with tempfile.NamedTemporaryFile() as file:
        pickle.dump(work, file)
        file.flush()
        try:
            with ProcessPoolExecutor(count, context, _initialize_process, (file.name,)) as pool:
                yield pool
        except BrokenExecutor:
            raise RunError("A tokenizing process was killed. Did memory run out?") from None


def _initialize_process(path: str) -> None:
    global _work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    logging.disable()  # The parent has already logged the notices.
    _work = pickle.loads(Path(path).read_bytes())


def _end_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(1)


def _call(item: Any) -> Any:
    return _work(item)
