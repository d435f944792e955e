"""A search space: a family of dropout schedules, and whichever other knobs are set or searched with it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from dropout_decay.base.record import Record, checked_table
from dropout_decay.schedules.families import make_family
from dropout_decay.schedules.families.family import Bounds, Family, Range
from dropout_decay.schedules.knobs import HIGHEST_RATE, KNOBS, Knob
from dropout_decay.schedules.schedule import RATE_DECIMALS, Schedule, Stage

# A number fixes a knob, and [low, high] searches it.
Setting = Annotated[Bounds, BeforeValidator(lambda given: (given, given) if isinstance(given, int | float) else given)]
Value = TypeVar("Value")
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
    knobs = checked_table(given, {name: ByStage if of.by_stage else Setting for name, of in searchable_knobs().items()})
    for end in (0, 1):
        _with_knobs("knobs", [0.0], {name: of[end] for name, of in knobs.items() if not isinstance(of, ByStage)})
    return knobs


KnobSettings = Annotated[dict[str, Any], BeforeValidator(_checked_knobs)]


def _with_knobs(name: str, rates: Sequence[float], settings: Mapping[str, Any]) -> Schedule:
    knobs = dict(settings)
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
        """Whether there is more to a schedule than a formula holds."""
        return bool(self.searched) or not all(searchable_knobs()[name].in_formula for name in self.knobs)

    def _of_families(self, part: Callable[[Family], Mapping[str, Value]]) -> dict[str, Value]:
        """Their parameters are named after their knobs."""
        return {
            f"{knob}_{key}": of for knob, choice in self.by_stage.items() for key, of in part(choice.chosen).items()
        }

    def ranges(self, stages: Sequence[Stage]) -> dict[str, Range]:
        return self.family.ranges(stages) | self.searched | self._of_families(lambda family: family.ranges(stages))

    def nearest(self, rates: Sequence[float], stages: Sequence[Stage]) -> dict[str, float]:
        """A trial with these rates, other knobs by stage that fall half as far, and the rest in mid-range."""
        # Unlike dropout, weight decay still helps in the last stage.
        halfway = [(max(rates) + rate) / 2 for rate in rates]
        middles = {
            name: math.sqrt(low * high) if is_log_scaled(name) else (low + high) / 2
            for name, (low, high) in self.searched.items()
        }
        others = self._of_families(lambda family: family.nearest(halfway, stages))
        return self.family.nearest(rates, stages) | middles | others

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

    def static_control(self, stages: Sequence[Stage]) -> "Space":
        """The same knobs to tune, but with one value of each for the whole run."""
        flat = {
            name: choice.replace(family="static", options={"rate": choice.chosen.reach(stages)})
            for name, choice in self.by_stage.items()
        }
        return Space(make_family("static"), {name: of for name, of in self.scalars.items() if name != "ramp"} | flat)
