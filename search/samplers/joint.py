"""The default sampler of a joint search and of its control: the guided belief, over every knob at once."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import product

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial
from scipy.linalg import block_diag
from scipy.optimize import least_squares

from dropout_decay.schedules.schedule import Schedule, Stage
from dropout_decay.schedules.space import Space, is_log_scaled, on_search_scale, searchable_knobs
from dropout_decay.search.samplers.base import History, RangesSampler
from dropout_decay.search.samplers.belief import Floats, Prior, positions

# Weight decay stands in for dropout, and a higher learning rate makes the same decay act faster.
_DECAY_WITH_RATES, _DECAY_WITH_LR = 0.35, 0.45
# Standard deviations of the optimum about the start: of dropout's level and tilt, of those of another knob by stage,
# and of any other knob as a share of its range. docs/sampler.md says how they were chosen.
_RATE_SDS, _BY_STAGE_SDS, _SHARE_OF_RANGE = (0.08, 0.08), (0.25, 0.15), 0.2
_LEAST_LOG_SD = 0.2  # or a narrow range would keep the search from its ends
# A short search learns only a few directions, so single stages and minor knobs are freed by degrees.
_MAIN_KNOBS = ("lr", "weight_decay")
TRIALS_TO_FREE, _FREEDOM_AT_FIRST = 32, 0.4
_STAGE_SD, _STAGE_SD_OF_OTHERS = 0.06, 0.15


class JointPrior(Prior):
    """Its coordinates are the stages' rates, the stages of each other knob that has them, and then the other knobs."""

    roughness, blames_the_knobs = 2.5, True

    def __init__(self, space: Space, stages: Sequence[Stage], start: Mapping[str, float], n_trials: int = 0) -> None:
        super().__init__(space.schedule("start", start, stages).dropout)
        self._space, self._stages, table, n_stages = space, stages, searchable_knobs(), len(stages)
        self._staged = {name: table[name] for name in (*space.by_stage, *space.searched) if table[name].by_stage}
        self._single = {name: table[name] for name in space.searched if name not in self._staged}
        self.coordinates += [*product(self._staged, range(n_stages)), *product(self._single, [None])]
        by_stage, freedom = self.curvature, min(1.0, n_trials / TRIALS_TO_FREE)
        staged = np.kron(np.diag([1, *(of.curvature for of in self._staged.values())]), by_stage)
        self.curvature = block_diag(staged, np.diag([of.curvature for of in self._single.values()]))

        trend = np.polynomial.legendre.legvander(2 * positions(n_stages) - 1, 1)
        spreads = [np.hstack([trend * _RATE_SDS, freedom * _STAGE_SD * np.eye(n_stages)])]
        others = np.hstack([trend * _BY_STAGE_SDS, freedom * _STAGE_SD_OF_OTHERS * np.eye(n_stages)])
        spreads += [others] * len(self._staged)
        has_main = bool(set(_MAIN_KNOBS) & {*self._staged, *self._single})
        for name, knob in self._single.items():
            share = max(freedom, _FREEDOM_AT_FIRST) if has_main and name not in _MAIN_KNOBS else 1.0
            low, high = map(knob.scaled, space.searched[name])
            spreads.append(np.array([[share * max(_SHARE_OF_RANGE * (high - low), _LEAST_LOG_SD * bool(knob.least))]]))
        self.optimum_spread = block_diag(*spreads)

        if "weight_decay" in self._staged:
            first, depth = n_stages * (1 + list(self._staged).index("weight_decay")), table["weight_decay"].curvature
            rates, decays = slice(n_stages), slice(first, first + n_stages)
            self.curvature[rates, decays] = self.curvature[decays, rates] = _DECAY_WITH_RATES * depth**0.5 * by_stage
            if "lr" in self._single:
                lr = len(staged) + list(self._single).index("lr")
                across_stages = _DECAY_WITH_LR * (depth * table["lr"].curvature) ** 0.5 * by_stage.sum(0)
                self.curvature[lr, decays] = self.curvature[decays, lr] = across_stages
                self.optimum_spread[decays] -= self.optimum_spread[lr]  # their product is a direction of its own
        self.start = self.points([start])[0]

    def points(self, trials: Iterable[Mapping[str, float]]) -> Floats:
        """[trials, coordinates]"""
        rows = []
        for values in trials:
            schedule = self._space.schedule("candidate", values, self._stages)
            staged = [knob.scaled(of) for name, knob in self._staged.items() for of in getattr(schedule, name)]
            rows.append([*schedule.dropout, *staged, *(of.scaled(values[name]) for name, of in self._single.items())])
        return np.reshape(rows, (-1, len(self.curvature)))


_N_OPTIMA = 256
_BOLDNESS = 0.7  # the share of the way from the likeliest optimum to a drawn one
_LEAST_NOVELTY = 0.002  # nats at a depth of one: a smaller step from a known trial would show only noise
_MOST_TRIES = 8
_MOST_DESCENTS = 8
_NUDGE = 1e-3  # of a range, to find a slope: rates are rounded, so the usual tiny step finds none


class JointSampler(RangesSampler):
    """Searches a space from `start` outwards. A proposal depends on the seed and the study's trials alone.

    A `place` is a trial's parameters, each as a share of its range on the scale that it is searched on.
    """

    def __init__(self, space: Space, stages: Sequence[Stage], start: Schedule, *, seed: int) -> None:
        super().__init__(space.ranges(stages), seed)
        self._start = space.nearest(start, stages)
        self._prior_after = partial(JointPrior, space, stages, self._start)
        ends = np.array([[on_search_scale(name, end) for end in bounds] for name, bounds in self._ranges.items()])
        self._lows, self._widths = ends[:, 0], ends[:, 1] - ends[:, 0]

    def _place(self, values: Mapping[str, float]) -> Floats:
        heights = [on_search_scale(name, values[name]) for name in self._ranges] - self._lows
        return np.asarray(heights / np.where(self._widths, self._widths, 1)).clip(0, 1)

    def _values(self, place: Floats) -> dict[str, float]:
        scaled = (self._lows + place.round(6) * self._widths).tolist()  # the solver stops just short of an end
        return {
            name: bounds.clip(math.exp(value) if is_log_scaled(name) else value)
            for (name, bounds), value in zip(self._ranges.items(), scaled, strict=True)
        }

    def _points(self, places: Floats) -> Floats:
        return self._prior.points(map(self._values, places))

    def _nearest(self, optimum: Floats, origin: Floats) -> Floats:
        """The place in range that is lowest in the quadratic with this optimum."""

        def misfit(place: Floats) -> Floats:
            return np.asarray((self._points(place[None])[0] - optimum) @ self._prior.root)

        def slopes(place: Floats) -> Floats:
            nudges = np.where(place < 0.5, _NUDGE, -_NUDGE)
            here, *nudged = self._points(np.vstack([place, place + np.diag(nudges)])) @ self._prior.root
            return np.asarray((nudged - here).T / nudges)

        return np.asarray(least_squares(misfit, origin, slopes, bounds=(0, 1), max_nfev=_MOST_DESCENTS).x)

    def _novelty(self, place: Floats, history: History) -> float:
        """The quadratic's rise over the distance to the nearest trial."""
        return float((((history.points - self._points(place[None])) @ self._prior.root) ** 2).sum(1).min())

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, float]:
        if not (trials := self._asked_trials(study)):
            return self._start
        self._prior = self._prior_after(sum(other.state.is_finished() for other in trials))
        history = History(trials, self._prior.points(other.params for other in trials), self._prior)
        (leader,) = history.leaders(1, self._ranges)
        rng = np.random.default_rng(self._seed)
        drawn = rng.permutation(history.finished_belief.draw_optima(_N_OPTIMA, rng))
        likeliest = drawn.mean(0)
        # Expected improvement would spend a short study in the corners, where a wide quadratic is least known.
        optima = [likeliest, *(likeliest + _BOLDNESS * (drawn[:_MOST_TRIES] - likeliest))]
        places = []
        for optimum in optima[history.has_batch_mates :]:
            places.append(self._nearest(optimum, self._place(leader)))
            if self._novelty(places[-1], history) > _LEAST_NOVELTY:
                break
        return self._values(max(places, key=lambda place: self._novelty(place, history)))
