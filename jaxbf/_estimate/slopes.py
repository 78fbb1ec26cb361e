"""Sample one cell until the derivatives of its log marginal likelihood meet the precision."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from jaxbf._engine import Programs
from jaxbf._estimate.anchors import Anchors, KeptDraws
from jaxbf._estimate.perturbation import Perturbations, size_of
from jaxbf._estimate.pool import Pool
from jaxbf._estimators import policy
from jaxbf._model import Cells, Part
from jaxbf.core._slopes import OFFSETS, Slope, add_slopes, slope

UNKNOWN = Slope(math.nan, np.zeros(0), math.nan, math.nan)


class Sample(NamedTuple):
    """All that the slopes need of some draws, which is far less than the draws themselves.

    Attributes
    ----------
    log_weights : (segment, draw)
    changes
        For each input, as `slope` takes them.
    places : (segment,)
        The segments' numbers, which are alike for draws made from the same random numbers.
    """

    log_weights: np.ndarray
    changes: dict[str, np.ndarray]
    places: np.ndarray


class Differences:
    """The slopes of one part. Each input's step is chosen with the first draws."""

    def __init__(self, programs: Programs, part: Part, names: list[str]) -> None:
        self._programs, self._cell = programs, part.cells
        self._density = Perturbations(programs, part, names)
        self.values, self._steps = self._density.values, dict[str, float]()

    def exact(self) -> dict[str, Slope]:
        """The slopes of a part without parameters."""
        return self.slopes(
            [self.sample(KeptDraws(np.zeros((1, 1, 0)), np.zeros(1), None, 0, 0, 0))]
        )

    @np.errstate(all="ignore")
    def sample(self, kept: KeptDraws, start: int = 0) -> Sample:
        """Evaluate draws whose first segment has this number."""
        draws, places = kept.draws, start + np.arange(len(kept.draws))
        log_weights = (
            np.zeros(draws.shape[:2]) if kept.log_weights is None else kept.log_weights[places]
        )
        if kept.draw_density is not None:
            heights = self._programs.log_joint(self._cell, draws.reshape(-1, draws.shape[-1]))
            log_weights = heights.reshape(draws.shape[:2]) - kept.draw_density.log_density(draws)
        log_weights = np.where(np.isfinite(log_weights), log_weights, -np.inf)
        weights = np.nan_to_num(np.exp(log_softmax(log_weights)))
        changes = {name: self._changes(name, draws, weights) for name in self.values}
        return Sample(log_weights, changes, places)

    def _changes(self, name: str, draws: np.ndarray, weights: np.ndarray) -> np.ndarray:
        value, matters = self.values[name], weights > policy.NEGLIGIBLE_WEIGHT / weights.size
        step = self._steps.get(name, policy.FIRST_STEP * size_of(value))
        for _ in range(policy.MAX_STEP_CUTS):
            heights = self._density.log_joint(name, value + step * np.append(0, OFFSETS), draws)
            changes = np.where(matters, heights[1:] - heights[0], 0)
            if name in self._steps or (excess := _excess(changes, weights)) <= 1:
                self._steps[name] = step
                return changes
            step /= 1.5 * excess if math.isfinite(excess) else policy.INVALID_STEP_CUT
        self._steps[name] = step
        return changes * np.nan

    @np.errstate(all="ignore")
    def slopes(self, samples: Sequence[Sample]) -> dict[str, Slope]:
        """`UNKNOWN` for an input that moves a bound or a large jump of the density."""
        log_weights = log_softmax(np.vstack([own.log_weights for own in samples]))
        places, found = np.concatenate([own.places for own in samples]), {}
        for name, step in self._steps.items():
            changes, found[name] = np.hstack([own.changes[name] for own in samples]), UNKNOWN
            if _bends(changes).max() <= policy.MAX_JUMP and np.isfinite(changes).all():
                own = slope(log_weights, changes, step)
                found[name] = own._replace(terms=np.bincount(places, own.terms))
        return found


def _bends(changes: np.ndarray) -> np.ndarray:
    """The size of each draw's second difference."""
    return np.nan_to_num(np.abs(changes[0] + changes[-1]), nan=np.inf, posinf=np.inf)


def _excess(changes: np.ndarray, weights: np.ndarray) -> float:
    """How many times too long a step is, for most draws. A few at a jump must not shorten it."""

    def quantile(values: np.ndarray, share: float) -> float:
        return np.quantile(values, share, weights=weights + 1e-300, method="inverted_cdf")

    ends = np.nan_to_num(changes[-1])
    spread = quantile(ends, 0.75) - quantile(ends, 0.25)
    return max(math.sqrt(quantile(_bends(changes), 0.5)), spread) / policy.MAX_STEP_EFFECT


class SlopePool(Pool):
    """One cell, whose ``variance`` is that of its least certain slope, in that input's unit.

    With a ``denominator``, that is the slope of the log ratio.

    Attributes
    ----------
    slopes
        Of the cell's own log marginal likelihood, by input.
    """

    def __init__(
        self,
        anchors: Anchors,
        part: Part,
        add_fn: Callable[[Cells], np.ndarray],
        names: list[str],
        needs_log_ml: bool,
    ) -> None:
        super().__init__(anchors, part, add_fn, False)
        self._differences = Differences(self.job.programs, part, names)
        self.values, self._needs_log_ml = self._differences.values, needs_log_ml
        self.slopes = dict.fromkeys(self.values, UNKNOWN)
        # By the count of restarts: the samples whose draws are gone, and the next segment.
        self._released: dict[float, tuple[list[Sample], int]] = {}
        self._room = math.inf

    def update(self) -> None:
        before, below = self._state, self.denominator
        super().update()
        if self._state == before:
            return
        self._take_draws(row := self.rows[0])
        needs_log_ml = self._needs_log_ml or row in self.anchors.splits
        found = {(name, self.values[name]): [(1.0, own)] for name, own in self.slopes.items()}
        if isinstance(below, SlopePool):
            below.update()
            for name, own in below.slopes.items():
                found.setdefault((name, below.values[name]), []).append((-1.0, own))
        totals = ((value, add_slopes(terms)) for (_, value), terms in found.items())
        self.variance[0] = np.fmax.reduce(
            [own.variance / max(1 / size_of(value), own.spread) ** 2 for value, own in totals],
            initial=self.columns["variance"][0] * needs_log_ml,
        )

    def _take_draws(self, row: int) -> None:
        anchors = self.anchors
        if not anchors.has_draws(row):
            return
        kept, (samples, start) = (
            anchors.kept(row),
            self._released.get(anchors.restarts[row], ([], 0)),
        )
        samples = [*samples, self._differences.sample(kept, start)]
        self.slopes = self._differences.slopes(samples)
        if row in anchors.splits:
            # The modes' shares are estimates too, and their error does not show in the draws.
            for name, own in self.slopes.items():
                unseen = 4 * kept.variance * own.spread**2
                self.slopes[name] = own._replace(further=own.further + unseen)
        elif kept.log_weights is not None or anchors.is_full(self.rows):
            # Chains are kept whole for as long as they fit, to measure their autocorrelation.
            end = start + len(kept.draws) if kept.log_weights is None else len(kept.log_weights)
            self._released = {anchors.restarts[row]: (samples, end)}
            self._room = policy.MAX_KEPT_NUMBERS / (end * kept.draws[0].size)
            anchors.release(row)

    def refine(self, allowed: float) -> bool:
        # Draws beyond what can be stored before the next look would be of no use.
        return super().refine(max(allowed, self.variance[0] / (1 + self._room)))
