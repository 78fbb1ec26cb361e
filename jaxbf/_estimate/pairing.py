"""Two models over a grid that changes both, sampled at the same cells from the same numbers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxbf._checks import judge
from jaxbf._estimate.anchors import Anchors
from jaxbf._estimate.errors import Denominator, variance_of_difference
from jaxbf._estimate.mixture import PooledCells
from jaxbf._estimate.plan import Task
from jaxbf._estimate.pool import Pool
from jaxbf._estimate.sides import Side
from jaxbf._estimators import policy
from jaxbf._model import Cells, Part


def counterpart(task: Task, top: Side, bottom: Side, number: int) -> Task | None:
    """The denominator's cell for each of a task's, if each has just one, and all in one part."""
    if len(task.cells) > policy.MAX_FOCUS or not bottom.parts:
        return None
    ours, theirs = top.table.cell_of_row, bottom.table.cell_of_row
    of_cell = np.zeros(top.table.size, int)
    of_cell[ours] = theirs
    cells = of_cell[top.offsets[task.part] + task.cells]
    parts = np.searchsorted(bottom.offsets, cells, "right") - 1
    if np.any(of_cell[ours] != theirs) or np.ptp(parts):
        return None
    return Task(number, int(parts[0]), cells - bottom.offsets[parts[0]], task.is_pooled)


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

    def _anchor_below(self, cell: int) -> Denominator | None:
        return self._estimate_of(self.follower.rows[cell])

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

    def _with_ratios(self, columns: dict[str, Any], variance: np.ndarray) -> dict[str, Any]:
        ratios = columns["log_ml"] - self.follower.columns["log_ml"]
        is_sound = np.isfinite(ratios)
        is_sound[[cell for cell, own in self.follower.problems.items() if own]] = False
        return columns | {
            "log_ratio": ratios,
            "ratio_variance": np.where(is_sound, variance, np.nan),
        }

    def close(self, allowed: float) -> None:
        self.follower.close(np.inf)
        self._uncovered |= self.follower._uncovered & ~self.sampled
        super().close(allowed)

    def cut_short(self) -> None:
        super().cut_short()
        self.follower.problems = dict(self.problems)
