"""The host loop: run estimators on blocks, read their summaries, and do as the policy says."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from jaxbf._checks import MAX_DIVERGENT, OUT_OF_TIME, failures, judge
from jaxbf._engine import SEGMENT, Block, Rehearsal
from jaxbf._estimate import surveys
from jaxbf._estimate.anchors import Anchors, Batch, GivenDraws
from jaxbf._estimate.table import DIAGNOSTICS
from jaxbf._estimators import ESTIMATORS, policy
from jaxbf._estimators.chains import take_smaller_steps, warm_up
from jaxbf._estimators.contract import BRIDGED, Estimator, Step
from jaxbf._estimators.folds import adopt_pilot
from jaxbf._estimators.funnels import Funnel, non_centre
from jaxbf._estimators.hierarchy.estimator import structure_of
from jaxbf._estimators.job import Job
from jaxbf._estimators.modes import doubts, starts
from jaxbf._estimators.policy import Action
from jaxbf._model import Cells

Item = TypeVar("Item")


def run(job: Job, anchors: Anchors) -> None:
    """Sample until each anchor has the draws that it wants and passes its checks, or gives up."""
    _open_batches(job, anchors)
    while batch := next((b for b in anchors.batches if _remaining(anchors, b).any()), None):
        job.plan(int(anchors.outstanding().sum()))
        if batch.state is None:
            _initialise(job, anchors, batch)
        _extend(job, anchors, batch)
        if batch.block.active.any():
            _review(job, anchors, batch)
        anchors.batches[:] = [own for own in anchors.batches if own.block.active.any()]
        _add_up_parts(job, anchors)


def take_stock(job: Job, anchors: Anchors) -> None:
    """Estimate from the draws that there are, when the time has run out."""
    for batch in anchors.batches:
        # The error of chains needs two segments of each.
        least = 1 if batch.estimator in policy.WEIGHTED_ESTIMATORS else 2 * SEGMENT * job.num_chains
        batch.block = batch.block.only(anchors.num_draws[batch.rows] >= least)
        if batch.block.active.any():
            _summarise(job, anchors, batch)
    for split in anchors.splits.values():
        split.combine()
    lacking = ~np.isfinite(anchors.column("variance")) & ~anchors.given_up
    lacking[list(anchors.splits)] = ~np.isfinite(anchors.column("variance")[list(anchors.splits)])
    anchors.abandon(np.flatnonzero(lacking), OUT_OF_TIME)


def first_estimator(job: Job, cells: Cells, has_fit: bool = False) -> str:
    """`policy.first_estimator`, unless the cells have group effects that can be drawn."""
    density, settings = cells.density, (job.method, job.sampler)
    may_draw = not has_fit and policy.may_draw_effects(*settings, density, job.engine.vectorized)
    if may_draw and not density.centred and structure_of(job, cells):
        return "hierarchy"
    return policy.first_estimator(*settings, density, has_fit)


def prepare(job: Job, cells: Cells, estimator: str | None) -> None:
    """On threads, start compiling the search, and perhaps an estimator's kernels."""
    block = job.lone_block(cells.take([0]), 0)
    starts.prepare_search(job, block)
    doubts.prepare_doubts(job, block)
    if estimator is not None:
        ESTIMATORS[estimator].prepare(job, block)


def _rehearse(job: Job, batch: Batch) -> None:
    """Start compiling all that a new batch will run."""
    block, estimator = batch.block, ESTIMATORS[batch.estimator]
    programs, own = block.cells.density.programs, tuple(block.cells.by_position()[1])
    key = batch.estimator, block.width, own, job.engine.devices, job.sampler, job.method, job.effort
    if not job.engine.vectorized:
        prepare(job, block.cells, batch.estimator)
    elif key not in programs and batch.given is None:
        block = Rehearsal(
            block.engine, block.cells, block.streams.copy(), block.active, block.width
        )
        if (chains := batch.chains) is None:
            chains = starts.search(job, block)[0]
            doubts.find_doubts(job, block, chains.climbs)
        state = batch.state or estimator.init(job, block, chains, batch.num_repairs).state
        block.merge(estimator.extend(job, block, state, np.zeros(block.cells.size)).state, state)
        estimator.result(job, block, state)
        programs[key] = True


def _open_batches(job: Job, anchors: Anchors) -> None:
    """Put the cells that have been asked for into blocks, those of one density together."""
    requests, anchors.requests = anchors.requests, []
    for group in grouped(requests, lambda r: (r.cells.density, r.estimator, r.given and id(r))):
        cells = Cells.concatenate([request.cells for request in group])
        streams = np.concatenate([request.streams for request in group])
        rows = np.concatenate([request.rows for request in group])
        count = math.ceil(cells.size / job.most_in_block(cells.density))
        for own in np.array_split(np.arange(cells.size), count):
            block = job.open_block(cells.take(own), streams[own])
            anchors.batches.append(
                Batch(block, rows[own], group[0].estimator, given=group[0].given)
            )
            if group[0].given is None:
                _rehearse(job, anchors.batches[-1])


def _remaining(anchors: Anchors, batch: Batch) -> np.ndarray:
    return anchors.outstanding(batch.rows) * batch.block.active


def _initialise(job: Job, anchors: Anchors, batch: Batch) -> None:
    estimator, given, batch.given = anchors.estimators[batch.estimator], batch.given, None
    if batch.chains is None and not (given and given.is_vetted):
        batch.chains, is_found = starts.search(job, batch.block)
        if given is None:
            anchors.abandon(batch.rows[~is_found], judge({"starts": 0}))
            batch.block = batch.block.only(is_found)
        if batch.block.active.any():
            surveys.look_further(job, anchors, batch, given and given.positions)
    if not batch.block.active.any():
        return
    if given and (step := _adopt(job, estimator, batch, given)):
        batch.needs_warm_up, anchors.wanted[batch.rows] = True, 0
        _take_in(anchors, batch, batch.block, step)
    else:
        step = estimator.init(job, batch.block, batch.chains, batch.num_repairs)
        batch.state = step.state
        _retry(job, anchors, batch, batch.block.active & step.unsuited, Action.FALL_BACK)
        if batch.block.active.any():
            _take_in(anchors, batch, batch.block, step)


def _adopt(job: Job, estimator: Estimator, batch: Batch, given: GivenDraws) -> Step | None:
    """Place a cell's chains by its fit, and if its draws can be used, return their state."""
    block, (draws, divergent, is_proven, _) = batch.block, given
    batch.chains = starts.chains_at(job, block, starts.last_draws(job, draws))
    if not is_proven or estimator.adopt is None:
        return None
    pilot = adopt_pilot(job, block, batch.chains, draws, divergent)
    return pilot and estimator.adopt(job, block, pilot)


def _extend(job: Job, anchors: Anchors, batch: Batch) -> None:
    while (remaining := _remaining(anchors, batch)).any():
        block = batch.block.only(remaining > 0)
        width = job.width(block.cells.density, int(block.active.sum()))
        is_long = remaining.max() >= policy.MIN_COMPACTED_STEPS * SEGMENT * job.num_chains
        if job.engine.vectorized and width < block.width and is_long:
            _rehearse(job, _move(job, anchors, batch, block.active, "state"))
            return
        if batch.needs_warm_up:
            chains, batch.needs_warm_up = warm_up(job, block, batch.state.chains)[0], False
            batch.state = batch.state._replace(chains=chains)
        step = anchors.estimators[batch.estimator].extend(job, block, batch.state, remaining)
        _take_in(anchors, batch, block, step._replace(state=block.merge(step.state, batch.state)))


def _take_in(anchors: Anchors, batch: Batch, block: Block, step: Step) -> None:
    rows, batch.state = batch.rows[block.active], step.state
    anchors.num_draws[rows] += step.num_draws
    anchors.cost[rows] = anchors.wasted[rows] + block.fetch(step.state.monitor.cost)[block.active]
    anchors.store(block, batch.rows, step.segments)


def _summarise(job: Job, anchors: Anchors, batch: Batch) -> dict[str, np.ndarray]:
    """Put the estimates in the table. Returns which diagnostics fail."""
    estimator, active = anchors.estimators[batch.estimator], batch.block.active
    summary = batch.summary = estimator.result(job, batch.block, batch.state)
    if estimator.route == BRIDGED:
        # Smaller steps hide a funnel better than they cure it, so the bar is then higher.
        is_watched = anchors.has_diverged[batch.rows] & (summary["divergent"] <= MAX_DIVERGENT)
        summary["relapse"] = summary["divergent"] * is_watched
    summary |= anchors.search_diagnostics(batch.rows, summary["log_ml"], summary["mcse"] ** 2)
    columns = {name: summary[name] for name in ("log_ml", *DIAGNOSTICS) if name in summary}
    for name, values in (columns | {"variance": summary["mcse"] ** 2}).items():
        anchors.column(name)[batch.rows[active]] = values[active]
    failed = failures(summary, job.effort.min_ess)
    anchors.is_flagged[batch.rows[active]] = np.any(list(failed.values()), axis=0)[active]
    return failed


def _review(job: Job, anchors: Anchors, batch: Batch) -> None:
    failed, rows = _summarise(job, anchors, batch), batch.rows
    is_part, density = anchors.is_part[rows], batch.block.cells.density
    if density.has_quadrature and (failed["clamped"] & batch.block.active).any():
        raise Funnel(density, ())
    for split in anchors.splits.values():
        split.prune()
    several = [
        row
        for row, own in anchors.findings.items()
        if len(own.log_share) > 1 and not own.survey.is_crowded
    ]
    signs = anchors.can_grow[rows], anchors.was_apart[rows], is_part
    history = policy.History(
        *signs, is_part | np.isin(rows, several), batch.num_repairs, density.dim
    )
    actions = policy.decide(batch.estimator, batch.summary, failed, history, job.method, job.effort)
    if batch.estimator == "bridge":
        is_due = policy.needs_survey(batch.summary, failed, history, actions, job.method)
        is_due &= batch.block.active & ~np.isin(rows, list(anchors.findings))
        surveys.look_again(job, anchors, batch, is_due, must_move=False)
    actions = np.where(batch.block.active & ~anchors.given_up[rows], actions, Action.ACCEPT)
    anchors.given_up[rows[actions == Action.GIVE_UP]] = True
    if (is_short := actions == Action.DRAW_MORE).any():
        anchors.want(
            rows[is_short], policy.draws_to_cure(batch.summary, failed, job.effort)[is_short]
        )
    is_repaired = np.isin(actions, (Action.WARM_UP, Action.SMALLER_STEPS))
    diverged = np.any([failed[code] for code in policy.DIVERGENCES & failed.keys()], axis=0)
    anchors.has_diverged[rows] |= is_repaired & diverged
    anchors.was_apart[rows] |= is_repaired & (batch.summary.get("rhat", 0) > policy.APART_RHAT)
    for action in (Action.WARM_UP, Action.SMALLER_STEPS, Action.FALL_BACK, Action.FIT_PATH):
        _retry(job, anchors, batch, actions == action, action)


def _retry(job: Job, anchors: Anchors, batch: Batch, mask: np.ndarray, action: Action) -> None:
    """Start some cells again from where their chains stand, in a block of their own."""
    if not mask.any():
        return
    if batch.estimator == "mixture":
        surveys.leave_mixture(job, anchors, batch, mask)
        return
    if batch.estimator == "importance" and batch.block.cells.density.dim <= policy.MAX_RETRIED_DIM:
        surveys.look_again(job, anchors, batch, mask, must_move=True)
        if not (mask := mask & batch.block.active).any():
            return
    density = batch.block.cells.density
    if batch.estimator == "hierarchy" and density.dim <= policy.SMALL_DIM:
        job.structures[density] = None
        raise Funnel(density, ())
    if batch.estimator == "hierarchy" and density in job.stand_ins - job.searched:
        raise Funnel(density, ())
    non_centre(density)
    batch.chains = batch.state.chains
    new = _move(job, anchors, batch, mask, "chains")
    new.state, new.needs_warm_up, new.num_repairs = None, False, batch.num_repairs + 1
    if action >= Action.FALL_BACK:
        is_fitted = action == Action.FIT_PATH
        new.estimator = "reference path" if is_fitted else policy.FALLBACKS[batch.estimator]
        new.num_repairs = anchors.cost[new.rows] = 0
    anchors.restart(new.rows, new.estimator)
    if action == Action.SMALLER_STEPS:
        new.chains = take_smaller_steps(new.block, new.chains)
    _rehearse(job, new)


def _add_up_parts(job: Job, anchors: Anchors) -> None:
    """Estimate the split cells whose parts are done. Where that fails, temper instead."""
    for row, split in list(anchors.splits.items()):
        if anchors.outstanding(split.rows).any() or not split.combine():
            continue
        is_lost = {problem.code for problem in split.problems()} & {"entangled", "missed", "rhat"}
        if is_lost and job.method is None and job.effort.max_path_draws:
            surveys.leave_split(job, anchors, row)
        elif anchors.is_flagged[row]:
            anchors.given_up[row] = True


def _move(job: Job, anchors: Anchors, batch: Batch, mask: np.ndarray, field: str) -> Batch:
    """Take some cells, and their rows of a field, out of a batch into a new one."""
    places = np.flatnonzero(mask)
    width = job.width(batch.block.cells.density, len(places))
    block, taken = batch.block.take(places, width, getattr(batch, field))
    batch.block = batch.block.only(~mask)
    anchors.batches.append(replace(batch, block=block, rows=batch.rows[places], **{field: taken}))
    return anchors.batches[-1]


def grouped(items: Iterable[Item], key_fn: Callable[[Item], Any]) -> Iterator[list[Item]]:
    """The items in lists that share a key."""
    groups: dict[Any, list[Item]] = {}
    for item in items:
        groups.setdefault(key_fn(item), []).append(item)
    yield from groups.values()
