"""Each cell's final loss as a function of its rates, held in arrays so that many versions are solved at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from dropout_decay.schedules.formula import PUBLISHED
from dropout_decay.search.bowl import Bowl
from dropout_decay.search.cell_runs import CellRuns, Floats

_CENTRE = 0.25  # a typical rate, about which the powers are taken
# How far above the highest rate that a stage was given its surface is still believed.
_REACH = 0.1
# A nearly flat surface's minimum jumps about with the noise. Targets are held near the shared bowl's bottom,
# by this multiple of the mean curvature.
_TARGET_PULL = 0.3
_DESCENT_STEPS = 100


def powers(rates: Floats) -> tuple[Floats, Floats, Floats]:
    """A surface's columns for each run: the rates less `_CENTRE`, all products of two, and their cubes."""
    x = rates - _CENTRE
    first, second = np.triu_indices(x.shape[1])
    return x, x[:, first] * x[:, second], x**3


def as_polynomial(bowl: Bowl) -> Floats:
    """The coefficients of `powers` that give `bowl`, up to a constant."""
    products = (2 * bowl.curvature - np.diag(np.diag(bowl.curvature)))[np.triu_indices(len(bowl.bottom))]
    return np.concatenate([2 * bowl.curvature @ (_CENTRE - bowl.bottom), products, np.zeros_like(bowl.bottom)])


@dataclass(frozen=True, eq=False)
class Surfaces:
    """Arrays are [versions, cells, stages], with zeros after the last stage of a shorter cell."""

    cells: Sequence[CellRuns]
    linear: Floats
    quadratic: Floats  # [versions, cells, stages, stages]
    cubic: Floats
    bottoms: Floats
    """Of the shared bowl."""

    @classmethod
    def of(cls, cells: Sequence[CellRuns], polynomials: Sequence[Floats], bottoms: Sequence[Floats]) -> Self:
        """From each cell's [versions, coefficients of `powers`] and [versions, stages]."""
        shape = len(bottoms[0]), len(cells), max(len(cell.stages) for cell in cells)
        linear, cubic, padded_bottoms = np.zeros((3, *shape))
        upper = np.zeros((*shape, shape[-1]))
        for index, (polynomial, bottom) in enumerate(zip(polynomials, bottoms, strict=True)):
            n = bottom.shape[1]
            linear[:, index, :n], products, cubic[:, index, :n] = np.split(polynomial, [n, -n], axis=1)
            upper[:, index, *np.triu_indices(n)] = products
            padded_bottoms[:, index, :n] = bottom
        return cls(cells, linear, (upper + upper.swapaxes(-1, -2)) / 2, cubic, padded_bottoms)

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
        return self._descend(self.bottoms, _TARGET_PULL * self.mean_curvature)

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
