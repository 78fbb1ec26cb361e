"""Draw data from a model: from its prior, or given draws of its parameters."""

import copy
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers

from jaxbf._errors import ModelError
from jaxbf._model import handling, sites
from jaxbf._model.density import Call, Density, find_sites, trace_reader
from jaxbf.core._namespace import wrap_key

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
                    f"The site {name!r} is censored or weighted, and the model does not say how "
                    "new data would be, so it cannot be simulated. Simulate the data yourself, and "
                    "pass them to jaxbf.sensitivity as datasets."
                )
        return {"data": {name: jnp.asarray(site["value"], float) for name, site in found.items()}}

    return trace_reader(read, 1, args)


def trace_simulator(
    call: Call,
    args: Sequence[np.ndarray],
    given: Mapping[str, tuple[int, ...]],
    observed: Mapping[str, tuple],
) -> tuple[Density, list[np.ndarray]]:
    """Trace the result ``"data"``: a draw of every site that has `data_shapes` in ``observed``.

    The position is two words of a random key, and then the values of the ``given`` sites, which
    have these shapes. Other latent sites are drawn from their priors, and so are any further
    entries that a given site has in this model.
    """
    sizes = [math.prod(shape) for shape in given.values()]
    kinds = find_sites(
        call,
        args,
        lambda found, _: {
            n: s["free"]
            for n, s in found.items()
            if (s["free"] and n not in observed) or s["type"] == "deterministic"
        },
    )
    # Parameters that a fit has integrated out come back as the quantities derived from them.
    is_complete = all(name in given for name, is_free in kinds.items() if is_free)
    derived = [] if is_complete else [name for name in given if kinds.get(name) is False]

    def read(position: Any, *values: Any) -> dict[str, Any]:
        words, *pieces = jnp.split(position, np.cumsum([2, *sizes])[:-1])
        key = wrap_key(words.astype(jnp.uint32))
        known = {n: x.reshape(shape) for (n, shape), x in zip(given.items(), pieces, strict=True)}

        def latent_fn(site: sites.Site) -> Any:
            def draw_fn() -> Any:
                return draw_site(key, site, sites.prior_of(site), sites.shape_of(site))

            if site["name"] not in known:
                return draw_fn()
            value = _extended(site, known[site["name"]], sites.shape_of(site), draw_fn)
            return value.astype(int) if site["fn"].support.is_discrete else value

        def derived_fn(site: sites.Site) -> Any:
            if site["type"] != "deterministic" or site["name"] not in derived:
                return None
            own = site["value"]
            return _extended(site, known[site["name"]], jnp.shape(own), lambda: own)

        def observe_fn(site: sites.Site) -> Any:
            shape, before = jnp.shape(site["value"]), observed.get(site["name"], ((), ()))
            # Beside new predictors, the old response says nothing of the number of rows.
            is_stale = shape == before[0] and site["fn"].shape() != before[1]
            is_step = "_scan_current_index" in site["infer"]
            own = site["fn"].shape() if is_stale and not is_step else shape
            return draw_site(key, site, site["fn"], own)

        run = call(values)
        run = run._replace(
            call=handlers.substitute(run.call, substitute_fn=derived_fn),
            key_fn=lambda: key,
            observe_fn=observe_fn,
        )
        trace = handling.run_model(run, latent_fn)
        return {"data": {name: jnp.asarray(trace[name]["value"], float) for name in observed}}

    return trace_reader(read, 2 + sum(sizes), args)


def data_shapes(found: Mapping[str, sites.Site]) -> dict[str, tuple]:
    """For each observed site, the shapes of its value and of its distribution."""
    return {n: (jnp.shape(s["value"]), s["fn"].shape()) for n, s in _data_sites(found).items()}


def _extended(site: sites.Site, known: Any, shape: tuple[int, ...], draw_fn: Callable) -> Any:
    """A value of this shape, which begins with the known entries and goes on with new draws."""
    known = sites.this_step(site, known, len(shape))
    if known.shape == shape:
        return known
    count = sites.innermost(site["fn"]).event_dim if site["type"] == "sample" else 0
    if known.ndim != len(shape) or known.shape[::-1][:count] != shape[::-1][:count]:
        raise ModelError(
            f"The site {site['name']!r} has the shape {known.shape} in the fit and {shape} with "
            "these data, and its entries are not independent. Keep its size as it was fitted."
        )
    common = tuple(map(slice, np.minimum(known.shape, shape).tolist()))
    return jnp.asarray(draw_fn()).at[common].set(known[common])


def key_of_site(key: Any, site: sites.Site) -> Any:
    """A site's own key, which inside ``scan`` differs from step to step."""
    key = jax.random.fold_in(key, zlib.crc32(site["name"].encode()))
    step = None if "_control_flow_done" in site else site["infer"].get("_scan_current_index")
    return key if step is None else jax.random.fold_in(key, step)


def draw_site(key: Any, site: sites.Site, fn: Any, shape: tuple[int, ...]) -> Any:
    """A value of this shape from a site's distribution ``fn``."""
    key = key_of_site(key, site)
    if isinstance(core := copy.copy(sites.innermost(fn)), sites.WITH_TRIALS):
        # Their samplers need whole numbers, and their densities do not.
        core.total_count = jnp.asarray(core.total_count).astype(int)
        fn = sites.rewrap(fn, core)
    try:
        # Without a plate, one distribution can stand for many values, each drawn on its own.
        batch = jnp.broadcast_shapes(fn.batch_shape, shape[: len(shape) - fn.event_dim])
        return fn.expand(batch).sample(key).reshape(shape)
    except NotImplementedError:
        raise ModelError(
            f"The site {site['name']!r} cannot be simulated, since {type(core).__name__} has no "
            "sample method. Add one to that class, or use a proper distribution of NumPyro's "
            "instead."
        ) from None
