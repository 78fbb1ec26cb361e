"""The prior-sensitivity curve, as lines or as a heat map."""

import math
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from jaxbf._errors import suggest
from jaxbf._model.wording import listed
from jaxbf.plot._lines import choose_key, draw_lines, mark_flagged, places_on
from jaxbf.plot._style import COLOURS, FLAG, model_labels, new_axes, plain, ratio_ticks
from jaxbf.results import Effects, Sensitivity
from jaxbf.results._regions import DEFAULT_THRESHOLD, UNRELIABLE, is_geometric, is_scale, moves_with

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MAX_LINES = 12


def sensitivity(
    result: Sensitivity,
    *,
    x: str | None = None,
    kind: Literal["lines", "heatmap"] | None = None,
    regions: bool | float = False,
    label: str | None = None,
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
    regions
        Whether to shade the `Sensitivity.regions` that favour either model, or their threshold.
    label
        The name of this curve in the legend.
    ax
        The axes to draw on. Curves that are already there keep their colours and stay in view.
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
    along = [key for key in others if moves_with(frame[x].to_numpy(), frame[key].to_numpy())]
    along = along if along == others and kind != "heatmap" else []
    others = [] if along else others
    num_lines = frame.groupby(others).ngroups if others else 1
    kind = kind or ("heatmap" if len(others) == 1 and num_lines > len(COLOURS) else "lines")
    if kind not in ("lines", "heatmap"):
        raise ValueError(f"kind={kind!r}: give 'lines' or 'heatmap'.")
    if (kind == "heatmap" and len(others) != 1) or (len(others) > 1 and num_lines > _MAX_LINES):
        raise ValueError(
            f"This grid varies {len(others) + 1} keys and would need {num_lines} lines. A heat map "
            f"takes two keys, and lines at most {_MAX_LINES}. Plot a slice of result.to_xarray()."
        )
    threshold = DEFAULT_THRESHOLD if regions is True else regions
    if regions is not False and result.regions(threshold).attrs["key"] != x:
        raise ValueError(f"Regions lie along the key that the grid varies, and not along {x!r}.")
    ax = new_axes(ax)
    titles = "Log marginal likelihood", model_labels(result.numerator)[0]
    if result.denominator is not None:
        titles = "Bayes factor", " over ".join(model_labels(result.numerator, result.denominator))
    frame["log_ml"] = frame.get("log_bf", frame["log_ml"])
    if kind == "lines":
        shading = None if regions is False else _shade_regions(ax, result, threshold)
        draw_lines(ax, frame, x, others, titles, label, shading)
        if along:
            ax.set_xlabel(plain(f"{ax.get_xlabel()}, together with {listed(along)}"))
    else:
        _heatmap(ax, frame, x, others[0], ": ".join(titles), result.is_table)
        ax.set_xlabel(plain(x))
    return ax


def _shade_regions(ax: "Axes", result: Sensitivity, threshold: float) -> dict[str, Any]:
    """Returns the legend's entries."""
    names = model_labels(result.numerator, str(result.denominator))
    styles: dict[str, tuple[str, dict[str, Any]]] = {
        "numerator": (f"favours {names[0]} (BF > {threshold:g})", {"fc": COLOURS[2]}),
        "denominator": (f"favours {names[1]} (BF < 1/{threshold:g})", {"fc": COLOURS[3]}),
        UNRELIABLE: ("no reliable conclusion", {"fc": "none", "ec": FLAG, "hatch": "///"}),
    }
    entries = {}
    for low, high, favours in result.regions(threshold).itertuples(index=False):
        if favours in styles:
            text, style = styles[favours]
            entries[plain(text, 48)] = ax.axvspan(low, high, alpha=0.2, lw=0, zorder=0, **style)
    return entries


def _heatmap(
    ax: "Axes", frame: "pd.DataFrame", x: str, y: str, label: str, scattered: bool
) -> None:
    across, up, logs = (
        places_on(ax, "x", frame[x]),
        places_on(ax, "y", frame[y]),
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
        if "bf" in frame and min(table.shape) >= 8 and is_scale(frame[x]) and is_scale(frame[y]):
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
