"""Importance sampling, for posteriors with few parameters and one mode. It needs no sampler."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxbf import core
from jaxbf._engine import POINTS, SEGMENT, Block
from jaxbf._estimators import policy, proposals
from jaxbf._estimators.chains import Chains
from jaxbf._estimators.contract import WEIGHTED, Estimator, Step
from jaxbf._estimators.job import Job
from jaxbf._estimators.monitor import Monitor, clamping, empty_monitor, log_joint
from jaxbf._estimators.proposals import MixtureProposal, WeightedDraws
from jaxbf._model import Density
from jaxbf.core._importance import WeightSums
from jaxbf.core._namespace import Array, namespace, random_numbers


class State(NamedTuple):
    """One cell's proposal and sums, and the chains that would take over."""

    chains: Chains
    mixture: Any = None
    sums: Any = None
    monitor: Any = None


def _prepare(job: Job, block: Block) -> None:
    block.prepare(job.programs.points(block), (np.zeros((POINTS, block.cells.density.dim)),))


def _init(job: Job, block: Block, chains: Chains, num_repairs: int) -> Step:
    failure = Step(State(chains), unsuited=block.active)
    part, mixture, modes = proposals.approximate(job, block, chains.climbs.ends)
    if not part.active.any():
        return failure
    part, trial = proposals.try_out(job, part, mixture)
    part, mixture = proposals.patch(job, part, trial)
    if not part.active.any():
        return failure
    noise, points = part.map(_probe, part.keys(), mixture)
    unseen = part.map(
        _unseen_share, mixture, trial.log_ml, modes, noise, log_joint(job, part, points)
    )
    is_seen = part.active & (part.fetch(unseen) < policy.max_unseen_share(job.precision))
    sums, monitor = part.map(open_sums, trial.log_ml, density=block.cells.density)
    return Step(State(chains, mixture, sums, monitor), unsuited=block.active & ~is_seen)


def _extend(job: Job, block: Block, state: State, remaining: np.ndarray) -> Step:
    density = block.cells.density
    draws = proposals.draw(job, block, state.mixture, count := policy.trial_size(density.dim))
    sums, monitor, segments = block.map(
        add_draws, state.sums, state.monitor, draws, density=density
    )
    return Step(state._replace(sums=sums, monitor=monitor), count, [(segments, None)])


def _result(job: Job, block: Block, state: State) -> dict[str, Any]:
    summary = block.fetch(block.map(_summarise, state.sums, state.monitor))
    return summary | clamping(job, block, state.monitor.witnesses)


ESTIMATOR = Estimator(
    WEIGHTED, _prepare, _init, _extend, _result, None, lambda state: state.mixture
)


def _probe(key: Array, mixture: MixtureProposal) -> tuple[Array, Array]:
    """Points far beyond the draws, to look for missed mass, and the noise that gives them.

    They lie past the newest mixture components, along the axes, and in random directions.
    """
    xp, (proposal, cover) = namespace(key), mixture
    axes = proposal.normal.whiten(np.eye(cover.mean.shape[1]))
    axes = axes / xp.linalg.norm(axes, axis=1, keepdims=True)
    random, _ = random_numbers(key, policy.NUM_PROBE_DIRECTIONS, len(axes))
    lines = xp.vstack([axes, -axes, random])[:, None] * policy.PROBE_DISTANCES[:, None]
    last = cover.mean[-2 * policy.NUM_PATCHES :]
    noise = xp.vstack([2 * last, 4 * last, lines.reshape(-1, len(axes))])
    return noise, proposal.place(noise)[0]


def _unseen_share(
    mixture: MixtureProposal, log_ml: Array, modes: core.Summit, noise: Array, heights: Array
) -> Array:
    """The largest share of the mass that might lie around a probe, or around the end of a climb.

    Each is taken to stand for a region that is as wide as it is distant: a ridge if it is on an
    axis or past a patch, and otherwise a plateau.
    """
    xp, (proposal, cover) = namespace(noise), mixture
    num_ridges = len(noise) - policy.NUM_PROBE_DIRECTIONS * len(policy.PROBE_DISTANCES)
    noise = xp.vstack([noise, proposal.locate(modes.position)])
    spans = np.where(np.arange(len(noise)) < num_ridges, 1, noise.shape[1])
    log_target = xp.append(heights, modes.log_density) - proposal.place(noise)[1] - log_ml
    squares = xp.sum(noise**2, axis=1)
    log_shares = log_target - squares / 2 + spans / 2 * xp.log(xp.maximum(squares / spans, 1))
    is_unseen = log_target - cover.log_ratio(noise) > math.log(policy.UNSEEN_WEIGHT)
    # An infinity this far out is overflow.
    return xp.exp(xp.max(xp.where(is_unseen & xp.isfinite(log_shares), log_shares, -xp.inf)))


def open_sums(log_ml: Array, *, density: Density) -> tuple[WeightSums, Monitor]:
    """The sums of no draws, relative to a rough estimate."""
    return WeightSums.empty(log_ml), empty_monitor(density, None)


def add_draws(
    sums: WeightSums, monitor: Monitor, draws: WeightedDraws, *, density: Density
) -> tuple[WeightSums, Monitor, Array]:
    """The sums with further draws, and those as (segment, draw, dim)."""
    xp, (log_weights, log_cover) = namespace(draws.points), draws.pairs
    # A draw of zero density makes the estimate NaN, so that MCMC takes over.
    sums = sums.add(xp.where(xp.isfinite(log_weights), log_weights, xp.nan), log_cover)
    monitor = monitor.charge(len(draws.points) / policy.WEIGHTS_PER_DRAW, 0)
    segments = draws.points.reshape(-1, SEGMENT, density.dim)
    return sums, monitor.observe(draws.resampled(), density), segments


def _summarise(sums: WeightSums, monitor: Monitor) -> dict[str, Array]:
    found = sums.estimate()._asdict()
    return monitor.summary() | {"weight_ess": found.pop("ess")} | found
