"""The signals that ask a run to finish its step, save and exit."""

import atexit
import logging
import os
import signal
import threading
from collections.abc import Callable
from typing import Any

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)

STOPPED = os.EX_TEMPFAIL
"""The exit status, 75, of a run that a signal stopped after it had saved."""


def _announce() -> None:
    text = "Stopping after this step." + " A second Ctrl-C stops at once." * os.isatty(2)
    # Log from a thread, because the signal may have interrupted another message.
    threading.Thread(target=log.info, args=[text]).start()


class StopRequest:
    """Inside this context manager, the first stop signal sets `requested` and calls `on_request`.

    A second Ctrl-C exits at once. Other signals never do, because schedulers repeat them.
    """

    def __init__(self, on_request: Callable[[], None] = _announce) -> None:
        self.requested = False
        self._on_request = on_request
        self._interrupted = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopRequest":
        if threading.current_thread() is threading.main_thread():  # Only it may set handlers.
            self._previous = {
                number: signal.signal(number, self._handle) for number in STOP_SIGNALS
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
            # With torch loaded, exiting takes long enough for a late signal to replace the status.
            if number != signal.SIGINT:
                atexit.register(signal.signal, number, signal.SIG_IGN)

    def _handle(self, number: int, _: object) -> None:
        if number == signal.SIGINT:
            if self._interrupted:
                if os.isatty(2):
                    os.write(2, b"\x1b[?25h\n")  # Show the cursor, which a progress bar hides.
                os._exit(1)  # Raising would wait for a save that is being written.
            self._interrupted = True
        if not self.requested:
            self.requested = True
            self._on_request()
