"""The families that come with the product."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import Self

from pydantic import model_validator
lazy from scipy.optimize import isotonic_regression

from dropout_decay.base.errors import InputError
from dropout_decay.schedules.families.family import Bounds, Family, Range, RateBounds
from dropout_decay.schedules.formula.frozen import load_formula
from dropout_decay.schedules.formula.terms import PUBLISHED, Formula
from dropout_decay.schedules.schedule import Schedule, Stage


class Anchors(Family):
    """Free rates, or a monotone decay: its first rate, then the share of its height that each stage keeps."""

    name = "anchors"
    sets_rates = True

    rate: RateBounds = (0.0, 0.7)
    monotone: bool = False

    def _names(self, stages: Sequence[Stage]) -> list[str]:
        later = "share" if self.monotone else "rate"
        return ["rate_1", *(f"{later}_{number}" for number in range(2, len(stages) + 1))]

    def ranges(self, stages: Sequence[Stage]) -> dict[str, Range]:
        return {name: Range(0, 1) if name.startswith("share") else Range(*self.rate) for name in self._names(stages)}

    def rates(self, values: Mapping[str, float], stages: Sequence[Stage]) -> list[float]:
        rates, lowest = [values[name] for name in self._names(stages)], self.rate[0]
        if self.monotone:
            for stage in range(1, len(rates)):
                rates[stage] = min(rates[stage - 1], lowest + (rates[stage - 1] - lowest) * rates[stage])
        return rates

    def nearest(self, rates: Sequence[float], stages: Sequence[Stage]) -> dict[str, float]:
        values = [Range(*self.rate).clip(rate) for rate in (_never_rising(rates) if self.monotone else rates)]
        if self.monotone:
            heights = [rate - self.rate[0] for rate in values]
            values[1:] = [later / earlier if earlier else 1.0 for earlier, later in pairwise(heights)]
        return dict(zip(self._names(stages), values, strict=True))


def _never_rising(rates: Sequence[float]) -> list[float]:
    return list(map(float, isotonic_regression(rates, increasing=False).x))


def parse_anchor_decay(text: str, caps: Sequence[int]) -> Schedule:
    """Read `NAME:CAP=RATE,CAP=RATE,...`, which must give each cap one rate."""
    name, _, listed = (part.strip() for part in text.rpartition(":"))
    try:
        pairs = (anchor.split("=") for anchor in listed.split(","))
        anchors = sorted(((int(cap), float(rate)) for cap, rate in pairs), key=lambda anchor: anchor[0])
    except ValueError:
        anchors = []
    if not name or not anchors:
        example = ",".join(f"{cap}=0.1" for cap in caps)
        raise InputError(f"{text!r} is not an anchor decay. Write NAME:CAP=RATE,..., such as mine:{example}.")
    if [cap for cap, _ in anchors] != list(caps):
        raise InputError(
            f"The anchors of {name} are at {[cap for cap, _ in anchors]}, but the caps are {list(caps)}. "
            "Give one rate for each of --stream-token-caps."
        )
    return Schedule(name, tuple(rate for _, rate in anchors))


class Static(Family):
    """One rate for the whole run."""

    name = "static"
    sets_rates = True

    rate: RateBounds = (0.0, 0.6)

    def ranges(self, stages: Sequence[Stage]) -> dict[str, Range]:
        return {"rate": Range(*self.rate)}

    def rates(self, values: Mapping[str, float], stages: Sequence[Stage]) -> list[float]:
        return [values["rate"]] * len(stages)

    def nearest(self, rates: Sequence[float], stages: Sequence[Stage]) -> dict[str, float]:
        return {"rate": Range(*self.rate).clip(fmean(rates))}


class Pressure(Family):
    """The pressure formula, with its coefficients and clamps searched."""

    name = "pressure"

    capacity: Bounds = (0.05, 0.35)
    repetition: Bounds = (0.1, 0.45)
    intercept: Bounds = (-0.6, -0.1)
    floor: RateBounds = (0.0, 0.05)
    ceiling: RateBounds = (0.4, 0.75)

    def ranges(self, stages: Sequence[Stage]) -> dict[str, Range]:
        return {name: Range(*bounds) for name, bounds in self}

    def rates(self, values: Mapping[str, float], stages: Sequence[Stage]) -> list[float]:
        coefficients = {name: values[name] for name in PUBLISHED.coefficients}
        floor = min(values["floor"], values["ceiling"])
        return Formula(coefficients=coefficients, floor=floor, ceiling=values["ceiling"]).rates(stages)

    def usual_values(self) -> dict[str, float]:
        return {**PUBLISHED.coefficients, "floor": PUBLISHED.floor, "ceiling": PUBLISHED.ceiling}


_VALID_RATES = Range(0.0, 0.99)


class Fitted(Family):
    """A frozen formula's rates, with a gain and an offset to test how near the best they are."""

    name = "fitted"

    formula: str = "published"
    gain: Bounds = (0.6, 1.4)
    offset: Bounds = (-0.1, 0.1)

    @cached_property
    def _coefficients(self) -> Formula:
        return load_formula(self.formula).formula

    @model_validator(mode="after")
    def _formula_loads(self) -> Self:
        _ = self._coefficients
        return self

    def ranges(self, stages: Sequence[Stage]) -> dict[str, Range]:
        return {"gain": Range(*self.gain), "offset": Range(*self.offset)}

    def rates(self, values: Mapping[str, float], stages: Sequence[Stage]) -> list[float]:
        frozen = self._coefficients.rates(stages)
        return [_VALID_RATES.clip(values["gain"] * rate + values["offset"]) for rate in frozen]

    def default_start(self, stages: Sequence[Stage]) -> list[float]:
        return self._coefficients.rates(stages)

    def usual_values(self) -> dict[str, float]:
        return {"gain": 1.0, "offset": 0.0}
