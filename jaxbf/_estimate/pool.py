"""Some cells of one model: which get draws of their own, and how many draws those need."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbf._checks import OUT_OF_TIME, judge
from jaxbf._estimate.anchor import Anchor
from jaxbf._estimate.interpolation import can_interpolate, interpolate
from jaxbf._estimate.job import Job
from jaxbf._estimate.ledger import (
    COLUMNS,
    DIAGNOSTICS,
    REWEIGHTED,
    Entry,
    entry_of,
)
from jaxbf._estimate.mixture import Mixture, PooledCells
from jaxbf._estimate.planning import landmarks, ranks
from jaxbf._model import Cells, Part

_MAX_POOLED_ANCHORS = 64
_NUM_SCOUTS = 96
# Aiming a little past the target makes another round unlikely.
_MARGIN = 0.92


class Pool:
    """Estimates for the cells of one `Part`, improved round by round.

    A cell is an *anchor*, with draws of its own, or is *reweighted* from the anchors' draws.
    Rounds look only at a few *scouts* among the reweighted cells, until those are satisfied.
    Without ``share_draws`` every cell is an anchor.
    """

    def __init__(
        self, job: Job, part: Part, make_anchor: Callable[[int], Anchor], share_draws: bool
    ) -> None:
        self.job, self.part, self._make_anchor = job, part, make_anchor
        self._share_draws, size = share_draws, part.cells.size
        self.columns = {name: np.full(size, np.nan) for name in COLUMNS}
        self.log_ml, self.variance = self.columns["log_ml"], self.columns["variance"]
        self.columns["route"][:] = REWEIGHTED
        self.problems: dict[int, Any] = {}
        self.sampled = np.zeros(size, bool)
        self.anchors: dict[int, Anchor] = {}
        self._uncovered = np.zeros(size, bool)
        self._mixture: Mixture | None = None
        self._view: tuple[np.ndarray, PooledCells] | None = None
        self._surveyed = not share_draws
        self._is_spent = False
        self._state: Any = None
        self._scouts = np.zeros(0, int)
        if share_draws:
            self._places = ranks(part, np.arange(size))
            self._add(landmarks(self._places))
            self._scouts = self._spread(np.arange(size), _NUM_SCOUTS)
        else:
            self._add(np.arange(size))

    @property
    def worst(self) -> float:
        """The largest variance among the cells that have no problem."""
        usable = np.isfinite(self.variance) & ~self._uncovered
        usable[[cell for cell, problems in self.problems.items() if problems]] = False
        return float(self.variance.max(where=usable, initial=0))

    def update(self) -> None:
        """Take in what the anchors have gathered since the last round."""
        state = [(cell, anchor.cost, anchor.num_draws) for cell, anchor in self.anchors.items()]
        if state == self._state:
            return
        self._state = state
        for cell, anchor in self.anchors.items():
            self._copy(cell, anchor)
        if self._share_draws:
            sound = {cell: anchor for cell, anchor in self.anchors.items() if not anchor.problems}
            self._mixture = Mixture(self.job, self.part.cells, sound) if sound else None
            self._surveyed = False
            self._look()

    def refine(self, allowed: float) -> bool:
        """Plan more anchors or more draws for this variance. Returns whether there are any."""
        if self._share_draws:
            return self._refine_pool(allowed)
        short = [anchor for anchor in self.anchors.values() if anchor.variance > allowed]
        return any([a.want(a.num_draws * a.variance / allowed / _MARGIN) for a in short])  # noqa: C419

    def close(self, allowed: float) -> None:
        """Flag the cells that the budget of draws has left short."""
        if self._mixture is not None and self._mixture.has_walls:
            self._uncovered = ~self.sampled
        for cell in np.flatnonzero((self.variance > allowed) & ~self._uncovered).tolist():
            self._is_spent |= not self.problems.get(cell)
            self.problems[cell] = self.problems.get(cell) or judge({"shortfall": math.inf})

    def cut_short(self) -> None:
        """Estimate every cell from the anchors as they stand, and flag them all."""
        self._state = None
        self.update()
        self.survey(math.inf)
        self.close(math.inf)
        for cell in range(len(self.sampled)):
            self.problems[cell] = tuple(dict.fromkeys(OUT_OF_TIME + self.problems.get(cell, ())))

    def entry(self) -> Entry:
        """The cells' estimates. Those that the anchors do not cover are not done."""
        problems = {cell: own for cell, own in self.problems.items() if not self._uncovered[cell]}
        return entry_of(np.arange(len(self.sampled)), self.columns, problems, ~self._uncovered)

    def reach(self, cells: Cells, allowed: float) -> Entry:
        """Estimates for other cells, from the anchors as they stand."""
        if self._mixture is None or self._mixture.has_walls:
            return entry_of(np.arange(cells.size), {}, {}, done=False)
        if can_interpolate(cells):
            pooled = interpolate(self._mixture, cells, self.job.precision)
        else:
            pooled = self._mixture.reweight(cells)
        is_short = pooled.variance > allowed
        done = pooled.covered & (~is_short | self._is_spent)
        problems = {
            int(at): judge({"tension": pooled.tension[at], "shortfall": 2 * is_short[at]})
            for at in np.flatnonzero(done & (is_short | (pooled.tension > 0)))
        }
        return entry_of(np.arange(cells.size), _columns(pooled), problems, done)

    def survey(self, allowed: float) -> bool:
        """Reweight every cell, unless that is done. Returns whether it changed anything."""
        others = np.setdiff1d(np.flatnonzero(~self.sampled), self._scouts)
        if self._surveyed or not len(others):
            return False
        self._surveyed = True
        self._look(others)
        failing = others[self._uncovered[others] | (self.variance[others] > allowed)]
        worst = others[np.argsort(self.variance[others])[-4:]]
        self._scouts = np.unique([*self._scouts, *worst, *self._spread(failing, _NUM_SCOUTS)])
        if self._view is not None:
            cells, pooled = self._view
            kept = self.sampled[cells] | np.isin(cells, self._scouts)
            self._view = cells[kept], PooledCells(*(field[kept] for field in pooled))
        return True

    def _refine_pool(self, allowed: float) -> bool:
        scouts = self._scouts[~self.sampled[self._scouts]]
        lacking = self._uncovered[scouts]
        if self._view is not None and len(self.anchors) < _MAX_POOLED_ANCHORS // 2:
            # Past this point a new anchor costs less than the draws that would make up for it.
            cells, pooled = self._view
            dear = pooled.own_variance > np.maximum(6 * allowed, pooled.variance / 2)
            lacking = lacking | np.isin(scouts, cells[dear])
        if lacking.any():
            sound = len(self._mixture.cells) if self._mixture else 0
            has_walls = self._mixture is not None and self._mixture.has_walls
            if len(self.anchors) < _MAX_POOLED_ANCHORS and not has_walls:
                count = math.ceil(lacking.mean() * len(self.anchors) * (1 if sound else 2))
                self._add(self._spread(scouts[lacking], count))
                return True
        if self._mixture is None or self._view is None:
            return False
        # The cheapest draws that meet a target give each anchor a number in proportion to the
        # standard deviation of one of its draws.
        pooled = self._view[1]
        parts = pooled.parts[(pooled.variance > allowed) & pooled.covered]
        spread = np.sqrt(parts * [anchor.num_draws for anchor in self._mixture.anchors])
        needs = spread * spread.sum(axis=1, keepdims=True) / (allowed * _MARGIN)
        plans = zip(self._mixture.anchors, needs.max(axis=0, initial=0), strict=True)
        return any([anchor.want(need) for anchor, need in plans])  # noqa: C419

    def _look(self, others: Any = ()) -> None:
        cells = np.append(self._scouts[~self.sampled[self._scouts]], others).astype(int)
        if self._mixture is not None:
            cells = np.concatenate([self._mixture.cells, cells])
        pooled = self._reweight(cells)
        self._view = None if pooled is None else (cells, pooled)

    def _reweight(self, cells: np.ndarray) -> PooledCells | None:
        if self._mixture is None:
            self._uncovered[cells] = True
            return None
        pooled = self._mixture.reweight(self.part.cells.take(cells), cells)
        for name, values in _columns(pooled).items():
            if name != "route":
                self.columns[name][cells] = values
        self._uncovered[cells] = ~pooled.covered
        for cell in self.problems.keys() & cells.tolist():
            del self.problems[cell]
        for index in np.flatnonzero(pooled.tension):
            self.problems[int(cells[index])] = judge({"tension": pooled.tension[index]})
        return pooled

    def _copy(self, cell: int, anchor: Anchor) -> None:
        self.log_ml[cell], self.variance[cell] = anchor.log_ml, anchor.variance
        self.problems[cell], self._uncovered[cell] = anchor.problems, False
        self.columns["route"][cell] = anchor.route
        for name in DIAGNOSTICS:
            self.columns[name][cell] = anchor.diagnostics.get(name, np.nan)

    def _add(self, cells: np.ndarray) -> None:
        self.sampled[cells] = True
        for cell in cells.tolist():
            self.anchors[cell] = self._make_anchor(cell)
            self.anchors[cell].keep = self._share_draws

    def _spread(self, cells: np.ndarray, count: int) -> np.ndarray:
        """Up to ``count`` of the cells, each as far as can be from the anchors and the others."""
        if len(cells) <= count:
            return cells
        places, chosen = self._places[cells], []
        distance = np.full(len(cells), np.inf)
        for anchor in self.anchors:
            distance = np.minimum(distance, np.sum((places - self._places[anchor]) ** 2, axis=1))
        for _ in range(count):
            chosen.append(distance.argmax())
            distance = np.minimum(distance, np.sum((places - places[chosen[-1]]) ** 2, axis=1))
        return np.unique(cells[chosen])


def _columns(pooled: PooledCells) -> dict[str, Any]:
    return {
        "log_ml": pooled.log_ml,
        "variance": pooled.variance,
        "route": REWEIGHTED,
        "weight_ess": pooled.ess,
        "pareto_k": pooled.pareto_k,
    }
