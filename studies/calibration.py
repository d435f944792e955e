"""`search` and `calibrate`: a study for every cell, then fit, freeze and hold out."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.formula import Formula
from dropout_decay.schedules.frozen import load_formula
from dropout_decay.search.cell import Cell
from dropout_decay.search.design import check_design
from dropout_decay.search.evidence import FEWEST_SCHEDULES
from dropout_decay.search.trials import CellSearch, open_storage
from dropout_decay.studies.freezing import fit_and_freeze
from dropout_decay.studies.holdout import Comparison, HeldOutCell, hold_out, planned_runs
from dropout_decay.studies.job import Job, open_job, prepare_cells
from dropout_decay.studies.placement import Placement
from dropout_decay.studies.study import Study


@dataclass(frozen=True)
class SearchedCell:
    cell: str
    trials: int
    first_loss: float
    """Of the first trial, which is the family's nearest schedule to the published formula."""
    best_loss: float
    best_dropout: list[float]


@dataclass(frozen=True)
class SearchReport:
    studies: list[SearchedCell]
    output_dir: Path


@dataclass(frozen=True)
class CalibrationReport:
    formula: Path
    fitted: Formula
    studies: list[SearchedCell]
    comparisons: list[Comparison]
    cells: list[HeldOutCell]
    notes: list[str]
    output_dir: Path


def _definition(study: Study, cells: Sequence[Cell]) -> dict[str, object]:
    """What the trials in a folder depend on. The budget is not part of it, so it can grow."""
    family = study.search.schedule_family
    search = study.search.model_dump(mode="json", exclude={"trials"}) | {"options": family.model_dump(mode="json")}
    definition = {f"search {key}": value for key, value in search.items()}
    for number, cell in enumerate(cells, 1):
        settings = cell.protocol.model_dump(mode="json") | {
            "corpus fingerprint": cell.corpus.fingerprint,
            "first trial": family.rates(family.clipped_start(cell.protocol.stages), cell.protocol.stages),
        }
        definition |= {f"cell #{number} {key}": value for key, value in settings.items()}
    return definition


def _search(job: Job, study: Study, cells: Sequence[Cell]) -> list[SearchedCell]:
    job.keep_to("search", _definition(study, cells))
    job.record_study("study", study)
    for cell in cells:
        job.runner.progress.expect(cell.protocol, study.search.trials * len(study.search.seeds))
    with open_storage(job.folder) as storage:
        searches = [CellSearch(cell, study.search, job.runner, storage) for cell in cells]
        for search in searches:
            search.run()
        return [
            SearchedCell(
                cell=finished.study_name,
                trials=len(finished.trials),
                first_loss=finished.trials[0].values[0],
                best_loss=finished.best_value,
                best_dropout=finished.best_trial.user_attrs["dropout"],
            )
            for finished in (search.study for search in searches)
        ]


def search_cells(study: Study, placement: Placement) -> SearchReport:
    cells = prepare_cells(study.search_cells(), placement)
    with open_job(placement.folder(study.name, _definition(study, cells)), placement) as job:
        return SearchReport(_search(job, study, cells), job.folder)


def check_calibration(study: Study) -> None:
    """Refuse, before any training, a study whose results could not be fitted."""
    if not study.cells:
        raise InputError(
            f"{study.name} has no [[cells]] to calibrate on. Add cells that vary model size and steps per stage, "
            "or train its schedules with `run`."
        )
    check_design([protocol.stages for _, protocol in study.search_cells()])
    if study.search.trials < FEWEST_SCHEDULES:
        raise InputError(f"A fit needs at least {FEWEST_SCHEDULES} trials in each cell, not {study.search.trials}.")
    if study.search.family == "static" and study.protocol.n_stages > 1:
        raise InputError("Static rates cannot say which stage wants more dropout. Use `search`, or another family.")


def run_calibration(study: Study, placement: Placement) -> CalibrationReport:
    check_calibration(study)
    searched = study.search_cells()
    prepared = prepare_cells([*searched, *study.holdout_cells(optional=True)], placement)
    cells, held_out = prepared[: len(searched)], prepared[len(searched) :]
    with open_job(placement.folder(study.name, _definition(study, cells)), placement) as job:
        for cell in held_out:
            job.runner.progress.expect(cell.protocol, planned_runs(study.holdout))
        studies = _search(job, study, cells)
        fit = fit_and_freeze([job.folder], job.folder / "formula.json", only=[of.cell for of in studies])
        holdout = hold_out(job, load_formula(fit.formula), held_out, study.holdout)
    notes = [*fit.notes, *holdout.notes]
    if not held_out:
        notes.append("Nothing was held out, so there is no evidence yet that this formula helps. Use --holdout-corpus.")
    return CalibrationReport(fit.formula, fit.fitted, studies, holdout.comparisons, holdout.cells, notes, job.folder)
