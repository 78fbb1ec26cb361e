"""Sum out discrete latent sites.

Up to 1,024 joint values are listed, which is right however the model is written. Beyond that,
as for a label on every row, funsor sums plate by plate, under NumPyro's rules for enumeration.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from numpyro import handlers
from numpyro.distributions import constraints

from jaxbf._errors import ModelError
from jaxbf._model import handling, sites
from jaxbf._model.distributions import key_from
from jaxbf._model.validity import Check

_MAX_LISTED = 1024
_MAX_UNROLLED = 128


class Choice(NamedTuple):
    """A discrete latent site, and the values that each of its entries can take."""

    name: str
    shape: tuple[int, ...]
    values: range
    plate_depth: int


def find_choices(found: Mapping[str, sites.Site]) -> tuple[Choice, ...]:
    """The discrete latent sites of a model."""
    depth = max(
        (-plate.dim for site in found.values() for plate in site.get("cond_indep_stack", ())),
        default=0,
    )
    return tuple(
        Choice(name, jnp.shape(site["value"]), values_of(site["fn"].support), depth)
        for name, site in found.items()
        if site["free"] and site["fn"].support.is_discrete
    )


def values_of(support: Any) -> range:
    """The values that each entry of a discrete site can take."""
    support = sites.per_entry(support)
    if isinstance(support, type(constraints.boolean)):
        return range(2)
    # A traced bound fails here, and so becomes static.
    return range(int(np.min(support.lower_bound)), int(np.max(support.upper_bound)) + 1)


def is_listable(choices: Sequence[Choice]) -> bool:
    """Whether the joint values are few enough to list."""
    return sum(math.prod(c.shape) * math.log2(len(c.values)) for c in choices) <= math.log2(
        _MAX_LISTED
    )


def sum_over_list(
    evaluate_fn: Callable[[dict[str, Any]], dict[str, Any]],
    choices: Sequence[Choice],
    checks: Sequence[Check],
    position: Any,
) -> dict[str, Any]:
    """Combine a model's results over every joint value. ``evaluate_fn`` fills in ``checks``."""
    options = [
        [
            np.reshape(entries, c.shape)
            for entries in itertools.product(c.values, repeat=math.prod(c.shape))
        ]
        for c in choices
    ]
    joint = [
        dict(zip((c.name for c in choices), row, strict=True))
        for row in itertools.product(*options)
    ]
    try:
        stacked = jax.vmap(evaluate_fn)(jax.tree.map(lambda *x: np.stack(x), *joint))
    except (TypeError, IndexError):
        # The model indexes a list or a NumPy array with the site, or branches on it.
        if len(joint) > _MAX_UNROLLED:
            raise
        each = [evaluate_fn({name: value[()] for name, value in row.items()}) for row in joint]
        stacked = jax.tree.map(lambda *x: jnp.stack(x), *each)

    log_joint = stacked["log_prior"] + stacked["log_likelihood"]
    results = jax.tree.map(lambda x: x[0], stacked)
    results["log_prior"] = logsumexp(stacked["log_prior"])
    results["log_likelihood"] = logsumexp(log_joint) - results["log_prior"]
    # A fit draws the joint value given the position, whose own bits seed the draw.
    drawn = jax.random.categorical(key_from(position), log_joint)
    for name, row in (("values", drawn), ("clamped", jnp.argmax(log_joint))):
        results[name] = jax.tree.map(
            lambda x, row=row: jnp.take(x, row, axis=0, mode="clip"), stacked[name]
        )
    for at, (check, values, valid) in enumerate(
        zip(checks, stacked["checked"], stacked["valid"], strict=True)
    ):
        # Arguments must always be valid; the data need only be possible under some value.
        results["valid"][at] = (
            jnp.all(valid, axis=0) if check.is_argument else jnp.any(valid, axis=0)
        )
        results["checked"][at] = jnp.take_along_axis(values, jnp.argmin(valid, axis=0)[None], 0)[0]
    return results


class _WholeArrays(handlers.Messenger):
    """Makes one event of an array of parameters that is in no plate, as funsor requires."""

    def process_message(self, msg: sites.Site) -> None:
        if not sites.is_latent(msg) or msg["cond_indep_stack"] or "_control_flow_done" in msg:
            return
        fn = msg["fn"]
        # A prior that depends on a discrete site has that site's dimension, and its value has not.
        if fn.batch_shape and msg["value"] is not None and jnp.shape(msg["value"]) == fn.shape():
            msg["fn"] = fn.to_event()


def sum_over_plates(
    run: handling.Run, choices: Sequence[Choice], coordinates: Mapping[str, Any]
) -> tuple[Any, Any]:
    """The log prior of the continuous sites and the log likelihood, without Jacobians."""
    from numpyro.contrib import funsor

    def latent_fn(site: sites.Site) -> Any:
        if (own := coordinates.get(site["name"])) is None:
            return None
        value, site["fn"] = sites.constrain(site, own, None), sites.prior_of(site)
        if not sites.per_entry(site["fn"].support).event_dim and jnp.size(value) > own.size:
            raise ModelError(
                f"The support of {site['name']!r} depends on a discrete site with too many values "
                "to list. Sum that site out in the model, with a mixture distribution."
            )
        return value

    def log_density(model: Callable[[], Any]) -> Any:
        enumerated = funsor.enum(funsor.config_enumerate(model), -choices[0].plate_depth - 1)
        try:
            return funsor.log_density(enumerated, (), {}, {})[0]
        except (KeyError, AssertionError) as error:
            raise ValueError(
                f"The discrete parameter {choices[0].name!r} has too many values to list one by "
                "one, so the model must follow NumPyro's rules for enumeration. Put each batch "
                "dimension in a numpyro.plate."
            ) from error

    model = _WholeArrays(handling.handle(run, latent_fn, hide_fixed=True))
    log_prior = log_density(
        handlers.block(model, hide_fn=lambda site: site.get("is_observed", False))
    )
    return log_prior, log_density(model) - log_prior
