"""The report's tables."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from operator import attrgetter
from statistics import fmean

from dropout_decay.schedules.formula.frozen import FitSummary
from dropout_decay.schedules.formula.terms import TERMS
from dropout_decay.studies.budget import BUDGET_COLUMNS, CHINCHILLA_TOKENS_PER_PARAM, stage_budgets
from dropout_decay.studies.claims.statistics import mean_and_sd
from dropout_decay.studies.report.findings import Claim, SearchedCells
from dropout_decay.studies.report.series import CellResults, Series
from dropout_decay.studies.report.table import TEXT, Table

_LOSS, _GAIN, _RATE = ".4f", "+.4f", ".3f"


def gains(claims: Sequence[Claim]) -> Table:
    columns = {"corpus": TEXT, "model": TEXT, "text": TEXT, "control": TEXT, "gain": _GAIN, "low": _GAIN}
    columns |= {"high": _GAIN, "bits/byte": _GAIN, "wins": "d", "seeds": "d", "verdict": TEXT}
    numbers = attrgetter("gain", "low", "high", "gain_bits_per_byte", "wins", "seeds")
    rows = [
        [of.corpus, of.model, claim.standing, of.control, *numbers(of), of.verdict]
        for claim in claims
        for of in claim.comparisons
    ]
    return Table("gains", "Paired gains in nats, with Student's 95% interval from low to high.", columns, rows)


def coefficients(summary: FitSummary) -> Table:
    columns = {"term": TEXT, "multiplies": TEXT, "coefficient": _RATE, "low": _RATE, "high": _RATE}
    rows = [[name, TERMS[name].text or "1", of.estimate, of.low, of.high] for name, of in summary.coefficients.items()]
    return Table("coefficients", "The fitted coefficients, with 95% bootstrap intervals.", columns, rows)


def winners(searches: Sequence[SearchedCells]) -> Table:
    columns = {"study": TEXT, "trials": ",d", "first loss": _LOSS, "winner": "d", "its loss": _LOSS}
    columns |= {"on fresh seeds": _LOSS, "its rates": _RATE}
    rows = [
        [of.name, len(of.trials), of.trials[0].loss, winner.number, winner.loss, of.confirmed_loss, winner.dropout]
        for of in searches
        for winner in of.leaders[:1]
    ]
    caption = "Each study's winner, or its best trial so far. Losses on different seeds do not compare."
    return Table("winners", caption, columns, rows)


def _other_knobs(series: Series) -> str:
    return ", ".join(
        f"{knob} {' '.join(f'{item:.3g}' for item in (value if isinstance(value, tuple) else [value]))}"
        for knob, value in series.schedule.definition().items()
        if knob != "dropout"
    )


def schedules(series: Sequence[Series], reference: Series | None, caption: str) -> Table:
    """`reference` is what the gains are over."""
    columns = {"schedule": TEXT, "rates": _RATE, "final loss": _LOSS, "sd": _LOSS, "seeds": "d"}
    rows: list[list[object]] = [
        [of.label, of.schedule.dropout, of.loss, mean_and_sd([*of.losses.values()])[1], len(of.runs)] for of in series
    ]
    if reference:
        columns |= {"gain": _GAIN, "wins": "d"}
        caption += f" Gains and wins are over {reference.label}, seed by seed."
        for row, of in zip(rows, series, strict=True):
            paired = [] if of is reference else of.gains_over(reference)
            is_known = paired and all(map(math.isfinite, paired))
            row += [fmean(paired), sum(gain > 0 for gain in paired)] if is_known else [None, None]
    if any(knobs := [_other_knobs(of) for of in series]):
        columns["other knobs"] = TEXT
        rows = [[*row, of_row] for row, of_row in zip(rows, knobs, strict=True)]
    return Table("schedules", caption, columns, rows)


def budget(cell: CellResults) -> Table:
    caption = (
        f"What each stage trains on, for {cell.stages[0].params:,} parameters. Chinchilla's compute-optimal "
        f"{CHINCHILLA_TOKENS_PER_PARAM} tokens a parameter are for text that is seen once."
    )
    return Table("stages", caption, BUDGET_COLUMNS, [astuple(of) for of in stage_budgets(cell.stages)])
