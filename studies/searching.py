"""`search`: a study for each cell or one for all, and for a joint search its equally tuned static control."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from dropout_decay.schedules.code_fingerprint import code_fingerprint
from dropout_decay.schedules.families import OWN_FAMILIES
from dropout_decay.schedules.schedule import Stage
from dropout_decay.search.cell import Cell
from dropout_decay.search.guided import neighbour_start
from dropout_decay.search.leaders import Winner, confirming_seeds, name_winner
from dropout_decay.search.settings import SearchSettings
from dropout_decay.search.storage import open_storage
from dropout_decay.search.trials import Search
from dropout_decay.studies.comparison import Comparison, compare, fresh_seeds
from dropout_decay.studies.displayable import Displayable
from dropout_decay.studies.job import Job, open_job, prepare_cells
from dropout_decay.studies.placement import Placement
from dropout_decay.studies.study import Study

_LUCK_OF_THE_SEARCH = (
    "An interval compares the two winners, and leaves out the luck of the searches that found them, which can "
    "reverse the verdict. Repeat the search with other study seeds before concluding that scheduling helps or hurts."
)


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
class SearchReport(Displayable):
    studies: list[SearchedStudy]
    comparisons: list[Comparison]
    """Of a joint search's winner with its static control's."""
    stages_trained: int
    stages_reused: int
    output_dir: Path
    notes: list[str]


def _definition(settings: SearchSettings, cells: Sequence[Cell]) -> dict[str, object]:
    """What the trials in a folder depend on. Budgets are not part of it, so they can grow."""
    search = settings.model_dump(mode="json", exclude={"trials", "minutes", "leaders", "leader_seeds", "start"})
    search["options"] = settings.chosen.model_dump(mode="json")
    if type(settings.chosen) in OWN_FAMILIES.values():
        search["family's code"] = code_fingerprint(type(settings.chosen))
    definition = {f"search {key}": value for key, value in search.items()}
    for number, cell in enumerate(cells, 1):
        facts = cell.definition() | {"starting rates": settings.start_rates(cell.stages)}
        definition |= {f"cell #{number} {key}": value for key, value in facts.items()}
    return definition


def planned_runs(study: Study) -> int:
    """For one cell; under a budget of time alone, less its trials."""
    settings = study.search
    per_study = (settings.most_trials or 0) * len(settings.seeds) + settings.n_confirming_runs
    return 2 * (per_study + len(study.holdout.seeds)) if settings.knobs.is_joint else per_study


@contextmanager
def open_search_job(
    command: str, study: Study, cells: Sequence[Cell], placement: Placement, held_out: Sequence[Cell] = ()
) -> Iterator[Job]:
    for cell in cells:
        study.search.space.check(cell.stages)
    definition = _definition(study.search, cells)
    with open_job(placement.folder(study.name, definition), placement, [*cells, *held_out], definition) as job:
        job.record_command([command], "study", study)
        for cell in cells:
            job.runner.expect(cell, planned_runs(study))
        n_at_once = len(cells) * study.search.batch * len(study.search.seeds)
        if placement.n_workers > n_at_once:
            job.runner.progress.notify(
                f"The search has {n_at_once} runs at a time for {placement.n_workers} workers. Raise --batch."
            )
        yield job


def _summary(search: Search, winner: Winner) -> SearchedStudy:
    return SearchedStudy(
        name=search.name,
        trials=len(search.trials()),
        first_loss=search.trials()[0].values[0],
        winner=winner.trial.number,
        winner_loss=winner.trial.values[0],
        confirmed_loss=winner.confirmed_loss,
        params=winner.trial.params,
        schedule=search.schedule(winner.trial, search.cells[0]).definition(),
    )


class _Outcome(NamedTuple):
    studies: list[SearchedStudy]
    comparisons: list[Comparison]
    notes: list[str]


def _against_control(search: Search, winner: Winner, control: Search, study: Study) -> _Outcome:
    """Tune the static control for as many trials as the joint search had, and compare their winners."""
    settings, runner, n_trials = study.search, search.runner, len(search.trials())
    control.expect(n_trials - (settings.most_trials or 0))
    control.run(n_trials, math.inf)
    rival = name_winner(control)
    _, seeds = fresh_seeds(study.holdout, {*settings.seeds, *confirming_seeds(search)})

    def compare_in(cell: Cell) -> list[Comparison]:
        schedules = {"joint": search.schedule(winner.trial, cell), "tuned_static": control.schedule(rival.trial, cell)}
        return compare(runner, cell, schedules, seeds)

    notes = [
        f"{control.name}: its best {name} is at an end of its range ({end:g}), so a better control may lie beyond, "
        "and the gain over it may be overstated. Widen the range."
        for name, end in control.space.at_edges(rival.trial.params, control.stages)
    ]
    comparisons = list(chain(*runner.trainer.for_each(compare_in, search.cells)))
    return _Outcome([_summary(search, winner), _summary(control, rival)], comparisons, notes)


def search_in(job: Job, study: Study, cells: Sequence[Cell]) -> SearchReport:
    settings, runner = study.search, job.runner
    groups = [cells] if settings.scope == "shared" else [[cell] for cell in cells]
    # Side by side, each study has the whole time, and none can wait to learn from its neighbours.
    in_turn = not runner.trainer.works_side_by_side
    seconds = 60 * (settings.minutes or math.inf) / (len(groups) if in_turn else 1) / (1 + settings.knobs.is_joint)
    neighbours: list[tuple[Sequence[Stage], Sequence[float], Sequence[float]]] = []

    def search_group(group: Sequence[Cell]) -> _Outcome:
        stages, start = group[0].stages, settings.start_rates(group[0].stages)
        centre = (
            neighbour_start(start, stages, neighbours if in_turn else []) if settings.sampler == "guided" else start
        )
        search = Search(group, settings, centre, runner, storage, name_prefix=job.study_prefix)
        search.run(settings.most_trials, seconds)
        searched = _summary(search, winner := name_winner(search))
        neighbours.append((stages, start, searched.schedule["dropout"]))
        if not settings.knobs.is_joint:
            return _Outcome([searched], [], [])
        control = Search(group, settings, start, runner, storage, name_prefix=job.study_prefix, is_control=True)
        return _against_control(search, winner, control, study)

    with open_storage(job.folder, job.server) as storage:
        outcomes = runner.trainer.for_each(search_group, groups)
    studies, comparisons, notes = (list(chain(*parts)) for parts in zip(*outcomes, strict=True))
    if comparisons:
        notes.append(_LUCK_OF_THE_SEARCH)
    report = SearchReport(studies, comparisons, runner.stages_trained, runner.stages_reused, job.folder, notes)
    job.record_report("search.json", report)
    return report


def search_cells(study: Study, placement: Placement, own_cells: Sequence[Cell] | None = None) -> SearchReport:
    cells = own_cells or prepare_cells(study.search_cells(), placement)
    with open_search_job("search", study, cells, placement) as job:
        return search_in(job, study, cells)
