"""Writing rates into a model, so that `torch.compile`, gradient checkpointing and saved configs stay right.

The compiler builds a graph for each float rate, and after eight of them runs the model uncompiled. A schedule with
few rates keeps its floats, and so PyTorch's fused attention, and each new rate raises that limit for as long as the
scheduler lives. One with many switches to `LiveRate`s, which compile once. Neither happens until something is compiled.
"""

import copy
from collections import deque
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet, finalize, ref

import torch
from torch import nn
from torch._dynamo import config
from torch._dynamo.callback import callback_handler
from torch._functorch import config as autograd_config
from torch.utils.hooks import RemovableHandle

from dropout_decay.base.errors import InputError
from dropout_decay.schedules.training.discovery import Holder, is_recomputing
from dropout_decay.schedules.training.live_rate import LiveRate

# PyTorch's own allowance, for training and evaluation, and for batches of other shapes.
_GRAPHS_PER_RATE = 8
_MOST_PENDING_CHANGES = 256
_setters: WeakSet[RateSetter] = WeakSet()


class _ConfigRate(float):
    """A config is copied or pickled in order to be saved, and then has its original rate."""

    saved_as: float | None

    def __reduce__(self) -> tuple[type, tuple[float | None]]:
        return float, (self.saved_as,)


class _Group:
    """Holders outside configs, which share one value."""

    saved_as: float | None = None

    def __init__(self, site: int, holders: Sequence[Holder]) -> None:
        self.site, self._holders = site, holders
        self.value: Any = None
        # A ramp writes to every one at each step, so the way there is kept short.
        self._slots = [(vars(holder.owner), holder.key) for holder in holders if not holder.is_in_config]

    def set(self, rate: float) -> None:
        if isinstance(self.value, LiveRate):
            self.value.set(rate)
        else:
            self.value = self._plain(rate)
        self._write()

    def _plain(self, rate: float) -> float:
        return rate

    def _write(self) -> None:
        value = self.value
        for attributes, key in self._slots:
            attributes[key] = value

    def go_live(self) -> None:
        if isinstance(plain := self.value, float):
            self.value = LiveRate(float(plain), self.saved_as)
            for holder in self._holders:
                # Otherwise a newer scheduler has taken the model over.
                if holder.get() is plain:
                    holder.set(self.value)


class _InConfig(_Group):
    def __init__(self, site: int, holder: Holder) -> None:
        super().__init__(site, [holder])
        self.saved_as = copy.copy(holder.get())

    def _plain(self, rate: float) -> float:
        value = _ConfigRate(rate)
        value.saved_as = self.saved_as
        return value

    def _write(self) -> None:
        self._holders[0].set(self.value)


class RateSetter:
    def __init__(self, by_site: Sequence[Sequence[Holder]], *, has_many_rates: bool) -> None:
        self._groups = [_Group(site, [of for of in some if not of.is_in_config]) for site, some in enumerate(by_site)]
        self._groups += [_InConfig(site, of) for site, some in enumerate(by_site) for of in some if of.is_in_config]
        self._originals = [(holder, copy.copy(holder.get())) for holders in by_site for holder in holders]
        self._modules = list(dict.fromkeys(of for holder, _ in self._originals for of in (holder.user, holder.module)))
        self._has_many_rates, self._has_met_compiler, self._is_compiled_as_it_is = has_many_rates, False, False
        self._rates: Sequence[float] = ()
        # Each change since the last optimizer step: autograd's count of operations then, and the rates before it.
        self._changes: deque[tuple[int, Sequence[float]]] = deque(maxlen=_MOST_PENDING_CHANGES)
        self._watches: list[RemovableHandle] = []
        self._lasting_watches: dict[nn.Module, RemovableHandle] = {}
        _setters.add(self)

    def set(self, rates: Sequence[float]) -> None:
        if rates == self._rates:
            return
        if self._rates:
            self._note_change()
        self._rates, self._is_compiled_as_it_is = rates, self._is_compiled_as_it_is and self._has_many_rates
        self._write(rates)
        # Checked each time, since `torch.compiler.reset` forgets callbacks.
        if _before_compiling not in callback_handler.start_callbacks:
            callback_handler.register_start_callback(_before_compiling)
            callback_handler.register_end_callback(_after_compiling)

    def restore(self) -> None:
        self._watches += self._lasting_watches.values()
        self.stop_watching()
        _setters.discard(self)
        written = [group.value for group in self._groups]
        for holder, rate in self._originals:
            # Otherwise a newer scheduler has taken the model over.
            if any(holder.get() is value for value in written):
                holder.set(rate)

    def _write(self, rates: Sequence[float]) -> None:
        for group in self._groups:
            group.set(rates[group.site])

    def _note_change(self) -> None:
        """A checkpointed forward pass may await its backward pass, which must repeat it at the rates that it had."""
        now = torch._C._autograd._get_sequence_nr()
        if not self._changes or self._changes[-1][0] != now:
            self._changes.append((now, self._rates))
        self.watch()

    def watch(self) -> None:
        if self._changes and not self._watches:
            watch = _Watch(self)
            self._watches = [
                module.register_forward_pre_hook(watch, prepend=True)
                for module in self._modules
                if not (self._has_met_compiler and _compiler_sees_hooks(module))
            ]

    def stop_watching(self) -> None:
        """For when no backward pass is pending."""
        self._changes.clear()
        self._remove_watches()

    def _remove_watches(self) -> None:
        while self._watches:
            self._watches.pop().remove()

    def rewind(self) -> None:
        """To the rates of the forward pass that is being repeated, until the backward pass ends."""
        made = torch._C._current_autograd_node()._sequence_nr()
        rates = next((rates for changed, rates in self._changes if made < changed), self._rates)
        if any(float(group.value) != rates[group.site] for group in self._groups):
            self._write(rates)
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self._write(self._rates))

    def prepare_to_compile(self) -> bool:
        """Whether its rates are new to the compiler."""
        # A hook that the compiler sees come or go costs another graph, so where it would see one, the hook stays.
        self._remove_watches()
        for module in self._modules:
            if module not in self._lasting_watches and _compiler_sees_hooks(module):
                self._lasting_watches[module] = module.register_forward_pre_hook(_Watch(self), prepend=True)
        self._has_met_compiler = True
        for group in self._groups:
            # The compiler takes only a true float for a constant.
            if self._has_many_rates or isinstance(group, _InConfig):
                group.go_live()
        is_new, self._is_compiled_as_it_is = not self._is_compiled_as_it_is, True
        return is_new


def _compiler_sees_hooks(module: nn.Module) -> bool:
    """Compiled code overlooks a new hook on a module that had none."""
    return bool(module._forward_pre_hooks or module._forward_hooks) or not config.skip_nnmodule_hook_guards


class _Watch:
    """The hook is needed only from a change of rate to the next optimizer step. A copy of it removes itself."""

    def __init__(self, setter: RateSetter | None = None) -> None:
        self._setter = setter and ref(setter)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Watch, ()

    def __call__(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if not (setter := self._setter and self._setter()):
            for key in [key for key, hook in module._forward_pre_hooks.items() if hook is self]:
                del module._forward_pre_hooks[key]
        elif is_recomputing():
            setter.rewind()
        elif isinstance(module, nn.TransformerEncoderLayer) and not module.training:
            # Any hook would keep it from its fused evaluation, which rounds differently.
            setter.stop_watching()


def _allow_graphs(count: int) -> None:
    """The compiler checks its limits before any hook of ours runs, so they cannot be raised for one call alone."""
    for limit in ("recompile_limit", "accumulated_recompile_limit"):
        # Never below PyTorch's own, in case the user has set it since.
        setattr(config, limit, max(getattr(config, limit) + count, min(getattr(config, limit), _GRAPHS_PER_RATE)))


def check_memory_budget() -> None:
    if autograd_config.activation_memory_budget < 1:
        raise InputError(
            "With activation_memory_budget below 1, a compiled backward pass draws other dropout masks than its "
            "forward pass, and the gradients are wrong. Set torch._functorch.config.activation_memory_budget = 1, "
            "and use torch.utils.checkpoint to save memory."
        )


def _before_compiling(_: object) -> None:
    if not _setters:
        return
    check_memory_budget()
    if changed := [setter for setter in _setters if setter.prepare_to_compile()]:
        _allow_graphs(_GRAPHS_PER_RATE)
        finalize(changed[0], _allow_graphs, -_GRAPHS_PER_RATE)


def _after_compiling(_: object) -> None:
    for setter in _setters:
        setter.watch()
