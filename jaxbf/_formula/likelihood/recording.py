"""How a response was recorded: with a known error, censored, or truncated."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxbf._formula.likelihood.families import Family
from jaxbf._formula.likelihood.tails import log_between, log_difference

LEFT, RIGHT, INTERVAL = -1, 1, 2


class Censoring(NamedTuple):
    """Each row's own code, and the limits at which other data would be censored there.

    Those are a value up to ``left``, above ``right``, or above ``start`` and up to ``stop``.
    """

    codes: np.ndarray
    left: np.ndarray
    right: np.ndarray
    start: np.ndarray
    stop: np.ndarray

    @classmethod
    def of(cls, y: np.ndarray, codes: np.ndarray, upper: np.ndarray) -> "Censoring":
        """A censored row's value is its limit. A deadline or a floor holds for every row."""

        def limits(code: int) -> np.ndarray:
            own = np.unique(y[codes == code])
            is_common = len(own) == 1 and np.all(code * y <= code * own)
            return np.where(codes == code, y, own[0] if is_common else code * np.inf)

        inside = (np.where(codes == INTERVAL, end, np.inf) for end in (y, upper))
        return cls(codes, limits(LEFT), limits(RIGHT), *inside)

    def in_new_rows(self, count: int) -> "Censoring":
        """With only the limits that all rows have."""
        left, right = np.full(count, self.left.min()), np.full(count, self.right.max())
        is_common = np.all(self.left == left[0]), np.all(self.right == right[0])
        never = np.full(count, np.inf)
        left, right = left if is_common[0] else -never, right if is_common[1] else never
        return Censoring(np.zeros(count), left, right, never, never)


class Recording(NamedTuple):
    """Arrays over the rows. A truncated value lies above ``low``, and up to ``high``."""

    errors: Any = None
    low: Any = None
    high: Any = None
    censoring: Censoring | None = None

    @property
    def is_cut(self) -> bool:
        return self.low is not None or self.censoring is not None


class Recorded(dist.Distribution):
    """A family's distribution, censored or truncated.

    With ``is_own``, the values are the data that the codes came with. Others count as censored
    where they lie at or beyond a limit, which is how they are drawn.
    """

    def __init__(self, family: Family, args: Sequence[Any], how: Recording, is_own: bool) -> None:
        self._family, self._args, self._how, self._is_own = family, args, how, is_own
        self._whole = family.distribution(*args)
        shape = np.shape(how.low if how.censoring is None else how.censoring.codes)
        # A count that is censored above a limit is at least one more.
        self._step = 1.0 * self._whole.support.is_discrete
        super().__init__(batch_shape=shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self._whole.support

    def _log_between(self, low: Any, high: Any, rows: Any = ...) -> Any:
        args = [x[rows] if jnp.ndim(x) else x for x in self._args]
        return log_between(lambda value: self._family.tails(value, *args), low, high)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        found, (_, lowest, highest, limits) = self._whole.log_prob(value), self._how
        if limits is not None:
            xp: Any = np if self._is_own else jnp
            codes = limits.codes if self._is_own else self._codes(limits, value)
            kinds = [codes == LEFT, codes == RIGHT]
            low = xp.select(kinds, [-np.inf, limits.right], limits.start)
            high = xp.select(kinds, [limits.left, np.inf], limits.stop)
            if lowest is not None:
                low, high = xp.maximum(low, lowest), xp.minimum(high, highest)
            rows = np.nonzero(
                codes if self._is_own else np.isfinite(np.array(limits[1:])).any(axis=0)
            )
            if rows[0].size:
                low = xp.where(codes == 0, -np.inf, low)
                terms = self._log_between(low[rows], high[rows], rows)
                found = found.at[rows].set(jnp.where(codes[rows] == 0, found[rows], terms))
        if lowest is None:
            return found
        is_inside = (value > lowest) & (value <= highest)
        if self._step and np.all((lowest == 0) & (highest == np.inf)):
            # The usual case, of counts without their zeros, needs no special function.
            mass = log_difference(0.0, self._whole.log_prob(0))
        else:
            mass = self._log_between(lowest, highest)
        return jnp.where(is_inside, found - mass, -np.inf)

    def _codes(self, limits: Censoring, value: Any) -> Any:
        is_inside = (value >= limits.start + self._step) & (value <= limits.stop)
        kinds = [value <= limits.left, value >= limits.right + self._step, is_inside]
        return jnp.select(kinds, [LEFT, RIGHT, INTERVAL], 0)

    def expand(self, batch_shape: Any) -> "Recorded":
        assert tuple(batch_shape) == self.batch_shape
        return self

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        if self._how.low is None:
            value = self._whole.expand(self.batch_shape).sample(key, sample_shape) * 1.0
        else:
            value = self._truncated(jax.random.uniform(key, (*sample_shape, *self.batch_shape)))
        if (limits := self._how.censoring) is None:
            return value
        codes, reported = self._codes(limits, value), (limits.right, limits.start)
        kinds = [codes == LEFT, codes == RIGHT, codes == INTERVAL]
        return jnp.select(kinds, [limits.left, *(end + self._step for end in reported)], value)

    def _truncated(self, share: Any) -> Any:
        """The value with this share of the truncated distribution above it, by bisection."""
        _, low, high, _ = self._how
        level = self._log_between(low, high) + jnp.log(share)

        def halve(_: Any, ends: tuple[Any, Any]) -> tuple[Any, Any]:
            middle = (ends[0] + ends[1]) / 2
            is_low = self._log_between(jnp.sinh(middle), jnp.asarray(high)) > level
            return jnp.where(is_low, middle, ends[0]), jnp.where(is_low, ends[1], middle)

        ends = tuple(np.arcsinh(np.clip(x, -1e100, 1e100)) + 0 * level for x in (low, high))
        value = jnp.minimum(jnp.sinh(jax.lax.fori_loop(0, 72, halve, ends)[1]), high)
        value = jnp.maximum(jnp.rint(value), low + 1) if self._step else value
        return jnp.where(jnp.isnan(level), jnp.nan, jnp.maximum(value, np.nextafter(low, np.inf)))
