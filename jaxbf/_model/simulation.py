"""Draw data from a model: from its prior, or given draws of its parameters."""

import copy
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxbf._errors import ModelError
from jaxbf._model import handling, sites
from jaxbf._model.density import Call, Density, find_sites, trace_reader

_COUNTED = dist.BinomialProbs, dist.BinomialLogits, dist.BetaBinomial
_CENSORED = (
    dist.LeftCensoredDistribution,
    dist.RightCensoredDistribution,
    dist.IntervalCensoredDistribution,
)


def _data_sites(trace: Mapping[str, sites.Site]) -> dict[str, sites.Site]:
    return {
        n: site for n, site in trace.items() if site["type"] == "sample" and site["is_observed"]
    }


def trace_data(call: Call, args: Sequence[np.ndarray]) -> tuple[Density, list[np.ndarray]]:
    """Trace the observed sites' values, as the result ``"data"`` of a position that is not used."""

    def read(_: Any, *values: Any) -> dict[str, Any]:
        found = _data_sites(handling.discover(call(values)))
        for name, site in found.items():
            if site["scale"] is not None or any(
                isinstance(x, _CENSORED) for x in sites.layers(site["fn"])
            ):
                raise ModelError(
                    f"The site {name!r} is censored or weighted, and its distribution does not say "
                    "how that comes about, so it cannot be simulated. Simulate the data yourself, "
                    "and pass them to jaxbf.sensitivity as datasets."
                )
        return {"data": {name: jnp.asarray(site["value"], float) for name, site in found.items()}}

    return trace_reader(read, 1, args)


def trace_simulator(
    call: Call, args: Sequence[np.ndarray], given: Mapping[str, tuple[int, ...]]
) -> tuple[Density, list[np.ndarray]]:
    """Trace the result ``"data"``: a draw of every observed site.

    The position is two words of a random key, and then the values of the ``given`` sites, which
    have these shapes. Other latent sites are drawn from their priors.
    """
    sizes = [math.prod(shape) for shape in given.values()]
    kinds = find_sites(
        call,
        args,
        lambda found, _: {
            n: s["free"] for n, s in found.items() if s["free"] or s["type"] == "deterministic"
        },
    )
    # Parameters that a fit has integrated out come back as the quantities derived from them.
    is_complete = all(name in given for name, is_free in kinds.items() if is_free)
    derived = [] if is_complete else [name for name in given if kinds.get(name) is False]

    def read(position: Any, *values: Any) -> dict[str, Any]:
        words, *pieces = jnp.split(position, np.cumsum([2, *sizes])[:-1])
        key = jax.random.wrap_key_data(words.astype(jnp.uint32), impl="threefry2x32")
        known = {n: x.reshape(shape) for (n, shape), x in zip(given.items(), pieces, strict=True)}

        def latent_fn(site: sites.Site) -> Any:
            if site["name"] not in known:
                return draw_site(key, site, sites.prior_of(site), sites.shape_of(site))
            value = sites.this_step(site, known[site["name"]], len(sites.shape_of(site)))
            return value.astype(int) if site["fn"].support.is_discrete else value

        run = call(values)
        run = run._replace(
            fixed={name: known[name] for name in derived} | dict(run.fixed),
            key_fn=lambda: key,
            observe_fn=lambda site: draw_site(key, site, site["fn"], jnp.shape(site["value"])),
        )
        found = _data_sites(handling.run_model(run, latent_fn))
        return {"data": {name: jnp.asarray(site["value"], float) for name, site in found.items()}}

    return trace_reader(read, 2 + sum(sizes), args)


def key_of_site(key: Any, site: sites.Site) -> Any:
    """A site's own key, which inside ``scan`` differs from step to step."""
    key = jax.random.fold_in(key, zlib.crc32(site["name"].encode()))
    step = None if "_control_flow_done" in site else site["infer"].get("_scan_current_index")
    return key if step is None else jax.random.fold_in(key, step)


def draw_site(key: Any, site: sites.Site, fn: Any, shape: tuple[int, ...]) -> Any:
    """A value of this shape from a site's distribution ``fn``."""
    key = key_of_site(key, site)
    if isinstance(core := copy.copy(sites.innermost(fn)), _COUNTED):
        # Their samplers need whole numbers, and their densities do not.
        core.total_count = jnp.asarray(core.total_count).astype(int)
        fn = sites.rewrap(fn, core)
    try:
        # Without a plate, one distribution can stand for many values, each drawn on its own.
        batch = jnp.broadcast_shapes(fn.batch_shape, shape[: len(shape) - fn.event_dim])
        return fn.expand(batch).sample(key).reshape(shape)
    except NotImplementedError:
        raise ModelError(
            f"The site {site['name']!r} cannot be simulated, since "
            f"{type(core).__name__} "
            "has no sample method. Give it one, or a proper prior in its place."
        ) from None
