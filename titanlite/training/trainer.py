"""A model on its devices: loading it, one optimizer step, and scoring."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from titanlite.assemble import Inputs
from titanlite.checkpoints.catalog import Saved
from titanlite.checkpoints.store import load
from titanlite.data.batch import IGNORE, PADDING, Batch
from titanlite.data.corpus import Corpus
from titanlite.devices import Device, Reading
from titanlite.kernels.float8 import quantize
from titanlite.kernels.loss import CrossEntropy
from titanlite.models import float8
from titanlite.models.decoder import Decoder, MicroBatch
from titanlite.models.recompute import wrap_blocks
from titanlite.planning.memory import loss_chunk
from titanlite.training.flops import FlopCounter
from titanlite.training.loading import load_weights
from titanlite.training.micro_batches import micro_batches


@dataclass(frozen=True)
class Score:
    loss: float
    tokens: int
    accuracy: float | None
    """The share of examples with every trained token right."""


class Trainer:
    def __init__(self, inputs: Inputs, device: Device) -> None:
        """The weights have no values until `load`."""
        job, architecture = device.job, inputs.architecture
        self.inputs, self.job, self.device = inputs, job, device
        self.mesh = device.mesh(architecture)
        self.model = Decoder(architecture, job.lora, self.mesh.tp)
        compiled = job.compile.components if job.compile.enable else []
        compiler = device.compile if "model" in compiled else None
        in_float8 = float8.convert(self.model, job, device.torch) if job.model.converters else []
        self.cast_ahead = in_float8 if self.mesh.shards == 1 else []
        self.quantize = compiler(quantize) if compiler else quantize
        wrap_blocks(self.model, job.activation_checkpoint, compiler, device.recompute)
        self.engine = device.engine(self.model, self.mesh)
        self.flops = FlopCounter(architecture, self.model.weights)

        chunk = loss_chunk(device.kind, self.mesh.tp.degree, architecture.vocab_size)
        self.objective = CrossEntropy(chunk)
        if "loss" in compiled:
            varying = device.scored_multiple is not None
            self.objective.compile(lambda function: device.compile(function, varying))

    def load(self, saved: Saved | None, with_optimizer: bool = False) -> None:
        """The checkpoint's weights, or with none the initial ones. A rank reads only its shards."""
        load_weights(self.inputs, self.engine.weights(), saved)
        if saved and with_optimizer:
            state = self.engine.state()
            load(saved, {key: state[key] for key in state if key.startswith("optimizer.")})
            self.engine.updates.fill_(saved.progress["updates"])
        with self.device.watching("loading"):
            self.engine.refresh()
            self.device.flush()
        float8.quantize_weights(self.cast_ahead, self.quantize)

    def train_step(self, batch: Batch, step: int, lr: float) -> Reading:
        """Queue a step. Reads as the job's summed loss, trained tokens, tokens, FLOPs and norm."""
        # Dropout follows from the step, so a checkpoint needs no random state.
        entropy = [self.job.debug.seed, step, self.device.rank.rank]
        self.device.seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        with self.device.watching("training", step):
            return self._step(batch, lr)

    def _step(self, batch: Batch, lr: float) -> Reading:
        count = math.ceil(len(batch.input_ids) / (self.job.training.local_batch_size or 1))
        # As data: under XLA, a constant would give the first micro-batch a graph of its own.
        loss = self.device.put(np.zeros(1, np.float32))
        for number, (micro_batch, _) in enumerate(self._cut(batch), 1):
            self.engine.begin_micro_batch(last=number == count)
            part, _ = self.model(micro_batch, self.objective)
            self.engine.backward(part, last=number == count)
            loss += part.detach()
            self.device.flush()
        trained, tokens = (batch.labels != IGNORE).sum(), (batch.examples != PADDING).sum()
        counts = self.device.put(np.array([trained, tokens, self.flops(batch)], np.float32))
        totals = self.engine.step(lr, torch.cat([loss, counts]))
        float8.quantize_weights(self.cast_ahead, self.quantize)
        self.device.flush()
        return self.device.read(totals)

    def validate(self, corpus: Corpus) -> Score:
        rows, mesh = self.job.training.global_batch_size or 0, self.mesh
        score = self.evaluate(corpus.validation_batches(rows, mesh.data_rank, mesh.data_ranks))
        return score if corpus.has_answers else replace(score, accuracy=None)

    def evaluate(self, batches: Iterable[Batch]) -> Score:
        with torch.no_grad(), self.device.watching("validation"):
            return self._score(batches)

    def _score(self, batches: Iterable[Batch]) -> Score:
        self.model.eval()
        sums = np.zeros(4)  # The loss, trained tokens, examples, and examples with a wrong token.
        for batch in batches:
            results = []
            for micro_batch, examples in self._cut(batch):
                loss, hits = self.model(micro_batch, self.objective)
                results.append((loss, hits, micro_batch.labels, examples))
                self.device.flush()
            sums += sum(_tally(*result) for result in results)
        self.model.train()
        totals = self.engine.total(self.device.put(sums.astype(np.float32)))
        self.device.flush()
        loss_sum, tokens, scored, wrong = totals.tolist()
        count = int(np.nan_to_num(tokens))  # A graph that is only compiled gives any value.
        return Score(loss_sum / max(tokens, 1), count, 1 - wrong / max(scored, 1))

    def _cut(self, batch: Batch) -> Iterator[tuple[MicroBatch, np.ndarray]]:
        rows, windows = self.job.training.local_batch_size or 1, self.inputs.architecture.windows
        return micro_batches(batch, rows, windows, self.mesh.tp.degree, self.device)


def _tally(loss: Tensor, hits: Tensor, labels: Tensor, examples: np.ndarray) -> np.ndarray:
    trained = labels.cpu().numpy() != IGNORE
    wrong = trained & ~hits.cpu().numpy()
    return np.array(
        [loss.item(), trained.sum(), len({*examples[trained]}), len({*examples[wrong]})]
    )
