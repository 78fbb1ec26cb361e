"""Which sites can be fixed or restricted, and to what."""

from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import constraints

from jaxbf._errors import ModelError, suggest
from jaxbf._model.handling import Run
from jaxbf._model.sites import Site, is_latent, per_entry
from jaxbf._model.wording import brief

# What NumPyro's reparameterisers add to a site's name, for the site that takes its place.
_AUXILIARY = "_decentered", "_base", "_normal"


def read_interval(name: str, interval: Any) -> tuple[Any, Any]:
    """The bounds that `Model.restrict` is given: numbers, names of inputs, or ``None``."""

    def read(bound: Any, open_end: float) -> Any:
        if bound is None or isinstance(bound, str):
            return bound
        return None if float(bound) == open_end else float(bound)

    try:
        low, high = (read(*pair) for pair in zip(interval, (-np.inf, np.inf), strict=True))
        numbers = [bound for bound in (low, high) if isinstance(bound, float)]
        valid = np.isfinite(numbers).all() and numbers == sorted(set(numbers))
    except (TypeError, ValueError):
        valid = False
    if not valid or isinstance(interval, str) or (low is None and high is None):
        raise ModelError(
            f"restrict({name}={interval!r}): give (low, high) with low below high, such as (0, "
            "None) for positive values."
        )
    return low, high


def require_sites(run: Run, sites: Mapping[str, Site]) -> None:
    """Refuse to fix or restrict a site that is not there, or whose value is not ours to set."""
    latent = [
        n
        for n, site in sites.items()
        if is_latent(site) and (site["free"] or site["held"] or n in run.dropped)
    ]
    constants = [n for n, site in sites.items() if site["type"] == "param" and site["held"]]
    for verb, names in (("fixed", run.fixed), ("restricted", run.restricted)):
        for name in names:
            kind = sites[name]["type"] if name in sites else None
            # `require_separable` judges a deterministic site.
            if name in latent or (
                verb == "fixed" and (name in constants or kind == "deterministic")
            ):
                continue
            if kind in (None, "plate"):
                what = "is not a parameter of the model"
            elif kind != "sample":
                what = "has no prior of its own"
            elif sites[name]["is_observed"]:
                what = "is observed"
            else:
                what = "is given its value by a handler inside the model"
            others = [other for other in latent if other not in run.fixed]
            raise ModelError(
                f"The site {name!r} {what}, so it cannot be {verb}. {suggest(name, others)}"
            )
    for name in run.fixed.keys() & set(latent):
        _require_form(name, per_entry(sites[name]["fn"].support), run.fixed[name], sites[name])


def _require_form(name: str, support: Any, given: Any, site: Site) -> None:
    """Refuse a value that is no correlation matrix or simplex, as 0 for "no correlation"."""
    if not isinstance(given, np.ndarray):
        return
    value = np.broadcast_to(given, jnp.shape(site["value"]))
    if support is constraints.simplex:
        totals, form = value.sum(axis=-1), "proportions that sum to 1"
    elif support is constraints.corr_cholesky or support is constraints.corr_matrix:
        square = value if support is constraints.corr_matrix else value @ value.swapaxes(-1, -2)
        totals = np.diagonal(square, axis1=-2, axis2=-1)
        form = f"a full matrix, such as numpy.eye({value.shape[-1]}) for no correlation"
    else:
        return
    if not np.allclose(totals, 1, atol=5e-3):
        raise ModelError(
            f"The site {name!r} cannot take the value {brief(given)}. Fix it to {form}."
        )


def require_plain_bounds(intervals: Mapping[str, Any], sites: Mapping[str, Site]) -> None:
    """Refuse a bound that names a parameter, or an expression in one, in place of an input."""
    varying = [n for n, s in sites.items() if is_latent(s) or s["type"] == "deterministic"]
    for name, interval in intervals.items():
        for bound in (bound for bound in interval if isinstance(bound, str)):
            if bound.strip(" -+").partition("[")[0] in varying:
                raise ModelError(
                    f"restrict({name}={interval!r}): {bound!r} is a parameter, and a bound must be "
                    "a number or the name of an input. To test an order, write it as a condition: "
                    ".restrict('a < b')."
                )


def require_separable(
    name: str,
    before: Mapping[str, frozenset[str]],
    after: Mapping[str, frozenset[str]],
    derived: Collection[str],
) -> None:
    """Refuse to fix a deterministic site, unless that leaves the sites it is made from unused.

    ``before`` and ``after`` are the sites' parents with it free and with it fixed, and ``derived``
    names all deterministic sites.
    """

    def in_use(parents: Mapping[str, frozenset[str]]) -> set[str]:
        return {p for site, own in parents.items() if site not in derived for p in own - {site}}

    sources, released = before[name], in_use(before) - in_use(after)
    # The site behind an angle stays in use by its own prior, which is a factor.
    released |= sources & {name + "_unwrapped"}
    if sources and (sources <= released or any(name + end in released for end in _AUXILIARY)):
        return
    listed = f" It is computed from {', '.join(map(repr, sorted(sources)))}." * bool(sources)
    raise ModelError(
        f"The site {name!r} has no prior of its own, so it cannot be fixed.{listed} Fix a "
        f"parameter instead, or rewrite the model so that {name!r} is drawn with numpyro.sample."
    )
