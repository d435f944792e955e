"""Each module here defines a family, and is found by its presence. Users register theirs."""

import importlib
import inspect
import pkgutil
from typing import TypeVar

from dropout_decay.schedules.errors import NOT_REGISTERED, InputError, suggestion
from dropout_decay.schedules.family import Family

OWN_FAMILIES: dict[str, type[Family]] = {}
OwnFamily = TypeVar("OwnFamily", bound=type[Family])


def _built_in_families() -> dict[str, type[Family]]:
    modules = [importlib.import_module(module.name) for module in pkgutil.iter_modules(__path__, f"{__name__}.")]
    return {
        member.name: member
        for module in modules
        for member in vars(module).values()
        if isinstance(member, type) and issubclass(member, Family) and member.__module__ == module.__name__
    }


def all_families() -> dict[str, type[Family]]:
    return _built_in_families() | OWN_FAMILIES


def register_family(family: OwnFamily) -> OwnFamily:
    """A class decorator, after which studies can name the family."""
    if not (isinstance(family, type) and issubclass(family, Family)) or inspect.isabstract(family):
        raise InputError(f"A family is a subclass of Family that defines `ranges` and `rates`, not {family!r}.")
    if not (name := getattr(family, "name", None)) or name in _built_in_families():
        raise InputError(f"Give {family.__name__} a `name` that no built-in family has.")
    OWN_FAMILIES[name] = family
    return family


def make_family(name: str, /, **options: object) -> Family:
    families = all_families()
    if name not in families:
        raise InputError(f"unknown family {name!r}. {suggestion(name, families)} {NOT_REGISTERED}")
    return families[name](**options)
