"""Each cell's final loss as a function of its rates, and a first guess at it from all cells at once.

    final loss = level[cell, seed] + depth[cell] × d' H d,    d = rates − optimum

The optimum follows the formula's terms, plus an offset by position in the run. H weighs the stages, and lets
neighbouring ones stand in for each other. Sharing this shape is what makes eight runs a cell enough.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize

from dropout_decay.schedules.formula.terms import PUBLISHED, term_values
from dropout_decay.search.fit.cell_runs import CellRuns, Floats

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


class Quadratic(NamedTuple):
    optimum: Floats
    curvature: Floats

    def __call__(self, rates: Floats) -> Floats:
        distance = rates - self.optimum
        return np.asarray((distance @ self.curvature * distance).sum(-1))


class QuadraticModel:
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

    def quadratics(self, parameters: Floats) -> list[Quadratic]:
        """Each of depth 1."""
        coefficients, offsets, (floor, ceiling, leak), log_weights, coupling_logit = np.split(
            self._means + self._deviations * parameters, self._group_ends
        )
        lengths = {len(values) for values in self._values}
        shapes = {n_stages: _shape(n_stages, offsets, log_weights, coupling_logit) for n_stages in lengths}
        quadratics = []
        for values in self._values:
            shape = shapes[len(values)]
            pressure = values @ coefficients + shape.optimum
            # An optimum below zero is a loss that still falls as the rate reaches zero, as real ones do.
            optimum = leak * pressure + (1 - leak) * pressure.clip(floor, ceiling)
            quadratics.append(Quadratic(optimum, shape.curvature))
        return quadratics

    def _solve_depths(self, guess: Floats, noise: float) -> tuple[Floats, Floats]:
        """The depths, and the residuals. `guess` is the parameters, then the depth that the cells have in common."""
        usual = np.exp(_LOG_USUAL_DEPTH_PRIOR[0] + _LOG_USUAL_DEPTH_PRIOR[1] * guess[-1])
        pull = (noise / usual) ** 2
        depths, residuals = [], []
        for cell, seen, quadratic in zip(self._cells, self._observed, self.quadratics(guess[:-1]), strict=True):
            heights = cell.contrasts(quadratic(cell.rates))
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


def _shape(n_stages: int, offsets: Floats, log_weights: Floats, coupling_logit: Floats) -> Quadratic:
    position = np.arange(n_stages)
    knots = np.linspace(0, n_stages - 1, _KNOTS)
    weights = np.exp(np.interp(position, knots, [*log_weights, 0]))
    coupling = (1 / (1 + np.exp(-coupling_logit))) ** np.abs(position - position[:, None])
    return Quadratic(np.interp(position, knots, offsets), np.sqrt(np.outer(weights, weights)) * coupling)


_CENTRE = 0.25  # a typical rate, about which the powers are taken
# How far above the highest rate that a stage was given its surface is still believed.
_REACH = 0.1
# A nearly flat surface's minimum jumps about with the noise. Targets are held near the shared quadratic's optimum,
# by this multiple of the mean curvature.
_TARGET_PULL = 0.3
_DESCENT_STEPS = 100


def powers(rates: Floats) -> tuple[Floats, Floats, Floats]:
    """A surface's columns for each run: the rates less `_CENTRE`, all products of two, and their cubes."""
    x = rates - _CENTRE
    first, second = np.triu_indices(x.shape[1])
    return x, x[:, first] * x[:, second], x**3


def as_polynomial(quadratic: Quadratic) -> Floats:
    """The coefficients of `powers` that give `quadratic`, up to a constant."""
    optimum, curvature = quadratic
    products = (2 * curvature - np.diag(np.diag(curvature)))[np.triu_indices(len(optimum))]
    return np.concatenate([2 * curvature @ (_CENTRE - optimum), products, np.zeros_like(optimum)])


@dataclass(frozen=True, eq=False)
class Surfaces:
    """Arrays are [versions, cells, stages], with zeros after the last stage of a shorter cell."""

    cells: Sequence[CellRuns]
    linear: Floats
    quadratic: Floats  # [versions, cells, stages, stages]
    cubic: Floats
    optima: Floats
    """Of the shared quadratic."""

    @classmethod
    def of(cls, cells: Sequence[CellRuns], polynomials: Sequence[Floats], optima: Sequence[Floats]) -> Self:
        """From each cell's [versions, coefficients of `powers`] and [versions, stages]."""
        shape = len(optima[0]), len(cells), max(len(cell.stages) for cell in cells)
        linear, cubic, padded_optima = np.zeros((3, *shape))
        upper = np.zeros((*shape, shape[-1]))
        for index, (polynomial, optimum) in enumerate(zip(polynomials, optima, strict=True)):
            n = optimum.shape[1]
            linear[:, index, :n], products, cubic[:, index, :n] = np.split(polynomial, [n, -n], axis=1)
            upper[:, index, *np.triu_indices(n)] = products
            padded_optima[:, index, :n] = optimum
        return cls(cells, linear, (upper + upper.swapaxes(-1, -2)) / 2, cubic, padded_optima)

    def __call__(self, rates: Floats) -> Floats:
        """[versions, cells]: the final loss, up to a constant for each."""
        x = rates - _CENTRE
        return np.asarray((x * (self.linear + self._bend(x) + x**2 * self.cubic)).sum(-1))

    def slope(self, rates: Floats) -> Floats:
        x = rates - _CENTRE
        return np.asarray(self.linear + 2 * self._bend(x) + 3 * x**2 * self.cubic)

    def _bend(self, x: Floats) -> Floats:
        return np.asarray(np.einsum("...ij,...j->...i", self.quadratic, x))

    def padded(self, by_cell: Sequence[Floats]) -> Floats:
        """One array from each cell's [stages, ...]."""
        padded = np.zeros((*self.linear.shape[1:], *by_cell[0].shape[1:]))
        for row, values in zip(padded, by_cell, strict=True):
            row[: len(values)] = values
        return padded

    @cached_property
    def is_stage(self) -> Floats:
        """[cells, stages]: 0 where there is only padding."""
        return self.padded([np.ones(len(cell.stages)) for cell in self.cells])

    @cached_property
    def highest_rate(self) -> float:
        return max(PUBLISHED.ceiling, *(float(cell.rates.max()) for cell in self.cells))

    @cached_property
    def mean_curvature(self) -> float:
        diagonals = np.abs(np.diagonal(self.quadratic, axis1=-2, axis2=-1)).mean(0)
        return float(diagonals.sum() / self.is_stage.sum()) + 1e-12

    @cached_property
    def targets(self) -> Floats:
        """Rates near each surface's minimum that change little with the noise."""
        return self._descend(self.optima, _TARGET_PULL * self.mean_curvature)

    @cached_property
    def best_rates(self) -> Floats:
        """The minimum nearest the targets."""
        return self._descend(self.targets, 0.0)

    def _descend(self, start: Floats, pull: float) -> Floats:
        highest = self.padded([np.minimum(cell.rates.max(0) + _REACH, self.highest_rate) for cell in self.cells])
        # No less than the curvature anywhere in range, so that every step goes downhill.
        stiffness = 2 * (np.abs(self.quadratic).sum(-1) + pull) + 3 * np.abs(self.cubic) + 1e-12
        rates = start = start.clip(0, highest)
        for _ in range(_DESCENT_STEPS):
            rates = (rates - (self.slope(rates) + 2 * pull * (rates - start)) / stiffness).clip(0, highest)
        return rates
