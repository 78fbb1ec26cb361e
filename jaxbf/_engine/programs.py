"""The compiled programs, each with the shapes that suit it on the device at hand.

Shapes depend on the model and never on the number of draws, so running longer compiles nothing.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxbf._engine import kernels
from jaxbf._engine.batch import Block, LaneKernel, ThreadedBlock, VectorizedBlock
from jaxbf._engine.kernels import SEGMENT
from jaxbf._engine.mapping import Engine, Kernel, pad
from jaxbf._model import Cells, Density
from jaxbf._model.density import JOINT
from jaxbf.core._bridge import NUM_FOLDS
from jaxbf.core._gaussian import proposal_rank

BUNDLE = 8
"""Segments in one lane of the program that reweights."""
POINTS = 256
"""Points in one call of the program that evaluates them."""
_SCREENED_AT_ONCE = _CLIMBS_AT_ONCE = 8192
_MAX_WIDTH = 2**14
_CPU_BLOCK_BYTES = 2**32
# Each narrower block is so many times narrower, since each width is compiled for.
_WIDTH_RATIO = 8


def _fit(budget: int, size: int, most: int) -> int:
    """The largest power of two, up to ``most``, of which so many of ``size`` fit the budget."""
    return min(1 << (max(budget // max(size, 1), 1).bit_length() - 1), most)


def _footprint(density: Density) -> int:
    return max(density.graph.work(JOINT, after=[0])[1], density.dim)


@dataclass(frozen=True)
class Programs:
    """Makes each program's `Kernel` for an engine.

    Attributes
    ----------
    num_cells
        The most cells of one density that the job is expected to sample.
    """

    engine: Engine
    num_cells: int = 1

    def chunk(self, num_segments: int = 0) -> int:
        """The cells that the reweighting program takes at once: fewer, for a very large pool."""
        most = 8192 if self.engine.accelerated else 1024
        return most if num_segments <= 4096 else most // 16

    @property
    def block_size(self) -> int:
        """The reweighted cells that are saved, or given to one process, at a time."""
        return 4 * self.chunk()

    def capacity(self, density: Density, num_chains: int, num_draws: int) -> int:
        """The cells to put under ``vmap``, if each stores so many draws.

        A sweep that does not fit is cut into equal blocks. The estimate of memory is rough: a
        block that runs out is halved.
        """
        dim, engine = density.dim, self.engine
        chains = num_chains * (16 * _footprint(density) + 4 * SEGMENT * dim)
        numbers = chains + 6 * num_draws * (dim + 4) + 32 * dim * proposal_rank(dim)
        memory = 2 * engine.memory * len(engine.devices) if engine.accelerated else _CPU_BLOCK_BYTES
        most = min(max(memory // (8 * numbers), 1), _MAX_WIDTH * len(engine.devices))
        return most if self.num_cells <= most else -(-self.num_cells // -(-self.num_cells // most))

    def width(self, size: int, most: int) -> int:
        """The rows of a block of so many cells, from the few widths that the job compiles for."""
        if not self.engine.vectorized:
            return size
        least = min(16 if self.engine.accelerated else 2, most)
        width = max(min(self.num_cells, most), size, least)
        while width > least and width // _WIDTH_RATIO >= size:
            width = max(width // _WIDTH_RATIO, least)
        # Four sizes to each doubling let sweeps of like size share their programs.
        unit = math.lcm(1 << max(width.bit_length() - 3, 0), len(self.engine.devices))
        return -(-width // unit) * unit

    def open_block(self, cells: Cells, streams: np.ndarray, width: int) -> Block:
        kind = VectorizedBlock if self.engine.vectorized else ThreadedBlock
        return kind(self.engine, cells, streams, np.ones(cells.size, bool), width)

    def _width(self, size: int, most: int) -> int:
        if not self.engine.vectorized:
            return 1
        # A program holds some tens of arrays of this size. Its own analysis has the last word.
        return max(_fit(self.engine.memory // 64, size, most), 2)

    def _batch(self, size: int, most: int) -> int:
        """Points under one inner ``vmap``: on a CPU, as many as stay in the cache."""
        return _fit(2**22 if self.engine.accelerated else 2**18, size, most)

    def inspect(self, density: Density, explain: bool = False) -> Kernel:
        # Each lane checks the data, which can be far larger than what an evaluation touches.
        size = max(
            [_footprint(density), *(density.graph.shapes[n][0].size for n in density.observed)]
        )
        width = _fit(2**23 if self.engine.accelerated else 2**16, size, 1024)
        return Kernel(kernels.inspect, (("explain", explain),), max(width, 2), effort=0)

    def screen(self, cells: Cells, position: np.ndarray) -> np.ndarray:
        """Whether each of very many cells passes its checks at one (dim,) position."""
        columns = tuple(sorted(cells.varying))
        largest = cells.density.graph.work(["valid"], after=[at + 1 for at in columns])[1]
        kernel = Kernel(
            kernels.screen, (("columns", columns), ("batch_size", self._batch(largest, 1024)))
        )
        lanes = [bundle(cells.args[at], _SCREENED_AT_ONCE) for at in columns]
        shared = replace(cells, varying=frozenset(), args=cells.row(0), size=len(lanes[0]))
        positions = np.broadcast_to(position, (shared.size, len(position)))
        return self.engine.run(kernel, shared, (positions, *lanes)).ravel()[: cells.size]

    def _lanes(self, fn: Callable[..., Any], count: int, effort: int, **options: Any) -> LaneKernel:
        """A kernel for so many rows under ``vmap``, or on threads for one at a time."""
        options["vectorized"] = self.engine.vectorized
        return LaneKernel(fn, count if self.engine.vectorized else 1, (*options.items(),), effort)

    def climb(self, block: Block) -> LaneKernel:
        effort = int(self.num_cells * block.cells.density.graph.work(JOINT, [0])[0] > 2**16)
        # A few climbs go in one call even on threads, where the call costs as much as they do.
        count = max(_fit(_CLIMBS_AT_ONCE, block.width, 32), 4) if self.engine.accelerated else 4
        return self._lanes(kernels.climb, count, effort)._replace(num_lanes=count)

    def advance(self, num_chains: int, max_tree_depth: int, use_nuts: bool) -> LaneKernel:
        options = {"max_tree_depth": max_tree_depth, "use_nuts": use_nuts}
        return self._lanes(kernels.advance, num_chains, 2, **options)

    def temper(self, num_chains: int, max_tree_depth: int) -> LaneKernel:
        return self._lanes(kernels.temper, num_chains, 2, max_tree_depth=max_tree_depth)

    def bridge(self, block: Block, warp: bool, num_proposals: int, num_draws: int) -> LaneKernel:
        """For folds of so many draws."""
        size = 2 * (1 + num_proposals) * _footprint(block.cells.density)
        batch_size = self._share(block, NUM_FOLDS, size, num_draws & -num_draws)
        options = {"num_proposals": num_proposals, "warp": warp, "batch_size": batch_size}
        return self._lanes(kernels.bridge, NUM_FOLDS, 1, **options)

    def points(self, block: Block, is_checked: bool = False) -> LaneKernel:
        """For the log joint at rows of points. Quadrature is dear to check, so that is optional."""
        density = block.cells.density
        options = {
            "batch_size": self._share(block, 1, 8 * _footprint(density), POINTS),
            "is_checked": is_checked or not density.has_quadrature,
        }
        effort = int(density.graph.work(JOINT, [0])[0] > 2**9)
        return LaneKernel(kernels.log_joint, POINTS, (*options.items(),), effort)

    def gradients(self, block: Block) -> LaneKernel:
        """For a few points in each call, as many as make the call itself cost little."""
        work = block.cells.density.graph.work(JOINT, [0])[0]
        return LaneKernel(kernels.gradients, max(_fit(2**20, work, 32), 4))

    def _share(self, block: Block, num_lanes: int, size: int, most: int) -> int:
        """`_batch`, where under ``vmap`` all the lanes of a block share the device."""
        if not self.engine.vectorized:
            return self._batch(size, most)
        budget = self.engine.memory // 128 * len(self.engine.devices)
        return _fit(budget, block.width * num_lanes * size, most)

    def weigh(
        self,
        cells: Cells,
        start: int,
        stop: int,
        segments: np.ndarray,
        log_mixture: np.ndarray,
        is_relative: bool,
    ) -> tuple[Kernel, Cells, tuple]:
        """The kernel and its inputs for some cells, which all lanes share, at bundles of draws.

        If only ratios between cells are wanted, a likelihood that all have in common is left out.
        """
        reaching = cells.density.graph.inputs_reaching(JOINT[1:], {})
        is_common = not any(at + 1 in reaching for at in cells.varying)
        names = JOINT[:1] if is_relative and is_common else JOINT
        largest = cells.density.graph.work(JOINT, after=[at + 1 for at in cells.varying])[1]
        chunk = self.chunk(len(segments) * BUNDLE)
        group = _fit(2**22 if self.engine.accelerated else 2**14, SEGMENT * largest, chunk // 8)
        options = (
            ("columns", tuple(sorted(cells.varying))),
            ("batch_size", group),
            ("names", names),
        )
        size = SEGMENT * max(group * largest, _footprint(cells.density))
        rows = pad(np.arange(start, stop), chunk)
        shared = replace(cells.take(rows), varying=frozenset(), size=len(segments))
        lanes = segments, log_mixture, np.full(len(segments), stop - start)
        return Kernel(kernels.weigh, options, self._width(size, 64)), shared, lanes

    def weigh_cells(
        self,
        cells: Cells,
        segments: np.ndarray,
        log_mixture: np.ndarray,
        is_relative: bool,
        raw: bool = False,
    ) -> Any:
        """Evaluate every cell at (segment, draw, dim) draws.

        Returns the weights and whether they were finite, each (cell, segment); or with ``raw``
        the log densities, (cell, segment, draw).
        """
        step = kernels.MAX_RAW_CELLS if raw else self.chunk(len(segments))
        size = 1 if len(segments) == 1 else BUNDLE
        bundles = bundle(segments, size), bundle(log_mixture, size)
        select: Callable[[Any], Any] = (lambda out: out[2]) if raw else (lambda out: out[:2])

        def tidy(array: np.ndarray) -> np.ndarray:
            by_cell = array.swapaxes(0, 1)[: min(step, cells.size)]
            return by_cell.reshape(len(by_cell), -1, *array.shape[3:])[:, : len(segments)]

        pieces = []
        for start in range(0, cells.size, step):
            program = self.weigh(cells, start, min(start + step, cells.size), *bundles, is_relative)
            pieces.append(jax.tree.map(tidy, self.engine.run(*program, select)))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: cells.size], *pieces)

    def evaluate(self, cell: Cells, points: np.ndarray, name: str) -> Any:
        """A result of one cell's graph, or its ``"gradient"``, at each of (n, dim) points."""
        batch = self._batch(cell.density.graph.work(cell.density.graph.shapes, [0])[1], 1024)
        lanes = bundle(points, batch)
        kernel = Kernel(kernels.evaluate, (("name", name),))
        results = self.engine.run(kernel, cell.take(np.zeros(len(lanes), int)), (lanes,))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(points)], results)

    def log_joint(self, cell: Cells, points: np.ndarray) -> np.ndarray:
        """One cell's log joint at (n, dim) points."""
        block = self.host_block(cell)
        return block.fetch(block.run(self.points(block), (points[None],))[0])[0]

    def host_block(self, cells: Cells) -> Block:
        """A block without keys, whose arrays are on the host and may have any number of rows."""
        size = cells.size
        return ThreadedBlock(
            self.engine, cells, np.zeros(size, np.uint64), np.ones(size, bool), size
        )

    def spot_check(self, cell: Cells, points: np.ndarray) -> np.ndarray:
        """`log_joint` at a few (n, dim) points, compiled as soon as can be."""
        kernel = Kernel(kernels.log_joint, (("batch_size", 1),), effort=0)
        lanes = cell.take(np.zeros(len(points), int)), ((points[:, None],),)
        return self.engine.run(kernel, *lanes)[0][:, 0]

    def summarise(self, cell: Cells, draws: np.ndarray) -> tuple[np.ndarray, ...]:
        """R-hat, bulk ESS and tail ESS of (quantity, chain, draw) values."""
        kernel = Kernel(kernels.summarise, width=self._width(draws[0].size, 256))
        return self.engine.run(kernel, cell.take(np.zeros(len(draws), int)), (draws,))


def bundle(rows: np.ndarray, size: int = BUNDLE) -> np.ndarray:
    """Group rows into lanes of ``size``, filling the last with copies of the last row."""
    return pad(rows, math.ceil(len(rows) / size) * size).reshape(-1, size, *rows.shape[1:])
