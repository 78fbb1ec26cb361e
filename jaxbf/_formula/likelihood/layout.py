"""A design's distinct rows, arranged so that group effects reach them without indexing.

Indexing, and the scattering that is its gradient, take most of a mixed model's time. So the rows
go in a padded array with an axis for each of the largest factors, where that wastes little.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd

from jaxbf._formula.terms import Grouping
from jaxbf._model.distributions import Precomputed

# The padded size, for each distinct row, up to which so many axes are quicker than indexing.
_MAX_PADDING = {2: 2.5, 1: 1.6}


class Layout(NamedTuple):
    """Arrays of the shape (slot, level of one factor, level of another), or with fewer levels.

    Attributes
    ----------
    place_of_row : (row,)
        Each row's index in a flattened array. Rows that were merged have the same.
    counts
        The rows in each place. The design of an empty one is 0.
    fixed, columns
        The design, with its columns as a further, first axis: fixed, and for each grouping.
    codes
        For each grouping without an axis, its level in each place.
    """

    place_of_row: np.ndarray
    counts: np.ndarray
    offset: np.ndarray
    fixed: np.ndarray
    columns: tuple[np.ndarray, ...]
    codes: tuple[np.ndarray, ...]

    @property
    def rows(self) -> np.ndarray:
        """A row in each place, which in an empty one is the first of all."""
        found = np.zeros(self.counts.size, int)
        found[self.place_of_row] = np.arange(len(self.place_of_row))
        return found.reshape(self.counts.shape)

    def add_up(self, values: Any) -> Any:
        """The sum of (row,) values, which may be traced, in each place."""
        add_fn: Any = jax.ops.segment_sum if isinstance(values, jax.Array) else _add_by_place
        return add_fn(values * 1.0, self.place_of_row, self.counts.size).reshape(self.counts.shape)

    def predictor(self, coefficients: Any, effects: Sequence[Any] = ()) -> Any:
        """The linear predictor in each place, given each grouping's (level, column) effects."""
        eta = self.offset + jnp.tensordot(coefficients, self.fixed, 1)
        num_axes = self.offset.ndim - 1
        for at, (columns, own) in enumerate(zip(self.columns, effects, strict=False)):
            for column, by_level in zip(columns, jnp.unstack(own, axis=1), strict=True):
                if at < num_axes:
                    eta += column * by_level.reshape(-1, *[1] * (num_axes - 1 - at))
                else:
                    eta += column * by_level[self.codes[at - num_axes]]
        return eta


def _add_by_place(values: np.ndarray, places: np.ndarray, size: int) -> np.ndarray:
    return np.bincount(places, values, size)


def number_rows(table: np.ndarray) -> np.ndarray:
    """For each row of a table, the rank of its values among those of the distinct rows."""
    return pd.DataFrame(table).groupby(list(range(table.shape[1]))).ngroup().to_numpy()


def round_up(size: int) -> int:
    """To one of four sizes in each doubling, so that like designs share their programs."""
    unit = 1 << max(size.bit_length() - 3, 0)
    return -(-size // unit) * unit


def lay_out(
    fixed: np.ndarray, offset: np.ndarray, groupings: Sequence[Grouping], merge: bool
) -> Layout:
    """The layout of a (row, coefficient) design and its groupings, the largest first."""
    codes, matrices = [g.factor.codes for g in groupings], [g.matrix for g in groupings]
    kinds = np.arange(len(offset))
    if merge:
        kinds = number_rows(np.column_stack([*codes, offset, fixed, *matrices]))
    first = np.unique(kinds, return_index=True)[1]
    for num_axes in range(min(len(groupings), 2), -1, -1):
        sizes = [len(g.factor.levels) for g in groupings[:num_axes]]
        group = np.zeros(len(first), int)
        for own, size in zip(codes, sizes, strict=False):
            group = group * size + own[first]
        slot = pd.Series(group).groupby(group).cumcount().to_numpy()
        shape = round_up(int(slot.max()) + 1), *sizes
        if math.prod(shape) <= _MAX_PADDING.get(num_axes, math.inf) * len(first):
            break
    places = slot * math.prod(sizes) + group

    def spread(rows: np.ndarray) -> np.ndarray:
        padded = np.zeros((*rows.shape[1:], math.prod(shape)), rows.dtype)
        padded[..., places] = rows[first].T
        return padded.reshape(*rows.shape[1:], *shape)

    counts = np.bincount(places[kinds], minlength=math.prod(shape)).reshape(shape) * 1.0
    by_grouping = tuple(map(spread, matrices)), tuple(map(spread, codes[num_axes:]))
    return Layout(places[kinds], counts, spread(offset), spread(fixed), *by_grouping)


class Likelihood(Precomputed):
    """The distribution of all rows of the response at once.

    Parameters
    ----------
    by_row
        The distribution of a row, for its support and its trials.
    is_inexact
        If the density comes from quadrature, whether that may be off.
    """

    def __init__(self, by_row: Any, num_rows: int, log_prob: Any, is_inexact: Any = None) -> None:
        self.by_row, self._log_prob, self.is_inexact = by_row, log_prob, is_inexact
        super().__init__(event_shape=(num_rows,), validate_args=False)

    @property
    def support(self) -> Any:
        return dist.constraints.independent(self.by_row.support, 1)
