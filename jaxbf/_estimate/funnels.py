"""Notice a centred hierarchy that NUTS cannot explore, so that it can be non-centred.

Chains skip the neck of a funnel, and the estimate comes out too low by the mass in it. Smaller
steps only silence the divergences; other coordinates remove the funnel, and the integral is the
same in any coordinates.
"""

from collections.abc import Iterable

import numpy as np

from jaxbf._model import Density
from jaxbf.core._bend import Bend, fit_bend

_MAX_SQUEEZE, _STEEP_SQUEEZE = 0.12, 0.3


class Funnel(Exception):
    """Abandons a run, to start again with some sites non-centred."""

    def __init__(self, density: Density, sites: Iterable[str]) -> None:
        self.density, self.sites = density, frozenset(sites)


def non_centre(density: Density) -> None:
    """Raise `Funnel` if any site can be non-centred."""
    if density.centred:
        raise Funnel(density, density.centred)


def is_steep(bend: Bend) -> bool:
    """Whether some coordinate's spread swings so much that one step size cannot suit it."""
    return bool(np.linalg.norm(bend.squeeze, axis=0).max() > _STEEP_SQUEEZE)


def watch_for_funnel(density: Density, draws: np.ndarray, gradients: np.ndarray) -> None:
    """Raise `Funnel` if the spread of a centred site swings with other parameters."""
    if density.centred and draws.size >= 64 * density.dim:
        bend = fit_bend(*(array.reshape(-1, density.dim) for array in (draws, gradients)))
        swing = np.linalg.norm(bend.squeeze, axis=0)
        # A hub has no squeeze of its own, so a site made of hubs alone cannot be cleared.
        swing[bend.hubs.any(axis=0)] = np.nan
        if sites := [
            block.name
            for block in density.blocks
            if block.name in density.centred
            and not np.fmax.reduce(swing[block.start : block.stop]) <= _MAX_SQUEEZE
        ]:
            raise Funnel(density, sites)
