"""The Hugging Face Hub: downloading models, retrying requests and explaining errors."""

import errno
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from threading import Lock
from typing import Any, TypeVar

from titanlite.cache import notes
from titanlite.errors import JobError, RunError
from titanlite.watch.console import progress

log = logging.getLogger(__name__)
T = TypeVar("T")

# All in seconds.
ANSWER_LASTS = 60.0  # For this long, other ranks use one rank's answer and do not ask again.
FIRST_WAIT, LONGEST_WAIT = 1.0, 60.0
RETRY_WITHOUT_NETWORK = 10.0  # Short, because the machine may have no network at all.
RETRY_BUSY_HUB = 900.0  # After a rate limit or a server error.


def model_folder(
    name: str, revision: str | None, patterns: Sequence[str]
) -> tuple[Path, str | None]:
    """The folder of a model's files, and its commit if it is on the Hub.

    Of a Hub model, only the files that match `patterns` are downloaded.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        return path, None
    if path.exists():
        raise JobError(f"{name} is a file. Name the model's folder, or its Hub id.")

    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        folder = _download(name, revision, patterns)
        return folder, folder.name
    # One rank asks the Hub while the others wait for its answer.
    with notes("hub", [constants.HF_HUB_CACHE, name, revision, list(patterns)]) as known:
        usable = known and (is_recent(known["asked"]) or Path(known["folder"]).name == revision)
        if not (usable and all(Path(path).exists() for path in [known["folder"], *known["files"]])):
            folder = _download(name, revision, patterns)
            files = [str(path) for path in folder.rglob("*")]
            known.update(folder=str(folder), files=files, asked=time.time())
        folder = Path(known["folder"])
    return folder, folder.name


def is_recent(asked: float) -> bool:
    return time.time() - asked < ANSWER_LASTS


def _download(name: str, revision: str | None, patterns: Sequence[str]) -> Path:
    from huggingface_hub import snapshot_download

    quiet_client()
    fetch = partial(snapshot_download, name, revision=revision, allow_patterns=list(patterns))

    def fetch_or_use_cache(advance: Callable[[int], None]) -> str:
        try:
            return fetch(tqdm_class=_byte_counter(advance))
        except Exception as error:
            if temporary_fault(error):
                with suppress(FileNotFoundError):
                    return fetch(local_files_only=True)
            raise

    with explained(name), progress(f"Downloading {name}", None, "MB") as advance:
        return Path(retried(partial(fetch_or_use_cache, advance), name))


def _byte_counter(advance: Callable[[int], None]) -> Any:
    """A progress bar class for the Hub client, which draws nothing and reports megabytes."""
    from huggingface_hub.utils import tqdm

    lock, reported = Lock(), 0

    class Counter(tqdm):
        def __init__(self, *args: Any, **kwargs: Any):
            super().__init__(*args, **kwargs | {"disable": True})
            self.counts_bytes, self.bytes = kwargs.get("unit") == "B", 0

        def update(self, n: float | None = 1) -> None:
            nonlocal reported
            with lock:  # Several bars count the same bytes, so the one that is furthest is shown.
                self.bytes += int(n or 0) if self.counts_bytes else 0
                if (more := self.bytes // 10**6 - reported) > 0:
                    reported += more
                    advance(more)

    return Counter


@cache
def quiet_client() -> None:
    """Keep the Hub client from writing to the terminal, where it would break the live display."""
    from huggingface_hub.utils import disable_progress_bars

    disable_progress_bars()
    logging.getLogger("huggingface_hub").handlers = [_ClientMessages()]


class _ClientMessages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = re.sub(r"\?\S+", "", record.getMessage())  # A URL's query may hold a signature.
        log.log(min(record.levelno, logging.WARNING), "Hub: %s", message)


def retried(request: Callable[[], T], name: str, seconds: float = 0.0) -> T:
    """Call `request` until it works, or until a temporary fault has lasted too long.

    That is `seconds`, if given. Otherwise it depends on whether the Hub answers at all.
    """
    first_failure, wait = None, FIRST_WAIT
    while True:
        try:
            return request()
        except Exception as error:
            if not (fault := temporary_fault(error)):
                raise
            first_failure = time.monotonic() if first_failure is None else first_failure
            limit = seconds or (
                RETRY_BUSY_HUB if fault.startswith("HTTP") else RETRY_WITHOUT_NETWORK
            )
            if time.monotonic() + wait > first_failure + limit:
                raise
            log.warning("Reading %s failed (%s); trying again in %.0f s.", name, fault, wait)
        time.sleep(wait)
        wait = min(2 * wait, LONGEST_WAIT)


def temporary_fault(error: BaseException) -> str | None:
    """What went wrong, if the same request may work later.

    It is never the error's own text, which may hold a signed URL.
    """
    if (cause := _temporary_cause(error)) is None:
        return None
    return f"HTTP {status}" if (status := _status(cause)) else type(cause).__name__


def _temporary_cause(error: BaseException | None) -> BaseException | None:
    while error is not None:
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if "OfflineModeIsEnabled" in kinds:
            return None
        if status := _status(error):
            return error if status in (408, 429) or status >= 500 else None
        # By name, because the Hub client's HTTP library differs between its versions.
        if kinds & {"TransportError", "ConnectionError", "TimeoutError"}:
            return error
        error = error.__cause__ or error.__context__  # `datasets` hides causes with `from None`.
    return None


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


@contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn what goes wrong in asking the Hub for `name` into a `JobError`."""
    try:
        yield
    except JobError:
        raise
    except Exception as error:
        # Clients wrap the Hub's answer in errors of their own; the innermost is the most exact.
        for cause in reversed(list(_causes(_temporary_cause(error) or error))):
            if explanation := _explain(name, cause):
                raise explanation from error
        raise


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _explain(name: str, error: BaseException) -> JobError | None:
    from huggingface_hub import errors

    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    log_in = "set HF_TOKEN or run `hf auth login`"
    if isinstance(error, errors.HFValidationError):
        return JobError(f"{name} does not exist (looked from {Path.cwd()}), and is not a Hub id.")
    if isinstance(error, errors.GatedRepoError):
        return JobError(f"{name} is gated. Accept its terms on its Hub page, then {log_in}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return JobError(f"{name} has no such revision. Name a branch, tag or commit that it has.")
    if status in (401, 403, 404):
        return JobError(
            f"{name} does not exist here, and the Hub does not offer it (HTTP {status}). "
            f"Check the spelling; if it is private, {log_in}."
        )
    if status == 429:
        return RunError(f"The Hub limits the rate of requests for {name}. Wait, or {log_in}.")
    if status is not None:
        return RunError(f"The Hub answered HTTP {status} for {name}. Try again later.")
    if isinstance(error, OSError) and error.errno in (
        errno.ENOSPC,
        errno.EDQUOT,
        errno.EROFS,
        errno.EACCES,
    ):
        return RunError(
            f"Cannot store {name}: {error.strerror}. Set HF_HOME to a writable folder with room."
        )
    absent = isinstance(error, errors.OfflineModeIsEnabled | errors.LocalEntryNotFoundError)
    if absent or (temporary_fault(error) and not hasattr(error, "response")):
        return JobError(
            f"{name} does not exist here, is not in the cache, and the Hub is out of reach. Check "
            "the network and HF_HUB_OFFLINE, or run `titanlite prepare` where there is a network."
        )
    return None
