"""The programs that have a density in them: each is that density joined to the core."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbf import core
from jaxbf._engine.devices import batchable, default_device
from jaxbf._model import Density
from jaxbf._model.density import JOINT
from jaxbf._model.distributions import is_inside
from jaxbf.core._blackjax import blackjax
from jaxbf.core._namespace import wrap_key

SEGMENT = 64
"""Draws in one stretch of a chain: the unit of sampling, of storage and of error estimates."""

MAX_RAW_CELLS = 32
# The evaluations in the two stages of a climb under a flat prior.
_FLAT_STEPS = 24, 10


class Starts(NamedTuple):
    """Where climbs begin, and how they go. Each field has the climb as its leading axis.

    Attributes
    ----------
    noise, reach
        A point in the prior's typical range, at most ``reach`` wide; or with 0, the noise itself.
    scale
        The unit of each coordinate. One of 0 is held fixed.
    site
        Unless it is negative, the climb first goes where the data point. That site's prior is made
        flat, and it climbs alone, and then with the others. One past the last site means all.
    """

    noise: Any
    reach: Any
    scale: Any
    site: Any


class Inspection(NamedTuple):
    """A density examined at one point.

    When explained, ``valid`` has an entry for each check, ``first`` the index at which it first
    fails and ``value`` what is there. Otherwise ``valid`` is one flag, which compiles faster.
    ``undefined`` and ``clamped`` have a flag for each site whose prior can have an invalid
    argument, or whose likelihood has a floor. The point is ``suspect`` if an argument of any site
    is NaN, or outside its range by more than rounding.
    """

    position: Any
    log_prior: Any
    log_joint: Any
    valid: Any
    first: Any
    value: Any
    data: Any
    undefined: Any
    suspect: Any
    clamped: Any


def _place(density: Density, args: Sequence[Any], noise: Any, reach: Any) -> Any:
    def settle(_: Any, position: Any) -> Any:
        centre, spread = density.graph.function("centre", "spread")(position, *args)
        position = centre + jnp.minimum(spread, reach) * noise
        return jnp.where(jnp.isfinite(position) & (reach > 0), position, noise)

    # A site's range can depend on its parents, which each pass moves one generation further.
    return jax.lax.fori_loop(0, 3, settle, noise)


def _each(density: Density, fn: Callable[..., Any], rows: tuple, vectorized: bool) -> Any:
    if vectorized:
        return jax.vmap(batchable(density, fn))(*rows)
    if len(rows[0]) > 1:
        return jax.lax.map(lambda row: fn(*row), rows)
    return jax.tree.map(lambda x: x[None], fn(*jax.tree.map(lambda x: x[0], rows)))


def inspect(
    density: Density, args: Sequence[Any], noise: Any, reach: Any, *, explain: bool
) -> Inspection:
    """Place a point by the prior's typical range, and check it."""
    position = _place(density, args, noise, reach)
    names = *JOINT, "checked", "valid", "indices", "undefined", "suspect", "clamped"
    results = density.graph.function(*names, *density.observed)(position, *args)
    log_prior, log_likelihood, checked, valid, indices, *signs = results[: len(names)]
    data = list(results[len(names) :])
    for index, limit in zip(indices, density.index_limits, strict=True):
        checked.append(index)
        valid.append((index >= 0) & (index <= jnp.array(limit, index.dtype)))
    # The padding makes an empty array pass.
    flags = [jnp.append(flag, True) for flag in valid]
    log_joint = log_prior + log_likelihood
    found = Inspection(position, log_prior, log_joint, None, None, None, data, *signs)
    if not explain:
        return found._replace(valid=jnp.all(jnp.concatenate(flags)))
    first = [jnp.argmin(flag) for flag in flags]
    values = [jnp.append(value, 0)[at] for value, at in zip(checked, first, strict=True)]
    return found._replace(
        valid=jnp.stack([jnp.all(flag) for flag in flags]),
        first=jnp.stack(first),
        value=jnp.stack(values, dtype=float),
    )


def screen(
    density: Density,
    args: Sequence[Any],
    position: Any,
    *values: Any,
    columns: tuple[int, ...],
    batch_size: int,
) -> Any:
    """Whether each cell passes the checks on its values. What no cell changes is computed once.

    ``values`` has a row for each cell, for each of the arguments at ``columns``.
    """
    late = [at + 1 for at in columns]
    early_fn, late_fn = density.graph.stages(["valid"], late)
    if density.graph.lapack_ndim(["valid"], after=late):
        late_fn = batchable(density, late_fn)
    shared = early_fn(position, *args)

    def passes(cell: Sequence[Any]) -> Any:
        return jnp.all(jnp.array([jnp.all(flags) for flags in late_fn(*shared, *cell)]))

    return jax.lax.map(passes, values, batch_size=batch_size)


def climb(
    density: Density,
    args: Sequence[Any],
    rows: tuple,
    max_steps: Any,
    *tolerances: Any,
    vectorized: bool,
) -> list[core.Summit]:
    """`core.climb` from rows of `Starts`, to each of the tolerances."""
    height_fn, sites = density.without_priors(args), np.arange(len(density.blocks))
    owners = np.repeat(sites, [block.stop - block.start for block in density.blocks])

    def from_start(noise: Any, reach: Any, scale: Any, site: Any) -> list[core.Summit]:
        def climb_stage(stage: Any, last: core.Summit) -> core.Summit:
            is_flat = ((sites == site) | (site == len(sites))) & (stage < 2)
            start, units = last.position[-1], scale * (is_flat[owners] | (stage > 0))
            ends = core.climb(
                lambda offset: height_fn(start + units * offset, is_flat),
                jnp.zeros_like(start),
                jnp.array([*_FLAT_STEPS, max_steps])[stage],
                jnp.stack(tolerances),
            )
            gradient = ends.gradient / jnp.where(units > 0, units, 1)
            return core.Summit(start + units * ends.position, ends.log_density, gradient)

        # The stages are one loop, so that the density is compiled once.
        starts = jnp.stack([_place(density, args, noise, reach)] * len(tolerances))
        first = core.Summit(starts, starts[:, 0], starts)
        ends = jax.lax.fori_loop(jnp.where(site < 0, 2, 0), 3, climb_stage, first)
        return [core.Summit(*end) for end in zip(*ends, strict=True)]

    return _each(density, from_start, rows, vectorized)


def advance(
    density: Density,
    args: Sequence[Any],
    rows: tuple,
    *shared: Any,
    vectorized: bool,
    **options: Any,
) -> tuple[core.Chain, core.Draws]:
    """`core.advance_chain` for rows of keys and chains, by at most one segment."""
    log_joint = density.log_joint(args)

    def one_chain(key: Any, chain: core.Chain) -> Any:
        return core.advance_chain(
            wrap_key(key), log_joint, chain, *shared, capacity=SEGMENT, **options
        )

    return _each(density, one_chain, rows, vectorized)


def temper(
    density: Density,
    args: Sequence[Any],
    rows: tuple,
    tuning: core.Tuning,
    base: core.Proposal | None,
    *,
    vectorized: bool,
    max_tree_depth: int,
) -> tuple[core.Ladder, core.Sweeps]:
    """`core.sweep_ladder` for rows of keys and ladders, from the prior or from a reference."""
    if base is None:
        path_fns = tuple(density.function(args, name) for name in JOINT)
    else:
        path_fns = core.reference_path(density.log_joint(args), base)
    # On a CPU, rungs with linear algebra go one after another: see `batchable`.
    at_once = vectorized and not (density.lapack_ndim and default_device().platform == "cpu")
    options = {"capacity": SEGMENT, "max_tree_depth": max_tree_depth, "vectorized": at_once}

    def one_chain(key: Any, ladder: core.Ladder) -> Any:
        return core.sweep_ladder(wrap_key(key), *path_fns, ladder, tuning, **options)  # type: ignore

    return _each(density, one_chain, rows, vectorized)


def bridge(
    density: Density, args: Sequence[Any], rows: tuple, *, vectorized: bool, **options: Any
) -> Any:
    """`core.bridge_log_ratios` for rows of keys, proposals and (n, dim) draws."""
    log_joint = batchable(density, density.log_joint(args))

    def one_fold(key: Any, proposal: core.Proposal, draws: Any) -> Any:
        return core.bridge_log_ratios(wrap_key(key), log_joint, proposal, draws, **options)

    return _each(density, one_fold, rows, vectorized)


def log_joint(
    density: Density, args: Sequence[Any], rows: tuple, *, batch_size: int, is_checked: bool = True
) -> tuple[Any, dict[str, Any], Any]:
    """At rows of points, the log of prior times likelihood, `Inspection.clamped`, and the prior."""

    def combine(terms: Sequence[Any]) -> Any:
        log_prior, log_likelihood, *flags = terms
        clamped = dict(zip(sorted(density.graph.shapes["clamped"]), flags, strict=True))
        return log_prior + log_likelihood, clamped if is_checked else {}, log_prior

    at_point = density.staged(args, (*JOINT, "clamped"), combine)
    return jax.lax.map(batchable(density, at_point), rows[0], batch_size=batch_size)


def gradients(density: Density, args: Sequence[Any], rows: tuple) -> Any:
    """The log joint and its gradient at rows of points."""
    return jax.lax.map(jax.value_and_grad(density.log_joint(args)), rows[0])


def weigh(
    density: Density,
    args: Sequence[Any],
    segments: Any,
    log_mixture: Any,
    count: Any,
    *,
    columns: tuple[int, ...],
    batch_size: int,
    names: tuple[str, ...],
) -> tuple[core.SegmentWeights, Any, Any]:
    """Sum some results for many cells at the same draws. What no cell changes is computed once.

    The arguments at ``columns`` have a row for each cell, and the first ``count`` are evaluated,
    ``batch_size`` at a time. Returns the weights (cell, segment), whether each was finite
    throughout, and the log densities (cell, segment, draw) of the first few cells.
    """
    early_fn, late_fn = density.graph.stages(names, [at + 1 for at in columns])
    early_fn = batchable(density, early_fn)
    if density.graph.lapack_ndim(names, after=[at + 1 for at in columns]):
        late_fn = batchable(density, late_fn)
    first = [arg[0] if at in columns else arg for at, arg in enumerate(args)]
    num_cells, group = len(args[columns[0]]), batch_size

    def at_segment(segment: tuple[Any, Any]) -> Any:
        shared = jax.vmap(lambda position: early_fn(position, *first))(segment[0])

        def at_cell(*cell: Any) -> Any:
            return sum(jax.vmap(lambda values: late_fn(*values, *cell), axis_size=SEGMENT)(shared))

        def add_group(index: Any, results: Any) -> Any:
            cells = [jax.lax.dynamic_slice_in_dim(args[at], index * group, group) for at in columns]
            log_densities = jax.vmap(at_cell)(*cells)
            finite = jnp.all(is_inside(log_densities), axis=1)
            new = core.sum_segments(log_densities - segment[1]), finite, log_densities
            # A group beyond the end of an array lands on its last rows, which are spare.
            return jax.tree.map(
                lambda old, rows: jax.lax.dynamic_update_slice_in_dim(old, rows, index * group, 0),
                results,
                new,
            )

        blank = jnp.zeros(num_cells)
        raw = jnp.zeros((max(MAX_RAW_CELLS, group) + group, SEGMENT))
        results = core.SegmentWeights(blank, blank, blank), blank.astype(bool), raw
        return jax.lax.fori_loop(0, -(-count // group), add_group, results)

    return jax.tree.map(
        lambda x: x.swapaxes(0, 1), jax.lax.map(at_segment, (segments, log_mixture))
    )


def evaluate(density: Density, args: Sequence[Any], points: Any, *, name: str) -> Any:
    """One of the graph's results, or the gradient, at each of (n, dim) points."""
    if name == "gradient":
        return jax.vmap(batchable(density, jax.grad(density.log_joint(args))))(points)
    return jax.vmap(batchable(density, lambda x: density.graph.function(name)(x, *args)[0]))(points)


def summarise(density: Density, args: Sequence[Any], draws: Any) -> tuple[Any, Any, Any]:
    """Rank-normalised R-hat, and bulk and tail ESS, of (chain, draw) values."""
    diagnostics = blackjax().diagnostics
    return diagnostics.rhat(draws), diagnostics.ess_bulk(draws), diagnostics.ess_tail(draws)
