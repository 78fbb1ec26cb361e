"""Run a NumPyro model with its sites fixed, restricted, dropped or given other data."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers

from jaxbf._errors import ModelError
from jaxbf._model.distributions import LOCATION_SCALE, Restricted
from jaxbf._model.sites import (
    Site,
    fit_shape,
    innermost,
    is_flat,
    lowest_value,
    rewrap,
    shape_of,
    this_step,
    transform_of,
    typical_range,
)

_TRUNCATED = (
    dist.LeftTruncatedDistribution,
    dist.RightTruncatedDistribution,
    dist.TwoSidedTruncatedDistribution,
)


class Run(NamedTuple):
    """A model that is ready to call, and how to treat its sites.

    Attributes
    ----------
    declared
        Observed sites and factors that belong to the prior.
    flat
        Latent sites whose prior may be improper.
    dropped
        Sites whose density is left out. Latent ones stand still at a typical value.
    observe_fn
        Gives an observed site other data, or ``None``.
    """

    call: Callable[[], Any]
    fixed: Mapping[str, Any]
    non_centred: frozenset[str]
    restricted: Mapping[str, tuple[Any, Any]]
    declared: frozenset[str]
    flat: frozenset[str]
    dropped: frozenset[str]
    observe_fn: Callable[[Site], Any]


def _retruncate(fn: Any) -> Any:
    """NumPyro's truncated distributions as `Restricted`, whose constant holds in both tails."""
    cut = innermost(fn)
    if type(cut) not in _TRUNCATED or not isinstance(cut.base_dist, LOCATION_SCALE):
        return fn
    low, high = (
        None if isinstance(bound, float) and math.isinf(bound) else bound
        for bound in (getattr(cut, "low", None), getattr(cut, "high", None))
    )
    if low is None and high is None:
        return rewrap(fn, cut.base_dist)
    return rewrap(fn, Restricted(cut.base_dist, low, high))


def run_model(run: Run, latent_fn: Callable[[Site], Any]) -> dict[str, Site]:
    """Trace the model with constants at the fixed sites, and ``latent_fn`` at other latents."""
    return handlers.trace(handle(run, latent_fn)).get_trace()


def handle(run: Run, latent_fn: Callable[[Site], Any], hide_fixed: bool = False) -> Callable:
    """The model under `run_model`'s handlers. ``hide_fixed`` masks the fixed sites' priors."""
    fixed = run.fixed

    def value_of(site: Site) -> Any:
        name = site.get("name", "")
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ModelError(
                f"The plate {name!r} subsamples, and a marginal likelihood needs all the data. "
                "Remove subsample_size."
            )
        if name in fixed and site["type"] in ("deterministic", "param"):
            current = site["args"][0] if site["type"] == "param" else site["value"]
            return fit_shape(name, fixed[name], jnp.shape(current))
        if site["type"] != "sample":
            return None
        site["fn"] = _retruncate(site["fn"])
        if name in run.dropped and name not in fixed:
            value = _typical_value(site) if site["value"] is None else None
            site["fn"] = site["fn"].mask(False)
            return value
        if site["is_observed"]:
            return run.observe_fn(site)
        if site["value"] is not None:
            return None
        if name in fixed:
            site["fn"] = site["fn"].mask(not hide_fixed)
            return _constant(site, fixed[name])
        if name in run.restricted:
            site["fn"] = _restrict(site, *run.restricted[name])
        if name in run.non_centred:
            site["infer"] = site["infer"] | {"non_centred": True}
        return latent_fn(site)

    return _NoRandomness(handlers.substitute(run.call, substitute_fn=value_of))


def _typical_value(site: Site) -> Any:
    if site["fn"].support.is_discrete:
        return lowest_value(site)
    transform = transform_of(site)
    centre, _ = typical_range(site, transform.inverse_shape(shape_of(site)))
    # Off the centre, where a scale of 1 would hide a missing log of it.
    return transform(jnp.where(jnp.isfinite(centre), centre, 0) + 0.3)


def _constant(site: Site, given: Any) -> Any:
    value = fit_shape(
        site["name"], this_step(site, jnp.asarray(given), len(shape_of(site))), shape_of(site)
    )
    if not site["fn"].support.is_discrete:
        return value
    if np.any(given % 1):
        raise ModelError(
            f"The site {site['name']!r} is discrete: fix it to a whole number, not {given}."
        )
    # A plain integer can index a list.
    return value.astype(int) if value.ndim or np.ndim(given) else np.int64(given)


def _restrict(site: Site, low: Any, high: Any) -> Any:
    fn, base = site["fn"], innermost(site["fn"])
    if is_flat(site):
        raise ModelError(
            f"The site {site['name']!r} has an improper prior, which cannot be restricted and "
            "renormalised. Give it a proper prior, such as Normal."
        )
    if (
        base.event_dim
        or base.support.is_discrete
        or type(base.base_dist if isinstance(base, Restricted) else base).cdf
        is dist.Distribution.cdf
    ):
        raise ModelError(
            f"The site {site['name']!r} cannot be restricted: that needs a continuous prior on "
            f"scalars with a cdf, and it has {type(base).__name__}. Write the cut prior in the "
            "model."
        )
    return Restricted(base, low, high).expand(fn.shape()).to_event(fn.event_dim)


def discover(run: Run) -> dict[str, Site]:
    """Trace the model at an arbitrary point, to learn its sites and their shapes.

    Sites that a handler inside the model has given a value are marked as not ``"free"``.
    """
    free = set()

    def anywhere(site: Site) -> Any:
        free.add(site["name"])
        return lowest_value(site) if site["fn"].support.is_discrete else jnp.ones(shape_of(site))

    trace = run_model(run, anywhere)
    return {name: {**site, "free": name in free} for name, site in trace.items()}


class _NoRandomness(handlers.Messenger):
    def process_message(self, msg: Site) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            raise ModelError(
                "The model calls numpyro.prng_key(), so its density is random. Draw that "
                "quantity with numpyro.sample, or compute it outside and pass it in."
            )
