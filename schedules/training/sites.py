"""The rates that a scheduler controls in a model: its own, those that are added to it, and the site of each."""

import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

import torch
from torch import nn

from dropout_decay.base.errors import InputError, suggestion
from dropout_decay.schedules.knobs import SITES
from dropout_decay.schedules.training.added import (
    AdapterDropout,
    AddedAttentionDropout,
    AddedDropout,
    Clock,
    adapter_dropouts,
    added_to,
)
from dropout_decay.schedules.training.discovery import Holder, find_holders, listed, named_modules, words
from dropout_decay.schedules.training.structure import Place, Structure, read_structure

Patterns = str | Iterable[str]
_ATTENTION = r"att|attn|attention"
_EMBEDDING = r"emb|embd|embed|embeddings?|pos|positional"
_FEED_FORWARD = r"mlp|ff|ffn|feedforward|feed_forward"


class Controlled:
    """The model is as it was until `attach`."""

    def __init__(
        self,
        model: nn.Module,
        include: Patterns | None,
        exclude: Patterns,
        told: Mapping[str, str],
        add_sites: bool | Mapping[str, str],
    ) -> None:
        own = [holder for holder in find_holders(model) if not isinstance(holder.owner, AdapterDropout)]
        self._model, self._takes_all, self.clock = model, include is None and not exclude, Clock()
        paths = {module: path for path, module in named_modules(model)}
        if isinstance(add_sites, Mapping):
            structure = Structure(places=dict.fromkeys(_named_places(add_sites, paths)))
        elif isinstance(add_sites, bool):
            structure = read_structure(model, [of for of in own if not of.is_fixed]) if add_sites else Structure()
        else:
            raise InputError(f"add_sites is True, False, or patterns with their sites, not {add_sites!r}.")

        sites = {holder.name: structure.sites.get(holder.name) or _by_name(holder) for holder in own}
        given = _given_sites(told, list(sites), must_match=False)
        unseen = {site for name, site in (sites | given).items() if name not in structure.sites}
        if structure.faults and not set(SITES) <= unseen:
            _check_faults(structure.faults, paths, exclude)
        added: list[AddedDropout | AddedAttentionDropout | AdapterDropout] = [*adapter_dropouts(model, self.clock)]
        sites |= {adapter.holder.name: "residual" for adapter in added}
        for place in structure.places:
            where = paths[place.module], place.module, self.clock
            if place.site == "attention":
                added.append(AddedAttentionDropout(*where))
            elif place not in structure.embeddings_unseen or "embedding" not in unseen:
                added.append(AddedDropout(*where, is_input=place.is_input))
            else:
                continue
            sites[added[-1].holder.name] = place.site

        self.holders = _chosen(model, [*own, *(of.holder for of in added)], include, exclude)
        sites |= _given_sites(told, [holder.name for holder in self.holders], must_match=True)
        self.sites = {holder.name: sites[holder.name] for holder in self.holders}
        self._added = [of for of in added if of.holder.name in self.sites]

    @property
    def n_added(self) -> int:
        return len(self._added)

    def by_site(self) -> list[list[Holder]]:
        return [[of for of in self.holders if (self.sites[of.name] or "residual") == site] for site in SITES]

    def attach(self) -> None:
        """Takes the place of whatever an earlier scheduler added."""
        earlier = [hook for module in self._model.modules() for hook in added_to(module) if self._takes_all]
        for hook in earlier:
            hook.detach()
        for dropout in self._added:
            dropout.attach()
        if earlier or self._added:
            _forget_compiled_code()

    def detach(self) -> None:
        """Takes out what was added, and goes on with the model's own rates."""
        for dropout in self._added:
            dropout.detach()
            del self.sites[dropout.holder.name]
        if self._added:
            _forget_compiled_code()
        self.holders, self._added = [holder for holder in self.holders if holder.name in self.sites], []


def _forget_compiled_code() -> None:
    """The compiler does not notice when a module's hooks change."""
    torch._dynamo.reset_code_caches()


def _check_faults(faults: list[tuple[nn.Module, str]], paths: Mapping[nn.Module, str], exclude: Patterns) -> None:
    for module, text in faults:
        if not _matching(exclude, [path := paths[module]], must_match=False):
            inner = [paths[child] for child in module.children() if list(child.parameters())]
            example = {paths[of]: "embedding" for of in paths if isinstance(of, nn.Embedding)}
            example = dict(list(example.items())[:1]) | {re.sub(r"\b\d+\b", "*", of): "residual" for of in inner[-1:]}
            raise InputError(
                f"Cannot find this transformer's sites: {path or type(module).__name__} {text}. Name the modules whose "
                f"outputs are to be dropped, as in add_sites={example}, with one for each residual branch. To schedule "
                "only the dropout that the model has, pass add_sites=False."
            )


def _named_places(named: Mapping[str, str], paths: Mapping[nn.Module, str]) -> Iterable[Place]:
    # A wrapper shares its name with what it wraps, which comes later.
    modules = {path: module for module, path in paths.items()}
    for pattern, site in named.items():
        _check_site(site)
        if not (hits := [path for path in modules if fnmatchcase(path, str(pattern))]):
            raise InputError(f"The pattern {pattern!r} matches no module. {suggestion(str(pattern), modules)}")
        outermost = [path for path in hits if not any(path.startswith(f"{other}.") for other in hits)]
        yield from (Place(modules[path], site) for path in outermost)


def _chosen(model: nn.Module, holders: list[Holder], include: Patterns | None, exclude: Patterns) -> list[Holder]:
    if not holders:
        raise InputError(
            f"{type(model).__name__} has no dropout to schedule. Give it nn.Dropout modules, keep its rate in an "
            "attribute such as self.dropout, or for a transformer pass add_sites=True. Some models leave dropout out "
            "if they are built with a rate of 0."
        )
    names = [holder.name for holder in holders]
    chosen = (set(names) if include is None else _matching(include, names)) - _matching(exclude, names)
    if not chosen:
        raise InputError(f"include and exclude leave no dropout to schedule. The model has {listed(names)}.")
    holders = [holder for holder in holders if holder.name in chosen]
    if fixed := [holder.name for holder in holders if holder.is_fixed]:
        raise InputError(
            f"A read-only config fixes the rate of {listed(fixed)}. Use a config that can change, or exclude it."
        )
    return holders


def _matching(patterns: Patterns, names: list[str], *, must_match: bool = True) -> set[str]:
    """The names that a shell-style pattern matches, or that lie inside a module which it matches."""
    matched: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise InputError(f"A pattern is text, such as '*.attn', not {pattern!r}.")
        hits = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if must_match and not hits:
            raise InputError(f"The pattern {pattern!r} matches no dropout. Use * as a wildcard for {listed(names)}.")
        matched |= hits
    return matched


def _check_site(site: object) -> None:
    if site not in SITES:
        raise InputError(f"unknown site {site!r}. {suggestion(str(site), SITES)}")


def _given_sites(told: Mapping[str, str], names: list[str], *, must_match: bool) -> dict[str, str]:
    given: dict[str, str] = {}
    for pattern, site in told.items():
        _check_site(site)
        given |= dict.fromkeys(_matching(pattern, names, must_match=must_match), site)
    return given


def _by_name(holder: Holder) -> str | None:
    *path, leaf = holder.name.split(".")
    user = words(type(holder.user).__name__)
    if "lora_dropout" in path:
        return "residual"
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
