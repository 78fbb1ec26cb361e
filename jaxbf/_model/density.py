"""A model traced to a log density of one flat, unconstrained vector."""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxbf._model import gradients, handling, sites
from jaxbf._model.discrete import find_choices
from jaxbf._model.distributions import Flat, key_from
from jaxbf._model.domains import may_narrow
from jaxbf._model.graph import Graph, trace_graph
from jaxbf._model.propriety import is_doubtful
from jaxbf._model.readout import DATA, SCALE, Block, Reader
from jaxbf._model.rounding import safe_range
from jaxbf._model.validity import Check, refuse_ill_posed, refuse_unaccounted
from jaxbf.core._namespace import namespace

JOINT = ("log_prior", "log_likelihood")
_MAX_DENSITIES = 48
_densities: dict[Hashable, "Density"] = {}

Call = Callable[[Sequence[Any]], handling.Run]
"""From traced arguments to the model, ready to call."""


@dataclass(eq=False)
class Density:
    """A model's structure, without its data or its other numbers.

    The graph takes the position, and then arguments that `Cells` holds. Models that trace to the
    same graph share one object, and with it the compiled ``programs``. It ``is_plain`` if
    it has only `sites.is_plain` sites, and sums nothing out. It ``may_narrow`` if a site has a
    transform that might not take all of its base.
    """

    graph: Graph
    blocks: tuple[Block, ...]
    checks: tuple[Check, ...]
    index_limits: tuple[tuple[int, ...], ...]
    unit_sites: tuple[str, ...]
    sums_out: bool = False
    is_plain: bool = False
    may_narrow: bool = False
    programs: dict[Hashable, Any] = field(default_factory=dict)

    @property
    def dim(self) -> int:
        return self.blocks[-1].stop if self.blocks else 0

    @property
    def has_prior(self) -> bool:
        """Whether the log prior is a normalised density, which it is unless a site is flat."""
        return all(block.has_prior for block in self.blocks)

    @functools.cached_property
    def centred(self) -> frozenset[str]:
        """The location-scale sites whose scale depends on other parameters."""
        scales = (name for name in self.graph.shapes if name.startswith(SCALE))
        return frozenset(
            n.removeprefix(SCALE) for n in scales if 0 in self.graph.inputs_reaching([n], {})
        )

    @property
    def has_quadrature(self) -> bool:
        """Whether a site's density comes from quadrature. Where that is off, it is "clamped"."""
        return bool(self.graph.shapes.get("integrated"))

    @functools.cached_property
    def observed(self) -> tuple[str, ...]:
        """The graph's results that hold data: those that do not move with the parameters."""
        names = (name for name in self.graph.shapes if name.startswith(DATA))
        return tuple(name for name in names if 0 not in self.graph.inputs_reaching([name], {}))

    @functools.cached_property
    def factors(self) -> tuple[str, ...]:
        """The sites that count as likelihood without holding data that can be seen."""
        moving = [n for n in self.graph.shapes if n.startswith(DATA) and n not in self.observed]
        return (*self.unit_sites, *(name.removeprefix(DATA) for name in moving))

    def beyond_range(self, draws: Any) -> Any:
        """For each block, how many (..., dim) draws lie outside its safe range."""
        xp, flat = namespace(draws), draws.reshape(-1, self.dim)
        return xp.asarray(
            [
                xp.sum(xp.any((own < low) | (own > high), axis=1)) if high < np.inf else 0
                for block in self.blocks
                for own, (low, high) in [(flat[:, block.start : block.stop], block.safe_range)]
            ]
        )

    @functools.cached_property
    def lapack_ndim(self) -> int:
        """`Graph.lapack_ndim` of the log joint, or of every result if the graph has none."""
        names = JOINT if JOINT[0] in self.graph.shapes else self.graph.shapes
        return self.graph.lapack_ndim(names, after=range(len(self.graph.inputs)))

    @functools.cached_property
    def primitives(self) -> set[str]:
        """The names of the operations between the position and the log joint."""
        return self.graph.primitives(JOINT, after=[0])

    @property
    def has_open_loop(self) -> bool:
        """Whether the parameters decide how long an evaluation takes, as in an ODE solver."""
        return bool(self.primitives & {"while", *gradients.CALLBACKS})

    @functools.cached_property
    def _gradient_rule(self) -> Callable[..., Any]:
        if not (self.dim and self.primitives & gradients.AWKWARD):
            return gradients.as_it_is
        if self.graph.has_callback(JOINT, after=[0]):
            return gradients.by_differences
        shapes = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in self.graph.inputs]
        return gradients.choose_rule(lambda *x: sum(self.graph.function(*JOINT)(*x)), shapes)

    @functools.cached_property
    def has_steps(self) -> bool:
        """Whether the model compares or rounds a parameter, so that the density can jump."""
        return self.graph.has_steps(["arguments"], after=[0])

    @property
    def is_rough(self) -> bool:
        """Whether gradients may not show the density: it can jump, or JAX has none for it."""
        return self.has_steps or self._gradient_rule is gradients.by_differences

    def log_joint(self, args: Sequence[Any]) -> Callable[[Any], Any]:
        """The log of prior times likelihood, as a function of the position."""
        return self.function(args, *JOINT)

    def function(self, args: Sequence[Any], *names: str) -> Callable[[Any], Any]:
        """The sum of some of the graph's results, as a function of the position."""
        return self.staged(args, names, sum, self._gradient_rule)

    def without_priors(self, args: Sequence[Any]) -> Callable[..., Any]:
        """The log joint as a function of the position, and of a mask of sites with a flat prior."""

        def total_fn(terms: Sequence[Any], is_flat: Any) -> Any:
            log_prior, log_likelihood, *own = terms
            # Where discrete sites are summed out, the prior is not a sum over the others.
            kept = 0 if self.sums_out else jnp.sum(jnp.where(is_flat, 0, jnp.stack(own)))
            return log_likelihood + jnp.where(jnp.any(is_flat), kept, log_prior)

        return self.staged(args, (*JOINT, "site_priors"), total_fn, self._gradient_rule)

    def staged(
        self,
        args: Sequence[Any],
        names: Sequence[str],
        combine_fn: Callable[..., Any],
        gradient_rule: Callable[..., Any] = gradients.as_it_is,
    ) -> Callable[..., Any]:
        """``combine_fn(results, *extra)`` as a function of the position and of ``extra``.

        What depends on the data alone is computed here, outside the caller's loops.
        """
        early_fn, late_fn = self.graph.stages(names, [0])
        shared = early_fn(jnp.zeros(self.dim), *args)

        def total_fn(position: Any, shared: Any, *extra: Any) -> Any:
            return combine_fn(late_fn(*shared, position), *extra)

        own_fn = gradient_rule(total_fn)
        return lambda position, *extra: own_fn(position, shared, *extra)

    def coordinate_name(self, index: int) -> str:
        """The site that a coordinate of the flat vector belongs to."""
        return next(block.name for block in self.blocks if index < block.stop)


def remember(density: Density) -> Density:
    """An earlier density of the same structure, with its compiled programs, or else this one."""
    graph = density.graph
    parts = density.blocks, density.checks, density.unit_sites, density.is_plain, density.may_narrow
    key = graph.fingerprint, jax.tree.structure(graph.shapes), *parts
    density = _densities[key] = _densities.pop(key, density)
    if len(_densities) > _MAX_DENSITIES:
        del _densities[next(iter(_densities))]
    return density


def trace_reader(
    read_fn: Callable[..., dict[str, Any]], size: int, args: Sequence[np.ndarray]
) -> tuple[Density, list[np.ndarray]]:
    """Any function of a vector and a model's arguments, in the form that the engine runs."""
    graph, constants = trace_graph(read_fn, [np.zeros(size), *args])
    return remember(Density(graph, (), (), (), ())), [*args, *constants]


def find_sites(
    call: Call, args: Sequence[Any], inspect: Callable[[dict, handling.Run], Any]
) -> Any:
    """``inspect(sites, run)`` on an abstract run of the model. It must return no arrays."""
    found = []

    def look(*values: Any) -> None:
        run = call(values)
        found.append(inspect(handling.discover(run), run))

    jax.eval_shape(look, *args)
    return found[0]


def trace_density(
    call: Call, args: Sequence[np.ndarray], switchable: Collection[str]
) -> tuple[Density, list[np.ndarray], dict[str, int]]:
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
        The position among them of each switch's flag.
    """

    def describe(found: dict[str, sites.Site], run: handling.Run) -> tuple:
        samples = [site for site in found.values() if site["type"] == "sample"]
        narrows = any(may_narrow(fn) for site in samples for fn in sites.layers(site["fn"]))
        is_plain = all(map(sites.is_plain, samples))
        return _lay_out(found, run, switchable), find_choices(found), is_plain, narrows

    blocks, choices, is_plain, narrows = find_sites(call, args, describe)
    switched = [block for block in blocks if block.name in switchable]
    extra = [x for block in switched for x in switch_arguments(block, call(args).fixed)]
    reader = Reader(blocks, choices)

    def evaluate(position: Any, *values: Any) -> dict[str, Any]:
        run = call(values[: len(args)])
        switches = {
            block.name: sites.Switch(*values[len(args) + 2 * index :][:2])
            for index, block in enumerate(switched)
        }
        fixed = {name: value for name, value in run.fixed.items() if name not in switches}
        # A deterministic site may use a key, and then has a new one at each draw.
        run = run._replace(fixed=fixed, key_fn=lambda: key_from(position))
        return reader.read(run, switches, position)

    dim = blocks[-1].stop if blocks else 0
    graph, constants = trace_graph(evaluate, [np.zeros(dim), *args, *extra])
    refuse_unaccounted(graph.marks(JOINT))
    limits = tuple(graph.add_index_checks())
    density = Density(
        graph,
        blocks,
        tuple(reader.checks),
        limits,
        tuple(reader.factors),
        bool(choices),
        is_plain and not choices,
        narrows,
    )
    density = remember(density)
    flags = {block.name: len(args) + 2 * index for index, block in enumerate(switched)}
    return density, [*args, *extra, *constants], flags


def switch_arguments(block: Block, fixed: Mapping[str, Any]) -> list[np.ndarray]:
    """The flag and the value that fix a switchable site, or leave it free."""
    value = np.asarray(fixed.get(block.name, 0.0))
    return [np.array(block.name in fixed), np.broadcast_to(value, block.constrained_shape)]


def _lay_out(
    found: Mapping[str, sites.Site], run: handling.Run, switchable: Collection[str]
) -> tuple[Block, ...]:
    refuse_ill_posed(found, run)
    blocks: list[Block] = []
    for name, site in found.items():
        if (site["free"] and not site["fn"].support.is_discrete) or name in switchable:
            shape = jnp.shape(site["value"])
            start = blocks[-1].stop if blocks else 0
            blocks.append(
                Block(
                    name,
                    start,
                    sites.transform_of(site).inverse_shape(shape),
                    shape,
                    not (isinstance(site["fn"], Flat) or sites.is_flat(site)),
                    is_doubtful(site) and not sites.is_flat(site),
                    safe_range(site),
                )
            )
    return tuple(blocks)


def trace_at_values(
    call: Call, args: Sequence[np.ndarray], blocks: Sequence[Block], read_fn: Callable[[dict], dict]
) -> tuple[Density, list[np.ndarray]]:
    """Trace ``read_fn(sites)`` as a function of the latent sites' values, flattened and joined."""
    sizes = [math.prod(block.constrained_shape) for block in blocks]

    def read(joined: Any, *values: Any) -> dict[str, Any]:
        pieces = zip(blocks, jnp.split(joined, np.cumsum(sizes)[:-1]), strict=True)
        given = {block.name: piece.reshape(block.constrained_shape) for block, piece in pieces}

        def latent_fn(site: sites.Site) -> Any:
            return given[site["name"]] if site["name"] in given else sites.lowest_value(site)

        return read_fn(handling.run_model(call(values), latent_fn))

    return trace_reader(read, sum(sizes), args)
