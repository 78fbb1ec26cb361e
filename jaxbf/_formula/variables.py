"""The variables of a formula: their functions, their columns and their names."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbf._formula.contrasts import Coding
from jaxbf._formula.hints import Functions
from jaxbf._model.expressions import NAME, NUMBER, Expression, parse_expression

AS_FACTOR = "C", "factor", "as.factor"


def _center(values: Any, count: int | None) -> Any:
    own = np.ravel(values)[:count]
    return values - np.nansum(own) / np.sum(~np.isnan(own))


def _scale(values: Any, count: int | None) -> Any:
    own = np.ravel(centred := _center(values, count))[:count]
    return centred / np.sqrt(np.nansum(own**2) / (np.sum(~np.isnan(own)) - 1))


def formula_functions(count: int | None = None) -> Functions:
    """The functions that formulas may call. They centre and scale by the first ``count`` values."""
    names = "log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos"
    found = Functions({name: getattr(np, name) for name in names}, I=lambda x: x)
    found.update(scale=lambda x: _scale(x, count), center=lambda x: _center(x, count))
    return found


class Variable(NamedTuple):
    """A factor's ``coding`` and each row's level, or else (row, column) numbers."""

    label: str
    values: np.ndarray
    coding: Coding | None = None

    def suffixes(self, by_contrasts: bool) -> Sequence[str]:
        if self.coding is not None:
            return self.coding.suffixes if by_contrasts else self.coding.levels
        width = self.values.shape[1]
        return [str(at + 1) for at in range(width)] if width > 1 else [""]

    @property
    def origin(self) -> str | None:
        """Where its columns are 0, unless that is about their average."""
        values = self.values if self.coding is None else self.coding.matrix
        if np.all(np.abs(values.mean(axis=0)) <= 0.1 * values.std(axis=0)):
            return None
        if self.coding is None or values.any(axis=1).all():
            return f"{self.label} is {'0' if self.coding is None else 'coded as 0'}"
        return f"{self.label} is {self.coding.levels[values.any(axis=1).argmin()]}"

    def column(self, index: int, by_contrasts: bool) -> np.ndarray:
        if self.coding is None:
            return self.values[:, index]
        return self.coding.matrix[self.values, index] if by_contrasts else self.values == index


def as_r_prints(text: str) -> str:
    """A variable with R's spelling of powers and numbers: the shorter form, or else the plain."""

    def respell(match: re.Match) -> str:
        if not match["number"]:
            return "^" if match[0] == "**" else match[0]
        value = float(match["number"])
        forms = np.format_float_positional, np.format_float_scientific
        return min((form(value, trim="-") for form in forms), key=len)

    return re.sub(rf"(?P<number>{NUMBER})|{NAME}|\*\*", respell, text)


def columns_of(texts: Iterable[str]) -> Iterator[str]:
    return (name for text in texts for name in columns_in(parse_expression(text)))


def columns_in(expression: Expression) -> Iterator[str]:
    function, arguments, _ = expression.call()
    if function in (*AS_FACTOR, "poly", "offset"):
        yield from (name for argument in arguments[:1] for name in columns_in(argument))
    else:
        found: list[str] = []

        def note(name: str) -> np.float64:
            found.append(name)
            return np.float64(1)

        expression.evaluate(note, formula_functions())
        yield from found
