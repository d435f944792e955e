"""Families of schedules by name: the built-in ones, and those that users register."""

import inspect

from dropout_decay.base.errors import NOT_REGISTERED, InputError, suggestion
from dropout_decay.schedules.families.built_in import Anchors, Fitted, Pressure, Static
from dropout_decay.schedules.families.family import Family

_BUILT_IN: dict[str, type[Family]] = {family.name: family for family in (Anchors, Fitted, Pressure, Static)}
OWN_FAMILIES: dict[str, type[Family]] = {}


def all_families() -> dict[str, type[Family]]:
    return _BUILT_IN | OWN_FAMILIES


def register_family[OwnFamily: type[Family]](family: OwnFamily) -> OwnFamily:
    """A class decorator, after which studies can name the family."""
    if not (isinstance(family, type) and issubclass(family, Family)) or inspect.isabstract(family):
        raise InputError(f"A family is a subclass of Family that defines `ranges` and `rates`, not {family!r}.")
    if not (name := getattr(family, "name", None)) or name in _BUILT_IN:
        raise InputError(f"Give {family.__name__} a `name` that no built-in family has.")
    OWN_FAMILIES[name] = family
    return family


def make_family(name: str, /, **options: object) -> Family:
    families = all_families()
    if name not in families:
        raise InputError(f"unknown family {name!r}. {suggestion(name, families)} {NOT_REGISTERED}")
    return families[name](**options)
