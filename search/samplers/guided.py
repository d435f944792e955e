"""The default sampler: the most expected improvement for each stage that must be trained."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from dropout_decay.base.errors import InputError
from dropout_decay.schedules.families.family import Family, Range
from dropout_decay.schedules.knobs import HIGHEST_RATE, KNOBS, formula_knobs
from dropout_decay.schedules.schedule import RATE_DECIMALS, Schedule, Stage, grows
from dropout_decay.search.samplers.base import History, RangesSampler
from dropout_decay.search.samplers.belief import Floats, Prior, positions, shared_stages

_STEPS = (0.05, 0.025, 0.01, 0.005)
_FEWEST_STEPS = 10
_N_MOVES = 128


def even_levels(reach: Range) -> list[float]:
    """Round rates across the reach, and its two ends."""
    step = next((step for step in _STEPS if reach.high - reach.low >= _FEWEST_STEPS * step), _STEPS[-1])
    return [reach.clip(rate) for rate in np.arange(0, 1 + step, step).tolist()]


def snap(rates: Floats, levels: Floats) -> Floats:
    """Each rate's nearest level. The levels are in rising order."""
    return levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, rates)]


def branches(parents: Floats, optima: Floats, curvature: Floats, levels: Floats, rng: np.random.Generator) -> Floats:
    """For each optimum, a parent's beginning of any length (or none), ended in the way that suits it best."""
    n_stages = optima.shape[1]
    rates = parents[rng.integers(len(parents), size=len(optima))]
    n_kept = np.maximum(0, rng.integers(-n_stages // 3, n_stages, size=len(optima)))
    # Stages stand in for each other, so each makes up for what those before it missed, by choice or by rounding.
    for stage in range(n_stages):
        making_up = np.linalg.solve(curvature[stage:, stage:], curvature[stage:, :stage])[0]
        best = optima[:, stage] - (rates - optima)[:, :stage] @ making_up
        rates[:, stage] = np.where(stage < n_kept, rates[:, stage], snap(best, levels))
    return rates


def one_stage_changes(parents: Floats, levels: Floats) -> Floats:
    """Each parent with one stage moved to the level next above or below."""
    n_stages = parents.shape[1]
    moved = np.searchsorted(levels, parents) - 1, np.searchsorted(levels, parents, side="right")
    changed = levels[np.clip(moved, 0, len(levels) - 1)]
    return np.where(np.eye(n_stages, dtype=bool), changed[:, :, None], parents[:, None]).reshape(-1, n_stages)


def moves(points: Floats, ranges: Sequence[Range], rng: np.random.Generator) -> Floats:
    """Parameter values near the given ones. Some stay as they are, which may keep a schedule's beginning."""
    low, high = np.transpose(ranges)
    shape = (_N_MOVES, len(ranges))
    steps = rng.normal(size=shape) * rng.choice([0.03, 0.1, 0.3], size=(_N_MOVES, 1)) * (high - low)
    is_moved = rng.random(shape) < rng.random((_N_MOVES, 1))
    is_moved[np.arange(_N_MOVES), rng.integers(len(ranges), size=_N_MOVES)] = True
    return np.asarray(np.clip(points[rng.integers(len(points), size=_N_MOVES)] + steps * is_moved, low, high))


Values = dict[str, float]

_N_OPTIMA = 384
_N_PARENTS = 12
_N_SHORTLISTED = 24
_N_CLIMBS, _N_CLIMBERS = 2, 4
_N_ROUNDS = 3
_CHEAP_TRIALS = 8
_MOST_OF_THE_WAY = 0.95
# How the optimum usually lies from a start that ends in dropout: in the stages before the last, and in the last.
_EARLIER_SHIFT, _LAST_SHIFT, _FULL_SHIFT_RATE = 0.07, -0.13, 0.1

_START_VOTE = 0.25
_NEAR = 0.4  # decades of the formula's two ratios


def likeliest_optimum(start: Floats, stages: Sequence[Stage]) -> Floats:
    """On a growing corpus, no later stage suffers from what the last one memorises, so dropout is better earlier."""
    share = min(1.0, start[-1] / _FULL_SHIFT_RATE) * grows(stages)
    return np.asarray(start + share * np.array([*[_EARLIER_SHIFT] * (len(start) - 1), _LAST_SHIFT]))


class GuidedSampler(RangesSampler):
    """Searches a family from `start_rates` outwards. A proposal depends on the seed and the study's trials alone.

    `levels` are the rates that it may propose, besides those in a beginning copied from an earlier trial.
    They bind only families that set rates directly. Trials that are `for_a_fit` range widely from the first batch on.
    """

    def __init__(
        self,
        family: Family,
        stages: Sequence[Stage],
        start_rates: Sequence[float],
        *,
        seed: int,
        levels: Sequence[float] | None = None,
        for_a_fit: bool = False,
    ) -> None:
        if len(start_rates) != len(stages):
            raise InputError(f"The start has {len(start_rates)} rates for {len(stages)} stages. Give one for each.")
        super().__init__(family.ranges(stages), seed)
        self._family, self._stages, self._start = family, stages, np.array(start_rates, dtype=float)
        self._prior = Prior(start_rates if for_a_fit else likeliest_optimum(self._start, stages).tolist())
        self._n_cheap = 0 if for_a_fit else _CHEAP_TRIALS
        self._may_leave_levels = levels is None or not family.sets_rates
        self._levels = self._levels_in_reach(levels) if family.sets_rates else np.empty(0)

    def _levels_in_reach(self, levels: Sequence[float] | None) -> Floats:
        reach = self._family.reach(self._stages)
        wanted = np.unique(np.round(even_levels(reach) if levels is None else levels, RATE_DECIMALS))
        if not len(kept := wanted[(reach.low <= wanted) & (wanted <= reach.high)]):
            raise InputError(f"No level of {wanted.tolist()} is within the family's rates, {list(reach)}.")
        return np.asarray(kept)

    def _rates(self, points: Iterable[Mapping[str, float]]) -> Floats:
        rates = [self._family.rates(values, self._stages) for values in points]
        return np.asarray(rates, dtype=float).reshape(-1, len(self._stages)).round(RATE_DECIMALS)

    def _nearest(self, rates: Floats) -> list[Values]:
        return [self._family.nearest(row, self._stages) for row in rates.tolist()]

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]) -> Values:
        if not (trials := self._asked_trials(study)):
            start = self._start[None]
            return self._nearest(start if self._may_leave_levels else self._onto_levels(start, start[:0]))[0]
        history = History(trials, self._rates(other.params for other in trials), self._prior)
        leaders = history.leaders(_N_PARENTS, self._ranges)
        # When nothing new is left, the best schedule again costs nothing.
        return next(self._proposals(history, leaders), leaders[0])

    def _proposals(self, history: History, leaders: list[Values]) -> Iterator[Values]:
        """New points. Each source is drawn on only when those before it have run dry."""
        rng = np.random.default_rng(self._seed)
        if history.has_batch_mates and len(history.points) >= self._n_cheap:
            yield from self._towards_one_optimum(history, self._rates(leaders), rng)
        if self._family.sets_rates:
            parents, optima = self._rates(leaders), history.belief.draw_optima(_N_OPTIMA, rng)
            drawn = branches(parents, optima, self._prior.curvature, self._levels, rng)
            drawn = np.vstack([drawn, one_stage_changes(parents[:3], self._levels)])
            for _ in range(_N_CLIMBS):
                best = drawn[history.ranked(drawn)[:_N_SHORTLISTED]]
                drawn = np.vstack([best, one_stage_changes(best[:_N_CLIMBERS], self._levels)])
            static = np.outer(self._levels, np.ones(len(self._stages)))
            yield from self._best_on_levels(np.vstack([drawn[history.ranked(drawn)[:_N_SHORTLISTED]], static]), history)
            # Such steps lead from any schedule on the levels to any other, so this finds the last new one.
            for parent in history.points[::-1]:
                yield from self._best_on_levels(one_stage_changes(parent[None], self._levels), history)
        if self._may_leave_levels:
            yield from self._best_by_moves(leaders, history, rng)

    def _towards_one_optimum(self, history: History, parents: Floats, rng: np.random.Generator) -> Iterator[Values]:
        """For a batch whose trials must differ widely: expected improvement would fill it with small, cheap steps.

        Each trial aims at its own draw of the optimum, by the cheapest branch that gets most of the way there.
        """
        for optimum in rng.permutation(history.finished_belief.draw_optima(_N_PARENTS, rng)):
            rates = optimum[None]
            if self._family.sets_rates:
                rates = branches(parents, np.tile(optimum, (_N_OPTIMA, 1)), self._prior.curvature, self._levels, rng)
                rates = rates[history.ranked(rates)]
                heights = (((np.vstack([parents[0], rates]) - optimum) @ self._prior.root) ** 2).sum(1)
                gains = heights[0] - heights[1:]
                rates = rates[gains >= _MOST_OF_THE_WAY * gains.max(initial=0)]
                rates = self._onto_levels(
                    rates[np.argsort(-history.n_cached(rates), kind="stable")[:1]], history.trained
                )
            points = self._nearest(rates)
            yield from (points[index] for index in history.ranked(self._rates(points)))

    def _onto_levels(self, rates: Floats, earlier: Floats) -> Floats:
        """The nearest schedules in the family, rounded to the levels from where they leave the earlier ones."""
        rates = self._rates(self._nearest(rates))
        is_copied = np.arange(rates.shape[1]) < shared_stages(rates, earlier).max(1, initial=0, keepdims=True)
        return np.where(is_copied, rates, snap(rates, self._levels))

    def _best_on_levels(self, wanted: Floats, history: History) -> Iterator[Values]:
        rates = self._onto_levels(wanted, history.trained)
        points = self._nearest(rates)
        is_reached = (self._rates(points) == rates).all(1)
        return (points[index] for index in history.ranked(rates) if is_reached[index])

    def _best_by_moves(self, leaders: list[Values], history: History, rng: np.random.Generator) -> list[Values]:
        """Rounds of random steps in the parameters, each from the best points of the round before."""
        best: list[Values] = []
        for _ in range(_N_ROUNDS):
            origins = np.array([[values[name] for name in self._ranges] for values in best or leaders])
            moved = moves(origins, list(self._ranges.values()), rng).tolist()
            points = best + [dict(zip(self._ranges, row, strict=True)) for row in moved]
            best = [points[index] for index in history.ranked(self._rates(points))[:_N_PARENTS]]
        return best


def neighbour_start(
    start: Schedule, stages: Sequence[Stage], neighbours: Sequence[tuple[Sequence[Stage], Schedule, Schedule]]
) -> Schedule:
    """The start, corrected by how far other cells' best schedules lay from their starts, knob by knob.

    Each neighbour is (its stages, its start, its best schedule). Nearer cells count for more.
    """

    def along_run(values: Any) -> Floats:
        return np.asarray(np.interp(positions(len(stages)), positions(np.size(values)), np.atleast_1d(values)))

    def pressures(of: Sequence[Stage]) -> Floats:
        ratios = np.log10([[at.params / at.unique_tokens, at.sampled_tokens / at.unique_tokens] for at in of])
        return np.array([along_run(column) for column in ratios.T])

    distances = [np.sqrt(np.mean((pressures(theirs) - pressures(stages)) ** 2)) for theirs, *_ in neighbours]
    weights = [1 / (1 + (distance / _NEAR) ** 2) ** 2 for distance in distances]
    moved = start.definition()
    for name in moved.keys() & formula_knobs().keys():
        knob, scaled = KNOBS[name], np.vectorize(KNOBS[name].scaled, otypes=[float])
        misses = [along_run(scaled(getattr(best, name)) - scaled(getattr(own, name))) for _, own, best in neighbours]
        # A best run is a noisy guide, so the start keeps a vote, and decides alone where no cell is near.
        values = scaled(moved[name]) + sum(map(np.multiply, weights, misses, strict=True), along_run(0)) / (
            _START_VOTE + sum(weights)
        )
        values = np.minimum(10**values, knob.high) if knob.least else values.clip(0, HIGHEST_RATE / max(start.sites))
        moved[name] = values.tolist() if knob.by_stage else float(values[0])
    return Schedule(start.name, **moved)
