"""The formula whose rates have the least final loss on the cells' surfaces.

A formula's `parameters` here are an array [versions, its coefficients then its floor and ceiling].
"""

import numpy as np

from dropout_decay.schedules.formula import PUBLISHED, Form, Formula, term_values
from dropout_decay.search.cell_runs import Floats
from dropout_decay.search.surfaces import Surfaces

# Early stages barely move the final loss, so loss alone would trade their rates away for a slightly better
# last stage, and extrapolate badly. Distance from each surface's target therefore costs too, at this multiple
# of the surfaces' mean curvature.
RESTRAINT = 1.0
# Settles, at the published values, what the cells leave open: a clamp that no rate reaches, say.
_RIDGE = 1e-4
# A form that misses its targets would bend its slopes to suit the most extreme cells. So the slopes are drawn
# towards the published ones by this multiple of the squared misses: not at all, if the form is exactly right.
_SHRINKAGE = 3.0
_FLOOR_BOUNDS = (0.0, 0.1)
_LOWEST_CEILING = 0.5
_MOST_STEPS = 40


def clamped_rates(values: Floats, parameters: Floats) -> Floats:
    """[versions, cells, stages], from the terms' values [cells, stages, terms]."""
    return _pressures(values, parameters).clip(parameters[:, -2, None, None], parameters[:, -1, None, None])


def _pressures(values: Floats, parameters: Floats) -> Floats:
    return np.asarray(np.tensordot(parameters[:, :-2], values, (1, 2)))


def rate_slopes(values: Floats, parameters: Floats) -> Floats:
    """[versions, cells, stages, parameters]: the derivatives of `clamped_rates`."""
    pressures = _pressures(values, parameters)[..., None]
    below, above = pressures < parameters[:, -2, None, None, None], pressures > parameters[:, -1, None, None, None]
    return np.concatenate([values * ~(below | above), below, above], axis=-1)


class Regression:
    """One form, fitted to given surfaces."""

    def __init__(self, form: Form, surfaces: Surfaces) -> None:
        self.form, self.surfaces = form, surfaces
        self.values = surfaces.padded([np.array(term_values(form, cell.stages)) for cell in surfaces.cells])
        coefficients = [PUBLISHED.coefficients.get(name, 0.0) for name in form]
        self._published = np.array([*coefficients, PUBLISHED.floor, PUBLISHED.ceiling])
        self._lowest = np.array([*[-np.inf] * len(form), _FLOOR_BOUNDS[0], _LOWEST_CEILING])
        self._highest = np.array([*[np.inf] * len(form), _FLOOR_BOUNDS[1], surfaces.highest_rate])

        # The clamps leave flat regions, so it starts both from the published formula and from the targets.
        nearest = np.linalg.lstsq(self.values.reshape(-1, len(form)), surfaces.targets.ravel())[0]
        starts = np.array([self._published, [*nearest, *self._published[-2:]]])
        is_slope = np.array([name not in ("intercept", "last_stage") for name in form] + [False, False])
        self._ridges = np.full(len(is_slope), _RIDGE)
        self._ridges += is_slope * _SHRINKAGE * self._misses(surfaces, self._best_from(starts)).sum()
        self.parameters = self._best_from(starts)

    def _best_from(self, starts: Floats) -> Floats:
        weights = np.ones((len(starts), len(self.surfaces.cells)))
        ends = self.solve(self.surfaces, weights, starts)
        return ends[[np.argmin(self._cost(self.surfaces, weights, ends))]]

    def formula(self, ramp: float) -> Formula:
        *coefficients, floor, ceiling = self.parameters[0].tolist()
        coefficients_by_name = dict(zip(self.form, coefficients, strict=True))
        return Formula(coefficients=coefficients_by_name, floor=floor, ceiling=ceiling, ramp=ramp)

    def bounded(self, parameters: Floats) -> Floats:
        return parameters.clip(self._lowest, self._highest)

    def _misses(self, surfaces: Surfaces, parameters: Floats) -> Floats:
        """[versions, cells]: the squared distance of the rates from their targets."""
        rates = clamped_rates(self.values, parameters)
        return np.asarray((surfaces.is_stage * (rates - surfaces.targets) ** 2).sum(-1))

    def _cost(self, surfaces: Surfaces, weights: Floats, parameters: Floats) -> Floats:
        losses = surfaces(clamped_rates(self.values, parameters)) / self.surfaces.mean_curvature
        by_cell = losses + RESTRAINT * self._misses(surfaces, parameters)
        return np.asarray((weights * by_cell).sum(-1) + (parameters - self._published) ** 2 @ self._ridges)

    def solve(self, surfaces: Surfaces, weights: Floats, start: Floats) -> Floats:
        """Gauss-Newton for every version at once, each with its own weights [versions, cells]."""
        heights, axes = np.linalg.eigh(self.surfaces.quadratic[0] / self.surfaces.mean_curvature)
        metric = axes * (heights.clip(0) + RESTRAINT)[:, None] @ axes.swapaxes(-1, -2)  # convex, unlike the surfaces
        parameters = np.broadcast_to(start, (len(weights), start.shape[1]))
        cost, stride = self._cost(surfaces, weights, parameters), np.ones((len(weights), 1))
        for _ in range(_MOST_STEPS):
            step = stride * self._step(surfaces, weights, parameters, metric)
            if np.abs(step).max() < 1e-5:
                break
            tried = self.bounded(parameters + step)
            tried_cost = self._cost(surfaces, weights, tried)
            is_better = (tried_cost < cost)[:, None]
            parameters, cost = np.where(is_better, tried, parameters), np.minimum(cost, tried_cost)
            stride = np.where(is_better, np.minimum(1, 2 * stride), stride / 4)
        return parameters

    def _step(self, surfaces: Surfaces, weights: Floats, parameters: Floats, metric: Floats) -> Floats:
        rates = clamped_rates(self.values, parameters)
        slopes = rate_slopes(self.values, parameters) * surfaces.is_stage[..., None]
        pull = surfaces.slope(rates) / self.surfaces.mean_curvature / 2 + RESTRAINT * (rates - surfaces.targets)
        by_stage = len(weights), surfaces.is_stage.size, -1
        weighted = (weights[..., None, None] * slopes).reshape(by_stage).swapaxes(1, 2)
        gradient = (weighted @ pull.reshape(by_stage))[..., 0] + self._ridges * (parameters - self._published)
        is_free = np.where(gradient > 0, parameters > self._lowest, parameters < self._highest)
        hessian = weighted @ (metric @ slopes).reshape(by_stage) * (is_free[:, None] & is_free[..., None])
        hessian += np.diag(self._ridges)
        return np.asarray(-np.linalg.solve(hessian, (gradient * is_free)[..., None])[..., 0])
