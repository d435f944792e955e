"""What the callbacks for trainers have in common."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import fmean
from typing import Any

lazy from torch import nn

from dropout_decay.base.errors import InputError, suggestion
from dropout_decay.schedules.formula.frozen import FrozenFormula
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.schedules.timeline import Counts, Timeline, one_or_each, whole
from dropout_decay.schedules.training.plan import ScheduleSource, n_stages_of, opened, sets_optimizer
from dropout_decay.schedules.training.scheduler import DropoutScheduler
lazy from dropout_decay.schedules.training.batches import Examples, Tokens, tokens_in

LOG_KEY = "dropout"
_logger = logging.getLogger("dropout_decay")
# The trainer owns the optimizer.
_OPTIONS = [name for name in DropoutScheduler.__init__.__kwdefaults__ or () if name != "optimizer"]
# The factors by which a user's figure may differ from a measure of the dataset, and of a single batch.
_NEAR_THE_MEAN, _NEAR_ONE_BATCH = 1.25, 1.9


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which is not installed. Run: pip install 'dropout-decay[{extra}]'",
            name=error.name,
        ) from error


@dataclass(frozen=True)
class Prefixes:
    sizes: Sequence[int]
    """In examples."""
    timeline: Timeline


@dataclass(frozen=True)
class TrainerFacts:
    """What a trainer knows of its run."""

    model: nn.Module
    optimizers: Sequence[Any]
    n_steps: int | None
    loader: Any
    batch_size: int | None
    batches_per_step: int
    """Over all ranks and accumulated batches."""
    prefixes: Prefixes | None


def divide_steps(n_steps: int, shares: int | Sequence[int]) -> tuple[int, ...]:
    """Among so many equal stages, or among stages in these proportions."""
    ends = list(accumulate([1] * shares if isinstance(shares, int) else shares, initial=0))
    lengths = tuple(end - start for start, end in pairwise(n_steps * end // ends[-1] for end in ends))
    if not all(lengths):
        raise InputError(f"The run has {n_steps} steps, too few for the schedule's {len(lengths)} stages.")
    return lengths


class SchedulingCallback:
    """Follows the trainer's own count of steps, so that accumulation and a resume need no bookkeeping."""

    def __init__(self, schedule: ScheduleSource, stage_steps: Counts | None = None, **options: Any) -> None:
        for name in options:
            if name not in _OPTIONS:
                raise InputError(f"unknown option {name!r}. {suggestion(name, _OPTIONS)}")
        self._source = opened(schedule)
        # What `tune` found keeps the proportions that its stages had there.
        self._shares: Sequence[int] | None = getattr(schedule, "stage_steps", None)
        self._stage_steps = None if stage_steps is None else one_or_each("stage_steps", stage_steps)
        self._options = {name: value for name, value in options.items() if value is not None}
        if "unique_tokens" in self._options:
            self._options["unique_tokens"] = one_or_each("unique_tokens", options["unique_tokens"])
        self._reported: int | None = None
        self._unchecked_batches_per_step: int | None = None
        self.scheduler: DropoutScheduler | None = None
        """Made when training starts."""

    def report(self, unique_tokens: int) -> None:
        """Give a stream's size so far, the same on every rank."""
        if self.scheduler:
            self.scheduler.report(unique_tokens)
        self._reported = whole("unique_tokens", unique_tokens)

    def _state_to_save(self) -> dict[str, Any]:
        added = self.scheduler.state_dict()["added_sites"] if self.scheduler else None
        return {"unique_tokens": self._reported, "added_sites": added}

    def _start(self, facts: TrainerFacts, resumed: dict[str, Any] | None) -> None:
        """`resumed` is what `_state_to_save` gave, if the run goes on from a checkpoint."""
        if self.scheduler:
            self.scheduler.remove()
        options, stage_steps = dict(self._options), self._stages_for(facts)
        if isinstance(options.get("unique_tokens"), int) and self._stage_steps is None and not facts.prefixes:
            options["unique_tokens"] = (options["unique_tokens"],) * len(Timeline(stage_steps).lengths)
        self._fill_in_sizes(options, facts, Timeline(stage_steps))
        if resumed is not None:
            self._reported = resumed.get("unique_tokens")
            # Its weights may have been loaded by `from_pretrained`, but the run began under this callback.
            options["from_scratch"] = True
        optimizer = _only_optimizer(facts.optimizers) if sets_optimizer(self._source) else None
        self.scheduler = DropoutScheduler(facts.model, self._source, stage_steps, optimizer=optimizer, **options)
        try:
            self._check_stages(self.scheduler, stage_steps, facts)
            if resumed is not None:
                self.scheduler.keep_sites_of(resumed.get("added_sites"))
        except InputError:
            self.scheduler.remove()
            raise
        if self._reported:
            self.scheduler.report(self._reported)
        if note := self.scheduler.learning_rate_note:
            _logger.warning(note)
        sizes = {name: options[name] for name in ("unique_tokens", "tokens_per_step") if name in options}
        _logger.info("Following %r, with stage_steps %s and %s.", self.scheduler.schedule, stage_steps, sizes)

    def _stages_for(self, facts: TrainerFacts) -> int | tuple[int, ...]:
        source, sizes, given = self._source, self._options.get("unique_tokens"), self._stage_steps
        n_stages = len(sizes) if isinstance(sizes, tuple) else None
        if isinstance(source, Schedule | list):
            n_stages = n_stages_of(source)
        elif facts.prefixes and sizes is None:
            n_stages = len(facts.prefixes.sizes)
        if isinstance(given, int) and not n_stages and sizes is None and facts.n_steps:
            return (given,) * (facts.n_steps // given) + (facts.n_steps % given,) * bool(facts.n_steps % given)
        if given is not None:
            return Timeline(given, n_stages).lengths if n_stages else given
        shares = self._shares or n_stages or min(_stages_on_a_fixed_corpus(source), facts.n_steps or 1)
        if facts.prefixes:
            *earlier, last = facts.prefixes.timeline.lengths
            lengths = (*earlier, max(last, (facts.n_steps or 0) - sum(earlier)))
            return lengths if n_stages in (None, len(lengths)) else divide_steps(sum(lengths), shares)
        if not facts.n_steps:
            raise InputError("The trainer does not know how long its run is. Give it max_steps, or pass stage_steps.")
        return divide_steps(facts.n_steps, shares)

    def _fill_in_sizes(self, options: dict[str, Any], facts: TrainerFacts, timeline: Timeline) -> None:
        """Measure the figures that a formula needs, and check those that the user gave."""
        needs_sizes = not isinstance(self._source, Schedule | list)
        self._unchecked_batches_per_step = facts.batches_per_step if "tokens_per_step" in options else None
        examples = Examples.of(facts.loader, facts.batch_size)
        if not (
            examples and facts.batch_size and (needs_sizes or options.keys() & {"tokens_per_step", "unique_tokens"})
        ):
            return
        counts = facts.prefixes.sizes if facts.prefixes else [len(examples)]
        if not (each := examples.tokens_each(max(counts))):
            return
        per_step = facts.batch_size * facts.batches_per_step
        measured = each.times(per_step if facts.prefixes else min(per_step, len(examples)))
        given = options.setdefault("tokens_per_step", max(1, round(measured.real)))
        _check_figure("tokens_per_step", whole("tokens_per_step", given), measured, _NEAR_THE_MEAN, "a step has")
        self._unchecked_batches_per_step = None
        if not isinstance(options.get("unique_tokens"), int):
            _fill_in_unique_tokens(options, examples, counts if facts.prefixes else None, len(timeline.lengths))

    def _check_first_batch(self, batch: Any) -> None:
        """For a dataset that could not be measured in advance."""
        n_batches, self._unchecked_batches_per_step = self._unchecked_batches_per_step, None
        if n_batches and (tokens := tokens_in(batch)):
            given, measured = self._options["tokens_per_step"], tokens.times(n_batches)
            _check_figure("tokens_per_step", given, measured, _NEAR_ONE_BATCH, "by the first batch a step has")

    def _check_stages(self, scheduler: DropoutScheduler, stage_steps: Counts, facts: TrainerFacts) -> None:
        """Rates may change more often than the prefix does, but a formula's stages are the prefixes'."""
        schedule, is_stream = scheduler.schedule, bool(scheduler.stream_size)
        own = Timeline(stage_steps, None if is_stream else len(schedule.dropout))
        if facts.prefixes and self._stage_steps is not None:
            theirs, is_for_prefixes = facts.prefixes.timeline, isinstance(self._source, FrozenFormula) and not is_stream
            begins_alike = own.lengths[:-1] == theirs.lengths[:-1] and own.n_steps in (theirs.n_steps, facts.n_steps)
            if not begins_alike and (is_for_prefixes or own.n_steps > theirs.n_steps):
                raise InputError(
                    f"The DropoutCallback's stages have {list(own.lengths)} steps, but the prefixes' have "
                    f"{list(theirs.lengths)}. Give both the same stage_steps."
                )
        if schedule.cooldown and facts.n_steps and facts.n_steps > own.n_steps:
            raise InputError(
                f"The learning rate would cool down by step {own.n_steps}, but the trainer runs for {facts.n_steps}. "
                "Leave stage_steps out, or make the two agree."
            )

    def _seek(self, step: int) -> dict[str, float]:
        """Returns what is to be logged of that step."""
        assert self.scheduler
        self.scheduler.seek(step)
        rate, lr = self.scheduler.rate, self.scheduler.learning_rate
        return {LOG_KEY: rate} if lr is None else {LOG_KEY: rate, "learning_rate": lr}


def _only_optimizer(optimizers: Sequence[Any]) -> Any:
    if len(optimizers) != 1:
        raise InputError(
            f"This schedule sets the learning rate or weight decay of one optimizer, and there are {len(optimizers)}. "
            "Use a DropoutScheduler, and give it the one that is meant."
        )
    return optimizers[0]


def _stages_on_a_fixed_corpus(source: object) -> int:
    """As many as the formula was calibrated with, since its last stage has a rate of its own."""
    cells = source.cells if isinstance(source, FrozenFormula) else ()
    fixed = [len(cell.stages) for cell in cells if len({stage.unique_tokens for stage in cell.stages}) == 1]
    return round(fmean(fixed)) if fixed else 1


def _fill_in_unique_tokens(
    options: dict[str, Any], examples: Examples, prefixes: Sequence[int] | None, n_stages: int
) -> None:
    given = options.get("unique_tokens")
    if given and (len(given) != len(prefixes) if prefixes else len(set(given)) > 1):
        return  # the user's own sampler makes the corpus grow
    counts = prefixes or [len(examples)] * n_stages
    by_count = {count: examples.unique_tokens(count) for count in set(counts)}
    if len(measured := [tokens for count in counts if (tokens := by_count[count])]) == len(counts):
        sizes = options.setdefault("unique_tokens", tuple(max(1, round(tokens.real)) for tokens in measured))
        for size, tokens, count in zip(sizes, measured, counts, strict=False):
            _check_figure("unique_tokens", size, tokens, _NEAR_THE_MEAN, f"the first {count:,} examples have")


def _check_figure(name: str, given: int, measured: Tokens, factor: float, holder: str) -> None:
    if not measured.real / factor <= given <= measured.padded * factor:
        raise InputError(
            f"{name} is {given:,}, but {holder} about {measured.real:,.0f} tokens. Correct it, or leave it out where "
            "the dataset has a length. A DropoutScheduler takes your figures as they are."
        )
