"""The proposal for the parameters that are not group effects, fitted to gradients.

Each coordinate is a smooth, rising function of a normal score, and the scores are correlated.
Newton steps lower its Kullback-Leibler divergence from the marginal posterior.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxbf._estimators import policy

_KNOTS = np.linspace(-9, 9, 361)
_WIDTH, _MIDDLES = _KNOTS[1] - _KNOTS[0], (_KNOTS[1:] + _KNOTS[:-1]) / 2
_WEIGHTS = np.exp(-(_KNOTS**2) / 2) / np.exp(-(_KNOTS**2) / 2).sum()
# Past this score, where no draw tells the shape, the tails grow heavier at this rate.
_EDGE, _GROWTH = 2.5, 0.6
_POWER, _MAX_LOG_WEIGHT = 0.7, 2.0
# A slope is kept if its square is so many times its variance.
_CHANCE = 3
_MAX_SHAPE = np.array([[0.7], [0.15]])


class Copula(NamedTuple):
    """Marginals under a normal copula.

    Attributes
    ----------
    centre, spread : (dim,)
    shape : (2, dim)
        The log slope of each coordinate in its score is quadratic: these skew it and set its tails.
    root : (dim, dim)
        A Cholesky factor of the scores' correlations.
    """

    centre: np.ndarray
    spread: np.ndarray
    shape: np.ndarray
    root: np.ndarray

    def _log_slopes(self, scores: np.ndarray) -> np.ndarray:
        inner = np.clip(scores, -_EDGE, _EDGE)
        beyond = np.minimum(np.abs(scores - inner), 3)
        return self.shape[0] * inner + self.shape[1] * inner**2 + _GROWTH * beyond

    def _transform(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The (n, dim) points and their slopes. Between knots, the map is linear."""
        slopes = np.exp(self._log_slopes(_MIDDLES[:, None]))
        heights = np.vstack([0 * slopes[0], np.cumsum(slopes * _WIDTH, axis=0)])
        heights -= _WEIGHTS @ heights
        unit = self.spread / (_WEIGHTS * _KNOTS @ heights)
        piece = np.clip(np.searchsorted(_KNOTS, scores) - 1, 0, len(slopes) - 1)
        start, slope = (np.take_along_axis(x, piece, axis=0) for x in (heights, slopes))
        return self.centre + unit * (start + slope * (scores - _KNOTS[piece])), unit * slope

    def scores(self, points: np.ndarray) -> np.ndarray:
        """The normal scores of (n, dim) points."""
        knots = np.concatenate([[-1e4], _KNOTS, [1e4]])
        values = self._transform(np.outer(knots, np.ones(len(self.centre))))[0]
        return np.array(
            [np.interp(x, at, knots) for x, at in zip(points.T, values.T, strict=True)]
        ).T

    def place(self, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points that (n, dim) standard normal noise stands for, and their log density."""
        points, slopes = self._transform(noise @ self.root.T)
        log_volume = np.sum(np.log(slopes * np.diag(self.root)), axis=1)
        return points, -np.sum(noise**2 + math.log(math.tau), axis=1) / 2 - log_volume

    def improved(
        self, noise: np.ndarray, log_weights: np.ndarray, gradients: np.ndarray, rate: float
    ) -> tuple["Copula", float]:
        """After a step from the target's weights and gradients at some noise, and that step's size.

        The step is the share ``rate`` of Newton's, whose size is roughly the divergence between the
        two proposals, for each coordinate.
        """
        scores, dim = noise @ self.root.T, noise.shape[1]
        jacobian_gradients = (self._log_slopes(scores + 1e-4) - self._log_slopes(scores)) / 1e-4
        # What the target's gradient has beyond the proposal's, which is 0 at a perfect fit.
        excess = (gradients * self._transform(scores)[1] + jacobian_gradients) @ self.root + noise
        # Without weights the fit would shun the target's tails, and with full ones be noisy.
        is_finite = np.isfinite(log_weights + excess.sum(axis=1))
        log_weights = np.where(is_finite, log_weights, -np.inf)
        weights = np.exp(_POWER * np.minimum(log_weights - np.median(log_weights), _MAX_LOG_WEIGHT))
        weights = (weights / weights.sum())[:, None]
        slope, change, rest = _regress(noise, np.where(is_finite[:, None], excess, 0), weights)
        values, vectors = np.linalg.eigh(np.eye(dim) - change)
        values = np.maximum(values, 0.25)
        step = (vectors / values) @ vectors.T @ slope
        size = (np.sum(np.log(values) ** 2) / 4 + step @ slope / 2) / dim
        covariance = self.root @ (vectors / values**rate) @ vectors.T @ self.root.T
        spread = np.sqrt(np.diag(covariance))
        # Skew and tails follow the second and third Hermite polynomials.
        along, inner = weights * (rest @ self.root.T) * spread**2, np.clip(scores, -3, 3)
        terms = np.stack([along * (inner**2 - 1) / 3, along * (inner**3 - 3 * inner) / 8]).sum(
            axis=1
        )
        shift, terms = rate * self.spread * (self.root @ step), rate * terms
        shape = self.shape + np.clip(terms, -_MAX_SHAPE / 2, _MAX_SHAPE / 2)
        return Copula(
            self.centre + np.clip(shift, -policy.MAX_SHIFT, policy.MAX_SHIFT),
            self.spread * spread,
            np.clip(shape, -_MAX_SHAPE, _MAX_SHAPE),
            np.linalg.cholesky(covariance / np.outer(spread, spread)),
        ), float(size)


def _regress(noise: np.ndarray, excess: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """The intercepts, the symmetric slopes with chance shrunk out of them, and the residuals."""
    design = np.column_stack([np.ones(len(noise)), noise])
    inverse = np.linalg.inv(design.T @ (weights * design) + 1e-6 * np.eye(design.shape[1]))
    projection = inverse @ (weights * design).T
    found = projection @ excess
    rest = excess - design @ found
    freedom = max(1 - design.shape[1] * np.sum(weights**2), 0.2)
    # Mirrored draws count as one.
    variances = 2 * projection[1:] ** 2 @ rest**2 / freedom + 1e-12
    # Each slope off the diagonal is measured twice.
    pooled = 1 / (1 / variances + 1 / variances.T)
    slopes = (found[1:] / variances + (found[1:] / variances).T) * pooled
    kept = np.maximum(1 - _CHANCE * pooled / (slopes**2 + 1e-300), 0)
    return found[0], slopes * np.where(np.eye(len(slopes)), 1, kept), rest


def balanced_noise(rng: np.random.Generator, count: int, dim: int) -> np.ndarray:
    """(count, dim) noise in mirrored halves, whose covariance is exactly the identity."""
    half = whitened(rng.standard_normal((dim, count // 2))).T
    return np.vstack([half, -half])


def whitened(noise: np.ndarray) -> np.ndarray:
    """(..., dim, n) noise, changed as little as makes its mean squares and products exact."""
    values, vectors = np.linalg.eigh(noise @ noise.mT / noise.shape[-1])
    return (vectors / np.sqrt(values)[..., None, :]) @ vectors.mT @ noise
