"""A job's data as batches. The global batch of a step is the same for any number of ranks."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from titanlite.cache import VERSION, digest
from titanlite.config.schema import Job
from titanlite.data.batch import IGNORE, PADDING, Batch
from titanlite.data.cached_set import CachedSet
from titanlite.data.examples.task import TOKENS, Task
from titanlite.data.mix import Mix
from titanlite.data.packing import PackedSequence, packed_sequences
from titanlite.data.prefetch import AHEAD, prefetched
from titanlite.data.prefixes import Sharing, estimate_sharing
from titanlite.data.reading.sources import Source, training_sources, validation_sources
from titanlite.data.streamed_set import Lane, Place, StreamedSet
from titanlite.data.task import encoder_of, task_of, with_objective
from titanlite.data.tokenizers.tokenizer import Tokenizer
from titanlite.data.tokens import NO_HASHES
from titanlite.errors import JobError
from titanlite.watch.console import progress

STREAM_VALIDATION_BATCHES = 50
MOST_LABELS_SHOWN = 12
# Sharing must leave less than this to beat a GPU's faster attention for examples of one length.
WORTH_SHARING = 0.9

DataSet = CachedSet | StreamedSet


def own_slots(global_batch_size: int, rank: int, ranks: int) -> range:
    """The slots of the global batch that a rank holds. Those past its end are padding."""
    each = -(-global_batch_size // ranks)
    return range(rank * each, (rank + 1) * each)


@dataclass(frozen=True)
class Corpus:
    job: Job
    training: Sequence[DataSet]
    validation: Sequence[DataSet]
    files_fingerprint: str
    """Identifies the bytes of the training files, and the version of the code that reads them."""
    has_answers: bool
    """Whether the validation set has conversations, so that accuracy means something."""
    added_input_ids: list[int]
    """The added tokens in any training example. Of a stream, only the first window is seen."""
    added_label_ids: list[int]
    """Those of them that the model is trained to predict."""
    task: Task = TOKENS

    @cached_property
    def mix(self) -> Mix:
        # A weight is a share of the tokens, so a set with more padding must give more sequences.
        return Mix([part.source.weight / part.fill for part in self.training])

    @cached_property
    def sequences_per_epoch(self) -> int | None:
        """The number of packed sequences in an epoch, or None if any set is streamed."""
        sizes = [part.sequences for part in self.training if isinstance(part, CachedSet)]
        return self.mix.sequences_to_see_all(sizes) if len(sizes) == len(self.training) else None

    @cached_property
    def sharing(self) -> Sharing:
        if not self.job.data.share_prefixes:
            return Sharing()
        samples = (
            part.one_pass()
            if isinstance(part, CachedSet)
            else packed_sequences(part.sample.tokens, part.seq_len, part.source.format)
            for part in self.training
        )
        return estimate_sharing(round_robin(samples), self.job.data.isolate_documents)

    @property
    def fingerprint(self) -> str:
        """Identifies the training tokens."""
        return "+".join(part.fingerprint for part in self.training)

    def compare(
        self, fingerprint: str, files_fingerprint: str | None, saved_at: float
    ) -> Literal["same", "read differently", "other"]:
        """Compare the data with the fingerprints in a checkpoint that was written at `saved_at`.

        "read differently" means that an earlier release made other tokens from the same files.
        The caller must check that the job's settings are the same too.
        """
        if files_fingerprint is None:  # The first release stored none, so go by the files' times.
            if fingerprint == self.fingerprint:
                return "same"
            edited = any(part.source.modified_after(saved_at) for part in self.training)
            return "other" if edited else "read differently"
        version, files = files_fingerprint.split(":")
        same_files = self.files_fingerprint.endswith(files)
        if fingerprint == self.fingerprint:
            # A stream's `fingerprint` covers only both ends of each file.
            return "same" if same_files or self.sequences_per_epoch else "other"
        return "read differently" if same_files and int(version) != VERSION else "other"

    def nearest_position(self, position: dict[str, Any]) -> dict[str, Any]:
        """Where to resume when the data is read differently than when `position` was stored."""
        epoch, done = position.get("epoch", 0), position.get("rows", 0)
        if self.sequences_per_epoch:
            epochs_more = done // self.sequences_per_epoch
            return {"epoch": epoch + epochs_more, "rows": 0 if epochs_more else done}
        # A byte offset may now fall inside a row. Without it, a lane skips by counting lines.
        lanes = {
            name: lane | {"place": list(Place(*lane["place"])._replace(offset=0)), "row": 0}
            for name, lane in position.items()
            if isinstance(lane, dict)
        }
        return position | lanes

    def steps_for(self, global_batch_size: int, epochs: float) -> int:
        assert self.sequences_per_epoch is not None, "a stream has no epochs"
        return math.ceil(round(epochs * -(-self.sequences_per_epoch // global_batch_size), 6))

    def batches(
        self,
        global_batch_size: int,
        rank: int,
        ranks: int,
        position: dict[str, Any] | None,
        give_up: Callable[[], bool] = lambda: False,
    ) -> Generator[Batch, None, None]:
        """A rank's training batches from `position` on, made ahead in a background thread."""
        return prefetched(self.read_batches(global_batch_size, rank, ranks, position), give_up)

    def read_batches(
        self, global_batch_size: int, rank: int, ranks: int, position: dict[str, Any] | None
    ) -> Iterator[Batch]:
        slots = own_slots(global_batch_size, rank, ranks)
        for sequences, after in self.steps(global_batch_size, slots, position or {}, store=False):
            yield self.batch(sequences, len(slots), after, self.training_span)

    def steps(
        self, size: int, slots: range, position: dict[str, Any], store: bool
    ) -> Iterator[tuple[list[PackedSequence], dict[str, Any]]]:
        """Yield each step's sequences in `slots` of a global batch, and the position after it.

        The position holds the epoch, the number of its sequences that have been used ("rows"),
        and each lane's own position. Without a stream, the whole batch counts as one lane.
        """
        streams = self.training_streams(size)
        most = min((stream.most_lanes for stream in streams.values()), default=1)
        lane_count = max(count for count in range(1, most + 1) if size % count == 0)
        width = size // lane_count  # Lane `k` fills the `width` slots from `k * width` on.
        own_lanes = sorted({slot // width for slot in slots if slot < size})
        lanes = {(n, k): Lane(streams[n], k, lane_count, store) for n in streams for k in own_lanes}
        for key, lane in lanes.items():
            lane.position = position.get(lane_name(*key), lane.position)
        readers = {key: lane.sequences() for key, lane in lanes.items()}

        epoch, done = position.get("epoch", 0), position.get("rows", 0)
        per_epoch = self.mix.counts(self.sequences_per_epoch or 0)
        while True:
            sequences = []
            # A rank reads all the slots of its lanes, even other ranks', to keep its place in them.
            for slot in (s for k in own_lanes for s in range(k * width, (k + 1) * width)):
                # Each lane follows the mix's order by itself, starting at its first slot.
                turn, k = done // lane_count + slot, slot // width
                if self.sequences_per_epoch and turn >= self.sequences_per_epoch:
                    break
                if not streams and slot not in slots:
                    continue
                n = self.mix.part(turn)
                if isinstance(part := self.training[n], StreamedSet):
                    sequence = next(readers[n, k])
                else:  # Of a cached set, lane `k` takes every `lane_count`-th sequence from `k` on.
                    taken = self.mix.counts(turn)[n] - self.mix.counts(k * width)[n]
                    sequence = part.sequence(epoch * per_epoch[n] + taken * lane_count + k)
                if slot in slots:
                    sequences.append(sequence)
            done += size
            if self.sequences_per_epoch and done >= self.sequences_per_epoch:
                epoch, done = epoch + 1, 0
            after = {lane_name(*key): lane.position for key, lane in lanes.items()}
            yield sequences, {"epoch": epoch, "rows": done, **after}

    def training_streams(self, global_batch_size: int) -> dict[int, StreamedSet]:
        """The streamed training sets by their index in the mix, without held-out examples."""
        streams = {n: part for n, part in enumerate(self.training) if isinstance(part, StreamedSet)}
        if not (streams and self.job.validation.holdout):
            return streams
        # Both sides of a holdout can have the same example. A stream's examples are not known
        # ahead, so it is training that leaves such an example out, and not validation.
        scored = (self.most_validation_batches or 0) * global_batch_size
        held_out = [NO_HASHES, *(part.first_hashes(scored) for part in self.validation)]
        excluded = np.sort(np.concatenate(held_out))
        return {n: replace(stream, excluded=excluded) for n, stream in streams.items()}

    @property
    def most_validation_batches(self) -> int | None:
        streamed = any(isinstance(part, StreamedSet) for part in self.validation)
        return self.job.validation.steps or (STREAM_VALIDATION_BATCHES if streamed else None)

    def validation_batches(self, global_batch_size: int, rank: int, ranks: int) -> Iterator[Batch]:
        slots, most = own_slots(global_batch_size, rank, ranks), self.most_validation_batches
        # The sets take turns, so that a limit on the batches leaves no set of a mix out.
        sequences = round_robin(part.one_pass() for part in self.validation)
        for _ in itertools.islice(itertools.count(), most):
            if not (taken := list(itertools.islice(sequences, global_batch_size))):
                return
            yield self.batch(taken[slots.start : slots.stop], len(slots), {}, self.validation_span)

    @cached_property
    def training_span(self) -> int | None:
        return self.common_span(self.training)

    @cached_property
    def validation_span(self) -> int | None:
        return self.common_span(self.validation)

    def common_span(self, sets: Sequence[DataSet]) -> int | None:
        """The value of `Batch.span` for the batches of `sets`."""
        if not self.job.data.isolate_documents:
            return self.job.training.seq_len
        if self.sharing.with_fixed_shapes < WORTH_SHARING:
            return None
        spans = {part.span if isinstance(part, CachedSet) else None for part in sets}
        return spans.pop() if len(spans) == 1 else None

    def batch(
        self,
        sequences: Sequence[PackedSequence],
        size: int,
        position: dict[str, Any],
        span: int | None,
    ) -> Batch:
        seq_len = self.job.training.seq_len
        input_ids, labels, positions, examples = (
            np.full((size, seq_len), value, np.int64) for value in (0, IGNORE, 0, PADDING)
        )
        positions[:] = np.arange(seq_len)
        for n, sequence in enumerate(sequences):
            end = len(sequence.input_ids)
            input_ids[n, :end] = sequence.input_ids
            labels[n, :end] = sequence.labels
            examples[n, :end] = sequence.examples
            positions[n, end:] -= end  # The padding is a span of its own.
            if self.job.data.isolate_documents:
                positions[n, :end] = sequence.positions
        if not self.task.grouped:
            return Batch(input_ids, labels, positions, examples, position, span)
        groups, values = np.full_like(examples, PADDING), np.zeros(examples.shape, np.float32)
        for n, sequence in enumerate(sequences):
            assert sequence.groups is not None and sequence.values is not None
            end = len(sequence.input_ids)
            groups[n, :end], values[n, :end] = sequence.groups, sequence.values
        if self.task.scores_last_token:
            last = (examples != PADDING) & (np.diff(examples, append=PADDING) != 0)
            labels[last] = values[last] if self.task.kind == "classes" else 0
        return Batch(input_ids, labels, positions, examples, position, span, groups, values)

    def store_streams(self, global_batch_size: int, steps: int) -> None:
        """Keep in the cache what a run will read of its streams, so that it needs no network."""
        if self.sequences_per_epoch is None:
            steps += AHEAD + 1  # The loop reads ahead.
            reading = self.steps(global_batch_size, range(global_batch_size), {}, store=True)
            with progress("Storing the stream", steps, "steps") as advance:
                for _ in itertools.islice(reading, steps):
                    advance(1)
        if any(isinstance(part, StreamedSet) for part in self.validation):
            for _ in self.validation_batches(global_batch_size, 0, 1):
                pass

    def summary(self) -> dict[str, str]:
        lines, weights = {}, sum(part.source.weight for part in self.training)
        for n, part in enumerate(self.training, 1):
            if len(self.training) == 1:
                lines["Data"] = part.summary()
            else:
                lines[f"Data {n}"] = f"{part.source.weight / weights:.1%} from {part.summary()}"
        for n, part in enumerate(self.validation, 1):
            lines["Validation" + f" {n}" * (len(self.validation) > 1)] = part.summary()
        if labels := self.task.labels:
            more = f" and {len(labels) - MOST_LABELS_SHOWN:,} more" * (
                len(labels) > MOST_LABELS_SHOWN
            )
            lines["Classes"] = ", ".join(labels[:MOST_LABELS_SHOWN]) + more
        return lines

    def pinned(self, job: Job) -> Job:
        """The job with what its data decides: the objective, and each Hub set's commit."""
        job = job.updated(objective=dict(self.job.objective))
        job = job.filled(optimizer={"lr": self.job.optimizer.lr})
        commits = [part.source.commit or part.source.format.revision for part in self.training]
        if job.validation.dataset and self.validation and self.validation[0].source.commit:
            job = job.updated(validation={"revision": self.validation[0].source.commit})
        if not job.data.mix:
            return job.updated(data={"revision": commits[0]})
        parts = zip(job.data.mix, commits, strict=True)
        return job.updated(data={"mix": [p.model_copy(update={"revision": c}) for p, c in parts]})


def round_robin(passes: Iterable[Iterator[PackedSequence]]) -> Iterator[PackedSequence]:
    waiting = deque(passes)
    while waiting:
        rest = waiting.popleft()
        if (sequence := next(rest, None)) is not None:
            yield sequence
            waiting.append(rest)


def lane_name(part: int, lane: int) -> str:
    return f"set {part}, lane {lane}"


def open_corpus(
    job: Job, tokenizer: Tokenizer | None, vocab_size: int, positions: int | None = None
) -> Corpus:
    """Open the job's data. Every rank calls this; one fills the cache while the others wait.

    `positions` is the number of the model's learned positions, if it has such.
    """
    sources = training_sources(job)
    job = with_objective(job, sources)
    task = task_of(job, positions, sources)
    if positions and job.training.seq_len > positions and not task.grouped:
        raise JobError(
            f"training.seq_len is {job.training.seq_len}, but the model has only {positions:,} "
            f"positions. Set it to {positions} or less."
        )

    def opened(source: Source, seed: int, excluded: np.ndarray = NO_HASHES) -> DataSet:
        kind = StreamedSet if source.streaming else CachedSet
        encoder = encoder_of(task, source.format, tokenizer, vocab_size)
        return kind(source, encoder, job.training.seq_len, seed, excluded)

    # Validation has a fixed seed, so that runs with different seeds score the same sequences.
    held_out = validation_sources(job, sources)
    if held_out and job.validation.holdout:
        # Different rows can give the same example, or one can be the start of another. A held-out
        # answer that is trained after the same tokens is not scored.
        training = [opened(source, job.debug.seed) for source in sources]
        cached = [part.trained_hashes() for part in training if isinstance(part, CachedSet)]
        trained = np.concatenate([NO_HASHES, *cached])
        trained.sort()
        validation = [opened(source, 0, trained) for source in held_out]
    else:
        # The validation set is the smaller one, so its errors show before a long wait.
        validation = [opened(source, 0) for source in held_out]
        training = [opened(source, job.debug.seed) for source in sources]

    used = [part.used_ids for part in training]
    added = sorted(set(tokenizer.added.values())) if tokenizer else []
    answers = [
        p.used_ids.conversations and p.source.format.train_on == "answers" for p in validation
    ]
    return Corpus(
        job,
        training,
        validation,
        files_fingerprint=f"{VERSION}:{digest([source.files_hash for source in sources])}",
        has_answers=any(answers),
        added_input_ids=[token for token in added if any(token in u.inputs for u in used)],
        added_label_ids=[token for token in added if any(token in u.labels for u in used)],
        task=task,
    )
