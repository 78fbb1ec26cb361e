"""The thresholds of the search for modes, and of the mixtures that are fitted to them."""

import math

from jaxbf._estimators.policy.effort import SMALL_DIM, Effort, is_small
from jaxbf._model import Density

# --- The search for modes ---

MAX_SEARCHES = 32
"""Attempts to find a point of positive density. All but the first start wider than the prior."""
SEARCH_STEPS, POLISH_STEPS, POLISH_TOLERANCE = 260, 400, 1e-4
"""Evaluations of the density in one optimisation; and the evaluations and the tolerance of the few
that are refined for Laplace's approximation."""


MAX_DIRECTED_CLIMBS = 64
"""For each site, up to this many, one optimisation starts with that site's prior made flat."""
MAX_SCANNED, SCAN_RANGE = 12, (1e-4, 1e4)
"""In a large model, the number of coordinates that are scanned for further modes; and the least and
greatest distance of the first scan."""
VALLEY_DEPTH, NOISE_HEIGHT = 0.3, 0.5
"""The dip in the log density that separates two modes, and the jump between nearly equal points
that shows rounding error."""
NECK_GRADIENT = 1.0
"""An optimisation of a centred hierarchy that ends at so large a gradient is in a funnel's neck."""
NEGLIGIBLE_LOG_SHARE = 12.0
"""A mode whose measured mass is so far below the total is left out."""


def num_climbs(density: Density, effort: Effort, factor: int, num_chains: int) -> tuple[int, int]:
    """The optimisations of the quick search that start under a flat prior, and the other ones.

    Together they make a multiple of four.
    """
    plain = factor * effort.num_starts * (3 if is_small(density) else 1)
    directed = max(factor * min(len(density.blocks) + 1, MAX_DIRECTED_CLIMBS), plain)
    total = 4 * math.ceil(max(plain + directed, num_chains + 2) / 4)
    return directed, total - directed


def first_look(density: Density) -> tuple[int, int]:
    """The quick search's points on each side of the mode along an axis, and from the prior."""
    return (24, 1024) if is_small(density) else (10, 0)


def valley_depth(dim: int) -> float:
    """The dip that separates two modes. In large models ridges curve and optimisers stop early."""
    return VALLEY_DEPTH if dim <= SMALL_DIM else 1 + dim / 8


def search_tolerance(dim: int) -> float:
    """The gain in log density at which an optimisation stops.

    In a large model the last few units cost much, and tell no modes apart.
    """
    return 0.02 if dim <= SMALL_DIM else dim / 64


def bulk_tolerance(dim: int) -> float:
    """The gain at which an optimisation's point is kept as a chain's start.

    Stopping this early leaves the chains apart from each other, and out of a funnel's neck.
    """
    return 1 + dim / 4


def negligible_height(dim: int) -> float:
    """How far below the highest log density a point must be, for there to be no mass around it."""
    return 30 + 3 * dim


def negligible_mass(dim: int) -> float:
    """As `negligible_height`, for a log mass estimated from a chain's density and spread."""
    return 12 + dim


# --- The survey of a cell that may have several modes ---

MAX_SURVEY_ROUNDS, SURVEY_STEPS, ADAPTING_STEPS = 10, 4000, 12
"""The rounds of the thorough search; the evaluations that refine a mode; and those in which the
other coordinates adapt to a scanned value."""
SURVEY_TOLERANCE = 1e-7
"""A climb that stopped early in a curved valley would pass for a mode."""
SETTLED_SHARE, LUCKY_SHARE, UNSETTLED_SHARE = 0.005, 0.05, 0.1
"""Shares of the mass. A round that adds less than the first has found nothing new. If more than the
second is in modes that were each reached only once, the search goes on for longer. If its last
round adds more than the third, it has not converged."""
SCAN_POINTS, MAX_SCAN_POINTS, MAX_UNRESOLVED = 128, 2**16, 0.01
"""A scan's first points and its budget, and the share of the prior that it may leave too coarse."""
STEPPED_SHARE = 0.2
"""The share of the usual evaluations for a density with jumps, where an optimisation may only be
closing in on the edge of one."""
LARGE_PEAK = 0.02
"""Among very many peaks, one with this share of the mass must be found by the search."""
MIN_RUGGED_TURNS = 8
"""A scan whose first points change direction so often is refined until it shows every peak."""
RUGGED_PARENTS, SMOOTH_PARENTS, RUGGED_PEAKS, SMOOTH_PEAKS = 4, 48, 12, 3
"""The modes that a round scans through, and the peaks on each line that it optimises from: for a
density with many peaks, and for one with few."""
FEW_MODES, SHARED_MODES = 16, 4
"""The heaviest modes whose coordinates are recombined with those of others, and the modes that
neighbouring cells start from."""
MAX_LABELS, MAX_MOVES, SYMMETRY_HEIGHT = 32, 256, 5.0
"""The longest axis whose entries are swapped, the swaps and flips that are tried, and the most
that one may change the height by and still count as a symmetry."""
MAX_UNNAMED_LABELS = 6
"""The most mixture components that sites with equal priors are assigned to, for label swaps."""
LOOSE_GAIN, MAX_LOOSE_ENDS, LOOSE_GAP = 1e-3, 5, 0.3
"""In a large model: the further gain that shows an optimisation to be unfinished; how many such end
points get chains; and how far apart they must be, as a share of the range of all."""
MAX_SPLIT = 24
"""The modes that are bridged one by one. More are left to tempering."""
SAME_MODE_GAP, MAX_MODE_OVERLAP = 0.5, 0.003
"""Two sets of chains are in one mode if their quartiles agree to this share of the interquartile
range. They are in two if a plane parts all but this share of their draws."""


def screen_size(density: Density) -> int:
    """The points of the prior that a round evaluates. Only they can find a plateau."""
    return 2**15 if density.is_rough and is_small(density) else 2**12


def new_modes_at_once(dim: int) -> int:
    """How many of a batch's highest end points are refined and measured."""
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
"""MCMC takes over if the weights' effective share is lower, or if their tail is still heavy after
so many draws."""
MIN_FLOOR_ESS, FLOOR_ERRORS = 100, 5.0
"""Importance sampling that misses mass is too low. So a trial with this effective sample size, less
so many standard errors, is a lower bound for any later estimate."""
JOINED_OVERLAP = 0.02
"""The share of their draws that two modes have in common, if they are parts of one ridge."""
RIDGE_STEPS, RIDGE_WEIGHT, MAX_RIDGE_COMPONENTS = 30, 4.0, 128
"""The evaluations in an optimisation back on to a ridge, the weight there that calls for a
component, and the components that one round may add."""
RIDGE_TAIL_COMPONENTS = 20
"""A ridge is followed until this many of its components would hold no mass to speak of."""
MAX_RETRIED_DIM = 6
"""With so few parameters, a mixture is quicker than chains where one normal proposal has failed."""
METROPOLIS_THINNING = 8
"""Proposals for each draw of a fit. At the least efficiency, about one of them is accepted."""


def population_size(dim: int, num_components: int) -> int:
    """The draws in a round of fitting."""
    return min(4096 * math.ceil(dim / 12) + 32 * num_components, 2**15)
