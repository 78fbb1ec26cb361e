"""A marginal likelihood and a Bayes factor, each with its error and its verdict."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxbf._model.wording import listed
from jaxbf.results._display import Report, exponential, with_error
from jaxbf.results._files import storable
from jaxbf.results._fingerprint import Fingerprint
from jaxbf.results._modes import facts_on_modes, frame_of_modes
from jaxbf.results._result import Result
from jaxbf.results._sentence import (
    name_method,
    name_ratio,
    name_software,
    short_names,
    write_paragraph,
)

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_JEFFREYS = ((100, "decisive"), (32, "very strong"), (10, "strong"), (3, "substantial"))


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Estimate(Result):
    """What every estimate carries, beside the verdict and the provenance of a `Result`.

    Attributes
    ----------
    mcse
        The Monte Carlo standard error, on the log scale.
    method
        How it was made.
    factors
        The factors that were counted as likelihood, with whatever constants they have.
    num_draws
        The draws behind it, without those of warm-up.
    """

    mcse: Any
    method: str
    factors: tuple[str, ...] = ()
    num_draws: int = 0

    def methods_sentence(self) -> str:
        """Text for a paper: the estimator, draws, error, seed, versions, models and priors.

        An argument that a prior computes with JAX shows as ``...``, for you to fill in.
        """
        count, draws = np.size(self.mcse), f" from {self.num_draws:,} draws" * bool(self.num_draws)
        seed = f", seed {self.seed}" * bool(self.seed is not None and np.any(self.mcse != 0))
        flagged = count - int(np.sum(self.reliable))
        share = f"{flagged:,} of the {count:,} estimates" if count > 1 else "The estimate"
        opening = (
            f"{self._subject()} {name_method(self.method)}{draws}{self._accuracy()}, using "
            f"{name_software(self.versions)}{seed}."
        )
        closing = [f"{share} failed a diagnostic check."] * bool(flagged)
        if self.factors:
            closing.insert(0, f"The likelihood included {listed(map(repr, self.factors))}.")
        return write_paragraph(
            [opening, *self._findings()], self.descriptions, self.priors, closing
        )

    def _accuracy(self) -> str:
        error, bound = (
            float(np.fmax.reduce(self.mcse, axis=None)),
            "at most " * (np.size(self.mcse) > 1),
        )
        return f", with a Monte Carlo standard error of {bound}{error:.2g} on the log scale" * (
            error > 0
        )

    def _findings(self) -> list[str]:
        return []

    def _subject(self) -> str:
        raise NotImplementedError

    def _columns(self) -> dict[str, Any]:
        raise NotImplementedError

    def _provenance(self) -> dict[str, Any]:
        factors = {"factors": ", ".join(self.factors)} if self.factors else {}
        return (
            {"method": self.method} | factors | ({} if self.seed is None else {"seed": self.seed})
        )

    def _closing_facts(self, verdict: str | None = None) -> list[tuple[str, str]]:
        seed = "" if self.seed is None else f", seed {self.seed}"
        verdict = verdict or ("NOT RELIABLE" if self.problems else "reliable")
        factors = [("factors", f"{', '.join(self.factors)} (counted as likelihood)")]
        return [*factors * bool(self.factors), ("method", self.method + seed), ("verdict", verdict)]

    def to_frame(self) -> "pd.DataFrame":
        """A table of one row."""
        import pandas as pd

        verdict = {
            "mcse": self.mcse,
            "reliable": self.reliable,
            "problems": " ".join(self.problems),
        }
        return pd.DataFrame([self._columns() | verdict])

    def to_xarray(self) -> "xr.Dataset":
        """The same as `to_frame`, as a data set without dimensions."""
        return self.to_frame().to_xarray().isel(index=0, drop=True).assign_attrs(self._provenance())


@storable
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class MarginalLikelihood(Estimate):
    """The log marginal likelihood ``log_ml`` of the model called ``name``.

    Attributes
    ----------
    observations
        A hash of the data, by which a Bayes factor against other data is refused.
    priors_from_data
        For a formula, the parameters whose default prior was computed from the response.
    """

    log_ml: float
    name: str
    observations: Fingerprint
    priors_from_data: tuple[str, ...] | None = None

    @property
    def modes(self) -> "pd.DataFrame":
        """Each mode found, with its ``share`` of the mass, and if there are several, its place."""
        return frame_of_modes(self.diagnostics)

    def _subject(self) -> str:
        return f"The marginal likelihood of {self.name} was"

    def _columns(self) -> dict[str, Any]:
        return {"model": self.name, "log_ml": self.log_ml}

    def _report(self) -> Report:
        facts = [("log ML", with_error(self.log_ml, self.mcse))]
        facts += [*facts_on_modes(self.diagnostics), *self._closing_facts()]
        return Report(f"Marginal likelihood of {self.name}", facts, self.problems)


@storable
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class BayesFactor(Estimate):
    """The log Bayes factor ``log_bf`` of the model ``numerator`` over the model ``denominator``."""

    log_bf: float
    numerator: str
    denominator: str

    @property
    def bf(self) -> float:
        """The Bayes factor. Above 1 it favours the numerator."""
        return exp(self.log_bf)

    @property
    def label(self) -> str:
        """Jeffreys' word for the evidence, for whichever model is favoured. A reading aid only."""
        if math.isnan(self.log_bf):
            return "undetermined"
        words = (word for bound, word in _JEFFREYS if abs(self.log_bf) >= math.log(bound))
        return next(words, "not worth more than a bare mention")

    def posterior_odds(self, prior_odds: Any = 1.0) -> Any:
        """The odds of the numerator over the denominator after the data."""
        return exp(self._log_odds(prior_odds))

    def posterior_probability(self, prior_odds: Any = 1.0) -> Any:
        """The probability of the numerator after the data, if one of the two models is true."""
        return exp(-np.logaddexp(0, -self._log_odds(prior_odds)))

    def _details(self) -> list[tuple[str, str]]:
        return []

    def _subject(self) -> str:
        return f"The Bayes factor of {self.numerator} over {self.denominator} was"

    def _log_odds(self, prior_odds: Any) -> Any:
        odds = np.asarray(prior_odds)
        if odds.dtype.kind not in "iuf" or not np.all((odds > 0) & np.isfinite(odds)):
            raise ValueError(
                f"prior_odds={prior_odds!r}: give a positive number, the prior probability of the "
                "numerator over that of the denominator."
            )
        return self.log_bf + np.log(odds)

    def _columns(self) -> dict[str, Any]:
        names = {"numerator": self.numerator, "denominator": self.denominator}
        return names | {"bf": self.bf, "log_bf": self.log_bf}

    def _report(self) -> Report:
        low, high = (exponential(self.log_bf + z * self.mcse) for z in (-1.96, 1.96))
        interval = f"  (95% Monte Carlo interval {low} to {high})" if low != high else ""
        favoured = self.numerator if self.log_bf >= 0 else self.denominator
        favoured = short_names([self.numerator, self.denominator]).get(favoured, favoured)
        facts = [
            ("BF", exponential(self.log_bf) + interval),
            ("log BF", with_error(self.log_bf, self.mcse)),
            ("evidence", f"{self.label}, for {favoured}" if abs(self.log_bf) > 0 else self.label),
            *self._details(),
            *facts_on_modes(self.diagnostics.get("numerator", {}), self.numerator),
            *facts_on_modes(self.diagnostics.get("denominator", {}), self.denominator),
            *self._closing_facts(),
        ]
        return Report(
            f"Bayes factor of {name_ratio(self.numerator, self.denominator)}", facts, self.problems
        )


@storable
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class NormalEffect(BayesFactor):
    """A Bayes factor from a published estimate, with the effect's normal posterior."""

    posterior_mean: float
    posterior_sd: float

    def _columns(self) -> dict[str, Any]:
        return super()._columns() | {
            "posterior_mean": self.posterior_mean,
            "posterior_sd": self.posterior_sd,
        }

    def _details(self) -> list[tuple[str, str]]:
        return [
            ("posterior", f"normal, mean {self.posterior_mean:.6g}, sd {self.posterior_sd:.6g}")
        ]


@storable
class Ordinates(NamedTuple):
    """A scalar site's prior on a grid of values, its posterior draws, and its prior at the null."""

    site: str
    at: float
    log_prior_at: float
    values: np.ndarray
    log_prior: np.ndarray
    draws: np.ndarray


@storable
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class SavageDickey(BayesFactor):
    """A Bayes factor of a model over its point null.

    ``ordinates`` is ``None`` unless the null is of one scalar whose prior stands alone.
    """

    ordinates: Ordinates | None

    def _details(self) -> list[tuple[str, str]]:
        if self.ordinates is None:
            return []
        prior, posterior = (exponential(self.ordinates.log_prior_at - x) for x in (0, self.log_bf))
        return [("density at the null", f"prior {prior}, posterior {posterior}")]


def exp(log_values: Any) -> Any:
    """The exponential, which overflows quietly to infinity."""
    with np.errstate(over="ignore"):
        values = np.exp(log_values)
    return values if np.ndim(values) else float(values)
