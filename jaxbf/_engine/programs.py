"""The compiled programs, each with the shapes that suit it on the device at hand.

Shapes depend on the model and never on the number of draws, so running longer compiles nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxbf import core
from jaxbf._engine import kernels
from jaxbf._engine.kernels import SEGMENT
from jaxbf._engine.mapping import Engine, Kernel
from jaxbf._model import Cells, Density
from jaxbf._model.density import JOINT
from jaxbf.core._bridge import NUM_PROPOSALS

BUNDLE = 8
"""Segments in one lane of the programs that evaluate draws."""
_MOST_CHAINS = _SCREENED_AT_ONCE = 8192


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
    many
        Whether the job has lanes enough to fill an accelerator.
    """

    engine: Engine
    many: bool = False

    def chunk(self, num_segments: int = 0) -> int:
        """The cells that the reweighting program takes at once: fewer, for a very large pool."""
        most = 8192 if self.engine.accelerated else 1024
        return most if num_segments <= 4096 else most // 16

    @property
    def block_size(self) -> int:
        """The reweighted cells that are saved, or given to one process, at a time."""
        return 4 * self.chunk()

    @property
    def most_lanes(self) -> int:
        """The chains that fill the accelerators."""
        return _MOST_CHAINS * len(self.engine.devices)

    def _width(self, size: int, few: int, many: int) -> int:
        if not self.engine.vectorized:
            return 1
        if not self.engine.accelerated:
            return max(_fit(2**20, size, 16), 2)
        # A program holds some tens of arrays of this size. Its own analysis has the last word.
        return max(_fit(self.engine.memory // 64, size, many if self.many else few), 2)

    def _batch(self, size: int, most: int) -> int:
        """Points under one inner ``vmap``: on a CPU, as many as stay in the cache."""
        return _fit(2**22 if self.engine.accelerated else 2**18, size, most)

    def inspect(self, density: Density, explain: bool = False) -> Kernel:
        width = _fit(2**23 if self.engine.accelerated else 2**16, _footprint(density), 1024)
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

    def climb(self, density: Density) -> Kernel:
        width = self._width(_footprint(density) + 16 * density.dim, 512, _MOST_CHAINS)
        return Kernel(
            kernels.climb, width=width, effort=int(density.graph.work(JOINT, [0])[0] > 2**15)
        )

    def advance(self, density: Density, max_tree_depth: int) -> Kernel:
        width = self._width(_footprint(density) + SEGMENT * density.dim, 512, _MOST_CHAINS)
        return Kernel(kernels.advance, (("max_tree_depth", max_tree_depth),), width, effort=2)

    def temper(self, density: Density, num_rungs: int, max_tree_depth: int) -> Kernel:
        width = self._width(num_rungs * (_footprint(density) + 32 * density.dim), 128, 1024)
        # On a CPU, rungs with linear algebra go one after another: see `batchable`.
        at_once = self.engine.vectorized and (self.engine.accelerated or not density.lapack_ndim)
        options = (("max_tree_depth", max_tree_depth), ("vectorized", at_once))
        return Kernel(kernels.temper, options, width, effort=2)

    def bridge(self, density: Density, warp: bool, num_segments: int) -> Kernel:
        # In few dimensions the proposal fits so well that the first draws are more than enough.
        count = NUM_PROPOSALS if density.dim > 16 else 3
        size = 2 * (1 + count) * _footprint(density)
        batch = self._batch(size, num_segments * SEGMENT)
        width = self._width(batch * size + num_segments * SEGMENT * density.dim, 32, 128)
        return Kernel(
            kernels.bridge, (("num_proposals", count), ("warp", warp), ("batch_size", batch)), width
        )

    def weigh(
        self, cells: Cells, start: int, stop: int, segments: np.ndarray, log_mixture: np.ndarray
    ) -> tuple[Kernel, Cells, tuple]:
        """The kernel and its inputs for some cells, which all lanes share, at bundles of draws."""
        largest = cells.density.graph.work(JOINT, after=[at + 1 for at in cells.varying])[1]
        chunk = self.chunk(len(segments) * BUNDLE)
        group = _fit(2**22 if self.engine.accelerated else 2**14, SEGMENT * largest, chunk // 8)
        options = (("columns", tuple(sorted(cells.varying))), ("batch_size", group))
        size = SEGMENT * max(group * largest, _footprint(cells.density))
        rows = np.minimum(np.arange(start, start + chunk), stop - 1)
        shared = replace(cells.take(rows), varying=frozenset(), size=len(segments))
        lanes = segments, log_mixture, np.full(len(segments), stop - start)
        return Kernel(kernels.weigh, options, self._width(size, 64, 64)), shared, lanes

    def weigh_cells(
        self, cells: Cells, segments: np.ndarray, log_mixture: np.ndarray, raw: bool = False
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
            program = self.weigh(cells, start, min(start + step, cells.size), *bundles)
            pieces.append(jax.tree.map(tidy, self.engine.run(*program, select)))
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: cells.size], *pieces)

    def evaluate(self, cell: Cells, points: np.ndarray, name: str) -> Any:
        """A result of one cell's graph, or its ``"gradient"``, at each of (n, dim) points."""
        batch = self._batch(cell.density.graph.work(cell.density.graph.shapes, [0])[1], 1024)
        lanes = bundle(points, batch)
        kernel = Kernel(kernels.evaluate, (("name", name),))
        results = self.engine.run(kernel, cell.take(np.zeros(len(lanes), int)), (lanes,))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: len(points)], results)

    def log_joint_call(self, cells: Cells, points: np.ndarray) -> tuple[Kernel, Cells, tuple]:
        """The kernel and its inputs for `log_joint`."""
        size, length = _footprint(cells.density), 4 * SEGMENT
        batch = self._batch(8 * size, length)
        width = self._width(batch * size + length * cells.density.dim, 32, 4096)
        lanes = np.concatenate([bundle(own, length) for own in points])
        owners = np.repeat(np.arange(cells.size), len(lanes) // cells.size)
        effort = int(cells.density.graph.work(JOINT, [0])[0] > 2**9)
        kernel = Kernel(kernels.log_joint, (("batch_size", batch),), width, effort)
        return kernel, cells.take(owners), (lanes,)

    def log_joint(self, cells: Cells, points: np.ndarray) -> np.ndarray:
        """The log joint of each cell at its (cell, n, dim) points, or of one at (n, dim) points."""
        by_cell = points.reshape(cells.size, -1, points.shape[-1])
        results = self.engine.run(*self.log_joint_call(cells, by_cell)).reshape(cells.size, -1)
        return results[:, : by_cell.shape[1]].reshape(points.shape[:-1])

    def spot_check(self, cell: Cells, points: np.ndarray) -> np.ndarray:
        """`log_joint` at a few (n, dim) points, compiled as soon as can be."""
        kernel = Kernel(kernels.log_joint, (("batch_size", 1),), effort=0)
        lanes = cell.take(np.zeros(len(points), int)), (points[:, None],)
        return self.engine.run(kernel, *lanes)[:, 0]

    def summarise(self, cell: Cells, draws: np.ndarray) -> tuple[np.ndarray, ...]:
        """R-hat, bulk ESS and tail ESS of (quantity, chain, draw) values."""
        kernel = Kernel(kernels.summarise, width=self._width(draws[0].size, 256, 256))
        return self.engine.run(kernel, cell.take(np.zeros(len(draws), int)), (draws,))


def bundle(rows: np.ndarray, size: int = BUNDLE) -> np.ndarray:
    """Group rows into lanes of ``size``, filling the last with copies of the last row."""
    if missing := -len(rows) % size:
        rows = np.concatenate([rows, np.repeat(rows[-1:], missing, axis=0)])
    return rows.reshape(-1, size, *rows.shape[1:])


def blank_gaussian(count: int, dim: int, rank: int) -> core.Gaussian:
    """``count`` standard normal distributions."""
    zeros = np.zeros((count, dim))
    return core.Gaussian(zeros, zeros + 1, np.zeros((count, dim, rank)), np.ones((count, rank)))
