"""Proposals for few dimensions that need no gradients: skewed marginals under a normal copula."""

import numpy as np

from jaxbf.core._bridge import Proposal
from jaxbf.core._gaussian import Gaussian
from jaxbf.core._namespace import Array, map_rows, namespace
from jaxbf.core._transport import fit_marginals, identity_map

_PROFILE = np.sinh(np.linspace(-3.4, 3.4, 23))
_FINE = np.sinh(np.linspace(-3.4, 3.4, 300))


def resample(draws: Array, weights: Array, count: int) -> Array:
    """So many of the (n, dim) draws, in proportion to their weights, at even steps."""
    xp = namespace(draws, weights)
    steps = (xp.arange(count) + 0.5) / count * xp.sum(weights)
    return draws[xp.searchsorted(xp.cumsum(weights)[:-1], steps)]


def normal_proposal(mean: Array, covariance: Array) -> Proposal:
    """A normal distribution, as a proposal in which every coordinate has a marginal of its own."""
    xp, dim = namespace(mean, covariance), len(mean)
    spread = xp.sqrt(xp.diag(covariance))
    variances, basis = xp.linalg.eigh(covariance / xp.outer(spread, spread))
    return Proposal(
        identity_map(dim, max_scales=dim)._replace(centre=mean, spread=spread),
        Gaussian(np.zeros(dim), np.ones(dim), basis, xp.sqrt(xp.maximum(variances, 1e-14))),
    )


def profile_lines(normal: Proposal) -> Array:
    """(dim, step, dim) points: for each coordinate, values far and near, with the others' means."""
    gaussian = normal.normal
    correlation = gaussian.rotate(np.eye(len(gaussian.mean)), 2)
    return normal.bend.centre + normal.bend.spread * correlation[:, None] * _PROFILE[:, None]


def skew_marginals(normal: Proposal, log_densities: Array) -> Proposal:
    """Give a `normal_proposal` the marginals that (dim, step) `profile_lines` suggest."""
    xp = namespace(log_densities)
    floor = -min(1e300, float(xp.finfo(log_densities.dtype).max) / 8)
    # JAX can hand out the float32 copy that it once made of an array, so each call makes its own.
    coarse, fine = (x.astype(log_densities.dtype) for x in (_PROFILE, _FINE))

    def quantiles(profile: Array) -> Array:
        # The signed root is linear for a normal density, and nearly so for most others.
        roots = xp.sqrt(2 * (xp.max(profile) - profile)) * xp.sign(coarse)
        masses = xp.exp(-(xp.interp(fine, coarse, roots) ** 2) / 2) * np.gradient(fine)
        shares = (xp.cumsum(masses) - masses / 2) / xp.sum(masses)
        return xp.interp((np.arange(512) + 0.5) / 512, shares, fine)

    profiles = xp.nan_to_num(log_densities, nan=floor, posinf=floor, neginf=floor)
    marginal = fit_marginals(map_rows(quantiles, profiles).T, 1e4)
    return normal._replace(bend=normal.bend._replace(marginal=marginal))


def fit_copula(draws: Array, ess: float) -> Proposal:
    """Sinh-arcsinh marginals under a normal copula, for (n, dim) draws that are worth ``ess``."""
    xp = namespace(draws)
    transport = normal_proposal(xp.mean(draws, axis=0), xp.diag(xp.var(draws, axis=0))).bend
    transport = transport._replace(
        marginal=fit_marginals((draws - transport.centre) / transport.spread, ess)
    )
    straight = transport.straighten(draws)
    mean = xp.mean(straight, axis=0)
    inner = normal_proposal(mean, (straight - mean).T @ (straight - mean) / len(draws))
    return Proposal(transport, inner.normal._replace(mean=mean, scale=inner.bend.spread))
