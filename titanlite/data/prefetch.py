"""Making the next batches in a background thread while the device works on this one."""

import threading
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from titanlite.errors import JobError

T = TypeVar("T")

AHEAD = 4
PATIENCE_SECONDS = 5


def prefetched(items: Iterator[T], give_up: Callable[[], bool]) -> Generator[T, None, None]:
    """Yield the endless `items`. End early if one is late and `give_up()` is true.

    An error is raised when its item's turn comes, so no earlier item is lost.
    """
    from torchdata.nodes import IterableWrapper, Prefetcher  # This imports torch.

    working, waiting, closed = threading.Lock(), threading.Event(), threading.Event()

    def items_or_error() -> Iterator[T | JobError]:
        try:
            while True:
                with working:
                    item = next(items)
                yield item
        except JobError as error:  # Passed as a value, or torchdata would add a traceback to it.
            yield error

    def stop() -> None:
        closed.set()
        source.iterable = ()
        prefetcher.reset()  # Ends the thread, and any call of `next` that is waiting for it.

    def watch() -> None:
        """A stream can wait many minutes for the network, and a stop signal must not wait too."""
        while not closed.wait(PATIENCE_SECONDS):
            if waiting.is_set() and give_up():
                stop()

    source = IterableWrapper(items_or_error())
    prefetcher = Prefetcher(source, AHEAD, snapshot_frequency=0)  # Batches carry their position.
    prefetcher.reset()
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        while not closed.is_set():
            waiting.set()
            item = next(prefetcher, None)
            waiting.clear()
            if item is None:
                return
            if isinstance(item, JobError):
                raise item
            yield item
    finally:
        closed.set()
        watcher.join()
        stop()
        # Let the item in progress finish, so that Python does not exit from under a tokenizer.
        if working.acquire(timeout=PATIENCE_SECONDS):
            working.release()
