"""Any kind of schedule, laid out over a user's optimizer steps."""

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from dropout_decay.base.errors import InputError
from dropout_decay.schedules.families.family import Family
from dropout_decay.schedules.formula.frozen import FrozenFormula, input_ranges, load_formula
from dropout_decay.schedules.formula.terms import Formula
from dropout_decay.schedules.knobs import KNOBS, Step
from dropout_decay.schedules.schedule import Schedule, Stage
from dropout_decay.schedules.timeline import Counts, Timeline, one_or_each, whole


class Tuned(Protocol):
    """What `tune` returns."""

    @property
    def schedule(self) -> Schedule: ...


ScheduleSource = Iterable[float] | Schedule | Tuned | Family | Formula | FrozenFormula | str | Path
# The factors beyond a recipe's fitted ranges at which its learning rate is no longer trusted.
_FAR_OUTSIDE = {"params": 10, "tokens_per_step": 10, "total_tokens": 100}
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
        own_lr: float | None,
    ) -> None:
        self._own_lr = own_lr
        self._count_params = count_params
        self._sizes = None if unique_tokens is None else one_or_each("unique_tokens", unique_tokens)
        self._tokens_per_step = None if tokens_per_step is None else whole("tokens_per_step", tokens_per_step)
        if difficulty is not None and not (isinstance(difficulty, int | float) and 0 < difficulty < float("inf")):
            raise InputError(f"difficulty must be a number above 0, not {difficulty!r}.")
        self._difficulty = difficulty
        if values is not None and not isinstance(source, Family):
            raise InputError("Only a family takes values. Pass a Family as the schedule, or leave values out.")
        self.notes: list[str] = []
        self.lr_note: str | None = None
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
            if self.stream_size and _needs_whole_run(self._frozen.formula):
                raise InputError(
                    "One number as unique_tokens is a stream's size so far, and this formula needs the whole run in "
                    "advance. Give a list with each stage's size, which for a fixed corpus is the same in all, such as "
                    f'[{self.stream_size}]. On a stream whose growth is not known, use "default".'
                )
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
        return _PartlyKnownStage(
            number=index + 1, difficulty=self._difficulty, tokens_per_step=self._tokens_per_step, **facts
        )

    def _apply_formula(self, stages: Sequence[Stage]) -> None:
        assert self._frozen
        self._steady = range(0)
        self.schedule, self.lr_note = recipe_for(self._frozen, stages, self._own_lr)
        self._first_stage = stages[0].number - 1
        if not self.stream_size:
            self._frozen.check_fits(stages)
        # Once is enough: a stream that has left the range would say so at every report.
        if not self.notes:
            notes_for = self._frozen.extrapolation_notes if self.stream_size else self._frozen.notes_for
            self.notes = notes_for(stages, "DropoutScheduler") + [self.lr_note or ""] * bool(self.lr_note)
            for note in self.notes:
                warnings.warn(note, ExtrapolationWarning, stacklevel=4)


def _needs_whole_run(formula: Formula) -> bool:
    """The terms that read other stages have a hyphen in their names."""
    return bool(formula.knobs) or any("-" in name for name in formula.terms)


def recipe_for(frozen: FrozenFormula, stages: Sequence[Stage], own_lr: float | None) -> tuple[Schedule, str | None]:
    """The formula's schedule, and a note if it keeps the user's peak learning rate in place of a guess."""
    schedule = frozen.formula.schedule(stages, "formula")
    if not (own_lr and schedule.lr):
        return schedule, None
    terms = ("log-batch", "log-tokens")
    fitted = input_ranges([of for cell in frozen.cells for of in cell.stages], terms) if frozen.cells else {}
    fitted, here = frozen.input_ranges | fitted, input_ranges(stages, terms)
    far = [
        f"{name} is {here[name][1]:,.0f}, and was {low:,.0f} to {high:,.0f}"
        for name, factor in _FAR_OUTSIDE.items()
        if name in fitted and name in here
        for low, high in [fitted[name]]
        if not low / factor <= here[name][1] <= high * factor
    ]
    if not far:
        return schedule, None
    changes: dict[str, Any] = {"lr": own_lr}
    if schedule.weight_decay:
        # AdamW shrinks the weights by the product of the two, which is kept as far as any fitted decay went.
        highest = frozen.formula.knobs["weight_decay"].ceiling or max(schedule.weight_decay)
        changes["weight_decay"] = [min(decay * schedule.lr / own_lr, highest) for decay in schedule.weight_decay]
    note = (
        f"This run is far outside what the recipe was fitted on ({'; '.join(far)}), so your own peak learning rate of "
        f"{own_lr:g} stands in place of its guess of {schedule.lr:g}. The rest of the recipe follows from it."
    )
    return Schedule(schedule.name, **schedule.definition() | changes), note


def opened(source: ScheduleSource) -> Schedule | Family | FrozenFormula | list[float]:
    if isinstance(source, str | Path):
        return load_formula(source)
    if isinstance(source, Formula):
        return FrozenFormula(formula=source)
    if isinstance(source, Schedule | Family | FrozenFormula):
        return source
    found = getattr(source, "schedule", None)
    return found if isinstance(found, Schedule) else list(_listed(source).dropout)


def optimizer_knobs(schedule: Schedule) -> list[str]:
    """Whatever does not act on dropout is a setting of the optimizer's groups, under its own name."""
    return [name for name, _ in schedule.others if KNOBS[name].modifies != "dropout"]


def sets_optimizer(source: object) -> bool:
    if isinstance(source, FrozenFormula):
        return bool(source.formula.knobs.keys() & KNOBS.keys())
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
    except TypeError, ValueError:
        pass
    raise InputError(
        f"{rates!r} is not a schedule. Give a list of rates, a Schedule, a Family with its values, "
        "or a formula: its object, file, output folder or shipped name."
    )


def _family_member(family: Family, values: Mapping[str, float], stages: Sequence[Stage]) -> Schedule:
    if set(values) != set(names := list(family.ranges(stages))):
        raise InputError(f"The family {family.name} takes values for {names}, not {list(values)}.")
    return Schedule(family.name, tuple(family.rates(values, stages)))
