"""The derivative of a log marginal likelihood in an input, from one sample of the posterior.

The draws are reweighted to four nearby values of the input, and the central differences of those
estimates are extrapolated to a step of 0. That tends to the posterior mean of the log joint's
derivative (Fisher's identity), but needs no gradient, and also counts the steps of a density.
"""

from typing import NamedTuple

import numpy as np

from jaxbf.core._diagnostics import variance_of_sum
from jaxbf.core._namespace import Array, log_sum_exp, namespace

OFFSETS = np.array([-1, -0.25, 0.25, 1])
"""The values' distances from the input's own, in steps."""

_INNER, _OUTER = np.array([0, -2, 2, 0]), np.array([-0.5, 0, 0, 0.5])
# The inner difference has a sixteenth of the outer one's error.
_CORRECTION = (_INNER - _OUTER) / 15


class Slope(NamedTuple):
    """A derivative, the variance of its estimate, and the posterior sd of the log joint's own."""

    slope: Array
    variance: Array
    spread: Array


def slope(log_weights: Array, changes: Array, step: Array) -> Slope:
    """The derivative of the log marginal likelihood.

    Parameters
    ----------
    log_weights : (segment, draw)
        The draws' normalised weights under the posterior. Segments are in the order sampled.
    changes : (offset, segment, draw)
        The log joint at each of `OFFSETS`, less that at the input's own value.
    """
    xp, stencil = namespace(log_weights, changes), (_INNER + _CORRECTION) / step
    moved = log_weights + changes
    log_ratios = log_sum_exp(moved.reshape(len(OFFSETS), -1))
    terms = xp.tensordot(stencil, xp.exp(moved - log_ratios[:, None, None]), 1)
    scores, weights = xp.tensordot(stencil, changes, 1), xp.exp(log_weights)
    spread = xp.sqrt(xp.sum(weights * (scores - xp.sum(weights * scores)) ** 2))
    # The whole correction is counted as error too, which covers what it leaves.
    variance = variance_of_sum(xp.sum(terms, axis=1)[None]) + (_CORRECTION @ log_ratios / step) ** 2
    return Slope(stencil @ log_ratios, variance, spread)
