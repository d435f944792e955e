"""Writing rates into a model, so that `torch.compile` keeps up.

The compiler builds a graph for each float rate, and after eight of them runs the model uncompiled. A schedule with
few rates keeps its floats, and so PyTorch's fused attention, and each new rate raises that limit for as long as the
scheduler lives. One with many switches to `LiveRate`s, which compile once. Neither happens until something is compiled.
"""

from collections.abc import Sequence
from weakref import WeakSet, finalize

from torch._dynamo import config
from torch._dynamo.callback import callback_handler

from dropout_decay.schedules.training.discovery import Holder
from dropout_decay.schedules.training.live_rate import LiveRate

# PyTorch's own allowance, for training and evaluation, and for batches of other shapes.
_GRAPHS_PER_RATE = 8
_changed_since_compiling: "WeakSet[RateSetter]" = WeakSet()


class RateSetter:
    def __init__(self, groups: Sequence[Sequence[Holder]], *, has_many_rates: bool) -> None:
        """The holders in a group share one rate."""
        self._groups, self._has_many_rates = groups, has_many_rates
        self._rates: Sequence[float] = ()
        self._live: list[LiveRate] = []

    def set(self, rates: Sequence[float]) -> None:
        if rates == self._rates:
            return
        self._rates = rates
        if self._live:
            for live, rate in zip(self._live, rates, strict=True):
                live.set(rate)
        else:
            _changed_since_compiling.add(self)
            # Checked each time, since `torch.compiler.reset` forgets callbacks.
            if _before_compiling not in callback_handler.start_callbacks:
                callback_handler.register_start_callback(_before_compiling)
        for group, written in zip(self._groups, self._live or rates, strict=True):
            for holder in group:
                holder.set(written)

    def prepare_to_compile(self) -> None:
        if self._has_many_rates:
            self._live = [LiveRate(rate) for rate in self._rates]
            for group, rate, live in zip(self._groups, self._rates, self._live, strict=True):
                for holder in group:
                    # Otherwise a newer scheduler has taken the model over.
                    if holder.get() is rate:
                        holder.set(live)


def _allow_graphs(count: int) -> None:
    """The compiler checks its limits before any hook of ours runs, so they cannot be raised for one call alone."""
    for limit in ("recompile_limit", "accumulated_recompile_limit"):
        # Never below PyTorch's own, in case the user has set it since.
        setattr(config, limit, max(getattr(config, limit) + count, min(getattr(config, limit), _GRAPHS_PER_RATE)))


def _before_compiling(_: object) -> None:
    if _changed_since_compiling:
        _allow_graphs(_GRAPHS_PER_RATE)
        finalize(next(iter(_changed_since_compiling)), _allow_graphs, -_GRAPHS_PER_RATE)
    while _changed_since_compiling:
        _changed_since_compiling.pop().prepare_to_compile()
