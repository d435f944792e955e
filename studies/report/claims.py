"""Stored comparisons, joined to the runs behind them. One that the runs do not bear out is dropped."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from dropout_decay.schedules.formula import Formula
from dropout_decay.studies.report.series import CellRuns, Series
from dropout_decay.studies.report.summaries import HoldoutSummary, StoredComparison, StoredNovelty


@dataclass(frozen=True)
class Claim:
    """A formula or a joint search's winner, against its controls in one cell."""

    cell: CellRuns
    candidate: Series
    controls: list[Series]
    comparisons: list[StoredComparison]
    novelty: StoredNovelty | None = None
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

    def follows(self, formula: Formula) -> bool:
        if formula.needs_corpus and self.cell.stages[0].difficulty is None:
            return False
        schedule = self.candidate.schedule
        pairs = zip(formula.rates(self.cell.stages), schedule.dropout, strict=True)
        return formula.ramp == schedule.ramp and all(math.isclose(*pair, abs_tol=1e-9) for pair in pairs)


def _find(
    cell: CellRuns, name: str, loss: float, seeds: Collection[int], dropout: tuple[float, ...] | None = None
) -> Series | None:
    """By its numbers, since a cell keeps the names of the first job that trained it."""
    for series in reversed(cell.with_role("claim")):
        if series.schedule.name == name and dropout in (None, series.schedule.dropout):
            on_seeds = series.on(seeds)
            if on_seeds.runs and math.isclose(on_seeds.loss, loss):
                return on_seeds
    return None


def _claim(cell: CellRuns, name: str, comparisons: list[StoredComparison], seeds: Collection[int]) -> Claim | None:
    candidate = _find(cell, name, comparisons[0].loss, seeds)
    controls = [_find(cell, of.control, of.control_loss, seeds, of.control_dropout) for of in comparisons]
    return Claim(cell, candidate, [*filter(None, controls)], comparisons) if candidate and all(controls) else None


def holdout_claims(cells: Sequence[CellRuns], holdout: HoldoutSummary) -> Iterator[Claim]:
    size = len(holdout.comparisons) // max(1, len(holdout.cells))
    for at, held in enumerate(holdout.cells if size else ()):
        comparisons = holdout.comparisons[at * size : (at + 1) * size]
        found = (_claim(cell, "formula", comparisons, holdout.claim_seeds) for cell in cells)
        if claim := next(filter(None, found), None):
            grid = (series.on(holdout.selection_seeds) for series in claim.cell.with_role("selection"))
            yield replace(claim, novelty=held.novelty, grid=[series for series in grid if series.runs])


def joint_claims(cells: Sequence[CellRuns], comparisons: Sequence[StoredComparison]) -> Iterator[Claim]:
    for comparison in comparisons:
        # Its seeds are not stored. If a second job changed them, they are the first or the last of the winner's.
        found = (
            _claim(cell, "joint", [comparison], seeds)
            for cell in cells
            for series in cell.with_role("claim")
            for seeds in ([*series.runs][: comparison.seeds], [*series.runs][-comparison.seeds :])
        )
        if claim := next(filter(None, found), None):
            yield claim
