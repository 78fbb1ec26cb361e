"""Estimates over a grid of inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbf._model.cells import DATASET
from jaxbf._model.wording import brief, listed
from jaxbf.results._display import Report, decimals, exponential
from jaxbf.results._estimates import Estimate, exp
from jaxbf.results._files import storable
from jaxbf.results._fingerprint import Fingerprint
from jaxbf.results._regions import (
    DEFAULT_THRESHOLD,
    UNRELIABLE,
    Region,
    find_regions,
    is_scale,
    moves_with,
    ranges_by_conclusion,
    read_threshold,
)
from jaxbf.results._sentence import name_ratio, short_names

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

    def regions(self, threshold: float = DEFAULT_THRESHOLD) -> "pd.DataFrame":
        """The ranges of the grid's one numeric key over which each conclusion holds.

        Of a table of points whose keys all rise or fall together, it is the first key's.

        Parameters
        ----------
        threshold
            The Bayes factor, for either model, that counts as evidence.

        Returns
        -------
        pandas.DataFrame
            A row for each range, in order, with its ends ``low`` and ``high``, which are
            interpolated between cells. ``favours`` is ``"numerator"``, ``"denominator"`` or
            ``"neither"``; and ``"unreliable"`` from the last reliable cell before a flagged one
            to the first after it.
        """
        import pandas as pd

        limit = read_threshold(threshold)
        if self.log_bf is None:
            raise ValueError(
                "Ranges of evidence need Bayes factors. Give jaxbf.sensitivity a denominator."
            )
        if (key := self._curve_key) is None:
            raise ValueError(
                f"Ranges need a grid that varies one key, over finite numbers, and this one has "
                f"{listed(self.grid)}. Run jaxbf.sensitivity with one value of each other key."
            )
        rows = [(name, *own) for name, curve in self._regions(key, limit).items() for own in curve]
        frame = pd.DataFrame(rows, columns=[self._lead or "", *Region._fields])
        frame.attrs = {"key": key, "threshold": threshold}
        return frame.drop(columns="", errors="ignore")

    @property
    def _lead(self) -> str | None:
        """The key that names the curves, if the first axis lists several."""
        return None

    @property
    def _curve_key(self) -> str | None:
        """The one number that the Bayes factor is a curve in, if it is such a curve."""
        keys = {key: labels(own) for key, own in self.grid.items() if key != self._lead}
        varied = [key for key, own in keys.items() if np.any(own != own[0])] or list(keys)
        if self.log_bf is None or not varied or varied[0] == DATASET:
            return None
        values, count = self.grid[varied[0]], len(self.log_bf) if self._lead else 1
        if not is_scale(values) or count * len(values) != self.log_bf.size:
            return None
        is_path = all(self.is_table and moves_with(values, self.grid[key]) for key in varied[1:])
        return varied[0] if is_path or len(values) == 1 else None

    def _regions(self, key: str, limit: float) -> dict[str, list[Region]]:
        names, values = self.grid[self._lead] if self._lead else [""], self.grid[key]
        arrays: Any = self.log_bf, self.mcse, self.reliable
        curves = zip(names, *(own.reshape(-1, len(values)) for own in arrays), strict=True)
        return {
            name: find_regions(values, log_bf, mcse, reliable, limit)
            for name, log_bf, mcse, reliable in curves
        }

    def _hypotheses(self, curve: str) -> dict[str, str]:
        """What each conclusion of a curve speaks for."""
        return {"numerator": self.numerator, "denominator": str(self.denominator)}

    def _conclusions(self) -> dict[str, list[tuple[str, str]]]:
        """For each curve of more than two points, its conclusions and where they hold."""
        if (key := self._curve_key) is None or len(self.grid[key]) <= 2:
            return {}
        found = self._regions(key, read_threshold(DEFAULT_THRESHOLD))
        return {
            name: [
                (favours, f"{key} {text}") for favours, text in ranges_by_conclusion(own).items()
            ]
            for name, own in found.items()
        }

    def _findings(self) -> list[str]:
        sentences, bar = [], DEFAULT_THRESHOLD
        for name, conclusions in self._conclusions().items():
            states = {"neither": f"between 1/{bar} and {bar}", UNRELIABLE: "not estimated reliably"}
            bounds = {"numerator": f"above {bar}", "denominator": f"below 1/{bar}"}
            states |= {k: f"{bounds[k]}, favouring {x}," for k, x in self._hypotheses(name).items()}
            parts = [f"{states[favours]} for {where}" for favours, where in conclusions]
            parts[-1] = "and " * (len(parts) > 1) + parts[-1]
            text = ("; " if len(parts) > 2 else ", ").join(parts)
            sentences.append(f"The Bayes factor{f' for {name}' * bool(name)} was {text}.")
        return sentences

    def _facts_on_regions(self) -> list[tuple[str, str]]:
        facts, bar = [], DEFAULT_THRESHOLD
        states = {"numerator": f"BF > {bar}", "denominator": f"BF < 1/{bar}"}
        states |= {"neither": f"1/{bar} < BF < {bar}", UNRELIABLE: "NOT RELIABLE"}
        for name, conclusions in self._conclusions().items():
            models = self._hypotheses(name)
            short = short_names(models.values())
            for at, (favours, where) in enumerate(conclusions):
                model = models.get(favours, "neither")
                meaning = f" (favours {short.get(model, model)})" * (favours != UNRELIABLE)
                label = "" if at else name or "evidence"
                facts.append((label, f"{states[favours]} for {where}{meaning}"))
        return facts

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
        facts = [("cells", f"{size:,}{shown}"), *self._facts_on_regions()]
        facts += self._closing_facts(verdict)
        title = f"Marginal likelihood of {self.numerator}"
        if self.denominator is not None:
            title = f"Bayes factor of {name_ratio(self.numerator, self.denominator)}"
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
