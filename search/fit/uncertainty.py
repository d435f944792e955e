"""How well the runs pin a formula down, and which further cell would pin it down most."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from dropout_decay.model.protocol import Protocol
from dropout_decay.schedules.formula.frozen import Interval, NextCell, RateIntervals
from dropout_decay.schedules.formula.terms import term_values
from dropout_decay.schedules.schedule import Stage
from dropout_decay.search.fit.cell_runs import Floats
from dropout_decay.search.fit.regression import Regression, clamped_rates, rate_slopes
from dropout_decay.search.fit.surfaces import Surfaces

_PERCENTILES = (2.5, 97.5)
_FEWEST_DEGREES_OF_FREEDOM = 2
# The next cell is an existing one with its size, caps and steps each kept, halved or doubled.
_FACTORS = (1.0, 0.5, 2.0)


class Bootstrap:
    """The formula fitted again on resampled surfaces, for the runs' noise, and on reweighted cells, for scatter."""

    def __init__(self, regression: Regression, resampled: Surfaces, rng: np.random.Generator) -> None:
        n_versions, n_cells = resampled.linear.shape[:2]
        even = regression.solve(resampled, np.ones((n_versions, n_cells)), regression.parameters)
        weights = n_cells * rng.dirichlet(np.ones(n_cells), n_versions)
        reweighted = regression.solve(regression.surfaces, weights, regression.parameters)
        # Reweighting a few cells understates their scatter. This is Student's correction for it.
        freedom = max(_FEWEST_DEGREES_OF_FREEDOM, n_cells - len(regression.form) - 1)  # one more for the clamps
        stretch = np.sqrt((n_cells + 1) / rng.chisquare(freedom, (n_versions, 1)))
        self._regression, self._resampled = regression, resampled
        self._parameters = regression.bounded(even + stretch * (reweighted - regression.parameters))

    def coefficients(self) -> dict[str, Interval]:
        found = intervals(self._regression.parameters[0], self._parameters)
        return dict(zip(self._regression.form, found[:-2], strict=True))

    def rates(self) -> tuple[RateIntervals, ...]:
        """Of each fitted cell, then of the reference protocol."""
        rates = []
        for name, stages in self._protocols():
            values = self._values(stages)
            fitted, drawn = (clamped_rates(values, of)[:, 0] for of in (self._regression.parameters, self._parameters))
            rates.append(RateIntervals(name=name, rates=intervals(fitted[0], drawn)))
        return tuple(rates)

    def next_cell(self) -> NextCell:
        """The cell that would most shrink the variance of the rates, half for the reference protocol's."""
        regression, cells = self._regression, self._resampled.cells
        covariance = np.cov(self._parameters.T)
        *fitted, reference = (self._information(stages) for _, stages in self._protocols())
        importance = np.mean(fitted, axis=0) + reference
        # A further cell would show its best rates about as well as the fitted ones do.
        misses = self._resampled.targets - clamped_rates(regression.values, regression.parameters)
        miss_variance = np.mean(misses[:, self._resampled.is_stage > 0] ** 2) + 1e-12

        def variance_after(stages: Sequence[Stage]) -> float:
            shrinkage = np.eye(len(covariance)) + covariance @ self._information(stages) / miss_variance
            return float(np.trace(importance @ np.linalg.solve(shrinkage, covariance)))

        options = list(product(cells, _FACTORS, _FACTORS, _FACTORS))
        cell, *factors = min(options, key=lambda option: variance_after(_scaled(option[0].stages, *option[1:])))
        first = _scaled(cell.stages, *factors)[0]
        return NextCell(
            params=first.params,
            first_cap=first.unique_tokens,
            tokens_per_stage=first.sampled_tokens,
            like=cell.name,
            steps_factor=factors[-1],
        )

    def _protocols(self) -> list[tuple[str, Sequence[Stage]]]:
        cells = self._resampled.cells
        difficulties = [cell.difficulty for cell in cells if cell.difficulty is not None]
        usual = float(np.mean(difficulties)) if difficulties else None
        reference = [replace(stage, difficulty=usual) for stage in Protocol().stages]
        return [*((cell.name, cell.stages) for cell in cells), ("reference protocol", reference)]

    def _values(self, stages: Sequence[Stage]) -> Floats:
        return np.array([term_values(self._regression.form, stages)])

    def _information(self, stages: Sequence[Stage]) -> Floats:
        slopes = rate_slopes(self._values(stages), self._regression.parameters)[0, 0]
        return np.asarray(slopes.T @ slopes)


def intervals(estimates: Floats, drawn: Floats) -> tuple[Interval, ...]:
    lows, highs = np.percentile(drawn, _PERCENTILES, axis=0, method="weibull")
    return tuple(
        Interval(estimate=estimate, low=min(low, estimate), high=max(high, estimate))
        for estimate, low, high in zip(estimates, lows, highs, strict=True)
    )


def _scaled(stages: Sequence[Stage], size: float, caps: float, steps: float) -> list[Stage]:
    return [
        replace(
            stage,
            params=max(1, round(size * stage.params)),
            unique_tokens=max(1, round(caps * stage.unique_tokens)),
            sampled_tokens=max(1, round(steps * stage.sampled_tokens)),
        )
        for stage in stages
    ]
