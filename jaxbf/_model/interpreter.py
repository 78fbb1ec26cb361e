"""Run a traced function again, equation by equation, so that some of them can be replaced."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core


def interpret(
    closed: Any,
    args: Sequence[Any],
    apply_fn: Callable[[Any, list[Any]], list[Any]],
    constant_fn: Callable[[Any, Any], Any] = lambda value, _: value,
) -> list[Any]:
    """The results of a closed jaxpr.

    ``apply_fn(equation, operands)`` gives each equation's results, and ``constant_fn(value,
    aval)`` each constant's value.
    """
    jaxpr = closed.jaxpr
    pairs = zip(jaxpr.constvars, closed.consts, strict=True)
    values = {variable: constant_fn(value, variable.aval) for variable, value in pairs}
    values |= dict(zip(jaxpr.invars, args, strict=True))

    def read(atom: Any) -> Any:
        return constant_fn(atom.val, atom.aval) if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        results = apply_fn(equation, [read(atom) for atom in equation.invars])
        values |= dict(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def retrace(closed: Any, apply_fn: Callable[[Any, list[Any]], list[Any]]) -> Any:
    """A new closed jaxpr with the same inputs, whose equations `interpret` has replaced."""
    return jax.make_jaxpr(lambda *args: interpret(closed, args, apply_fn))(*closed.in_avals)


def bind(equation: Any, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """The results of an equation's own primitive."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def map_bodies(params: dict[str, Any], rewrite_fn: Callable[[Any], Any]) -> dict[str, Any]:
    """An equation's parameters, with the bodies of a loop or a branch rewritten."""

    def rewritten(value: Any) -> Any:
        if isinstance(value, core.ClosedJaxpr):
            return rewrite_fn(value)
        if isinstance(value, tuple) and any(isinstance(item, core.ClosedJaxpr) for item in value):
            return getattr(value, "_make", tuple)(map(rewritten, value))
        return value

    return {name: rewritten(value) for name, value in params.items()}
