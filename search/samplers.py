"""The sampler for each trial."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from optuna import Study, samplers
from optuna.trial import FrozenTrial

from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.family import Range
from dropout_decay.schedules.files import content_hash
from dropout_decay.schedules.schedule import Stage
from dropout_decay.schedules.space import Space
from dropout_decay.search.guided import GuidedSampler
from dropout_decay.search.joint import JointSampler
from dropout_decay.search.settings import SearchSettings

LARGEST_GRID = 100_000


class _Grid(samplers.GridSampler):
    def after_trial(self, *args: object, **kwargs: object) -> None:
        """Optuna's would stop the study once the grid is used up, which raises under ask and tell."""


class _Sobol(samplers.QMCSampler):
    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: dict[str, Any]) -> dict[str, Any]:
        self._place = max(0, trial.number - 1)  # the first trial is the start
        return super().sample_relative(study, trial, search_space)

    def _find_sample_id(self, *args: object, **kwargs: object) -> int:
        """Optuna counts the draws in the storage, so a trial that is interrupted would skip a point."""
        return self._place


def grid_of(ranges: Mapping[str, Range], n_points: int) -> dict[str, list[float]]:
    grid = {name: np.unique(np.linspace(*bounds, n_points)).tolist() for name, bounds in ranges.items()}
    if (size := math.prod(map(len, grid.values()))) > LARGEST_GRID:
        raise InputError(f"The grid has {size:,} points, over {LARGEST_GRID:,}. Lower grid_points, or change sampler.")
    return grid


@dataclass(frozen=True)
class Samplers:
    """A new sampler for each trial: a single seeded one would repeat its first trials after a resume."""

    settings: SearchSettings
    space: Space
    stages: Sequence[Stage]
    centre: Sequence[float]
    study_key: str

    def _seed(self, *purpose: int) -> int:
        return int(content_hash([self.settings.seed, self.study_key, *purpose])[:8], 16)

    def for_trial(self, number: int) -> samplers.BaseSampler:
        settings, ranges, seed = self.settings, self.space.ranges(self.stages), self._seed(number)
        match settings.sampler:
            # The guided belief is about one cell's loss, so a shared search is left to Optuna's GP.
            case "guided" if settings.scope == "cell":
                if ranges == self.space.family.ranges(self.stages):
                    return GuidedSampler(self.space.family, self.stages, self.centre, seed=seed)
                return JointSampler(self.space, self.stages, self.centre, seed=seed)
            case "guided" | "gp":
                return samplers.GPSampler(seed=seed, n_startup_trials=settings.batch)
            case "tpe":
                return samplers.TPESampler(seed=seed, n_startup_trials=settings.batch, multivariate=True)
            case "cmaes":
                return samplers.CmaEsSampler(seed=seed, warn_independent_sampling=False)
            case "qmc":
                # This and the grid need one order throughout.
                fallback = samplers.RandomSampler(seed=seed)
                return _Sobol(
                    seed=self._seed(), scramble=True, independent_sampler=fallback, warn_independent_sampling=False
                )
            case "grid":
                return _Grid(grid_of(ranges, settings.grid_points), seed=self._seed())
            case "random":
                return samplers.RandomSampler(seed=seed)
