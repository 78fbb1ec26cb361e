"""Bring anchors to the draws that they want, and repair what can be repaired."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from jaxbf._checks import INCURABLE, OUT_OF_TIME, judge, measure_clamping
from jaxbf._engine import SEGMENT
from jaxbf._estimate import bridging, importance, starts, tempering
from jaxbf._estimate import chains as sampling
from jaxbf._estimate.anchor import Anchor, grouped
from jaxbf._estimate.funnels import is_steep, non_centre
from jaxbf._estimate.job import PILOT_DRAWS, Job
from jaxbf._estimate.ledger import BRIDGED, TEMPERED, WEIGHTED
from jaxbf._model import Cells, Density
from jaxbf._settings import Thermodynamic

Remedy: TypeAlias = Literal["more draws", "warm-up", "smaller steps", "tempering", "none"]
_DIVERGENCES = {"divergent", "relapse", "path_divergent"}
_ROUTES: dict[int, Any] = {WEIGHTED: importance, BRIDGED: bridging, TEMPERED: tempering}


def first_route(job: Job, density: Density) -> int:
    """The route that an anchor without a fit starts on."""
    if isinstance(job.method, Thermodynamic):
        return TEMPERED
    return WEIGHTED if importance.suits(job, density) else BRIDGED


def prepare(job: Job, cell: Cells, route: int) -> None:
    """Start compiling what a route is sure to run."""
    if route == WEIGHTED:
        importance.prepare(job, cell)
    elif not job.starts_from_prior:
        sampling.prepare_sampling(job, cell)
    if route == BRIDGED:
        bridging.prepare_bridge(job, cell)


def settle(job: Job, anchors: Sequence[Anchor]) -> None:
    """Sample until each anchor has the draws that it wants and passes its checks, or gives up."""
    while busy := [anchor for anchor in anchors if anchor.outstanding(job)]:
        job.plan(sum(anchor.outstanding(job) for anchor in busy))
        for group in list(grouped(busy, lambda anchor: (anchor.chains.cell.density, anchor.route))):
            if group := _place(job, group):
                _ROUTES[group[0].route].sample(job, group)
                _review(job, group)


def take_stock(job: Job, anchors: Sequence[Anchor]) -> None:
    """Estimate from the draws that there are, when the time has run out."""
    for anchor in anchors:
        # A path's error needs two segments of each chain.
        if anchor.num_draws > (anchor.route == TEMPERED) * job.num_chains * SEGMENT:
            _ROUTES[anchor.route].assess(anchor)
            anchor.problems = judge(anchor.diagnostics, job.effort.min_ess)
        else:
            anchor.problems = OUT_OF_TIME
        if not np.isfinite(anchor.variance):
            anchor.problems = anchor.problems or OUT_OF_TIME


def _review(job: Job, group: list[Anchor]) -> None:
    """Judge the draws of anchors that share a density and a route, and plan what comes next."""
    drawn, route = [anchor for anchor in group if anchor.num_draws], group[0].route
    job.engine.each(_ROUTES[route].assess, drawn)
    for anchor in drawn:
        if witnesses := anchor.tally.witnesses:
            draws = np.concatenate(witnesses, axis=1)
            anchor.diagnostics |= measure_clamping(job.programs, anchor.chains.cell, draws)
        anchor.problems = judge(anchor.diagnostics, job.effort.min_ess)
        if route != WEIGHTED:
            _repair(job, anchor)
    if route == WEIGHTED and (doubtful := importance.doubtful(job, group)):
        prepare(job, doubtful[0].chains.cell, BRIDGED)
        for anchor in doubtful:
            anchor.restart(BRIDGED)
            anchor.cost = 0


def _place(job: Job, group: list[Anchor]) -> list[Anchor]:
    """Give every anchor's chains a start. Returns those that have one."""
    for anchor in group:
        if anchor.adopted is None:
            continue
        if job.method is None and not anchor.vetted:
            # Draws from elsewhere may all sit in one mode of several.
            if starts.finds_other_modes(job, anchor.chains, anchor.adopted):
                anchor.adopted = None
            anchor.tuned = anchor.chains.state is not None
        if anchor.chains.state is None and anchor.adopted is not None:
            sampling.resume(job, anchor.chains, anchor.adopted)
        anchor.adopted = anchor.adopted if anchor.proven and anchor.route == BRIDGED else None
    starts.start(job, [anchor.chains for anchor in group])
    for anchor in group:
        if anchor.chains.state is None:
            anchor.given_up, anchor.problems = True, judge({"starts": 0})
    return [anchor for anchor in group if not anchor.given_up]


def _choose_remedy(job: Job, anchor: Anchor) -> Remedy:
    """What to try next for an anchor that has problems."""
    codes = {problem.code for problem in anchor.problems}
    diverged = bool(codes & _DIVERGENCES)
    apart = anchor.diagnostics["rhat"] > 1.2 and anchor.route == BRIDGED
    slow = "rhat" in codes and anchor.num_draws >= 16 * PILOT_DRAWS
    if codes & INCURABLE:
        return "none"
    if job.method is None and anchor.route == BRIDGED and (slow or (apart and anchor.num_repairs)):
        # Chains that stay apart are in different modes, which only tempering weighs rightly.
        return "tempering" if job.effort.max_path_draws else "none"
    if not anchor.can_grow:
        return "none"
    if diverged:
        return "smaller steps" if anchor.num_repairs < sampling.MAX_REPAIRS else "none"
    if not anchor.num_repairs:
        # Slow chains in a funnel turn back before its neck, often without diverging.
        proposal = anchor.tally.proposal
        if "ess" in codes and proposal is not None and is_steep(proposal.bend):
            return "smaller steps"
        if apart:
            return "warm-up"
    return "none" if apart and anchor.num_draws >= 4 * PILOT_DRAWS else "more draws"


def _repair(job: Job, anchor: Anchor) -> None:
    """Plan a remedy for an anchor's problems, or give up."""
    anchor.given_up = False
    if not anchor.problems:
        return
    remedy = _choose_remedy(job, anchor)
    if remedy in ("none", "more draws"):
        anchor.given_up = remedy == "none" or not anchor.want(2 * anchor.num_draws)
        return
    non_centre(anchor.chains.cell.density)
    anchor.num_repairs += 1
    if remedy == "tempering":
        anchor.max_draws, anchor.num_repairs = job.effort.max_path_draws, 0
    elif remedy == "smaller steps":
        anchor.chains.take_smaller_steps()
        anchor.has_diverged |= any(problem.code in _DIVERGENCES for problem in anchor.problems)
    anchor.restart(TEMPERED if remedy == "tempering" else anchor.route)
    if anchor.path is not None and anchor.path.base is not None:
        # A fitted base may be the cause, so it is fitted again.
        anchor.path = None
