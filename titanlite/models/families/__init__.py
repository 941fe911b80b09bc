"""The model families. Every file here is found by itself, and defines one `Architecture`."""

import importlib
import pkgutil
from collections.abc import Iterator

from titanlite.models.architecture import Architecture


def families() -> dict[str, type[Architecture]]:
    """Each family by the `model_type` of its configs."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    found = sorted(_subclasses(Architecture), key=lambda family: family.MODEL_TYPE)
    return {family.MODEL_TYPE: family for family in found}


def _subclasses(parent: type[Architecture]) -> Iterator[type[Architecture]]:
    for child in parent.__subclasses__():
        yield child
        yield from _subclasses(child)
