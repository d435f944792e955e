"""The sampler for each trial."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from optuna import Study, create_study, samplers
from optuna.distributions import BaseDistribution

from dropout_decay.base.errors import InputError
from dropout_decay.base.files import content_hash
from dropout_decay.schedules.families.family import Range
from dropout_decay.schedules.schedule import Schedule, Stage
from dropout_decay.schedules.space import Space
from dropout_decay.search.samplers.base import distributions_of
from dropout_decay.search.samplers.guided import GuidedSampler
from dropout_decay.search.samplers.joint import JointSampler
from dropout_decay.search.settings import SearchSettings

LARGEST_GRID = 100_000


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
    centre: Schedule
    study_key: str
    for_a_fit: bool = False

    def seed(self, *purpose: int) -> int:
        return int(content_hash([self.settings.seed, self.study_key, *purpose])[:8], 16)

    @cached_property
    def distributions(self) -> dict[str, BaseDistribution]:
        return distributions_of(self.space.ranges(self.stages))

    @cached_property
    def _grid(self) -> dict[str, list[float]]:
        return grid_of(self.space.ranges(self.stages), self.settings.grid_points)

    @property
    def n_points(self) -> float:
        """That the sampler can propose."""
        return math.prod(map(len, self._grid.values())) if self.settings.sampler == "grid" else math.inf

    @cached_property
    def _sequence(self) -> Study:
        """A grid and a Sobol sequence take no notice of losses, so a study of their own can list them in order."""
        if self.settings.sampler == "grid":
            return create_study(sampler=samplers.GridSampler(self._grid, seed=self.seed()))
        study = create_study(
            sampler=samplers.QMCSampler(seed=self.seed(), scramble=True, warn_independent_sampling=False)
        )
        study.tell(study.ask(self.distributions), 0)  # the sampler learns the ranges from it, and the start replaces it
        return study

    def fixed_values(self, number: int) -> dict[str, float] | None:
        if self.settings.sampler not in ("grid", "qmc"):
            return None
        while len(listed := self._sequence.get_trials(deepcopy=False)) <= number:
            self._sequence.ask(self.distributions)
        return listed[number].params

    def for_trial(self, number: int) -> samplers.BaseSampler:
        settings, ranges, seed = self.settings, self.space.ranges(self.stages), self.seed(number)
        match settings.sampler:
            # The guided belief is about one cell's loss, so a shared search is left to Optuna's GP.
            case "guided" if settings.scope == "cell":
                if ranges == self.space.family.ranges(self.stages):
                    family, rates = self.space.family, self.centre.dropout
                    return GuidedSampler(family, self.stages, rates, seed=seed, for_a_fit=self.for_a_fit)
                return JointSampler(self.space, self.stages, self.centre, seed=seed)
            case "guided" | "gp":
                return samplers.GPSampler(seed=seed, n_startup_trials=settings.batch)
            case "tpe":
                return samplers.TPESampler(seed=seed, n_startup_trials=settings.batch, multivariate=True)
            case "cmaes":
                return samplers.CmaEsSampler(seed=seed, warn_independent_sampling=False)
        return samplers.RandomSampler(seed=seed)
