"""Tokenizing a data set into two flat arrays, and keeping those in the cache."""

import hashlib
import itertools
import json
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from titanlite.cache import MORE_ROOM, built, cache_root, entry, free_bytes, progress_file
from titanlite.data.batch import IGNORE
from titanlite.data.examples.encoder import Encoder, Example
from titanlite.data.examples.tally import RowTally
from titanlite.data.reading.rows import START, Cursor, Row
from titanlite.data.reading.sources import Source
from titanlite.data.workers import map_in_order, process_count
from titanlite.errors import RunError
from titanlite.files import read_json
from titanlite.watch.console import progress

CHUNK_ROWS, CHUNK_CHARACTERS = 4096, 2**19
MAPPED_BYTES = 2**22  # Smaller files are read, because each mapping holds a file descriptor.
NO_HASHES = np.zeros(0, "<u8")
id_hasher = partial(hashlib.blake2b, digest_size=8)

ENTRY = np.dtype(
    [
        ("ids", "<i8"),  # Where the example starts in `values`.
        ("labels", "<i8"),  # Where its labels start. Equal to `ids` if every token is trained.
        ("length", "<i4"),
        ("trained", "<i4"),
        ("splittable", "?"),
        ("hash", "<u8"),  # Of the ids up to the last trained one, to find leaks in a holdout.
    ]
)
# A group is stored and packed as one example. These further fields say how it divides.
GROUP_ENTRY = np.dtype([*ENTRY.descr, ("first_length", "<i4"), ("value", "<f4")])
# The index of a conversation, and the length and hash that it would have if it ended at an answer.
ANSWER_END = np.dtype([("example", "<i8"), ("length", "<i4"), ("hash", "<u8")])


@dataclass(frozen=True)
class Tokens:
    values: np.ndarray
    """int32: token ids, and unshifted labels."""
    index: np.ndarray
    """An `ENTRY` for each example, or a `GROUP_ENTRY` for each group."""

    @property
    def grouped(self) -> bool:
        return self.index.dtype == GROUP_ENTRY

    def too_long(self, seq_len: int) -> np.ndarray:
        """The indices of the conversations that do not fit in a sequence."""
        return np.flatnonzero(~self.index["splittable"] & (self.index["length"] > seq_len))

    def without(self, hashes: np.ndarray) -> "Tokens":
        """The same tokens, without the examples whose hash is in the sorted array `hashes`.

        Where such an example is the start of a longer conversation, that start loses its labels.
        """
        if not len(hashes):
            return self
        kept = Tokens(self.values, self.index[~is_among(self.index["hash"], hashes)])
        answers = np.fromiter(kept.answer_ends(), ANSWER_END)
        answers = answers[is_among(answers["hash"], hashes)]
        if not len(answers):
            return kept
        values = np.array(self.values)
        for example, end, _ in answers.tolist():
            labels = values[kept.index["labels"][example] :][1:end]
            kept.index["trained"][example] -= np.count_nonzero(labels != IGNORE)
            labels[:] = IGNORE
        return Tokens(values, kept.index)

    def answer_ends(self) -> Iterator[tuple[int, int, int]]:
        """Yield an `ANSWER_END` for each answer that untrained tokens follow."""
        if self.grouped:  # A group is kept or left out as a whole.
            return
        for example in np.flatnonzero(~self.index["splittable"]):
            ids, labels, length, *_ = self.index[example].item()
            trained = self.values[labels + 1 : labels + length] != IGNORE
            ends = (np.flatnonzero(trained[:-1] & ~trained[1:]) + 2).tolist()
            hasher = id_hasher()
            for start, end in itertools.pairwise([0, *ends]):
                hasher.update(self.values[ids + start : ids + end].data)
                yield int(example), end, int.from_bytes(hasher.digest(), "little")


def is_among(own: np.ndarray, sorted_hashes: np.ndarray) -> np.ndarray:
    return sorted_hashes.take(np.searchsorted(sorted_hashes, own), mode="clip") == own


@dataclass
class UsedIds:
    """The distinct token ids of a set's examples."""

    inputs: set[int] = field(default_factory=set)
    labels: set[int] = field(default_factory=set)
    """Those that are trained."""
    conversations: set[int] = field(default_factory=set)
    """Those in examples that are not documents."""

    def add(self, tokens: Tokens) -> None:
        """Add the ids of `tokens`, as `flatten` returned them."""
        lengths = tokens.index["length"]
        count = int(lengths.sum())
        ids, labels = tokens.values[:count], tokens.values[len(tokens.values) - count :]
        trained = labels != IGNORE
        trained[(np.cumsum(lengths) - lengths)[lengths > 0]] = False
        in_conversation = np.repeat(~tokens.index["splittable"], lengths)
        for used, values in (
            (self.inputs, ids),
            (self.labels, labels[trained]),
            (self.conversations, ids[in_conversation]),
        ):
            used.update(np.flatnonzero(np.bincount(values)).tolist())


def flatten(examples: Sequence[Example]) -> Tokens:
    if not examples:
        return Tokens(np.zeros(0, "<i4"), np.zeros(0, ENTRY))
    lengths = np.array([len(example.input_ids) for example in examples])
    ids = np.concatenate([example.input_ids for example in examples]).astype("<i4", copy=False)
    labels = np.concatenate([example.labels for example in examples]).astype("<i4", copy=False)
    starts = np.cumsum(lengths) - lengths
    firsts = starts[lengths > 0]  # Nothing predicts a first token, so its label is never read.
    labels[firsts] = ids[firsts]
    own_labels = not np.array_equal(ids, labels)

    groups = [example.group for example in examples if example.group]
    index = np.zeros(len(examples), GROUP_ENTRY if groups else ENTRY)
    index["ids"], index["labels"], index["length"] = starts, starts + own_labels * len(ids), lengths
    index["trained"][lengths > 0] = np.add.reduceat(labels != IGNORE, firsts, dtype="<i4") - 1
    index["splittable"] = [example.splittable for example in examples]
    ends, has_trained = starts + lengths, index["trained"] > 0
    labelled = np.flatnonzero(labels != IGNORE)
    ends[has_trained] = labelled[np.searchsorted(labelled, ends[has_trained]) - 1] + 1
    if groups:
        index["first_length"], index["value"], own_lengths = zip(*groups, strict=True)
        ends = starts + own_lengths
        # A score head is trained once on each example, and on no token's label.
        index["trained"][~has_trained] = (1 + (index["first_length"] < lengths))[~has_trained]
    hashes = (
        id_hasher(ids[start:end].data).digest()
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
    )
    index["hash"] = np.frombuffer(b"".join(hashes), "<u8")
    return Tokens(np.concatenate([ids, labels]) if own_labels else ids, index)


def characters(row: Row) -> int:
    return sum(map(len, map(str, row.values.values())))


class Chunk(NamedTuple):
    """Rows that are tokenized together."""

    rows: list[Row]
    characters: int
    file: int
    after: Cursor
    read: float
    """Bytes of the source up to the chunk's end."""


def chunks(
    source: Source, most: int, first_file: int = 0, start: Cursor = START
) -> Generator[Chunk, None, None]:
    """The rows from `start` in `first_file` on, in chunks of about `most` characters."""
    rows, size, before = [], 0, 0
    for number, file in enumerate(source.files[first_file:], first_file):
        for row, after, share in source.records(file, start if number == first_file else START):
            rows.append(row)
            size += characters(row)
            if size >= most or len(rows) >= CHUNK_ROWS:
                file.check_unchanged()
                done = after.passed / source.limit if source.limit else share
                yield Chunk(rows, size, number, after, before + file.size * done)
                rows, size = [], 0
        before += file.size
    if rows:
        yield Chunk(rows, size, len(source.files), START, before)


class EncodedChunk(NamedTuple):
    tokens: Tokens
    longest: tuple[int, str]
    """The length and place of the longest conversation."""
    read: float
    tally: RowTally


def encode_chunk(encoder: Encoder, chunk: Chunk) -> EncodedChunk:
    tally = RowTally()
    examples = encoder.encode(chunk.rows, tally)
    conversations = (example for example in examples if not example.splittable)
    found = max(conversations, key=lambda example: len(example.input_ids), default=None)
    longest = (len(found.input_ids), chunk.rows[found.row].where) if found else (0, "")
    return EncodedChunk(flatten(examples), longest, chunk.read, tally)


def encoded_chunks(source: Source, encoder: Encoder) -> Generator[EncodedChunk, None, None]:
    rest, encode = chunks(source, CHUNK_CHARACTERS), partial(encode_chunk, encoder)
    # The first chunk is encoded in this process, because a worker's warnings are not shown.
    yield from map(encode, itertools.islice(rest, 1))
    processes = process_count(source.size)
    yield from map_in_order(encode, rest, lambda chunk: chunk.characters, processes)


def check_room(name: str, needed: float) -> None:
    if needed > (free := free_bytes()):
        raise RunError(
            f"The tokens of {name} need about {needed / 2**30:,.1f} GiB more, but {cache_root()} "
            f"has {free / 2**30:,.1f} GiB free. {MORE_ROOM} Or set data.streaming = true."
        )


def write_tokens(folder: Path, source: Source, encoder: Encoder, report: Path) -> None:
    # Ids, labels and lengths are hashed apart, so that the fingerprint does not depend on where
    # the chunks end.
    hashers = [hashlib.sha256() for _ in range(3)]
    groups_hasher = hashlib.sha256()
    used, tally = UsedIds(), RowTally()
    longest, written, shown = (0, ""), 0, 0
    with (
        (folder / "values").open("wb") as values,
        (folder / "index").open("wb") as index,
        progress(f"Tokenizing {source.name}", -(-source.size // 10**6), "MB") as advance,
        closing(encoded_chunks(source, encoder)) as results,
    ):
        for tokens, longest_here, read, tally_here in results:
            lengths = tokens.index["length"].copy()
            count = int(lengths.sum())
            for hasher, array in zip(
                hashers,
                (tokens.values[:count], tokens.values[len(tokens.values) - count :], lengths),
                strict=True,
            ):
                hasher.update(array.data)
            if tokens.grouped:
                groups_hasher.update(
                    np.c_[tokens.index["first_length"], tokens.index["value"]].data
                )
            used.add(tokens)
            tally.add(tally_here)
            longest = max(longest, longest_here)

            tokens.index["ids"] += written
            tokens.index["labels"] += written
            values.write(tokens.values.data)
            index.write(tokens.index.tobytes())
            written += len(tokens.values)
            bytes_so_far = values.tell() + index.tell()
            check_room(source.name, bytes_so_far * (source.size / max(read, 1) - 1))
            advance(int(read // 10**6) - shown)
            shown = int(read // 10**6)
            report.write_text(f"{read / source.size:.0%} done")
    tally.check(source.name, source.is_held_out)
    hashers += [groups_hasher] * encoder.task.grouped
    if not written:
        raise source.no_rows()
    facts = {
        "fingerprint": hashlib.sha256(b"".join(h.digest() for h in hashers)).hexdigest(),
        "used_ids": {kind: sorted(ids) for kind, ids in vars(used).items()},
        "longest": longest,
        "tally": vars(tally),
    }
    (folder / "facts.json").write_text(json.dumps(facts))


def cached_tokens(source: Source, encoder: Encoder) -> tuple[Tokens, dict[str, Any]]:
    """A whole set's tokens and their `facts.json`. They are tokenized only if not yet cached."""
    folder = entry("tokens", [source.content, encoder.fingerprint])
    report = progress_file(folder)
    built(folder, lambda new: write_tokens(new, source.downloading(), encoder, report))
    index = read_array(folder / "index", GROUP_ENTRY if encoder.task.grouped else ENTRY)
    tokens = Tokens(read_array(folder / "values", "<i4"), index)
    return tokens, read_json(folder / "facts.json") | {"entry": folder.name}


def read_array(path: Path, dtype: Any) -> np.ndarray:
    if path.stat().st_size < MAPPED_BYTES:
        return np.fromfile(path, dtype)
    return np.asarray(np.memmap(path, dtype, "r"))
