"""The interface of a family of schedules."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, ClassVar, NamedTuple

from pydantic import AfterValidator, Field
lazy from scipy.optimize import least_squares

from dropout_decay.base.record import Record
from dropout_decay.schedules.formula.terms import PUBLISHED
from dropout_decay.schedules.schedule import RATE_DECIMALS, Stage

Rate = Annotated[float, Field(ge=0, lt=1)]
_SHARES = (0.25, 0.5, 0.75)


class Range(NamedTuple):
    low: float
    high: float

    def clip(self, value: float) -> float:
        return min(max(value, self.low), self.high)


def _ordered(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] > ends[1]:
        raise ValueError(f"a range is [low, high], not {list(ends)}.")
    return ends


Bounds = Annotated[tuple[float, float], AfterValidator(_ordered)]
RateBounds = Annotated[tuple[Rate, Rate], AfterValidator(_ordered)]


class Family(Record):
    """A set of schedules with its search space. Its fields are the options that a study file may set.

    Every point within the ranges must give valid rates, since a study has no other constraints.
    """

    name: ClassVar[str]
    sets_rates: ClassVar[bool] = False
    """Whether the parameters set the rates directly and `nearest` is quick, so that a sampler can round the rates."""

    @abstractmethod
    def ranges(self, stages: Sequence[Stage]) -> dict[str, Range]:
        """The parameters to search."""

    @abstractmethod
    def rates(self, values: Mapping[str, float], stages: Sequence[Stage]) -> list[float]:
        """A dropout rate for each stage."""

    def default_start(self, stages: Sequence[Stage]) -> list[float]:
        """The rates that a study starts from when it is given no formula."""
        return PUBLISHED.rates(stages)

    def usual_values(self) -> dict[str, float]:
        """Values that `nearest` keeps unless the rates call for others. By default, the middle of each range."""
        return {}

    def reach(self, stages: Sequence[Stage]) -> Range:
        """From the lowest rate in its lowest schedule to the highest in its highest."""
        lowest, highest = (self.rates(self.nearest([rate] * len(stages), stages), stages) for rate in (0.0, 0.99))
        return Range(round(min(lowest), RATE_DECIMALS), round(max(highest), RATE_DECIMALS))

    def nearest(self, rates: Sequence[float], stages: Sequence[Stage]) -> dict[str, float]:
        """The values in range whose schedule is nearest to `rates`, by least squares."""
        ranges, usual = self.ranges(stages), self.usual_values()
        values = {name: bounds.clip(usual.get(name, sum(bounds) / 2)) for name, bounds in ranges.items()}
        free = [name for name, bounds in ranges.items() if bounds.low < bounds.high]

        def with_free(point: Iterable[float]) -> dict[str, float]:
            return values | {name: float(value) for name, value in zip(free, point, strict=True)}

        def misfit(point: Iterable[float]) -> list[float]:
            return [got - wanted for got, wanted in zip(self.rates(with_free(point), stages), rates, strict=True)]

        origin = [values[name] for name in free]
        if not free or max(map(abs, misfit(origin))) < 1e-12:
            return values
        ends = [ranges[name].low for name in free], [ranges[name].high for name in free]
        # A clamped rate has no slope, so a descent from one place can stall.
        origins = [
            origin,
            *([low + share * (high - low) for low, high in zip(*ends, strict=True)] for share in _SHARES),
        ]
        fits = [least_squares(misfit, point, bounds=ends, gtol=1e-14) for point in origins]
        return with_free(min(fits, key=lambda fit: round(fit.cost, 12)).x)
