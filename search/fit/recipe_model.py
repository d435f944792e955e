"""The final loss as a function of several knobs at once, in all cells together.

    final loss = level[cell, seed] + depth[cell] × |R u|²,    u = a few directions of (settings − optimum)

Each knob's optimum is a sum of terms, on that knob's scale, plus an offset for the cell. The directions are each knob's
mean distance from it, and for a knob that varies by stage also its tilt and its last stage. R lets any direction stand
in for any other, as weight decay does for dropout. Every parameter is in standard deviations from its prior mean.
"""

from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from dropout_decay.schedules.formula.terms import Form, term_values
from dropout_decay.schedules.knobs import HIGHEST_RATE, formula_knobs
from dropout_decay.search.fit.cell_runs import CellRuns, Floats

# The priors. docs/fitting.md says how they were chosen.
_USUAL_SLOPES = {
    "dropout": {"log-params": 0.1, "log-tokens": -0.1, "log-epochs": 0.15, "growth-ahead": 0.2, "fully-grown": -0.05},
    "lr": {"log-params": -0.5, "log-batch": 0.3},
    "weight_decay": {
        "log-epochs": 0.5,
        "log-tokens": -0.3,
        "log-params": 0.3,
        "growth-ahead": 0.15,
        "fully-grown": -0.2,
    },
    "batch_size": {"log-tokens": 0.5},
}
_SLOPE_SDS, _SLOPE_SD = {"dropout": 0.1, "warmup": 0.15, "cooldown": 0.15}, 0.3
# Runs pin the product of the learning rate and weight decay far better than either, and the rate would drift with it.
# The decay also stands in for dropout, whose rates are known to follow the ratio of size to tokens.
_SLOPE_SDS_WITH_DECAY = {
    "lr": {"log-tokens": 0.07, "log-growing-epochs": 0.15, "excess-difficulty": 0.07},
    "dropout": {"log-params": 0.02, "log-tokens": 0.02},
    "weight_decay": {"log-growing-epochs": 0.5},
}
_SCATTERS, _SCATTER = {"dropout": 0.02, "lr": 0.05}, 0.08  # of a cell's optimum about the formula's
_USUAL_DEPTH, _LOG_DEPTH_SD, _LOG_SCALE_SD = 1.6, 0.4, 0.8
_MIXING_SD, _SKEW_SD = 0.3, 0.7
_TILT_SCALE, _LAST_SCALE, _SINGLE_STAGE_SHARE = 0.3, 0.2, 0.05
_NEAR_THE_BEST, _TAPER, _RUNS_PER_DIRECTION = 0.002, 2, 6
_REACH, _LEAST_SPREAD = 2.0, 0.01
_LEAST_NOISE, _NUDGE = 1e-3, 1e-5


def _slope_prior(knob: str, term: str, knobs: Container[str]) -> tuple[float, float]:
    """Its mean and standard deviation, where `knobs` are fitted together."""
    narrowed = _SLOPE_SDS_WITH_DECAY.get(knob, {}).get(term) if "weight_decay" in knobs else None
    return _USUAL_SLOPES.get(knob, {}).get(term, 0.0), narrowed or _SLOPE_SDS.get(knob, _SLOPE_SD)


def _directions(cell: CellRuns) -> Floats:
    """[stages, 3]: the weights that give a knob's level, its tilt and its last stage."""
    ends = np.array([stage.sampled_tokens for stage in cell.stages]) / cell.stages[-1].sampled_tokens
    shares = np.diff(ends, prepend=0)
    is_last = np.arange(len(ends)) == len(ends) - 1
    return np.column_stack([shares, shares * 3**0.5 * (2 * ends - shares - 1), is_last - shares])


class RecipeModel:
    """Arrays are [runs or cells, stages, knobs], with zeros after the last stage of a shorter cell."""

    def __init__(self, cells: Sequence[CellRuns], forms: Mapping[str, Form], by_stage: Sequence[str]) -> None:
        self.cells, self.forms, self.knobs = cells, forms, [formula_knobs()[name] for name in forms]
        self._n_stages, n_knobs = max(len(cell.stages) for cell in cells), len(forms)
        self._of_run = np.repeat(np.arange(len(cells)), [len(cell.seeds) for cell in cells])
        self._levels = np.unique(
            [self._of_run, np.concatenate([of.seeds for of in cells])], axis=1, return_inverse=True
        )[1]
        self._settings = np.concatenate([self.scaled(cell) for cell in cells])
        self._losses = np.concatenate([cell.final_losses for cell in cells])
        self._along = np.array([self._padded(_directions(cell)) for cell in cells])
        self._is_used = np.array([[True, name in by_stage, name in by_stage] for name in forms])
        best = np.array([self._losses[self._levels == level].min() for level in range(self._levels.max() + 1)])
        self._excess = self._losses - best[self._levels]
        self._weigh(self._excess)
        self._is_log = np.array([knob.least is not None for knob in self.knobs])
        self._lows = np.where(self._is_log, -np.inf, 0.0)
        self._highs = np.array([of.scaled(of.high) if of.least else HIGHEST_RATE for of in self.knobs])

        # Terms are centred, so that an intercept's prior can be the setting of the best runs.
        values = [
            np.array([self._padded(np.array(term_values(of, cell.stages))) for cell in cells]) for of in forms.values()
        ]
        self._centres = [
            np.append(np.einsum("cs,cst->t", self._along[..., 0], of)[:-1] / len(cells), 0) for of in values
        ]
        self._values = [of - centre for of, centre in zip(values, self._centres, strict=True)]
        usual = np.average(
            np.einsum("rs,rsk->rk", self._along[self._of_run, :, 0], self._settings), 0, self._weights**4
        )
        priors = [
            [*(_slope_prior(name, term, forms) for term in form[:-1]), (at, 1.0)]
            for (name, form), at in zip(forms.items(), usual, strict=True)
        ]
        self._ends = np.cumsum([len(of) for of in priors])
        self._prior_means, self._prior_sds = np.concatenate(priors).T
        scales = np.outer([(_USUAL_DEPTH * of.curvature) ** 0.5 for of in self.knobs], [1, _TILT_SCALE, _LAST_SCALE])
        self._scales = scales[self._is_used]
        self._first_directions = np.cumsum([0, *self._is_used.sum(1)[:-1]])
        self._pairs = np.triu_indices(len(self._scales), 1)
        self._splits = np.cumsum([self._ends[-1], len(self._scales), len(self._pairs[0]), n_knobs])
        self._scatters = np.array([_SCATTERS.get(name, _SCATTER) for name in forms])
        self.n_shared, self._n_own = int(self._splits[-1]), n_knobs + 1
        self.parameters, self.noise = np.zeros(self.n_shared + self._n_own * len(cells)), 0.3
        self._trust = np.ones(len(self._losses))
        self._of_row = np.append(self._of_run, np.repeat(np.arange(len(cells)), len(self._scales)))

    def _weigh(self, excess: Floats) -> None:
        by_cell = np.split(excess, np.cumsum([len(cell.seeds) for cell in self.cells[:-1]], dtype=int))
        self._weights = np.concatenate(
            [_run_weights(of, _RUNS_PER_DIRECTION * int(self._is_used.sum())) for of in by_cell]
        )

        shares = self._weights**2 / np.bincount(self._of_run, self._weights**2)[self._of_run]
        places = self._in_directions(self._settings, self._along[self._of_run])
        self._explored = np.array([np.bincount(self._of_run, shares * of) for of in places.T]).T
        away = places - self._explored[self._of_run]
        spread = away.T * shares @ away / len(self.cells) + _LEAST_SPREAD**2 * np.eye(len(away.T))
        self._unexplored = np.linalg.cholesky(np.linalg.inv(spread)) / _REACH

    def _in_directions(self, values: Floats, along: Floats) -> Floats:
        return np.asarray((values.swapaxes(1, 2) @ along)[:, self._is_used])

    def _strays(self, parameters: Floats) -> Floats:
        """[cells, directions]: how far each optimum lies from its cell's good runs, in units of their spread.

        Along a valley that the runs hardly explore, noise alone could otherwise put it anywhere.
        """
        optima = self._in_directions(self.in_range(self.optima(parameters)), self._along)
        return np.asarray((optima - self._explored) @ self._unexplored)

    def _padded(self, by_stage: Floats) -> Floats:
        return np.pad(by_stage, [(0, self._n_stages - len(by_stage))] + [(0, 0)] * (by_stage.ndim - 1))

    def scaled(self, cell: CellRuns) -> Floats:
        by_knob = [np.vectorize(of.scaled)(cell.knobs.get(of.name, cell.rates)) for of in self.knobs]
        return self._padded(np.transpose(by_knob, (2, 1, 0))).swapaxes(0, 1)

    def _slopes(self, parameters: Floats) -> list[Floats]:
        return np.split(self._prior_means + self._prior_sds * parameters[: self._ends[-1]], self._ends[:-1])

    def coefficients(self, parameters: Floats) -> dict[str, dict[str, float]]:
        """By knob and term, for terms that are not centred."""
        return {
            name: dict(zip(form, [*slopes[:-1].tolist(), float(slopes[-1] - slopes @ centre)], strict=True))
            for (name, form), slopes, centre in zip(
                self.forms.items(), self._slopes(parameters), self._centres, strict=True
            )
        }

    def optima(self, parameters: Floats, *, with_offsets: bool = True) -> Floats:
        """Before they are held to the knobs' ranges."""
        sums = np.stack([of @ slopes for of, slopes in zip(self._values, self._slopes(parameters), strict=True)], -1)
        offsets = parameters[self.n_shared :].reshape(len(self.cells), 1, -1)[..., 1:] * self._scatters
        return np.asarray(sums + with_offsets * offsets)

    def in_range(self, optima: Floats) -> Floats:
        return optima.clip(self._lows, self._highs)

    def heights(self, parameters: Floats, settings: Floats, of_run: NDArray[np.integer]) -> Floats:
        """Each run's loss above its cell's best. `of_run` are the numbers of their cells."""
        _, log_scales, mixing, skews, own = np.split(parameters, self._splits)
        wanted = self.optima(parameters)[of_run]
        distances, along = settings - (optima := self.in_range(wanted)), self._along[of_run]
        # The loss rises faster on one side: a learning rate that is too high does more harm than one as much too low.
        bend = np.tanh(_SKEW_SD * skews * distances)
        bent, scales = distances * np.exp(bend / 2), self._scales * np.exp(_LOG_SCALE_SD * log_scales)
        directions = self._in_directions(bent, along) * scales
        mixture = np.eye(len(scales))
        mixture[self._pairs] = _MIXING_SD * mixing
        # An optimum beyond the range is a loss that still falls where the range ends.
        apart = _SINGLE_STAGE_SHARE * bent**2 + 2 * (optima - wanted) * distances
        singly = (along[:, None, :, 0] @ apart)[:, 0] @ scales[self._first_directions] ** 2
        depths = np.exp(_LOG_DEPTH_SD * own[:: self._n_own])
        return np.asarray(depths[of_run] * (((directions @ mixture.T) ** 2).sum(1) + singly))

    def _contrasts(self, values: Floats) -> Floats:
        squares = self._weights**2
        levels = np.bincount(self._levels, squares * values) / np.bincount(self._levels, squares)
        return np.asarray(self._weights * (values - levels[self._levels]))

    def _residuals(self, parameters: Floats) -> Floats:
        return self._contrasts(self._losses - self.heights(parameters, self._settings, self._of_run))

    def _cells_misfits(self, parameters: Floats) -> Floats:
        return np.append(self._trust * self._residuals(parameters) / self.noise, self._strays(parameters))

    def _misfits(self, parameters: Floats) -> Floats:
        return np.append(self._cells_misfits(parameters), parameters)

    def _misfit_slopes(self, parameters: Floats) -> Floats:
        """A cell's own parameters touch only its rows, so those of all cells are nudged together."""
        here, slopes = self._cells_misfits(parameters), np.zeros((len(self._of_row), len(parameters)))
        for place in range(self.n_shared + self._n_own):
            nudged, is_own = parameters.copy(), place >= self.n_shared
            nudged[place :: self._n_own if is_own else len(parameters)] += _NUDGE
            columns = place + is_own * self._n_own * self._of_row
            slopes[np.arange(len(here)), columns] = (self._cells_misfits(nudged) - here) / _NUDGE
        return np.vstack([slopes, np.eye(len(parameters))])

    def fit(self, n_rounds: int = 5) -> Self:
        """Runs that fit badly count for less in each round, and the priors count in proportion to the noise left."""
        for number in range(n_rounds):
            if number:
                self._reweigh()
            self.parameters = optimize.least_squares(
                self._misfits, self.parameters, self._misfit_slopes, ftol=1e-3, max_nfev=15
            ).x
        return self

    def _reweigh(self) -> None:
        # By their losses alone, runs that noise had favoured would count most.
        self._weigh((self._excess + self.heights(self.parameters, self._settings, self._of_run).clip(0)) / 2)
        residuals, slopes = self._residuals(self.parameters), self._misfit_slopes(self.parameters)
        n_fitted = len(self.parameters) - np.trace(np.linalg.inv(slopes.T @ slopes))
        freedom = max(1, len(residuals) - self._levels.max() - 1 - n_fitted)
        self.noise = float(np.linalg.norm(self._trust * residuals) / freedom**0.5) + _LEAST_NOISE
        self._trust = (1 + (residuals / self.noise / 3) ** 2) ** -0.5

    @property
    def explained_variance(self) -> float:
        return float(1 - self.noise**2 * len(self._losses) / np.sum(self._contrasts(self._losses) ** 2))

    @cached_property
    def _slopes_at_fit(self) -> Floats:
        return self._misfit_slopes(self.parameters)

    @cached_property
    def without_each_cell(self) -> Floats:
        """[cells, parameters], by one step of Newton's method from the whole fit."""
        slopes, misfits, steps = self._slopes_at_fit, self._misfits(self.parameters), []
        total = slopes.T @ slopes
        for rows in (np.flatnonzero(self._of_row == number) for number in range(len(self.cells))):
            steps.append(np.linalg.solve(total - slopes[rows].T @ slopes[rows], slopes[rows].T @ misfits[rows]))
        return np.asarray(self.parameters + steps)

    def left_out_regret(self, other: RecipeModel) -> float:
        """The loss that this model predicts above a cell's best, under the `other`'s fit to the remaining cells."""
        fitted = [other.optima(of, with_offsets=False)[number] for number, of in enumerate(other.without_each_cell)]
        return float(self.heights(self.parameters, self.in_range(np.array(fitted)), np.arange(len(fitted))).mean())

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        """[count, parameters]: the doubt that the runs leave, plus the jackknife's for cells that stray further."""
        strays = self.without_each_cell - self.parameters
        root = np.linalg.cholesky(np.linalg.inv(self._slopes_at_fit.T @ self._slopes_at_fit))
        own_doubt = rng.normal(size=(count, len(root))) @ root.T
        return np.asarray(self.parameters + own_doubt + rng.normal(size=(count, len(strays))) @ strays)


def _run_weights(excess: Floats, n_near: int) -> Floats:
    """Runs count for less the further they are from the best, where no quadratic holds.

    How far is far depends on the runs at hand: a dense sweep is modelled only about its lowest ones.
    """
    near = np.sort(excess)[min(n_near, len(excess) // 2)] + _NEAR_THE_BEST
    return np.asarray((1 + excess / near) ** -_TAPER / near)
