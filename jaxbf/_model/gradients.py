"""Gradients of densities that reverse-mode differentiation cannot follow."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxbf._errors import ModelError

CALLBACKS = frozenset({"pure_callback", "io_callback"})
AWKWARD = CALLBACKS | {"while", "ffi_call", "regularized_incomplete_beta", "eig"}
"""The primitives that can lack a derivative. Only a density with one of them is tried out."""

_DIRECTIONS_AT_ONCE = 16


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


def needs_forward_mode(fn: Callable[..., Any], shapes: Sequence[Any]) -> bool:
    """Whether only forward mode gives the gradient in the first argument. Raises if none does."""
    errors = []
    for candidate in (fn, in_forward_mode(fn)):
        try:
            jax.eval_shape(jax.grad(candidate), *shapes)
            return candidate is not fn
        except (ValueError, TypeError, NotImplementedError) as error:
            errors.append(str(error).splitlines()[0].rstrip("."))
    if any("callback" in error.casefold() for error in errors):
        raise ModelError(
            "The model passes a parameter to jax.pure_callback or io_callback, which has no "
            "gradient, and jaxbf's samplers need one. Write that step with jax.numpy, or give it "
            "a derivative with jax.custom_jvp."
        )
    raise ModelError(
        f"JAX cannot differentiate the model, and jaxbf's samplers need its gradient: {errors[0]}. "
        "Rewrite that step (a while_loop as a scan of fixed length), or give it a derivative with "
        "jax.custom_jvp."
    )
