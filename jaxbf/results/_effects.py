"""A Bayes factor for each term of a formula, and the sub-models behind them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from jaxbf.results._display import Report
from jaxbf.results._files import storable
from jaxbf.results._sensitivity import Sensitivity, axes_of

TERM, MODEL = "term", "model"


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class _Listed(Sensitivity):
    """Estimates whose first axis lists names, before any axes of a grid."""

    @property
    def _lead(self) -> str:
        return next(iter(self.grid))

    @property
    def _axes(self) -> dict[str, int]:
        return axes_of(self.grid, self.is_table, self._lead)

    @property
    def _num_shown(self) -> int:
        return max(len(self.log_ml), super()._num_shown)

    def _titled(self, title: str) -> Report:
        report, keys = super()._report(), list(self.grid)[1:]
        if keys:
            return report._replace(title=f"{title}, by {', '.join(keys)}")
        verdict = "verdict", "NOT RELIABLE" if self.problems else "reliable"
        return report._replace(title=title, facts=[*report.facts[1:-1], verdict])


@storable
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SubModels(_Listed):
    """Each sub-model over the full one, which comes first, along the axis ``model``."""

    @property
    def probability(self) -> np.ndarray:
        """After the data, if these are the only models and were equally likely before."""
        assert self.log_bf is not None
        return softmax(self.log_bf, axis=0)

    def _columns(self) -> dict[str, Any]:
        return {"probability": self.probability} | super()._columns()

    def _conclusions(self) -> dict[str, list[tuple[str, str]]]:
        # There may be hundreds of curves, and it is the terms that are tested.
        return {}

    def _report(self) -> Report:
        report = self._titled(f"Each sub-model over {self.denominator}")
        assert report.table is not None
        report.table["probability"] = report.table["probability"].map("{:.3g}".format)
        return report


@storable
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Effects(_Listed):
    """Bayes factors in favour of each term, along the axis ``term`` and those of any grid.

    Attributes
    ----------
    average
        ``None``, ``"all"`` or ``"matched"``, as in `jaxbf.effects`.
    models
        The sub-models' own estimates, errors and verdicts.
    notes
        For which values of other predictors a term was tested, where that is not their average.
    """

    average: str | None
    models: SubModels
    notes: tuple[str, ...] = ()

    @property
    def terms(self) -> tuple[str, ...]:
        """The terms, in the order of the first axis."""
        return tuple(self.grid[TERM])

    def _columns(self) -> dict[str, Any]:
        return {name: own for name, own in super()._columns().items() if name != "log_ml"}

    def _hypotheses(self, curve: str) -> dict[str, str]:
        return {"numerator": "the term", "denominator": "its absence"}

    @property
    def _title(self) -> str:
        if self.average is None:
            return f"Bayes factors of {self.numerator} over that model without each term"
        which = f"{self.average} {len(self.models.log_ml)}" if self.average == "all" else "matched"
        return f"Inclusion Bayes factors over {which} sub-models of {self.numerator}"

    def _subject(self) -> str:
        keys = " and ".join(list(self.grid)[1:])
        where = f", at {self.log_ml[0].size:,} values of {keys}," * bool(keys)
        return f"{self._title}{where} were"

    def _report(self) -> Report:
        report = self._titled(self._title)
        return report._replace(facts=[*(("note", text) for text in self.notes), *report.facts])
