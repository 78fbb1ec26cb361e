"""Find a model's group effects from its density alone, however the model is written.

They are standard normal coordinates that fall into levels, no two of which meet in the likelihood.
Every weight comes from the model's own density, so the structure only guides the draws.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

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
_NONE = np.zeros(0, int)

Sets = Sequence[np.ndarray] | np.ndarray
"""Sets of coordinates, or single ones."""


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
    is_shrinking
        Whether it is the unknown scale of some `lone` coefficients.
    num_idle
        The parameters that did not reach the likelihood at all, as those that a null fixes do not.
    """

    factors: tuple[np.ndarray, ...]
    coefficients: np.ndarray
    others: np.ndarray
    is_direct: np.ndarray
    is_scale: np.ndarray
    is_shrinking: np.ndarray
    num_idle: int

    @property
    def effects(self) -> np.ndarray:
        return np.concatenate([*map(np.ravel, self.factors), self.coefficients])

    @property
    def lone(self) -> np.ndarray:
        """The coefficients that are factors of one level, since their scale is unknown."""
        return np.array([own.item() for own in self.factors if own.size == 1], int)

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


def prior_and_joint(programs: Programs, cell: Cells, points: np.ndarray) -> tuple[Any, Any]:
    """One cell's log prior and log joint at (n, dim) points."""
    found = inspect_at(programs, cell.take(np.zeros(len(points), int)), points, np.zeros(()))
    return found.log_prior, found.log_joint


class _Probe:
    """One cell's density at a point from its prior, and with some coordinates moved from there."""

    def __init__(self, programs: Programs, cell: Cells) -> None:
        self._programs, self._cell, self._rng = programs, cell, np.random.default_rng(0)
        noise = 0.3 * self._rng.standard_normal(cell.density.dim)
        noise = np.stack([noise, 0 * noise, 0 * noise + 1])
        places = place_points(programs, cell, noise, np.array([1, np.inf, np.inf]))[0]
        self._base, self._centre, self._spread = *places[:2], np.abs(places[2] - places[1])
        self._step = 0.3 * self._rng.random(cell.density.dim)

    def _heights(self, moved: Sets, zeroed: np.ndarray = _NONE, shut: np.ndarray = _NONE) -> Any:
        """The log prior and the log joint before any move, and after each."""
        points = np.tile(self._base, (1 + len(moved), 1))
        points[:, zeroed], points[:, shut] = 0, -_BOUNDED
        for point, own in zip(points[1:], moved, strict=True):
            point[own] += self._step[own]
        return prior_and_joint(self._programs, self._cell, points)

    def matter(
        self, moved: Sets, zeroed: np.ndarray = _NONE, shut: np.ndarray = _NONE
    ) -> np.ndarray:
        """Whether each set reaches the likelihood, when some effects or ``shut`` scales are 0."""
        log_prior, log_joint = self._heights(moved, zeroed, shut)
        changes = np.abs(log_joint - log_prior - (log_joint - log_prior)[0])[1:]
        return ~(changes <= _ROUNDING * abs(log_joint[0]) + 1e-10)

    def has_conflict(self, coefficients: np.ndarray, effects: np.ndarray) -> bool:
        """Whether, without group effects, the data favour a coefficient far out in its prior."""
        distances = np.outer([-1, 1], policy.CONFLICT_SCAN).ravel()
        for at in coefficients:
            points = np.tile(self._centre, (len(distances), 1))
            points[:, effects] = 0
            points[:, at] += self._spread[at] * distances
            log_prior, log_joint = prior_and_joint(self._programs, self._cell, points)
            with np.errstate(invalid="ignore"):
                best = np.nan_to_num(log_joint - log_prior, nan=-np.inf).argmax()
            if abs(distances[best]) > policy.CONFLICT_DISTANCE:
                return True
        return False

    def are_standard_normal(self, sets: Sets) -> np.ndarray:
        priors, squares = self._heights(sets)[0], self._base**2 - (self._base + self._step) ** 2
        expected = [np.sum(squares[own]) / 2 for own in sets]
        return np.isclose(priors[1:] - priors[0], expected, rtol=1e-9, atol=1e-7)

    def are_alike(self, first: np.ndarray, second: np.ndarray) -> bool:
        """Whether some levels of one term leave the other levels of another alone."""
        is_chosen = self._rng.permutation(len(first)) % 2 == 0
        own = first[is_chosen], second[~is_chosen]
        found = self._heights([*own, np.concatenate(own)])[1]
        return bool(abs(found @ [1, -1, -1, 1]) <= _ROUNDING * abs(found[0]) + 1e-10)


def _group_terms(probe: _Probe, sites: list[np.ndarray]) -> list[np.ndarray]:
    """The (term, level) coordinates of each grouping factor, or none if there are too many."""
    factors = list[list[np.ndarray]]()
    for site, is_standard in zip(sites, probe.are_standard_normal(sites), strict=True):
        terms = np.moveaxis(site, np.argmax(site.shape), -1).reshape(-1, max(site.shape))
        for term in terms if is_standard and len(terms) <= policy.MAX_TERMS else ():
            like = (x for x in factors if len(x[0]) == len(term) and probe.are_alike(x[0], term))
            if (factor := next(like, None)) is not None:
                factor.append(term)
            elif probe.are_alike(term, term):
                factors.append([term])
            if len(factors) > policy.MAX_FACTORS:
                return []
    return [np.array(own) for own in factors if len(own) <= min(len(own[0]), policy.MAX_TERMS)]


def find_structure(programs: Programs, cell: Cells) -> Structure | None:
    """One cell's structure, unless it is too far from that of a mixed model."""
    density = cell.density
    sites = [
        np.arange(block.start, block.stop).reshape(block.shape)
        for block in density.blocks
        if block.stop - block.start > 2 and math.isinf(block.safe_range[1])
    ]
    if not sites or density.dim - sum(site.size for site in sites) > policy.MAX_OTHERS:
        return None
    probe = _Probe(programs, cell)
    if not (factors := _group_terms(probe, sites)):
        return None
    terms = [term for factor in factors for term in factor]
    effects = np.concatenate(terms)
    rest = np.setdiff1d(np.arange(density.dim), effects)
    if not 0 < len(rest) <= min(policy.MAX_OTHERS, density.dim / 2):
        return None
    sizes = [block.stop - block.start for block in density.blocks]
    reach = np.repeat([block.safe_range[1] for block in density.blocks], sizes)
    is_live, is_live_term = np.split(probe.matter([*rest, *terms]), [len(rest)])
    direct = rest[probe.matter(rest, effects)]
    coefficients = direct[np.isinf(reach[direct])]
    # A coefficient that multiplies group effects makes a funnel, whose neck no draw would reach.
    if np.any(is_live_term & ~probe.matter(terms, coefficients)):
        return None

    # A coefficient with an unknown scale, as in a horseshoe, is a factor of one level.
    scales = direct[np.isfinite(reach[direct]) & (reach[direct] > _BOUNDED)]
    if len(scales := scales[~probe.matter(scales, np.append(effects, coefficients))]):
        lone = coefficients[~probe.matter(coefficients, effects, scales)]
        if len(lone) > policy.MAX_TERMS or not probe.are_standard_normal(lone).all():
            return None
        factors += list(lone.reshape(-1, 1, 1))
        effects, coefficients = np.append(effects, lone), np.setdiff1d(coefficients, lone)
        direct = rest[probe.matter(rest, effects)]
    others = np.setdiff1d(rest, np.append(effects, coefficients))
    by_size = tuple(sorted(factors, key=np.size, reverse=True))
    kinds = (
        np.isin(others, direct),
        reach[others] > _BOUNDED,
        np.isin(others, np.setdiff1d(scales, direct)),
    )
    found = Structure(by_size, coefficients, others, *kinds, int(np.sum(~is_live)))
    if density.dim <= policy.SMALL_DIM:
        # Other estimators are quicker, but can miss a mode that only the marginal posterior has.
        is_plain = found.is_direct.sum() <= 1 and found.is_scale[found.is_direct].all()
        if not (is_plain and probe.has_conflict(np.append(coefficients, found.lone), effects)):
            return None
    return found if len(found.others) and found.work <= policy.MAX_DRAW_WORK else None
