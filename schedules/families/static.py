"""One rate for the whole run."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from dropout_decay.schedules.family import Family, Range, RateBounds
from dropout_decay.schedules.formula import PUBLISHED
from dropout_decay.schedules.schedule import Stage


class Static(Family):
    name = "static"

    rate: RateBounds = (0.0, 0.6)

    def ranges(self, stages: Sequence[Stage]) -> dict[str, Range]:
        return {"rate": Range(*self.rate)}

    def rates(self, values: Mapping[str, float], stages: Sequence[Stage]) -> list[float]:
        return [values["rate"]] * len(stages)

    def start(self, stages: Sequence[Stage]) -> dict[str, float]:
        return {"rate": fmean(PUBLISHED.rates(stages))}
