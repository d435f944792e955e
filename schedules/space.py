"""A search space: a family of dropout schedules, and whichever other knobs are set or searched with it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from dropout_decay.base.record import Record, checked_table
from dropout_decay.schedules.families import make_family
from dropout_decay.schedules.families.family import Bounds, Family, Range
from dropout_decay.schedules.knobs import HIGHEST_RATE, KNOBS, Knob
from dropout_decay.schedules.schedule import RATE_DECIMALS, Schedule, Stage

# A number fixes a knob, and [low, high] searches it.
Setting = Annotated[Bounds, BeforeValidator(lambda given: (given, given) if isinstance(given, int | float) else given)]
_AT_EDGE = 0.02  # of a range


def searchable_knobs() -> dict[str, Knob]:
    """By their names in `[search.knobs]`. A knob with parts has one for each, relative to its last part."""
    return {name: knob for knob in KNOBS.values() for name in knob.parts[:-1] or [knob.name] if name != "dropout"}


def is_log_scaled(name: str) -> bool:
    return name in KNOBS and KNOBS[name].is_log_scaled


def on_search_scale(name: str, value: float) -> float:
    return math.log(value) if is_log_scaled(name) else value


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


class ByStage(FamilyChoice):
    """Each stage's value is `scale` times the family's."""

    scale: float = Field(default=1.0, gt=0)


def _checked_knobs(given: Any) -> Any:
    tables = (
        [name for name, of in given.items() if isinstance(of, Mapping | ByStage)] if isinstance(given, Mapping) else []
    )
    types = {name: ByStage if of.by_stage and name in tables else Setting for name, of in searchable_knobs().items()}
    knobs = checked_table(given, types)
    for end in (0, 1):
        _with_knobs("knobs", [0.0], {name: of[end] for name, of in knobs.items() if not isinstance(of, ByStage)})
    return knobs


KnobSettings = Annotated[dict[str, Any], BeforeValidator(_checked_knobs)]


def _with_knobs(name: str, rates: Sequence[float], settings: Mapping[str, Any]) -> Schedule:
    knobs = dict(settings)
    for name_, value in settings.items():
        if name_ in KNOBS and KNOBS[name_].by_stage and not isinstance(value, list):
            knobs[name_] = [value] * len(rates)
    for knob in filter(lambda knob: knob.parts, KNOBS.values()):
        knobs[knob.name] = [knobs.pop(part, 1.0) for part in knob.parts]
    highest = HIGHEST_RATE / max(Schedule(name, (), **knobs).sites)
    return Schedule(name, [round(min(rate, highest), RATE_DECIMALS) for rate in rates], **knobs)


@dataclass(frozen=True)
class Space:
    family: Family
    knobs: Mapping[str, Any]

    @cached_property
    def by_stage(self) -> dict[str, ByStage]:
        return {name: of for name, of in self.knobs.items() if isinstance(of, ByStage)}

    @cached_property
    def scalars(self) -> dict[str, Range]:
        return {name: Range(*of) for name, of in self.knobs.items() if name not in self.by_stage}

    @cached_property
    def searched(self) -> dict[str, Range]:
        return {name: bounds for name, bounds in self.scalars.items() if bounds.low < bounds.high}

    @property
    def is_joint(self) -> bool:
        """Whether there is more to a schedule than its rates and a fixed ramp."""
        return bool(self.searched) or bool(self.knobs.keys() - {"ramp"})

    def ranges(self, stages: Sequence[Stage]) -> dict[str, Range]:
        """A family's parameters are named after its knob, unless that is dropout."""
        families = {knob: choice.chosen.ranges(stages) for knob, choice in self.by_stage.items()}
        others = {f"{knob}_{key}": bounds for knob, ranges in families.items() for key, bounds in ranges.items()}
        return self.family.ranges(stages) | self.searched | others

    def nearest(self, start: Schedule, stages: Sequence[Stage]) -> dict[str, float]:
        """The trial most like `start`. A knob that it lacks is in mid-range, or falls half as far as the rates."""
        given, rates, values = start.definition(), start.dropout, {}
        for name, bounds in self.searched.items():
            middle = math.sqrt(bounds.low * bounds.high) if is_log_scaled(name) else sum(bounds) / 2
            value = given.get(name, middle)
            values[name] = bounds.clip(fmean(value) if isinstance(value, tuple) else value)
        for name, of in self.by_stage.items():
            # Unlike dropout, weight decay still helps in the last stage.
            wanted = [at / of.scale for at in given[name]] if name in given else [(max(rates) + at) / 2 for at in rates]
            values |= {f"{name}_{key}": value for key, value in of.chosen.nearest(wanted, stages).items()}
        return self.family.nearest(rates, stages) | values

    def schedule(self, name: str, values: Mapping[str, float], stages: Sequence[Stage]) -> Schedule:
        def member(family: Family, prefix: str = "") -> list[float]:
            return family.rates({key: values[prefix + key] for key in family.ranges(stages)}, stages)

        knobs: dict[str, Any] = {knob: values.get(knob, bounds.low) for knob, bounds in self.scalars.items()}
        knobs |= {knob: [of.scale * x for x in member(of.chosen, f"{knob}_")] for knob, of in self.by_stage.items()}
        return _with_knobs(name, member(self.family), knobs)

    def at_edges(self, values: Mapping[str, float], stages: Sequence[Stage]) -> Iterator[tuple[str, float]]:
        """Each parameter that is at an end of its range, with that end, unless nothing lies beyond it."""
        for name, bounds in self.ranges(stages).items():
            knob = searchable_knobs().get(name, KNOBS["dropout"])
            low, high, value = (on_search_scale(name, number) for number in (*bounds, values[name]))
            for end, distance in zip(bounds, (value - low, high - value), strict=True):
                if distance < _AT_EDGE * (high - low) and end not in (knob.low, knob.high):
                    yield name, end

    def check(self, stages: Sequence[Stage]) -> None:
        """Try the two ends of the ranges, so that a mistake in a user's family shows before any training."""
        for end, side in enumerate(Range._fields):
            values = {name: bounds[end] for name, bounds in self.ranges(stages).items()}
            self.schedule(f"{self.family.name} at its {side} ends", values, stages).check_stages(len(stages))

    def static_control(self, stages: Sequence[Stage]) -> Space:
        """The same knobs to tune, but with one value of each for the whole run."""
        flat = {
            name: choice.replace(family="static", options={"rate": choice.chosen.reach(stages)})
            for name, choice in self.by_stage.items()
        }
        return Space(make_family("static"), {name: of for name, of in self.scalars.items() if name != "ramp"} | flat)
