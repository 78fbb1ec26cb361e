"""The prior-sensitivity curve, as lines or as a heat map."""

import math
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxbf._errors import suggest
from jaxbf._model.wording import brief
from jaxbf.plot._style import (
    COLOURS,
    EVEN_ODDS,
    FLAG,
    MAX_LOG_RATIO,
    is_geometric,
    new_axes,
    plain,
    ratio_ticks,
    use_log_scale,
)
from jaxbf.results import Effects, Sensitivity

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MAX_LINES = 12


def sensitivity(
    result: Sensitivity,
    *,
    x: str | None = None,
    kind: Literal["lines", "heatmap"] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot Bayes factors over a grid, with a 95% Monte Carlo band and doubtful cells marked.

    Without a denominator, the log marginal likelihood is plotted.

    Parameters
    ----------
    x
        The grid key on the horizontal axis. By default the numeric one with the most values.
    kind
        A line for each value of the other keys, or for two keys a heat map. By default lines,
        if there are at most six.
    ax
        The axes to draw on.
    """
    if isinstance(result, Effects):
        raise TypeError("This is the result of jaxbf.effects. Draw it with plot.effects.")
    if not isinstance(result, Sensitivity):
        raise TypeError(
            f"Expected the result of jaxbf.sensitivity, but got {type(result).__name__}."
        )
    frame = result.to_frame()
    if x is not None and x not in result.grid:
        raise ValueError(f"x={x!r} is not a key of the grid. {suggest(x, result.grid)}")
    counts = {key: frame[key].nunique() for key in result.grid}
    x = x or choose_key(frame, list(result.grid))
    others = [key for key, count in counts.items() if key != x and count > 1]
    num_lines = frame.groupby(others).ngroups if others else 1
    kind = kind or ("heatmap" if len(others) == 1 and num_lines > len(COLOURS) else "lines")
    if kind not in ("lines", "heatmap"):
        raise ValueError(f"kind={kind!r}: give 'lines' or 'heatmap'.")
    if (kind == "heatmap" and len(others) != 1) or (len(others) > 1 and num_lines > _MAX_LINES):
        raise ValueError(
            f"This grid varies {len(others) + 1} keys and would need {num_lines} lines. A heat map "
            f"takes two keys, and lines at most {_MAX_LINES}. Plot a slice of result.to_xarray()."
        )
    ax = new_axes(ax)
    label = f"Log marginal likelihood of {result.numerator}"
    if result.denominator is not None:
        label = f"Bayes factor: {result.numerator} over {result.denominator}"
    frame["log_ml"] = frame.get("log_bf", frame["log_ml"])
    if kind == "lines":
        draw_lines(ax, frame, x, others, label)
    else:
        _heatmap(ax, frame, x, others[0], label, result.is_table)
    ax.set_xlabel(plain(x))
    return ax


def choose_key(frame: "pd.DataFrame", keys: list[str]) -> str:
    """The grid key for the horizontal axis: the numeric one with the most values."""
    counts = {key: frame[key].nunique() for key in keys}
    return max(keys, key=lambda key: (counts[key] > 1, _is_numeric(frame[key]), counts[key]))


def ratio_axis(ax: "Axes", which: str, logs: np.ndarray, reach: np.ndarray) -> Any:
    """Set an axis up for some log Bayes factors. Returns the function that places them on it."""
    bounds = np.concatenate([logs - reach, logs + reach])
    bounds = bounds[np.isfinite(bounds)]
    # Ratios beyond floating point are drawn as their logs, under the same ticks.
    on_log_scale = np.abs(bounds).max(initial=0) < MAX_LOG_RATIO / 2
    place: Any = np.exp if on_log_scale else np.asarray
    low, high = bounds.min(initial=-math.log(10)), bounds.max(initial=math.log(10))
    low, high = low - 0.05 * (high - low), high + 0.05 * (high - low)
    ticks, labels = ratio_ticks(low, high)
    ax.set(**{f"{which}scale": "log" if on_log_scale else "linear"})
    getattr(ax, f"set_{which}ticks")(place(ticks), labels)
    getattr(ax, f"set_{which}ticks")([], minor=True)
    ax.set(**{f"{which}lim": (place(low), place(high))})
    return place


def _is_numeric(column: "pd.Series") -> bool:
    return column.dtype.kind in "if" and bool(np.isfinite(column).all())


def _places(ax: "Axes", which: str, column: "pd.Series") -> np.ndarray:
    """Where each row stands along an axis, which is set up for them."""
    if _is_numeric(column):
        use_log_scale(ax, which, column.to_numpy())
        return column.to_numpy(float)
    codes, names = column.factorize()
    getattr(ax, f"set_{which}ticks")(range(len(names)), [plain(name, 16) for name in names])
    return codes.astype(float)


def draw_lines(ax: "Axes", frame: "pd.DataFrame", x: str, others: list[str], label: str) -> None:
    """A line of the column ``log_ml`` along ``x``, for each value of the other keys."""
    import matplotlib as mpl

    places, logs, reach = (
        _places(ax, "x", frame[x]),
        frame["log_ml"].to_numpy(),
        1.96 * frame["mcse"].to_numpy(),
    )
    height: Any = ratio_axis(ax, "y", logs, reach) if "bf" in frame else np.asarray
    groups = frame.groupby(others, sort=False).indices if others else {(): np.arange(len(frame))}
    shades = mpl.colormaps["viridis"](np.linspace(0, 0.9, len(groups)))
    handles, names = [], []
    for index, (values, rows) in enumerate(groups.items()):
        rows = rows[np.argsort(places[rows])]
        colour = COLOURS[index] if len(groups) <= len(COLOURS) else shades[index]
        joined = _is_numeric(frame[x]) and len(rows) > 1
        at = places[rows] + (0 if _is_numeric(frame[x]) else 0.06 * (index - (len(groups) - 1) / 2))
        low, high = height(logs[rows] - reach[rows]), height(logs[rows] + reach[rows])
        style = ("o" if len(rows) <= 25 else "") + ("-" if joined else "")
        handles += ax.plot(at, height(logs[rows]), style or "o", color=colour, lw=1.4, ms=3.5)
        if joined:
            ax.fill_between(at, low, high, color=colour, alpha=0.25, lw=0)
        else:
            ax.vlines(at, low, high, color=colour, lw=1.2)
        values = values if isinstance(values, tuple) else (values,)
        names.append(plain(", ".join(v if isinstance(v, str) else brief(v) for v in values), 30))
    if not others:
        handles, names = [], []

    if "bf" in frame:
        ax.axhline(height(0.0), **EVEN_ODDS)
    else:
        ax.ticklabel_format(axis="y", useOffset=False)
    ax.grid(axis="y", color="0.9", lw=0.6)
    ax.set_axisbelow(True)
    ax.set_ylabel(plain(label, 48))
    if (flagged := ~frame["reliable"].to_numpy()).any():
        # A cell with no estimate at all is marked on the floor.
        heights = np.where(np.isfinite(logs), height(logs), ax.get_ylim()[0])
        handles += mark_flagged(ax, places[flagged], heights[flagged])
        names.append("not reliable")
    if handles:
        ax.legend(
            handles, names, title=plain(", ".join(others)) or None, frameon=False, fontsize="small"
        )


def mark_flagged(ax: "Axes", across: np.ndarray, up: np.ndarray, colour: str = FLAG) -> list:
    return ax.plot(
        across, up, "x", color=colour, ms=6, mew=1.4, zorder=4, clip_on=False, scaley=False
    )


def _heatmap(
    ax: "Axes", frame: "pd.DataFrame", x: str, y: str, label: str, scattered: bool
) -> None:
    across, up, logs = (
        _places(ax, "x", frame[x]),
        _places(ax, "y", frame[y]),
        frame["log_ml"].to_numpy(),
    )
    style: dict[str, Any] = {"cmap": "viridis"}
    if "bf" in frame:
        limit = np.abs(logs[np.isfinite(logs)]).max(initial=math.log(10))
        style = {"cmap": "RdBu", "vmin": -limit, "vmax": limit}
    columns, column = np.unique(across, return_inverse=True)
    rows, row = np.unique(up, return_inverse=True)
    if scattered and len(columns) * len(rows) > len(frame):
        image: Any = ax.scatter(across, up, c=logs, edgecolors="0.4", linewidths=0.4, **style)
    else:
        table = np.full((len(rows), len(columns)), np.nan)
        table[row, column] = logs
        image = ax.pcolormesh(_edges(columns), _edges(rows), table, rasterized=True, **style)
        if (
            "bf" in frame
            and min(table.shape) >= 8
            and _is_numeric(frame[x])
            and _is_numeric(frame[y])
        ):
            ticks, labels = ratio_ticks(np.nanmin(logs), np.nanmax(logs) + 1e-9)
            contours = ax.contour(
                columns, rows, table, ticks, colors="0.15", linewidths=0.6, linestyles="-"
            )
            ax.clabel(contours, fmt=dict(zip(ticks, labels, strict=True)), fontsize="small")
    bar = ax.figure.colorbar(image, ax=ax, label=plain(label, 48))
    if "bf" in frame:
        ticks, labels = ratio_ticks(-limit, limit)
        bar.set_ticks(list(ticks), labels=labels)
    ax.set_ylabel(plain(y))
    if (flagged := ~frame["reliable"].to_numpy()).any():
        ax.legend(
            mark_flagged(ax, across[flagged], up[flagged], "black"),
            ["not reliable"],
            fontsize="small",
        )


def _edges(centres: np.ndarray) -> np.ndarray:
    """The borders of cells, halfway between their centres on the axis's own scale."""
    if len(centres) == 1:
        return centres + np.array([-0.5, 0.5])
    scaled = np.log(centres) if is_geometric(centres) else centres
    padded = np.concatenate([[2 * scaled[0] - scaled[1]], scaled, [2 * scaled[-1] - scaled[-2]]])
    edges = (padded[1:] + padded[:-1]) / 2
    return np.exp(edges) if is_geometric(centres) else edges
