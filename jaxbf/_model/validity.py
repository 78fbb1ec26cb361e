"""What makes a model ill-posed: refusals from its structure, and checks on its values."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from jaxbf._errors import ModelError, suggest
from jaxbf._model.distributions import Restricted
from jaxbf._model.sites import (
    Run,
    Site,
    innermost,
    is_factor,
    is_latent,
    layers,
    observed_mask,
    per_entry,
)


class Check(NamedTuple):
    """A condition on values. Its message, for failure, may hold ``{value}`` and ``{where}``."""

    site: str
    message: str
    shape: tuple[int, ...]
    is_symptom: bool = False
    is_argument: bool = False


def require_sites(run: Run, sites: Mapping[str, Site]) -> None:
    """Refuse to fix or restrict a site that is not there, or that is data."""
    latent = [name for name, site in sites.items() if is_latent(site)]
    derived = [name for name, site in sites.items() if site["type"] in ("deterministic", "param")]
    for verb, names, known in (
        ("fixed", run.fixed, latent + derived),
        ("restricted", run.restricted, latent),
    ):
        for name in names:
            if name not in known:
                what = (
                    "has no prior of its own"
                    if name in derived
                    else "is observed"
                    if name in sites
                    else "is not a parameter of the model"
                )
                raise ModelError(
                    f"The site {name!r} {what}, so it cannot be {verb}. {suggest(name, known)}"
                )


def refuse_ill_posed(sites: Mapping[str, Site], run: Run) -> None:
    """Raise if the model's structure leaves its marginal likelihood undefined."""
    require_sites(run, sites)
    for name, site in sites.items():
        if name not in run.fixed and (reason := _objection(name, site)):
            raise ModelError(f"The site {name!r} {reason}")
    if not any(site["type"] == "sample" and site["is_observed"] for site in sites.values()):
        raise ModelError(
            "The model observes nothing, so it has no likelihood. Pass the data that its obs= "
            f"arguments need. Its sites are: {', '.join(map(repr, sites)) or 'none'}."
        )


def _objection(name: str, site: Site) -> str | None:
    if site["type"] in ("param", "mutable") and not name.endswith("_centered"):
        return (
            f"is a numpyro.{site['type']}, which has no prior. Give it one with numpyro.sample, "
            f"or hold it constant with .fix({name}=...)."
        )
    if site["type"] != "sample":
        return None
    if site["is_observed"]:
        return _data_objection(site)
    return _prior_objection(site) if site["free"] else None


def _prior_objection(site: Site) -> str | None:
    parts = list(layers(site["fn"]))
    if any(isinstance(part, dist.ImproperUniform) for part in parts):
        return (
            "has an improper prior (ImproperUniform), which makes the marginal likelihood "
            "arbitrary. Give it a proper prior, such as Normal or Uniform."
        )
    masked = [part for part in parts if isinstance(part, dist.MaskedDistribution)]
    if any(part._mask is not True for part in masked) and not site["name"].endswith("_unobserved"):
        return "has a masked prior, which is flat and so improper. Remove the mask from it."
    if site["scale"] is not None and not (
        isinstance(site["scale"], int | float) and site["scale"] == 1
    ):
        return (
            "is under handlers.scale, so its prior does not integrate to 1. Scale the data alone."
        )
    if any(isinstance(part, dist.Delta) for part in parts):
        return (
            "has a point mass in its prior. Use numpyro.deterministic for a constant, and "
            "compare two models for a spike and a slab."
        )
    support = per_entry(site["fn"].support)
    finite = isinstance(support, type(constraints.boolean) | constraints.integer_interval)
    if support.is_discrete and not finite:
        return (
            "is discrete, with too many values to sum over. If it is data, pass them; otherwise "
            "give it a finite support, such as a Categorical's, or sum it out in the model."
        )
    return None


def _data_objection(site: Site) -> str | None:
    fn, shape = site["fn"], jnp.shape(site["value"])
    if np.dtype(getattr(site["value"], "dtype", float)).kind not in "biuf":
        return "is given data that are not numbers. Convert the column first."
    try:
        terms = np.broadcast_shapes(fn.shape(), shape)
    except ValueError:
        return f"has shape {fn.shape()}, but its data have shape {shape}. Make them agree."
    if is_factor(site):
        unit = next(layer for layer in layers(fn) if isinstance(layer, dist.Unit))
        if math.prod(unit.batch_shape) < math.prod(fn.batch_shape):
            return "is a factor that a plate repeats. Move it out of the plate."
    elif math.prod(terms) > math.prod(shape):
        return (
            f"has shape {fn.shape()} and its data have shape {shape}, so each datum would count "
            "several times. Give them the same shape, for instance with .ravel()."
        )
    elif math.prod(shape) == 0:
        return "is given no data: the array is empty. Check the filter that made it."
    return None


def value_checks(site: Site) -> Iterator[tuple[Check, Any, Any]]:
    """Each check of a sample site, with the values checked and whether each passes."""
    name = site["name"]
    if site["is_observed"] and not is_factor(site):
        value, support = jnp.asarray(site["value"], float), site["fn"].support
        hidden = ~observed_mask(site)
        message = "its data hold {value}{where}. Drop or mask the rows that are missing."
        yield Check(name, message, hidden.shape), value, jnp.isfinite(value) | hidden
        if not constraints.is_dependent(support):
            inside = _per_entry(support, value) | hidden
            family = (
                type(innermost(site["fn"])).__name__.removesuffix("Probs").removesuffix("Logits")
            )
            message = (
                f"its data hold {{value}}{{where}}, which is outside the support of {family}. "
                "Correct the data, or choose a distribution that allows them."
            )
            yield Check(name, message, inside.shape), value, inside
    for layer in layers(site["fn"]):
        if isinstance(layer, dist.MaskedDistribution) and site["is_observed"]:
            # Arguments under a mask may be anything.
            break
        if isinstance(layer, Restricted):
            message = "the prior has next to no mass where it is restricted to. Widen the interval."
            mass = jnp.asarray(layer.mass)
            yield Check(name, message, mass.shape, is_argument=True), mass, mass > 0
        if isinstance(layer, dist.Unit):
            continue
        arguments = {
            argument: jnp.asarray(vars(layer)[argument], float)
            for argument, constraint in layer.arg_constraints.items()
            if vars(layer).get(argument) is not None
            and not isinstance(vars(layer)[argument], dist.Distribution)
        }
        for argument, value in arguments.items():
            constraint = layer.arg_constraints[argument]
            if argument == "high" and "low" in arguments:
                valid, rule = value > arguments["low"], "it must be above low"
            elif constraints.is_dependent(constraint):
                continue
            else:
                valid, rule = _per_entry(constraint, value), f"it must be {_spoken(constraint)}"
            message = (
                f"{type(layer).__name__} is given {argument}={{value}}{{where}}, and {rule}. "
                "Correct the input that it comes from."
            )
            yield Check(name, message, valid.shape, is_argument=True), value, valid


def _per_entry(constraint: Any, value: Any) -> Any:
    constraint = per_entry(constraint)
    valid = jnp.asarray(constraint(value))
    valid = valid.reshape(valid.shape + (1,) * constraint.event_dim)
    return jnp.broadcast_to(valid, jnp.broadcast_shapes(valid.shape, value.shape))


def _spoken(constraint: Any) -> str:
    words = {"Real": "a finite number", "UnitInterval": "between 0 and 1", "Positive": "positive"}
    name = type(constraint).__name__.lstrip("_")
    return words.get(name, f"within the constraint {name}")
