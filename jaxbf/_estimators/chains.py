"""Warm up and advance the chains of a block of cells.

Adaptation is pooled across the chains of one cell, and never across cells.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbf import core
from jaxbf._engine import SEGMENT, Block
from jaxbf._estimators import policy
from jaxbf._estimators.funnels import watch_for_funnel
from jaxbf._estimators.job import Job
from jaxbf.core._gaussian import fisher_variance, standard_gaussian
from jaxbf.core._namespace import Array, branch, choose, namespace, select_rows

Samples = tuple[Array, Array]
"""(..., dim) draws, and the log density's gradients at them."""
# The draws of each chain that are kept of a window, under ``jit``: about as many as it has.
_NUM_RECENT = 32


class Chains(NamedTuple):
    """The chains of one cell.

    Attributes
    ----------
    state
        With the chain as the leading axis.
    climbs
        What the search for modes found, until warm-up.
    """

    state: core.Chain
    metric: core.Gaussian
    target_accept_prob: Array
    climbs: Any = None


def place_chains(points: core.Summit, *, target_accept_prob: float) -> Chains:
    """Chains at these points."""
    xp, (count, dim) = namespace(points.position), points.position.shape
    # Before there are draws, the size of the gradients is the only clue to the scale.
    scale = 1 / xp.clip(xp.median(xp.abs(points.gradient), axis=0), 1, 1e12)
    metric = standard_gaussian(dim, policy.metric_rank(dim))._replace(scale=scale)
    return Chains(core.Chain(*points, np.full(count, 0.25)), metric, np.float64(target_accept_prob))


def take_smaller_steps(block: Block, chains: Chains) -> Chains:
    """Have the next warm-up choose smaller steps."""
    return chains._replace(
        target_accept_prob=block.map(policy.with_smaller_steps, chains.target_accept_prob)
    )


def tuning_of(
    block: Block,
    chains: Chains,
    num_draws: int,
    adapt: bool = False,
    max_length: float = math.inf,
    duration: float = policy.HMC_DURATION,
) -> core.Tuning:
    """The same instructions for every cell, but for its own acceptance rate."""
    values = map(block.put, (num_draws, adapt, 0.0, float(max_length), duration))
    return core.Tuning(*values)._replace(target_accept_prob=chains.target_accept_prob)


def prepare_sampling(job: Job, block: Block, use_nuts: bool = True) -> None:
    """Start compiling the sampler."""
    points = np.zeros((1, block.cells.density.dim))
    chains = place_chains(core.Summit(points, np.zeros(1), points), target_accept_prob=0.8)
    tuning = core.Tuning(*map(np.asarray, (1, False, 0.8, math.inf, 1.0)))
    kernel = job.programs.advance(job.num_chains, job.sampler.max_tree_depth, use_nuts)
    block.prepare(kernel, (np.zeros((1, 2), np.uint32), chains.state), chains.metric, tuning)


def advance(
    job: Job,
    block: Block,
    chains: Chains,
    use_nuts: bool = True,
    num_draws: int = SEGMENT,
    max_length: float = math.inf,
    **tuning: Any,
) -> tuple[Chains, core.Draws]:
    """Advance by at most a segment. The first ``num_draws`` of the (chain, draw, ...) are new."""
    kernel = job.programs.advance(job.num_chains, job.sampler.max_tree_depth, use_nuts)
    max_length = max_length if use_nuts else min(max_length, policy.MAX_HMC_LENGTH)
    state, draws = block.run(
        kernel,
        (block.keys(job.num_chains), chains.state),
        chains.metric,
        tuning_of(block, chains, num_draws, max_length=max_length, **tuning),
    )
    job.report(block, num_draws * job.num_chains)
    return chains._replace(state=state), draws


def warm_up(
    job: Job, block: Block, chains: Chains, use_nuts: bool = True, stretch: int = 1
) -> tuple[Chains, list[Samples]]:
    """Tune step size and metric in windows, ``stretch`` times as long as usual.

    Also returns the last windows' (n, dim) draws, which are good enough to fit proposals to.
    """
    given, chains = job.sampler.num_warmup, chains._replace(climbs=None)
    if not (total := stretch * (job.effort.num_warmup if given is None else given)):
        return chains, []
    # Extensions and repairs, which hard posteriors get, are not cut short.
    is_in_lock_step = use_nuts and job.engine.vectorized and job.has_many_cells and stretch == 1
    longest = policy.LOCK_STEP_LENGTH if is_in_lock_step else math.inf

    def adapt(part: Block, chains: Chains, length: int, finish_fn: Any, **tuning: Any) -> Any:
        pieces = []
        for done in range(0, length, SEGMENT):
            count = min(SEGMENT, length - done)
            chains, draws = advance(job, part, chains, use_nuts, count, adapt=True, **tuning)
            pieces.append(draws)
        return part.map(finish_fn, chains, pieces, part.put(length))

    for share, max_length, is_diagonal in policy.WINDOWS:
        chains, recent, is_settled = adapt(
            block,
            chains,
            max(round(share * total), 2),
            _fit_diagonal if is_diagonal else _fit_metric,
            max_length=min(max_length, longest),
            duration=policy.DIAGONAL_DURATION if is_diagonal else policy.WARM_UP_DURATION,
        )
    moving = block
    for _ in range(policy.MAX_EXTENSIONS if given is None else 0):
        if not (moving := moving.only(~moving.fetch(is_settled))).active.any():
            break
        *new, is_settled = adapt(moving, chains, SEGMENT, _fit_metric)
        chains, recent = moving.merge(new, [chains, recent])
    length = max(round(policy.FINAL_SHARE * total), 1)
    chains, final = adapt(
        block,
        chains,
        length,
        _pool_step_sizes,
        max_length=longest,
        duration=policy.WARM_UP_DURATION,
    )
    if total * job.num_chains * policy.WINDOWS[-1].share >= SEGMENT:
        watch_for_funnel(block, [recent])
    return chains, [recent, final]


def _join(pieces: Sequence[core.Draws], length: Array) -> tuple[core.Draws, Array]:
    """A window's draws, and a mask of those that are new."""
    xp = namespace(length)
    draws = jax.tree.map(lambda *x: xp.concatenate(x, axis=1), *pieces)
    if xp is np:
        draws = jax.tree.map(lambda x: x[:, :length], draws)
    return draws, xp.arange(draws.position.shape[1]) < length


def _flatten(samples: Samples, mask: Array, size: int) -> Samples:
    """The (chain, draw) that a mask picks, as `select_rows` gives them."""
    positions, gradients = (
        select_rows(x.reshape(mask.size, -1), mask.ravel(), size) for x in samples
    )
    return positions, gradients


def _mean(values: Array, mask: Array) -> Array:
    """Over the rows that a mask picks."""
    xp = namespace(values, mask)
    return xp.sum(xp.where(mask, values.T, 0), axis=-1).T / xp.sum(mask)


def _pool_step_sizes(
    chains: Chains, pieces: Sequence[core.Draws], length: Array
) -> tuple[Chains, Samples]:
    xp, (draws, is_new) = namespace(length), _join(pieces, length)
    step_size = xp.full_like(chains.state.step_size, xp.median(chains.state.step_size))
    mask = xp.broadcast_to(is_new, draws.log_density.shape)
    final = _flatten((draws.position, draws.gradient), mask, len(mask) * _NUM_RECENT)
    return chains._replace(state=chains.state._replace(step_size=step_size)), final


def _fit_diagonal(
    chains: Chains, pieces: Sequence[core.Draws], length: Array
) -> tuple[Chains, Samples, Array]:
    return _fit_metric(chains, pieces, length, is_diagonal=True)


def _fit_metric(
    chains: Chains, pieces: Sequence[core.Draws], length: Array, is_diagonal: bool = False
) -> tuple[Chains, Samples, Array]:
    """Refit the metric to a window. Also returns its draws, and whether the chains have settled."""
    xp, (draws, is_new), old = namespace(length), _join(pieces, length), chains.metric
    samples, (dim, rank) = (draws.position, draws.gradient), old.basis.shape
    means = [_mean(x.swapaxes(0, 1), is_new) for x in samples]
    centred = samples[0] - means[0][:, None], samples[1] - means[1][:, None]
    variances = _mean(centred[0].swapaxes(0, 1) ** 2, is_new)
    is_late = is_new & (xp.arange(len(is_new)) >= length // 2)
    early, late = (_mean(draws.log_density.T, mask) for mask in (is_new & ~is_late, is_late))

    # Chains that are stranded where there is no mass move to where others are. Once their spreads
    # are telling, a mode's mass is its height times its volume.
    keep = late >= xp.max(late) - policy.negligible_height(dim)
    masses = xp.where(keep, late + xp.sum(xp.log(xp.sqrt(variances) + 1e-300), axis=1), -xp.inf)
    is_heavy = masses >= xp.max(masses) - policy.negligible_mass(dim)
    keep &= is_heavy | (length < policy.MIN_SPREAD_DRAWS)
    order, mask = xp.arange(len(keep)), keep[:, None] & is_new
    sources = xp.where(keep, order, xp.argsort(~keep, stable=True)[order % xp.sum(keep)])
    state = core.Chain(*(x[sources] for x in chains.state))

    # Centring each chain on itself keeps the metric local when chains sit in different modes.
    between = _mean((means[0] - _mean(means[0], keep)) ** 2, keep)
    is_apart = xp.sum(between) > xp.sum(_mean(variances, keep))
    positions, gradients = _flatten(
        choose(is_apart | is_diagonal, centred, samples), mask, mask.size
    )
    variance = fisher_variance(*(x - xp.mean(x, axis=0) for x in (positions, gradients)))
    metric = old._replace(scale=xp.sqrt(variance), stretch=xp.ones_like(old.stretch))
    has_moved = xp.all(xp.ptp(positions, axis=0) > 0)
    if not is_diagonal:
        is_enough = has_moved & (xp.sum(mask) >= policy.MIN_DRAWS_PER_RANK * rank)
        metric = branch(is_enough, lambda: core.fit_gaussian(positions, gradients, rank), metric)
    metric = choose(has_moved, metric, old)

    change = xp.log(metric.scale / old.scale)
    has_jumped = xp.max(xp.abs(change)) > policy.MAX_METRIC_CHANGE
    rescaled = xp.clip(state.step_size * xp.exp(-xp.min(change)), 1e-6, 1)
    state = state._replace(step_size=xp.where(has_jumped, rescaled, state.step_size))
    is_rising = _mean(late - early, keep) > policy.rising_height(dim)
    chains = chains._replace(state=state, metric=metric)
    return (
        chains,
        _flatten(samples, mask, len(mask) * _NUM_RECENT),
        has_moved & ~has_jumped & ~is_rising,
    )
