"""`search`: a study for each cell or one for all, and for a joint search its equally tuned static control."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dropout_decay.schedules.schedule import Stage
from dropout_decay.search.cell import Cell
from dropout_decay.search.guided import neighbour_start
from dropout_decay.search.leaders import Winner, confirming_seeds, name_winner
from dropout_decay.search.settings import SearchSettings
from dropout_decay.search.storage import open_storage
from dropout_decay.search.trials import Search
from dropout_decay.studies.comparison import Comparison, compare, fresh_seeds
from dropout_decay.studies.job import Job, open_job, prepare_cells
from dropout_decay.studies.placement import Placement
from dropout_decay.studies.study import Study


@dataclass(frozen=True)
class SearchedStudy:
    name: str
    trials: int
    first_loss: float
    """Of the first trial, which is the nearest schedule to the starting formula."""
    winner: int
    winner_loss: float
    confirmed_loss: float | None
    params: dict[str, float]
    schedule: dict[str, Any]
    """The winner's in the study's first cell, as a table of `[run.schedules]` takes it."""


@dataclass(frozen=True)
class SearchReport:
    studies: list[SearchedStudy]
    comparisons: list[Comparison]
    """Of a joint search's winner with its static control's."""
    stages_trained: int
    stages_reused: int
    output_dir: Path


def _definition(settings: SearchSettings, cells: Sequence[Cell]) -> dict[str, object]:
    """What the trials in a folder depend on. Budgets are not part of it, so they can grow."""
    search = settings.model_dump(mode="json", exclude={"trials", "minutes", "leaders", "leader_seeds", "start"})
    search["options"] = settings.chosen.model_dump(mode="json")
    definition = {f"search {key}": value for key, value in search.items()}
    for number, cell in enumerate(cells, 1):
        facts = cell.protocol.model_dump(mode="json") | {
            "corpus fingerprint": cell.corpus.fingerprint,
            "starting rates": settings.start_rates(cell.stages),
        }
        definition |= {f"cell #{number} {key}": value for key, value in facts.items()}
    return definition


def planned_runs(study: Study) -> int:
    """For one cell; under a budget of time alone, less its trials."""
    settings = study.search
    per_study = (settings.most_trials or 0) * len(settings.seeds) + settings.n_confirming_runs
    return 2 * (per_study + len(study.holdout.seeds)) if settings.knobs.is_joint else per_study


@contextmanager
def open_search_job(study: Study, cells: Sequence[Cell], placement: Placement) -> Iterator[Job]:
    definition = _definition(study.search, cells)
    with open_job(placement.folder(study.name, definition), placement) as job:
        job.keep_to("search", definition)
        job.record_study("study", study)
        for cell in cells:
            job.runner.progress.expect(cell.protocol, planned_runs(study))
        yield job


def _summary(search: Search, winner: Winner) -> SearchedStudy:
    return SearchedStudy(
        name=search.study.study_name,
        trials=len(search.trials()),
        first_loss=search.trials()[0].values[0],
        winner=winner.trial.number,
        winner_loss=winner.trial.values[0],
        confirmed_loss=winner.confirmed_loss,
        params=winner.trial.params,
        schedule=search.schedule(winner.trial, search.cells[0]).definition(),
    )


def search_in(job: Job, study: Study, cells: Sequence[Cell]) -> SearchReport:
    settings, runner = study.search, job.runner
    groups = [cells] if settings.scope == "shared" else [[cell] for cell in cells]
    seconds = 60 * (settings.minutes or math.inf) / len(groups) / (1 + settings.knobs.is_joint)
    studies, comparisons = [], []
    neighbours: list[tuple[Sequence[Stage], Sequence[float], Sequence[float]]] = []
    with open_storage(job.folder) as storage:
        for group in groups:
            stages, start = group[0].stages, settings.start_rates(group[0].stages)
            centre = neighbour_start(start, stages, neighbours) if settings.sampler == "guided" else start
            search = Search(group, settings, centre, runner, storage)
            search.run(settings.most_trials, seconds)
            studies.append(_summary(search, winner := name_winner(search)))
            neighbours.append((stages, start, studies[-1].schedule["dropout"]))
            if not settings.knobs.is_joint:
                continue

            control = Search(group, settings, start, runner, storage, is_control=True)
            control.expect(len(search.trials()) - (settings.most_trials or 0))
            control.run(len(search.trials()), math.inf)
            studies.append(_summary(control, rival := name_winner(control)))
            _, seeds = fresh_seeds(study.holdout, {*settings.seeds, *confirming_seeds(search)})
            for cell in group:
                rivals = {"tuned_static": control.schedule(rival.trial, cell)}
                comparisons += compare(runner, cell, {"joint": search.schedule(winner.trial, cell)} | rivals, seeds)
    report = SearchReport(studies, comparisons, runner.stages_trained, runner.stages_reused, job.folder)
    job.record_report("search.json", report)
    return report


def search_cells(study: Study, placement: Placement) -> SearchReport:
    cells = prepare_cells(study.search_cells(), placement)
    with open_search_job(study, cells, placement) as job:
        return search_in(job, study, cells)
