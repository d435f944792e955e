"""What the guided samplers have in common: their ranges in Optuna's terms, and the trials so far."""

from collections.abc import Collection, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, FloatDistribution
from optuna.samplers import BaseSampler, TPESampler
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState
from scipy.spatial.distance import cdist

from dropout_decay.base.errors import InputError
from dropout_decay.schedules.families.family import Range
from dropout_decay.schedules.space import is_log_scaled
from dropout_decay.search.samplers.belief import Belief, Floats, Prior, is_astray, shared_stages


def distributions_of(ranges: Mapping[str, Range]) -> dict[str, BaseDistribution]:
    return {name: FloatDistribution(*bounds, log=is_log_scaled(name)) for name, bounds in ranges.items()}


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


# A regression needs every stage to vary, so after the opening no first rate may hold more than this share.
_OPENING, _LARGEST_SHARE = 8, 2 / 3
_HAIR = 0.004  # a schedule this near another in every stage shows noise, not the surface


class History:
    """`points` are the trials' schedules, in the prior's coordinates."""

    def __init__(self, trials: Sequence[FrozenTrial], points: Floats, prior: Prior) -> None:
        def among(*states: TrialState) -> list[int]:
            return [index for index, trial in enumerate(trials) if trial.state in states]

        self._trials = trials
        self.points, self._seen = points, set(map(tuple, points.tolist()))
        self.trained = points[among(TrialState.COMPLETE, TrialState.RUNNING)]
        self.has_batch_mates = bool(among(TrialState.RUNNING))
        finished = among(TrialState.COMPLETE)
        losses = np.array([trials[index].value for index in finished], dtype=float)
        # A pruned trial's value is an early loss, and those mislead: it is known only to have been tried.
        unfinished = among(TrialState.RUNNING, TrialState.PRUNED, TrialState.FAIL)
        if (astray := is_astray(losses)).any() and prior.blames_the_knobs:
            losses[astray] = np.inf
        elif astray.any():
            unfinished += compress(finished, astray)
            finished, losses = list(compress(finished, ~astray)), losses[~astray]
        self.belief = Belief(prior, points[finished], losses, points[unfinished])
        self.finished_belief = Belief(prior, points[finished], losses, points[:0])

    def leaders(self, count: int, names: Collection[str]) -> list[dict[str, float]]:
        """The parameters of the trials that are believed best, pending ones among them."""
        found = (self._trials[int((self.points == point).all(1).argmax())] for point in self.belief.leaders(count))
        return [{name: trial.params[name] for name in names} for trial in found]

    def n_cached(self, points: Floats) -> Floats:
        return np.asarray(shared_stages(points, self.trained).max(1, initial=0))

    def ranked(self, points: Floats) -> list[int]:
        """The indices of the schedules that are new, best first and each once."""
        places = {row: index for index, row in enumerate(map(tuple, points.tolist())) if row not in self._seen}
        indices = np.array(list(places.values()), dtype=int)
        new = points[indices]
        scores = self.belief.log_improvement(new) - np.log(new.shape[1] - self.n_cached(new))
        n_alike, n_trained = (new[:, :1] == self.trained[:, 0]).sum(1), len(self.trained)
        is_crowded = (n_trained >= _OPENING) & (n_alike > _LARGEST_SHARE * n_trained)
        is_near_copy = (cdist(new, self.points, "chebyshev") < _HAIR).any(1)
        return list(indices[np.lexsort((-scores, is_crowded, is_near_copy))])
