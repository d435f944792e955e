"""All that an output folder shows, whether or not its job has finished."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

from dropout_decay.base.errors import InputError
from dropout_decay.model.run import Run
from dropout_decay.schedules.formula.frozen import FrozenFormula, load_formula
from dropout_decay.schedules.formula.terms import Formula
from dropout_decay.search.runs.identity import run_id
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.rows import ClaimRow, Comparison, Novelty, SearchRow, TrialRow
from dropout_decay.studies.report.series import CellResults, Series, read_cells


@dataclass(frozen=True)
class Claim:
    """A formula or a joint search's winner, against its controls in one cell."""

    cell: CellResults
    candidate: Series
    controls: list[Series]
    comparisons: list[Comparison]
    novelty: Novelty | None = None
    """None for a joint search, which is tested on the corpus that it searched."""
    grid: Sequence[Series] = ()
    """The static rates from which the best was chosen."""

    @property
    def subject(self) -> str:
        return f"{self.comparisons[0].corpus}, {self.comparisons[0].model}"

    @property
    def is_holdout(self) -> bool:
        return self.comparisons[0].is_holdout

    @property
    def standing(self) -> str:
        if self.novelty is None:
            return "the searched corpus"
        return {True: "held out", False: "not a holdout", None: "not verified as a holdout"}[self.novelty.corpus_is_new]


@dataclass(frozen=True)
class Trial:
    number: int
    by_cell: dict[CellResults, Series]
    loss: float

    @property
    def dropout(self) -> tuple[float, ...]:
        """In the study's first cell."""
        return next(iter(self.by_cell.values())).schedule.dropout


@dataclass(frozen=True)
class SearchedCells:
    """One Optuna study."""

    name: str
    cells: list[CellResults]
    is_control: bool
    trials: list[Trial]
    """Those that ran to the end on every seed, in order."""
    winner: int | None
    """None until the search has finished."""
    confirmed_loss: float | None

    @property
    def leaders(self) -> list[Trial]:
        """The winner, which need not have the least loss, and then the rest by loss."""
        return sorted(self.trials, key=lambda trial: (trial.number != self.winner, trial.loss))

    def compute_spent(self) -> list[float]:
        """After each trial, in runs. A beginning that trials share counts once, as the stage cache trains it once."""
        begun: set[str] = set()
        costs = [0.0] * len(self.trials)
        for index, trial in enumerate(self.trials):
            for cell, series in trial.by_cell.items():
                tokens = [0, *(stage.sampled_tokens for stage in cell.stages)]
                for stop in range(1, len(tokens)):
                    if (beginning := run_id(cell.name, Run(series.schedule, 0), stop)) not in begun:
                        begun.add(beginning)
                        costs[index] += len(series.runs) * (tokens[stop] - tokens[stop - 1]) / tokens[-1]
        return list(accumulate(costs))


class NamedFormula(NamedTuple):
    name: str | None
    """None for one that was fitted in this folder."""
    formula: Formula


@dataclass(frozen=True)
class Findings:
    ledger: Ledger
    cells: list[CellResults]
    searches: list[SearchedCells]
    holdouts: list[Claim]
    joint: list[Claim]
    frozen: FrozenFormula | None
    held_out: NamedFormula | None
    """The formula behind `holdouts`, if the folder records it. It need not be `frozen`."""
    unfinished: list[str]
    notes: list[str]

    @property
    def claims(self) -> list[Claim]:
        return [*self.holdouts, *self.joint]


def _claim(row: ClaimRow, cell: CellResults) -> Claim:
    candidate, *controls = (cell.series_of(name, "claim", ids) for name, ids in row.runs.items())
    seeds = {cell.runs[key][0].seed for key in row.selection_runs}
    rates = {cell.runs[key][0].schedule.dropout for key in row.selection_runs}
    grid = [series.on(seeds) for series in cell.with_role("selection") if series.schedule.dropout in rates]
    return Claim(cell, candidate, controls, row.comparisons, row.novelty, grid)


def _last_attempt(claims: Iterable[ClaimRow]) -> list[ClaimRow]:
    listed = list(claims)
    return [claim for claim in listed if claim.attempt == listed[-1].attempt]


def _search(row: SearchRow, rows: Sequence[TrialRow], cells: Mapping[str, CellResults]) -> Iterator[SearchedCells]:
    def trial(of: TrialRow) -> Trial:
        pairs = zip(map(cells.__getitem__, row.cells), of.runs, strict=True)
        series = {cell: cell.series_of(f"trial_{of.number}", "search", ids) for cell, ids in pairs}
        return Trial(of.number, series, of.losses[-1])

    trials = [trial(of) for of in sorted(rows, key=lambda of: of.number) if of.search == row.name and of.runs]
    if trials:
        yield SearchedCells(row.name, list(trials[0].by_cell), row.is_control, trials, row.winner, row.confirmed_loss)


def _unfinished(
    ledger: Ledger, cells: Sequence[CellResults], searches: Sequence[SearchedCells], claims: Sequence[Claim]
) -> Iterator[str]:
    counts = ledger.counts()
    finished, asked = sum(count.finished for count in counts), sum(count.asked for count in counts)
    if finished < asked:
        yield f"Only {finished:,} of the {asked:,} runs begun so far have finished."
    elif not finished:
        yield "The job has only begun, or it stopped before its first run."
    if any(search.winner is None for search in searches):
        yield "The search has not named its winners, so its best trials so far are shown."
    claimed = [claim.cell for claim in claims]
    if names := [cell.name for cell in cells if cell.with_role("selection", "claim") and cell not in claimed]:
        yield f"No gain is claimed for {', '.join(names)}: the comparison has not finished, or a later one replaced it."


def read_findings(folder: Path) -> Findings:
    ledger, notes, frozen, held_out = Ledger(folder), [], None, None
    # A job writes these after the runs that they sum up, so they are read before them.
    claims, search_rows, trials = ledger.all(ClaimRow), ledger.all(SearchRow), ledger.all(TrialRow)
    cells = read_cells(ledger)
    searches = [search for row in search_rows for search in _search(row, trials, cells)]
    holdouts = _last_attempt(of for of in claims if of.novelty)
    joint = _last_attempt(of for of in claims if not of.novelty)
    try:
        if holdouts and holdouts[0].formula:
            held_out = NamedFormula(holdouts[0].formula_name, Formula(**holdouts[0].formula))
        frozen = load_formula(folder) if (folder / "formula.json").exists() else None
    except InputError as error:
        notes.append(f"Left out of this report: {error}")
    notes += [note for claim in (*holdouts[:1], *joint[:1]) for note in claim.notes]
    if frozen and holdouts and not (held_out and held_out.formula == frozen.formula):
        notes.append("The holdout is of another formula than the one now in formula.json, and says nothing about that.")
    shown = [[_claim(row, cells[row.cell]) for row in rows] for rows in (holdouts, joint)]
    unfinished = list(_unfinished(ledger, list(cells.values()), searches, [*shown[0], *shown[1]]))
    return Findings(ledger, list(cells.values()), searches, shown[0], shown[1], frozen, held_out, unfinished, notes)
