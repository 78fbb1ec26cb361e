"""Fit a quadratic in the effects to the log likelihood, from differences of its gradient."""

from typing import Any

import numpy as np

from jaxbf._estimators import policy
from jaxbf._estimators.hierarchy.effects import Quadratic
from jaxbf._estimators.hierarchy.proposal import Chord, Conditional, Target

# Steps of finite differences, in standard deviations: for curvatures, and for their changes.
_NEAR, _FAR = 1e-6, 0.5
# As a share of a level's largest curvature. It keeps that invertible where the data say nothing.
_RIDGE = 1e-8
# Beside the prior's curvature, what rounding can put into a difference of gradients.
_NOISE = 1e-8
# For the squared error of the quadratic's gradient at 0, in standard deviations.
_EXACT_GAP = 1e-4


def refitted(
    old: Conditional, rng: np.random.Generator, centre: np.ndarray, count: int
) -> Conditional:
    """The quadratic refitted at a new reference, from so many mirrored pairs of draws there."""
    draws, spread = old.typical_draws(rng, centre)
    return fit_conditional(old.target, centre, draws, 1 if old.is_exact else 2 * count, spread)


def fit_conditional(
    target: Target, reference: np.ndarray, draws: np.ndarray, count: int, spread: np.ndarray
) -> Conditional:
    """The quadratic with the mean gradient of (n, effect) draws, and the first few's curvature."""
    structure, size = target.structure, draws.shape[1]
    (terms, levels), first = structure.factors[0].shape, structure.factors[0].size
    at_draws, bases, mean = target.slopes(reference, draws), draws[:count], draws.mean(axis=0)
    # The levels of the first factor do not meet, so one step serves them all.
    step_of = np.append(np.arange(first) // levels, terms + np.arange(size - first))
    steps = (np.arange(step_of[-1] + 1)[:, None] == step_of) * spread
    changes: Any = sum(
        slopes - target.slopes(reference, base + _NEAR * steps)
        for base, slopes in zip(bases, at_draws, strict=False)
    ) / (_NEAR * len(bases))
    own = changes[:terms, :first].reshape(terms, terms, -1) / spread[:first].reshape(terms, 1, -1)
    between, rest = np.split(changes[terms:] / spread[first:, None], [first], axis=1)
    cross = between.reshape(-1, terms, levels).T.copy()
    own, rest, kept = _made_positive(own, cross, rest, structure.is_grouped[first:])

    head, tail = np.split(mean, [first])
    within = np.einsum("abl,bl->al", own, head.reshape(terms, levels)).ravel()
    product = np.append(within + tail @ between, rest @ tail + between @ head)
    pull = at_draws.mean(axis=0) + product
    at_zero = target.slopes(reference, np.zeros(size))
    gap = (at_zero - pull + _NOISE * mean)[:first] * spread[:first]
    is_exact = bool(np.sum(gap**2) < _EXACT_GAP and mean.any())
    skew = None
    if len(draws) > 1 and not is_exact:
        skew = _third_derivatives(target, reference, mean, steps[:terms])
    inverses = [np.linalg.pinv(x, rcond=1e-11) for x in structure.split(at_zero)]
    fit = Quadratic(own, cross, rest, pull, skew, kept)
    points = mean + np.outer([-_FAR, _FAR], steps[0])
    chord = Chord(points, target.slopes(reference, points)) if structure.is_direct.any() else None
    return Conditional(target, reference, inverses, fit, is_exact, chord)


def _made_positive(
    own: np.ndarray, cross: np.ndarray, rest: np.ndarray, is_grouped: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """The diagonal parts of a curvature, raised where they must be for all of it to be positive.

    Also returns `Quadratic.kept`.
    """
    own = own + _NOISE * np.eye(len(own))[..., None]
    scale = np.sqrt(np.abs(np.einsum("aal->al", own)).mean(axis=1) + 1e-30)[:, None]
    values, vectors = np.linalg.eigh((own.T + own.T.mT) / 2 / scale / scale.T)
    values = np.abs(values) + _RIDGE * (np.abs(values).max(axis=1, keepdims=True) + _RIDGE)
    roots = scale * vectors * np.sqrt(values)[:, None]
    own = roots @ roots.mT
    most, usual = (
        np.linalg.solve(root, cross).reshape(values.size, len(rest))
        for root in (roots, np.linalg.cholesky(own + np.eye(len(scale))))
    )
    sizes = np.sqrt(np.abs(np.diag(rest)) + is_grouped)
    units, explained = np.outer(sizes, sizes), most.T @ most
    left, axes = np.linalg.eigh(((rest + rest.T) / 2 - explained) / units)
    rest = explained + (axes * np.maximum(left, 0)) @ axes.T * units
    kept = np.linalg.eigvalsh((rest - usual.T @ usual + np.diag(is_grouped)) / units)
    return own.T.copy(), rest, kept.min(initial=1)


def _third_derivatives(
    target: Target, reference: np.ndarray, mean: np.ndarray, steps: np.ndarray
) -> np.ndarray | None:
    """`Quadratic.skew`, from a step along each term of the first factor."""
    terms, levels = target.structure.factors[0].shape
    rows, columns = np.triu_indices(terms)
    sums, gaps = steps[rows] + steps[columns], steps[rows] - steps[columns]
    found = target.slopes(reference, mean + _FAR * np.stack([sums, -sums, gaps, -gaps]))
    changes = np.tensordot([1, 1, -1, -1], found[..., : terms * levels], 1) / (2 * _FAR) ** 2
    skew = np.zeros((terms, terms, terms, levels))
    skew[rows, columns] = skew[columns, rows] = changes.reshape(-1, terms, levels)
    spread = steps.sum(axis=0)[: terms * levels].reshape(terms, levels)
    if np.sum((skew * spread) ** 2) / 6 < policy.NEGLIGIBLE_SKEW:
        return None
    return skew / (spread[:, None, None] * spread[:, None])
