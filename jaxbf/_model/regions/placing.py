"""Run a model with some of its sites placed inside a region, from unconstrained parameters.

Those sites' priors, with the Jacobian, are then factors of a prior that has to be renormalised.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers

from jaxbf._model import handling, sites
from jaxbf._model.distributions import OUTSIDE, Flat, RegionTerm
from jaxbf._model.graph import Graph
from jaxbf._model.regions.charts import Chart
from jaxbf._model.regions.conditions import Node, evaluate
from jaxbf._model.regions.elimination import Case, Step
from jaxbf._model.sites import Site

REGION, MARGINS = "(condition)", "(support)"
_CASE, _FREE = "(case)", " (unconstrained)"
# Each case has a unit interval of one more parameter, and a normal density so wide within that.
_CASE_SPREAD = 0.07


def is_auxiliary(name: str) -> bool:
    """Whether a site is one of the parameters from which a region's sites are placed."""
    return name == _CASE or name.endswith(_FREE)


def site_behind(name: str) -> str:
    """The model's own site that a parameter gives its value to."""
    return name.removesuffix(_FREE)


def inspect_sites(
    run: handling.Run, charts: Mapping[str, Chart], names: Sequence[str], entries: Any
) -> dict[str, Any]:
    """The flat ``values`` of some sites, and the ``ranges`` of the entries, at these entries."""
    pieces = _by_site(charts, entries)

    def latent_fn(site: Site) -> Any:
        if (name := site["name"]) in charts:
            return charts[name].place(site, pieces[name])[0]
        return handling.typical_value(site)

    with numpyro.validation_enabled(False):
        trace = handlers.block(handling.run_model)(run._replace(dropped=frozenset()), latent_fn)
    values = {name: jnp.ravel(jnp.asarray(trace[name]["value"], float)) for name in names}
    values[MARGINS] = jnp.concatenate([own.margins(trace[name]) for name, own in charts.items()])
    ranges = zip(*(own.typical_range(trace[name]) for name, own in charts.items()), strict=True)
    return {"values": values, "ranges": [jnp.concatenate(own) for own in ranges]}


def _by_site(charts: Mapping[str, Chart], entries: Any) -> dict[str, Any]:
    stops = np.cumsum([chart.size for chart in charts.values()])
    return dict(zip(charts, jnp.split(entries, stops[:-1]), strict=True))


def between(free: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """Values between bounds, of which either may be ``None``, and their log Jacobians."""
    if low is None or high is None:
        return (high - jnp.exp(free) if low is None else low + jnp.exp(free)), free
    width = jnp.maximum(high - low, 1e-300)
    log_slope = jax.nn.log_sigmoid(free) + jax.nn.log_sigmoid(-free)
    return low + width * jax.nn.sigmoid(free), jnp.log(width) + log_slope


class _Placed(NamedTuple):
    """(entry,) values and log Jacobians, how far they are from the region, and two checks."""

    entries: Any
    log_jacobians: Any
    violation: Any
    is_possible: Any
    has_signs: Any


class Region(NamedTuple):
    """How to place the entries of some sites, in each of some disjoint cases.

    Attributes
    ----------
    names
        The sites that the condition reads.
    signs
        Those that the scalar inputs in it were taken to have.
    walls
        The statements that would have made too many cases.
    """

    charts: dict[str, Chart]
    names: tuple[str, ...]
    signs: dict[str, float]
    cases: tuple[Case, ...]
    walls: tuple[Node, ...]

    @property
    def has_walls(self) -> bool:
        """Whether some values are left to be outside the region."""
        steps = [step for case in self.cases for step in case.steps]
        return any([self.walls, *(c.walls for c in self.cases), *(s.may_close for s in steps)])

    @property
    def can_split(self) -> bool:
        """Whether there are several cases, and none of them can be empty."""
        return len(self.cases) > 1 and not (self.has_walls or any(c.provisos for c in self.cases))

    def only(self, case: int | None) -> "Region":
        """One of its cases, or with ``None`` all."""
        return self if case is None else self._replace(cases=(self.cases[case],))

    @property
    def box(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = (np.concatenate([x[at] for x in self.charts.values()]) for at in (2, 3))
        return low, high

    def place(self, run: handling.Run, inputs: Mapping[str, Any]) -> dict[str, Callable]:
        """Sample the free parameters. Returns what gives each site of the model its value."""
        start = _interior_points(*self.box)[0]
        read_fn = functools.partial(inspect_sites, run, self.charts, self.names)
        closed, shapes = jax.make_jaxpr(read_fn, return_shape=True)(start)
        graph = Graph(closed, shapes)
        (ranges,) = graph.function("ranges")(start, *closed.consts)

        def leaf_fn(entries: Any) -> Callable[[Node], Any]:
            (values,) = graph.function("values")(entries, *closed.consts)

            def look_up(leaf: Node) -> Any:
                name, at = leaf.parts[0], leaf.parts[-1]
                if leaf.kind == "entry":
                    return entries[at]
                return (values[name] if name in values else jnp.ravel(jnp.array(inputs[name])))[at]

            return look_up

        number: Any = 0
        log_weight: Any = 0.0
        count = len(self.cases)
        if count > 1:
            place = numpyro.sample(_CASE, Flat(np.array(count / 2), count / 3))
            number = jnp.clip(jnp.floor(place), 0, count - 1).astype(int)
            log_weight = dist.Normal(number + 0.5, _CASE_SPREAD).log_prob(place)

        def choose(options: Sequence[Any]) -> Any:
            return jax.tree.map(lambda *x: jnp.stack(x)[number] if x[1:] else x[0], *options)

        free = self._sample_free(*choose([self._ranges(case, *ranges) for case in self.cases]))
        options = [self._place_case(case, free, leaf_fn) for case in self.cases]
        placed = choose(options)
        violation = placed.violation + _violation(self.walls, leaf_fn(placed.entries))
        # Outside, the density is as good as zero, and its slope leads the search to the region.
        log_weight += jnp.where(violation > 0, OUTSIDE * (1 + violation), 0)
        is_possible = jnp.any(jnp.stack([own.is_possible for own in options]))
        numpyro.sample(
            REGION,
            RegionTerm(log_weight),
            obs=np.zeros(()),
            infer={"region": (is_possible, jnp.all(jnp.stack([x.has_signs for x in options])))},
        )
        entries, log_jacobians = (_by_site(self.charts, own) for own in placed[:2])
        return {
            name: functools.partial(_observe, chart, entries[name], log_jacobians[name].sum())
            for name, chart in self.charts.items()
        }

    def _ranges(self, case: Case, centre: Any, spread: Any) -> tuple[Any, Any]:
        is_real, num_sides = np.isinf(np.array(self.box)).all(axis=0), np.zeros(len(centre), int)
        for step in case.steps:
            num_sides[step.entry] = step.num_sides
        centre = jnp.where((num_sides == 1) & is_real, jnp.log(spread), centre)
        return jnp.where(num_sides == 2, 0, centre), jnp.where(num_sides > 0, 1.5, spread)

    def _sample_free(self, centre: Any, spread: Any) -> Any:
        """An unconstrained value for each entry, which is 0 for one that an equality pins."""
        is_free, is_bounded = (
            np.ones(len(centre), bool),
            np.logical_or(*np.isfinite(np.array(self.box))),
        )
        for step in (step for case in self.cases for step in case.steps):
            is_free[step.entry], is_bounded[step.entry] = not step.is_pinned, True
        free, start = jnp.zeros(len(centre)), 0
        for name, chart in self.charts.items():
            own, start = start + np.flatnonzero(is_free[start:][: chart.size]), start + chart.size
            if len(own):
                fn = Flat(centre[own], spread[own], bool(is_bounded[own].any()))
                value = numpyro.sample(name + _FREE, fn, infer={"places": name})
                free = value if len(own) == len(free) else free.at[own].set(value)
        return free

    def _place_case(self, case: Case, free: Any, leaf_fn: Callable) -> _Placed:
        (low, high), stepped = self.box, np.array([step.entry for step in case.steps], int)
        first, second = _interior_points(low, high)
        is_stepped = np.isin(np.arange(len(low)), stepped)
        entries, log_jacobians = jnp.where(is_stepped, first, free), jnp.zeros(len(low))
        for sides in ((True, False), (False, True), (True, True)):
            own = np.flatnonzero(
                np.all(sides == np.isfinite(np.array([low, high])).T, axis=1) & ~is_stepped
            )
            if len(own):
                ends = (x[own] if has else None for x, has in zip((low, high), sides, strict=True))
                values, log_slopes = between(free[own], *ends)
                entries = entries.at[own].set(values)
                log_jacobians = log_jacobians.at[own].set(log_slopes)
        violation, has_signs = jnp.zeros(()), jnp.array(True)
        for step in case.steps:
            at = step.entry
            roots, slopes = _solve(step, entries, first[at], second[at], leaf_fn)
            if step.is_pinned:
                value, log_slope = roots[0], -jnp.log(jnp.abs(slopes[0]))
            else:
                ends_of = {
                    sign: [x for x, b in zip(roots, step.bounds, strict=True) if b.sign == sign]
                    for sign in (1, -1)
                }
                lower: Any = functools.reduce(jnp.maximum, ends_of[1]) if ends_of[1] else None
                upper = functools.reduce(jnp.minimum, ends_of[-1]) if ends_of[-1] else None
                value, log_slope = between(free[at], lower, upper)
                violation += jnp.maximum(lower - upper, 0) if step.may_close else 0
                for slope, bound in zip(slopes, step.bounds, strict=True):
                    if bound.slope is None:
                        # Were the sign ever another, the density would be NaN, and not wrong.
                        log_slope += 0 * jnp.sqrt(slope * bound.sign)
                        has_signs &= slope * bound.sign > 0
            entries, log_jacobians = entries.at[at].set(value), log_jacobians.at[at].set(log_slope)
        if case.shifts is not None:
            # The mean of ordered values depends far less on their gaps than the least of them does.
            own, moves = case.shifts
            gaps = free[own[~is_stepped[own]]] - np.linalg.pinv(moves) @ entries[own]
            entries = entries.at[own].add(moves @ gaps)
        unmet = _violation(_positive(case.provisos), leaf_fn(jnp.asarray(first)))
        violation += unmet + _violation(_positive(case.walls), leaf_fn(entries))
        has_signs &= ~jnp.isnan(entries).any()
        return _Placed(entries, log_jacobians, violation, unmet == 0, has_signs)


def _interior_points(low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two values of each entry within its own bounds."""
    edge = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high, 0))
    unit = np.where(np.isfinite(high - low), (high - low) / 4, np.where(high < np.inf, -1, 1))
    # Next to 0 rounding costs nothing, and at unlike values no divisor vanishes.
    near = np.where(np.isinf(low) & np.isinf(high), 1e-30, 1) * (1 + np.sin(range(len(low))) / 3)
    return edge + near * unit, edge + 2 * unit


def _solve(step: Step, entries: Any, first: float, second: float, leaf_fn: Callable) -> tuple:
    """The values of an entry, now at ``first``, at which its bounds are 0; and their slopes."""

    def margins(at: Any) -> list[Any]:
        look_up, memo = leaf_fn(at), dict[Node, Any]()
        return [evaluate(bound.margin, look_up, jnp, memo) for bound in step.bounds]

    here, slopes = margins(entries), [bound.slope for bound in step.bounds]
    if None in slopes:
        there = margins(entries.at[step.entry].set(second))
        slopes = [(b - a) / (second - first) for a, b in zip(here, there, strict=True)]
    return [first - x / slope for x, slope in zip(here, slopes, strict=True)], slopes


def _positive(trees: Sequence[Node]) -> list[Node]:
    return [Node("positive", (tree,)) for tree in trees]


def _violation(statements: Sequence[Node], look_up: Callable[[Node], Any]) -> Any:
    return sum((evaluate(own, look_up, jnp, {}) for own in statements), jnp.zeros(()))


def _observe(chart: Chart, entries: Any, log_jacobian: Any, site: Site) -> Any:
    value, log_prior = chart.place(site, entries)
    scale = None if chart.kind == "coordinates" else sites.scale_of(site)
    site["fn"] = RegionTerm(log_prior + log_jacobian, sites.prior_of(site), jnp.shape(value))
    site.update(is_observed=True, cond_indep_stack=[], infer=site["infer"] | {"placed": scale})
    return value
