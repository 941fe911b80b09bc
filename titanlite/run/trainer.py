"""A model on its devices: loading it, taking one optimizer step, and validating."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from titanlite.backends.device import Device
from titanlite.data.batch import PADDING, Batch
from titanlite.data.corpus import Corpus
from titanlite.data.prefixes import Layout
from titanlite.kernels.float8 import quantize
from titanlite.kernels.loss import CrossEntropy
from titanlite.models import float8
from titanlite.models.decoder import Decoder
from titanlite.models.recompute import wrap_blocks
from titanlite.objectives import objective_named
from titanlite.objectives.base import Sums
from titanlite.planning.memory import loss_chunk
from titanlite.run.checkpoints.catalog import Saved
from titanlite.run.checkpoints.store import load
from titanlite.run.flops import FlopCounter
from titanlite.run.inputs import ResolvedInputs
from titanlite.run.loading import load_weights
from titanlite.run.micro_batches import MicroBatcher


class StepTotals(NamedTuple):
    """One step's sums over all ranks."""

    loss: float
    items: float
    """What the objective's loss and metrics are divided by."""
    tokens: float
    computed_tokens: float
    flops: float
    grad_norm: float
    """Of the mean gradient, before clipping."""
    metrics: dict[str, float]


# Waits for a step. Returns its totals, and the `time.perf_counter()` at which it ended.
PendingStep = Callable[[], tuple[StepTotals, float]]


@dataclass(frozen=True)
class Score:
    loss: float
    items: int
    """How many things the loss is a mean over: by default, the trained tokens."""
    accuracy: float | None
    """The share of examples in which every trained token is right."""
    metrics: dict[str, float]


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
        self.cast_ahead = in_float8 if self.mesh.shards == 1 else []
        self.quantize = compiler(quantize) if compiler else quantize
        wrap_blocks(self.model, job.activation_checkpoint, compiler, device.recompute)
        self.engine = device.engine(self.model, self.mesh, job)
        self.flops = FlopCounter(architecture, self.model.weights)
        shares, windows = job.data.share_prefixes, architecture.windows
        self.batcher = MicroBatcher(job.training, shares, windows, self.mesh, device)

        self.objective = objective_named(job.objective.name)()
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
        load_weights(self.inputs, self.engine.weights(), saved)
        if with_optimizer:
            state = self.engine.state()  # This allocates it, so step 1 needs as much as any other.
            if saved:
                load(saved, {key: state[key] for key in state if key.startswith("optimizer.")})
                self.engine.updates.fill_(saved.progress["updates"])
        with self.device.watching("loading"):
            self.engine.refresh()
            self.device.flush()
        float8.quantize_weights(self.cast_ahead, self.quantize)

    def train_step(self, batch: Batch, step: int, lr: float) -> PendingStep:
        """Queue a step on the device, without waiting for it."""
        # Dropout is seeded from the step, so a checkpoint needs no random state.
        entropy = [self.job.debug.seed, step, self.device.rank.rank]
        self.device.seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        with self.device.watching("training", step):
            layouts = self.batcher.lay_out(batch)
            sums = self._forward_and_backward(batch, layouts)
            tokens, computed = (batch.examples != PADDING).sum(), sum(e.real.sum() for e in layouts)
            work = np.array([tokens, computed, sum(map(self.flops, layouts))], np.float32)
            totals = self.engine.clip_and_update(lr, torch.cat([sums, self.device.put(work)]))
            float8.quantize_weights(self.cast_ahead, self.quantize)
            self.device.flush()
            read = self.device.read(totals)

        def wait() -> tuple[StepTotals, float]:
            (loss, items, *metrics, tokens, computed, flops, norm), finished = read()
            named = dict(zip(self.metric_names, metrics, strict=True))
            return StepTotals(loss, items, tokens, computed, flops, norm, named), finished

        return wait

    def _forward_and_backward(self, batch: Batch, layouts: list[Layout]) -> Tensor:
        """Accumulate the gradients. Returns this rank's summed loss, items and metrics."""
        parts = []
        for number, layout in enumerate(layouts, 1):
            micro_batch, _ = self.batcher.to_device(layout, batch)
            self.engine.begin_micro_batch(last=number == len(layouts))
            sums = self.model(micro_batch, self.objective, self.loss_kernel)
            self.engine.backward(sums.loss, last=number == len(layouts))
            parts.append(self._stacked(sums))
            self.device.flush()
        return torch.stack(parts).sum(0)

    def validate(self, corpus: Corpus) -> Score:
        score = self.evaluate(corpus.validation_batches(*self.share))
        return score if corpus.has_answers else replace(score, accuracy=None)

    def evaluate(self, batches: Iterable[Batch]) -> Score:
        self.model.eval()
        with torch.no_grad(), self.device.watching("validation"):
            mine = np.stack([self._score(batch) for batch in batches]).sum(0)
            totals = self.engine.all_reduce(self.device.put(mine.astype(np.float32)))
            self.device.flush()
            loss, items, *metrics, examples, wrong = totals.tolist()
        self.model.train()
        divisor = max(items, 1)
        means = {
            name: each / divisor for name, each in zip(self.metric_names, metrics, strict=True)
        }
        items = int(np.nan_to_num(items))  # A graph that is only compiled gives any value.
        return Score(loss / divisor, items, 1 - wrong / max(examples, 1), means)

    def _score(self, batch: Batch) -> np.ndarray:
        """The objective's sums, the number of examples, and how many have a wrong token."""
        queued = []
        for layout in self.batcher.lay_out(batch):
            micro_batch, origins = self.batcher.to_device(layout, batch)
            sums = self.model(micro_batch, self.objective, self.loss_kernel)
            queued.append((self._stacked(sums), sums.correct, origins))
            self.device.flush()
        # Each example gets a number of its own, from its sequence and its place in that.
        examples = (
            batch.examples + np.arange(len(batch.examples))[:, None] * batch.examples.size
        ).ravel()
        results = []
        for stacked, correct, origins in queued:
            scored, wrong = origins[origins >= 0], origins[(origins >= 0) & ~correct.cpu().numpy()]
            results.append([*stacked.tolist(), len({*examples[scored]}), len({*examples[wrong]})])
        return np.sum(results, axis=0)

    def _stacked(self, sums: Sums) -> Tensor:
        self.metric_names = list(sums.metrics)
        values = sums.loss, sums.items, *sums.metrics.values()
        return torch.stack([value.detach().float() for value in values])
