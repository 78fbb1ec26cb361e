"""Whether a prior integrates to 1: known from its class, checked on its values, or in doubt."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import transforms

from jaxbf._model import handling, sites
from jaxbf._model.sites import Site
from jaxbf._model.validity import IMPROPER_REMEDY, Check


def is_doubtful(site: Site) -> bool:
    """Whether a prior is built so that nothing but integrating it shows that its mass is 1."""
    return not site["fn"].support.is_discrete and not all(map(_is_known, sites.layers(site["fn"])))


def _is_known(part: Any) -> bool:
    if not type(part).__module__.startswith(("numpyro.distributions", "jaxbf.")):
        return False
    if isinstance(part, transforms.ComposeTransform):
        return all(map(_is_known, part.parts))
    if isinstance(part, transforms.Transform):
        return not isinstance(part, transforms.SimplexToOrderedTransform)
    if isinstance(part, dist.TransformedDistribution):
        return all(map(_is_known, part.transforms))
    if isinstance(part, dist.MixtureGeneral):
        return all(each.support is part.support for each in part.component_distributions)
    # A gate puts a point mass at zero.
    return not hasattr(type(part), "gate") and "gate" not in vars(part)


def flat_checks(
    latents: Sequence[Site],
    trace: Mapping[str, Site],
    run: handling.Run,
    shifted_fn: Callable[[Site], Mapping[str, Site]],
) -> Iterator[tuple[Check, Any, Any]]:
    """The checks of masked priors. ``shifted_fn`` runs the model with the masked entries moved.

    A site that is masked whole is proper if it imputes data, whose density it then has. Entries
    that are masked singly are proper if nothing uses them, since they are then given their prior.
    """

    def total(found: Mapping[str, Site]) -> Any:
        return sum(sites.log_likelihood_of(s) for s in found.values() if s["type"] == "sample")

    for site in latents:
        name = site["name"]
        if sites.is_flat(site) and name not in run.flat:
            observed = [s for s in trace.values() if s["type"] == "sample" and s["is_observed"]]
            data = jnp.sort(jnp.concatenate([jnp.ravel(sites.data_of(s)[0]) for s in observed]))
            left, right = (jnp.searchsorted(data, site["value"], x) for x in ("left", "right"))
            message = f"the prior is masked, which makes it flat and improper. {IMPROPER_REMEDY}"
            yield Check(name, message, ()), 0.0, jnp.all(right - left == 1)
        elif sites.is_padded(site) and not name.endswith("_unobserved"):
            message = (
                "the model uses entries whose prior is masked, which makes it flat and improper. "
                "Remove the mask from that prior."
            )
            same = jnp.isclose(total(trace), total(shifted_fn(site)), rtol=1e-13, equal_nan=True)
            yield Check(name, message, (), is_strict=True), 0.0, same
