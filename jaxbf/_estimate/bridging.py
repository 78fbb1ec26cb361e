"""Bridge sampling of anchors.

The first draws are cross-fitted. Later ones meet a proposal fitted to earlier ones, so each
segment is bridged once, as it arrives, and need not be stored.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxbf import core
from jaxbf._checks import MAX_DIVERGENT
from jaxbf._engine import BUNDLE, SEGMENT, blank_gaussian, bundle
from jaxbf._estimate import chains as sampling
from jaxbf._estimate.anchor import Anchor, Tally, grouped
from jaxbf._estimate.funnels import watch_for_funnel
from jaxbf._estimate.job import PILOT_DRAWS, Job
from jaxbf._model import Cells
from jaxbf._settings import Bridge
from jaxbf.core._bend import identity_bend
from jaxbf.core._bridge import NUM_FOLDS, training_fold
from jaxbf.core._gaussian import proposal_rank

MAX_TRAINING_DRAWS = 6144
_MAX_FITTED_DRAWS = 4096


def settings_of(job: Job) -> Bridge:
    return job.method if isinstance(job.method, Bridge) else Bridge()


def prepare_bridge(job: Job, cell: Cells) -> None:
    """Start compiling the bridge."""
    dim = cell.density.dim
    bend = jax.tree.map(lambda x: x[None], identity_bend(dim))
    lanes = (
        np.zeros((1, 2), np.uint32),
        core.Proposal(bend, blank_gaussian(1, dim, proposal_rank(dim))),
    )
    kernel = job.programs.bridge(cell.density, settings_of(job).warp, job.bundle_size)
    job.engine.prepare(kernel, cell, (*lanes, np.zeros((1, job.bundle_size, SEGMENT, dim))))


def sample(job: Job, group: list[Anchor]) -> None:
    """Sample and bridge until these anchors, whose chains are placed, have what they want."""
    adopting = [anchor for anchor in group if anchor.adopted is not None]
    for anchor in adopting:
        _adopt(job, anchor)
    group = [anchor for anchor in group if anchor not in adopting or not anchor.num_draws]
    for alike in grouped((a for a in group if not a.tuned), lambda anchor: anchor.num_repairs):
        sampling.warm_up(job, [anchor.chains for anchor in alike], 1 + alike[0].num_repairs)
        for anchor in alike:
            anchor.tuned = True
    if fresh := [anchor for anchor in group if not anchor.num_draws]:
        _pilot(job, fresh)
    while group := [anchor for anchor in group if anchor.outstanding(job)]:
        _extend(job, group)


def _segments(array: np.ndarray) -> np.ndarray:
    return array.reshape(len(array), -1, SEGMENT, array.shape[-1])


def _rows(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1, array.shape[-1])


def _pilot(job: Job, group: list[Anchor]) -> None:
    batch = sampling.advance(job, [a.chains for a in group], job.pilot_segments * SEGMENT)
    items = list(zip(group, batch, strict=True))
    job.engine.each(lambda item: item[0].record(_segments(item[1].position), item[1]), items)
    _cross_fit(job, [(a, _segments(d.position), _segments(d.gradient)) for a, d in items])


def _adopt(job: Job, anchor: Anchor) -> None:
    """Take in a fit's draws, cut into as many blocks as there are chains to continue them."""
    assert anchor.adopted is not None
    flat, ends = _rows(anchor.adopted), sampling.ends_of_blocks(job, anchor.adopted)
    anchor.adopted = None
    length = len(flat) // job.num_chains // SEGMENT * SEGMENT
    if length >= 2 * SEGMENT and length * job.num_chains >= PILOT_DRAWS / 2:
        segments = _segments(flat[ends[:, None] + 1 - length + np.arange(length)])
        gradients = job.programs.evaluate(anchor.chains.cell, _rows(segments), "gradient")
        watch_for_funnel(anchor.chains.cell.density, segments, gradients)
        anchor.record(segments)
        anchor.tally.num_divergent = round(anchor.adopted_divergent * anchor.num_draws)
        _cross_fit(job, [(anchor, segments, gradients.reshape(segments.shape))])


def _fit_proposal(pieces: Sequence[tuple[np.ndarray, np.ndarray]]) -> core.Proposal:
    stride = math.ceil(sum(len(_rows(draws)) for draws, _ in pieces) / _MAX_FITTED_DRAWS)
    draws, gradients = (
        np.concatenate([_rows(piece)[::stride] for piece in column])
        for column in zip(*pieces, strict=True)
    )
    return core.fit_proposal(draws, gradients)


def _cross_fit(job: Job, items: list[tuple[Anchor, np.ndarray, np.ndarray]]) -> None:
    tasks, trainings = [], []
    for anchor, segments, gradients in items:
        folds, slopes = (
            np.array_split(x.reshape(-1, *x.shape[2:]), NUM_FOLDS) for x in (segments, gradients)
        )
        warm = [(draws.position, draws.gradient) for draws in anchor.chains.recent]
        anchor.tally.training, anchor.chains.recent = [*warm, (segments, gradients)], []
        for fold in range(NUM_FOLDS):
            tasks.append((anchor, folds[fold]))
            trainings.append([*warm, (folds[training_fold(fold)], slopes[training_fold(fold)])])
    proposals = job.engine.each(_fit_proposal, trainings)
    log_ratios = _bridge(job, tasks, proposals)
    for index, (anchor, segments, _) in enumerate(items):
        anchor.tally.proposal, anchor.tally.fitted_at = (
            proposals[NUM_FOLDS * index],
            anchor.num_draws // 2,
        )
        joined = np.concatenate(log_ratios[NUM_FOLDS * index : NUM_FOLDS * (index + 1)])
        anchor.tally.log_ratios.append(joined.reshape(*segments.shape[:3], -1))


def _extend(job: Job, group: list[Anchor]) -> None:
    def refit(tally: Tally) -> None:
        tally.proposal, tally.fitted_at = _fit_proposal(tally.training), tally.num_draws
        if tally.num_draws >= MAX_TRAINING_DRAWS / 2:
            tally.training = []

    tallies = [anchor.tally for anchor in group]
    # A better proposal pays only if many draws are still to come.
    eager = [
        anchor.tally for anchor in group if anchor.outstanding(job) > job.effort.pilot_draws / 2
    ]
    job.engine.each(refit, [t for t in eager if t.training and t.num_draws >= 2 * t.fitted_at])
    # A few segments at a time keep the cores busy, and memory flat.
    step = math.ceil(4 * BUNDLE / job.num_chains / len(group))
    step = min(step, min(math.ceil(a.outstanding(job) / job.num_chains / SEGMENT) for a in group))
    learning = any(tally.training for tally in tallies)
    batch = sampling.advance(job, [a.chains for a in group], step * SEGMENT, gradients=learning)
    items = list(zip(group, batch, strict=True))
    job.engine.each(lambda item: item[0].record(_segments(item[1].position), item[1]), items)
    tasks = [
        (anchor, draws.position.reshape(-1, SEGMENT, draws.position.shape[-1]))
        for anchor, draws in items
    ]
    log_ratios = _bridge(job, tasks, [tally.proposal for tally in tallies])
    for tally, draws, ratios in zip(tallies, batch, log_ratios, strict=True):
        tally.log_ratios.append(ratios.reshape(job.num_chains, step, SEGMENT, -1))
        if tally.training and tally.num_draws <= 2 * MAX_TRAINING_DRAWS:
            tally.training.append((draws.position, draws.gradient))


def _bridge(
    job: Job, tasks: Sequence[tuple[Anchor, np.ndarray]], proposals: Sequence[Any]
) -> list[np.ndarray]:
    """The log ratios of each task's (segment, draw, dim) draws under its proposal."""
    bundles = [bundle(segments, job.bundle_size) for _, segments in tasks]
    counts = [len(lanes) for lanes in bundles]
    group = [anchor.chains for anchor, _ in tasks]
    lanes = (
        np.concatenate([chains.keys(count) for chains, count in zip(group, counts, strict=True)]),
        jax.tree.map(lambda *x: np.repeat(np.stack(x), counts, axis=0), *proposals),
        np.concatenate(bundles),
    )
    cells = sampling.lanes_of(group, counts)
    kernel = job.programs.bridge(cells.density, settings_of(job).warp, job.bundle_size)
    # These draws are already counted, so their ratios must follow.
    with job.clock.enforced(False):
        results = job.engine.run(kernel, cells, lanes)
    pieces = np.split(results, np.cumsum(counts)[:-1])
    return [
        piece.reshape(-1, *piece.shape[2:])[: len(segments)]
        for piece, (_, segments) in zip(pieces, tasks, strict=True)
    ]


def assess(anchor: Anchor) -> None:
    """Work out the estimate and its diagnostics from all that is recorded."""
    tally = anchor.tally
    log_ratios = np.concatenate(tally.log_ratios, axis=1)
    tally.log_ratios[:] = [log_ratios]
    num_chains, num_segments = log_ratios.shape[:2]
    # NaN counts as zero density, as it does for the sampler, and is reported.
    undefined = ~(log_ratios < np.inf)
    non_finite = 1.0 if np.isposinf(log_ratios).any() else float(undefined.mean())
    log_ratios = np.where(undefined, -np.inf, log_ratios)
    with np.errstate(invalid="ignore", divide="ignore"):
        bridge = core.solve_bridge(log_ratios.reshape(num_chains, num_segments * SEGMENT, -1))
        influence = bridge.influence.reshape(num_chains, num_segments, SEGMENT).sum(axis=-1)
    anchor.log_ml, anchor.variance = float(bridge.log_ml), float(bridge.mcse) ** 2
    anchor.influence = influence * bridge.mcse / (np.linalg.norm(influence) + 1e-300)
    anchor.diagnostics = {
        "num_draws": tally.num_draws,
        **anchor.convergence(),
        "divergent": tally.num_divergent / tally.num_draws,
        "non_finite": non_finite,
        "overlap": float(bridge.overlap),
        "jackknife": math.sqrt(core.jackknife_variance(bridge.influence) / anchor.variance),
    }
    if anchor.has_diverged and anchor.diagnostics["divergent"] <= MAX_DIVERGENT:
        # Smaller steps hide a funnel better than they cure it, so the bar is now higher.
        anchor.diagnostics["relapse"] = anchor.diagnostics["divergent"]
