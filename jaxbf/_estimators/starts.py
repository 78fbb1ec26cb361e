"""Start chains far apart, in as many modes as many optimiser runs can find."""

from typing import Any

import numpy as np

from jaxbf import core
from jaxbf._checks import spread_noise
from jaxbf._engine import Block
from jaxbf._estimators import policy
from jaxbf._estimators.chains import Chains, place_chains, warm_up
from jaxbf._estimators.job import Job
from jaxbf._model.density import JOINT
from jaxbf.core._namespace import Array, iterate, namespace, random_numbers


def prepare_search(job: Job, block: Block) -> None:
    """Start compiling the optimiser."""
    rows = np.zeros((1, block.cells.density.dim)), np.zeros(1)
    block.prepare(job.programs.climb(block), rows, np.asarray(1), *np.zeros(2))


def climb(
    job: Job, block: Block, starts: tuple[Any, Any], max_steps: int, tolerance: float = 0.0
) -> tuple[core.Summit, core.Summit]:
    """Climb from (n, dim) noise of (n,) reach, to the edge of the bulk and on to the top.

    One step only evaluates the starts.
    """
    limits = max_steps, policy.bulk_tolerance(block.cells.density.dim), tolerance
    return block.run(job.programs.climb(block), starts, *map(block.put, limits))


def exactly(points: Array) -> tuple[Array, Array]:
    """The starts that are these (n, dim) points themselves."""
    return points, np.zeros(len(points))


def search(job: Job, block: Block) -> tuple[Chains, np.ndarray]:
    """Placed chains, and a mask of the cells that have a point of finite density."""
    density, is_found = block.cells.density, np.zeros(block.cells.size, bool)
    work = density.graph.work(JOINT, [0])[0]
    is_small = density.dim <= policy.SMALL_DIM and work < policy.SMALL_WORK
    count = max(job.effort.num_starts * (4 if is_small else 1), job.num_chains)
    settings = {"count": job.num_chains, "target_accept_prob": job.sampler.target_accept_prob}
    chains: Any = None
    for attempt in range(policy.MAX_SEARCHES):
        if not (part := block.only(~is_found)).active.any():
            break
        starts = part.map(_scatter, part.keys(), part.put(attempt > 0), shape=(count, density.dim))
        ends = climb(job, part, starts, policy.SEARCH_STEPS, policy.search_tolerance(density.dim))
        new, is_finite = part.map(_choose_starts, *ends, **settings)
        chains = part.merge(new, chains) if attempt else new
        is_found |= part.active & part.fetch(is_finite)
        if part.is_rehearsal:
            break
    return chains, is_found


def _scatter(key: Array, widen: Array, *, shape: tuple[int, int]) -> tuple[Array, Array]:
    return spread_noise(*random_numbers(key, *shape), widen)


def within_reach(heights: Array, dim: int) -> Array:
    """A mask of the points whose log density is high enough that there may be mass around them."""
    return heights >= heights.max() - policy.negligible_height(dim)


def _choose_starts(
    edges: core.Summit, modes: core.Summit, *, count: int, target_accept_prob: float
) -> tuple[Chains, Array]:
    """The highest mode, and then each as far as can be from those before, favouring the high."""
    xp, is_good = (
        namespace(edges.position),
        within_reach(edges.log_density, edges.position.shape[1]),
    )
    heights = xp.where(is_good, modes.log_density, -xp.inf)
    points = modes.position / (xp.std(modes.position, axis=0, where=is_good[:, None]) + 1e-300)
    favour = 1 / (1 + (xp.max(heights) - heights) / 4) ** 2

    def add_farthest(carry: tuple[Array, Array]) -> Any:
        last, distance = carry
        distance = xp.minimum(distance, xp.max((points - points[last]) ** 2, axis=1))
        return (xp.argmax(xp.where(is_good, distance * favour, -1)), distance), last

    chosen = iterate(add_farthest, (xp.argmax(heights), xp.full_like(heights, xp.inf)), count)
    starts = core.Summit(*(x[chosen] for x in edges))
    chains = place_chains(starts, target_accept_prob=target_accept_prob)
    return chains._replace(modes=modes), xp.isfinite(xp.max(edges.log_density))


def ends_of_stretches(job: Job, draws: np.ndarray) -> np.ndarray:
    """Where each ends, when (chain, draw, dim) draws are cut into a stretch for each chain here."""
    return np.arange(1, job.num_chains + 1) * (draws.size // draws.shape[-1]) // job.num_chains - 1


def resume(job: Job, block: Block, draws: np.ndarray) -> Chains:
    """For a block of one cell, chains that continue (chain, draw, dim) draws."""
    ends = draws.reshape(-1, draws.shape[-1])[ends_of_stretches(job, draws)]
    _, points = climb(job, block, block.put_arrays(exactly(ends)), 1)
    return block.map(place_chains, points, target_accept_prob=job.sampler.target_accept_prob)


def chains_elsewhere(job: Job, block: Block, draws: np.ndarray) -> Chains | None:
    """For a block of one cell, new chains, if any settles far from some given draws."""
    chains, is_found = search(job, block)
    if not is_found.all():
        return None
    chains, recent = warm_up(job, block, chains)
    if not recent:
        return None
    low, middle, high = np.quantile(draws.reshape(-1, draws.shape[-1]), [0.01, 0.5, 0.99], axis=0)
    found = np.median(block.fetch(recent[-1][0]).reshape(job.num_chains, -1, len(low)), axis=1)
    is_far = np.any((found < 1.5 * low - 0.5 * middle) | (found > 1.5 * high - 0.5 * middle))
    return chains if is_far else None
