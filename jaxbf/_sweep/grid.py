"""A grid as users give it, laid out as a table with a row for each cell."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxbf._errors import ModelError
from jaxbf._model.inputs import is_number, tidy
from jaxbf._model.model import brief
from jaxbf.results._sensitivity import RESERVED

MAX_CELLS = 20_000_000


class Grid(NamedTuple):
    """Each key's values, along an axis of its own or, with ``is_table``, at every point."""

    values: dict[str, np.ndarray]
    is_table: bool

    @property
    def shape(self) -> tuple[int, ...]:
        lengths = tuple(len(values) for values in self.values.values())
        return lengths[:1] if self.is_table else lengths

    def describe(self, row: int) -> str:
        """The values in one cell, for a message."""
        indices: Any = (
            [row] * len(self.values) if self.is_table else np.unravel_index(row, self.shape)
        )
        pairs = zip(self.values.items(), indices, strict=True)
        return ", ".join(f"{key}={brief(values[at])}" for (key, values), at in pairs)

    def columns(self) -> dict[str, np.ndarray]:
        """Each key's value in every cell, with the last axis moving fastest."""
        if self.is_table:
            return self.values
        indices = np.indices(self.shape).reshape(len(self.shape), -1)
        return {
            key: values[at] for (key, values), at in zip(self.values.items(), indices, strict=True)
        }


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
    result = Grid({key: _read_values(key, grid[key]) for key in keys}, is_table)
    if math.prod(result.shape) > MAX_CELLS:
        raise ModelError(
            f"The grid has {math.prod(result.shape):,} cells, and the limit is {MAX_CELLS:,}. Use "
            "fewer values, or several calls."
        )
    return result


def _read_values(key: str, given: Any) -> np.ndarray:
    if key in RESERVED:
        raise ModelError(f"The grid key {key!r} is also a column of the result. Rename that input.")
    if isinstance(given, set | frozenset | Mapping):
        raise ModelError(f"The values of the grid key {key!r} have no order. Give them as a list.")
    single = isinstance(given, str) or not np.iterable(given)
    items = [given] if single else given if hasattr(given, "__array__") else list(given)
    values = tidy(items)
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
