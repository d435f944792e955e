"""`search`: a study for each cell or one for all, and for a joint search its equally tuned static control."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import optuna
from optuna.trial import FrozenTrial

from dropout_decay.schedules.formula.frozen import Provenance
from dropout_decay.search.runs.cell import Cell
from dropout_decay.search.runs.rows import ClaimRow, Comparison
from dropout_decay.search.runs.runner import Runner, side_by_side
from dropout_decay.search.samplers.belief import is_astray
from dropout_decay.search.samplers.guided import neighbour_start
from dropout_decay.search.settings import USUAL_PLANNED_TRIALS, SearchSettings
from dropout_decay.search.trials.planning import search_together
from dropout_decay.search.trials.search import Search
from dropout_decay.search.trials.storage import open_storage
from dropout_decay.studies.claims.candidates import winners_key
from dropout_decay.studies.claims.comparison import Contest, compare
from dropout_decay.studies.claims.seeds import choose_seeds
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

    @property
    def study(self) -> optuna.Study:
        """In memory. It is no field, since JSON cannot hold it."""
        study: optuna.Study = vars(self)["study"]
        return study


class HasStudies:
    studies: list[SearchedStudy]

    @property
    def study(self) -> optuna.Study:
        """The first search's."""
        return self.studies[0].study


@dataclass(frozen=True)
class SearchReport(Displayable, HasStudies):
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
        facts = cell.definition() | settings.start_facts(cell.stages)
        definition |= {f"cell #{number} {key}": value for key, value in facts.items()}
    return definition


def planned_runs(study: Study, command: str) -> int:
    """For one cell; under a budget of time alone, less its trials."""
    settings = study.search
    n_trials = USUAL_PLANNED_TRIALS if command == "calibrate" and settings.leaves_trials_open else settings.most_trials
    per_study = (n_trials or 0) * len(settings.seeds) + settings.n_confirming_runs
    return 2 * (per_study + study.holdout.looks[0]) if settings.space.is_joint and command == "search" else per_study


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
            job.runner.expect(cell, planned_runs(study, command))
        n_at_once = len(cells) * study.search.batch * len(study.search.seeds)
        if placement.n_workers > n_at_once:
            job.runner.progress.notify(
                f"The search has {n_at_once} runs at a time for {placement.n_workers} workers. Raise --batch."
            )
        yield job


def _summary(search: Search, winner: FrozenTrial) -> SearchedStudy:
    summary = SearchedStudy(
        name=search.name,
        trials=len(search.trials),
        first_loss=search.trials[0].values[0],
        winner=winner.number,
        winner_loss=winner.values[0],
        confirmed_loss=search.row.confirmed_loss,
        params=winner.params,
        schedule=search.schedule(winner, search.cells[0]).definition(),
    )
    vars(summary)["study"] = search.study
    return summary


def _learn_from_neighbours(searches: Sequence[Search]) -> None:
    """From their first batches alone, which all have at the same point, however long any of them goes on."""
    found = {}
    for of in searches:
        first, best = (of.schedule(at, of.cells[0]) for at in (of.trials[0], of.ranked(of.settings.batch)[0]))
        found[of] = of.stages, first if of.space.is_joint else of.start, best
    for search, (stages, start, _) in found.items():
        if neighbours := [of for other, of in found.items() if other is not search]:
            search.move_centre(neighbour_start(start, stages, neighbours))


def _remarks(search: Search, winner: FrozenTrial) -> list[str]:
    cost = "the gain over it may be overstated" if search.row.is_control else "what is fitted to it may fall short"
    ends = [f"{name} ({end:g})" for name, end in search.space.at_edges(winner.params, search.stages)]
    return [f"{search.name}: its best {', '.join(ends)} is at an end of its range, so {cost}. Widen the range."] * bool(
        ends
    )


def _name_winners(searches: Sequence[Search], runner: Runner, notes: list[str]) -> list[FrozenTrial]:
    winners = runner.run(side_by_side(of.name_winner() for of in searches))
    for search, winner in zip(searches, winners, strict=True):
        runner.ledger.add(replace(search.row, notes=(remarks := _remarks(search, winner))), overwrite=True)
        ranked = search.ranked()
        astray = compress(ranked, is_astray(np.array([trial.values[0] for trial in ranked])))
        notes += remarks + [
            f"{search.name}: trial {of.number} ended at {of.values[0]:.3f}, far above the others, and was discounted."
            for of in astray
            if search.settings.sampler == "guided"
        ]
    return winners


def _against_controls(
    job: Job, study: Study, searches: Sequence[Search], winners: Sequence[FrozenTrial], notes: list[str]
) -> tuple[list[SearchedStudy], list[ClaimRow]]:
    """Tune each static control for as many trials as its joint search had, and compare their winners."""
    runner, settings = job.runner, study.search
    controls = [search.static_control() for search in searches]
    for search, control in zip(searches, controls, strict=True):
        control.expect(len(search.trials) - (settings.most_trials or len(search.trials)))
    runner.run(side_by_side(of.run(len(own.trials), math.inf) for own, of in zip(searches, controls, strict=True)))
    rivals = _name_winners(controls, runner, notes)
    pairs = {
        cell: (
            replace(search.schedule(won, cell), name="joint"),
            replace(of.schedule(rival, cell), name="tuned_static"),
        )
        for search, won, of, rival in zip(searches, winners, controls, rivals, strict=True)
        for cell in search.cells
    }
    key = winners_key(own for own, _ in pairs.values())
    seeds = choose_seeds(runner.ledger, {key: Provenance()}, list(pairs), study.holdout, job.cache_dir)
    notes += [*seeds.notes, _NOISE_OF_THE_SEARCH]
    contests = (compare(runner, cell, [Contest(key, own, [rival])], seeds) for cell, (own, rival) in pairs.items())
    runner.ledger.add(*(claims := [replace(claim, notes=notes) for (claim,) in runner.run(side_by_side(contests))]))
    return list(map(_summary, controls, rivals, strict=True)), claims


def _search_each(searches: Sequence[Search], settings: SearchSettings, runner: Runner, seconds: float) -> None:
    first_batch = min(settings.batch, settings.most_trials or settings.batch)
    runner.run(side_by_side(of.run(first_batch, seconds) for of in searches))
    if settings.sampler == "guided":
        _learn_from_neighbours(searches)
    runner.run(side_by_side(of.run(settings.most_trials, seconds) for of in searches))


def search_in(
    job: Job, study: Study, cells: Sequence[Cell], *, has_control: bool = True, is_planned: bool = False
) -> SearchReport:
    """The searches advance together, a batch at a time, so their trials do not depend on how many train at once."""
    settings, runner, is_joint = study.search, job.runner, has_control and study.search.space.is_joint
    distinct = list({cell.key: cell for cell in cells}.values())
    groups = [distinct] if settings.scope == "shared" else [[cell] for cell in distinct]
    seconds = 60 * (settings.minutes or math.inf) / (1 + is_joint)
    notes: list[str] = []
    with open_storage(job.folder, job.server, job.study_prefix) as storage:
        searches = [Search(group, settings, runner, storage, for_a_fit=len(groups) > 1) for group in groups]
        if is_planned:
            regret = runner.run(search_together(searches))
            n_trials = sum(len(of.trials) for of in searches)
            runner.progress.notify(f"The search ended after {n_trials} trials, at a predicted regret of {regret:.4f}.")
        else:
            _search_each(searches, settings, runner, seconds)
        winners = _name_winners(searches, runner, notes)
        controls, claims = _against_controls(job, study, searches, winners, notes) if is_joint else ([], [])
    studies = [of for pair in zip_longest(map(_summary, searches, winners, strict=True), controls) for of in pair if of]
    job.record_notes(notes)
    comparisons = [of for claim in claims for of in claim.comparisons]
    report = SearchReport(studies, comparisons, runner.stages_trained, runner.stages_reused, job.folder, notes)
    job.record_report("search.json", report)
    return report


def search_cells(study: Study, placement: Placement, own_cells: Sequence[Cell] | None = None) -> SearchReport:
    cells = own_cells or prepare_cells(study.search_cells(), placement)
    with open_search_job("search", study, cells, placement) as job:
        return search_in(job, study, cells)
