"""The Bayes factors of a formula's terms, together."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxbf._errors import suggest
from jaxbf.plot._lines import choose_key, draw_lines, mark_flagged, ratio_axis
from jaxbf.plot._style import COLOURS, EVEN_ODDS, new_axes, plain
from jaxbf.results import Effects
from jaxbf.results._effects import TERM

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def effects(
    result: Effects, *, terms: Sequence[str] | None = None, ax: "Axes | None" = None
) -> "Axes":
    """Plot each term's Bayes factor with its 95% Monte Carlo interval, or its curve over a grid.

    ``terms`` picks some of them, since one with overwhelming evidence can flatten the others.
    """
    if not isinstance(result, Effects):
        raise TypeError(f"Expected the result of jaxbf.effects, but got {type(result).__name__}.")
    chosen = list(result.terms if terms is None else [terms] if isinstance(terms, str) else terms)
    for term in (term for term in chosen or [""] if term not in result.terms):
        raise ValueError(f"The result has no term {term!r}. {suggest(term, result.terms)}")
    frame = result.to_frame()
    frame = frame[frame[TERM].isin(chosen)].reset_index(drop=True)
    keys = [key for key in result.grid if key != TERM and frame[key].nunique() > 1]
    label = "Inclusion Bayes factor" if result.average else "Bayes factor for the term"
    if keys:
        x = choose_key(frame, keys)
        if others := [key for key in keys if key != x]:
            raise ValueError(
                f"This grid varies {x} and {', '.join(others)}, and the figure takes one key. Plot "
                "a slice of result.to_xarray()."
            )
        ax = new_axes(ax)
        draw_lines(ax, frame.assign(log_ml=frame["log_bf"]), x, [TERM], (label, ""))
        return ax
    ax, places = new_axes(ax), np.arange(len(frame))
    logs, reach = frame["log_bf"].to_numpy(), 1.96 * frame["mcse"].to_numpy()
    along = ratio_axis(ax, "x", logs, reach)
    ax.hlines(places, along(logs - reach), along(logs + reach), color=COLOURS[0], lw=1.6)
    ax.plot(along(logs), places, "o", color=COLOURS[0], ms=5)
    ax.axvline(along(0.0), **EVEN_ODDS)
    ax.set_yticks(places, [plain(term, 30) for term in frame[TERM]])
    ax.set(xlabel=label, ylim=(len(places) - 0.5, -0.5))
    ax.grid(color="0.9", lw=0.6)
    ax.set_axisbelow(True)
    if (flagged := ~frame["reliable"].to_numpy()).any():
        across = np.where(np.isfinite(logs), along(logs), ax.get_xlim()[0])
        marks = mark_flagged(ax, across[flagged], places[flagged])
        ax.legend(marks, ["not reliable"], frameon=False, fontsize="small")
    return ax
