"""Figures of how an estimate was reached: a thermodynamic path, and Savage-Dickey's ordinates."""

import math
from typing import TYPE_CHECKING

import numpy as np

from jaxbf.plot._style import COLOURS, model_labels, new_axes, plain, verdict_note
from jaxbf.results import BayesFactor, MarginalLikelihood, SavageDickey
from jaxbf.results._display import exponential

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NUM_BINS = 4000


def path(result: MarginalLikelihood | BayesFactor, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the integrand against temperature, with a dot at each rung.

    The area under a curve is that model's log marginal likelihood. The band is one standard
    deviation of the integrand. A path from the prior is drawn on logarithmic axes, without the
    prior itself, at which the integrand often has no mean.
    """
    sides = {}
    if isinstance(result, MarginalLikelihood):
        sides = {result.name: result.diagnostics}
    elif isinstance(result, BayesFactor):
        sides = {
            getattr(result, role): result.diagnostics.get(role, {})
            for role in ("numerator", "denominator")
        }
    curves = {name: side["path"] for name, side in sides.items() if "path" in side}
    if not curves:
        raise ValueError(
            "This result has no path. Give a marginal likelihood or a Bayes factor made with "
            "method=jaxbf.Thermodynamic()."
        )
    ax, from_prior, handles, heights = new_axes(ax), "prior path" in result.method, [], []
    for colour, curve in zip(COLOURS, curves.values(), strict=False):
        first = int(from_prior or curve["sd"][0] > 100 * curve["sd"][1])
        temperature, mean, sd = (curve[key][first:] for key in ("temperature", "mean", "sd"))
        handles += ax.plot(temperature, mean, "o-", color=colour, ms=3.5, lw=1.4)
        ax.fill_between(temperature, mean - sd, mean + sd, color=colour, alpha=0.2, lw=0)
        heights += list(mean)
    ax.ticklabel_format(axis="y", useOffset=False)
    if from_prior:
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:g}")
        if -min(heights) > 30 * (abs(max(heights)) + 1):
            ax.set_yscale("symlog")
            ax.set_ylim(3 * min(heights), max(heights) + abs(max(heights)) / 2 + 1)
    ax.set_xlabel("Temperature")
    ax.set_ylabel("Mean log likelihood" if from_prior else "Mean log of joint over reference")
    ax.legend(
        handles,
        map(plain, model_labels(*curves)),
        title=verdict_note(result),
        frameon=False,
        fontsize="small",
    )
    return ax


def savage_dickey(result: SavageDickey, *, ax: "Axes | None" = None) -> "Axes":
    """Plot a site's prior and posterior, with their two ordinates at the null.

    The posterior is a kernel density estimate, for the eye. Its ordinate is the estimate itself.
    """
    if not isinstance(result, SavageDickey) or result.ordinates is None:
        raise ValueError(
            "There are no ordinates to draw. Give the result of jaxbf.savage_dickey for one scalar "
            "site, whose prior depends on no other parameter and has density at the null."
        )
    ax, (site, at, log_prior_at, values, log_prior, draws) = new_axes(ax), result.ordinates
    values, log_prior = values[log_prior > -np.inf], log_prior[log_prior > -np.inf]
    places, heights = _smooth_density(draws, values.min(), values.max(), at)
    ax.plot(places, heights, color=COLOURS[0], lw=1.4, label="posterior")
    ax.fill_between(places, heights, color=COLOURS[0], alpha=0.2, lw=0)
    ax.plot(values, np.exp(log_prior), color=COLOURS[1], lw=1.4, label="prior")
    ax.axvline(at, color="0.6", lw=0.8, ls=":")
    for name, colour, log_height in (
        ("posterior", 0, log_prior_at - result.log_bf),
        ("prior", 1, log_prior_at),
    ):
        label = f"{name} at {at:g}: {exponential(log_height)}"
        ax.plot(
            at,
            math.exp(log_height),
            "o",
            color=COLOURS[colour],
            mec="white",
            ms=7,
            clip_on=False,
            zorder=4,
            label=label,
        )
    ax.set_ylim(0, 1.3 * max(heights.max(), math.exp(log_prior_at)))
    ax.set(xlabel=plain(site), ylabel="Density")
    names = " over ".join(model_labels(result.numerator, result.denominator))
    title = f"Bayes factor of {names}: {exponential(result.log_bf)}"
    ax.set_title(plain(title, 70), fontsize="medium")
    ax.legend(title=verdict_note(result), frameon=False, fontsize="small")
    return ax


def _smooth_density(
    draws: np.ndarray, low: float, high: float, at: float
) -> tuple[np.ndarray, np.ndarray]:
    """Places and heights, by local linear smoothing, which is right at a bound too (Jones 1993)."""
    # A null on a bound is that bound exactly, and the prior's grid only comes near it.
    counts, edges = np.histogram(draws, _NUM_BINS, (min(low, at), max(high, at)))
    step, spread = edges[1] - edges[0], np.ptp(np.quantile(draws, [0.25, 0.75])) / 1.35
    width = max(1.8 * min(draws.std(), spread) * len(draws) ** -0.2 / step, 1)
    reach = min(math.ceil(4 * width), _NUM_BINS // 2 - 1)
    offsets = np.arange(-reach, reach + 1) / width

    def moment(values: np.ndarray, power: int) -> np.ndarray:
        return np.convolve(values, offsets**power * np.exp(-(offsets**2) / 2), "same")

    mass, centre, square = (moment(np.ones(_NUM_BINS), power) for power in range(3))
    fitted = (square * moment(counts, 0) - centre * moment(counts, 1)) / (mass * square - centre**2)
    return edges[1:] - step / 2, np.maximum(fitted, 0) / (len(draws) * step)
