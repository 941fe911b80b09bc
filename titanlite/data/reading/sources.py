"""The data sets that a job names for training and validation, as lists of files."""

import codecs
import io
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from titanlite.cache import digest, notes
from titanlite.config.schema import Comm, DataFormat, Job
from titanlite.data.reading.files import WHOLE, DataFile, chosen_split
from titanlite.data.reading.folders import local_files
from titanlite.data.reading.formats import is_readable
from titanlite.data.reading.holdout import RowHasher
from titanlite.data.reading.hub_sets import HubFile, hub_files
from titanlite.data.reading.rows import START, Cursor, ReadOptions, Record, Row
from titanlite.errors import JobError

log = logging.getLogger(__name__)

C4_SPLITS = {"c4": "train", "c4_validation": "validation", "c4_test": "train"}
C4_TEST_DOCUMENTS = 2000
WHOLLY_HASHED_BYTES = 2**32  # Of a larger stream, only both ends of each file are hashed.


@dataclass(frozen=True)
class PythonDocs(DataFile):
    """The topics behind `help()`, which ship with Python."""

    def check_unchanged(self) -> None:
        """There is no file to check."""

    def content_hash(self, whole: bool) -> str:
        return digest([record.row.values for record in self.records(START)])

    def records(self, start: Cursor) -> Iterator[Record]:
        from pydoc_data.topics import topics

        for number, (topic, text) in list(enumerate(topics.items(), 1))[start.passed :]:
            row = Row({"text": text}, f"python_docs, topic {topic}")
            yield Record(row, Cursor(0, number), number / len(topics))


@dataclass(frozen=True)
class Source:
    """One data set: its files, and which of their rows are used."""

    name: str
    format: DataFormat
    files: Sequence[DataFile]
    streaming: bool = False
    weight: float = 1.0
    limit: int | None = None
    """If set, only this many rows of each file are read."""
    side: tuple[float, float] = (0.0, 1.0)
    """Only rows whose hash falls in this range are used. A holdout has two such sides."""

    @cached_property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def is_held_out(self) -> bool:
        return self.side[1] < 1

    @property
    def commit(self) -> str | None:
        return self.files[0].commit if isinstance(self.files[0], HubFile) else None

    @cached_property
    def content(self) -> str:
        """Identifies the rows, wherever their files are. Checkpoints of streams store it."""
        key = [self.file_hashes(whole=not self.streaming), self.limit, self.side]
        options = self.files[0].options.changed()
        return digest([*key, options] if options else key)

    @cached_property
    def files_hash(self) -> str:
        """Identifies the files' bytes. Unlike `content`, it covers all of a stream's files."""
        return digest(self.file_hashes(not self.streaming or self.size <= WHOLLY_HASHED_BYTES))

    def file_hashes(self, whole: bool) -> list[str]:
        """The hashes are kept in the cache, so an unchanged file is read only once."""
        with notes("hashes", [str(Path(self.name).absolute()), whole]) as known:
            for file in self.files:
                if not file.stamp or known.get(file.name, [None])[0] != file.stamp:
                    known[file.name] = [file.stamp, file.content_hash(whole)]
            return [known[file.name][1] for file in self.files]

    def modified_after(self, time: float) -> bool:
        """Whether a local data file, its folder or the chat template is newer than `time`."""
        names = [self.name, self.format.chat_template, *(file.name for file in self.files)]
        paths = (Path(name).expanduser() for name in names if name)
        return any(path.exists() and path.stat().st_mtime > time for path in paths)

    def downloading(self) -> "Source":
        """The same source, with Hub files downloaded whole and kept, for reading all of it."""
        files = [
            replace(f, download=not self.limit) if isinstance(f, HubFile) else f for f in self.files
        ]
        return replace(self, files=files)

    def records(self, file: DataFile, start: Cursor) -> Iterator[Record]:
        for record in file.records(start):
            if self.limit and record.after.passed > self.limit:
                return
            if not is_blank(record.row) and self.on_this_side(record.row):
                yield record

    def rows(self) -> Iterator[Row]:
        return (record.row for file in self.files for record in self.records(file, START))

    @cached_property
    def hasher(self) -> RowHasher:
        return RowHasher(self.format)

    def on_this_side(self, row: Row) -> bool:
        return self.side == (0.0, 1.0) or self.side[0] <= self.hasher.point(row) < self.side[1]

    def no_rows(self) -> JobError:
        if self.side[0]:
            return JobError(
                f"validation.holdout leaves no row of {self.name} to train on. Lower it."
            )
        if self.is_held_out:
            return JobError(
                f"validation.holdout = {self.side[1]:g} holds out no row of {self.name}. Raise it, "
                "or name a validation.dataset."
            )
        return JobError(f"{self.name} has no rows.")


def is_blank(row: Row) -> bool:
    for cell in row.values.values():
        if cell is not None and not (isinstance(cell, str) and (not cell or cell.isspace())):
            return False
    return True


def is_hub_id(name: str) -> bool:
    """Whether `name` is `owner/name`, with no data file's suffix and no local folder `owner`."""
    return (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) is not None
        and not is_readable(name)
        and not Path(name).parent.exists()
    )


def is_streamed(dataset: str | None, format: DataFormat) -> bool:
    return dataset in ("c4", "c4_validation") if format.streaming is None else format.streaming


def open_source(
    dataset: str, path: str | None, format: DataFormat, splits: Sequence[str], comm: Comm
) -> Source:
    """Find the files of the first of `splits` that the data set has."""
    name, subset, limit = path or dataset, format.subset, None
    streaming = is_streamed(dataset, format)
    files: Sequence[DataFile]
    if dataset in C4_SPLITS:
        name, splits = path or "allenai/c4", [C4_SPLITS[dataset], WHOLE]
        if is_hub_id(name) or Path(name, "en").is_dir():
            subset = subset or "en"
        if dataset == "c4_test":
            limit = None if path else C4_TEST_DOCUMENTS
    elif path and Path(dataset).exists():
        raise JobError(
            f'The data set is named twice: "{dataset}" and dataset_path = "{path}". Remove one.'
        )

    if name == "python_docs":
        files = chosen_split(name, {WHOLE: [PythonDocs(name, 2**19, "", ReadOptions())]}, splits)
    elif is_hub_id(name):
        # Give up before the other ranks time out, so that the error names the network.
        retry_seconds = 0.9 * comm.init_timeout_seconds
        files = hub_files(name, subset, splits, format.revision, retry_seconds)
        files = files[:1] if limit else files
    else:
        if format.revision:
            log.warning(
                "The revision %s has no effect: %s is not on the Hub.", format.revision, name
            )
        files = local_files(name, subset, splits)

    encoding = codec_name(format.encoding or files[0].options.encoding)
    options = replace(files[0].options, encoding=encoding)
    files = [replace(file, options=options) for file in files]
    return Source(path or dataset, format, files, streaming, limit=limit)


def codec_name(encoding: str | None) -> str | None:
    """Python's own name for an encoding, or None for UTF-8."""
    try:  # Unlike a look-up, this also refuses codecs that are not for text, such as zlib.
        io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
    except (LookupError, ValueError):
        raise JobError(
            f'data.encoding = "{encoding}" is not a text encoding. Use one of Python\'s names for '
            'them, such as "cp1252", "utf-16" or "shift_jis".'
        ) from None
    name = codecs.lookup(encoding or "utf-8").name
    return None if name in ("utf-8", "utf-8-sig") else name


def format_of(section: DataFormat, **changes: Any) -> DataFormat:
    return DataFormat(**{key: getattr(section, key) for key in DataFormat.model_fields} | changes)


def named_sets(job: Job, split: str | None = None) -> list[Source]:
    """The training set or each set of the mix, with no holdout. `split` overrides their own."""

    def opened(dataset: str, path: str | None, section: DataFormat) -> Source:
        splits = [split or section.split]
        if split and dataset in C4_SPLITS:
            dataset = {"validation": "c4_validation"}.get(split, "allenai/c4")
        if split is None and section.split == "train":
            splits.append(WHOLE)
        return open_source(dataset, path, format_of(section), splits, job.comm)

    if job.data.mix:
        return [
            replace(opened(part.dataset, part.dataset_path, part), weight=part.weight)
            for part in job.data.mix
        ]
    if not job.training.dataset:
        raise JobError("The job names no data. Set training.dataset.")
    return [opened(job.training.dataset, job.training.dataset_path, job.data)]


def training_sources(job: Job) -> list[Source]:
    """The training sets, without the rows and files that validation uses.

    A holdout stays out with validation off too, because `eval` may score it later.
    """
    side = (job.validation.holdout or 0.0, 1.0)
    sources = [replace(source, side=side) for source in named_sets(job)]
    may_overlap = any(len(source.files) > 1 and not source.commit for source in sources)
    if job.validation.holdout or not may_overlap:
        return sources
    scored = file_identities(separate_validation_sources(job, sources))
    return [
        replace(s, files=[f for f in s.files if f.identity not in scored] or s.files)
        for s in sources
    ]


def validation_sources(job: Job, training: Sequence[Source]) -> list[Source]:
    validation = job.validation
    if validation.enable and validation.holdout:
        return [replace(source, side=(0.0, validation.holdout)) for source in training]
    sources, trained = separate_validation_sources(job, training), file_identities(training)
    both = [file.name for source in sources for file in source.files if file.identity in trained]
    if both and not validation.split and has_splits(validation.dataset or ""):
        raise JobError(
            f"validation.dataset, {validation.dataset}, has no validation or test split, so it "
            "would score the rows that are trained on. Use validation.holdout in its place, or "
            "name a split in validation.split."
        )
    if both:  # The job names the same data twice, so this is taken to be on purpose.
        log.warning(
            "%s is both trained and validated on, so the validation loss will be too low. "
            "validation.holdout keeps rows apart.",
            both[0],
        )
    return sources


def has_splits(dataset: str) -> bool:
    return is_hub_id(dataset) or Path(dataset).expanduser().is_dir()


def file_identities(sources: Sequence[Source]) -> set[tuple[str, str]]:
    return {file.identity for source in sources for file in source.files}


def separate_validation_sources(job: Job, training: Sequence[Source]) -> list[Source]:
    """The sets that `validation.dataset` or `validation.split` names."""
    validation, data = job.validation, job.data
    if not validation.enable:
        return []
    if validation.dataset:
        same = validation.dataset == job.training.dataset
        format = format_of(
            data,
            subset=validation.subset or (data.subset if same else None),
            revision=validation.revision or (training[0].commit if same else None),
        )
        splits = [validation.split] if validation.split else ["validation", "test", "train", WHOLE]
        return [open_source(validation.dataset, validation.dataset_path, format, splits, job.comm)]
    if validation.split:
        return named_sets(job, validation.split)
    raise JobError("Validation is on, but has no data. Set validation.dataset, .split or .holdout.")
