"""The thresholds of the samplers and of each estimator."""

import math
from typing import NamedTuple

import numpy as np

from jaxbf.core._gaussian import MAX_DENSE_DIM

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
"""Further windows of one segment each, while the metric or the log density is still changing."""
MAX_METRIC_CHANGE = 1.0
"""A log scale that changes by more is still moving, and the step size is rescaled with it."""
LOCK_STEP_LENGTH = 24
"""The longest warm-up trajectory under ``vmap``, where all chains wait for the longest one."""
MIN_SPREAD_DRAWS, MIN_DRAWS_PER_RANK = 25, 4
"""The draws that it takes to compare chains' spreads, and to fit a direction of the metric."""
MIN_HMC_DIM = 17
"""With fewer parameters, NUTS's trees are so short that a fixed length gains nothing."""

MAX_HMC_LENGTH = 32
"""The mean steps in a trajectory. A posterior that needs more mixes slowly, and is left to NUTS."""
HMC_DURATION, DIAGONAL_DURATION, WARM_UP_DURATION = 3.3, 4.0, 2.5
"""Mean integration times: in sampling, while the metric is diagonal, and in later warm-up.

The slowest direction of a hierarchy is about twice as wide as the metric says, and a quarter turn
in it takes 3.3.
"""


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
"""The lowest optimisations that are refined with the highest, since they may only have stalled."""
MAX_TRIALS, GOOD_EFFICIENCY, LEAST_PROGRESS = 4, 0.4, 0.03
"""The trials of a proposal; the effective share of its draws that is good enough; and what each
refit must add to that share."""
MIN_PATCH_ROUNDS, MAX_PATCH_ROUNDS, NUM_PATCHES = 3, 6, 6
"""The rounds that add components where the weights are largest, and the components in each."""

MAX_WEIGHT, NEGLIGIBLE_SHARE = 8, 1e-3
"""Components are added until weights of so many times the mean carry under this share of the mass.
"""
PROBE_DISTANCES, NUM_PROBE_DIRECTIONS, UNSEEN_WEIGHT = 8 * 4.0 ** np.arange(8), 8, 30
"""Probes, in standard deviations, for places whose weight is so large that no draw goes there."""
MIN_EFFICIENCY, MAX_TAIL_INDEX = 0.2, 0.7
"""MCMC takes over below this effective share of the draws, or above this tail index, which is the
limit of Vehtari et al. (2024)."""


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
"""Newton's method for the effects' mode: the most steps, the gain in log density for each effect at
which it stops, and the multiples of a step that are tried."""
MARGINAL_CLIMB_STEPS, MAX_MARGINAL_CLIMBS, NEAR_SHIFT = 10, 6, 2.5
"""The variance parameters are optimised in runs of so many steps, at most so many runs, until one
moves them less than this."""
MAX_SHIFT, FIRST_SPREADS = 0.7, (0.05, 0.4)
"""The longest of those steps; and the first guesses at the posterior spread of the likelihood's own
parameters, and of the variance parameters."""
NUM_MARGINAL_STARTS, CONFLICT_DISTANCE = 3, 2.5
"""Those runs start from so many of the search's end points if it is in doubt. They also start from
a fit without group effects if, in that fit, a parameter lies so many of its prior's spreads from
the prior's centre."""
CONFLICT_SCAN, MIN_HIERARCHY_DIM = np.append(0, np.geomspace(1, 1e7, 31)), 6
"""A small model's group effects are drawn only if there is such a conflict, which is looked for at
these spreads of each coefficient. It needs so many parameters to have a few groups."""
SAME_MARGINAL_GAP, SAME_MARGINAL_SHIFT = 5.0, 2.5
NEGLIGIBLE_MARGINAL, MAX_MARGINAL_MODES = 25.0, 2
"""Two runs are in one mode if each coefficient is within so many standard deviations, and each log
scale within so much. A mode so much lower is left out, and with more modes MCMC takes over."""
NEGLIGIBLE_SHOULDER = 10.0
"""The unknown scale of a coefficient nearly always has a shoulder at its prior. One that is so much
lower is left to the defensive mixture."""
MAX_MARGINAL_SCATTER, MAX_OCCAM = 3.0, 12.0
"""A run has failed if its log weights have a wider interquartile range, or lie further below the
joint density at its start than integrating out each parameter can explain."""
SCALE_STEPS, SCALE_POINTS, MAX_SCALE_STAGES = (0.5, -1.5), 4, 6
"""The log of each scale is then scanned up and down, in stages of so many steps."""
SCALE_DEPTHS, SCALE_VALLEY = (100, 25), 2.0
"""The fall in log density at which each scan ends, and the dip that shows a second mode."""
LEAST_PATCH = 0.005
"""The least share of the draws for a component that is added to cover missed mass."""
COEFFICIENT_DISTANCES, HEAVY_TAIL = 2.5 * 1.3 ** np.arange(24), 3
"""Coefficients are probed at these standard deviations, for so many times a normal density."""
DRAWS_AT_ONCE, MIN_DRAW_ESS, MIN_DRAW_EFFICIENCY = 256, 150, 0.01
"""Draws of the parameters other than the effects: the number in a step; the effective sample size
that a standard error needs, and more if the effects are not normal; and the effective share below
which MCMC is quicker."""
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
NONLINEARITY_STEPS, SLOPE_TOLERANCE = np.array([1.0, 3, 6, 12, 24]), 0.01
"""The likelihood is read at these standard deviations of each coefficient. The first two show its
distance from a parabola, and a slope that rises by more than this share shows it is not concave."""
FEW_LEVELS, CONFOUNDED_SHARE = 16, 2e-3
"""With fewer levels, or so little of a curvature left by other effects, a factor is confounded with
those, and the gradient of its variance takes several draws."""
NEGLIGIBLE_SKEW = 0.1
"""The variance of the log weights that the skew of the effects may add, and be left alone."""
MIN_METROPOLIS_WORK = 2**17
"""The operations in a density from which `fit` proposes the effects, since NUTS takes minutes."""
METROPOLIS_EFFICIENCY, MAX_METROPOLIS_THINNING, METROPOLIS_WARM_UP = 0.25, 8, 32
"""Its chains are thinned until each step has so many effective proposals, unless that takes more
than so many; and the steps that they discard."""
METROPOLIS_STREAM = 2**33
"""Its random numbers, which no estimator uses."""


def max_misfit(num_levels: int) -> float:
    """The most variance that non-normal group effects may add to a log weight.

    Groups that all succeed, say, give the weights a tail that few draws show, so MCMC takes over. A
    sum of many groups' small misfits has no such tail.
    """
    return min(max(num_levels / 600, 0.2), 2)


def max_nonlinearity(is_normal: bool, is_concave: bool) -> float:
    """The most by which the log likelihood may miss a parabola, past which MCMC takes over.

    With normal data only a curved predictor makes it miss. Rare events do so too, but leave it
    concave, and the defensive mixtures cover such tails.
    """
    return 1.5 if is_concave and not is_normal else 0.15


def num_pairs(misfit: float, dim: int) -> int:
    """Further pairs of effects cost little and average their misfit away, as memory allows."""
    return min(1 if misfit < 0.15 else 4, max(2**14 // dim, 1))


def fitting_draws(dim: int) -> int:
    """In a round of fitting: enough mirrored pairs for a regression on every coordinate."""
    return 32 * math.ceil(1 + dim / 10)


# --- Thermodynamic integration ---

MIN_RUNGS, FIRST_PRIOR_RUNGS, LOWEST_TEMPERATURE = 6, 16, 1e-5
"""The fewest rungs; and the first rungs and lowest temperature of a path from the prior."""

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
    """The most leapfrog steps in a trajectory on a rung.

    On the path from the prior of a large model, swaps move a state further than long trajectories
    do. In a small model those cost little, and heavy tails need them.
    """
    return math.inf if is_reference or dim < MIN_HMC_DIM else 32


# --- Draws from elsewhere ---

MIN_GIVEN_DRAWS, SUSPECT_SCORE, WRONG_SCORE = 100, 4.0, 7.0
"""The fewest draws to accept, and two limits in standard errors on the test of Stein's identities:
past the first the draws only start chains, and past the second they are refused."""


# --- Savage-Dickey ---

MIN_ORDINATE_ESS, MIN_ORDINATE_EFFICIENCY, MAX_ORDINATE_TAIL_INDEX = 400, 0.4, 0.3
"""Strict, since only the full model is sampled: uneven terms suggest a tail not yet seen."""
MAX_ORDINATE_DRAWS = 16_384
"""Bridging both models costs less than more further draws than this."""


# --- Derivatives in the inputs ---

FIRST_STEP = 0.08
"""Of an input's size. It is long enough for some draws to show a bound that the input moves."""
MAX_STEP_EFFECT = 0.3
"""The spread of the log weights that a step may cause, at which they are still nearly even."""
MAX_STEP_CUTS, INVALID_STEP_CUT = 8, 8
"""The tries at a step, and how many times shorter it gets if the model cannot take its end."""
MAX_JUMP = 2.0
"""Beyond a larger jump of the log density there are too few draws to reweight."""
NEGLIGIBLE_WEIGHT = 1e-6
"""Draws with so much less than the mean weight lie where the density may overflow."""
