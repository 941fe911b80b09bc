"""What training minimizes. Each file here but `base.py` is an objective, named as the file is."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from titanlite.errors import JobError

if TYPE_CHECKING:
    from titanlite.objectives.base import Objective


def objective_named(name: str) -> "type[Objective]":
    """The class for `objective.name`: a file of this package, or the user's `module:Class`."""
    from titanlite.objectives.base import Objective

    built_in = [module.name for module in pkgutil.iter_modules(__path__) if module.name != "base"]
    if name in built_in:
        module = importlib.import_module(f"{__name__}.{name}")
        return next(
            value
            for value in vars(module).values()
            if getattr(value, "__module__", None) == module.__name__
            and isinstance(value, type)
            and issubclass(value, Objective)
        )
    if ":" not in name:
        raise JobError(
            f"objective.name = {name!r} is not known. Use {', '.join(built_in)}, or module:Class "
            "for one of your own."
        )
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise JobError(
            f"objective.name = {name!r} cannot be imported: {error}. The module must be installed, "
            "or in a folder on $PYTHONPATH."
        ) from None
    if not (isinstance(found, type) and issubclass(found, Objective)):
        raise JobError(f"objective.name = {name!r} must subclass {Objective.__module__}.Objective.")
    return found
