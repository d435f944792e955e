"""A hash of a user's function or class, so that results from before an edit are never taken for results after it."""

import dataclasses
import functools
import hashlib
import inspect
import site
import sys
import sysconfig
from argparse import Namespace
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from pydantic import BaseModel

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_PLAIN = str | bytes | int | float | complex | range | PurePath | Enum | None


def _is_users(thing: Any) -> bool:
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__ or ""
    if name.partition(".")[0] in (*sys.stdlib_module_names, "dropout_decay"):
        return False
    return not str(getattr(sys.modules.get(name), "__file__", None)).startswith(_LIBRARIES)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _reached_by(function: FunctionType) -> list[object]:
    """Its globals and closure, and what it may read from a user's module among them."""
    names = sorted(set(_names(function.__code__)))
    reached = [function.__globals__[name] for name in names if name in function.__globals__]
    reached += inspect.getclosurevars(function).nonlocals.values()
    modules = [value for value in reached if isinstance(value, ModuleType) and _is_users(value)]
    return reached + [vars(module)[name] for module in modules for name in names if name in vars(module)]


def _parts(value: Any) -> list[object]:
    if isinstance(value, CodeType):  # without its line numbers, so that comments may change
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, ModuleType):
        return [value.__name__]
    if callable(value) and "__wrapped__" in dir(value):
        return [value.__wrapped__]
    if isinstance(value, FunctionType | type) and not _is_users(value):
        return [value.__qualname__]
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *_reached_by(value)]
    if isinstance(value, type):
        members = {name: member for name, member in vars(value).items() if callable(member) or name[0] != "_"}
        return [value.__bases__, members]
    if isinstance(value, Mapping):
        return [part for item in value.items() for part in item]
    if isinstance(value, set | frozenset):
        return [*sorted(map(code_fingerprint, value))]
    if isinstance(value, list | tuple):
        return list(value)
    if type(value).__module__ == "torch" and type(value).__name__ == "Tensor":
        return [tuple(value.shape), value.detach().cpu().flatten().view(sys.modules["torch"].uint8).numpy()]
    if type(value).__module__.startswith("numpy") and hasattr(value, "shape"):
        return [
            str(value.dtype),
            value.shape,
            hashlib.sha256(value.tobytes() if value.dtype != object else b"").digest(),
        ]
    holds_settings = isinstance(value, Namespace | BaseModel) or dataclasses.is_dataclass(value)
    return [type(value), getattr(value, "__dict__", None) if holds_settings or _is_users(type(value)) else None]


def code_fingerprint(thing: object) -> str:
    """Follows the user's own functions, classes, settings and arrays. It cannot see files, or into libraries."""
    digest, waiting = hashlib.sha256(), [thing]
    seen: dict[int, object] = {}  # holds each value, so that no id is used twice
    while waiting:
        value = waiting.pop()
        if isinstance(value, _PLAIN):
            digest.update(f"{value!r};".encode())
        elif isinstance(value, tuple) or id(value) not in seen:  # equal tuples may or may not be one object
            seen[id(value)] = value
            waiting += (parts := _parts(value))
            digest.update(f"({len(parts)}".encode())
    return digest.hexdigest()[:16]
