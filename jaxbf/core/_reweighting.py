"""Reweight the pooled draws of a few anchors to many targets.

Multistate bridge sampling (Geyer 1994; Shirts & Chodera 2008), in Doss's (2010) two stages: the
anchors' constants come first, and every other target is one weighted sum over the pooled draws.
Errors travel as *influences*: a row with one entry for each segment (a stretch of one chain),
whose sum of squares is the variance. Adding rows keeps every correlation.
"""

from typing import NamedTuple

from jaxbf.core._diagnostics import HILL_SIZE, largest, pareto_k, tail_index
from jaxbf.core._namespace import Array, log_sum_exp, namespace

# Where anchors barely overlap, the few draws that would show it may not have come up.
_UNSEEN_OVERLAP = 2e-3


class SegmentWeights(NamedTuple):
    """Importance weights summed within segments, each field (target, segment).

    ``total`` and ``squares`` sum the weights and their squares, relative to ``exp(log_peak)``.
    """

    log_peak: Array
    total: Array
    squares: Array


class Reweighted(NamedTuple):
    """Reweighted estimates.

    Attributes
    ----------
    log_ml : (target,)
    share : (target, anchor)
        The weight that falls on each anchor's draws, which is also the derivative of ``log_ml``
        with respect to that anchor's log constant.
    influence : (target, segment)
        The error of ``log_ml`` if the anchors' constants were exact.
    ess : (target,)
        Kish's effective number of draws.
    pareto_k, tail_index : (target,)
        As in `ImportanceEstimate`, from the segments' largest weights.
    """

    log_ml: Array
    share: Array
    influence: Array
    ess: Array
    pareto_k: Array
    tail_index: Array


def mixture_log_density(log_densities: Array, log_ml: Array, num_draws: Array) -> Array:
    """The log of the pooled draws' density, times their number.

    Parameters
    ----------
    log_densities : (anchor, ...)
        Every anchor's unnormalised log density at every pooled draw.
    log_ml, num_draws : (anchor,)
    """
    xp = namespace(log_densities, log_ml)
    terms = xp.moveaxis(log_densities, 0, -1) + (xp.log(num_draws) - log_ml)
    return log_sum_exp(terms)


def sum_segments(log_weights: Array) -> SegmentWeights:
    """Reduce (..., draw) log weights, a target's log density less the mixture's."""
    xp = namespace(log_weights)
    log_peak = xp.maximum(xp.max(log_weights, axis=-1), xp.finfo(log_weights.dtype).min / 4)
    weights = xp.exp(log_weights - log_peak[..., None])
    return SegmentWeights(log_peak, xp.sum(weights, axis=-1), xp.sum(weights**2, axis=-1))


def reweight(weights: SegmentWeights, membership: Array, portions: Array = None) -> Reweighted:
    """Estimate each target's log integral from its weights.

    Parameters
    ----------
    membership : (segment, anchor)
        1 where the segment was drawn from the anchor, and 0 elsewhere. Segments are in the
        order sampled, chain after chain.
    portions : (segment,)
        Each segment's share of its anchor's draws, if those have weights of their own.
    """
    xp = namespace(*weights)
    peak = xp.max(weights.log_peak, axis=-1, keepdims=True)
    relative = xp.exp(weights.log_peak - peak)
    sums = weights.total * relative
    total = xp.sum(sums, axis=-1)
    sums = sums / total[:, None]
    share = sums @ membership
    counts = xp.sum(membership, axis=0)
    noise = sums - share @ membership.T * (
        membership @ (1 / counts) if portions is None else portions
    )
    # Neighbouring segments are correlated when a chain is slow: extrapolate as for an AR(1).
    lagged = (noise[:, 1:] * noise[:, :-1]) @ membership[1:]
    correlation = xp.clip(lagged / (noise**2 @ membership + 1e-30), 0, 0.9)
    inflation = (1 + correlation) / (1 - correlation) * counts / (counts - 1)
    tail = largest(weights.log_peak, HILL_SIZE + 1)
    return Reweighted(
        log_ml=peak[:, 0] + xp.log(total),
        share=share,
        influence=noise * (xp.sqrt(inflation) @ membership.T),
        ess=total**2 / xp.sum(weights.squares * relative**2, axis=-1),
        pareto_k=pareto_k(tail),
        tail_index=tail_index(tail),
    )


def reconcile_anchors(
    log_ml: Array, influence: Array, reweighted: Reweighted
) -> tuple[Array, Array, Array]:
    """Improve the anchors' own estimates by what their overlap says of their ratios.

    Reweighting the pool to an anchor should give that anchor's constant back. One generalised
    least-squares step spreads the discrepancy over the anchors, so each gains from the draws
    of its neighbours and a chain of ratios cannot drift.

    Parameters
    ----------
    log_ml : (anchor,)
    influence : (anchor, segment)
    reweighted
        The anchors as targets, under the mixture that ``log_ml`` defines.

    Returns
    -------
    log_ml, influence
        Improved.
    tension : (anchor,)
        The discrepancy in standard errors. A large one means that some anchor is wrong.
    """
    xp = namespace(log_ml, influence)
    discrepancy = reweighted.log_ml - log_ml
    response = xp.eye(len(log_ml)) - reweighted.share
    spread = reweighted.influence - response @ influence
    explained = response @ (influence @ influence.T)
    # The gain ignores the correlation of the two kinds of error, which is noisy to estimate;
    # the influences that come out include it.
    noise = reweighted.influence @ reweighted.influence.T
    noise = noise + xp.diag(0.2 * xp.diag(noise) + _UNSEEN_OVERLAP**2)
    covariance = explained @ response.T + noise
    gain = xp.linalg.solve(covariance, explained).T
    tension = xp.abs(discrepancy) / xp.sqrt(xp.sum(spread**2, axis=1) + (5 * _UNSEEN_OVERLAP) ** 2)
    return log_ml + gain @ discrepancy, influence + gain @ spread, tension


def weight_influence(log_weights: Array) -> Array:
    """What each row of (n, k) importance weights adds to the error of the log of their mean."""
    xp = namespace(log_weights)
    sums = xp.sum(xp.exp(log_weights - xp.max(log_weights)), axis=1)
    return sums / xp.sum(sums) - 1 / len(sums)
