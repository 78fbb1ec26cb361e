"""Some cells of one model: which get draws of their own, and how many draws those need."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist

from jaxbf._checks import OUT_OF_TIME, judge
from jaxbf._engine import SEGMENT
from jaxbf._estimate.anchors import Anchors
from jaxbf._estimate.errors import Denominator
from jaxbf._estimate.interpolation import can_interpolate, interpolate
from jaxbf._estimate.mixture import Mixture, PooledCells
from jaxbf._estimate.plan import landmarks, ranks
from jaxbf._estimate.surveys import follow_modes
from jaxbf._estimate.table import COLUMNS, Entry, entry_of
from jaxbf._estimators import policy
from jaxbf._estimators.contract import REWEIGHTED
from jaxbf._model import Cells, Part


class Pool:
    """Estimates for the cells of one `Part`, improved round by round.

    A cell is an *anchor*, with draws of its own, or is *reweighted* from the anchors' draws.
    Rounds look only at a few *scouts* among the reweighted cells, until those are satisfied.
    Without ``share_draws`` every cell is an anchor.

    Attributes
    ----------
    rows
        Each anchor's row of ``anchors``, which ``add_fn`` gives for some cells; -1 for others.
    denominator
        The pool of a lone cell, if the errors to meet are those of the ratios to that.
    variance
        Of those ratios, or else of the cells' own estimates.
    """

    def __init__(
        self, anchors: Anchors, part: Part, add_fn: Callable[[Cells], np.ndarray], share_draws: bool
    ) -> None:
        self.job, self.anchors, self.part, self._add_fn = anchors.job, anchors, part, add_fn
        self._share_draws, size = share_draws, part.cells.size
        self.columns = {name: np.full(size, np.nan) for name in COLUMNS}
        self.variance = np.full(size, np.nan)
        self.denominator: Pool | None = None
        self.columns["route"][:] = REWEIGHTED
        self.problems: dict[int, Any] = {}
        self.sampled = np.zeros(size, bool)
        self.rows = np.full(size, -1)
        self._uncovered = np.zeros(size, bool)
        self._mixture: Mixture | None = None
        self._view: tuple[np.ndarray, PooledCells] | None = None
        self._surveyed = not share_draws
        self._is_spent = False
        self._state: Any = None
        self._scouts = np.zeros(0, int)
        self._terms = np.zeros((0, 0))
        self._places = ranks(part, np.arange(size)) if share_draws else np.zeros((size, 0))
        self._first_anchors()

    def _first_anchors(self) -> None:
        cells = np.arange(len(self.sampled))
        self._add(landmarks(self._places) if self._share_draws else cells)
        if self._share_draws:
            self._scouts = self._spread(cells, policy.NUM_SCOUTS)

    @property
    def worst(self) -> float:
        """The largest variance among the cells that have no problem."""
        usable = np.isfinite(self.variance) & ~self._uncovered
        usable[[cell for cell, problems in self.problems.items() if problems]] = False
        return float(self.variance.max(where=usable, initial=0))

    def update(self) -> None:
        """Take in what the anchors have gathered since the last round."""
        anchors, cells, rows = self.anchors, np.flatnonzero(self.sampled), self.rows[self.sampled]
        watched = self._watched()
        state = anchors.cost[watched].tobytes(), anchors.num_draws[watched].tobytes()
        if state == self._state:
            return
        self._state, self._uncovered[cells] = state, False
        for name, column in self.columns.items():
            column[cells] = anchors.column(name)[rows]
        self.variance[cells] = self.columns["variance"][cells]
        for cell, other in self._denominators(cells).items():
            own = anchors.log_weights(self.rows[cell])
            self.variance[cell] = other.lone_ratio_variance(self.variance[cell], own)
        self.problems = {cell: own for cell, own in self.problems.items() if not self.sampled[cell]}
        self.problems |= {int(cells[at]): own for at, own in anchors.problems(rows).items()}
        if self._share_draws:
            # The last round's copies of the draws go before the next are made.
            self._mixture = None
            sound = {
                c: anchors.kept(self.rows[c]) for c in cells[~anchors.is_flagged[rows]].tolist()
            }
            below = (below := self._below()) and below.in_rows(SEGMENT)
            self._mixture = Mixture(self.job, self.part.cells, sound, below) if sound else None
            self._surveyed = False
            self._look()

    def refine(self, allowed: float) -> bool:
        """Plan more anchors or more draws for this variance. Returns whether there are any."""
        anchors, rows = self.anchors, self.rows[self.sampled]
        if self._even_out():
            return True
        if self._share_draws:
            is_planned = self._refine_pool(allowed)
        else:
            is_planned = anchors.want_variance(rows, allowed, self.variance)
        return self._even_out() or is_planned

    def _even_out(self) -> bool:
        """Plan as many draws for each, and the denominator, as for any: errors cancel by draw."""
        if self.denominator is None:
            return False
        rows = np.append(self.rows[self.sampled], self.denominator.rows)
        paired = [row for row in rows[:-1] if self.anchors.log_weights(row) is not None]
        if self.anchors.log_weights(rows[-1]) is None:
            paired = []
        return self.anchors.want_as_many(np.array([*paired, rows[-1]]), rows[:-1])

    def _watched(self) -> np.ndarray:
        """The anchors that the estimates depend on."""
        rows = self.rows[self.sampled]
        return np.append(rows, self.denominator.rows) if self.denominator else rows

    def _estimate_of(self, row: int) -> Denominator | None:
        if self.anchors.is_flagged[row]:
            return None
        log_ml, variance = (self.anchors.column(name)[row] for name in ("log_ml", "variance"))
        return Denominator(log_ml, variance, self.anchors.log_weights(row))

    def _denominators(self, cells: np.ndarray) -> dict[int, Denominator]:
        """The estimate that each of these anchors is divided by, where there is a sound one."""
        return {} if (below := self._below()) is None else dict.fromkeys(cells.tolist(), below)

    def _below(self) -> Denominator | None:
        """The denominator's estimate, if there is a sound one."""
        found = self._estimate_of(self.denominator.rows[0]) if self.denominator else None
        if found is None:
            return None
        own = map(self.anchors.log_weights, self.rows[self.sampled])
        sizes = [0 if weights is None else weights.size for weights in own]
        return found.first(max(sizes)) if all(sizes) else found

    def _with_ratios(self, columns: dict[str, Any], variance: np.ndarray) -> dict[str, Any]:
        if (below := self._below()) is None:
            return columns
        return columns | {"log_ratio": columns["log_ml"] - below.log_ml, "ratio_variance": variance}

    def close(self, allowed: float) -> None:
        """Flag the cells that the budget of draws has left short."""
        if self._mixture is not None and self._mixture.has_walls:
            self._uncovered = ~self.sampled
        for cell in np.flatnonzero((self.variance > allowed) & ~self._uncovered).tolist():
            self._is_spent |= not self.problems.get(cell)
            self.problems[cell] = self.problems.get(cell) or judge({"shortfall": math.inf})

    def cut_short(self) -> None:
        """Estimate every cell from the anchors as they stand, and flag them all."""
        if (
            self._share_draws
            and (has_draws := self.anchors.num_draws[self.rows] > 0)[self.sampled].any()
        ):
            # An anchor without draws is better off reweighted.
            self.sampled &= has_draws
        self._state = None
        self.update()
        self.survey(math.inf)
        self.close(math.inf)
        for cell in range(len(self.sampled)):
            self.problems[cell] = tuple(dict.fromkeys(OUT_OF_TIME + self.problems.get(cell, ())))

    def entry(self) -> Entry:
        """The cells' estimates. Those that the anchors do not cover are not done."""
        problems = {cell: own for cell, own in self.problems.items() if not self._uncovered[cell]}
        columns = self._with_ratios(self.columns, self.variance)
        return entry_of(np.arange(len(self.sampled)), columns, problems, ~self._uncovered)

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
        columns = self._with_ratios(_columns(pooled), pooled.variance)
        return entry_of(np.arange(cells.size), columns, problems, done)

    def survey(self, allowed: float) -> bool:
        """Reweight every cell, unless that is done. Returns whether it changed anything."""
        others = np.setdiff1d(np.flatnonzero(~self.sampled), self._scouts)
        if self._surveyed or not len(others):
            return False
        self._surveyed = True
        self._look(others)
        failing = others[self._uncovered[others] | (self.variance[others] > allowed)]
        worst = others[np.argsort(self.variance[others])[-4:]]
        self._scouts = np.unique([*self._scouts, *worst, *self._spread(failing, policy.NUM_SCOUTS)])
        if self._view is not None:
            cells, pooled = self._view
            kept = self.sampled[cells] | np.isin(cells, self._scouts)
            self._view = cells[kept], PooledCells(*(field[kept] for field in pooled))
        return True

    def _refine_pool(self, allowed: float) -> bool:
        scouts = self._scouts[~self.sampled[self._scouts]]
        lacking = self._uncovered[scouts]
        if self._view is not None and self.sampled.sum() < policy.MAX_ANCHORS // 2:
            cells, pooled = self._view
            is_full = self.anchors.is_full(self.rows[self.sampled])
            limit = policy.dear_variance(self.job.shares_noise, is_full) * allowed
            dear = pooled.own_variance > np.maximum(limit, pooled.variance / 2)
            lacking = lacking | np.isin(scouts, cells[dear])
        if lacking.any():
            sound = len(self._mixture.cells) if self._mixture else 0
            has_walls = self._mixture is not None and self._mixture.has_walls
            if self.sampled.sum() < policy.MAX_ANCHORS and not has_walls:
                count = math.ceil(lacking.mean() * self.sampled.sum() * (1 if sound else 2))
                self._add(self._spread(scouts[lacking], count))
                return True
        if self._mixture is None or self._view is None:
            return False
        # The cheapest draws that meet a target give each anchor a number in proportion to the
        # standard deviation of one of its draws.
        pooled = self._view[1]
        parts = pooled.parts[(pooled.variance > allowed) & pooled.covered]
        spread = np.sqrt(parts * [anchor.num_draws for anchor in self._mixture.anchors])
        needs = spread * spread.sum(axis=1, keepdims=True) / (allowed * policy.MARGIN)
        return self.anchors.want(self.rows[self._mixture.cells], needs.max(axis=0, initial=0))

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
        pooled, self._terms = self._mixture.reweight_with_terms(self.part.cells.take(cells), cells)
        pooled.covered[self._miss_a_mode(self._mixture, cells, pooled)] = False
        for name, values in _columns(pooled).items():
            if name != "route":
                self.columns[name][cells] = values
        self._uncovered[cells], self.variance[cells] = ~pooled.covered, pooled.variance
        for cell in self.problems.keys() & cells.tolist():
            del self.problems[cell]
        for index in np.flatnonzero(pooled.tension):
            self.problems[int(cells[index])] = judge({"tension": pooled.tension[index]})
        return pooled

    def _miss_a_mode(self, mixture: Mixture, cells: np.ndarray, pooled: PooledCells) -> np.ndarray:
        """The places of the cells that have mass where the pool has no draws.

        No weight shows that, so each cell climbs from the modes of the nearest anchors.
        """
        known = {
            cell: own
            for cell in np.flatnonzero(self.sampled).tolist()
            if (own := self.anchors.findings.get(self.rows[cell])) and len(own.log_share) > 1
        }
        places = np.flatnonzero(pooled.covered & ~self.sampled[cells])
        if not (known and len(places)):
            return places[:0]
        nearest = cdist(self._places[cells[places]], self._places[list(known)]).argsort(axis=1)
        targets = self.part.cells.take(cells[places])
        ends, matters = follow_modes(self.job, targets, list(known.values()), nearest[:, :2])
        log_weights = (ends.log_density - pooled.log_ml[places, None])[matters]
        matters[matters] = log_weights - mixture.log_density(ends.position[matters]) > math.log(
            policy.UNSEEN_WEIGHT
        )
        return places[matters.any(axis=1)]

    def _add(self, cells: np.ndarray) -> None:
        self.sampled[cells], self.rows[cells] = True, self._add_fn(self.part.cells.take(cells))

    def _spread(self, cells: np.ndarray, count: int) -> np.ndarray:
        """Up to ``count`` of the cells, each as far as can be from the anchors and the others."""
        if len(cells) <= count:
            return cells
        places, chosen = self._places[cells], []
        distance = np.full(len(cells), np.inf)
        for anchor in np.flatnonzero(self.sampled):
            distance = np.minimum(distance, np.sum((places - self._places[anchor]) ** 2, axis=1))
        for _ in range(count):
            chosen.append(distance.argmax())
            distance = np.minimum(distance, np.sum((places - places[chosen[-1]]) ** 2, axis=1))
        return np.unique(cells[chosen])


def _columns(pooled: PooledCells) -> dict[str, Any]:
    return {
        "log_ml": pooled.log_ml,
        "variance": pooled.alone,
        "route": REWEIGHTED,
        "weight_ess": pooled.ess,
        "pareto_k": pooled.pareto_k,
    }
