"""Stored comparisons, joined to the runs behind them. One that the runs do not bear out is dropped."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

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
    novelty: StoredNovelty | None
    """None for a joint search, which is tested on the corpus that it searched."""
    grid: list[Series]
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
    cell: CellRuns, name: str, loss: float, seeds: Collection[int] | None, dropout: tuple[float, ...] | None
) -> Series | None:
    """By its numbers, since a cell keeps the names of the first job that trained it."""
    for series in reversed(cell.with_role("claim")):
        if series.schedule.name == name and dropout in (None, series.schedule.dropout):
            on_seeds = series if seeds is None else series.on(seeds)
            if on_seeds.runs and math.isclose(on_seeds.loss, loss):
                return on_seeds
    return None


def _claim(
    cells: Sequence[CellRuns], comparisons: list[StoredComparison], holdout: HoldoutSummary | None = None, at: int = 0
) -> Iterator[Claim]:
    held = holdout.cells[at] if holdout else None
    seeds = holdout.claim_seeds if holdout else None
    for cell in sorted(cells, key=lambda cell: cell.corpus != comparisons[0].corpus):
        candidate = _find(cell, "formula" if held else "joint", comparisons[0].loss, seeds, held and held.dropout)
        controls = [_find(cell, of.control, of.control_loss, seeds, of.control_dropout) for of in comparisons]
        if candidate and all(controls):
            grid = [series.on(holdout.selection_seeds) for series in cell.with_role("selection")] if holdout else []
            novelty = held.novelty if held else None
            yield Claim(
                cell, candidate, [*filter(None, controls)], comparisons, novelty, [of for of in grid if of.runs]
            )
            return


def holdout_claims(cells: Sequence[CellRuns], holdout: HoldoutSummary) -> list[Claim]:
    size = len(holdout.comparisons) // max(1, len(holdout.cells))
    return [
        claim
        for at in range(len(holdout.cells) if size else 0)
        for claim in _claim(cells, holdout.comparisons[at * size : (at + 1) * size], holdout, at)
    ]


def joint_claims(cells: Sequence[CellRuns], comparisons: Sequence[StoredComparison]) -> list[Claim]:
    return [claim for comparison in comparisons for claim in _claim(cells, [comparison])]
