"""The pilot run and its cross-fitted proposals, which the bridge and Savage-Dickey share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbf import core
from jaxbf._engine import SEGMENT, Block
from jaxbf._estimators import policy
from jaxbf._estimators.chains import Chains, Samples, advance, warm_up
from jaxbf._estimators.funnels import join_samples, watch_for_funnel
from jaxbf._estimators.job import Job
from jaxbf._estimators.modes.starts import ends_of_stretches
from jaxbf._estimators.monitor import Monitor, empty_monitor
from jaxbf._model import Density
from jaxbf.core._bridge import NUM_FOLDS, split_folds
from jaxbf.core._namespace import Array, namespace


class Pilot(NamedTuple):
    """Chains, their first (chain, draw, dim) segments, and the last draws of their warm-up."""

    chains: Chains
    monitor: Monitor
    segments: list[Samples]
    recent: list[Samples]


def run_pilot(job: Job, block: Block, chains: Chains, use_nuts: bool, num_repairs: int) -> Pilot:
    """Warm up, for longer after each repair, and draw the first segments."""
    chains, recent = warm_up(job, block, chains, use_nuts, stretch=1 + num_repairs)
    monitor, segments = block.put_arrays(empty_monitor(block.cells.density, job.num_chains)), []
    for _ in range(job.pilot_segments):
        chains, monitor, draws, _ = draw_segment(job, block, chains, monitor, use_nuts)
        segments.append((draws.position, draws.gradient))
    return Pilot(chains, monitor, segments, recent)


def adopt_pilot(
    job: Job, block: Block, chains: Chains, draws: np.ndarray, divergent: float
) -> Pilot | None:
    """For a block of one cell, (chain, draw, dim) draws from elsewhere, unless they are too few.

    They are cut into as many stretches as there are chains to continue them.
    """
    density, flat = block.cells.density, draws.reshape(-1, draws.shape[-1])
    count = len(flat) // job.num_chains // SEGMENT
    if count < 2 or count * SEGMENT * job.num_chains < policy.PILOT_DRAWS / 2:
        return None
    positions = flat[ends_of_stretches(job, draws)[:, None] + np.arange(1 - count * SEGMENT, 1)]
    gradients = job.programs.evaluate(block.cells, positions.reshape(-1, density.dim), "gradient")
    pieces = (np.split(x.reshape(positions.shape), count, axis=1) for x in (positions, gradients))
    segments, monitor = list(zip(*pieces, strict=True)), empty_monitor(density, job.num_chains)
    for segment, _ in segments:
        monitor = monitor.observe(segment, density)
    monitor = monitor.charge(0, 0, round(divergent * monitor.num_draws))
    monitor, segments = block.put_arrays((monitor, segments))
    watch_for_funnel(block, segments)
    return Pilot(chains, monitor, segments, [])


def draw_segment(
    job: Job, block: Block, chains: Chains, monitor: Monitor, use_nuts: bool
) -> tuple[Chains, Monitor, core.Draws, Array]:
    """Advance the chains and the monitor. Also returns the draws, and them as (fold, n, dim)."""
    chains, draws = advance(job, block, chains, use_nuts)
    seen = draws._replace(gradient=None)
    monitor, folds = block.map(_observe, monitor, seen, density=block.cells.density)
    return chains, monitor, draws, folds


def cross_fit(block: Block, pilot: Pilot) -> tuple[core.Proposal, list[Array]]:
    """A proposal for each fold, and the folds' draws in (fold, n, dim) pieces.

    Joined along their second axis, the pieces are the pilot's draws, chain after chain.
    """
    held_out, training = block.map(_deal, pilot.segments, pilot.recent)
    return block.map_rows(core.fit_proposal, *training), held_out


def _observe(monitor: Monitor, draws: core.Draws, *, density: Density) -> tuple[Monitor, Array]:
    monitor = monitor.charge(draws.diverging.size, draws.num_steps.sum(), draws.diverging.sum())
    folds = draws.position.reshape(NUM_FOLDS, -1, density.dim)
    return monitor.observe(draws.position, density), folds


def _deal(pilot: Sequence[Samples], recent: Sequence[Samples]) -> tuple[list[Array], list[Array]]:
    xp = namespace(*pilot[0])
    draws, gradients = (split_folds(xp.concatenate(x, axis=1)) for x in zip(*pilot, strict=True))
    training = [join_samples([*recent, fold]) for fold in zip(draws[1], gradients[1], strict=True)]
    stacked = [xp.stack(column) for column in zip(*training, strict=True)]
    return xp.split(draws[0], len(pilot), axis=1), stacked
