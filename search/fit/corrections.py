"""From runs to surfaces: the shared quadratic, plus what each cell's own runs add.

Near its best fit the quadratic is linear in its parameters, so it and the additions are one ridge regression. How
much cells differ is estimated by marginal likelihood: a cell with few runs keeps the quadratic, and one with many gets
a surface of its own.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from scipy import linalg, optimize

from dropout_decay.search.fit.cell_runs import CellRuns, Floats
from dropout_decay.search.fit.surfaces import Quadratic, QuadraticModel, Surfaces, as_polynomial, powers

# The logarithms of the noise, and of the spread between cells (as a share of a cell's depth) of: the linear,
# quadratic and cubic coefficients, and a shift of the optimum at all stages together.
_USUAL_LOG_SPREADS = np.log([0.05, 0.02, 0.05, 0.05, 0.03])
_WIDE_LOG_SPREADS = np.log([0.05, 1.0, 1.0, 1.0, 1.0])
_WELL_EXPLAINED = 0.5
_LOG_SPREAD_DEVIATION = 2.0
_LOG_SPREAD_BOUNDS = (-11.0, 2.0)
_DEPTH_SPREAD = 0.7
_NUDGE = 1e-5


class _Block:
    """One cell's part of the regression. Its unknowns are its own, then the quadratic's parameters."""

    def __init__(
        self, cell: CellRuns, depth: float, quadratic: Quadratic, nudged: Sequence[Quadratic], parameters: Floats
    ) -> None:
        blocks, polynomial = powers(cell.rates), as_polynomial(quadratic)
        shift = as_polynomial(Quadratic(quadratic.optimum + 1, quadratic.curvature)) - polynomial
        shared = np.column_stack([as_polynomial(other) - polynomial for other in nudged]) / _NUDGE
        self.n_own = len(polynomial) + 2
        self._group_sizes = [*(block.shape[1] for block in blocks), 1, 1, len(parameters)]
        self._directions = depth * np.column_stack([np.eye(len(polynomial)), shift, polynomial, shared])
        # Moved back to the prior mean, so that every unknown's prior is about zero.
        self._origin = depth * (polynomial - shared @ parameters)
        self._optimum_slopes = np.array([other.optimum - quadratic.optimum for other in nudged]) / _NUDGE
        self._optimum_origin = quadratic.optimum - parameters @ self._optimum_slopes

        contrasts = cell.contrasts(np.hstack(blocks))
        self.columns = contrasts @ self._directions
        self.observed = cell.contrasts(cell.final_losses) - contrasts @ self._origin
        self.gram = self.columns.T @ self.columns

    def spreads(self, log_spreads: Floats) -> Floats:
        return np.repeat([*np.exp(log_spreads[1:]), _DEPTH_SPREAD, 1.0], self._group_sizes)

    def polynomials(self, unknowns: Floats) -> Floats:
        return np.asarray(self._origin + (self._directions @ unknowns).T)

    def optima(self, unknowns: Floats) -> Floats:
        return np.asarray(self._optimum_origin + unknowns[self.n_own :].T @ self._optimum_slopes)


class _Ridge:
    """The regression at given spreads. Each cell's own unknowns are eliminated, so cost is linear in the cells."""

    def __init__(self, blocks: Sequence[_Block], log_spreads: Floats) -> None:
        self.blocks, self.noise = blocks, float(np.exp(log_spreads[0]))
        self.spreads = [block.spreads(log_spreads) for block in blocks]
        self._eliminated, self.log_determinant = [], 0.0
        self._shared_precision = np.eye(len(blocks[0].gram) - blocks[0].n_own)
        for block, spreads in zip(blocks, self.spreads, strict=True):
            gram, n = block.gram * np.outer(spreads, spreads) / self.noise**2, block.n_own
            factor = linalg.cho_factor(gram[:n, :n] + np.eye(n), check_finite=False)
            following = linalg.cho_solve(factor, gram[:n, n:], check_finite=False)
            self._shared_precision += gram[n:, n:] - gram[n:, :n] @ following
            self._eliminated.append((factor, following))
            self.log_determinant += 2 * np.log(factor[0].diagonal()).sum()
        self.log_determinant += np.linalg.slogdet(self._shared_precision)[1]

    def solve(self, observed: Sequence[Floats], rng: np.random.Generator | None = None) -> list[Floats]:
        """Each cell's [unknowns, versions] for its [runs, versions]. With `rng`, the prior means are drawn too."""
        n_versions = observed[0].shape[1]

        def prior_means(n: int) -> Floats:
            return rng.normal(size=(n, n_versions)) if rng else np.zeros((n, n_versions))

        shared_moments, own = prior_means(len(self._shared_precision)), []
        for block, spreads, seen, (factor, following) in zip(
            self.blocks, self.spreads, observed, self._eliminated, strict=True
        ):
            moments = spreads[:, None] * (block.columns.T @ seen) / self.noise**2
            own_moments = moments[: block.n_own] + prior_means(block.n_own)
            shared_moments += moments[block.n_own :] - following.T @ own_moments
            own.append(linalg.cho_solve(factor, own_moments, check_finite=False))
        shared = np.linalg.solve(self._shared_precision, shared_moments)
        return [
            spreads[:, None] * np.vstack([alone - following @ shared, shared])
            for spreads, alone, (_, following) in zip(self.spreads, own, self._eliminated, strict=True)
        ]

    @cached_property
    def unknowns(self) -> list[Floats]:
        return self.solve([block.observed[:, None] for block in self.blocks])

    @cached_property
    def residuals(self) -> list[Floats]:
        return [block.observed - block.columns @ of[:, 0] for block, of in zip(self.blocks, self.unknowns, strict=True)]

    @cached_property
    def penalised_squares(self) -> float:
        """In units of the noise's variance."""
        own = sum(
            np.sum((of[:, 0] / spreads)[: block.n_own] ** 2)
            for block, of, spreads in zip(self.blocks, self.unknowns, self.spreads, strict=True)
        )
        shared = np.sum(self.unknowns[0][self.blocks[0].n_own :] ** 2)
        return float(own + shared + np.sum(np.concatenate(self.residuals) ** 2) / self.noise**2)


class SurfaceFit:
    def __init__(self, cells: Sequence[CellRuns]) -> None:
        model = QuadraticModel(cells)
        parameters, depths = model.fit()
        nudged = zip(*(model.quadratics(parameters + step) for step in _NUDGE * np.eye(len(parameters))), strict=True)
        blocks = [
            _Block(cell, depth, quadratic, others, parameters)
            for cell, depth, quadratic, others in zip(cells, depths, model.quadratics(parameters), nudged, strict=True)
        ]
        self._cells, self._n_contrasts = cells, sum(cell.n_contrasts for cell in cells)

        def deviance(log_spreads: Floats) -> float:
            ridge = _Ridge(blocks, log_spreads)
            surprise = np.sum(((log_spreads - _USUAL_LOG_SPREADS) / _LOG_SPREAD_DEVIATION) ** 2)
            total = ridge.penalised_squares + ridge.log_determinant + 2 * self._n_contrasts * log_spreads[0] + surprise
            return float(total / self._n_contrasts)

        bounds = [_LOG_SPREAD_BOUNDS] * len(_USUAL_LOG_SPREADS)

        def descend(start: Floats) -> Floats:
            return np.asarray(optimize.minimize(deviance, start, bounds=bounds, options={"eps": 1e-4, "ftol": 1e-5}).x)

        self._ridge = _Ridge(blocks, usual := descend(_USUAL_LOG_SPREADS))
        # From the usual start, cells that are unlike the quadratic can pass for noise.
        if self.explained_variance < _WELL_EXPLAINED:
            self._ridge = _Ridge(blocks, min(usual, descend(_WIDE_LOG_SPREADS), key=deviance))
        self.surfaces = self._surfaces(self._ridge.unknowns)

    @property
    def explained_variance(self) -> float:
        """Of the weighted differences between runs, after allowing for what was fitted."""
        total = sum(np.sum(cell.contrasts(cell.final_losses) ** 2) for cell in self._cells)
        return float(1 - self._n_contrasts * self._ridge.noise**2 / total)

    def resample(self, n_versions: int, rng: np.random.Generator) -> Surfaces:
        """A wild bootstrap: the surfaces fitted again, with each run's residual added at a random multiple."""
        ridge = self._ridge
        squares = np.sum(np.concatenate(ridge.residuals) ** 2)
        # Residuals are smaller than the noise, which is itself known only from so many of them.
        freedom = max(3.0, squares / ridge.noise**2)
        stretch = ridge.noise * np.sqrt(self._n_contrasts / squares * freedom / rng.chisquare(freedom, n_versions))
        observed = [
            block.observed[:, None] + stretch * left[:, None] * rng.normal(size=(len(left), n_versions))
            for block, left in zip(ridge.blocks, ridge.residuals, strict=True)
        ]
        return self._surfaces(ridge.solve(observed, rng))

    def _surfaces(self, unknowns: Sequence[Floats]) -> Surfaces:
        pairs = list(zip(self._ridge.blocks, unknowns, strict=True))
        polynomials, optima = [b.polynomials(of) for b, of in pairs], [b.optima(of) for b, of in pairs]
        return Surfaces.of(self._cells, polynomials, optima)
