"""`holdout`: a frozen formula against its controls, on paired fresh seeds."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from dropout_decay.model.run import mean_losses
from dropout_decay.schedules.formula.frozen import FrozenFormula, formula_name
from dropout_decay.schedules.knobs import HIGHEST_RATE
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.cell import Cell
from dropout_decay.search.runs.rows import ClaimRow, Comparison, Novelty, RunRow
from dropout_decay.search.runs.runner import Program, Request, Runner, side_by_side
from dropout_decay.studies.claims.comparison import compare, fresh_seeds
from dropout_decay.studies.claims.novelty import assess
from dropout_decay.studies.config.placement import Placement
from dropout_decay.studies.config.study import HoldoutSettings, Study
from dropout_decay.studies.displayable import Displayable
from dropout_decay.studies.job.folder import Job, open_job, prepare_cells

CONTROLS = ("best_static", "static_off_last", "linear_decay")
_GRID_STEP = 0.06


@dataclass(frozen=True)
class HeldOutCell:
    corpus: str
    model: str
    dropout: tuple[float, ...]
    ramp: float
    loss: float
    bits_per_byte: float
    novelty: Novelty
    static_losses: dict[str, float]
    """The grid on which the best static rate was chosen."""


@dataclass(frozen=True)
class HoldoutReport(Displayable):
    """Each cell has one comparison for each of `CONTROLS`, in order."""

    comparisons: list[Comparison]
    cells: list[HeldOutCell]
    claim_seeds: list[int]
    selection_seeds: list[int]
    stages_trained: int
    stages_reused: int
    notes: list[str]
    output_dir: Path


def planned_runs(settings: HoldoutSettings) -> int:
    """For one cell, if its grid needs no extending."""
    return len(set(settings.dropout_rates)) * settings.selection_seeds + (1 + len(CONTROLS)) * len(settings.seeds)


def rates_beyond(best: float, tried: Collection[float]) -> list[float]:
    """What extends a grid whose best rate is at its edge."""
    below = [round(max(best - _GRID_STEP, best / 2), 3) if best > 0.02 else 0.0] if best == min(tried) else []
    above = [round(min(best + _GRID_STEP, HIGHEST_RATE), 3)] if best == max(tried) else []
    return [rate for rate in below if rate < best] + [rate for rate in above if rate > best]


def controls(best_rate: float, n_stages: int) -> list[Schedule]:
    # The decay has the best rate as its mean, so it differs from the static control in shape alone.
    top = min(2 * best_rate, HIGHEST_RATE)
    decay = [top * (1 - stage / (n_stages - 1)) for stage in range(n_stages)] if n_stages > 1 else [best_rate]
    dropouts = [best_rate] * n_stages, [best_rate] * (n_stages - 1) + [0.0], decay
    return [Schedule(name, tuple(dropout)) for name, dropout in zip(CONTROLS, dropouts, strict=True)]


def _hold_out_cell(
    runner: Runner, frozen: FrozenFormula, rates: Sequence[float], seeds: tuple[list[int], list[int]], cell: Cell
) -> Program[tuple[HeldOutCell, ClaimRow]]:
    corpus, model, novelty = cell.corpus_record.name, cell.model_name, assess(frozen, cell)
    runner.progress.notify(f"{corpus}, {model}: {novelty.description}")
    selection_seeds, claim_seeds = seeds
    grid: dict[float, float] = {}
    selection_runs: list[str] = []
    while rates:
        statics = [Schedule.static(rate, len(cell.stages)) for rate in rates]
        request = Request(cell, statics, selection_seeds, "selection")
        (trained,) = yield [request]
        grid |= {rate: mean_losses(by_seed)[-1] for rate, by_seed in zip(rates, trained, strict=True)}
        selection_runs += chain(*request.ids())
        rates = rates_beyond(min(grid, key=grid.__getitem__), grid)
        runner.expect(cell, len(rates) * len(selection_seeds))
    formula = frozen.formula.schedule(cell.stages, "formula")
    rivals = controls(min(sorted(grid), key=grid.__getitem__), len(cell.stages))
    claim = yield from compare(cell, {of.name: of for of in (formula, *rivals)}, claim_seeds, novelty)

    loss, static_losses = claim.comparisons[0].loss, {f"{rate:g}": grid[rate] for rate in sorted(grid)}
    bits = loss * cell.bits_per_byte_per_nat(claim=True)
    held_out = HeldOutCell(corpus, model, formula.dropout, formula.ramp, loss, bits, novelty, static_losses)
    return held_out, replace(claim, selection_runs=selection_runs, formula=frozen.formula.model_dump())


def hold_out(
    job: Job, frozen: FrozenFormula, cells: Sequence[Cell], settings: HoldoutSettings, name: str | None = None
) -> HoldoutReport:
    """`name` is the formula's, unless it was fitted in this folder."""
    runner = job.runner
    selection_seeds, claim_seeds = seeds = fresh_seeds(settings, {seed for cell in frozen.cells for seed in cell.seeds})
    notes = [
        f"The formula was fitted on seed {asked}, so the fresh seed {used} stands in for it."
        for asked, used in zip(settings.seeds, claim_seeds, strict=True)
        if asked != used
    ]
    rates = sorted(set(settings.dropout_rates))
    outcomes = runner.run(side_by_side(_hold_out_cell(runner, frozen, rates, seeds, cell) for cell in cells))
    held_out, claims = [cell for cell, _ in outcomes], [replace(claim, formula_name=name) for _, claim in outcomes]
    for cell, claim in zip(cells, claims, strict=True):
        notes += frozen.extrapolation_notes(cell.stages, f"{cell.corpus_record.name}, {cell.model_name}")
        runs = runner.ledger.all(RunRow, id=claim.runs["formula"])
        if any(run.losses.claim == run.losses.final < math.inf for run in runs):
            notes.append(
                f"{cell.name}: the gains are on fresh seeds, but on the validation data that chose the static rate. "
                'Return a "claim" loss to keep the two apart.'
            )
    runner.ledger.add_claims(claims, notes)
    comparisons = [of for claim in claims for of in claim.comparisons]
    counts = runner.stages_trained, runner.stages_reused
    report = HoldoutReport(comparisons, held_out, claim_seeds, selection_seeds, *counts, notes, job.folder)
    job.record_report("holdout.json", report)
    return report


def run_holdout(
    formula: str | Path,
    frozen: FrozenFormula,
    study: Study,
    placement: Placement,
    own_cells: Sequence[Cell] | None = None,
) -> HoldoutReport:
    cells = own_cells or prepare_cells(study.holdout_cells(), placement)
    coefficients = frozen.formula.model_dump()
    with open_job(placement.folder("holdout", [coefficients, [cell.key for cell in cells]]), placement, cells) as job:
        job.record_command(["holdout", str(formula), "--study"], "holdout", study)
        for cell in cells:
            job.runner.expect(cell, planned_runs(study.holdout))
        return hold_out(job, frozen, cells, study.holdout, formula_name(formula))
