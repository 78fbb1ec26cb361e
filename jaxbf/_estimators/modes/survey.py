"""The thorough search of one cell, which goes on for as long as it finds new mass."""

import numpy as np
from scipy.spatial.distance import cdist

from jaxbf import core
from jaxbf._estimators import policy
from jaxbf._estimators.modes.landscape import Landscape, Modes, is_within
from jaxbf._estimators.modes.scans import Scanner
from jaxbf._estimators.modes.starts import Climbs, exactly, scatter
from jaxbf._estimators.modes.symmetries import Symmetries

_NOTES = np.dtype([("hits", int), ("is_new", bool), ("is_scanned", bool), ("is_mirrored", bool)])


class Survey:
    """The modes of one cell that are known so far, the heaviest first.

    Attributes
    ----------
    is_unsettled
        Whether the search of a rugged density ended while it was still finding mass.
    is_crowded
        Whether there are too many modes to list, or a ridge on which climbs end anywhere.
    """

    def __init__(self, landscape: Landscape, climbs: Climbs, rng: np.random.Generator) -> None:
        self.landscape, self.rng = landscape, rng
        self.centre, self.spread = climbs.centre, climbs.spread
        self.effort = landscape.job.sampler.search_effort
        self.is_unsettled = self.is_crowded = False
        none, rank = np.zeros((0, landscape.dim)), landscape.dim * landscape.is_small
        self.modes = Modes(none, none[:, 0], none, none, np.zeros((0, rank, rank)), none[:, 0])
        self._notes, self._noise_height = np.zeros(0, _NOTES), -np.inf
        self._scanner: Scanner | None = None
        self._symmetries = Symmetries(landscape.density.blocks)
        self.admit(climbs.ends)

    @property
    def has_noise(self) -> bool:
        """Whether rounding errors somewhere would pass for mass."""
        floor = self.modes.height.max(initial=-np.inf) - policy.negligible_height(
            self.landscape.dim
        )
        return self._noise_height > floor

    @property
    def num_heavy(self) -> int:
        """The modes that may hold enough of the mass to matter."""
        return int(np.sum(self.modes.log_share > -policy.negligible_rough_mass(self.landscape.dim)))

    def visit(self, points: np.ndarray) -> None:
        """Climb from (n, dim) points that come from elsewhere."""
        self.admit(self.landscape.climb(exactly(points)))

    def search(self) -> None:
        """Search in rounds until they bring nothing new. Do nothing if that is so already."""
        if not len(self._notes) or self.is_crowded:
            return
        if self._scanner is None:
            self._scanner = Scanner(
                self.landscape, self.modes.position[0], self.centre, self.spread
            )
            self.centre, self.spread = self._scanner.centre, self._scanner.spread
        elif self._take_new_share() < policy.SETTLED_SHARE:
            return
        num_quiet, unresolved = 0, 0.0
        for number in range(policy.MAX_SURVEY_ROUNDS * self.effort):
            if number:
                self._explore(self._scanner)
            self._mirror()
            unresolved = max(unresolved, self._scan(self._scanner))
            self._mirror()
            share = self._take_new_share()
            if self.is_crowded or (len(self._notes) == 1 and not self.landscape.density.is_rough):
                share = 0
                break
            num_quiet = num_quiet + 1 if share < policy.SETTLED_SHARE else 0
            # Good-Turing: mass that one climb alone has found suggests more that none has.
            is_lucky = self._share_of(self._notes["hits"] == 1) > policy.LUCKY_SHARE
            if num_quiet >= (1 + self.landscape.is_rugged) * self.effort + 2 * is_lucky:
                break
        is_open = share > policy.UNSETTLED_SHARE
        self.is_unsettled = self.landscape.is_rugged and (
            is_open or unresolved > policy.MAX_UNRESOLVED
        )
        self.is_crowded |= is_open and not self.landscape.is_rugged

    def admit(self, ends: core.Summit, is_copy: bool = False) -> None:
        """Take in the ends of climbs. A copy is the mirror image of a mode that is known."""
        landscape, known = self.landscape, len(self._notes)
        floor = -np.inf
        if known >= policy.FEW_MODES:
            floor = self.modes.height.max() - policy.hopeless_height(landscape.dim)
        points, heights = (x[ends.log_density > floor] for x in ends[:2])
        points, heights, hits = self._leaders(points, heights, np.ones(len(points), int))
        most = policy.new_modes_at_once(landscape.dim) * self.effort
        best = np.argsort(-heights)[: None if is_copy else most]
        if not len(best):
            return
        points, heights, _ = landscape.polish(points[best], heights[best])
        is_real = np.isfinite(heights) & is_within(landscape.limits, points)
        if not is_copy:
            is_real &= ~landscape.is_noise(points, self.centre)
        self._noise_height = heights.max(where=~is_real, initial=self._noise_height)
        points, heights, hits = self._leaders(
            *(x[is_real] for x in (points, heights, hits[best])), True
        )
        if not len(points):
            return
        notes = np.zeros(len(points), _NOTES)
        notes["hits"], notes["is_new"], notes["is_scanned"] = hits + is_copy, True, is_copy
        pairs = zip(self.modes, landscape.measure(points, heights), strict=True)
        modes, limit = (
            Modes(*map(np.concatenate, pairs)),
            policy.max_modes(landscape.dim, self.effort),
        )
        order = np.argsort(-modes.log_mass, kind="stable")
        left_out = np.exp(modes.log_share[order[limit:]]).sum()
        self.is_crowded |= bool(left_out > policy.LUCKY_SHARE) and (
            is_copy or not self.landscape.is_rugged
        )
        order = order[:limit]
        self.modes, self._notes = modes.take(order), np.append(self._notes, notes)[order]

    def _leaders(
        self, points: np.ndarray, heights: np.ndarray, hits: np.ndarray, are_real: bool = False
    ) -> tuple:
        """Those of the points that a valley parts from the nearest higher one, and their hits.

        This is hill-valley clustering. A known mode that joins a point was a stalled climb, and
        is dropped if the points ``are_real``, and not noise.
        """
        if not len(points):
            return points, heights, hits
        known, points = len(self._notes), np.vstack([self.modes.position, points])
        heights, hits = np.append(self.modes.height, heights), np.append(self._notes["hits"], hits)
        is_known = np.arange(len(points)) < known
        order = np.argsort(-heights - policy.VALLEY_DEPTH * is_known, kind="stable")
        gaps = cdist(*[points[order] / self.spread] * 2)
        gaps[np.triu_indices(len(order))] = np.inf
        rows, nearest = order[1:], order[gaps.argmin(axis=1)[1:]]
        is_asked = ~(is_known[rows] & is_known[nearest])
        rows, nearest = rows[is_asked], nearest[is_asked]
        joins = ~self.landscape.has_valley(points[rows], heights[rows], points[nearest])
        for row, leader in zip(rows[joins][::-1], nearest[joins][::-1], strict=True):
            hits[leader], hits[row] = hits[leader] + hits[row], 0
        self._notes["hits"] = np.where(hits[:known], hits[:known], self._notes["hits"])
        if are_real:
            self.modes, self._notes = (
                self.modes.take(hits[:known] > 0),
                self._notes[hits[:known] > 0],
            )
        is_leader = ~is_known & (hits > 0)
        return points[is_leader], heights[is_leader], hits[is_leader]

    def _share_of(self, mask: np.ndarray) -> float:
        return float(np.exp(self.modes.log_share[mask]).sum())

    def _take_new_share(self) -> float:
        """The share of the mass that is new since the last call.

        A rugged density has small peaks without end, which draws come upon in due proportion.
        Only a peak that holds much by itself must be found, so only such peaks count.
        """
        is_new, self._notes["is_new"] = self._notes["is_new"].copy(), False
        is_large = self.modes.log_share > np.log(policy.LARGE_PEAK)
        return self._share_of(is_new & (is_large | (not self.landscape.is_rugged)))

    def _explore(self, scanner: Scanner) -> None:
        """Climb from fresh starts: over the prior, towards the data, and the best of a screen."""
        landscape, count = self.landscape, policy.new_modes_at_once(self.landscape.dim)
        key = self.rng.integers(2**32, size=2, dtype=np.uint32)
        num_sites = len(landscape.density.blocks)
        options = {
            "dim": landscape.dim,
            "num_sites": num_sites,
            "counts": (max(count, num_sites + 1), count),
        }
        ends = [landscape.climb(scatter(key, self.rng.random() < 0.3, **options))]  # type: ignore
        if landscape.is_small:
            size = policy.screen_size(landscape.density)
            ends.append(landscape.climb(exactly(scanner.screen(self.rng, size, count))))
        self.admit(core.Summit(*map(np.concatenate, zip(*ends, strict=True))))

    def _scan(self, scanner: Scanner) -> float:
        """Scan through the heaviest modes that have not been, and cross them with others."""
        landscape, count = self.landscape, policy.RUGGED_PARENTS
        if self._notes["is_scanned"].any() and not self.landscape.is_rugged and landscape.is_small:
            count = min(max(self.num_heavy, count), policy.SMOOTH_PARENTS)
        if not (rows := np.flatnonzero(~self._notes["is_scanned"])[:count]).size:
            return 0.0
        self._notes["is_scanned"][rows], parents = True, self.modes.take(rows)
        others = self.modes.position[: policy.FEW_MODES]
        peaks = scanner.scan(self.rng, parents, others)
        if peaks.is_rugged and not landscape.is_rugged:
            landscape.is_rugged = True
            modes = landscape.measure(self.modes.position, self.modes.height)
            order = np.argsort(-modes.log_mass, kind="stable")
            self.modes, self._notes = modes.take(order), self._notes[order]
        # The other coordinates adapt first, or the climb would leave the peak before they do.
        points = landscape.climb(exactly(peaks.points, peaks.scale), policy.ADAPTING_STEPS).position
        if len(others) > 1:
            partners = others[self.rng.integers(len(others), size=len(rows))]
            crossed = self._symmetries.cross(parents.position, partners)
            points = np.vstack([points, self.rng.permutation(crossed)[: 4 * policy.SMOOTH_PARENTS]])
        self.visit(points)
        return peaks.unresolved

    def _mirror(self) -> None:
        """Try every move on the heaviest mode, and those that suit it on all that matter."""
        landscape, symmetries = self.landscape, self._symmetries
        if self._notes["is_mirrored"][: self.num_heavy].all():
            return
        best = self.modes.take([0])
        images = symmetries.apply(symmetries.moves, best.position)[:, 0]
        is_far = np.abs((images - best.position) / best.width).max(axis=1) > 3
        is_alike = np.abs(landscape.heights(images) - best.height) < policy.SYMMETRY_HEIGHT
        if not self._notes["is_mirrored"][0]:
            self.visit(images[is_far & ~is_alike][: policy.new_modes_at_once(landscape.dim)])
        moves = [move for move, ok in zip(symmetries.moves, is_far & is_alike, strict=True) if ok]
        while (rows := np.flatnonzero(~self._notes["is_mirrored"][: self.num_heavy])).size:
            self._notes["is_mirrored"][rows] = True
            if not moves or self.is_crowded:
                return
            parents = self.modes.take(rows)
            images = symmetries.apply(moves, parents.position)
            heights = landscape.heights(images)
            is_alike = np.abs(heights - parents.height) < policy.SYMMETRY_HEIGHT
            self._notes["hits"][rows] += is_alike.any(axis=0)
            images, heights = images[is_alike], heights[is_alike]
            is_new = cdist(images / best.width, self.modes.position / best.width).min(axis=1) > 0.5
            self.admit(core.Summit(images[is_new], heights[is_new], None), is_copy=True)
