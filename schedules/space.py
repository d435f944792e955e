"""A search space: a family of dropout schedules, and whichever other knobs are set or searched with it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from dropout_decay.schedules.families import make_family
from dropout_decay.schedules.family import Bounds, Family, Range
from dropout_decay.schedules.record import Record
from dropout_decay.schedules.schedule import HIGHEST_RATE, RATE_DECIMALS, Schedule, Stage

# A number fixes a knob, and [low, high] searches it.
Setting = Annotated[Bounds, BeforeValidator(lambda given: (given, given) if isinstance(given, int | float) else given)]
_DECAY_PREFIX = "weight_decay_"
LOG_SCALED = ("lr",)
_LIMITS = {"ramp": (-1, 1), "warmup": (0, 1), "cooldown": (0, 1)}
_AT_EDGE = 0.02  # of a range


def on_search_scale(name: str, value: float) -> float:
    return math.log(value) if name in LOG_SCALED else value


class FamilyChoice(Record):
    family: str = "anchors"
    options: dict[str, Any] = Field(default_factory=dict)

    @cached_property
    def chosen(self) -> Family:
        return make_family(self.family, **self.options)

    @model_validator(mode="after")
    def _family_exists(self) -> Self:
        _ = self.chosen
        return self


class WeightDecay(FamilyChoice):
    """Each stage's weight decay is `scale` times the family's value."""

    scale: float = Field(default=1.0, gt=0)


class Knobs(Record):
    ramp: Setting | None = None
    embedding: Setting | None = None
    attention: Setting | None = None
    """These two sites' rates, relative to the residual branches'."""
    lr: Setting | None = None
    warmup: Setting | None = None
    cooldown: Setting | None = None
    weight_decay: WeightDecay | None = None

    @model_validator(mode="after")
    def _ends_are_valid(self) -> Self:
        for end in (0, 1):
            _with_knobs("knobs", [0.0], {name: bounds[end] for name, bounds in self.scalars.items()})
        return self

    @property
    def scalars(self) -> dict[str, Range]:
        given = {name: getattr(self, name) for name in type(self).model_fields if name != "weight_decay"}
        return {name: Range(*bounds) for name, bounds in given.items() if bounds is not None}

    @property
    def searched(self) -> dict[str, Range]:
        return {name: bounds for name, bounds in self.scalars.items() if bounds.low < bounds.high}

    @property
    def is_joint(self) -> bool:
        """Whether there is more to a schedule than a formula holds, which is rates and one fixed ramp."""
        return bool(self.weight_decay or self.searched or self.scalars.keys() - {"ramp"})


def _with_knobs(
    name: str, rates: Sequence[float], knobs: Mapping[str, float], weight_decay: tuple[float, ...] | None = None
) -> Schedule:
    others: dict[str, Any] = dict(knobs)
    sites = others.pop("embedding", 1.0), others.pop("attention", 1.0), 1.0
    highest = HIGHEST_RATE / max(Schedule(name, (), sites=sites).sites)
    dropout = tuple(round(min(rate, highest), RATE_DECIMALS) for rate in rates)
    return Schedule(name, dropout, sites=sites, weight_decay=weight_decay, **others)


@dataclass(frozen=True)
class Space:
    family: Family
    knobs: Knobs

    def ranges(self, stages: Sequence[Stage]) -> dict[str, Range]:
        decay = self.knobs.weight_decay.chosen.ranges(stages) if self.knobs.weight_decay else {}
        return self.family.ranges(stages) | self.knobs.searched | {_DECAY_PREFIX + name: decay[name] for name in decay}

    def nearest(self, rates: Sequence[float], stages: Sequence[Stage]) -> dict[str, float]:
        """A trial with these rates, weight decay that falls half as far, and the other knobs in mid-range."""
        # Unlike dropout, weight decay still helps in the last stage.
        decays = [(max(rates) + rate) / 2 for rate in rates]
        decay = self.knobs.weight_decay.chosen.nearest(decays, stages) if self.knobs.weight_decay else {}
        middles = {
            name: math.sqrt(low * high) if name in LOG_SCALED else (low + high) / 2
            for name, (low, high) in self.knobs.searched.items()
        }
        return self.family.nearest(rates, stages) | middles | {_DECAY_PREFIX + name: decay[name] for name in decay}

    def schedule(self, name: str, values: Mapping[str, float], stages: Sequence[Stage]) -> Schedule:
        weight_decay = None
        if decay := self.knobs.weight_decay:
            of_decay = {key: values[_DECAY_PREFIX + key] for key in decay.chosen.ranges(stages)}
            weight_decay = tuple(decay.scale * value for value in decay.chosen.rates(of_decay, stages))
        knobs = {knob: values.get(knob, bounds.low) for knob, bounds in self.knobs.scalars.items()}
        rates = self.family.rates({key: values[key] for key in self.family.ranges(stages)}, stages)
        return _with_knobs(name, rates, knobs, weight_decay)

    def at_edges(self, values: Mapping[str, float], stages: Sequence[Stage]) -> Iterator[tuple[str, float]]:
        """Each parameter that is at an end of its range, with that end, unless nothing lies beyond it."""
        for name, bounds in self.ranges(stages).items():
            low, high, value = (on_search_scale(name, number) for number in (*bounds, values[name]))
            for end, distance in zip(bounds, (value - low, high - value), strict=True):
                if distance < _AT_EDGE * (high - low) and end not in _LIMITS.get(name, (0,)):
                    yield name, end

    def check(self, stages: Sequence[Stage]) -> None:
        """Try the two ends of the ranges, so that a mistake in a user's family shows before any training."""
        for end, side in enumerate(Range._fields):
            values = {name: bounds[end] for name, bounds in self.ranges(stages).items()}
            self.schedule(f"{self.family.name} at its {side} ends", values, stages).check_stages(len(stages))

    def static_control(self, stages: Sequence[Stage]) -> "Space":
        """The same knobs to tune, but with one dropout rate and one weight decay for the whole run."""
        decay = self.knobs.weight_decay
        flat = decay and decay.replace(family="static", options={"rate": decay.chosen.reach(stages)})
        return Space(make_family("static"), self.knobs.replace(ramp=None, weight_decay=flat))
