"""What a study's trials say about final loss at rates not yet tried.

    final loss = level + depth × (d' H d + a smooth departure from the bowl) + luck,    d = rates − bottom

For a known depth and an uncertain bottom this is a Gaussian process, whose mean is a bowl about the start.
The belief is a mixture of such processes over depths, weighed by how well each explains the trials.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import special
from scipy.spatial.distance import cdist

Floats = NDArray[np.float64]

# The prior. docs/sampler.md says how it was chosen.
_DEPTHS = np.geomspace(0.2, 6.4, 6)  # nats per squared change of a static rate
_DEPTH_LOG_PRIOR = -0.5 * np.log(_DEPTHS / 1.2) ** 2
_WEIGHT_GROWTH = 1.5  # the logarithm of how much more the end of a run weighs than its beginning
_SUBSTITUTION = 0.2  # the share of a run over which one stage's dropout can stand in for another's
_SMOOTH_SDS = (0.12, 0.08, 0.04)  # of the bottom's level, tilt and bend
_STAGE_SD = 0.04  # of the bottom, in a single stage
_CURVATURE_SD = 0.4
_DEPARTURE_SD, _DEPARTURE_REACH = 0.005, 0.15
_LUCK_SD = 0.002  # nats
_LEVEL_SD = 1.0  # nats

_MOST_TRIALS = 96
_WORST_GAP = 0.5  # nats; a run that went further astray says no more about where the bottom is
_DIVERGED_GAP = 0.05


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
    """A bowl of depth one about the start, and how far from it the truth may be."""

    def __init__(self, start: Sequence[float]) -> None:
        self.start = np.array(start, dtype=float)
        time = positions(len(start))
        weights = np.exp(_WEIGHT_GROWTH * time / 2)
        curvature = np.outer(weights, weights) * np.exp(-np.abs(time - time[:, None]) / _SUBSTITUTION)
        self.curvature: Floats = curvature / curvature.sum()
        self.root = np.linalg.cholesky(self.curvature)
        smooth = np.polynomial.legendre.legvander(2 * time - 1, 2) * _SMOOTH_SDS
        self.bottom_spread: Floats = np.hstack([smooth, _STAGE_SD * np.eye(len(start))])
        """[stages, directions]: the bottom is the start plus this times a standard normal."""

    def _whitened(self, rates: Floats) -> Floats:
        return np.asarray((rates - self.start) @ self.root)

    def height(self, rates: Floats) -> Floats:
        return np.asarray((self._whitened(rates) ** 2).sum(1))

    def slopes(self, rates: Floats) -> Floats:
        """[schedules, directions]: how the height changes as the bottom moves, apart from a constant."""
        return np.asarray(-2 * (rates - self.start) @ self.curvature @ self.bottom_spread)

    def covariance(self, some: Floats, others: Floats) -> Floats:
        ours, theirs = self._whitened(some), self._whitened(others)
        departure = _DEPARTURE_SD**2 * np.exp(-cdist(ours, theirs, "sqeuclidean") / (2 * _DEPARTURE_REACH**2))
        curvature = (_CURVATURE_SD * ours @ theirs.T) ** 2
        return np.asarray(self.slopes(some) @ self.slopes(others).T + curvature + departure)

    def variance(self, rates: Floats) -> Floats:
        return np.asarray(
            (self.slopes(rates) ** 2).sum(1) + (_CURVATURE_SD * self.height(rates)) ** 2 + _DEPARTURE_SD**2
        )


def _unscaled_covariance(some: Floats, others: Floats) -> Floats:
    """The level, and the luck: each stage adds some, so runs that begin alike share part of theirs."""
    return np.asarray(_LEVEL_SD**2 + _LUCK_SD**2 * (shared_stages(some, others) / some.shape[1]) ** 2)


def _gaps(losses: Floats) -> Floats:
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
        covariance = self._covariance(self.known) + 1e-9 * np.eye(len(self.known))
        factor = np.linalg.cholesky(covariance)
        self.whitener = np.linalg.inv(factor)  # [depths, known, known]
        heights = np.outer(_DEPTHS, prior.height(self.known))
        residuals = _gaps(losses[kept]) - heights[:, :n_finished]
        self.surprises = np.zeros_like(heights)
        self.surprises[:, :n_finished] = np.einsum("dij,dj->di", self.whitener[:, :n_finished, :n_finished], residuals)
        log_volume = np.log(np.diagonal(factor, axis1=1, axis2=2)[:, :n_finished]).sum(1)
        self.weights = special.softmax(_DEPTH_LOG_PRIOR - 0.5 * (self.surprises**2).sum(1) - log_volume)
        self.known_losses = heights + np.einsum("dij,dj->di", factor, self.surprises)

    def _covariance(self, rates: Floats) -> Floats:
        """[depths, known, schedules]"""
        scaled = _DEPTHS[:, None, None] ** 2 * self.prior.covariance(self.known, rates)
        return np.asarray(scaled + _unscaled_covariance(self.known, rates))

    def leaders(self, count: int) -> Floats:
        """The best schedules known, pending ones among them."""
        return self.known[np.argsort(self.weights @ self.known_losses, kind="stable")[:count]]

    def draw_bottoms(self, count: int, rng: np.random.Generator) -> Floats:
        """Rates at which the bottom may be."""
        explained = self.whitener @ self.prior.slopes(self.known) * _DEPTHS[:, None, None]
        draws = [
            rng.multivariate_normal(surprises @ part, np.eye(part.shape[1]) - part.T @ part, share, method="eigh")
            for surprises, part, share in zip(
                self.surprises, explained, rng.multinomial(count, self.weights), strict=True
            )
        ]
        return np.asarray(self.prior.start + np.vstack(draws) @ self.prior.bottom_spread.T)

    def log_improvement(self, rates: Floats) -> Floats:
        """The logarithm of the expected improvement on the best known loss."""
        explained = self.whitener @ self._covariance(rates)
        mean = np.outer(_DEPTHS, self.prior.height(rates)) + np.einsum("dk,dks->ds", self.surprises, explained)
        variance = np.outer(_DEPTHS**2, self.prior.variance(rates)) + _LEVEL_SD**2 + _LUCK_SD**2
        sd = np.sqrt(np.maximum(variance - np.einsum("dks,dks->ds", explained, explained), 1e-12))
        z = (self.known_losses.min(1, keepdims=True) - mean) / sd
        return np.asarray(special.logsumexp(np.log(sd) + _log_unit_improvement(z), axis=0, b=self.weights[:, None]))


def _log_unit_improvement(z: Floats) -> Floats:
    """log E[max(z + a standard normal, 0)], in a form that still ranks hopeless candidates."""
    below = np.clip(-z, -30, 1e4)
    mills_ratio = np.sqrt(np.pi / 2) * special.erfcx(below / np.sqrt(2))
    return np.asarray(np.log1p(-below * mills_ratio) - (below**2 + np.log(2 * np.pi)) / 2)
