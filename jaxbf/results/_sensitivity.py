"""Estimates over a grid of inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbf._model.cells import DATASET
from jaxbf._model.wording import brief
from jaxbf.results._display import Report, decimals, exponential
from jaxbf.results._estimates import Estimate, exp
from jaxbf.results._files import storable
from jaxbf.results._fingerprint import Fingerprint

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

RESERVED = ("bf", "log_bf", "log_ml", "mcse", "reliable", "problems", "point")
_ROWS_SHOWN = 15


@storable
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Sensitivity(Estimate):
    """Marginal likelihoods, and Bayes factors, over a grid.

    Arrays have one axis for each grid key, in order, or a single axis for a table of points.

    Attributes
    ----------
    grid
        Each key's values: along its own axis, or with ``is_table`` at every point.
    log_ml
        The numerator's log marginal likelihood, which is NaN under an improper prior.
    log_bf
        The log Bayes factor of the numerator over the denominator, or ``None`` without one.
    mcse
        The error of ``log_bf`` if there is one, and otherwise of ``log_ml``. Cells that share
        draws or a denominator share part of their error.
    cell_problems
        Each cell's problems as one string, which is empty where it is reliable.
    observations
        A hash of the data, for a closed form that may yet be divided by another.
    """

    grid: Mapping[str, np.ndarray]
    is_table: bool
    log_ml: np.ndarray
    log_bf: np.ndarray | None
    cell_problems: np.ndarray
    numerator: str
    denominator: str | None
    observations: Fingerprint | None = None

    @property
    def reliable(self) -> np.ndarray:
        """Whether each cell passed every diagnostic."""
        return self.cell_problems == ""

    @property
    def bf(self) -> np.ndarray | None:
        """The Bayes factors. Above 1 they favour the numerator."""
        return None if self.log_bf is None else exp(self.log_bf)

    @property
    def _axes(self) -> dict[str, int]:
        return axes_of(self.grid, self.is_table)

    @property
    def _num_shown(self) -> int:
        return _ROWS_SHOWN

    def _columns(self) -> dict[str, Any]:
        ratios = {} if self.log_bf is None else {"bf": self.bf, "log_bf": self.log_bf}
        verdict = {"mcse": self.mcse, "reliable": self.reliable, "problems": self.cell_problems}
        return ratios | {"log_ml": self.log_ml} | verdict

    def _subject(self) -> str:
        what = f"Bayes factors of {self.numerator} over {self.denominator}"
        what = f"Marginal likelihoods of {self.numerator}" if self.log_bf is None else what
        return f"{what}, at {self.log_ml.size:,} values of {' and '.join(self.grid)}, were"

    def _provenance(self) -> dict[str, Any]:
        names = {"numerator": self.numerator, "denominator": self.denominator}
        return {key: name for key, name in names.items() if name} | super()._provenance()

    def _rows(self, rows: np.ndarray) -> "pd.DataFrame":
        import pandas as pd

        indices = np.unravel_index(rows, self.log_ml.shape)
        axes = self._axes
        if len(indices) > len(set(axes.values())):
            # A closed form over arrays of any shape lists every point.
            indices, axes = (*indices, rows), dict.fromkeys(axes, -1)
        keys = {key: labels(values)[indices[axes[key]]] for key, values in self.grid.items()}
        frame = pd.DataFrame(
            keys | {name: array.reshape(-1)[rows] for name, array in self._columns().items()}
        )
        frame.attrs = self._provenance()
        return frame

    def to_frame(self) -> "pd.DataFrame":
        """A row for each cell: the grid keys, the estimates, and the verdict."""
        return self._rows(np.arange(self.log_ml.size))

    def to_xarray(self) -> "xr.Dataset":
        """A data set with a dimension for each grid key, or the dimension ``point`` for a table."""
        import xarray as xr

        axes = self._axes
        last = max(axes.values())
        dim_of = {key: "point" if self.is_table and at == last else key for key, at in axes.items()}
        coords = {key: (dim_of[key], labels(values)) for key, values in self.grid.items()}
        sizes = {dim_of[key]: len(values) for key, values in self.grid.items()}
        variables = {
            name: (tuple(sizes), array.reshape(*sizes.values()).copy())
            for name, array in self._columns().items()
        }
        return xr.Dataset(variables, coords, self._provenance())

    def _report(self) -> Report:
        size, flagged = self.log_ml.size, int((~self.reliable).sum())
        rows = np.unique(np.linspace(0, size - 1, self._num_shown).round().astype(int))
        table = self._rows(rows).drop(columns="problems")
        if self.log_bf is not None and np.isnan(self.log_ml).all():
            table = table.drop(columns="log_ml", errors="ignore")
        digits = decimals(float(np.max(self.mcse, where=np.isfinite(self.mcse), initial=0)))
        for key in self.grid:
            table[key] = [value if isinstance(value, str) else brief(value) for value in table[key]]
        if self.log_bf is not None:
            table["bf"] = table["log_bf"].map(exponential)
        for name in table.columns.intersection(["log_bf", "log_ml", "mcse"]):
            table[name] = [f"{value:.{digits}f}" for value in table[name]]
        table["reliable"] = np.where(table["reliable"], "yes", "NO")

        shown = f", of which {len(rows)} are shown" if len(rows) < size else ""
        verdict = (
            f"{flagged:,} of {size:,} cells NOT RELIABLE" if flagged else "every cell reliable"
        )
        facts = [("cells", f"{size:,}{shown}"), *self._closing_facts(verdict)]
        title = f"Marginal likelihood of {self.numerator}"
        if self.denominator is not None:
            title = f"Bayes factor of {self.numerator} over {self.denominator}"
        return Report(f"{title}, by {', '.join(self.grid)}", facts, self.problems, table)


@storable
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class NormalEffects(Sensitivity):
    """Bayes factors from a published estimate, with each prior's normal posterior."""

    posterior_mean: np.ndarray
    posterior_sd: np.ndarray

    def _columns(self) -> dict[str, Any]:
        return {
            "posterior_mean": self.posterior_mean,
            "posterior_sd": self.posterior_sd,
        } | super()._columns()


def axes_of(grid: Mapping[str, np.ndarray], is_table: bool, first: str = DATASET) -> dict[str, int]:
    """The axis along which each key varies. Only the key ``first`` precedes a table's one axis."""
    lead = int(next(iter(grid), None) == first)
    return {key: min(at, lead) if is_table else at for at, key in enumerate(grid)}


def labels(values: np.ndarray) -> np.ndarray:
    """A grid key's values as one entry each: numbers and strings as they are, others as text."""
    if values.ndim == 1 and (values.dtype != object or all(isinstance(v, str) for v in values)):
        return values
    return np.array([v if isinstance(v, str) else brief(v) for v in values], dtype=object)
