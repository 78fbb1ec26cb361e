"""Carry a loop's state in 64 bits. One that starts in 32 would not match what is made from it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp


def _widened(tree: Any) -> Any:
    def widen(leaf: Any) -> Any:
        kind = {"int32": int, "float32": float}.get(str(getattr(leaf, "dtype", "")))
        return leaf if kind is None else jnp.asarray(leaf, kind)

    return jax.tree.map(widen, tree)


def _widening(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: _widened(fn(*args))


def _widening_carry(step_fn: Callable[..., Any]) -> Callable[..., Any]:
    def wide_fn(carry: Any, row: Any) -> tuple[Any, Any]:
        carry, output = step_fn(carry, row)
        return _widened(carry), output

    return wide_fn


def widen_control_flow(first: Any, *rest: Any) -> tuple[Any, ...]:
    """The arguments in a message of NumPyro's ``scan`` or ``cond``, with 64-bit states."""
    if callable(first):
        return _widening_carry(first), _widened(rest[0]), *rest[1:]
    return first, *map(_widening, rest[:-1]), rest[-1]


def narrow_kind(error: Exception) -> str | None:
    """``"int"`` or ``"float"``, if an error is about a clash of its 32-bit and 64-bit forms."""
    text = str(error)
    return next((x for x in ("float", "int") if f"{x}32" in text and f"{x}64" in text), None)


@contextlib.contextmanager
def wide_loops() -> Iterator[None]:
    """Give JAX's own loops 64-bit states too, for a trace that failed without them.

    NumPyro's handlers do not see these loops, so ``jax.lax`` is patched meanwhile.
    """
    scan, while_loop, fori_loop = jax.lax.scan, jax.lax.while_loop, jax.lax.fori_loop
    replacements = {
        "scan": lambda f, init, *args, **options: scan(
            _widening_carry(f), _widened(init), *args, **options
        ),
        "while_loop": lambda cond_fun, body_fun, init_val: while_loop(
            cond_fun, _widening(body_fun), _widened(init_val)
        ),
        "fori_loop": lambda lower, upper, body_fun, init_val, **options: fori_loop(
            lower, upper, _widening(body_fun), _widened(init_val), **options
        ),
    }
    vars(jax.lax).update(replacements)
    try:
        yield
    finally:
        vars(jax.lax).update(scan=scan, while_loop=while_loop, fori_loop=fori_loop)
