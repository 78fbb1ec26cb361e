"""Importance sampling from a fitted mixture, for several modes, jumps or hard bounds."""

from typing import Any, NamedTuple

import numpy as np

from jaxbf._engine import Block, pad
from jaxbf._estimators import importance, policy
from jaxbf._estimators.contract import Step
from jaxbf._estimators.job import Job
from jaxbf._estimators.modes.landscape import is_within
from jaxbf._estimators.monitor import log_joint
from jaxbf._estimators.proposals import WeightedDraws
from jaxbf._model import Density
from jaxbf.core._mixtures import DEGREES, NormalMixture
from jaxbf.core._namespace import Array, namespace, random_numbers


class Start(NamedTuple):
    """In place of chains: a proposal, its `Landscape.limits`, and a rough estimate."""

    mixture: NormalMixture
    limits: Array
    log_ml: Array


class State(NamedTuple):
    """One cell's proposal and sums. ``undefined`` counts the draws at which the density is NaN."""

    mixture: NormalMixture
    limits: Array
    sums: Any
    monitor: Any
    undefined: Array


def padded(mixture: NormalMixture, count: int) -> NormalMixture:
    """The same distribution, with so many components."""
    rows = pad(np.arange(len(mixture.share)), count)
    copies = np.bincount(rows)[rows]
    mixture = NormalMixture(*(field[rows] for field in mixture))
    return mixture._replace(share=mixture.share / copies, mass=mixture.mass / copies)


def _init(job: Job, block: Block, start: Start, num_repairs: int) -> Step:
    sums, monitor = block.map(importance.open_sums, start.log_ml, density=block.cells.density)
    return Step(State(start.mixture, start.limits, sums, monitor, block.put(0.0)))


def _extend(job: Job, block: Block, state: State, remaining: np.ndarray) -> Step:
    draws = block.map(_draw, block.keys(), state.mixture)
    draws = draws._replace(log_joint=log_joint(job, block, draws.points, policy.PILOT_DRAWS))
    *new, segments = block.map(_add, *state[1:], draws, density=block.cells.density)
    return Step(State(*state[:2], *new), policy.PILOT_DRAWS, [(segments, None)])


def _result(job: Job, block: Block, state: State) -> dict[str, Any]:
    summary = importance.ESTIMATOR.result(job, block, state)
    return summary | {
        "non_finite": block.fetch(state.undefined) / np.maximum(summary["num_draws"], 1)
    }


ESTIMATOR = importance.ESTIMATOR._replace(init=_init, extend=_extend, result=_result)


def _draw(key: Array, mixture: NormalMixture) -> WeightedDraws:
    dim = mixture.mean.shape[1]
    points = mixture.draw(*random_numbers(key, policy.PILOT_DRAWS // 2, dim + DEGREES))
    log_mixture, _, log_ratio = mixture.evaluate(points)
    return WeightedDraws(points, None, log_mixture - log_ratio, log_ratio)


def _add(
    limits: Array,
    sums: Any,
    monitor: Any,
    undefined: Array,
    draws: WeightedDraws,
    *,
    density: Density,
) -> tuple:
    """Add draws to the sums. NaN counts as zero density, and is reported unless it is far out."""
    xp = namespace(draws.points)
    heights = xp.where(is_within(limits, draws.points), draws.log_joint, -xp.inf)
    undefined = undefined + xp.sum(xp.where(heights < xp.inf, 0, xp.exp(-draws.log_cover)))
    draws = draws._replace(log_joint=xp.where(xp.abs(heights) < 1e300, heights, -1e300))
    sums, monitor, segments = importance.add_draws(sums, monitor, draws, density=density)
    return sums, monitor, undefined, segments
