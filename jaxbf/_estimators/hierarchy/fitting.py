"""Fit a cell's proposals: a copula at each mode of its marginal posterior, in rounds."""

import contextlib

import numpy as np

from jaxbf._estimators import policy
from jaxbf._estimators.hierarchy.copula import Copula, balanced_noise
from jaxbf._estimators.hierarchy.marginal_modes import (
    MarginalMode,
    find_modes,
    first_spread,
    mode_at,
)
from jaxbf._estimators.hierarchy.probes import (
    cover_coefficients,
    cover_others,
    is_nearly_linear,
    measure_misfit,
)
from jaxbf._estimators.hierarchy.proposal import Conditional, Proposal, Target
from jaxbf._estimators.hierarchy.quadratic import fit_conditional, refitted


def fit_proposals(
    target: Target,
    modes: list[MarginalMode],
    typical: np.ndarray,
    seed: int,
    drafts: list[Proposal],
) -> list[Proposal]:
    """A proposal for each mode, or none if the posterior is too far from any that can be fitted.

    Parameters
    ----------
    modes
        The modes, if there was reason to look for several.
    typical : (dim,)
        The prior's centre.
    drafts
        The proposals of like cells, a round before their last. If the first does not suit this
        cell, its own is added. The last round's noise is the same for all, and so cancels too.
    """
    rng = np.random.default_rng([seed, 1])
    if drafts and len(modes) < 2:
        with contextlib.suppress(np.linalg.LinAlgError):
            target = modes[0].conditional.target if modes else target
            proposal, size = _finish(_adapted(drafts[0], target, seed), seed)
            if size < policy.SETTLED_STEP and _are_at([proposal], modes, rng):
                return _covered([proposal], typical, seed)
    with contextlib.suppress(np.linalg.LinAlgError):
        found = modes or find_modes([target], typical, rng)[0]
        own = [
            _draft(mode.conditional, rng)
            for mode in found
            if len(found) <= policy.MAX_MARGINAL_MODES
        ]
        proposals = [_finish(draft, seed)[0] for draft in own if draft]
        if all(own) and _are_at(proposals, modes, rng):
            drafts += filter(None, own)
            return _covered(proposals, typical, seed)
    return []


def _are_at(proposals: list[Proposal], modes: list[MarginalMode], rng: np.random.Generator) -> bool:
    """Whether each proposal is still at the mode that it was fitted from.

    A coefficient's scale can have a shoulder at its prior, from which a fit slides to the top.
    """
    for proposal, mode in zip(proposals, modes, strict=False):
        own, structure = mode_at(proposal.conditional, rng), mode.conditional.target.structure
        if not (own.is_near(mode) or (structure.is_shrinking.any() and own.is_near(modes[0]))):
            return False
    return True


def _covered(proposals: list[Proposal], typical: np.ndarray, seed: int) -> list[Proposal]:
    """The proposals with defensive mixtures added; or none, if effects are too far from normal."""
    found, rng = list[Proposal](), np.random.default_rng([seed, 5])
    for copula, conditional, *_ in proposals:
        misfit = measure_misfit(conditional, rng)
        if not misfit < policy.max_misfit(conditional.target.structure.factors[0].shape[1]):
            return []
        if not is_nearly_linear(conditional):
            return []
        covers = cover_others(copula, conditional, typical, rng), cover_coefficients(conditional)
        target, (draws, spread) = conditional.target, conditional.typical_draws(rng, copula.centre)
        spreads = np.where(target.structure.is_grouped, np.inf, spread)
        place = target.join(copula.centre, draws.mean(axis=0)), target.order(copula.spread, spreads)
        # Climbs can stop at two places on one ridge, and their proposals then meet in its middle.
        if not any(np.all(np.abs(place[0] - own.place[0]) < own.place[1] / 2) for own in found):
            found.append(Proposal(copula, conditional, covers, misfit, place))
    return found


def _draft(conditional: Conditional, rng: np.random.Generator) -> Proposal | None:
    dim = len(conditional.reference)
    centre, spread = conditional.reference, first_spread(conditional.target.structure)
    copula = Copula(centre, spread, np.zeros((2, dim)), np.eye(dim))
    for rate in policy.FITTING_RATES:
        copula, size = _improve(copula, conditional, rng, policy.fitting_draws(dim), rate)
        if size < policy.SETTLED_STEP:
            return Proposal(copula, conditional)
        if size > policy.LARGE_STEP:
            conditional = refitted(conditional, rng, copula.centre, 1)
    return None


def _adapted(draft: Proposal, target: Target, seed: int) -> Proposal:
    """Another cell's proposal, with the quadratic refitted to this cell."""
    old = draft.conditional
    draws, spread = old.typical_draws(np.random.default_rng([seed, 2]), old.reference)
    draws += old.target.origin - target.origin
    conditional = fit_conditional(target, old.reference, draws, 1, spread)
    return Proposal(draft.copula, conditional)


def _finish(draft: Proposal, seed: int) -> tuple[Proposal, float]:
    """The proposal after its last and longest round of fitting, and the size of that step."""
    rng, copula = np.random.default_rng([seed, 3]), draft.copula
    conditional = refitted(draft.conditional, rng, copula.centre, policy.CURVATURE_PAIRS).gauged(
        rng
    )
    copula, size = _improve(
        copula, conditional, rng, 2 * policy.fitting_draws(len(copula.centre)), policy.LAST_RATE
    )
    return Proposal(copula, conditional), size


def _improve(
    copula: Copula, conditional: Conditional, rng: np.random.Generator, count: int, rate: float
) -> tuple[Copula, float]:
    noise = balanced_noise(rng, count, len(copula.centre))
    points, log_density = copula.place(noise)
    heights, gradients = conditional.marginal(rng, points)
    conditional.target.job.report()
    return copula.improved(noise, heights - log_density, gradients, rate)
