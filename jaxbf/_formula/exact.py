"""Refuse a continuous response that the terms fit exactly: its marginal likelihood is infinite."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpyro
from scipy import sparse
from scipy.linalg import orth
from scipy.sparse.linalg import lsmr

from jaxbf._errors import ModelError
from jaxbf._formula.mixed import MixedModel

# Residuals below this share of the response are rounding: text files keep 15 digits.
_ROUNDING = 1e-13
# Noise shows in a few rows, so that large data seldom need a full solve.
_FIRST_ROWS = 2000
# A peak this far above the integrand at rounding's scale, in nats, holds all of the mass.
_NEGLIGIBLE = 20.0


def refuse_exact_fit(
    fn: MixedModel,
    inputs: Mapping[str, Any],
    fixed: Mapping[str, np.ndarray],
    restricted: Mapping[str, Any],
) -> None:
    """Raise if the likelihood grows without bound as sigma shrinks, and no prior stops it.

    With ``spare`` more rows than the design has independent columns, it grows as sigma^-spare.
    """
    if fn.others or any(own is not None for own in (fn.recording.errors, fn.recording.censoring)):
        return
    y = fn.y - fixed.get("ndt", 0)
    if "sigma" not in fn.priors.keys() - fixed.keys() or not fn.family.support[1](y, None).all():
        return
    y = np.log(y) if fn.family.logs_response else y
    # Rounding a response moves its logarithm by as much as it moves 1.
    size = np.abs(y).max() + np.abs(fn.offset).max() + fn.family.logs_response or 1.0
    held = np.array([fixed.get(name, np.nan) for name in fn.coefficients], float)
    target = (y - fn.offset - fn.fixed @ np.nan_to_num(held)) / size
    dense = fn.fixed[:, np.isnan(held)]
    slopes = {
        (site, column): (grouping.factor.codes, values)
        for grouping in fn.groupings
        for site, (column, values) in zip(grouping.scales, grouping.columns.items(), strict=True)
        if fixed.get(site, 1) != 0
    }
    order = fn.groupings[0].factor.codes if fn.groupings else np.zeros(len(y))
    first = np.argsort(order, kind="stable")[:_FIRST_ROWS]
    if not _spans(_design(dense, slopes, first), target[first]):
        return

    def log_prior(name: str, scales: np.ndarray) -> np.ndarray:
        """A scale parameter's log prior density for its logarithm."""
        low = restricted.get(name, (None,))[0]
        if name in fixed or isinstance(low, str):
            return np.full(len(scales), -np.inf)
        if fn.priors[name].uses_sigma:
            return np.zeros(len(scales))
        prior = fn.priors[name].make(inputs)
        inside = np.asarray(prior.support(scales)) & (scales > (low or 0))
        return np.where(inside, prior.log_prob(scales), -np.inf) + np.log(scales)

    # Where the group effects leave no rows to spare, their scales can still vanish with sigma.
    for kept in (slopes, {}) if slopes else ({},):
        design = _design(dense, kept, np.arange(len(y)))
        if not _spans(design, target):
            return
        # Only a saturated design fits noise. A common seed could be that of a simulated predictor.
        noise = np.random.default_rng(design.shape).standard_normal(len(y))
        if design.shape[1] >= len(y) and _spans(design, noise):
            continue
        spare, scales = max(len(y) - design.shape[1], 1), size * np.geomspace(_ROUNDING, 1, 53)
        vanishing = {"sigma", *(key[0] for key in slopes if key not in kept)}
        with numpyro.validation_enabled(False):
            height = sum(log_prior(name, scales) for name in vanishing) - spare * np.log(scales)
        if np.isfinite(height[0]) and height[0] > height.max() - _NEGLIGIBLE:
            raise ModelError(_explain(fn, with_groups=bool(kept)))


def _design(dense: np.ndarray, slopes: Mapping[Any, tuple], rows: np.ndarray) -> sparse.csr_array:
    """The fixed and group-level columns in some rows, scaled so that LSMR converges quickly."""
    norms = np.linalg.norm(dense[rows], axis=0)
    scaled = dense[rows][:, norms > 0] / norms[norms > 0]
    blocks = [sparse.csr_array(orth(scaled) if scaled.size else scaled)]
    for codes, values in slopes.values():
        norms = np.sqrt(np.bincount(codes[rows], values[rows] ** 2))
        block = sparse.csc_array((values[rows], (np.arange(len(rows)), codes[rows])))
        blocks.append(block[:, np.flatnonzero(norms)] @ sparse.diags_array(1 / norms[norms > 0]))
    return sparse.hstack(blocks, format="csr")


def _spans(design: sparse.csr_array, target: np.ndarray) -> bool:
    """Whether some combination of the columns is within rounding of a target of size 1 or less."""
    # Each pass gains up to ten digits, from the residuals of the one before.
    for _ in range(2 if design.shape[1] else 0):
        solution = lsmr(design, target, atol=1e-10, btol=1e-10, conlim=0, maxiter=1000)[0]
        target = target - design @ solution
    return bool(np.sqrt(np.mean(target**2)) <= _ROUNDING)


def _explain(fn: MixedModel, with_groups: bool) -> str:
    name = fn.response[1:-1]
    if np.ptp(fn.y) == 0:
        cause, remedy = f"is {fn.y[0]:g} in every row", "Check that it is the right column"
    else:
        cause = f"is fitted exactly by the {'fixed and group-level ' * with_groups}terms"
        remedy = "Remove any term or offset that is computed from the response"
        remedy += ", and if it is constant within groups, keep one row for each" * with_groups
    return (
        f"The response {name!r} {cause}, so the likelihood grows without bound as sigma nears 0, "
        f"and there is no marginal likelihood to estimate. {remedy}. If the data are right, state "
        "their precision with .fix(sigma=...), or with a lower bound (lb=) on the prior of sigma."
    )
