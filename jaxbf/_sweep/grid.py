"""A grid as users give it, laid out as a table with a row for each cell."""

import itertools
import math
from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import numpy as np

from jaxbf._errors import ModelError
from jaxbf._model.cells import DATASET
from jaxbf._model.inputs import is_number, tidy
from jaxbf._model.wording import brief
from jaxbf.results._sensitivity import RESERVED, axes_of

MAX_CELLS = 20_000_000


class Grid(NamedTuple):
    """Each key's values, along an axis of its own or, with ``is_table``, at every point.

    The key `DATASET` always has an axis of its own, the first.
    """

    values: dict[str, np.ndarray]
    is_table: bool

    @property
    def shape(self) -> tuple[int, ...]:
        axes = axes_of(self.values, self.is_table)
        return tuple({axis: len(self.values[key]) for key, axis in axes.items()}.values())

    def with_datasets(self, labels: Any) -> "Grid":
        """The grid for each of the data sets that have these labels."""
        if DATASET in self.values:
            raise ModelError(
                f"The grid key {DATASET!r} is the axis of the data sets. Rename that input."
            )
        crossed = Grid({DATASET: _read_values(DATASET, labels)} | self.values, self.is_table)
        require_room(math.prod(crossed.shape))
        return crossed

    def describe(self, row: int) -> str:
        """The values in one cell, for a message."""
        return ", ".join(f"{key}={brief(own[0])}" for key, own in self.columns([row]).items())

    def columns(self, rows: Any = None) -> dict[str, np.ndarray]:
        """Each key's value in some cells, or in all with the last axis moving fastest."""
        indices = np.unravel_index(
            np.arange(math.prod(self.shape)) if rows is None else rows, self.shape
        )
        axes = axes_of(self.values, self.is_table)
        return {key: values[indices[axes[key]]] for key, values in self.values.items()}


def read_grid(grid: Any) -> Grid:
    """Check a dictionary of axes, or a data frame of points."""
    is_table = hasattr(grid, "columns")
    if not (is_table or isinstance(grid, Mapping)):
        raise TypeError(
            f"grid is a {type(grid).__name__}. Give a dictionary of input names and their values, "
            "such as {'scale': [0.1, 1, 10]}, or a data frame with a row for each point."
        )
    keys = list(grid.columns if is_table else grid)
    if not keys or len(set(keys)) < len(keys):
        raise ModelError(f"The grid's keys are {keys}. Name each input to vary, once.")
    if is_table:
        # In first place, an input of this name would be taken for an axis of data sets.
        keys.sort(key=lambda key: key == DATASET)
    axes = {key: _as_sequence(key, grid[key]) for key in keys}
    # A range or a broadcast array takes no memory until it is read.
    lengths = [_length(items) for items in axes.values()]
    require_room(lengths[0] if is_table else math.prod(max(x, 1) for x in lengths))
    return Grid({key: _read_values(key, items) for key, items in axes.items()}, is_table)


def require_room(num_cells: int) -> None:
    """Refuse more cells than the limit."""
    if num_cells > MAX_CELLS:
        raise ModelError(
            f"The grid has {num_cells:,} cells or more, and the limit is {MAX_CELLS:,}. Use fewer "
            "values, or several calls."
        )


def _length(items: Any) -> int:
    if isinstance(items, range) and items:
        # Beyond 2**63, len() overflows.
        return (items[-1] - items[0]) // items.step + 1
    return len(items)


def _as_sequence(key: str, given: Any) -> Any:
    if key in RESERVED:
        raise ModelError(f"The grid key {key!r} is also a column of the result. Rename that input.")
    if isinstance(given, set | frozenset | Mapping):
        raise ModelError(f"The values of the grid key {key!r} have no order. Give them as a list.")
    if isinstance(given, str) or not np.iterable(given):
        return [given]
    return given if isinstance(given, Sized) else list(itertools.islice(given, MAX_CELLS + 1))


def _read_values(key: str, items: Any) -> np.ndarray:
    values = tidy(items if hasattr(items, "__array__") else list(items))
    if not len(values):
        raise ModelError(f"The grid key {key!r} has no values. Give it at least one.")
    if not is_number(values):
        values = np.fromiter((v.item() if isinstance(v, np.generic) else v for v in values), object)
    missing = (
        np.isnan(values) if is_number(values) else [isinstance(v, float) and v != v for v in values]
    )
    if np.any(missing):
        raise ModelError(
            f"The grid key {key!r} has a missing value (NaN) at position "
            f"{np.argwhere(missing)[0, 0]}. Remove it."
        )
    return values
