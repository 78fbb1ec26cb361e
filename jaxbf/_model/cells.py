"""Batches of targets that share one density, and how a grid over models becomes them."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from jaxbf._errors import ModelError
from jaxbf._model.density import Density, trace_at_values
from jaxbf._model.inputs import is_number
from jaxbf._model.model import Model
from jaxbf._model.tracing import Relatives, Traced, trace_with
from jaxbf._model.wording import brief

DATASET = "dataset"


@dataclass(frozen=True, eq=False)
class Dataset:
    """A whole data set, as a value in the column `DATASET`, which reaches every model."""

    label: Any
    content: Any

    def __repr__(self) -> str:
        return str(self.label)


@dataclass(frozen=True, eq=False)
class Cells:
    """A density with the arguments of ``size`` targets.

    The arguments whose positions are in ``varying`` have a leading axis of that size.
    """

    density: Density
    args: tuple[np.ndarray, ...]
    varying: frozenset[int] = frozenset()
    size: int = 1

    def take(self, rows: Any) -> Self:
        """The cells at the given rows."""
        args = tuple(arg[rows] if at in self.varying else arg for at, arg in enumerate(self.args))
        return replace(self, args=args, size=len(rows))

    def row(self, index: int) -> tuple[np.ndarray, ...]:
        """The arguments of one cell."""
        return tuple(
            arg[index, ...] if at in self.varying else arg for at, arg in enumerate(self.args)
        )

    def digests(self) -> np.ndarray:
        """Numbers that identify the cells by their values, wherever they stand in a batch."""
        total = np.zeros(self.size, np.uint64)
        for at, arg in enumerate(self.args):
            rows = arg.reshape(self.size if at in self.varying else 1, -1)[:, :64].astype(
                float, "C"
            )
            places = scramble(np.arange(rows.shape[1], dtype=np.uint64))
            total = scramble(total + scramble(rows.view(np.uint64) + places).sum(axis=1))
        return total

    def by_position(self) -> tuple[dict[int, np.ndarray], dict[int, np.ndarray]]:
        """The arguments that all cells share, and those with a row for each.

        Every scalar is among the second, so that one program serves whichever of them vary.
        """
        whole = {at: x for at, x in enumerate(self.args) if x.ndim and at not in self.varying}
        own = {at: x for at, x in enumerate(self.args) if at not in whole}
        return whole, {at: np.broadcast_to(x, (self.size, *x.shape[1:])) for at, x in own.items()}

    def same_as(self, other: Self) -> bool:
        """Whether two batches are the same targets."""
        return self.density is other.density and all(map(_equal, self.args, other.args))

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Join batches that share a density."""
        args, varying = list(batches[0].args), set[int]()
        for at, first in enumerate(batches[0].args):
            if any(at in b.varying or not _equal(b.args[at], first) for b in batches):
                shape = batches[0].row(0)[at].shape
                own = [np.broadcast_to(b.args[at], (b.size, *shape)) for b in batches]
                args[at] = np.concatenate(own)
                varying.add(at)
        size = sum(batch.size for batch in batches)
        return cls(batches[0].density, tuple(args), frozenset(varying), size)


def scramble(numbers: np.ndarray) -> np.ndarray:
    """A bijection of unsigned 64-bit numbers whose results look random (Steele et al. 2014)."""
    numbers = numbers + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers = (numbers ^ numbers >> np.uint64(shift)) * np.uint64(factor)
    return numbers ^ numbers >> np.uint64(31)


@dataclass(frozen=True, eq=False)
class Part:
    """The distinct targets of one model over those rows of a grid that share a structure.

    Attributes
    ----------
    rows
        Rows of the grid.
    cell_of_row
        For each of them, its index in ``cells``.
    settings
        For each grid key that changes the density, its value in each cell.
    static
        The values of the grid keys that could not be traced.
    switchable
        The sites that a flag among the arguments fixes or frees.
    """

    model: Model
    cells: Cells
    rows: np.ndarray
    cell_of_row: np.ndarray
    settings: dict[str, np.ndarray]
    static: dict[str, Any]
    switchable: frozenset[str]

    def model_at(self, cell: int) -> Model:
        """The model with a cell's inputs."""
        return self.model.with_inputs(**{key: own[cell] for key, own in self.settings.items()})

    def for_model(self, model: Model) -> list["Part"]:
        """A variant of the model, traced over the same rows."""
        return self._retraced(model, frozenset(), frozenset())

    def in_form(self, model: Model) -> "Part":
        """The same cells, for another way of writing the same model."""
        (part,) = self._retraced(model, self.switchable, frozenset(self.settings))
        return part

    def _retraced(
        self, model: Model, switchable: frozenset[str], kept: frozenset[str]
    ) -> list["Part"]:
        columns = {key: own[self.cell_of_row] for key, own in self.settings.items()}
        trace_fn = functools.partial(trace_with, switchable=switchable)
        return list(_split(model, columns, self.rows, self.static, trace_fn, kept))

    def levels(self) -> list[np.ndarray]:
        """For each setting, a number by which to order the cells."""
        return [own.reshape(len(own), -1).sum(axis=1) for own in self.settings.values()]

    def extremes(self) -> np.ndarray:
        """The middle cell, and those at which each setting is least and greatest."""
        ends = [pick(each) for each in self.levels() for pick in (np.argmin, np.argmax)]
        return np.unique([self.cells.size // 2, *ends])

    def only(self, cells: np.ndarray) -> "Part":
        """These cells, as the rows of a table of their own."""
        rows, settings = np.arange(len(cells)), {k: own[cells] for k, own in self.settings.items()}
        return replace(
            self, cells=self.cells.take(cells), rows=rows, cell_of_row=rows, settings=settings
        )

    def untraced(self, cell: int) -> Cells:
        """A cell as the model has it when it is handed plain numbers and arrays."""
        density, args, _, _ = trace_with(self.model_at(cell).untraced(), {}, self.switchable)
        return Cells(density, tuple(args))

    def at_values(self, read_fn: Callable[[dict], dict]) -> Cells:
        """A cell whose results are ``read_fn(sites)``, at the latent sites' values, end to end."""
        blocks = self.cells.density.blocks
        (density, args), _ = self.model.traced(
            lambda call, args: trace_at_values(call, args, blocks, read_fn), purpose="values"
        )
        return Cells(density, tuple(args))

    def describe(self, cell: int) -> str:
        """The model and a cell's grid values, for a message."""
        values = self.static | {key: column[cell] for key, column in self.settings.items()}
        where = ", ".join(f"{key}={brief(value)}" for key, value in values.items())
        if any(np.size(column[cell]) > 4 for column in self.settings.values()):
            where += f" (number {self.rows[np.argmax(self.cell_of_row == cell)]})"
        return f"{self.model.name} at {where}" if where else self.model.name


def trace_models(
    models: Sequence[Model],
    columns: Mapping[str, np.ndarray],
    num_rows: int,
    share: Literal["never", "if cheap", "always"] = "if cheap",
) -> list[list[Part]]:
    """Trace each model over a table of inputs. Call it with float64 enabled.

    Parameters
    ----------
    columns
        For each grid key, its value in every row. A key reaches the models that have that input.
    share
        When to let a model and its nested null trace to one density, so that they compile once.
    """
    families = {
        id(model.origin): Relatives(
            [other for other in models if other.origin is model.origin and share != "never"],
            always=share == "always",
        )
        for model in models
    }

    # Nested models keep the cells of the first, so that each cell has a ratio of its own.
    kept: set[str] = set()

    def parts_of(model: Model) -> list[Part]:
        model.require_bounds(columns)
        own = {
            key: column
            for key, column in columns.items()
            if key in model.inputs or isinstance(column[0], Dataset)
        }
        trace_fn = families[id(model.origin)].trace
        parts = list(_split(model, own, np.arange(num_rows), {}, trace_fn, frozenset(kept)))
        if share == "always":
            kept.update(key for part in parts for key in part.settings)
        return parts

    return list(map(parts_of, models))


def _split(
    model: Model,
    columns: dict[str, np.ndarray],
    rows: np.ndarray,
    static: dict[str, Any],
    trace_fn: Callable[[Model, Mapping[str, np.ndarray]], Traced],
    kept: frozenset[str] = frozenset(),
) -> Iterator[Part]:
    untraced = [key for key, column in columns.items() if not is_number(column)]
    if not untraced:
        first = model.with_inputs(**{key: column[0] for key, column in columns.items()})
        density, args, slots, flags = traced = trace_fn(first, columns)
        untraced = [key for key in columns if key not in slots]
    if untraced:
        key = untraced[0]
        codes = _factorise(columns[key])
        order = np.argsort(codes, kind="stable")
        for chosen in np.split(order, np.cumsum(np.bincount(codes))[:-1]):
            value = columns[key][chosen[0]]
            rest = {other: column[chosen] for other, column in columns.items() if other != key}
            yield from _split(
                _assign(model, key, value),
                rest,
                rows[chosen],
                static | {key: value},
                trace_fn,
                kept,
            )
        return

    live = traced.live_inputs() | kept
    active = {key: column for key, column in columns.items() if key in live}
    cell_of_row = np.zeros(len(rows), int)
    for column in active.values():
        cell_of_row = _factorise(cell_of_row * len(rows) + _factorise(column))
    distinct = np.unique(cell_of_row, return_index=True)[1]
    settings = {key: column[distinct] for key, column in active.items()}
    for key, column in settings.items():
        args[slots[key]] = column.astype(args[slots[key]].dtype)
    for key in columns.keys() - active.keys():
        # The value is unused, and should not colour the cell's digest either.
        args[slots[key]] = np.ones_like(args[slots[key]])
    cells = Cells(density, tuple(args), frozenset(slots[key] for key in active), len(distinct))
    yield Part(first, cells, rows, cell_of_row, settings, static, frozenset(flags))


def _assign(model: Model, key: str, value: Any) -> Model:
    if not isinstance(value, Dataset):
        return model.with_inputs(**{key: value})
    try:
        return model.with_dataset(value.content)
    except ModelError as error:
        raise ModelError(f"In data set {value}: {error}") from None


def _equal(first: np.ndarray, second: np.ndarray) -> bool:
    return first is second or np.array_equal(first, second, equal_nan=True)


def _factorise(column: np.ndarray) -> np.ndarray:
    if column.dtype != object:
        return np.unique(column, axis=0 if column.ndim > 1 else None, return_inverse=True)[
            1
        ].ravel()
    seen: dict[Any, int] = {}
    keys = (value if isinstance(value, str | float | int) else (id(value),) for value in column)
    return np.array([seen.setdefault(key, len(seen)) for key in keys])
