"""Draw parameters from the prior, and see at which of the draws the model is undefined."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from jaxbf._errors import ModelError
from jaxbf._model import domains, handling, sites
from jaxbf._model.density import Call, Density, trace_reader
from jaxbf._model.discrete import values_of
from jaxbf._model.simulation import draw_site, key_of_site
from jaxbf._model.validity import family_of, spoken
from jaxbf.core._namespace import wrap_key

_POSITIVE = "HalfNormal or LogNormal"


class Fault(NamedTuple):
    """A way in which a site can be undefined.

    Attributes
    ----------
    cause
        What goes wrong, as a clause.
    prior
        A kind of prior under which it cannot, or ``None`` if a transform is to blame.
    is_nan
        Whether it shows as a NaN, which overflow can give too.
    """

    site: str
    cause: str
    prior: str | None
    is_nan: bool = False


def trace_faults(
    call: Call,
    args: Sequence[np.ndarray],
    improper: frozenset[str],
    slack: float,
    extend: bool,
    state: int | None,
) -> tuple[Density, list[np.ndarray], list[Fault]]:
    """Trace the result ``"draw"``, whose position is the two words of a random key.

    It holds a ``flag`` for each fault, the draw's ``log_weight``, and the least and greatest
    entry of each site that was drawn, as ``ends``.

    Parameters
    ----------
    improper
        Sites that are held at a typical value, since they have no mass to lose.
    slack, extend
        As in `domains`, and whether to trace under `domains.extended`.
    state
        For a model that branches on its discrete sites: the number of the value to give them all,
        in place of a draw.
    """
    faults: list[Fault] = []

    def read(words: Any, *values: Any) -> dict[str, Any]:
        key = wrap_key(words.astype(jnp.uint32))
        run, drawn, weighted = call(values), set[str](), set[str]()

        def latent_fn(site: sites.Site) -> Any:
            name, is_discrete = site["name"], site["fn"].support.is_discrete
            is_held = name in improper or (sites.is_flat(site) and name not in run.flat)
            if is_discrete and state is not None:
                return sites.lowest_value(site) + min(state, len(values_of(site["fn"].support)) - 1)
            if is_held:
                return handling.typical_value(site)
            drawn.add(name)
            try:
                return draw_site(key, site, sites.prior_of(site), sites.shape_of(site))
            except ModelError:
                if is_discrete:
                    raise
                weighted.add(name)
                return sites.transform_of(site)(_wide_proposal(site).sample(key_of_site(key, site)))

        trace = handling.run_model(run, latent_fn)
        counted = {
            name: site
            for name, site in trace.items()
            if site["type"] == "sample" and name not in {*run.fixed, *run.dropped}
        }
        # A factor of zero says that the user knows these values to be impossible.
        factors = {n: sites.log_likelihood_of(s) for n, s in counted.items() if sites.is_factor(s)}
        is_excused = jnp.any(jnp.array([x == -jnp.inf for x in factors.values()]))
        found = [
            x for site in counted.values() for x in _faults_of(site, key_of_site(key, site), slack)
        ]
        faults[:] = [fault for fault, _ in found]
        log_weights = [_log_weight(trace[name]) for name in sorted(weighted)]
        log_weights += [sites.log_likelihood_of(counted[n]) for n in counted if n in run.declared]
        entries = {name: jnp.asarray(trace[name]["value"], float) for name in drawn}
        draw = {
            "flags": jnp.array([flag for _, flag in found], bool) & ~is_excused,
            "log_weight": sum(log_weights, jnp.zeros(())),
            "ends": {n: jnp.array([x.min(), x.max()]) for n, x in entries.items() if x.size},
        }
        return {"draw": draw}

    return *trace_reader(domains.extended(read, slack) if extend else read, 2, args), faults


def _wide_proposal(site: sites.Site) -> Any:
    """A wide distribution of the coordinates of a site whose prior has no sampler."""
    shape = sites.transform_of(site).inverse_shape(sites.shape_of(site))
    centre, spread = sites.typical_range(site, shape)
    return dist.StudentT(2.0, jnp.nan_to_num(centre), jnp.where(spread < np.inf, spread, 1.5))


def _log_weight(site: sites.Site) -> Any:
    coordinates = sites.transform_of(site).inv(site["value"])
    return (
        sites.log_prior_of(site, coordinates, None)
        - _wide_proposal(site).log_prob(coordinates).sum()
    )


def _faults_of(site: sites.Site, key: Any, slack: float) -> Iterator[tuple[Fault, Any]]:
    # Most densities are left out, since they can be far dearer than their arguments.
    is_opaque = site["is_observed"] and domains.hides_arguments(site)
    name, is_nan = site["name"], is_opaque and jnp.isnan(sites.log_likelihood_of(site))
    for fn, argument, constraint, outside, has_nan in domains.argument_faults(site, slack):
        is_nan |= has_nan
        rule, prior = spoken(constraint), _prior_within(constraint)
        if argument == "high":
            rule, prior = "above low", f"{_POSITIVE} on the distance between the two"
        yield Fault(name, f"{family_of(fn)} needs {argument} to be {rule}", prior), outside
    for base, step, outside in domains.transform_faults(site, key):
        kind = type(step).__name__
        if isinstance(step, dist.transforms._InverseTransform):
            kind = f"the inverse of {type(step.inv).__name__}"
        cause = f"{kind} needs values that are {spoken(step.domain)}, but its base is"
        yield Fault(name, f"{cause} {family_of(sites.innermost(base))}", None), outside
    cause = "it takes a logarithm, a root or a Cholesky factor that does not exist"
    yield (
        Fault(name, cause, f"{_POSITIVE} for a variance, and Beta for a probability", True),
        is_nan,
    )


def _prior_within(constraint: Any) -> str:
    inner = sites.per_entry(constraint)
    if inner is constraints.simplex:
        return "Dirichlet"
    if inner.event_dim == 1:
        return "TransformedDistribution(Normal(...), OrderedTransform())"
    if inner.event_dim == 2:
        return f"LKJCholesky for the correlations, and {_POSITIVE} for the scales"
    if inner is constraints.unit_interval:
        return "Beta, or Normal on its logit"
    return "Uniform" if hasattr(inner, "upper_bound") else _POSITIVE
