"""One cell's proposal: a copula for the few other parameters, and the effects given those."""

import contextlib
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxbf import core
from jaxbf._estimators import policy
from jaxbf._estimators.hierarchy.copula import Copula, whitened
from jaxbf._estimators.hierarchy.effects import Quadratic, draw_effects
from jaxbf._estimators.hierarchy.structure import Structure, prior_and_joint
from jaxbf._estimators.job import Job
from jaxbf._model import Cells

# A curvature, or a share of one, that rounding could account for.
_FLAT = 1e-8


class Target:
    """A cell's density, split by its structure. Coefficients are offsets from ``start``."""

    def __init__(self, job: Job, cell: Cells, structure: Structure, start: np.ndarray) -> None:
        self.job, self.structure, self._block = job, structure, job.programs.host_block(cell)
        self._effects, self._is_grouped = structure.effects, structure.is_grouped
        self._order = np.argsort(np.concatenate([structure.others, self._effects]))
        self.start, self.origin = start, start[self._effects] * ~self._is_grouped

    def join(self, others: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """Positions, from (..., other) and (..., effect) values that broadcast."""
        return self.order(others, effects + self.origin)

    def order(self, others: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """Any such values, in the order of a position."""
        shape = np.broadcast_shapes(others.shape[:-1], effects.shape[:-1])
        parts = [np.broadcast_to(x, (*shape, x.shape[-1])) for x in (others, effects)]
        return np.concatenate(parts, axis=-1).take(self._order, axis=-1)

    def evaluate(self, others: np.ndarray, effects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log joint and its whole gradient."""
        block, points = self._block, self.join(others, effects)
        rows = (points.reshape(1, -1, points.shape[-1]),)
        heights, gradients = block.run(self.job.programs.gradients(block), rows)
        return heights[0].reshape(points.shape[:-1]), gradients[0].reshape(points.shape)

    def split_heights(self, others: np.ndarray, effects: np.ndarray) -> tuple[Any, Any]:
        """The log prior and the log joint, at (n, effect) values."""
        return prior_and_joint(self.job.programs, self._block.cells, self.join(others, effects))

    def slopes(self, others: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """The gradient of the log joint in the effects, without the groups' normal prior."""
        gradients = self.evaluate(others, effects)[1]
        return gradients.take(self._effects, axis=-1) + effects * self._is_grouped

    def gradients(self, others: np.ndarray, effects: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log joint, and its gradient in the other parameters."""
        heights, gradients = self.evaluate(others, effects)
        return heights, gradients.take(self.structure.others, axis=-1)


class Gauge(NamedTuple):
    """One fixed draw's (effect,) noise, and the coefficients' gradient there at the reference.

    Under a non-linear link, wider group effects call for other coefficients, which a quadratic
    cannot show. So this draw is repeated at each value of the other parameters, and the change in
    its gradient gives a Newton step for the coefficients.
    """

    noise: np.ndarray
    gradient: np.ndarray


class Chord(NamedTuple):
    """Two (2, effect) points on either side of the mean, and their gradients at the reference.

    The likelihood's own parameters can act on the effects in any way: as a residual scale, a shape
    or a coefficient with a bound. So both gradients are computed again at each value of those.
    """

    points: np.ndarray
    gradients: np.ndarray

    def compare(self, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From (n, 2, effect) gradients: the growth in curvature, and the change in the pull."""
        step = self.points[1] - self.points[0]
        new, old = (np.abs(own @ step @ [1, -1]) for own in (gradients, self.gradients))
        floor = _FLAT * step @ step
        growth = np.clip(np.nan_to_num((new + floor) / (old + floor), nan=1), _FLAT, 1 / _FLAT)
        change = gradients.mean(axis=1) / growth[:, None] - self.gradients.mean(axis=0)
        return growth, np.nan_to_num(change, posinf=0, neginf=0)


class Conditional(NamedTuple):
    """The effects given the other parameters.

    Attributes
    ----------
    inverses
        For each factor, the pseudo-inverse of its gradient at the reference and no effects.
    is_exact
        Whether the gradient is linear in the first factor's effects, as it is for normal data.
    chord
        If the likelihood has parameters of its own, what shows how those change the quadratic.
    gauge
        Unless it is exact, what keeps the coefficients in place as the variances change.
    """

    target: Target
    reference: np.ndarray
    inverses: list[np.ndarray]
    fit: Quadratic
    is_exact: bool
    chord: Chord | None
    gauge: Gauge | None = None

    def maps(self, others: np.ndarray) -> list[np.ndarray]:
        """See `draw_effects`. By the chain rule, they act on that gradient too."""
        target = self.target
        points = np.where(target.structure.is_direct, self.reference, others)
        found = target.structure.split(target.slopes(points, np.zeros(len(self.fit.pull))))
        return [(own @ inverse).mT for own, inverse in zip(found, self.inverses, strict=True)]

    @np.errstate(all="ignore")
    def _response(self, others: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The scale and the pull of `draw_effects`."""
        if self.chord is None:
            return np.ones(len(others)), np.tile(self.fit.pull, (len(others), 1))
        points = np.where(self.target.structure.is_direct, others, self.reference)
        growth, change = self.chord.compare(self.target.slopes(points[:, None], self.chord.points))
        return np.sqrt(growth), self.fit.pull + change

    def noise(self, rng: np.random.Generator, *shape: int) -> tuple[np.ndarray, np.ndarray]:
        """For `draw_effects`. Models with the same groups get the same, whatever else they have."""
        structure = self.target.structure
        coins = rng.logistic(size=(*shape, structure.factors[0].shape[1]))
        sizes = [own.size for own in (*structure.factors, structure.coefficients)]
        return np.concatenate([rng.standard_normal((*shape, n)) for n in sizes], axis=-1), coins

    def gauged(self, rng: np.random.Generator) -> "Conditional":
        """With a `Gauge`, if it needs one."""
        if self.is_exact or self.target.structure.is_grouped.all():
            return self
        others, noise = self.reference[None], self._balanced_noise(rng, 1)
        gradient = self._pull(others, self.draw(others, noise)[0])
        return self._replace(gauge=Gauge(noise[0, 0], gradient[0]))

    def draw(
        self, others: np.ndarray, noise: np.ndarray, coins: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """`draw_effects` at (n, other) values, with the coefficients moved as the gauge says."""
        if self.gauge is None:
            return self._draw(others, noise, coins)
        noise = np.insert(noise, 0, self.gauge.noise, axis=1)
        coins = None if coins is None else np.insert(coins, 0, -np.inf, axis=1)
        effects, log_density = self._draw(others, noise, coins)
        is_gauge = np.arange(effects.shape[1]) % noise.shape[1] == 0
        change = np.nan_to_num(self._pull(others, effects[:, is_gauge]) - self.gauge.gradient)
        own = slice(-change.shape[1], None)
        effects[..., own] += (change @ np.linalg.pinv(self.fit.rest[own, own]))[:, None]
        return effects[:, ~is_gauge], log_density[:, ~is_gauge]

    def _draw(self, others: np.ndarray, noise: np.ndarray, coins: Any) -> tuple[Any, Any]:
        target, given = self.target, (*self._response(others), self.maps(others), noise, coins)
        numbers = self.fit.rest.size + self.fit.own.size + 8 * noise[0].size
        step = min(max(2**19 // numbers, 1), max(len(others) // 2, 16))

        @np.errstate(all="ignore")
        def piece(start: int) -> tuple[np.ndarray, np.ndarray]:
            rows = slice(start, start + step)
            own = jax.tree.map(lambda x: x[rows], given)
            for fit in (self.fit, self.fit._replace(kept=0)):
                with contextlib.suppress(np.linalg.LinAlgError):
                    return draw_effects(target.structure, fit, *own)
            blank = np.tile(noise[rows], (1, 2, 1))
            return blank, blank[..., 0] * np.nan

        pieces = target.job.engine.each(piece, range(0, len(others), step))
        effects, log_density = map(np.concatenate, zip(*pieces, strict=True))
        return effects, log_density

    def _pull(self, others: np.ndarray, effects: np.ndarray) -> np.ndarray:
        slopes = self.target.slopes(others[:, None], effects).mean(axis=1)
        return slopes[:, ~self.target.structure.is_grouped]

    def _balanced_noise(self, rng: np.random.Generator, count: int) -> np.ndarray:
        noise, _ = self.noise(rng, count, 1)
        # With exact mean squares, the noise all but drops out of a gradient.
        for part in self.target.structure.split(noise):
            part[:] = whitened(part)
        return noise

    def marginal(self, rng: np.random.Generator, others: np.ndarray) -> tuple[Any, Any]:
        """Roughly, the log joint with the effects integrated out, and its gradient."""
        structure, is_confounded = self.target.structure, self.fit.kept < policy.CONFOUNDED_SHARE
        is_confounded |= min(own.shape[1] for own in structure.factors) < policy.FEW_LEVELS
        signs = structure.signs[: None if is_confounded or len(others) == 1 else 1]
        effects, log_density = self.draw(others, self._balanced_noise(rng, len(others)) * signs)
        heights, gradients = self.target.gradients(others[:, None], effects)
        return np.mean(heights - log_density, axis=1), gradients.mean(axis=1)

    def typical_draws(self, rng: np.random.Generator, others: np.ndarray) -> tuple[Any, Any]:
        """(n, effect) draws at these other parameters, pair after pair, and the effects' spread.

        The coefficients stay at their mean, where a heavy-tailed prior still curves the right way.
        """
        noise = self.noise(rng, 1, policy.MEAN_GRADIENT_PAIRS)[0]
        draws = self.draw(
            others[None], np.hstack([noise * self.target.structure.is_grouped, noise])
        )
        still, moving = draws[0][0].reshape(2, 2, len(noise[0]), -1).swapaxes(0, 1)
        return np.vstack(still.swapaxes(0, 1)), moving.std(axis=(0, 1))


class Proposal(NamedTuple):
    """The proposal for all the parameters.

    Attributes
    ----------
    covers
        The mixtures that the noise is drawn from: the copula's, and that of any coefficients.
    misfit
        From `measure_misfit`.
    place
        The (dim,) mode and the spreads around it, which are infinite for the group effects.
    """

    copula: Copula
    conditional: Conditional
    covers: tuple[Any, ...] = ()
    misfit: float = 0.0
    place: Any = None

    def distance(self, points: np.ndarray) -> np.ndarray:
        """The negative log density at (..., dim) points of a Student-t around the mode."""
        centre, units = self.place
        return (
            np.sum(2.5 * np.log1p(((points - centre) / units) ** 2 / 4), axis=-1)
            + np.log(units[units < np.inf]).sum()
        )

    def draw(self, rng: np.random.Generator, *shape: int) -> tuple[np.ndarray, np.ndarray]:
        """For a shape (n, pair): (n, 2 * pair, dim) positions, and their log densities."""
        target, streams, dim = self.conditional.target, rng.spawn(4), len(self.copula.centre)
        noise, coins = self.conditional.noise(streams[0], *shape)
        normal = streams[1].standard_normal((shape[0], dim))
        own, log_ratio = _widened(self.covers[0], normal, streams[2])
        others, log_others = self.copula.place(own)
        log_density, is_own = (log_others + log_ratio)[:, None], ~target.structure.is_grouped
        if is_own.any():
            noise[..., is_own], log_ratio = _widened(self.covers[1], noise[..., is_own], streams[3])
            log_density = log_density + np.tile(log_ratio, 2)
        effects, log_effects = self.conditional.draw(others, noise, coins)
        return target.join(others[:, None], effects), log_density + log_effects


def _widened(cover: core.Cover, normal: np.ndarray, rng: np.random.Generator) -> tuple[Any, Any]:
    """(..., dim) noise as draws of a mixture, and their `Cover.log_ratio`."""
    # Each part has its own random numbers, so that a further part changes few of the draws.
    waits = rng.exponential(size=(len(cover.share), *normal.shape[:-1]))
    part = np.argmin(np.moveaxis(waits, 0, -1) / cover.share, axis=-1)
    noise = cover.mean[part] + cover.scale[part] * normal
    return noise, cover.log_ratio(noise)
