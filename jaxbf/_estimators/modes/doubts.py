"""A quick test of whether the climbs found one mode, and nothing suggests another."""

import enum
from typing import Any

import numpy as np

from jaxbf import core
from jaxbf._engine import POINTS, Block, Starts
from jaxbf._estimators import policy
from jaxbf._estimators.job import Job
from jaxbf._estimators.modes.starts import Climbs, climb, exactly
from jaxbf._estimators.monitor import log_joint
from jaxbf._model import Density
from jaxbf.core._namespace import Array, namespace, random_numbers

_FRACTIONS = np.array([0.1, 0.4, 0.8])
NUDGES = 1 + 1e-13 * np.array([1, 2, 3, 5])
"""Factors that change a few hundred units in the last place of a position."""


class Doubt(enum.IntEnum):
    """Why a cell needs a survey.

    Attributes
    ----------
    ENDS
        A valley lies between the ends of two climbs, which may only have stopped early, or the
        highest end is rounding noise.
    MASS
        The mass rises a second time along a coordinate, a point of the prior is higher than any
        end, or the gradient may not show the density.
    """

    NONE = 0
    ENDS = 1
    MASS = 2


def prepare_doubts(job: Job, block: Block) -> None:
    """Start compiling what `find_doubts` runs beside the optimiser."""
    if (dim := block.cells.density.dim) <= policy.SMALL_DIM:
        block.prepare(job.programs.points(block), (np.zeros((POINTS, dim)),))


def find_doubts(job: Job, block: Block, climbs: Climbs) -> np.ndarray:
    """For each cell, its `Doubt`."""
    density = block.cells.density
    if density.is_rough:
        return block.active * Doubt.MASS
    doubts, starts = _test(job, block, climbs)
    if (part := block.only(doubts == Doubt.ENDS)).active.any():
        _, ends = climb(job, part, starts, policy.POLISH_STEPS, policy.POLISH_TOLERANCE)
        again, _ = _test(job, part, part.map(_with_ends, climbs, starts, ends))
        doubts = np.where(part.active, again, doubts)
    return doubts


def _test(job: Job, block: Block, climbs: Climbs) -> tuple[np.ndarray, Starts]:
    """Each cell's `Doubt`, and starts from which the climbs that raise one go on."""
    density = block.cells.density
    options = {"density": density, "effort": job.sampler.search_effort}
    points, distances = block.map(_test_points, block.keys(), climbs, **options)
    if density.dim <= policy.SMALL_DIM:
        heights = log_joint(job, block, points)
    else:
        # So few points are not worth another program.
        heights = climb(job, block, block.map(exactly, points), 1)[1].log_density
    doubt, starts = block.map(_signs, climbs, distances, heights, density=density)
    return block.active * block.fetch(doubt), starts


def _with_ends(climbs: Climbs, starts: Starts, ends: core.Summit) -> Climbs:
    gradient = namespace(*ends).where(starts.scale > 0, ends.gradient, climbs.ends.gradient)
    return climbs._replace(ends=ends._replace(gradient=gradient))


def scanned_coordinates(density: Density) -> np.ndarray:
    """All of a few, or of many those of the smallest sites, which govern the others."""
    if density.dim <= policy.SMALL_DIM:
        return np.arange(density.dim)
    spans = sorted((np.arange(block.start, block.stop) for block in density.blocks), key=len)
    few = [span for span in spans if len(span) <= policy.MAX_SCANNED] or [spans[0][:1]]
    return np.concatenate(few)[: policy.MAX_SCANNED]


def is_noise(heights: Array, nudged: Array) -> Array:
    """Whether (...,) heights are not repeated among the (..., nudge) ones at `NUDGES`."""
    xp = namespace(heights, nudged)
    # One jump may be a step, at whose edge a climb has stopped.
    gaps = xp.abs(xp.diff(xp.concatenate([heights[..., None], nudged], axis=-1), axis=-1))
    return xp.sum(gaps > policy.NOISE_HEIGHT + 1e-9 * xp.abs(heights[..., None]), axis=-1) > 1


def outside_necks(ends: core.Summit, density: Density) -> Array:
    """The heights of some ends, but -inf in the neck of a funnel, where the density has no top.

    There a scale parameter is still being pulled down.
    """
    if not density.centred:
        return ends.log_density
    xp, sizes = namespace(*ends), [block.stop - block.start for block in density.blocks]
    is_bounded = np.repeat([block.safe_range[1] < np.inf for block in density.blocks], sizes)
    pull = xp.max(xp.abs(ends.gradient) * (is_bounded | ~is_bounded.any()), axis=1)
    return xp.where(pull < policy.NECK_GRADIENT, ends.log_density, -xp.inf)


def _test_points(key: Array, climbs: Climbs, *, density: Density, effort: int) -> tuple[Any, Any]:
    xp, ends, axes = namespace(key), climbs.ends.position, scanned_coordinates(density)
    best = ends[xp.argmax(outside_necks(climbs.ends, density))]
    between = ends[:, None] + _FRACTIONS[:, None] * (best - ends)[:, None]
    num_steps, num_screened = policy.first_look(density)
    near = xp.minimum(climbs.spread[axes], 1) * policy.SCAN_RANGE[0]
    far = xp.maximum(climbs.spread[axes], 1) * policy.SCAN_RANGE[1]
    distances = near[:, None] * (far / near)[:, None] ** np.linspace(0, 1, num_steps)
    offsets = distances[..., None] * (axes[:, None, None] == np.arange(density.dim))
    noise, _ = random_numbers(key, num_screened * effort, density.dim)
    screened = climbs.centre + 1.2 * climbs.spread * noise
    groups = best * NUDGES[:, None], between, best + offsets, best - offsets, screened
    return xp.vstack([x.reshape(-1, density.dim) for x in groups]), distances


def _signs(climbs: Climbs, distances: Array, heights: Array, *, density: Density) -> tuple:
    xp, ends = namespace(heights), outside_necks(climbs.ends, density)
    top, heights = xp.max(ends), xp.where(heights < xp.inf, heights, -xp.inf)
    sizes = np.cumsum([len(NUDGES), len(ends) * len(_FRACTIONS), 2 * distances.size])
    nudged, between, lines, screened = xp.split(heights, sizes.tolist())
    depths = ends - xp.min(between.reshape(len(ends), -1), axis=1)

    masses = lines.reshape(2, *distances.shape) + xp.log(distances)
    before = xp.maximum.accumulate(masses, axis=-1)
    after = xp.maximum.accumulate(masses[..., ::-1], axis=-1)[..., ::-1]
    rises = xp.minimum(before, after) - masses > policy.VALLEY_DEPTH
    is_parted = depths > policy.valley_depth(density.dim) + 1e-9 * xp.abs(ends)
    has_mass = xp.any(rises & (after > before - policy.NEGLIGIBLE_LOG_SHARE))
    has_mass |= xp.any(screened > top + 1)
    doubt = xp.where(
        has_mass, Doubt.MASS.value, (xp.any(is_parted) | is_noise(top, nudged)).astype(int)
    )
    goes_on = is_parted | (xp.arange(len(ends)) == xp.argmax(ends))
    return doubt * xp.isfinite(top), exactly(climbs.ends.position, goes_on[:, None])
