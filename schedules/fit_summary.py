"""What a frozen file records about how sure its fit was."""

from dropout_decay.schedules.record import Record


class Interval(Record):
    """A 95% bootstrap interval."""

    estimate: float
    low: float
    high: float


class RateIntervals(Record):
    name: str
    rates: tuple[Interval, ...]
    """By stage."""


class FormScore(Record):
    terms: tuple[str, ...]
    regret: float
    """Nats of predicted final loss above a left-out cell's best: the mean of `regret_leaving_out`."""
    regret_leaving_out: dict[str, float]
    """By what was left out: "cells", and "sizes" and "corpora" where there were enough."""
    is_chosen: bool


class NextCell(Record):
    """Results tables count tokens, so its steps per stage are `steps_factor` times those of the cell `like`."""

    params: int
    first_cap: int
    tokens_per_stage: int
    like: str
    steps_factor: float


class FitSummary(Record):
    forms: tuple[FormScore, ...]
    coefficients: dict[str, Interval]
    rates: tuple[RateIntervals, ...]
    """Of each fitted cell, then of the reference protocol."""
    next_cell: NextCell
