"""Show a job's size, layout, memory and length, and whether it fits.

    titanlite plan JOB.toml --devices 2x4090

Without --devices, it plans for this machine. It allocates no model, downloads no weights and reads
only a sample of the data.
"""

import argparse
import json
import logging
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from titanlite.backends.hardware import Hardware, named_hardware
from titanlite.backends.trainium.checks import for_trainium
from titanlite.config.keys import shown
from titanlite.config.schema import Job
from titanlite.errors import JobError
from titanlite.launcher import rank_count
from titanlite.models.sizes import DEBUG
from titanlite.planning.choose import Plan, make_plan
from titanlite.planning.layouts import given_degrees
from titanlite.planning.length import length_keys
from titanlite.planning.rates import with_measured_rates

if TYPE_CHECKING:
    from titanlite.run.inputs import Inputs

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--devices", help="plan for 8xH100, 2x4090, 1x24GiB, trn1.32xlarge...")
    parser.add_argument("--nodes", type=int, metavar="N", help="spread the devices over N nodes")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(job: Job, args: argparse.Namespace) -> None:
    from titanlite.data.estimate import Estimate, estimate_data

    if args.nodes is not None and args.nodes < 1:
        raise JobError(f"--nodes is {args.nodes}; it takes a number from 1.")
    if args.devices:
        hardware = named_hardware(args.devices, args.nodes, job.job.device)
    else:
        hardware = _this_machine(job, args.nodes or 1)
    inputs = _open(job)
    job, training, data = for_trainium(inputs.job, hardware), job.training, Estimate()
    try:
        data = estimate_data(job, inputs.tokenizer, inputs.architecture.vocab_size)
    except JobError as error:  # People often plan on a machine that lacks the data.
        if training.epochs or not (training.global_batch_size or training.local_batch_size):
            log.warning("The data's length is unknown. %s", error)
    plan = make_plan(job, inputs.architecture, hardware, *data)
    report = _report(plan, data.sequences)
    print(json.dumps(report) if args.json else _as_text(plan, report))


def _open(job: Job) -> "Inputs":
    """A built-in size can be planned without its tokenizer, which is often gated."""
    from titanlite.run.open_inputs import open_inputs

    try:
        return open_inputs(job)
    except JobError as error:
        tokenizer = job.model.hf_assets_path
        if job.model.flavor in (None, DEBUG) or not tokenizer or Path(tokenizer).exists():
            raise
        inputs = open_inputs(job.updated(model={"hf_assets_path": None}))
        log.warning("Planning without the tokenizer. %s", error)
        return inputs


def _this_machine(job: Job, nodes: int) -> Hardware:
    from titanlite.backends.choose import find_hardware

    hardware = with_measured_rates(find_hardware(job, rank_count(job)))
    hardware = replace(hardware, count=hardware.count * nodes)
    needed = math.prod(given_degrees(job.parallelism).values())
    if needed <= hardware.count or os.environ.get("NGPU"):
        return hardware
    log.warning(
        "The job's layout takes %d ranks, and there are %d here. Planning for %d such devices. "
        "Use --devices to plan for other hardware.",
        *(needed, hardware.count, needed),
    )
    return replace(hardware, count=needed)


def _report(plan: Plan, sequences: int | None) -> dict[str, Any]:
    job, count = plan.job, plan.work.sizes(1).model
    training, steps = job.training, job.training.steps
    if sequences is not None:

        def steps_for(size: int, epochs: float) -> int:
            return math.ceil(sequences * epochs / size)

        steps = length_keys(job, plan.global_batch_size, sequences, steps_for)["training.steps"]
    step_tokens = plan.global_batch_size * training.seq_len
    return {
        "parameters": count.all,
        "trainable_parameters": count.trained,
        "memory_gib": plan.memory_gib,
        "memory": plan.memory,
        "fits": plan.fits,
        "parallelism": job.parallelism.model_dump(),
        "activation_checkpoint": job.activation_checkpoint.model_dump(),
        "local_batch_size": training.local_batch_size,
        "global_batch_size": training.global_batch_size,
        "steps": steps,
        "tokens": steps and steps * step_tokens,
        "computed_fraction": plan.work.computed_fraction,
        "advice": None if plan.fits else plan.advice(),
    }


def _as_text(plan: Plan, report: dict[str, Any]) -> str:
    hardware, training = plan.work.hardware, plan.job.training
    replicate, shard, tensor = plan.strategy.layout
    length = "unknown without training.steps or the data's size"
    if report["steps"]:
        about = "about " if training.epochs else ""
        length = f"{about}{report['steps']:,} steps, {report['tokens']:,} tokens"
    parameters, trained = report["parameters"], report["trainable_parameters"]
    lines = {
        "parameters": f"{parameters:,}, of which {trained:,} are trained"
        if trained < parameters
        else f"{parameters:,}, all trained",
        "devices": f"{hardware.count} x {hardware.name}, {hardware.memory_gib:.0f} GiB each, "
        f"{hardware.per_node} in a node",
        "layout": f"{replicate} replicate x {shard} shard x {tensor} tensor",
        "step": f"{training.global_batch_size:,} x {training.seq_len:,} tokens",
        "micro-batches": f"{plan.strategy.micro_batches} on each rank, of "
        f"{plan.strategy.micro_batch_size} x {training.seq_len:,} tokens",
        "length": length,
        "sharing": plan.sharing(),
        "memory": f"{plan.memory_gib:7.2f} GiB on each device",
        **{f"  {part}": f"{gib:7.2f}" for part, gib in plan.memory.items() if gib},
        "chosen": ("\n" + " " * 15).join(f"{k} = {shown(v)}" for k, v in plan.choices.items()),
        "fits": "yes" if plan.fits else f"no. {report['advice']}",
    }
    return "\n".join(f"{label:15}{text}" for label, text in lines.items() if text)
