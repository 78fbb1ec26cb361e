"""Fit a cell's proposal: climb its marginal posterior, and then fit the copula in rounds."""

import contextlib

import numpy as np
from scipy.spatial.distance import cdist

from jaxbf._estimators import policy
from jaxbf._estimators.hierarchy.copula import Copula, balanced_noise
from jaxbf._estimators.hierarchy.probes import (
    cover_coefficients,
    cover_others,
    higher_top,
    measure_misfit,
)
from jaxbf._estimators.hierarchy.proposal import Conditional, Proposal, Target
from jaxbf._estimators.hierarchy.quadratic import fit_conditional, refitted
from jaxbf._estimators.hierarchy.structure import Structure
from jaxbf._estimators.job import Job
from jaxbf._estimators.modes.starts import Climbs, within_reach
from jaxbf._model import Cells


def fit_proposal(
    target: Target, typical: np.ndarray, seed: int, drafts: list[Proposal]
) -> Proposal | None:
    """A proposal, unless the posterior is too far from any that can be fitted.

    Parameters
    ----------
    typical : (dim,)
        The prior's centre.
    drafts
        The proposals of like cells, a round before their last. If the first does not suit this
        cell, its own is added. The last round's noise is the same for all, and so cancels too.
    """
    with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
        proposal, size = None, np.inf
        with contextlib.suppress(np.linalg.LinAlgError):
            if drafts:
                proposal, size = _finish(_adapted(drafts[0], target, seed), seed)
        if not size < policy.SETTLED_STEP:
            if (draft := _draft(target, typical, np.random.default_rng([seed, 1]))) is None:
                return None
            drafts.append(draft)
            proposal, _ = _finish(draft, seed)
        assert proposal is not None
        (copula, conditional), rng = proposal[:2], np.random.default_rng([seed, 5])
        misfit = measure_misfit(conditional, rng)
        if misfit < policy.max_misfit(target.structure.factors[0].shape[1]):
            covers = (
                cover_others(copula, conditional, typical, rng),
                cover_coefficients(conditional),
            )
            return Proposal(copula, conditional, covers, misfit)
    return None


def have_one_top(job: Job, cell: Cells, structure: Structure, climbs: Climbs) -> bool:
    """Whether the marginal posterior, climbed from the most unlike ends, leads to one place.

    The joint density has tops and ridges that are gone once the effects are integrated out.
    """
    heights, rng, tops = climbs.ends.log_density, np.random.default_rng(0), []
    starts = climbs.ends.position[
        np.argsort(-heights)[: within_reach(heights, cell.density.dim).sum()]
    ]
    places = starts[:, structure.coefficients] / climbs.spread[structure.coefficients]
    chosen = [0]
    for _ in range(policy.NUM_MARGINAL_STARTS - 1):
        chosen.append(int(cdist(places, places[chosen]).min(axis=1).argmax()))
    with np.errstate(all="ignore"), contextlib.suppress(np.linalg.LinAlgError):
        for start in starts[np.unique(chosen)]:
            target = Target(job, cell, structure, start)
            conditional = _locate(target, _from_above(target, climbs.centre), rng)
            draws = conditional.typical_draws(rng, conditional.reference) + target.origin
            tops.append(draws[:, ~structure.is_grouped])
        gaps, spread = np.ptp(np.mean(tops, axis=1), axis=0), np.std(tops, axis=1).min(axis=0)
        return all(gaps < policy.SAME_TOP_GAP * spread)
    return False


def _from_above(target: Target, typical: np.ndarray) -> np.ndarray:
    """The other parameters from which to climb. A variance that is too small would not be felt.

    The top of the joint density says little else of variances, which run off to either end there.
    """
    structure = target.structure
    start, typical = target.start[structure.others], typical[structure.others]
    variances = np.where(structure.is_scale, np.maximum(start, typical), typical)
    return np.where(structure.is_direct, start, variances)


def _locate(target: Target, centre: np.ndarray, rng: np.random.Generator) -> Conditional:
    """The quadratic near the marginal posterior's mode, from these other parameters."""
    structure, start = target.structure, target.start
    spread = np.where(structure.is_grouped, 0.1, np.abs(start[structure.effects]) / 100 + 1e-5)
    conditional = _at_mode(target, centre, spread)
    for _ in range(policy.MAX_MARGINAL_CLIMBS):
        last, centre = centre, _climb_marginal(conditional, rng)
        conditional = refitted(conditional, rng, centre, 1)
        if np.abs(centre - last).max() < policy.NEAR_SHIFT:
            break
    return conditional


def _first_spread(structure: Structure) -> np.ndarray:
    return np.where(structure.is_direct, *policy.FIRST_SPREADS)


def _draft(target: Target, typical: np.ndarray, rng: np.random.Generator) -> Proposal | None:
    conditional, dim = (
        _locate(target, _from_above(target, typical), rng),
        len(target.structure.others),
    )
    # A quadratic that is fitted to larger effects serves for smaller ones, and not the reverse.
    if (top := higher_top(conditional, rng)) is not None:
        conditional = _locate(target, top, rng)
    centre, spread = conditional.reference, _first_spread(target.structure)
    copula = Copula(centre, spread, np.zeros((2, dim)), np.eye(dim))
    for _ in range(policy.MAX_FITTING_ROUNDS):
        copula, size = _improve(copula, conditional, rng, policy.fitting_draws(dim))
        if size < policy.SETTLED_STEP:
            return Proposal(copula, conditional)
        if size > policy.LARGE_STEP:
            conditional = refitted(conditional, rng, copula.centre, 1)
    return None


def _adapted(draft: Proposal, target: Target, seed: int) -> Proposal:
    """Another cell's draft, with this one's quadratic."""
    old = draft.conditional
    draws = old.typical_draws(np.random.default_rng([seed, 2]), old.reference)
    draws += old.target.origin - target.origin
    conditional = fit_conditional(target, old.reference, draws, 1, draws.std(axis=0))
    return Proposal(draft.copula, conditional)


def _finish(draft: Proposal, seed: int) -> tuple[Proposal, float]:
    """After the last and longest round, and the size of its step."""
    rng, copula = np.random.default_rng([seed, 3]), draft.copula
    conditional = refitted(draft.conditional, rng, copula.centre, policy.CURVATURE_PAIRS).gauged(
        rng
    )
    copula, size = _improve(copula, conditional, rng, 2 * policy.fitting_draws(len(copula.centre)))
    return Proposal(copula, conditional), size


def _improve(
    copula: Copula, conditional: Conditional, rng: np.random.Generator, count: int
) -> tuple[Copula, float]:
    noise = balanced_noise(rng, count, len(copula.centre))
    points, log_density = copula.place(noise)
    heights, gradients = conditional.marginal(rng, points)
    conditional.target.job.report()
    return copula.improved(noise, heights - log_density, gradients, policy.MAX_SHIFT)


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
    point, steps, signs = conditional.reference, _first_spread(conditional.target.structure), 0
    for _ in range(policy.MARGINAL_CLIMB_STEPS):
        last, signs = signs, np.sign(np.nan_to_num(conditional.marginal(rng, point[None])[1][0]))
        steps = np.minimum(steps * np.where(last * signs < 0, 0.5, 1.2), policy.MAX_SHIFT)
        point = point + steps * signs
    return point
