"""Where NumPyro's arithmetic runs out of digits, so that a density is silently wrong."""

import math
from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints

from jaxbf._model.sites import Site, bounds_of, innermost, is_flat, per_entry

# A coordinate this far out is within a few digits of rounding on to a bound, or of underflow.
_ROUNDING, _UNDERFLOW, _RUNAWAY = 30.0, 300.0, 1e12


def safe_range(site: Site) -> tuple[float, float]:
    """The unconstrained coordinates between which a latent site's value is not lost to rounding."""
    support = per_entry(site["fn"].support)
    low, high = bounds_of(support)
    if support is constraints.simplex:
        low, high = 0, 1
    elif support in (constraints.corr_cholesky, constraints.corr_matrix):
        return -_ROUNDING / 2, _ROUNDING / 2
    if low is None and high is None:
        may_run = is_flat(site) or getattr(innermost(site["fn"]), "is_bounded", False)
        return (-_RUNAWAY, _RUNAWAY) if may_run else (-math.inf, math.inf)
    near = high if low is None else low
    return (
        -_UNDERFLOW if isinstance(near, int | float) and near == 0 else -_ROUNDING,
        _UNDERFLOW if low is None or high is None else _ROUNDING,
    )


def is_clamped(site: Site) -> Any:
    """Whether each datum's probability is on NumPyro's floor, or ``None`` if there is none."""
    fn, value = innermost(site["fn"]), jnp.asarray(site["value"])
    if isinstance(fn, dist.BernoulliProbs | dist.BinomialProbs):
        failures = value < getattr(fn, "total_count", 1)
        return (failures & (fn.probs > 1 - 1e-14)) | ((value > 0) & (fn.probs < 1e-300))
    if isinstance(fn, dist.CategoricalProbs):
        return fn.log_prob(value.astype(int)) < -700
    if isinstance(fn, dist.LeftCensoredDistribution):
        return fn.censored & (fn.base_dist.cdf(value) < 1e-300)
    if isinstance(fn, dist.RightCensoredDistribution):
        return fn.censored & (fn.base_dist.cdf(value) > 1 - 1e-13)
    if isinstance(fn, dist.IntervalCensoredDistribution):
        low, high = value[..., 0], value[..., 1]
        above = ~fn.left_censored & (fn.base_dist.cdf(low) > 1 - 1e-13)
        below = ~fn.right_censored & (fn.base_dist.cdf(high) < 1e-300)
        is_exact = (low == high) & ~fn.left_censored & ~fn.right_censored
        return jnp.broadcast_to(((above | below) & ~is_exact)[..., None], value.shape)
    return None
