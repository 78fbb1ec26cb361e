"""The estimators as pure functions: arrays in, named tuples out.

Everything here runs under ``jax.jit`` and ``jax.vmap``, in the precision of its arguments, and
judges nothing: trouble comes back as data. Densities are over unconstrained real vectors.
"""

from jaxbf.core._bridge import (
    BridgeEstimate,
    Proposal,
    bridge_log_ratios,
    bridge_sampling,
    fit_proposal,
    solve_bridge,
)
from jaxbf.core._diagnostics import (
    bounded_scores,
    jackknife_variance,
    segment_convergence,
    variance_of_sum,
)
from jaxbf.core._estimators import importance_sampling, thermodynamic_integration
from jaxbf.core._gaussian import Gaussian, fit_gaussian
from jaxbf.core._importance import (
    Cover,
    ImportanceEstimate,
    average_weights,
    defensive_cover,
    patch_cover,
)
from jaxbf.core._mcmc import Chain, Draws, Tuning, advance_chain
from jaxbf.core._modes import Summit, climb
from jaxbf.core._reweighting import (
    Reweighted,
    SegmentWeights,
    mixture_log_density,
    reconcile_anchors,
    reweight,
    sum_segments,
)
from jaxbf.core._savage_dickey import conditional_weights
from jaxbf.core._thermodynamic import (
    Ladder,
    PathEstimate,
    Sweeps,
    integrate_path,
    reference_path,
    sweep_ladder,
)

__all__ = [
    "BridgeEstimate",
    "Chain",
    "Cover",
    "Draws",
    "Gaussian",
    "ImportanceEstimate",
    "Ladder",
    "PathEstimate",
    "Proposal",
    "Reweighted",
    "SegmentWeights",
    "Summit",
    "Sweeps",
    "Tuning",
    "advance_chain",
    "average_weights",
    "bounded_scores",
    "bridge_log_ratios",
    "bridge_sampling",
    "climb",
    "conditional_weights",
    "defensive_cover",
    "fit_gaussian",
    "fit_proposal",
    "importance_sampling",
    "integrate_path",
    "jackknife_variance",
    "mixture_log_density",
    "patch_cover",
    "reconcile_anchors",
    "reference_path",
    "reweight",
    "segment_convergence",
    "solve_bridge",
    "sum_segments",
    "sweep_ladder",
    "thermodynamic_integration",
    "variance_of_sum",
]
