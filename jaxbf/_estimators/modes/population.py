"""Fit a mixture to a posterior from its modes and its weighted draws alone, without gradients.

Each round refits the components by a step of weighted EM (Cappé et al. 2008), and adds new ones
where the weights are largest (Raftery & Bao 2010).
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from jaxbf import core
from jaxbf._estimators import policy
from jaxbf._estimators.modes.landscape import Modes
from jaxbf._estimators.modes.probes import follow_ridges, probe_axes
from jaxbf._estimators.modes.survey import Survey
from jaxbf.core._copula import resample
from jaxbf.core._mixtures import DEGREES, NormalMixture

_NUM_CANDIDATES = 256


class Population(NamedTuple):
    """What the trials came to.

    Attributes
    ----------
    mixture
        ``None`` unless its weights are good enough for an estimate.
    floor
        A log marginal likelihood that the true one surely reaches.
    draws : (n, dim)
        Roughly from the posterior.
    log_share
        Of each of the survey's modes. Those that turn out to be joined to another have none.
    """

    mixture: NormalMixture | None
    floor: float
    draws: np.ndarray
    log_share: np.ndarray


class _Trial(NamedTuple):
    """Draws, their log densities, their weights summing to 1, and each component's part in them."""

    points: np.ndarray
    heights: np.ndarray
    weights: np.ndarray
    parts: np.ndarray
    log_ml: float
    mcse: float
    ess: float


def fit_population(survey: Survey) -> Population | None:
    """The best mixture that can be found, or ``None`` if weights cannot be trusted here."""
    landscape, mixture = survey.landscape, _from_modes(survey)
    floor, efficiencies, num_quiet, found = -np.inf, list[float](), 0, None
    for _ in range(policy.MAX_POPULATION_ROUNDS):
        if not (trial := _try_out(survey, mixture)).ess > 0:
            return None
        probes, top = probe_axes(landscape, mixture, trial.log_ml), np.argsort(-trial.weights)[:4]
        suspects, mode = np.vstack([trial.points[top], probes[0][:32]]), survey.modes.position[0]
        if landscape.fence_off_noise(suspects, mode):
            continue
        if landscape.is_noise(suspects, mode).any():
            return None
        if trial.weights.max() > policy.SETTLED_SHARE and _finds_new_mode(survey, suspects[:4]):
            mixture, efficiencies, num_quiet, found = _from_modes(survey), [], 0, None
            continue
        if trial.ess >= policy.MIN_FLOOR_ESS:
            floor = max(floor, trial.log_ml - policy.FLOOR_ERRORS * trial.mcse)
        count = len(trial.weights)
        ridges, unseen = follow_ridges(landscape, mixture, trial.log_ml)
        efficiencies.append(trial.ess / count)
        excess = trial.weights[trial.weights > policy.MAX_WEIGHT / count].sum()
        unseen = np.append(probes[2], unseen)
        is_quiet, is_good, is_stuck = policy.judge_mixture(
            efficiencies, excess, unseen, landscape.is_rugged, landscape.job.precision
        )
        # What the last trial showed is mended too.
        tried, mixture = mixture, _patch(_refit(mixture, trial, ridges), trial, *probes)
        num_quiet, found = num_quiet + 1 if is_quiet else 0, (tried, trial, is_good)
        if num_quiet >= 2 or is_stuck or survey.is_crowded:
            break
    if found is None:
        return None
    tried, trial, is_good = found
    draws = resample(trial.points, trial.weights, 1024)
    if not is_good or survey.is_crowded:
        return Population(None, floor, draws, survey.modes.log_share)
    return Population(mixture, floor, draws, _weigh_modes(survey, tried, trial))


def _from_modes(survey: Survey) -> NormalMixture:
    """A component as wide as the prior, one around all the modes, and one for each."""
    modes = survey.modes.take(slice(survey.num_heavy))
    if len(modes.height) < policy.FEW_MODES and not survey.landscape.is_rugged:
        modes = Modes(*map(np.concatenate, zip(modes, _unfinished(survey), strict=True)))
    mass, dim = np.exp(modes.log_share), survey.landscape.dim
    centre = mass @ modes.mean
    rows = np.concatenate([2 * modes.root, (modes.mean - centre)[:, None]], axis=1)
    around = np.linalg.qr((rows * np.sqrt(mass)[:, None, None]).reshape(-1, dim), "r")
    root = np.concatenate([[np.diag(1.2 * survey.spread), around], modes.root])
    mean, mass = np.vstack([survey.centre, centre, modes.mean]), np.append([0.03, 0.05], mass)
    return NormalMixture.of(_shares(mass), mass, mean, root)


def _unfinished(survey: Survey) -> Modes:
    """Normal approximations at those waypoints that may have mass, and are far from any mode."""
    landscape, (points, heights) = survey.landscape, survey.waypoints
    offsets = (points[:, None] - survey.modes.position) / survey.modes.width
    is_far = (np.abs(offsets).max(axis=2).min(axis=1) > 3) & ~landscape.is_noise(
        points, survey.centre
    )
    if not is_far.any():
        return survey.modes.take(slice(0))
    found = landscape.approximate(points[is_far], heights[is_far])
    return found.take(found.log_mass > survey.modes.log_mass[0] - policy.NEGLIGIBLE_LOG_SHARE)


def _shares(mass: np.ndarray) -> np.ndarray:
    """Light components get more than their due, so that their weights stay small."""
    flattened = mass**0.8 / np.sum(mass**0.8)
    return 0.85 * flattened + 0.15 / max(len(mass), 8)


def _try_out(survey: Survey, mixture: NormalMixture) -> _Trial:
    dim, rng = survey.landscape.dim, survey.rng
    count = policy.population_size(dim, len(mixture.share)) // 2
    points = mixture.draw(rng.standard_normal((count, dim + DEGREES)), rng.random((count, 2)))
    heights = survey.landscape.heights(points)
    log_mixture, parts, log_ratio = mixture.evaluate(points)
    log_weights = heights - log_mixture
    found = core.average_weights(log_weights.reshape(-1, 2), log_ratio.reshape(-1, 2))
    log_total = np.logaddexp.reduce(log_weights)
    weights, log_ml = np.exp(log_weights - log_total), log_total - math.log(len(points))
    mcse = max(found.mcse, math.sqrt(np.sum((weights - weights.mean()) ** 2)))
    return _Trial(points, heights, weights, parts, log_ml, mcse, 1 / np.sum(weights**2))


def _finds_new_mode(survey: Survey, points: np.ndarray) -> bool:
    """Climb from the heaviest draws, and search on from wherever that leads."""
    before = np.logaddexp.reduce(survey.modes.log_mass)
    survey.visit(points)
    survey.search()
    return np.logaddexp.reduce(survey.modes.log_mass) > before + policy.RESTART_GAIN


def _refit(mixture: NormalMixture, trial: _Trial, new: tuple) -> NormalMixture:
    """A step of EM, in which a component with few effective draws changes little.

    The masses, means and roots of some ``new`` components are added.
    """
    dim, weights = mixture.mean.shape[1], trial.parts.T * trial.weights
    mean, root, mass = mixture.mean.copy(), mixture.root.copy(), weights.sum(axis=1)
    # The first component stays as wide as the prior.
    for at in np.flatnonzero(mass > 1e-12)[int(mass[0] > 1e-12) :]:
        rows = np.flatnonzero(weights[at] > 1e-4 * weights[at].max())
        noise = (trial.points[rows] - mean[at]) @ mixture.inverse_root[at]
        # Far draws count for less, or a heavy tail would blow the component up.
        own = weights[at, rows] * np.minimum((2 * dim + 12) / np.sum(noise**2, axis=1), 1)
        own /= own.sum()
        trust = 1 / (1 + (3 * dim + 5) * np.sum(own**2))
        centred = noise - (shift := own @ noise)
        covariance = trust * (centred.T * own) @ centred + (1 - trust) * np.eye(dim)
        mean[at] += trust * shift @ root[at]
        root[at] = np.linalg.cholesky(covariance).T @ root[at]
    old = 0.8 * mass + 0.2 * mixture.mass, mean, root
    mass, mean, root = map(np.concatenate, zip(old, new, strict=True))
    return NormalMixture.of(_shares(mass), mass, mean, root)


def _patch(mixture: NormalMixture, trial: _Trial, *probes: np.ndarray) -> NormalMixture:
    """Add components, one by one, at the draws and probes that stand for most uncovered mass."""
    top, dim = np.argsort(-trial.weights)[:_NUM_CANDIDATES], mixture.mean.shape[1]
    own = trial.points[top], trial.heights[top], trial.weights[top]
    points, heights, shares = map(np.concatenate, zip(own, probes, strict=True))
    log_mixture, parts, _ = mixture.evaluate(points)
    means, roots = [], []
    for _ in range(policy.NUM_PATCHES):
        is_bare = heights - trial.log_ml - log_mixture > math.log(policy.MAX_WEIGHT)
        if not is_bare.any():
            break
        at = np.argmax(shares * is_bare)
        parent = 1 + parts[at, 1:].argmax()
        noise = (points[at] - mixture.mean[parent]) @ mixture.inverse_root[parent]
        # Outside its parent the patch covers a tail, and inside it something narrow.
        covariance = np.eye(dim) / 4 ** min(2 / dim, 1)
        if (square := noise @ noise) > dim + 2 * math.sqrt(2 * dim) + 2:
            covariance = np.eye(dim) + np.outer(noise, noise) * min(1 / 6, 1e10 / square)
        means.append(points[at])
        roots.append(np.linalg.cholesky(covariance).T @ mixture.root[parent])
        patch = NormalMixture.of(np.ones(1), np.ones(1), means[-1][None], roots[-1][None])
        log_mixture = np.logaddexp(
            log_mixture, patch.log_density(points) + math.log(policy.PATCH_SHARE)
        )
        shares[at] = 0
    if not means:
        return mixture
    share = np.full(len(means), policy.PATCH_SHARE)
    new: Any = share, share / 10, means, roots
    return NormalMixture.of(*map(np.concatenate, zip(mixture[:4], new, strict=True)))


def _weigh_modes(survey: Survey, tried: NormalMixture, trial: _Trial) -> np.ndarray:
    """The log share of the mass that lies nearest to each mode, with joined modes as one."""
    modes, count = survey.modes, survey.num_heavy
    heavy, rows = modes.take(slice(count)), trial.weights > 0
    shares = np.exp(heavy.log_share)
    own = NormalMixture.of(shares, shares, heavy.mean, heavy.root)
    parts = own.evaluate(trial.points[rows])[1]
    # Chance gave some components more draws than their share.
    weights = trial.weights * (trial.parts @ (tried.share / (trial.parts.mean(axis=0) + 1e-300)))
    shared = (parts.T * weights[rows] / weights.sum()) @ parts
    mass = shared.sum(axis=1)
    # Ends of climbs on one ridge share most of their draws with their neighbours.
    is_joined = shared > policy.JOINED_OVERLAP * np.maximum.outer(mass, mass)
    labels = connected_components(is_joined, directed=False)[1]
    totals = np.zeros(count)
    totals[np.unique(labels, return_index=True)[1]] = np.bincount(labels, mass) + 1e-300
    return np.append(np.log(totals), modes.log_share[count:])
