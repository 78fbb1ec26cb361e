"""Where a model is undefined, as opposed to where its arithmetic overflows.

A scale below 0 or the logarithm of a negative number is undefined. A scale of 0 or of infinity
is overflow, and so is any NaN that comes of one.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from jaxbf._model.distributions import Restricted
from jaxbf._model.interpreter import bind, interpret, map_bodies, retrace
from jaxbf._model.sites import Site, bounds_of, children, is_plain, layers, per_entry, prior_of

ROUNDING, SOLVER_ERROR = 1e-9, 1e-4
"""How far rounding, or an ODE solver, may miss a bound: as a share of an array's largest entry."""

_ORDERED = constraints.ordered_vector, constraints.positive_ordered_vector
_DEFINITE = constraints.positive_definite, constraints.corr_matrix
# For some of JAX's functions, the ends of the domain and a value within it.
_DOMAINS = dict.fromkeys(("asin", "acos", "atanh", "erf_inv"), (-1.0, 1.0, 0.5)) | {
    "log1p": (-1.0, np.inf, 0.0),
    "acosh": (1.0, np.inf, 2.0),
}
_PARTIAL = {"log", "sqrt", "rsqrt", "pow", "cholesky", *_DOMAINS}


def _largest(value: Any) -> Any:
    return jnp.max(jnp.abs(value), where=jnp.isfinite(value), initial=0.0)


def _is_indefinite(matrix: Any) -> Any:
    eigenvalues = jnp.linalg.eigvalsh(jnp.where(jnp.isfinite(matrix).all(), matrix, 0.0))
    return eigenvalues[..., 0] < -ROUNDING * jnp.abs(eigenvalues[..., -1])


def is_outside(constraint: Any, value: Any, slack: float) -> Any:
    """Whether each event of a value breaks a constraint by more than the slack."""
    inner, value = per_entry(constraint), jnp.asarray(value, float)
    low, high = bounds_of(inner)
    outside: Any = np.False_
    if inner is constraints.simplex:
        outside = jnp.any(value < -slack, axis=-1) | (
            jnp.abs(value.sum(axis=-1) - 1) > SOLVER_ERROR
        )
    elif any(inner is each for each in _ORDERED):
        outside = jnp.any(jnp.diff(value) < -ROUNDING * _largest(value), axis=-1)
    elif any(inner is each for each in _DEFINITE):
        outside = _is_indefinite(value)
    elif inner is constraints.lower_cholesky:
        outside = jnp.any(jnp.diagonal(value, axis1=-2, axis2=-1) < 0, axis=-1)
    elif low is not None or high is not None:
        margin = slack * _largest(value)
        outside = outside if low is None else value < low - margin
        outside = outside if high is None else outside | (value > high + margin)
    return _by_event(outside, constraint.event_dim - inner.event_dim)


def _by_event(flags: Any, event_dim: int) -> Any:
    return flags.any(axis=tuple(range(-min(event_dim, flags.ndim), 0))) if event_dim else flags


def counted_layers(fn: Any, mask: Any = True) -> Iterator[tuple[Any, Any]]:
    """`sites.layers`, each with the mask of those entries of its batch that count."""
    if isinstance(fn, dist.MaskedDistribution):
        mask = mask & fn._mask
    yield fn, mask
    for child in children(fn):
        extra = fn.event_dim - child.event_dim + (child is vars(fn).get("_component_distribution"))
        aligned = mask if np.ndim(mask) == 0 else mask[(..., *[None] * extra)]
        yield from counted_layers(child, aligned)


def _anywhere(flags: Any, mask: Any) -> Any:
    try:
        return jnp.any(flags if mask is True else flags & mask)
    except (TypeError, ValueError):
        # An argument that is not laid out by the batch, such as a covariance's factor.
        return jnp.any(flags) & jnp.all(mask)


def arguments_of(fn: Any, inherited: bool = False) -> dict[str, tuple[Any, Any]]:
    """The constraint and the value of each argument that a distribution holds.

    ``inherited`` adds those of its base classes, which are all that some distributions keep.
    """
    constraint_of = dict(fn.arg_constraints)
    for kind in type(fn).__mro__ if inherited else ():
        if isinstance(more := vars(kind).get("arg_constraints"), dict):
            constraint_of |= {name: own for name, own in more.items() if name not in constraint_of}
    if isinstance(fn, Restricted):
        constraint_of = dict.fromkeys(("low", "high"), constraints.real)
    return {
        name: (constraint, jnp.asarray(vars(fn)[name], float))
        for name, constraint in constraint_of.items()
        if not isinstance(vars(fn).get(name), dist.Distribution | None)
    }


def argument_faults(site: Site, slack: float = ROUNDING) -> Iterator[tuple[Any, ...]]:
    """Each argument's distribution, name and constraint, and whether it is outside, and NaN."""
    for fn, mask in counted_layers(site["fn"] if site["is_observed"] else prior_of(site)):
        arguments = {} if isinstance(fn, dist.Unit) else arguments_of(fn, inherited=True)
        for name, (constraint, value) in arguments.items():
            if name == "high" and "low" in arguments:
                outside, event_dim = value < arguments["low"][1], 0
            elif constraints.is_dependent(constraint):
                continue
            else:
                outside, event_dim = is_outside(constraint, value, slack), constraint.event_dim
            is_nan = _by_event(jnp.isnan(value), event_dim)
            yield fn, name, constraint, _anywhere(outside, mask), _anywhere(is_nan, mask)


def hides_arguments(site: Site) -> bool:
    """Whether a site can be undefined although `argument_faults` finds nothing."""
    kinds = map(type, layers(site["fn"]))
    return not is_plain(site) or dist.TransformedDistribution in kinds


def _contains(domain: Any, support: Any) -> bool:
    """Whether one constraint is known to hold wherever another does."""
    domain, support = per_entry(domain), per_entry(support)
    if domain is constraints.real or domain is support:
        return True
    if domain.event_dim or support.event_dim or all(x is None for x in bounds_of(domain)):
        return False
    return all(
        outer is None
        or (all(isinstance(x, int | float) for x in (outer, inner)) and sign * (inner - outer) >= 0)
        for outer, inner, sign in zip(bounds_of(domain), bounds_of(support), (1, -1), strict=True)
    )


def may_narrow(fn: Any) -> bool:
    """Whether a transform in a distribution might not take all that its base can give."""
    if not isinstance(fn, dist.TransformedDistribution):
        return False
    steps = steps_of(fn)
    supports = [fn.base_dist.support, *(step.codomain for step in steps)]
    return not all(_contains(s.domain, own) for s, own in zip(steps, supports, strict=False))


def steps_of(fn: Any) -> list[Any]:
    """A transformed distribution's transforms, with composed ones taken apart."""

    def parts(step: Any) -> list[Any]:
        is_composed = isinstance(step, dist.transforms.ComposeTransform)
        return [x for part in step.parts for x in parts(part)] if is_composed else [step]

    return [x for step in fn.transforms for x in parts(step)]


def transform_faults(site: Site, key: Any) -> Iterator[tuple[Any, Any, Any]]:
    """For each transform in doubt: its base, itself, and whether a draw missed its domain."""
    for fn, mask in counted_layers(site["fn"] if site["is_observed"] else prior_of(site)):
        if may_narrow(fn):
            value = fn.base_dist.sample(key)
            for step in steps_of(fn):
                yield fn.base_dist, step, _anywhere(is_outside(step.domain, value, ROUNDING), mask)
                value = step(value)


def _into_domain(name: str, x: Any, slack: float) -> Any:
    """A function's argument, with some valid value wherever it is beyond the slack."""
    if name in ("log", "sqrt", "rsqrt", "pow"):
        return jnp.where(x < -slack * _largest(x), -x, x)
    if name == "cholesky":
        return jnp.where(_is_indefinite(x)[..., None, None], np.eye(x.shape[-1]), x)
    low, high, inside = _DOMAINS[name]
    return jnp.where((x < low - slack) | (x > high + slack), inside, x)


def extended(fn: Callable[..., Any], slack: float) -> Callable[..., Any]:
    """A function in which log, sqrt and their like give some number outside their domains.

    A NaN that this removes came from an undefined operation, and one that stays from overflow.
    """

    def apply(equation: Any, operands: Sequence[Any]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if name in ("jit", "custom_jvp_call", "custom_vjp_call"):
            return interpret(params.get("jaxpr") or params["call_jaxpr"], operands, apply)
        if name in ("scan", "while", "cond"):
            params = map_bodies(params, lambda body: retrace(body, apply))
        elif name in _PARTIAL and jnp.issubdtype(jnp.result_type(operands[0]), jnp.floating):
            first, *rest = operands
            moved = _into_domain(name, first, slack)
            # A whole power of a negative number is defined.
            operands = [jnp.where(rest[0] % 1 == 0, first, moved) if rest else moved, *rest]
        return bind(equation, operands, params)

    def extended_fn(*args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        return jax.tree.unflatten(jax.tree.structure(shapes), interpret(closed, args, apply))

    return extended_fn
