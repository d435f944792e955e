"""The table of knobs: everything that a schedule can set.

Study files, search spaces, the trainer, cache keys, results tables, reports and the users' scheduler all read this
table. To add a knob, add a row here, and apply its values in `Stack._plan`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from dropout_decay.schedules.schedule import Schedule

SITES = ("embedding", "attention", "residual")
# Ramps and searches stop here, short of dropping everything.
HIGHEST_RATE = 0.9


class Step(NamedTuple):
    """Where a step lies. `midpoint` and `elapsed` are numbers, or arrays for many steps at once."""

    stage: int
    """From 0."""
    stage_steps: int
    midpoint: Any
    """In steps from the stage's start."""
    elapsed: Any
    """The share of the run that is done at that midpoint."""


@dataclass(frozen=True)
class Knob:
    name: str
    default: Any
    """None stands for the protocol's setting of the same name, or for that of a user's optimizer."""
    low: float
    high: float = math.inf
    excludes_high: bool = False
    is_log_scaled: bool = False
    by_stage: bool = False
    parts: tuple[str, ...] = ()
    """If it has any, it holds a relative share for each, scaled to a mean of 1."""
    modifies: str | None = None
    """The knob whose value at a step it changes. It then has no value at a step of its own."""
    curve: Callable[[Any, Schedule, Step], Any] | None = None
    """From the stage's value to a step's, if they differ."""
    least: float | None = None
    """If it has one, it is positive: a formula holds it as a power law, and takes smaller values for this one."""
    factor: float = 2.0
    """The step, as a multiple, by which a control's search moves it."""
    curvature: float = 0.1
    """The first guess at how sharply the loss rises about its best value on `scaled`, where dropout has 1."""

    def scaled(self, value: float) -> float:
        """On the scale on which the loss is modelled."""
        return value if self.least is None else math.log10(max(value, self.least))

    def allows(self, value: float) -> bool:
        is_excluded = (self.is_log_scaled and value == 0) or (self.excludes_high and value == self.high)
        return self.low <= value <= self.high and math.isfinite(value) and not is_excluded

    @property
    def rule(self) -> str:
        lowest = "above 0" if self.is_log_scaled and not self.low else f"at least {self.low:g}"
        highest = f" and {'below' if self.excludes_high else 'at most'} {self.high:g}"
        return lowest + (highest if math.isfinite(self.high) else "")

    def in_stage(self, schedule: Schedule, stage: int, otherwise: Any = None) -> Any:
        value = getattr(schedule, self.name)
        return otherwise if value is None else value[stage] if isinstance(value, tuple) and self.by_stage else value

    def at_step(self, schedule: Schedule, step: Step, otherwise: Any = None) -> Any:
        value = self.in_stage(schedule, step.stage, otherwise)
        return self.curve(value, schedule, step) if self.curve else value


# Stored cache keys depend on every bit of these two functions' results, so the order of their arithmetic must stay.


def _rates_by_site(mean: float, schedule: Schedule, step: Step) -> list[Any]:
    climb = 2 * step.midpoint / step.stage_steps - 1
    # A high rate climbs less, so that it keeps its mean without passing the highest rate.
    means = (mean * share for share in schedule.sites)
    return [rate + schedule.ramp * min(max(HIGHEST_RATE - rate, 0), rate) * climb for rate in means]


def _warmed_and_cooled(peak: float, schedule: Schedule, step: Step) -> Any:
    share = 1.0
    for distance, length in ((step.elapsed, schedule.warmup), (1 - step.elapsed, schedule.cooldown)):
        if length:
            line = distance / length
            share = line.clip(max=share) if hasattr(line, "clip") else min(line, share)
    return peak * share


KNOBS = {
    knob.name: knob
    for knob in (
        # Each stage's mean rate, whatever else is set.
        Knob("dropout", None, 0, 1, excludes_high=True, by_stage=True, curve=_rates_by_site, curvature=1.0),
        # The climb inside each stage: at 1 the rate goes from 0 to twice its mean, and at -1 the other way.
        Knob("ramp", 0.0, -1, 1, modifies="dropout", curvature=0.01),
        Knob("sites", (1.0,) * len(SITES), 0, parts=SITES, modifies="dropout", curvature=0.005),
        Knob("lr", None, 0, is_log_scaled=True, curve=_warmed_and_cooled, least=1e-12, factor=1.5, curvature=0.12),
        # The shares of the run over which the learning rate rises from 0 and falls to 0.
        Knob("warmup", 0.0, 0, 1, modifies="lr", least=0.003, factor=3, curvature=0.01),
        Knob("cooldown", 0.0, 0, 1, modifies="lr", least=0.02, curvature=0.05),
        Knob("weight_decay", None, 0, by_stage=True, least=0.01, curvature=0.14),
    )
}


def applied_knobs() -> list[Knob]:
    """Those with a value at each step, which are all that a trainer is given."""
    return [knob for knob in KNOBS.values() if not knob.modifies]


def formula_knobs() -> dict[str, Knob]:
    """Those that a formula can hold. The batch size, in sequences, belongs to a protocol and not to a schedule."""
    batch_size = Knob("batch_size", None, 0, is_log_scaled=True, least=1, curvature=0.05)
    return {of.name: of for of in (*KNOBS.values(), batch_size) if of.least or of.name == "dropout"}
