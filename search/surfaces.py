"""Each cell's final loss as a function of its rates: the shared bowl, plus what the cell's own runs add.

The addition is a Bayesian polynomial. How much to trust it is estimated from all cells by marginal
likelihood, so a cell with few runs keeps the bowl and one with many gets a surface of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import optimize

from dropout_decay.search.bowl import Bowl, fit_bowls
from dropout_decay.search.cell_runs import CellRuns, Floats

_DEGREES = 3
_CENTRE = 0.25  # a typical rate, about which the powers are taken


@dataclass(frozen=True, eq=False)
class Surface:
    """A polynomial in rates less `_CENTRE`, with all products of two rates, and their cubes."""

    cell: CellRuns
    linear: Floats
    quadratic: Floats
    cubic: Floats

    def __call__(self, rates: Floats) -> Floats:
        """The final loss, up to a constant."""
        x = rates - _CENTRE
        return np.asarray((x * (self.linear + x @ self.quadratic + x**2 * self.cubic)).sum(-1))

    def slope(self, rates: Floats) -> Floats:
        x = rates - _CENTRE
        return np.asarray(self.linear + 2 * x @ self.quadratic + 3 * x**2 * self.cubic)

    @cached_property
    def best_rates(self) -> Floats:
        """The minimum nearest the best run, no higher than the rates that were tried."""
        start = self.cell.rates[np.argmin(self(self.cell.rates))]
        bounds = [(0.0, highest) for highest in self.cell.rates.max(0)]
        return np.asarray(optimize.minimize(self, start, jac=self.slope, bounds=bounds, tol=1e-13).x)


@dataclass(frozen=True)
class Surfaces:
    each: list[Surface]
    explained_variance: float
    """Of the weighted differences between runs, after allowing for what was fitted."""


def _powers(cell: CellRuns) -> tuple[Floats, Floats]:
    """The polynomial's columns for each run, and the degree of each column."""
    x = cell.rates - _CENTRE
    first, second = np.triu_indices(x.shape[1])
    blocks = x, x[:, first] * x[:, second], x**3
    return np.hstack(blocks), np.concatenate([np.full(block.shape[1], i) for i, block in enumerate(blocks)])


class _Correction:
    """One cell's ridge regression of what its bowl leaves."""

    def __init__(self, cell: CellRuns, bowl: Bowl) -> None:
        self.cell, self.bowl = cell, bowl
        powers, self.degrees = _powers(cell)
        # Scaled so that cells of every depth can share one set of ridge strengths.
        self.scale = 1 / float(np.median(cell.weights))
        columns, left = cell.contrasts(powers) * self.scale, cell.contrasts(cell.final_losses - bowl(cell.rates))
        self.gram, self.moments, self.total = columns.T @ columns, columns.T @ left, float(left @ left)

    def solve(self, log_ridges: Floats) -> tuple[Floats, float, float]:
        """The coefficients, the penalised sum of squares, and the logarithm of the Occam factor."""
        precision = self.gram + np.diag(np.exp(log_ridges[self.degrees.astype(int)]))
        coefficients = np.linalg.solve(precision, self.moments)
        occam = np.linalg.slogdet(precision)[1] - log_ridges[self.degrees.astype(int)].sum()
        return coefficients * self.scale, self.total - self.moments @ coefficients, occam

    def surface(self, log_ridges: Floats) -> Surface:
        coefficients = self.solve(log_ridges)[0]
        linear, products, cubic = (coefficients[self.degrees == degree] for degree in range(_DEGREES))
        upper = np.zeros_like(self.bowl.curvature)
        upper[np.triu_indices(len(linear))] = products
        linear = linear + 2 * self.bowl.curvature @ (_CENTRE - self.bowl.bottom)
        return Surface(self.cell, linear, self.bowl.curvature + (upper + upper.T) / 2, cubic)


def fit_surfaces(cells: Sequence[CellRuns]) -> Surfaces:
    corrections = [_Correction(cell, bowl) for cell, bowl in zip(cells, fit_bowls(cells), strict=True)]
    n_contrasts = sum(cell.n_contrasts for cell in cells)

    def deviance(log_ridges: Floats) -> float:
        _, squares, occams = zip(*(correction.solve(log_ridges) for correction in corrections), strict=True)
        return float(n_contrasts * np.log(max(sum(squares), 1e-14)) + sum(occams))

    log_ridges = optimize.minimize(deviance, np.full(_DEGREES, -2.0), bounds=[(-16, 8)] * _DEGREES, tol=1e-5).x
    left = sum(correction.solve(log_ridges)[1] for correction in corrections)
    total = sum(np.sum(cell.contrasts(cell.final_losses) ** 2) for cell in cells)
    return Surfaces([correction.surface(log_ridges) for correction in corrections], float(1 - left / total))
