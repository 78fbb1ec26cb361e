"""Which parameters each site's density depends on."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbf._model import handling, sites
from jaxbf._model.density import Call, find_sites
from jaxbf._model.graph import trace_graph


def trace_parents(call: Call, args: Sequence[np.ndarray]) -> dict[str, frozenset[str]]:
    """For each site, the free sites that its density reads, or its value if it is deterministic.

    Discrete ones may steer the model's Python, so they count as parents of everything.
    """
    free = find_sites(
        call,
        args,
        lambda found, _: {
            name: None if site["fn"].support.is_discrete else jnp.shape(site["value"])
            for name, site in found.items()
            if site["free"]
        },
    )
    shapes = {name: shape for name, shape in free.items() if shape is not None}

    def read(*values: Any) -> dict[str, Any]:
        given = dict(zip(shapes, values, strict=False))

        def latent_fn(site: sites.Site) -> Any:
            if site["name"] not in given:
                return sites.lowest_value(site)
            return sites.this_step(site, given[site["name"]], len(sites.shape_of(site)))

        trace = handling.run_model(call(values[len(shapes) :]), latent_fn)
        return {
            name: sites.log_likelihood_of(site)
            if site["type"] == "sample"
            else jax.tree.map(jnp.asarray, site["value"])
            for name, site in trace.items()
            if site["type"] in ("sample", "deterministic")
        }

    graph, _ = trace_graph(read, [*map(np.zeros, shapes.values()), *args])
    reaching = {name: graph.inputs_reaching([name], {}) for name in graph.shapes}
    return {
        name: frozenset(free).difference(n for at, n in enumerate(shapes) if at not in inputs)
        for name, inputs in reaching.items()
    }


def ancestors(parents: Mapping[str, frozenset[str]], names: Iterable[str]) -> frozenset[str]:
    """The free sites that these sites depend on, directly or not."""
    found: set[str] = set()
    pending = list(names)
    while pending:
        fresh = parents.get(pending.pop(), frozenset()) - found
        found |= fresh
        pending += fresh
    return frozenset(found)
