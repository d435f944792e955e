"""A first guess at every cell's surface, from all cells at once.

    final loss = level[cell, seed] + depth[cell] × d' H d,    d = rates − bottom

The bottom follows the formula's terms, plus an offset by position in the run. H weighs the stages, and lets
neighbouring ones stand in for each other. Sharing this shape is what makes eight runs a cell enough.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from dropout_decay.schedules.formula import PUBLISHED, term_values
from dropout_decay.search.cell_runs import CellRuns, Floats

_KNOTS = 5
# Each parameter's prior mean and standard deviation. The offsets stand in for the time left.
_TERM_PRIORS = {
    **{name: (mean, 0.3 if name == "intercept" else 0.1) for name, mean in PUBLISHED.coefficients.items()},
    "saturating_repeats": (0.0, 0.1),
    "last_stage": (-0.1, 0.15),  # no later stage suffers from what the last one memorises
    "difficulty": (0.0, 0.15),
}
_SHAPE_PRIORS = (
    [(0.0, 0.05)] * _KNOTS,  # the offsets
    [(PUBLISHED.floor, 0.03), (PUBLISHED.ceiling, 0.1), (0.8, 0.4)],  # the clamps, and the share that passes them
    [(-2.0, 1.0), (-1.7, 1.0), (-1.4, 1.0), (-0.8, 1.0)],  # the weights' logarithms; the last stage's is 0
    [(-0.5, 1.0)],  # the logit of the coupling between neighbours
)
_LOG_USUAL_DEPTH_PRIOR = (-1.0, 1.5)


class Bowl(NamedTuple):
    bottom: Floats
    curvature: Floats

    def __call__(self, rates: Floats) -> Floats:
        distance = rates - self.bottom
        return np.asarray((distance @ self.curvature * distance).sum(-1))


class BowlModel:
    """Its `parameters` are distances from the prior means, in prior standard deviations."""

    def __init__(self, cells: Sequence[CellRuns]) -> None:
        has_difficulty = all(cell.difficulty is not None for cell in cells)
        terms = {name: prior for name, prior in _TERM_PRIORS.items() if has_difficulty or name != "difficulty"}
        groups = [list(terms.values()), *_SHAPE_PRIORS]
        self._cells = cells
        self._values = [np.array(term_values(terms, cell.stages)) for cell in cells]
        self._observed = [cell.contrasts(cell.final_losses) for cell in cells]
        self._means, self._deviations = np.concatenate(groups).T
        self._group_ends = np.cumsum([len(group) for group in groups[:-1]])

    def bowls(self, parameters: Floats) -> list[Bowl]:
        """Each of depth 1."""
        coefficients, offsets, (floor, ceiling, leak), log_weights, coupling_logit = np.split(
            self._means + self._deviations * parameters, self._group_ends
        )
        lengths = {len(values) for values in self._values}
        shapes = {n_stages: _shape(n_stages, offsets, log_weights, coupling_logit) for n_stages in lengths}
        bowls = []
        for values in self._values:
            shape = shapes[len(values)]
            pressure = values @ coefficients + shape.bottom
            # A bottom below zero is a loss that still falls as the rate reaches zero, as real ones do.
            bottom = leak * pressure + (1 - leak) * pressure.clip(floor, ceiling)
            bowls.append(Bowl(bottom, shape.curvature))
        return bowls

    def _solve_depths(self, guess: Floats, noise: float) -> tuple[Floats, Floats]:
        """The depths, and the residuals. `guess` is the parameters, then the depth that the cells have in common."""
        usual = np.exp(_LOG_USUAL_DEPTH_PRIOR[0] + _LOG_USUAL_DEPTH_PRIOR[1] * guess[-1])
        pull = (noise / usual) ** 2
        depths, residuals = [], []
        for cell, seen, bowl in zip(self._cells, self._observed, self.bowls(guess[:-1]), strict=True):
            heights = cell.contrasts(bowl(cell.rates))
            depths.append(max(usual / 20, (seen @ heights + pull * usual) / (heights @ heights + pull)))
            residuals.append(seen - depths[-1] * heights)
        return np.array(depths), np.concatenate(residuals)

    def fit(self) -> tuple[Floats, Floats]:
        """The parameters, and each cell's depth."""

        def misfit(guess: Floats, noise: float) -> Floats:
            depths, residuals = self._solve_depths(guess, noise)
            log_usual = _LOG_USUAL_DEPTH_PRIOR[0] + _LOG_USUAL_DEPTH_PRIOR[1] * guess[-1]
            return np.concatenate([residuals, noise * guess, noise * (np.log(depths) - log_usual)])

        # The priors count in proportion to the noise left, so they steady a small study and spare a clean one.
        spare = max(1, sum(cell.n_contrasts - 1 for cell in self._cells) - len(self._means) // 3)
        guess, noise = np.zeros(len(self._means) + 1), 0.1
        for _ in range(4):
            noise = float(np.linalg.norm(self._solve_depths(guess, noise)[1])) / spare**0.5 + 1e-9
            guess = optimize.least_squares(misfit, guess, args=(noise,), ftol=1e-4, max_nfev=20).x
        return guess[:-1], self._solve_depths(guess, noise)[0]


def _shape(n_stages: int, offsets: Floats, log_weights: Floats, coupling_logit: Floats) -> Bowl:
    position = np.arange(n_stages)
    knots = np.linspace(0, n_stages - 1, _KNOTS)
    weights = np.exp(np.interp(position, knots, [*log_weights, 0]))
    coupling = (1 / (1 + np.exp(-coupling_logit))) ** np.abs(position - position[:, None])
    return Bowl(np.interp(position, knots, offsets), np.sqrt(np.outer(weights, weights)) * coupling)
