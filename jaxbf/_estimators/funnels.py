"""Notice a centred hierarchy that NUTS cannot explore, so that it can be non-centred.

Chains skip the neck of a funnel, and the estimate comes out too low by the mass in it. Smaller
steps only silence the divergences; other coordinates remove the funnel, and the integral is the
same in any coordinates.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from jaxbf._engine import Block
from jaxbf._estimators import policy
from jaxbf._model import Density
from jaxbf._model.regions.placing import site_behind
from jaxbf.core._namespace import Array, namespace
from jaxbf.core._transport import fit_map


class Funnel(Exception):
    """Abandons a run, to start again with some sites non-centred.

    With no sites, the density was a quicker form of the model's own and has failed, so the next
    form is to be tried.
    """

    def __init__(self, density: Density, sites: Iterable[str]) -> None:
        self.density, self.sites = density, frozenset(sites)


def non_centre(density: Density) -> None:
    """Raise `Funnel` if any site can be non-centred."""
    if density.centred:
        raise Funnel(density, density.centred)


def join_samples(samples: Sequence[tuple[Array, Array]]) -> list[Array]:
    """Pairs of (..., dim) draws and gradients as one pair of (n, dim), thinned if they are many."""
    dim = samples[0][0].shape[-1]
    stride = -(-sum(draws.size for draws, _ in samples) // (dim * policy.MAX_FITTED_DRAWS))
    return [
        namespace(*column).concatenate([x.reshape(-1, dim)[::stride] for x in column])
        for column in zip(*samples, strict=True)
    ]


def watch_for_funnel(block: Block, samples: Sequence[tuple[Array, Array]]) -> None:
    """Raise `Funnel` if, in any cell, the spread of a centred site swings with other parameters."""
    if (density := block.cells.density).centred:
        sites = [own for own in density.blocks if site_behind(own.name) in density.centred]
        if not sites:
            return
        spans = tuple((site.start, site.stop) for site in sites)
        swings = block.fetch(block.map(_swings, samples, spans=spans))[block.active].any(axis=0)
        if swings.any():
            raise Funnel(density, (site_behind(sites[at].name) for at in np.flatnonzero(swings)))


def _swings(samples: Sequence[tuple[Array, Array]], *, spans: Sequence[tuple[int, int]]) -> Array:
    xp, transport = namespace(*samples[0]), fit_map(*join_samples(samples))
    # A scale parameter has no squeeze of its own, so a site made of them alone cannot be cleared.
    is_scale = xp.any(transport.scales > 0, axis=0)
    swing = xp.where(is_scale, -1, xp.linalg.norm(transport.squeeze, axis=0))
    largest = xp.stack([xp.max(swing[start:stop]) for start, stop in spans])
    return ~((largest >= 0) & (largest <= policy.MAX_SQUEEZE))
