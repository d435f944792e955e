"""Reading a user's model: where it keeps dropout rates, which site each belongs to, and its size."""

import dis
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from fnmatch import fnmatchcase
from functools import cache
from itertools import pairwise
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from dropout_decay.base.errors import InputError, suggestion
from dropout_decay.schedules.knobs import SITES
from dropout_decay.schedules.training.live_rate import LiveRate

Patterns = str | Iterable[str]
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
_MOST_LISTED = 8


class Holder(NamedTuple):
    """A rate, kept as `owner`'s attribute or item `key`."""

    name: str
    owner: Any
    key: str
    user: nn.Module
    """The module that applies the rate, or that calls the dropout module."""

    def get(self) -> Any:
        return _read(self.owner, self.key)

    def set(self, rate: object) -> None:
        if isinstance(self.owner, MutableMapping):
            self.owner[self.key] = rate
        else:
            # Goes round frozen or type-checked configs, and a module's slow search for parameters.
            object.__setattr__(self.owner, self.key, rate)


def find_holders(model: nn.Module, include: Patterns | None = None, exclude: Patterns = ()) -> list[Holder]:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    found: dict[tuple[int, str], Holder] = {}
    for holder in _walk(model, "", model, set()):
        found.setdefault((id(holder.owner), holder.key), holder)
    if not (holders := list(found.values())):
        raise InputError(
            f"{type(model).__name__} has no dropout to schedule. Give it nn.Dropout modules, or keep its rate in an "
            "attribute such as self.dropout. Some models leave dropout out if they are built with a rate of 0."
        )
    names = [holder.name for holder in holders]
    chosen = (set(names) if include is None else matching(include, names)) - matching(exclude, names)
    if not chosen:
        raise InputError(f"include and exclude leave no dropout to schedule. The model has {listed(names)}.")
    holders = [holder for holder in holders if holder.name in chosen]
    if fixed := [holder.name for holder in holders if _is_fixed(holder.owner)]:
        raise InputError(
            f"TorchScript or a read-only config fixes the rate of {listed(fixed)}. "
            "Use a plain module or a config that can change, or exclude it."
        )
    return holders


def matching(patterns: Patterns, names: list[str]) -> set[str]:
    """The names that a shell-style pattern matches, or that lie inside a module which it matches."""
    matched: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise InputError(f"A pattern is text, such as '*.attn', not {pattern!r}.")
        if not (hits := {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}):
            raise InputError(f"The pattern {pattern!r} matches no dropout. Use * as a wildcard for {listed(names)}.")
        matched |= hits
    return matched


def listed(names: list[str]) -> str:
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more} more" if more > 0 else "")


def words(name: str) -> str:
    """A class's name in the style of an attribute's."""
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def _walk(module: nn.Module, path: str, parent: nn.Module, seen: set[int]) -> Iterator[Holder]:
    if id(module) in seen:
        return
    seen.add(id(module))
    kind: type = type(module)
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    if isinstance(module, _DropoutNd) or (is_scripted and re.search("Dropout|MultiheadAtt", str(module.original_name))):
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
    # Names leave out wrappers, so that one pattern serves with and without them.
    is_parallel = isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel)
    for name, child in module.named_children():
        is_wrapped = is_parallel or name in _WRAPPED
        yield from _walk(child, path if is_wrapped else _join(path, name), parent if is_wrapped else module, seen)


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
    # Hugging Face's base class reads rates only to check its settings.
    for base in (base for base in kind.__mro__ if base.__module__ != "transformers.modeling_utils"):
        for name, method in vars(base).items():
            if name != "__init__" and inspect.isfunction(method):
                for code in _with_nested(getattr(inspect.unwrap(method), "__code__", method.__code__)):
                    names = frozenset(code.co_names) | {text for text in code.co_consts if isinstance(text, str)}
                    if rates := {text for text in names if "drop" in text and _is_rate_name(text)}:
                        keys = [
                            this.argval
                            for before, this in pairwise(dis.get_instructions(code))
                            if isinstance(this.argval, str) and this.argval in rates and _is_indirect(before, this)
                        ]
                        reads.append((names, tuple(keys)))
    return [(names, keys) for names, keys in reads if keys]


def _is_indirect(before: dis.Instruction, this: dis.Instruction) -> bool:
    # Python 3.13 loads two locals in one instruction.
    source = before.argval[-1] if isinstance(before.argval, tuple) and before.argval else before.argval
    return this.opname == "LOAD_CONST" or (this.opname == "LOAD_ATTR" and source != "self")


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


def _is_rate_name(name: str) -> bool:
    return bool(_RATE_NAME.fullmatch(name.lower().lstrip("_"))) and not _OTHER_MEANING.search(name.lower())


def _is_rate(value: object) -> bool:
    return isinstance(value, int | float | LiveRate) and not isinstance(value, bool) and 0 <= float(value) < 1


def _is_fixed(owner: object) -> bool:
    is_read_only = isinstance(owner, tuple | Mapping) and not isinstance(owner, MutableMapping)
    return is_read_only or isinstance(owner, torch.jit.ScriptModule)


def _read(owner: Any, key: str) -> Any:
    return owner.get(key) if isinstance(owner, Mapping) else getattr(owner, key, None)


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


_ATTENTION = r"att|attn|attention"
_EMBEDDING = r"emb|embd|embed|embeddings?|pos|positional"
_FEED_FORWARD = r"mlp|ff|ffn|feedforward|feed_forward"


def sites_of(holders: list[Holder], told: Mapping[str, str]) -> list[str | None]:
    """None where neither the user nor the names say."""
    names = [holder.name for holder in holders]
    given: dict[str, str] = {}
    for pattern, site in told.items():
        if site not in SITES:
            raise InputError(f"unknown site {site!r}. {suggestion(str(site), SITES)}")
        given |= dict.fromkeys(matching(pattern, names), site)
    return [given.get(holder.name) or _by_name(holder) for holder in holders]


def _by_name(holder: Holder) -> str | None:
    *path, leaf = holder.name.split(".")
    user = words(type(holder.user).__name__)
    # First, so that `post_attention_dropout` is not taken for the attention weights'.
    if _has(rf"resid|residual|proj|projection|out|output|post|hidden|activation|{_FEED_FORWARD}", leaf):
        return "residual"
    if _has(_EMBEDDING, leaf):
        return "embedding"
    if _has(_ATTENTION, leaf):
        return "attention"
    if isinstance(holder.user, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
        return "residual"
    if _has(rf"output|{_FEED_FORWARD}", user) or any(_has(_FEED_FORWARD, part) for part in path):
        return "residual"
    if _has(_ATTENTION, user):
        # A bare number goes to the attention kernel, but a module may act on the weights or on the output.
        return "attention" if holder.owner is holder.user else None
    if _has(_EMBEDDING, user) or any(isinstance(child, nn.Embedding) for child in holder.user.children()):
        return "embedding"
    return "residual" if _has("block|layer", user) else None


def _has(alternatives: str, name: str) -> bool:
    return bool(re.search(rf"(^|_)({alternatives})\d*(_|$)", name.lower()))


def count_params(model: nn.Module) -> int:
    """Those that train, since only they can memorise. Tied weights count once, and sharded ones in full."""
    sizes: dict[int, int] = {}
    for module in model.modules():
        # FSDP's wrapper class flattens its weights, and shows each rank only a slice. `fully_shard` shows full sizes.
        flat = getattr(vars(module).get("_handle"), "flat_param", None)
        if flat is not None:
            originals = flat._params or [flat] * len(flat._numels)
            sizes[id(flat)] = sum(size for size, of in zip(flat._numels, originals, strict=True) if of.requires_grad)
    for weight in model.parameters():
        if nn.parameter.is_lazy(weight):
            raise InputError("The model has lazy parameters, which have no size yet. Run it once, or pass params.")
        if weight.requires_grad and not getattr(weight, "_fsdp_flattened", False):
            # DeepSpeed's ZeRO-3 empties each weight and notes its size.
            sizes[id(weight)] = getattr(weight, "ds_numel", weight.numel())
    if not (total := sum(sizes.values())):
        raise InputError("The model has no parameters that train, so a formula has none to count. Pass params.")
    return total
