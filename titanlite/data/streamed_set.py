"""A data set that is read, tokenized and packed during the run, one window of examples at a time.

The files of a large stream are divided among *lanes*. Each lane fills fixed slots of every global
batch: with 4 lanes and a batch of 8, lane 0 fills slots 0 and 1, lane 1 fills 2 and 3, and so on.
A rank reads only the lanes of its own slots, and the batches do not depend on the number of ranks.
"""

import json
import logging
from collections.abc import Generator, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from titanlite.cache import built, digest, entry
from titanlite.data.examples.encoder import Encoder
from titanlite.data.examples.tally import RowTally
from titanlite.data.packing import PackedSequence, Pieces, pack_window, packed_sequence
from titanlite.data.reading.rows import Cursor
from titanlite.data.reading.sources import Source
from titanlite.data.tokens import Chunk, Tokens, UsedIds, chunks, flatten
from titanlite.errors import JobError
from titanlite.files import read_json

log = logging.getLogger(__name__)

WINDOW_TOKENS, WINDOW_SEQUENCES = 2**20, 64  # A window has enough tokens for both.
CHUNK_CHARACTERS = 2**19
MOST_LANES = 16
# The least that a lane gets. With several files each, the lanes end at nearly the same time, so
# that none repeats its data while another is far from its end.
LANE_BYTES, LANE_FILES = 2**30, 8


class Place(NamedTuple):
    """Where a lane's window starts: the pass, the file in that pass's order, and a `Cursor`."""

    epoch: int = 0
    file: int = 0
    offset: int = 0
    passed: int = 0


class Window(NamedTuple):
    """Examples that are shuffled and packed together."""

    tokens: Tokens
    after: Place
    """Where the next window starts."""
    tally: RowTally


@dataclass(frozen=True, eq=False)
class StreamedSet:
    source: Source
    encoder: Encoder
    seq_len: int
    seed: int
    excluded: np.ndarray
    """The sorted hashes of examples that are left out."""

    @property
    def fingerprint(self) -> str:
        return digest([self.source.content, self.encoder.fingerprint])

    @cached_property
    def sample(self) -> Window:
        """The first window. Reading it shows a wrong template before any weights load."""
        window = Lane(self, 0, 1, store=True).window(Place())
        window.tally.check(self.source.name, self.source.is_held_out)
        if not len(window.tokens.index):
            raise self.source.no_rows()
        return window

    @cached_property
    def used_ids(self) -> UsedIds:
        used = UsedIds()
        used.add(self.sample.tokens)
        return used

    @cached_property
    def fill(self) -> float:
        pieces, sequences = pack_window(
            self.sample.tokens, self.seq_len, self.source.format, np.random.default_rng(0)
        )
        return pieces.length.sum() / (len(sequences) * self.seq_len) if sequences else 1.0

    @property
    def most_lanes(self) -> int:
        largest = max(file.size for file in self.source.files)
        lanes = self.source.size // max(LANE_BYTES, LANE_FILES * largest)
        return max(1, min(MOST_LANES, lanes)) if self.source.format.shuffle else 1

    def one_pass(self) -> Iterator[PackedSequence]:
        return Lane(self, 0, 1, store=True).sequences(once=True)

    def first_hashes(self, sequences: int) -> np.ndarray:
        """The hashes of at least the examples in the first `sequences` sequences of a pass."""
        lane, place, hashes = Lane(self, 0, 1, store=True), Place(), []
        while sequences > 0 and not place.epoch:
            window = lane.window(place)
            hashes.append(window.tokens.index["hash"])
            sequences -= len(lane.pack(window.tokens.without(self.excluded), place)[1])
            place = window.after
        return np.concatenate(hashes)

    def summary(self) -> str:
        line = f"{self.source.name}: streamed, {self.source.size / 1e6:,.1f} MB"
        tally = self.sample.tally
        if clauses := tally.summary().removeprefix("; "):
            line += f"; in its first {tally.rows:,} rows: {clauses}"
        return line


def lane_files(source: Source, lane: int, lanes: int) -> Source:
    """The lane's share of the files, with about as many bytes as each other lane's."""
    loads, mine = [0] * lanes, []
    for file in source.files:
        lightest = loads.index(min(loads))
        loads[lightest] += file.size
        if lightest == lane:
            mine.append(file)
    return replace(source, files=mine)


class Lane:
    """One lane's sequences. With `store`, the windows that it tokenizes are kept in the cache."""

    def __init__(self, stream: StreamedSet, lane: int, lanes: int, store: bool):
        self.source, self.encoder = lane_files(stream.source, lane, lanes), stream.encoder
        self.seq_len, self.seed, self.store = stream.seq_len, (stream.seed, lane), store
        self.excluded, self.unanswered = stream.excluded, 0
        self.noun = self.encoder.task.noun if self.encoder.task.grouped else "conversation"
        self.window_tokens = max(WINDOW_TOKENS, WINDOW_SEQUENCES * self.seq_len)
        # The cache key has the files' stamps, because the fingerprint does not cover every byte.
        stamps = [file.stamp for file in self.source.files]
        order = self.seed if self.source.format.shuffle else None
        self.key = digest([stream.fingerprint, stamps, order, self.window_tokens])
        self.reading: tuple[Place, Generator[Chunk, None, None]] | None = None
        # "row" counts the window's sequences that have been used. Checkpoints store these names.
        self.position: dict[str, Any] = {"place": list(Place()), "row": 0, "too_long": 0}

    def rng(self, *key: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=key))

    def pack(self, tokens: Tokens, place: Place) -> tuple[Pieces, list[list[int]]]:
        return pack_window(tokens, self.seq_len, self.source.format, self.rng(*place))

    def sequences(self, once: bool = False) -> Iterator[PackedSequence]:
        """Yield the sequences from `self.position` on, and keep it up to date.

        They repeat for ever, unless `once` asks for a single pass.
        """
        place, first = Place(*self.position["place"]), self.position["row"]
        too_long, last_epoch_with_data = self.position["too_long"], place.epoch - (not first)
        while not (once and place.epoch):
            tokens, after, tally = self.window(place)
            tokens = tokens.without(self.excluded)
            pieces, sequences = self.pack(tokens, place)
            if not first and not place.epoch:  # Count each window once, and only in the first pass.
                too_long = self.count_too_long(too_long, len(tokens.too_long(self.seq_len)))
                self.count_unanswered(tally)
            for number in range(first, len(sequences)):
                self.position = {"place": list(place), "row": number + 1, "too_long": too_long}
                last_epoch_with_data = place.epoch
                yield packed_sequence(tokens, pieces, sequences[number])
            if after.epoch > last_epoch_with_data + 1:
                raise self.nothing_fits_error() if too_long else self.source.no_rows()
            place, first = after, 0

    def count_too_long(self, before: int, more: int) -> int:
        if (before + more).bit_length() > before.bit_length():  # Warn whenever the count doubles.
            fate = (
                "cut" if self.source.format.truncate else "left out; data.truncate would cut them"
            )
            log.warning(
                "%s: %ss longer than training.seq_len = %d are %s (%d so far).",
                *(self.source.name, self.noun, self.seq_len, fate, before + more),
            )
        return before + more

    def count_unanswered(self, tally: RowTally) -> None:
        more = tally.unanswered + tally.unusable + tally.cut_away
        first = tally.first_unanswered or tally.first_unusable or tally.first_cut_away
        before, self.unanswered = self.unanswered, self.unanswered + more
        if self.unanswered.bit_length() > before.bit_length():
            log.warning(
                "%s: rows with no answer, such as %s, are left out (%d so far).",
                *(self.source.name, first, self.unanswered),
            )

    def nothing_fits_error(self) -> JobError:
        return JobError(
            f"Every {self.noun} of {self.source.name} is longer than training.seq_len = "
            f"{self.seq_len}. Raise it, or set data.truncate = true."
        )

    def window(self, place: Place) -> Window:
        """The window that starts at `place`, from the cache if it is there."""

        def write(folder: Path) -> None:
            tokens, after, tally = self.read(place)
            np.savez(folder / "window.npz", values=tokens.values, index=tokens.index)
            (folder / "window.json").write_text(json.dumps({"after": after, "tally": vars(tally)}))

        folder = entry("streams", [self.key, place])
        if not (self.store or folder.exists()):
            return self.read(place)
        facts = read_json(built(folder, write) / "window.json")
        with np.load(folder / "window.npz") as stored:
            tokens = Tokens(stored["values"], stored["index"])
        return Window(tokens, Place(*facts["after"]), RowTally(**facts["tally"]))

    def read(self, place: Place) -> Window:
        """Read and tokenize a window. The file stays open for the window after it."""
        if self.reading is None or self.reading[0] != place:
            files = self.source.files
            if self.source.format.shuffle:
                files = [files[i] for i in self.rng(place.epoch).permutation(len(files))]
            cursor = Cursor(place.offset, place.passed)
            self.reading = (
                place,
                chunks(replace(self.source, files=files), CHUNK_CHARACTERS, place.file, cursor),
            )
        examples, count, tally, rest = [], 0, RowTally(), self.reading[1]
        for chunk in rest:
            more = self.encoder.encode(chunk.rows, tally)
            examples += more
            count += sum(len(example.input_ids) for example in more)
            if count >= self.window_tokens:
                after = Place(place.epoch, chunk.file, *chunk.after)
                self.reading = after, rest
                return Window(flatten(examples), after, tally)
        self.reading = None
        return Window(flatten(examples), Place(place.epoch + 1), tally)
