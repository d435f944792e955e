"""The report's tables."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from operator import attrgetter
from statistics import fmean

from dropout_decay.schedules.formula.frozen import FitSummary
from dropout_decay.schedules.formula.terms import TERMS
from dropout_decay.schedules.schedule import describe_knobs
from dropout_decay.search.runs.rows import Comparison
from dropout_decay.studies.budget import BUDGET_COLUMNS, CHINCHILLA_TOKENS_PER_PARAM, stage_budgets
from dropout_decay.studies.claims.statistics import BETTER, WORSE, mean_and_sd
from dropout_decay.studies.claims.summary import POOLED
from dropout_decay.studies.report.findings import Claim, SearchedCells, Tested
from dropout_decay.studies.report.series import CellResults, Series
from dropout_decay.studies.report.table import TEXT, Table

_LOSS, _GAIN, _RATE = ".4f", "+.4f", ".3f"


def _in_thousandths(of: Comparison | None) -> str:
    if of is None or not math.isfinite(of.gain):
        return "diverged" if of else ""
    margin = "" if math.isnan(of.low) else f" ± {math.ceil(1000 * (of.high - of.gain))}"
    return f"{round(1000 * of.gain):+d}{margin}{'*' * (of.verdict in (BETTER, WORSE))}"


def summary(tested: Sequence[Tested]) -> Table:
    """A row for each candidate and cell, and a column for each control."""
    lines: list[tuple[list[str], list[Comparison]]] = []
    for of in tested:
        lines += (([of.label, at.comparisons[0].corpus, at.model], at.comparisons) for at in of.claims)
        lines += [([of.label, POOLED, ""], of.pooled)] if of.pooled else []
    every = sorted((of for _, comparisons in lines for of in comparisons), key=lambda of: of.is_head_to_head)
    controls = list(dict.fromkeys(of.control for of in every))
    rows = [
        [*names, *(_in_thousandths({of.control: of for of in comparisons}.get(name)) for name in controls)]
        for names, comparisons in lines
    ]
    seeds = sorted({len(claim.row.seeds) for of in tested for claim in of.claims})
    caption = (
        "Gain in final validation loss over each tuned control, in thousandths of a nat, with its 95% interval over "
        f"{' to '.join(map(str, dict.fromkeys([seeds[0], seeds[-1]])))} paired seeds. A star marks an interval that "
        "excludes zero. A pooled gain is the mean over the cells."
    )
    columns = dict.fromkeys(("candidate", "corpus", "model"), TEXT) | {f"vs {name}": "s" for name in controls}
    return Table("summary", caption, columns, rows)


def gains(tested: Sequence[Tested]) -> Table:
    columns = dict.fromkeys(("candidate", "corpus", "model", "text", "control"), TEXT)
    columns |= dict.fromkeys(("gain", "low", "high", "bits/byte"), _GAIN) | {"wins": "d", "seeds": "d", "verdict": TEXT}
    numbers = attrgetter("gain", "low", "high", "gain_bits_per_byte", "wins", "seeds", "verdict")
    rows: list[list[object]] = []
    for candidate in tested:
        for claim in candidate.claims:
            names = candidate.label, claim.comparisons[0].corpus, claim.model, claim.standing
            rows += ([*names, of.control, *numbers(of)] for of in claim.comparisons)
        rows += ([candidate.label, POOLED, of.model, "", of.control, *numbers(of)] for of in candidate.pooled)
    return Table("gains", "Paired gains in nats, with Student's 95% interval from low to high.", columns, rows)


def split(claims: Sequence[Claim]) -> Table:
    columns = {"candidate": TEXT, "cell": TEXT} | dict.fromkeys(("total", "optimizer", "scheduling"), _GAIN)
    rows = [[of.candidate.label, of.subject, *astuple(of.split)] for of in claims if of.split]
    caption = (
        "Gain in nats over the best static rate under the protocol's optimizer: what tuning the optimizer gives to a "
        "static rate, and what the candidate's scheduling adds to that."
    )
    return Table("split", caption, columns, rows)


def coefficients(summary: FitSummary) -> Table:
    columns = {"term": TEXT, "multiplies": TEXT, "coefficient": _RATE, "low": _RATE, "high": _RATE}
    rows = [
        [name, TERMS[name.rpartition(".")[2]].text or "1", of.estimate, of.low, of.high]
        for name, of in summary.coefficients.items()
    ]
    return Table(
        "coefficients",
        "The fitted coefficients, with 95% intervals. Those of a knob other than dropout add up to its logarithm.",
        columns,
        rows,
    )


def winners(searches: Sequence[SearchedCells]) -> Table:
    columns = {"study": TEXT, "trials": ",d", "first loss": _LOSS, "best trial": "d", "winner": "d", "its loss": _LOSS}
    columns |= {"on fresh seeds": _LOSS, "its rates": _RATE}
    rows = [
        [of.name, len(of.trials), of.trials[0].loss, best.number, won.number, won.loss, of.confirmed_loss, won.dropout]
        for of in searches
        for won, best in [(of.leaders[0], min(of.trials, key=lambda trial: trial.loss))]
    ]
    caption = (
        "Each search's winner, or its leader so far. The dashboard's best trial has the least loss on the search's own "
        "seeds, and the winner has the least once the leaders' fresh seeds count too. "
        "Losses on different seeds do not compare."
    )
    return Table("winners", caption, columns, rows)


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
    if any(knobs := [describe_knobs(of.schedule.definition()) for of in series]):
        columns["other knobs"] = TEXT
        rows = [[*row, of_row] for row, of_row in zip(rows, knobs, strict=True)]
    return Table("schedules", caption, columns, rows)


def budget(cell: CellResults) -> Table:
    caption = (
        f"What each stage trains on, for {cell.stages[0].params:,} parameters. Chinchilla's compute-optimal "
        f"{CHINCHILLA_TOKENS_PER_PARAM} tokens a parameter are for text that is seen once."
    )
    return Table("stages", caption, BUDGET_COLUMNS, [astuple(of) for of in stage_budgets(cell.stages)])
