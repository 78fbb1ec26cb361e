"""Which estimator to try, and what to do about a failed check."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxbf._checks import INCURABLE, MIN_ARRIVALS
from jaxbf._estimators.policy.effort import PILOT_DRAWS, SMALL_DIM, Effort
from jaxbf._estimators.policy.estimators import (
    LEAST_PROGRESS,
    MAX_ORDINATE_TAIL_INDEX,
    MAX_TAIL_INDEX,
    MIN_DRAW_EFFICIENCY,
    MIN_DRAW_ESS,
    MIN_EFFICIENCY,
    MIN_HIERARCHY_DIM,
    MIN_HMC_DIM,
    MIN_ORDINATE_EFFICIENCY,
    MIN_ORDINATE_ESS,
    STEEP_SQUEEZE,
    max_unseen_share,
)
from jaxbf._estimators.policy.modes import (
    LARGE_PEAK,
    MAX_SPLIT,
    MAX_UNEVEN_DRAWS,
    MIN_MIXTURE_EFFICIENCY,
    POPULATION_PATIENCE,
)
from jaxbf._model import Density
from jaxbf._settings import NUTS, Method, Thermodynamic

MAX_REPAIRS, DIVERGENCES = 3, frozenset({"divergent", "relapse", "path_divergent"})
"""Divergences are met with smaller steps, at most so many times."""
MAX_HMC_DRAWS = 4 * PILOT_DRAWS
"""The draws within which fixed-length chains must reach their effective sample size."""
APART_RHAT, APART_DRAWS, SLOW_DRAWS = 1.2, 4 * PILOT_DRAWS, 16 * PILOT_DRAWS
"""Chains are in different modes, which only tempering weighs rightly, if they differ this much
after two warm-ups or after the first number of draws, or still disagree after the second."""

MIN_OVERLAP_RATE, MAX_PRIOR_PATH_DIM = 0.002, 64
"""A bridge with fewer effective draws for each draw will not get there. A path takes over: from
the prior, which has no narrow places to fit, unless there are many parameters."""

WEIGHTED_ESTIMATORS = "importance", "mixture", "hierarchy"
FALLBACKS = {
    "hierarchy": "HMC bridge",
    "importance": "bridge",
    "HMC bridge": "bridge",
    "bridge": "prior path",
}
"""Importance sampling and HMC never flag their own draws: at any doubt NUTS takes over."""


class Action(enum.IntEnum):
    """What becomes of a cell. From `WARM_UP` on, its draws are discarded."""

    ACCEPT = enum.auto()
    GIVE_UP = enum.auto()
    DRAW_MORE = enum.auto()
    WARM_UP = enum.auto()
    SMALLER_STEPS = enum.auto()
    FALL_BACK = enum.auto()
    FIT_PATH = enum.auto()


class History(NamedTuple):
    """Which cells have budget left, which had chains apart before, and their repairs so far.

    Attributes
    ----------
    is_part, has_modes
        Whether it is one mode of a cell, and whether it is that or is known to have several.
    """

    can_grow: np.ndarray
    was_apart: np.ndarray
    is_part: np.ndarray
    has_modes: np.ndarray
    num_repairs: int
    dim: int


def can_weigh(method: Method, dim: int) -> bool:
    """Whether importance sampling of all parameters at once is allowed, and has a chance."""
    return method is None and dim <= SMALL_DIM


def first_estimator(method: Method, sampler: NUTS, density: Density, has_fit: bool = False) -> str:
    """The quickest estimator that the settings allow and that is safe to try.

    Weights cannot show a narrow place that no draw hits, such as the neck of a centred hierarchy
    or the spike of a mixture, and one trajectory length does not suit such a place either.
    """
    if isinstance(method, Thermodynamic):
        return f"{method.path} path"
    is_left_open = not has_fit and _is_left_open(sampler)
    if can_weigh(method, density.dim) and density.is_rough and not has_fit:
        # It is surveyed, and goes on to a mixture, which runs the same programs.
        return "importance"
    if not is_left_open or not density.is_plain or density.centred:
        return "bridge"
    if can_weigh(method, density.dim):
        return "importance"
    return "HMC bridge" if density.dim >= MIN_HMC_DIM else "bridge"


def may_draw_effects(method: Method, sampler: NUTS, density: Density, is_vectorized: bool) -> bool:
    """Whether to look for group effects, which are drawn on the host and so not for a GPU."""
    is_smooth = density.is_plain and not density.is_rough
    is_open = method is None and _is_left_open(sampler) and not is_vectorized
    return is_open and is_smooth and density.dim >= MIN_HIERARCHY_DIM


def _is_left_open(sampler: NUTS) -> bool:
    return replace(sampler, chain_method=None, search_effort=1) == NUTS()


def after_survey(method: Method, has_mixture: bool, num_heavy: int, is_crowded: bool) -> str:
    """The estimator after a thorough search: the mixture, or a bridge for each mode.

    With neither, the search only gives the chains better starts.
    """
    if method is None and has_mixture:
        return "mixture"
    can_split = not isinstance(method, Thermodynamic) and not is_crowded
    return "split" if can_split and 1 < num_heavy <= MAX_SPLIT else ""


def needs_survey(
    summary: Mapping[str, np.ndarray],
    failed: Mapping[str, np.ndarray],
    history: History,
    actions: np.ndarray,
    method: Method,
) -> np.ndarray:
    """Whether a bridge's chains seem to be in different modes, or a mixture is the last resort."""
    is_curable = ~np.any([failed[code] for code in INCURABLE & failed.keys()], axis=0)
    is_lost = (actions == Action.GIVE_UP) & history.can_grow & can_weigh(method, history.dim)
    return (
        (_stay_apart(summary, failed, history.was_apart) | is_lost) & is_curable & ~history.is_part
    )


def _stay_apart(
    summary: Mapping[str, np.ndarray], failed: Mapping[str, np.ndarray], was_apart: np.ndarray
) -> np.ndarray:
    """Whether chains have disagreed for so long that they must be in different modes."""
    num_draws, is_apart = summary["num_draws"], summary["rhat"] > APART_RHAT
    is_lasting = was_apart | (num_draws >= APART_DRAWS)
    return failed["rhat"] & (num_draws >= SLOW_DRAWS) | is_apart & is_lasting


def judge_mixture(
    efficiencies: Sequence[float],
    excess: float,
    unseen: np.ndarray,
    is_rugged: bool,
    precision: float,
) -> tuple[bool, bool, bool]:
    """Whether a trial found no gap, whether the mixture is good enough, and whether to stop.

    It is judged by the mass that large weights carry, and by the shares that probes found
    uncovered. Uneven weights suggest a tail not yet seen, unless many small peaks explain them.
    """
    recent, earlier = efficiencies[-POPULATION_PATIENCE:], efficiencies[:-POPULATION_PATIENCE]
    is_covered = unseen.sum() < max(max_unseen_share(precision) / 2, 1e-5)
    if is_rugged:
        is_covered = unseen.max(initial=0) < LARGE_PEAK
    is_quiet = is_covered and excess < (0.15 if is_rugged else 0.01)
    is_good = is_covered and max(recent[-2:]) >= (0.05 if is_rugged else MIN_EFFICIENCY)
    # What the probes found is patched, and a good fit leaves little else.
    is_good |= unseen.sum() < 0.01 and max(recent[-2:]) >= 2 * MIN_EFFICIENCY
    is_level = max(recent) < 1.1 * max(earlier, default=0) and (is_good or max(recent) < 0.1)
    is_hopeless = bool(earlier) and max(efficiencies) < LEAST_PROGRESS and not is_rugged
    return is_quiet, is_good, is_level or is_hopeless


def with_smaller_steps(target_accept_prob: np.ndarray) -> np.ndarray:
    """The acceptance rate to aim for after divergences."""
    return 1 - (1 - target_accept_prob) / 3


def draws_to_cure(
    summary: Mapping[str, np.ndarray], failed: Mapping[str, np.ndarray], effort: Effort
) -> np.ndarray:
    """The draws to have after a failed check: twice as many, or fewer if a count is nearly met."""
    goals = {"ess": effort.min_ess, "arrivals": MIN_ARRIVALS}
    factors = [
        fails * np.fmin(1.2 * goals.get(code, np.inf) / np.maximum(summary[code], 1), 2)
        for code, fails in failed.items()
    ]
    factor = np.max(factors, axis=0)
    return summary["num_draws"] * np.where(factor > 1, factor, 2)


def decide(
    estimator: str,
    summary: Mapping[str, np.ndarray],
    failed: Mapping[str, np.ndarray],
    history: History,
    method: Method,
    effort: Effort,
) -> np.ndarray:
    """An `Action` for each cell, from its diagnostics and from which of them fail their rule."""

    def any_of(*codes: str) -> np.ndarray:
        return np.any(
            [np.zeros_like(history.can_grow), *(failed[c] for c in codes if c in failed)], axis=0
        )

    can_grow, was_apart, is_part, has_modes, num_repairs, dim = history
    # More draws cannot finish a search for modes, so that failure decides nothing here.
    num_draws, is_sound = summary["num_draws"], ~any_of(*failed.keys() - {"unsettled"})
    if estimator == "hierarchy":
        ess, is_even = summary["weight_ess"], summary["tail_index"] <= MAX_TAIL_INDEX
        # One large weight can hide a fair efficiency for a while.
        is_hopeless = ess < MIN_DRAW_EFFICIENCY * num_draws * np.minimum(num_draws / 4096, 1)
        rules = [
            (~is_sound | ~can_grow | ~np.isfinite(ess) | is_hopeless, Action.FALL_BACK),
            (is_even & (ess >= MIN_DRAW_ESS * (1 + 2 * summary["misfit"])), Action.ACCEPT),
            (num_draws < MAX_UNEVEN_DRAWS / 16, Action.DRAW_MORE),
        ]
        return _first_that_applies(rules, Action.FALL_BACK)

    if estimator in WEIGHTED_ESTIMATORS:
        least = MIN_EFFICIENCY if estimator == "importance" else MIN_MIXTURE_EFFICIENCY
        is_even = summary["weight_ess"] >= least * num_draws
        is_even &= summary["tail_index"] <= MAX_TAIL_INDEX
        may_end = (estimator == "mixture") & (num_draws < MAX_UNEVEN_DRAWS)
        rules = [
            (any_of("non_finite"), Action.GIVE_UP),
            (~is_sound | ~can_grow, Action.FALL_BACK),
            (is_even, Action.ACCEPT),
            (may_end, Action.DRAW_MORE),
        ]
        return _first_that_applies(rules, Action.FALL_BACK)

    if estimator == "Savage-Dickey":
        least_ess = np.maximum(MIN_ORDINATE_ESS, MIN_ORDINATE_EFFICIENCY * num_draws)
        is_even = (summary["weight_ess"] >= least_ess) & (
            summary["tail_index"] <= MAX_ORDINATE_TAIL_INDEX
        )
        return np.where(is_sound & is_even, Action.ACCEPT, Action.GIVE_UP)

    # Only the path from the prior brings chains together by running longer.
    is_apart = (summary["rhat"] > APART_RHAT) & (estimator != "prior path")
    # Slow chains in a funnel turn back before its neck, often without diverging.
    is_in_funnel = failed["ess"] & (summary.get("squeeze", 0) > STEEP_SQUEEZE)
    if estimator == "HMC bridge":
        is_only_slow = ~any_of(*failed.keys() - {"ess", "rhat"}) & ~is_apart & ~is_in_funnel
        will_do = summary["ess"] * MAX_HMC_DRAWS > effort.min_ess * num_draws
        rules = [
            (is_sound, Action.ACCEPT),
            (is_only_slow & will_do & can_grow & (num_draws < MAX_HMC_DRAWS), Action.DRAW_MORE),
        ]
        return _first_that_applies(rules, Action.FALL_BACK)

    is_long = num_draws >= APART_DRAWS
    is_free = method is None and estimator == "bridge"
    can_temper = is_free and effort.max_path_draws > 0
    is_lost = _stay_apart(summary, failed, was_apart) | any_of("missed") & is_long
    is_poor = is_long & (summary.get("overlap", np.inf) < MIN_OVERLAP_RATE * num_draws)
    rules = [
        (is_sound, Action.ACCEPT),
        (any_of(*INCURABLE), Action.GIVE_UP),
        (is_lost & can_temper & ~is_part, Action.FALL_BACK),
        (is_lost & is_free, Action.GIVE_UP),
        (is_poor & can_temper & ~has_modes & (dim <= MAX_PRIOR_PATH_DIM), Action.FALL_BACK),
        (is_poor & can_temper, Action.FIT_PATH),
        (~can_grow | any_of("missed") & is_long, Action.GIVE_UP),
        (
            any_of(*DIVERGENCES),
            Action.SMALLER_STEPS if num_repairs < MAX_REPAIRS else Action.GIVE_UP,
        ),
        (is_in_funnel & (num_repairs == 0), Action.SMALLER_STEPS),
        (is_apart & (num_repairs == 0), Action.WARM_UP),
        (is_apart & is_long, Action.GIVE_UP),
    ]
    return _first_that_applies(rules, Action.DRAW_MORE)


def _first_that_applies(rules: list[tuple[np.ndarray, Action]], otherwise: Action) -> np.ndarray:
    return np.select([mask for mask, _ in rules], [action for _, action in rules], otherwise)
