"""Schedules worth scoring for a study's next trial."""

from collections.abc import Sequence

import numpy as np

from dropout_decay.schedules.family import Range
from dropout_decay.search.belief import Floats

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


def branches(parents: Floats, bottoms: Floats, curvature: Floats, levels: Floats, rng: np.random.Generator) -> Floats:
    """For each bottom, a parent's beginning of any length (or none), ended in the way that suits it best."""
    n_stages = bottoms.shape[1]
    rates = parents[rng.integers(len(parents), size=len(bottoms))]
    n_kept = np.maximum(0, rng.integers(-n_stages // 3, n_stages, size=len(bottoms)))
    # Stages stand in for each other, so each makes up for what those before it missed, by choice or by rounding.
    for stage in range(n_stages):
        making_up = np.linalg.solve(curvature[stage:, stage:], curvature[stage:, :stage])[0]
        best = bottoms[:, stage] - (rates - bottoms)[:, :stage] @ making_up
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
