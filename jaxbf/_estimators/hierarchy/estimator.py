"""The estimator: draw from a cell's proposal, and weigh by the model's own density.

Cells whose ratio is wanted use the same random numbers, so that most of their errors cancel.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbf._engine import POINTS, SEGMENT, Block
from jaxbf._estimators import policy
from jaxbf._estimators.chains import Chains, place_chains
from jaxbf._estimators.contract import LINEARISED, Estimator, Step
from jaxbf._estimators.hierarchy.fitting import fit_proposals
from jaxbf._estimators.hierarchy.marginal_modes import (
    MarginalMode,
    choose_starts,
    find_modes,
    starts_at,
)
from jaxbf._estimators.hierarchy.proposal import Proposal
from jaxbf._estimators.hierarchy.structure import Structure, find_structure
from jaxbf._estimators.job import Job
from jaxbf._estimators.monitor import Monitor, clamping, empty_monitor
from jaxbf._model import Cells
from jaxbf.core._copula import resample
from jaxbf.core._diagnostics import largest, pareto_k, standard_error, tail_index
from jaxbf.core._namespace import log_sum_exp

_COMMON_STREAM = 2**34


@dataclass(eq=False)
class Sampler:
    """A cell's proposals and how to draw. It is no pytree, and so stays whole in a block."""

    proposals: list[Proposal]
    seed: int
    num_pairs: int = policy.POOLED_PAIRS

    @property
    def misfit(self) -> float:
        return max((own.misfit for own in self.proposals), default=0.0)

    def draw(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """(draw, n, dim) positions, an equal share from each proposal, and their log densities.

        Each proposal integrates only over the points that are nearer its mode than any other.
        """
        count, parts = len(self.proposals), []
        for at, proposal in enumerate(self.proposals):
            rng = np.random.default_rng([self.seed, 4, number, at])
            points, log_density = proposal.draw(
                rng, policy.DRAWS_AT_ONCE, -(-self.num_pairs // count)
            )
            if count > 1:
                nearest = np.argmin([own.distance(points) for own in self.proposals], axis=0)
                log_density = np.where(nearest == at, log_density - np.log(count), np.inf)
            parts.append((points, log_density))
        points, log_density = map(np.hstack, zip(*parts, strict=True))
        return points, log_density


class State(NamedTuple):
    """One cell's sampler, its (draw, n) log weights, and the chains that would take over."""

    chains: Chains
    sampler: Any
    log_weights: Any
    monitor: Monitor


def structure_of(job: Job, cells: Cells) -> Structure | None:
    """The structure of these cells' density, from the cell with the fewest idle parameters so far.

    A null, or an input of 0, hides the part that a parameter plays in the density's other cells.
    """
    for cell in (cells.take([0]), cells.take([cells.size - 1])):
        known, key = job.structures.get(cells.density), (cells.density, int(cell.digests()[0]))
        if (known is None or known.num_idle) and key not in job.probed:
            job.probed.add(key)
            found = find_structure(job.programs, cell)
            if known is None or (found and found.num_idle < known.num_idle):
                job.structures[cells.density] = found
    return job.structures[cells.density]


def _prepare(job: Job, block: Block) -> None:
    rows = (np.zeros((POINTS, block.cells.density.dim)),)
    for kernel in (job.programs.gradients(block), job.programs.points(block)):
        block.prepare(kernel, rows)


def _init(job: Job, block: Block, chains: Chains, num_repairs: int) -> Step:
    seeds = block.keys().view(np.uint64)[:, 0]
    if job.shares_noise:
        seeds[:] = job.stream(_COMMON_STREAM).integers(2**63)
    found = [
        _fit(
            job,
            block.cells.take([at]),
            jax.tree.map(lambda x, at=at: x[at], chains),
            int(seeds[at]),
        )
        for at in np.flatnonzero(block.active)
    ]
    samplers = [sampler for _, sampler in found]
    for sampler in () if job.is_pooling else samplers:
        misfit = max(own.misfit for own in (samplers if job.shares_noise else [sampler]))
        sampler.num_pairs = policy.num_pairs(misfit, block.cells.density.dim)
    unsuited = block.active.copy()
    unsuited[block.active] = [not sampler.proposals for sampler in samplers]
    blank = block.put_arrays((np.zeros((0, 0)), empty_monitor(block.cells.density, None)))
    return Step(State(*block.put_each(found), *blank), unsuited=unsuited)


# Trouble comes back as NaN, as it does from a compiled program.
@np.errstate(all="ignore")
def _fit(job: Job, cell: Cells, chains: Any, seed: int) -> tuple[Chains, Sampler]:
    """One cell's chains, which are moved to any modes that the search missed, and its sampler."""
    structure, climbs = job.structures[cell.density], chains.climbs
    rng = np.random.default_rng([seed, 6])
    targets = choose_starts(job, cell, structure, climbs)
    modes = list[MarginalMode]()
    is_sure = True
    if len(targets) > 1:
        modes, is_sure = find_modes(targets, climbs.centre, rng)
    if modes:
        points = starts_at(modes, job.num_chains, rng)
        placed = place_chains(points, target_accept_prob=job.sampler.target_accept_prob)
        chains = placed._replace(climbs=climbs)
        job.searched.add(cell.density)
    drafts = job.drafts.setdefault(cell.density, []) if job.shares_noise else []
    proposals = fit_proposals(targets[0], modes, climbs.centre, seed, drafts) if is_sure else []
    return chains, Sampler(proposals, seed)


def weighted_draws(
    job: Job, cell: Cells, sampler: Sampler, number: int
) -> tuple[np.ndarray, np.ndarray]:
    """The (draw, n, dim) positions of a numbered batch, and their (draw, n) log weights."""
    points, log_density = sampler.draw(number)
    heights = job.programs.log_joint(cell, points.reshape(-1, cell.density.dim))
    return points, heights.reshape(log_density.shape) - log_density


def _extend(job: Job, block: Block, state: State, remaining: np.ndarray) -> Step:
    # A draw is one of the other parameters, with all the effects that were drawn there.
    count, density, found = policy.DRAWS_AT_ONCE, block.cells.density, []
    for at in np.flatnonzero(block.active):
        old = state.log_weights[at]
        points, new = weighted_draws(job, block.cells.take([at]), state.sampler[at], len(old))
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
    new = without_nan(log_weights[-policy.DRAWS_AT_ONCE :]).ravel()
    drawn = resample(points.reshape(len(new), -1), np.exp(new - new.max()), POINTS)
    return monitor.charge(policy.DRAWS_AT_ONCE, 0).observe(drawn, density)


def without_nan(log_weights: np.ndarray) -> np.ndarray:
    """NaN counts as zero density, as it does for the sampler, and is reported."""
    return np.where(log_weights < np.inf, log_weights, -np.inf)


def _summarise(log_weights: np.ndarray, monitor: Monitor, sampler: Any) -> dict[str, Any]:
    sums, count = np.logaddexp.reduce(without_nan(log_weights), axis=1), len(log_weights)
    total, tail = log_sum_exp(sums), int(3 * count**0.5)
    shares = np.exp(sums - total)
    return monitor.summary() | {
        "log_ml": total - np.log(log_weights.size),
        "mcse": standard_error(count * shares.var(), float(count), total),
        "num_draws": count,
        "misfit": sampler.misfit,
        "non_finite": np.mean(~(log_weights < np.inf)),
        "weight_ess": 1 / np.sum(shares**2),
        "pareto_k": pareto_k(largest(sums, tail + 1)),
        "tail_index": tail_index(sums, tail // 2),
    }


def _result(job: Job, block: Block, state: State) -> dict[str, Any]:
    summary = block.fetch(block.map(_summarise, state.log_weights, state.monitor, state.sampler))
    return summary | clamping(job, block, state.monitor.witnesses)


def _log_weights(state: State, at: int) -> np.ndarray:
    return without_nan(state.log_weights[at])


def _modes(state: State, at: int) -> tuple[np.ndarray, np.ndarray]:
    proposals, log_weights = state.sampler[at].proposals, _log_weights(state, at)
    sums = np.array(
        [np.logaddexp.reduce(own.ravel()) for own in np.split(log_weights, len(proposals), 1)]
    )
    return np.array([own.place[0] for own in proposals]), sums - log_sum_exp(sums)


ESTIMATOR = Estimator(
    LINEARISED, _prepare, _init, _extend, _result, log_weights=_log_weights, modes=_modes
)
