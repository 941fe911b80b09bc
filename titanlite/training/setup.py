"""Everything that is settled and checked before a device is touched or a weight is loaded."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from titanlite.assemble import Inputs, open_inputs
from titanlite.checkpoints.identity import identity as identity_of
from titanlite.config.schema import Job
from titanlite.data.corpus import Corpus, open_corpus
from titanlite.devices import Device, find_hardware, open_device
from titanlite.errors import JobError, RunError
from titanlite.launch.ranks import Rank, find_rank
from titanlite.models.source import base_fingerprint
from titanlite.parallel.peers import Peers
from titanlite.planning.choose import Plan, make_plan
from titanlite.planning.layouts import check_layout
from titanlite.planning.length import with_length
from titanlite.planning.rates import with_measured_rates
from titanlite.training.new_tokens import with_new_tokens
from titanlite.training.out_of_memory import after_restarts, is_out_of_memory
from titanlite.trainium.checks import for_trainium

log = logging.getLogger(__name__)

ESTIMATE_ERROR = 1.1


@dataclass
class Setup:
    inputs: Inputs
    """Its job has every key filled in."""
    corpus: Corpus
    plan: Plan
    identity: dict[str, Any]
    peers: Peers

    @property
    def job(self) -> Job:
        return self.inputs.job

    def switch_to(self, plan: Plan, device: Device) -> None:
        """Use another layout, micro-batch and recomputation for the next `Trainer`."""
        device.job = self.job.updated(
            parallelism=plan.job.parallelism.model_dump(),
            activation_checkpoint=plan.job.activation_checkpoint.model_dump(),
            training={"local_batch_size": plan.job.training.local_batch_size},
        )
        self.plan, self.inputs = plan, replace(self.inputs, job=device.job)


@contextmanager
def on_device(job: Job, training: bool = True) -> Iterator[tuple[Setup, Device]]:
    """Set this rank up and join the others. Nothing before the joining has a time limit."""
    rank = find_rank()
    inputs, corpus, plan, identity = _settle(job, rank, training)
    device = open_device(inputs.job, rank)
    with device.running():
        setup = Setup(inputs, corpus, plan, identity, Peers(job.comm.init_timeout_seconds))
        setup.switch_to(after_restarts(_shared_plan(plan, setup.peers)), device)
        _check_agreement(setup.peers.gather(setup.plan.choices | identity))
        try:
            yield setup, device
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(f"The device ran out of memory. {setup.plan.advice()}") from None


def _settle(job: Job, rank: Rank, training: bool) -> tuple[Inputs, Corpus, Plan, dict[str, Any]]:
    """The cheap checks come first, then the data, and the weights' download last."""
    hardware = with_measured_rates(find_hardware(job, rank=rank))
    inputs = open_inputs(job)
    job, model = for_trainium(inputs.job, hardware), inputs.architecture
    check_layout(job.parallelism, model, hardware)

    corpus = open_corpus(job, inputs.tokenizer, model.vocab_size)
    plan = make_plan(corpus.pinned(job), model, hardware, corpus.rows_per_epoch)
    job = with_length(plan.job, 1, corpus.rows_per_epoch, corpus.steps_for)
    inputs = replace(inputs, job=job)
    if training:
        _check_fit(plan)
    inputs = with_new_tokens(inputs, corpus)
    tokenizer = inputs.tokenizer.fingerprint if inputs.tokenizer else None
    identity = identity_of(
        inputs.job,
        model,
        data=corpus.fingerprint,
        tokenizer=tokenizer,
        base=base_fingerprint(inputs.source),
    )
    return inputs, corpus, plan, identity


def _shared_plan(plan: Plan, peers: Peers) -> Plan:
    """If the ranks' devices or measured rates differ, all plan for the one with least memory."""
    devices = [each["hardware"] for each in peers.gather({"hardware": plan.work.hardware})]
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
    """A near miss may be the estimate's fault, and is tried, except where trying costs a compile
    of many minutes or would pass the user's own limit."""
    if plan.fits:
        return
    hardware, message = plan.work.hardware, f"The job does not fit. {plan.advice()}"
    certain = plan.memory_gib > ESTIMATE_ERROR * hardware.memory_gib
    if certain or plan.job.job.memory_gib or hardware.kind in ("neuron", "xla"):
        raise JobError(message)
    log.warning("The job may not fit. %s", plan.advice())
