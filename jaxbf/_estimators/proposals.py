"""Fit importance-sampling proposals to posteriors with one mode, from their densities alone.

Laplace's approximation gets skewed marginals, and is refitted if its weights are poor. Mixture
components (*patches*) are then added wherever the posterior exceeds it (Raftery & Bao 2010). Each
stage returns the block of the cells that passed it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from jaxbf import core
from jaxbf._engine import POINTS, Block
from jaxbf._estimators import policy
from jaxbf._estimators.job import Job
from jaxbf._estimators.modes.starts import climb, exactly, within_reach
from jaxbf._estimators.monitor import log_joint
from jaxbf.core._copula import fit_copula, normal_proposal, profile_lines, resample, skew_marginals
from jaxbf.core._importance import patch_sites
from jaxbf.core._namespace import Array, namespace, random_numbers


class MixtureProposal(NamedTuple):
    """A proposal whose noise is drawn from a mixture."""

    proposal: core.Proposal
    cover: core.Cover

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """At (..., dim) points."""
        cover = core.Cover(*(x[self.cover.share > 0] for x in self.cover))
        with np.errstate(all="ignore"):
            noise = self.proposal.locate(points)
            found = self.proposal.place(noise)[1] + cover.log_ratio(noise)
            return np.where(np.abs(noise).max(axis=-1) < 1e4, found, -np.inf)


class WeightedDraws(NamedTuple):
    """(n, dim) draws in mirrored pairs, their noise, and (n,) log densities.

    The cover's is relative to the proposal's.
    """

    points: Array
    noise: Array
    log_proposal: Array
    log_cover: Array
    log_joint: Array = None

    @property
    def log_weights(self) -> Array:
        return self.log_joint - self.log_proposal - self.log_cover

    @property
    def pairs(self) -> tuple[Array, Array]:
        """The arguments of `core.average_weights`."""
        return self.log_weights.reshape(-1, 2), self.log_cover.reshape(-1, 2)

    def resampled(self, num_capped: int = 1) -> Array:
        """The draws in proportion to their weights, of which the largest few are made equal."""
        xp, log_weights = namespace(self.points), self.log_weights
        cap = xp.sort(log_weights)[-num_capped] if num_capped > 1 else xp.max(log_weights)
        return resample(self.points, xp.exp(xp.minimum(log_weights - cap, 0)), len(log_weights))


class Trial(NamedTuple):
    """A proposal, the estimate from its trial run, and the arguments of `core.patch_cover`."""

    mixture: MixtureProposal
    log_ml: Array
    sites: tuple[Array, Array]


def draw(job: Job, block: Block, mixture: MixtureProposal, count: int) -> WeightedDraws:
    """An even number of draws for each cell."""
    draws = block.map(_draw, block.keys(), mixture, count=count)
    return draws._replace(log_joint=log_joint(job, block, draws.points, count))


def _draw(key: Array, mixture: MixtureProposal, *, count: int) -> WeightedDraws:
    normal, uniform = random_numbers(key, count // 2, mixture.cover.mean.shape[1])
    noise = mixture.cover.draw(normal, uniform[:, 0])
    points, log_proposal = mixture.proposal.place(noise)
    return WeightedDraws(points, noise, log_proposal, mixture.cover.log_ratio(noise))


def approximate(job: Job, block: Block, modes: core.Summit) -> tuple[Block, MixtureProposal, Any]:
    """A skewed Laplace approximation, where the density is concave, and the finished climbs."""
    rows, starts = block.map(_choose_climbs, modes)
    _, ends = climb(job, block, starts, policy.POLISH_STEPS, policy.POLISH_TOLERANCE)
    modes, starts = block.map(_surround_highest, modes, rows, ends)
    normal, lines, is_concave = block.map(_laplace, climb(job, block, starts, 1)[1])
    mixture = block.map(_skew, normal, log_joint(job, block, lines))
    return block.only(block.fetch(is_concave)), mixture, modes


def _choose_climbs(modes: core.Summit) -> tuple[Array, Any]:
    xp, heights = namespace(modes.position), modes.log_density
    is_near = within_reach(heights, modes.position.shape[1])
    ranked = xp.argsort(xp.where(is_near, heights, xp.inf))
    rows = xp.append(xp.argmax(heights), ranked[xp.arange(policy.NUM_STRAGGLERS) % xp.sum(is_near)])
    return rows, exactly(modes.position[rows])


def _surround_highest(modes: core.Summit, rows: Array, ends: core.Summit) -> tuple[Any, Any]:
    """The climbs with their new ends, and the highest with a near point along each axis."""
    xp, count = namespace(rows), len(modes.position)
    matches = xp.arange(count)[:, None] == rows
    sources = xp.where(
        xp.any(matches, axis=1), count + xp.argmax(matches, axis=1), xp.arange(count)
    )
    modes = core.Summit(*(xp.concatenate(pair)[sources] for pair in zip(modes, ends, strict=True)))
    mode = modes.position[xp.argmax(modes.log_density)]
    return modes, exactly(xp.vstack([mode, mode + xp.diag(1e-6 * (xp.abs(mode) + 0.01))]))


def _laplace(near: core.Summit) -> tuple[core.Proposal, Array, Array]:
    """Laplace's approximation by finite differences, its `profile_lines`, and whether it exists."""
    xp, mode = namespace(near.position), near.position[0]
    steps, identity = xp.diag(near.position[1:]) - mode, xp.eye(len(mode))
    curvature = (near.gradient[0] - near.gradient[1:]) / steps[:, None]
    units = xp.outer(*[xp.diag(curvature) ** -0.5] * 2)
    scaled = (curvature + curvature.T) / 2 * units
    is_finite = xp.all(xp.isfinite(scaled))
    values, vectors = xp.linalg.eigh(xp.where(is_finite, scaled, identity))
    is_concave = is_finite & (values[0] > 1e-9)
    covariance = xp.where(is_concave, (vectors / values) @ vectors.T * units, identity)
    normal = normal_proposal(mode + is_concave * covariance @ near.gradient[0], covariance)
    return normal, profile_lines(normal).reshape(-1, len(mode)), is_concave


def _skew(normal: core.Proposal, heights: Array) -> MixtureProposal:
    dim, room = len(normal.normal.mean), policy.MAX_PATCH_ROUNDS * policy.NUM_PATCHES
    # Parts without weight keep room for the patches.
    spare = np.zeros(room), np.zeros((room, dim)), np.ones((room, dim))
    cover = core.Cover(*map(np.concatenate, zip(core.defensive_cover(dim), spare, strict=True)))
    return MixtureProposal(skew_marginals(normal, heights.reshape(dim, -1)), cover)


def try_out(job: Job, block: Block, mixture: MixtureProposal) -> tuple[Block, Trial]:
    """Refit each proposal to its weighted draws until they are good."""
    count, part = policy.trial_size(block.cells.density.dim), block
    is_good, history = np.zeros(block.cells.size, bool), None
    trial: Any = None
    for attempt in range(policy.MAX_TRIALS):
        draws = draw(job, part, mixture, count)
        *found, ess = part.map(_judge, draws)
        trial = part.merge(Trial(mixture, *found), trial) if attempt else Trial(mixture, *found)
        efficiency = part.fetch(ess) / count
        is_good |= part.active & (efficiency >= policy.GOOD_EFFICIENCY)
        part = part.only(~is_good & (efficiency > policy.LEAST_PROGRESS * attempt))
        if not part.active.any() or attempt == policy.MAX_TRIALS - 1:
            break
        history = history or (draws.points, *[block.put(0.0)] * 2)
        proposal, history = part.map(_refit, draws, ess, history)
        mixture = mixture._replace(proposal=proposal)
    return block.only(is_good), trial


def _judge(draws: WeightedDraws) -> tuple[Array, tuple[Array, Array], Array]:
    xp, found = namespace(draws.points), core.average_weights(*draws.pairs)
    sites = patch_sites(draws.noise, draws.log_joint - draws.log_proposal - found.log_ml)
    return found.log_ml, sites, xp.where(xp.all(xp.isfinite(draws.log_weights)), found.ess, 0)


def _refit(draws: WeightedDraws, ess: Array, history: tuple) -> tuple[core.Proposal, tuple]:
    """A proposal for the draws of all trials so far, each weighted by its squared ESS."""
    xp, (points, weight, total), count = namespace(ess), history, len(draws.points)
    # A weight that stands alone says where to go, but not how wide the posterior is.
    points = xp.vstack([points, draws.resampled(math.isqrt(count))])
    points = resample(points, xp.repeat(xp.stack([weight, ess**2]), count), count)
    return fit_copula(points, total + ess), (points, weight + ess**2, total + ess)


def patch(job: Job, block: Block, trial: Trial) -> tuple[Block, MixtureProposal]:
    """Patch where the weights are largest, and search there, until no large weight comes up.

    This, and not the draws that make the estimate, decides whether the tails are covered:
    dropping the runs that happened to meet a large weight would leave those that are too low.
    """
    (proposal, cover), log_ml, sites = trial
    is_covered = np.zeros(block.cells.size, bool)
    for number in range(1, policy.MAX_PATCH_ROUNDS + 1):
        if not (part := block.only(~is_covered)).active.any():
            break
        patched, newest = part.map(_add_patches, cover, sites)
        draws = draw(job, part, MixtureProposal(proposal, newest), POINTS)
        cover = part.merge(patched, cover)
        sites, share = part.map(_search_patches, draws, cover, log_ml, sites)
        if number >= policy.MIN_PATCH_ROUNDS:
            is_covered |= part.active & (part.fetch(share) < policy.NEGLIGIBLE_SHARE)
    return block.only(is_covered), MixtureProposal(proposal, cover)


def _add_patches(cover: core.Cover, sites: tuple[Array, Array]) -> tuple[core.Cover, core.Cover]:
    """The cover with patches at its end in place of some spare parts, and those patches alone."""
    xp, count, first = namespace(*sites), policy.NUM_PATCHES, cover.mean.shape[1] + 3
    cover = core.patch_cover(cover, *sites, count)
    cover = core.Cover(*(xp.concatenate([x[:first], x[first + count :]]) for x in cover))
    return cover, core.Cover(*(x[-count:] for x in cover))


def _search_patches(
    draws: WeightedDraws, cover: core.Cover, log_ml: Array, sites: tuple[Array, Array]
) -> tuple[tuple[Array, Array], Array]:
    """The sites for further patches, and the share of the mass that has large weights."""
    xp, log_target = namespace(log_ml), draws.log_joint - draws.log_proposal - log_ml
    is_large = log_target - cover.log_ratio(draws.noise) > math.log(policy.MAX_WEIGHT)
    share = xp.mean(xp.where(is_large, xp.exp(log_target - draws.log_cover), 0))
    return patch_sites(xp.vstack([sites[0], draws.noise]), xp.append(sites[1], log_target)), share
