"""Estimate every cell of some sides, step by step, to a joint precision."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxbf._checks import OUT_OF_TIME
from jaxbf._engine import OutOfTime
from jaxbf._estimate import loop
from jaxbf._estimate.anchors import Anchors
from jaxbf._estimate.fit import Fit
from jaxbf._estimate.mixture import prepare_reweighting
from jaxbf._estimate.pairing import Follower, PairedPool, match_cells
from jaxbf._estimate.plan import Task, divide_pool, plan_pass, share_budget
from jaxbf._estimate.pool import Pool
from jaxbf._estimate.proportions import list_modes
from jaxbf._estimate.sides import Side
from jaxbf._estimate.table import Entry, terms_of
from jaxbf._estimators import policy
from jaxbf._estimators.funnels import Funnel
from jaxbf._estimators.job import Job
from jaxbf._model import Cells, Part

PoolFn = Callable[[Side, Anchors, Part, Callable[[Cells], np.ndarray]], Pool]


class Journal:
    """Where finished work goes, and which work is this process's. By default: nowhere, and all."""

    def record(self, side: int, entry: Entry) -> None:
        """Take note of news in the table of a side."""

    def end_step(self) -> None:
        """Take note that the news so far belongs together."""

    def claim(self, number: int) -> bool:
        """Whether a numbered piece of work falls to this process."""
        return True

    def end_pass(self, owned: Sequence[tuple[int, np.ndarray]], is_late: bool) -> bool:
        """Bring the tables up to date, given the sides and cells that fell to this process.

        Returns whether the time of any process has run out.
        """
        return is_late


def solve(
    job: Job,
    sides: Sequence[Side],
    share_draws: bool = True,
    journal: Journal | None = None,
    against: int | None = None,
    ratio_share: float = 1.0,
    pool_fn: PoolFn | None = None,
) -> None:
    """Fill in the sides' tables. What they already hold is not done again.

    Parameters
    ----------
    against
        The side to which the others' ratios are wanted, so that they may share random numbers.
    ratio_share
        Of the squared precision, what each ratio from shared numbers may have as its variance.
    pool_fn
        Makes the pools, if they are to judge the draws in another way. All draws are then kept.
    """
    _Solver(job, sides, share_draws, journal or Journal(), against, ratio_share, pool_fn).run()


class _Solver:
    def __init__(
        self,
        job: Job,
        sides: Sequence[Side],
        share_draws: bool,
        journal: Journal,
        against: int | None,
        ratio_share: float,
        pool_fn: PoolFn | None,
    ) -> None:
        self.pool_fn = pool_fn
        self.job, self.share_draws, self.journal = job, share_draws, journal
        may_pair = share_draws and len(terms_of(sides)) == len(sides) > 1
        self.against, self.ratio_share = against if may_pair else None, ratio_share
        self.sides = terms_of(sides)
        self.steps = plan_pass(job, self.sides, 0, share_draws)
        self.number, self.budget = 0, job.precision**2
        self.frugal: set[int] = set()
        self.is_matched = False
        self.matches: dict[int, np.ndarray | None] = {}
        if len(sides) > 2:
            # Any two models may be compared, and each may come with the mass of its prior.
            self.shares = np.full(len(self.sides), self.budget / (2 if sides == self.sides else 4))
            return
        # A finished estimate cannot be improved, and may not starve the others either.
        given = sum(side.table.worst for side in sides if not side.parts)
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
                    self._find_structures()
                    self._put_denominator_last()
                    for step in self.steps:
                        self._take(step, lambda: self.journal.claim(next(tickets)), owned)  # noqa: B023
            except OutOfTime:
                is_late = True
            if self.journal.end_pass(owned, is_late):
                for side in self.sides:
                    side.table.unfinished = OUT_OF_TIME
                return
            self.number += 1
            self.steps = plan_pass(self.job, self.sides, self.number, self.share_draws)

    def _find_structures(self) -> None:
        """Models that share a density must all be seen before any is sampled, nulls last."""
        sampled = [at for at, side in enumerate(self.sides) if side.parts]
        for at in sorted(sampled, key=lambda at: len(self.sides[at].model.fixed)):
            if self.sides[at].parts[0].cells.density.dim:
                self._estimator(at, 0)

    def _put_denominator_last(self) -> None:
        """If its cells will be sampled beside the numerators', its own steps find nothing to do."""
        below = self.against
        if below is None or self.sides[below].table.size == 1:
            return
        others, own = (
            [tasks for step in self.steps if (tasks := [t for t in step if (t.side == below) == x])]
            for x in (False, True)
        )
        if others and all(map(self._can_pair, others)):
            self.steps, self.frugal = others + own, set()

    def _counterpart(self, task: Task) -> Task | None:
        """The cells of a denominator that varies, which can be paired with a numerator's."""
        if self.against in (None, task.side) or self.sides[self.against].table.size == 1:
            return None
        below = self.sides[self.against]
        if task.side not in self.matches:
            self.matches[task.side] = match_cells(self.sides[task.side].table, below.table)
        if (of_cell := self.matches[task.side]) is None or not below.parts:
            return None
        cells = of_cell[self._numbers(task)]
        first, last = np.searchsorted(below.offsets, [cells.min(), cells.max()], "right") - 1
        found = Task(self.against, int(first), cells - below.offsets[first], task.is_pooled)
        return found if first == last else None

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
        followed = filter(None, map(self._counterpart, mine))
        owned += [(task.side, np.unique(self._numbers(task))) for task in [*mine, *followed]]
        if not any(map(self._is_open, mine)):
            return
        margins = [
            1 if len(a.cells) == len(b.cells) else policy.FOCUS_MARGIN
            for a, b in zip(step, focused, strict=True)
        ]
        # A sample of a task's cells might match the denominator's where the whole task does not.
        self.is_matched = all(map(self._counterpart, step))
        pools = self._sample(focused, margins)
        self.journal.end_step()
        for at, block in blocks:
            if self._is_open(block):
                self._reach(block, pools[at])
                self.journal.end_step()

    def _reach(self, block: Task, pool: Pool) -> None:
        def cells_of(task: Task) -> Cells:
            return self.sides[task.side].part_to_sample(task.part).cells.take(task.cells)

        allowed = self._allowed(block.side, {})
        if not (isinstance(pool, PairedPool) and (other := self._counterpart(block))):
            return self._enter(block, pool.reach(cells_of(block), allowed))
        distinct, rows = np.unique(other.cells, return_inverse=True)
        other = other._replace(cells=distinct)
        self._enter(other, theirs := pool.follower.reach(cells_of(other), math.inf))
        self._enter(block, pool.reach_beside(cells_of(block), theirs, rows, allowed))

    def _numbers(self, task: Task) -> np.ndarray:
        return self.sides[task.side].offsets[task.part] + task.cells

    def _is_open(self, task: Task) -> bool:
        table, cells = self.sides[task.side].table, self._numbers(task)
        return bool(np.any((table.passes[cells] <= self.number) & ~table.done[cells]))

    def _enter(self, task: Task, entry: Entry, is_final: bool = True) -> None:
        # A denominator's cell may have been sampled beside several of the numerator's.
        table, numbers = self.sides[task.side].table, self._numbers(task)
        cells, first = np.unique(numbers, return_index=True)
        kept = {at for at in entry.problems if first[np.searchsorted(cells, numbers[at])] == at}
        entry = Entry(
            cells=cells,
            passes=np.full(len(cells), self.number + 1),
            done=entry.done[first],
            values=entry.values[:, first],
            problems={int(numbers[at]): entry.problems[at] for at in sorted(kept)},
            non_centred=tuple(sorted(table.non_centred)),
        )
        self.job.report_cells(table.enter(entry))
        if is_final:
            self.journal.record(task.side, entry)

    def _allowed(self, side: int, worst: dict[int, float]) -> float:
        """A side's share of the variance, and what frugal sides leave of theirs."""
        if self.job.shares_noise:
            return math.inf if side == self.against else self.budget * self.ratio_share
        return self.shares[side] + sum(
            max(self.shares[at] - worst.get(at, self.sides[at].table.worst), 0)
            for at in self.frugal
            # The slack goes to one side only.
            if at != side and len(self.sides) == 2
        )

    def _sample(self, tasks: list[Task], margins: list[float]) -> list[Pool]:
        """Sample the tasks together, or in parts if memory runs out. Parts return no pools."""
        job, is_pooled = self.job, any(task.is_pooled for task in tasks)
        while is_pooled or sum(len(task.cells) for task in tasks) <= job.max_width:
            anchors = Anchors(job)
            try:
                if (pools := self._attempt(anchors, tasks, margins)) is not None:
                    return pools
            except MemoryError:
                widest = max((batch.block.width for batch in anchors.batches), default=1)
                if min(widest, job.max_width) < 2:
                    raise
                job.max_width = min(widest, job.max_width) // 2
        for task in tasks:
            for cells in np.array_split(task.cells, math.ceil(len(task.cells) / job.max_width)):
                self._sample([task._replace(cells=cells)], [1])
        return []

    def _attempt(
        self, anchors: Anchors, tasks: list[Task], margins: list[float]
    ) -> list[Pool] | None:
        """Sample the tasks and enter what comes of it, unless sites must first be non-centred."""
        self.job.clock.check()
        self.job.shares_noise, self.job.drafts = self._can_pair(tasks, self.is_matched), {}
        self.job.is_pooling = bool(self.pool_fn) or any(task.is_pooled for task in tasks)
        below = self.against if self.job.shares_noise else None
        below = None if below is None or self.sides[below].table.size > 1 else below
        if below is not None and all(task.side != below for task in tasks):
            # The denominator is done, but only to what its own step's ratios needed.
            tasks, margins = [*tasks, Task(below, 0, np.arange(1), False)], [*margins, 1]
        pools = [self._pool(anchors, task) for task in tasks]
        for task, pool in zip(tasks, pools, strict=True):
            if below is not None and task.side != below:
                pool.denominator = pools[[own.side for own in tasks].index(below)]
        try:
            self._refine(tasks, pools, margins)
        except OutOfTime:
            with self.job.clock.enforced(False):
                loop.take_stock(self.job, anchors)
                for pool in pools:
                    pool.cut_short()
            # A checkpoint is not told, so that a resumed sweep does these cells properly.
            self._enter_pools(tasks, pools, is_final=False)
            raise
        except Funnel as funnel:
            # Non-centring may lead to the same density again, which then stands in for nothing.
            self.job.stand_ins.discard(funnel.density)
            for task, pool in self._with_followers(tasks, pools):
                if pool.part.cells.density is funnel.density:
                    self.sides[task.side].change_form(funnel.sites)
            return None
        self._enter_pools(tasks, pools, is_final=True)
        return pools

    def _can_pair(self, tasks: list[Task], is_matched: bool = True) -> bool:
        """Whether the numerators' cells can share their random numbers with the denominator's."""
        if (below := self.against) is None or not self.sides[below].parts:
            return False
        parts, theirs = (
            [(task.side, task.part) for task in tasks if task.side != below],
            [(below, 0)],
        )
        if self.sides[below].table.size > 1:
            found = list(map(self._counterpart, tasks))
            if not (is_matched and all(found)):
                return False
            theirs = [(below, own.part) for own in found if own]
        return bool(parts) and all(self._estimator(*own) == "hierarchy" for own in parts + theirs)

    def _estimator(self, side: int, part: int) -> str:
        cells, source = self.sides[side].part_to_sample(part).cells, self.sides[side].source
        return loop.first_estimator(self.job, cells, isinstance(source, Fit))

    def _with_followers(self, tasks: list[Task], pools: list[Pool]) -> Iterator[tuple[Task, Pool]]:
        for task, pool in zip(tasks, pools, strict=True):
            yield task, pool
            if isinstance(pool, PairedPool) and (other := self._counterpart(task)):
                yield other, pool.follower

    def _enter_pools(self, tasks: list[Task], pools: list[Pool], is_final: bool) -> None:
        for task, pool in self._with_followers(tasks, pools):
            self._enter(task, pool.entry(), is_final)
            if self.sides[task.side].table.size == 1:
                anchors, row = pool.anchors, pool.rows[0]
                with self.job.clock.enforced(False):
                    modes = list_modes(self.job, pool.part.cells, anchors, row)
                self.sides[task.side].table.details = anchors.diagnostics(row) | modes

    def _pool(self, anchors: Anchors, task: Task, kind: type[Pool] = Pool) -> Pool:
        job, side = self.job, self.sides[task.side]
        whole = side.part_to_sample(task.part)
        part, fit = whole.only(task.cells), side.source if isinstance(side.source, Fit) else None
        estimator = self._estimator(task.side, task.part)
        given = None
        if fit is None:
            loop.prepare(job, part.cells, estimator)
        elif not part.settings and not part.static:
            given = fit.draws_for(job, whole)
        if task.is_pooled:
            prepare_reweighting(job, part.cells, estimator != "importance")
        keep = task.is_pooled or bool(self.pool_fn)
        add_fn = functools.partial(
            anchors.add, side=task.side, estimator=estimator, given=given, keep=keep
        )
        if self.pool_fn:
            return self.pool_fn(side, anchors, part, add_fn)
        if job.shares_noise and (other := self._counterpart(task)):
            return PairedPool(
                anchors, part, add_fn, task.is_pooled, self._pool(anchors, other, Follower)
            )
        return kind(anchors, part, add_fn, task.is_pooled)

    def _refine(self, tasks: list[Task], pools: list[Pool], margins: list[float]) -> None:
        while True:
            loop.run(self.job, pools[0].anchors)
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
