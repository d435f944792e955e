"""A frozen formula's rates, with a gain and an offset to test how near the best they are."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

from pydantic import model_validator

from dropout_decay.schedules.family import Bounds, Family, Range
from dropout_decay.schedules.formula import Formula
from dropout_decay.schedules.frozen import load_formula
from dropout_decay.schedules.schedule import Stage

_VALID_RATES = Range(0.0, 0.99)


class Fitted(Family):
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
