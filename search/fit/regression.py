"""The formula whose rates have the least final loss on the cells' surfaces, and the choice of its form.

A formula's `parameters` here are an array [versions, its coefficients then its floor and ceiling].
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from dropout_decay.schedules.formula.frozen import FormScore
from dropout_decay.schedules.formula.terms import PUBLISHED, Form, Formula, check_form, term_values
from dropout_decay.search.fit.cell_runs import CellRuns, Floats
from dropout_decay.search.fit.surfaces import Surfaces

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


_FURTHER_TERMS: tuple[list[str], ...] = (
    *([], ["last_stage"], ["time_left"], ["saturating_repeats"], ["difficulty"]),
    *(["last_stage", "time_left"], ["last_stage", "saturating_repeats"], ["last_stage", "difficulty"]),
)
BUILT_IN_FORMS = tuple(check_form(["capacity", "repetition", *further]) for further in _FURTHER_TERMS)
# To be clearly better, a form must save this many nats for each further term, and this many standard errors.
_LEAST_SAVING = 0.0005
_STANDARD_ERRORS = 1.0
# With one size left, nothing could tell how the rates follow it.
_FEWEST_GROUPS = {"cells": 2, "sizes": 3, "corpora": 2}


@dataclass(frozen=True)
class _Candidate:
    regression: Regression
    regrets: dict[str, float]
    losses: Floats
    """[versions, cells]: on the resampled surfaces, when the cell was left out."""

    @property
    def n_terms(self) -> int:
        return len(self.regression.form)

    @property
    def regret(self) -> float:
        return float(np.mean(list(self.regrets.values())))

    @property
    def fitted_loss(self) -> float:
        regression = self.regression
        return float(regression.surfaces(clamped_rates(regression.values, regression.parameters)).mean())

    def clearly_beats(self, simpler: _Candidate) -> bool:
        savings = simpler.losses - self.losses
        # The runs' noise reaches all cells together through the shared quadratic, so it does not average out.
        variance = savings.mean(1).var() + savings.mean(0).var(ddof=1) / savings.shape[1]
        least = _LEAST_SAVING * (self.n_terms - simpler.n_terms)
        # Among a few cells, a needless term can win the left-out ones by noise; it then saves nothing on the rest.
        fits_better = simpler.fitted_loss - self.fitted_loss > least
        return bool(fits_better and simpler.regret - self.regret > max(least, _STANDARD_ERRORS * variance**0.5))


def _groupings(cells: Sequence[CellRuns]) -> dict[str, list[int]]:
    """For each way of leaving cells out that these cells allow, the number of each cell's group."""
    labels: dict[str, Sequence[Hashable]] = {
        "cells": range(len(cells)),
        "sizes": [cell.stages[0].params for cell in cells],
        "corpora": [cell.corpus for cell in cells],
    }
    groups = {way: list(dict.fromkeys(of_cells)) for way, of_cells in labels.items()}
    return {
        way: [groups[way].index(label) for label in labels[way]]
        for way in labels
        if len(groups[way]) >= _FEWEST_GROUPS[way]
    }


def _try_form(form: Form, surfaces: Surfaces, resampled: Surfaces) -> _Candidate:
    regression, least = Regression(form, surfaces), surfaces(surfaces.best_rates)
    regrets, losses = {}, []
    for way, groups in _groupings(surfaces.cells).items():
        is_kept = np.arange(max(groups) + 1)[:, None] != groups
        parameters = regression.solve(surfaces, is_kept.astype(float), regression.parameters)
        rates = clamped_rates(regression.values, parameters)[groups, range(len(groups))]
        regrets[way] = float((surfaces(rates) - least).clip(0).mean())
        losses.append(resampled(rates))
    return _Candidate(regression, regrets, np.mean(losses, axis=0))


def choose_form(forms: Sequence[Form], surfaces: Surfaces, resampled: Surfaces) -> tuple[Regression, list[FormScore]]:
    """The simplest form that no longer one clearly beats, and how each form did."""
    candidates = [_try_form(form, surfaces, resampled) for form in forms]
    chosen = next(
        candidate
        for candidate in sorted(candidates, key=lambda candidate: (candidate.n_terms, candidate.regret))
        if not any(other.n_terms > candidate.n_terms and other.clearly_beats(candidate) for other in candidates)
    )
    scores = [
        FormScore(terms=of.regression.form, regret=of.regret, regret_leaving_out=of.regrets, is_chosen=of is chosen)
        for of in candidates
    ]
    return chosen.regression, scores
