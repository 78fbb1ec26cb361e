"""A target with chains of its own: what has been gathered about it, and what that says."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxbf import core
from jaxbf._checks import MAX_DIVERGENT, Problem, judge
from jaxbf._engine import SEGMENT
from jaxbf._estimate.chains import Chains, convergence

_MAX_KEPT_NUMBERS = 2**23
_STEPS_PER_DRAW = 64


@dataclass
class Tally:
    """What is kept of a stretch of draws. Lists grow by (chain, segment, ...) arrays."""

    log_ratios: list[np.ndarray] = field(default_factory=list)
    moments: list[np.ndarray] = field(default_factory=list)
    kept: list[np.ndarray] = field(default_factory=list)
    training: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    proposal: core.Proposal | None = None
    fitted_at: int = 0
    num_draws: int = 0
    num_divergent: int = 0
    frame: tuple[np.ndarray, np.ndarray] | None = None


@dataclass(eq=False)
class Anchor:
    """A target that is sampled and bridged.

    Attributes
    ----------
    keep
        Whether to store draws, for other cells to reweight.
    adopted
        (chain, draw, dim) draws from a fit, until they are taken in.
    wanted
        The number of draws to reach.
    cost
        Draws so far, discarded ones too, with long trajectories counted in proportion.
    influence : (chain, segment)
        Each segment's part in the error. Its squares sum to ``variance``.
    """

    chains: Chains
    max_draws: int
    keep: bool = False
    adopted: np.ndarray | None = None
    adopted_divergent: float = 0.0
    tally: Tally = field(default_factory=Tally)
    tuned: bool = False
    wanted: int = 0
    cost: float = 0.0
    num_repairs: int = 0
    has_diverged: bool = False
    given_up: bool = False
    log_ml: float = math.nan
    variance: float = math.nan
    influence: np.ndarray = field(default_factory=lambda: np.zeros((0, 0)))
    diagnostics: dict[str, Any] = field(default_factory=dict)
    problems: tuple[Problem, ...] = ()

    @property
    def num_draws(self) -> int:
        return self.tally.num_draws

    @property
    def can_grow(self) -> bool:
        return not self.given_up and self.cost < self.max_draws

    def want(self, num_draws: float) -> bool:
        """Plan for about this many draws in all. Returns whether that is more than now.

        A distant goal is approached in stages, since a pilot's variance is rough and its
        proposal poor. The last stage is sized before it is run, which keeps the error honest.
        """
        if not self.can_grow or num_draws <= self.num_draws:
            return False
        if num_draws > 2.5 * self.num_draws:
            num_draws = min(0.7 * num_draws, 4 * self.num_draws)
        self.wanted = max(self.wanted, math.ceil(max(num_draws, 1.1 * self.num_draws)))
        return True

    def record(self, segments: np.ndarray, draws: core.Draws | None = None) -> None:
        """Count in (chain, segment, draw, dim) draws."""
        tally, count = self.tally, math.prod(segments.shape[:3])
        if tally.frame is None:
            flat = segments.reshape(count, -1)
            tally.frame = flat.mean(axis=0), flat.std(axis=0)
        scores = core.bounded_scores(segments, *tally.frame)
        squares = np.einsum("csnd,csnd->csd", scores, scores) / SEGMENT
        tally.moments.append(np.stack([scores.mean(axis=2), squares], axis=2))
        if self.keep and (
            not tally.kept or tally.num_draws * segments.shape[-1] < _MAX_KEPT_NUMBERS
        ):
            tally.kept.append(segments.copy())
        tally.num_draws += count
        if draws is None:
            tally.num_divergent += round(self.adopted_divergent * count)
        else:
            tally.num_divergent += int(draws.diverging.sum())
            self.cost += max(count, draws.num_steps.sum() / _STEPS_PER_DRAW)

    def assess(self) -> None:
        """Work out the estimate and its diagnostics from all that is recorded."""
        tally, density = self.tally, self.chains.cell.density
        log_ratios = np.concatenate(tally.log_ratios, axis=1)
        tally.log_ratios[:] = [log_ratios]
        num_chains, num_segments = log_ratios.shape[:2]
        # NaN counts as zero density, as it does for the sampler, and is reported.
        undefined = ~(log_ratios < np.inf)
        non_finite = 1.0 if np.isposinf(log_ratios).any() else float(undefined.mean())
        log_ratios = np.where(undefined, -np.inf, log_ratios)
        with np.errstate(invalid="ignore", divide="ignore"):
            bridge = core.solve_bridge(log_ratios.reshape(num_chains, num_segments * SEGMENT, -1))
            influence = bridge.influence.reshape(num_chains, num_segments, SEGMENT).sum(axis=-1)
            moments = np.concatenate(tally.moments, axis=1).transpose(2, 3, 0, 1)
        self.log_ml, self.variance = float(bridge.log_ml), float(bridge.mcse) ** 2
        self.influence = influence * bridge.mcse / (np.linalg.norm(influence) + 1e-300)
        self.diagnostics = {
            "num_draws": tally.num_draws,
            **convergence(density, *moments),
            "divergent": tally.num_divergent / tally.num_draws,
            "non_finite": non_finite,
            "overlap": float(bridge.overlap),
            "jackknife": math.sqrt(core.jackknife_variance(bridge.influence) / self.variance),
        }
        if self.has_diverged and self.diagnostics["divergent"] <= MAX_DIVERGENT:
            # Smaller steps hide a funnel better than they cure it, so the bar is now higher.
            self.diagnostics["relapse"] = self.diagnostics["divergent"]
        self.problems = judge(self.diagnostics)
