"""Bayes factors over simulated data sets, and what they say of the method or of the design."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import expit, ndtr

from jaxbf.results._display import Report, exponential, with_error
from jaxbf.results._estimates import Estimate, exp
from jaxbf.results._files import storable

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_LEVEL = 0.01


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Study(Estimate):
    """Arrays with an entry for each data set. Flagged ones count in every summary.

    Attributes
    ----------
    log_bf, mcse
        Of the numerator over the denominator. NaN where a data set could not be fitted.
    cell_problems
        Each data set's problems as one string, which is empty where it is reliable.
    datasets
        For each observed site, its simulated values as (data set, ...).
    """

    log_bf: np.ndarray
    cell_problems: np.ndarray
    numerator: str
    denominator: str
    datasets: Mapping[str, np.ndarray]

    @property
    def reliable(self) -> np.ndarray:
        """Whether each data set passed every diagnostic."""
        return self.cell_problems == ""

    @property
    def bf(self) -> np.ndarray:
        """The Bayes factors. Above 1 they favour the numerator."""
        return exp(self.log_bf)

    def _columns(self) -> dict[str, Any]:
        return {"bf": self.bf, "log_bf": self.log_bf}

    def _subject(self) -> str:
        count = f"{len(self.mcse):,} simulated data sets"
        return f"Bayes factors of {self.numerator} over {self.denominator}, for {count}, were"

    def to_frame(self) -> "pd.DataFrame":
        """A row for each data set."""
        import pandas as pd

        verdict = {"mcse": self.mcse, "reliable": self.reliable, "problems": self.cell_problems}
        frame = pd.DataFrame({"dataset": np.arange(len(self.mcse))} | self._columns() | verdict)
        names = {"numerator": self.numerator, "denominator": self.denominator}
        frame.attrs = names | self._provenance()
        return frame

    def to_xarray(self) -> "xr.Dataset":
        """The same as `to_frame`, along the dimension ``dataset``."""
        frame = self.to_frame()
        return frame.set_index("dataset").to_xarray().assign_attrs(frame.attrs)

    def _closing_facts(self, verdict: str | None = None) -> list[tuple[str, str]]:
        flagged, failed = int((~self.reliable).sum()), int(np.isnan(self.log_bf).sum())
        verdict = f"{flagged:,} of {len(self.mcse):,} data sets NOT RELIABLE, and counted above"
        verdict += f"; {failed:,} of them have no estimate" * bool(failed)
        return super()._closing_facts(verdict if flagged else "every data set reliable")


@storable
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Calibration(Study):
    """A simulation-based check of a Bayes factor.

    Attributes
    ----------
    truth
        1 where the numerator made the data, and 0 where the denominator did.
    """

    truth: np.ndarray
    prior_odds: float

    @property
    def prior_probability(self) -> float:
        """The numerator's."""
        return self.prior_odds / (1 + self.prior_odds)

    @property
    def probability(self) -> np.ndarray:
        """The numerator's posterior probability. Without an estimate, the prior's stands."""
        return expit(np.where(np.isnan(self.log_bf), 0, self.log_bf) + math.log(self.prior_odds))

    @property
    def mean_probability(self) -> float:
        """The mean of `probability`, which should be `prior_probability`."""
        return float(self.probability.mean())

    @property
    def standard_error(self) -> float:
        """Of `mean_probability`."""
        count = len(self.truth)
        return float(self.probability.std(ddof=1) / math.sqrt(count)) if count > 1 else math.nan

    @property
    def p_value(self) -> float:
        """Of the hypothesis that the posterior probabilities are calibrated.

        It joins two tests by Bonferroni's rule: that their mean is the prior probability, and
        Spiegelhalter's (1986) that they are neither too bold nor too timid, which a mean hides.
        It is NaN if no data set has an estimate.
        """
        if np.isnan(self.log_bf).all():
            return math.nan
        chance = self.probability
        spread = math.sqrt(np.sum((1 - 2 * chance) ** 2 * chance * (1 - chance)))
        scores = [
            (self.mean_probability - self.prior_probability) / (self.standard_error + 1e-12),
            np.sum((self.truth - chance) * (1 - 2 * chance)) / (spread + 1e-12),
        ]
        return float(np.minimum(4 * ndtr(-np.max(np.abs(scores))), 1))

    @property
    def passed(self) -> bool:
        """Whether `p_value` is at least 0.01."""
        return self.p_value >= _LEVEL

    def _columns(self) -> dict[str, Any]:
        return {"truth": self.truth} | super()._columns() | {"probability": self.probability}

    def _report(self) -> Report:
        outcome = "passed" if self.passed else "FAILED"
        outcome += f" at the {_LEVEL:.0%} level, p = {self.p_value:.2g}"
        facts = [
            ("data sets", f"{len(self.truth):,}, of which {self.truth.sum():,} from the numerator"),
            ("prior probability", f"{self.prior_probability:.3g}"),
            ("mean posterior", with_error(self.mean_probability, self.standard_error or 1e-5)),
            ("calibration", "undetermined" if math.isnan(self.p_value) else outcome),
            *self._closing_facts(),
        ]
        title = f"Calibration of {self.numerator} over {self.denominator}"
        return Report(title, facts, self.problems)


@storable
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class DesignAnalysis(Study):
    """The Bayes factors that a design gives when the data come from ``truth``.

    Attributes
    ----------
    true_side
        ``"numerator"`` or ``"denominator"``, if the truth is a case of that model.
    threshold
        The Bayes factor, either way, that counts as evidence.
    """

    truth: str
    true_side: str | None
    threshold: float

    @staticmethod
    def check_threshold(threshold: Any) -> None:
        """Internal: refuse a threshold that is not a Bayes factor of 1 or more."""
        if not isinstance(threshold, Real) or not 1 <= float(threshold) < math.inf:
            raise ValueError(f"threshold={threshold!r}: give a Bayes factor from 1, such as 10.")

    def summary(self, threshold: float | None = None) -> "pd.DataFrame":
        """The chance of each outcome, with its standard error and the flagged data sets in it.

        The rows are ``numerator``, ``inconclusive``, ``denominator`` and ``no estimate``, which
        sum to 1, and then ``misleading`` if the true side is known.
        """
        import pandas as pd

        self.check_threshold(threshold := self.threshold if threshold is None else threshold)
        bound = math.log(threshold)
        outcomes = {
            "numerator": self.log_bf > bound,
            "inconclusive": np.abs(self.log_bf) <= bound,
            "denominator": self.log_bf < -bound,
            "no estimate": np.isnan(self.log_bf),
        }
        if self.true_side is not None:
            wrong_side = "denominator" if self.true_side == "numerator" else "numerator"
            outcomes["misleading"] = outcomes[wrong_side]
        members, total = np.array(list(outcomes.values())), len(self.log_bf)
        # Two more data sets each way keep the error of a rare outcome from being 0.
        padded = (members.sum(axis=1) + 2) / (total + 4)
        columns = {
            "chance": members.mean(axis=1),
            "standard_error": np.sqrt(padded * (1 - padded) / (total + 4)),
            "count": members.sum(axis=1),
            "flagged": (members & ~self.reliable).sum(axis=1),
        }
        return pd.DataFrame(columns, index=list(outcomes))

    def _report(self) -> Report:
        words = {
            "numerator": f"BF > {self.threshold:g}",
            "denominator": f"BF < 1/{self.threshold:g}",
        }
        facts = [("data sets", f"{len(self.log_bf):,}, from {self.truth}")]
        if (known := self.log_bf[~np.isnan(self.log_bf)]).size:
            low, middle, high = map(exponential, np.quantile(known, [0.05, 0.5, 0.95]))
            facts += [("BF", f"median {middle}, 90% from {low} to {high}")]
        for outcome, (chance, error, count, flagged) in self.summary().iterrows():
            if count or outcome != "no estimate":
                note = f" ({flagged:,.0f} flagged)" * bool(flagged)
                facts += [(words.get(outcome, outcome), f"{chance:.1%} ± {error:.1%}{note}")]
        title = f"Design analysis of {self.numerator} over {self.denominator}"
        return Report(title, facts + self._closing_facts(), self.problems)
