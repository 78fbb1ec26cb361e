"""Run a NumPyro model at an unconstrained point, and read its sites."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform, biject_to

from jaxbf._errors import ModelError
from jaxbf._model.distributions import LOCATION_SCALE, Correlate, Restricted

Site: TypeAlias = dict[str, Any]


_EXACT_SUPPORT = (
    *LOCATION_SCALE,
    dist.HalfNormal,
    dist.HalfCauchy,
    dist.Exponential,
    dist.LKJCholesky,
)


_WRAPPERS = dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution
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


class Switch(NamedTuple):
    """A site that a traced flag turns into a constant, so that a null shares its model's program.

    While it is on, the site's coordinates are unused and standard normal: they integrate to 1.
    """

    on: Any
    value: Any


def is_latent(site: Site) -> bool:
    """Whether a site is a random variable that is not observed."""
    return site["type"] == "sample" and not site["is_observed"]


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


def layers(fn: Any) -> Iterator[Any]:
    """A distribution and those that it is built from, outermost first."""
    yield fn
    fields = vars(fn)
    for name in ("base_dist", "_component_distribution", "_mixing_distribution"):
        if isinstance(fields.get(name), dist.Distribution):
            yield from layers(fields[name])
    for component in fields.get("_component_distributions") or ():
        yield from layers(component)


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


def shape_of(site: Site) -> tuple[int, ...]:
    """The shape of one value of a latent site."""
    return (*site["kwargs"].get("sample_shape", ()), *site["fn"].shape())


def scale_of(site: Site) -> Any:
    """The scale of a site that could be non-centred, or ``None``."""
    fn = innermost(site["fn"])
    if type(fn) is dist.MultivariateNormal:
        return fn.scale_tril
    return fn.scale if type(fn) in LOCATION_SCALE else None


def transform_of(site: Site) -> Any:
    """The bijection from real space on to a latent site's support."""
    if site["infer"].get("non_centred") and scale_of(site) is not None:
        fn = innermost(site["fn"])
        if isinstance(fn, dist.MultivariateNormal):
            return Correlate(fn.loc, fn.scale_tril)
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


def lowest_value(site: Site) -> Any:
    """The first value of a discrete site."""
    lowest = getattr(per_entry(site["fn"].support), "lower_bound", 0)
    return np.broadcast_to(np.asarray(lowest, int), shape_of(site))[()]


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
    if isinstance(fn, dist.MultivariateNormal):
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
    bounds = [getattr(fn.support, name, None) for name in ("lower_bound", "upper_bound")]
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
    if not isinstance(
        fn := innermost(site["fn"]), dist.BinomialProbs | dist.BinomialLogits | dist.BetaBinomial
    ):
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
        elif support in (constraints.positive, constraints.nonnegative):
            centre, spread = jnp.log(fn.scale if isinstance(fn, dist.HalfCauchy) else fn.mean), 1.0
        centre, spread = jnp.broadcast_to(centre, shape), jnp.broadcast_to(spread, shape)
    except (NotImplementedError, ValueError):
        centre, spread = jnp.zeros(shape), jnp.full(shape, 1.5)
    return centre.astype(float), spread.astype(float)


class _NoRandomness(handlers.Messenger):
    def process_message(self, msg: Site) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            raise ModelError(
                "The model calls numpyro.prng_key(), so its density is random. Draw that "
                "quantity with numpyro.sample, or compute it outside and pass it in."
            )
