"""What makes a model ill-posed: refusals from its structure, and checks on its values."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from jaxbf._errors import ModelError, suggest
from jaxbf._model.distributions import RegionTerm, Restricted
from jaxbf._model.domains import arguments_of
from jaxbf._model.handling import RANDOM_KEY, WEIGHTS, Run
from jaxbf._model.hypotheses import require_sites
from jaxbf._model.sites import (
    Site,
    innermost,
    is_factor,
    is_flat,
    layers,
    observed_mask,
    per_entry,
)

IMPROPER_REMEDY = (
    "Give it a proper prior, such as Normal or Uniform. If a numpyro.factor is its prior, name "
    "that factor in .as_prior; if it is a nuisance parameter that both models share, name it in "
    ".allow_improper."
)
_WITHOUT_PRIOR = (
    "holds weights of a network that have no prior. Give every weight one, through "
    "random_flax_module, random_nnx_module or random_eqx_module."
)
_REGION_FAULTS = (
    "no values of the parameters meet the condition. Check the values of the inputs that it uses "
    "as bounds.",
    "an input that multiplies a parameter is 0, or has another sign than in the first cell of the "
    "grid. Leave out 0, and make separate calls for its positive and negative values.",
)


class Check(NamedTuple):
    """A condition on values. Its message, for failure, may hold ``{value}`` and ``{where}``.

    ``is_prior`` marks a scalar argument of a prior: where it fails, the prior has lost mass. Most
    checks need only pass at some point, and one that ``is_strict`` must pass nearly everywhere.
    """

    site: str
    message: str
    shape: tuple[int, ...]
    is_symptom: bool = False
    is_argument: bool = False
    is_prior: bool = False
    is_strict: bool = False


def require_declarable(
    sites: Mapping[str, Site], factors: Iterable[str], flat: Iterable[str]
) -> None:
    """Refuse to declare what is not a factor as prior, or what is not flat as improper."""
    samples = {name: site for name, site in sites.items() if site["type"] == "sample"}
    observed = [name for name, site in samples.items() if site["is_observed"]]
    improper = [name for name, site in samples.items() if name not in observed and is_flat(site)]
    for verb, names, known, what in (
        ("as_prior", factors, observed, "a factor or an observed site"),
        ("allow_improper", flat, improper, "a parameter with an improper prior"),
    ):
        for name in names:
            if name not in known:
                raise ModelError(f"{verb}({name!r}): that is not {what}. {suggest(name, known)}")


def refuse_ill_posed(sites: Mapping[str, Site], run: Run) -> None:
    """Raise if the model's structure leaves its marginal likelihood undefined."""
    require_sites(run, sites)
    for name, site in sites.items():
        if name not in {*run.fixed, *run.dropped} and (reason := _objection(name, site, run)):
            raise ModelError(f"The site {name!r} {reason}")
        is_angle = site["type"] == "sample" and site["infer"].get("is_angle")
        if is_angle and name.removesuffix("unwrapped") + "factor" not in sites:
            raise ModelError(f"The site {name!r} has an improper prior. {IMPROPER_REMEDY}")
    observed = {n for n, site in sites.items() if site["type"] == "sample" and site["is_observed"]}
    if not (observed - run.declared or run.dropped):
        raise ModelError(
            "The model observes nothing, so it has no likelihood. Pass the data that its obs= "
            f"arguments need. Its sites are: {', '.join(map(repr, sites)) or 'none'}."
        )


def refuse_unaccounted(marks: Iterable[str]) -> None:
    """Raise if the density reads a value that `handling` marked: a key, or a network's weight."""
    for mark in sorted(marks, key=lambda mark: mark == RANDOM_KEY):
        if mark.endswith(WEIGHTS):
            raise ModelError(f"The site {mark!r} {_WITHOUT_PRIOR}")
        if mark == RANDOM_KEY:
            raise ModelError(
                "The model's density depends on numpyro.prng_key(), so it is random. Draw that "
                "quantity with numpyro.sample, or compute it outside and pass it in."
            )


def _objection(name: str, site: Site, run: Run) -> str | None:
    if site["type"] == "param" and name.endswith(WEIGHTS):
        return _WITHOUT_PRIOR if site["args"] and jax.tree.leaves(site["value"]) else None
    if site["type"] in ("param", "mutable") and not name.endswith("_centered"):
        return (
            f"is a numpyro.{site['type']}, which has no prior. Give it one with numpyro.sample, "
            f"or hold it constant with .fix({name}=...)."
        )
    if site["type"] != "sample":
        return None
    if site["is_observed"]:
        return _data_objection(site)
    return prior_objection(site, run) if site["free"] else None


def prior_objection(site: Site, run: Run) -> str | None:
    """What is wrong with a free site's prior, if anything is."""
    parts = list(layers(site["fn"]))
    if site["name"] not in run.flat and any(isinstance(x, dist.ImproperUniform) for x in parts):
        return (
            "has an improper prior (ImproperUniform), which makes the marginal likelihood "
            f"arbitrary. {IMPROPER_REMEDY}"
        )
    if site["fn"].support.is_discrete and is_flat(site):
        return (
            "is discrete and under .mask(False), so it has no prior. Remove the mask, and hide "
            "missing data with obs_mask or with a mask on the observed site."
        )
    if site["scale"] is not None and not (
        isinstance(site["scale"], int | float) and site["scale"] == 1
    ):
        return (
            "is under handlers.scale, so its prior does not integrate to 1. Put only the observed "
            "sites under handlers.scale."
        )
    if any(isinstance(part, dist.Delta) for part in parts):
        return (
            "has a point mass in its prior. Use numpyro.deterministic for a constant. For a "
            "spike-and-slab prior, compare a model that fixes the parameter with one that does "
            "not."
        )
    for part in (part for part in parts if type(part) is dist.TransformedDistribution):
        if any(isinstance(step, dist.transforms.AbsTransform) for step in part.transforms):
            return "has an AbsTransform, which is not one-to-one. Use FoldedDistribution."
        base = innermost(part.base_dist)
        is_wider = per_entry(part.support) is constraints.real is not per_entry(base.support)
        if is_wider and not base._validate_args:
            return (
                "transforms a bounded distribution that has validate_args=False, so nothing cuts "
                "its density off at the bounds. Leave validation on."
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
    if site["is_observed"] and not is_factor(site) and not isinstance(site["fn"], RegionTerm):
        yield from _data_checks(site)
    for message, valid in zip(_REGION_FAULTS, site["infer"].get("region", ()), strict=False):
        yield Check(site["name"], message, ()), 0.0, valid
    for layer in layers(site["fn"]):
        if isinstance(layer, dist.MaskedDistribution) and site["is_observed"]:
            # Arguments under a mask may be anything.
            break
        if not isinstance(layer, dist.Unit):
            yield from _argument_checks(site, layer)


def _data_checks(site: Site) -> Iterator[tuple[Check, Any, Any]]:
    name, fn = site["name"], innermost(site["fn"])
    value, hidden = jnp.asarray(site["value"], float), ~observed_mask(site)
    if isinstance(fn, dist.IntervalCensoredDistribution):
        left, right = fn.left_censored, fn.right_censored
        hidden |= jnp.stack([left & ~right, right & ~left], axis=-1)
        low, high = value[..., 0], value[..., 1]
        apart = (low == high) | ((low < high) & ~jnp.isclose(low, high)) | hidden.any(axis=-1)
        message = (
            "the interval from {value}{where} is reversed, or so narrow that NumPyro takes it for "
            "an exact value. Correct it, or subtract a constant from the data."
        )
        yield Check(name, message, apart.shape), low, apart
    message = "its data hold {value}{where}. Drop or mask the rows that are missing."
    yield Check(name, message, hidden.shape), value, jnp.isfinite(value) | hidden
    if not constraints.is_dependent(support := site["fn"].support):
        inside = _per_entry(support, value) | hidden
        message = (
            f"its data hold {{value}}{{where}}, which is outside the support of {family_of(fn)}. "
            "Correct the data, or choose a distribution that allows them."
        )
        yield Check(name, message, inside.shape), value, inside
    if site["scale"] is not None:
        weights = jnp.asarray(site["scale"], float)
        message = (
            "handlers.scale weighs the data by {value}{where}, and only whole numbers, which count "
            "repeats, give a likelihood. If you mean a power likelihood, write it as a factor."
        )
        yield Check(name, message, weights.shape), weights, (weights >= 0) & (weights % 1 == 0)


def _argument_checks(site: Site, fn: Any) -> Iterator[tuple[Check, Any, Any]]:
    name, arguments = site["name"], arguments_of(fn)
    for argument, (constraint, value) in arguments.items():
        if argument == "high" and "low" in arguments:
            valid, rule = (value > arguments["low"][1]) & (value < np.inf), "finite and above low"
        elif constraints.is_dependent(constraint):
            continue
        else:
            valid, rule = _per_entry(constraint, value), spoken(constraint)
        message = (
            f"{family_of(fn)} is given {argument}={{value}}{{where}}, and it must be {rule}. "
            "Correct the input that it comes from."
        )
        is_prior = not site["is_observed"] and not per_entry(constraint).event_dim
        yield Check(name, message, valid.shape, False, True, is_prior), value, valid
    if isinstance(fn, Restricted):
        message = (
            "the distribution has next to no mass in the interval that it is truncated to. Widen "
            "the interval, or move the distribution towards it."
        )
        mass = jnp.asarray(fn.mass)
        yield Check(name, message, mass.shape, is_argument=True), mass, mass > 0


def family_of(fn: Any) -> str:
    """A distribution's name, for a message."""
    if isinstance(fn, Restricted):
        return f"the truncated {family_of(fn.base_dist)}"
    # A formula's likelihood covers all rows at once, and goes by the name of a row's distribution.
    name = type(getattr(fn, "by_row", fn)).__name__
    return name.lstrip("_").removesuffix("Probs").removesuffix("Logits")


def _per_entry(constraint: Any, value: Any) -> Any:
    constraint = per_entry(constraint)
    valid = jnp.asarray(constraint(value))
    valid = valid.reshape(valid.shape + (1,) * constraint.event_dim)
    return jnp.broadcast_to(valid, jnp.broadcast_shapes(valid.shape, value.shape))


def spoken(constraint: Any) -> str:
    """What a constraint asks of a value, for a message."""
    words = {
        "Real": "a finite number",
        "UnitInterval": "between 0 and 1",
        "Positive": "positive",
        "Nonnegative": "0 or more",
        "Simplex": "proportions that sum to 1",
        "OrderedVector": "in increasing order",
        "PositiveDefinite": "positive definite",
    }
    name = type(inner := per_entry(constraint)).__name__.lstrip("_")
    if name == "GreaterThanEq" and isinstance(inner.lower_bound, int | float):
        return f"{inner.lower_bound:g} or more"
    return words.get(name, f"within the constraint {name}")
