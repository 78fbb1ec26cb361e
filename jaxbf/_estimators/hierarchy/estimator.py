"""The estimator: draw from a cell's proposal, and weigh by the model's own density.

Cells whose ratio is wanted use the same random numbers, so that most of their errors cancel.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxbf._engine import POINTS, SEGMENT, Block
from jaxbf._estimators import policy
from jaxbf._estimators.chains import Chains
from jaxbf._estimators.contract import LINEARISED, Estimator, Step
from jaxbf._estimators.hierarchy.fitting import fit_proposal
from jaxbf._estimators.hierarchy.proposal import Proposal, Target
from jaxbf._estimators.hierarchy.structure import Structure, find_structure
from jaxbf._estimators.job import Job
from jaxbf._estimators.monitor import Monitor, clamping, empty_monitor
from jaxbf._model import Cells
from jaxbf.core._copula import resample
from jaxbf.core._diagnostics import largest, pareto_k, standard_error, tail_index
from jaxbf.core._namespace import log_sum_exp

_COMMON_STREAM = 2**34


@dataclass(eq=False)
class _Sampler:
    """A proposal and how to draw from it. It is no pytree, and so stays whole in a block."""

    proposal: Proposal | None
    seed: int
    num_pairs: int = policy.POOLED_PAIRS


class State(NamedTuple):
    """One cell's sampler, its (draw, n) log weights, and the chains that would take over."""

    chains: Chains
    sampler: Any
    log_weights: Any
    monitor: Monitor


def structure_of(job: Job, cells: Cells) -> Structure | None:
    """The structure of these cells' density, which is looked for once in a job."""
    if cells.density not in job.structures:
        job.structures[cells.density] = find_structure(job.programs, cells.take([0]))
    return job.structures[cells.density]


def _prepare(job: Job, block: Block) -> None:
    rows = (np.zeros((POINTS, block.cells.density.dim)),)
    for kernel in (job.programs.gradients(block), job.programs.points(block)):
        block.prepare(kernel, rows)


def _init(job: Job, block: Block, chains: Chains, num_repairs: int) -> Step:
    structure, climbs = structure_of(job, block.cells), block.fetch(chains.climbs)
    assert structure is not None
    seeds, samplers = block.keys().view(np.uint64)[:, 0], []
    if job.shares_noise:
        seeds[:] = job.stream(_COMMON_STREAM).integers(2**63)
    for at in np.flatnonzero(block.active):
        start = climbs.ends.position[at, np.argmax(climbs.ends.log_density[at])]
        target = Target(job, block.cells.take([at]), structure, start)
        drafts = job.drafts.setdefault(block.cells.density, []) if job.shares_noise else []
        proposal = fit_proposal(target, climbs.centre[at], int(seeds[at]), drafts)
        samplers.append(_Sampler(proposal, int(seeds[at])))
    misfits = np.array([own.proposal.misfit if own.proposal else 0 for own in samplers])
    for sampler, misfit in zip(samplers, misfits, strict=True) if not job.is_pooling else ():
        worst = misfits.max() if job.shares_noise else misfit
        sampler.num_pairs = policy.num_pairs(worst, block.cells.density.dim)
    unsuited = block.active.copy()
    unsuited[block.active] = [sampler.proposal is None for sampler in samplers]
    blank = block.put_arrays((np.zeros((0, 0)), empty_monitor(block.cells.density, None)))
    return Step(State(chains, block.put_each(samplers), *blank), unsuited=unsuited)


def _extend(job: Job, block: Block, state: State, remaining: np.ndarray) -> Step:
    # A draw is one of the other parameters, with all the effects that were drawn there.
    count, density, found = policy.DRAWS_AT_ONCE, block.cells.density, []
    for at in np.flatnonzero(block.active):
        sampler, old = state.sampler[at], state.log_weights[at]
        rng = np.random.default_rng([sampler.seed, 4, len(old)])
        points, log_density = sampler.proposal.draw(rng, count, sampler.num_pairs)
        heights = job.programs.log_joint(block.cells.take([at]), points.reshape(-1, density.dim))
        new = heights.reshape(log_density.shape) - log_density
        found.append(
            (np.vstack([old, new]) if len(old) else new, points.reshape(-1, SEGMENT, density.dim))
        )
    log_weights, segments = block.put_each(found)
    monitor = block.map(_observe, state.monitor, log_weights, segments, density=density)
    job.report(block, count)
    return Step(State(state.chains, state.sampler, log_weights, monitor), count, [(segments, None)])


def _observe(
    monitor: Monitor, log_weights: np.ndarray, points: np.ndarray, *, density: Any
) -> Monitor:
    new = _clean(log_weights[-policy.DRAWS_AT_ONCE :]).ravel()
    drawn = resample(points.reshape(len(new), -1), np.exp(new - new.max()), POINTS)
    return monitor.charge(policy.DRAWS_AT_ONCE, 0).observe(drawn, density)


def _clean(log_weights: np.ndarray) -> np.ndarray:
    """NaN counts as zero density, as it does for the sampler, and is reported."""
    return np.where(log_weights < np.inf, log_weights, -np.inf)


def _summarise(log_weights: np.ndarray, monitor: Monitor, sampler: Any) -> dict[str, Any]:
    sums, count = np.logaddexp.reduce(_clean(log_weights), axis=1), len(log_weights)
    total, tail = log_sum_exp(sums), int(3 * count**0.5)
    shares = np.exp(sums - total)
    return monitor.summary() | {
        "log_ml": total - np.log(log_weights.size),
        "mcse": standard_error(count * shares.var(), float(count), total),
        "num_draws": count,
        "misfit": sampler.proposal.misfit,
        "non_finite": np.mean(~(log_weights < np.inf)),
        "weight_ess": 1 / np.sum(shares**2),
        "pareto_k": pareto_k(largest(sums, tail + 1)),
        "tail_index": tail_index(sums, tail // 2),
    }


def _result(job: Job, block: Block, state: State) -> dict[str, Any]:
    summary = block.fetch(block.map(_summarise, state.log_weights, state.monitor, state.sampler))
    return summary | clamping(job, block, state.monitor.witnesses)


def _log_weights(state: State, at: int) -> np.ndarray:
    return _clean(state.log_weights[at])


ESTIMATOR = Estimator(LINEARISED, _prepare, _init, _extend, _result, log_weights=_log_weights)
