"""A cell whose modes are bridged one by one, each in a row of its own, and then added up."""

import itertools
from typing import Any

import numpy as np

from jaxbf._checks import judge
from jaxbf._estimate.anchors import Anchors, KeptDraws
from jaxbf._estimate.table import Problems
from jaxbf._estimators import policy

_NUM_COMPARED, _MAX_DENSE_DIM = 1024, 128


class Split:
    """The ``row`` of a cell, and the ``rows`` of its parts.

    Attributes
    ----------
    log_share
        Of each part. One whose chains went over to another's mode has none.
    is_clear
        Whether any two parts that matter are either the same mode, or well apart.
    """

    def __init__(self, anchors: Anchors, row: int, rows: np.ndarray) -> None:
        self._anchors, self.row, self.rows = anchors, row, rows
        self.log_share, self.is_clear = np.zeros(len(rows)), True
        self._is_repeat, self._state = np.zeros(len(rows), bool), b""

    @property
    def _counted(self) -> np.ndarray:
        return ~(self.log_share < -policy.NEGLIGIBLE_LOG_SHARE)

    @property
    def leader(self) -> int:
        """The row of the heaviest part."""
        return int(self.rows[np.argmax(self.log_share)])

    def prune(self) -> None:
        """Stop the parts that are too light to matter, whatever their diagnostics."""
        anchors = self._anchors
        log_ml, variance = (anchors.column(name)[self.rows] for name in ("log_ml", "variance"))
        ceiling = log_ml + policy.FLOOR_ERRORS * (np.sqrt(variance) + variance)
        is_light = ceiling < np.fmax.reduce(log_ml) - policy.NEGLIGIBLE_LOG_SHARE
        anchors.given_up[self.rows[is_light]] = True

    def combine(self) -> bool:
        """Fill in the cell's row from those of its parts. Returns whether that has changed."""
        anchors, rows = self._anchors, self.rows
        if (state := anchors.values[:, rows].tobytes()) == self._state:
            return False
        self._state = state
        self._weigh()
        if not np.isfinite(self.log_share.max()):
            anchors.given_up[self.row] = anchors.is_flagged[self.row] = True
            return False
        # Of two parts in one mode, keeping the higher would bias the sum.
        order = np.argsort(anchors.is_flagged[rows], kind="stable")
        draws = {at: _thinned(anchors.kept(rows[at]).draws) for at in order[self._counted[order]]}
        self.is_clear = True
        for first, second in itertools.combinations(draws, 2):
            if not self._is_repeat[[first, second]].any():
                self._is_repeat[second] = _are_same(draws[first], draws[second])
                self.is_clear &= self._is_repeat[second] or _are_apart(draws[first], draws[second])
        anchors.given_up[rows[self._is_repeat]] = True
        log_ml, counted = self._weigh(), rows[self._counted]
        anchors.values[:, self.row] = anchors.values[:, self.leader]
        anchors.column("log_ml")[self.row] = log_ml
        anchors.column("variance")[self.row] = self._variances().sum()
        anchors.column("num_draws")[self.row] = anchors.num_draws[counted].sum()
        anchors.num_draws[self.row] = anchors.num_draws[counted].max()
        anchors.cost[self.row] = anchors.cost[counted].mean()
        anchors.is_flagged[self.row] = bool(self.problems())
        return True

    def want(self, ratio: float) -> bool:
        """Plan so many times the draws, for the parts that make most of the error."""
        variances, anchors = self._variances(), self._anchors
        rows = self.rows[(variances > 0.1 * variances.mean()) | (self.rows == self.leader)]
        return anchors.want(rows, ratio * anchors.num_draws[rows])

    def diagnostics(self) -> dict[str, Any]:
        """Those of the heaviest part, and of the search."""
        anchors, row = self._anchors, [self.row]
        found = anchors.search_diagnostics(
            row, *(anchors.column(x)[row] for x in ("log_ml", "variance"))
        )
        own = {name: x.item() for name, x in found.items()} | {"entangled": int(not self.is_clear)}
        own["num_draws"] = int(np.nan_to_num(anchors.column("num_draws")[self.row]))
        return anchors.diagnostics(self.leader) | own

    def problems(self) -> Problems:
        """Those of the cell, and one of each kind from the parts that matter."""
        parts = self._anchors.problems(self.rows[self._counted]).values()
        found = itertools.chain(*parts, judge(self.diagnostics(), self._anchors.job.effort.min_ess))
        return tuple({problem.code: problem for problem in found}.values())

    def kept(self) -> KeptDraws:
        """Chains that draw from the parts in proportion to their masses."""
        anchors, shares = self._anchors, np.exp(self.log_share[self._counted])
        num_chains, parts = (
            anchors.job.num_chains,
            [anchors.kept(r).draws for r in self.rows[self._counted]],
        )
        draws = np.empty_like(max(parts, key=len))
        chains = draws.reshape(num_chains, -1, draws.shape[-1])
        rng = anchors.job.stream(self.row, len(draws))
        labels = rng.choice(len(parts), chains.shape[:2], p=shares / shares.sum())
        for at, part in enumerate(parts):
            own, (chain, draw) = (
                part.reshape(num_chains, -1, part.shape[-1]),
                np.nonzero(labels == at),
            )
            chains[chain, draw] = own[chain, draw * own.shape[1] // chains.shape[1]]
        log_ml, variance = (anchors.column(name)[self.row] for name in ("log_ml", "variance"))
        return KeptDraws(
            draws, np.zeros(len(draws)), None, log_ml, variance, anchors.num_draws[self.row]
        )

    def _weigh(self) -> float:
        log_ml = np.where(self._is_repeat, -np.inf, self._anchors.column("log_ml")[self.rows])
        with np.errstate(invalid="ignore"):
            self.log_share = log_ml - (total := np.logaddexp.reduce(log_ml))
        return total

    def _variances(self) -> np.ndarray:
        return np.exp(2 * self.log_share) * self._anchors.column("variance")[self.rows]


def _thinned(draws: np.ndarray) -> np.ndarray:
    flat = draws.reshape(-1, draws.shape[-1])
    return flat[:: max(len(flat) // _NUM_COMPARED, 1)]


def _are_same(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two sets of (n, dim) draws have like quartiles in every coordinate."""
    quartiles = np.stack([np.quantile(x, [0.25, 0.5, 0.75], axis=0) for x in (first, second)])
    spread = np.min(quartiles[:, 2] - quartiles[:, 0], axis=0)
    return bool(np.all(np.abs(quartiles[0] - quartiles[1]) < policy.SAME_MODE_GAP * spread))


def _are_apart(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether a coordinate, or Fisher's discriminant, parts two sets of (n, dim) draws."""
    spread = np.sqrt(first.var(axis=0) + second.var(axis=0)) + 1e-300
    first, second = first / spread, second / spread
    direction = first.mean(axis=0) - second.mean(axis=0)
    if len(direction) <= _MAX_DENSE_DIM:
        covariance = np.cov(first.T) + np.cov(second.T) + 1e-6 * np.eye(len(direction))
        direction = np.linalg.solve(covariance, direction)
    tails = [policy.MAX_MODE_OVERLAP, 1 - policy.MAX_MODE_OVERLAP]
    (low, high), (other_low, other_high) = (
        np.quantile(np.column_stack([x, x @ direction]), tails, axis=0) for x in (first, second)
    )
    return bool(np.any((low > other_high) | (other_low > high)))
