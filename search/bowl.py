"""A first guess at every cell's surface, from all cells at once.

    final loss = level[cell, seed] + depth[cell] × d' H d,    d = rates − bottom

The bottom follows the published formula's terms, plus an offset by position in the run. H weighs the stages,
and lets neighbouring ones stand in for each other. Sharing this shape is what makes eight runs a cell enough.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize

from dropout_decay.schedules.formula import PUBLISHED, term_values
from dropout_decay.search.cell_runs import CellRuns, Floats

_KNOTS = 5
# Each parameter's prior mean and standard deviation: the coefficients, the offsets, the logarithms of
# the weights (the last stage's is 0), and the logit of the coupling between neighbours.
_PRIORS = (
    [(mean, 0.3 if name == "intercept" else 0.1) for name, mean in PUBLISHED.coefficients.items()],
    [(0.0, 0.07)] * _KNOTS,
    [(-1.0, 1.0)] * (_KNOTS - 1),
    [(-0.5, 1.0)],
)
_PRIOR_MEAN, _PRIOR_SD = np.concatenate(_PRIORS).T
_GROUP_ENDS = np.cumsum([len(group) for group in _PRIORS[:-1]])
N_SHARED_PARAMETERS = len(_PRIOR_MEAN)


class Bowl(NamedTuple):
    bottom: Floats
    curvature: Floats

    def __call__(self, rates: Floats) -> Floats:
        distance = rates - self.bottom
        return np.asarray((distance @ self.curvature * distance).sum(-1))


def fit_bowls(cells: Sequence[CellRuns]) -> list[Bowl]:
    observed = [cell.contrasts(cell.final_losses) for cell in cells]
    terms = [np.array(term_values(PUBLISHED.coefficients, cell.stages)) for cell in cells]

    def solve_depths(parameters: Floats) -> tuple[list[Bowl], Floats]:
        coefficients, *shape = np.split(parameters, _GROUP_ENDS)
        shapes = {n_stages: _shape(n_stages, *shape) for n_stages in {len(cell.stages) for cell in cells}}
        bowls, residuals = [], []
        for cell, seen, values in zip(cells, observed, terms, strict=True):
            offsets, curvature = shapes[len(cell.stages)]
            bottom = values @ coefficients + offsets
            heights = cell.contrasts(Bowl(bottom, curvature)(cell.rates))
            depth = max(0.0, seen @ heights) / (heights @ heights + 1e-300)
            bowls.append(Bowl(bottom, depth * curvature))
            residuals.append(seen - depth * heights)
        return bowls, np.concatenate(residuals)

    def misfit(parameters: Floats, noise: float) -> Floats:
        return np.concatenate([solve_depths(parameters)[1], noise * (parameters - _PRIOR_MEAN) / _PRIOR_SD])

    # The priors count in proportion to the noise left, so they steady a small study and spare a clean one.
    spare = max(1, sum(cell.n_contrasts - 1 for cell in cells) - N_SHARED_PARAMETERS // 2)
    parameters = _PRIOR_MEAN
    for _ in range(3):
        noise = float(np.linalg.norm(solve_depths(parameters)[1])) / spare**0.5
        parameters = optimize.least_squares(misfit, parameters, args=(noise,), x_scale=_PRIOR_SD, ftol=1e-5).x
    return solve_depths(parameters)[0]


def _shape(n_stages: int, offsets: Floats, log_weights: Floats, coupling_logit: Floats) -> Bowl:
    position = np.arange(n_stages)
    knots = np.linspace(0, n_stages - 1, _KNOTS)
    weights = np.exp(np.interp(position, knots, [*log_weights, 0]))
    coupling = (1 / (1 + np.exp(-coupling_logit))) ** np.abs(position - position[:, None])
    return Bowl(np.interp(position, knots, offsets), np.sqrt(np.outer(weights, weights)) * coupling)
