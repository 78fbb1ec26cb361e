"""Two models over a grid that changes both, sampled at the same cells from the same numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.spatial import KDTree

from jaxbf._checks import judge
from jaxbf._estimate.anchors import Anchors
from jaxbf._estimate.errors import Denominator, variance_of_difference
from jaxbf._estimate.mixture import PooledCells
from jaxbf._estimate.pool import Pool
from jaxbf._estimate.table import COLUMNS, Entry, Table, entry_of
from jaxbf._estimators import policy
from jaxbf._model import Cells, Part

_NEIGHBOURS = 4


def match_cells(top: Table, bottom: Table) -> np.ndarray | None:
    """The denominator's cell for each of the numerator's, if each has just one."""
    of_cell = np.zeros(top.size, int)
    of_cell[top.cell_of_row] = bottom.cell_of_row
    return of_cell if np.array_equal(of_cell[top.cell_of_row], bottom.cell_of_row) else None


class Follower(Pool):
    """A denominator's pool, whose anchors and draws are chosen by a `PairedPool`."""

    def _first_anchors(self) -> None:
        pass


class PairedPool(Pool):
    """A numerator's pool, whose ``variance`` is that of each cell's ratio to its own denominator.

    Attributes
    ----------
    follower
        The denominator's pool, with the same cells in the same order.
    """

    def __init__(
        self,
        anchors: Anchors,
        part: Part,
        add_fn: Callable[[Cells], np.ndarray],
        share_draws: bool,
        follower: Pool,
    ) -> None:
        self.follower = follower
        super().__init__(anchors, part, add_fn, share_draws)

    def _add(self, cells: np.ndarray) -> None:
        self.follower._add(cells)
        super()._add(cells)

    def _watched(self) -> np.ndarray:
        return np.append(self.rows[self.sampled], self.follower.rows[self.sampled])

    def update(self) -> None:
        # A cell that has been cut short is reweighted in both models.
        self.follower.sampled &= self.sampled
        self.follower.update()
        super().update()

    def _denominators(self, cells: np.ndarray) -> dict[int, Denominator]:
        found = {cell: self._estimate_of(self.follower.rows[cell]) for cell in cells.tolist()}
        return {cell: own for cell, own in found.items() if own is not None}

    def _even_out(self) -> bool:
        anchors, rows = self.anchors, self._watched()
        is_paired = np.array([anchors.log_weights(row) is not None for row in rows])
        is_planned = anchors.want_as_many(rows[is_paired], rows[is_paired])
        for own, theirs in rows.reshape(2, -1).T:
            is_planned |= anchors.want_as_many(np.array([theirs]), np.array([own]))
        return is_planned

    def _reweight(self, cells: np.ndarray) -> PooledCells | None:
        own, theirs = super()._reweight(cells), self.follower._reweight(cells)
        if own is None or theirs is None:
            self._uncovered[cells] = True
            return None
        variance = variance_of_difference(
            own.alone, self._terms, theirs.alone, self.follower._terms
        )
        covered, gain = own.covered & theirs.covered, variance / own.alone
        self._uncovered[cells], self.variance[cells] = ~covered, variance
        for at in np.flatnonzero(theirs.tension > own.tension):
            self.problems[int(cells[at])] = judge({"tension": theirs.tension[at]})
        return own._replace(
            variance=variance,
            parts=own.parts * gain[:, None],
            own_variance=own.own_variance * gain,
            covered=covered,
        )

    def entry(self) -> Entry:
        return self._divided(super().entry(), self.follower.entry(), slice(None), self.variance)

    def reach_beside(self, cells: Cells, theirs: Entry, rows: np.ndarray, allowed: float) -> Entry:
        """`reach`, given the denominator's estimates and each cell's row among them.

        Errors change slowly over a grid, so a cell takes the largest of its nearest known cells'.
        """
        own, known = self.reach(cells, np.inf), np.flatnonzero(~self._uncovered)
        if not (own.done.any() and len(known)):
            return own._replace(done=np.zeros(cells.size, bool), problems={})
        tree = KDTree(self._ranked(self.part.cells.take(known)))
        nearest = tree.query(self._ranked(cells), [*range(1, min(len(known), _NEIGHBOURS) + 1)])[1]
        variance = self.variance[known][nearest].max(axis=1)
        variance += 2 * (2 * policy.TILE_TOLERANCE * self.job.precision) ** 2
        is_short = ~(variance <= allowed)
        done = own.done & theirs.done[rows] & (~is_short | self._is_spent)
        short = dict.fromkeys(np.flatnonzero(is_short).tolist(), judge({"shortfall": np.inf}))
        problems = {at: text for at, text in (short | own.problems).items() if done[at]}
        return self._divided(own._replace(done=done, problems=problems), theirs, rows, variance)

    def _ranked(self, cells: Cells) -> np.ndarray:
        """Each cell's inputs, as their ranks among this pool's."""
        ours, others = (
            np.hstack([x.args[at].reshape(x.size, -1)[:, :8] for at in sorted(x.varying)]).T
            for x in (self.part.cells, cells)
        )
        return np.transpose([*map(np.searchsorted, np.sort(ours), others)])

    @staticmethod
    def _divided(own: Entry, theirs: Entry, rows: Any, variance: np.ndarray) -> Entry:
        columns = dict(zip(COLUMNS, own.values, strict=True))
        below = theirs.values[COLUMNS.index("log_ml")].copy()
        below[list(theirs.problems)] = np.nan
        ratios = columns["log_ml"] - below[rows]
        # Without a sound denominator here, the ratio is left to that model's own table.
        columns |= {"log_ratio": ratios, "ratio_variance": variance + 0 * ratios}
        return entry_of(own.cells, columns, own.problems, own.done)

    def close(self, allowed: float) -> None:
        self.follower.close(np.inf)
        self._uncovered |= self.follower._uncovered & ~self.sampled
        super().close(allowed)

    def cut_short(self) -> None:
        super().cut_short()
        self.follower.problems = dict(self.problems)
