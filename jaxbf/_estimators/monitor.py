"""What every estimator watches in a cell's draws, as running sums."""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxbf import core
from jaxbf._engine import POINTS, Block
from jaxbf._estimators import policy
from jaxbf._estimators.job import Job
from jaxbf._model import Density
from jaxbf.core._diagnostics import Batches
from jaxbf.core._namespace import Array, choose, namespace

_NUM_BATCHES = 32


class Monitor(NamedTuple):
    """The sums of one cell.

    Attributes
    ----------
    witnesses : (n, dim)
        Some of the first draws. They also give the location and spread of the bounded scores.
    moments
        Batches of each segment's (2, dim) mean score and mean squared score, if there are chains.
    num_beyond
        For each site, the draws that rounding spoils.
    cost
        The draws, with long trajectories counted in proportion.
    """

    witnesses: Array
    moments: Batches | None
    num_beyond: Array
    num_divergent: Array
    num_draws: Array
    cost: Array

    def observe(self, draws: Array, density: Density) -> "Monitor":
        """With a further (chain, draw, dim) segment of posterior draws."""
        xp, flat = namespace(draws), draws.reshape(-1, density.dim)
        witnesses = choose(self.num_draws == 0, thinned(flat), self.witnesses)
        moments = self.moments
        if moments is not None:
            scores = core.bounded_scores(draws, witnesses.mean(axis=0), witnesses.std(axis=0))
            means = xp.stack([scores.mean(axis=1), (scores**2).mean(axis=1)], axis=1)
            moments = moments.add(means[:, None])
        return self._replace(
            witnesses=witnesses,
            moments=moments,
            num_beyond=self.num_beyond + density.beyond_range(flat),
            num_draws=self.num_draws + len(flat),
        )

    def charge(self, num_draws: Array, num_steps: Array, num_divergent: Array = 0) -> "Monitor":
        """With the cost of so many draws, and their divergences."""
        cost = namespace(self.cost).maximum(num_draws, num_steps / policy.STEPS_PER_DRAW)
        return self._replace(
            cost=self.cost + cost, num_divergent=self.num_divergent + num_divergent
        )

    def summary(self) -> dict[str, Array]:
        """Diagnostics. Those that end in ``_site`` are indices, which `name_sites` reads."""
        xp = namespace(self.cost)
        found = {"num_draws": self.num_draws}
        if self.moments is not None:
            sizes = self.moments.sizes
            moments = self.moments.sums.transpose(2, 3, 0, 1) / xp.maximum(sizes, 1)
            found |= convergence(moments[0], moments[1], sizes)
        return found | rounding(self.num_beyond, self.num_draws)


def thinned(draws: Array) -> Array:
    """As many of (n, dim) draws as one call evaluates, evenly spaced."""
    return draws[np.arange(POINTS) * len(draws) // POINTS]


def empty_monitor(density: Density, num_chains: int | None) -> Monitor:
    """The sums of no draws."""
    moments = None
    if num_chains is not None:
        moments = Batches(np.zeros((num_chains, _NUM_BATCHES, 2, density.dim)), np.int64(0))
    counts = np.zeros(len(density.blocks), np.int64), np.int64(0), np.int64(0)
    return Monitor(np.zeros((POINTS, density.dim)), moments, *counts, np.float64(0))


def convergence(means: Array, squares: Array, sizes: Array = None) -> dict[str, Array]:
    """The worst R-hat and effective sample size, from `core.segment_convergence`."""
    rhat, ess = core.segment_convergence(means, squares, sizes)
    return {
        "rhat": rhat.max(),
        "rhat_site": rhat.argmax(),
        "ess": ess.min(),
        "ess_site": ess.argmin(),
    }


def rounding(num_beyond: Array, num_draws: Array) -> dict[str, Array]:
    """The share of the draws that rounding spoils, from the counts of `Density.beyond_range`."""
    return {"rounding": num_beyond.max() / num_draws, "rounding_site": num_beyond.argmax()}


def clamping(job: Job, block: Block, draws: Any) -> dict[str, np.ndarray]:
    """Over the cells, the share of (n, dim) draws at which a likelihood is on NumPyro's floor."""
    if not block.cells.density.graph.shapes["clamped"]:
        return {}
    flags = block.run(job.programs.points(block, is_checked=True), (draws,))[1]
    return block.fetch(block.map(_worst_site, flags))


def _worst_site(flags: dict[str, Array]) -> dict[str, Array]:
    shares = namespace(*flags.values()).stack(
        [flags[site].mean(dtype=float) for site in sorted(flags)]
    )
    return {"clamped": shares.max(), "clamped_site": shares.argmax()}


def log_joint(job: Job, block: Block, points: Any, count: int = 0) -> Any:
    """Each cell's log joint at its own (n, dim) points, of which ``count`` count as draws."""
    job.report(block, count)
    return block.run(job.programs.points(block), (points,))[0]


def name_sites(density: Density, diagnostics: dict[str, Any]) -> dict[str, Any]:
    """One cell's diagnostics as plain numbers, with the names of their sites."""
    name_fns = {
        "rhat_site": density.coordinate_name,
        "ess_site": density.coordinate_name,
        "rounding_site": lambda at: density.blocks[at].name,
        "clamped_site": lambda at: sorted(density.graph.shapes["clamped"])[at],
    }
    plain = {key: x.item() if math.prod(x.shape) == 1 else x for key, x in diagnostics.items()}
    return plain | {key: fn(plain[key]) for key, fn in name_fns.items() if key in plain}
