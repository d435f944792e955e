"""`search`: a study for each cell or one for all, and for a joint search its equally tuned static control."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from optuna.trial import FrozenTrial

from dropout_decay.search.runs.cell import Cell
from dropout_decay.search.runs.rows import ClaimRow, Comparison
from dropout_decay.search.runs.runner import Program, side_by_side
from dropout_decay.search.samplers.guided import neighbour_start
from dropout_decay.search.settings import SearchSettings
from dropout_decay.search.trials.search import Search
from dropout_decay.search.trials.storage import open_storage
from dropout_decay.studies.claims.comparison import compare, fresh_seeds
from dropout_decay.studies.config.placement import Placement
from dropout_decay.studies.config.study import Study
from dropout_decay.studies.displayable import Displayable
from dropout_decay.studies.job.folder import Job, open_job, prepare_cells

_NOISE_OF_THE_SEARCH = (
    "An interval compares the two winners, and leaves out the randomness of the searches that found them, which can "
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
    definition = {f"search {key}": value for key, value in settings.definition().items()}
    for number, cell in enumerate(cells, 1):
        facts = cell.definition() | {"starting rates": settings.start_rates(cell.stages)}
        definition |= {f"cell #{number} {key}": value for key, value in facts.items()}
    return definition


def planned_runs(study: Study) -> int:
    """For one cell; under a budget of time alone, less its trials."""
    settings = study.search
    per_study = (settings.most_trials or 0) * len(settings.seeds) + settings.n_confirming_runs
    return 2 * (per_study + len(study.holdout.seeds)) if settings.space.is_joint else per_study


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


def _summary(search: Search, winner: FrozenTrial) -> SearchedStudy:
    return SearchedStudy(
        name=search.name,
        trials=len(search.trials),
        first_loss=search.trials[0].values[0],
        winner=winner.number,
        winner_loss=winner.values[0],
        confirmed_loss=search.row.confirmed_loss,
        params=winner.params,
        schedule=search.schedule(winner, search.cells[0]).definition(),
    )


def _learn_from_neighbours(searches: Sequence[Search]) -> None:
    """From their first batches alone, which all have at the same point, however long any of them goes on."""
    found = {of: (of.stages, of.start, of.ranked(of.settings.batch)[0].user_attrs["dropout"]) for of in searches}
    for search in searches:
        if neighbours := [of for other, of in found.items() if other is not search]:
            search.move_centre(neighbour_start(search.start, search.stages, neighbours))


def _against_control(
    search: Search, winner: FrozenTrial, control: Search, study: Study, notes: list[str]
) -> Program[tuple[SearchedStudy, list[ClaimRow]]]:
    """Tune the static control for as many trials as the joint search had, and compare their winners."""
    if study.search.most_trials:
        control.expect(len(search.trials) - study.search.most_trials)
    yield from control.run(len(search.trials), math.inf)
    rival = yield from control.name_winner()
    notes += [
        f"{control.name}: its best {name} is at an end of its range ({end:g}), so a better control may lie beyond, "
        "and the gain over it may be overstated. Widen the range."
        for name, end in control.space.at_edges(rival.params, control.stages)
    ]
    _, seeds = fresh_seeds(study.holdout, {*study.search.seeds, *search.confirming_seeds})
    claims = yield from side_by_side(
        compare(cell, {"joint": search.schedule(winner, cell), "tuned_static": control.schedule(rival, cell)}, seeds)
        for cell in search.cells
    )
    return _summary(control, rival), claims


def search_in(job: Job, study: Study, cells: Sequence[Cell]) -> SearchReport:
    """The searches advance together, a batch at a time, so their trials do not depend on how many train at once."""
    settings, runner, is_joint = study.search, job.runner, study.search.space.is_joint
    distinct = list({cell.key: cell for cell in cells}.values())
    groups = [distinct] if settings.scope == "shared" else [[cell] for cell in distinct]
    seconds = 60 * (settings.minutes or math.inf) / (1 + is_joint)
    notes: list[str] = []
    with open_storage(job.folder, job.server, job.study_prefix) as storage:
        searches = [Search(group, settings, runner, storage) for group in groups]
        first_batch = min(settings.batch, settings.most_trials or settings.batch)
        runner.run(side_by_side(of.run(first_batch, seconds) for of in searches))
        if settings.sampler == "guided":
            _learn_from_neighbours(searches)
        runner.run(side_by_side(of.run(settings.most_trials, seconds) for of in searches))
        winners = list(zip(searches, runner.run(side_by_side(of.name_winner() for of in searches)), strict=True))
        rivals = [Search(search.cells, settings, runner, storage, is_control=True) for search in searches if is_joint]
        contests = (_against_control(*won, rival, study, notes) for won, rival in zip(winners, rivals, strict=False))
        controls = runner.run(side_by_side(contests))
    summaries = zip_longest((_summary(*pair) for pair in winners), (control for control, _ in controls))
    studies, claims = [of for pair in summaries for of in pair if of], [of for _, some in controls for of in some]
    notes += [_NOISE_OF_THE_SEARCH] * is_joint
    runner.ledger.add_claims(claims, notes)
    comparisons = [of for claim in claims for of in claim.comparisons]
    report = SearchReport(studies, comparisons, runner.stages_trained, runner.stages_reused, job.folder, notes)
    job.record_report("search.json", report)
    return report


def search_cells(study: Study, placement: Placement, own_cells: Sequence[Cell] | None = None) -> SearchReport:
    cells = own_cells or prepare_cells(study.search_cells(), placement)
    with open_search_job("search", study, cells, placement) as job:
        return search_in(job, study, cells)
