"""One cell's proposal: a copula for the few other parameters, and the effects given those."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from jaxbf import core
from jaxbf._estimators import policy
from jaxbf._estimators.hierarchy.copula import Copula, balanced_noise, whitened
from jaxbf._estimators.hierarchy.effects import Quadratic, draw_effects
from jaxbf._estimators.hierarchy.structure import Structure
from jaxbf._estimators.job import Job
from jaxbf._model import Cells

# Steps of finite differences, in standard deviations: for curvatures, and for their changes.
_NEAR, _FAR = 1e-4, 0.5
# In units of the prior's precision. It keeps the curvature invertible where data say nothing.
_RIDGE = 1e-4
# For the squared error of the quadratic's gradient at 0, in standard deviations.
_EXACT_GAP = 1e-4
# The least share of a curvature that the Schur complement must keep, for single precision to do.
_MIN_KEPT = 3e-4


class Target:
    """A cell's density, split by its structure. Coefficients are offsets from those of ``start``."""

    def __init__(self, job: Job, cell: Cells, structure: Structure, start: np.ndarray) -> None:
        self.job, self.structure, self._block = job, structure, job.programs.host_block(cell)
        self._effects, self._is_grouped = structure.effects, structure.is_grouped
        self._order = np.argsort(np.concatenate([structure.others, self._effects]))
        self.start, self.origin = start, start[self._effects] * ~self._is_grouped

    def join(self, others: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """Positions, from (..., other) and (..., effect) values that broadcast."""
        shape = np.broadcast_shapes(others.shape[:-1], effects.shape[:-1])
        parts = [np.broadcast_to(x, (*shape, x.shape[-1])) for x in (others, effects + self.origin)]
        return np.concatenate(parts, axis=-1).take(self._order, axis=-1)

    def _run(self, others: np.ndarray, effects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        block, points = self._block, self.join(others, effects)
        rows = (points.reshape(1, -1, points.shape[-1]),)
        heights, gradients = block.run(self.job.programs.gradients(block), rows)
        return heights[0].reshape(points.shape[:-1]), gradients[0].reshape(points.shape)

    def slopes(self, others: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """The gradient of the log joint in the effects, without the groups' normal prior."""
        gradients = self._run(others, effects)[1]
        return gradients.take(self._effects, axis=-1) + effects * self._is_grouped

    def gradients(self, others: np.ndarray, effects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log joint, and its gradient in the other parameters."""
        heights, gradients = self._run(others, effects)
        return heights, gradients.take(self.structure.others, axis=-1)


class Conditional(NamedTuple):
    """The effects given the other parameters.

    Attributes
    ----------
    inverses
        For each factor, the pseudo-inverse of its gradient at the reference and no effects.
    is_exact
        Whether the gradient is linear in the first factor's effects, as it is for normal data.
    """

    target: Target
    reference: np.ndarray
    inverses: list[np.ndarray]
    fit: Quadratic
    is_exact: bool

    def maps(self, others: np.ndarray) -> list[np.ndarray]:
        """See `draw_effects`. By the chain rule, they act on that gradient too."""
        target = self.target
        points = np.where(target.structure.is_direct, self.reference, others)
        found = target.structure.split(target.slopes(points, np.zeros(self.fit.pull.shape[1])))
        return [(own @ inverse).mT for own, inverse in zip(found, self.inverses, strict=True)]

    def noise(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """For `draw_effects`. Models with the same groups get the same, whatever else they have."""
        structure = self.target.structure
        coins = rng.logistic(size=(count, structure.factors[0].shape[1]))
        parts = [
            rng.standard_normal((count, x.size))
            for x in (*structure.factors, structure.coefficients)
        ]
        return np.hstack(parts), coins

    def draw(self, others: np.ndarray, *noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`draw_effects` at (n, other) values, on all cores."""
        target, maps = self.target, self.maps(others)
        numbers = self.fit.rest.size + self.fit.own.size + self.fit.pull.shape[1]
        step = min(max(2**19 // numbers, 1), max(len(others) // 2, 16))

        @np.errstate(all="ignore")
        def piece(start: int) -> tuple[np.ndarray, np.ndarray]:
            rows = slice(start, start + step)
            inputs = (
                others[rows] - self.reference,
                [x[rows] for x in maps],
                *(x[rows] for x in noise),
            )
            for fit in (self.fit, self.fit._replace(kind=np.float64)):
                with contextlib.suppress(np.linalg.LinAlgError):
                    return draw_effects(target.structure, fit, *inputs)
            return np.stack([noise[0][rows]] * 2, axis=1), np.full((len(inputs[0]), 2), np.nan)

        pieces = target.job.engine.each(piece, range(0, len(others), step))
        effects, log_density = map(np.concatenate, zip(*pieces, strict=True))
        return effects, log_density

    def marginal(self, rng: np.random.Generator, others: np.ndarray) -> tuple[Any, Any]:
        """Roughly, the log joint with the effects integrated out, and its gradient."""
        noise, coins = self.noise(rng, len(others))
        # With exact mean squares, the noise all but drops out of the gradient.
        for part in self.target.structure.split(noise):
            part[:] = whitened(part)
        effects, log_density = self.draw(others, noise, coins)
        heights, gradients = self.target.gradients(others[:, None], effects)
        return np.mean(heights - log_density, axis=1), gradients.mean(axis=1)

    def typical_draws(self, rng: np.random.Generator, others: np.ndarray) -> np.ndarray:
        """(n, effect) draws at one value of the other parameters, pair after pair."""
        rows = np.tile(others, (policy.MEAN_GRADIENT_PAIRS, 1))
        return self.draw(rows, *self.noise(rng, len(rows)))[0].reshape(2 * len(rows), -1)

    def refitted(self, rng: np.random.Generator, centre: np.ndarray, count: int) -> "Conditional":
        """At a new reference, over so many mirrored pairs of its own draws there."""
        draws = self.typical_draws(rng, centre)
        count = 1 if self.is_exact else 2 * count
        return fit_conditional(self.target, centre, draws, count, draws.std(axis=0))


def fit_conditional(
    target: Target, reference: np.ndarray, draws: np.ndarray, count: int, spread: np.ndarray
) -> Conditional:
    """The quadratic with the mean gradient of (n, effect) draws, and the first few's curvature."""
    structure, size = target.structure, draws.shape[1]
    (terms, levels), first = structure.factors[0].shape, structure.factors[0].size
    at_draws, bases, mean = target.slopes(reference, draws), draws[:count], draws.mean(axis=0)
    # The levels of the first factor do not meet, so one step serves them all.
    steps = np.zeros((terms + size - first, size))
    steps[np.append(np.arange(first) // levels, np.arange(terms, len(steps))), np.arange(size)] = (
        spread
    )
    changes = sum(
        slopes - target.slopes(reference, base + _NEAR * steps)
        for base, slopes in zip(bases, at_draws, strict=False)
    ) / (_NEAR * len(bases))
    own = changes[:terms, :first].reshape(terms, terms, levels) / spread[:first].reshape(
        terms, 1, -1
    )
    columns = changes[terms:] / spread[first:, None]
    cross = columns[:, :first].reshape(-1, terms, levels).T.copy()
    own, rest, kind = _made_positive(own, cross, columns[:, first:], structure.is_grouped[first:])

    head = np.einsum("abl,bl->al", own, mean[:first].reshape(terms, levels))
    product = np.append(head, rest @ mean[first:]) + mean[first:] @ columns * (
        np.arange(size) < first
    )
    product[first:] += columns[:, :first] @ mean[:first]
    gradient = at_draws.mean(axis=0)
    links, growth = _links(target, reference, bases, steps[0])
    pull = np.vstack([gradient + product, links - np.outer(growth, gradient)])
    at_zero = target.slopes(reference, np.zeros(size))
    gap = (at_zero - pull[0] + _RIDGE * mean)[:first] * spread[:first]
    is_exact = bool(np.sum(gap**2) < _EXACT_GAP and mean.any())
    skew = None
    if len(draws) > 1 and not is_exact:
        skew = _third_derivatives(target, reference, mean, steps[:terms])
    inverses = [np.linalg.pinv(x, rcond=1e-11) for x in structure.split(at_zero)]
    fit = Quadratic(own, cross, rest, pull, growth, skew, kind)
    return Conditional(target, reference, inverses, fit, is_exact)


def _made_positive(
    own: np.ndarray, cross: np.ndarray, rest: np.ndarray, is_grouped: np.ndarray
) -> tuple[np.ndarray, np.ndarray, type]:
    """The diagonal parts of a curvature, raised where they must be for all of it to be positive.

    Also returns `Quadratic.kind`.
    """
    values, vectors = np.linalg.eigh((own.T + own.T.mT) / 2)
    values, turned = np.abs(values) + _RIDGE, vectors.mT @ cross
    most, usual = (
        (turned / np.sqrt(x)[..., None]).reshape(x.size, len(rest)) for x in (values, values + 1)
    )
    sizes = np.sqrt(np.abs(np.diag(rest)) + is_grouped)
    units, explained = np.outer(sizes, sizes), most.T @ most
    left, axes = np.linalg.eigh(((rest + rest.T) / 2 - explained) / units)
    rest = explained + (axes * np.maximum(left, 0)) @ axes.T * units
    kept = np.linalg.eigvalsh((rest - usual.T @ usual + np.diag(is_grouped)) / units)
    own = (vectors * values[:, None]) @ vectors.mT
    return own.T.copy(), rest, np.float32 if np.all(kept > _MIN_KEPT) else np.float64


def _links(
    target: Target, reference: np.ndarray, bases: np.ndarray, step: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How the gradient, and the log of the curvature along a step, move with other parameters."""
    links, growth = np.zeros((len(reference), len(step))), np.zeros(len(reference))
    if (is_direct := target.structure.is_direct).any():
        moved = reference + _NEAR * np.vstack([np.eye(len(reference))[is_direct], 0 * reference])
        found = target.slopes(moved[:, None, None], bases[:, None] + np.outer([-_FAR, _FAR], step))
        links[is_direct] = np.mean(found[:-1] - found[-1], axis=(1, 2)) / _NEAR
        curvatures = np.abs(np.sum(found[:, :, 0] - found[:, :, 1], axis=1) @ step) + 1e-300
        growth[is_direct] = np.log(curvatures[:-1] / curvatures[-1]) / _NEAR
    return links, growth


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


class Proposal(NamedTuple):
    """Of all the parameters."""

    copula: Copula
    conditional: Conditional

    def draw(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """(count, 2, dim) positions, whose effects are mirrored, and their log densities."""
        target, (first, second, third) = self.conditional.target, rng.spawn(3)
        dim, (noise, coins) = len(self.copula.centre), self.conditional.noise(first, count)
        is_coefficient = ~target.structure.is_grouped
        few = np.hstack([second.standard_normal((dim, count)).T, noise[:, is_coefficient]])
        cover = core.defensive_cover(few.shape[1])
        few = cover.draw(few, third.random(count))[::2]
        others, log_others = self.copula.place(few[:, :dim])
        noise[:, is_coefficient] = few[:, dim:]
        effects, log_effects = self.conditional.draw(others, noise, coins)
        log_density = log_effects + (log_others + cover.log_ratio(few))[:, None]
        return target.join(others[:, None], effects), log_density


def fit_proposal(
    target: Target, typical: np.ndarray, seed: int, drafts: list[Proposal]
) -> Proposal | None:
    """A proposal, unless its steps do not settle.

    Parameters
    ----------
    typical : (dim,)
        The prior's centre.
    drafts
        The proposals of like cells, a round before their last. If the first does not suit this
        cell, its own is added. The last round's noise is the same for all, and so cancels too.
    """
    with np.errstate(all="ignore"):
        for draft in drafts[:1]:
            with contextlib.suppress(np.linalg.LinAlgError):
                proposal, size = _finish(_adapted(draft, target, seed), seed)
                DEBUG and print("  warm", size)
                if size < policy.SETTLED_STEP:
                    return proposal
        with contextlib.suppress(np.linalg.LinAlgError):
            if draft := _draft(target, typical, np.random.default_rng([seed, 1])):
                drafts.append(draft)
                return _finish(draft, seed)[0]
    return None


def _draft(target: Target, typical: np.ndarray, rng: np.random.Generator) -> Proposal | None:
    structure, start = target.structure, target.start
    # The top of the joint density says little about variances: they run off to either end.
    centre = np.where(structure.is_direct, start[structure.others], typical[structure.others])
    spread = np.where(structure.is_grouped, 0.1, np.abs(start[structure.effects]) / 100 + 1e-5)
    conditional = _at_mode(target, centre, spread)
    spread, dim = np.where(structure.is_direct, *policy.FIRST_SPREADS), len(centre)
    for _ in range(policy.MAX_MARGINAL_CLIMBS):
        last, centre = centre, _climb_marginal(conditional, centre, spread, rng)
        conditional = conditional.refitted(rng, centre, 1)
        if np.abs(centre - last).max() < policy.NEAR_SHIFT:
            break
    copula = Copula(centre, spread, np.zeros((2, dim)), np.eye(dim))
    for _ in range(policy.MAX_FITTING_ROUNDS):
        copula, size = _improve(copula, conditional, rng, policy.fitting_draws(dim))
        if size < policy.SETTLED_STEP:
            return Proposal(copula, conditional)
        if size > policy.LARGE_STEP:
            conditional = conditional.refitted(rng, copula.centre, 1)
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
    conditional = draft.conditional.refitted(rng, copula.centre, policy.CURVATURE_PAIRS)
    copula, size = _improve(copula, conditional, rng, 2 * policy.fitting_draws(len(copula.centre)))
    return Proposal(copula, conditional), size


def _improve(
    copula: Copula, conditional: Conditional, rng: np.random.Generator, count: int
) -> tuple[Copula, float]:
    noise = balanced_noise(rng, count, len(copula.centre))
    points, log_density = copula.place(noise)
    heights, gradients = conditional.marginal(rng, points)
    conditional.target.job.report()
    DEBUG and print(
        f"  round {count} var {np.var(heights - log_density):.2f}", conditional.is_exact
    )
    return copula.improved(noise, heights - log_density, gradients, policy.MAX_SHIFT)


DEBUG = False


def _at_mode(target: Target, others: np.ndarray, spread: np.ndarray) -> Conditional:
    """The quadratic at the effects' mode, which damped Newton steps reach from 0."""
    effects, fractions = 0 * spread, np.append(0.5 ** np.arange(7), 0)[:, None]
    for _ in range(policy.MAX_NEWTON_STEPS):
        conditional = fit_conditional(target, others, effects[None], 1, spread)
        goal = conditional.draw(others[None], 0 * effects[None], np.zeros((1, 1)))[0][0, 0]
        tried = effects + fractions * (goal - effects)
        heights = np.nan_to_num(target.gradients(others, tried)[0], nan=-np.inf)
        effects = tried[heights.argmax()]
        if heights.max() - heights[-1] < len(effects) * policy.NEWTON_GAIN:
            break
    return conditional


def _climb_marginal(
    conditional: Conditional, point: np.ndarray, steps: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Towards the marginal posterior's mode, by Rprop's signed steps, which need no scale."""
    signs = 0
    for _ in range(policy.MARGINAL_CLIMB_STEPS):
        last, signs = signs, np.sign(np.nan_to_num(conditional.marginal(rng, point[None])[1][0]))
        steps = np.minimum(steps * np.where(last * signs < 0, 0.5, 1.2), policy.MAX_SHIFT)
        point = point + steps * signs
    return point
