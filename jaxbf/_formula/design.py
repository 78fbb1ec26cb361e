"""Design matrices by R's rules, under brms's names."""

import copy
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxbf._errors import ModelError, suggest
from jaxbf._formula.contrasts import (
    Basis,
    Coding,
    code_factor,
    orthogonal_polynomials,
    read_contrasts,
)
from jaxbf._formula.hints import RENAMED
from jaxbf._formula.syntax import MAX_TERMS, Bar, Syntax, Term
from jaxbf._formula.table import Factor, Table
from jaxbf._formula.terms import Design, Effect, Grouping, contrasted_factors
from jaxbf._formula.variables import (
    AS_FACTOR,
    Variable,
    as_r_prints,
    columns_in,
    columns_of,
    formula_functions,
)
from jaxbf._model.expressions import Expression, normalise, parse_expression

MAX_GROUP_COLUMNS = 20


class Designer:
    """Evaluates a formula's variables on the complete rows of a frame.

    With ``is_jzs``, as BayesFactor does: numbers are centred, every factor enters every term by
    orthonormal contrasts, and the columns of a group-level term share a standard deviation.
    """

    def __init__(
        self, syntax: Syntax, data: Any, contrasts: Mapping[str, str], is_jzs: bool = False
    ) -> None:
        self._is_jzs = is_jzs
        self._origin: Designer | None = None
        formulas = [syntax, *syntax.others]
        terms = [term for own in formulas for term in own.terms]
        terms += [x for own in formulas for bar in own.bars for x in (*bar.terms, bar.group)]
        texts = [syntax.response, *(text for own in formulas for text in own.offsets)]
        texts += [text for term in terms for text in term if text != "Intercept"]
        added = {
            (name, key): [own for own in columns_in(expression) if own != "Inf"]
            for name, arguments in syntax.additions.items()
            for key, expression in arguments.items()
            if key != "sigma"
        }
        ends, codes = (added.pop(("cens", key), []) for key in ("y2", "x"))
        self._needed = on_the_right = [*itertools.chain(*added.values()), *columns_of(texts[1:])]
        self.table = Table(data, [*columns_of(texts[:1]), *codes, *on_the_right], ends)
        # A response made of several columns, such as a change from a baseline, may share some.
        if len(own := set(columns_of(texts[:1]))) == 1 and own <= set(on_the_right):
            raise ModelError(
                f"The response {own.pop()!r} is on both sides of the formula, so it would predict "
                "itself. Remove it from the right-hand side."
            )
        self._given = {normalise(name): read_contrasts(kind) for name, kind in contrasts.items()}
        self._variables: dict[str, Variable] = {}
        self._contrasted: set[str] = set()

    def on_rows(self, data: Any) -> "Designer":
        """A designer for other rows, with these rows' levels, centres and scales."""
        other, table = copy.copy(self), Table(data, self._needed)
        if table.num_dropped:
            raise ModelError(
                f"The new rows have missing values, by column: {table.gaps}. Drop or fill them."
            )
        other.table, other._origin, other._variables = table, self, {}
        return other

    def numbers(self, given: str | Expression, may_be_open: bool = False) -> np.ndarray:
        """A numeric variable, which is finite unless it ``may_be_open``, as a bound may."""
        expression = parse_expression(given) if isinstance(given, str) else given

        def column(table: Table, name: str) -> np.ndarray:
            return np.full(table.size, np.inf) if name == "Inf" else table.numbers(name)

        # Unlike predictors, brms computes the response and the offsets from the complete rows.
        values = self._evaluate(expression, column, lambda table: table.size)[-self.table.size :]
        return values if may_be_open else self._finite(expression, values)

    def offset(self, texts: Sequence[str]) -> np.ndarray:
        """The sum of some terms ``offset(x)``."""
        total = np.zeros(self.table.size)
        for text in texts:
            _, arguments, keywords = parse_expression(text).call()
            if len(arguments) != 1 or keywords:
                raise ModelError(
                    f"The offset {text!r} must have exactly one argument. Write offset(column)."
                )
            total += self.numbers(arguments[0])
        return total

    def _evaluate(self, expression: Expression, column_fn: Callable, size_fn: Callable) -> Any:
        """Over the origin's rows, if there is one, and then over these."""
        tables = [self._origin.table, self.table] if self._origin else [self.table]
        values = expression.evaluate(
            lambda name: np.concatenate([column_fn(table, name) for table in tables]),
            formula_functions(size_fn(tables[0])),
        )
        return np.broadcast_to(values, sum(map(size_fn, tables)))

    def _predictor(self, expression: Expression) -> np.ndarray:
        """A numeric variable in every row of the frames, which is where brms scales it."""
        values = self._evaluate(expression, Table.numbers_in_all_rows, lambda x: len(x.kept))
        self._finite(expression, self._own(values))
        return values

    def _own(self, values: np.ndarray) -> np.ndarray:
        """The values of a `_predictor` in this designer's complete rows."""
        return values[-len(self.table.kept) :][self.table.kept]

    def _finite(self, expression: Expression, values: np.ndarray) -> np.ndarray:
        if (bad := np.flatnonzero(~np.isfinite(values))).size:
            raise ModelError(
                f"{expression.text} is {values[bad[0]]} in {self.table.row(bad[0])}. Correct or "
                "drop such rows."
            )
        return values

    def design(self, terms: Sequence[Term], has_intercept: bool) -> Design:
        """The design matrix of some terms. ``has_intercept`` decides how factors are coded."""
        texts = list(dict.fromkeys(text for term in terms for text in term))
        self._variables |= {t: self._variable(t) for t in texts if t not in self._variables}
        factors = {text for text in texts if self._variables[text].coding}
        plans = [
            [(self._variables[text], text in contrasted or self._is_jzs) for text in term]
            for term, contrasted in zip(
                terms, contrasted_factors(terms, factors, has_intercept), strict=True
            )
        ]
        # Not in place, since a designer for other rows begins with the same set.
        self._contrasted = self._contrasted | {v.label for own in plans for v, how in own if how}
        count = sum(math.prod(len(v.suffixes(how)) for v, how in plan) for plan in plans if plan)
        if count > MAX_TERMS:
            raise ModelError(
                f"The terms in {texts} need {count:,} coefficients, and the limit is {MAX_TERMS}. "
                "Use a factor with many levels as a grouping factor instead: (1 | name)."
            )
        parts = [self._term(plan) for plan in plans]
        columns = {name: values for part in parts for name, values in part.columns.items()}
        if len(columns) < count + (() in terms):
            raise ModelError(
                f"Two coefficients of {texts} get the same name. Rename a column or a level; and "
                "write Intercept only as 0 + Intercept."
            )
        return Design(
            columns,
            tuple(effect for part in parts for effect in part.effects),
            tuple(basis for part in parts for basis in part.bases),
        )

    def _term(self, plan: Sequence[tuple[Variable, bool]]) -> Design:
        """One term's columns, from each of its variables and whether it enters by contrasts."""
        suffixes = [variable.suffixes(how) for variable, how in plan]
        arbitrary = {
            at: variable.coding.column
            for at, (variable, how) in enumerate(plan)
            if how and variable.coding and variable.coding.is_arbitrary
        }
        columns, mixed = {}, dict[tuple, list[str]]()
        # In R the first variable's columns change fastest.
        for backwards in itertools.product(*(range(len(own)) for own in reversed(suffixes))):
            indices, values, labels = backwards[::-1], np.ones(self.table.size), []
            for (variable, how), own, index in zip(plan, suffixes, indices, strict=True):
                values = values * variable.column(index, how)
                labels.append(variable.label + own[index])
            name = ":".join(labels).translate(RENAMED) or "Intercept"
            columns[name] = values
            others = tuple(index for at, index in enumerate(indices) if at not in arbitrary)
            mixed.setdefault(others, []).append(name)
        spellings = (
            ":".join(v.label for v, _ in plan),
            ":".join(v.coding.column if v.coding else v.label for v, _ in plan),
        )
        bases = (Basis(min(arbitrary.values()), tuple(n)) for n in mixed.values() if arbitrary)
        effect = Effect(
            tuple(dict.fromkeys(spellings)),
            frozenset(v.label for v, _ in plan),
            tuple(columns),
            all(v.coding for v, _ in plan),
            {v.label: origin for v, how in plan if (how or not v.coding) and (origin := v.origin)},
        )
        return Design(columns, (effect,) if plan else (), tuple(bases))

    def _variable(self, text: str) -> Variable:
        if text == "Intercept":
            return Variable(text, np.ones((self.table.size, 1)))
        expression, label = parse_expression(text), as_r_prints(text)
        function, arguments, keywords = expression.call()
        if function == "poly":
            return Variable(label, self._polynomials(expression))
        if self._origin and (coding := self._origin._variables[text].coding):
            codes, levels = self.table.factor(coding.column).after(coding.levels)
            if levels != coding.levels:
                raise ModelError(
                    f"The column {coding.column!r} has the new level {levels[-1]!r}, for which the "
                    f"model has no coefficient. {suggest(levels[-1], coding.levels)}"
                )
            return Variable(label, codes, coding)
        name, contrasts = expression.name, None
        if function in AS_FACTOR:
            name = arguments[0].name if arguments else None
            options = [option.name for option in (*arguments[1:], *keywords.values())]
            if name is None or len(options) > 1 or None in options:
                raise ModelError(
                    f"{text}: write factor(column), or C(column, sum) to choose contrasts."
                )
            contrasts = read_contrasts(options[0]) if options else None
        elif name is None or self._origin or self.table.is_numeric(name):
            values, first = self._predictor(expression), (self._origin or self).table.kept
            centre = values[: len(first)][first].mean() if self._is_jzs else 0
            return Variable(label, self._own(values)[:, None] - centre)
        # brms finds a factor's levels before it drops incomplete rows, and those of text after.
        is_factor = function is not None or self.table.is_categorical(name)
        codes, levels = self.table.factor(name, of_all_rows=is_factor)
        if not 2 <= len(levels) <= MAX_TERMS:
            raise ModelError(
                f"The factor {name!r} has {len(levels)} levels, and a predictor needs from 2 to "
                f"{MAX_TERMS}. Remove it from the formula, or if it has many levels, use it as a "
                f"grouping factor: (1 | {name})."
            )
        if contrasts is not None and self._is_jzs:
            raise ModelError(
                f'priors="jzs" chooses the contrasts. Write factor({name}) for {text}.'
            )
        if contrasts is None:
            contrasts = self._given.get(name, "orthonormal" if self._is_jzs else "treatment")
        return Variable(label, codes, code_factor(name, levels, contrasts))

    def _polynomials(self, expression: Expression) -> np.ndarray:
        _, arguments, keywords = expression.call()
        degree: Any = None
        if len(arguments) == 2 and not keywords:
            degree = getattr(arguments[1].node, "value", None)
        if degree in range(1, 10):
            values = self._predictor(arguments[0])
            known = np.isfinite(values)
            count = int(known[: len((self._origin or self).table.kept)].sum())
            if len(np.unique(values[known][:count])) > degree:
                columns = np.zeros((len(values), int(degree)))
                columns[known] = orthogonal_polynomials(values[known], int(degree), count)
                return self._own(columns)
        raise ModelError(
            f"{expression.text}: write poly(column, degree), with a degree from 1 to 9 and below "
            "the number of distinct values."
        )

    def groupings(self, bars: Sequence[Bar]) -> list[Grouping]:
        """One `Grouping` for each factor, however many bars name it."""
        result = []
        for group in dict.fromkeys(bar.group for bar in bars):
            name = ":".join(text.strip("`") for text in group)
            own = [(b, self.design(b.terms, () in b.terms)) for b in bars if b.group == group]
            columns = {key: values for _, part in own for key, values in part.columns.items()}
            if not len(columns) == sum(len(part.columns) for _, part in own) <= MAX_GROUP_COLUMNS:
                raise ModelError(
                    f"The group-level terms for {name!r} repeat a coefficient, or have more than "
                    f"{MAX_GROUP_COLUMNS} coefficients. Each (... | {name}) includes an intercept, "
                    f"so write all but the first as (0 + x | {name}), or remove some slopes."
                )
            for basis in (basis for _, part in own for basis in part.bases if not self._is_jzs):
                raise basis.refusal(
                    f"slopes by {name!r} that have a standard deviation for each contrast",
                    f"Write (1 | {name}) + (1 | {name}:{basis.column}), which treats the levels "
                    f"alike, or C({basis.column}, sum) in the group-level term",
                )
            correlated = tuple(
                tuple(part.columns) for bar, part in own if bar.correlated and len(part.columns) > 1
            )
            effects = tuple(effect for _, part in own for effect in part.effects)
            shared = {c: _shared_label(e, name) for e in effects if self._is_jzs for c in e.columns}
            scales = tuple(f"sd_{name}__{shared.get(column, column)}" for column in columns)
            correlated = () if self._is_jzs else correlated
            factor = self._joint_factor(group)
            result.append(Grouping(name, factor, columns, correlated, effects, scales))
        return result

    def _joint_factor(self, group: Term) -> Factor:
        names = [parse_expression(text).name for text in group]
        if None in names or "Intercept" in names:
            raise ModelError(
                f"Cannot group by {':'.join(group)}. After the |, write a column's name, or "
                "columns joined as a:b or a/b."
            )
        factors = [self.table.factor(str(name)) for name in names]
        # Levels are told apart by their codes: joined labels could collide.
        rows, codes = np.unique(
            np.column_stack([f.codes for f in factors]), axis=0, return_inverse=True
        )
        levels = (
            "_".join(f.levels[code] for f, code in zip(factors, row, strict=True)) for row in rows
        )
        found = Factor(codes.ravel(), tuple(levels))
        return found.after(self._origin._joint_factor(group).levels) if self._origin else found

    def used_contrasts(self) -> dict[str, Any]:
        """The given contrasts that a factor took. A larger model may have use for the others."""
        factors = [v.coding.column for v in self._variables.values() if v.coding]
        numeric = [t for t, v in self._variables.items() if not v.coding and t != "Intercept"]
        for name in (name for name in self._given if name not in factors):
            if name not in self.table.names:
                raise ModelError(
                    f"contrasts names {name!r}, which is not a column of the data. "
                    f"{suggest(name, factors or self.table.names)}"
                )
            if name in columns_of(numeric):
                raise ModelError(
                    f"contrasts names {name!r}, which this formula uses as a number. Write "
                    f"factor({name}) in the formula, or remove that entry."
                )
        return {name: given for name, given in self._given.items() if name in factors}

    @property
    def codings(self) -> dict[str, Coding]:
        """Those of the factors that enter some term by contrasts, and not only level by level."""
        used = {text: v for text, v in self._variables.items() if v.label in self._contrasted}
        return {text: v.coding for text, v in used.items() if v.coding}


def _shared_label(effect: Effect, group: str) -> str:
    if not effect.is_categorical:
        raise ModelError(
            f'priors="jzs" has group-level slopes only for factors, and {effect.labels[0]!r} by '
            f"{group!r} is numeric. Write it with factor(), or give priors of your own."
        )
    return effect.labels[0].translate(RENAMED)
