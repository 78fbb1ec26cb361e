"""Bridge sampling.

The pilot's draws are cross-fitted. Later ones meet a proposal fitted to the pilot, so each segment
is bridged once, as it arrives, and only sums are kept.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbf import core
from jaxbf._engine import SEGMENT, Block
from jaxbf._estimators import policy
from jaxbf._estimators.chains import Chains, Samples, advance, prepare_sampling, warm_up
from jaxbf._estimators.contract import BRIDGED, Estimator, Step
from jaxbf._estimators.funnels import join_samples, watch_for_funnel
from jaxbf._estimators.job import Job
from jaxbf._estimators.monitor import Monitor, clamping, empty_monitor
from jaxbf._estimators.starts import ends_of_stretches
from jaxbf._model import Density
from jaxbf._settings import Bridge
from jaxbf.core._bridge import NUM_FOLDS, BridgeSums, split_folds
from jaxbf.core._gaussian import proposal_rank, standard_gaussian
from jaxbf.core._namespace import Array, namespace
from jaxbf.core._transport import identity_map

_NUM_BATCHES = 256


class Totals(NamedTuple):
    """The bridge's sums, the share of each segment's log ratios that is NaN, and any +inf."""

    bridge: BridgeSums
    undefined: Array
    has_overflowed: Array


class State(NamedTuple):
    """One cell's chains, a proposal for each fold, the draws to refit them to, and the sums."""

    chains: Chains
    proposals: core.Proposal
    training: list[Samples]
    is_refitted: Array
    totals: Totals
    monitor: Monitor


def settings_of(job: Job) -> Bridge:
    return job.method if isinstance(job.method, Bridge) else Bridge()


def with_sampler(use_nuts: bool) -> Estimator:
    """The bridge from NUTS, or from trajectories of a fixed length."""
    prepare, init, extend = (
        functools.partial(fn, use_nuts=use_nuts) for fn in (_prepare, _init, _extend)
    )
    return Estimator(BRIDGED, prepare, init, extend, _result)


def _kernel(job: Job, block: Block, use_nuts: bool) -> Any:
    num_proposals = policy.num_proposal_draws(block.cells.density.dim, use_nuts)
    num_draws = job.num_chains * SEGMENT // NUM_FOLDS
    return job.programs.bridge(block, settings_of(job).warp, num_proposals, num_draws)


def _prepare(job: Job, block: Block, use_nuts: bool) -> None:
    prepare_sampling(job, block, use_nuts)
    dim = block.cells.density.dim
    proposal = core.Proposal(identity_map(dim), standard_gaussian(dim, proposal_rank(dim)))
    row = np.zeros(2, np.uint32), proposal, np.zeros((job.num_chains * SEGMENT // NUM_FOLDS, dim))
    block.prepare(_kernel(job, block, use_nuts), jax.tree.map(lambda x: x[None], row))


def _init(job: Job, block: Block, chains: Chains, num_repairs: int, use_nuts: bool) -> Step:
    chains, recent = warm_up(job, block, chains, use_nuts, stretch=1 + num_repairs)
    density, pilot = block.cells.density, []
    monitor = block.map(_open, block.put(0), density=density, num_chains=job.num_chains)
    for _ in range(job.pilot_segments):
        chains, draws = advance(job, block, chains, use_nuts)
        monitor, _ = block.map(_observe, monitor, draws._replace(gradient=None), density=density)
        pilot.append((draws.position, draws.gradient))
    return _cross_fit(job, block, chains, monitor, pilot, recent, use_nuts)


def adopt(
    job: Job, block: Block, chains: Chains, draws: np.ndarray, divergent: float
) -> Step | None:
    """For a block of one cell, a state from (chain, draw, dim) draws, unless they are too few.

    They are cut into as many stretches as there are chains to continue them.
    """
    density, flat = block.cells.density, draws.reshape(-1, draws.shape[-1])
    length = len(flat) // job.num_chains // SEGMENT * SEGMENT
    if length < 2 * SEGMENT or length * job.num_chains < policy.PILOT_DRAWS / 2:
        return None
    positions = flat[ends_of_stretches(job, draws)[:, None] + 1 - length + np.arange(length)]
    gradients = job.programs.evaluate(block.cells, positions.reshape(-1, density.dim), "gradient")
    segments = (
        np.split(x.reshape(positions.shape), length // SEGMENT, 1) for x in (positions, gradients)
    )
    pilot, monitor = list(zip(*segments, strict=True)), empty_monitor(density, job.num_chains)
    for segment, _ in pilot:
        monitor = monitor.observe(segment, density)
    monitor = monitor.charge(0, 0, round(divergent * monitor.num_draws))
    pilot, monitor = block.put_arrays((pilot, monitor))
    watch_for_funnel(block, pilot)
    return _cross_fit(job, block, chains, monitor, pilot, [], True)


def _cross_fit(
    job: Job,
    block: Block,
    chains: Chains,
    monitor: Monitor,
    pilot: list,
    recent: list,
    use_nuts: bool,
) -> Step:
    held_out, training = block.map(_deal, pilot, recent)
    proposals = block.map_rows(core.fit_proposal, *training)
    log_ratios = [_bridge(job, block, proposals, folds, use_nuts) for folds in held_out]
    totals, terms = block.map(_first_totals, log_ratios, num_chains=job.num_chains)
    state = State(chains, proposals, recent + pilot, block.put(False), totals, monitor)
    segments = [(draws, own) for (draws, _), own in zip(pilot, terms, strict=True)]
    return Step(state, len(pilot) * job.num_chains * SEGMENT, segments)


def _extend(job: Job, block: Block, state: State, remaining: np.ndarray, use_nuts: bool) -> Step:
    # A better proposal pays only if many draws are still to come.
    is_due = (remaining > job.effort.pilot_draws / 2) & ~block.fetch(state.is_refitted)
    if (due := block.only(is_due)).active.any():
        new = due.map(_refit, state.training), block.put(True)
        proposals, is_refitted = due.merge(new, (state.proposals, state.is_refitted))
        state = state._replace(proposals=proposals, is_refitted=is_refitted)
    chains, draws = advance(job, block, state.chains, use_nuts)
    draws, density = draws._replace(gradient=None), block.cells.density
    monitor, folds = block.map(_observe, state.monitor, draws, density=density)
    totals, terms = block.map(
        _add, state.totals, _bridge(job, block, state.proposals, folds, use_nuts)
    )
    state = state._replace(chains=chains, totals=totals, monitor=monitor)
    return Step(state, job.num_chains * SEGMENT, [(draws.position, terms)])


def _result(job: Job, block: Block, state: State) -> dict[str, Any]:
    summary = block.map(_summarise, state.totals, state.monitor, state.proposals.bend.squeeze)
    return block.fetch(summary) | clamping(job, block, state.monitor.witnesses)


def _bridge(job: Job, block: Block, proposals: core.Proposal, folds: Any, use_nuts: bool) -> Any:
    return block.run(_kernel(job, block, use_nuts), (block.keys(NUM_FOLDS), proposals, folds))


def _open(_: Array, *, density: Density, num_chains: int) -> Monitor:
    return empty_monitor(density, num_chains)


def _observe(monitor: Monitor, draws: core.Draws, *, density: Density) -> tuple[Monitor, Array]:
    """The monitor with a further segment, and that segment in folds."""
    monitor = monitor.charge(draws.diverging.size, draws.num_steps.sum(), draws.diverging.sum())
    folds = draws.position.reshape(NUM_FOLDS, -1, density.dim)
    return monitor.observe(draws.position, density), folds


def _deal(pilot: Sequence[Samples], recent: Sequence[Samples]) -> tuple[list[Array], list[Array]]:
    """The pilot's folds, in pieces of a segment's size, and each fold's draws to be fitted to."""
    xp = namespace(*pilot[0])
    draws, gradients = (split_folds(xp.concatenate(x, axis=1)) for x in zip(*pilot, strict=True))
    training = [join_samples([*recent, fold]) for fold in zip(draws[1], gradients[1], strict=True)]
    stacked = [xp.stack(column) for column in zip(*training, strict=True)]
    return xp.split(draws[0], len(pilot), axis=1), stacked


def _refit(training: Sequence[Samples]) -> core.Proposal:
    xp, proposal = namespace(*training[0]), core.fit_proposal(*join_samples(training))
    return jax.tree.map(lambda x: xp.broadcast_to(x, (NUM_FOLDS, *x.shape)), proposal)


def _clean(log_ratios: Array, num_chains: int) -> tuple[Array, Array, Array]:
    """NaN counts as zero density, as it does for the sampler, and is reported."""
    xp, log_ratios = namespace(log_ratios), log_ratios.reshape(num_chains, -1, log_ratios.shape[-1])
    is_undefined = ~(log_ratios < xp.inf)
    share = xp.sum(is_undefined) / log_ratios.shape[-1]
    return xp.where(is_undefined, -xp.inf, log_ratios), share, xp.any(log_ratios == xp.inf)


def _first_totals(pieces: Sequence[Array], *, num_chains: int) -> tuple[Totals, list[Array]]:
    """The totals, and each segment's (chain, 2) terms."""
    log_ratios, *signs = _clean(namespace(*pieces).concatenate(pieces, axis=1), num_chains)
    sums = BridgeSums.of(log_ratios)
    terms = sums.terms.sums.reshape(num_chains, -1, SEGMENT, 2).sum(axis=2)
    sums = sums._replace(terms=sums.terms.emptied(_NUM_BATCHES).add(sums.terms.sums))
    return Totals(sums, *signs), list(terms.swapaxes(0, 1))


def _add(totals: Totals, log_ratios: Array) -> tuple[Totals, Array]:
    log_ratios, undefined, has_overflowed = _clean(log_ratios, len(totals.bridge.terms.sums))
    sums, terms = totals.bridge.add(log_ratios)
    signs = totals.undefined + undefined, totals.has_overflowed | has_overflowed
    return Totals(sums, *signs), terms.sum(axis=1)


def _summarise(totals: Totals, monitor: Monitor, squeeze: Array) -> dict[str, Array]:
    xp, found = namespace(squeeze), totals.bridge.estimate()
    return monitor.summary() | {
        "log_ml": found.log_ml,
        "mcse": found.mcse,
        "divergent": monitor.num_divergent / monitor.num_draws,
        "non_finite": xp.where(totals.has_overflowed, 1, totals.undefined / monitor.num_draws),
        "overlap": found.overlap,
        "jackknife": xp.sqrt(core.jackknife_variance(found.influence)) / found.mcse,
        "squeeze": xp.max(xp.linalg.norm(squeeze[0], axis=0)),
    }
