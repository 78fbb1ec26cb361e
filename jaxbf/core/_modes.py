"""Climb a log density by Optax's L-BFGS."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxbf.core._namespace import Array, LogDensityFn


class Summit(NamedTuple):
    """The highest point reached: a (dim,) position, its log density and its gradient."""

    position: Array
    log_density: Array
    gradient: Array


class _Search(NamedTuple):
    best: Summit
    marks: Summit
    memory: Any
    direction: Array
    length: Array
    recent_gain: Array
    count: Array


def climb(log_density_fn: LogDensityFn, start: Array, max_steps: Array, tolerance: Array) -> Summit:
    """Go uphill from ``start`` until recent steps gain less than ``tolerance`` between them.

    The line search is folded into the main loop, so the density is compiled once and lanes under
    ``vmap`` never wait for one another's searches. ``max_steps`` counts evaluations, and 1
    evaluates the start alone. A start that is not finite comes back with log density ``-inf``.
    An array of tolerances gives the point at which each was met, along a leading axis.
    """
    lbfgs = optax.scale_by_lbfgs(memory_size=6)

    def step(search: _Search) -> _Search:
        position = search.best.position + search.length * search.direction
        trial = Summit(position, *jax.value_and_grad(log_density_fn)(position))
        gain = trial.log_density - search.best.log_density
        promised = search.length * jnp.dot(search.direction, search.best.gradient)
        finite = jnp.isfinite(trial.log_density) & jnp.all(jnp.isfinite(trial.gradient))
        descent, memory = lbfgs.update(-trial.gradient, search.memory, position)
        # Where the density is not concave, the quasi-Newton direction can point downhill.
        direction = jnp.sign(jnp.dot(descent, trial.gradient)) * descent
        direction /= jnp.where(search.count == 0, jnp.linalg.norm(direction) + 1e-30, 1)
        # Doubling the first trial after each success crosses flat, convex stretches quickly.
        is_straight = gain > 0.9 * promised
        length = jnp.where(is_straight, 2 * jnp.maximum(search.length, 0.5), 1.0)
        is_open = (search.recent_gain > tolerance) | (search.count == 0)
        # However little such a stretch gains, its top is still to come.
        decay = jnp.where(is_straight, 1, 0.6)
        recent_gain = jnp.minimum(decay * search.recent_gain, 15 * tolerance)
        recent_gain = is_open * (recent_gain + jnp.minimum(gain, 10 * tolerance))
        marks = jax.tree.map(
            lambda new, old: jnp.where(is_open[(..., *[None] * new.ndim)], new, old),
            trial,
            search.marks,
        )
        accepted = _Search(trial, marks, memory, direction, length, recent_gain, search.count + 1)
        rejected = search._replace(length=search.length / 4, count=search.count + 1)
        accept = finite & (gain >= 1e-4 * promised)
        return jax.tree.map(lambda new, old: jnp.where(accept, new, old), accepted, rejected)

    def unfinished(search: _Search) -> Array:
        promising = jnp.any(search.recent_gain > tolerance) & (search.length > 1e-12)
        return (search.count == 0) | (promising & (search.count < max_steps))

    zero = jnp.zeros((), start.dtype)
    nowhere = Summit(start, zero - jnp.inf, jnp.zeros_like(start))
    gains = jnp.zeros(jnp.shape(tolerance), start.dtype)
    marks = jax.tree.map(lambda x: jnp.broadcast_to(x, (*gains.shape, *x.shape)), nowhere)
    memory = lbfgs.init(start)
    search = _Search(nowhere, marks, memory, nowhere.gradient, zero + 0.5, gains, jnp.array(0))
    return jax.lax.while_loop(unfinished, step, search).marks
