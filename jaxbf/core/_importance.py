"""Incremental mixture importance sampling (Raftery & Bao 2010), with a control variate.

Everything happens in a proposal's *noise*, the coordinates in which it is standard normal. The
noise is drawn from a `Cover`: a mixture of that normal, wider defensive ones, and *patches*, which
are components at the places where the target was seen to exceed the proposal.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxbf.core._diagnostics import largest, pareto_k, standard_error, tail_index
from jaxbf.core._namespace import Array, iterate, log_sum_exp, namespace

_PATCH_SHARE = 0.01
_NUM_CANDIDATES = 128
# Three times the root of the usual 2,048 draws (Vehtari et al. 2024), and a threshold.
_TAIL_SIZE = 136


class ImportanceEstimate(NamedTuple):
    """An importance-sampling estimate.

    Attributes
    ----------
    log_ml, mcse
        The log of the density's integral, and its Monte Carlo standard error.
    ess
        Kish's effective number of draws.
    pareto_k
        The shape of a generalised Pareto distribution, fitted to the largest weights. It takes
        no account of their size, so it can be large when they are all nearly equal.
    tail_index
        Hill's estimate of the same shape, which is then near 0. Above 0.5 the weights' variance
        is infinite.
    """

    log_ml: Array
    mcse: Array
    ess: Array
    pareto_k: Array
    tail_index: Array


class Cover(NamedTuple):
    """A mixture of normal distributions with diagonal covariances. The first is the standard one.

    Attributes
    ----------
    share : (part,)
        Weights, which need not sum to 1.
    mean, scale : (part, dim)
    """

    share: Array
    mean: Array
    scale: Array

    def log_ratio(self, noise: Array) -> Array:
        """The log density at (..., dim) noise, less that of the standard normal."""
        xp, precision = namespace(noise, self.mean), self.scale**-2
        constants = xp.log(self.share / xp.sum(self.share)) - xp.sum(
            xp.log(self.scale) + self.mean**2 * precision / 2, axis=1
        )
        terms = noise**2 @ (1 - precision.T) / 2 + noise @ (self.mean * precision).T + constants
        return log_sum_exp(terms)

    def draw(self, normal: Array, uniform: Array) -> Array:
        """(2 * n, dim) noise in mirrored pairs, from (n, dim) normal and (n,) uniform numbers."""
        xp = namespace(normal, self.mean)
        ends = xp.cumsum(self.share)
        part = xp.sum(ends[:-1] <= uniform[:, None] * ends[-1], axis=1)
        mean, offset = self.mean[part], self.scale[part] * normal
        return xp.hstack([mean + offset, mean - offset]).reshape(-1, normal.shape[1])


def defensive_cover(dim: int) -> Cover:
    """The standard normal, two that are wider throughout, and one for each axis."""
    widths = np.outer([0, 1, 3], np.full(dim, dim**-0.5))
    scale = 1 + np.vstack([widths, 1.5 * np.eye(dim)])
    return Cover(np.array([0.6, 0.12, 0.06, *[0.1 / dim] * dim]), np.zeros_like(scale), scale)


def patch_sites(noise: Array, log_target: Array) -> tuple[Array, Array]:
    """The few of the arguments of `patch_cover` at which it might put a part."""
    best = namespace(noise).argsort(-_excess(noise, log_target))[:_NUM_CANDIDATES]
    return noise[best], log_target[best]


def _excess(noise: Array, log_target: Array) -> Array:
    xp = namespace(noise)
    # Far below the height of a typical draw there is no mass to cover.
    depth = xp.minimum(log_target - xp.sum(noise**2, axis=1) / 2 + noise.shape[1] / 2 + 5, 0)
    return xp.nan_to_num(log_target + 2 * depth, nan=-xp.inf)


def patch_cover(cover: Cover, noise: Array, log_target: Array, count: int) -> Cover:
    """Add parts to a `defensive_cover`, one by one, where the target most exceeds it.

    Parameters
    ----------
    noise : (n, dim)
    log_target : (n,)
        The log of the normalised target over the standard normal, at that noise.
    """
    xp, dim = namespace(noise, cover.mean), noise.shape[1]
    noise, log_target = patch_sites(noise, log_target)
    excess = _excess(noise, log_target)

    def patches(means: Array) -> Cover:
        return Cover(xp.full(len(means), _PATCH_SHARE, means.dtype), means, 1 + abs(means) / 4)

    def add_patch(log_cover: Array) -> tuple[Array, Array]:
        point = noise[xp.argmax(excess - log_cover)]
        # Coordinates that do not stand out are chance.
        mean = point * xp.clip(abs(point) - 1, 0, 1)
        added = patches(mean[None]).log_ratio(noise) + math.log(_PATCH_SHARE)
        return xp.logaddexp(log_cover, added), mean

    # The defensive parts are left out, or they would hide where a ridge sets off.
    own = Cover(*(xp.concatenate([x[:1], x[dim + 3 :]]) for x in cover))
    means = iterate(add_patch, own.log_ratio(noise) + xp.log(xp.sum(own.share)), count)
    return Cover(*map(xp.concatenate, zip(cover, patches(means), strict=True)))


class WeightSums(NamedTuple):
    """All that an estimate needs of any number of weights, relative to ``exp(origin)``.

    Attributes
    ----------
    count
        The number of mirrored pairs.
    means, products : (2,), (2, 2)
        Of a pair's mean weight and its control variate, and their centred sums of products.
    squares
        The sum of the squared weights.
    tails : (2, size)
        The largest log weights, and the largest that are the larger in their pair.
    """

    origin: Array
    count: Array
    means: Array
    products: Array
    squares: Array
    tails: Array

    @classmethod
    def of(cls, log_weights: Array, log_cover: Array, origin: Array) -> "WeightSums":
        """From the arguments of `average_weights`."""
        xp, count = namespace(log_weights, log_cover), len(log_weights)
        weights = xp.exp(log_weights - origin)
        terms = xp.mean(xp.stack([weights, xp.exp(-log_cover) - 1]), axis=2)
        means = xp.mean(terms, axis=1)
        centred, size = terms - means[:, None], min(_TAIL_SIZE, count)
        tails = [largest(x, size) for x in (log_weights.ravel(), xp.max(log_weights, axis=1))]
        squares = xp.sum(weights**2)
        return cls(origin, xp.asarray(count), means, centred @ centred.T, squares, xp.stack(tails))

    @classmethod
    def empty(cls, origin: Array) -> "WeightSums":
        """The sums of no weights."""
        zeros = np.int64(0), np.zeros(2), np.zeros((2, 2)), np.float64(0)
        return cls(origin, *zeros, np.full((2, _TAIL_SIZE), -np.inf))

    def add(self, log_weights: Array, log_cover: Array) -> "WeightSums":
        """With further weights."""
        xp, new = namespace(log_weights), WeightSums.of(log_weights, log_cover, self.origin)
        count, gap = self.count + new.count, new.means - self.means
        return WeightSums(
            self.origin,
            count,
            self.means + gap * new.count / count,
            self.products + new.products + xp.outer(gap, gap) * self.count * new.count / count,
            self.squares + new.squares,
            largest(xp.hstack([self.tails, new.tails]), self.tails.shape[1]),
        )

    def estimate(self) -> ImportanceEstimate:
        xp, count = namespace(*self), self.count.astype(self.means.dtype)
        slope = self.products[0, 1] / self.products[1, 1]
        total = self.means[0] - slope * self.means[1]
        residual = xp.abs(self.products[0, 0] - slope * self.products[0, 1])
        return ImportanceEstimate(
            log_ml=self.origin + xp.log(total),
            mcse=standard_error(residual / (count * total) ** 2, 2 * count, self.origin),
            ess=(2 * count * self.means[0]) ** 2 / self.squares,
            pareto_k=pareto_k(self.tails[0]),
            tail_index=tail_index(self.tails[1]),
        )


def average_weights(log_weights: Array, log_cover: Array) -> ImportanceEstimate:
    """Estimate a log integral from draws of a `Cover`.

    Parameters
    ----------
    log_weights : (pair, 2)
        The log of the density over that of the draws.
    log_cover : (pair, 2)
        `Cover.log_ratio` of the draws. As a control variate (Owen 2013, ch. 9) it wins back what
        the other parts cost where the standard normal alone would do.
    """
    return WeightSums.of(log_weights, log_cover, namespace(log_weights).max(log_weights)).estimate()
