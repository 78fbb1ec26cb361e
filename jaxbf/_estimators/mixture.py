"""Importance sampling from a fitted mixture, for several modes, steps or walls."""

from typing import Any, NamedTuple

import numpy as np

from jaxbf._engine import Block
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


def padded(mixture: NormalMixture, count: int) -> NormalMixture:
    """The same distribution, with so many components."""
    rows = np.minimum(np.arange(count), len(mixture.share) - 1)
    copies = np.bincount(rows)[rows]
    mixture = NormalMixture(*(field[rows] for field in mixture))
    return mixture._replace(share=mixture.share / copies, mass=mixture.mass / copies)


def _init(job: Job, block: Block, start: Start, num_repairs: int) -> Step:
    sums, monitor = block.map(importance.open_sums, start.log_ml, density=block.cells.density)
    return Step(importance.State(None, start.mixture, sums, monitor, start.limits))


def _extend(job: Job, block: Block, state: importance.State, remaining: np.ndarray) -> Step:
    draws = block.map(_draw, block.keys(), state.mixture)
    draws = draws._replace(log_joint=log_joint(job, block, draws.points, policy.PILOT_DRAWS))
    sums, monitor, segments = block.map(
        _add, state.sums, state.monitor, draws, state.limits, density=block.cells.density
    )
    return Step(state._replace(sums=sums, monitor=monitor), policy.PILOT_DRAWS, [(segments, None)])


ESTIMATOR = importance.ESTIMATOR._replace(init=_init, extend=_extend)


def _draw(key: Array, mixture: NormalMixture) -> WeightedDraws:
    dim = mixture.mean.shape[1]
    points = mixture.draw(*random_numbers(key, policy.PILOT_DRAWS // 2, dim + DEGREES))
    log_mixture, _, log_ratio = mixture.evaluate(points)
    return WeightedDraws(points, None, log_mixture - log_ratio, log_ratio)


def _add(
    sums: Any, monitor: Any, draws: WeightedDraws, limits: Array, *, density: Density
) -> tuple:
    """Zero density is a wall, and so is overflow in the far tails. More NaN is left to chains."""
    xp = namespace(draws.points)
    heights = xp.where(is_within(limits, draws.points), draws.log_joint, -xp.inf)
    is_undefined = ~(heights < xp.inf)
    floor = xp.where(xp.mean(is_undefined) < policy.MAX_UNDEFINED, -1e300, xp.nan)
    heights = xp.where(is_undefined, floor, xp.maximum(heights, -1e300))
    return importance.add_draws(sums, monitor, draws._replace(log_joint=heights), density=density)
