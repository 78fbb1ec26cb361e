"""Estimate every cell of some sides, to a joint precision."""

import math
from collections.abc import Sequence

import numpy as np

from jaxbf._checks import (
    judge,
)
from jaxbf._estimate import bridging, tempering
from jaxbf._estimate.anchor import Anchor
from jaxbf._estimate.chains import Chains, prepare_sampling
from jaxbf._estimate.fit import Fit
from jaxbf._estimate.funnels import Funnel
from jaxbf._estimate.job import Job
from jaxbf._estimate.mixture import prepare_reweighting
from jaxbf._estimate.pool import DIAGNOSTICS, Pool
from jaxbf._estimate.settling import settle
from jaxbf._estimate.sides import Side
from jaxbf._model import Part
from jaxbf._settings import Bridge, Thermodynamic


def solve(job: Job, sides: Sequence[Side], share_draws: bool = True) -> None:
    """Fill in the sides' estimates."""
    terms = [*sides, *(side.mass for side in sides if side.mass)]
    while True:
        for index, side in enumerate(terms):
            side.pools = [
                _pool(job, index, side, p, share_draws) for p in side.parts if p.cells.density.dim
            ]
        try:
            _run(job, terms, pairwise=len(sides) > 2)
            break
        except Funnel as funnel:
            for side in terms:
                side.avoid(funnel)
    for side in terms:
        _collect(job, side)
    for side in sides:
        side.divide_by_mass()


def starts_from_prior(job: Job) -> bool:
    """Whether the job asks for the thermodynamic path from the prior."""
    return isinstance(job.method, Thermodynamic) and job.method.path == "prior"


def _pool(job: Job, index: int, side: Side, part: Part, share_draws: bool) -> Pool:
    def make_anchor(cell: int) -> Anchor:
        rng = job.stream(index, part.cells.digest(cell))
        chains = Chains(part.cells.take([cell]), rng, job.sampler.target_accept_prob)
        anchor = Anchor(
            chains, (job.method or Bridge()).max_draws, isinstance(job.method, Thermodynamic)
        )
        if isinstance(side.source, Fit) and not part.settings and not part.static:
            anchor.adopted = side.source.positions_for(job, part)
            anchor.proven = side.source.is_proven
            anchor.vetted = side.source.is_vetted
            anchor.adopted_divergent = side.source.diagnostics["divergent"]
        return anchor

    pool = Pool(job, part, make_anchor, share_draws)
    if not isinstance(side.source, Fit) and not starts_from_prior(job):
        prepare_sampling(job, part.cells.take([0]))
    return pool


def _run(job: Job, sides: Sequence[Side], pairwise: bool) -> None:
    pools = [pool for side in sides for pool in side.pools]
    for pool in pools:
        if not isinstance(job.method, Thermodynamic):
            bridging.prepare_bridge(job, pool.part.cells.take([0]))
        if pool.anchors:
            prepare_reweighting(job, pool.part.cells)
    budget = job.precision**2
    # A finished estimate cannot be improved, and may not starve the others either.
    if not pairwise:
        budget = max(budget - sum(s.variance[0] for s in sides if not s.parts), budget / 4)
    while pools:
        for pool in pools:
            pool.admit(
                _room(job, pool) // len([p for p in pools if p.waiting or p.solos] or [0]) + 1
            )
        settle(job, [anchor for pool in pools for anchor in pool.live])
        for pool in pools:
            pool.update()
        limits = _limits(sides, budget, pairwise)
        if any([pool.refine(*limits[pool]) for pool in pools]):  # noqa: C419
            continue
        if not any([pool.survey(limits[pool][0]) for pool in pools]):  # noqa: C419
            break
    for pool, (allowed, _) in _limits(sides, budget, pairwise).items():
        for cell in np.flatnonzero(pool.variance > allowed).tolist():
            pool.problems[cell] = pool.problems.get(cell) or judge(
                {"shortfall": pool.variance[cell] / allowed}
            )


def _room(job: Job, pool: Pool) -> int:
    """How many solos fit in memory at once."""
    dim = pool.part.cells.density.dim
    numbers = 3 * bridging.MAX_TRAINING_DRAWS * (dim + 8)
    return min(2**31 // numbers, 1023) if job.engine.accelerated else min(2**26 // numbers, 63)


def _limits(
    sides: Sequence[Side], budget: float, pairwise: bool
) -> dict[Pool, tuple[float, float]]:
    """Share the variance out among the sides. What one leaves unused, the others may take."""
    if pairwise:
        # Any two models may be compared, and each may come with the mass of its prior.
        share = budget / (4 if any(side.mass for side in sides) else 2)
        return {pool: (share, share) for side in sides for pool in side.pools}
    # Precision is cheap on a side with few sampled cells, so that side is asked for more of it.
    weights = np.array([math.sqrt(sum(p.effective_size for p in side.pools)) for side in sides])
    shares = budget * weights / max(weights.sum(), 1)
    used = np.minimum(
        shares, [max((pool.worst for pool in side.pools), default=0) for side in sides]
    )
    return {
        pool: (budget - used.sum() + own, share)
        for side, own, share in zip(sides, used, shares, strict=True)
        for pool in side.pools
    }


def _collect(job: Job, side: Side) -> None:
    if not side.pools:
        return
    num_rows = len(side.log_ml)
    side.diagnostics = {name: np.full(num_rows, np.nan) for name in DIAGNOSTICS}
    side.diagnostics["sampled"] = np.zeros(num_rows, bool)
    for pool in side.pools:
        rows, cells = pool.part.rows, pool.part.cell_of_row
        side.log_ml[rows], side.variance[rows] = pool.log_ml[cells], pool.variance[cells]
        for name, values in (pool.diagnostics | {"sampled": pool.sampled}).items():
            side.diagnostics[name][rows] = values[cells]
        flagged = np.isin(cells, [cell for cell, problems in pool.problems.items() if problems])
        side.problems |= {
            int(r): pool.problems[c] for r, c in zip(rows[flagged], cells[flagged], strict=True)
        }
    names = {
        False: f"bridge sampling ({'Warp-III' if bridging.settings_of(job).warp else 'normal'})",
        True: f"thermodynamic integration ({tempering.settings_of(job).path} path)",
    }
    used = {tempered for pool in side.pools for tempered in pool.tempered[pool.sampled].tolist()}
    side.method = " and ".join(names[tempered] for tempered in sorted(used))
