"""Find a model's group effects from its density alone, however the model is written.

They are standard normal coordinates that fall into levels, no two of which meet in the likelihood.
A wrong guess costs only time, since every weight comes from the model's own density.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import hadamard

from jaxbf._checks import inspect_at, place_points
from jaxbf._engine import Programs
from jaxbf._estimators import policy
from jaxbf._model import Cells

# Relative to the log density: what rounding can leave of a difference that should be zero.
_ROUNDING = 1e-12
# A coordinate between two bounds rounds on to them before it gets this far.
_BOUNDED = 100


class Structure(NamedTuple):
    """Coordinates of the position.

    Attributes
    ----------
    factors
        For each grouping factor, the largest first, those of its (term, level) effects.
    coefficients
        Those of the unbounded parameters that reach the likelihood when the effects are 0. They are
        drawn with the effects, and here count among them.
    others
        Those of all else: variance parameters, and the likelihood's own.
    is_direct, is_scale
        For each of the others, whether it is of the second kind, and whether it has no upper bound.
    num_idle
        The parameters that did not reach the likelihood at all, as those that a null fixes do not.
    """

    factors: tuple[np.ndarray, ...]
    coefficients: np.ndarray
    others: np.ndarray
    is_direct: np.ndarray
    is_scale: np.ndarray
    num_idle: int

    @property
    def effects(self) -> np.ndarray:
        return np.concatenate([*map(np.ravel, self.factors), self.coefficients])

    @property
    def is_grouped(self) -> np.ndarray:
        """For each of the `effects`, whether it is a group's, and not a coefficient."""
        return np.arange(len(self.effects)) < sum(map(np.size, self.factors))

    @property
    def work(self) -> int:
        """The multiplications in drawing the effects once."""
        first = self.factors[0].size
        rest = len(self.effects) - first
        return (first + rest // 3) * rest**2 // 2

    @property
    def signs(self) -> np.ndarray:
        """(pair, effect) signs for noise, over which the products of two factors' noise cancel."""
        sizes = [own.size for own in (*self.factors, self.coefficients)]
        patterns = hadamard(1 << (len(sizes) - 1).bit_length())[:, : len(sizes)]
        return np.repeat(patterns, sizes, axis=1)

    def split(self, effects: np.ndarray) -> list[np.ndarray]:
        """The (..., term, level) values of each factor, among those of the `effects`."""
        pieces = np.split(effects, np.cumsum([factor.size for factor in self.factors]), axis=-1)
        pairs = zip(pieces, self.factors, strict=False)
        return [own.reshape(*own.shape[:-1], *factor.shape) for own, factor in pairs]


def find_structure(programs: Programs, cell: Cells) -> Structure | None:
    """One cell's structure, unless it has too many parameters that are not group effects."""
    density, rng = cell.density, np.random.default_rng(0)
    sites = [
        np.arange(block.start, block.stop).reshape(block.shape)
        for block in density.blocks
        if block.stop - block.start > 2 and math.isinf(block.safe_range[1])
    ]
    if not sites or density.dim - sum(site.size for site in sites) > policy.MAX_OTHERS:
        return None
    noise = 0.3 * rng.standard_normal((1, density.dim))
    base = place_points(programs, cell, noise, np.ones(1))[0][0]
    step = 0.3 * rng.random(density.dim)

    def heights(*moved: np.ndarray) -> np.ndarray:
        """The log prior and the log joint at the base, and with each set of coordinates moved."""
        points = np.tile(base, (1 + len(moved), 1))
        for point, own in zip(points[1:], moved, strict=True):
            point[own] += step[own]
        found = inspect_at(programs, cell.take(np.zeros(len(points), int)), points, np.zeros(()))
        return np.stack([found.log_prior, found.log_joint])

    def are_alike(first: np.ndarray, second: np.ndarray) -> bool:
        """Whether some levels of one term leave the other levels of another alone."""
        is_chosen = rng.permutation(len(first)) % 2 == 0
        own = first[is_chosen], second[~is_chosen]
        found = heights(*own, np.concatenate(own))[1]
        return bool(abs(found @ [1, -1, -1, 1]) <= _ROUNDING * abs(found[0]) + 1e-10)

    priors, factors = heights(*sites)[0], list[list[np.ndarray]]()
    for site, change in zip(sites, priors[1:] - priors[0], strict=True):
        expected = np.sum(base[site] ** 2 - (base + step)[site] ** 2) / 2
        terms = np.moveaxis(site, np.argmax(site.shape), -1).reshape(-1, max(site.shape))
        if not math.isclose(change, expected, abs_tol=1e-7) or len(terms) > policy.MAX_TERMS:
            continue
        for term in terms:
            like = (own for own in factors if len(own[0]) == len(term) and are_alike(own[0], term))
            if (factor := next(like, None)) is not None:
                factor.append(term)
            elif are_alike(term, term):
                factors.append([term])
            if len(factors) > policy.MAX_FACTORS:
                return None
    kept = [np.array(own) for own in factors if len(own) <= min(len(own[0]), policy.MAX_TERMS)]
    if not kept:
        return None
    effects = np.concatenate([factor.ravel() for factor in kept])
    rest = np.setdiff1d(np.arange(density.dim), effects)
    if not 0 < len(rest) <= min(policy.MAX_OTHERS, density.dim / 2):
        return None

    def reach_likelihood() -> np.ndarray:
        log_prior, log_joint = heights(*rest)
        changes = np.abs(log_joint - log_prior - (log_joint - log_prior)[0])[1:]
        return ~(changes <= _ROUNDING * abs(log_joint[0]) + 1e-10)

    num_idle = int(np.sum(~reach_likelihood()))
    base[effects] = 0
    is_direct = reach_likelihood()
    sizes = [block.stop - block.start for block in density.blocks]
    reach = np.repeat([block.safe_range[1] for block in density.blocks], sizes)[rest]
    is_other = np.isfinite(reach) | ~is_direct
    by_size = tuple(sorted(kept, key=np.size, reverse=True))
    kinds = is_direct[is_other], reach[is_other] > _BOUNDED
    found = Structure(by_size, rest[~is_other], rest[is_other], *kinds, num_idle)
    return found if len(found.others) and found.work <= policy.MAX_DRAW_WORK else None
