"""A model on its devices: loading it, taking one optimizer step, and validating."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from titanlite.backends.device import Device
from titanlite.data.batch import PADDING, Batch
from titanlite.data.corpus import Corpus
from titanlite.data.prefixes import Layout
from titanlite.errors import JobError
from titanlite.kernels.float8 import quantize
from titanlite.kernels.loss import CrossEntropy
from titanlite.models import float8
from titanlite.models.decoder import Decoder, Head
from titanlite.models.recompute import wrap_blocks
from titanlite.objectives import open_objective
from titanlite.objectives.base import Mean, Sums
from titanlite.objectives.targets import Examples, Targets
from titanlite.planning.memory import loss_chunk
from titanlite.run.checkpoints.catalog import Saved
from titanlite.run.checkpoints.store import load
from titanlite.run.flops import FlopCounter
from titanlite.run.inputs import ResolvedInputs
from titanlite.run.loading import load_weights
from titanlite.run.micro_batches import MicroBatcher
from titanlite.run.reference import LogProbs, look_up

Result = TypeVar("Result")
Means = dict[str, float | None]  # A mean over nothing is None.


class StepTotals(NamedTuple):
    """One step's sums over all ranks."""

    loss: float
    items: float
    """What the loss is divided by."""
    tokens: float
    computed_tokens: float
    flops: float
    grad_norm: float
    """Of the mean gradient, before clipping."""
    metrics: Means


# Waits for a step. Returns its totals, and the `time.perf_counter()` at which it ended.
PendingStep = Callable[[], tuple[StepTotals, float]]


@dataclass(frozen=True)
class Score:
    loss: float
    items: int
    """How many things the loss is a mean over: by default, the trained tokens."""
    accuracy: float | None
    """The share of examples in which every trained token is right."""
    metrics: Means


class Trainer:
    def __init__(self, inputs: ResolvedInputs, device: Device) -> None:
        """The weights have no values until `load` is called."""
        job, architecture = inputs.job, inputs.architecture
        self.inputs, self.job, self.device = inputs, job, device
        self.mesh = device.mesh(job.parallelism, architecture)
        self.model = Decoder(architecture, job.lora, self.mesh.tp)
        compiled = job.compile.components if job.compile.enable else []
        compiler = device.compile if "model" in compiled else None
        in_float8 = float8.convert(self.model, job, device.torch) if job.model.converters else []
        self.prequantized = in_float8 if self.mesh.shards == 1 else []
        self.quantize = compiler(quantize) if compiler else quantize
        wrap_blocks(self.model, job.activation_checkpoint, compiler, device.recompute)
        self.engine = device.engine(self.model, self.mesh, job)
        self.flops = FlopCounter(architecture, self.model.weights)
        shares, windows = job.data.share_prefixes, architecture.windows
        self.batcher = MicroBatcher(job.training, shares, windows, self.mesh, device)

        self.objective = open_objective(job.objective)
        self.reference: LogProbs = {}
        self.holds_starting_weights = False
        self.metric_names: list[str] = []
        chunk = loss_chunk(device.kind, self.mesh.tp.degree, architecture.vocab_size)
        self.loss_kernel = CrossEntropy(chunk)
        if "loss" in compiled:
            varying = device.scored_multiple is not None
            self.loss_kernel.compile(lambda function: device.compile(function, varying))

    @property
    def share(self) -> tuple[int, int, int]:
        """This rank's share of each batch: the global size, its data rank, and their number."""
        return self.job.training.global_batch_size, self.mesh.data_rank, self.mesh.data_ranks

    def load(self, saved: Saved | None, with_optimizer: bool = False) -> None:
        """Load the checkpoint's weights, or else the initial ones. A rank reads only its shards."""
        if self.mesh.shards > 1:
            self._drop_gathered_weights()
        self.holds_starting_weights = saved is None
        load_weights(self.inputs, self.engine.weights(), saved)
        if with_optimizer:
            state = self.engine.state()  # This allocates it, so step 1 needs as much as any other.
            if saved:
                load(saved, {key: state[key] for key in state if key.startswith("optimizer.")})
                self.engine.updates.fill_(saved.progress["updates"])
        with self.device.watching("loading"):
            self.engine.refresh()
            self.device.flush()
        float8.quantize_weights(self.prequantized, self.quantize)

    def train_step(self, batch: Batch, step: int, lr: float) -> PendingStep:
        """Queue a step on the device, without waiting for it."""
        self.holds_starting_weights = False
        # Dropout is seeded from the step, so a checkpoint needs no random state.
        entropy = [self.job.debug.seed, step, self.device.rank.rank]
        self.device.seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        with self.device.watching("training", step):
            examples, batch = self._prepare(batch, self.policy_is_reference(step))
            layouts = self.batcher.lay_out(batch)
            sums = self._forward_and_backward(examples, layouts)
            tokens, computed = (batch.examples != PADDING).sum(), sum(e.real.sum() for e in layouts)
            work = np.array([tokens, computed, sum(map(self.flops, layouts))], np.float32)
            totals = self.engine.clip_and_update(lr, torch.cat([sums, self.device.put(work)]))
            float8.quantize_weights(self.prequantized, self.quantize)
            self.device.flush()
            read = self.device.read(totals)

        def wait() -> tuple[StepTotals, float]:
            (loss, items, *metrics, tokens, computed, flops, norm), finished = read()
            return StepTotals(
                loss, items, tokens, computed, flops, norm, self._means(metrics)
            ), finished

        return wait

    def policy_is_reference(self, step: int) -> bool:
        """Whether this step's own forward pass gives the reference's log-probabilities too."""
        drops = self.inputs.architecture.uses_dropout or self.job.lora.dropout
        return step == 1 and not drops

    def examples(self, batch: Batch) -> Examples:
        return Examples(batch, self.device.put, lambda value: self.device.peers.gather(value))

    def validate(self, corpus: Corpus) -> Score:
        score = self.evaluate(corpus.validation_batches(*self.share))
        return score if corpus.has_answers else replace(score, accuracy=None)

    def evaluate(self, batches: Iterable[Batch]) -> Score:
        with self._inference(), self.device.watching("validation"):
            mine = np.stack([self._score(batch) for batch in batches]).sum(0)
            totals = self.engine.all_reduce(self.device.put(mine.astype(np.float32)))
            self.device.flush()
            loss, items, *metrics, examples, wrong = totals.tolist()
        accuracy = 1 - wrong / examples if examples else None
        count = int(np.nan_to_num(items))  # A graph that is only compiled gives any value.
        return Score(loss / max(items, 1), count, accuracy, self._means(metrics))

    def per_token(self, batch: Batch, function: Callable[[Head, Targets], Tensor]) -> np.ndarray:
        """What `function` gives for each trained token, at its place in the flattened batch."""
        examples, queued = self.examples(batch), []
        with self._inference(), self.device.watching("scoring"):
            for layout in self.batcher.lay_out(batch):
                queued.append(self._forward(function, layout, examples))
                self.device.flush()
        values = np.zeros(batch.labels.size)
        for result, origins in queued:
            values[origins[origins >= 0]] = result.cpu().numpy()[origins >= 0]
        return values

    def _prepare(self, batch: Batch, policy_is_reference: bool) -> tuple[Examples, Batch]:
        """What the objective needs to know about the batch, and the part of it that is trained."""
        examples = self.examples(batch)
        if self.objective.uses_reference and policy_is_reference:
            examples.reference = np.full(len(examples.starts), np.nan)
        elif self.objective.uses_reference:
            examples.reference = look_up(self.reference, examples)
        if not self.objective.has_baseline:
            return examples, batch
        is_second, parts = np.arange(len(examples.starts)) % 2 == 1, []
        with self._inference():
            for layout in self.batcher.lay_out(examples.only(is_second)):
                mean, _ = self._forward(self.objective.baseline, layout, examples)
                parts.append(torch.stack([value.float() for value in mean]))
                self.device.flush()
            total, items = self.engine.all_reduce(torch.stack(parts).sum(0))
            examples.baseline = total / items.clamp(min=1)
            self.device.flush()
        return examples, examples.only(~is_second)

    def _forward(
        self, function: Callable[[Head, Targets], Result], layout: Layout, examples: Examples
    ) -> tuple[Result, np.ndarray]:
        """Run the model and then `function`. Also returns where the labels are in the batch."""
        micro_batch, origins = self.batcher.to_device(layout, examples.batch)
        targets = Targets(micro_batch.labels, origins, examples)
        result = self.model(micro_batch, lambda head, _: function(head, targets), self.loss_kernel)
        return result, origins

    def _forward_and_backward(self, examples: Examples, layouts: list[Layout]) -> Tensor:
        """Accumulate the gradients. Returns this rank's summed loss, items and metrics."""
        parts = []
        for number, layout in enumerate(layouts, 1):
            self.engine.begin_micro_batch(last=number == len(layouts))
            sums, _ = self._forward(self.objective, layout, examples)
            self.engine.backward(sums.loss, last=number == len(layouts))
            if self.loss_kernel.awaiting_backward:
                raise JobError(
                    "The objective called head.cross_entropy and left the result out of its loss. "
                    "To use it only as a metric, call it under torch.no_grad()."
                )
            parts.append(self._stacked(sums))
            del sums  # XLA would otherwise make each of its tensors an output of the graph.
            self.device.flush()
        return torch.stack(parts).sum(0)

    def _score(self, batch: Batch) -> np.ndarray:
        """The objective's sums, the number of examples, and how many have a wrong token."""
        examples, batch = self._prepare(batch, policy_is_reference=self.holds_starting_weights)
        queued = []
        for layout in self.batcher.lay_out(batch):
            sums, origins = self._forward(self.objective, layout, examples)
            queued.append((self._stacked(sums), sums.correct, origins))
            self.device.flush()
        results = []
        for stacked, correct, origins in queued:
            counts = [0, 0]
            if correct is not None:
                scored, wrong = origins >= 0, (origins >= 0) & ~correct.cpu().numpy()
                counts = [len(set(examples.numbers[origins[each]])) for each in (scored, wrong)]
            results.append([*stacked.tolist(), *counts])
        return np.sum(results, axis=0)

    def _stacked(self, sums: Sums) -> Tensor:
        """The loss and its count, followed by each metric and its count."""
        self.metric_names, values = list(sums.metrics), [sums.loss, sums.items]
        for metric in sums.metrics.values():
            values += metric if isinstance(metric, Mean) else (metric, sums.items)
        return torch.stack([value.detach().float() for value in values])

    def _means(self, values: Sequence[float]) -> Means:
        named = zip(self.metric_names, values[::2], values[1::2], strict=True)
        means = {name: total / items if items else None for name, total, items in named}
        return means | self.objective.derived_metrics(means)

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """No gradients and no dropout."""
        was_training = self.model.training
        self.model.eval()
        with torch.no_grad():
            yield
        self.model.train(was_training)

    def _drop_gathered_weights(self) -> None:
        """After a pass without gradients FSDP2 keeps some gathered, and would use them again."""
        from torch.distributed.fsdp import FSDPModule

        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
