"""A space's ranges in Optuna's terms, and what the guided samplers have in common as Optuna samplers."""

from collections.abc import Mapping
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial

from dropout_decay.schedules.errors import InputError
from dropout_decay.schedules.family import Range
from dropout_decay.schedules.space import LOG_SCALED


def distributions_of(ranges: Mapping[str, Range]) -> dict[str, BaseDistribution]:
    return {name: FloatDistribution(*bounds, log=name in LOG_SCALED) for name, bounds in ranges.items()}


class RangesSampler(BaseSampler):
    """Proposes the parameters in `ranges` together, and leaves any others to TPE."""

    def __init__(self, ranges: Mapping[str, Range], seed: int) -> None:
        self._ranges, self._seed, self._others = ranges, seed, TPESampler(seed=seed)

    def _asked_trials(self, study: Study) -> list[FrozenTrial]:
        return [trial for trial in study.get_trials(deepcopy=False) if self._ranges.keys() <= trial.params.keys()]

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        if study.directions != [StudyDirection.MINIMIZE]:
            raise InputError('The guided sampler minimises one loss. Create the study with direction="minimize".')
        return distributions_of(self._ranges)

    def sample_independent(
        self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._others.sample_independent(study, trial, param_name, param_distribution)
