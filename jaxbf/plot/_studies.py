"""Figures of Bayes factors over simulated data sets."""

import math
from typing import TYPE_CHECKING

import numpy as np

from jaxbf.plot._style import COLOURS, FLAG, model_labels, new_axes, plain, ratio_ticks
from jaxbf.results import Calibration, DesignAnalysis

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NUM_BINS = 10


def calibration(result: Calibration, *, ax: "Axes | None" = None) -> "Axes":
    """Plot how often the numerator was true against its posterior probability.

    Calibrated probabilities lie on the diagonal. Each point is a tenth of the range, with a 95%
    Wilson interval, and the ticks along the edges are the data sets.
    """
    if not isinstance(result, Calibration):
        raise TypeError(f"Expected the result of jaxbf.calibrate, but got {type(result).__name__}.")
    ax, chance = new_axes(ax), result.probability
    bins = np.unique(
        np.minimum((chance * _NUM_BINS).astype(int), _NUM_BINS - 1), return_inverse=True
    )[1]
    counts = np.bincount(bins)
    said, seen = (np.bincount(bins, values) / counts for values in (chance, result.truth))
    centre = (seen + 1.92 / counts) / (1 + 3.84 / counts)
    reach = 1.96 * np.sqrt(seen * (1 - seen) / counts + 0.96 / counts**2) / (1 + 3.84 / counts)
    ax.plot([0, 1], [0, 1], color="0.6", linewidth=1, linestyle="--")
    ax.vlines(said, centre - reach, centre + reach, color=COLOURS[0], linewidth=1)
    ax.plot(said, seen, "o", color=COLOURS[0])
    edges, flagged = 1.1 * result.truth - 0.05, ~result.reliable
    ax.plot(chance, edges, "|", color="0.3", alpha=0.25)
    if flagged.any():
        ax.plot(
            chance[flagged],
            edges[flagged],
            "x",
            color=FLAG,
            label=f"{flagged.sum():,} not reliable",
        )
        ax.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(0, 0.92))
    name = model_labels(result.numerator, result.denominator)[0]
    ax.set_xlabel(plain(f"Posterior probability of {name}"))
    ax.set_ylabel("Share of data sets that it made")
    ax.set_title(f"{len(chance):,} data sets, p = {result.p_value:.2g}", fontsize="medium")
    return ax


def design_analysis(result: DesignAnalysis, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the distribution of Bayes factors, with the chance of passing the threshold each way.

    The outermost bars also hold whatever lies beyond them.
    """
    if not isinstance(result, DesignAnalysis):
        raise TypeError(
            f"Expected the result of jaxbf.design_analysis, but got {type(result).__name__}."
        )
    ax, bound, known = new_axes(ax), math.log(result.threshold), ~np.isnan(result.log_bf)
    ends = np.quantile(result.log_bf[known], [0.01, 0.99]) if known.any() else np.zeros(2)
    # The thresholds are edges of bins, so that each bar has one colour.
    width = bound / 4 if bound > 0.5 else 0.25
    first, last = (
        int(np.clip(sign * end / width, bound / width + 4, bound / width + 32))
        for sign, end in zip((-1, 1), ends, strict=True)
    )
    edges = width * np.arange(-first, last + 1)
    logs = np.clip(result.log_bf, edges[0], edges[-1])
    chances, weights = result.summary()["chance"], np.full(len(logs), 1 / len(logs))
    source = result.truth.removeprefix("the posterior of ")
    names = list(dict.fromkeys([result.numerator, result.denominator, source]))
    short = dict(zip(names, model_labels(*names), strict=True))
    top, bottom = short[result.numerator], short[result.denominator]
    for outcome, members, label, colour in (
        ("numerator", result.log_bf > bound, f"for {top}", COLOURS[0]),
        ("inconclusive", np.abs(result.log_bf) <= bound, "inconclusive", "0.75"),
        ("denominator", result.log_bf < -bound, f"for {bottom}", COLOURS[1]),
    ):
        text = plain(f"{chances[outcome]:.1%} {label}", 40)
        ax.hist(logs[members], edges.tolist(), weights=weights[members], color=colour, label=text)
    if (flagged := ~result.reliable).any():
        text = f"{flagged.sum():,} not reliable" + f", {(~known).sum():,} with no estimate" * (
            not known.all()
        )
        ax.plot(logs[flagged], 0 * logs[flagged], "x", color=FLAG, clip_on=False, label=text)
    for side in (-bound, bound):
        ax.axvline(side, color="0.4", linewidth=0.8, linestyle="--")
    ax.set_xticks(*ratio_ticks(edges[0], edges[-1]))
    ax.set_ylim(0, 1.35 * ax.get_ylim()[1])
    ax.set_xlabel(plain(f"Bayes factor: {top} over {bottom}"))
    ax.set_ylabel("Share of data sets")
    ax.set_title(
        plain(f"Data from {result.truth.removesuffix(source)}{short[source]}"), fontsize="medium"
    )
    ax.legend(fontsize="small", loc="upper right", framealpha=0.9, edgecolor="none")
    return ax
