"""The marginal likelihood of a point null over the full model's, from the latter's draws alone."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxbf import core
from jaxbf._engine import SEGMENT, Block
from jaxbf._estimators.chains import Chains, prepare_sampling
from jaxbf._estimators.contract import BRIDGED, Estimator, Step
from jaxbf._estimators.folds import Pilot, cross_fit, draw_segment, run_pilot
from jaxbf._estimators.job import Job
from jaxbf._estimators.monitor import Monitor, log_joint
from jaxbf._model import Cells
from jaxbf.core._bridge import NUM_FOLDS
from jaxbf.core._diagnostics import HILL_SIZE, NUM_BATCHES, Batches, largest, pareto_k, tail_index
from jaxbf.core._namespace import Array, namespace


class Null(NamedTuple):
    """The null's cell, and the ``tested`` and ``at`` of `core.conditional_weights`."""

    cell: Cells
    tested: np.ndarray
    at: np.ndarray


class Totals(NamedTuple):
    """Terms relative to ``exp(origin)``, their summed squares, and the segments' largest logs."""

    origin: Array
    terms: Batches
    squares: Array
    peaks: Array


class State(NamedTuple):
    """One cell's chains, a proposal for each fold, and the sums."""

    chains: Chains
    proposals: core.Proposal
    totals: Totals
    monitor: Monitor


def against(null: Null) -> Estimator:
    """The estimator for a block of one cell, whose ``log_ml`` is the null's log Bayes factor."""
    adopt, extend = (functools.partial(fn, null=null) for fn in (_adopt, _extend))

    def init(job: Job, block: Block, chains: Chains, num_repairs: int) -> Step:
        return adopt(job, block, run_pilot(job, block, chains, True, num_repairs))

    return Estimator(BRIDGED, prepare_sampling, init, extend, _result, adopt)


def _adopt(job: Job, block: Block, pilot: Pilot, null: Null) -> Step:
    proposals, held_out = cross_fit(block, pilot)
    pieces = [_log_terms(job, block, null, proposals, folds) for folds in held_out]
    totals = block.map(_first_totals, pieces, num_chains=job.num_chains)
    state = State(pilot.chains, proposals, totals, pilot.monitor)
    return Step(state, len(pieces) * job.num_chains * SEGMENT)


def _extend(job: Job, block: Block, state: State, remaining: np.ndarray, null: Null) -> Step:
    chains, monitor, _, folds = draw_segment(job, block, state.chains, state.monitor, True)
    totals = block.map(_add, state.totals, _log_terms(job, block, null, state.proposals, folds))
    return Step(State(chains, state.proposals, totals, monitor), job.num_chains * SEGMENT)


def _result(job: Job, block: Block, state: State) -> dict[str, Any]:
    return block.fetch(block.map(_summarise, state.totals, state.monitor))


def _log_terms(job: Job, block: Block, null: Null, proposals: core.Proposal, folds: Any) -> Any:
    """For each of (fold, n) draws, the log of a term whose mean is the null's Bayes factor."""
    tested, at = block.put_arrays([np.stack([x] * NUM_FOLDS) for x in null[1:]])
    log_weights, *points = block.map_rows(_slide, proposals, folds, tested, at)
    slid, own = block.map(_flatten, *points)
    at_null = replace(block, cells=null.cell).run(job.programs.points(block), (slid,))
    return block.map(_divide, log_weights, *at_null[:2], log_joint(job, block, own))


def _slide(proposal: core.Proposal, draws: Array, tested: Array, at: Array) -> tuple[Array, ...]:
    log_weights, slid, mirrored = core.conditional_weights(proposal, draws, tested, at)
    # In the null the tested coordinates are idle and standard normal: at 0, they add a constant.
    constant = len(tested) / 2 * math.log(math.tau)
    return log_weights + constant, slid * (1 - tested.sum(axis=0)), draws, mirrored


def _flatten(slid: Array, draws: Array, mirrored: Array) -> tuple[Array, Array]:
    dim = slid.shape[-1]
    return slid.reshape(-1, dim), namespace(draws).stack([draws, mirrored]).reshape(-1, dim)


def _divide(log_weights: Array, log_null: Array, clamped: dict, log_full: Array) -> Array:
    xp, (at_draws, at_mirrored) = namespace(log_full), log_full.reshape(2, -1)
    # Weight that falls where the posterior is zero would be lost unnoticed.
    is_sound = functools.reduce(lambda a, b: a & ~b, clamped.values(), xp.isfinite(at_mirrored))
    return log_weights + xp.where(is_sound, log_null - at_draws, xp.nan).reshape(log_weights.shape)


def _first_totals(pieces: Sequence[Array], *, num_chains: int) -> Totals:
    xp = namespace(*pieces)
    log_terms = xp.concatenate(pieces, axis=1).reshape(num_chains, -1)
    peaks = xp.full(min(HILL_SIZE + 1, log_terms.size // SEGMENT), -xp.inf)
    return _add(
        Totals(log_terms.max(), Batches.of(log_terms).emptied(NUM_BATCHES), 0, peaks), log_terms
    )


def _add(totals: Totals, log_terms: Array) -> Totals:
    xp, log_terms = namespace(log_terms), log_terms.reshape(len(totals.terms.sums), -1)
    terms, peaks = xp.exp(log_terms - totals.origin), log_terms.reshape(-1, SEGMENT).max(axis=1)
    peaks = largest(xp.append(totals.peaks, peaks), len(totals.peaks))
    return Totals(totals.origin, totals.terms.add(terms), totals.squares + xp.sum(terms**2), peaks)


def _summarise(totals: Totals, monitor: Monitor) -> dict[str, Array]:
    xp, terms, total = namespace(totals.origin), totals.terms, totals.terms.sums.sum()
    influence = terms.sums / total - terms.sizes / monitor.num_draws
    return {
        "log_ml": totals.origin + xp.log(total / monitor.num_draws),
        "mcse": xp.sqrt(core.variance_of_sum(influence, terms.num_used)),
        "num_draws": monitor.num_draws,
        "divergent": monitor.num_divergent / monitor.num_draws,
        "weight_ess": total**2 / totals.squares,
        "pareto_k": pareto_k(totals.peaks),
        "tail_index": tail_index(totals.peaks),
    }
