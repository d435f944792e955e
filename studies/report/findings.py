"""All that an output folder shows, whether or not its job has finished."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from pathlib import Path

from dropout_decay.base.errors import InputError
from dropout_decay.model.run import Run
from dropout_decay.schedules.formula.frozen import FrozenFormula, load_formula
from dropout_decay.schedules.formula.terms import Formula
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.identity import run_id
from dropout_decay.search.runs.ledger import Ledger
from dropout_decay.search.runs.rows import ClaimRow, CommandRow, Comparison, Novelty, RunRow, SearchRow, TrialRow
from dropout_decay.studies.claims.summary import GainSplit, by_candidate, one_for_each_cell, pooled_gains, split_gain
from dropout_decay.studies.report.series import CellResults, Series, read_cells


@dataclass(frozen=True)
class Claim:
    """A candidate against its controls in one cell."""

    row: ClaimRow
    cell: CellResults
    candidate: Series
    controls: list[Series]
    """One for each comparison."""
    grid: Sequence[Series]
    """The static rates from which the best was chosen."""
    split: GainSplit | None
    detail: str
    """What tells it from its candidate's other claims on the same corpus and model."""

    @property
    def comparisons(self) -> list[Comparison]:
        return self.row.comparisons

    @property
    def novelty(self) -> Novelty | None:
        """None for a joint search, which is tested on the corpus that it searched."""
        return self.row.novelty

    @property
    def model(self) -> str:
        return self.comparisons[0].model + (f" ({self.detail})" if self.detail else "")

    @property
    def subject(self) -> str:
        return f"{self.comparisons[0].corpus}, {self.model}"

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


@dataclass(frozen=True)
class Tested:
    """A candidate with all its claims."""

    label: str
    """Its name, numbered if another candidate had that name first."""
    formula: Formula | None
    claims: list[Claim]
    pooled: list[Comparison]

    @property
    def counted(self) -> list[Claim]:
        """One for each cell."""
        rows = [row.id for row in one_for_each_cell(claim.row for claim in self.claims)]
        return [claim for claim in self.claims if claim.row.id in rows]


@dataclass(frozen=True)
class Findings:
    ledger: Ledger
    cells: list[CellResults]
    searches: list[SearchedCells]
    tested: list[Tested]
    """The first is the one that the headline is about."""
    frozen: FrozenFormula | None
    commands: list[CommandRow]
    unfinished: list[str]
    notes: list[str]

    @property
    def claims(self) -> list[Claim]:
        return [claim for of in self.tested for claim in of.claims]

    @property
    def is_frozen_tested(self) -> bool:
        return bool(self.frozen) and any(self.frozen and of.formula == self.frozen.formula for of in self.tested)


def _detail(row: ClaimRow, others: Sequence[ClaimRow]) -> str:
    first = row.comparisons[0]
    alike = [of for of in others if (of.comparisons[0].corpus, of.comparisons[0].model) == (first.corpus, first.model)]
    sizes = [first.cell.removeprefix(f"{first.corpus}/{first.model}/")] * any(of.cell != row.cell for of in alike)
    is_repeated = any(of.cell == row.cell and of.seeds != row.seeds for of in alike)
    return ", ".join(sizes + [f"{len(row.seeds)} seeds from {row.seeds[0]}"] * is_repeated)


def _claim(row: ClaimRow, cell: CellResults, label: str, detail: str, runs: Mapping[str, RunRow]) -> Claim:
    candidate = cell.series_of(label, "claim", row.runs[row.comparisons[0].candidate])
    controls = [cell.series_of(of.control, "claim", row.runs[of.control]) for of in row.comparisons]
    statics: dict[Schedule, list[str]] = {}
    for key in row.selection_runs:
        statics.setdefault(replace(cell.runs[key][0].schedule, name=""), []).append(key)
    grid = [cell.series_of("static", "selection", ids) for schedule, ids in statics.items() if schedule.is_static]
    return Claim(row, cell, candidate, controls, grid, split_gain(row, runs), detail)


def _tested(
    rows: Sequence[ClaimRow], cells: Mapping[str, CellResults], ledger: Ledger, notes: list[str]
) -> list[Tested]:
    """Holdouts come first, and of those the first candidate of the latest."""
    runs = {run.id: run for run in ledger.all(RunRow, id={key for row in rows for key in chain(*row.runs.values())})}
    uses, tested = Counter[str](), []
    for own in by_candidate(rows).values():
        uses[name := own[0].comparisons[0].candidate] += 1
        label, formula = name if uses[name] == 1 else f"{name} ({uses[name]})", None
        try:
            formula = Formula(**own[0].formula) if own[0].formula else None
        except InputError as error:
            notes.append(f"Left out of this report: {error}")
        own.sort(key=lambda row: list(cells).index(row.cell))
        claims = [_claim(row, cells[row.cell], label, _detail(row, own), runs) for row in own]
        tested.append(Tested(label, formula, claims, pooled_gains(own, runs)))
    if rows:
        last = next((row for row in reversed(rows) if row.novelty), rows[-1])
        own_runs = last.runs[last.comparisons[0].candidate]
        first = next(row for row in rows if row.cell == last.cell and own_runs in row.runs.values())
        tested.sort(key=lambda of: of.claims[0].row.candidate_key != first.candidate_key)
    return tested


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
        yield f"No gain is claimed for {', '.join(names)}: its comparison has not finished."


def read_findings(folder: Path) -> Findings:
    ledger, frozen, notes = Ledger(folder), None, list[str]()
    # A job writes these after the runs that they sum up, so they are read before them.
    claims, search_rows, trials = ledger.all(ClaimRow), ledger.all(SearchRow), ledger.all(TrialRow)
    cells, commands = read_cells(ledger), sorted(ledger.all(CommandRow), key=lambda of: of.last_run)
    searches = [search for row in search_rows for search in _search(row, trials, cells)]
    tested = _tested(claims, cells, ledger, notes)
    try:
        frozen = load_formula(folder) if (folder / "formula.json").exists() else None
    except InputError as error:
        notes.append(f"Left out of this report: {error}")
    # An earlier command's notes may no longer hold, so they stay beside that command.
    notes += chain(*(of.notes for of in claims), *(of.notes for of in search_rows), *(of.notes for of in commands[-1:]))
    if frozen and any(claim.novelty for claim in claims) and all(of.formula != frozen.formula for of in tested):
        notes.append("No holdout here is of the formula now in formula.json, so this page says nothing about that.")
    unfinished = list(_unfinished(ledger, list(cells.values()), searches, [at for of in tested for at in of.claims]))
    return Findings(ledger, [*cells.values()], searches, tested, frozen, commands, unfinished, [*dict.fromkeys(notes)])
