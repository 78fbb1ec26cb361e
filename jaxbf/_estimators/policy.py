"""Every threshold, repair and fallback of the estimators, each with its reason.

The limits past which a finished estimate is flagged stand beside their messages, in
`jaxbf._checks.verdict`.
"""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jaxbf._checks import INCURABLE, MIN_ARRIVALS, MIN_ESS
from jaxbf._model import Density
from jaxbf._model.density import JOINT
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
        Climbs from the prior in the search for modes. See `num_climbs`.
    max_draws, max_path_draws
        The budgets of the default method: for the bridge, and for tempering if chains stay apart.
    """

    num_chains: int = 8
    num_warmup: int = 150
    pilot_draws: int = PILOT_DRAWS
    num_starts: int = 8
    min_ess: int = MIN_ESS
    max_draws: int = Bridge().max_draws
    max_path_draws: int = Thermodynamic().max_draws


def effort_for_simulations(dim: int, precision: float) -> Effort:
    """Among many simulated data sets, easy ones must be quick and hard ones must end."""
    if precision < 0.04:
        return Effort()
    if dim > SMALL_DIM:
        return Effort(max_draws=40_000, max_path_draws=0)
    return Effort(4, 80, 512, 4, 100, max_draws=40_000, max_path_draws=400_000)


def first_draws(estimator: str, effort: Effort) -> int:
    """The draws before weights are first judged, or 0 for chains. Uneven ones need more."""
    shares = {"importance": 1, "hierarchy": 0.25, "mixture": 4}
    return int(effort.pilot_draws * shares.get(estimator, 0))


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


MAX_DIRECTED_CLIMBS = 64
"""Each site gets a climb towards the data, unless there are more sites than this."""
MAX_SCANNED, SCAN_RANGE = 12, (1e-4, 1e4)
"""Among many parameters, the coordinates that are scanned, and the first scan's distances."""
VALLEY_DEPTH, NOISE_HEIGHT = 0.3, 0.5
"""The dip in the log density that parts two modes, and the scatter that shows rounding errors."""
NECK_GRADIENT = 1.0
"""A climb that ends on so steep a slope, in a centred hierarchy, is in the funnel's neck."""
NEGLIGIBLE_LOG_SHARE = 12.0
"""A mode whose measured mass is so far below the total is left out."""


def is_small(density: Density) -> bool:
    """Whether thousands of evaluations cost next to nothing."""
    return density.dim <= SMALL_DIM and density.graph.work(JOINT, [0])[0] < SMALL_WORK


def num_climbs(density: Density, effort: Effort, factor: int, num_chains: int) -> tuple[int, int]:
    """Those towards the data and the plain ones, in a first look. They make a multiple of four."""
    plain = factor * effort.num_starts * (3 if is_small(density) else 1)
    directed = max(factor * min(len(density.blocks) + 1, MAX_DIRECTED_CLIMBS), plain)
    total = 4 * math.ceil(max(plain + directed, num_chains + 2) / 4)
    return directed, total - directed


def first_look(density: Density) -> tuple[int, int]:
    """The points on each side of the highest mode along a coordinate, and those from the prior."""
    return (24, 1024) if is_small(density) else (10, 0)


def valley_depth(dim: int) -> float:
    """Among many parameters, climbs stop short of the top and ridges bend."""
    return VALLEY_DEPTH if dim <= SMALL_DIM else 1 + dim / 8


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


# --- The survey of a cell that may have several modes ---

MAX_SURVEY_ROUNDS, SURVEY_STEPS, ADAPTING_STEPS = 10, 4000, 12
"""Rounds, the evaluations in finishing a climb, and those in adapting to a scanned value."""
SURVEY_TOLERANCE = 1e-7
"""A climb that stopped early in a curved valley would pass for a mode."""
SETTLED_SHARE, LUCKY_SHARE, UNSETTLED_SHARE = 0.005, 0.05, 0.1
"""Shares of the mass: below the first, a round has found nothing new; if the second rests on single
climbs, it goes on for longer; and if the last round brings the third, it has not settled."""
SCAN_POINTS, MAX_SCAN_POINTS, MAX_UNRESOLVED = 128, 2**16, 0.01
"""A scan's first points and its budget, and the share of the prior that it may leave too coarse."""
STEPPED_SHARE = 0.2
"""Of a climb's evaluations, where it may only be closing in on the edge of a step."""
LARGE_PEAK = 0.02
"""Among very many peaks, the share from which one must be found, and not left to chance."""
MIN_RUGGED_TURNS = 8
"""Turns among a scan's first points, from which it is refined until it shows every peak."""
RUGGED_PARENTS, SMOOTH_PARENTS, RUGGED_PEAKS, SMOOTH_PEAKS = 4, 48, 12, 3
"""The modes that a round scans through, and the peaks of each line from which it climbs."""
FEW_MODES, SHARED_MODES = 16, 4
"""The leading modes that are crossed with others, and those that a cell's neighbours are given."""
MAX_LABELS, MAX_MOVES, SYMMETRY_HEIGHT = 32, 256, 5.0
"""The longest axis whose entries are swapped, the swaps and flips that are tried, and the most
that one may change the height by and still count as a symmetry."""
MAX_UNNAMED_LABELS = 6
"""The most components among which sites with like priors are dealt out, to be swapped."""
LOOSE_GAIN, MAX_LOOSE_ENDS, LOOSE_GAP = 1e-3, 5, 0.3
"""Among many parameters: the gain that shows a climb to be unfinished, how many such ends get
chains, and how far apart they must be, as a share of the range of all."""
MAX_SPLIT = 24
"""The modes that are bridged one by one. More are left to tempering."""
SAME_MODE_GAP, MAX_MODE_OVERLAP = 0.5, 0.003
"""Two sets of chains are in one mode if their quartiles agree to this share of the interquartile
range. They are in two if a plane parts all but this share of their draws."""


def screen_size(density: Density) -> int:
    """The points of the prior that a round evaluates. Only they can find a plateau."""
    return 2**15 if density.is_rough and is_small(density) else 2**12


def new_modes_at_once(dim: int) -> int:
    """The highest ends of a batch of climbs, which are finished and measured."""
    return 32 if dim <= SMALL_DIM else 8


def max_modes(dim: int, search_effort: int) -> int:
    """The modes that are listed: enough for the 720 orders of six labels."""
    return (800 if dim <= SMALL_DIM else 2 * MAX_SPLIT) * search_effort


def hopeless_height(dim: int) -> float:
    """How far below the highest a mode is too low to matter, however much wider it is."""
    return 30 + 12 * dim


def negligible_rough_mass(dim: int) -> float:
    """The log share that a mode needs, by its normal approximation or else by its height."""
    return 10 + dim / 2 if dim <= SMALL_DIM else negligible_height(dim)


# --- Mixtures ---

MAX_POPULATION_ROUNDS, POPULATION_PATIENCE = 20, 4
"""Rounds of fitting, which end early if so many in a row bring no better weights."""
PATCH_SHARE, RESTART_GAIN = 0.02, 0.3
"""A new component's share of the draws, and the log mass of new modes at which fitting restarts."""
MIN_MIXTURE_EFFICIENCY, MAX_UNEVEN_DRAWS = 0.02, 2**18
"""Final weights that are worse are left to chains, as is a tail that so many draws do not end."""
MIN_FLOOR_ESS, FLOOR_ERRORS = 100, 5.0
"""Weights that miss mass are too low, so a trial gives a floor for any later estimate."""
JOINED_OVERLAP = 0.02
"""The share of their draws that two modes have in common, if they are parts of one ridge."""
RIDGE_STEPS, RIDGE_WEIGHT, MAX_RIDGE_COMPONENTS = 30, 4.0, 128
"""The evaluations in a climb back on to a ridge, the weight there that calls for a component, and
the components that one round may add."""
RIDGE_TAIL_COMPONENTS = 20
"""A ridge is followed until this many of its components would hold no mass to speak of."""
MAX_RETRIED_DIM = 6
"""With so few parameters, a mixture is quicker than chains where one normal proposal has failed."""
METROPOLIS_THINNING = 8
"""Proposals for each draw of a fit. At the least efficiency, about one of them is accepted."""


def judge_mixture(
    efficiencies: Sequence[float],
    excess: float,
    unseen: np.ndarray,
    is_rugged: bool,
    precision: float,
) -> tuple[bool, bool, bool]:
    """Whether a trial leaves nothing to mend, whether the mixture will do, and whether to stop.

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


def population_size(dim: int, num_components: int) -> int:
    """The draws in a round of fitting."""
    return min(4096 * math.ceil(dim / 12) + 32 * num_components, 2**15)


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


# --- Hierarchies ---

MAX_OTHERS, MAX_FACTORS, MAX_TERMS, MAX_DRAW_WORK = 128, 6, 12, 5 * 10**8
"""Beside the group effects, the most parameters that a proposal can be fitted to; and the grouping
factors, the terms of each, and the multiplications in a draw, past which chains are quicker."""
MAX_NEWTON_STEPS, NEWTON_GAIN, NEWTON_FRACTIONS = 30, 0.02, 0.5 ** np.arange(-2, 29)
"""The steps to the effects' first mode, the gain in log density for each effect at which they end,
and the multiples of a step that are tried."""
MARGINAL_CLIMB_STEPS, MAX_MARGINAL_CLIMBS, NEAR_SHIFT = 10, 6, 2.5
"""Variance parameters near their posterior in climbs of so many steps, until one ends this near."""
MAX_SHIFT, FIRST_SPREADS = 0.7, (0.05, 0.4)
"""Their longest step, and the first spreads: of the likelihood's own parameters, and of those."""
NUM_MARGINAL_STARTS, CONFLICT_DISTANCE = 3, 2.5
"""The ends of the search that such climbs start from: if it is in doubt, or if without the group
effects a parameter lies so many of its prior's spreads from that prior's centre."""
SAME_TOP_GAP, SAME_TOP_SHIFT, NEGLIGIBLE_TOP, MAX_TOPS = 5.0, 2.5, 25.0, 2
"""Two climbs are in one mode if each coefficient is within so many standard deviations, and each
log scale within so much. A mode so much lower is left out, and more modes are left to chains."""
MAX_TOP_SCATTER, MAX_OCCAM = 3.0, 12.0
"""Such a climb has gone astray if its log weights have a wider interquartile range, or lie further
below the joint density at its start than integrating out each parameter can explain."""
SCALE_STEPS, SCALE_POINTS, MAX_SCALE_STAGES = (0.5, -1.5), 4, 6
"""The log of each scale is then scanned up and down, in stages of so many steps."""
SCALE_DEPTHS, SCALE_VALLEY = (100, 25), 2.0
"""The fall in log density at which each scan ends, and the dip that shows a second mode."""
LEAST_PATCH = 0.005
"""The share of the draws for a place with any mass to speak of."""
COEFFICIENT_DISTANCES, HEAVY_TAIL = 2.5 * 1.3 ** np.arange(24), 3
"""Coefficients are probed at these standard deviations, for so many times a normal density."""
DRAWS_AT_ONCE, MIN_DRAW_ESS, MIN_DRAW_EFFICIENCY = 256, 150, 0.01
"""Draws of those parameters: in a step; the effective ones that an error needs, and more if the
effects are not normal; and the least share that is effective, below which chains are quicker."""
POOLED_PAIRS = 4
"""The mirrored pairs of effects at each such draw in a pool, whose error is mostly from the draws
of a coefficient. Further pairs cost little."""
FITTING_RATES, LAST_RATE = (1.0,) * 3 + (0.6,) * 11, 0.7
"""The share of a Newton step that each round of fitting takes. Whole ones can swing to and fro."""
SETTLED_STEP, LARGE_STEP = 0.03, 0.3
"""The last round follows a step that is this small, as a divergence for each coordinate. The
likelihood's quadratic is refitted then, and after a step that is this large."""
MEAN_GRADIENT_PAIRS, CURVATURE_PAIRS = 32, 4
"""The mirrored draws over which the quadratic's gradient is averaged, and at last its curvature."""
MISFIT_PAIRS = 128
"""The draws that show how far the effects are from normal."""
FEW_LEVELS, CONFOUNDED_SHARE = 16, 2e-3
"""With fewer levels, or so little of a curvature left by other effects, a factor is confounded with
those, and the gradient of its variance takes several draws."""
NEGLIGIBLE_SKEW = 0.1
"""The variance of the log weights that the skew of the effects may add, and be left alone."""


def max_misfit(num_levels: int) -> float:
    """Groups that all succeed, say, give weights a tail that few draws show. Chains take those.

    A sum of many groups' small misfits has no such tail.
    """
    return min(max(num_levels / 600, 0.2), 2)


def num_pairs(misfit: float, dim: int) -> int:
    """Further pairs of effects cost little and average their misfit away, as memory allows."""
    return min(1 if misfit < 0.15 else 4, max(2**14 // dim, 1))


def fitting_draws(dim: int) -> int:
    """In a round of fitting: enough mirrored pairs for a regression on every coordinate."""
    return 32 * math.ceil(1 + dim / 10)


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


def max_path_length(is_reference: bool, dim: int) -> float:
    """On the path from the prior among many parameters, swaps move a state further than long
    trajectories do. Among a few, those cost little, and heavy tails need them."""
    return math.inf if is_reference or dim < MIN_HMC_DIM else 32


# --- Grids ---

MIN_POOLED_CELLS, TYPICAL_ANCHORS, MAX_ANCHORS = 4, 8, 64
"""A pool's cost grows with the square of its anchors. Cells that they miss go to a new pool."""
NUM_SCOUTS, MAX_FOCUS, FOCUS_MARGIN = 96, 4096, 0.85
"""Rounds look at a few cells. The anchors of a larger grid are fitted to a sample of it, and must
leave room in the variance for the cells that they have not seen."""
MIN_POOL_EFFICIENCY, MAX_POOL_TAIL_INDEX = 0.3, 0.5
"""A cell with worse weights becomes an anchor. Above 0.5 their variance is infinite."""
MAX_KEPT_NUMBERS = 2**23
"""An anchor's further draws improve its own constant, but are not stored."""
MIN_RELIANCE = 0.05
"""A cell shares the doubts of the anchors on whose draws it puts this much of its weight."""
TILE_TOLERANCE, CELL_TOLERANCE = 0.025, 0.1
"""The errors allowed to interpolation, as shares of the precision: in a tile, and in each cell."""
CELLS_PER_NODE, MIN_AGREEING = 3, 0.995
"""A smaller tile is reweighted in full, as are a few cells that fail their check: it costs less."""


def dear_variance(shares_noise: bool, is_full: bool) -> float:
    """At so many times the allowed variance, a new anchor costs less than more draws would.

    Anchors that share their noise are quick to add, and must all be given any further draws.
    Once they keep no more of their draws, only a new anchor helps.
    """
    return 0.5 if is_full else 1.5 if shares_noise else 6


def max_pool_tail_index(own: float) -> float:
    """Reweighted draws keep the tail of their own weights, which their anchors have passed."""
    return max(MAX_POOL_TAIL_INDEX, own + 0.15)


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
"""Weights and fixed-length chains never flag their draws: at any doubt they leave them to NUTS."""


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
    return is_open and is_smooth and density.dim > SMALL_DIM


def _is_left_open(sampler: NUTS) -> bool:
    return replace(sampler, chain_method=None, search_effort=1) == NUTS()


def after_survey(method: Method, has_mixture: bool, num_heavy: int, is_crowded: bool) -> str:
    """The mixture, or a bridge for each mode, or else nothing but better starts for the chains."""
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


def with_smaller_steps(target_accept_prob: np.ndarray) -> np.ndarray:
    """The acceptance rate to aim for after divergences."""
    return 1 - (1 - target_accept_prob) / 3


def draws_to_cure(
    summary: Mapping[str, np.ndarray], failed: Mapping[str, np.ndarray], effort: Effort
) -> np.ndarray:
    """Twice the draws, or fewer if all that they lack is a little of a count that grows."""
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
    # No more draws settle a search.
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
        least = np.maximum(MIN_ORDINATE_ESS, MIN_ORDINATE_EFFICIENCY * num_draws)
        is_even = (summary["weight_ess"] >= least) & (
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
