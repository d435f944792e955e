"""The interface of a family of schedules."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, ClassVar, NamedTuple

from pydantic import AfterValidator, Field

from dropout_decay.schedules.record import Record
from dropout_decay.schedules.schedule import Stage

Rate = Annotated[float, Field(ge=0, lt=1, strict=True)]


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

    @abstractmethod
    def ranges(self, stages: Sequence[Stage]) -> dict[str, Range]:
        """The parameters to search."""

    @abstractmethod
    def rates(self, values: Mapping[str, float], stages: Sequence[Stage]) -> list[float]:
        """A dropout rate for each stage."""

    @abstractmethod
    def start(self, stages: Sequence[Stage]) -> dict[str, float]:
        """A study's first trial, before it is clipped to the ranges."""

    def clipped_start(self, stages: Sequence[Stage]) -> dict[str, float]:
        start = self.start(stages)
        return {name: bounds.clip(start[name]) for name, bounds in self.ranges(stages).items()}
