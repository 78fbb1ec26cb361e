"""The derivative of a log marginal likelihood in an input, from one sample of the posterior.

The draws are reweighted to four nearby values of the input, and the central differences of those
estimates are extrapolated to a step of 0. That tends to the posterior mean of the log joint's
derivative (Fisher's identity), but needs no gradient, and also counts the steps of a density.
"""

from collections.abc import Sequence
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
    """An estimate of a derivative.

    Attributes
    ----------
    terms : (segment,)
        Each segment's part in its error.
    further
        The variance that those do not show.
    spread
        The posterior standard deviation of the log joint's own derivative.
    """

    slope: Array
    terms: Array
    further: Array
    spread: Array

    @property
    def variance(self) -> Array:
        return self.further + (variance_of_sum(self.terms[None]) if len(self.terms) > 1 else 0)


def add_slopes(parts: Sequence[tuple[Array, Slope]]) -> Slope:
    """A weighted sum. Where segments come from the same random numbers, their errors cancel."""
    length = max((len(own.terms) for _, own in parts), default=0)
    total = Slope(0.0, np.zeros(length), 0.0, 0.0)
    for weight, own in parts:
        xp = namespace(own.terms)
        total = Slope(
            total.slope + weight * own.slope,
            total.terms + weight * xp.pad(own.terms, (0, length - len(own.terms))),
            total.further + weight**2 * own.further,
            xp.maximum(total.spread, own.spread),
        )
    return total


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
    further = (_CORRECTION @ log_ratios / step) ** 2
    return Slope(stencil @ log_ratios, xp.sum(terms, axis=1), further, spread)
