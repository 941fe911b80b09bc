"""Data sets on the Hugging Face Hub: which files they are, and reading them through faults.

`datasets` only says which files a subset and split mean. The files go through our own readers.
"""

import io
import logging
import posixpath
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, TypeVar

from titanlite.cache import notes, remembered
from titanlite.data.reading.files import DataFile, chosen_split
from titanlite.data.reading.formats import FORMATS, READERS, suffixes
from titanlite.errors import JobError, RunError
from titanlite.hub import explained, passing_fault

log = logging.getLogger(__name__)
T = TypeVar("T")

BLOCK = 8 * 2**20
ANSWER_LASTS = 60.0
FIRST_WAIT, LONGEST_WAIT = 1.0, 60.0
# Seconds that a fault may last. At the start there may be no network at all.
PATIENCE_AT_START, PATIENCE_WITH_RATE_LIMITS = 10.0, 900.0


def retried(request: Callable[[], T], name: str, patience: float) -> T:
    started, wait = time.monotonic(), FIRST_WAIT
    while True:
        try:
            return request()
        except Exception as error:
            fault = passing_fault(error)
            limit = max(patience, PATIENCE_WITH_RATE_LIMITS if fault == "HTTP 429" else 0)
            if not fault or time.monotonic() + wait > started + limit:
                raise
            log.warning("Reading %s failed (%s); trying again in %.0f s.", name, fault, wait)
        time.sleep(wait)
        wait = min(2 * wait, LONGEST_WAIT)


@dataclass(frozen=True)
class HubFile(DataFile):
    repo: str
    commit: str
    path: str
    patience: float
    download: bool = False

    def check_unchanged(self) -> None:
        """A file at a commit cannot change."""

    def content(self, whole: bool) -> str:
        return self.stamp

    def open(self) -> IO[bytes]:
        """From the Hub client's cache, where `download` puts it, or else in ranges."""
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        place: dict[str, Any] = {"repo_type": "dataset", "revision": self.commit}
        path = try_to_load_from_cache(self.repo, self.path, **place)
        if self.download:
            with explained(self.repo):
                path = retried(
                    partial(hf_hub_download, self.repo, self.path, **place),
                    self.name,
                    self.patience,
                )
        return (
            Path(path).open("rb")
            if isinstance(path, str)
            else io.BufferedReader(RemoteBytes(self), BLOCK)
        )

    def fetch(self, start: int, end: int) -> bytes:
        from huggingface_hub import constants, get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        response = get_session().get(
            hf_hub_url(self.repo, self.path, repo_type="dataset", revision=self.commit),
            headers={**build_hf_headers(), "Range": f"bytes={start}-{end - 1}"},
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
        )
        hf_raise_for_status(response)
        # A mirror may ignore the range and send the whole file.
        data = response.content if response.status_code == 206 else response.content[start:end]
        if len(data) != end - start:
            raise ConnectionError("the reply was cut short")
        return data


class RemoteBytes(io.RawIOBase):
    """A Hub file read in ranges, so that a fault costs one range and never the place."""

    def __init__(self, file: HubFile):
        self.file, self.at = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.at = offset + (0, self.at, self.file.size)[whence]
        return self.at

    def readinto(self, buffer: Any) -> int:
        start, end = self.at, min(self.at + len(buffer), self.at + BLOCK, self.file.size)
        if start >= end:
            return 0
        try:
            buffer[: end - start] = retried(
                lambda: self.file.fetch(start, end), self.file.name, self.file.patience
            )
        except Exception as error:
            raise RunError(
                f"Cannot read {self.file.name} from the Hub ({type(error).__name__}). A passing "
                "fault is waited out for nearly comm.init_timeout_seconds. To run with "
                "no network, first run `titanlite prepare` with the same steps and batch size."
            ) from None
        self.at = end
        return end - start

    def readall(self) -> bytes:  # The default asks for 8 KB at a time.
        return b"".join(iter(lambda: self.read(BLOCK), b""))


def hub_files(
    repo: str, subset: str | None, wanted: Sequence[str], revision: str | None, patience: float
) -> list[HubFile]:
    """A split's files at one commit. What has been looked up once needs no network."""
    commit = commit_of(repo, revision)
    splits = remembered("hub", [repo, commit, subset], lambda: listing(repo, subset, commit))
    files = chosen_split(repo, splits, wanted)
    if not files or any(suffixes(path)[0] not in READERS for path, _, _ in files):
        raise JobError(f"{repo} holds files that titanlite cannot read. It reads {FORMATS}.")
    return [
        HubFile(f"{repo}/{path}", size, blob, repo, commit, path, patience)
        for path, size, blob in files
    ]


def commit_of(repo: str, revision: str | None) -> str:
    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    from huggingface_hub import HfApi, constants

    ask = partial(HfApi().dataset_info, repo, revision=revision, expand=["sha"], timeout=10)
    with notes("hub", [repo, revision]) as known:
        # Ranks that start together share one answer, and the Hub gets one request.
        if known and (constants.HF_HUB_OFFLINE or time.time() - known["asked"] < ANSWER_LASTS):
            return known["commit"]
        with explained(repo):
            try:
                known["commit"] = (ask() if known else retried(ask, repo, PATIENCE_AT_START)).sha
            except Exception as error:
                if not (known and passing_fault(error)):
                    raise
                log.warning("The Hub cannot be reached; using %s as it was last seen.", repo)
        known["asked"] = time.time()
        return known["commit"]


def listing(repo: str, subset: str | None, commit: str) -> dict[str, list[tuple[str, int, str]]]:
    """Each split's files: path, size and the hash of the content."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    def ask() -> dict[str, list[tuple[str, int, str]]]:
        splits = {
            split: [url.partition(f"@{commit}/")[2] for url in urls]
            for split, urls in split_files(repo, subset, commit).items()
        }
        folder = posixpath.commonpath([posixpath.dirname(p) for s in splits.values() for p in s])
        tree = HfApi().list_repo_tree(
            repo, folder or None, recursive=True, revision=commit, repo_type="dataset"
        )
        files = {f.path: (f.path, f.size, f.blob_id) for f in tree if isinstance(f, RepoFile)}
        return {split: [files[path] for path in paths] for split, paths in splits.items()}

    with explained(repo):
        return retried(ask, repo, PATIENCE_AT_START)


def split_files(name: str, subset: str | None, commit: str | None) -> dict[str, list[str]]:
    """The files of each split of a Hub set, or of a folder that is laid out like one."""
    import datasets

    datasets.disable_progress_bars()
    try:
        files = datasets.load_dataset_builder(name, subset, revision=commit).config.data_files
    except (ValueError, RuntimeError, FileNotFoundError) as error:
        reason = str(error).partition("Example of usage")[0].strip()
        raise JobError(
            f"Cannot open the data set {name} (a config is data.subset): {reason}"
        ) from error
    return {str(split): list(paths) for split, paths in files.items()}
