"""Where a Bayes factor comes from, in four panels."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbf._model import Model
from jaxbf._verbs.profile import Profile, profile_pair
from jaxbf.plot._style import COLOURS, new_axes, plain, ratio_ticks
from jaxbf.results._display import exponential

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation
    from matplotlib.figure import Figure

_NUM_POINTS = 600


def explain(numerator: Model, denominator: Model) -> "Figure":
    """A teaching figure for two models with one parameter each, computed by quadrature.

    The panels show the priors and the likelihood; their products, the unnormalised posteriors;
    the running integrals of those, which end at the marginal likelihoods; and the ratio of the
    running integrals, which ends at the Bayes factor.
    """
    figure, reveal = _draw(profile_pair(numerator, denominator))
    reveal(1.0)
    return figure


def animate_explanation(
    numerator: Model, denominator: Model, *, num_frames: int = 60
) -> "FuncAnimation":
    """`explain`, sweeping over the parameter. Use ``.save("name.gif")`` or ``.to_jshtml()``."""
    from matplotlib.animation import FuncAnimation

    if not isinstance(num_frames, int) or num_frames < 1:
        raise ValueError(f"num_frames={num_frames!r}: give a whole number from 1.")
    figure, reveal = _draw(profile_pair(numerator, denominator))
    return FuncAnimation(
        figure, reveal, np.arange(1, num_frames + 1) / num_frames, interval=80, repeat_delay=1500
    )


def _window(profiles: tuple[Profile, Profile]) -> np.ndarray:
    """Values that span both posteriors, and as much of the priors as leaves those visible."""
    ends = [
        np.interp([1e-5, 1 - 1e-5], np.exp(p.log_integral - p.log_integral[-1]), p.values)
        for p in profiles
    ]
    priors = [np.interp([0.001, 0.999], p.prior_mass, p.values) for p in profiles]
    low, high = np.min(ends), np.max(ends)
    reach = np.clip([np.min(priors), np.max(priors)], 2 * low - high, 2 * high - low)
    return np.linspace(min(low, reach[0]), max(high, reach[1]), _NUM_POINTS)


def _draw(profiles: tuple[Profile, Profile]) -> tuple["Figure", Callable[[float], Any]]:
    """The figure, and a function that shows the sweep up to a share of the way."""
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(
        2, 2, figsize=(8.5, 6), dpi=150, sharex=True, layout="constrained"
    )
    given, product, area, ratio = map(new_axes, panels.flat)
    x = _window(profiles)

    def along(
        profile: Profile, log_values: np.ndarray, beyond: float | None = -1e300
    ) -> np.ndarray:
        return np.interp(
            x, profile.values, np.maximum(log_values, -1e300), left=-1e300, right=beyond
        )

    log_priors, log_likelihoods = (
        [along(p, getattr(p, name)) for p in profiles] for name in ("log_prior", "log_likelihood")
    )
    log_areas = [along(p, p.log_integral, None) for p in profiles]
    # Likelihoods of much data are beyond floating point, so they are drawn in a stated unit.
    power = math.floor(max(p.log_integral[-1] for p in profiles) / math.log(10))
    power = power if abs(power) > 3 else 0
    log_unit, unit = power * math.log(10), f" (units of $10^{{{power}}}$)" if power else ""
    top = max(np.quantile(np.exp(log_prior), 0.99) for log_prior in log_priors)
    peak, both = np.max(log_likelihoods), np.min(log_likelihoods, axis=0) > -1e299
    shared = np.allclose(log_likelihoods[0][both], log_likelihoods[1][both], rtol=1e-3, atol=0.01)
    for colour, values in zip(
        ("0.4",) if shared else COLOURS,
        [np.max(log_likelihoods, axis=0)] if shared else log_likelihoods,
        strict=False,
    ):
        given.plot(
            x,
            top * np.exp(values - peak),
            color=colour,
            ls="--",
            lw=1.2,
            label="likelihood (scaled)",
        )

    joints, lines = [], []
    for index, (colour, profile) in enumerate(zip(COLOURS, profiles, strict=False)):
        joints.append(np.exp(log_priors[index] + log_likelihoods[index] - log_unit))
        given.plot(x, np.exp(log_priors[index]), color=colour)
        product.plot(x, joints[-1], color=colour)
        lines += area.plot(
            x,
            np.exp(log_areas[index] - log_unit),
            color=colour,
            label=exponential(profile.log_integral[-1]),
        )
    log_ratio = np.where(np.minimum(*log_areas) > -1e299, log_areas[0] - log_areas[1], np.nan)
    lines += ratio.plot(x, log_ratio, color="black")
    log_bf = profiles[0].log_integral[-1] - profiles[1].log_integral[-1]
    low, high = min(log_bf, 0) - math.log(40), max(log_bf, 0) + math.log(40)
    ratio.set_yticks(*ratio_ticks(low, high))
    ratio.set_ylim(low, high)
    ratio.axhline(0, color="0.6", lw=0.8)
    (end,) = ratio.plot(x[-1], log_bf, "o", color="black", ms=5)
    note = ratio.annotate(
        f"Bayes factor {exponential(log_bf)}",
        (x[-1], log_bf),
        (0, 9),
        textcoords="offset points",
        ha="right",
    )

    titles = (
        "Priors and likelihood",
        "Unnormalised posteriors",
        "Running integrals",
        "Ratio of the running integrals",
    )
    labels = (
        "Density",
        f"Prior times likelihood{unit}",
        f"Area so far{unit}",
        "\n".join(plain(text, 36) for text in (profiles[0].name, f"over {profiles[1].name}")),
    )
    for panel, title, label in zip(panels.flat, titles, labels, strict=True):
        panel.set_title(title, fontsize="medium")
        panel.set_ylabel(label)
    for panel in (area, ratio):
        panel.set_xlabel(plain(" or ".join(dict.fromkeys(p.site for p in profiles))))
    given.set_ylim(0, 1.35 * top)
    product.set_ylim(bottom=0)
    given.legend(frameon=False, fontsize="small", loc="upper left")
    area.legend(title="Marginal likelihood", frameon=False, fontsize="small", loc="upper left")
    figure.legend(
        product.lines,
        [plain(p.name, 45) for p in profiles],
        loc="outside upper center",
        ncols=2,
        frameon=False,
    )
    heights = [line.get_ydata() for line in lines]

    def reveal(share: float) -> None:
        stop = max(round(share * len(x)), 1)
        for shading in list(product.collections):
            shading.remove()
        for colour, joint in zip(COLOURS, joints, strict=False):
            product.fill_between(x[:stop], joint[:stop], color=colour, alpha=0.25, lw=0)
        for line, height in zip(lines, heights, strict=True):
            line.set_data(x[:stop], np.asarray(height)[:stop])
        end.set_visible(stop == len(x))
        note.set_visible(stop == len(x))

    return figure, reveal
