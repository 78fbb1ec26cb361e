"""How fast a Bayes factor changes with each input."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbf._model.wording import brief, listed
from jaxbf.results._display import Report
from jaxbf.results._estimates import Estimate
from jaxbf.results._files import storable
from jaxbf.results._sentence import name_ratio

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr


@storable
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Influence(Estimate):
    """Arrays with an entry for each of ``inputs``.

    Attributes
    ----------
    value
        The input's value, at which the derivative is taken.
    slope, mcse
        The derivative of the log Bayes factor, or without a denominator of the log marginal
        likelihood, for each unit of the input; and its Monte Carlo standard error.
    input_problems
        Each input's problems as one string, which is empty where it is reliable.
    skipped
        The scalar inputs that have no derivative, such as counts and switches.
    """

    inputs: tuple[str, ...]
    value: np.ndarray
    slope: np.ndarray
    input_problems: np.ndarray
    skipped: tuple[str, ...]
    numerator: str
    denominator: str | None

    @property
    def reliable(self) -> np.ndarray:
        """Whether each slope passed every diagnostic."""
        return self.input_problems == ""

    @property
    def elasticity(self) -> np.ndarray:
        """The percentage by which the Bayes factor changes if an input grows by 1%.

        It puts scales of different sizes on one footing. For a location, use ``slope``.
        """
        return np.where(self.value == 0, np.nan, self.slope * self.value)

    def to_frame(self) -> "pd.DataFrame":
        """A row for each input."""
        import pandas as pd

        names = "value", "slope", "mcse", "elasticity", "reliable"
        columns = {name: getattr(self, name) for name in names}
        frame = pd.DataFrame({"input": self.inputs} | columns | {"problems": self.input_problems})
        frame.attrs = self._provenance()
        return frame

    def to_xarray(self) -> "xr.Dataset":
        """A data set with the dimension ``input``."""
        return self.to_frame().set_index("input").to_xarray().assign_attrs(self._provenance())

    def _subject(self) -> str:
        quantity = f"Bayes factor of {self.numerator} over {self.denominator}"
        if self.denominator is None:
            quantity = f"marginal likelihood of {self.numerator}"
        return f"The derivatives of the log {quantity} with respect to {listed(self.inputs)} were"

    def _accuracy(self) -> str:
        error = np.fmax.reduce(self.mcse)
        return f", with Monte Carlo standard errors of at most {error:.2g}" * bool(error > 0)

    def _report(self) -> Report:
        table: Any = self.to_frame().drop(columns="problems")
        formats: dict[str, Any] = {
            "value": brief,
            "slope": "{:.4g}".format,
            "mcse": "{:.2g}".format,
        }
        formats["elasticity"] = lambda x: "" if np.isnan(x) else f"{round(x, 2) + 0:.2f}"
        for name, text_fn in formats.items():
            table[name] = table[name].map(text_fn)
        table["reliable"] = np.where(self.reliable, "yes", "NO")
        facts = [("no derivative", ", ".join(self.skipped))] * bool(self.skipped)
        title = f"Derivatives of the log marginal likelihood of {self.numerator}"
        if self.denominator is not None:
            ratio = name_ratio(self.numerator, self.denominator)
            title = f"Derivatives of the log Bayes factor of {ratio}"
        return Report(title, [*facts, *self._closing_facts()], self.problems, table)
