"""From diagnostics to problems: sentences that say what is wrong and what to do."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbf._errors import ReliabilityWarning
from jaxbf.results._files import storable

MAX_DIVERGENT = 0.001
MIN_ESS, MIN_ARRIVALS = 300, 100
INCURABLE = frozenset({"non_finite", "rounding", "clamped"})
"""Faults of the density itself, which more or better sampling cannot remove."""


@storable
class Problem(NamedTuple):
    """A reason for doubt. ``code`` names the diagnostic."""

    code: str
    text: str


_RULES: dict[str, tuple[Callable[[float], bool], str]] = {
    "starts": (
        lambda count: count > 0,
        "No parameter values were found at which the log posterior and its gradient are finite, so "
        "sampling could not start. Look in the model for a sqrt, log or division that can meet 0 "
        "(also in the unused branch of a jnp.where), and for a condition in .restrict that cannot "
        "hold.",
    ),
    "unsettled": (
        lambda count: count == 0,
        "The posterior has more narrow modes than the search for modes could check, so the main "
        "one may have been missed. Search for longer, as with sampler=jaxbf.NUTS(search_effort=4), "
        "or narrow the prior of the period, frequency or location that has these modes.",
    ),
    "missed": (
        lambda gap: gap <= 0,
        "The log marginal likelihood is at least {missed:.2g} too low, because the chains did not "
        "reach a part of the posterior that the search for modes found. If you passed method=, "
        "remove it. Otherwise, use priors that conflict less with the data.",
    ),
    "entangled": (
        lambda count: count == 0,
        "The posterior has several modes, and the chains move between them too seldom to tell how "
        "much probability each holds. If you passed method=, remove it, or try "
        "method=jaxbf.Thermodynamic(path='prior').",
    ),
    "rhat": (
        lambda rhat: rhat < 1.05,
        "The chains have not converged: R-hat is {rhat:.3g} for {rhat_site!r}, and should be below "
        "1.05. If you passed method=, remove it, so that several modes can be handled. Otherwise, "
        "warm up for longer, as with sampler=jaxbf.NUTS(num_warmup=1000), or use more informative "
        "priors, or reparameterise.",
    ),
    "ess": (
        lambda ess: ess >= MIN_ESS,
        "The effective sample size of {ess_site!r} is only {ess:.0f}, too low for the result to be "
        "trusted. Take more draws, as with sampler=jaxbf.NUTS(num_samples=4000), or use more "
        "informative priors, or reparameterise.",
    ),
    "divergent": (
        lambda share: share <= MAX_DIVERGENT,
        "{divergent:.2%} of the transitions were divergent, so part of the posterior may have been "
        "missed. Raise target_accept_prob (Stan's adapt_delta), as with "
        "sampler=jaxbf.NUTS(target_accept_prob=0.99), or use a non-centred parameterisation.",
    ),
    "relapse": (
        lambda share: share <= MAX_DIVERGENT / 10,
        "{relapse:.2%} of the transitions were still divergent after the step size was reduced, so "
        "part of the posterior may have been missed. Use more informative priors on the standard "
        "deviations, or a non-centred parameterisation, in which no parameter sets the scale of "
        "others.",
    ),
    "path_divergent": (
        lambda share: share <= 10 * MAX_DIVERGENT,
        "In thermodynamic integration, {path_divergent:.1%} of the transitions that sample the "
        "posterior were divergent, so part of it may have been missed. Raise target_accept_prob "
        "(Stan's adapt_delta), as with sampler=jaxbf.NUTS(target_accept_prob=0.99), or "
        "reparameterise.",
    ),
    "arrivals": (
        lambda count: count >= MIN_ARRIVALS,
        "In thermodynamic integration, only {arrivals} draws passed through all the temperatures "
        "to the posterior, too few to tell how much probability each mode holds. Raise max_draws "
        "or num_rungs in method=jaxbf.Thermodynamic(...), or narrow the priors.",
    ),
    "non_finite": (
        lambda share: share <= 0.002,
        "The log posterior is NaN at {non_finite:.1%} of the parameter values tried, or is +inf at "
        "some, so the estimate may be wrong. Choose priors that allow only values at which the "
        "model is defined, such as positive values for a standard deviation.",
    ),
    "rounding": (
        lambda share: share <= 0.002,
        "{rounding:.1%} of the draws of {rounding_site!r} are so extreme that floating point "
        "rounds them to a bound or to infinity, so the marginal likelihood is too low. Give that "
        "parameter a prior with less mass at its extremes: Beta(0.1, 0.1) and Gamma(0.001, 0.001) "
        "are typical causes.",
    ),
    "clamped": (
        lambda share: share == 0,
        "Some observations of {clamped_site!r} are so improbable that NumPyro raises their "
        "probability to a fixed floor, so the marginal likelihood is too high. Give the "
        "distribution logits= instead of probs=, or add the log probability of censored data with "
        "numpyro.factor.",
    ),
    "overlap": (
        lambda overlap: overlap >= 100,
        "Bridge sampling had only {overlap:.0f} effective draws, too few for its error to be "
        "trusted, because the posterior is far from normal. If you passed method=, remove it, so "
        "that thermodynamic integration can take over. Otherwise, use more informative priors, or "
        "reparameterise.",
    ),
    "jackknife": (
        lambda ratio: ratio <= 2.5,
        "The estimates from separate chains vary {jackknife:.1f} times as much as the reported "
        "Monte Carlo error implies, so that error is too small. The chains mix slowly: take more "
        "draws, as with sampler=jaxbf.NUTS(num_samples=4000), or reparameterise.",
    ),
    "tension": (
        lambda tension: tension <= 6,
        "The estimates for neighbouring cells of the grid contradict each other (by {tension:.0f} "
        "standard errors), as when some chains miss a mode. Estimate each of these cells in a call "
        "of its own, and compare their posteriors with jaxbf.fit.",
    ),
    "prior_mass": (
        math.isfinite,
        "The prior of {prior_sites} could not be shown to integrate to 1, since it is too hard to "
        "sample. If it does not, the marginal likelihood is off by that factor. Write the prior "
        "with NumPyro's own distributions, or check its normalising constant yourself.",
    ),
    "unfinished": (
        lambda count: count == 0,
        "This cell of the grid has not been computed yet. Make the same call again to resume from "
        "the checkpoint.",
    ),
    "out_of_time": (
        lambda count: count == 0,
        "The time ran out before the work and its checks were finished. Raise max_seconds. A "
        "sweep with a checkpoint resumes if you make the same call again.",
    ),
    "shortfall": (
        lambda ratio: ratio <= 1,
        "The budget of draws ran out before the Monte Carlo error fell to the requested precision. "
        "Accept a larger error with precision=, or raise max_draws in method=jaxbf.Bridge(...) or "
        "method=jaxbf.Thermodynamic(...).",
    ),
}


def failures(diagnostics: Mapping[str, Any], min_ess: int = MIN_ESS) -> dict[str, np.ndarray]:
    """For each diagnostic that has a rule, whether it fails, over any cells. A NaN does."""
    bars = {"ess": lambda ess: ess >= min_ess}
    return {
        code: np.logical_not(bars.get(code, passes)(diagnostics[code]))
        for code, (passes, _) in _RULES.items()
        if code in diagnostics
    }


def judge(diagnostics: Mapping[str, Any], min_ess: int = MIN_ESS) -> tuple[Problem, ...]:
    """The problems that one cell's diagnostics show."""
    failed = (code for code, fails in failures(diagnostics, min_ess).items() if fails)
    return tuple(Problem(code, _RULES[code][1].format(**diagnostics)) for code in failed)


OUT_OF_TIME = judge({"out_of_time": 1})


def warn_of(problems: Sequence[str]) -> None:
    """Issue the one warning of a public call, at the line that made the call."""
    if problems:
        warnings.warn(" ".join(problems), ReliabilityWarning, stacklevel=3)
