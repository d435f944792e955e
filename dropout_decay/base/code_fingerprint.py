"""A hash of a user's function or class, so that results from before an edit are never taken for results after it.

It reads bytecode and live objects, since code from a notebook has no source, and a setting may live in any object.
"""

import copy
import dis
import functools
import hashlib
import importlib
import importlib.util
import operator
import site
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from itertools import pairwise
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, LazyImportType, ModuleType
from typing import Any

_LIBRARIES = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
_PLAIN = str | bytes | int | float | complex | range | PurePath | Enum | None
# Python's and pydantic's own records in a class, which change with use.
_BOOKKEEPING = ("__", "_abc_", "model_")
_LONGEST_LIST_OF_CODE = 100
# By id: a container that a function wrote to, its parts then, and a copy of it from before.
_written: dict[int, tuple[object, list[object], object]] = {}


def _is_users(module_name: str | None) -> bool:
    package = (module_name or "").partition(".")[0]
    if package in (*sys.stdlib_module_names, "dropout_decay") and package != "__main__":
        return False
    return not str(getattr(sys.modules.get(package), "__file__", None)).startswith(_LIBRARIES)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()


def _imported(name: str) -> list[ModuleType]:
    """A module that a function imports as it runs, with its package, if they are the user's."""
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(package := name.partition(".")[0])
        if spec and package not in sys.stdlib_module_names and not str(spec.origin).startswith(_LIBRARIES):
            return [importlib.import_module(name), sys.modules[package]]
    return []


def _global(namespace: Mapping[str, Any], name: str) -> object:
    """The same before and after a lazy import has happened."""
    if not isinstance(value := namespace[name], LazyImportType):
        return value
    try:
        return value.resolve()
    except ImportError:
        return None


def _reached_by(function: FunctionType) -> list[object]:
    """Its globals, and what it may read from the user's modules."""
    steps = [(step.opname, step.argval) for step in _instructions(function.__code__) if isinstance(step.argval, str)]
    known = function.__globals__
    reached = [_global(known, name) for kind, name in steps if kind in ("LOAD_GLOBAL", "LOAD_NAME") and name in known]
    reached += [module for kind, name in steps if kind == "IMPORT_NAME" for module in _imported(name)]
    names, opened = sorted({name for _, name in steps}), []
    for value in reached:  # which grows, so that submodules are opened too
        if isinstance(value, ModuleType) and _is_users(value.__name__) and value not in opened:
            opened.append(value)
            for name in names:
                if f"{value.__name__}.{name}" in sys.lazy_modules:  # a submodule is imported when it is first read
                    with suppress(ImportError):
                        getattr(value, name, None)
            reached += [_global(vars(value), name) for name in names if name in vars(value)]
    return reached


def _class_parts(kind: type) -> list[object]:
    members = {name: of for name, of in vars(kind).items() if callable(of) or not name.startswith(_BOOKKEEPING)}
    # The function that gives its annotations reaches all of those records.
    members = {name: of for name, of in members.items() if "pydantic" not in name and "__annotate" not in name}
    defaults = {name: field.default for name, field in getattr(kind, "__pydantic_fields__", {}).items()}
    return [kind.__bases__, defaults, members]


def _code_parts(code: CodeType) -> list[object]:
    """Without its line numbers, so that comments may change."""
    if "__firstlineno__" not in code.co_names:
        return [code.co_code, code.co_names, code.co_consts]
    # A class's body loads its first line as a constant.
    steps = [step for step, after in pairwise(dis.get_instructions(code)) if after.argval != "__firstlineno__"]
    return [(step.opname, step.argval) for step in steps]


def _state(value: Any) -> list[object]:
    """Whatever pickling would keep of it. Nothing is pickled."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # such as an open file
        return [type(value), getattr(value, "__name__", None)]
    parts = [reduced] if isinstance(reduced, str) else reduced
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in parts)]


def _parts(value: Any) -> list[object]:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    match value:
        case CodeType():
            return _code_parts(value)
        case ModuleType():
            return [value.__name__]
        case CellType():
            return [] if value == CellType() else [value.cell_contents]
        case FunctionType() if _is_users(value.__globals__.get("__name__")):
            return [value.__code__, value.__defaults__, value.__kwdefaults__, value.__closure__, *_reached_by(value)]
        case type():
            return _class_parts(value) if _is_users(value.__module__) else [value.__qualname__]
        case _ if callable(value) and "__wrapped__" in dir(value):
            return [value.__wrapped__]
        case FunctionType():
            return [value.__qualname__]
        case classmethod() | property() | functools.cached_property():
            return [getattr(value, name, None) for name in ("__func__", "fget", "func")]
        case dict() | Mapping() if type(value).__module__ in ("builtins", "collections"):
            return [part for item in value.items() for part in item]
        case set() | frozenset():
            return [*sorted(map(code_fingerprint, value))]
        case list() | tuple():
            return list(value)
        case _ if torch and isinstance(value, torch.Tensor):
            return [str(value.dtype), tuple(value.shape), value.detach().cpu().flatten().view(torch.uint8).numpy()]
        case _ if numpy and isinstance(value, numpy.ndarray) and value.dtype != object:
            return [str(value.dtype), value.shape, hashlib.sha256(numpy.ascontiguousarray(value).view("u1")).digest()]
    return _state(value)


@contextmanager
def leaving_fingerprint_alone(containers: Sequence[Any]) -> Iterator[None]:
    """What a function writes while it runs, such as a list of its losses, is no edit of it."""
    given = [copy.copy(_as_given(container)) for container in containers]
    try:
        yield
    finally:
        for container, original in zip(containers, given, strict=True):
            if not _are_same(_parts(container), _parts(original)):
                _written[id(container)] = container, _parts(container), original


def _are_same(some: list[object], others: list[object]) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others, strict=False))


def _as_given(value: object) -> object:
    """A container as it was before a function wrote to it, unless the user has changed it since."""
    _, parts, original = _written.get(id(value), (None, None, None))
    return original if parts is not None and _are_same(_parts(value), parts) else value


def _walk(thing: object, parts_of: Callable[[Any], list[object]]) -> Iterator[tuple[object, str]]:
    """Each value that `thing` reaches, with the text that stands for it."""
    waiting = [thing]
    seen: dict[int, tuple[int, object]] = {}  # holds each value, so that no id is used twice
    while waiting:
        value = waiting.pop()
        if isinstance(value, _PLAIN):
            yield None, f"{value!r};"
        elif id(value) in seen:
            yield None, f"#{seen[id(value)][0]}"
        else:
            if not isinstance(value, tuple):  # equal tuples may or may not be one object
                seen[id(value)] = len(seen), value
            waiting += (parts := parts_of(_as_given(value)))
            yield value, f"({len(parts)}"


def code_fingerprint(thing: object, containers: list[Any] | None = None) -> str:
    """Follows the user's own functions and classes, and every object that they use. It cannot see files.

    The lists and dicts that it meets are added to `containers`.
    """
    digest = hashlib.sha256()
    for value, text in _walk(thing, _parts):
        digest.update(text.encode(errors="replace"))
        if containers is not None and type(value) in (list, dict):
            containers.append(value)
    return digest.hexdigest()[:16]


def names_reached(thing: object) -> tuple[set[str], set[str]]:
    """The names that the user's code mentions, and the installed packages that it uses."""

    def parts_of(value: Any) -> list[object]:
        # Arrays and long lists are data, and would only take time.
        is_long = isinstance(value, list) and len(value) > _LONGEST_LIST_OF_CODE
        return [] if is_long or hasattr(type(value), "__array__") else _parts(value)

    names, modules = set[str](), set[str]()
    for value, _ in _walk(thing, parts_of):
        if isinstance(value, CodeType):
            names.update(value.co_names)
            modules.update(step.argval for step in dis.get_instructions(value) if step.opname == "IMPORT_NAME")
        elif isinstance(value, ModuleType):
            modules.add(value.__name__)
        elif isinstance(value, type | FunctionType):
            names.add(value.__name__)
            modules.add(str(value.__module__))
    specs = {}
    for package in {name.partition(".")[0] for name in modules} - sys.stdlib_module_names:
        with suppress(ImportError, ValueError):
            specs[package] = importlib.util.find_spec(package)
    return names, {package for package, spec in specs.items() if spec and str(spec.origin).startswith(_LIBRARIES)}
