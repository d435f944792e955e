"""What a study's trials say about final loss at rates not yet tried.

    final loss = level + depth × (d' H d + a smooth departure from the quadratic) + noise,    d = rates − optimum

For a known depth and an uncertain optimum this is a Gaussian process, whose mean is a quadratic about the start.
The belief is a mixture of such processes over depths and noise levels, weighed by how well each explains the trials.
"""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import special
from scipy.spatial.distance import cdist

Floats = NDArray[np.float64]

# The prior. docs/sampler.md says how it was chosen.
DEPTHS, USUAL_DEPTH = np.geomspace(0.3, 9.6, 6), 1.6  # nats per squared change of a static rate
_HYPOTHESES = itertools.product(
    DEPTHS,
    (0.001, 0.0025),  # noise: nats at a depth of one; it grows with the depth's square root
    (1.0, 5.0),  # misfit: scales the doubt about the quadratic's shape, so that an unusual cell can overrule it
)
_DEPTHS, _NOISES, _MISFITS = np.transpose(list(_HYPOTHESES))
_LOG_PRIOR = -0.5 * np.log(_DEPTHS / USUAL_DEPTH) ** 2 - 6 * (
    _MISFITS > 1
)  # a likelier misfit wastes runs on exploring
_WEIGHT_GROWTH, _WEIGHT_POWER = 3.0, 3  # a stage's log weight is growth × position^power: the end matters most
# Any stage's dropout can stand in a little for any other's, and more so within this share of a run.
_COMMON, _SUBSTITUTION = 0.3, 0.2
_SMOOTH_SDS = (0.07, 0.15, 0.08)  # of the optimum's level, tilt and bend
_STAGE_SD = 0.06  # of the optimum, in a single stage
_CURVATURE_SD = 0.25  # relative
_DEPARTURE_SD, _DEPARTURE_REACH = 0.003, 0.15
_NOISE_POWER = 3  # most noise comes late in a run
_LEVEL_SD = 1.0  # nats

_MOST_TRIALS = 96
_WORST_GAP = 0.5  # nats; a run that went further astray says no more about where the optimum is
_DIVERGED_GAP = 0.05
_LEAST_ASTRAY, _ASTRAY_MULTIPLE = 0.3, 8


def positions(n_stages: int) -> Floats:
    """The middle of each stage, as a share of the run."""
    return (np.arange(n_stages) + 0.5) / n_stages


def shared_stages(some: Floats, others: Floats) -> NDArray[np.int64]:
    """[some, others]: for how many stages two schedules begin alike."""
    is_alike = np.ones((len(some), len(others)), dtype=bool)
    counts = np.zeros(is_alike.shape, dtype=np.int64)
    for ours, theirs in zip(some.T, others.T, strict=True):
        is_alike &= ours[:, None] == theirs
        counts += is_alike
    return counts


class Prior:
    """A quadratic of depth one about the start, and how far from it the truth may be."""

    roughness = 1.0
    """Scales the doubt about the quadratic's shape, and the noise."""
    blames_the_knobs = False
    """Whether a run that went astray speaks against its settings, as it does where the learning rate is one."""

    def __init__(self, start: Sequence[float]) -> None:
        self.start = np.array(start, dtype=float)
        self.coordinates: list[tuple[str, int | None]] = [("dropout", stage) for stage in range(len(start))]
        time = positions(len(start))
        weights = np.exp(_WEIGHT_GROWTH * time**_WEIGHT_POWER / 2)
        coupling = _COMMON + (1 - _COMMON) * np.exp(-np.abs(time - time[:, None]) / _SUBSTITUTION)
        curvature = np.outer(weights, weights) * coupling
        self.curvature: Floats = curvature / curvature.sum()
        smooth = np.polynomial.legendre.legvander(2 * time - 1, 2) * _SMOOTH_SDS
        self.optimum_spread: Floats = np.hstack([smooth, _STAGE_SD * np.eye(len(start))])
        """[stages, directions]: the optimum is the start plus this times a standard normal."""

    @cached_property
    def root(self) -> Floats:
        return np.asarray(np.linalg.cholesky(self.curvature))

    def _whitened(self, rates: Floats) -> Floats:
        return np.asarray((rates - self.start) @ self.root)

    def height(self, rates: Floats) -> Floats:
        return np.asarray((self._whitened(rates) ** 2).sum(1))

    def slopes(self, rates: Floats) -> Floats:
        """[schedules, directions]: how the height changes as the optimum moves, apart from a constant."""
        return np.asarray(-2 * (rates - self.start) @ self.curvature @ self.optimum_spread)

    def covariance(self, some: Floats, others: Floats) -> Floats:
        """[hypotheses, some, others]"""
        ours, theirs = self._whitened(some), self._whitened(others)
        nearness = np.exp(-cdist(ours, theirs, "sqeuclidean") / (2 * _DEPARTURE_REACH**2))
        shared = shared_stages(some, others) / len(self.start)
        return self._combined(self.slopes(some) @ self.slopes(others).T, ours @ theirs.T, nearness, shared)

    def variance(self, rates: Floats) -> Floats:
        """[hypotheses, schedules]"""
        ones = np.ones(len(rates))
        return self._combined((self.slopes(rates) ** 2).sum(1), self.height(rates), ones, ones)

    def _combined(self, of_optimum: Floats, products: Floats, nearness: Floats, shared: Floats) -> Floats:
        """The covariance's terms, weighed for each hypothesis. Runs that begin alike share some of their noise."""
        of_shape = (_CURVATURE_SD * products) ** 2 + _DEPARTURE_SD**2 * nearness
        misfits, noises = self.roughness * _MISFITS, self.roughness * _NOISES
        scales = np.column_stack([_DEPTHS**2, (_DEPTHS * misfits) ** 2, _DEPTHS * noises**2])
        return np.asarray(
            np.tensordot(scales, np.stack([of_optimum, of_shape, shared**_NOISE_POWER]), 1) + _LEVEL_SD**2
        )


def is_astray(losses: Floats) -> NDArray[np.bool_]:
    """Which finite losses lie so far above the rest that the run itself went wrong."""
    finite = np.sort(losses[np.isfinite(losses)])
    if len(finite) < 3:
        return np.zeros(len(losses), dtype=bool)
    usual_gap = np.median(finite[1:-1]) - finite[0]
    return np.asarray(np.isfinite(losses) & (losses - finite[0] > max(_LEAST_ASTRAY, _ASTRAY_MULTIPLE * usual_gap)))


def gaps_of(losses: Floats) -> Floats:
    """Losses above the best one. A diverged run counts as the worst of all."""
    is_finite = np.isfinite(losses)
    gaps = np.minimum(losses[is_finite] - losses[is_finite].min(initial=np.inf), _WORST_GAP)
    filled = np.full(len(losses), gaps.max(initial=_DIVERGED_GAP))
    filled[is_finite] = gaps
    return filled


def _telling(losses: Floats) -> NDArray[np.int64]:
    """The trials to model, since the cost is cubic: the best, the latest, and the first, which ranged widest."""
    third, order = _MOST_TRIALS // 3, np.arange(len(losses))
    return np.unique(np.concatenate([np.argsort(losses, kind="stable")[:third], order[:third], order[-third:]]))


class Belief:
    """Pending schedules are believed to end as predicted: they narrow the belief without moving it."""

    def __init__(self, prior: Prior, finished: Floats, losses: Floats, pending: Floats) -> None:
        kept = _telling(losses)
        self.prior, self.known, n_finished = prior, np.vstack([finished[kept], pending[-_MOST_TRIALS:]]), len(kept)
        covariance = prior.covariance(self.known, self.known) + 1e-9 * np.eye(len(self.known))
        factor = np.linalg.cholesky(covariance)
        self.whitener = np.linalg.inv(factor)  # [hypotheses, known, known]
        heights = np.outer(_DEPTHS, prior.height(self.known))
        residuals = gaps_of(losses[kept]) - heights[:, :n_finished]
        self.surprises = np.zeros_like(heights)
        self.surprises[:, :n_finished] = np.einsum("dij,dj->di", self.whitener[:, :n_finished, :n_finished], residuals)
        log_volume = np.log(np.diagonal(factor, axis1=1, axis2=2)[:, :n_finished]).sum(1)
        self.log_weights = special.log_softmax(_LOG_PRIOR - 0.5 * (self.surprises**2).sum(1) - log_volume)
        self.weights = np.exp(self.log_weights)
        self.known_losses = heights + np.einsum("dij,dj->di", factor, self.surprises)

    def leaders(self, count: int) -> Floats:
        """The best schedules known, pending ones among them."""
        return np.asarray(self.known[np.argsort(self.weights @ self.known_losses, kind="stable")[:count]])

    def draw_optima(self, count: int, rng: np.random.Generator) -> Floats:
        """Rates at which the optimum may be."""
        explained = self.whitener @ self.prior.slopes(self.known) * _DEPTHS[:, None, None]
        draws = [
            rng.multivariate_normal(surprises @ part, np.eye(part.shape[1]) - part.T @ part, share, method="eigh")
            for surprises, part, share in zip(
                self.surprises, explained, rng.multinomial(count, self.weights), strict=True
            )
        ]
        return np.asarray(self.prior.start + np.vstack(draws) @ self.prior.optimum_spread.T)

    def log_improvement(self, rates: Floats) -> Floats:
        """The logarithm of the expected improvement on the best known loss."""
        explained = self.whitener @ self.prior.covariance(self.known, rates)
        mean = np.outer(_DEPTHS, self.prior.height(rates)) + np.einsum("dk,dks->ds", self.surprises, explained)
        variance = self.prior.variance(rates)
        sd = np.sqrt(np.maximum(variance - np.einsum("dks,dks->ds", explained, explained), 1e-12))
        z = (self.known_losses.min(1, keepdims=True) - mean) / sd
        return np.asarray(np.logaddexp.reduce(self.log_weights[:, None] + np.log(sd) + _log_unit_improvement(z)))


def _log_unit_improvement(z: Floats) -> Floats:
    """log E[max(z + a standard normal, 0)], in a form that still ranks hopeless candidates."""
    below = np.clip(-z, -30, 1e4)
    mills_ratio = np.sqrt(np.pi / 2) * special.erfcx(below / np.sqrt(2))
    return np.asarray(np.log1p(-below * mills_ratio) - (below**2 + np.log(2 * np.pi)) / 2)
