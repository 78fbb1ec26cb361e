"""The cells of one model: which get chains of their own, and how many draws those need."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbf._checks import judge
from jaxbf._estimate.anchor import Anchor
from jaxbf._estimate.job import Job
from jaxbf._estimate.mixture import Mixture, PooledCells
from jaxbf._model import Part

_MAX_POOLED_ANCHORS = 128
_NUM_SCOUTS = 96
_CELLS_AT_ONCE = 8192
# Aiming a little past the target makes another round unlikely.
_MARGIN = 0.92
DIAGNOSTICS = (
    "num_draws",
    "rhat",
    "ess",
    "divergent",
    "overlap",
    "jackknife",
    "weight_ess",
    "pareto_k",
)


class Pool:
    """Estimates for the cells of one `Part`, improved round by round.

    A cell is *reweighted* from the pooled anchors, or is one of those *anchors*, or is a *solo*:
    it has chains of its own, outside the pool. Rounds look only at a few *scouts* among the
    reweighted cells, until those are satisfied.
    """

    def __init__(
        self, job: Job, part: Part, make_anchor: Callable[[int], Anchor], share_draws: bool
    ) -> None:
        self.job, self.part, self._make_anchor = job, part, make_anchor
        size = part.cells.size
        self.log_ml, self.variance = np.full(size, np.nan), np.full(size, np.nan)
        self.problems: dict[int, Any] = {}
        self.diagnostics = {name: np.full(size, np.nan) for name in DIAGNOSTICS}
        self.sampled = np.zeros(size, bool)
        self.tempered = np.zeros(size, bool)
        self.anchors: dict[int, Anchor] = {}
        self.solos: dict[int, Anchor] = {}
        self.waiting: list[int] = []
        self._uncovered = np.zeros(size, bool)
        self._mixture: Mixture | None = None
        self._view: tuple[np.ndarray, PooledCells] | None = None
        self._surveyed = False
        self._state: Any = None
        if share_draws and size > 3:
            self._places = _ranks(part)
            self._add(_landmarks(self._places))
            self._scouts = self._spread(np.arange(size), _NUM_SCOUTS)
        else:
            self._go_solo(np.arange(size))
            self._scouts = np.zeros(0, int)

    @property
    def live(self) -> list[Anchor]:
        """The anchors and solos that are being sampled."""
        return [*self.anchors.values(), *self.solos.values()]

    @property
    def effective_size(self) -> float:
        """About how many marginal likelihoods the cells cost. Anchors help one another."""
        return self.sampled.sum() - len(self.anchors) + math.sqrt(len(self.anchors))

    @property
    def worst(self) -> float:
        """The largest variance among the cells that have no problem."""
        usable = np.isfinite(self.variance) & ~self._uncovered
        usable[[cell for cell, problems in self.problems.items() if problems]] = False
        return float(self.variance.max(where=usable, initial=0))

    def admit(self, room: int) -> None:
        """Start waiting solos, so that at most ``room`` are in memory."""
        count = max(room - len(self.solos), 0)
        self.solos |= {cell: self._make_anchor(cell) for cell in self.waiting[:count]}
        del self.waiting[:count]

    def update(self) -> None:
        """Take in what the anchors have gathered since the last round."""
        for cell, solo in self.solos.items():
            self._copy(cell, solo)
        state = [(cell, anchor.cost, anchor.num_draws) for cell, anchor in self.anchors.items()]
        if state != self._state and self.anchors:
            self._state, self._surveyed = state, False
            for cell, anchor in self.anchors.items():
                self._copy(cell, anchor)
            sound = {cell: anchor for cell, anchor in self.anchors.items() if not anchor.problems}
            self._mixture = Mixture(self.job, self.part.cells, sound) if sound else None
            self._look()

    def refine(self, allowed: float, guaranteed: float) -> bool:
        """Plan more anchors or more draws. Returns whether there is more to do.

        Parameters
        ----------
        allowed
            The variance that a cell may have, as things stand.
        guaranteed
            The variance that it may have whatever else happens.
        """
        more = False
        for cell, solo in list(self.solos.items()):
            goal = guaranteed if self.waiting else allowed
            if solo.variance > goal and solo.want(solo.num_draws * solo.variance / goal / _MARGIN):
                more = True
            elif self.waiting:
                del self.solos[cell]
        return self._refine_pool(allowed) or more or bool(self.waiting)

    def survey(self, allowed: float) -> bool:
        """Reweight every cell, unless that is done. Returns whether it changed anything."""
        if self._surveyed or not self.anchors:
            return False
        self._surveyed = True
        cells = np.setdiff1d(np.flatnonzero(~self.sampled), self._scouts)
        for start in range(0, len(cells), _CELLS_AT_ONCE):
            self._reweight(cells[start : start + _CELLS_AT_ONCE])
            self.job.report(0)
        failing = cells[self._uncovered[cells] | (self.variance[cells] > allowed)]
        if len(cells) and self._mixture is not None:
            worst = cells[np.argsort(self.variance[cells])[-4:]]
            self._scouts = np.union1d(self._scouts, worst)
        self._scouts = np.union1d(self._scouts, self._spread(failing, _NUM_SCOUTS))
        self._look()
        return True

    def _refine_pool(self, allowed: float) -> bool:
        scouts = self._scouts[~self.sampled[self._scouts]]
        lacking = self._uncovered[scouts]
        if self._view is not None and len(self.anchors) < _MAX_POOLED_ANCHORS // 4:
            # Past this point a new anchor costs less than the draws that would make up for it.
            cells, pooled = self._view
            dear = pooled.own_variance > np.maximum(6 * allowed, pooled.variance / 2)
            lacking = lacking | np.isin(scouts, cells[dear])
        if lacking.any():
            sound = len(self._mixture.cells) if self._mixture else 0
            if len(self.anchors) >= _MAX_POOLED_ANCHORS or (
                self._mixture and self._mixture.has_walls
            ):
                if not self._surveyed:
                    return False
                self._go_solo(np.flatnonzero(self._uncovered & ~self.sampled))
            else:
                count = math.ceil(lacking.mean() * len(self.anchors) * (1 if sound else 2))
                self._add(self._spread(scouts[lacking], count))
            return True
        if self._mixture is None or self._view is None:
            return False
        # The cheapest draws that meet a target give each anchor a number in proportion to the
        # standard deviation of one of its draws.
        parts = self._view[1].parts[self._view[1].variance > allowed]
        spread = np.sqrt(parts * [anchor.num_draws for anchor in self._mixture.anchors])
        needs = spread * spread.sum(axis=1, keepdims=True) / (allowed * _MARGIN)
        plans = zip(self._mixture.anchors, needs.max(axis=0, initial=0), strict=True)
        return any([anchor.want(need) for anchor, need in plans])  # noqa: C419

    def _look(self) -> None:
        cells = self._scouts[~self.sampled[self._scouts]]
        if self._mixture is not None:
            cells = np.concatenate([self._mixture.cells, cells])
        pooled = self._reweight(cells)
        self._view = None if pooled is None else (cells, pooled)

    def _reweight(self, cells: np.ndarray) -> PooledCells | None:
        if self._mixture is None:
            self._uncovered[cells] = True
            return None
        pooled = self._mixture.reweight(cells)
        self.log_ml[cells], self.variance[cells] = pooled.log_ml, pooled.variance
        self._uncovered[cells] = ~pooled.covered
        self.diagnostics["weight_ess"][cells] = pooled.ess
        self.diagnostics["pareto_k"][cells] = pooled.pareto_k
        for cell in self.problems.keys() & cells.tolist():
            del self.problems[cell]
        for index in np.flatnonzero(pooled.tension):
            self.problems[int(cells[index])] = judge({"tension": pooled.tension[index]})
        return pooled

    def _copy(self, cell: int, anchor: Anchor) -> None:
        self.log_ml[cell], self.variance[cell] = anchor.log_ml, anchor.variance
        self.problems[cell], self._uncovered[cell] = anchor.problems, False
        self.tempered[cell] = anchor.tempered
        for name, values in self.diagnostics.items():
            values[cell] = anchor.diagnostics.get(name, np.nan)

    def _add(self, cells: np.ndarray) -> None:
        self.sampled[cells] = True
        for cell in cells.tolist():
            self.anchors[cell] = self._make_anchor(cell)
            self.anchors[cell].keep = True

    def _go_solo(self, cells: np.ndarray) -> None:
        self.sampled[cells] = True
        self.waiting += cells.tolist()

    def _spread(self, cells: np.ndarray, count: int) -> np.ndarray:
        """Up to ``count`` of the cells, each as far as can be from the anchors and the others."""
        if len(cells) <= count:
            return cells
        cells = cells[:: math.ceil(len(cells) / 20_011)]
        places, chosen = self._places[cells], []
        distance = np.full(len(cells), np.inf)
        for anchor in self.anchors:
            distance = np.minimum(distance, np.sum((places - self._places[anchor]) ** 2, axis=1))
        for _ in range(count):
            chosen.append(distance.argmax())
            distance = np.minimum(distance, np.sum((places - places[chosen[-1]]) ** 2, axis=1))
        return np.unique(cells[chosen])


def _ranks(part: Part) -> np.ndarray:
    """Each cell's place, as its rank from 0 to 1 in each number that varies."""
    columns = [
        c for values in part.settings.values() for c in values.reshape(len(values), -1).T[:8]
    ]
    ranks = np.stack([np.unique(column, return_inverse=True)[1] for column in columns], axis=1)
    return ranks / np.maximum(ranks.max(axis=0), 1)


def _landmarks(places: np.ndarray) -> np.ndarray:
    """The first anchors: the centre, and the corners, beyond which no weight can see."""
    width = places.shape[1]
    corners = np.array(list(itertools.product((0, 1), repeat=width)) if width <= 4 else []).reshape(
        -1, width
    )
    nearest = [np.sum((places - goal) ** 2, axis=1).argmin() for goal in [0.5, *corners]]
    return np.unique([*nearest, *places.argmin(axis=0), *places.argmax(axis=0)])
