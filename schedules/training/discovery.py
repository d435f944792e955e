"""Reading a user's model without running it: where it keeps dropout rates, what wraps it, and its size."""

import dis
import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from functools import cache
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from dropout_decay.base.errors import InputError
from dropout_decay.schedules.training.live_rate import LiveRate

_PLACE = r"(attn|att|attention|proj|resid|residual|emb|embd|embed|embedding|pos|mlp|ff|ffn|hidden|input|output)"
_RATE_NAME = re.compile(
    rf"((\w+_)?(dropout|pdrop)\d*|{_PLACE}_drop|dropout_{_PLACE}|p_drop)(_(p|prob|probability|rate|ratio))?"
)
# Switches, counts and the ends of somebody's own schedule; then whole tokens, labels or layers that are dropped.
_OTHER_MEANING = re.compile(
    r"(^|_)(use|has|is|do|apply|enable|disable|no|n|num|max|min|initial|final|start|end|target"
    r"|token|word|patch|label|class|cond|condition|quantizer|path|depth|layer)_(dropout|pdrop)"
)
_RATES_OF_A_DROPOUT_CLASS = ("p", "prob", "rate", "drop_prob", "drop_rate")
_WRAPPED = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_ATTENTION_KERNEL = re.compile(r"scaled_dot_product_attention|flex_attention|flash_attn_\w*func")
# `functional.dropout` is a function, and `self.dropout` is found without reading any code.
_HOLD_NO_CONFIG = ("self", "functional", "F", "torch")
_MOST_LISTED = 8


class Holder(NamedTuple):
    """A rate, kept as `owner`'s attribute or item `key`."""

    name: str
    owner: Any
    key: str
    user: nn.Module
    """The module that applies the rate, or that calls the dropout module."""

    @property
    def is_in_config(self) -> bool:
        return self.key != "p" and not isinstance(self.owner, nn.Module)

    @property
    def is_fixed(self) -> bool:
        return isinstance(self.owner, tuple | Mapping) and not isinstance(self.owner, MutableMapping)

    @property
    def module(self) -> nn.Module:
        """The one whose mode decides whether anything is dropped."""
        return self.owner if isinstance(self.owner, nn.Module) else self.user

    def get(self) -> Any:
        return _read(self.owner, self.key)

    def set(self, rate: object) -> None:
        if isinstance(self.owner, MutableMapping):
            self.owner[self.key] = rate
        else:
            # Goes round frozen or type-checked configs, and a module's slow search for parameters.
            object.__setattr__(self.owner, self.key, rate)


def find_holders(model: nn.Module) -> list[Holder]:
    found: dict[tuple[int, str], Holder] = {}
    for path, module, parent in _walk(model, "", model, set()):
        for holder in _holders_in(module, path, parent):
            found.setdefault((id(holder.owner), holder.key), holder)
    return list(found.values())


def listed(names: list[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def words(name: str) -> str:
    """A class's name in the style of an attribute's."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def n_required_arguments(function: Callable[..., Any]) -> int:
    # An annotation may name something that is imported only for type checkers.
    parameters = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values()
    return sum(of.default is of.empty and of.kind <= of.POSITIONAL_OR_KEYWORD for of in parameters)


def is_wrapper(module: nn.Module) -> bool:
    """Whether its child runs as well without it."""
    return isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or "_orig_mod" in module._modules


def is_sharded(module: nn.Module) -> bool:
    return any(kind.__name__ in ("FSDPModule", "FullyShardedDataParallel") for kind in type(module).__mro__)


def unwrapped(module: nn.Module) -> nn.Module:
    inner = next((child for name, child in module.named_children() if name in _WRAPPED), None)
    return module if inner is None else unwrapped(inner)


def is_recomputing() -> bool:
    """Whether gradient checkpointing is repeating a forward pass, within the backward pass."""
    return torch._C._current_graph_task_id() != -1


def named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(path, module) for path, module, _ in _walk(model, "", model, set())]


def _walk(
    module: nn.Module, path: str, parent: nn.Module, seen: set[int]
) -> Iterator[tuple[str, nn.Module, nn.Module]]:
    if id(module) in seen:
        return
    seen.add(id(module))
    yield path, module, parent
    # Names leave out wrappers, so that one pattern serves with and without them.
    for name, child in module.named_children():
        is_wrapped = is_wrapper(module) or name in _WRAPPED
        yield from _walk(child, path if is_wrapped else _join(path, name), parent if is_wrapped else module, seen)


def _holders_in(module: nn.Module, path: str, parent: nn.Module) -> Iterator[Holder]:
    kind: type = type(module)
    if isinstance(module, _DropoutNd):
        yield Holder(path or "p", module, "p", parent)
    else:
        is_dropout_class = _is_rate_name(words(kind.__name__))
        for key in _rate_attributes(kind, tuple(vars(module)), is_dropout_class):
            if _is_rate(getattr(module, key, None)):
                if is_dropout_class:
                    yield Holder(path or key, module, key, parent)
                else:
                    yield Holder(_join(path, key), module, key, module)
        for names, keys in _indirect_reads(kind):
            yield from _in_configs(module, module, "", names, keys)


def _in_configs(
    user: nn.Module, owner: Any, path: str, names: frozenset[str], keys: tuple[str, ...]
) -> Iterator[Holder]:
    """Layers share a config, so its rates are named without the module's path."""
    for name, config in (owner if isinstance(owner, Mapping) else getattr(owner, "__dict__", {})).items():
        # Lightning's `hparams` is a property over `_hparams`.
        if isinstance(name, str) and name.lstrip("_") in names and not isinstance(config, nn.Module | torch.Tensor):
            inner = _join(path, name.lstrip("_"))
            yield from (Holder(f"{inner}.{key}", config, key, user) for key in keys if _is_rate(_read(config, key)))
            yield from _in_configs(user, config, inner, names - {name.lstrip("_")}, keys)


@cache
def _rate_attributes(kind: type, own: tuple[str, ...], is_dropout_class: bool) -> list[str]:
    shared = [key for base in kind.__mro__ for key, value in vars(base).items() if _is_rate(value)]
    return [
        key for key in (*own, *shared) if _is_rate_name(key) or (is_dropout_class and key in _RATES_OF_A_DROPOUT_CLASS)
    ]


@cache
def _indirect_reads(kind: type) -> list[tuple[frozenset[str], tuple[str, ...]]]:
    """For each method that reads rates from something other than `self`: the names that it uses, and those rates.

    Most configs are read only by `__init__`. Those are left alone, since they are saved with the model. Only the
    bytecode can tell the two apart: a class from a notebook has no source, and tracing would need an input.
    """
    reads = []
    for code in (code for method in _methods(kind) for code in _with_nested(method.__code__)):
        names = frozenset(code.co_names) | {text for text in code.co_consts if isinstance(text, str)}
        if rates := {text for text in names if "drop" in text and _is_rate_name(text)}:
            steps = list(dis.get_instructions(code))
            mentions = [at for at, step in enumerate(steps) if isinstance(step.argval, str) and step.argval in rates]
            reads.append((names, tuple(steps[at].argval for at in mentions if _is_indirect(*steps[at - 1 :]))))
    return [(names, keys) for names, keys in reads if keys]


def _methods(kind: type) -> Iterator[FunctionType]:
    # Hugging Face's base class reads rates only to check its settings.
    for base in (base for base in kind.__mro__ if base.__module__ != "transformers.modeling_utils"):
        for name, method in vars(base).items():
            if name != "__init__" and inspect.isfunction(method):
                yield inner if inspect.isfunction(inner := inspect.unwrap(method)) else method


def _names_used(kind: type) -> frozenset[str]:
    """By its methods, and by the functions that they call."""

    def names(function: FunctionType) -> set[str]:
        return {name for code in _with_nested(function.__code__) for name in code.co_names}

    methods = list(_methods(kind))
    called = [method.__globals__.get(name) for method in methods for name in names(method)]
    return frozenset().union(*map(names, [*methods, *filter(inspect.isfunction, called)]))


@cache
def _signs_of_attention(kind: type) -> tuple[bool, bool]:
    """A sure one, and a weak one."""
    is_named, names = re.search(r"(^|_)(attention|attn|mha)\d*$", words(kind.__name__)), _names_used(kind)
    return bool(is_named) or any(map(_ATTENTION_KERNEL.fullmatch, names)), "softmax" in names


def is_attention(module: nn.Module) -> bool:
    kind: type = type(module)
    return _signs_of_attention(kind)[0]


def may_attend(module: nn.Module) -> bool:
    """Whether it, or any module within it, is worth running to find out."""
    kinds: set[type] = set(map(type, module.modules()))
    return any(any(_signs_of_attention(kind)) for kind in kinds)


def _is_indirect(before: dis.Instruction, this: dis.Instruction, *after: dis.Instruction) -> bool:
    if this.opname == "LOAD_CONST":
        # It is a key or an argument of `get`, unless it goes into a dict, as the keywords of a call may.
        takers = (of for of in after if of.opname in ("CALL", "BUILD_MAP", "MAP_ADD") or of.argrepr == "[]")
        return "MAP" not in next(takers, this).opname
    # One instruction may load two locals.
    source = before.argval[-1] if isinstance(before.argval, tuple) and before.argval else before.argval
    return this.opname == "LOAD_ATTR" and source not in _HOLD_NO_CONFIG


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _is_rate_name(name: str) -> bool:
    return bool(_RATE_NAME.fullmatch(name.lower().lstrip("_"))) and not _OTHER_MEANING.search(name.lower())


def _is_rate(value: object) -> bool:
    return isinstance(value, int | float | LiveRate) and not isinstance(value, bool) and 0 <= float(value) < 1


def _read(owner: Any, key: str) -> Any:
    return owner.get(key) if isinstance(owner, Mapping) else getattr(owner, key, None)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def count_params(model: nn.Module) -> int:
    """Those that train, since only they can memorise. Tied weights count once, and sharded ones in full."""
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("The model has lazy parameters, which have no size yet. Run it once, or pass params.")
    if not (total := sum(size for size, trains in _sizes(model) if trains)):
        raise InputError("The model has no parameters that train, so a formula has none to count. Pass params.")
    return total


def _sizes(model: nn.Module) -> Iterator[tuple[int, bool]]:
    """Of each weight, with whether it trains."""
    # FSDP's wrapper class flattens its weights, and shows each rank only a slice. `fully_shard` shows full sizes.
    flats = (getattr(vars(module).get("_handle"), "flat_param", None) for module in model.modules())
    for flat in {id(flat): flat for flat in flats if flat is not None}.values():
        originals = flat._params or [flat] * len(flat._numels)
        yield from ((size, of.requires_grad) for size, of in zip(flat._numels, originals, strict=True))
    for weight in model.parameters():
        if not (nn.parameter.is_lazy(weight) or getattr(weight, "_fsdp_flattened", False)):
            # DeepSpeed's ZeRO-3 empties each weight and notes its size.
            yield getattr(weight, "ds_numel", weight.numel()), weight.requires_grad


def sign_of_fine_tuning(model: nn.Module) -> str | None:
    """Why the model seems to have been trained already, if it does."""
    for module in model.modules():
        if (
            vars(module).get("name_or_path")
            and _was_loaded(module)
            and any(of.requires_grad for of in module.parameters())
        ):
            return "was loaded by from_pretrained"
    return "is mostly frozen" if is_mostly_frozen(model) else None


def is_mostly_frozen(model: nn.Module) -> bool:
    sizes = list(_sizes(model))
    return 0 < 2 * sum(size for size, trains in sizes if trains) < sum(size for size, _ in sizes)


def _was_loaded(model: nn.Module) -> bool:
    """A model that is built from a downloaded config has a name too, but only loading leaves these marks.

    A copy or a sharded model has lost those on its weights.
    """
    has_marked_weights = any(getattr(weight, "_is_hf_initialized", False) for weight in model.parameters())
    return has_marked_weights or bool(vars(model).keys() & {"_weight_conversions", "_use_kernels"})
