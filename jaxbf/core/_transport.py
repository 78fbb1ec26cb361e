"""A transport map, fitted in closed form, that makes a hierarchical posterior nearly normal.

What keeps such a posterior from being normal is a few scale parameters, typically log standard
deviations: they are skewed, and they set the spread of many other coordinates. So each gets a
sinh-arcsinh marginal (Jones & Pewsey 2009), and every other coordinate a mean that is quadratic,
and a log scale that is linear, in them. A poor fit costs precision and never biases anything.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from jaxbf.core._namespace import Array, namespace

MAX_SCALES = 6
_REACH = 3.0
_NUM_STRETCHES = 16
_MAX_LOG_SCALE = 1.5


class TransportMap(NamedTuple):
    """The map between positions and straightened coordinates.

    Attributes
    ----------
    centre, spread : (dim,)
        Standardise a position.
    scales : (scale, dim)
        A row of the identity for each scale parameter.
    marginal : (4, scale)
        Each is ``location + scale * sinh(tail * asinh(u) + skew)``, in that order.
    drift : (2 * scale, dim)
        The other coordinates' means, on ``u`` and its square.
    squeeze : (scale, dim)
        Their log precisions, halved, on ``u``.
    """

    centre: Array
    spread: Array
    scales: Array
    marginal: Array
    drift: Array
    squeeze: Array

    def straighten(self, positions: Array) -> Array:
        """Map (..., dim) positions to straightened coordinates."""
        xp = namespace(positions, self.scales)
        standard = (positions - self.centre) / self.spread
        u = _normalise(standard @ self.scales.T, self.marginal)
        rest = (standard - _features(u) @ self.drift) * xp.exp(_clip(u) @ self.squeeze)
        return rest * (1 - xp.sum(self.scales, axis=0)) + u @ self.scales

    def restore(self, straight: Array, among: Array = 1.0) -> tuple[Array, Array]:
        """The positions, and the log Jacobian of this map, at (..., dim) coordinates.

        The Jacobian is triangular, and the (dim,) mask ``among`` picks a block of it.
        """
        xp = namespace(straight, self.scales)
        location, scale, tail, skew = self.marginal
        u = straight @ self.scales.T
        angle = tail * xp.asinh(u) + skew
        rest = straight * xp.exp(-_clip(u) @ self.squeeze) + _features(u) @ self.drift
        standard = rest + (location + scale * xp.sinh(angle) - u) @ self.scales
        slopes = xp.log(scale * tail * xp.cosh(angle) / xp.sqrt(1 + u**2))
        scales, squeeze = (xp.sum(rows * among, axis=1) for rows in (self.scales, self.squeeze))
        log_jacobian = xp.sum(slopes * scales - _clip(u) * squeeze, axis=-1)
        return self.centre + self.spread * standard, log_jacobian + xp.sum(
            xp.log(self.spread) * among
        )

    def straighten_gradients(self, straight: Array, gradients: Array) -> Array:
        """Carry a log density's gradients over to straightened coordinates, by the chain rule."""
        xp = namespace(straight, self.scales)
        _, scale, tail, skew = self.marginal
        u, gradients = straight @ self.scales.T, gradients * self.spread
        angle, root = tail * xp.asinh(u) + skew, xp.sqrt(1 + u**2)
        rest = gradients * xp.exp(-_clip(u) @ self.squeeze) * (1 - xp.sum(self.scales, axis=0))
        linear, quadratic = xp.split(gradients @ self.drift.T, 2, axis=-1)
        through_rest = linear + 2 * u * quadratic - (rest * straight + 1) @ self.squeeze.T
        own = ((gradients @ self.scales.T) * scale * xp.cosh(angle) + xp.tanh(angle)) * tail / root
        return rest + (own - u / root**2 + through_rest * (abs(u) < _REACH)) @ self.scales


def identity_map(dim: int, max_scales: int = MAX_SCALES) -> TransportMap:
    """The map that changes nothing."""
    count = min(dim, max_scales)
    marginal = np.repeat([[0.0], [1.0], [1.0], [0.0]], count, axis=1)
    zeros = np.zeros((2 * count, dim))
    return TransportMap(
        np.zeros(dim), np.ones(dim), np.eye(count, dim), marginal, zeros, zeros[:count]
    )


def fit_map(draws: Array, gradients: Array) -> TransportMap:
    """Fit a `TransportMap` to (n, dim) draws and the log density's gradients at them.

    Terms that the draws do not clearly call for are left out, so a normal target stays normal.
    """
    xp = namespace(draws, gradients)
    centre, spread = xp.mean(draws, axis=0), xp.std(draws, axis=0) + 1e-30
    standard = (draws - centre) / spread
    force = gradients**2 / (xp.mean(gradients**2, axis=0) + 1e-30)
    # Where a coordinate is narrow, its gradient is large and its offset small. The difference of
    # the two squares shows that, and has much less noise than either.
    pull = xp.sum(((force - standard**2).T @ standard) ** 2, axis=0)
    scales = (xp.argsort(-pull)[:MAX_SCALES, None] == xp.arange(len(pull))).astype(draws.dtype)
    marginal = fit_marginals(standard @ scales.T, len(draws))
    u, others = _normalise(standard @ scales.T, marginal), 1 - xp.sum(scales, axis=0)

    coefficients, weights = _regress(_features(u), standard * others)
    residuals = (standard - _features(u) @ coefficients) ** 2
    contrast = (force - residuals / (xp.mean(residuals, axis=0) + 1e-30)) * others / 4
    squeeze, squeeze_weights = _regress(_clip(u), contrast)
    squeeze = xp.clip(squeeze * squeeze_weights, -_MAX_LOG_SCALE, _MAX_LOG_SCALE)
    # The linear terms matter only where there is a scale to apply around them.
    linear = xp.broadcast_to(xp.any(squeeze != 0, axis=0), squeeze.shape)
    drift = coefficients * xp.concatenate([linear, weights[len(scales) :]])
    return TransportMap(centre, spread, scales, marginal, drift, squeeze)


def _clip(u: Array) -> Array:
    return namespace(u).clip(u, -_REACH, _REACH)


def _features(u: Array) -> Array:
    return namespace(u).concatenate([_clip(u), _clip(u) ** 2 - 1], axis=-1)


def _normalise(values: Array, marginal: Array) -> Array:
    xp = namespace(values, marginal)
    location, scale, tail, skew = marginal
    return xp.sinh((xp.asinh((values - location) / scale) - skew) / tail)


@functools.cache
def _marginal_shapes() -> tuple[np.ndarray, ...]:
    """Scores and their weights, and for each tail and skew the centred quantiles and their mean."""
    u = np.linspace(-2.6, 2.6, 27)
    weights = np.exp(-(u**2) / 4) / np.exp(-(u**2) / 4).sum()
    tail, skew = (
        x.ravel() for x in np.meshgrid(1.07 ** np.arange(-5, 15), np.arange(-24, 25) / 20)
    )
    shapes = np.sinh(tail[:, None] * np.arcsinh(u) + skew[:, None])
    means = shapes @ weights
    return u, weights, tail, skew, shapes - means[:, None], means


def fit_marginals(values: Array, ess: float) -> Array:
    """`TransportMap.marginal` for (n, scale) values that are worth ``ess``, by their quantiles."""
    xp = namespace(values)
    u, weights, tail, skew, shapes, means = _marginal_shapes()
    sizes = shapes**2 @ weights
    quantiles = xp.quantile(values, xp.asarray(ndtr(u), dtype=values.dtype), axis=0)
    slopes = (shapes * weights) @ quantiles / sizes[:, None]
    explained = slopes**2 * sizes[:, None]
    normal = int(np.argmin(np.abs(tail - 1) + np.abs(skew)))
    clear = xp.max(explained, axis=0) > explained[normal] * (1 + 8 / ess)
    best = xp.where(clear, xp.argmax(explained, axis=0), normal)
    scale = xp.take_along_axis(slopes, best[None], axis=0)[0] + 1e-12
    means, tail, skew = (xp.asarray(x)[best] for x in (means, tail, skew))
    return xp.stack([weights @ quantiles - scale * means, scale, tail, skew]).astype(values.dtype)


def _regress(features: Array, targets: Array) -> tuple[Array, Array]:
    """Least-squares coefficients (feature, dim), and the share of each that is not noise."""
    xp = namespace(features, targets)
    count, features = len(features), features - xp.mean(features, axis=0)
    ridge = 1e-4 * xp.eye(features.shape[1], dtype=features.dtype)
    inverse = xp.linalg.inv(features.T @ features / count + ridge)
    coefficients = inverse @ (features.T @ targets) / count
    residuals = targets - features @ coefficients
    noise = xp.outer(xp.diag(inverse), xp.var(residuals, axis=0)) / count
    # Autocorrelation raises the noise: as much as stretches of the draws show, and at least twice.
    size = max(count // _NUM_STRETCHES, 1)
    left, right = (x[count % size :].reshape(-1, size, x.shape[1]) for x in (features, residuals))
    scatter = xp.var((left @ inverse).swapaxes(1, 2) @ right, axis=0, ddof=1) / (size * count)
    ratios = xp.sum(scatter / (noise + 1e-30), axis=1) / xp.maximum(xp.sum(noise > 0, axis=1), 1)
    noise = noise * xp.maximum(1.25 * ratios, 2)[:, None]
    scores = coefficients**2 / (noise + 1e-30)
    matters = xp.mean(scores, axis=1, keepdims=True) > 1 + 6 / targets.shape[1] ** 0.5
    return coefficients, xp.maximum(1 - 2 / (scores + 1e-30), 0) * matters
