"""A model traced to a log density of one flat, unconstrained vector."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbf._model import sites
from jaxbf._model.graph import Graph, trace_graph
from jaxbf._model.validity import Check, refuse_ill_posed, value_checks

JOINT = ("log_prior", "log_likelihood")
_SCALE = "scale of "
_MAX_DENSITIES = 32
_densities: dict[Hashable, "Density"] = {}

Call = Callable[[Sequence[Any]], sites.Run]
"""From traced arguments to the model, ready to call."""


class Block(NamedTuple):
    """Where a latent site sits in the flat vector, and its shapes there and in the model."""

    name: str
    start: int
    shape: tuple[int, ...]
    constrained_shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def cut(self, position: Any) -> Any:
        return position[self.start : self.stop].reshape(self.shape)


@dataclass(eq=False)
class Density:
    """A model's structure, without its data or its other numbers.

    The graph takes the position, and then arguments that `Cells` holds. Models that trace to the
    same graph share one object, and with it the compiled ``programs``.
    """

    graph: Graph
    blocks: tuple[Block, ...]
    checks: tuple[Check, ...]
    index_limits: tuple[tuple[int, ...], ...]
    factors: tuple[str, ...]
    programs: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def dim(self) -> int:
        return self.blocks[-1].stop if self.blocks else 0

    @functools.cached_property
    def centred(self) -> frozenset[str]:
        """The location-scale sites whose scale depends on other parameters."""
        scales = (name for name in self.graph.shapes if name.startswith(_SCALE))
        return frozenset(
            n.removeprefix(_SCALE) for n in scales if 0 in self.graph.inputs_reaching([n], {})
        )

    def log_joint(self, args: Sequence[Any]) -> Callable[[Any], Any]:
        """The log of prior times likelihood, as a function of the position."""
        # What depends on the data alone is computed here, outside the caller's loops.
        early_fn, late_fn = self.graph.stages(JOINT, [0])
        shared = early_fn(jnp.zeros(self.dim), *args)
        return lambda position: sum(late_fn(*shared, position))

    def coordinate_name(self, index: int) -> str:
        """The site that a coordinate of the flat vector belongs to."""
        return next(block.name for block in self.blocks if index < block.stop)


def find_sites(call: Call, args: Sequence[Any], inspect: Callable[[dict, sites.Run], Any]) -> Any:
    """``inspect(sites, run)`` on an abstract run of the model. It must return no arrays."""
    found = []

    def look(*values: Any) -> None:
        run = call(values)
        found.append(inspect(sites.discover(run), run))

    jax.eval_shape(look, *args)
    return found[0]


def trace_density(
    call: Call, args: Sequence[np.ndarray], switchable: Collection[str]
) -> tuple[Density, list[np.ndarray], dict[int, bool]]:
    """Trace a model.

    Parameters
    ----------
    switchable
        Sites to fix, or not, by a traced flag, where that is possible.

    Returns
    -------
    density
    arguments
        What the density takes after the position: ``args``, a flag and a value for each switch,
        and the model's constants.
    flags
        The position among them of each flag, and its value.
    """
    blocks = find_sites(call, args, lambda found, run: _lay_out(found, run, switchable))
    given = call(args).fixed
    switched = [block for block in blocks if block.name in switchable]
    extra = []
    for block in switched:
        value = np.asarray(given.get(block.name, 0.0))
        extra += [np.array(block.name in given), np.broadcast_to(value, block.constrained_shape)]
    checks: list[Check] = []
    factors: list[str] = []

    def evaluate(position: Any, *values: Any) -> dict[str, Any]:
        run = call(values[: len(args)])
        switches = {
            block.name: sites.Switch(*values[len(args) + 2 * index :][:2])
            for index, block in enumerate(switched)
        }
        fixed = {name: value for name, value in run.fixed.items() if name not in switches}
        results, checks[:], factors[:] = _evaluate(
            run._replace(fixed=fixed), switches, blocks, position
        )
        return results

    dim = blocks[-1].stop if blocks else 0
    graph, constants = trace_graph(evaluate, [np.zeros(dim), *args, *extra])
    limits = tuple(graph.add_index_checks())
    density = Density(graph, blocks, tuple(checks), limits, tuple(factors))
    key = (
        graph.fingerprint,
        jax.tree.structure(graph.shapes),
        blocks,
        density.checks,
        density.factors,
    )
    density = _densities[key] = _densities.pop(key, density)
    if len(_densities) > _MAX_DENSITIES:
        del _densities[next(iter(_densities))]
    flags = {len(args) + 2 * index: block.name in given for index, block in enumerate(switched)}
    return density, [*args, *extra, *constants], flags


def _lay_out(
    found: Mapping[str, sites.Site], run: sites.Run, switchable: Collection[str]
) -> tuple[Block, ...]:
    refuse_ill_posed(found, run.fixed)
    blocks: list[Block] = []
    for name, site in found.items():
        if site["free"] or name in switchable:
            shape = jnp.shape(site["value"])
            start = blocks[-1].stop if blocks else 0
            blocks.append(Block(name, start, sites.transform_of(site).inverse_shape(shape), shape))
    return tuple(blocks)


def _evaluate(
    run: sites.Run,
    switches: Mapping[str, sites.Switch],
    blocks: Sequence[Block],
    position: Any,
) -> tuple[dict[str, Any], list[Check], list[str]]:
    coordinates = {block.name: block.cut(position) for block in blocks}

    def latent_fn(site: sites.Site) -> Any:
        return sites.constrain(site, coordinates[site["name"]], switches.get(site["name"]))

    trace = sites.run_model(run, latent_fn)
    latents = [trace[block.name] for block in blocks]
    observed = [s for s in trace.values() if s["type"] == "sample" and s["is_observed"]]
    log_priors = [
        sites.log_prior_of(site, coordinates[site["name"]], switches.get(site["name"]))
        for site in latents
    ]
    log_likelihoods = [sites.log_likelihood_of(site) for site in observed]
    ranges = [
        sites.typical_range(site, block.shape) for site, block in zip(latents, blocks, strict=True)
    ]

    checks, verdicts = [], []
    for site, total in zip([*latents, *observed], [*log_priors, *log_likelihoods], strict=True):
        message = (
            "its log density is {value} at every parameter value tried. Look for missing values "
            "among the inputs, and for data that the model makes impossible."
        )
        finite = (Check(site["name"], message, (), is_symptom=True), total, jnp.isfinite(total))
        for check, value, valid in [*value_checks(site), finite]:
            if site["name"] in switches:
                valid |= switches[site["name"]].on
            checks.append(check)
            verdicts.append((jnp.broadcast_to(value, valid.shape), valid))

    results = {
        "log_prior": sum(log_priors, jnp.zeros(())),
        "log_likelihood": sum(log_likelihoods, jnp.zeros(())),
        "centre": _join([centre for centre, _ in ranges]),
        "spread": _join([spread for _, spread in ranges]),
        "checked": [value for value, _ in verdicts],
        "valid": [valid for _, valid in verdicts],
        "data": [
            _join(column) for column in zip(([], []), *map(sites.data_of, observed), strict=True)
        ],
        "values": {
            name: jax.tree.map(jnp.asarray, site["value"])
            for name, site in trace.items()
            if name in coordinates or site["type"] == "deterministic"
        },
    }
    for site in latents:
        if site["name"] not in run.non_centred and (scale := sites.scale_of(site)) is not None:
            results[_SCALE + site["name"]] = jnp.asarray(scale)
    return results, checks, [site["name"] for site in observed if sites.is_factor(site)]


def trace_inverse(
    call: Call, args: Sequence[np.ndarray], blocks: Sequence[Block]
) -> tuple[Density, list[np.ndarray]]:
    """Trace the map from the latent sites' values, flattened and joined, to the position."""
    sizes = [math.prod(block.constrained_shape) for block in blocks]

    def invert(joined: Any, *values: Any) -> dict[str, Any]:
        pieces = zip(blocks, jnp.split(joined, np.cumsum(sizes)[:-1]), strict=True)
        given = {block.name: piece.reshape(block.constrained_shape) for block, piece in pieces}
        trace = sites.run_model(call(values), lambda site: given[site["name"]])
        return {"position": _join([sites.transform_of(trace[n]).inv(v) for n, v in given.items()])}

    graph, constants = trace_graph(invert, [np.zeros(sum(sizes)), *args])
    return Density(graph, tuple(blocks), (), (), ()), [*args, *constants]


def _join(arrays: Sequence[Any]) -> Any:
    return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(jnp.asarray(array)) for array in arrays)])
