"""The pooled draws of some anchors, and what they say of any cell."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxbf import core
from jaxbf._checks import judge
from jaxbf._engine import SEGMENT, bundle
from jaxbf._estimate.anchors import KeptDraws
from jaxbf._estimate.errors import Denominator, lay_out_errors
from jaxbf._estimators import policy
from jaxbf._estimators.job import Job
from jaxbf._model import Cells
from jaxbf._model.distributions import is_inside
from jaxbf.core._diagnostics import tail_index
from jaxbf.core._namespace import log_sum_exp


class PooledCells(NamedTuple):
    """Estimates from the pool, each field with the cell as its leading axis.

    Attributes
    ----------
    variance, alone
        Of the log ratio to the denominator, if the pool has one; and of ``log_ml``.
    parts : (cell, anchor)
        The variance that each anchor's draws contribute.
    own_variance
        The variance of the reweighting alone.
    covered
        Whether the weights are even enough to be trusted.
    tension
        The contradiction among the anchors that the cell relies on, or 0 if there is none.
    """

    log_ml: np.ndarray
    variance: np.ndarray
    alone: np.ndarray
    parts: np.ndarray
    own_variance: np.ndarray
    ess: np.ndarray
    pareto_k: np.ndarray
    covered: np.ndarray
    tension: np.ndarray


def prepare_reweighting(job: Job, cells: Cells, is_relative: bool) -> None:
    """Start compiling the program that reweights these cells. See `Programs.weigh`."""
    lanes = bundle(np.zeros((1, SEGMENT, cells.density.dim))), bundle(np.zeros((1, SEGMENT)))
    job.engine.prepare(*job.programs.weigh(cells, 0, 1, *lanes, is_relative))


class Mixture:
    """Sound anchors, with their constants reconciled.

    A weighted anchor stands in the mixture as its proposal, whose constant is known to be 1.

    Attributes
    ----------
    has_walls
        Whether some cell has zero density at a pooled draw. Then supports differ, a cell may
        reach where no anchor goes, and no weight would show it: nothing is reweighted.
    """

    def __init__(
        self,
        job: Job,
        targets: Cells,
        anchors: Mapping[int, KeptDraws],
        denominator: Denominator | None,
    ) -> None:
        self._job, self._denominator = job, denominator
        self.cells, self.anchors = np.array(list(anchors)), list(anchors.values())
        kept = [anchor.draws for anchor in self.anchors]
        self._segments, counts = np.concatenate(kept), np.array([len(draws) for draws in kept])
        self._membership = np.repeat(np.eye(len(kept)), counts, axis=0)
        self._has_chains = np.array([anchor.draw_density is None for anchor in self.anchors])
        self._is_relative = bool(self._has_chains.all())
        log_ml = np.array([anchor.log_ml for anchor in self.anchors]) * self._has_chains
        self._errors = errors = lay_out_errors(self.anchors, job.shares_noise)

        own_weights = [_normalised(anchor) for anchor in self.anchors]
        self._log_weights = np.concatenate(own_weights)
        self._portions = np.exp(self._log_weights).mean(axis=1) / np.repeat(counts, counts)
        self._num_draws = counts * SEGMENT
        self._ess = self._num_draws / [np.mean(np.exp(2 * own)) for own in own_weights]
        self._most_tail = max(tail_index(own.max(axis=1)) for own in own_weights)

        self._targets = targets.take(self.cells[self._has_chains])
        log_densities = self._log_densities(self._segments, self._is_relative)
        self.has_walls = not is_inside(log_densities[self._has_chains]).all()
        own = self._combine(core.sum_segments(log_densities - self._mix(log_densities, log_ml)))
        self._log_ml, self._influence, tension = core.reconcile_anchors(
            log_ml, errors.influence, own
        )
        self._tension = np.array([value if judge({"tension": value}) else 0 for value in tension])
        self._log_mixture = self._mix(log_densities, self._log_ml)

    def _mix(self, log_densities: np.ndarray, log_ml: np.ndarray) -> np.ndarray:
        """What a target's log density at the pooled draws is to be reduced by."""
        return core.mixture_log_density(log_densities, log_ml, self._num_draws) - self._log_weights

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """The log density of the pooled draws at (n, dim) points, as if each anchor's were 1."""
        log_densities = self._log_densities(bundle(points, SEGMENT), False)
        weights = self._num_draws / self._num_draws.mean()
        return core.mixture_log_density(log_densities, self._log_ml, weights).ravel()[: len(points)]

    def _log_densities(self, segments: np.ndarray, is_relative: bool) -> np.ndarray:
        """Each anchor's, at (segment, draw, dim) points."""
        found = np.zeros((len(self.anchors), *segments.shape[:2]))
        if self._has_chains.any():
            own = self._job.programs.weigh_cells(
                self._targets, segments, found[0], is_relative, raw=True
            )
            found[self._has_chains] = np.where(np.isfinite(own), own, -np.inf)
        for at in np.flatnonzero(~self._has_chains):
            found[at] = self.anchors[at].draw_density.log_density(segments)
        return found

    def _combine(self, weights: core.SegmentWeights) -> core.Reweighted:
        with np.errstate(invalid="ignore", divide="ignore"):
            result = core.reweight(weights, self._membership, self._portions)
        if self._errors.common.stop:
            result = result._replace(tail_index=tail_index(self._distinct_peaks(weights.log_peak)))
        return result._replace(influence=result.influence @ self._errors.columns)

    def _distinct_peaks(self, log_peaks: np.ndarray) -> np.ndarray:
        """The largest of the segments that come from the same random numbers.

        One outlier recurs in every anchor, and would otherwise pass for a heavy tail.
        """
        columns = self._errors.columns.indices
        order = np.argsort(columns, kind="stable")
        starts = np.unique(columns[order], return_index=True)[1]
        return np.maximum.reduceat(log_peaks[:, order], starts, axis=1)

    def reweight(self, targets: Cells) -> PooledCells:
        """Estimates for some targets."""
        return self.reweight_with_terms(targets, None)[0]

    def reweight_with_terms(
        self, targets: Cells, cells: np.ndarray | None
    ) -> tuple[PooledCells, np.ndarray]:
        """Estimates, and the (cell, column) terms of their errors that shared numbers cause.

        ``cells`` are the targets' numbers, if they are among those that the mixture was made for.
        Then anchors get their reconciled constants.
        """
        step = self._job.programs.chunk(len(self._segments))
        pieces = []
        for start in range(0, targets.size, step):
            rows = np.arange(start, min(start + step, targets.size))
            found, terms = self._reweight(
                targets.take(rows), None if cells is None else cells[rows]
            )
            pieces.append((*found, terms[:, :0] if cells is None else terms))
            self._job.report()
        *fields, terms = map(np.concatenate, zip(*pieces, strict=True))
        return PooledCells(*fields), terms

    def reweight_roughly(self, targets: Cells, anchors: np.ndarray) -> np.ndarray:
        """Log sums of weights over a segment's worth of these anchors' draws; NaN at a wall."""
        chosen, order = np.resize(anchors, SEGMENT), np.arange(SEGMENT)
        first, counts = self._membership.argmax(axis=0), self._num_draws // SEGMENT
        draws = first[chosen] + order % counts[chosen], order
        weights, finite = self._job.programs.weigh_cells(
            targets, self._segments[draws][None], self._log_mixture[draws][None], self._is_relative
        )
        self._job.report()
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.where(finite, weights.log_peak + np.log(weights.total), np.nan)[:, 0]

    def _reweight(self, targets: Cells, cells: np.ndarray | None) -> tuple[PooledCells, np.ndarray]:
        weights, finite = self._job.programs.weigh_cells(
            targets, self._segments, self._log_mixture, self._is_relative
        )
        if cells is None:
            cells = np.full(targets.size, -1)
        else:
            self.has_walls |= not finite.all()
        result = self._combine(weights)
        log_ml, own, share = result.log_ml, result.influence, result.share
        covered = result.ess >= policy.MIN_POOL_EFFICIENCY * share @ self._ess
        covered &= result.tail_index <= policy.max_pool_tail_index(self._most_tail)
        covered &= finite.all() and not self.has_walls
        # A weighted anchor is reweighted like any other cell, if the pool covers it.
        rows, anchors = np.nonzero(
            (cells[:, None] == self.cells) & (self._has_chains | ~covered[:, None])
        )
        log_ml[rows], own[rows], share[rows], covered[rows] = self._log_ml[anchors], 0, 0, True
        share[rows, anchors] = 1
        influence = own + share @ self._influence
        parts = influence**2 @ self._errors.owner
        for row, at in zip(rows, anchors, strict=True):
            if not self._has_chains[at]:
                log_ml[row], parts[row, at] = self.anchors[at].log_ml, self.anchors[at].variance
        variance = alone = parts.sum(axis=1)
        if self._denominator is not None:
            variance = self._denominator.ratio_variance(alone, influence[:, self._errors.common])
            parts = parts * (variance / alone)[:, None]
        tension = np.max((share > policy.MIN_RELIANCE) * self._tension, axis=1)
        own_variance = np.sum(own**2, axis=1)
        found = PooledCells(
            log_ml,
            variance,
            alone,
            parts,
            own_variance,
            result.ess,
            result.pareto_k,
            covered,
            tension,
        )
        return found, influence[:, self._errors.common].copy()


def _normalised(anchor: KeptDraws) -> np.ndarray:
    """The logs of the kept draws' own weights, whose mean is 1."""
    if anchor.log_weights is None:
        return np.zeros(anchor.draws.shape[:2])
    kept = anchor.log_weights[: len(anchor.draws)]
    return np.maximum(kept - log_sum_exp(kept.ravel()) + np.log(kept.size), -700)
