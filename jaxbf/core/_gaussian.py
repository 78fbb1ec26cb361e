"""A normal approximation fitted to draws and their gradients: the proposal and the metric."""

import math
from typing import NamedTuple

import numpy as np

from jaxbf.core._namespace import Array, namespace

MAX_DENSE_DIM = 384
LOW_RANK = 96
_RIDGE = 1e-6


class Gaussian(NamedTuple):
    """A normal distribution: a diagonal scale, with a correction along a few directions.

    Attributes
    ----------
    mean, scale : (dim,)
    basis : (dim, rank)
        Orthonormal directions, in coordinates divided by ``scale``.
    stretch : (rank,)
        The standard deviation along each direction. Across all others it is 1.
    """

    mean: Array
    scale: Array
    basis: Array
    stretch: Array

    def rotate(self, vectors: Array, power: float) -> Array:
        """Stretch (..., dim) vectors along the basis by ``stretch ** power``."""
        return vectors + ((vectors @ self.basis) * (self.stretch**power - 1)) @ self.basis.T

    def colour(self, noise: Array) -> Array:
        """Turn standard normal (..., dim) noise into offsets from the mean."""
        return self.scale * self.rotate(noise, 1)

    def whiten(self, offsets: Array) -> Array:
        """The inverse of `colour`."""
        return self.rotate(offsets / self.scale, -1)

    def log_density_of_noise(self, noise: Array) -> Array:
        """The normalised log density at ``mean + colour(noise)``."""
        xp = namespace(noise, self.scale)
        log_volume = xp.sum(xp.log(self.scale)) + xp.sum(xp.log(self.stretch))
        return (
            -0.5 * (xp.sum(noise**2, axis=-1) + noise.shape[-1] * math.log(math.tau)) - log_volume
        )


def standard_gaussian(dim: int, rank: int) -> Gaussian:
    """The standard normal distribution, with room for a correction of this rank."""
    return Gaussian(np.zeros(dim), np.ones(dim), np.zeros((dim, rank)), np.ones(rank))


def proposal_rank(dim: int) -> int:
    """The rank of a proposal: full up to a few hundred dimensions, and low beyond."""
    return dim if dim <= MAX_DENSE_DIM else LOW_RANK


def fisher_variance(draws: Array, gradients: Array) -> Array:
    """Per-column variance that minimises the Fisher divergence, from centred (n, dim) arrays.

    It is the geometric mean of the draws' variance and the inverse of the gradients'
    (Seyboldt, Carlson & Carpenter 2026).
    """
    xp = namespace(draws, gradients)
    spread = xp.maximum(xp.einsum("nd,nd->d", draws, draws) / len(draws), 1e-30)
    curvature = xp.einsum("nd,nd->d", gradients, gradients) / len(draws)
    # The product of the two is at least 1 for a smooth density. Between hard bounds the
    # gradients can vanish, and the draws alone must decide.
    return xp.sqrt(spread / xp.maximum(curvature, 0.1 / spread))


def fit_gaussian(draws: Array, gradients: Array, rank: int | None = None) -> Gaussian:
    """Fit a normal distribution to draws and the log density's gradients at them.

    The covariance is the matrix geometric mean of the draws' covariance and the inverse of the
    gradients' covariance, which is exact for a normal target from any ``dim + 1`` draws. Each
    half of the draws proposes axes, and the other half measures the variance along them, so
    that structure which is only noise shrinks away.

    Parameters
    ----------
    draws, gradients : (n, dim)
    rank
        The number of directions to correct. By default all, up to 384 dimensions.
    """
    xp = namespace(draws, gradients)
    dim = draws.shape[1]
    rank = proposal_rank(dim) if rank is None else rank
    mean, slope = xp.mean(draws, axis=0), xp.mean(gradients, axis=0)
    draws, gradients = draws - mean, gradients - slope
    scale = xp.sqrt(fisher_variance(draws, gradients))
    draws, gradients = draws / scale, gradients * scale
    if rank == dim:
        variances, basis = xp.linalg.eigh(_cross_validated_covariance(draws, gradients))
    else:
        half = len(draws) // 2
        subspace = _informative_subspace(draws[:half], gradients[:half], rank)
        covariance = _cross_validated_covariance(
            draws[half:] @ subspace, gradients[half:] @ subspace
        )
        variances, axes = xp.linalg.eigh(covariance)
        basis = subspace @ axes
    fitted = Gaussian(mean, scale, basis, xp.sqrt(xp.maximum(variances, 1e-12)))
    # The mean gradient would be zero but for noise, and so removes that noise from the mean.
    # Against a hard bound it is far from zero, which the damping allows for.
    pull = fitted.rotate(slope * scale, 1)
    damping = 1 / (1 + (xp.mean(pull**2) * len(draws) / 50) ** 2)
    return fitted._replace(mean=mean + damping * fitted.colour(pull))


def _cross_validated_covariance(draws: Array, gradients: Array) -> Array:
    half = len(draws) // 2
    first, second = slice(half), slice(half, None)
    covariance = 0.0
    for train, test in ((first, second), (second, first)):
        axes = _principal_axes(draws[train], gradients[train])
        covariance += (axes * fisher_variance(draws[test] @ axes, gradients[test] @ axes)) @ axes.T
    return covariance / 2


def _principal_axes(draws: Array, gradients: Array) -> Array:
    """Eigenvectors of the geometric mean of cov(draws) and the inverse of cov(gradients)."""
    xp = namespace(draws, gradients)

    def covariance(rows: Array) -> Array:
        product = rows.T @ rows / len(rows)
        rounding = 10 * xp.finfo(rows.dtype).eps * xp.trace(product)
        return product + (_RIDGE + rounding) * xp.eye(rows.shape[1], dtype=rows.dtype)

    root = xp.linalg.cholesky(covariance(draws))
    values, vectors = xp.linalg.eigh(root.T @ covariance(gradients) @ root)
    factor = (root @ vectors) * xp.maximum(values, _RIDGE**2) ** -0.25
    return xp.linalg.eigh(factor @ factor.T)[1]


def _informative_subspace(draws: Array, gradients: Array, rank: int) -> Array:
    """Orthonormal (dim, rank) directions along which the draws or the gradients vary most."""
    xp = namespace(draws, gradients)
    rows = xp.concatenate([draws, gradients])
    subspace = rows[xp.arange(rank) * len(rows) // rank].T
    for _ in range(3):
        subspace = xp.linalg.qr(rows.T @ (rows @ subspace))[0]
    return subspace
