"""The pressure formula, with its coefficients and clamps searched."""

from collections.abc import Mapping, Sequence

from dropout_decay.schedules.family import Bounds, Family, Range, RateBounds
from dropout_decay.schedules.formula import PUBLISHED, Formula
from dropout_decay.schedules.schedule import Stage


class Pressure(Family):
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
