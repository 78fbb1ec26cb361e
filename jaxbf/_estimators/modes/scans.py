"""Starts from the density along single coordinates, and from a screen of the prior."""

from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from jaxbf._estimators import policy
from jaxbf._estimators.modes.landscape import Landscape, Modes

_OFFSETS = np.sinh(np.linspace(-14, 14, 449))
_LADDER = np.outer([-1, 1], 3.0 ** np.arange(1, 22)).ravel()
_MAX_REFINEMENTS = 12
# A smaller change in the log density is not counted as a turn.
_LEAST_TURN = 1e-4


class Peaks(NamedTuple):
    """What scans found.

    Attributes
    ----------
    points, scale : (n, dim)
        Starts, and their units, with 0 for the coordinate that was scanned.
    is_rugged
        Whether any line has many peaks, as that of a period has.
    unresolved
        The largest share of a line's prior on which peaks were too dense to be told apart.
    """

    points: np.ndarray
    scale: np.ndarray
    is_rugged: bool
    unresolved: float


class Scanner:
    """Knows the prior of each coordinate, given a point for the others, as a table."""

    def __init__(
        self, landscape: Landscape, point: np.ndarray, centre: np.ndarray, spread: np.ndarray
    ) -> None:
        self._landscape, self._tables = landscape, {}
        self._rugged: set[int] = set()
        for at in landscape.coordinates.tolist():
            values = centre[at] + spread[at] * _OFFSETS
            heights = landscape.heights(_line(point, at, values), of_prior=True)
            # A flat prior is replaced by its typical range.
            if not np.isfinite(heights.max()) or min(heights[[0, -1]]) > heights.max() - 1:
                heights = -np.abs(_OFFSETS) / 2
            masses = np.exp(heights - heights.max()) * np.gradient(_OFFSETS)
            self._tables[at] = (np.cumsum(masses) - masses / 2) / masses.sum(), values
        self.centre, self.spread = centre.copy(), spread.copy()
        for at in self._tables:
            low, self.centre[at], high = self._quantiles(at, np.array([0.16, 0.5, 0.84]))
            self.spread[at] = max((high - low) / 2, 1e-3 * spread[at])

    def screen(self, rng: np.random.Generator, count: int, num_starts: int) -> np.ndarray:
        """Of so many points from the prior, high ones that are far from any higher."""
        points = np.stack([self._quantiles(at, rng.random(count)) for at in self._tables], axis=1)
        best = points[np.argsort(-self._landscape.heights(points))[: 8 * num_starts]]
        gaps = cdist(best / self.spread, best / self.spread)
        gaps[np.triu_indices(len(best))] = np.inf
        return best[np.argsort(-gaps.min(axis=1))[:num_starts]]

    def scan(self, rng: np.random.Generator, parents: Modes, others: np.ndarray) -> Peaks:
        """Look along each coordinate through some modes, also at the values of (n, dim) others."""
        lines = [(row, at) for row in range(len(parents.height)) for at in self._tables]
        count, points, scales, unresolved = policy.SCAN_POINTS, [], [], 0.0
        # Points are densest in the prior's tails, and fall elsewhere each time.
        shares = np.sin(np.pi / 2 * (np.arange(count) + rng.random()) / count) ** 2
        values = [
            np.concatenate(
                [self._quantiles(at, shares), own + width * _LADDER, others[:, at], [own]]
            )
            for row, at in lines
            for own, width in [(parents.position[row, at], parents.width[row, at])]
        ]
        grid = [_line(parents.position[r], at, x) for (r, at), x in zip(lines, values, strict=True)]
        found = self._landscape.heights(np.stack(grid))
        for (row, at), own, heights in zip(lines, values, found, strict=True):
            point = parents.position[row]
            width = parents.width[row] * (np.arange(others.shape[1]) != at)
            if len(_turns(heights[:count])) >= policy.MIN_RUGGED_TURNS:
                self._rugged.add(at)
                fine, tops, left = self._refine(point, at, shares, heights[:count])
                own, heights = np.append(own[count:], fine), np.append(heights[count:], tops)
                unresolved = max(unresolved, left)
            peaks = _peaks(own, heights, point[at], at in self._rugged)
            points.append(_line(point, at, peaks))
            scales.append(np.tile(width, (len(peaks), 1)))
        return Peaks(np.vstack(points), np.vstack(scales), bool(self._rugged), unresolved)

    def _quantiles(self, at: int, shares: np.ndarray) -> np.ndarray:
        return np.interp(shares, *self._tables[at])

    def _refine(
        self, point: np.ndarray, at: int, shares: np.ndarray, heights: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, float]:
        """Halve the steps wherever turns come close together. Also gives the share left so."""
        budget = policy.MAX_SCAN_POINTS * self._landscape.job.sampler.search_effort
        for number in range(_MAX_REFINEMENTS + 1):
            turns, is_coarse = _turns(heights), np.zeros(len(shares) - 1)
            # Two close turns may be a step. Four are more than the points can follow.
            is_coarse[turns[1:-2][turns[3:] - turns[:-3] <= 6]] = 1
            gaps = np.flatnonzero(np.convolve(is_coarse, np.ones(13), "same"))
            if not len(gaps) or len(shares) + len(gaps) > budget or number == _MAX_REFINEMENTS:
                break
            new = (shares[gaps] + shares[gaps + 1]) / 2
            found = self._landscape.heights(_line(point, at, self._quantiles(at, new)))
            shares, heights = np.insert(shares, gaps + 1, new), np.insert(heights, gaps + 1, found)
        return self._quantiles(at, shares), heights, float(np.diff(shares)[gaps].sum())


def _line(point: np.ndarray, at: int, values: np.ndarray) -> np.ndarray:
    points = np.tile(point, (len(values), 1))
    points[:, at] = values
    return points


def _turns(heights: np.ndarray) -> np.ndarray:
    """The indices at which a sequence turns from rising to falling, or back."""
    changes = np.diff(np.maximum(heights, -1e300))
    moving = np.flatnonzero(np.abs(changes) > _LEAST_TURN + 1e-12 * np.abs(heights[1:]))
    return moving[1:][np.diff(np.sign(changes[moving])) != 0]


def _peaks(values: np.ndarray, heights: np.ndarray, own: float, is_rugged: bool) -> np.ndarray:
    """The values at the highest local maxima, other than the one nearest to ``own``."""
    values, first = np.unique(values, return_index=True)
    heights = np.concatenate([[-1e300], heights[first], [-1e300]])
    turns, values = _turns(heights), np.pad(values, 1, "edge")
    is_top = heights[turns] > heights[turns + 1]
    tops, bottoms = turns[is_top], turns[~is_top]
    tops = tops[
        np.searchsorted(values[bottoms], values[tops]) != np.searchsorted(values[bottoms], own)
    ]
    count = policy.RUGGED_PEAKS if is_rugged else policy.SMOOTH_PEAKS
    chosen = tops[np.argsort(-heights[tops])[:count]]
    if is_rugged:
        # A signal whose phase is the opposite of the parent's shows as a deep trough.
        chosen = np.append(chosen, bottoms[np.argsort(heights[bottoms])[: count // 2]])
    return values[chosen]
