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
"""Faults of the density itself, which no sampling mends."""


@storable
class Problem(NamedTuple):
    """A reason for doubt. ``code`` names the diagnostic."""

    code: str
    text: str


_RULES: dict[str, tuple[Callable[[float], bool], str]] = {
    "starts": (
        lambda count: count > 0,
        "No point was found at which the density and its gradient are finite. Look for a sqrt, "
        "log or division that can meet 0, also in the unused branch of a where, and for a "
        "condition that cannot hold.",
    ),
    "unsettled": (
        lambda count: count == 0,
        "The posterior has more narrow modes than the search could go through, so the one with "
        "most mass may be missed. Raise NUTS(search_effort=), or narrow the prior of the period, "
        "frequency or location that has them.",
    ),
    "missed": (
        lambda gap: gap <= 0,
        "The estimate is at least {missed:.2g} too low: the search found mass that the chains did "
        "not reach. Leave method out. If you did, use priors that agree better with the data.",
    ),
    "entangled": (
        lambda count: count == 0,
        "The posterior has modes between which chains pass, but too seldom to weigh them. Leave "
        "method out, or use Thermodynamic(path='prior').",
    ),
    "rhat": (
        lambda rhat: rhat < 1.05,
        "The chains disagree (R-hat {rhat:.3g} for {rhat_site!r}). If the posterior has several "
        "modes, leave method out. If it is hard to explore, reparameterise, or raise "
        "NUTS(num_warmup=).",
    ),
    "ess": (
        lambda ess: ess >= MIN_ESS,
        "Too few effective draws ({ess:.0f} for {ess_site!r}). Take more draws, or reparameterise.",
    ),
    "divergent": (
        lambda share: share <= MAX_DIVERGENT,
        "{divergent:.2%} of the trajectories diverged, so part of the posterior may be missed. Use "
        "a non-centred parameterisation, or raise NUTS(target_accept_prob=).",
    ),
    "relapse": (
        lambda share: share <= MAX_DIVERGENT / 10,
        "Trajectories still diverge with smaller steps ({relapse:.2%}), so part of the posterior "
        "may be missed. Reparameterise so that no parameter sets the scale of others.",
    ),
    "path_divergent": (
        lambda share: share <= 10 * MAX_DIVERGENT,
        "{path_divergent:.1%} of the trajectories on the last rung diverged. Reparameterise, or "
        "raise NUTS(target_accept_prob=).",
    ),
    "arrivals": (
        lambda count: count >= MIN_ARRIVALS,
        "Only {arrivals} states travelled the whole path, too few to weigh the modes. Raise "
        "max_draws or num_rungs in Thermodynamic, or narrow the priors.",
    ),
    "non_finite": (
        lambda share: share <= 0.002,
        "The log density is NaN at {non_finite:.1%} of the points tried, or is +inf at some. Give "
        "each parameter a prior whose support keeps the model valid.",
    ),
    "rounding": (
        lambda share: share <= 0.002,
        "{rounding:.1%} of the draws of {rounding_site!r} lie where floating point cannot tell "
        "them from a bound or from infinity, so mass is lost. Give it a prior with less weight "
        "there.",
    ),
    "clamped": (
        lambda share: share == 0,
        "Some data of {clamped_site!r} are so improbable that NumPyro puts a floor under their "
        "probability, so the estimate is too high. Use logits= for probs=, or write the log "
        "probability of censored data as a factor.",
    ),
    "overlap": (
        lambda overlap: overlap >= 100,
        "The estimate rests on {overlap:.0f} effective draws, too few for its error to be trusted. "
        "The posterior is far from normal: leave method out, so that a tempered path can take "
        "over, or reparameterise.",
    ),
    "jackknife": (
        lambda ratio: ratio <= 2.5,
        "The chains' own estimates scatter {jackknife:.1f} times as much as the error says. They "
        "mix slowly: reparameterise, or raise NUTS(num_samples=).",
    ),
    "tension": (
        lambda tension: tension <= 6,
        "Neighbouring cells contradict each other (by {tension:.0f} standard errors), as when "
        "some chains miss a mode. Fit these cells one by one, and compare their posteriors.",
    ),
    "prior_mass": (
        math.isfinite,
        "The prior of {prior_sites} could not be shown to integrate to 1, since it is too hard to "
        "sample. Write it with NumPyro's own distributions, or integrate it by hand.",
    ),
    "unfinished": (
        lambda count: count == 0,
        "The sweep has not come to this cell yet. Make the same call again to resume it.",
    ),
    "out_of_time": (
        lambda count: count == 0,
        "The time ran out before the work and its checks were finished. Raise max_seconds, or "
        "for a sweep with a checkpoint, make the same call again to resume it.",
    ),
    "shortfall": (
        lambda ratio: ratio <= 1,
        "The budget of draws was spent before the precision was reached. Raise "
        "max_draws in the method's settings, or ask for a larger precision.",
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
