"""Gradients of densities that reverse-mode differentiation cannot follow."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

CALLBACKS = frozenset({"pure_callback", "io_callback"})
AWKWARD = CALLBACKS | {"while", "ffi_call", "regularized_incomplete_beta", "eig"}
"""The primitives that can lack a derivative. Only a density with one of them is tried out."""

_DIRECTIONS_AT_ONCE = 16
# Long enough for a callback that computes in float32.
_STEP, _RELATIVE_STEP = 1e-4, 1e-7


def in_forward_mode(fn: Callable[..., Any]) -> Callable[..., Any]:
    """``fn(position, *fixed)``, whose gradient is taken one coordinate at a time."""
    wrapped = jax.custom_jvp(fn)

    @wrapped.defjvp
    def _(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        position, *fixed = primals

        def along(index: Any) -> tuple[Any, Any]:
            direction = jax.nn.one_hot(index, len(position), dtype=position.dtype)
            return jax.jvp(lambda x: fn(x, *fixed), (position,), (direction,))

        values, gradient = jax.lax.map(
            along, jnp.arange(len(position)), batch_size=min(_DIRECTIONS_AT_ONCE, len(position))
        )
        return values[0], gradient @ tangents[0]

    return wrapped


def by_differences(fn: Callable[..., Any]) -> Callable[..., Any]:
    """``fn(position, *fixed)``, with central differences for a gradient.

    A gradient only steers a climb or a trajectory, so its error never enters an estimate.
    """
    wrapped = jax.custom_jvp(fn)

    @wrapped.defjvp
    def _(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        position, *fixed = primals
        dim, steps = len(position), _STEP + _RELATIVE_STEP * jnp.abs(position)

        def at_offset(index: Any) -> Any:
            direction = jax.nn.one_hot(index, dim) - jax.nn.one_hot(index - dim, dim)
            return fn(position + steps * direction, *fixed)

        count = 2 * dim + 1
        batch_size = min(2 * _DIRECTIONS_AT_ONCE + 1, count)
        values = jax.lax.map(at_offset, jnp.arange(count), batch_size=batch_size)
        slopes = (values[:dim] - values[dim:-1]) / (2 * steps)
        return values[-1], jnp.where(jnp.isfinite(slopes), slopes, 0) @ tangents[0]

    return wrapped


def as_it_is(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function that reverse mode can follow."""
    return fn


def choose_rule(fn: Callable[..., Any], shapes: Sequence[Any]) -> Callable[..., Any]:
    """The first of the functions above that gives ``fn`` a gradient in its first argument."""
    for rule in (as_it_is, in_forward_mode):
        with contextlib.suppress(ValueError, TypeError, NotImplementedError):
            jax.eval_shape(jax.grad(rule(fn)), *shapes)
            return rule
    return by_differences
