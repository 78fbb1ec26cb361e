"""Rewrite a traced function so that nothing in it is computed in less than float64.

An array that was made before jaxbf was called stays float32, and so does all that is computed from
it alone. In a Poisson likelihood of 100,000 rows that rounding is worth a whole unit of log.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxbf._model.interpreter import bind, interpret, map_bodies

# These read a number's bits, or call code whose types are fixed.
_OPAQUE = ("bitcast_convert_type", "pure_callback", "io_callback", "ffi_call", "custom_vjp_call")


def _is_narrow(dtype: Any) -> bool:
    return (
        isinstance(dtype, np.dtype) and dtype.itemsize < 8 and jnp.issubdtype(dtype, jnp.floating)
    )


def has_narrow(equations: Sequence[Any]) -> bool:
    """Whether any value in these equations is a float of under 64 bits."""
    return any(
        any(_is_narrow(getattr(x.aval, "dtype", None)) for x in (*each.invars, *each.outvars))
        or any(has_narrow(inner.eqns) for inner in core.jaxprs_in_params(each.params))
        for each in equations
    )


def widen(closed: Any) -> Any:
    """The same closed jaxpr, with float64 for every narrower float."""
    shapes = [
        jax.ShapeDtypeStruct(x.shape, float) if _is_narrow(x.dtype) else x for x in closed.in_avals
    ]
    return jax.make_jaxpr(lambda *args: _evaluate(closed, args))(*shapes)


def _wide(value: Any) -> Any:
    if not _is_narrow(getattr(value, "dtype", None)):
        return value
    return value.astype(float) if isinstance(value, jax.core.Tracer) else np.array(value, float)


def _evaluate(closed: Any, args: Sequence[Any]) -> list[Any]:
    def constant_fn(value: Any, aval: Any) -> Any:
        is_literal = np.isscalar(value) and _is_narrow(getattr(aval, "dtype", None))
        return np.array(value, float) if is_literal else _wide(value)

    return interpret(closed, args, lambda *step: list(map(_wide, _apply(*step))), constant_fn)


def _apply(equation: Any, operands: list[Any]) -> list[Any]:
    primitive, params = equation.primitive, equation.params
    if primitive.name in _OPAQUE:
        operands = [
            jnp.asarray(x, atom.aval.dtype) if _is_narrow(atom.aval.dtype) else x
            for x, atom in zip(operands, equation.invars, strict=True)
        ]
    elif has_narrow([equation]):
        if primitive.name in ("jit", "custom_jvp_call"):
            return _evaluate(params.get("jaxpr") or params["call_jaxpr"], operands)
        if primitive.name.startswith("scatter"):
            # Its little function for combining updates is typed too, so it is made afresh.
            names = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"
            scatter = getattr(jax.lax, primitive.name.replace("-", "_"))
            return [scatter(*operands, **{name: params[name] for name in names})]
        params = {
            name: np.dtype(float) if _is_narrow(value) else value
            for name, value in map_bodies(params, widen).items()
        }
    return bind(equation, operands, params)
