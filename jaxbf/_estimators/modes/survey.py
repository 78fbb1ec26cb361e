"""The thorough search of one cell, which goes on for as long as it finds new mass."""

import numpy as np
from scipy.spatial.distance import cdist

from jaxbf import core
from jaxbf._estimators import policy
from jaxbf._estimators.modes.doubts import outside_necks
from jaxbf._estimators.modes.landscape import Landscape, Modes, is_within
from jaxbf._estimators.modes.scans import Scanner
from jaxbf._estimators.modes.starts import Climbs, exactly, scatter
from jaxbf._estimators.modes.symmetries import Move, Symmetries

_FLAGS = "is_new", "is_scanned", "is_mirrored", "is_loose"
_NOTES = np.dtype([("hits", int), *((name, bool) for name in _FLAGS)])


class Survey:
    """The modes of one cell that are known so far, the heaviest first.

    Attributes
    ----------
    is_unsettled
        Whether the search of a rugged density ended while it was still finding mass.
    waypoints
        The distinct ends of the first climbs, and their heights. Mass can lie where a climb slowed
        down, even if there is no top.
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
        self._symmetries = Symmetries(landscape.density.blocks, climbs.centre, climbs.spread)
        self._first_ends = ends = climbs.ends
        self.waypoints = self._leaders(*ends[:2], np.isfinite(ends.log_density).astype(int))[:2]
        self.admit(ends)

    @property
    def has_noise(self) -> bool:
        """Whether rounding errors somewhere would pass for mass."""
        return self._noise_height > self._least_height

    @property
    def has_neck(self) -> bool:
        """Whether a climb went down a funnel's neck, around which there is mass but no mode."""
        heights = self._first_ends.log_density
        is_in_neck = heights > outside_necks(self._first_ends, self.landscape.density)
        return bool(np.any(heights[is_in_neck] > self._least_height))

    @property
    def _least_height(self) -> float:
        top = self.modes.height.max(initial=-np.inf)
        return top - policy.negligible_height(self.landscape.dim)

    @property
    def num_heavy(self) -> int:
        """The modes that may hold enough of the mass to matter."""
        return int(np.sum(self.modes.log_share > -policy.negligible_rough_mass(self.landscape.dim)))

    @property
    def _num_leading(self) -> int:
        """The modes that are not much lighter than the heaviest."""
        floor = self.modes.log_mass[0] - policy.negligible_rough_mass(self.landscape.dim) / 2
        return int(np.sum(self.modes.log_mass > floor))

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
        is_open, is_rugged = share > policy.UNSETTLED_SHARE, self.landscape.is_rugged
        self.is_unsettled |= is_rugged and (is_open or unresolved > policy.MAX_UNRESOLVED)
        self.is_crowded |= is_open and not is_rugged

    def admit(self, ends: core.Summit, is_copy: bool = False) -> None:
        """Take in the ends of climbs. A copy is the mirror image of a mode that is known."""
        landscape, known = self.landscape, len(self._notes)
        floor = -np.inf
        if known >= policy.FEW_MODES:
            floor = self.modes.height.max() - policy.hopeless_height(landscape.dim)
        heights = ends.log_density if is_copy else outside_necks(ends, landscape.density)
        points, heights = ends.position[heights > floor], heights[heights > floor]
        points, heights, hits = self._leaders(points, heights, np.ones(len(points), int))
        most = policy.new_modes_at_once(landscape.dim) * self.effort
        best = np.argsort(-heights)[: None if is_copy else most]
        if not len(best):
            return
        ends = landscape.polish(points[best], heights[best])
        points, heights = ends.position, outside_necks(ends, landscape.density)
        is_real = np.isfinite(heights) & is_within(landscape.limits, points)
        if not is_copy:
            is_real &= ~landscape.is_noise(points, self.centre)
        self._noise_height = heights.max(where=~is_real, initial=self._noise_height)
        points, heights, hits = self._leaders(
            points[is_real], heights[is_real], hits[best][is_real], are_real=True
        )
        if not len(points):
            return
        notes = np.zeros(len(points), _NOTES)
        if not (landscape.is_small or is_copy):
            again = landscape.climb(exactly(points), policy.SEARCH_STEPS, policy.SURVEY_TOLERANCE)
            notes["is_loose"] = again.log_density > heights + policy.LOOSE_GAIN
        notes["hits"], notes["is_scanned"] = hits + (is_copy | notes["is_loose"]), is_copy
        self._add(landscape.measure(points, heights), notes)

    def _add(self, new: Modes, notes: np.ndarray) -> None:
        notes["is_new"] = ~notes["is_loose"]
        modes = Modes(*map(np.concatenate, zip(self.modes, new, strict=True)))
        order = np.argsort(-modes.log_mass, kind="stable")
        self.modes, self._notes = modes.take(order), np.append(self._notes, notes)[order]
        is_kept = np.arange(len(order)) < policy.max_modes(self.landscape.dim, self.effort)
        is_short = self._share_of(~is_kept) > policy.LUCKY_SHARE
        self.is_crowded |= is_short and not self.landscape.is_rugged
        is_kept[self._repeats()] = False
        self.modes, self._notes = self.modes.take(is_kept), self._notes[is_kept]

    def _repeats(self) -> np.ndarray:
        """The rows of the ends that are still rising, but for a few that are most unlike.

        In a large hierarchy they lie all along a few ridges, and chains will tell which are one.
        """
        rows = np.flatnonzero(self._notes["is_loose"][: self.num_heavy])
        points = self.modes.position[:, self.landscape.coordinates]
        points, chosen = points / (np.ptp(points[: self.num_heavy], axis=0) + 1), [0]
        for _ in range(policy.MAX_LOOSE_ENDS if len(rows) else 0):
            gaps = cdist(points[rows], points[chosen]).min(axis=1)
            chosen += [rows[gaps.argmax()]] * bool(gaps.max() > policy.LOOSE_GAP)
        return np.setdiff1d(rows, chosen)

    def _leaders(
        self, points: np.ndarray, heights: np.ndarray, hits: np.ndarray, are_real: bool = False
    ) -> tuple:
        """The points that a valley separates from the nearest higher one, and their hit counts.

        This is hill-valley clustering. A known mode that joins a point was a stalled optimisation,
        and is dropped if the points ``are_real``, and not rounding noise.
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
            self.modes = self.modes.take(hits[:known] > 0)
            self._notes = self._notes[hits[:known] > 0]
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
        landscape, rows = self.landscape, np.flatnonzero(~self._notes["is_scanned"])
        count = policy.RUGGED_PARENTS
        if self._notes["is_scanned"].any() and not landscape.is_rugged and landscape.is_small:
            count = min(max(int(np.sum(rows < self._num_leading)), count), policy.SMOOTH_PARENTS)
        if not (rows := rows[:count]).size:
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
        if self._notes["is_mirrored"][: self._num_leading].all():
            return
        best = self.modes.take([0])
        images = symmetries.apply(symmetries.moves, best.position)[:, 0]
        is_far = np.abs((images - best.position) / best.width).max(axis=1) > 3
        is_alike = np.abs(landscape.heights(images) - best.height) < policy.SYMMETRY_HEIGHT
        if not self._notes["is_mirrored"][0]:
            self.visit(images[is_far & ~is_alike][: policy.new_modes_at_once(landscape.dim)])
        moves = [move for move, ok in zip(symmetries.moves, is_far & is_alike, strict=True) if ok]
        while (rows := np.flatnonzero(~self._notes["is_mirrored"][: self._num_leading])).size:
            self._notes["is_mirrored"][rows] = True
            if not moves or self.is_crowded:
                return
            parents = self.modes.take(rows)
            images = symmetries.apply(moves, parents.position)
            gaps = np.abs((heights := landscape.heights(images)) - parents.height)
            self._notes["hits"][rows] += np.any(gaps < policy.SYMMETRY_HEIGHT, axis=0)
            which = np.argwhere(gaps < policy.SYMMETRY_HEIGHT)
            scaled = images[*which.T] / best.width
            is_new = cdist(scaled, self.modes.position / best.width).min(axis=1) > 0.5
            which = which[is_new][~np.triu(cdist(*[scaled[is_new]] * 2) < 0.5, 1).any(axis=0)]
            is_exact = gaps[*which.T] < 1e-6
            if self._num_leading + len(which) > policy.max_modes(landscape.dim, self.effort):
                self.is_crowded = True
                return
            for at, move in enumerate(moves):
                self._copy(move, parents.take(which[is_exact & (which[:, 0] == at), 1]))
            near = which[~is_exact].T
            self.admit(core.Summit(images[*near], heights[*near], None), is_copy=True)

    def _copy(self, move: Move, parents: Modes) -> None:
        """Add the images of some modes under an exact symmetry."""
        if not (count := len(parents.height)):
            return

        def image(points: np.ndarray) -> np.ndarray:
            flat = points.reshape(-1, points.shape[-1])
            return self._symmetries.apply([move], flat).reshape(points.shape)

        position, mean, root = image(parents.position), image(parents.mean), parents.root
        width = np.abs(image(parents.position + 1e-3 * parents.width) - position) * 1e3
        if self.landscape.is_small:
            root = (image(parents.mean[:, None] + 1e-3 * root) - mean[:, None]) * 1e3
            width = 1 / np.linalg.norm(np.linalg.inv(root), axis=2)
        notes = np.zeros(count, _NOTES)
        notes["hits"], notes["is_scanned"] = 2, True
        self._add(parents._replace(position=position, width=width, mean=mean, root=root), notes)
