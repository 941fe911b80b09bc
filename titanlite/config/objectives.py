"""The built-in objectives' settings and learning rates, and the checks that depend on them."""

from collections.abc import Iterator
from typing import Any

from titanlite.config.schema import DataFormat, Job

# The settings that each objective uses, with TRL's defaults. None is filled in from elsewhere.
SETTINGS: dict[str, dict[str, Any]] = {
    "next_token": {},
    "dpo": {"beta": 0.1, "loss_type": ["sigmoid"], "loss_weights": None},
    "simpo": {"beta": 0.1, "simpo_gamma": 0.5},
    "orpo": {"beta": 0.1},
    "kto": {"beta": 0.1, "desirable_weight": 1.0, "undesirable_weight": 1.0},
    "classify": {"labels": None},
    "reward": {"center_rewards_coefficient": 0.0},
}
ON_PAIRS = ("dpo", "simpo", "orpo", "reward")

# The default learning rates of a pretrained model: to train every weight, and to train LoRA.
RATES = {
    "next_token": (2e-5, 2e-4),
    "dpo": (1e-6, 2e-5),
    "simpo": (1e-6, 2e-5),
    "orpo": (8e-6, 5e-5),
    "kto": (1e-6, 2e-5),
    "classify": (5e-5, 3e-4),
    "reward": (2e-5, 2e-4),
}
RATE_FROM_SCRATCH = 3e-4


def is_users_own(name: str) -> bool:
    return ":" in name


def formats(job: Job) -> dict[str, DataFormat]:
    """How each training set is read, by the name of its section."""
    return {f"data.mix.{n}": part for n, part in enumerate(job.data.mix)} or {"data": job.data}


def stated_name(job: Job) -> str | None:
    """The objective that the job names or that its templates imply. None if the rows decide."""
    if job.objective.name is not None:
        return job.objective.name
    for data in formats(job).values():
        if data.chosen is not None or data.rejected is not None:
            return "dpo"
        if data.text is not None and data.label is not None:
            return "classify"
        if data.text is not None or data.response is not None:
            return "next_token"
    return None


def with_objective_defaults(job: Job, name: str) -> Job:
    """The job with this objective, and with the defaults that follow from it."""
    defaults = SETTINGS.get(name, {})
    job = job.updated(objective={"name": name}).filled(objective=defaults)
    if job.objective.loss_type:
        job = job.filled(objective={"loss_weights": [1.0] * len(job.objective.loss_type)})
    full, lora = RATES.get(name, RATES["next_token"])
    if not (job.model.pretrained or job.checkpoint.initial_load_path):
        full = RATE_FROM_SCRATCH
    return job.filled(optimizer={"lr": lora if job.lora.enabled else full})


def objective_faults(job: Job, name: str) -> Iterator[tuple[str, str]]:
    """The keys that do not go with the objective `name`, each with the reason."""
    objective = job.objective
    if name not in SETTINGS and not is_users_own(name):
        yield "objective.name", f"expected {', '.join(SETTINGS)}, or module:Class for your own."
        return
    if not is_users_own(name):
        for key in objective.model_dump(exclude_defaults=True, exclude={"name"}):
            if key not in SETTINGS[name]:
                users = [other for other in SETTINGS if key in SETTINGS[other]] or ["module:Class"]
                yield (
                    f"objective.{key}",
                    f"the objective is {name}, which does not use it. Remove it, or set "
                    f"objective.name to {' or '.join(users)}.",
                )
    losses = ["sigmoid"] if objective.loss_type is None else objective.loss_type
    if not losses:
        yield "objective.loss_type", "name a loss, or leave the key out."
    elif objective.loss_weights is not None and len(objective.loss_weights) != len(losses):
        yield "objective.loss_weights", f"give one weight for each of {', '.join(losses)}."
    labels = objective.labels
    if labels is not None and (len(labels) < 2 or len(set(labels)) < len(labels)):
        yield "objective.labels", "name two or more classes, each once."
    if name != "next_token" and not is_users_own(name) and not job.data.isolate_documents:
        yield "data.isolate_documents", f"{name} scores each example by itself. Remove this key."
    for section, data in formats(job).items():
        for key, why in _template_faults(data, name):
            yield f"{section}.{key}", why


def _template_faults(data: DataFormat, name: str) -> Iterator[tuple[str, str]]:
    if name in ON_PAIRS or (is_users_own(name) and data.chosen is not None):
        used = ["system", "prompt", "chosen", "rejected"]
    elif name == "classify":
        used = ["text", "label"]
    elif name == "kto":
        used = ["system", "prompt", "response", "label"]
    else:
        used = ["text", "system", "prompt", "response"]
    for key in ("text", "system", "prompt", "response", "chosen", "rejected", "label"):
        if getattr(data, key) is not None and key not in used:
            advice = "Remove it, or set objective.name"
            advice += ' to "kto" or "classify".' if key == "label" else "."
            yield key, f"the objective is {name}, whose templates are {', '.join(used)}. {advice}"
    if name != "next_token" and not is_users_own(name) and data.train_on == "all":
        yield "train_on", f"{name} decides which tokens are scored. Remove this key."
