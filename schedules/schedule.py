"""A schedule, and the facts about a stage from which one can be computed."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from statistics import fmean
from typing import Any

from dropout_decay.schedules.errors import InputError

SITES = ("embedding", "attention", "residual")
# Ramps and searches stop here, short of dropping everything.
HIGHEST_RATE = 0.9
# Searched rates are rounded to this many places, so that equal beginnings coincide exactly.
RATE_DECIMALS = 6


@dataclass(frozen=True)
class Stage:
    """One stage of a protocol. `sampled_tokens` is cumulative, counted at the stage's end."""

    params: int
    unique_tokens: int
    sampled_tokens: int
    number: int
    """From 1."""
    n_stages: int
    difficulty: float | None = None
    """Of the corpus, where there is one at hand."""


@dataclass(frozen=True)
class Schedule:
    """The value of each knob at each step. Whatever else is set, `dropout` is each stage's mean rate."""

    name: str
    dropout: tuple[float, ...]
    ramp: float = 0.0
    """The climb inside each stage: at 1 the rate goes from 0 to twice its mean, and at -1 the other way."""
    sites: tuple[float, ...] = (1.0,) * len(SITES)
    """The relative rates of `SITES`, which are scaled to a mean of 1."""
    lr: float | None = None
    """The peak learning rate, if not the protocol's."""
    warmup: float = 0.0
    cooldown: float = 0.0
    """Shares of the run over which the learning rate rises from 0 and falls to 0."""
    weight_decay: tuple[float, ...] | None = None
    """For each stage, if not the protocol's."""

    def __post_init__(self) -> None:
        # Equal schedules must be stored alike: as floats, in tuples, and with no -0.0.
        for knob, value in self._knobs().items():
            if value is not None:
                tidy = tuple(float(item) + 0.0 for item in value) if isinstance(value, Iterable) else float(value) + 0.0
                object.__setattr__(self, knob, tidy)
        self._require(
            len(self.sites) == len(SITES) and min(self.sites) >= 0 and 0 < sum(self.sites) < math.inf,
            f"sites are the relative rates of {', '.join(SITES)}, not {list(self.sites)}",
        )
        if abs((mean := fmean(self.sites)) - 1) > 1e-9:
            object.__setattr__(self, "sites", tuple(share / mean for share in self.sites))
        for rate in (*self.dropout, *(rate * max(self.sites) for rate in self.dropout)):
            self._require(0 <= rate < 1, f"a dropout rate must be at least 0 and below 1, not {rate}")
        self._require(-1 <= self.ramp <= 1, f"ramp must be from -1 to 1, not {self.ramp}")
        self._require(self.lr is None or 0 < self.lr < math.inf, f"lr must be above 0, not {self.lr}")
        for share in (self.warmup, self.cooldown):
            self._require(0 <= share <= 1, f"warmup and cooldown are shares of the run, from 0 to 1, not {share}")
        for decay in self.weight_decay or ():
            self._require(0 <= decay < math.inf, f"weight decay must be 0 or more, not {decay}")

    def _require(self, holds: bool, rule: str) -> None:
        if not holds:
            raise InputError(f"{self.name}: {rule}.")

    def _knobs(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    @classmethod
    def static(cls, rate: float, n_stages: int) -> "Schedule":
        return cls(f"static_{rate:.10g}", (rate,) * n_stages)

    def check_stages(self, n_stages: int) -> None:
        for values in (self.dropout, self.weight_decay):
            if values is not None:
                self._require(len(values) == n_stages, f"give a value for each of {n_stages} stages, not {len(values)}")

    def definition(self) -> dict[str, Any]:
        """The rates and every other knob that is set, as keyword arguments."""
        defaults = {field.name: field.default for field in fields(self)}
        return {knob: value for knob, value in self._knobs().items() if value != defaults[knob]}

    @property
    def varies_other_knobs(self) -> bool:
        """Whether it sets more than a formula can: the rates and their ramp."""
        return bool(self.definition().keys() - {"dropout", "ramp"})

    @property
    def is_static(self) -> bool:
        """One rate throughout, under the protocol's own optimizer."""
        return len(set(self.dropout)) == 1 and self.definition().keys() == {"dropout"}
