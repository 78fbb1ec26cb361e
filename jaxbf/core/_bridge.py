"""Bridge sampling (Meng & Wong 1996), with Warp-III (Meng & Schilling 2002)."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxbf.core._diagnostics import Batches, standard_error, variance_of_sum
from jaxbf.core._gaussian import Gaussian, fit_gaussian
from jaxbf.core._namespace import Array, LogDensityFn, converge, namespace
from jaxbf.core._transport import TransportMap, fit_map

NUM_FOLDS = 4
NUM_PROPOSALS = 8


class BridgeEstimate(NamedTuple):
    """A bridge-sampling estimate.

    Attributes
    ----------
    log_ml
        The log of the density's integral.
    mcse
        Its Monte Carlo standard error. It saturates near 1: trust it only below about 0.3.
    overlap
        The effective number of draws that carry the estimate, on the side that has fewer.
    influence : (chain, draw)
        What each draw, with its proposal draws, adds to the error of ``log_ml``.
    """

    log_ml: Array
    mcse: Array
    overlap: Array
    influence: Array


class Proposal(NamedTuple):
    """A normal distribution, in the coordinates that the transport map ``bend`` leads to."""

    bend: TransportMap
    normal: Gaussian

    def place(self, noise: Array) -> tuple[Array, Array]:
        """The positions that standard normal (..., dim) noise stands for, and their log density."""
        positions, log_jacobian = self.bend.restore(self.normal.mean + self.normal.colour(noise))
        return positions, self.normal.log_density_of_noise(noise) - log_jacobian

    def locate(self, positions: Array) -> Array:
        """The noise that stands for (..., dim) positions."""
        return self.normal.whiten(self.bend.straighten(positions) - self.normal.mean)


def fit_proposal(draws: Array, gradients: Array) -> Proposal:
    """Fit a proposal to (n, dim) draws and the log density's gradients at them."""
    transport = fit_map(draws, gradients)
    straight = transport.straighten(draws)
    return Proposal(
        transport, fit_gaussian(straight, transport.straighten_gradients(straight, gradients))
    )


def bridge_log_ratios(
    key: Array,
    log_density_fn: LogDensityFn,
    proposal: Proposal,
    draws: Array,
    *,
    num_proposals: int = NUM_PROPOSALS,
    warp: bool = True,
    batch_size: int = 4,
) -> Array:
    """Log of density over proposal, at posterior draws and at fresh proposal draws.

    Parameters
    ----------
    draws : (n, dim)
        Posterior draws that ``proposal`` was not fitted to.
    num_proposals
        Proposal draws for each posterior draw.
    warp
        Average the density with its reflection about the proposal's mean (Warp-III).
    batch_size
        Draws evaluated at once, each with its proposal draws. It bounds memory.

    Returns
    -------
    (n, 1 + num_proposals)
        Column 0 belongs to the posterior draws.
    """
    transport, normal = proposal
    dim, rank = normal.basis.shape
    # At full rank, one product with the covariance's root does the work of two with the basis.
    root = normal.colour(jnp.eye(dim, dtype=draws.dtype)) if rank == dim else None

    def evaluate(item: tuple[Array, Array]) -> Array:
        draw_key, whitened = item
        fresh = jax.random.normal(draw_key, (num_proposals, len(whitened)), whitened.dtype)
        noise = jnp.concatenate([whitened[None], fresh])
        offsets = normal.colour(noise) if root is None else noise @ root
        straight = normal.mean + (jnp.concatenate([offsets, -offsets]) if warp else offsets)
        points, log_jacobian = transport.restore(straight)
        log_density = jax.vmap(log_density_fn)(points) + log_jacobian
        if warp:
            log_density = jnp.logaddexp(*log_density.reshape(2, -1)) - math.log(2)
        return log_density - normal.log_density_of_noise(noise)

    items = jax.random.split(key, len(draws)), proposal.locate(draws)
    return jax.lax.map(evaluate, items, batch_size=batch_size)


def _weigh(log_ratios: Array, log_ml: Array) -> tuple[Array, Array]:
    """The optimal bridge's terms, at the posterior and at the proposal draws, given the answer.

    At the right answer their totals agree in expectation.
    """
    xp, num_proposals = namespace(log_ratios), log_ratios.shape[-1] - 1
    # The optimal weights count effective draws, and one of NUTS is worth about a half.
    log_odds = log_ratios - log_ml + math.log(0.5 / num_proposals)
    down = 0.5 / (1 + xp.exp(xp.clip(log_odds[..., 0], -80, 80)))
    return down, 1 / (1 + xp.exp(xp.clip(-log_odds[..., 1:], -80, 80)))


class BridgeSums(NamedTuple):
    """The two sides of the bridge equation, over any number of draws.

    Attributes
    ----------
    origin
        A first estimate, to which the sums are relative.
    terms
        Batches of (chain, draw, 2) terms: of each posterior draw, and of its proposal draws.
    squares : (2,)
        The sums of the squared terms.
    """

    origin: Array
    terms: Batches
    squares: Array

    @classmethod
    def of(cls, log_ratios: Array) -> "BridgeSums":
        """The sums at the root of the equation, from the argument of `solve_bridge`."""
        xp = namespace(log_ratios)
        centre = xp.median(log_ratios[..., 0])
        centred = log_ratios - centre

        def newton_step(log_ml: Array) -> Array:
            down, up = _weigh(centred, log_ml)
            slope = 2 - 2 * xp.sum(down * down) / xp.sum(down) - xp.sum(up * up) / xp.sum(up)
            return xp.log(xp.sum(up) / xp.sum(down)) / xp.maximum(slope, 0.25)

        origin = centre + converge(newton_step, xp.zeros_like(centre))
        terms, squares = _terms(log_ratios, origin, origin)
        return cls(origin, Batches.of(terms), squares)

    @property
    def log_ml(self) -> Array:
        down, up = namespace(self.origin).sum(self.terms.sums, axis=(0, 1))
        return self.origin + namespace(self.origin).log(up / down)

    def add(self, log_ratios: Array) -> tuple["BridgeSums", Array]:
        """The sums with further log ratios, and the terms of those.

        They are bridged at the estimate so far. Any value would leave the equation unbiased.
        """
        terms, squares = _terms(log_ratios, self.log_ml, self.origin)
        return BridgeSums(self.origin, self.terms.add(terms), self.squares + squares), terms

    def estimate(self) -> BridgeEstimate:
        xp = namespace(self.origin)
        influence = bridge_influence(self.terms.sums)
        variance = variance_of_sum(influence, self.terms.num_used)
        count = len(influence) * self.terms.count.astype(influence.dtype)
        overlap = xp.min(xp.sum(self.terms.sums, axis=(0, 1)) ** 2 / self.squares)
        mcse = standard_error(variance, count, self.origin)
        return BridgeEstimate(self.log_ml, mcse, overlap, influence)


def _terms(log_ratios: Array, guess: Array, origin: Array) -> tuple[Array, Array]:
    xp, (down, up) = namespace(log_ratios), _weigh(log_ratios, guess)
    up = up * xp.exp(guess - origin)
    squares = xp.stack([xp.sum(down * down), xp.sum(up * up)])
    return xp.stack([down, xp.sum(up, axis=-1)], axis=-1), squares


def bridge_influence(terms: Array) -> Array:
    """What each of the (chain, n, 2) terms of `BridgeSums` adds to the error."""
    shares = terms / namespace(terms).sum(terms, axis=(0, 1))
    return shares[..., 1] - shares[..., 0]


def solve_bridge(log_ratios: Array) -> BridgeEstimate:
    """Solve the optimal bridge equation, as a root on the log scale.

    Parameters
    ----------
    log_ratios : (chain, draw, 1 + num_proposals)
        From `bridge_log_ratios`. Draws may have used different proposals: each draw and its
        proposal draws make an unbiased term of the equation.
    """
    return BridgeSums.of(log_ratios).estimate()


def split_folds(values: Array) -> tuple[Array, Array]:
    """Cut (chain, draw, ...) values into (fold, n, ...), to be held out and to be fitted to.

    The folds form a ring, each with a proposal from the next. Two folds that merely swapped roles
    would share one error term, and the standard error would be too small by up to sqrt(2).
    """
    folds = values.reshape(NUM_FOLDS, -1, *values.shape[2:])
    return folds, namespace(values).roll(folds, -1, axis=0)


def bridge_sampling(
    key: Array,
    log_density_fn: LogDensityFn,
    draws: Array,
    *,
    num_proposals: int = NUM_PROPOSALS,
    warp: bool = True,
) -> BridgeEstimate:
    """Estimate the log integral of a density from draws of it.

    The proposal (`fit_proposal`) is cross-fitted: no draw meets a proposal that was fitted to it.
    Works under ``jit`` and ``vmap``, in the precision of ``draws``.

    Parameters
    ----------
    key
        A JAX random key.
    log_density_fn
        The unnormalised log density of one (dim,) point, on the whole real space.
    draws : (chain, draw, dim)
        Unconstrained draws, in the order sampled. One chain will do.
    num_proposals, warp
        As in `bridge_log_ratios`.

    Returns
    -------
    BridgeEstimate
        NaN if the density is NaN at any point tried.
    """
    draws = jnp.asarray(draws)
    if draws.ndim != 3 or draws.shape[1] < 4 * NUM_FOLDS:
        raise ValueError(
            f"draws has shape {draws.shape}: give (chain, draw, dim), with at least "
            f"{4 * NUM_FOLDS} draws in a chain."
        )
    num_chains, length = draws.shape[:2]
    folds, training = split_folds(draws[:, length % NUM_FOLDS :])

    def evaluate(fold: tuple[Array, Array, Array]) -> Array:
        fold_key, training, held_out = fold
        gradients = jax.lax.map(jax.grad(log_density_fn), training, batch_size=64)
        proposal = fit_proposal(training, gradients)
        return bridge_log_ratios(
            fold_key, log_density_fn, proposal, held_out, num_proposals=num_proposals, warp=warp
        )

    log_ratios = jax.lax.map(evaluate, (jax.random.split(key, NUM_FOLDS), training, folds))
    return solve_bridge(log_ratios.reshape(num_chains, -1, 1 + num_proposals))
