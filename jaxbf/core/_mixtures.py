"""A mixture of full-covariance components, as a proposal for posteriors of any shape.

Each component is normal, but for a share of its draws that are Student-t, so that no weight is
much too large just outside it.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxbf.core._namespace import Array, namespace

DEGREES = 3
_HEAVY_SHARE = 0.25
_COMPONENTS_AT_ONCE = 32


class NormalMixture(NamedTuple):
    """Components ``mean + noise @ root``.

    Attributes
    ----------
    share, mass : (component,)
        Of the draws, and of the target's mass. Each sums to 1.
    mean : (component, dim)
    root, inverse_root : (component, dim, dim)
    log_volume : (component,)
        The log determinant of the root.
    """

    share: Array
    mass: Array
    mean: Array
    root: Array
    inverse_root: Array
    log_volume: Array

    @classmethod
    def of(cls, share: Array, mass: Array, mean: Array, root: Array) -> "NormalMixture":
        """From shares and masses of any sum."""
        xp = namespace(root)
        inverse, log_volume = xp.linalg.inv(root), xp.linalg.slogdet(root)[1]
        return cls(share / xp.sum(share), mass / xp.sum(mass), mean, root, inverse, log_volume)

    def draw(self, normal: Array, uniform: Array) -> Array:
        """(2 * n, dim) mirrored draws, from (n, dim + `DEGREES`) normal and (n, 2) uniforms."""
        xp, dim = namespace(normal, self.mean), self.mean.shape[1]
        ends = xp.cumsum(self.share)
        part = xp.searchsorted(ends[:-1], uniform[:, 0] * ends[-1], side="right")
        heavy = xp.mean(normal[:, dim:] ** 2, axis=1) ** -0.5
        noise = normal[:, :dim] * xp.where(uniform[:, 1] < _HEAVY_SHARE, heavy, 1)[:, None]
        mean, offset = self.mean[part], (noise[:, None] @ self.root[part])[:, 0]
        return xp.hstack([mean + offset, mean - offset]).reshape(-1, dim)

    def evaluate(self, points: Array) -> tuple[Array, Array, Array]:
        """At (n, dim) points: the log density, its (n, component) shares, and a log ratio.

        The ratio is of this density to the best guess at the target, which is the normal
        components in proportion to their masses. It serves `average_weights` as a control variate.
        """
        xp, (count, dim) = namespace(points, self.mean), self.mean.shape
        pieces = []
        for start in range(0, count, _COMPONENTS_AT_ONCE):
            own = slice(start, start + _COMPONENTS_AT_ONCE)
            noise = (points - self.mean[own, None]) @ self.inverse_root[own]
            pieces.append(xp.einsum("knd,knd->kn", noise, noise))
        squares = xp.concatenate(pieces)
        constant = math.lgamma((DEGREES + dim) / 2) - math.lgamma(DEGREES / 2)
        constant -= dim / 2 * math.log(DEGREES * math.pi)
        offset = self.log_volume[:, None]
        log_heavy = constant - offset - (DEGREES + dim) / 2 * xp.log(1 + squares / DEGREES)
        peak = xp.max(log_heavy, axis=0)
        # The floor spares the slow arithmetic of numbers that underflow.
        normal = xp.exp(xp.maximum(-(squares + dim * math.log(math.tau)) / 2 - offset - peak, -80))
        parts = _HEAVY_SHARE * xp.exp(log_heavy - peak) + (1 - _HEAVY_SHARE) * normal
        parts = parts * self.share[:, None]
        total = xp.sum(parts, axis=0)
        return peak + xp.log(total), (parts / total).T, xp.log(total / (self.mass @ normal))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """At (..., dim) points."""
        with np.errstate(all="ignore"):
            return self.evaluate(points.reshape(-1, points.shape[-1]))[0].reshape(points.shape[:-1])
