"""Values and priors in a few characters, for messages and for the methods sentence."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from jaxbf._model.distributions import Restricted
from jaxbf._model.inputs import is_number, tidy
from jaxbf._model.sites import Site, innermost, is_flat, is_latent


def brief(value: Any, names: Mapping[int, str] | None = None) -> str:
    """A value as short text. A traced one goes by its name, if its ``id`` has one, or by dots."""
    if isinstance(value, jax.core.Tracer):
        return (names or {}).get(id(value), "...")
    if isinstance(value, float) or (is_number(value) and value.ndim == 0):
        return f"{float(value):.6g}"
    if is_number(value) and value.ndim == 1 and value.size <= 4:
        return f"[{', '.join(f'{entry:.6g}' for entry in value)}]"
    if isinstance(value, dist.Distribution):
        return _name_distribution(innermost(value), names)
    if getattr(value, "ndim", 0):
        return f"<{' x '.join(map(str, value.shape))} values>"
    text = repr(value.item() if isinstance(value, np.generic) else value)
    return text if len(text) <= 40 else f"<{type(value).__name__}>"


def listed(items: Iterable[str]) -> str:
    """Such as "a, b and c"."""
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def _name_distribution(fn: Any, names: Mapping[int, str] | None) -> str:
    def word(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(word, value))}]"
        value = value if isinstance(value, jax.core.Tracer) else tidy(value)
        is_constant = is_number(value) and value.size and np.ptp(value) == 0
        return brief(value.flat[0] if is_constant else value, names)

    if isinstance(fn, Restricted):
        return word(fn.base_dist) + name_bounds(
            *(x if x is None else word(x) for x in (fn.low, fn.high))
        )
    if type(fn) is dist.TransformedDistribution:
        return (
            f"{word(fn.base_dist)} through {' and '.join(type(t).__name__ for t in fn.transforms)}"
        )
    arguments, is_positional = [], True
    for name in inspect.signature(type(fn)).parameters:
        given = vars(fn).get(name, vars(fn).get(f"_{name}"))
        is_named = name in (*fn.arg_constraints, "dimension") and given is not None
        is_shown = is_named or isinstance(given, dist.Distribution | list)
        is_positional &= is_shown
        arguments += [f"{name}=" * (not is_positional) + word(given)] if is_shown else []
    return f"{type(fn).__name__}({', '.join(arguments)})"


def name_bounds(low: Any, high: Any) -> str:
    """What follows the name of a distribution that is cut to these bounds: numbers or names."""
    ends = {"above": low, "below": high}
    return "".join(
        f", {side} {x if isinstance(x, str) else brief(x)}"
        for side, x in ends.items()
        if x is not None
    )


def name_priors(found: Mapping[str, Site]) -> dict[str, str]:
    """The prior of each free site, from an abstract run of a model."""
    names = {id(site["value"]): name for name, site in found.items() if "value" in site}
    return {
        name: "flat (improper)" if is_flat(site) else brief(site["fn"], names)
        for name, site in found.items()
        if is_latent(site) and site["free"]
    }
