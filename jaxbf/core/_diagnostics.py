"""Monte Carlo error of sums over Markov chains, convergence, and the tails of weights."""

import math
from typing import NamedTuple

import numpy as np

from jaxbf.core._namespace import Array, log_sum_exp, namespace

HILL_SIZE = 24
NUM_BATCHES = 256
"""For each chain's terms of an estimate: enough to measure their autocorrelation."""


class Batches(NamedTuple):
    """Sums over consecutive values of each chain, in a shape that does not grow with the chains.

    When the batches are all full, neighbours are joined, which doubles their length.

    Attributes
    ----------
    sums : (chain, batch, ...)
    count
        The values so far in each chain.
    """

    sums: Array
    count: Array

    @classmethod
    def of(cls, values: Array) -> "Batches":
        """A batch for each of (chain, n, ...) values."""
        return cls(values, namespace(values).asarray(values.shape[1]))

    @property
    def sizes(self) -> Array:
        """The number of values in each batch."""
        xp, length = namespace(*self), self._length(self.count)
        return xp.clip(self.count - length * xp.arange(self.sums.shape[1]), 0, length)

    @property
    def num_used(self) -> Array:
        return -(-self.count // self._length(self.count))

    def emptied(self, num_batches: int) -> "Batches":
        """No values, and room for so many batches."""
        shape = len(self.sums), num_batches, *self.sums.shape[2:]
        return Batches(namespace(*self).zeros(shape, self.sums.dtype), 0 * self.count)

    def add(self, values: Array) -> "Batches":
        """With further (chain, n, ...) values."""
        xp, count = namespace(*self, values), self.count + values.shape[1]
        slots = xp.arange(self.sums.shape[1])
        starts = slots * self._length(self.count), self.count + xp.arange(values.shape[1])
        targets = xp.concatenate(starts) // self._length(count)
        parts = xp.concatenate([self.sums, values], axis=1)
        sums = (targets == slots[:, None]).astype(parts.dtype) @ parts.reshape(*parts.shape[:2], -1)
        return Batches(sums.reshape(self.sums.shape), count)

    def _length(self, count: Array) -> Array:
        return 2 ** namespace(count).sum((count - 1) // self.sums.shape[1] >= 2 ** np.arange(30))


def variance_of_sum(terms: Array, length: Array = None) -> Array:
    """The variance of the sum of (..., chain, draw) terms, allowing for autocorrelation.

    Geyer's (1992) initial positive sequence. Terms are centred on the mean of all chains, so
    chains that disagree raise the variance. It is never less than for independent terms.
    Terms that sum to zero may be padded with zeros, beyond the first ``length`` of each chain.
    """
    xp = namespace(terms)
    num_chains, padded = terms.shape[-2:]
    length = padded if length is None else length
    centred = terms - xp.mean(terms, axis=(-2, -1), keepdims=True)
    size = 1 << (2 * padded - 1).bit_length()
    power = xp.sum(xp.abs(xp.fft.rfft(centred, n=size)) ** 2, axis=-2)
    products = xp.fft.irfft(power, n=size)[..., : padded + padded % 2]
    pairs = products[..., ::2] + products[..., 1::2]
    positive = xp.cumsum(pairs <= 0, axis=-1) == 0
    total = 2 * xp.sum(xp.where(positive, pairs, 0), axis=-1) - products[..., 0]
    # Centring removes one degree of freedom from every lag that is summed.
    lost = xp.minimum(4 * xp.sum(positive, axis=-1), length) / (num_chains * length)
    return xp.maximum(total, products[..., 0]) / xp.maximum(1 - lost, 0.5)


def standard_error(variance: Array, num_draws: Array, log_value: Array) -> Array:
    """The error of a log estimate, from its sample variance and what that cannot show."""
    xp = namespace(variance, log_value)
    # When a proposal fits very well, the error comes from rare draws in the tails, each worth
    # about 1 / n, and none may have come up.
    unseen = xp.minimum(num_draws**-2.0, variance / 2)
    rounding = 8 * xp.finfo(log_value.dtype).eps * (1 + xp.abs(log_value))
    return xp.sqrt(variance + unseen + rounding**2)


def jackknife_variance(terms: Array, num_groups: int = 8) -> Array:
    """The variance of the sum of (chain, draw) terms, from leaving out whole chains.

    Chains are joined or cut so as to make ``num_groups`` groups.
    """
    xp = namespace(terms)
    flat = terms.reshape(-1)[: terms.size - terms.size % num_groups]
    return num_groups * xp.var(xp.sum(flat.reshape(num_groups, -1), axis=1), ddof=1)


def bounded_scores(draws: Array, mean: Array, spread: Array) -> Array:
    """Draws squashed into (-1, 1): like ranks they tame heavy tails, and they need no sort."""
    offsets = draws - mean
    return offsets / (2 * spread + 1e-300 + abs(offsets))


def segment_convergence(means: Array, squares: Array, sizes: Array = None) -> tuple[Array, Array]:
    """Split R-hat and effective sample size, each (dim,), without the draws themselves.

    Parameters
    ----------
    means, squares : (dim, chain, segment)
        The mean of the draws, and of their squares, over consecutive stretches of each chain.
    sizes : (segment,)
        The stretches' lengths, if they differ. The last may be empty.
    """
    xp, num_chains = namespace(means), means.shape[1]
    sizes = xp.ones(means.shape[-1], means.dtype) if sizes is None else sizes
    shares, ends = sizes / xp.sum(sizes), xp.cumsum(sizes)
    parts = shares * (2 * ends <= ends[-1]), shares * (2 * (ends - sizes) >= ends[-1])
    halves = xp.concatenate([means @ part / xp.sum(part) for part in parts], axis=1)
    mean = xp.mean(means @ shares, axis=1)
    total = xp.mean(squares @ shares, axis=1) - mean**2
    between = xp.var(halves, axis=1)
    terms = (means - mean[:, None, None]) * shares / num_chains
    error = variance_of_sum(terms, xp.sum(sizes > 0))
    moving = total - between > 1e-14
    rhat = xp.sqrt(xp.abs(total) / xp.where(moving, total - between, 1.0))
    return xp.where(moving, rhat, xp.inf), xp.where(moving, total / (error + 1e-300), 0.0)


def largest(values: Array, count: int) -> Array:
    """The largest values along the last axis, in rising order."""
    return namespace(values).sort(values, axis=-1)[..., -count:]


def tail_index(log_weights: Array, count: int = HILL_SIZE) -> Array:
    """Hill's (1975) estimate, from so many of the largest log weights along the last axis."""
    tail = largest(log_weights, count + 1)
    return namespace(tail).mean(tail[..., 1:] - tail[..., :1], axis=-1)


def pareto_k(log_tail: Array) -> Array:
    """The shape of a generalised Pareto distribution, fitted to the `largest` log weights.

    It is Zhang & Stephens's (2009) estimate, with the prior of Vehtari et al. (2024), above the
    first of the weights as threshold. BlackJAX's would have to be compiled for every call.
    """
    xp, count = namespace(log_tail), log_tail.shape[-1] - 1
    weights = xp.exp(log_tail - log_tail[..., -1:])
    # The floor keeps equal weights, or those that underflow, from dividing by zero.
    excess = xp.maximum(weights[..., 1:] - weights[..., :1], 1e-30)
    num_points = 30 + math.isqrt(count)
    offsets = (np.sqrt(num_points / np.arange(0.5, num_points)) - 1) / 3
    rates = offsets / excess[..., (count + 2) // 4 - 1, None] - 1 / excess[..., -1:]
    shapes = xp.mean(xp.log1p(rates[..., None] * excess[..., None, :]), axis=-1)
    profile = count * (xp.log(rates / shapes) - shapes)
    rate = xp.sum(rates * xp.exp(profile - log_sum_exp(profile)[..., None]), axis=-1)
    return (xp.sum(xp.log1p(rate[..., None] * excess), axis=-1) + 5) / (count + 10)
