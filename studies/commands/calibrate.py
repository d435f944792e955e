"""`calibrate`: search every cell, then fit, freeze and hold out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dropout_decay.base.errors import InputError
from dropout_decay.schedules.knobs import formula_knobs
from dropout_decay.schedules.schedule import grows
from dropout_decay.search.fit.cell_runs import FEWEST_SCHEDULES
from dropout_decay.search.fit.fitting import check_design
from dropout_decay.search.runs.cell import Cell
from dropout_decay.search.runs.rows import Comparison
from dropout_decay.studies.claims.candidates import Candidate
from dropout_decay.studies.commands.fit import FitReport, check_destination, fit_and_freeze
from dropout_decay.studies.commands.holdout import HeldOutCell, hold_out, planned_runs
from dropout_decay.studies.commands.search import HasStudies, SearchedStudy, open_search_job, search_in
from dropout_decay.studies.config.placement import Placement
from dropout_decay.studies.config.study import Study
from dropout_decay.studies.displayable import Displayable
from dropout_decay.studies.job.folder import prepare_cells


@dataclass(frozen=True)
class CalibrationReport(Displayable, HasStudies):
    formula: Path
    comparisons: list[Comparison]
    cells: list[HeldOutCell]
    pooled: list[Comparison]
    fit: FitReport
    studies: list[SearchedStudy]
    stages_trained: int
    stages_reused: int
    notes: list[str]
    output_dir: Path


def checked_calibration(study: Study, own_cells: Sequence[Cell] | None = None) -> Study:
    """The study as it will be run. One whose results could not be fitted is refused, before any training."""
    search = study.search
    if not (own_cells or study.cells):
        raise InputError(
            f"{study.name} has no [[cells]] to calibrate on. Add cells that vary model size and steps per stage, "
            "or train its schedules with `run`."
        )
    stages = [cell.stages for cell in own_cells] if own_cells else [of.stages for _, of in study.search_cells()]
    check_design(stages)
    # A budget of time is only sure to cover the first batch.
    if (n_trials := search.most_trials or search.batch) < FEWEST_SCHEDULES:
        raise InputError(f"A fit needs at least {FEWEST_SCHEDULES} trials in each cell, not {n_trials}.")
    if search.family == "static" and any(map(grows, stages)):
        raise InputError("Static rates cannot say which stage wants more dropout. Use `search`, or another family.")
    for name in search.knobs.keys() - formula_knobs().keys() - ({"ramp"} - search.space.searched.keys()):
        raise InputError(f"A formula cannot hold {name} as [search.knobs] has it. Use `search` for it.")
    for name in set(study.fit.knobs or ()) - {"dropout", *search.knobs}:
        raise InputError(f"[fit] names the knob {name}, which [search.knobs] does not. Search it, or leave it out.")
    # A formula has no use for a cell's winner.
    return study.replace(search=search.replace(leaders=search.leaders or 0)) if search.leaves_trials_open else study


def run_calibration(
    study: Study, placement: Placement, own_cells: Sequence[Cell] | None = None, own_holdout: Sequence[Cell] = ()
) -> CalibrationReport:
    study = checked_calibration(study, own_cells)
    if own_cells:
        cells, held_out = own_cells, own_holdout
    else:
        searched = study.search_cells()
        prepared = prepare_cells([*searched, *study.holdout_cells(optional=True)], placement)
        cells, held_out = prepared[: len(searched)], prepared[len(searched) :]
    with open_search_job("calibrate", study, cells, placement, held_out) as job:
        check_destination(job.folder / "formula.json")
        for cell in held_out:
            job.runner.expect(cell, planned_runs(study.holdout, [study.search.first_schedule(cell.stages)]))
        searched_in = search_in(job, study, cells, has_control=False, is_planned=study.search.leaves_trials_open)
        names = [job.runner.register(cell) for cell in cells]
        fit = fit_and_freeze(
            [job.folder], job.folder / "formula.json", only=names, forms=study.fit.forms, knobs=study.fit.knobs
        )
        candidate = Candidate.of_formula(fit.formula)
        holdout = hold_out(job, [candidate], held_out, study, is_command=False) if held_out else None
        cure = "holdout_cells" if own_cells else "--holdout-corpus"
        nothing = f"Nothing was held out, so this command gives no evidence that the formula helps. Use {cure}."
        notes = list(dict.fromkeys([*searched_in.notes, *(holdout.notes if holdout else [nothing])]))
        job.record_notes([*notes, *fit.notes])
    return CalibrationReport(
        formula=fit.formula,
        comparisons=holdout.comparisons if holdout else [],
        cells=holdout.cells if holdout else [],
        pooled=holdout.pooled if holdout else [],
        fit=fit,
        studies=searched_in.studies,
        stages_trained=job.runner.stages_trained,
        stages_reused=job.runner.stages_reused,
        notes=notes,
        output_dir=job.folder,
    )
