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
from jaxbf._estimators.chains import Chains, Samples, prepare_sampling
from jaxbf._estimators.contract import BRIDGED, Estimator, Step
from jaxbf._estimators.folds import Pilot, cross_fit, draw_segment, run_pilot
from jaxbf._estimators.funnels import join_samples
from jaxbf._estimators.job import Job
from jaxbf._estimators.monitor import Monitor, clamping
from jaxbf._settings import Bridge
from jaxbf.core._bridge import NUM_FOLDS, BridgeSums
from jaxbf.core._diagnostics import NUM_BATCHES
from jaxbf.core._gaussian import proposal_rank, standard_gaussian
from jaxbf.core._namespace import Array, namespace
from jaxbf.core._transport import identity_map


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
    prepare = functools.partial(_prepare, use_nuts=use_nuts)
    adopt, extend = (functools.partial(fn, use_nuts=use_nuts) for fn in (_adopt, _extend))

    def init(job: Job, block: Block, chains: Chains, num_repairs: int) -> Step:
        return adopt(job, block, run_pilot(job, block, chains, use_nuts, num_repairs))

    return Estimator(BRIDGED, prepare, init, extend, _result, adopt)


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


def _adopt(job: Job, block: Block, pilot: Pilot, use_nuts: bool) -> Step:
    proposals, held_out = cross_fit(block, pilot)
    log_ratios = [_bridge(job, block, proposals, folds, use_nuts) for folds in held_out]
    totals, terms = block.map(_first_totals, log_ratios, num_chains=job.num_chains)
    training = pilot.recent + pilot.segments
    state = State(pilot.chains, proposals, training, block.put(False), totals, pilot.monitor)
    segments = [(draws, own) for (draws, _), own in zip(pilot.segments, terms, strict=True)]
    return Step(state, len(segments) * job.num_chains * SEGMENT, segments)


def _extend(job: Job, block: Block, state: State, remaining: np.ndarray, use_nuts: bool) -> Step:
    # A better proposal pays only if many draws are still to come.
    is_due = (remaining > job.effort.pilot_draws / 2) & ~block.fetch(state.is_refitted)
    if (due := block.only(is_due)).active.any():
        new = due.map(_refit, state.training), block.put(True)
        proposals, is_refitted = due.merge(new, (state.proposals, state.is_refitted))
        state = state._replace(proposals=proposals, is_refitted=is_refitted)
    chains, monitor, draws, folds = draw_segment(job, block, state.chains, state.monitor, use_nuts)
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
    sums = sums._replace(terms=sums.terms.emptied(NUM_BATCHES).add(sums.terms.sums))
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
