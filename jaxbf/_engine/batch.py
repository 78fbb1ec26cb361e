"""Blocks of cells: how a function of one cell is run on many, on threads or under ``vmap``.

Whatever a block takes and returns is a pytree whose leaves have a row for each cell. Only the
block knows how the rows are stored, and `Block.fetch` is the one way to read them.
"""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxbf._engine.devices import batchable, without_batched_lapack
from jaxbf._engine.mapping import Engine, in_order, pad
from jaxbf._model import Cells
from jaxbf._model.cells import scramble
from jaxbf.core._namespace import choose, namespace

# Below this many parameters, threads that run NumPy mostly wait for the interpreter's lock.
_MIN_THREADED_DIM = 16


class LaneKernel(NamedTuple):
    """A program with a density in it: ``fn(density, args, rows, *shared, **options)``.

    ``rows`` is a tuple of pytrees with ``num_lanes`` rows each, such as chains or points, and so
    are the results. The program's shape is thus the same however many rows a cell has.
    """

    fn: Callable[..., Any]
    num_lanes: int
    options: tuple[tuple[str, Any], ...] = ()
    effort: int = 1


@dataclass(frozen=True, eq=False)
class Block:
    """Cells of one density, each with its own stream of random keys.

    Attributes
    ----------
    active
        The cells to compute. What the results hold for the others is undefined.
    width
        The rows of an array: the cells, and copies of the last.
    """

    engine: Engine
    cells: Cells
    streams: np.ndarray
    active: np.ndarray
    width: int
    is_rehearsal: ClassVar[bool] = False

    def only(self, mask: np.ndarray) -> Self:
        """The same block, with fewer active cells."""
        return replace(self, active=self.active & mask)

    def put(self, values: Any) -> np.ndarray:
        """A number for each cell, or one for all, as the block's rows."""
        return pad(np.broadcast_to(values, self.cells.size), self.width)

    def put_arrays(self, tree: Any) -> Any:
        """The same arrays for every cell."""
        return jax.tree.map(lambda x: np.broadcast_to(x, (self.width, *np.shape(x))), tree)

    def put_each(self, trees: Sequence[Any]) -> Any:
        """A pytree of arrays for each cell, all of the same shapes."""
        return jax.tree.map(lambda *arrays: pad(np.stack(arrays), self.width), *trees)

    def keys(self, count: int | None = None) -> np.ndarray:
        """Each active cell's next key, or ``count`` of them, as pairs of 32-bit words."""
        self.streams[self.active] = scramble(self.streams[self.active])
        keys = scramble(~self.streams[:, None] - np.arange(count or 1, dtype=np.uint64))
        words = pad(keys, self.width).view(np.uint32)
        return words if count is None else words.reshape(self.width, count, 2)

    def map(self, fn: Callable[..., Any], *args: Any, **options: Any) -> Any:
        """``fn(*args, **options)`` for each cell. It must take both NumPy's arrays and JAX's."""
        raise NotImplementedError

    def map_rows(self, fn: Callable[..., Any], *args: Any) -> Any:
        """`map` over a second axis too."""
        raise NotImplementedError

    def prepare(self, kernel: LaneKernel, rows: tuple, *shared: Any) -> Any:
        """Start compiling for inputs like these, which are one cell's. Or see `Rehearsal`."""

    def run(self, kernel: LaneKernel, rows: tuple, *shared: Any) -> Any:
        """The kernel's results for all of each cell's ``rows``."""
        raise NotImplementedError

    def fetch(self, tree: Any) -> Any:
        """NumPy arrays over the cells."""
        raise NotImplementedError

    def merge(self, new: Any, old: Any) -> Any:
        """The rows of ``new`` for the active cells, and of ``old`` for the others."""
        leaves, structure = jax.tree.flatten(new)
        pairs = list(zip(leaves, jax.tree.leaves(old), strict=True))
        changed = [pair for pair in pairs if pair[0] is not pair[1]]
        merged = iter(self._merge(*map(list, zip(*changed, strict=True))))
        return jax.tree.unflatten(structure, [a if a is b else next(merged) for a, b in pairs])

    def take(self, rows: np.ndarray, width: int, tree: Any) -> tuple[Self, Any]:
        """Some of the cells, as a block of their own, and their rows of a pytree."""
        active = np.ones(len(rows), bool)
        block = type(self)(self.engine, self.cells.take(rows), self.streams[rows], active, width)
        return block, self._take(pad(rows, width), tree)

    def _merge(self, new: list, old: list) -> list:
        raise NotImplementedError

    def _take(self, rows: np.ndarray, tree: Any) -> Any:
        raise NotImplementedError


class ThreadedBlock(Block):
    """For a CPU. No chain waits for another's tree, and only densities are compiled.

    A leaf is a NumPy array, of the cells' own arrays where that saves copying them.
    """

    def map(self, fn: Callable[..., Any], *args: Any, **options: Any) -> Any:
        return self._gather(self._apply(lambda own: fn(*own, **options), self._split(args)))

    def map_rows(self, fn: Callable[..., Any], *args: Any) -> Any:
        tasks = [row for own in self._split(args) for row in _rows_of(own)]
        results = self._apply(lambda own: jax.tree.map(lambda x: x[None], fn(*own)), tasks)
        return self._gather(self._join(results, None))

    def prepare(self, kernel: LaneKernel, rows: tuple, *shared: Any) -> Any:
        density, piece = self.cells.density, _cut(rows, size=kernel.num_lanes)[0]

        def program(args: tuple, *inputs: Any) -> Any:
            return kernel.fn(density, args, *inputs, **dict(kernel.options))

        return self.engine.compile(density, kernel, program, (self.cells.row(0), piece, *shared))

    def run(self, kernel: LaneKernel, rows: tuple, *shared: Any) -> Any:
        inputs = self._split((rows, shared))
        program = self.engine.wait_for(self.prepare(kernel, inputs[0][0], *inputs[0][1]))
        tasks = [
            (args, piece, *own_shared)
            for cell, (own_rows, own_shared) in zip(self._indices, inputs, strict=True)
            for args in [self.cells.row(cell)]
            for piece in _cut(own_rows, size=kernel.num_lanes)
        ]
        slots = self.engine.slots(self.cells.density)

        def call(task: tuple) -> Any:
            with slots:
                return jax.tree.map(np.asarray, self.engine.call(program, *task))

        return self._gather(self._join(self.engine.each(call, tasks), _length(inputs[0][0])))

    def put_arrays(self, tree: Any) -> Any:
        return self._gather([tree] * len(self._indices))

    def put_each(self, trees: Sequence[Any]) -> Any:
        return self._gather(list(trees))

    def fetch(self, tree: Any) -> Any:
        def stack(leaf: np.ndarray) -> np.ndarray:
            known = np.array([leaf[cell] for cell in self._indices])
            result = np.zeros((self.width, *known.shape[1:]), known.dtype)
            result[self.active] = known
            return result

        return jax.tree.map(stack, tree)

    @functools.cached_property
    def _indices(self) -> list[int]:
        return np.flatnonzero(self.active).tolist()

    def _split(self, tree: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(tree)
        return [
            jax.tree.unflatten(structure, [leaf[cell] for leaf in leaves]) for cell in self._indices
        ]

    def _apply(self, fn: Callable[[Any], Any], tasks: list) -> list:
        # Trouble comes back as NaN, as it does from a compiled program.
        quiet_fn = np.errstate(all="ignore")(fn)
        if self.cells.density.dim < _MIN_THREADED_DIM:
            return [quiet_fn(task) for task in tasks]
        return self.engine.each(quiet_fn, tasks)

    def _join(self, pieces: list, length: int | None) -> list:
        count = len(pieces) // len(self._indices)
        return [
            _join(pieces[at : at + count], length=length) for at in range(0, len(pieces), count)
        ]

    def _gather(self, results: list) -> Any:
        def column(*values: Any) -> np.ndarray:
            leaf = np.empty(self.width, object)
            for cell, value in zip(self._indices, values, strict=True):
                leaf[cell] = np.asarray(value)[()]
            return leaf

        return jax.tree.map(column, *results)

    def _merge(self, new: list, old: list) -> list:
        return [np.where(self.active, *pair) for pair in zip(new, old, strict=True)]

    def _take(self, rows: np.ndarray, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[rows], tree)


class VectorizedBlock(Block):
    """For an accelerator. Every function is compiled under ``vmap``, and leaves stay there."""

    def map(self, fn: Callable[..., Any], *args: Any, **options: Any) -> Any:
        def program(*inputs: Any) -> Any:
            return jax.vmap(without_batched_lapack(functools.partial(fn, **options)))(*inputs)

        return self._execute((fn, *options.items()), program, args)

    def map_rows(self, fn: Callable[..., Any], *args: Any) -> Any:
        return self.map(_over_rows, *args, row_fn=fn)

    def run(self, kernel: LaneKernel, rows: tuple, *shared: Any) -> Any:
        density, (whole, own), length = self.cells.density, self._arguments, _length(rows, axis=1)

        def program(whole: dict, *inputs: Any) -> Any:
            def at_cell(own: dict, *inputs: Any) -> Any:
                return kernel.fn(density, in_order(whole, own), *inputs, **dict(kernel.options))

            return jax.vmap(batchable(density, at_cell))(*inputs)

        if length == kernel.num_lanes:
            return self._execute(kernel, program, (own, rows, *shared), whole)
        pieces = self.map(_cut, rows, size=kernel.num_lanes)
        results = [self._execute(kernel, program, (own, x, *shared), whole) for x in pieces]
        return self.map(_join, results, length=length)

    def fetch(self, tree: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[: self.cells.size], jax.device_get(tree))

    def only(self, mask: np.ndarray) -> Self:
        block = super().only(mask)
        vars(block)["_arguments"] = self._arguments
        return block

    @functools.cached_property
    def _arguments(self) -> tuple[dict, dict]:
        """The density's arguments by position: those that all cells share, and their own."""
        whole, own = self.cells.by_position()
        own = {at: pad(arg, self.width) for at, arg in own.items()}
        return self.engine.to_device(whole, is_split=False), self.engine.to_device(own)

    def _execute(self, name: Any, program: Any, split: tuple, *whole: Any) -> Any:
        compiling = self.engine.compile(self.cells.density, name, program, whole, split)
        return self._call(compiling, *whole, *split)

    def _call(self, compiling: Any, *inputs: Any) -> Any:
        return self.engine.call(self.engine.wait_for(compiling), *inputs)

    def _merge(self, new: list, old: list) -> list:
        return new if self.active.all() else self.map(choose, self.put(self.active), new, old)

    def _take(self, rows: np.ndarray, tree: Any) -> Any:
        return self._execute(_select, _select, (rows,), self.engine.to_device(tree, is_split=False))


class Rehearsal(VectorizedBlock):
    """Runs nothing, but starts compiling every program that it is given, all at the same time.

    Every cell stays active and every mask is false, so that each branch is taken.
    """

    is_rehearsal = True

    def only(self, mask: np.ndarray) -> Self:
        return self

    def fetch(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: np.zeros((self.cells.size, *x.shape[1:]), x.dtype), tree)

    def _call(self, compiling: Any, *inputs: Any) -> Any:
        # `merge` tells what has changed by identity.
        return jax.tree.map(copy.copy, compiling.results)

    def _merge(self, new: list, old: list) -> list:
        return self.map(choose, self.put(self.active), new, old)


def _length(tree: Any, axis: int = 0) -> int:
    return jax.tree.leaves(tree)[0].shape[axis]


def _rows_of(tree: Any) -> list[Any]:
    leaves, structure = jax.tree.flatten(tree)
    return [jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)]


def _cut(rows: Any, *, size: int) -> list[Any]:
    leaves, structure = jax.tree.flatten(rows)
    leaves = [pad(leaf, math.ceil(len(leaf) / size) * size) for leaf in leaves]
    starts = range(0, len(leaves[0]), size)
    return [
        jax.tree.unflatten(structure, [leaf[at : at + size] for leaf in leaves]) for at in starts
    ]


def _join(pieces: Sequence[Any], *, length: int | None) -> Any:
    return jax.tree.map(lambda *x: namespace(x[0]).concatenate(x)[:length], *pieces)


def _over_rows(*args: Any, row_fn: Callable[..., Any]) -> Any:
    return jax.vmap(without_batched_lapack(row_fn))(*args)


def _select(tree: Any, rows: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.asarray(leaf)[rows], tree)
