"""A calibration as one search: a design chooses each round's cells and trials, and their studies train them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dropout_decay.schedules.knobs import HIGHEST_RATE, KNOBS
from dropout_decay.schedules.schedule import Schedule
from dropout_decay.search.runs.runner import Program, side_by_side
from dropout_decay.search.samplers.belief import USUAL_DEPTH, Floats, shared_stages
from dropout_decay.search.samplers.design import Design, DesignCell, Offer
from dropout_decay.search.samplers.joint import TRIALS_TO_FREE, JointPrior
from dropout_decay.search.settings import DEFAULT_TRIALS, USUAL_PLANNED_TRIALS
from dropout_decay.search.trials.search import Search

_N_OFFERED = 96
_HEIGHTS = (0.005, 0.04)  # nats above the optimum: lower runs show only noise, and higher ones leave the quadratic


class _PlannedCell:
    def __init__(self, search: Search) -> None:
        self.search, stages = search, search.stages
        self._start = search.space.nearest(search.start, stages)
        self._prior = prior = JointPrior(search.space, stages, self._start, TRIALS_TO_FREE)
        self.designed = DesignCell(stages, prior.coordinates, prior.start, prior.curvature, self._offer)
        self._offered: list[dict[str, float]] = []

    def _values(self, point: Floats) -> dict[str, float]:
        """The trial nearest to a point."""
        knobs: dict[str, Any] = {}
        for (name, stage), scaled in zip(self._prior.coordinates, point.tolist(), strict=True):
            knob = KNOBS[name]
            value = min(10**scaled, knob.high) if knob.least else min(max(scaled, 0), HIGHEST_RATE)
            knobs[name] = value if stage is None else [*knobs.get(name, ()), value]
        return self.search.space.nearest(Schedule("offered", **knobs), self.search.stages)

    def _offer(self, optimum: Floats) -> Offer:
        prior, space, n_stages = self._prior, self.search.space, len(self.search.stages)
        known = np.array(self.designed.points or [prior.start])
        rng = np.random.default_rng(self.search.samplers.seed(len(self.designed.points)))
        steps = rng.normal(size=(_N_OFFERED, prior.optimum_spread.shape[1])) @ prior.optimum_spread.T
        lengths = np.linalg.norm(steps @ prior.root, axis=1) * np.sqrt(USUAL_DEPTH / rng.uniform(*_HEIGHTS, _N_OFFERED))
        wanted = optimum + steps / lengths[:, None]
        if can_branch := space.family.sets_rates and not space.is_joint:
            is_kept = np.arange(n_stages) < rng.integers(-n_stages, n_stages, size=(_N_OFFERED, 1))
            wanted = np.where(is_kept, known[rng.integers(len(known), size=_N_OFFERED)], wanted)
        trials = [self._start, *map(self._values, wanted)]
        points = prior.points(trials)
        first_places = np.sort(np.unique(np.vstack([known, points]), axis=0, return_index=True)[1]) - len(known)
        places = [0] * (not self.designed.points) + first_places[first_places >= 0].tolist()
        self._offered = [trials[place] for place in places]
        n_cached = shared_stages(points[places], known).max(1) % n_stages if can_branch else np.zeros(len(places))
        return Offer(points[places], 1 - n_cached / n_stages)

    def train(self, rows: Sequence[int]) -> Program[None]:
        """A trial that the folder has already stands in for the one that was chosen."""
        search, first = self.search, len(self.designed.points)
        search.expect(max(first + len(rows), USUAL_PLANNED_TRIALS) - max(first, USUAL_PLANNED_TRIALS))
        yield from search.run_given(first, [self._offered[row] for row in rows])
        trials = search.trials[first : first + len(rows)]
        self.designed.points.extend(self._prior.points(trial.params for trial in trials))
        self.designed.losses.extend(trial.values[0] for trial in trials)


def search_together(searches: Sequence[Search]) -> Program[float]:
    """Until the formula's predicted regret has settled, which it returns. A resumed job plans the same rounds again."""
    cells, settings = {of.designed: of for of in map(_PlannedCell, searches)}, searches[0].settings
    design = Design(list(cells), settings.batch, settings.least_saving, DEFAULT_TRIALS)
    while chosen := design.next_round():
        yield from side_by_side(cells[cell].train(rows) for cell, rows in chosen.items())
    for search in searches:
        # Naming a winner takes back whatever is left of a whole budget.
        search.expect(DEFAULT_TRIALS - max(len(search.trials), USUAL_PLANNED_TRIALS))
    return design.regret
