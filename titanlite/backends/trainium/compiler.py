"""Telling the user what Neuron's compiler is doing: when it runs, and why it failed."""

import logging
import os
import re
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from titanlite.errors import RunError

log = logging.getLogger(__name__)

WARM_UP = 2  # After this many runs of one kind of work, all of its graphs should be compiled.
QUIET_SECONDS = 60.0

SMALLER = (
    "Use --training.local_batch_size 1 and --activation_checkpoint.mode full, then a larger "
    "parallelism.tensor_parallel_degree or a shorter training.seq_len."
)
# Patterns in neuronx-cc's messages, with advice. The first that matches is the likely cause.
CAUSES = {
    r"NCC_(EOOM00\d|EVRF009|EXSP001)": f"A graph needs more memory than a core has. {SMALLER}",
    r"NCC_(EBVF030|EVRF007|EXTP00\d)": f"A graph has too many instructions. {SMALLER}",
    r"F137|SIGKILL|forcibly killed": "The host ran out of memory. Add swap, or take a larger one.",
    r"No space left": "A disk is full. Make room, or set TITANLITE_CACHE and TMPDIR to another.",
    r"cached failed neff": "It is cached. Add --retry_failed_compilation to NEURON_CC_FLAGS.",
    r"": f"Check that all Neuron packages are of one release. A smaller graph may work. {SMALLER}",
}


class CompileLog:
    """`count` gives the number of compilations that this process has started."""

    def __init__(self, count: Callable[[], int]) -> None:
        self.count = count
        self.runs: Counter[str] = Counter()
        self.step = 0

    @contextmanager
    def watching(self, work: str, step: int | None = None) -> Iterator[None]:
        self.step = step or self.step
        self.runs[work] += 1
        before, began, done = self.count(), time.monotonic(), threading.Event()

        def announce() -> None:
            # The compiler blocks the thread that calls it, for minutes, and prints nothing.
            due = began
            while not done.wait(1):
                if self.count() > before and time.monotonic() >= due:
                    log.info("Compiling for %s: %.0f s so far.", work, time.monotonic() - began)
                    due += QUIET_SECONDS

        threading.Thread(target=announce, daemon=True).start()
        try:
            yield
        finally:
            done.set()
        graphs, seconds = self.count() - before, time.monotonic() - began
        if graphs and self.runs[work] > WARM_UP:
            message = "Recompiled %d graph(s) for %s at step %d, after warm-up, in %.1f s."
            log.warning(message, graphs, work, self.step, seconds)
        elif graphs:
            log.info("Compiled %d graph(s) for %s in %.1f s.", graphs, work, seconds)


@contextmanager
def short_compiler_errors() -> Iterator[None]:
    """Replace a failed compilation's very long error with a short one."""
    began = time.time()
    try:
        yield
    except RuntimeError as error:
        if re.search(r"neuronx-cc|RunNeuronCC|NCC_|(?i:\bneff\b)", str(error)):
            raise failure(str(error), failure_logs(began)) from None
        if re.search(r"RESOURCE_EXHAUSTED|NRT_RESOURCE", str(error)):
            raise MemoryError from error
        raise


def failure_logs(since: float) -> list[Path]:
    """The logs of compilations that gave no NEFF: in XLA's cache, or TorchNeuron's work folder."""
    flag = re.search(r"--cache_dir[= ](\S+)", os.environ.get("NEURON_CC_FLAGS", ""))
    places = {
        "*/MODULE_*/model.log": flag[1] if flag else os.environ.get("NEURON_COMPILE_CACHE_URL"),
        "**/log-neuron-cc.txt": os.environ.get("TORCH_NEURONX_DEBUG_DIR"),
    }
    logs = [path for name, top in places.items() if top for path in Path(top).glob(name)]
    fresh = [path for path in logs if path.stat().st_mtime >= since - 1]
    return [path for path in fresh if not any(path.parent.glob("*.neff"))]


def failure(error: str, logs: list[Path]) -> RunError:
    if not logs:  # Save the error itself, so that the user can read all of it.
        descriptor, name = tempfile.mkstemp(".log", "titanlite-compiler-")
        Path(name).write_text(error, encoding="utf-8")
        os.close(descriptor)
        logs = [Path(name)]
    text = error + logs[0].read_text(encoding="utf-8", errors="replace")
    code = re.search(r"NCC_\w+", text)
    cause = next(cause for pattern, cause in CAUSES.items() if re.search(pattern, text))
    return RunError(
        f"Neuron's compiler failed{f' with {code[0]}' if code else ''}. {cause}\nLog: {logs[0]}"
    )
