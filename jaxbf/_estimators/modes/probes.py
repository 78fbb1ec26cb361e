"""Look past the edges of a mixture, for mass that its draws would not come upon."""

import math

import numpy as np

from jaxbf._estimators import policy
from jaxbf._estimators.modes.landscape import Landscape
from jaxbf._estimators.modes.starts import exactly
from jaxbf.core._mixtures import NormalMixture

_DISTANCES = np.outer([-1, 1], 2.0 ** np.arange(2, 18)).ravel()
_NUM_PROBED, _NUM_AXES = 16, 3
# In standard deviations: out of a component, and from one new component on a ridge to the next.
_FIRST_STEP, _STEP = 3.0, 2.0


def probe_axes(landscape: Landscape, mixture: NormalMixture, log_ml: float) -> tuple:
    """Points far along straight lines, with their log densities and their shares of the mass."""
    dim, (rows, widths, principal) = landscape.dim, _outline(mixture)
    # A heavy tail follows a coordinate, and a ridge an axis of the covariance.
    axes = np.concatenate([widths[:, None] * np.eye(dim), principal], axis=1)
    points = mixture.mean[rows, None, None] + axes[:, :, None] * _DISTANCES[:, None]
    heights = landscape.heights(points)
    log_volumes = mixture.log_volume[rows] + (dim - 1) / 2 * math.log(math.tau)
    log_shares = heights - log_ml + log_volumes[:, None, None] + np.log(np.abs(_DISTANCES))
    matters = log_shares > _least_log_share(landscape)
    points, heights, log_shares = points[matters], heights[matters], log_shares[matters]
    is_unseen = heights - log_ml - mixture.log_density(points) > math.log(policy.UNSEEN_WEIGHT)
    return points[is_unseen], heights[is_unseen], np.exp(np.minimum(log_shares[is_unseen], 0))


def follow_ridges(landscape: Landscape, mixture: NormalMixture, log_ml: float) -> tuple:
    """The masses, means and roots of new components, along any ridges that curve out of a mixture.

    A straight line soon falls off such a ridge. So each step is followed by a climb back on to it,
    with one coordinate held fixed, as for a profile likelihood. Also returns the masses of those
    that no draw would have reached.
    """
    dim, (rows, widths, principal) = landscape.dim, _outline(mixture)
    steps = _FIRST_STEP * np.concatenate([principal, -principal], axis=1)
    points, widths = (np.repeat(x, steps.shape[1], axis=0) for x in (mixture.mean[rows], widths))
    steps, found = steps.reshape(-1, dim), [x[:0] for x in mixture[1:4]]
    # The tail of a thin ridge takes many components, each of which holds little.
    least = _least_log_share(landscape) - math.log(policy.RIDGE_TAIL_COMPONENTS)
    unseen: list[float] = []
    while len(points) and len(found[0]) < policy.MAX_RIDGE_COMPONENTS:
        is_free = np.arange(dim) != np.abs(steps / widths).argmax(axis=1)[:, None]
        starts = exactly(points + steps, widths * is_free)
        ends, heights, _ = landscape.climb(starts, policy.RIDGE_STEPS)
        log_weights = heights - log_ml - mixture.log_density(ends)
        bare = np.flatnonzero(log_weights > math.log(policy.RIDGE_WEIGHT))
        if not len(bare := bare[np.argsort(-heights[bare])][:_NUM_PROBED]):
            break
        local, kept = landscape.approximate(ends[bare], heights[bare]), list[int]()
        for at in np.flatnonzero(local.log_mass - log_ml > least):
            # Several steps may have come to the same place.
            noise = (np.vstack([found[1], local.mean[kept]]) - local.mean[at]) @ np.linalg.inv(
                local.root[at]
            )
            kept += [int(at)] * bool(np.all(np.sum(noise**2, axis=1) > 1))
        local, moves = local.take(kept), (ends - points)[bare[kept]]
        new = np.exp(np.minimum(local.log_mass - log_ml, 0)), local.mean, local.root
        unseen.extend(new[0][log_weights[bare[kept]] > math.log(policy.UNSEEN_WEIGHT)])
        found = list(map(np.concatenate, zip(found, new, strict=True)))
        # The next step goes along whichever axis is most like the last, in the ridge's own units.
        axes = local.root / local.width[:, None]
        lengths = np.einsum("nkd,nd->nk", axes, moves / local.width)
        best = np.arange(len(kept)), np.abs(lengths).argmax(axis=1)
        steps = _STEP * np.sign(lengths[best])[:, None] * local.root[best]
        points, widths = local.position, local.width
    return tuple(found), np.array(unseen)


def _least_log_share(landscape: Landscape) -> float:
    return math.log(max(policy.max_unseen_share(landscape.job.precision) / 4, 1e-6))


def _outline(mixture: NormalMixture) -> tuple[np.ndarray, ...]:
    """The heaviest, lightest and newest components, their widths, and their longest axes."""
    order, count = np.argsort(-mixture.mass), _NUM_PROBED // 3
    rows = np.unique([*order[:count], *order[-count:], *np.arange(len(order))[-count:]])
    widths = 1 / np.linalg.norm(mixture.inverse_root[rows], axis=2)
    _, lengths, directions = np.linalg.svd(mixture.root[rows] / widths[:, None])
    return rows, widths, (lengths[..., None] * directions * widths[:, None])[:, :_NUM_AXES]
