"""The default sampler of a joint search and of its control: the guided belief, over every knob at once."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial
from scipy.optimize import least_squares

from dropout_decay.schedules.schedule import Stage
from dropout_decay.schedules.space import LOG_SCALED, Space, on_search_scale
from dropout_decay.search.base_sampler import RangesSampler
from dropout_decay.search.belief import Floats
from dropout_decay.search.history import History
from dropout_decay.search.joint_prior import JointPrior

_N_BOTTOMS = 256
_BOLDNESS = 0.7  # the share of the way from the likeliest bottom to a drawn one
_LEAST_NOVELTY = 0.002  # nats at a depth of one: a smaller step from a known trial would show only luck
_MOST_TRIES = 8
_MOST_DESCENTS = 8
_NUDGE = 1e-3  # of a range, to find a slope: rates are rounded, so the usual tiny step finds none


class JointSampler(RangesSampler):
    """Searches a space from `start_rates` outwards. A proposal depends on the seed and the study's trials alone.

    A `place` is a trial's parameters, each as a share of its range on the scale that it is searched on.
    """

    def __init__(self, space: Space, stages: Sequence[Stage], start_rates: Sequence[float], *, seed: int) -> None:
        super().__init__(space.ranges(stages), seed)
        self._start = space.nearest(start_rates, stages)
        self._prior = JointPrior(space, stages, self._start)
        ends = np.array([[on_search_scale(name, end) for end in bounds] for name, bounds in self._ranges.items()])
        self._lows, self._widths = ends[:, 0], ends[:, 1] - ends[:, 0]

    def _place(self, values: Mapping[str, float]) -> Floats:
        heights = [on_search_scale(name, values[name]) for name in self._ranges] - self._lows
        return np.asarray(heights / np.where(self._widths, self._widths, 1)).clip(0, 1)

    def _values(self, place: Floats) -> dict[str, float]:
        scaled = (self._lows + place * self._widths).tolist()
        return {
            name: bounds.clip(math.exp(value) if name in LOG_SCALED else value)
            for (name, bounds), value in zip(self._ranges.items(), scaled, strict=True)
        }

    def _points(self, places: Floats) -> Floats:
        return self._prior.points(map(self._values, places))

    def _nearest(self, bottom: Floats, origin: Floats) -> Floats:
        """The place in range that is lowest in the bowl with this bottom."""

        def misfit(place: Floats) -> Floats:
            return np.asarray((self._points(place[None])[0] - bottom) @ self._prior.root)

        def slopes(place: Floats) -> Floats:
            nudges = np.where(place < 0.5, _NUDGE, -_NUDGE)
            here, *nudged = self._points(np.vstack([place, place + np.diag(nudges)])) @ self._prior.root
            return np.asarray((nudged - here).T / nudges)

        return np.asarray(least_squares(misfit, origin, slopes, bounds=(0, 1), max_nfev=_MOST_DESCENTS).x)

    def _novelty(self, place: Floats, history: History) -> float:
        """The bowl's rise over the distance to the nearest trial."""
        return float((((history.points - self._points(place[None])) @ self._prior.root) ** 2).sum(1).min())

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, float]:
        if not (trials := self._asked_trials(study)):
            return self._start
        history = History(trials, self._prior.points(other.params for other in trials), self._prior)
        (leader,) = history.leaders(1, self._ranges)
        rng = np.random.default_rng(self._seed)
        drawn = rng.permutation(history.finished_belief.draw_bottoms(_N_BOTTOMS, rng))
        likeliest = drawn.mean(0)
        # Expected improvement would spend a short study in the corners, where a wide bowl is least known.
        bottoms = [likeliest, *(likeliest + _BOLDNESS * (drawn[:_MOST_TRIES] - likeliest))]
        places = []
        for bottom in bottoms[history.has_batch_mates :]:
            places.append(self._nearest(bottom, self._place(leader)))
            if self._novelty(places[-1], history) > _LEAST_NOVELTY:
                break
        return self._values(max(places, key=lambda place: self._novelty(place, history)))
