"""Each module here defines a family, and is found by its presence."""

import importlib
import pkgutil

from dropout_decay.schedules.errors import InputError, suggestion
from dropout_decay.schedules.family import Family


def all_families() -> dict[str, type[Family]]:
    modules = [importlib.import_module(module.name) for module in pkgutil.iter_modules(__path__, f"{__name__}.")]
    return {
        member.name: member
        for module in modules
        for member in vars(module).values()
        if isinstance(member, type) and issubclass(member, Family) and member.__module__ == module.__name__
    }


def make_family(name: str, /, **options: object) -> Family:
    families = all_families()
    if name not in families:
        raise InputError(f"unknown family {name!r}. {suggestion(name, families)}")
    return families[name](**options)
