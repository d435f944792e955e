"""Full grids of final losses for the search benchmark: recorded, or made up from sparser cells."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy import linalg, optimize
from scipy.spatial.distance import cdist

from dropout_decay import InputError
from dropout_decay.schedules.schedule import Stage

# Taken in turn, so that nothing is tuned to one spacing.
SYNTHETIC_LEVELS = ((0, 0.1, 0.2, 0.3, 0.45, 0.6), (0, 0.12, 0.24, 0.36, 0.48, 0.6), (0, 0.05, 0.15, 0.25, 0.4, 0.55))
_NOISE_POWER = 3  # runs that share a part of their stages share its cube of their noise
_RISE = 0.1  # nats per unit of rate


def runs_of(rows):
    """One cell's stages, with each run's rates and final loss. A diverged run's is infinite."""
    facts = rows[["params", "unique_tokens", "sampled_tokens", "stage"]].drop_duplicates("stage").sort_values("stage")
    wide = rows.pivot(index=["run", "seed"], columns="stage", values=["dropout", "val_loss"]).sort_index(axis=1)
    stages = [Stage(*values, len(facts)) for values in facts.to_numpy().tolist()]
    return stages, wide["dropout"].to_numpy().round(6), wide["val_loss"].iloc[:, -1].fillna(np.inf).to_numpy()


@dataclass(frozen=True)
class Grid:
    cell: str
    stages: list[Stage]
    levels: list[np.ndarray]
    losses: np.ndarray
    """An axis for each stage, indexed by its levels."""

    @classmethod
    def of(cls, rows):
        if rows["cell"].nunique() != 1:
            raise InputError(f"A grid is one cell, but this table has {rows['cell'].nunique()}.")
        stages, rates, losses = runs_of(rows)
        levels, paths = zip(*(np.unique(column, return_inverse=True) for column in rates.T), strict=True)
        shape = tuple(map(len, levels))
        if (n_paths := len(np.unique(rates, axis=0))) < np.prod(shape, dtype=float):
            raise InputError(f"This is not a full grid: it has {n_paths} of the paths through {shape} levels.")
        places = np.ravel_multi_index(paths, shape)
        means = np.bincount(places, losses) / np.bincount(places)
        return cls(rows["cell"].iloc[0], stages, list(levels), means.reshape(shape))

    def path(self, rates):
        return tuple(int(np.abs(levels - rate).argmin()) for levels, rate in zip(self.levels, rates, strict=True))

    def rates(self, path):
        return [float(levels[index]) for levels, index in zip(self.levels, path, strict=True)]


def smooth_fit(rates, losses):
    """A quadratic plus a smooth remainder, as a Gaussian process's mean, and the spread of what it leaves."""
    gaps = losses - losses.mean()

    def kernel(scales, some, others):
        quadratic, remainder, _, *reach = scales
        products = (some - 0.25) @ (others - 0.25).T
        distances = cdist(some / reach, others / reach, "sqeuclidean")
        return quadratic**2 * (1 + 4 * products) ** 2 + remainder**2 * np.exp(-distances / 2)

    def factor(scales):
        return linalg.cho_factor(kernel(scales, rates, rates) + scales[2] ** 2 * np.eye(len(rates)))

    def deviance(log_scales):
        cholesky = factor(np.exp(log_scales))
        return gaps @ linalg.cho_solve(cholesky, gaps) + 2 * np.log(np.diag(cholesky[0])).sum()

    bounds = np.log([(0.01, 1), (0.001, 1), (0.0005, 0.02), *[(0.2, 3)] * rates.shape[1]])
    scales = np.exp(optimize.minimize(deviance, bounds.mean(1), bounds=bounds, tol=1e-4).x)
    weights = linalg.cho_solve(factor(scales), gaps)
    return lambda points: losses.mean() + kernel(scales, points, rates) @ weights, scales[2]


def synthetic_grids(cells, noise, seed=0):
    """A smooth fit of each cell, plus `noise` times the noise that it leaves, shared by runs that begin alike."""
    rng = np.random.default_rng(seed)
    for (name, rows), levels in zip(cells.groupby("cell"), itertools.cycle(SYNTHETIC_LEVELS)):
        stages, rates, losses = runs_of(rows)
        n_stages, is_finite = len(stages), np.isfinite(losses)
        points = np.array(list(itertools.product(levels, repeat=n_stages)))
        # A fit invents valleys where nothing was run, so beyond the rates that were tried the loss simply rises.
        tried = np.minimum(points, np.quantile(rates, 0.95, axis=0))
        predict, left = smooth_fit(rates[is_finite], losses[is_finite])
        surface = (predict(tried) + _RISE * (points - tried).sum(1)).reshape((len(levels),) * n_stages)
        for end, share in enumerate(np.diff(np.linspace(0, 1, n_stages + 1) ** _NOISE_POWER), 1):
            shape = (len(levels),) * end + (1,) * (n_stages - end)
            surface += rng.normal(0, noise * left * share**0.5, shape)
        yield Grid(name, stages, [np.array(levels)] * n_stages, surface)
