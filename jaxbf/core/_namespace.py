"""One implementation for NumPy and JAX arrays.

Compiling takes longer than most small jobs. Functions that need no density are therefore written
against the array API: given JAX arrays they trace as usual, and given NumPy arrays they run at
once. This module has the control flow and the random numbers that the array API lacks.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = Any
"""A NumPy array, a JAX array or a tracer."""

LogDensityFn: TypeAlias = Callable[[Array], Array]


def namespace(*arrays: Array) -> Any:
    """``jax.numpy`` if any of the arrays is JAX's, and otherwise ``numpy``."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def log_sum_exp(terms: Array) -> Array:
    """The log of the sum of exponentials, along the last axis."""
    xp = namespace(terms)
    peak = xp.max(terms, axis=-1)
    return peak + xp.log(xp.sum(xp.exp(terms - peak[..., None]), axis=-1))


def converge(step_fn: Callable[[Array], Array], start: Array, max_steps: int = 50) -> Array:
    """Add ``step_fn(value)`` to a scalar until it stops moving."""

    def unfinished(state: tuple[Array, Array, Array]) -> Array:
        _, step, count = state
        return (abs(step) > 1e-9) & (count < max_steps)

    def move(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        value, _, count = state
        step = step_fn(value)
        return value + step, step, count + 1

    xp = namespace(start)
    state = (start, xp.ones_like(start), 0)
    if xp is jnp:
        return jax.lax.while_loop(unfinished, move, state)[0]
    while unfinished(state):
        state = move(state)
    return state[0]


def choose(condition: Array, first: Any, second: Any) -> Any:
    """The first of two pytrees if a scalar is true, and otherwise the second."""
    return branch(condition, lambda: first, second)


def branch(condition: Array, then_fn: Callable[[], Any], otherwise: Any) -> Any:
    """`choose`, with the first pytree computed only if it may be needed."""
    if namespace(condition) is np:
        return then_fn() if condition else otherwise
    return jax.tree.map(lambda new, old: jnp.where(condition, new, old), then_fn(), otherwise)


def iterate(step_fn: Callable[[Any], tuple[Any, Array]], carry: Any, count: int) -> Array:
    """The stacked outputs of ``carry, output = step_fn(carry)``, run ``count`` times."""
    if namespace(*jax.tree.leaves(carry)) is jnp:
        return jax.lax.scan(lambda carry, _: step_fn(carry), carry, length=count)[1]
    outputs = []
    for _ in range(count):
        carry, output = step_fn(carry)
        outputs.append(output)
    return np.array(outputs)


def map_rows(fn: Callable[[Array], Array], rows: Array) -> Array:
    """A function of each row, stacked."""
    return jax.vmap(fn)(rows) if namespace(rows) is jnp else np.stack([fn(row) for row in rows])


def select_rows(rows: Array, mask: Array, size: int) -> Array:
    """The rows at which a mask is true, in order.

    Under ``jit`` their number is not known, so they are thinned or repeated evenly to ``size``.
    """
    if namespace(rows, mask) is np:
        return rows[mask]
    return rows[jnp.argsort(~mask, stable=True)[jnp.arange(size) * jnp.sum(mask) // size]]


def random_numbers(key: Array, count: int, dim: int) -> tuple[Array, Array]:
    """(count, dim) standard normal and (count, 3) uniform numbers, from a key's two raw words."""
    if namespace(key) is np:
        rng = np.random.default_rng(key)
        return rng.standard_normal((count, dim)), rng.random((count, 3))
    first, second = jax.random.split(wrap_key(key))
    return jax.random.normal(first, (count, dim)), jax.random.uniform(second, (count, 3))


def wrap_key(words: Array) -> Array:
    """The JAX key that two unsigned 32-bit words stand for."""
    return jax.random.wrap_key_data(words, impl="threefry2x32")
