"""Thermodynamic integration along a geometric path, with swaps between its rungs.

At temperature ``t`` the log density is ``log base + t * integrand``, where the base is normalised
and the integrand is the log of target over base. The log integral of the target is then the
integral over ``t`` of the integrand's mean (Gelman & Meng 1998).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxbf.core._blackjax import blackjax
from jaxbf.core._bridge import Proposal
from jaxbf.core._diagnostics import Batches, variance_of_sum
from jaxbf.core._mcmc import Tuning, nuts_transition
from jaxbf.core._namespace import Array, LogDensityFn, namespace

# A squared distance from a reference's centre, by the bytes in a float.
_FARTHEST = {4: 1e5, 8: 1e10}


class Ladder(NamedTuple):
    """The rungs of one chain, coldest last. Only the first ``num_rungs`` rows are in use.

    Attributes
    ----------
    temperature, step_size : (rung,)
    scale, position : (rung, dim)
    climbing : (rung,)
        Whether the state on a rung has been at the base more recently than at the target.
    """

    num_rungs: Array
    temperature: Array
    step_size: Array
    scale: Array
    position: Array
    climbing: Array


class Sweeps(NamedTuple):
    """What a run of sweeps over a ladder saw.

    Attributes
    ----------
    integrand : (sweep, rung)
    top : (sweep, dim)
        The states on the last rung, which are draws of the target.
    rejection : (rung,)
        The summed probability of refusing a swap with the next rung.
    moves, gradients : (rung, dim)
        Summed squares of the NUTS moves and of the gradients, which give a local scale.
    num_arrivals
        States that travelled from the base to the target.
    num_divergent
        On the last rung. The others may diverge where the density drops, and swaps make up for it.
    bottom : (sweep, dim)
        The states on the first rung, which are draws of the base.
    """

    integrand: Array
    top: Array
    rejection: Array
    moves: Array
    gradients: Array
    num_arrivals: Array
    num_divergent: Array
    num_steps: Array
    bottom: Array


class PathEstimate(NamedTuple):
    """A thermodynamic estimate.

    Attributes
    ----------
    log_ml
        The corrected trapezoid, with stepping stones across the intervals that it cannot resolve.
    mcse
        Its error: Monte Carlo and ``discretisation`` together.
    trapezoid, stepping_stone
        Each rule alone. The trapezoid leaves out its first interval, which stepping stones cross.
    mean, sd : (rung,)
        Of the integrand.
    influence : (chain, sweep)
    """

    log_ml: Array
    mcse: Array
    discretisation: Array
    trapezoid: Array
    stepping_stone: Array
    mean: Array
    sd: Array
    influence: Array


def reference_path(
    log_density_fn: LogDensityFn, reference: Proposal
) -> tuple[LogDensityFn, LogDensityFn]:
    """The log base and the integrand of a path, in the reference's standard normal coordinates."""

    def log_base_fn(noise: Array) -> Array:
        # Further out, rounding in the sum of base and integrand swallows the target, and a
        # diverging trajectory would find a density that is not there.
        squares = jnp.sum(noise**2)
        return jnp.where(squares < _FARTHEST[noise.dtype.itemsize], -0.5 * squares, -jnp.inf)

    def integrand_fn(noise: Array) -> Array:
        position, log_reference = reference.place(noise)
        return log_density_fn(position) - log_reference

    return log_base_fn, integrand_fn


def sweep_ladder(
    key: Array,
    log_base_fn: LogDensityFn,
    integrand_fn: LogDensityFn,
    ladder: Ladder,
    tuning: Tuning,
    *,
    capacity: int,
    max_tree_depth: int = 10,
    vectorized: bool = False,
) -> tuple[Ladder, Sweeps]:
    """Make ``tuning.num_draws`` sweeps, at most ``capacity``: NUTS on every rung, then swaps.

    Even and odd pairs swap in turn, which moves states ballistically (Syed et al. 2022). With
    ``vectorized`` the rungs go under ``vmap``, and otherwise one after another.
    """
    rungs = jnp.arange(len(ladder.temperature))
    last = ladder.num_rungs - 1

    def move(
        rung_key: Array, temperature: Array, step_size: Array, scale: Array, start: Array
    ) -> Any:
        def tempered_fn(noise: Array) -> Array:
            point = start + scale * noise
            # The base must be free to go where the integrand, or its gradient, is not finite.
            heat = jax.lax.cond(
                temperature > 0, integrand_fn, lambda x: jnp.zeros_like(x[0]), point
            )
            return log_base_fn(point) + temperature * heat

        origin = jnp.zeros_like(start)
        state = blackjax().mcmc.hmc.HMCState(origin, *jax.value_and_grad(tempered_fn)(origin))
        state, info = nuts_transition(
            rung_key, tempered_fn, state, step_size, tuning.max_length, max_tree_depth
        )
        end = start + scale * state.position
        integrand = integrand_fn(start + scale * state.position)
        return (
            end,
            jnp.where(jnp.isnan(integrand), -jnp.inf, integrand),
            state.logdensity_grad / scale,
            info,
        )

    def sweep(index: Array, carry: tuple[Ladder, Sweeps]) -> tuple[Ladder, Sweeps]:
        ladder, seen = carry
        keys = jax.random.split(jax.random.fold_in(key, index), len(rungs) + 1)
        inputs = keys[1:], ladder.temperature, ladder.step_size, ladder.scale, ladder.position
        position, integrand, gradient, info = _map_rungs(move, inputs, ladder.num_rungs, vectorized)
        gain = jnp.diff(ladder.temperature, append=0) * -jnp.diff(integrand, append=0)
        chance = jnp.where(jnp.isnan(gain) | (rungs >= last), 0, jnp.exp(jnp.minimum(gain, 0)))
        up = (jax.random.uniform(keys[0], rungs.shape) < chance) & (rungs % 2 == index % 2)
        source = rungs + up - jnp.roll(up, 1)
        climbing, used = ladder.climbing[source], rungs <= last
        correction = (
            tuning.adapt * (info.acceptance - tuning.target_accept_prob) / jnp.sqrt(1 + index / 2)
        )
        seen = Sweeps(
            seen.integrand.at[index].set(integrand),
            seen.top.at[index].set(position[last]),
            seen.rejection + 1 - chance,
            seen.moves + (position - ladder.position) ** 2,
            seen.gradients + gradient**2,
            seen.num_arrivals + climbing[last],
            seen.num_divergent + info.diverging[last],
            seen.num_steps + jnp.sum(info.num_steps * used),
            seen.bottom.at[index].set(position[0]),
        )
        return ladder._replace(
            step_size=ladder.step_size * jnp.exp(correction * used),
            position=position[source],
            climbing=climbing.at[0].set(True).at[last].set(False),
        ), seen

    zeros, none = jnp.zeros_like(ladder.position), jnp.zeros((), int)
    blank = jnp.zeros((capacity, len(rungs))), jnp.zeros((capacity, zeros.shape[1]))
    empty = Sweeps(blank[0], blank[1], zeros[:, 0], zeros, zeros, none, none, none, blank[1])
    return jax.lax.fori_loop(0, tuning.num_draws, sweep, (ladder, empty))


def _map_rungs(fn: Callable[..., Any], inputs: tuple, count: Array, vectorized: bool) -> Any:
    if vectorized:
        return jax.vmap(fn)(*inputs)
    # Traced once, for its shapes and then for the loop.
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*(x[0] for x in inputs))

    def one(index: Array, results: list[Array]) -> list[Array]:
        row = jaxpr_as_fun(closed)(*(x[index] for x in inputs))
        return [rows.at[index].set(value) for rows, value in zip(results, row, strict=True)]

    blank = [jnp.zeros((len(inputs[0]), *x.shape), x.dtype) for x in jax.tree.leaves(shapes)]
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.lax.fori_loop(0, count, one, blank))


class PathSums(NamedTuple):
    """All that an estimate needs of any number of sweeps.

    Attributes
    ----------
    peaks : (2, rung - 1)
        The largest log weight of each stepping stone, going up and going down.
    weights
        Batches of (chain, sweep, 2, rung - 1) weights, relative to those.
    mean, variance : (rung,)
        Of the integrand.
    """

    peaks: Array
    weights: Batches
    mean: Array
    variance: Array

    @classmethod
    def of(cls, temperatures: Array, integrand: Array) -> "PathSums":
        """From the arguments of `integrate_path`."""
        xp = namespace(temperatures, integrand)
        limit = xp.finfo(integrand.dtype).max ** 0.4
        ends = xp.stack([integrand[..., :-1], -integrand[..., 1:]], axis=2)
        log_weights = ends * xp.diff(temperatures) / 2
        peaks = xp.maximum(xp.max(log_weights, axis=(0, 1)), -limit)
        bounded = xp.maximum(integrand, -limit)
        moments = xp.mean(bounded, axis=(0, 1)), xp.var(bounded, axis=(0, 1))
        return cls(peaks, Batches.of(xp.exp(log_weights - peaks)), *moments)

    @classmethod
    def empty(cls, num_chains: int, num_batches: int, num_rungs: int) -> "PathSums":
        """The sums of no sweeps."""
        weights = Batches(np.zeros((num_chains, num_batches, 2, num_rungs - 1)), np.int64(0))
        return cls(np.full((2, num_rungs - 1), -np.inf), weights, *np.zeros((2, num_rungs)))

    def add(self, temperatures: Array, integrand: Array) -> "PathSums":
        """With further sweeps."""
        xp, new = namespace(integrand), PathSums.of(temperatures, integrand)
        peaks, gap = xp.maximum(self.peaks, new.peaks), new.mean - self.mean
        weights = self.weights._replace(sums=self.weights.sums * xp.exp(self.peaks - peaks))
        weights = weights.add(new.weights.sums * xp.exp(new.peaks - peaks))
        share = new.weights.count / weights.count
        variance = (1 - share) * (self.variance + share * gap**2) + share * new.variance
        return PathSums(peaks, weights, self.mean + share * gap, variance)

    def estimate(self, temperatures: Array) -> PathEstimate:
        """Rungs that repeat the last temperature add nothing."""
        xp, (peaks, weights, mean, variance) = namespace(self.peaks), self
        widths, totals = xp.diff(temperatures), xp.sum(weights.sums, axis=(0, 1))
        up, down = peaks + xp.log(totals)
        shares = xp.sum(weights.sums / totals, axis=-1)
        influence = shares[..., 0] - shares[..., 1]
        error = xp.sqrt(variance_of_sum(influence, weights.num_used))

        trapezoids = widths * (mean[1:] + mean[:-1]) / 2 - widths**2 * xp.diff(variance) / 12
        gaps = xp.where(temperatures[:-1] > 0, trapezoids - (up - down), 0)
        is_small = xp.abs(gaps) <= error / (1 + xp.sum(widths > 0))
        discretisation = xp.sum(xp.where(is_small, gaps, 0))
        stepping_stone = xp.sum(up - down)
        rounding = 8 * xp.finfo(mean.dtype).eps * (1 + xp.abs(stepping_stone))
        return PathEstimate(
            log_ml=stepping_stone + discretisation,
            mcse=xp.sqrt(error**2 + discretisation**2 + rounding**2),
            discretisation=xp.abs(discretisation),
            trapezoid=stepping_stone + xp.sum(gaps),
            stepping_stone=stepping_stone,
            mean=mean,
            sd=xp.sqrt(variance),
            influence=influence,
        )


def integrate_path(temperatures: Array, integrand: Array) -> PathEstimate:
    """Integrate along a path, by two rules from the same draws.

    The trapezoid is corrected with the integrand's variance, which is its slope (Friel, Hurn &
    Wyse 2014). Stepping stones (Xie et al. 2011) are taken from both ends to the middle of each
    interval, and have no discretisation error, so the gap between the two rules measures it.

    Parameters
    ----------
    temperatures : (rung,)
        Rising from 0 to 1.
    integrand : (chain, sweep, rung)
        At temperature 0 it may be ``-inf``, and its mean need not exist.
    """
    return PathSums.of(temperatures, integrand).estimate(temperatures)
