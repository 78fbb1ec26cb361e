"""Errors as rows of independent terms, which can be added and subtracted with their correlations.

Cells that were drawn from the same random numbers have their terms in the same columns.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxbf._estimate.anchors import KeptDraws
from jaxbf.core._diagnostics import standard_error
from jaxbf.core._reweighting import weight_influence


class Errors(NamedTuple):
    """The terms of a pool's anchors.

    Attributes
    ----------
    influence : (anchor, column)
    columns : (segment, column)
        1 in each kept segment's column.
    owner : (column, anchor)
        The share of a column's variance that each anchor's draws answer for.
    common
        The columns of the random numbers that are shared, in order.
    """

    influence: np.ndarray
    columns: Any
    owner: np.ndarray
    common: slice


def lay_out_errors(anchors: Sequence[KeptDraws], shares_noise: bool) -> Errors:
    """The errors of anchors whose constants are estimated, and zeros for those of proposals."""
    terms = [_terms(anchor) for anchor in anchors]
    is_common = np.array([shares_noise and anchor.log_weights is not None for anchor in anchors])
    sizes = np.array([len(own) for own in terms])
    num_common, own_sizes = sizes.max(where=is_common, initial=0), sizes * ~is_common
    starts = (num_common + np.cumsum(own_sizes) - own_sizes) * ~is_common
    influence, owner = np.zeros((2, len(anchors), num_common + own_sizes.sum()))
    for at, (start, own) in enumerate(zip(starts, terms, strict=True)):
        influence[at, start : start + len(own)], owner[at, start : start + len(own)] = own, 1
    places = np.concatenate(
        [x + np.arange(len(a.draws)) for x, a in zip(starts, anchors, strict=True)]
    )
    columns = sparse.eye_array(influence.shape[1], format="csr")[places]
    return Errors(influence, columns, (owner / owner.sum(axis=0)).T, slice(num_common))


def _terms(anchor: KeptDraws) -> np.ndarray:
    if anchor.log_weights is not None:
        return weight_influence(anchor.log_weights)
    # One more term holds the error of the draws that were not kept.
    rest = anchor.variance * (anchor.draw_density is None) - np.sum(anchor.influence**2)
    return np.append(anchor.influence, np.sqrt(max(rest, 0)))


class Denominator(NamedTuple):
    """A lone cell's estimate, and its log weights if its random numbers are shared."""

    log_ml: float
    variance: float
    log_weights: np.ndarray | None

    def first(self, count: int) -> "Denominator":
        """From so many of its weights. Those of further draws would not cancel."""
        if self.log_weights is None or not 0 < count < self.log_weights.size:
            return self
        kept = self.log_weights[: count // self.log_weights.shape[1]]
        log_ml = np.logaddexp.reduce(kept.ravel()) - np.log(kept.size)
        return Denominator(log_ml, self.variance * self.log_weights.size / kept.size, kept)

    def in_rows(self, size: int) -> "Denominator":
        """With so many weights to each term."""
        if self.log_weights is None:
            return self
        return self._replace(log_weights=self.log_weights.reshape(-1, size))

    def lone_ratio_variance(self, variance: float, log_weights: np.ndarray | None) -> float:
        """`ratio_variance` of a cell with its own draws, and perhaps their log weights."""
        if log_weights is None or self.log_weights is None:
            return variance + self.variance
        terms = weight_influence(log_weights)[None]
        (found,) = self.ratio_variance(np.sum(terms**2, axis=1), terms)
        return standard_error(found, float(terms.size), np.float64(self.log_ml)) ** 2

    def ratio_variance(self, variance: np.ndarray, influence: np.ndarray) -> np.ndarray:
        """Of some cells' log ratios to this, from their variances and their common terms."""
        if self.log_weights is None or not influence.size:
            return variance + self.variance
        own = weight_influence(self.log_weights)[None]
        return variance_of_difference(variance, influence, np.sum(own**2), own)


def variance_of_difference(
    first: Any, first_terms: np.ndarray, second: Any, second_terms: np.ndarray
) -> np.ndarray:
    """Of two estimates, from the variance of each and its (cell, column) common terms."""
    size = max(first_terms.shape[1], second_terms.shape[1])
    own, other = (np.pad(x, ((0, 0), (0, size - x.shape[1]))) for x in (first_terms, second_terms))
    rests = (np.maximum(v - np.sum(x**2, axis=1), 0) for v, x in ((first, own), (second, other)))
    return np.sum((own - other) ** 2, axis=1) * size / max(size - 1, 1) + sum(rests)
