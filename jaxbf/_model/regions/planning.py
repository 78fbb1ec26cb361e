"""From conditions and a model's structure to the `Region` in which they hold."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

from jaxbf._errors import ModelError, suggest
from jaxbf._model import sites
from jaxbf._model.expressions import Expression
from jaxbf._model.graph import trace_graph
from jaxbf._model.handling import Run
from jaxbf._model.inputs import is_number
from jaxbf._model.regions.charts import Chart, chart_of
from jaxbf._model.regions.conditions import (
    Node,
    evaluate,
    names_in,
    node,
    number,
    read_statements,
    split_cases,
)
from jaxbf._model.regions.elimination import Probes, UnsolvableError, eliminate
from jaxbf._model.regions.placing import MARGINS, Region, inspect_sites
from jaxbf._model.sites import Site
from jaxbf._model.validity import prior_objection

MAX_ENTRIES = 1000
_PROBE_SCALES = np.repeat([0.03, 0.3, 1, 1, 3, 30, 1e3, 1e5], 4)
_MAX_VINE_ROOTS = 25


class SiteInfo(NamedTuple):
    """What a condition needs to know of a site.

    It has a ``chart`` if it is a free parameter, and an ``objection`` if it cannot be tested.
    """

    shape: tuple[int, ...]
    chart: Chart | None
    is_derived: bool
    objection: str | None


def _describe_sites(found: Mapping[str, Site], run: Run, unit: str | None) -> dict[str, SiteInfo]:
    """The parameters and the deterministic sites. Of improper ones, ``unit`` can be tested."""
    samples = [site for site in found.values() if site["type"] == "sample"]
    sums_out = any(site["free"] and site["fn"].support.is_discrete for site in samples)

    def describe(name: str, site: Site) -> SiteInfo:
        chart, objection, is_derived = None, None, site["type"] == "deterministic"
        if is_derived and not isinstance(site["value"], jax.Array | np.ndarray | float | int):
            return SiteInfo(
                (), None, True, "is not a number or an array. Name a parameter instead."
            )
        if is_derived and sums_out:
            objection = (
                "is deterministic, in a model with discrete parameters. Write the condition in "
                "terms of the parameters that it is computed from."
            )
        elif site["type"] == "sample" and site["is_observed"]:
            objection = "is observed. Name a parameter."
        elif site["free"]:
            if site["fn"].support.is_discrete:
                objection = "is discrete. Fix it to each value in turn, and use jaxbf.compare."
            elif "_control_flow_done" in site:
                objection = "is sampled inside scan. Sample it before the loop."
            elif sites.is_flat(site) and name != unit:
                objection = (
                    "has an improper prior. The condition then has no prior probability, so give "
                    "that parameter a proper prior."
                )
            elif not (objection := prior_objection(site, run)):
                chart = chart_of(site, name in run.non_centred)
        return SiteInfo(jnp.shape(site["value"]), chart, is_derived, objection)

    return {n: describe(n, s) for n, s in found.items() if s["type"] in ("sample", "deterministic")}


def plan_region(model: Any, conditions: Sequence[Expression]) -> Region | None:
    """The region of a model, which has none as yet, and has an input for every name but a site.

    A statement about fixed sites alone goes with their priors.
    """
    infos = model.read_sites(lambda found, run: _describe_sites(found, run, model.unit))
    text = " & ".join(own.text for own in conditions)
    used = [name for own in conditions for name in names_in(own)]
    names = tuple(dict.fromkeys(name for name in used if name in infos))
    inputs = {name: model.inputs[name] for name in used if name not in infos}
    for name in (name for name, value in inputs.items() if not is_number(value)):
        raise ModelError(f"The input {name!r} in the condition {text!r} must be a number.")
    shapes = {n: infos[n].shape for n in names} | {n: x.shape for n, x in inputs.items()}
    statements = [own for x in conditions for own in read_statements(x, shapes, names)]
    statements = [own for own in statements if not _names_only_fixed_sites(own, names, model.fixed)]
    if not statements:
        return None
    charts = _involved(model, infos, names, text)
    if not charts:
        hint = suggest(next(iter(inputs), ""), [n for n, own in infos.items() if own.chart])
        raise ModelError(f"The condition {text!r} names no free parameter of the model. {hint}")
    if model.unit and model.unit not in model.fixed:
        _require_scale_free(statements, names, model.unit, text)
    positive = [name for name in names if name in charts and np.all(charts[name].low >= 0)]
    cases, walls = split_cases([own for own in statements if own.kind != "zero"], positive)
    equalities = [own.parts[0] for own in statements if own.kind == "zero"]
    signs = {name: sign_of(value) for name, value in inputs.items() if not value.ndim}
    entries = _candidates(charts, statements, all(not infos[n].is_derived for n in names), text)
    found = []
    for own in _with_each_vine_root(charts):
        with contextlib.suppress(UnsolvableError), np.errstate(all="ignore"):
            region = Region(own, names, signs, (), tuple(walls))
            found.append(_solve(model, region, entries, inputs, equalities, cases))
            if not found[-1].has_walls:
                break
    if not found:
        raise ModelError(
            f"The equality in {text!r} cannot be solved: it is linear in none of the parameters "
            "that it depends on. Write it in terms of the sampled parameters themselves, or test a "
            "narrow interval."
        )
    if not found[-1].cases:
        raise ModelError(
            f"No values of the parameters meet the condition {text!r}, within the supports of "
            "their priors. Check the direction of each comparison."
        )
    return found[0] if found[-1].has_walls else found[-1]


def _names_only_fixed_sites(
    statement: Node, names: Collection[str], fixed: Collection[str]
) -> bool:
    named = {own.parts[0] for own in statement.walk() if own.kind == "name"}.intersection(names)
    return bool(named) and named <= set(fixed)


def sign_of(value: Any) -> float:
    """Of a scalar input. One that has no value yet is taken to be positive."""
    return -1.0 if is_number(value) and np.all(value < 0) else 1.0


def _involved(
    model: Any, infos: Mapping[str, SiteInfo], names: Sequence[str], text: str
) -> dict[str, Chart]:
    """The charts of the free sites that the condition depends on, in the model's order."""
    found, pending, parents = set[str](), list(names), dict[str, frozenset[str]]()
    while pending:
        own = infos[name := pending.pop()]
        if own.objection:
            raise ModelError(f"The condition {text!r} depends on {name!r}, which {own.objection}")
        found.add(name)
        if own.is_derived or (own.chart and own.chart.kind in ("moving", "coordinates")):
            parents = parents or model.parents()
            pending += [other for other in parents[name] - found if other in infos]
    return {name: own.chart for name, own in infos.items() if name in found and own.chart}


def _require_scale_free(
    statements: Sequence[Node], names: Collection[str], unit: str, text: str
) -> None:
    """Refuse a condition whose prior probability would depend on an improper scale."""
    rng, drawn = np.random.default_rng(0), dict[tuple, np.ndarray]()

    def leaf_fn(leaf: Node) -> np.ndarray:
        values = drawn.setdefault(leaf.parts, rng.random(8) + 1)
        return values * [[1], [7 if leaf.parts[0] in names else 1]]

    for part in (x for own in statements for x in own.walk() if x.kind in ("positive", "zero")):
        with np.errstate(all="ignore"):
            values = np.broadcast_to(evaluate(part.parts[0], leaf_fn, np, {}), (2, 8))
            if np.ptp(values[1] / values[0]) > 1e-6:
                raise ModelError(
                    f"The condition {text!r} has no prior probability, since the prior of {unit} "
                    f"is improper. State its bounds in units of {unit}, as in 'abs(b_x) < 0.1 * "
                    f"{unit}'."
                )


def _candidates(
    charts: Mapping[str, Chart], statements: Sequence[Node], is_direct: bool, text: str
) -> list[int]:
    """The entries that may bear on the condition."""
    named = {x.parts for own in statements for x in own.walk() if x.kind == "name"}
    is_direct &= all(chart.kind == "values" for chart in charts.values())
    every = ((name, at) for name, chart in charts.items() for at in range(chart.size))
    found = [entry for entry, own in enumerate(every) if own in named or not is_direct]
    if len(found) > MAX_ENTRIES:
        raise ModelError(
            f"The condition {text!r} depends on {len(found):,} parameters, and the limit is "
            f"{MAX_ENTRIES:,}. Write it in terms of single entries of sampled parameters, such as "
            "theta[0], and not of quantities derived from them."
        )
    return found


def _with_each_vine_root(charts: Mapping[str, Chart]) -> Iterator[dict[str, Chart]]:
    """The charts, with each variable of a correlation matrix in first place in turn."""
    options = [
        [chart._replace(vine_root=at) for at in range(int((2 * chart.size) ** 0.5))]
        if chart.kind == "correlations"
        else [chart]
        for chart in charts.values()
    ]
    for choice in itertools.islice(itertools.product(*options), _MAX_VINE_ROOTS):
        yield dict(zip(charts, choice, strict=True))


def _solve(
    model: Any,
    region: Region,
    entries: Sequence[int],
    inputs: Mapping[str, np.ndarray],
    equalities: Sequence[Node],
    cases: Sequence[Sequence[Node]],
) -> Region:
    (low, high), (leaf_fn, num_margins) = region.box, _probe(model, region, entries, inputs)
    probes = Probes(entries, leaf_fn)
    boxes = [node("sub", node("entry", at), number(low[at])) for at in entries if low[at] > -np.inf]
    boxes += [node("sub", number(high[j]), node("entry", j)) for j in entries if high[j] < np.inf]
    # A parameter may be pinned on the edge of its own support.
    boxes = [node("inclusive", box) for box in boxes]
    margins = [node("name", MARGINS, at) for at in range(num_margins)]
    solved = (eliminate(probes, equalities, [*case, *margins], boxes) for case in cases)
    return region._replace(cases=tuple(case for case in solved if case is not None))


def _probe(
    model: Any, region: Region, entries: Sequence[int], inputs: Mapping[str, np.ndarray]
) -> tuple[Callable[[Node], np.ndarray], int]:
    """The ``leaf_fn`` of `Probes`, at points of many scales, and the number of `MARGINS`.

    A grid can vary any input, so each is scaled at random too.
    """
    rng, (low, high), count = np.random.default_rng(0), region.box, len(_PROBE_SCALES)
    noise = rng.standard_normal((3, count, len(low))) * _PROBE_SCALES[:, None]
    mild = np.arcsinh(noise)
    drawn = np.select(
        [np.isfinite(high - low), np.isfinite(low), np.isfinite(high)],
        [low + (high - low) * expit(mild / 3), low + np.exp(mild), high - np.exp(mild)],
        noise,
    )
    points = np.tile(drawn[0], (1 + 2 * len(entries), 1, 1))
    for at, entry in enumerate(entries):
        points[1 + 2 * at : 3 + 2 * at, :, entry] = drawn[1:, :, entry]

    def scaled(value: np.ndarray) -> np.ndarray:
        return value * np.exp(rng.normal(size=(count, *value.shape)) / 3)

    def trace(call: Callable, args: Sequence[np.ndarray]) -> tuple:
        def read(vector: Any, *values: Any) -> dict[str, Any]:
            return inspect_sites(call(values), region.charts, region.names, vector)

        return *trace_graph(read, [drawn[0, 0], *args]), args

    (graph, constants, args), _ = model.traced(trace, purpose="region")
    reaching = graph.inputs_reaching(["values"], {})
    is_varied = [at + 1 in reaching and x.dtype.kind == "f" for at, x in enumerate(args)]
    varied = [
        scaled(np.where(np.isnan(x), 1, x)) if own else x
        for x, own in zip(args, is_varied, strict=True)
    ]
    over_points = jax.vmap(
        lambda vector, own: graph.function("values")(vector, *own, *constants)[0],
        (0, [0 if own else None for own in is_varied]),
    )
    found = jax.tree.map(np.asarray, jax.vmap(over_points, (0, None))(points, varied))
    for name, value in inputs.items():
        found[name] = scaled(np.array([region.signs[name]]) if name in region.signs else value)
        found[name] = found[name].reshape(count, -1)

    def leaf_fn(leaf: Node) -> np.ndarray:
        return (points if leaf.kind == "entry" else found[leaf.parts[0]])[..., leaf.parts[-1]]

    return leaf_fn, found[MARGINS].shape[-1]
