"""Estimate every cell of some sides, step by step, to a joint precision."""

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from jaxbf._checks import OUT_OF_TIME
from jaxbf._engine import OutOfTime
from jaxbf._estimate.anchor import Anchor
from jaxbf._estimate.chains import Chains
from jaxbf._estimate.fit import Fit
from jaxbf._estimate.funnels import Funnel
from jaxbf._estimate.job import Job
from jaxbf._estimate.ledger import BRIDGED, WEIGHTED, Entry, terms_of
from jaxbf._estimate.mixture import prepare_reweighting
from jaxbf._estimate.planning import Task, divide_pool, plan_pass, share_budget
from jaxbf._estimate.pool import Pool
from jaxbf._estimate.settling import first_route, prepare, settle, take_stock
from jaxbf._estimate.sides import Side

# The anchors of a large pool see only some of its cells, and must leave room for the rest.
_FOCUS_MARGIN = 0.85


class Journal:
    """Where finished work goes, and which work is this process's. By default: nowhere, and all."""

    def record(self, side: int, entry: Entry) -> None:
        """Take note of news in the ledger of a side."""

    def end_step(self) -> None:
        """Take note that the news so far belongs together."""

    def claim(self, number: int) -> bool:
        """Whether a numbered piece of work falls to this process."""
        return True

    def end_pass(self, owned: Sequence[tuple[int, np.ndarray]], is_late: bool) -> bool:
        """Bring the ledgers up to date, given the sides and cells that fell to this process.

        Returns whether the time of any process has run out.
        """
        return is_late


def solve(
    job: Job, sides: Sequence[Side], share_draws: bool = True, journal: Journal | None = None
) -> None:
    """Fill in the sides' ledgers. What they already hold is not done again."""
    _Solver(job, sides, share_draws, journal or Journal()).run()


class _Solver:
    def __init__(
        self, job: Job, sides: Sequence[Side], share_draws: bool, journal: Journal
    ) -> None:
        self.job, self.share_draws, self.journal = job, share_draws, journal
        self.sides = terms_of(sides)
        self.steps = plan_pass(job, self.sides, 0, share_draws)
        self.number, self.budget = 0, job.precision**2
        self.frugal: set[int] = set()
        if len(sides) > 2:
            # Any two models may be compared, and each may come with the mass of its prior.
            self.shares = np.full(len(self.sides), self.budget / (2 if sides == self.sides else 4))
            return
        # A finished estimate cannot be improved, and may not starve the others either.
        given = sum(side.ledger.worst for side in sides if not side.parts)
        self.budget = max(self.budget - given, self.budget / 4)
        self.shares = share_budget(self.sides, self.steps, self.budget)
        # These sides end in the first step, so what they leave unused is known to all the others.
        later = {t.side for at, step in enumerate(self.steps) for t in step if at or t.is_pooled}
        self.frugal = set(range(len(self.sides))) - later

    def run(self) -> None:
        while self.steps:
            owned: list[tuple[int, np.ndarray]] = []
            tickets = itertools.count()
            is_late = False
            try:
                with self.job.clock.enforced():
                    for step in self.steps:
                        self._take(step, lambda: self.journal.claim(next(tickets)), owned)  # noqa: B023
            except OutOfTime:
                is_late = True
            if self.journal.end_pass(owned, is_late):
                for side in self.sides:
                    side.ledger.unfinished = OUT_OF_TIME
                return
            self.number += 1
            self.steps = plan_pass(self.job, self.sides, self.number, self.share_draws)

    def _take(self, step: list[Task], claim_fn: Callable[[], bool], owned: list) -> None:
        """Do this process's part of a step: perhaps its anchors, and some of its blocks."""
        focused, blocks = [], []
        for at, task in enumerate(step):
            part = self.sides[task.side].parts[task.part]
            focus, rest = divide_pool(part, task, self.job.programs.block_size)
            focused.append(task._replace(cells=focus))
            blocks += [(at, task._replace(cells=cells)) for cells in rest if claim_fn()]
        is_mine = claim_fn() or (step is self.steps[0] and self.number == 0)
        mine = [*focused * is_mine, *(block for _, block in blocks)]
        owned += [(task.side, self._numbers(task)) for task in mine]
        if not any(map(self._is_open, mine)):
            return
        margins = [
            1 if len(a.cells) == len(b.cells) else _FOCUS_MARGIN
            for a, b in zip(step, focused, strict=True)
        ]
        pools = self._sample(focused, margins)
        self.journal.end_step()
        for at, block in blocks:
            if self._is_open(block):
                cells = self.sides[block.side].parts[block.part].cells.take(block.cells)
                self._enter(block, pools[at].reach(cells, self._allowed(block.side, {})))
                self.journal.end_step()

    def _numbers(self, task: Task) -> np.ndarray:
        return self.sides[task.side].offsets[task.part] + task.cells

    def _is_open(self, task: Task) -> bool:
        ledger, cells = self.sides[task.side].ledger, self._numbers(task)
        return bool(np.any((ledger.passes[cells] <= self.number) & ~ledger.done[cells]))

    def _enter(self, task: Task, entry: Entry, is_final: bool = True) -> None:
        ledger, cells = self.sides[task.side].ledger, self._numbers(task)
        entry = entry._replace(
            cells=cells,
            passes=np.full(len(cells), self.number + 1),
            problems={int(cells[at]): own for at, own in entry.problems.items()},
            non_centred=tuple(sorted(ledger.non_centred)),
        )
        self.job.report_cells(ledger.enter(entry))
        if is_final:
            self.journal.record(task.side, entry)

    def _allowed(self, side: int, worst: dict[int, float]) -> float:
        """A side's share of the variance, and what frugal sides leave of theirs."""
        return self.shares[side] + sum(
            max(self.shares[at] - worst.get(at, self.sides[at].ledger.worst), 0)
            for at in self.frugal
            # The slack goes to one side only.
            if at != side and len(self.sides) == 2
        )

    def _sample(self, tasks: list[Task], margins: list[float]) -> list[Pool]:
        """Sample the tasks together, or in halves if memory runs out. Halves return no pools."""
        try:
            while (pools := self._attempt(tasks, margins)) is None:
                pass
            return pools
        except MemoryError:
            if any(task.is_pooled for task in tasks) or all(len(t.cells) == 1 for t in tasks):
                raise
        for task in tasks:
            for half in np.array_split(task.cells, min(len(task.cells), 2)):
                self._sample([task._replace(cells=half)], [1])
        return []

    def _attempt(self, tasks: list[Task], margins: list[float]) -> list[Pool] | None:
        """Sample the tasks and enter what comes of it, unless sites must first be non-centred."""
        self.job.clock.check()
        pools = [self._pool(task) for task in tasks]
        try:
            self._refine(tasks, pools, margins)
        except OutOfTime:
            with self.job.clock.enforced(False):
                for pool in pools:
                    take_stock(self.job, list(pool.anchors.values()))
                    pool.cut_short()
            # A checkpoint is not told, so that a resumed sweep does these cells properly.
            self._enter_pools(tasks, pools, is_final=False)
            raise
        except Funnel as funnel:
            for task in tasks:
                side = self.sides[task.side]
                if side.parts[task.part].cells.density is funnel.density:
                    side.ledger.non_centred |= funnel.sites
            return None
        self._enter_pools(tasks, pools, is_final=True)
        return pools

    def _enter_pools(self, tasks: list[Task], pools: list[Pool], is_final: bool) -> None:
        for task, pool in zip(tasks, pools, strict=True):
            self._enter(task, pool.entry(), is_final)
            if self.sides[task.side].ledger.size == 1:
                self.sides[task.side].ledger.details = pool.anchors[0].diagnostics

    def _pool(self, task: Task) -> Pool:
        job, side = self.job, self.sides[task.side]
        whole = side.part_to_sample(task.part)
        part, fit = whole.only(task.cells), side.source if isinstance(side.source, Fit) else None

        route = first_route(job, part.cells.density)
        route = BRIDGED if route == WEIGHTED and fit is not None else route

        def make_anchor(cell: int) -> Anchor:
            rng = job.stream(task.side, part.cells.digest(cell))
            chains = Chains(part.cells.take([cell]), rng, job.sampler.target_accept_prob)
            anchor = Anchor(chains, (job.method or job.effort).max_draws, route)
            if fit is not None and not part.settings and not part.static:
                anchor.adopted = fit.positions_for(job, whole)
                anchor.proven, anchor.vetted = fit.is_proven, fit.is_vetted
                anchor.adopted_divergent = fit.diagnostics["divergent"]
            return anchor

        if fit is None:
            prepare(job, part.cells.take([0]), route)
        if task.is_pooled:
            prepare_reweighting(job, part.cells)
        return Pool(job, part, make_anchor, task.is_pooled)

    def _refine(self, tasks: list[Task], pools: list[Pool], margins: list[float]) -> None:
        while True:
            settle(self.job, [anchor for pool in pools for anchor in pool.anchors.values()])
            worst: dict[int, float] = {}
            for task, pool in zip(tasks, pools, strict=True):
                pool.update()
                worst[task.side] = max(worst.get(task.side, 0), pool.worst)
            limits = [self._allowed(task.side, worst) for task in tasks]
            aims = list(zip(pools, np.multiply(limits, margins), strict=True))
            if any([pool.refine(aim) for pool, aim in aims]):  # noqa: C419
                continue
            if not any([pool.survey(aim) for pool, aim in aims]):  # noqa: C419
                break
        for pool, limit in zip(pools, limits, strict=True):
            pool.close(limit)
