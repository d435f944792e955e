"""`holdout`: a frozen formula against its controls, on paired fresh seeds."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from dropout_decay.model.run import Run
from dropout_decay.schedules.files import content_hash
from dropout_decay.schedules.frozen import FrozenFormula, formula_name
from dropout_decay.schedules.schedule import HIGHEST_RATE, Schedule
from dropout_decay.search.cell import Cell
from dropout_decay.search.runner import Runner
from dropout_decay.studies.comparison import Comparison, compare, fresh_seeds
from dropout_decay.studies.displayable import Displayable
from dropout_decay.studies.job import Job, open_job, prepare_cells
from dropout_decay.studies.novelty import Novelty, assess
from dropout_decay.studies.placement import Placement
from dropout_decay.studies.study import HoldoutSettings, Study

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


def _static_grid(runner: Runner, cell: Cell, rates: Sequence[float], seeds: Sequence[int]) -> dict[float, float]:
    losses: dict[float, float] = {}
    while rates:
        schedules = [Schedule.static(rate, len(cell.stages)) for rate in rates]
        for schedule, by_seed in runner.train(cell, schedules, seeds, "selection").items():
            losses[schedule.dropout[0]] = fmean(of_seed.final for of_seed in by_seed)
        rates = rates_beyond(min(losses, key=losses.__getitem__), losses)
        runner.expect(cell, len(rates) * len(seeds))
    return dict(sorted(losses.items()))


def _hold_out_cell(
    runner: Runner, frozen: FrozenFormula, rates: Sequence[float], seeds: tuple[list[int], list[int]], cell: Cell
) -> tuple[HeldOutCell, list[Comparison]]:
    corpus, model, novelty = cell.corpus_record.name, cell.model_name, assess(frozen, cell)
    runner.progress.notify(f"{corpus}, {model}: {novelty.description}")
    selection_seeds, claim_seeds = seeds
    grid = _static_grid(runner, cell, rates, selection_seeds)
    formula = frozen.formula.schedule(cell.stages, "formula")
    rivals = controls(min(grid, key=grid.__getitem__), len(cell.stages))
    schedules = {schedule.name: schedule for schedule in (formula, *rivals)}
    comparisons = compare(runner, cell, schedules, claim_seeds, is_holdout=novelty.is_holdout)

    loss, static_losses = comparisons[-1].loss, {f"{rate:g}": loss for rate, loss in grid.items()}
    bits = loss * cell.bits_per_byte_per_nat(claim=True)
    return HeldOutCell(corpus, model, formula.dropout, formula.ramp, loss, bits, novelty, static_losses), comparisons


def hold_out(job: Job, frozen: FrozenFormula, cells: Sequence[Cell], settings: HoldoutSettings) -> HoldoutReport:
    runner = job.runner
    selection_seeds, claim_seeds = seeds = fresh_seeds(settings, {seed for cell in frozen.cells for seed in cell.seeds})
    notes = [
        f"The formula was fitted on seed {asked}, so the fresh seed {used} stands in for it."
        for asked, used in zip(settings.seeds, claim_seeds, strict=True)
        if asked != used
    ]
    for cell in cells:
        notes += frozen.extrapolation_notes(cell.stages, f"{cell.corpus_record.name}, {cell.model_name}")
    rates = sorted(set(settings.dropout_rates))
    outcomes = runner.trainer.for_each(partial(_hold_out_cell, runner, frozen, rates, seeds), cells)
    held_out, comparisons = [cell for cell, _ in outcomes], [of for _, of_cell in outcomes for of in of_cell]
    for cell in cells:
        run = Run(frozen.formula.schedule(cell.stages, "formula"), claim_seeds[0])
        if (losses := runner.ledger.find(cell.key, [run])[run]).claim == losses.final < math.inf:
            notes.append(
                f"{cell.name}: the gains are on fresh seeds, but on the validation data that chose the static rate. "
                'Return a "claim" loss to keep the two apart.'
            )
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
        tested = {"name": formula_name(formula), "formula": coefficients}
        job.runner.ledger.revise("holdout", content_hash(coefficients), tested)
        for cell in cells:
            job.runner.expect(cell, planned_runs(study.holdout))
        return hold_out(job, frozen, cells, study.holdout)
