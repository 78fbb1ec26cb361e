"""A data frame as people have it, read column by column."""

import datetime
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxbf._errors import ModelError, suggest
from jaxbf._model.expressions import normalise

_NUMERAL = re.compile(r"[-+\u2212$€£]?\s*(\d[\d.,'\s]*|[.,]\d+)([eE][-+]?\d+)?\s*%?")
_ON_A_SCALE = (
    *(datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64),
    *(pd.Period, pd.Interval, pd.DateOffset, complex),
)


class Factor(NamedTuple):
    """Each row's level, as an index into ``levels``."""

    codes: np.ndarray
    levels: tuple[str, ...]

    def after(self, known: tuple[str, ...]) -> "Factor":
        """The same rows, with these levels first, in whatever case, and then any others."""
        places = {level.casefold(): at for at, level in enumerate(known)}
        new = [level for level in self.levels if level.casefold() not in places]
        places |= {level.casefold(): at for at, level in enumerate(new, len(known))}
        numbers = np.array([places[level.casefold()] for level in self.levels])
        return Factor(numbers[self.codes], (*known, *new))


class Table:
    """The rows of a frame that are complete in some columns. The ``optional`` ones may have gaps.

    Attributes
    ----------
    names
        Of all the frame's columns.
    kept
        For each row of the frame, whether it is complete.
    num_dropped
        The rows left out.
    dropped
        Digests of their labels and of their contents, to tell whether two tables left out the same.
    """

    def __init__(self, data: Any, names: Iterable[str], optional: Iterable[str] = ()) -> None:
        frame = _as_pandas(data)
        self.names = known = [normalise(name) for name in frame.columns]
        columns = {}
        for name in dict.fromkeys([*(names := list(names)), *optional]):
            if known.count(name) > 1:
                raise ModelError(f"The data have several columns called {name!r}. Rename them.")
            if name not in known:
                raise ModelError(f"The data have no column {name!r}. {suggest(name, known)}")
            columns[name] = _strip(frame.iloc[:, known.index(name)])
        missing = {name: columns[name].isna().to_numpy() for name in names}
        self.kept = ~np.any([np.zeros(len(frame), bool), *missing.values()], axis=0)
        self._whole_columns = columns
        self._columns = {name: column[self.kept] for name, column in columns.items()}
        self._labels = frame.index[self.kept]
        self.size, self.num_dropped = int(self.kept.sum()), int((~self.kept).sum())
        self.gaps = {name: int(gaps.sum()) for name, gaps in missing.items() if gaps.any()}
        lost = frame[~self.kept].dropna(how="all").astype(str)
        digests = (pd.util.hash_pandas_object(part, index=False) for part in (lost.index, lost))
        self.dropped = tuple(int(digest.sum()) for digest in digests) if len(lost) else ()
        if not self.size:
            raise ModelError(
                f"The data have no complete row. Missing values by column: {self.gaps}."
            )

    def row(self, position: Any) -> str:
        """A row's label in the user's frame, for a message."""
        return f"row {self._labels[position]}"

    def is_numeric(self, name: str) -> bool:
        """Whether a column holds numbers, and not levels. Numbers held as text are refused."""
        column = self._columns[name].dropna()
        for value in () if column.dtype.kind in "biuf" else column.drop_duplicates():
            if isinstance(value, _ON_A_SCALE):
                raise ModelError(
                    f"The column {name!r} holds {type(value).__name__} values, such as {value}. "
                    f"Convert it to real numbers, or write factor({name}) for a coefficient for "
                    "each value."
                )
        if self.is_categorical(name):
            # Whole numbers are plausible labels. Fractions are more likely a column read wrongly.
            texts = [
                text for text in map(_label, column.unique()) if not text.lstrip("-").isdigit()
            ]
        elif pd.api.types.infer_dtype(column) in (
            "integer",
            "floating",
            "mixed-integer-float",
            "decimal",
        ):
            return True
        else:
            texts = [str(value) for value in column.unique()]
        numerals = [text for text in texts if _NUMERAL.fullmatch(text)]
        if 2 * len(numerals) > len(texts):
            odd = next(
                (t for t in texts if t not in numerals),
                next((t for t in numerals if "," in t), numerals[0]),
            )
            raise ModelError(
                f"The column {name!r} holds numbers as text or as categories, such as {odd!r}. "
                "Convert it, with pandas.to_numeric or read_csv(decimal=','); if they are labels, "
                f"write factor({name})."
            )
        return False

    def numbers(self, name: str) -> np.ndarray:
        """A column as floats."""
        column = self._columns[name]
        if not self.is_numeric(name):
            column = column.astype(object)
            if not all(
                isinstance(value, int | float | np.number | np.bool_)
                for value in column.dropna().unique()
            ):
                raise ModelError(
                    f"The column {name!r} must hold numbers, but has values such as "
                    f"{column.iloc[0]!r}. Recode it as numbers, or check that it is the right "
                    "column."
                )
        return column.to_numpy(float, na_value=np.nan)

    def numbers_in_all_rows(self, name: str) -> np.ndarray:
        """A column as floats, with the incomplete rows too, and NaN where it has no number."""
        values, lost = np.empty(len(self.kept)), self._whole_columns[name][~self.kept]
        values[self.kept] = self.numbers(name)
        lost = pd.to_numeric(lost.astype(object), errors="coerce")
        values[~self.kept] = lost.to_numpy(float, na_value=np.nan)
        return values

    def is_categorical(self, name: str) -> bool:
        """Whether a column has levels of its own, as a factor in R has."""
        return isinstance(self._columns[name].dtype, pd.CategoricalDtype)

    def is_ordered(self, name: str) -> bool:
        """Whether a column is categorical, with levels that are said to be in order."""
        return self.is_categorical(name) and self._columns[name].cat.ordered

    def has_labels(self, name: str) -> bool:
        """Whether a column holds text or truth values, and no numbers."""
        if self.is_ordered(name):
            return not all(isinstance(x, int | float) for x in self._columns[name].tolist())
        values = self._columns[name].unique()
        return not self.is_numeric(name) and all(
            isinstance(x, str | bool | np.bool_) for x in values
        )

    def to_frame(self) -> pd.DataFrame:
        """The complete rows of the columns that were read."""
        return pd.DataFrame({name: own.array for name, own in self._columns.items()}, self._labels)

    def factor(self, name: str, of_all_rows: bool = False) -> Factor:
        """A column as the levels in use: in a categorical's own order, and otherwise sorted.

        With ``of_all_rows``, a level counts even if only incomplete rows have it.
        """
        column = (self._whole_columns if of_all_rows else self._columns)[name]
        codes, values = pd.factorize(
            column.astype(object) if column.dtype == "string" else column, sort=True
        )
        labels = [_label(value) for value in values]
        order = list(range(len(labels)))
        if not self.is_categorical(name) and all(isinstance(v, str) for v in values):
            order.sort(key=lambda at: labels[at].casefold())
        seen: dict[str, str] = {}
        for label in labels:
            if label.casefold() in seen:
                raise ModelError(
                    f"The column {name!r} has the levels {seen[label.casefold()]!r} and {label!r}. "
                    "Spell them alike if they are one level, and rename one if they are two."
                )
            seen[label.casefold()] = label
        codes = codes[self.kept] if of_all_rows else codes
        return Factor(np.argsort(order)[codes], tuple(labels[at] for at in order))


def _as_pandas(data: Any) -> pd.DataFrame:
    if hasattr(data, "to_pandas"):
        data = data.to_pandas()
    if not isinstance(data, pd.DataFrame | Mapping):
        raise TypeError(
            f"data is a {type(data).__name__}. Give a pandas, polars or Arrow table, such as "
            "pandas.read_csv(path)."
        )
    return pd.DataFrame(data)


def _strip(column: pd.Series) -> pd.Series:
    """A column whose text has no outer spaces, and is missing where it is blank."""

    def clean(value: Any) -> Any:
        return normalise(value) or None if isinstance(value, str) else value

    if column.dtype.kind in "biufcmM":
        return column
    cleaned = column.astype(object).map(clean).astype(object)
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return cleaned
    levels = [
        level for level in dict.fromkeys(map(clean, column.cat.categories)) if level is not None
    ]
    return cleaned.astype(pd.CategoricalDtype(levels, column.cat.ordered))


def _label(value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return f"{value:.15g}" if isinstance(value, float) else str(value)
