"""Curves over a grid key, of one result or of several on the same axes."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbf._model.wording import brief
from jaxbf.plot._style import (
    COLOURS,
    EVEN_ODDS,
    FLAG,
    MAX_LOG_RATIO,
    plain,
    ratio_ticks,
    use_log_scale,
)
from jaxbf.results._regions import is_scale

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


@dataclass
class _Layer:
    """What one call drew: its lines, by the values of the other keys, and its marks of doubt."""

    frame: "pd.DataFrame"
    x: str
    others: list[str]
    subject: str
    label: str | None
    lines: dict[str, Any] = field(default_factory=dict)
    marks: list = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)


def choose_key(frame: "pd.DataFrame", keys: list[str]) -> str:
    """The grid key for the horizontal axis: the numeric one with the most values."""
    counts = {key: frame[key].nunique() for key in keys}
    return max(keys, key=lambda key: (counts[key] > 1, is_scale(frame[key]), counts[key]))


def places_on(ax: "Axes", which: str, column: "pd.Series") -> np.ndarray:
    """Where each row stands along an axis, which is set up for them."""
    if is_scale(column):
        use_log_scale(ax, which, column.to_numpy())
        return column.to_numpy(float)
    codes, names = column.factorize()
    getattr(ax, f"set_{which}ticks")(range(len(names)), [plain(name, 16) for name in names])
    return codes.astype(float)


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


def mark_flagged(ax: "Axes", across: np.ndarray, up: np.ndarray, colour: str = FLAG) -> list:
    return ax.plot(
        across, up, "x", color=colour, ms=6, mew=1.4, zorder=4, clip_on=False, scaley=False
    )


def draw_lines(
    ax: "Axes",
    frame: "pd.DataFrame",
    x: str,
    others: list[str],
    titles: tuple[str, str],
    label: str | None = None,
    extras: dict[str, Any] | None = None,
) -> None:
    """A line of the column ``log_ml`` along ``x``, for each value of the other keys.

    Lines that earlier calls drew on these axes stay in view and in the legend.

    Parameters
    ----------
    titles
        The quantity, and what it is of.
    extras
        Further entries for the legend.
    """
    import pandas as pd

    layers = [own for own in vars(ax).get("_jaxbf_layers", []) if _is_shown(own, ax)]
    if any(("bf" in own.frame) != ("bf" in frame) for own in layers):
        raise ValueError(
            "These axes cannot show both Bayes factors and marginal likelihoods. Give new axes."
        )
    layers.append(layer := _Layer(frame, x, others, titles[1], label, extras=extras or {}))
    every = pd.concat([own.frame.assign(_x=own.frame[own.x]) for own in layers])
    places = places_on(ax, "x", every["_x"])[-len(frame) :]
    height: Any = np.asarray
    if "bf" in frame:
        was_logarithmic = ax.get_yscale() == "log"
        height = ratio_axis(ax, "y", every["log_ml"].to_numpy(), 1.96 * every["mcse"].to_numpy())
        if layers[1:] and was_logarithmic and height is not np.exp:
            _take_logs(ax)
    else:
        ax.ticklabel_format(axis="y", useOffset=False)
    _draw(ax, layer, places, height, is_scale(every["_x"]), sum(len(own.lines) for own in layers))
    ax.grid(axis="y", color="0.9", lw=0.6)
    ax.set_axisbelow(True)
    is_one = len({own.subject for own in layers}) == 1 and titles[1]
    ax.set_ylabel(plain(f"{titles[0]}: {titles[1]}" if is_one else titles[0], 48))
    ax.set_xlabel(plain(" or ".join(dict.fromkeys(own.x for own in layers))))
    _draw_legend(ax, layers)
    vars(ax)["_jaxbf_layers"] = layers


def _is_shown(layer: _Layer, ax: "Axes") -> bool:
    return any(line in ax.lines for line in layer.lines.values())


def _take_logs(ax: "Axes") -> None:
    """Move what is drawn to an axis that has gone over from ratios to their logs."""
    for line in ax.lines:
        line.set_ydata(np.log(np.asarray(line.get_ydata(), float)))
    for path in (path for own in ax.collections for path in own.get_paths()):
        vertices: Any = path.vertices
        vertices[:, 1] = np.log(vertices[:, 1])


def _draw(
    ax: "Axes", layer: _Layer, places: np.ndarray, height: Any, is_joined: bool, num_earlier: int
) -> None:
    import matplotlib as mpl

    frame, others = layer.frame, layer.others
    logs, reach = frame["log_ml"].to_numpy(), 1.96 * frame["mcse"].to_numpy()
    groups = frame.groupby(others, sort=False).indices if others else {(): np.arange(len(frame))}
    shades = mpl.colormaps["plasma" if num_earlier else "viridis"](np.linspace(0, 0.9, len(groups)))
    for index, (values, rows) in enumerate(groups.items()):
        rows, number = rows[np.argsort(places[rows])], num_earlier + index
        is_few, joined = len(groups) <= len(COLOURS), is_joined and len(rows) > 1
        colour = COLOURS[number % len(COLOURS)] if is_few else shades[index]
        at = places[rows] + (0 if is_joined else 0.06 * (number - (len(groups) - 1) / 2))
        low, high = height(logs[rows] - reach[rows]), height(logs[rows] + reach[rows])
        dashes = "--" if is_few and number >= len(COLOURS) else "-"
        style = ("o" if len(rows) <= 25 else "") + dashes * joined
        (line,) = ax.plot(at, height(logs[rows]), style or "o", color=colour, lw=1.4, ms=3.5)
        if joined:
            ax.fill_between(at, low, high, color=colour, alpha=0.25, lw=0)
        else:
            ax.vlines(at, low, high, color=colour, lw=1.2)
        values = values if isinstance(values, tuple) else (values,)
        layer.lines[", ".join(v if isinstance(v, str) else brief(v) for v in values)] = line
    if "bf" in frame and not num_earlier:
        ax.axhline(height(0.0), **EVEN_ODDS)
    if (flagged := ~frame["reliable"].to_numpy()).any():
        # A cell with no estimate at all is marked on the floor.
        heights = np.where(np.isfinite(logs), height(logs), ax.get_ylim()[0])
        layer.marks = mark_flagged(ax, places[flagged], heights[flagged])


def _draw_legend(ax: "Axes", layers: list[_Layer]) -> None:
    entries: list[tuple[str, Any]] = []
    for number, layer in enumerate(layers, 1):
        name = layer.label
        if name is None and len(layers) > 1:
            telling = (
                getattr(layer, kind)
                for kind in ("subject", "x")
                if len({getattr(own, kind) for own in layers}) == len(layers)
            )
            name = next(telling, None) or f"curve {number}"
        for values, line in layer.lines.items():
            if text := ": ".join(own for own in (name, values) if own):
                line.set_label(plain(text, 40))
                entries.append((line.get_label(), line))
    extras = {name: own for layer in layers for name, own in layer.extras.items()}
    entries += [*extras.items(), *[("not reliable", x) for own in layers for x in own.marks][:1]]
    keys = ", ".join(dict.fromkeys(key for own in layers for key in own.others))
    if entries:
        names, handles = zip(*entries, strict=True)
        ax.legend(handles, names, title=plain(keys) or None, frameon=False, fontsize="small")
