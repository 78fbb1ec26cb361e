"""What all figures share: colours, the Bayes factor's axis, and text that stays text."""

import itertools
import math
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbf.results._regions import is_geometric
from jaxbf.results._sentence import short_names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's palette, which survives colour blindness and grey print.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#000000")
FLAG = "#D55E00"
EVEN_ODDS: dict[str, Any] = {"color": "0.35", "lw": 0.8, "zorder": 1}
MAX_LOG_RATIO = 690.0


def plain(text: Any, width: int = 60) -> str:
    """Text that matplotlib will not read as mathematics, wrapped."""
    return textwrap.fill(str(text), width).replace("$", r"\$")


def model_labels(*names: str) -> list[str]:
    """The names of some models, with no formula spelt out."""
    short = short_names(names)
    return [short[name].removeprefix("the ") if name in short else name for name in names]


def verdict_note(result: Any) -> str | None:
    """A legend's title that warns of a doubtful result."""
    return None if result.reliable else "not reliable"


def new_axes(ax: "Axes | None") -> "Axes":
    """The axes given, or new ones of a size for one column of text."""
    if ax is None:
        import matplotlib.pyplot as plt

        _, ax = plt.subplots(figsize=(6.0, 4.0), dpi=150, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def ratio_ticks(low: float, high: float) -> tuple[np.ndarray, list[str]]:
    """Ticks between two log ratios, as logs, with labels such as 1/10, 1/3, 1, 3 and 10."""
    first, last = math.floor(low / math.log(10)), math.ceil(high / math.log(10))
    strides = (lead * 10**power for power in itertools.count() for lead in (1, 2, 5))
    stride = next(stride for stride in strides if last - first <= 9 * stride)
    powers = range(first - first % stride, last + 1, stride)
    marks = {power * math.log(10): _power_label(power) for power in powers}
    if high - low <= 5.1 * math.log(10) and max(-first, last) <= 5:
        for power in range(5):
            value = 3 * 10**power
            marks |= {math.log(value): f"{value:,}", -math.log(value): f"1/{value:,}"}
    ticks = sorted(tick for tick in marks if low <= tick <= high)
    return np.array(ticks), [marks[tick] for tick in ticks]


def _power_label(power: int) -> str:
    if abs(power) > 4:
        return f"$10^{{{power}}}$"
    return f"{10**power:,}" if power >= 0 else f"1/{10**-power:,}"


def use_log_scale(ax: "Axes", which: str, values: np.ndarray) -> None:
    """Put an input's axis on a log scale, with plain numbers, if its values call for one."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    if is_geometric(values):
        ax.set(**{f"{which}scale": "log"})
        axis = getattr(ax, f"{which}axis")
        if values.max() < 200 * values.min():
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())
