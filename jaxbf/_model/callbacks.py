"""Rewrite ``jax.pure_callback`` so that it keeps float64, and can be called on many points.

JAX runs a callback on a thread of its own, outside the float64 scope, and would round what goes
in and out. So 64-bit numbers cross as pairs of 32-bit words.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxbf._model.interpreter import bind, interpret, map_bodies, retrace

_CONTROL_FLOW = ("jit", "scan", "while", "cond")


def has_callback(equations: Sequence[Any]) -> bool:
    """Whether there is a callback, other than inside a function with a derivative of its own."""
    return any(
        each.primitive.name == "pure_callback"
        or (
            each.primitive.name in _CONTROL_FLOW
            and any(has_callback(inner.eqns) for inner in core.jaxprs_in_params(each.params))
        )
        for each in equations
    )


def wrap_callbacks(closed: Any) -> Any:
    """The same closed jaxpr, with its callbacks rewritten."""
    return retrace(closed, _apply)


def _is_long(dtype: Any) -> bool:
    return np.dtype(dtype).itemsize == 8 and np.dtype(dtype).kind in "fiu"


@dataclass(frozen=True)
class _InWords:
    """A callback of flat arguments and results, of which the 64-bit ones cross as 32-bit pairs."""

    callback: Callable[..., Sequence[Any]]
    input_types: tuple[Any, ...]
    result_types: tuple[Any, ...]

    def __call__(self, *words: Any) -> list[np.ndarray]:
        args = [
            np.array(x, order="C").view(dtype)[..., 0] if _is_long(dtype) else np.asarray(x)
            for x, dtype in zip(words, self.input_types, strict=True)
        ]
        with jax.enable_x64(True), np.errstate(all="ignore"):
            results = self.callback(*args)
        return [
            np.array(x, dtype, order="C")[..., None].view(np.uint32)
            if _is_long(dtype)
            else np.asarray(x, dtype)
            for x, dtype in zip(results, self.result_types, strict=True)
        ]


def _apply(equation: Any, operands: list[Any]) -> list[Any]:
    params = equation.params
    if equation.primitive.name != "pure_callback":
        if has_callback([equation]):
            if equation.primitive.name == "jit":
                return interpret(params["jaxpr"], operands, _apply)
            params = map_bodies(params, wrap_callbacks)
        return bind(equation, operands, params)
    inputs, results = ([x.aval for x in own] for own in (equation.invars, equation.outvars))
    types = (tuple(x.dtype for x in own) for own in (inputs, results))
    words = jax.pure_callback(
        _InWords(params["callback"], *types),
        [jax.eval_shape(_to_words, jax.ShapeDtypeStruct(x.shape, x.dtype)) for x in results],
        *map(_to_words, operands),
        vmap_method=params["vmap_method"] or "sequential",
    )
    return [
        jax.lax.bitcast_convert_type(own, x.dtype) if _is_long(x.dtype) else own
        for own, x in zip(words, results, strict=True)
    ]


def _to_words(value: Any) -> Any:
    value = jnp.asarray(value)
    return jax.lax.bitcast_convert_type(value, np.uint32) if _is_long(value.dtype) else value
