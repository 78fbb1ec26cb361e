"""The cells that have draws of their own: a table on the host, and blocks on the device."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbf._checks import judge
from jaxbf._engine import SEGMENT, Block
from jaxbf._estimate.table import COLUMNS, Problems
from jaxbf._estimators import ESTIMATORS, policy
from jaxbf._estimators.contract import Estimator
from jaxbf._estimators.job import Job
from jaxbf._estimators.monitor import name_sites
from jaxbf._model import Cells
from jaxbf.core._bridge import bridge_influence


class GivenDraws(NamedTuple):
    """A fit's (chain, draw, dim) draws, and the share of them that diverged.

    Attributes
    ----------
    is_proven, is_vetted
        Whether they are known to be this posterior's, and whether they are past the search for
        modes that they miss.
    """

    positions: np.ndarray
    divergent: float
    is_proven: bool
    is_vetted: bool


class Request(NamedTuple):
    """Cells that are yet to be put in a block, with their rows of the table."""

    cells: Cells
    streams: np.ndarray
    rows: np.ndarray
    estimator: str
    given: GivenDraws | None


class KeptDraws(NamedTuple):
    """What a pool needs of an anchor.

    Attributes
    ----------
    draws : (segment, draw, dim)
    influence : (segment,)
        Each segment's part in the error of ``log_ml``.
    draw_density
        The distribution of the draws, or ``None`` for the posterior.
    log_weights : (segment, draw)
        If the draws stand for the posterior only with weights: those of all, kept or not.
    """

    draws: np.ndarray
    influence: np.ndarray
    draw_density: Any
    log_ml: float
    variance: float
    num_draws: float
    log_weights: np.ndarray | None = None


@dataclass(eq=False)
class Batch:
    """A block of cells that have come the same way, and their rows of the table.

    Attributes
    ----------
    chains
        The `Chains` that an estimator is to start from, once the search has placed them.
    state, summary
        The estimator's, and its latest result.
    """

    block: Block
    rows: np.ndarray
    estimator: str
    chains: Any = None
    num_repairs: int = 0
    given: GivenDraws | None = None
    state: Any = None
    needs_warm_up: bool = False
    summary: dict[str, Any] = field(default_factory=dict)


class Anchors:
    """A row for each cell, in columns that are attributes.

    Attributes
    ----------
    values : (column, row)
        The estimates, as `COLUMNS`.
    wanted
        The number of draws to reach.
    cost, wasted
        The budget that is spent, and the part of it that went on discarded draws.
    restarts
        How often the draws were begun afresh.
    keeps
        Whether to store draws, for other cells to reweight.
    has_diverged, was_apart
        What was wrong with draws that were discarded.
    is_part
        Whether the row is one mode of a cell, and not a cell.
    findings, splits
        By row: the `Findings` of the cells that were surveyed, and the `Split` of those in parts.
    """

    def __init__(self, job: Job, estimators: Mapping[str, Estimator] = ESTIMATORS) -> None:
        self.job, self.estimators = job, estimators
        self.requests: list[Request] = []
        self.batches: list[Batch] = []
        self.values = np.zeros((len(COLUMNS), 0))
        self.num_draws, self.wanted, self.cost, self.wasted, self.max_draws = np.zeros((5, 0))
        self.restarts = np.zeros(0)
        self.keeps, self.given_up, self.is_flagged = np.zeros((3, 0), bool)
        self.has_diverged, self.was_apart, self.is_part = np.zeros((3, 0), bool)
        self.findings: dict[int, Any] = {}
        self.splits: dict[int, Any] = {}
        self._reasons: dict[int, Problems] = {}
        self._segments: dict[int, tuple[list[np.ndarray], list[np.ndarray]]] = {}

    def add(
        self, cells: Cells, side: int, estimator: str, given: GivenDraws | None, keep: bool
    ) -> np.ndarray:
        """Ask for these cells to be sampled. Returns their rows."""
        rows, streams = self.add_rows(cells.size, estimator, keep), self.job.streams(cells, side)
        self.requests.append(Request(cells, streams, rows, estimator, given))
        return rows

    def add_rows(self, count: int, estimator: str, keep: bool) -> np.ndarray:
        """Make room for so many more."""
        job, rows = self.job, len(self.cost) + np.arange(count)
        self.values = np.pad(self.values, ((0, 0), (0, count)), constant_values=np.nan)
        for name, column in list(vars(self).items()):
            if isinstance(column, np.ndarray) and column.ndim == 1:
                setattr(self, name, np.pad(column, (0, count)))
        self.max_draws[rows], self.keeps[rows] = (job.method or job.effort).max_draws, keep
        self.restart(rows, estimator)
        return rows

    def column(self, name: str) -> np.ndarray:
        """One of the `COLUMNS`."""
        return self.values[COLUMNS.index(name)]

    @property
    def can_grow(self) -> np.ndarray:
        return ~self.given_up & (self.cost < self.max_draws)

    def outstanding(self, rows: Any = slice(None)) -> np.ndarray:
        """The draws that are still to come. Two segments are needed, whatever the budget."""
        is_needed = ~self.given_up & (self.num_draws < 2 * SEGMENT * self.job.num_chains)
        return (np.maximum(self.wanted - self.num_draws, 0) * (self.can_grow | is_needed))[rows]

    def want(self, rows: np.ndarray, goals: np.ndarray) -> bool:
        """Plan for about so many draws in all. Returns whether that is more than now for any."""
        is_more = self.can_grow[rows] & (goals > self.num_draws[rows])
        rows, goals = rows[is_more], goals[is_more]
        is_split = np.isin(rows, list(self.splits))
        parts = zip(rows[is_split], goals[is_split] / self.num_draws[rows[is_split]], strict=True)
        has_parts = any([self.splits[row].want(ratio) for row, ratio in parts])  # noqa: C419
        rows, goals = rows[~is_split], goals[~is_split]
        stage = policy.next_stage(self.num_draws[rows], goals)
        self.wanted[rows] = np.maximum(self.wanted[rows], stage)
        return bool(len(rows)) or has_parts

    def want_variance(self, rows: np.ndarray, allowed: float, variance: Any = None) -> bool:
        """`want` the draws that bring each cell's variance, or the one given for it, to a limit."""
        ratios = (self.column("variance")[rows] if variance is None else variance) / allowed
        return self.want(
            rows, np.where(ratios > 1, ratios / policy.MARGIN, 0) * self.num_draws[rows]
        )

    def want_as_many(self, rows: np.ndarray, leaders: np.ndarray) -> bool:
        """Plan for as many draws as any of the leaders has, or is to have."""
        goal = np.maximum(self.wanted, self.num_draws)[leaders].max(
            where=~self.given_up[leaders], initial=0
        )
        rows = rows[
            self.can_grow[rows] & (self.num_draws[rows] < goal) & ~np.isin(rows, list(self.splits))
        ]
        self.wanted[rows] = goal
        return bool(len(rows))

    def restart(self, rows: np.ndarray, estimator: str) -> None:
        """Discard any draws, and go on with this estimator."""
        self.wanted[rows] = policy.first_draws(estimator, self.job.effort) or self.job.first_draws
        if estimator.endswith("path") and self.job.method is None:
            self.max_draws[rows] = self.job.effort.max_path_draws
        self.num_draws[rows], self.wasted[rows], self.values[:, rows] = 0, self.cost[rows], np.nan
        self.restarts[rows] += 1
        self.column("route")[rows] = self.estimators[estimator].route
        for row in rows[self.keeps[rows]].tolist():
            self._segments[row] = [], []

    def abandon(self, rows: np.ndarray, reason: Problems) -> None:
        """Flag cells that have no diagnostics to say why."""
        self.given_up[rows] = self.is_flagged[rows] = True
        self._reasons |= dict.fromkeys(rows.tolist(), reason)

    def store(self, block: Block, rows: np.ndarray, segments: Any) -> None:
        """Keep the `Step.segments` of those of a block's active cells that a pool needs."""
        places = np.flatnonzero(block.active & self.keeps[rows])
        for draws, terms in block.fetch(segments) if len(places) else ():
            for at in places:
                kept, all_terms = self._segments[rows[at]]
                if len(kept) * draws[at].size < policy.MAX_KEPT_NUMBERS:
                    kept.append(draws[at].copy())
                all_terms += [] if terms is None else [terms[at]]

    def is_full(self, rows: np.ndarray) -> bool:
        """Whether any of these cells has stopped storing its draws."""
        stored = (self._segments.get(row, ([], []))[0] for row in rows.tolist())
        return any(sum(x.size for x in own) >= policy.MAX_KEPT_NUMBERS for own in stored)

    def release(self, row: int) -> None:
        """Forget a cell's stored draws, which makes room for further ones."""
        self._segments[row][0].clear()

    def has_draws(self, row: int) -> bool:
        """Whether a cell has an estimate, and stored draws behind it."""
        is_stored = row in self.splits or bool(self._segments.get(row, ([], []))[0])
        return is_stored and row not in self._reasons and np.isfinite(self.column("log_ml")[row])

    def kept(self, row: int) -> KeptDraws:
        """The stored draws of a cell, chain after chain."""
        if row in self.splits:
            return self.splits[row].kept()
        (batch, at), (segments, terms) = self._find(row), self._segments[row]
        # Weighted draws stay in the order of their weights.
        draws = np.stack(segments, axis=int(self.log_weights(row) is None))
        variance = self.column("variance")[row]
        influence = np.zeros(draws.shape[:2])
        if terms:
            influence = bridge_influence(np.stack(terms, axis=1))
            influence = influence * np.sqrt(variance) / (np.linalg.norm(influence) + 1e-300)
        lone = batch.block.only(batch.rows == row)
        density = lone.fetch(self.estimators[batch.estimator].draw_density(batch.state))
        return KeptDraws(
            draws.reshape(-1, *draws.shape[2:]),
            influence[:, : draws.shape[1]].ravel(),
            jax.tree.map(lambda x: x[at], density),
            self.column("log_ml")[row],
            variance,
            self.num_draws[row],
            None if (own := self.log_weights(row)) is None else own.reshape(-1, SEGMENT),
        )

    def log_weights(self, row: int) -> np.ndarray | None:
        """A cell's `Estimator.log_weights`."""
        return self._ask(row, "log_weights")

    def modes(self, row: int) -> tuple[np.ndarray, np.ndarray] | None:
        """A cell's `Estimator.modes`."""
        return self._ask(row, "modes")

    def _ask(self, row: int, name: str) -> Any:
        if row in self.splits or row in self._reasons or not self.num_draws[row]:
            return None
        batch, at = self._find(row)
        return getattr(self.estimators[batch.estimator], name)(batch.state, at)

    def diagnostics(self, row: int) -> dict[str, Any]:
        """All that a cell's estimator reports, but for its estimate."""
        if row in self._reasons:
            return {}
        if row in self.splits:
            return self.splits[row].diagnostics()
        batch, at = self._find(row)
        own = jax.tree.map(lambda column: column[at], batch.summary)
        path = own.pop("path", None)
        hidden = {"log_ml", "mcse", "squeeze"} | (
            {"relapse"} if not self.has_diverged[row] else set()
        )
        found = name_sites(
            batch.block.cells.density, {k: x for k, x in own.items() if k not in hidden}
        )
        return found | (
            {"path": {k: x[: found["num_rungs"]] for k, x in path.items()}} if path else {}
        )

    def problems(self, rows: np.ndarray) -> dict[int, Problems]:
        """Those of the flagged cells, by position among the rows."""
        return {
            at: self._problems_of(int(rows[at]))
            for at in np.flatnonzero(self.is_flagged[rows]).tolist()
        }

    def search_diagnostics(self, rows: Any, log_ml: Any, variance: Any) -> dict[str, np.ndarray]:
        """What the surveys say of some rows' estimates, if any of them had one."""
        if not np.isin(rows, list(self.findings)).any():
            return {}
        own = [self.findings.get(row) for row in rows]
        floor = np.array([-np.inf if x is None else x.floor for x in own])
        return {
            "missed": np.fmax(floor - log_ml - policy.FLOOR_ERRORS * np.sqrt(variance), 0),
            "unsettled": np.array([x is not None and x.survey.is_unsettled for x in own], int),
        }

    def _problems_of(self, row: int) -> Problems:
        if row in self.splits and row not in self._reasons:
            return self.splits[row].problems()
        return self._reasons.get(row) or judge(self.diagnostics(row), self.job.effort.min_ess)

    def _find(self, row: int) -> tuple[Batch, int]:
        return next(
            (batch, at)
            for batch in self.batches
            for at in np.flatnonzero(batch.block.active & (batch.rows == row)).tolist()
        )
