"""Optimise from many starts, some under flat priors, and start the chains near the results."""

from typing import Any, NamedTuple

import numpy as np

from jaxbf import core
from jaxbf._checks import spread_noise
from jaxbf._engine import Block, Starts
from jaxbf._estimators import policy
from jaxbf._estimators.chains import Chains, place_chains
from jaxbf._estimators.job import Job
from jaxbf._model.distributions import is_inside
from jaxbf.core._namespace import Array, iterate, namespace, random_numbers


class Climbs(NamedTuple):
    """The ends of one cell's climbs, and the (dim,) centre and spread of its prior.

    They are ``is_doubtful`` if a valley parts them, and that is left to the estimator.
    """

    ends: core.Summit
    centre: Array
    spread: Array
    is_doubtful: Any = None


def prepare_search(job: Job, block: Block) -> None:
    """Start compiling the optimiser."""
    rows = tuple(exactly(np.zeros((1, block.cells.density.dim))))
    block.prepare(job.programs.climb(block), rows, np.asarray(1), *np.zeros(2))


def climb(
    job: Job, block: Block, starts: Starts, max_steps: int, tolerance: float = 0.0
) -> tuple[core.Summit, core.Summit]:
    """Optimise. Returns the points on first reaching the posterior's bulk, and at the mode.

    With ``max_steps`` of 1 the starts are only evaluated.
    """
    limits = max_steps, policy.bulk_tolerance(block.cells.density.dim), tolerance
    return block.run(job.programs.climb(block), tuple(starts), *map(block.put, limits))


def exactly(points: Array, scale: Any = 1.0) -> Starts:
    """The starts that are these (n, dim) points themselves."""
    count = len(points)
    return Starts(points, np.zeros(count), np.ones(points.shape) * scale, np.full(count, -1))


def scatter(
    key: Array, widen: Array, *, dim: int, num_sites: int, counts: tuple[int, int]
) -> Starts:
    """Starts from the prior: ``counts[0]`` under flat priors at first, and then the others."""
    order = np.arange(sum(counts))
    noise, reach = spread_noise(*random_numbers(key, sum(counts), dim), widen)
    site = np.where(order < counts[0], (num_sites + order) % (num_sites + 1), -1)
    return Starts(noise, reach, np.ones((len(order), dim)), site)


def search(job: Job, block: Block) -> tuple[Chains, np.ndarray]:
    """Placed chains, and a mask of the cells that have a point of finite density."""
    density, is_found = block.cells.density, np.zeros(block.cells.size, bool)
    counts = policy.num_climbs(density, job.effort, job.sampler.search_effort, job.num_chains)
    options = {"dim": density.dim, "num_sites": len(density.blocks), "counts": counts}
    settings = {"count": job.num_chains, "target_accept_prob": job.sampler.target_accept_prob}
    chains: Any = None
    for attempt in range(policy.MAX_SEARCHES):
        if not (part := block.only(~is_found)).active.any():
            break
        starts = part.map(_first_starts, part.keys(), part.put(attempt > 0), **options)
        ends = climb(job, part, starts, policy.SEARCH_STEPS, policy.search_tolerance(density.dim))
        new, is_finite = part.map(_choose_starts, *ends, **settings)
        chains = part.merge(new, chains) if attempt else new
        is_found |= part.active & part.fetch(is_finite)
        if part.is_rehearsal:
            break
    return chains, is_found


def _first_starts(key: Array, widen: Array, **options: Any) -> Starts:
    """`scatter`, of which the last two stay where they are, to show the prior's range."""
    starts = scatter(key, widen, **options)
    ones = np.ones((2, starts.noise.shape[1]))
    still = Starts(ones * [[0], [1]], np.full(2, np.inf), 0 * ones, np.full(2, -1))
    xp = namespace(key)
    return Starts(*(xp.concatenate([a[:-2], b]) for a, b in zip(starts, still, strict=True)))


def within_reach(heights: Array, dim: int) -> Array:
    """A mask of the points whose log density is high enough that there may be mass around them."""
    return heights >= heights.max() - policy.negligible_height(dim)


def _choose_starts(
    edges: core.Summit, modes: core.Summit, *, count: int, target_accept_prob: float
) -> tuple[Chains, Array]:
    """Chains at the highest mode, and then at high points far from those already chosen."""
    xp, (centre, wide) = namespace(edges.position), modes.position[-2:]
    edges, modes = (core.Summit(*(x[:-2] for x in own)) for own in (edges, modes))
    is_good = within_reach(edges.log_density, len(centre))
    # A climb that went on into a funnel's neck gains nothing by that.
    ceiling = edges.log_density + 4 * policy.bulk_tolerance(len(centre))
    heights = xp.where(is_good, xp.minimum(modes.log_density, ceiling), -xp.inf)
    points = modes.position / (xp.std(modes.position, axis=0, where=is_good[:, None]) + 1e-300)
    favour = 1 / (1 + (xp.max(heights) - heights) / 4) ** 2

    def add_farthest(carry: tuple[Array, Array]) -> Any:
        last, distance = carry
        distance = xp.minimum(distance, xp.max((points - points[last]) ** 2, axis=1))
        return (xp.argmax(xp.where(is_good, distance * favour, -1)), distance), last

    chosen = iterate(add_farthest, (xp.argmax(heights), xp.full_like(heights, xp.inf)), count)
    starts = core.Summit(*(x[chosen] for x in edges))
    chains = place_chains(starts, target_accept_prob=target_accept_prob)
    climbs = Climbs(modes, centre, xp.where(wide == centre, 1, xp.abs(wide - centre)))
    return chains._replace(climbs=climbs), is_inside(xp.max(edges.log_density))


def ends_of_stretches(job: Job, draws: np.ndarray) -> np.ndarray:
    """Where each ends, when (chain, draw, dim) draws are cut into a stretch for each chain here."""
    return np.arange(1, job.num_chains + 1) * (draws.size // draws.shape[-1]) // job.num_chains - 1


def last_draws(job: Job, draws: np.ndarray) -> np.ndarray:
    """The (chain, dim) points at the `ends_of_stretches`."""
    return draws.reshape(-1, draws.shape[-1])[ends_of_stretches(job, draws)]


def chains_at(job: Job, block: Block, points: np.ndarray) -> Chains:
    """For a block of one cell, chains at (chain, dim) points."""
    _, found = climb(job, block, block.put_arrays(exactly(points)), 1)
    return block.map(place_chains, found, target_accept_prob=job.sampler.target_accept_prob)
