"""Run a NumPyro model with its sites fixed, restricted, dropped or given other data."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.ad_checkpoint import checkpoint_name
from numpyro import handlers

from jaxbf._errors import ModelError
from jaxbf._model.carries import widen_control_flow
from jaxbf._model.distributions import LOCATION_SCALE, Restricted
from jaxbf._model.sites import (
    Site,
    fit_shape,
    innermost,
    is_flat,
    is_latent,
    lowest_value,
    prior_of,
    rewrap,
    shape_of,
    this_step,
    transform_of,
    typical_range,
)

RANDOM_KEY, WEIGHTS = "numpyro.prng_key", "$params"
"""Names that mark values in a graph: a random key, and the end of a network's ``param`` site."""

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
    may_be_undefined
        Whether some parameter values might give a distribution an argument that it cannot take.
    key_fn
        Gives the key behind ``numpyro.prng_key()``.
    place_fn
        Runs before the model, and returns for some latent sites what gives them their value.
    """

    call: Callable[[], Any]
    fixed: Mapping[str, Any]
    non_centred: frozenset[str]
    restricted: Mapping[str, tuple[Any, Any]]
    declared: frozenset[str]
    flat: frozenset[str]
    dropped: frozenset[str]
    observe_fn: Callable[[Site], Any]
    may_be_undefined: bool
    key_fn: Callable[[], Any] = lambda: jax.random.key(0)
    place_fn: Callable[[], Mapping[str, Callable[[Site], Any]]] = dict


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
    fixed, num_angles, placed = run.fixed, dict[str, int](), dict[str, Callable[[Site], Any]]()

    def call() -> Any:
        placed.update(run.place_fn())
        return run.call()

    def value_of(site: Site) -> Any:
        name = site.get("name", "")
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ModelError(
                f"The plate {name!r} subsamples, and a marginal likelihood needs all the data. "
                "Remove subsample_size."
            )
        if name in fixed and site["type"] in ("deterministic", "param"):
            site["held"] = True
            is_param = site["type"] == "param"
            current = site["fn"](*site["args"]) if is_param else site["value"]
            return fit_shape(name, fixed[name], jnp.shape(current))
        if site["type"] != "sample":
            return None
        site["fn"] = _retruncate(site["fn"])
        if name not in run.flat:
            _keep_one_period(site, num_angles, run)
        if name in run.dropped and name not in fixed:
            value = typical_value(site) if site["value"] is None else None
            site["fn"] = site["fn"].mask(False)
            return value
        if site["is_observed"]:
            return run.observe_fn(site)
        if site["value"] is not None:
            return None
        if name in fixed:
            site["fn"] = site["fn"].mask(not hide_fixed)
            site["infer"] = site["infer"] | {"held": True}
            return _constant(site, fixed[name])
        if name in run.restricted:
            site["fn"] = _restrict(site, *run.restricted[name])
        if name in run.non_centred:
            site["infer"] = site["infer"] | {"non_centred": True}
        return placed.get(name, latent_fn)(site)

    return _Surroundings(handlers.substitute(call, substitute_fn=value_of), run)


def _keep_one_period(site: Site, num_angles: dict[str, int], run: Run) -> None:
    """Undo `CircularReparam`, which repeats an angle's density along the whole line.

    Its flat site becomes uniform on one turn, and its factor the angle's density over that.
    """
    name, fn = site["name"], innermost(site["fn"])
    if name.endswith("_unwrapped") and isinstance(fn, dist.ImproperUniform):
        if name in run.restricted:
            raise ModelError(
                f"The site {name!r} has no prior of its own, so it cannot be restricted. If it "
                "comes from CircularReparam, remove that, and truncate the angle's prior with a "
                "numpyro.factor that you name in .as_prior."
            )
        num_angles[name.removesuffix("unwrapped") + "factor"] = math.prod(fn.event_shape)
        turn = dist.Uniform(-math.pi, math.pi).expand(fn.shape()).to_event(fn.event_dim)
        site["fn"], site["infer"] = rewrap(site["fn"], turn), site["infer"] | {"is_angle": True}
    elif name in num_angles and isinstance(fn, dist.Unit):
        log_ratio = fn.log_factor + num_angles[name] * math.log(math.tau)
        is_fixed = name.removesuffix("factor") + "unwrapped" in run.fixed
        site["fn"] = rewrap(site["fn"], dist.Unit(log_ratio)).mask(not is_fixed)


def typical_value(site: Site) -> Any:
    """A value near the middle of a latent site's prior."""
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
            f"The site {site['name']!r} cannot be restricted: that needs a continuous univariate "
            f"prior with a cdf method, and it has {type(base).__name__}. Write the truncated prior "
            "in the model itself."
        )
    return Restricted(base, low, high).expand(fn.shape()).to_event(fn.event_dim)


def discover(run: Run) -> dict[str, Site]:
    """Trace the model at an arbitrary point, to learn its sites and their shapes.

    A site is ``"free"`` if it is a parameter, and ``"held"`` if the run fixed it. One that a
    handler inside the model has given a value is neither.
    """
    free = set()

    def anywhere(site: Site) -> Any:
        free.add(site["name"])
        return lowest_value(site) if site["fn"].support.is_discrete else jnp.ones(shape_of(site))

    trace = run_model(run, anywhere)
    return {
        name: {"held": "held" in (site.get("infer") or {}), **site, "free": name in free}
        for name, site in trace.items()
    }


class _Surroundings(handlers.Messenger):
    """Gives a model what it has under NumPyro's own samplers, without changing its density."""

    def __init__(self, fn: Callable[[], Any], run: Run) -> None:
        super().__init__(fn)
        self._run, self._num_keys = run, 0

    def process_message(self, msg: Site) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            # A network's first weights need a key, and are then replaced by sample sites.
            self._num_keys += 1
            key = jax.random.fold_in(self._run.key_fn(), self._num_keys)
            words = checkpoint_name(jax.random.key_data(key), RANDOM_KEY)
            msg["value"] = jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))
        elif msg["type"] == "control_flow":
            msg["args"] = widen_control_flow(*msg["args"])
        elif (
            is_latent(msg) and msg["fn"].support.is_discrete and msg["name"] not in self._run.fixed
        ):
            # Under a mask each value would have weight 1. With its prior, the sum over them is 1.
            msg["fn"] = prior_of(msg)

    def postprocess_message(self, msg: Site) -> None:
        # Equinox's weights come from a function. NumPyro empties others as they get priors.
        if msg["type"] == "param" and msg["name"].endswith(WEIGHTS) and not msg["args"]:
            msg["value"] = checkpoint_name(msg["value"], msg["name"])
