"""The start-up summary: what will be trained, on what, and every choice made for the user."""

from titanlite.config.keys import shown
from titanlite.config.resolved import ResolvedJob, Schedule
from titanlite.config.schema import Lora, Objective
from titanlite.optimizers.schedule import learning_rate, warmup_steps
from titanlite.run.checkpoints.catalog import Saved
from titanlite.run.setup import Setup


def summary(setup: Setup, saved: Saved | None) -> dict[str, str]:
    job, plan, hardware = setup.job, setup.plan, setup.plan.work.hardware
    training, optimizer, schedule = job.training, job.optimizer, job.lr_scheduler
    count = plan.work.sizes(1).model
    name = job.model.pretrained or f"{job.model.name or ''} {job.model.flavor}"
    if job.checkpoint.initial_load_path:
        name += f", from {job.checkpoint.initial_load_path}"
    elif not job.model.pretrained:
        name += ", random weights"
    warmup = warmup_steps(schedule, training.steps)
    trained = "all" if count.trained == count.all else f"{count.trained:,} of them"
    lines = {
        "Job": job.job.description,
        "Model": f"{name.strip()}: {count.all:,} parameters, {trained} trained",
        "LoRA": _lora(job.lora),
        "Objective": _objective(job.objective),
        **setup.corpus.summary(),
        "Sharing": plan.sharing(),
        "Steps": f"{training.steps:,}, each a batch of {training.global_batch_size:,} x "
        f"{training.seq_len:,} tokens, seed {job.debug.seed}"
        + (f"; validation every {job.validation.freq:,}" if job.validation.enable else ""),
        "Optimizer": f"{optimizer.name}, learning rate {optimizer.lr:g}, weight decay "
        f"{optimizer.weight_decay:g}, {warmup:,} warm-up steps, "
        f"{schedule.decay_type} decay",
        "Devices": f"{hardware.count} x {hardware.name}, about {plan.memory_gib:.3g} GiB on each",
        "Chosen": ", ".join(
            f"{key.removeprefix('parallelism.').removeprefix('training.')} = {shown(value)}"
            for key, value in plan.choices.items()
        ),
        "Output": f"{job.job.dump_folder}; "
        + (
            f"a checkpoint every {job.checkpoint.interval:,} steps and at the end"
            if job.checkpoint.enable
            else "checkpoint.enable is off, so no weights are written"
        ),
        "Resuming": _resuming(job, saved) if saved else "",
    }
    return {label: text for label, text in lines.items() if text}


def upgrade_notice(setup: Setup, saved: Saved, upgraded: list[str]) -> str | None:
    """What a resumed run is told if this release reads its "data" or "tokenizer" differently."""
    # A stream's fingerprint covers its files and settings, not its tokens.
    streams = [part for part in setup.corpus.training if part.source.streaming]
    if not upgraded:
        if "data_files" in saved.progress or not any(s.used_ids.conversations for s in streams):
            return None
        return (
            f"An earlier release saved {saved.path}. The stream continues at the same place, but "
            "some conversations may now give other tokens; CHANGELOG.md lists which."
        )
    text = (
        f"This release reads the run's {' and '.join(upgraded)} differently from the one that "
        f"saved {saved.path}; CHANGELOG.md lists what changed. The run keeps its weights, "
        "optimizer state and step."
    )
    if "data" in upgraded:
        text += (
            " Further steps train on the new tokens, which `titanlite preview` shows. Their "
            "order is new too, so this epoch may repeat or miss some examples."
        )
    return text


def _objective(objective: Objective) -> str:
    if objective.name == "next_token":
        return ""
    settings = (f"{k} = {shown(v)}" for k, v in objective.arguments.items() if k != "labels")
    return ", ".join([str(objective.name), *settings])


def _lora(lora: Lora) -> str:
    if (adapters := lora.adapters) is None:
        return ""
    settings = f"rank {adapters.rank}, alpha {adapters.alpha:g}, dropout {adapters.dropout:g}"
    start = f", from {lora.adapter}" if lora.adapter else ""
    count = len(lora.token_ids)
    tokens = f"; also trains the embeddings of {count:,} tokens" if count else ""
    return f"{settings}, on {', '.join(adapters.targets)}{start}{tokens}"


def _resuming(job: ResolvedJob, saved: Saved) -> str:
    old, peak = saved.progress["job"], job.optimizer.lr
    old_steps, steps = old["training"]["steps"], job.training.steps
    if old_steps == steps:
        return f"from step {saved.step:,}"
    before = learning_rate(peak, Schedule(**old["lr_scheduler"]), old_steps, saved.step)
    after = learning_rate(peak, job.lr_scheduler, steps, saved.step + 1)
    return (
        f"from step {saved.step:,}. The run had {old_steps:,} steps, so the schedule is "
        f"recomputed: the learning rate goes from {before:.3g} to {after:.3g}"
    )
