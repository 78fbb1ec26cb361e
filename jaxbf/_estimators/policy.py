"""Every threshold, repair and fallback of the estimators, each with its reason.

The limits past which a finished estimate is flagged stand beside their messages, in
`jaxbf._checks.verdict`.
"""

import enum
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxbf._checks import INCURABLE, MIN_ESS
from jaxbf._model import Density
from jaxbf._settings import NUTS, Bridge, Method, Thermodynamic
from jaxbf.core._gaussian import MAX_DENSE_DIM

# --- Effort ---

PILOT_DRAWS = 2048
"""The first draws of a posterior: enough for its diagnostics, and for most precisions."""
FEW_CELLS, IDLE_CHAINS = 32, 32
"""With so few cells an accelerator stands mostly idle, and each gets so many chains."""
STEPS_PER_DRAW, WEIGHTS_PER_DRAW = 64, 4
"""The leapfrog steps, and the importance weights, that count as one draw of the budget."""
MARGIN = 0.92
"""The share of the allowed variance to aim for, so that another round is unlikely."""
MIN_COMPACTED_STEPS = 16
"""Stragglers move to a narrower block, which must be compiled, only for so many segments."""


class Effort(NamedTuple):
    """The least and the most work that goes into a posterior, where the settings leave it open.

    Attributes
    ----------
    num_starts
        Optimiser runs in the search for modes. Small models get four times as many.
    max_draws, max_path_draws
        The budgets of the default method: for the bridge, and for tempering if chains stay apart.
    """

    num_chains: int = 8
    num_warmup: int = 150
    pilot_draws: int = PILOT_DRAWS
    num_starts: int = 24
    min_ess: int = MIN_ESS
    max_draws: int = Bridge().max_draws
    max_path_draws: int = Thermodynamic().max_draws


def effort_for_simulations(dim: int, precision: float) -> Effort:
    """Among many simulated data sets, easy ones must be quick and hard ones must end."""
    if precision < 0.04:
        return Effort()
    if dim > SMALL_DIM:
        return Effort(max_draws=40_000, max_path_draws=0)
    return Effort(4, 80, 512, 8, 100, max_draws=40_000, max_path_draws=400_000)


def next_stage(num_draws: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """The draws to have next, on the way to a goal.

    A distant goal is approached in stages, since a pilot's variance is rough and its proposal
    poor. The last stage is sized before it is run, which keeps the error honest.
    """
    staged = np.where(goal > 2.5 * num_draws, np.minimum(0.7 * goal, 4 * num_draws), goal)
    return np.ceil(np.maximum(staged, 1.1 * num_draws))


# --- The search for modes ---

SMALL_DIM, SMALL_WORK = 32, 8192
"""Up to so many parameters, and operations in the density, a model counts as small."""
MAX_SEARCHES = 32
"""Searches, all but the first of them wider than the prior, for a point of positive density."""
SEARCH_STEPS, POLISH_STEPS, POLISH_TOLERANCE = 260, 400, 1e-4
"""The evaluations in a climb, and in the few that go on to give Laplace's approximation."""


def search_tolerance(dim: int) -> float:
    """Among many parameters the last few units of height are dear, and tell no modes apart."""
    return 0.02 if dim <= SMALL_DIM else dim / 64


def bulk_tolerance(dim: int) -> float:
    """Chains start where a climb gains less: apart from each other, and out of a funnel's neck."""
    return 1 + dim / 4


def negligible_height(dim: int) -> float:
    """How far below the highest point another must be, for there to be no mass around it."""
    return 30 + 3 * dim


def negligible_mass(dim: int) -> float:
    """The same for a rough log mass, from a chain's height and spread."""
    return 12 + dim


# --- Warm-up ---


class Window(NamedTuple):
    """A share of the warm-up, its longest trajectory, and whether it fits a diagonal metric."""

    share: float
    max_length: float
    is_diagonal: bool


WINDOWS = (
    Window(0.05, 8, True),
    Window(0.05, 16, True),
    Window(0.1, 32, True),
    Window(0.15, 128, False),
    Window(0.2, math.inf, False),
    Window(0.25, math.inf, False),
)
"""While the metric is still wrong, long trajectories cost much and teach little."""
FINAL_SHARE = 0.2
"""The end of warm-up, which tunes the step size alone."""
MAX_EXTENSIONS = 7
"""Further windows, a segment long, for as long as the metric or the height is still moving."""
MAX_METRIC_CHANGE = 1.0
"""A log scale that changes by more is still moving, and the step size is rescaled with it."""
LOCK_STEP_LENGTH = 24
"""Among many trees in lock step, some tree is always long while step sizes are being tuned."""
MIN_SPREAD_DRAWS, MIN_DRAWS_PER_RANK = 25, 4
"""The draws that it takes to compare chains' spreads, and to fit a direction of the metric."""
MAX_HMC_LENGTH = 32
"""The mean steps in a trajectory. A posterior that needs more mixes slowly, and is left to NUTS."""
HMC_DURATION, DIAGONAL_DURATION, WARM_UP_DURATION = 3.3, 4.0, 2.5
"""The slowest direction of a hierarchy is about twice as wide as the metric says, and a quarter
turn in it takes 3.3. Chains travel further while the metric is diagonal, and less to tune it."""


def rising_height(dim: int) -> float:
    """A window's gain in log density, past its usual spread, which shows chains still arriving."""
    return 1 + math.sqrt(dim / 2)


def metric_rank(dim: int) -> int:
    """The directions, beyond the diagonal, that the mass matrix corrects."""
    return dim if dim <= 40 else 16


# --- Funnels ---

MAX_SQUEEZE, STEEP_SQUEEZE = 0.12, 0.3
"""The change in a coordinate's log spread for one standard deviation of the scale parameters:
past which a centred site is non-centred, and past which one step size cannot suit it."""

# --- Bridge sampling ---

MAX_FITTED_DRAWS = 4096
"""More would improve a proposal by less than the fit costs."""


def num_proposal_draws(dim: int, use_nuts: bool) -> int:
    """For each posterior draw: fewer where the proposal fits well, or where draws are cheap.

    In many hundreds of dimensions it never fits well.
    """
    return 3 if dim <= 16 else 8 if use_nuts or dim > MAX_DENSE_DIM else 4


# --- Importance sampling ---

NUM_STRAGGLERS = 3
"""The lowest climbs that go on with the highest, since they may only have stalled."""
MAX_TRIALS, GOOD_EFFICIENCY, LEAST_PROGRESS = 4, 0.4, 0.03
"""Effective draws for each draw of a trial: what will do, and what a refit must add."""
MIN_PATCH_ROUNDS, MAX_PATCH_ROUNDS, NUM_PATCHES = 3, 6, 6
MAX_WEIGHT, NEGLIGIBLE_SHARE = 8, 1e-3
"""Patching ends when weights of so many times the mean carry under this share of the mass."""
PROBE_DISTANCES, NUM_PROBE_DIRECTIONS, UNSEEN_WEIGHT = 8 * 4.0 ** np.arange(8), 8, 30
"""Probes, in standard deviations, for places whose weight is so large that no draw goes there."""
MIN_EFFICIENCY, MAX_TAIL_INDEX = 0.2, 0.7
"""Final weights that are worse are left to chains. The second is from Vehtari et al. (2024)."""


def trial_size(dim: int) -> int:
    """The draws that it takes to judge a proposal, or to learn its covariance."""
    return 512 * math.ceil(dim**2 / 128)


def max_unseen_share(precision: float) -> float:
    """The mass that the probes may leave in doubt."""
    return min(precision, 0.02) / 10


# --- Thermodynamic integration ---

MIN_RUNGS, FIRST_PRIOR_RUNGS, LOWEST_TEMPERATURE = 6, 16, 1e-5
RUNG_SPACING = 0.36
"""In units of erfinv(rejection rate), which grows evenly along the path: about 40% are refused."""
REPAIRED_PILOT = 8
"""A path that failed gets a reference from so many times the draws, since that may be the cause."""
MIN_REFERENCE_ROUNDS, MIN_PRIOR_ROUNDS, MAX_LADDER_ROUNDS = 3, 6, 14
"""Rounds of tuning, which go on while the ladder is still moving."""
MAX_REJECTION, REJECTION_MARGIN, MAX_FIRST_REJECTION, MAX_RUNG_CHANGE = 0.65, 0.15, 0.8, 1.2
"""It is moving if a pair refuses so many swaps, and that many more than the mean, or if a log scale
changes so much. The first pair is allowed more, since the base may lie where the target is zero."""
COLD_REJECTION = 0.7
"""If the first pair refuses more, the lowest temperature is far too high."""
STEP_SIZE_QUANTILE = 0.35
"""Of the chains' step sizes on a rung: below the median, for the chains in narrower modes."""

# --- Grids ---

MIN_POOLED_CELLS, TYPICAL_ANCHORS, MAX_ANCHORS = 4, 8, 64
"""A pool's cost grows with the square of its anchors. Cells that they miss go to a new pool."""
NUM_SCOUTS, MAX_FOCUS, FOCUS_MARGIN = 96, 4096, 0.85
"""Rounds look at a few cells. The anchors of a larger grid are fitted to a sample of it, and must
leave room in the variance for the cells that they have not seen."""
MIN_POOL_EFFICIENCY, MAX_POOL_TAIL_INDEX = 0.3, 0.5
"""A cell with worse weights becomes an anchor. Above 0.5 their variance is infinite."""
DEAR_VARIANCE = 6
"""At so many times the allowed variance, a new anchor costs less than more draws would."""
MAX_KEPT_NUMBERS = 2**23
"""An anchor's further draws improve its own constant, but are not stored."""
MIN_RELIANCE = 0.05
"""A cell shares the doubts of the anchors on whose draws it puts this much of its weight."""
TILE_TOLERANCE, CELL_TOLERANCE = 0.025, 0.1
"""The errors allowed to interpolation, as shares of the precision: in a tile, and in each cell."""
CELLS_PER_NODE, MIN_AGREEING = 3, 0.995
"""A smaller tile is reweighted in full, as are a few cells that fail their check: it costs less."""

# --- Draws from elsewhere ---

MIN_GIVEN_DRAWS, SUSPECT_SCORE, WRONG_SCORE = 100, 4.0, 7.0
"""Standard errors by which gradients miss what they average under the posterior: past the first
the draws only start chains, and past the second they are refused."""

# --- Savage-Dickey ---

MIN_ORDINATE_ESS, MIN_ORDINATE_EFFICIENCY, MAX_ORDINATE_TAIL_INDEX = 400, 0.4, 0.3
"""Strict, since the draws come from one side only: uneven terms have a tail not yet seen."""
MAX_ORDINATE_DRAWS = 16_384
"""Bridging both models costs less than more further draws than this."""

# --- Which estimator, and what to do about a problem ---

MAX_REPAIRS, DIVERGENCES = 3, frozenset({"divergent", "relapse", "path_divergent"})
"""Divergences are met with smaller steps, at most so many times."""
MIN_HMC_DIM = 17
"""With fewer parameters, NUTS's trees are so short that a fixed length gains nothing."""
MAX_HMC_DRAWS = 4 * PILOT_DRAWS
"""The draws within which fixed-length chains must reach their effective sample size."""
APART_RHAT, APART_DRAWS, SLOW_DRAWS = 1.2, 4 * PILOT_DRAWS, 16 * PILOT_DRAWS
"""Chains are in different modes, which only tempering weighs rightly, if they differ this much
after two warm-ups or after the first number of draws, or still disagree after the second."""

FALLBACKS = {"importance": "bridge", "HMC bridge": "bridge", "bridge": "thermodynamic"}
"""The first two never flag a result: at any doubt they leave the last word to NUTS."""


class Action(enum.IntEnum):
    """What becomes of a cell. From `WARM_UP` on, its draws are discarded."""

    ACCEPT = enum.auto()
    GIVE_UP = enum.auto()
    DRAW_MORE = enum.auto()
    WARM_UP = enum.auto()
    SMALLER_STEPS = enum.auto()
    FALL_BACK = enum.auto()


class History(NamedTuple):
    """Which cells have budget left, which had chains apart before, and their repairs so far."""

    can_grow: np.ndarray
    was_apart: np.ndarray
    num_repairs: int


def first_estimator(method: Method, sampler: NUTS, density: Density, has_fit: bool = False) -> str:
    """The quickest estimator that the settings allow and that is safe to try.

    Weights cannot show a narrow place that no draw hits, such as the neck of a centred hierarchy
    or the spike of a mixture, and one trajectory length does not suit such a place either.
    """
    if isinstance(method, Thermodynamic):
        return "thermodynamic"
    is_left_open = not has_fit and replace(sampler, chain_method=None) == NUTS()
    if not is_left_open or not density.is_plain or density.centred:
        return "bridge"
    if method is None and density.dim <= SMALL_DIM:
        return "importance"
    return "HMC bridge" if density.dim >= MIN_HMC_DIM else "bridge"


def with_smaller_steps(target_accept_prob: np.ndarray) -> np.ndarray:
    """The acceptance rate to aim for after divergences."""
    return 1 - (1 - target_accept_prob) / 3


def draws_to_cure(
    summary: Mapping[str, np.ndarray], failed: Mapping[str, np.ndarray], effort: Effort
) -> np.ndarray:
    """Twice the draws, or fewer if all that they lack is a little effective sample size."""
    is_only_ess = np.sum(list(failed.values()), axis=0) == failed["ess"]
    factor = np.fmin(1.2 * effort.min_ess / np.maximum(summary["ess"], 1), 2)
    return summary["num_draws"] * np.where(is_only_ess, factor, 2)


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
        return np.any([failed[code] for code in codes if code in failed], axis=0)

    can_grow, was_apart, num_repairs = history
    num_draws, is_sound = summary["num_draws"], ~any_of(*failed)
    if estimator == "importance":
        is_even = summary["weight_ess"] >= MIN_EFFICIENCY * num_draws
        is_even &= summary["tail_index"] <= MAX_TAIL_INDEX
        return np.where(is_sound & is_even & can_grow, Action.ACCEPT, Action.FALL_BACK)

    if estimator == "Savage-Dickey":
        least = np.maximum(MIN_ORDINATE_ESS, MIN_ORDINATE_EFFICIENCY * num_draws)
        is_even = (summary["weight_ess"] >= least) & (
            summary["tail_index"] <= MAX_ORDINATE_TAIL_INDEX
        )
        return np.where(is_sound & is_even, Action.ACCEPT, Action.GIVE_UP)

    # Only the path from the prior brings chains together by running longer.
    is_bridge = estimator != "thermodynamic"
    is_fitted = is_bridge or (isinstance(method, Thermodynamic) and method.path == "reference")
    is_apart = (summary["rhat"] > APART_RHAT) & is_fitted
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
    has_modes = failed["rhat"] & (num_draws >= SLOW_DRAWS) | is_apart & (was_apart | is_long)
    rules = [
        (is_sound, Action.ACCEPT),
        (any_of(*INCURABLE), Action.GIVE_UP),
        (
            has_modes & (method is None and is_bridge),
            Action.FALL_BACK if effort.max_path_draws else Action.GIVE_UP,
        ),
        (~can_grow, Action.GIVE_UP),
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
