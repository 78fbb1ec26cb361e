"""Look along lines for mass that no draw of the proposal would reach."""

import math
from typing import Any

import numpy as np

from jaxbf import core
from jaxbf._estimators import policy
from jaxbf._estimators.hierarchy.copula import Copula
from jaxbf._estimators.hierarchy.proposal import Conditional

# Relative to the log likelihood: what rounding can leave of a difference that should be zero.
_ROUNDING = 1e-11


def measure_misfit(conditional: Conditional, rng: np.random.Generator) -> float:
    """The variance that a mirrored pair of group effects gives a log weight: 0 for normal data."""
    centre = conditional.reference[None]
    noise, coins = conditional.noise(rng, 1, policy.MISFIT_PAIRS)
    effects, log_density = conditional.draw(
        centre, noise * conditional.target.structure.is_grouped, coins
    )
    log_weights = conditional.target.gradients(centre, effects[0])[0] - log_density[0]
    return float(np.var(np.logaddexp(*log_weights.reshape(2, -1))))


def is_nearly_linear(conditional: Conditional) -> bool:
    """Whether the log likelihood is close to a parabola in each coefficient.

    Where coefficients act in other ways than through a linear predictor, the posterior has curved
    tails that no draw reaches, and the weights do not show that.
    """
    target, steps = conditional.target, policy.NONLINEARITY_STEPS
    if (is_grouped := target.structure.is_grouped).all():
        return True
    # A last line moves the group effects alone, which shows whether the data are normal.
    lines = np.vstack([_coefficient_lines(conditional), is_grouped / is_grouped.sum() ** 0.5])
    effects = _effects_at(conditional, np.vstack([0 * lines[0], *(steps[:, None, None] * lines)]))
    log_prior, log_joint = target.split_heights(conditional.reference, effects)
    likelihood = np.nan_to_num(log_joint - log_prior, nan=-np.inf, neginf=-np.inf)
    # (side, step, line), from the mean outwards.
    heights = (likelihood.reshape(2, -1)[:, 1:] - likelihood[0]).reshape(2, len(steps), -1)
    near, far, ratio = heights[:, 0], heights[:, 1], steps[1] / steps[0]
    gaps = far - ratio * (near - near[::-1]) / 2 - ratio**2 * (near + near[::-1]) / 2
    slopes = np.diff(heights, axis=1, prepend=0) / np.diff(steps, prepend=0)[:, None]
    is_convex = np.diff(slopes, axis=1) > policy.SLOPE_TOLERANCE * (1 + np.abs(slopes[:, 1:]))
    *own, of_groups = np.abs(gaps).max(axis=0)
    is_normal = of_groups < _ROUNDING * (1 + abs(likelihood[0]))
    return bool(np.max(own) < policy.max_nonlinearity(is_normal, not is_convex[..., :-1].any()))


def _effects_at(conditional: Conditional, noise: np.ndarray) -> np.ndarray:
    """The effects at the reference and (n, effect) noise, and then at its mirror image."""
    return conditional.draw(conditional.reference[None], noise[None])[0][0]


def _coefficient_lines(conditional: Conditional) -> np.ndarray:
    """(coefficient, effect) unit noise that moves each one, with the rest at their means."""
    is_own = ~conditional.target.structure.is_grouped
    axes = 1.0 * (np.flatnonzero(is_own)[:, None] == np.arange(len(is_own)))
    lines = np.subtract(*np.split(_effects_at(conditional, axes)[:, is_own], 2)).T
    return lines / np.linalg.norm(lines, axis=1, keepdims=True) @ axes


def _scan(
    conditional: Conditional, rng: np.random.Generator, step: float, is_scale: np.ndarray
) -> tuple[Any, Any]:
    """(scale, point, other) points along some scales, and the marginal posterior's log there.

    The first point is the reference, where that is 0. A scan ends once it has fallen far.
    """
    centre = conditional.reference
    lines = step * np.eye(len(centre))[is_scale, None]
    points = centre + np.arange(1 + policy.MAX_SCALE_STAGES * policy.SCALE_POINTS)[:, None] * lines
    heights, origin = np.full(points.shape[:2], -np.inf), conditional.marginal(rng, centre[None])[0]
    heights[:, 0], depth = 0, policy.SCALE_DEPTHS[step < 0]
    for start in range(1, points.shape[1], policy.SCALE_POINTS):
        stage, is_open = slice(start, start + policy.SCALE_POINTS), heights[:, start - 1] > -depth
        if is_open.any():
            found = conditional.marginal(rng, np.vstack(points[is_open, stage]))[0] - origin
            heights[is_open, stage] = np.where(found < np.inf, found, -np.inf).reshape(
                is_open.sum(), -1
            )
    return points, heights


def higher_mode(conditional: Conditional, rng: np.random.Generator) -> np.ndarray | None:
    """A second mode with mass at a larger scale, as under a narrow Cauchy prior, if any."""
    points, heights = _scan(
        conditional, rng, policy.SCALE_STEPS[0], conditional.target.structure.is_scale
    )
    rises = heights - np.minimum.accumulate(heights, axis=1)
    heights = np.where(rises > policy.SCALE_VALLEY, heights, -np.inf)
    if heights.max(initial=-np.inf) < -policy.NEGLIGIBLE_LOG_SHARE:
        return None
    return points.reshape(heights.size, -1)[heights.argmax()]


def cover_others(
    copula: Copula, conditional: Conditional, typical: np.ndarray, rng: np.random.Generator
) -> core.Cover:
    """A mixture for the copula's noise, with parts wherever a scale has mass that it misses.

    ``typical`` is the prior's centre. Only if that lies well below can a lower scale have a mode.
    """
    usual, structure = core.defensive_cover(len(copula.centre)), conditional.target.structure
    is_above = copula.centre > typical[structure.others] - policy.SCALE_STEPS[1]
    masks = structure.is_scale, structure.is_scale & is_above
    parts, inverse = [usual], np.linalg.inv(copula.root)
    for step, mask in zip(policy.SCALE_STEPS, masks, strict=True):
        for at, points, heights in zip(
            np.flatnonzero(mask), *_scan(conditional, rng, step, mask), strict=True
        ):
            scores, spreads = copula.scores(points)[:, at], usual.scale[:, at]
            widths, line = np.abs(np.gradient(scores)), inverse[:, at]
            masses = np.exp(np.minimum(heights, 30)) * abs(step) / copula.spread[at]
            covered = widths * (
                np.exp(-((scores[:, None] / spreads) ** 2) / 2) @ (usual.share / spreads)
            )
            is_missed = (masses > policy.MAX_WEIGHT * covered) & (abs(scores) > 2)
            means, scales = np.outer(scores, line), np.hypot(1, np.outer(widths, line))
            parts.append(_patches(masses, means, scales, is_missed))
    return core.Cover(*map(np.concatenate, zip(*parts, strict=True)))


def _patches(masses: Any, means: Any, scales: Any, is_missed: Any) -> core.Cover:
    """Parts for those masses that matter, in units in which a standard normal's peak is 1."""
    shares = masses / math.sqrt(math.tau)
    is_kept = is_missed & (shares > policy.NEGLIGIBLE_SHARE / 10)
    return core.Cover(
        np.maximum(shares[is_kept], policy.LEAST_PATCH), means[is_kept], scales[is_kept]
    )


def cover_coefficients(conditional: Conditional) -> core.Cover | None:
    """A mixture for the coefficients' noise, with parts wherever a heavy tail holds mass.

    Each coefficient is moved with the others at their means, to distances that grow by a factor.
    """
    target, centre = conditional.target, conditional.reference[None]
    is_own = ~target.structure.is_grouped
    if not (count := int(is_own.sum())):
        return None
    lines, distances = _coefficient_lines(conditional), policy.COEFFICIENT_DISTANCES
    means = np.vstack(distances[:, None, None] * lines)
    effects = _effects_at(conditional, np.vstack([0 * means[0], means]))
    lines, means = lines[:, is_own], means[:, is_own]
    heights = target.gradients(centre, effects)[0].reshape(2, -1)
    widths = np.repeat(np.gradient(distances), count)
    log_masses = np.nan_to_num(heights[:, 1:] - heights[0, 0], nan=-np.inf).max(axis=0)
    is_heavy = log_masses > math.log(policy.HEAVY_TAIL) - np.sum(means**2, axis=1) / 2
    scales = np.hypot(1, np.tile(lines, (len(distances), 1)) * widths[:, None])
    own = _patches(np.exp(np.minimum(log_masses, 30)) * widths, means, scales, is_heavy)
    # The draws are mirrored, so each part has its image.
    parts = core.defensive_cover(count), own, own._replace(mean=-own.mean)
    return core.Cover(*map(np.concatenate, zip(*parts, strict=True)))
