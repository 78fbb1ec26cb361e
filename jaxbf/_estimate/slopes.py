"""Sample one cell until the derivatives of its log marginal likelihood meet the precision."""

import itertools
import math
from collections.abc import Callable

import numpy as np
from scipy.special import log_softmax

from jaxbf._engine import Programs
from jaxbf._estimate.anchors import Anchors, KeptDraws
from jaxbf._estimate.perturbation import Perturbations, size_of
from jaxbf._estimate.pool import Pool
from jaxbf._estimators import policy
from jaxbf._model import Cells, Part
from jaxbf.core._slopes import OFFSETS, Slope, slope

UNKNOWN = Slope(math.nan, math.nan, math.nan)

_FIRST_STEP = 0.08
"""Of an input's size. It is long enough for some draws to show a bound that the input moves."""
_MAX_STEP_EFFECT = 0.3
"""The spread of the log weights that a step may cause, at which they are still nearly even."""
_MAX_STEP_CUTS, _INVALID_STEP_CUT = 8, 8
"""The tries at a step, and how many times shorter it gets if the model cannot take its end."""
_MAX_JUMP = 2.0
"""Beyond a larger jump of the log density there are too few draws to reweight."""
_NEGLIGIBLE_WEIGHT = 1e-6
"""Draws with so much less than the mean weight lie where the density may overflow."""
_MAX_SAMPLES = 16
"""The stores of draws that one cell may fill, which bounds the memory."""


class Differences:
    """The slopes that samples of one part give. Each input's step is chosen with the first."""

    def __init__(self, programs: Programs, part: Part, names: list[str]) -> None:
        self._density = Perturbations(programs, part, names)
        self.values = self._density.values
        self._steps = {name: _FIRST_STEP * size_of(x) for name, x in self.values.items()}

    def exact(self) -> dict[str, Slope]:
        """Those of a part without parameters."""
        draws = KeptDraws(np.zeros((1, 1, 0)), np.zeros(1), None, 0, 0, 0)
        return self.of(draws)

    def of(self, kept: KeptDraws) -> dict[str, Slope]:
        """`UNKNOWN` for an input that moves a bound or a large step of the density."""
        return {name: self._slope(name, kept) for name in self.values}

    @np.errstate(all="ignore")
    def _slope(self, name: str, kept: KeptDraws) -> Slope:
        draws, value = kept.draws, self.values[name]
        log_weights = np.zeros(draws.shape[:2])
        if kept.log_weights is not None:
            log_weights = kept.log_weights[: len(draws)]
        for _ in range(_MAX_STEP_CUTS):
            values = value + self._steps[name] * np.append(0, OFFSETS)
            heights = self._density.log_joint(name, values, draws)
            if kept.draw_density is not None:
                log_weights = heights[0] - kept.draw_density.log_density(draws)
            log_weights = log_softmax(np.where(np.isfinite(log_weights), log_weights, -np.inf))
            matters = log_weights > math.log(_NEGLIGIBLE_WEIGHT / log_weights.size)
            if not matters.any():
                break
            changes = np.where(matters, heights[1:] - heights[0], 0)
            bends = np.nan_to_num(np.abs(changes[0] + changes[-1]), nan=np.inf, posinf=np.inf)
            excess = _excess(changes[-1], bends, np.exp(log_weights))
            if excess <= 1:
                if bends.max() > _MAX_JUMP or not np.isfinite(changes).all():
                    break
                return slope(log_weights, changes, self._steps[name])
            self._steps[name] /= 1.5 * excess if math.isfinite(excess) else _INVALID_STEP_CUT
        return UNKNOWN


def _excess(changes: np.ndarray, bends: np.ndarray, weights: np.ndarray) -> float:
    """How many times too long a step is, for most draws. A few at a jump must not shorten it."""

    def quantile(values: np.ndarray, share: float) -> float:
        return np.quantile(values, share, weights=weights, method="inverted_cdf")

    spread = quantile(np.nan_to_num(changes), 0.75) - quantile(np.nan_to_num(changes), 0.25)
    return max(math.sqrt(quantile(bends, 0.5)), spread) / _MAX_STEP_EFFECT


class SlopePool(Pool):
    """One cell, whose ``variance`` is that of its least certain slope, in that input's unit.

    Once a sample has filled its store of draws, the next one starts, and they are averaged.

    Attributes
    ----------
    slopes
        By input.
    """

    def __init__(
        self,
        anchors: Anchors,
        part: Part,
        add_fn: Callable[[Cells, int], np.ndarray],
        names: list[str],
        needs_log_ml: bool,
    ) -> None:
        repeats = itertools.count()
        super().__init__(anchors, part, lambda cells: add_fn(cells, next(repeats)), False)
        self._differences = Differences(self.job.programs, part, names)
        self.slopes = dict.fromkeys(self._differences.values, UNKNOWN)
        self._samples: dict[int, tuple[int, dict[str, Slope]]] = {}
        self._needs_log_ml = needs_log_ml

    def update(self) -> None:
        before, row = self._state, self.rows[0]
        super().update()
        if self._state == before or not self.anchors.has_draws(row):
            return
        kept, log_ml_variance = self.anchors.kept(row), self.variance[0]
        found = self._differences.of(kept)
        if is_split := row in self.anchors.splits:
            # The modes' shares are estimates too, and their error does not show in the draws.
            found = {
                name: own._replace(variance=own.variance + 4 * log_ml_variance * own.spread**2)
                for name, own in found.items()
            }
        self._samples[row] = kept.draws.size, found
        sizes, samples = zip(*self._samples.values(), strict=True)
        shares, variances = np.divide(sizes, sum(sizes)), []
        for name, value in self._differences.values.items():
            slopes, errors, spreads = np.transpose([own[name] for own in samples])
            own = self.slopes[name] = Slope(shares @ slopes, shares**2 @ errors, shares @ spreads)
            variances.append(own.variance / max(1 / size_of(value), own.spread) ** 2)
        floor = log_ml_variance if self._needs_log_ml or is_split else 0
        self.variance[0] = np.fmax.reduce(variances, initial=floor)

    def refine(self, allowed: float) -> bool:
        anchors, row = self.anchors, self.rows[0]
        if row not in self._samples or row in anchors.splits or not self.variance[0] > allowed:
            return super().refine(allowed)
        if not anchors.is_full(self.rows):
            # Draws that are not stored would be of no use here.
            room = policy.MAX_KEPT_NUMBERS / self._samples[row][0]
            wanted = self.variance / allowed / policy.MARGIN
            return anchors.want(self.rows, np.minimum(wanted, room) * anchors.num_draws[row])
        if anchors.is_flagged[row] or len(self._samples) >= _MAX_SAMPLES:
            return False
        if self._needs_log_ml and self.columns["variance"][0] > allowed:
            return anchors.want_variance(self.rows, allowed)
        self._add(np.arange(1))
        return True
