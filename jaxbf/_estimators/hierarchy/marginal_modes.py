"""The modes of the marginal posterior, in which the effects are integrated out.

The joint density has modes and ridges that the marginal one lacks, and can miss one that the
marginal has: where a prior conflicts with the data, wide group effects can always make up the
difference.
"""

import contextlib
import itertools
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from jaxbf import core
from jaxbf._estimators import policy
from jaxbf._estimators.hierarchy.probes import higher_mode
from jaxbf._estimators.hierarchy.proposal import Conditional, Target
from jaxbf._estimators.hierarchy.quadratic import fit_conditional, refitted
from jaxbf._estimators.hierarchy.structure import Structure
from jaxbf._estimators.job import Job
from jaxbf._estimators.modes.starts import Climbs, climb, exactly, within_reach
from jaxbf._model import Cells


class MarginalMode(NamedTuple):
    """A mode: its quadratic and its height, and the mean and spread of the coefficients there."""

    conditional: Conditional
    height: float
    mean: np.ndarray
    spread: np.ndarray

    def is_near(self, other: "MarginalMode") -> bool:
        gaps = np.abs(self.mean - other.mean) / np.minimum(self.spread, other.spread)
        shifts = np.abs(self.conditional.reference - other.conditional.reference)
        is_scale = self.conditional.target.structure.is_scale
        return all(gaps < policy.SAME_MARGINAL_GAP) and all(
            shifts[is_scale] < policy.SAME_MARGINAL_SHIFT
        )


def mode_at(conditional: Conditional, rng: np.random.Generator) -> MarginalMode:
    """The mode at a quadratic's reference point. Its height is NaN if the optimisation failed."""
    target, centre = conditional.target, conditional.reference[None]
    effects, log_density = conditional.draw(centre, conditional.noise(rng, 1, 32)[0])
    heights = target.gradients(centre, effects[0])[0] - log_density[0]
    low, middle, high = np.quantile(np.mean(heights.reshape(2, -1), axis=0), [0.25, 0.5, 0.75])
    is_sound = high - low < policy.MAX_MARGINAL_SCATTER * (1 + len(target.origin) / 500)
    start = (
        target.start[target.structure.others],
        target.start[target.structure.effects] - target.origin,
    )
    is_sound &= middle > target.gradients(*start)[0] - policy.MAX_OCCAM * len(target.start)
    own = (effects[0] + target.origin)[:, ~target.structure.is_grouped]
    return MarginalMode(
        conditional, middle if is_sound else np.nan, own.mean(axis=0), own.std(axis=0)
    )


def choose_starts(job: Job, cell: Cells, structure: Structure, climbs: Climbs) -> list[Target]:
    """Where to start optimising: the highest point that the search found, and perhaps others.

    Others are added if the search is in doubt, or if a prior conflicts with the data. A fit without
    the group effects shows such a conflict, and that fit is then the second start.
    """
    heights, ends = climbs.ends.log_density, climbs.ends.position
    ends = ends[np.argsort(-heights)[: within_reach(heights, cell.density.dim).sum()]]
    is_free = structure.is_direct | structure.is_shrinking
    direct = np.concatenate([structure.coefficients, structure.lone, structure.others[is_free]])
    bare, starts = _fit_without_groups(job, cell, structure, climbs, direct), [ends[0]]
    distances = np.abs((bare - climbs.centre) / climbs.spread)[direct]
    if climbs.is_doubtful or np.any(distances > policy.CONFLICT_DISTANCE):
        places, chosen = ends[:, direct] / climbs.spread[direct], [0]
        for _ in range(policy.NUM_MARGINAL_STARTS - 1 if climbs.is_doubtful else 0):
            chosen.append(int(cdist(places, places[chosen]).min(axis=1).argmax()))
        starts += [bare, *ends[np.unique(chosen)[1:]]]
    return [Target(job, cell, structure, start) for start in starts]


def _fit_without_groups(
    job: Job, cell: Cells, structure: Structure, climbs: Climbs, direct: np.ndarray
) -> np.ndarray:
    """The highest point with no group effects, from optimisations that start under flat priors."""
    stops = [block.stop for block in cell.density.blocks]
    own = np.searchsorted(stops, np.intersect1d(structure.others, direct), "right")
    sites, is_free = np.repeat(np.unique([*own, len(stops)]), 2), np.isin(range(stops[-1]), direct)
    signs = np.resize([1, -1], len(sites))[:, None] * np.isin(
        range(stops[-1]), np.setdiff1d(direct, structure.others)
    )
    points = climbs.centre + signs * np.minimum(climbs.spread, 1) / 2
    points[:, np.setdiff1d(structure.effects, direct)] = 0
    block = job.programs.host_block(cell)
    first = block.put_arrays(exactly(points, is_free)._replace(site=sites))
    ends = climb(job, block, first, policy.SEARCH_STEPS, policy.search_tolerance(1))[1]
    return ends.position[0][ends.log_density[0].argmax()]


def find_modes(
    targets: list[Target], typical: np.ndarray, rng: np.random.Generator
) -> tuple[list[MarginalMode], bool]:
    """The distinct modes with mass that are reached from `choose_starts`, the highest first.

    Also returns whether they can be relied on: not if either of the first two optimisations failed.
    """
    is_sure = True
    found: list[MarginalMode] = []
    for at, target in enumerate(targets):
        num_before = len(found)
        with contextlib.suppress(np.linalg.LinAlgError):
            centre = (_from_below if at == 1 else _from_above)(target, typical)
            located = [_locate(target, centre, rng)]
            if at != 1 and (higher := higher_mode(located[0], rng)) is not None:
                # A quadratic of larger effects serves for smaller ones, and not the reverse. But
                # as a coefficient's scale grows the groups' may shrink, so then both are kept.
                is_kept = target.structure.is_shrinking.any()
                located = [*located[: int(is_kept)], _locate(target, higher, rng)]
            found += [own for x in located if np.isfinite((own := mode_at(x, rng)).height)]
        is_sure &= at > 1 or len(found) > num_before
    modes: list[MarginalMode] = []
    has_shoulder = targets[0].structure.is_shrinking.any()
    depth = policy.NEGLIGIBLE_SHOULDER if has_shoulder else policy.NEGLIGIBLE_MARGINAL
    for own in sorted(found, key=lambda each: -each.height):
        is_heavy = not modes or own.height > modes[0].height - depth
        modes += [own] if is_heavy and not any(map(own.is_near, modes)) else []
    return modes, is_sure


def starts_at(modes: list[MarginalMode], count: int, rng: np.random.Generator) -> core.Summit:
    """So many points for chains, dealt out to the modes."""
    found = []
    for mode in itertools.islice(itertools.cycle(modes), count):
        target, centre = mode.conditional.target, mode.conditional.reference
        effects = mode.conditional.typical_draws(rng, centre)[0][0]
        found.append((target.join(centre, effects), *target.evaluate(centre, effects)))
    return core.Summit(*map(np.array, zip(*found, strict=True)))


def _from_below(target: Target, typical: np.ndarray) -> np.ndarray:
    """Other parameters at which the effects are no wider than their levels' data can tell apart.

    The coefficients then stay by the data, however their priors pull.
    """
    structure, centre = target.structure, _from_above(target, typical)
    centre = np.where(structure.is_shrinking, target.start[structure.others], centre)
    fit = fit_conditional(
        target, centre, np.zeros((1, len(target.origin))), 1, _first_steps(target)
    ).fit
    width = max(np.einsum("aal->l", fit.own).mean(), 1) ** 0.5
    return centre - np.log(width) * (
        structure.is_scale & ~structure.is_direct & ~structure.is_shrinking
    )


def _first_steps(target: Target) -> np.ndarray:
    return np.where(target.structure.is_grouped, 0.1, np.abs(target.origin) / 100 + 1e-5)


def _from_above(target: Target, typical: np.ndarray) -> np.ndarray:
    """The other parameters to start from, with no variance below its prior's typical value.

    A smaller one would have no gradient to speak of. The joint mode is a poor guide, since
    variances run off to 0 or to infinity there.
    """
    structure = target.structure
    start, typical = target.start[structure.others], typical[structure.others]
    variances = np.where(
        structure.is_scale & ~structure.is_shrinking, np.maximum(start, typical), typical
    )
    return np.where(structure.is_direct, start, variances)


def _locate(target: Target, centre: np.ndarray, rng: np.random.Generator) -> Conditional:
    """The quadratic near the marginal posterior's mode, from these other parameters."""
    conditional = _at_mode(target, centre, _first_steps(target))
    for _ in range(policy.MAX_MARGINAL_CLIMBS):
        last, centre = centre, _climb_marginal(conditional, rng)
        conditional = refitted(conditional, rng, centre, 1)
        if np.abs(centre - last).max() < policy.NEAR_SHIFT:
            break
    return conditional


def first_spread(structure: Structure) -> np.ndarray:
    """Of each of the other parameters, before anything is known of it."""
    return np.where(structure.is_direct, *policy.FIRST_SPREADS)


def _at_mode(target: Target, others: np.ndarray, spread: np.ndarray) -> Conditional:
    """The quadratic at the effects' mode, which damped Newton steps reach from 0 or the start."""
    fractions, structure = np.append(policy.NEWTON_FRACTIONS, 0)[:, None], target.structure
    tried = np.outer([0, 1], target.start[structure.effects] * structure.is_grouped)
    effects = tried[np.nan_to_num(target.gradients(others, tried)[0], nan=-np.inf).argmax()]
    for _ in range(policy.MAX_NEWTON_STEPS):
        conditional = fit_conditional(target, others, effects[None], 1, spread)
        goal = conditional.draw(others[None], 0 * effects[None, None])[0][0, 0]
        tried = effects + fractions * (goal - effects)
        heights = np.nan_to_num(target.gradients(others, tried)[0], nan=-np.inf)
        effects = tried[heights.argmax()]
        if heights.max() - heights[-1] < len(effects) * policy.NEWTON_GAIN:
            break
    return conditional


def _climb_marginal(conditional: Conditional, rng: np.random.Generator) -> np.ndarray:
    """Towards the marginal posterior's mode, by Rprop's signed steps, which need no scale."""
    point, steps, signs = conditional.reference, first_spread(conditional.target.structure), 0
    for _ in range(policy.MARGINAL_CLIMB_STEPS):
        last, signs = signs, np.sign(np.nan_to_num(conditional.marginal(rng, point[None])[1][0]))
        steps = np.minimum(steps * np.where(last * signs < 0, 0.5, 1.2), policy.MAX_SHIFT)
        point = point + steps * signs
    return point
