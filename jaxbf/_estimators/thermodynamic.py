"""Thermodynamic integration: choose a base, tune a ladder of temperatures, and sweep it."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.scipy.special
import numpy as np
import scipy.special

from jaxbf import core
from jaxbf._engine import SEGMENT, Block
from jaxbf._estimators import policy
from jaxbf._estimators.chains import Chains, Samples, advance, prepare_sampling, tuning_of, warm_up
from jaxbf._estimators.contract import REFERENCED, TEMPERED, Estimator, Step
from jaxbf._estimators.funnels import join_samples, non_centre, watch_for_funnel
from jaxbf._estimators.job import Job
from jaxbf._estimators.monitor import Monitor, clamping, empty_monitor
from jaxbf._model import Density
from jaxbf._settings import MAX_RUNGS, Thermodynamic
from jaxbf.core._gaussian import proposal_rank, standard_gaussian
from jaxbf.core._namespace import Array, namespace
from jaxbf.core._thermodynamic import PathSums
from jaxbf.core._transport import identity_map

_NUM_BATCHES = 128


class Totals(NamedTuple):
    """The path's sums, the states that have travelled it, and whether any integrand was +inf."""

    path: PathSums
    num_arrivals: Array
    has_overflowed: Array


class State(NamedTuple):
    """One cell's ladders, one for each chain, and what they have seen.

    Attributes
    ----------
    base
        A fitted reference, in whose standard normal coordinates the ladders live, or ``None``
        for the prior.
    ladders
        With room for more rungs than are in use. The spare ones repeat the last temperature.
    """

    chains: Chains
    base: core.Proposal | None
    ladders: core.Ladder
    totals: Totals
    monitor: Monitor


def settings_of(job: Job) -> Thermodynamic:
    """The settings asked for, or those that the default method goes over to."""
    return job.method if isinstance(job.method, Thermodynamic) else Thermodynamic(path="prior")


def along(is_reference: bool) -> Estimator:
    """The path from a fitted reference, or from the prior."""
    prepare = functools.partial(_prepare, is_reference=is_reference)
    init, extend = (functools.partial(fn, is_reference=is_reference) for fn in (_init, _extend))
    return Estimator(REFERENCED if is_reference else TEMPERED, prepare, init, extend, _result)


def _prepare(job: Job, block: Block, is_reference: bool) -> None:
    if is_reference:
        prepare_sampling(job, block)


def _init(job: Job, block: Block, chains: Chains, num_repairs: int, is_reference: bool) -> Step:
    density, settings, base = block.cells.density, settings_of(job), None
    if is_reference or not density.has_prior:
        chains, pilot = warm_up(job, block, chains, stretch=1 + num_repairs)[0], []
        for _ in range(job.pilot_segments // 2 * (policy.REPAIRED_PILOT if num_repairs else 1)):
            chains, draws = advance(job, block, chains)
            pilot.append((draws.position, draws.gradient))
        watch_for_funnel(block, pilot)
        base = block.map(_fit_reference if is_reference else _fit_wide_normal, pilot)
    else:
        # However much the data say, the prior of a centred site is a funnel.
        non_centre(density)
    count = settings.num_rungs or (policy.MIN_RUNGS if is_reference else policy.FIRST_PRIOR_RUNGS)
    options = {"count": count, "room": _room_for(job, count), "is_reference": is_reference}
    ladders = block.map(_first_ladders, chains._replace(climbs=None), base, **options)
    ladders = _tune(job, block, chains, base, ladders, count, is_reference)
    ladders, totals, monitor = block.map(_open, ladders, density=density)
    return Step(State(chains, base, ladders, totals, monitor))


def _extend(
    job: Job, block: Block, state: State, remaining: np.ndarray, is_reference: bool
) -> Step:
    longest = policy.max_path_length(is_reference, block.cells.density.dim)
    ladders, seen = _sweep(job, block, *state[:3], SEGMENT, max_length=longest)
    totals, monitor, draws = block.map(
        _add, state.totals, state.monitor, state.base, ladders, seen, density=block.cells.density
    )
    state = state._replace(ladders=ladders, totals=totals, monitor=monitor)
    return Step(state, job.num_chains * SEGMENT, [(draws, None)])


def _result(job: Job, block: Block, state: State) -> dict[str, Any]:
    summary = block.fetch(block.map(_summarise, state.totals, state.monitor, state.ladders))
    return summary | clamping(job, block, state.monitor.witnesses)


def _room_for(job: Job, num_rungs: int) -> int:
    """Each size is compiled for. Spare rungs cost as much as the others only under ``vmap``."""
    if job.engine.vectorized:
        return max(1 << (num_rungs - 1).bit_length(), 8)
    return 32 if num_rungs <= 32 else MAX_RUNGS


def _sweep(
    job: Job,
    block: Block,
    chains: Chains,
    base: Any,
    ladders: core.Ladder,
    count: int,
    **tuning: Any,
) -> tuple[core.Ladder, core.Sweeps]:
    job.report(block, count * job.num_chains)
    kernel = job.programs.temper(job.num_chains, job.sampler.max_tree_depth)
    rows = block.keys(job.num_chains), ladders
    return block.run(kernel, rows, tuning_of(block, chains, count, **tuning), base)


def _tune(
    job: Job,
    block: Block,
    chains: Chains,
    base: Any,
    ladders: core.Ladder,
    num_rungs: int,
    is_reference: bool,
) -> core.Ladder:
    """Adapt scales, step sizes and rungs in rounds, until the ladder stops moving."""
    settings, moving, room = settings_of(job), block, _room_for(job, num_rungs)
    longest = policy.max_path_length(is_reference, block.cells.density.dim)
    sizes = np.full(block.cells.size, num_rungs)
    least = policy.MIN_REFERENCE_ROUNDS if is_reference else policy.MIN_PRIOR_ROUNDS
    for number in range(policy.MAX_LADDER_ROUNDS):
        count, tuning = min(16 << number // 2, SEGMENT), {"max_length": min(8 * 2**number, longest)}
        new, seen = _sweep(job, moving, chains, base, ladders, count, adapt=True, **tuning)
        new, rejection, *signs = moving.map(_rescale, new, seen, moving.put(count))
        wanted, is_settled = moving.fetch(signs)
        sizes = np.where(moving.active, settings.num_rungs or wanted, sizes)
        most = int(sizes[block.active].max())
        if is_reference and not settings.num_rungs and most > 2 * policy.MIN_RUNGS:
            # A reference this far off was fitted to chains that were stuck in a funnel's neck.
            non_centre(block.cells.density)
        if not block.is_rehearsal and room != (room := _room_for(job, most)):
            ladders = block.map(_resize, ladders, room=room)
        new = moving.map(_respace, new, rejection, moving.put(sizes), room=room)
        ladders = moving.merge(new, ladders)
        if not (moving := moving.only(~is_settled | (number + 1 < least))).active.any():
            break
    return _sweep(job, block, chains, base, ladders, SEGMENT // 2, adapt=True, max_length=longest)[
        0
    ]


def _fit_reference(pilot: Sequence[Samples]) -> core.Proposal:
    return core.fit_proposal(*join_samples(pilot))


def _fit_wide_normal(pilot: Sequence[Samples]) -> core.Proposal:
    """A wide normal distribution over all the chains."""
    draws, dim = join_samples(pilot)[0], pilot[0][0].shape[-1]
    normal = standard_gaussian(dim, proposal_rank(dim))
    normal = normal._replace(mean=draws.mean(axis=0), scale=2 * draws.std(axis=0))
    return core.Proposal(identity_map(dim), normal)


def _first_ladders(
    chains: Chains, base: core.Proposal | None, *, count: int, room: int, is_reference: bool
) -> core.Ladder:
    position, scale = chains.state.position, chains.metric.scale
    xp, shape = namespace(position), (len(position), room)
    temperatures = np.linspace(0, 1, count) ** 2
    if not is_reference:
        temperatures = np.append(0, np.geomspace(1, policy.LOWEST_TEMPERATURE, count - 1)[::-1])
    if base is not None:
        position, scale = base.locate(position), xp.ones_like(scale)
    return core.Ladder(
        num_rungs=np.full(len(position), count),
        temperature=np.broadcast_to(np.append(temperatures, np.ones(room - count)), shape),
        step_size=np.full(shape, 0.3),
        scale=xp.broadcast_to(scale, (*shape, len(scale))),
        position=xp.repeat(position[:, None], room, axis=1),
        climbing=np.zeros(shape, bool),
    )


def _in_use(ladders: core.Ladder, room: int | None = None) -> Array:
    """For each rung, its own index, or for a spare one that of the last in use."""
    rungs = np.arange(room or ladders.temperature.shape[1])
    return namespace(ladders.num_rungs).minimum(rungs, ladders.num_rungs[0] - 1)


def _pick(ladders: core.Ladder, rungs: Array) -> core.Ladder:
    return core.Ladder(ladders.num_rungs, *(field[:, rungs] for field in ladders[1:]))


def _resize(ladders: core.Ladder, *, room: int) -> core.Ladder:
    return _pick(ladders, _in_use(ladders, room))


def _distances(rejection: Array, num_rungs: Array) -> Array:
    """Of each rung from the first, in units in which the rejection of swaps grows evenly."""
    xp = namespace(rejection)
    special = scipy.special if xp is np else jax.scipy.special
    gaps = special.erfinv(xp.clip(rejection, 0.02, 0.99)) * (
        xp.arange(len(rejection)) < num_rungs - 1
    )
    return xp.append(0, xp.cumsum(gaps))


def _rescale(ladders: core.Ladder, seen: core.Sweeps, count: Array) -> tuple:
    """Rescaled ladders, their rejection rates, the rungs they need, and if they have settled."""
    xp, rungs, num_rungs = namespace(count), _in_use(ladders), ladders.num_rungs[0]
    ladders, old = _pick(ladders, rungs), ladders.scale[0, rungs]
    # Moves, and not positions, give the spread: they stay within one mode.
    moves, gradients = (
        xp.median(x[:, rungs], axis=0) / count + 1e-300 for x in (seen.moves, seen.gradients)
    )
    fitted = (moves / 2 / xp.maximum(gradients, 0.1 / moves)) ** 0.25
    scale = xp.clip(xp.where(xp.isfinite(fitted), fitted, old), old / 100, old * 100)
    # Where the density falls steeply, a few huge gradients shrink the scale, and so the moves.
    # No rung is truly much narrower than both ends of the path.
    scale = xp.maximum(scale, xp.minimum(scale[0], scale[-1]) / 2)
    change = xp.log(scale / old)
    step_size = xp.median(ladders.step_size, axis=0) * xp.exp(-change.mean(axis=1))
    ladders = ladders._replace(
        scale=xp.broadcast_to(scale, ladders.scale.shape),
        step_size=xp.broadcast_to(xp.clip(step_size, 1e-3, 1), ladders.step_size.shape),
    )
    rejection = seen.rejection.mean(axis=0)[:-1] / count * (rungs[:-1] < num_rungs - 1)
    wanted = xp.ceil(_distances(rejection, num_rungs)[-1] / policy.RUNG_SPACING) + 1
    mean = xp.sum(rejection) / (num_rungs - 1)
    is_uneven = xp.max(rejection[1:]) > xp.maximum(
        policy.MAX_REJECTION, mean + policy.REJECTION_MARGIN
    )
    is_uneven |= rejection[0] > xp.maximum(policy.MAX_FIRST_REJECTION, 1.5 * mean)
    is_settled = ~is_uneven & ~(xp.max(xp.abs(change)) > policy.MAX_RUNG_CHANGE)
    return ladders, rejection, xp.clip(wanted, policy.MIN_RUNGS, MAX_RUNGS).astype(int), is_settled


def _respace(ladders: core.Ladder, rejection: Array, count: Array, *, room: int) -> core.Ladder:
    """So many rungs, with equal rejection between them."""
    xp, rungs, temperatures = namespace(count), np.arange(room), ladders.temperature[0]
    distances = _distances(rejection, ladders.num_rungs[0])
    places = distances[-1] * xp.minimum(rungs / (count - 1), 1)
    # Rungs are spaced on a log scale, which reaches far below the first if that is still too cold.
    offset = temperatures[1] * xp.where(rejection[0] > policy.COLD_REJECTION, 1e-3, 1)
    spaced = xp.exp(xp.interp(places, distances, xp.log(temperatures + offset))) - offset
    spaced = xp.where(rungs >= count - 1, 1, spaced) * (rungs > 0)
    # A new rung takes after an old one, but never after the base, whose state may be impossible.
    nearest = xp.rint(xp.interp(places, distances, _in_use(ladders))).astype(int)
    return _pick(ladders, xp.maximum(nearest, 1) * (rungs > 0))._replace(
        num_rungs=xp.full_like(ladders.num_rungs, count),
        temperature=xp.broadcast_to(spaced, (len(ladders.num_rungs), room)),
    )


def _open(ladders: core.Ladder, *, density: Density) -> tuple[core.Ladder, Totals, Monitor]:
    """The ladders with their chains' step sizes pooled, and empty sums."""
    xp, (num_chains, room) = namespace(ladders.step_size), ladders.step_size.shape
    pooled = xp.quantile(ladders.step_size, policy.STEP_SIZE_QUANTILE, axis=0)[_in_use(ladders)]
    # No step is small enough for a sheer drop in the density, and swaps carry states past it.
    pooled = xp.maximum(pooled, xp.minimum(pooled[0], pooled[-1]) / 16)
    ladders = ladders._replace(
        step_size=xp.broadcast_to(pooled, (num_chains, room)),
        climbing=xp.zeros_like(ladders.climbing),
    )
    totals = Totals(PathSums.empty(num_chains, _NUM_BATCHES, room), np.int64(0), np.bool(False))
    return ladders, totals, empty_monitor(density, num_chains)


def _add(
    totals: Totals,
    monitor: Monitor,
    base: core.Proposal | None,
    ladders: core.Ladder,
    seen: core.Sweeps,
    *,
    density: Density,
) -> tuple[Totals, Monitor, Array]:
    """The sums with a further segment of sweeps, and its draws of the posterior."""
    integrand = seen.integrand[..., _in_use(ladders)]
    draws = seen.top if base is None else base.place(seen.top)[0]
    if base is None:
        monitor = monitor._replace(
            num_beyond=monitor.num_beyond + density.beyond_range(seen.bottom)
        )
    spent = SEGMENT * ladders.num_rungs.sum(), seen.num_steps.sum(), seen.num_divergent.sum()
    totals = Totals(
        totals.path.add(ladders.temperature[0], integrand),
        totals.num_arrivals + seen.num_arrivals.sum(),
        totals.has_overflowed | (integrand == math.inf).any(),
    )
    return totals, monitor.observe(draws, density).charge(*spent), draws


def _summarise(totals: Totals, monitor: Monitor, ladders: core.Ladder) -> dict[str, Array]:
    found = totals.path.estimate(ladders.temperature[0])._asdict()
    spread = core.jackknife_variance(found.pop("influence")) ** 0.5
    path = {"temperature": ladders.temperature[0], "mean": found.pop("mean"), "sd": found.pop("sd")}
    return (
        monitor.summary()
        | found
        | {
            "path_divergent": monitor.num_divergent / monitor.num_draws,
            "non_finite": totals.has_overflowed.astype(float),
            "jackknife": spread / found["mcse"],
            "arrivals": totals.num_arrivals,
            "num_rungs": ladders.num_rungs[0],
            "path": path,
        }
    )
