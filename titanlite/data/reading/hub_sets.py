"""Data sets on the Hugging Face Hub: which files they are, and how to open those."""

import logging
import posixpath
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from titanlite import hub
from titanlite.cache import notes, remembered
from titanlite.data.reading.dataset_cards import card_splits
from titanlite.data.reading.files import DataFile, chosen_split
from titanlite.data.reading.formats import FORMATS, is_readable
from titanlite.data.reading.rows import ReadOptions
from titanlite.errors import JobError, RunError
from titanlite.hub import explained, retried, temporary_fault

log = logging.getLogger(__name__)

BLOCK = 8 * 2**20  # Bytes that a stream asks for at once.


@dataclass(frozen=True)
class HubFile(DataFile):
    repo: str
    commit: str
    path: str
    retry_seconds: float
    download: bool = False
    """Whether to download the whole file into the Hub client's cache before reading it."""

    def check_unchanged(self) -> None:
        """A file at a commit cannot change."""

    def content_hash(self, whole: bool) -> str:
        return self.stamp

    def open(self) -> IO[bytes]:
        from huggingface_hub import HfFileSystem, hf_hub_download, try_to_load_from_cache

        hub.quiet_client()
        place: dict[str, Any] = {"repo_type": "dataset", "revision": self.commit}
        path = try_to_load_from_cache(self.repo, self.path, **place)
        if self.download and not isinstance(path, str):
            download = partial(hf_hub_download, self.repo, self.path, **place)
            with explained(self.repo):
                path = retried(download, self.name, self.retry_seconds)
        if isinstance(path, str):
            return Path(path).open("rb")
        remote = f"datasets/{self.repo}@{self.commit}/{self.path}"
        file = self.with_retries(HfFileSystem().open, remote, block_size=BLOCK, size=self.size)
        # The client gives up on a range within a minute. A long run should outlast an outage.
        file.cache.fetcher = partial(self.with_retries, self.exact_range, file.cache.fetcher)
        return file

    def exact_range(self, fetch: Callable[[int, int], bytes], start: int, end: int) -> bytes:
        """The client trusts any reply, but a mirror may ignore the range and send everything."""
        data = fetch(start, end)
        if len(data) == self.size:
            return data[start:end]
        if len(data) != min(end, self.size) - start:
            raise ConnectionError("the reply has another length than the range")
        return data

    def with_retries(self, request: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return retried(partial(request, *args, **kwargs), self.name, self.retry_seconds)
        except Exception as error:
            raise RunError(
                f"Cannot read {self.name} from the Hub ({type(error).__name__}). Network errors "
                "are retried for nine tenths of comm.init_timeout_seconds. To run with no network, "
                "first run `titanlite prepare` with the same steps and batch size."
            ) from None


def hub_files(
    repo: str, subset: str | None, wanted: Sequence[str], revision: str | None, retry_seconds: float
) -> list[HubFile]:
    """A split's files at one commit. What has been looked up once needs no network."""
    commit = commit_of(repo, revision)
    listed = remembered("hub", [repo, commit, subset], lambda: listing(repo, subset, commit))
    files, options = chosen_split(repo, listed["splits"], wanted), ReadOptions(**listed["options"])
    if not files or not all(is_readable(path) for path, _, _ in files):
        raise JobError(f"{repo} holds files that titanlite cannot read. It reads {FORMATS}.")
    return [
        HubFile(f"{repo}/{path}", size, blob, options, repo, commit, path, retry_seconds)
        for path, size, blob in files
    ]


def commit_of(repo: str, revision: str | None) -> str:
    if revision and re.fullmatch("[0-9a-f]{40}", revision):
        return revision
    from huggingface_hub import HfApi, constants

    hub.quiet_client()
    ask = partial(HfApi().dataset_info, repo, revision=revision, expand=["sha"], timeout=10)
    with notes("hub", [repo, revision]) as known:
        # Ranks that start together share one answer, so that the Hub gets one request.
        if known and (constants.HF_HUB_OFFLINE or hub.is_recent(known["asked"])):
            return known["commit"]
        with explained(repo):
            try:
                known["commit"] = (ask() if known else retried(ask, repo)).sha
            except Exception as error:
                if not (known and temporary_fault(error)):
                    raise
                log.warning("The Hub cannot be reached; using %s as it was last seen.", repo)
        known["asked"] = time.time()
        return known["commit"]


def listing(repo: str, subset: str | None, commit: str) -> dict[str, Any]:
    """The options to read the set with, and the path, size and hash of each split's files."""
    from huggingface_hub import HfApi
    from huggingface_hub.hf_api import RepoFile

    def ask() -> dict[str, Any]:
        urls, options = card_splits(repo, subset, commit)
        paths = {split: [url.partition(f"@{commit}/")[2] for url in urls[split]] for split in urls}
        folder = posixpath.commonpath([posixpath.dirname(p) for s in paths.values() for p in s])
        tree = HfApi().list_repo_tree(
            repo, folder or None, recursive=True, revision=commit, repo_type="dataset"
        )
        files = {f.path: (f.path, f.size, f.blob_id) for f in tree if isinstance(f, RepoFile)}
        splits = {split: [files[path] for path in paths[split]] for split in paths}
        return {"splits": splits, "options": options.changed()}

    with explained(repo):
        return retried(ask, repo)
