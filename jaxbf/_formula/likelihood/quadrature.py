"""The effects of a lone grouping factor, integrated level by level (Liu & Pierce 1994).

Each level gets Gauss-Hermite nodes around its own mode, and levels with the same data are done
once. A finer rule checks the result, and where they differ the effects go back to being parameters.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxbf._formula.likelihood.layout import Layout, number_rows, round_up

# By the number of terms: the nodes along each axis, in ever finer rules. Each checks the last.
_NUM_NODES = {1: (21, 41, 81, 161), 2: (17, 31, 51), 3: (9, 13, 19)}
_LEAST_WEIGHT, _NEWTON_STEPS = 1e-18, 16
# For the difference between two rules in the whole log likelihood.
_TOLERANCE = 1e-3
# Chains take about this many times as many evaluations as importance sampling does.
_GAIN = 8


class Levels(NamedTuple):
    """The distinct levels: their (slot, level) layout, indices and counts, and the rule to use."""

    layout: Layout
    numbers: np.ndarray
    repeats: np.ndarray
    rule: int


def distinct_levels(layout: Layout, sums: Sequence[np.ndarray] | None, rule: int) -> Levels | None:
    """The levels to integrate, if that is quicker than sampling their effects.

    ``sums`` are the data in each place, or ``None`` if those may change.
    """
    if len(layout.columns) != 1 or layout.counts.ndim != 2:
        return None
    (columns,), count = layout.columns, layout.counts.shape[1]
    numbers, repeats = np.arange(count), np.ones(count)
    if sums is not None:
        arrays = layout.counts, layout.offset, layout.fixed, columns, *sums
        kinds = number_rows(np.vstack([x.reshape(-1, count) for x in arrays]).T)
        numbers, counts = np.unique(kinds, return_index=True, return_counts=True)[1:]
        spare = 0, min(round_up(len(numbers)), count) - len(numbers)
        numbers, repeats = np.pad(numbers, spare, "edge"), np.pad(counts * 1.0, spare)
    if rule + 1 >= len(_NUM_NODES.get(len(columns), ())):
        return None
    work = len(_rule(len(columns), 0)[1]) * len(layout.counts) * len(numbers)
    if work > _GAIN * (layout.counts.size + 3 * len(columns) * count + 400):
        return None
    own = {name: getattr(layout, name)[..., numbers] for name in ("counts", "offset", "fixed")}
    return Levels(layout._replace(**own, columns=(columns[..., numbers],)), numbers, repeats, rule)


@functools.cache
def _rule(dim: int, which: int) -> tuple[np.ndarray, np.ndarray]:
    """(dim, node) points, and the logs of their weights over the standard normal's density."""
    points, weights = np.polynomial.hermite_e.hermegauss(_NUM_NODES[dim][which])
    index = np.array(list(itertools.product(range(len(points)), repeat=dim))).T
    products = np.prod(weights[index] / weights.sum(), axis=0)
    kept = points[index[:, products > _LEAST_WEIGHT]]
    return kept, np.log(products[products > _LEAST_WEIGHT]) + np.sum(kept**2, axis=0) / 2


def integrate(
    place_fn: Callable[[Any], Any], eta: Any, loadings: Any, levels: Levels
) -> tuple[Any, Any]:
    """The log likelihood over standard normal effects, and whether it may be off.

    Parameters
    ----------
    place_fn
        The log likelihood in each place, which is concave in its (..., slot, level) predictor.
    eta : (slot, level)
        The predictor without the effects.
    loadings : (term, slot, level)
    """
    # The integral does not depend on where its nodes are.
    mode, axes = jax.lax.stop_gradient(_laplace(place_fn, eta, loadings))
    log_volume: Any = sum(jnp.log(axis[at]) for at, axis in enumerate(axes))

    def by_level(which: int) -> Any:
        nodes, log_weights = _rule(len(mode), which)
        effects = mode[:, None] + sum(
            axis[:, None] * own[:, None] for axis, own in zip(axes, nodes.copy(), strict=True)
        )
        at_nodes = eta + sum(x[:, None] * own for x, own in zip(effects, loadings, strict=True))
        heights = jnp.sum(place_fn(at_nodes), axis=1) - jnp.sum(effects**2, axis=0) / 2
        return jax.nn.logsumexp(heights + log_weights[:, None], axis=0)

    found, finer = (levels.repeats @ by_level(levels.rule + step) for step in range(2))
    return found + levels.repeats @ log_volume, ~(jnp.abs(found - finer) <= _TOLERANCE)


def _laplace(place_fn: Callable[[Any], Any], eta: Any, loadings: Any) -> tuple[Any, Any]:
    """The (term, level) modes, and (axis, term, level) triangular roots of the covariances."""
    eta, loadings = jax.lax.stop_gradient((eta, loadings))
    slope_fn, units = jax.grad(lambda x: jnp.sum(place_fn(x))), np.eye(len(loadings))[..., None]

    def newton_step(_: Any, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        mode = carry[0]
        at_mode = eta + jnp.sum(mode[:, None] * loadings, axis=0)
        slopes, curvatures = jax.jvp(slope_fn, [at_mode], [jnp.ones_like(eta)])
        precision = units + jnp.sum(loadings[:, None] * loadings * jnp.abs(curvatures), axis=2)
        # Gram-Schmidt, for all levels at once, where LAPACK would be called for each.
        axes: list[Any] = []
        for axis in units:
            for earlier in axes:
                axis = axis - earlier * jnp.sum(axis[:, None] * precision * earlier, axis=(0, 1))
            axes.append(axis / jnp.sqrt(jnp.sum(axis[:, None] * precision * axis, axis=(0, 1))))
        gradient = jnp.sum(loadings * slopes, axis=1) - mode
        step: Any = sum(axis * jnp.sum(axis * gradient, axis=0) for axis in axes)
        # Curvature can grow exponentially along the predictor, so long steps are cut to their log.
        length = jnp.max(jnp.abs(jnp.sum(step[:, None] * loadings, axis=0)), axis=0) + 1e-9
        return mode + step * jnp.log1p(length) / length, jnp.stack(axes)

    zeros = jnp.zeros(loadings.shape[::2])
    return jax.lax.fori_loop(0, _NEWTON_STEPS, newton_step, (zeros, units + zeros))
