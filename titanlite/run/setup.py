"""From a job as it was written to one that can train. No weight is loaded here.

The job travels one way. `open_inputs` pins what the model and an earlier checkpoint decide. The
data and the plan then each give their keys, and `resolve` fills them in.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from titanlite.backends.choose import find_hardware, open_device
from titanlite.backends.device import Device
from titanlite.backends.hardware import Hardware
from titanlite.backends.trainium.checks import for_trainium
from titanlite.config.objectives import is_users_own
from titanlite.config.resolved import ResolvedJob, resolve
from titanlite.config.schema import Job
from titanlite.data.corpus import Corpus, open_corpus
from titanlite.errors import JobError, RunError
from titanlite.launch.ranks import Rank, find_rank
from titanlite.models.source import base_fingerprint
from titanlite.objectives import open_objective
from titanlite.parallel.peers import Peers
from titanlite.planning.choose import Plan, make_plan
from titanlite.planning.layouts import check_layout
from titanlite.planning.length import length_keys
from titanlite.planning.rates import with_measured_rates
from titanlite.run.checkpoints.identity import identity as identity_of
from titanlite.run.inputs import Inputs, ResolvedInputs
from titanlite.run.new_tokens import tokens_to_train
from titanlite.run.open_inputs import open_inputs
from titanlite.run.out_of_memory import after_restarts, is_out_of_memory

log = logging.getLogger(__name__)

ESTIMATE_ERROR = 1.1


@dataclass(frozen=True)
class Setup:
    inputs: ResolvedInputs
    corpus: Corpus
    plan: Plan
    identity: dict[str, Any]
    """The settings and fingerprints that a resumed run must keep."""

    @property
    def job(self) -> ResolvedJob:
        return self.inputs.job

    def with_plan(self, plan: Plan) -> "Setup":
        """The same run with another layout, micro-batch size or recomputation."""
        inputs = replace(self.inputs, job=resolve(self.job, plan.keys))
        return replace(self, inputs=inputs, plan=plan)


@contextmanager
def on_device(job: Job, training: bool = True) -> Iterator[tuple[Setup, Device]]:
    """Set this rank up and join the others. Nothing before the joining has a time limit."""
    rank = find_rank()
    setup = _set_up(job, rank, training)
    device = open_device(setup.job, rank)
    with device.running():
        setup = setup.with_plan(after_restarts(_shared_plan(setup.plan, device.peers)))
        _check_agreement(device.peers.gather(setup.plan.choices | setup.identity))
        try:
            yield setup, device
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise out_of_memory_error(setup.plan) from None


def out_of_memory_error(plan: Plan) -> RunError:
    return RunError(f"The device ran out of memory. {plan.advice()}")


def _set_up(written: Job, rank: Rank, training: bool) -> Setup:
    """The cheap checks come first, then the data, and the download of the weights last."""
    hardware = with_measured_rates(find_hardware(written, rank=rank))
    if is_users_own(written.objective.name or ""):
        open_objective(written.objective)
    inputs = open_inputs(written)
    job, model = for_trainium(inputs.job, hardware), inputs.architecture
    check_layout(job.parallelism, model, hardware)

    corpus = open_corpus(job, inputs.tokenizer, model.vocab_size, model.learned_positions)
    # The data may have decided the objective, and the labels of a classifier's head.
    inputs = replace(inputs, job=corpus.pinned(job))
    job, model = inputs.job, inputs.architecture
    plan = make_plan(job, model, hardware, corpus.sequences_per_epoch, corpus.sharing)
    length = length_keys(job, plan.global_batch_size, corpus.sequences_per_epoch, corpus.steps_for)
    if training:
        _check_fit(plan)
    tokens = {"lora.token_ids": tokens_to_train(inputs, corpus)}
    resolved = resolve(job, plan.keys | length | tokens)
    identity = _identity(resolved, inputs, corpus)
    resolved_inputs = ResolvedInputs(resolved, inputs.source, inputs.tokenizer, inputs.resumes)
    return Setup(resolved_inputs, corpus, plan, identity)


def _identity(job: ResolvedJob, inputs: Inputs, corpus: Corpus) -> dict[str, Any]:
    return identity_of(
        job,
        inputs.architecture,
        data=corpus.fingerprint,
        tokenizer=inputs.tokenizer.fingerprint if inputs.tokenizer else None,
        base=base_fingerprint(inputs.source),
    )


def _shared_plan(plan: Plan, peers: Peers) -> Plan:
    """If the ranks' devices or measured rates differ, all plan for the one with least memory."""
    devices = [Hardware.from_json(each) for each in peers.gather(asdict(plan.work.hardware))]
    if all(hardware == devices[0] for hardware in devices):
        return plan
    return plan.on(min(devices, key=lambda hardware: hardware.memory_gib))


def _check_agreement(settings: list[dict[str, Any]]) -> None:
    """Each rank has read the files for itself. Ranks that ran different jobs would hang."""
    first = settings[0]
    for rank, other in enumerate(settings):
        if keys := [key for key in first | other if first.get(key) != other.get(key)]:
            lines = "".join(f"  {key}: {first.get(key)!r} and {other.get(key)!r}\n" for key in keys)
            raise JobError(
                f"Ranks 0 and {rank} would not run the same job:\n{lines}Every rank must read the "
                "same files. On unequal devices, set the keys above in the job file."
            )


def _check_fit(plan: Plan) -> None:
    """Refuse a job that does not fit. One that is just over is tried, as the estimate may be wrong,
    unless it is over `job.memory_gib` or on Trainium, where compiling takes many minutes."""
    if plan.fits:
        return
    hardware, message = plan.work.hardware, f"The job does not fit. {plan.advice()}"
    certain = plan.memory_gib > ESTIMATE_ERROR * hardware.memory_gib
    if certain or plan.job.job.memory_gib or hardware.kind in ("neuron", "xla"):
        raise JobError(message)
    log.warning("The job may not fit. %s", plan.advice())
