"""A folder's searches, rebuilt from its runs: Optuna's storage may be on another machine."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean

from dropout_decay.studies.report.series import CellRuns, Series
from dropout_decay.studies.report.summaries import StoredStudy

_TRIAL_NAME = re.compile(r"trial_(\d+)")


@dataclass(frozen=True)
class Trial:
    number: int
    by_cell: dict[CellRuns, Series]
    loss: float

    @property
    def dropout(self) -> tuple[float, ...]:
        """In the study's first cell."""
        return next(iter(self.by_cell.values())).schedule.dropout


@dataclass(frozen=True)
class SearchedCells:
    """One Optuna study."""

    name: str
    cells: list[CellRuns]
    is_control: bool
    trials: list[Trial]
    """Those that ran to the end on every seed, in order."""
    stored: StoredStudy | None
    """None until the search has finished and named its winner."""

    @property
    def leaders(self) -> list[Trial]:
        """The winner, who need not have the least loss, and then the rest by loss."""
        winner = self.stored.winner if self.stored else None
        return sorted(self.trials, key=lambda trial: (trial.number != winner, trial.loss))

    def compute_spent(self) -> list[float]:
        """After each trial, in runs. A beginning that trials share counts once, as the stage cache trains it once."""
        begun: set[object] = set()
        costs = [0.0] * len(self.trials)
        for index, trial in enumerate(self.trials):
            for cell, series in trial.by_cell.items():
                schedule, tokens = series.schedule, [0, *(stage.sampled_tokens for stage in cell.stages)]
                knobs = schedule.ramp, schedule.sites, schedule.lr, schedule.warmup, schedule.cooldown
                for stop in range(1, len(tokens)):
                    beginning = cell, knobs, schedule.dropout[:stop], (schedule.weight_decay or ())[:stop]
                    if beginning not in begun:
                        begun.add(beginning)
                        costs[index] += len(series.runs) * (tokens[stop] - tokens[stop - 1]) / tokens[-1]
        return list(accumulate(costs))


def _trials(cells: Sequence[CellRuns], role: str, seeds: set[int]) -> Iterator[Trial]:
    found: dict[int, dict[CellRuns, Series]] = {}
    for cell in cells:
        for series in cell.with_role(role):
            # A control's leaders run again under the same role, on other seeds.
            if (name := _TRIAL_NAME.fullmatch(series.schedule.name)) and seeds <= series.runs.keys():
                found.setdefault(int(name[1]), {})[cell] = series.on(seeds)
    for number, by_cell in sorted(found.items()):
        if len(by_cell) == len(cells):
            yield Trial(number, by_cell, fmean(series.loss for series in by_cell.values()))


def _describes(stored: StoredStudy, trials: Sequence[Trial]) -> bool:
    """A summary of fewer trials is from before the search went on."""
    return len(trials) <= stored.trials and any(
        trial.number == stored.winner and math.isclose(trial.loss, stored.winner_loss) for trial in trials
    )


def find_searches(cells: Sequence[CellRuns], is_shared: bool, stored: Sequence[StoredStudy]) -> list[SearchedCells]:
    searched = [cell for cell in cells if cell.with_role("search")]
    searches = []
    for group in [searched] if is_shared and searched else [[cell] for cell in searched]:
        name = group[0].name if len(group) == 1 else f"all {len(group)} cells"
        seeds = {seed for cell in group for series in cell.with_role("search") for seed in series.runs}
        for role, suffix in (("search", ""), ("control", ", static control")):
            if trials := list(_trials(group, role, seeds)):
                summary = next((of for of in stored if _describes(of, trials)), None)
                searches.append(SearchedCells(name + suffix, group, role == "control", trials, summary))
    return searches
