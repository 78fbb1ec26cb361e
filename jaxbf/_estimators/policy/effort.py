"""How much work goes into a posterior, and into a grid of them."""

from typing import NamedTuple

import numpy as np

from jaxbf._checks import MIN_ESS
from jaxbf._model import Density
from jaxbf._model.density import JOINT
from jaxbf._settings import Bridge, Thermodynamic

# --- Effort ---

PILOT_DRAWS = 2048
"""The first draws of a posterior: enough for its diagnostics, and for most precisions."""
FEW_CELLS, IDLE_CHAINS = 32, 32
"""With at most so many cells an accelerator would be mostly idle, so each gets so many chains."""
STEPS_PER_DRAW, WEIGHTS_PER_DRAW = 64, 4
"""The leapfrog steps, and the importance weights, that count as one draw of the budget."""
MARGIN = 0.92
"""The share of the allowed variance to aim for, so that another round is unlikely."""
SMALL_DIM, SMALL_WORK = 32, 8192
"""Up to so many parameters, and operations in the density, a model counts as small."""

MIN_COMPACTED_STEPS = 16
"""Unfinished cells move to a smaller block, which must be compiled, only if they still need so many
segments."""


class Effort(NamedTuple):
    """The least and the most work that goes into a posterior, where the settings leave it open.

    Attributes
    ----------
    num_starts
        Optimisations from the prior in the search for modes. See `num_climbs`.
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


def is_small(density: Density) -> bool:
    """Whether thousands of evaluations cost next to nothing."""
    return density.dim <= SMALL_DIM and density.graph.work(JOINT, [0])[0] < SMALL_WORK


def effort_for_simulations(dim: int, precision: float) -> Effort:
    """Less work for each of many simulated data sets, and a smaller budget for the hard ones."""
    if precision < 0.04:
        return Effort()
    if dim > SMALL_DIM:
        return Effort(max_draws=40_000, max_path_draws=0)
    return Effort(4, 80, 512, 4, 100, max_draws=40_000, max_path_draws=400_000)


def first_draws(estimator: str, effort: Effort) -> int:
    """The draws before importance weights are first judged, or 0 for an estimator with chains."""
    shares = {"importance": 1, "hierarchy": 0.25, "mixture": 4}
    return int(effort.pilot_draws * shares.get(estimator, 0))


def next_stage(num_draws: np.ndarray, goal: np.ndarray) -> np.ndarray:
    """The draws to have next, on the way to a goal.

    A distant goal is approached in stages, since a pilot's variance is rough and its proposal
    poor. The last stage is sized before it is run, which keeps the error honest.
    """
    staged = np.where(goal > 2.5 * num_draws, np.minimum(0.7 * goal, 4 * num_draws), goal)
    return np.ceil(np.maximum(staged, 1.1 * num_draws))


# --- Grids ---

MIN_POOLED_CELLS, TYPICAL_ANCHORS, MAX_ANCHORS = 4, 8, 64
"""A pool's cost grows with the square of its anchors. Cells that they miss go to a new pool."""
NUM_SCOUTS, MAX_FOCUS, FOCUS_MARGIN = 96, 4096, 0.85
"""The cells that a round evaluates; the size past which a grid's anchors are chosen on a sample of
its cells; and the margin in the variance that they then leave for the other cells."""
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
