"""The data against data sets that a model predicts."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbf._errors import suggest
from jaxbf._verbs.simulation import simulate
from jaxbf.plot._style import COLOURS, new_axes, plain
from jaxbf.results import Simulations

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NUM_CURVES, _MAX_BARS, _NUM_BINS = 50, 25, 256
_SIMULATED, _OBSERVED = COLOURS[4], "0.1"


def predictive(
    source: Any,
    *,
    statistic: Callable[[np.ndarray], Any] | None = None,
    site: str | None = None,
    seed: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot a prior or a posterior predictive check.

    A continuous response is drawn as the densities of the data and of 50 simulated data sets.
    Counts and categories are drawn as the data's share at each value, with the simulated data
    sets' median and their central 50% and 90%.

    Parameters
    ----------
    source
        The result of `jaxbf.simulate`; or a model or a fit, to simulate from with this ``seed``.
    statistic
        A function from one data set's responses to a number, such as the difference between two
        conditions. Its simulated values are then drawn as a histogram, with the data's own.
    site
        The observed site, if there are several.
    """
    found = source if isinstance(source, Simulations) else simulate(source, seed=seed)
    if site not in found and (site is not None or len(found) > 1):
        raise ValueError(f"site={site!r}: name an observed site. {suggest(site, found)}")
    site = site or next(iter(found))
    drawn, observed = found[site], found.observed.get(site)
    label = f"{found.kind} predictive"
    if statistic is not None:
        values = np.array([_apply(statistic, own) for own in drawn])
        own = None if observed is None else _apply(statistic, observed)
        _histogram(ax := new_axes(ax), values, own, label)
        name = getattr(statistic, "__name__", "<").replace("_", " ")
        site = f"{'statistic' if name.startswith('<') else name} of {site}"
    else:
        drawn = drawn.reshape(len(drawn), -1)
        observed = None if observed is None else observed[np.isfinite(observed)]
        if np.all(drawn == np.rint(drawn)) and np.ptp(_span(drawn, observed)) < 40 * _MAX_BARS:
            _bars(ax := new_axes(ax), drawn, observed, found.categories, label)
        else:
            _densities(ax := new_axes(ax), drawn[:_NUM_CURVES], observed, label)
    ax.set_xlabel(plain(site))
    ax.legend(frameon=False, fontsize="small")
    return ax


def _apply(statistic: Callable[[np.ndarray], Any], values: np.ndarray) -> float:
    if np.ndim(found := statistic(values)):
        raise ValueError(
            f"The statistic gives an array of the shape {np.shape(found)}. Have it give one number."
        )
    return float(found)


def _span(drawn: np.ndarray, observed: Any) -> np.ndarray:
    """The range of the data and of the bulk of most data sets, which a wide prior's tails dwarf."""
    ends = np.nanquantile(np.where(np.isfinite(drawn), drawn, np.nan), [0.002, 0.998], axis=-1)
    low, high = (np.nanquantile(own, q) for own, q in zip(ends, (0.2, 0.8), strict=True))
    seen = () if observed is None else np.ravel(observed)
    return np.array([np.min(seen, initial=low), np.max(seen, initial=high)], float)


def _is_lopsided(values: np.ndarray, span: np.ndarray) -> bool:
    """Whether positive values would be squeezed against 0 on a linear axis."""
    return bool(span[0] > 0 and values.min() >= 0 and span[1] > 25 * np.median(values))


def _densities(ax: "Axes", drawn: np.ndarray, observed: Any, label: str) -> None:
    from scipy.ndimage import gaussian_filter1d

    span = _span(drawn, observed)
    is_log = _is_lopsided(drawn, span)
    with np.errstate(divide="ignore"):
        drawn, span = (np.log10(x) if is_log else x for x in (drawn, span))
        observed = np.log10(observed) if is_log and observed is not None else observed
    edges = span[0] + (np.ptp(span) or 1) * np.linspace(-0.03, 1.03, _NUM_BINS + 1)
    step, middles = edges[1] - edges[0], (edges[1:] + edges[:-1]) / 2

    def density(values: np.ndarray) -> np.ndarray:
        """With Silverman's bandwidth, on bins that reach as far again on either side."""
        finite = values[np.isfinite(values)]
        spread = np.ptp(np.quantile(finite, [0.25, 0.75])) / 1.34 if finite.size else 0
        width = np.clip(0.9 * spread * len(values) ** -0.2 / step, 1, _NUM_BINS)
        reach = edges[0] - np.ptp(edges), edges[-1] + np.ptp(edges)
        counts = np.histogram(finite, 3 * _NUM_BINS, reach)[0] / (len(values) * step)
        return gaussian_filter1d(counts, width, mode="constant")[_NUM_BINS:-_NUM_BINS]

    across, curves = 10**middles if is_log else middles, np.array([*map(density, drawn)])
    ax.plot(across, curves.T, color=_SIMULATED, lw=0.7, alpha=0.55)[0].set_label(label)
    top = np.quantile(curves.max(axis=1), 0.9)
    if observed is not None:
        ax.plot(across, own := density(observed), color=_OBSERVED, lw=1.8, label="data")
        top = max(top, own.max())
    ax.set(xscale="log" if is_log else "linear", ylim=(0, 1.2 * top or 1), yticks=[])
    ax.set(xlim=(across[0], across[-1]), ylabel="density")


def _bars(
    ax: "Axes", drawn: np.ndarray, observed: Any, categories: tuple[str, ...], label: str
) -> None:
    low, high = _span(drawn, observed).round().astype(int)
    if categories:
        low = int(min(drawn.min(), low) > 0 and (len(categories) > 2 or high > 1))
        high = low + len(categories) - 1
    width = 1 if categories else int(np.ceil((high - low + 1) / _MAX_BARS))
    starts = np.arange(low, high + 1, width)
    edges = np.concatenate([[-np.inf], starts[1:] - 0.5, [np.inf]])

    def shares(values: np.ndarray) -> np.ndarray:
        return np.histogram(values, edges)[0] / len(values)

    places = starts + (width - 1) / 2
    if observed is not None:
        ax.bar(places, shares(observed), 0.85 * width, color="0.8", label="data")
    levels = np.quantile([*map(shares, drawn)], [0.05, 0.25, 0.5, 0.75, 0.95], axis=0)
    ax.vlines(places, levels[0], levels[4], color=COLOURS[0], lw=1)
    ax.vlines(places, levels[1], levels[3], color=COLOURS[0], lw=2.6)
    ax.plot(places, levels[2], "o", color=COLOURS[0], ms=4.5, label=f"{label}, 50% and 90%")
    shown = np.arange(len(starts))[:: -1 if categories else -int(np.ceil(len(starts) / 7))][::-1]
    ranges = [f"{x}" if width == 1 else f"{x} to {x + width - 1}" for x in starts[shown]]
    names = [plain(name, 12) for name in categories] or ranges
    if drawn.max() >= starts[-1] + width:
        names[-1] = f"{starts[-1]}+"
    ax.set_xticks(places[shown], names)
    ax.set(ylabel="share of the rows", ylim=(0, 1.2 * ax.get_ylim()[1]))


def _histogram(ax: "Axes", values: np.ndarray, own: float | None, label: str) -> None:
    finite = values[np.isfinite(values)]
    if not finite.size:
        raise ValueError("The statistic is not finite for any simulated data set. Check it.")
    first, third = np.quantile(finite, [0.25, 0.75])
    reach = 6 * (third - first) or np.inf
    shown = finite[(finite >= first - reach) & (finite <= third + reach)]
    bins: Any = 40
    if len(levels := np.unique(shown)) > 1 and np.ptp(levels) < 100 * np.diff(levels).min():
        # On a lattice, each bar has as many of its points.
        step = np.diff(levels).min()
        size = step * np.ceil(np.ptp(levels) / step / 40)
        bins = np.arange(levels[0] - step / 2, levels[-1] + size, size)
    hidden = 1 - len(shown) / len(values)
    note = f" ({hidden:.1%} are off the scale)" * (hidden > 0)
    ax.hist(shown, bins, color=_SIMULATED, label=label + note)
    if own is not None:
        ax.axvline(own, ymax=0.84, color=_OBSERVED, lw=1.8, label="data")
    ax.set(ylabel="simulated data sets", ylim=(0, 1.2 * ax.get_ylim()[1]))
