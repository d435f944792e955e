"""Any kind of schedule, laid out over a user's optimizer steps."""

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from dropout_decay.base.errors import InputError
from dropout_decay.schedules.families.family import Family
from dropout_decay.schedules.formula.frozen import FrozenFormula, load_formula
from dropout_decay.schedules.formula.terms import Formula
from dropout_decay.schedules.knobs import KNOBS, Step
from dropout_decay.schedules.schedule import Schedule, Stage
from dropout_decay.schedules.timeline import Counts, Timeline, one_or_each, whole


@runtime_checkable
class Tuned(Protocol):
    """What `tune` returns."""

    @property
    def schedule(self) -> Schedule: ...


ScheduleSource = Iterable[float] | Schedule | Tuned | Family | Formula | FrozenFormula | str | Path
_CURES = {
    "unique_tokens": "unique_tokens: the size of each stage's prefix, or for a formula the size of a stream so far",
    "sampled_tokens": "tokens_per_step: the tokens in one optimizer step, over all ranks and accumulated batches",
    "n_stages": "stage_steps as a list, with a number for each stage",
    "difficulty": "difficulty: the corpus's, as in the difficulty column of a results table",
}


class ExtrapolationWarning(UserWarning):
    """A formula is in use outside the range that it was fitted on."""


class _PartlyKnownStage(Stage):
    """Asks for a missing fact only if it is read, since any family or term may read any of them."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if value is None and name in _CURES:
            raise InputError(f"This schedule depends on {name}. Pass {_CURES[name]}.")
        return value() if name == "params" else value


class Plan:
    """`schedule` holds every stage, except on a stream, where it holds the present one alone."""

    def __init__(
        self,
        source: Schedule | Family | FrozenFormula | list[float],
        *,
        stage_steps: Counts,
        count_params: Callable[[], int],
        unique_tokens: Counts | None,
        tokens_per_step: int | None,
        difficulty: float | None,
        values: Mapping[str, float] | None,
    ) -> None:
        self._count_params = count_params
        self._sizes = None if unique_tokens is None else one_or_each("unique_tokens", unique_tokens)
        self._tokens_per_step = None if tokens_per_step is None else whole("tokens_per_step", tokens_per_step)
        if difficulty is not None and not (isinstance(difficulty, int | float) and 0 < difficulty < float("inf")):
            raise InputError(f"difficulty must be a number above 0, not {difficulty!r}.")
        self._difficulty = difficulty
        if values is not None and not isinstance(source, Family):
            raise InputError("Only a family takes values. Pass a Family as the schedule, or leave values out.")
        self.notes: list[str] = []
        self._frozen = source if isinstance(source, FrozenFormula) else None
        # The steps over which the last rates that were asked for hold.
        self._steady = range(0)
        self._rates: tuple[float, ...] = ()
        if self._frozen is None and isinstance(self._sizes, int):
            raise InputError("Only a formula can follow a stream. Give unique_tokens for each stage, or leave it out.")

        n_sizes = len(self._sizes) if isinstance(self._sizes, tuple) else None
        if self._frozen:
            self.timeline = Timeline(stage_steps, n_sizes)
            self._first_stage = 0
            self._apply_formula(self._stages(1 if self.stream_size else self.timeline.n_stages or 1))
        elif isinstance(source, Family):
            self.timeline = Timeline(stage_steps, n_sizes)
            if self.timeline.n_stages is None:
                raise InputError(f"A family needs the number of stages. Pass {_CURES['n_stages']}.")
            self.schedule = _family_member(source, values or {}, self._stages(self.timeline.n_stages))
        else:
            self.schedule = source if isinstance(source, Schedule) else _listed(source)
            self.timeline = Timeline(stage_steps, n_stages_of(self.schedule))
        if not self.stream_size:
            self.schedule.check_stages(len(self.timeline.lengths))

    @property
    def stream_size(self) -> int | None:
        return self._sizes if isinstance(self._sizes, int) else None

    def resize_stream(self, unique_tokens: int, step: int) -> None:
        if not self.stream_size:
            raise InputError(
                "This schedule was fixed in advance. To follow a stream, build the scheduler with a formula, and "
                "with the stream's first size as unique_tokens."
            )
        if (size := whole("unique_tokens", unique_tokens)) != self._sizes:
            self._sizes = size
            self._apply_formula([self._stage(self.timeline.stage_at(step))])

    def rates_at(self, step: int) -> tuple[float, ...]:
        """For each of `SITES`. Past the end a ramp stops, and the last stage's mean holds."""
        if step in self._steady:
            return self._rates
        stage = self.timeline.stage_at(step)
        if self.stream_size and stage != self._first_stage:
            self._apply_formula([self._stage(stage)])
        length, left = self.timeline.length(stage), self.timeline.end(stage) - step
        here = Step(0 if self.stream_size else stage, length, length - left + 0.5 if left > 0 else length / 2, None)
        self._rates = tuple(KNOBS["dropout"].at_step(self.schedule, here))
        if left <= 0:
            self._steady = range(step, sys.maxsize)
        else:
            self._steady = range(step, step + (1 if self.schedule.ramp else left))
        return self._rates

    def _stages(self, count: int) -> list[Stage]:
        return [self._stage(index) for index in range(count)]

    def _stage(self, index: int) -> Stage:
        facts: dict[str, Any] = {
            "params": self._count_params,
            "unique_tokens": self._sizes[index] if isinstance(self._sizes, tuple) else self._sizes,
            "sampled_tokens": self._tokens_per_step and self._tokens_per_step * self.timeline.end(index),
            "n_stages": self.timeline.n_stages,
        }
        return _PartlyKnownStage(number=index + 1, difficulty=self._difficulty, **facts)

    def _apply_formula(self, stages: Sequence[Stage]) -> None:
        assert self._frozen
        self._steady = range(0)
        self.schedule, self._first_stage = self._frozen.formula.schedule(stages, "formula"), stages[0].number - 1
        # Once is enough: a stream that has left the range would say so at every report.
        if not self.notes:
            self.notes = self._frozen.extrapolation_notes(stages, "DropoutScheduler")
            for note in self.notes:
                warnings.warn(note, ExtrapolationWarning, stacklevel=4)


def opened(source: ScheduleSource) -> Schedule | Family | FrozenFormula | list[float]:
    if isinstance(source, str | Path):
        return load_formula(source)
    if isinstance(source, Formula):
        return FrozenFormula(formula=source)
    if isinstance(source, Schedule | Family | FrozenFormula):
        return source
    return source.schedule if isinstance(source, Tuned) else list(_listed(source).dropout)


def optimizer_knobs(schedule: Schedule) -> list[str]:
    """Whatever does not act on dropout is a setting of the optimizer's groups, under its own name."""
    return [name for name, _ in schedule.others if KNOBS[name].modifies != "dropout"]


def sets_optimizer(source: object) -> bool:
    return isinstance(source, Schedule) and bool(optimizer_knobs(source))


def n_stages_of(schedule: Schedule | list[float]) -> int:
    if not (rates := schedule.dropout if isinstance(schedule, Schedule) else schedule):
        raise InputError("The schedule has no rates. Give one for each stage.")
    return len(rates)


def _listed(rates: Any) -> Schedule:
    try:
        # A mapping would pass its keys off as rates, and a set has no order.
        if not isinstance(rates, Mapping | set):
            return Schedule("schedule", tuple(rates))
    except InputError:
        raise
    except (TypeError, ValueError):
        pass
    raise InputError(
        f"{rates!r} is not a schedule. Give a list of rates, a Schedule, a Family with its values, "
        "or a formula: its object, file, output folder or shipped name."
    )


def _family_member(family: Family, values: Mapping[str, float], stages: Sequence[Stage]) -> Schedule:
    if set(values) != set(names := list(family.ranges(stages))):
        raise InputError(f"The family {family.name} takes values for {names}, not {list(values)}.")
    return Schedule(family.name, tuple(family.rates(values, stages)))
