"""A formula's terms, once they have columns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxbf._formula.contrasts import Basis
from jaxbf._formula.syntax import Term
from jaxbf._formula.table import Factor


class Effect(NamedTuple):
    """A term other than the intercept.

    Attributes
    ----------
    labels
        The ways to write it, R's first.
    off_centre
        For each of its variables whose columns do not average 0, where they are 0.
    """

    labels: tuple[str, ...]
    variables: frozenset[str]
    columns: tuple[str, ...]
    is_categorical: bool
    off_centre: dict[str, str]

    @property
    def coefficients(self) -> tuple[str, ...]:
        return tuple(f"b_{column}" for column in self.columns)


class Design(NamedTuple):
    """The columns of some terms, by name.

    Attributes
    ----------
    bases
        The sets of columns that are an arbitrary basis.
    """

    columns: dict[str, np.ndarray]
    effects: tuple[Effect, ...]
    bases: tuple[Basis, ...]


class Grouping(NamedTuple):
    """All that varies by one factor. ``correlated`` lists the columns of each LKJ matrix.

    ``scales`` has the site of each column's standard deviation.
    """

    name: str
    factor: Factor
    columns: dict[str, np.ndarray]
    correlated: tuple[tuple[str, ...], ...]
    effects: tuple[Effect, ...]
    scales: tuple[str, ...]
    owner: str = ""

    @property
    def label(self) -> str:
        """In the names of its effects. The ``owner`` is what it predicts, if not the mean."""
        return f"{self.name}__{self.owner}" if self.owner else self.name

    @property
    def matrix(self) -> np.ndarray:
        return np.column_stack(list(self.columns.values()))

    @property
    def size(self) -> int:
        return len(self.factor.levels) * len(self.columns)


def contrasted_factors(
    terms: Sequence[Term], factors: set[str], has_intercept: bool
) -> list[set[str]]:
    """For each term, the factors that enter by contrasts, and not by a column for every level.

    Those are the ones without which the term is empty or lies within an earlier term (Chambers &
    Hastie 1992). Without an intercept, the first factor of all takes its place.
    """
    chosen = []
    for at, term in enumerate(terms):
        earlier = [set(), *map(set, terms[:at])]
        own = [text for text in term if text in factors]
        contrasted = {text for text in own if any(set(term) - {text} <= old for old in earlier)}
        if own and not has_intercept:
            contrasted, has_intercept = contrasted - {own[0]}, True
        chosen.append(contrasted)
    return chosen
