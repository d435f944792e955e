"""Which runs, in which cells, teach a formula most for their cost.

    final loss = level[cell] + depth[cell] × d' H d + noise,    d = settings − (start + terms × slopes + offset[cell])

All cells share the slopes. For a known depth the loss is linear in them, so the doubt about them is Gaussian, and so is
the regret that it causes: the loss that a formula would leave above the best one, averaged over the cells.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dropout_decay.schedules.formula.terms import TERMS, term_values
from dropout_decay.schedules.schedule import Stage
from dropout_decay.search.fit.cell_runs import FEWEST_SCHEDULES, FEWEST_VALUES
from dropout_decay.search.samplers.belief import DEPTHS, USUAL_DEPTH, Floats, gaps_of

# The prior. docs/sampler.md says how it was chosen.
_TERMS = ("log-params", "log-tokens", "log-epochs", "log-growth", "log-batch", "growth-ahead", "last_stage")
_SLOPE_SDS, _SLOPE_SD = {"dropout": 0.12}, 0.35
_OFFSET_SDS, _OFFSET_SD = {"dropout": 0.02}, 0.06
_DEPTH_SD, _LEVEL_SD = 0.5, 1.0
_NOISES = (0.001, 0.002, 0.004, 0.008)
_MISFIT = 0.25  # of a run's height above the best, since no quadratic holds far from it
_GROWTH = 0.4  # of the cost so far, in each round


class Offer(NamedTuple):
    """Runs that a cell could train next."""

    points: Floats
    shares: Floats
    """Of a whole run's cost, where the stage cache has a beginning."""


@dataclass(eq=False)
class DesignCell:
    stages: Sequence[Stage]
    coordinates: Sequence[tuple[str, int | None]]
    """Each is a knob, with a stage from 0 if it has a value for each."""
    start: Floats
    curvature: Floats
    offer: Callable[[Floats], Offer]
    """Given the likeliest optimum. The first run that a cell offers is the first that it trains."""
    points: list[Floats] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)

    @property
    def run_cost(self) -> float:
        return float(self.stages[-1].params) * self.stages[-1].sampled_tokens

    def of_knobs(self, knobs: Sequence[str]) -> Floats:
        """[coordinates, knobs]: 1 where they match."""
        return np.array([[name == knob for knob in knobs] for name, _ in self.coordinates], dtype=float)


def _bases(cells: Sequence[DesignCell], knobs: Sequence[str]) -> list[Floats]:
    """For each cell, [coordinates, slopes]: how its optimum moves with each slope, by one standard deviation."""
    tables = [np.array(term_values(_TERMS, cell.stages)) for cell in cells]
    centre, by_stage = np.mean([of.mean(0) for of in tables], 0), np.array([TERMS[of].by_stage for of in _TERMS])
    sds, bases = [_SLOPE_SDS.get(knob, _SLOPE_SD) for knob in knobs], []
    for cell, table in zip(cells, tables, strict=True):
        rows = [(table[at or 0] - centre) * (~by_stage if at is None else 1) for _, at in cell.coordinates]
        values = np.column_stack([rows, np.ones(len(rows))])
        bases.append(np.einsum("ck,ct->ckt", cell.of_knobs(knobs) * sds, values).reshape(len(rows), -1))
    return bases


class _Effects(NamedTuple):
    """Of runs in one cell: how their losses move with the slopes and with the cell's own unknowns."""

    shared: Floats
    own: Floats
    noise: Floats
    expected: Floats
    """Their losses if all the unknowns are zero."""
    totals: Floats
    """Of each knob, over the stages."""

    @property
    def covariance(self) -> Floats:
        return np.asarray(self.own @ self.own.T + np.diag(self.noise**2))

    def take(self, rows: Sequence[int]) -> _Effects:
        return _Effects(*(of[list(rows)] for of in self))

    def then(self, other: _Effects) -> _Effects:
        return _Effects(*map(np.concatenate, zip(self, other, strict=True)))


class _Posterior:
    """For one depth and one level of noise."""

    def __init__(self, design: Design, depth: float, noise: float) -> None:
        self._design, self.depth, self._noise = design, depth, noise
        self.slopes = np.zeros(design.n_slopes)
        for _ in range(3):  # a run's noise depends on its height, and so on the slopes
            self._fit()

    def optimum(self, cell: DesignCell) -> Floats:
        return np.asarray(cell.start + self._design.bases[cell] @ self.slopes)

    def effects(self, cell: DesignCell, points: Floats, gaps: Floats | None = None) -> _Effects:
        optimum = self.optimum(cell)
        pulls = -2 * self.depth * (points - optimum) @ cell.curvature
        heights = (pulls * (optimum - points)).sum(1) / 2
        excess = heights - heights.min(initial=np.inf)
        level = np.full(len(points), _LEVEL_SD)
        return _Effects(
            pulls @ self._design.bases[cell],
            np.column_stack([pulls @ self._design.offsets[cell], _DEPTH_SD * heights, level]),
            self._noise + _MISFIT * (excess if gaps is None else (heights + gaps) / 2),
            heights + pulls @ (cell.start - optimum),
            points @ cell.of_knobs(self._design.knobs),
        )

    def _fit(self) -> None:
        precision, pull = np.eye(len(self.slopes)), np.zeros(len(self.slopes))
        self.seen, deviance = {}, np.log(self.depth / USUAL_DEPTH) ** 2
        for cell in self._design.cells:
            gaps = gaps_of(np.array(cell.losses))
            self.seen[cell] = seen = self.effects(cell, np.reshape(cell.points, (-1, len(cell.start))), gaps)
            root = np.linalg.cholesky(seen.covariance)
            whitened = np.linalg.solve(root, np.column_stack([seen.shared, gaps - seen.expected]))
            shared, surprises = whitened[:, :-1], whitened[:, -1]
            precision, pull = precision + shared.T @ shared, pull + shared.T @ surprises
            deviance += surprises @ surprises + 2 * np.log(root.diagonal()).sum()
        self.doubt = np.linalg.inv(precision)
        self.slopes = self.doubt @ pull
        self.deviance = float(deviance - pull @ self.slopes + np.linalg.slogdet(precision)[1])


class _Batch(NamedTuple):
    rows: list[int]
    """Of the cell's offer."""
    cost: float
    doubt: Floats


class Design:
    """Rounds of batches. The cells must be given each round's runs and losses before the next is asked for."""

    def __init__(self, cells: Sequence[DesignCell], batch: int, least_saving: float, most_runs: int) -> None:
        """It has settled when a round would save less than `least_saving` of regret, in nats."""
        self.cells, self._batch, self._least_saving, self._most_runs = cells, batch, least_saving, most_runs
        self.knobs = knobs = list(dict.fromkeys(knob for cell in cells for knob, _ in cell.coordinates))
        self.bases = dict(zip(cells, _bases(cells, knobs), strict=True))
        self.offsets = {of: of.of_knobs(knobs) * [_OFFSET_SDS.get(knob, _OFFSET_SD) for knob in knobs] for of in cells}
        self._stakes = np.mean([basis.T @ cell.curvature @ basis for cell, basis in self.bases.items()], 0)
        self.n_slopes, self._spent, self.regret = len(self._stakes), 0.0, np.inf

    def _best_batch(self, seen: _Effects, offered: _Effects, shares: Floats, doubt: Floats, size: int) -> _Batch:
        """A run at a time. A share that is infinite marks one that is taken."""
        rows: list[int] = []
        for _ in range(min(size, self._most_runs - len(seen.noise), int(np.isfinite(shares).sum()))):
            so_far = seen.then(offered.take(rows))
            between = so_far.own @ offered.own.T
            explained = np.linalg.solve(so_far.covariance, between)
            # What is left of each run's effects, once the cell's other runs have pinned its own unknowns.
            shared = offered.shared - explained.T @ so_far.shared
            noise = (offered.own**2).sum(1) - (explained * between).sum(0) + offered.noise**2
            moves = shared @ doubt
            variances = noise + (moves * shared).sum(1)
            worth = (moves @ self._stakes * moves).sum(1) / variances / shares
            # Two values of a knob are best for a known quadratic, but the fit must also learn its bend.
            for tried, values in zip(so_far.totals.T, offered.totals.T, strict=True):
                worth[np.isin(values, tried) & (len(set(tried)) < FEWEST_VALUES)] *= 1e-6
            worth[rows], worth[np.isinf(shares)] = -1, -1
            rows.append(best := int(worth.argmax()) if len(so_far.noise) else 0)
            doubt = doubt - np.outer(moves[best], moves[best]) / variances[best]
        return _Batch(rows, float(shares[rows].sum()), doubt)

    def next_round(self) -> dict[DesignCell, list[int]]:
        """The rows to train of each cell's latest offer; none, once the regret has settled.

        The first rounds open the cells, cheapest first, since the fit needs a few runs in each.
        """
        posteriors = (_Posterior(self, *of) for of in itertools.product(DEPTHS, _NOISES))
        posterior = min(posteriors, key=lambda of: of.deviance) if self._spent else _Posterior(self, USUAL_DEPTH, 0.002)
        doubt, seen, stakes = posterior.doubt, posterior.seen, posterior.depth * self._stakes
        self.regret = float(np.sum(stakes * doubt))
        unopened = sorted((of for of in self.cells if not of.losses), key=lambda of: of.run_cost)
        offers = {cell: cell.offer(posterior.optimum(cell)) for cell in unopened or self.cells}
        offered = {cell: posterior.effects(cell, of.points) for cell, of in offers.items()}
        size = self._batch * (-(-FEWEST_SCHEDULES // self._batch) if unopened else 1)
        chosen: dict[DesignCell, list[int]] = {}
        cost = 0.0
        while cost <= (self._spent if unopened else _GROWTH * self._spent):
            is_open = {of: len(seen[of].noise) < (1 if unopened else self._most_runs) for of in unopened or self.cells}
            batches = {
                cell: batch
                for cell in itertools.islice(filter(is_open.get, is_open), 1 if unopened else None)
                if (batch := self._best_batch(seen[cell], offered[cell], offers[cell].shares, doubt, size)).rows
            }
            if not batches:
                break
            worth = {of: np.sum(stakes * (doubt - at.doubt)) / (at.cost * of.run_cost) for of, at in batches.items()}
            rows, share, doubt = batches[cell := max(worth, key=worth.__getitem__)]
            chosen.setdefault(cell, []).extend(rows)
            seen[cell], offers[cell].shares[rows] = seen[cell].then(offered[cell].take(rows)), np.inf
            cost += share * cell.run_cost
        if not unopened and self.regret - np.sum(stakes * doubt) < self._least_saving:
            return {}
        self._spent += cost
        return chosen
