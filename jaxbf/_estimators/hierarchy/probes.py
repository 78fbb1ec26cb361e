"""Look along lines for mass that no draw of the proposal would reach."""

import math

import numpy as np

from jaxbf import core
from jaxbf._estimators import policy
from jaxbf._estimators.hierarchy.proposal import Conditional


def measure_misfit(conditional: Conditional, rng: np.random.Generator) -> float:
    """The variance of a mirrored pair's log weight at the reference, which is 0 for normal data."""
    centre = conditional.reference[None]
    effects, log_density = conditional.draw(centre, *conditional.noise(rng, 1, policy.MISFIT_PAIRS))
    log_weights = conditional.target.gradients(centre, effects[0])[0] - log_density[0]
    return float(np.var(np.logaddexp(*log_weights.reshape(2, -1))))


def has_second_top(conditional: Conditional, rng: np.random.Generator) -> bool:
    """Whether the marginal posterior rises again along a scale, as under a narrow Cauchy prior."""
    centre, is_scale = conditional.reference, conditional.target.structure.is_scale
    steps = np.vstack([size * np.eye(len(centre))[is_scale] for size in policy.SCALE_STEPS])
    heights = np.repeat(conditional.marginal(rng, centre[None])[0], len(steps))[:, None]
    is_open = np.ones(len(steps), bool)
    for stage in range(policy.MAX_SCALE_STAGES):
        if not is_open.any():
            break
        counts = 1 + policy.SCALE_POINTS * stage + np.arange(policy.SCALE_POINTS)
        points = centre + counts[:, None] * steps[is_open, None]
        new = np.full((len(steps), len(counts)), -np.inf)
        new[is_open] = conditional.marginal(rng, np.vstack(points))[0].reshape(points.shape[:2])
        heights = np.hstack([heights, np.where(np.isfinite(new), new, -np.inf)])
        depth = np.where(steps.sum(axis=1) > 0, *policy.SCALE_DEPTHS)
        is_open = heights[:, -1] > heights.max(initial=-np.inf) - depth
    before = np.maximum.accumulate(heights, axis=1)
    after = np.maximum.accumulate(heights[:, ::-1], axis=1)[:, ::-1]
    is_valley = np.minimum(before, after) - heights > policy.SCALE_VALLEY
    return bool(np.any(is_valley & (after > before - policy.NEGLIGIBLE_LOG_SHARE)))


def cover_coefficients(conditional: Conditional) -> core.Cover | None:
    """A mixture for the coefficients' noise, with parts wherever a heavy tail holds mass.

    Each coefficient is moved with the others at their means, to distances that grow by a factor.
    """
    target, centre = conditional.target, conditional.reference[None]
    is_own = ~target.structure.is_grouped
    if not (count := int(is_own.sum())):
        return None

    def place(noise: np.ndarray) -> np.ndarray:
        padded = np.zeros((1, len(noise), len(is_own)))
        padded[..., is_own] = noise
        return conditional.draw(centre, padded)[0][0]

    ends = place(np.eye(count))[:, is_own]
    lines, distances = (ends[:count] - ends[count:]).T, policy.COEFFICIENT_DISTANCES
    lines = lines / np.linalg.norm(lines, axis=1, keepdims=True)
    means = np.vstack(distances[:, None, None] * lines)
    heights = target.gradients(centre, place(np.vstack([0 * means[0], means])))[0].reshape(2, -1)
    widths = np.repeat(np.gradient(distances), count)
    log_masses = np.nan_to_num(heights[:, 1:] - heights[0, 0], nan=-np.inf).max(axis=0)
    is_heavy = log_masses > math.log(policy.HEAVY_TAIL) - np.sum(means**2, axis=1) / 2
    masses = np.exp(np.minimum(log_masses, 30)) * widths / math.sqrt(math.tau)
    is_heavy &= masses > policy.NEGLIGIBLE_SHARE / 10
    # The draws are mirrored, so each part has its image.
    shares = np.maximum(masses[is_heavy], policy.NEGLIGIBLE_SHARE * 5)
    scales = np.hypot(1, np.tile(lines, (len(distances), 1)) * widths[:, None])[is_heavy]
    parts = (shares, means[is_heavy], scales), (shares, -means[is_heavy], scales)
    return core.Cover(*map(np.concatenate, zip(core.defensive_cover(count), *parts, strict=True)))
