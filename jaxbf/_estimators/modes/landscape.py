"""One cell's density as a function of NumPy arrays, and the shape of its modes.

A survey holds as many points as the density calls for, so its arrays are on the host.
"""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbf import core
from jaxbf._engine import Starts
from jaxbf._estimators import policy
from jaxbf._estimators.job import Job
from jaxbf._estimators.modes.doubts import NUDGES, is_noise, scanned_coordinates
from jaxbf._estimators.modes.starts import climb, exactly
from jaxbf._model import Cells
from jaxbf.core._namespace import Array

# Unevenly spaced, so that they do not all land on the peaks of a periodic density.
_FRACTIONS = np.array([0.03, 0.13, 0.31, 0.53, 0.71, 0.89, 0.98])
_INNER = np.geomspace(1e-3, 1, 16)
_WAY = np.geomspace(0.05, 1, 18)
# The fall of a normal log density at two standard deviations.
_DROP = 2.0
_NUMBERS_AT_ONCE = 2**22


class Modes(NamedTuple):
    """Local maxima, with the mode as the leading axis.

    Attributes
    ----------
    width : (mode, dim)
        The standard deviation along each coordinate, with the others held fixed.
    mean, root : (mode, dim), (mode, dim, dim)
        A normal approximation, ``mean + noise @ root``. Among many parameters the root is empty.
    log_mass
        That approximation's, or without one the height.
    """

    position: np.ndarray
    height: np.ndarray
    width: np.ndarray
    mean: np.ndarray
    root: np.ndarray
    log_mass: np.ndarray

    def take(self, rows: Any) -> "Modes":
        return Modes(*(field[rows] for field in self))

    @property
    def log_share(self) -> np.ndarray:
        return self.log_mass - np.logaddexp.reduce(self.log_mass)


def is_within(limits: Array, points: Array) -> Array:
    """Whether (..., dim) points are in a box, given as its (2, dim) corners."""
    return ((limits[0] <= points) & (points <= limits[1])).all(axis=-1)


def _way(origin: np.ndarray, points: np.ndarray) -> np.ndarray:
    return points[:, None] + (1 - _WAY[:, None]) * (origin - points)[:, None]


class Landscape:
    """Evaluates and climbs the density of one cell.

    Attributes
    ----------
    limits : (2, dim)
        The box outside which the density is rounding noise, and is taken to be zero.
    is_rugged
        Whether a coordinate has so many peaks that a narrow one could hide among them.
    """

    def __init__(self, job: Job, cell: Cells) -> None:
        self.job, self.density, self.dim = job, cell.density, cell.density.dim
        self.cell, self.is_small = cell, self.dim <= policy.SMALL_DIM
        self.coordinates = scanned_coordinates(cell.density)
        self.limits = np.outer([-np.inf, np.inf], np.ones(self.dim))
        self.is_rugged = False
        self._block = job.programs.host_block(cell)

    def heights(self, points: np.ndarray, of_prior: bool = False) -> np.ndarray:
        """The log density at (..., dim) points. Where it is undefined, it is taken to be zero."""
        flat, block, found = points.reshape(-1, self.dim), self._block, [np.zeros(0)]
        for start in range(0, len(flat), step := _NUMBERS_AT_ONCE // self.dim):
            results = block.run(
                self.job.programs.points(block), (flat[None, start : start + step],)
            )
            found.append(block.fetch(results[2 if of_prior else 0])[0])
        self.job.report()
        heights = np.concatenate(found).reshape(points.shape[:-1])
        return np.where((heights < np.inf) & is_within(self.limits, points), heights, -np.inf)

    def climb(self, starts: Starts, max_steps: int = 0, tolerance: float = 0.0) -> core.Summit:
        """The ends of climbs, by default as long as those of the first look."""
        if not len(starts.noise):
            return core.Summit(starts.noise, starts.reach, starts.noise)
        max_steps = max_steps or policy.SEARCH_STEPS
        if self.density.has_steps:
            max_steps = math.ceil(max_steps * policy.STEPPED_SHARE)
        limits = max_steps, tolerance or policy.search_tolerance(self.dim)
        _, ends = climb(self.job, self._block, self._block.put_arrays(starts), *limits)
        return jax.tree.map(lambda x: x[0], self._block.fetch(ends))

    def is_noise(self, points: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Whether rounding errors rule at (n, dim) points, or on the way there from an origin.

        Past a stretch of noise, errors can cancel exactly, and leave a smooth but false density.
        """
        return np.any(self._scatters(_way(origin, points)), axis=1)

    def fence_off_noise(self, points: np.ndarray, mode: np.ndarray) -> bool:
        """Move the `limits` in, to before any noise between a mode and (n, dim) points.

        Returns whether they moved. They stay wherever the density is not yet negligible.
        """
        old, ways = self.limits.copy(), _way(mode, points)
        floor = self.heights(mode) - policy.negligible_height(self.dim) / 2
        for way, is_noisy in zip(ways, self._scatters(ways), strict=True):
            if (first := is_noisy.argmax()) and self.heights(way[first - 1]) < floor:
                # The cause is a coordinate whose return to the mode ends the noise.
                is_cause = ~self._scatters(np.where(np.eye(self.dim), mode, way[first]))
                at, fence = is_cause.argmax(), way[first - 1]
                if is_cause.any() and self.limits[0, at] < fence[at] < self.limits[1, at]:
                    self.limits[int(fence[at] > mode[at]), at] = fence[at]
        return not np.array_equal(old, self.limits)

    def _scatters(self, points: np.ndarray) -> np.ndarray:
        return is_noise(self.heights(points), self.heights(points[..., None, :] * NUDGES[:, None]))

    def has_valley(self, low: np.ndarray, heights: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Whether the density dips between (n, dim) points of these heights, and higher ones."""
        between = self.heights(low[:, None] + _FRACTIONS[:, None] * (high - low)[:, None])
        depth = policy.valley_depth(self.dim) + 1e-9 * np.abs(heights)
        return between.min(axis=1) < heights - depth

    def polish(self, points: np.ndarray, heights: np.ndarray) -> core.Summit:
        """Finish climbs, in units that suit each."""
        scale = self._widths(points, heights).max(axis=-1)
        max_steps = policy.SURVEY_STEPS if self.is_small else policy.POLISH_STEPS
        return self.climb(exactly(points, scale), max_steps, policy.SURVEY_TOLERANCE)

    def measure(self, points: np.ndarray, heights: np.ndarray) -> Modes:
        """The modes at (n, dim) points. Widths come from log densities, so that jumps count."""
        sides = self._widths(points, heights)
        widths, is_blocked = sides.mean(axis=-1), sides.min(axis=-1) < 0.02 * sides.max(axis=-1)
        # A climb that ran into a step has yet to do its best with the other coordinates.
        if (rows := np.flatnonzero(is_blocked.any(axis=1))).size:
            starts = exactly(points[rows], (widths * ~is_blocked)[rows])
            points, heights = points.copy(), heights.copy()
            points[rows], heights[rows], _ = self.climb(starts, tolerance=policy.POLISH_TOLERANCE)
        if not self.is_small:
            return Modes(points, heights, widths, points, np.zeros((len(points), 0, 0)), heights)
        return self.approximate(points, heights, widths)

    def approximate(self, points: np.ndarray, heights: np.ndarray, widths: Any = None) -> Modes:
        """Normal approximations around (n, dim) points, which may lie along a ridge."""
        widths = self._widths(points, heights).mean(axis=-1) if widths is None else widths
        axes = self._principal_axes(points, widths)
        sides = self._reach(points, heights, axes, 1e-4, 1e3, 7) / 2
        root = axes * sides.mean(axis=-1, keepdims=True)
        mean = points + np.einsum("nk,nkd->nd", (sides[..., 0] - sides[..., 1]) / 2, axes)
        log_volume = np.linalg.slogdet(root)[1] + self.dim / 2 * math.log(math.tau)
        return Modes(points, heights, widths, mean, root, heights + log_volume)

    def _widths(self, points: np.ndarray, heights: np.ndarray) -> np.ndarray:
        """(n, dim, 2) standard deviations, up and down each coordinate that is scanned."""
        sizes, widths = 1 + np.abs(points[:, self.coordinates]), np.ones((*points.shape, 2))
        axes = sizes[..., None] * (self.coordinates[:, None] == np.arange(self.dim))
        found = self._reach(points, heights, axes, 1e-12, 1e8, 8)
        widths[:, self.coordinates] = sizes[..., None] * found / 2
        return widths

    def _reach(
        self, points: np.ndarray, heights: np.ndarray, axes: np.ndarray, *limits: Any
    ) -> np.ndarray:
        """The (n, axis, 2) multiples of (n, axis, dim) vectors at which the density has dropped.

        It is a bisection on the log scale, between two limits and in a number of steps.
        """
        low, high, count = limits
        both, step = np.stack([axes, -axes], axis=2), math.log(high / low) / 4
        found = np.full(both.shape[:-1], math.sqrt(low * high))
        for _ in range(count):
            tried = self.heights(points[:, None, None] + found[..., None] * both)
            found *= np.exp(np.where(tried > heights[:, None, None] - _DROP, step, -step))
            step /= 2
        if not self.is_rugged:
            return found
        # Beside a low peak, the bisection can end beyond its neighbours.
        inner = found[..., None] * _INNER
        tried = self.heights(points[:, None, None, None] + inner[..., None] * both[..., None, :])
        is_past = tried > np.minimum.accumulate(tried, axis=-1) + policy.VALLEY_DEPTH
        first = np.maximum(is_past.argmax(axis=-1) - 1, 0)
        return np.where(is_past.any(axis=-1), found * _INNER[first], found)

    def _principal_axes(self, points: np.ndarray, widths: np.ndarray) -> np.ndarray:
        """(n, axis, dim), each about a standard deviation long, from differences of gradients."""
        steps = 0.01 * widths[:, None] * np.eye(self.dim)
        near = points[:, None] + np.stack([steps, -steps])
        slopes = self.climb(exactly(near.reshape(-1, self.dim)), 1).gradient.reshape(near.shape)
        curvature = (slopes[1] - slopes[0]) * widths[:, None] / 0.02
        curvature = np.nan_to_num(curvature + curvature.swapaxes(1, 2), posinf=0, neginf=0) / 2
        # Where a step or a kink sets the width, the gradients say nothing about it.
        diagonal = np.diagonal(curvature, axis1=1, axis2=2)
        units = np.where((diagonal > 0.1) & (diagonal < 10), np.abs(diagonal) ** -0.5, 0)
        scaled = curvature * units[:, None] * units[..., None]
        values, vectors = np.linalg.eigh(np.where(np.eye(self.dim), 1, scaled))
        lengths = np.maximum(np.abs(values), 1e-8) ** -0.5
        return lengths[..., None] * vectors.swapaxes(1, 2) * widths[:, None]
