"""Read the sites of a model's trace: their kinds, coordinates, densities and data."""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform, biject_to

from jaxbf._errors import ModelError
from jaxbf._model.distributions import LOCATION_SCALE, Accumulate, Correlate, Restricted

Site: TypeAlias = dict[str, Any]


WITH_TRIALS = dist.BinomialProbs, dist.BinomialLogits, dist.BetaBinomial
_EXACT_SUPPORT = (
    *LOCATION_SCALE,
    dist.HalfNormal,
    dist.HalfCauchy,
    dist.Exponential,
    dist.LKJCholesky,
)


_WRAPPERS = dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution


class Switch(NamedTuple):
    """A site that a traced flag turns into a constant, so that a null shares its model's program.

    While it is on, the site's coordinates are unused and standard normal: they integrate to 1.
    """

    on: Any
    value: Any


def is_latent(site: Site) -> bool:
    """Whether a site is a random variable that is not observed."""
    return site["type"] == "sample" and not site["is_observed"]


def is_plain(site: Site) -> bool:
    """Whether a site has a library distribution that is no mixture, and so has a familiar shape."""
    odd = dist.Unit, dist.ImproperUniform, dist.MixtureSameFamily, dist.MixtureGeneral
    return all(
        type(fn).__module__.startswith("jaxbf." if isinstance(fn, odd) else ("numpyro.", "jaxbf."))
        for fn in layers(site["fn"])
    )


def is_factor(site: Site) -> bool:
    """Whether a sample site comes from ``numpyro.factor``."""
    return any(isinstance(layer, dist.Unit) for layer in layers(site["fn"]))


def _masks(site: Site) -> list[Any]:
    return [x._mask for x in layers(site["fn"]) if isinstance(x, dist.MaskedDistribution)]


def is_flat(site: Site) -> bool:
    """Whether a latent site has no density of its own."""
    return any(mask is False for mask in _masks(site)) or any(
        isinstance(layer, dist.ImproperUniform) for layer in layers(site["fn"])
    )


def is_padded(site: Site) -> bool:
    """Whether a latent site is masked entry by entry."""
    return not is_flat(site) and any(mask is not True for mask in _masks(site))


def can_switch(site: Site) -> bool:
    """Whether a `Switch` can fix a site: a continuous latent one, outside ``scan``."""
    return (
        is_latent(site)
        and not (site["fn"].support.is_discrete or is_flat(site) or is_padded(site))
        and "_control_flow_done" not in site
    )


def children(fn: Any) -> list[Any]:
    """The distributions that one is directly built from."""
    fields = vars(fn)
    parts = map(fields.get, ("base_dist", "_component_distribution", "_mixing_distribution"))
    components = fields.get("_component_distributions") or ()
    return [part for part in (*parts, *components) if isinstance(part, dist.Distribution)]


def layers(fn: Any) -> Iterator[Any]:
    """A distribution and those that it is built from, outermost first."""
    yield fn
    for child in children(fn):
        yield from layers(child)


def innermost(fn: Any) -> Any:
    """A distribution without the wrappers that only reshape or mask it."""
    while isinstance(fn, _WRAPPERS):
        fn = fn.base_dist
    return fn


def rewrap(fn: Any, core: Any, keep_masks: bool = True) -> Any:
    """Another distribution inside the same wrappers."""
    if not isinstance(fn, _WRAPPERS):
        return core
    inner = rewrap(fn.base_dist, core, keep_masks)
    if isinstance(fn, dist.MaskedDistribution) and not keep_masks:
        return inner
    fn = copy.copy(fn)
    fn.base_dist = inner
    return fn


def prior_of(site: Site) -> Any:
    """A latent site's prior. Padding that nothing uses is unmasked, and so integrates to 1."""
    fn = site["fn"]
    return rewrap(fn, innermost(fn), keep_masks=False) if is_padded(site) else fn


def shape_of(site: Site) -> tuple[int, ...]:
    """The shape of one value of a latent site."""
    return (*site["kwargs"].get("sample_shape", ()), *site["fn"].shape())


def scale_of(site: Site) -> Any:
    """The scale of a site that could be non-centred, or ``None``."""
    fn = innermost(site["fn"])
    if type(fn) is dist.MultivariateNormal:
        return fn.scale_tril
    return fn.scale if type(fn) in (*LOCATION_SCALE, dist.GaussianRandomWalk) else None


def transform_of(site: Site) -> Any:
    """The bijection from real space on to a latent site's support."""
    if site["infer"].get("non_centred") and scale_of(site) is not None:
        fn = innermost(site["fn"])
        if isinstance(fn, dist.MultivariateNormal):
            return Correlate(fn.loc, fn.scale_tril)
        if isinstance(fn, dist.GaussianRandomWalk):
            return Accumulate(fn.scale)
        return AffineTransform(fn.loc, fn.scale)
    try:
        return biject_to(site["fn"].support)
    except NotImplementedError:
        raise ModelError(
            f"The site {site['name']!r} has the support {site['fn'].support}, which NumPyro cannot "
            "map to real space. Reparameterise it; see numpyro.infer.reparam."
        ) from None


def this_step(site: Site, stacked: Any, step_ndim: int) -> Any:
    """The part of an array that belongs to the current step, for a site inside ``scan``."""
    index = site.get("infer", {}).get("_scan_current_index")
    return stacked[index] if index is not None and jnp.ndim(stacked) > step_ndim else stacked


def fit_shape(name: Any, value: Any, shape: tuple[int, ...]) -> Any:
    """A fixed value, broadcast to its site."""
    try:
        return jnp.broadcast_to(value, shape)
    except ValueError:
        raise ModelError(
            f"The site {name!r} has shape {shape}, but is fixed to a value of shape "
            f"{jnp.shape(value)}. Give one number, or an array of the site's shape."
        ) from None


def per_entry(constraint: Any) -> Any:
    """A constraint without the wrappers that make one event of many entries."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def bounds_of(constraint: Any) -> tuple[Any, Any]:
    """A constraint's lower and upper bound, each ``None`` if it has none."""
    return getattr(constraint, "lower_bound", None), getattr(constraint, "upper_bound", None)


def lowest_value(site: Site) -> Any:
    """The first value of a discrete site."""
    lowest = getattr(per_entry(site["fn"].support), "lower_bound", 0)
    return np.broadcast_to(np.asarray(lowest, int), shape_of(site))[()]


def constrain(site: Site, unconstrained: Any, switch: Switch | None) -> Any:
    """The value of a latent site at its unconstrained coordinates."""
    transform, shape = transform_of(site), shape_of(site)
    value = transform(this_step(site, unconstrained, len(transform.inverse_shape(shape))))
    if switch is None:
        return value
    return jax.lax.select_n(switch.on, value, fit_shape(site["name"], switch.value, shape))


def log_jacobian_of(site: Site, unconstrained: Any, value: Any) -> Any:
    """The log volume that a latent site's value has for each unit of its coordinates."""
    return jnp.sum(transform_of(site).log_abs_det_jacobian(unconstrained, value))


def log_prior_of(site: Site, unconstrained: Any, switch: Switch | None) -> Any:
    """A latent site's log prior density over its unconstrained coordinates."""
    transform, fn = transform_of(site), prior_of(site)
    value = site["value"] if switch is None else transform(unconstrained)
    if site["infer"].get("non_centred") and scale_of(site) is not None and not is_flat(site):
        # Beside a large location, a small scale would round the coordinates out of the value.
        log_prior = jnp.sum(_standardised(innermost(fn)).log_prob(unconstrained))
    else:
        log_prior = jnp.sum(_trusting(fn).log_prob(value))
        log_prior += log_jacobian_of(site, unconstrained, value)
    if switch is None:
        return log_prior
    idle = -0.5 * jnp.sum(unconstrained**2 + math.log(math.tau))
    return jax.lax.select_n(switch.on, log_prior, idle)


def _standardised(fn: Any) -> Any:
    if isinstance(fn, dist.MultivariateNormal | dist.GaussianRandomWalk):
        return dist.Normal(validate_args=False)
    shape = [fn.df] if isinstance(fn, dist.StudentT) else []
    return type(fn)(*shape, 0.0, 1.0, validate_args=False)


def _trusting(fn: Any) -> Any:
    """A prior that does not check its support, which the transform guarantees.

    The checks are slow to compile. They stay on wherever a declared
    support can be wider than the true one.
    """
    if type(fn) in (dist.Independent, dist.ExpandedDistribution):
        fn = copy.copy(fn)
        fn.base_dist, fn._validate_args = _trusting(fn.base_dist), False
    elif type(fn) is Restricted:
        fn = Restricted(_trusting(fn.base_dist), fn.low, fn.high, validate_args=False)
    elif type(fn) in _EXACT_SUPPORT:
        fn = copy.copy(fn)
        fn._validate_args = False
    return fn


def log_likelihood_of(site: Site) -> Any:
    """The log density of an observed site or a factor."""
    # The support check sees the value before this cast, so 1.5 is not passed off as 1.
    value = jnp.asarray(site["value"]).astype(int if site["fn"].support.is_discrete else float)
    log_prob, fn = site["fn"].log_prob(value), innermost(site["fn"])
    bounds = bounds_of(fn.support)
    if not fn._validate_args and any(isinstance(bound, jax.core.Tracer) for bound in bounds):
        # Without validation, NumPyro scores data beyond a bound that a parameter moves.
        log_prob += jnp.where(jnp.all(fn.support(value) | ~observed_mask(site)), 0, -jnp.inf)
    return jnp.sum(log_prob if site["scale"] is None else site["scale"] * log_prob, dtype=float)


def observed_mask(site: Site) -> Any:
    """Which entries of a site's value count."""
    mask: Any = True
    for layer in layers(site["fn"]):
        if isinstance(layer, dist.MaskedDistribution):
            inner = jnp.broadcast_to(layer._mask, layer.batch_shape)
            mask = mask & inner.reshape(inner.shape + (1,) * layer.event_dim)
    return jnp.broadcast_to(mask, jnp.broadcast_shapes(jnp.shape(mask), jnp.shape(site["value"])))


def data_of(site: Site) -> tuple[Any, Any, Any]:
    """An observed site's values, how often each counts, and their trials. Masked ones are NaN."""
    if is_factor(site):
        return (jnp.zeros(0),) * 3
    mask, scale = observed_mask(site), jnp.asarray(1 if site["scale"] is None else site["scale"])
    values = jnp.where(mask, jnp.asarray(site["value"], float), jnp.nan)
    weights = jnp.broadcast_to(scale.reshape(scale.shape + (1,) * site["fn"].event_dim), mask.shape)
    fn = innermost(site["fn"])
    # A formula's likelihood is of all rows at once, and says what each row's would be.
    fn = getattr(fn, "by_row", fn)
    if not isinstance(fn, WITH_TRIALS):
        return values, weights, jnp.full(mask.shape, jnp.nan)
    return values, weights, jnp.where(mask, fn.total_count, jnp.nan)


def typical_range(site: Site, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """Roughly where a site's prior lies, as an unconstrained centre and spread.

    This stands in for prior draws, whose samplers would double the time spent compiling.
    """
    fn, support = innermost(site["fn"]), per_entry(site["fn"].support)
    centre: Any = 0.0
    spread: Any = 1.5
    if site["infer"].get("non_centred"):
        return jnp.zeros(shape), jnp.ones(shape)
    try:
        if support is constraints.real and hasattr(fn, "loc") and hasattr(fn, "scale"):
            centre, spread = fn.loc, fn.scale
        elif support is constraints.real:
            centre, spread = fn.mean, jnp.sqrt(fn.variance)
        elif isinstance(fn, Restricted) and isinstance(fn.base_dist, LOCATION_SCALE):
            if fn.low is None or fn.high is None:
                centre, spread = jnp.log(fn.base_dist.scale), 1.0
        elif isinstance(fn, dist.LogNormal):
            centre, spread = fn.loc, fn.scale
        elif isinstance(fn, dist.LogUniform):
            log_ratio = jnp.log(fn.high / fn.low)
            centre, spread = -log_ratio / 2, 1.5 + log_ratio / 5
        elif support in (constraints.positive, constraints.nonnegative):
            centre, spread = jnp.log(fn.scale if isinstance(fn, dist.HalfCauchy) else fn.mean), 1.0
        centre, spread = jnp.broadcast_to(centre, shape), jnp.broadcast_to(spread, shape)
    except (NotImplementedError, ValueError, ZeroDivisionError):
        centre, spread = jnp.zeros(shape), jnp.full(shape, 1.5)
    return centre.astype(float), spread.astype(float)
