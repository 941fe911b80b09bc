"""What training minimizes. Each built-in objective is one file here, named as the objective is."""

import pkgutil
import sys
from typing import TYPE_CHECKING

from titanlite.config import schema
from titanlite.errors import JobError

if TYPE_CHECKING:
    from titanlite.objectives.base import Objective

BUILT_IN = {
    "next_token": "next_token:NextToken",
    "dpo": "dpo:Dpo",
    "simpo": "simpo:Simpo",
    "orpo": "orpo:Orpo",
    "kto": "kto:Kto",
    "classify": "classify:Classify",
    "reward": "reward:Reward",
}


def open_objective(settings: schema.Objective) -> "Objective":
    """The objective that the job names: a built-in one, or the user's `module:Class`."""
    from titanlite.objectives.base import Objective

    name = settings.name
    assert name is not None, "The data decides the objective of a job that names none."
    if name in BUILT_IN:
        return pkgutil.resolve_name(f"{__name__}.{BUILT_IN[name]}")(**settings.arguments)
    # The empty string stands for the working folder. Installed packages keep their priority.
    sys.path += [f for f in (settings.folder, "") if f is not None and f not in sys.path]
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise JobError(
            f"objective.name = {name!r} cannot be imported: {error}. The module must be beside the "
            "job file, in the working folder, or installed."
        ) from None
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise JobError(f"objective.name = {name!r} must subclass {Objective.__module__}.Objective.")
    try:
        return found(**settings.arguments)
    except TypeError as error:
        given = ", ".join(settings.arguments) or "none"
        raise JobError(
            f"objective.name = {name!r} cannot be made with the job's settings ({given}): {error}."
        ) from None
