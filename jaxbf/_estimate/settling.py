"""Bring anchors to the draws that they want, and repair what can be repaired."""

from collections.abc import Sequence

from jaxbf._checks import judge
from jaxbf._estimate import bridging, starts, tempering
from jaxbf._estimate import chains as sampling
from jaxbf._estimate.anchor import Anchor, Tally, grouped
from jaxbf._estimate.job import PILOT_DRAWS, Job
from jaxbf._settings import Thermodynamic


def settle(job: Job, anchors: Sequence[Anchor]) -> None:
    """Sample until each anchor has the draws that it wants and passes its checks, or gives up."""
    while busy := [anchor for anchor in anchors if anchor.outstanding(job)]:
        job.plan(sum(anchor.outstanding(job) for anchor in busy))
        for group in grouped(busy, lambda anchor: (anchor.chains.cell.density, anchor.tempered)):
            if group := _place(job, group):
                (tempering if group[0].tempered else bridging).sample(job, group)
        busy = [anchor for anchor in busy if anchor.num_draws]
        job.engine.each(lambda a: (tempering if a.tempered else bridging).assess(a), busy)
        for anchor in busy:
            _repair(job, anchor)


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
        anchor.adopted = None if anchor.tempered else anchor.adopted
    starts.start(job, [anchor.chains for anchor in group])
    for anchor in group:
        if anchor.chains.state is None:
            anchor.given_up, anchor.problems = True, judge({"starts": 0})
    return [anchor for anchor in group if not anchor.given_up]


def _repair(job: Job, anchor: Anchor) -> None:
    """Answer an anchor's problems with smaller steps, a new warm-up, tempering or more draws."""
    codes = {problem.code for problem in anchor.problems}
    anchor.given_up = "non_finite" in codes
    if not codes or anchor.given_up:
        return
    diverged = bool(codes & {"divergent", "relapse", "path_divergent"})
    apart = anchor.diagnostics["rhat"] > 1.2 and not anchor.tempered
    slow = "rhat" in codes and anchor.num_draws >= 16 * PILOT_DRAWS
    if job.method is None and not anchor.tempered and (slow or (apart and anchor.num_repairs)):
        # Chains that stay apart are in different modes, which only tempering weighs rightly.
        anchor.tempered, anchor.max_draws, anchor.num_repairs = True, Thermodynamic().max_draws, 0
    elif not anchor.can_grow:
        return
    elif (
        diverged or (apart and not anchor.num_repairs)
    ) and anchor.num_repairs < sampling.MAX_REPAIRS:
        if diverged:
            anchor.chains.answer_divergences()
            anchor.has_diverged = True
        anchor.num_repairs += 1
    else:
        hopeless = diverged or (apart and anchor.num_draws >= 4 * PILOT_DRAWS)
        anchor.given_up = hopeless or not anchor.want(2 * anchor.num_draws)
        return
    anchor.tally, anchor.tuned, anchor.wanted = Tally(), False, 0
