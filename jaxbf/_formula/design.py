"""Design matrices, by formulae, under brms's names."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import formulae
import numpy as np
import pandas as pd
from formulae.categorical import ContrastMatrix, Encoding
from scipy.linalg import helmert

from jaxbf._errors import ModelError, suggest
from jaxbf._formula.expressions import Expression, parse_expression
from jaxbf._formula.syntax import MAX_TERMS, Bar, Syntax, Term
from jaxbf._formula.table import Factor, Table

MAX_GROUP_COLUMNS = 20
_FUNCTIONS: dict[str, Callable] = {
    **{
        name: getattr(np, name)
        for name in ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos")
    },
    "I": lambda x: x,
    "scale": lambda x: (x - np.mean(x)) / np.sqrt(np.sum((x - np.mean(x)) ** 2) / (np.size(x) - 1)),
    "center": lambda x: x - np.mean(x),
}
_CONTRASTS: dict[str, Callable[[int], np.ndarray]] = {
    "treatment": lambda count: np.eye(count)[:, 1:],
    "sum": lambda count: np.vstack([np.eye(count - 1), -np.ones(count - 1)]),
    "orthonormal": lambda count: helmert(count).T,
}
_AS_FACTOR = ("C", "factor", "as.factor")
_RENAMED = str.maketrans(
    {"+": "P", "-": "M", "*": "MU", "/": "D", "^": "E", "=": "EQ", "$": "USD"}
    | dict.fromkeys(" ()[],\"'?`", "")
)


class Grouping(NamedTuple):
    """All that varies by one factor. ``correlated`` lists the columns of each LKJ matrix."""

    name: str
    factor: Factor
    columns: dict[str, np.ndarray]
    correlated: tuple[tuple[str, ...], ...]

    @property
    def matrix(self) -> np.ndarray:
        return np.column_stack(list(self.columns.values()))

    @property
    def size(self) -> int:
        return len(self.factor.levels) * len(self.columns)


class _Coding(Encoding):
    """One factor's contrasts. Columns are labelled by their position in ``labels``."""

    def __init__(self, kind: str, levels: tuple[str, ...]) -> None:
        self.kind, self.levels, self.matrix = kind, levels, _CONTRASTS[kind](len(levels))
        numbered = map(str, range(1, len(levels)))
        self.labels = [*levels, *(levels[1:] if kind == "treatment" else numbered)]

    def code_with_intercept(self, levels: list) -> ContrastMatrix:
        return ContrastMatrix(np.eye(len(levels)), list(map(str, range(len(levels)))))

    def code_without_intercept(self, levels: list) -> ContrastMatrix:
        return ContrastMatrix(self.matrix, list(map(str, range(len(levels), len(self.labels)))))


class Designer:
    """Evaluates a formula's variables on the complete rows of a frame."""

    def __init__(self, syntax: Syntax, data: Any, contrasts: Mapping[str, str]) -> None:
        terms = [*syntax.terms, *(term for bar in syntax.bars for term in (*bar.terms, bar.group))]
        texts = [syntax.response, *filter(None, [syntax.trials]), *syntax.offsets]
        texts += [text for term in terms for text in term if text != "Intercept"]
        self.table = Table(
            data, (name for text in texts for name in _columns_in(parse_expression(text)))
        )
        self._contrasts = {name: _read_contrast(kind) for name, kind in contrasts.items()}
        self._codings: dict[str, _Coding] = {}

    def numbers(self, text: str, wrapper: str | None = None) -> np.ndarray:
        """A numeric variable, which may stand inside ``wrapper(...)``."""
        expression = parse_expression(text)
        if wrapper is not None:
            function, arguments, keywords = expression.call()
            if function != wrapper or len(arguments) != 1 or keywords:
                raise ModelError(f"{text!r} is not supported there. Write {wrapper}(column).")
            expression = arguments[0]
        return self._finite(expression)

    def _finite(self, expression: Expression) -> np.ndarray:
        values = np.broadcast_to(
            expression.evaluate(self.table.numbers, _FUNCTIONS), self.table.size
        )
        if (bad := np.flatnonzero(~np.isfinite(values))).size:
            raise ModelError(
                f"{expression.text} is {values[bad[0]]} in {self.table.row(bad[0])}. Correct or "
                "drop such rows."
            )
        return values

    def columns(self, terms: Sequence[Term]) -> dict[str, np.ndarray]:
        """The design matrix of some terms, by column."""
        variables = list(dict.fromkeys(text for term in terms for text in term))
        if not variables:
            return {"Intercept": np.ones(self.table.size)} if terms else {}
        # formulae sees only placeholders, so no text of the user's is ever evaluated by it.
        frame, spelling, labels = {}, {}, []
        for index, text in enumerate(variables):
            frame[f"v{index}"], pattern, suffixes = self._variable(text)
            spelling[text] = pattern.format(index)
            labels.append([(text + suffix).translate(_RENAMED) for suffix in suffixes])
        widths = {
            text: len(self._codings[text].levels) - 1 if text in self._codings else len(names)
            for text, names in zip(variables, labels, strict=True)
        }
        if sum(math.prod(widths[text] for text in term) for term in terms) > MAX_TERMS:
            raise ModelError(
                f"The terms in {variables} need over {MAX_TERMS} coefficients. Make a factor with "
                "many levels a group: (1 | name)."
            )
        skeleton = [":".join(map(spelling.__getitem__, term)) for term in terms if term]
        codings = {
            f"c{at}": self._codings[text]
            for at, text in enumerate(variables)
            if text in self._codings
        }
        matrix = formulae.design_matrices(
            " + ".join([str(int(() in terms)), *skeleton]),
            pd.DataFrame(frame),
            extra_namespace=codings,
        ).common.as_dataframe()

        def rename(label: str) -> str:
            parts = re.findall(r"v(\d+)[^\[:]*(?:\[(\d+)\])?", label)
            return (
                ":".join(labels[int(variable)][int(column or 0)] for variable, column in parts)
                or label
            )

        columns = {rename(label): values.to_numpy(float) for label, values in matrix.items()}
        if len(columns) < matrix.shape[1]:
            raise ModelError(
                f"Two coefficients of {variables} get the same name. Rename a column or a level."
            )
        return columns

    def _variable(self, text: str) -> tuple[Any, str, list[str]]:
        """A variable's values, its spelling for formulae, and the suffixes of its columns."""
        if text == "Intercept":
            return np.ones(self.table.size), "v{}", [""]
        expression = parse_expression(text)
        function, arguments, keywords = expression.call()
        if function == "poly":
            degree: Any = (
                getattr(arguments[1].node, "value", None)
                if len(arguments) == 2 and not keywords
                else None
            )
            if (
                degree not in range(1, 10)
                or len(np.unique(values := self._finite(arguments[0]))) <= degree
            ):
                raise ModelError(
                    f"{text}: write poly(column, degree), with a degree from 1 to 9 and below the "
                    "number of distinct values."
                )
            return (
                values,
                f"poly(v{{}}, {int(degree)})",
                [str(power + 1) for power in range(int(degree))],
            )
        name, kind = expression.name, None
        if function in _AS_FACTOR:
            name, options = (
                arguments[0].name if arguments else None,
                [*arguments[1:], *keywords.values()],
            )
            if name is None or len(options) > 1:
                raise ModelError(
                    f"{text}: write factor(column), or C(column, sum) to choose contrasts."
                )
            kind = _read_contrast(options[0].name) if options else None
        elif name is None or self.table.is_numeric(name):
            return self._finite(expression), "v{}", [""]
        codes, levels = self.table.factor(name)
        if not 2 <= len(levels) <= MAX_TERMS:
            raise ModelError(
                f"The factor {name!r} has {len(levels)} levels, and a predictor needs from 2 to "
                f"{MAX_TERMS}. Drop it, or make it a group."
            )
        coding = self._codings[text] = _Coding(
            kind or self._contrasts.get(name, "treatment"), levels
        )
        return pd.Categorical(codes, ordered=True), "C(v{0}, c{0})", coding.labels

    def groupings(self, bars: Sequence[Bar]) -> list[Grouping]:
        """One `Grouping` for each factor, however many bars name it."""
        result = []
        for group in dict.fromkeys(bar.group for bar in bars):
            name = ":".join(text.strip("`") for text in group)
            own = [(bar, self.columns(bar.terms)) for bar in bars if bar.group == group]
            columns = {key: values for _, part in own for key, values in part.items()}
            if not len(columns) == sum(len(part) for _, part in own) <= MAX_GROUP_COLUMNS:
                raise ModelError(
                    f"The terms for {name!r} repeat a coefficient, or are over "
                    f"{MAX_GROUP_COLUMNS}. "
                    f"Each bar has its own intercept, unless it is written (0 + x | {name})."
                )
            correlated = tuple(tuple(part) for bar, part in own if bar.correlated and len(part) > 1)
            result.append(Grouping(name, self._joint_factor(group), columns, correlated))
        return result

    def _joint_factor(self, group: Term) -> Factor:
        names = [parse_expression(text).name for text in group]
        if None in names or "Intercept" in names:
            raise ModelError(f"Cannot group by {':'.join(group)}. Give a column, a:b or a/b.")
        factors = [self.table.factor(str(name)) for name in names]
        # Levels are told apart by their codes: joined labels could collide.
        rows, codes = np.unique(
            np.column_stack([f.codes for f in factors]), axis=0, return_inverse=True
        )
        levels = (
            "_".join(f.levels[code] for f, code in zip(factors, row, strict=True)) for row in rows
        )
        return Factor(codes.ravel(), tuple(levels))

    def describe_codings(self) -> list[tuple[str, str]]:
        """Each factor's contrasts, for printing. Contrasts given for no factor are refused."""
        factors = [name for text in self._codings for name in _columns_in(parse_expression(text))]
        for name in self._contrasts.keys() - set(factors):
            raise ModelError(
                f"contrasts names {name!r}, which is not a factor in the formula. "
                f"{suggest(name, factors)}"
            )

        def describe(coding: _Coding) -> str:
            rows = (" ".join(f"{value:.3g}" for value in row) for row in coding.matrix)
            table = ", ".join(
                f"{level} = ({row})" for level, row in zip(coding.levels, rows, strict=True)
            )
            shown = table if len(coding.levels) <= 6 else ", ".join(coding.levels)
            return f"{coding.kind} contrasts: {shown}"

        return [(text, describe(coding)) for text, coding in self._codings.items()]


def _read_contrast(given: Any) -> str:
    kind = str(given).casefold().removeprefix("contr.").replace("-", "").replace("_", "")
    kind = "orthonormal" if kind in ("equalprior", "orthonorm") else kind
    if kind not in _CONTRASTS:
        raise ModelError(f"The contrasts {given!r} are unknown. {suggest(given, _CONTRASTS)}")
    return kind


def _columns_in(expression: Expression) -> Iterator[str]:
    function, arguments, _ = expression.call()
    if function in (*_AS_FACTOR, "poly", "trials", "offset"):
        yield from (name for argument in arguments[:1] for name in _columns_in(argument))
    else:
        found: list[str] = []

        def note(name: str) -> np.float64:
            found.append(name)
            return np.float64(1)

        expression.evaluate(note, _FUNCTIONS)
        yield from found
