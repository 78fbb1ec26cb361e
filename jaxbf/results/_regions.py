"""The ranges of an input over which a curve of Bayes factors leads to each conclusion."""

import itertools
import math
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from jaxbf._model.wording import listed

DEFAULT_THRESHOLD = 3
UNRELIABLE = "unreliable"
# Within so many errors of a threshold, a curve may cross it again and again by chance.
_NOISE = 2
_MAX_LISTED = 4


class Region(NamedTuple):
    """``favours`` is "numerator", "denominator", "neither" or `UNRELIABLE`."""

    low: float
    high: float
    favours: str


def read_threshold(threshold: Any) -> float:
    """The log of a Bayes factor that counts as evidence."""
    if isinstance(threshold, bool) or not (
        isinstance(threshold, Real) and 1 <= float(threshold) < math.inf
    ):
        raise ValueError(
            f"threshold={threshold!r}: give the Bayes factor that counts as evidence for either "
            "model, a number of 1 or more such as 3 or 10."
        )
    return math.log(threshold)


def is_scale(values: Any) -> bool:
    """Whether a key's values are finite numbers, one for each cell."""
    return values.ndim == 1 and values.dtype.kind in "if" and bool(np.isfinite(values).all())


def moves_with(values: np.ndarray, others: np.ndarray) -> bool:
    """Whether two keys of a table of points rise or fall together, and so trace one curve."""
    if not (is_scale(values) and is_scale(others)) or len(np.unique(values)) < len(values):
        return False
    steps = np.diff(others[np.argsort(values)])
    return bool(np.all(steps > 0) or np.all(steps < 0))


def is_geometric(values: np.ndarray) -> bool:
    """Whether positive values are spread more evenly on a log scale than on a linear one."""
    values = np.unique(values)
    if len(values) < 3 or values[0] <= 0 or values[-1] < 8 * values[0]:
        return False
    linear, logarithmic = np.diff(values), np.diff(np.log(values))
    return bool(logarithmic.std() / logarithmic.mean() < linear.std() / linear.mean())


def find_regions(
    values: np.ndarray, log_bf: np.ndarray, mcse: np.ndarray, reliable: np.ndarray, limit: float
) -> list[Region]:
    """Ranges that cover the values from end to end, for a log threshold.

    An unreliable one reaches to the nearest reliable values, since nothing is known in between.
    """
    order = np.argsort(values, kind="stable")
    values, mcse, is_sound = values[order].astype(float), mcse[order], reliable[order]
    log_bf, is_log = np.clip(log_bf[order], -1e300, 1e300), is_geometric(values)
    is_sound &= ~np.isnan(log_bf)
    starts, regions = np.flatnonzero(np.diff(is_sound)) + 1, []
    for start, stop in itertools.pairwise([0, *starts, len(values)]):
        if not is_sound[start]:
            low, high = values[[max(start - 1, 0), min(stop, len(values) - 1)]].tolist()
            regions.append(Region(low, high, UNRELIABLE))
            continue
        own = slice(start, stop)
        regions += _divide(values[own], log_bf[own], mcse[own], limit, is_log)
    return regions


def _divide(
    values: np.ndarray, log_bf: np.ndarray, mcse: np.ndarray, limit: float, is_log: bool
) -> list[Region]:
    places = np.log(values) if is_log else values
    excess = {"numerator": log_bf - limit, "denominator": -log_bf - limit}
    holds = {name: own[0] > 0 for name, own in excess.items()}
    turns = [(at, name) for name, own in excess.items() for at in _crossings(places, own, mcse)]
    turns = sorted((math.exp(at) if is_log else float(at), name) for at, name in turns)
    regions, low = [], float(values[0])
    for high, turned in [*turns, (float(values[-1]), None)]:
        favours = next((name for name, is_met in holds.items() if is_met), "neither")
        if high > low or not turns:
            regions.append(Region(low, high, favours))
        if turned:
            holds[turned], low = not holds[turned], high
    return regions


def _crossings(places: np.ndarray, excess: np.ndarray, mcse: np.ndarray) -> list[float]:
    """Where a curve crosses 0, by linear interpolation, without the repeats that noise makes."""
    before = np.flatnonzero(np.diff(excess > 0))
    share = excess[before] / (excess[before] - excess[before + 1])
    found = places[before] + share * (places[before + 1] - places[before])
    stretch = np.cumsum(np.abs(excess) > _NOISE * mcse)[before]
    groups = np.split(found, np.flatnonzero(np.diff(stretch)) + 1) if len(found) else []
    return [at for own in groups for at in (own[[len(own) // 2] if len(own) % 2 else [0, -1]])]


def ranges_by_conclusion(regions: Sequence[Region]) -> dict[str, str]:
    """For each conclusion, in order, text such as "from 0.01 to 0.2 and at 5"."""
    # An end gets the digits that tell it from its neighbours.
    ends = {end for region in regions for end in region[:2]}
    digits = next((n for n in range(3, 16) if len({f"{x:.{n}g}" for x in ends}) == len(ends)), 16)
    texts: dict[str, list[str]] = {}
    for low, high, favours in regions:
        first, last = (f"{float(f'{x:.{digits}g}'):.16g}" for x in (low, high))
        texts.setdefault(favours, []).append(
            f"from {first} to {last}" if high > low else f"at {first}"
        )
    return {
        favours: listed(own)
        if len(own) <= _MAX_LISTED
        else listed([*own[: _MAX_LISTED - 1], f"in {len(own) - _MAX_LISTED + 1:,} more ranges"])
        for favours, own in texts.items()
    }
