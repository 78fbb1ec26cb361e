"""The posterior ordinate at a point null, from conditional densities (Chen 1994)."""

import math

from scipy.special import chdtri

from jaxbf.core._bridge import Proposal
from jaxbf.core._namespace import Array, namespace

_COVERAGE = 0.99


def conditional_weights(
    proposal: Proposal, draws: Array, tested: Array, at: Array
) -> tuple[Array, Array, Array]:
    """Slide each draw to the null, along the line on which the other coordinates follow it.

    For any normalised density ``w`` along that line, the posterior mean of
    ``w * null(slid) / full(draw)`` is the null's marginal likelihood over the full model's. The
    line is a regression line of ``proposal``, and ``w`` its conditional, cut to the central 99%
    so that the ratio stays bounded where the posterior's tails are the lighter.

    Parameters
    ----------
    draws : (n, dim)
    tested : (count, dim)
        A row of the identity for each tested coordinate.
    at : (count,)
        Where to slide them to. A poor choice costs only precision.

    Returns
    -------
    log_weights : (n,)
    slid : (n, dim)
    mirrored : (n, dim)
        The draws reflected along their lines, to probe where ``w`` has mass.
    """
    (transport, normal), count, xp = proposal, len(tested), namespace(draws, tested)
    straight, others = transport.straighten(draws), 1 - xp.sum(tested, axis=0)
    null = transport.straighten(draws * others + at @ tested)
    # Scale parameters that move the null about, in straightened coordinates, stay where they are.
    coefficients = xp.concatenate([transport.squeeze, transport.drift])
    links = coefficients.reshape(3, len(transport.scales), -1) @ tested.T
    given = xp.concatenate(
        [tested, transport.scales * others * xp.any(links != 0, axis=(0, 2))[:, None]]
    )
    loadings = normal.rotate(given * normal.scale, 1)
    joint = xp.linalg.inv(loadings @ loadings.T + xp.diag(1 - xp.sum(given, axis=1)))[:count]
    precision, lines = joint[:, :count], joint @ normal.colour(loadings)
    offsets = (straight - normal.mean) @ xp.linalg.solve(precision, joint @ given).T
    distance = xp.sum((offsets @ precision) * offsets, axis=1)
    constant = (xp.linalg.slogdet(precision)[1] - count * math.log(math.tau)) / 2
    inside = distance < chdtri(count, 1 - _COVERAGE)
    log_weights = xp.where(inside, constant - distance / 2 - math.log(_COVERAGE), -xp.inf)
    slid, log_jacobian = transport.restore(straight + (null - straight) @ tested.T @ lines, others)
    mirrored = transport.restore(straight - 2 * (offsets * inside[:, None]) @ lines)[0]
    return log_weights + log_jacobian - transport.restore(straight)[1], slid, mirrored
