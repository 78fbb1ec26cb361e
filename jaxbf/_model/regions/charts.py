"""A site as a flat vector of entries, in which a condition on it is most likely to be linear."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from jaxbf._model import sites
from jaxbf._model.distributions import Correlation
from jaxbf._model.sites import Site

# Each entry between bounds that move is placed by a step of its own.
_MAX_MOVING = 32


class Chart(NamedTuple):
    """The entries of a site, and the (entry,) bounds that always hold for them.

    Attributes
    ----------
    kind
        What the entries are: ``values``; the same between ``moving`` bounds, or ``ordered``; all
        but the last of some ``shares``; the partial ``correlations`` of an LKJ matrix, beginning
        with the plain ones of the variable at the root of the C-vine, ``vine_root``; or the site's
        unconstrained ``coordinates``.
    """

    kind: str
    shape: tuple[int, ...]
    low: np.ndarray
    high: np.ndarray
    vine_root: int = 0

    @property
    def size(self) -> int:
        return self.low.size

    def place(self, site: Site, flat: Any) -> tuple[Any, Any]:
        """The site's value, and the log prior density of the entries."""
        entries, prior = flat.reshape(self.shape), sites.prior_of(site)
        if self.kind == "correlations":
            return _correlations(sites.innermost(prior), entries, self.vine_root)
        if self.kind == "coordinates":
            value = sites.constrain(site, entries, None)
            return value, sites.log_prior_of(site | {"value": value}, entries, None)
        if self.kind == "shares":
            entries = jnp.concatenate([entries, 1 - entries.sum(axis=-1, keepdims=True)], axis=-1)
        return entries, jnp.sum(prior.log_prob(entries))

    def margins(self, site: Site) -> Any:
        """What must also be above 0, for the site's value to be within its support."""
        value, found = site["value"], [jnp.zeros(0)]
        if self.kind == "moving":
            low, high = _bounds(site)
            found += [] if low is None else [value - low]
            found += [] if high is None else [high - value]
        found += [value[..., -1]] if self.kind == "shares" else []
        found += [jnp.diff(value)] if self.kind == "ordered" else []
        return jnp.concatenate([jnp.ravel(own) for own in found])

    def typical_range(self, site: Site) -> tuple[Any, Any]:
        """The centre and the spread of the entries, once they are mapped off their own bounds."""
        if self.kind in ("values", "coordinates"):
            centre, spread = sites.typical_range(site, self.shape)
            return centre.ravel(), spread.ravel()
        return jnp.zeros(self.size), jnp.full(self.size, 1.5)


def chart_of(site: Site, is_non_centred: bool) -> Chart:
    """The chart of a continuous latent site."""
    support, shape = sites.per_entry(site["fn"].support), jnp.shape(site["value"])
    core = sites.innermost(site["fn"])

    def chart(kind: str, shape: tuple[int, ...], low: Any = None, high: Any = None) -> Chart:
        ends = -np.inf if low is None else low, np.inf if high is None else high
        low, high = (np.broadcast_to(x, shape).astype(float).ravel() for x in ends)
        return Chart(kind, shape, low, high)

    if isinstance(core, dist.LKJ | dist.LKJCholesky) and len(shape) == 2:
        return chart("correlations", (math.comb(shape[0], 2),), -1, 1)
    if support is constraints.simplex:
        return chart("shares", (*shape[:-1], shape[-1] - 1), 0, 1)
    if support in (constraints.ordered_vector, constraints.positive_ordered_vector):
        return chart("ordered", shape, None if support is constraints.ordered_vector else 0)
    if not support.event_dim and not is_non_centred:
        if not any(isinstance(bound, jax.Array) for bound in _bounds(site)):
            return chart("values", shape, *_bounds(site))
        if math.prod(shape) <= _MAX_MOVING:
            return chart("moving", shape)
    return chart("coordinates", sites.transform_of(site).inverse_shape(shape))


def _bounds(site: Site) -> tuple[Any, Any]:
    found = sites.bounds_of(sites.per_entry(site["fn"].support))
    low, high = (None if isinstance(x, float) and math.isinf(x) else x for x in found)
    return low, high


def _correlations(fn: Any, partials: Any, vine_root: int) -> tuple[Any, Any]:
    """An LKJ matrix has independent partial correlations in any order (Lewandowski et al. 2009)."""
    dim = fn.dimension
    rows, columns = np.tril_indices(dim, -1)
    log_prior = sum(
        Correlation(fn.concentration + (dim - 2 - at) / 2).log_prob(partials[columns == at]).sum()
        for at in range(dim - 1)
    )
    below = jnp.zeros((dim, dim)).at[rows, columns].set(partials)
    left = jnp.cumprod(jnp.sqrt(1 - below**2), axis=1)
    root = (below + np.eye(dim)) * jnp.hstack([jnp.ones((dim, 1)), left[:, :-1]])
    root = root[np.argsort([vine_root, *np.delete(np.arange(dim), vine_root)])]
    if isinstance(fn, dist.LKJ):
        return root @ root.T, log_prior
    return jnp.linalg.cholesky(root @ root.T) if vine_root else root, log_prior
