"""Cut the cells of a grid into steps that fit in memory, and that can be redone or shared out.

A *pass* looks at every cell that is still open. Cells that a pool cannot reach are left to the
next pass, which cuts them into smaller tiles, until they are few enough for chains of their own.
The plan depends on the cells and the hardware, and never on what is finished, so a resumed sweep
takes the same steps as an unbroken one.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxbf._estimate.interpolation import can_interpolate
from jaxbf._estimate.sides import Side
from jaxbf._estimators import policy
from jaxbf._estimators.job import Job
from jaxbf._model import Density, Part

# Each density's programs are held while its cells are sampled.
_MAX_DENSITIES = 4
# Interpolation costs about the same for a block of any size, up to what memory allows.
_MAX_INTERPOLATED = 2**18
# No side is asked for so much less variance than another that it becomes the dearer one.
_MAX_WEIGHT = 9.0


class Task(NamedTuple):
    """Cells of one part of one side, to be pooled, or each to have its own chains."""

    side: int
    part: int
    cells: np.ndarray
    is_pooled: bool


def plan_pass(job: Job, sides: Sequence[Side], number: int, share_draws: bool) -> list[list[Task]]:
    """The steps of a pass, each a list of tasks that are sampled together."""
    queue: list[tuple[float, int, Task]] = []
    for index, side in enumerate(sides):
        passes = side.table.passes
        is_member = (passes > number) | ((passes == number) & ~side.table.done)
        tasks = [
            Task(index, at, group, is_pooled)
            for at, part in enumerate(side.parts)
            if part.cells.density.dim
            for cells in [np.flatnonzero(is_member[side.offsets[at] : side.offsets[at + 1]])]
            for group, is_pooled in _groups(job, part, cells, number, share_draws)
        ]
        # The sides advance together, the smallest first, so that rows are soon complete.
        queue += [(at / len(tasks), side.table.size, task) for at, task in enumerate(tasks)]
    steps: list[list[Task]] = []
    load, densities = math.inf, set[Density]()
    for *_, task in sorted(queue, key=lambda item: item[:2]):
        density = sides[task.side].parts[task.part].cells.density
        if load >= 1 or len(densities | {density}) > _MAX_DENSITIES:
            steps.append([])
            load, densities = 0, set()
        steps[-1].append(task)
        load += (policy.TYPICAL_ANCHORS if task.is_pooled else len(task.cells)) / job.capacity(
            density
        )
        densities.add(density)
    return steps


def _groups(
    job: Job, part: Part, cells: np.ndarray, number: int, share_draws: bool
) -> Iterator[tuple[np.ndarray, bool]]:
    num_cuts, most = 2 * max(number - 1, 0), job.capacity(part.cells.density)
    if share_draws and len(cells) >= policy.MIN_POOLED_CELLS << num_cuts:
        tiles = [np.arange(len(cells))]
        places = ranks(part, cells) if num_cuts else np.zeros(0)
        for _ in range(num_cuts):
            widest = [places[tile, np.ptp(places[tile], axis=0).argmax()] for tile in tiles]
            tiles = [
                half
                for tile, key in zip(tiles, widest, strict=True)
                for half in np.array_split(tile[np.argsort(key, kind="stable")], 2)
            ]
        yield from ((cells[np.sort(tile)], True) for tile in tiles)
    else:
        yield from ((cells[at : at + most], False) for at in range(0, len(cells), most))


def ranks(part: Part, cells: np.ndarray) -> np.ndarray:
    """Each of these cells' places, as its rank among them, from 0 to 1, in each number."""
    columns = [
        c for own in part.settings.values() for c in own[cells].reshape(len(cells), -1).T[:8]
    ]
    found = np.stack([np.unique(column, return_inverse=True)[1] for column in columns], axis=1)
    return found / np.maximum(found.max(axis=0), 1)


def landmarks(places: np.ndarray) -> np.ndarray:
    """The first anchors: the centre, and the corners, beyond which no weight can see."""
    width = places.shape[1]
    corners = list(itertools.product((0, 1), repeat=width)) if width <= 4 else []
    nearest = [np.sum((places - goal) ** 2, axis=1).argmin() for goal in [0.5, *corners]]
    return np.unique([*nearest, *places.argmin(axis=0), *places.argmax(axis=0)])


def divide_pool(part: Part, task: Task, block_size: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """The cells that a task's anchors are fitted to, and the others in blocks."""
    if not task.is_pooled or len(task.cells) <= policy.MAX_FOCUS:
        return task.cells, []
    chosen = np.zeros(len(task.cells), bool)
    chosen[np.random.default_rng(0).choice(len(chosen), policy.MAX_FOCUS // 4, replace=False)] = (
        True
    )
    chosen[landmarks(ranks(part, task.cells))] = True
    rest = task.cells[~chosen]
    if can_interpolate(part.cells):
        # A few blocks remain, to be saved one by one and shared among processes.
        block_size = min(max(math.ceil(len(rest) / 4), block_size), _MAX_INTERPOLATED)
    return task.cells[chosen], [
        rest[at : at + block_size] for at in range(0, len(rest), block_size)
    ]


def share_budget(
    sides: Sequence[Side], steps: Sequence[Sequence[Task]], budget: float
) -> np.ndarray:
    """The variance that each side may have, whatever the others do.

    Precision is cheap on a side with few sampled cells, so that side is asked for more of it.
    """
    costs = np.zeros(len(sides))
    for task in itertools.chain(*steps):
        costs[task.side] += 2 if task.is_pooled else len(task.cells)
    dims = [max((part.cells.density.dim for part in side.parts), default=0) for side in sides]
    for at, side in enumerate(sides):
        if side.mass:
            costs[sides.index(side.mass)] *= dims[sides.index(side.mass)] / max(dims[at], 1)
    # A sum's relative error is at most the largest of its terms', so cases get their side's share.
    whole_of = {sides.index(case): at for at, side in enumerate(sides) for case in side.cases}
    costs[list(whole_of)] = 0
    weights = np.sqrt(costs)
    weights = np.minimum(weights, _MAX_WEIGHT * weights.min(where=weights > 0, initial=np.inf))
    shares = budget * weights / max(weights.sum(), 1)
    return shares[[whole_of.get(at, at) for at in range(len(sides))]]
