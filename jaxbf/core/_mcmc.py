"""Advance one chain by BlackJAX's NUTS or HMC. Warm-up and sampling are the same program."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbf.core._blackjax import blackjax
from jaxbf.core._gaussian import Gaussian
from jaxbf.core._namespace import Array, LogDensityFn

# In posterior standard deviations. Zero density further off is the overflow of a divergence.
_WALL_DISTANCE = 30.0
# Multiples of the golden ratio spread evenly, so no length is met often enough to resonate.
_GOLDEN_RATIO, _JITTER = (1 + 5**0.5) / 2, 0.6


class Chain(NamedTuple):
    """Where a chain stands: a (dim,) position, its log density and gradient, and a step size."""

    position: Array
    log_density: Array
    gradient: Array
    step_size: Array


class Tuning(NamedTuple):
    """How to advance a chain. Every field may be traced.

    Attributes
    ----------
    num_draws
        The number of transitions.
    adapt
        Whether to tune the step size on the way, by dual averaging.
    target_accept_prob
        What to tune it to.
    max_length
        Trajectories stop after about this many leapfrog steps. Early in warm-up, when the
        metric is still wrong, long ones cost much and teach little.
    duration
        Without NUTS, the mean length of a trajectory, in standard deviations of the metric.
    """

    num_draws: Array
    adapt: Array
    target_accept_prob: Array
    max_length: Array
    duration: Array = 3.3


class Draws(NamedTuple):
    """Consecutive states of a chain, with the draw as the leading axis."""

    position: Array
    log_density: Array
    gradient: Array
    diverging: Array
    num_steps: Array


class Transition(NamedTuple):
    """How one transition went."""

    acceptance: Array
    diverging: Array
    num_steps: Array


def _guarded(log_density_fn: LogDensityFn) -> LogDensityFn:
    def guarded_fn(position: Array) -> Array:
        # A chain would accept an overflow to +inf, and never leave it.
        log_density = log_density_fn(position)
        return log_density + jnp.where(log_density == jnp.inf, jnp.nan, 0)

    return guarded_fn


def hmc_transition(
    key: Array, log_density_fn: LogDensityFn, state: Any, step_size: Array, num_steps: Array
) -> tuple[Any, Transition]:
    """One HMC transition of BlackJAX's ``HMCState``, under the unit metric."""
    kernel, unit = blackjax().hmc.build_kernel(), jnp.ones_like(state.position)
    state, info = kernel(key, state, _guarded(log_density_fn), step_size, unit, num_steps)
    return state, Transition(info.acceptance_rate, info.is_divergent, num_steps)


def nuts_transition(
    key: Array,
    log_density_fn: LogDensityFn,
    state: Any,
    step_size: Array,
    max_length: Array,
    max_tree_depth: int,
) -> tuple[Any, Transition]:
    """One NUTS transition of BlackJAX's ``HMCState``, under the unit metric."""
    euclidean = blackjax().mcmc.metrics.default_metric(jnp.ones_like(state.position))

    def should_stop(left: Array, right: Array, total: Array, *_: Any) -> Array:
        too_long = jnp.mean(total**2) > max_length**2
        return euclidean.check_turning(left, right, total) | too_long

    metric = euclidean._replace(check_turning=should_stop)
    kernel = blackjax().nuts.build_kernel()
    state, info = kernel(key, state, _guarded(log_density_fn), step_size, metric, max_tree_depth)
    # A step into a region of zero density is a plain rejection, which biases nothing.
    left, right = (
        jnp.isneginf(end.logdensity)
        & (jnp.max(jnp.abs(end.position - state.position)) < _WALL_DISTANCE)
        for end in (info.trajectory_leftmost_state, info.trajectory_rightmost_state)
    )
    diverging = info.is_divergent & ~(left | right)
    return state, Transition(info.acceptance_rate, diverging, info.num_integration_steps)


def advance_chain(
    key: Array,
    log_density_fn: LogDensityFn,
    chain: Chain,
    metric: Gaussian,
    tuning: Tuning,
    *,
    capacity: int,
    max_tree_depth: int = 10,
    use_nuts: bool = True,
) -> tuple[Chain, Draws]:
    """Make ``tuning.num_draws`` NUTS transitions, at most ``capacity``.

    The covariance of ``metric`` is the inverse mass matrix. The draws have ``capacity`` rows,
    of which the first ``tuning.num_draws`` are meaningful. Without ``use_nuts`` the
    transitions are HMC's, of lengths that vary alike in all chains, so none waits under ``vmap``.
    """
    tuning_of_steps = blackjax().adaptation.step_size.dual_averaging_adaptation
    start_tuner, update_tuner, final_step_size = tuning_of_steps(
        tuning.target_accept_prob, gamma=0.1
    )

    # Sampling whitened offsets applies the metric once a step; a mass matrix would also be
    # applied in every energy and every U-turn check.
    def whitened_fn(noise: Array) -> Array:
        return log_density_fn(chain.position + metric.colour(noise))

    keys = jax.random.split(key, capacity)

    def transition(index: Array, carry: tuple[Any, Any, Draws]) -> tuple[Any, Any, Draws]:
        state, tuner, draws = carry
        step_size = jnp.where(tuning.adapt, jnp.exp(tuner.log_step_size), chain.step_size)
        inputs = keys[index], whitened_fn, state, step_size
        if use_nuts:
            state, info = nuts_transition(*inputs, tuning.max_length, max_tree_depth)
        else:
            jitter = 1 + _JITTER * (2 * ((index + 0.5) * _GOLDEN_RATIO % 1) - 1)
            length = jitter * jnp.fmin(tuning.duration / step_size, tuning.max_length)
            state, info = hmc_transition(*inputs, jnp.ceil(length).astype(int))
        row = Draws(state.position, state.logdensity, state.logdensity_grad, *info[1:])
        draws = jax.tree.map(lambda rows, value: rows.at[index].set(value), draws, row)
        return state, update_tuner(tuner, info.acceptance), draws

    whitened_gradient = metric.rotate(chain.gradient * metric.scale, 1)
    state = blackjax().mcmc.hmc.HMCState(
        jnp.zeros_like(chain.position), chain.log_density, whitened_gradient
    )
    log_step_size = jnp.log(chain.step_size)
    tuner = start_tuner(chain.step_size)._replace(mu=log_step_size, log_step_size_avg=log_step_size)
    empty = jax.tree.map(
        lambda value: jnp.zeros((capacity, *jnp.shape(value)), jnp.result_type(value)),
        Draws(chain.position, chain.log_density, chain.gradient, False, 0),
    )
    _, tuner, draws = jax.lax.fori_loop(0, tuning.num_draws, transition, (state, tuner, empty))
    draws = draws._replace(
        position=chain.position + metric.colour(draws.position),
        gradient=metric.rotate(draws.gradient, -1) / metric.scale,
    )
    step_size = jnp.where(tuning.adapt, final_step_size(tuner), chain.step_size)
    last = tuning.num_draws - 1
    return Chain(
        draws.position[last], draws.log_density[last], draws.gradient[last], step_size
    ), draws
