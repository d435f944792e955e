"""One rate for the whole run."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from dropout_decay.schedules.family import Family, Range, RateBounds
from dropout_decay.schedules.schedule import Stage


class Static(Family):
    name = "static"
    sets_rates = True

    rate: RateBounds = (0.0, 0.6)

    def ranges(self, stages: Sequence[Stage]) -> dict[str, Range]:
        return {"rate": Range(*self.rate)}

    def rates(self, values: Mapping[str, float], stages: Sequence[Stage]) -> list[float]:
        return [values["rate"]] * len(stages)

    def nearest(self, rates: Sequence[float], stages: Sequence[Stage]) -> dict[str, float]:
        return {"rate": Range(*self.rate).clip(fmean(rates))}
