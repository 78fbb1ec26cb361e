"""Draw group effects given the other parameters, from a quadratic fit to the log likelihood.

That makes a linear mixed model. Its largest factor is eliminated level by level, and the others
by a Schur complement. Effects are measured here as they act at a *reference* value of the variance
parameters, so that any other value only multiplies each level's effects by a small matrix.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from jaxbf._estimators.hierarchy.structure import Structure

_MAX_LOG_ODDS = 3
# A skewed density is wider than its curvature says, by a quarter of the squared skew or more.
_STRETCH, _MAX_SQUARED_SKEW = 0.25, 2.0
# If the Schur complement keeps more, single precision forms it well enough, and twice as fast.
_SINGLE_PRECISION_KEPT = 3e-4


class Quadratic(NamedTuple):
    """The fit. Arrays over effects are in the order of `Structure.effects`.

    Attributes
    ----------
    own, cross, rest : (term, term, level), (level, term, m), (m, m)
        The curvature: in the first factor's levels, between those and all m others, and in those.
    pull : (effect,)
        The gradient where the effects are 0.
    skew : (term, term, term, level)
        The third derivatives in the first factor's levels, unless they are negligible.
    kept
        The least share of a curvature that the Schur complement keeps, the rest having cancelled.
    """

    own: np.ndarray
    cross: np.ndarray
    rest: np.ndarray
    pull: np.ndarray
    skew: np.ndarray | None
    kept: float


def draw_effects(
    structure: Structure,
    fit: Quadratic,
    scale: np.ndarray,
    pull: np.ndarray,
    maps: Sequence[np.ndarray],
    noise: np.ndarray,
    coins: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """(n, 2 * pair, effect) draws, in mirrored halves, and their log densities.

    Parameters
    ----------
    scale, pull : (n,), (n, effect)
        At each value of the other parameters, the root of the factor by which the whole quadratic
        has grown, as with a residual scale; and `Quadratic.pull` without that factor.
    maps
        For each factor, the (n, term, term) matrices that take its effects to the reference's.
    noise, coins : (n, pair, effect), (n, pair, level)
        Standard normal and standard logistic numbers. Without the second the draws are normal, and
        their mirror images exact, which gradients need.
    """
    count, (terms, levels) = len(noise), structure.factors[0].shape
    size, pull = terms * levels, scale[:, None] * pull
    maps = [own * scale[:, None, None] for own in [*maps, np.ones((1, 1, 1))]]
    pairs = np.einsum("nak,nbl->klnab", maps[0], maps[0]).reshape(-1, terms**2)
    precision = (pairs @ fit.own.reshape(-1, levels)).reshape(terms, terms, count, levels)
    inverse = _inverse_root(precision + np.eye(terms)[..., None, None])
    log_volume = np.log(np.einsum("kknl->knl", inverse)).sum(axis=(0, 2))
    # (n, level, term, term): from a level's gradient to its mean, in units of its own noise.
    loadings = (inverse.transpose(2, 3, 0, 1).reshape(count, -1, terms) @ maps[0].mT).reshape(
        count, levels, terms, terms
    )
    gradients = pull[:, None, :size].reshape(count, 1, terms, levels)
    noise = np.hstack([noise, -noise])
    others = noise[..., size:]
    if len(fit.rest):
        others, acting, more = _draw_others(structure, fit, maps, loadings, pull, others)
        moved = acting.reshape(-1, len(fit.rest)) @ fit.cross.reshape(size, -1).T
        gradients = gradients - moved.reshape(count, -1, levels, terms).mT
        log_volume += more
    own = noise[..., :size].reshape(count, -1, terms, levels)
    log_density = -np.sum(noise**2 + math.log(math.tau), axis=-1) / 2 - log_volume[:, None]
    if fit.skew is not None and coins is not None:
        own, log_ratio = _skewed(
            fit.skew, loadings / np.cbrt(scale)[:, None, None, None], own, coins
        )
        log_density += log_ratio
    own = own + np.einsum("nlka,npal->npkl", loadings, gradients)
    first = np.einsum("kanl,npkl->npal", inverse, own)
    return np.concatenate([first.reshape(count, -1, size), others], axis=-1), log_density


def _inverse_root(precision: np.ndarray) -> np.ndarray:
    """The inverses of the Cholesky factors of (term, term, ...) matrices, which are overwritten."""
    inverse = np.zeros_like(precision)
    for at in range(len(precision)):
        inverse[at, at] = 1
        scale = precision[at, at] ** -0.5
        row = precision[at, at + 1 :] * scale
        inverse[at, : at + 1] *= scale
        inverse[at + 1 :, : at + 1] -= row[:, None] * inverse[at, : at + 1]
        precision[at + 1 :, at + 1 :] -= row[:, None] * row
    return inverse


def _skewed(
    skew: np.ndarray, loadings: np.ndarray, noise: np.ndarray, coins: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Mirrored (n, draw, term, level) noise that follows the cubic, and its change in log density.

    Each level is stretched along its skew, and leans to the likelier of its two mirror images
    (Azzalini & Capitanio 2003).
    """
    loadings, noise = np.ascontiguousarray(loadings.transpose(2, 3, 0, 1)), np.split(noise, 2, 1)[0]
    covariances = np.einsum("kanl,kbnl->abnl", loadings, loadings)
    lean = np.einsum("kanl,anl->nkl", loadings, np.einsum("abcl,bcnl->anl", skew, covariances))
    lean = lean[:, None]
    size = np.sum(lean**2, axis=2, keepdims=True)
    gain = _STRETCH / (1 + size / _MAX_SQUARED_SKEW)
    noise = noise + gain * lean * np.sum(lean * noise, axis=2, keepdims=True)
    offsets = np.einsum("kanl,npkl->anpl", loadings, noise)
    cubes = np.sum(
        offsets * np.einsum("abcl,bcnpl->anpl", skew, offsets[:, None] * offsets), axis=0
    )
    # The mean already allows for the linear part of the cubic.
    odds = np.clip(cubes / 3 - np.sum(lean * noise, axis=2), -_MAX_LOG_ODDS, _MAX_LOG_ODDS)
    odds, noise = np.hstack([odds, -odds]), np.hstack([noise, -noise])
    signs = np.where(odds > np.tile(coins, (1, 2, 1)), 1.0, -1.0)
    log_ratios = np.log(2 / (1 + np.exp(-odds * signs))) - np.log1p(gain * size)[:, :, 0]
    return noise * signs[:, :, None], log_ratios.sum(axis=-1)


def _draw_others(
    structure: Structure,
    fit: Quadratic,
    maps: Sequence[np.ndarray],
    loadings: np.ndarray,
    pull: np.ndarray,
    noise: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The other (n, draw, m) effects, those as they act, and the log volume of the draw."""
    (count, _, width), (terms, levels) = noise.shape, structure.factors[0].shape
    shapes = [*(factor.shape for factor in structure.factors[1:]), (1, len(structure.coefficients))]

    def apply(matrices: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
        """A matrix for each factor, which acts on all its levels, times (n, m, k) arrays."""
        result, start = np.empty(rows.shape, rows.dtype), 0
        for own, (height, length) in zip(matrices, shapes, strict=True):
            part, start = slice(start, start + height * length), start + height * length
            shape = len(rows), height, length * rows.shape[2]
            np.matmul(own, rows[:, part].reshape(shape), out=result[:, part].reshape(shape))
        return result

    first = pull[:, : terms * levels].reshape(count, terms, levels)
    means = np.einsum("nlka,nlk->nla", loadings, np.einsum("nlka,nal->nlk", loadings, first))
    left = pull[:, terms * levels :] - means.reshape(count, -1) @ fit.cross.reshape(-1, width)
    left = apply([own.mT for own in maps[1:]], left[..., None])
    kind: Any = np.float32 if fit.kept > _SINGLE_PRECISION_KEPT else np.float64
    cross, rest, loadings = (np.asarray(x, kind) for x in (fit.cross, fit.rest, loadings))
    transposed = [np.asarray(own.mT, kind) for own in maps[1:]]
    draws, diagonals = np.empty(noise.mT.shape), np.empty((count, width))
    prior = np.diag(structure.is_grouped[-width:])
    # Where the matrices are large, one draw at a time stays in the cache.
    for part in np.array_split(np.arange(count), min(count, 1 + count * cross.size // 2**17)):
        shrunk = (loadings[part] @ cross).reshape(len(part), -1, width)
        own = [x[part] for x in transposed]
        precision = apply(own, apply(own, rest - shrunk.mT @ shrunk).mT).astype(float) + prior
        for at, root in zip(part, np.linalg.cholesky(precision), strict=True):
            scores = lapack.dtrtrs(root.T, left[at], trans=1)[0] + noise[at].T
            draws[at], diagonals[at] = lapack.dtrtrs(root.T, scores)[0], root.diagonal()
    return draws.mT, apply(maps[1:], draws).mT, -np.log(diagonals).sum(axis=1)
