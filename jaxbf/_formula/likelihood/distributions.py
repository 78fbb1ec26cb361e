"""The distributions of responses and thresholds that NumPyro lacks, or has less accurately."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.nn import softplus
from jax.scipy.special import gammaln
from numpyro.distributions import constraints
from numpyro.distributions.util import validate_sample

# From here two terms of Stirling's series are exact, and a difference of gammaln loses 1e-12.
_STIRLING_FROM = 1e3
# Below this, four terms of the normal tail's asymptotic series are exact to 1e-9.
FAR_TAIL = -25.0


class ShiftedLogNormal(dist.Distribution):
    support = dist.constraints.positive
    pytree_data_fields = ("base_dist", "shift")

    def __init__(self, loc: Any, scale: Any, shift: Any) -> None:
        self.base_dist, self.shift = dist.LogNormal(loc, scale), shift
        super().__init__(batch_shape=self.base_dist.batch_shape)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return self.shift + self.base_dist.sample(key, sample_shape)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return self.base_dist.log_prob(value - self.shift)


def log_rising_ratio(start: Any, steps: Any) -> Any:
    """``log(gamma(start + steps) / gamma(start) / start**steps)``, which nears 0 as start grows."""
    is_small = start < _STIRLING_FROM
    # Neither branch may overflow where it is unused, or the gradient would be NaN.
    small, large = jnp.where(is_small, start, 1.0), jnp.where(is_small, 1.0, start)

    def correction(x: Any) -> Any:
        return (1 - (1 / x) ** 2 / 30) / (12 * x)

    series = (large + steps - 0.5) * jnp.log1p(steps / large) - steps
    return jnp.where(
        is_small,
        gammaln(small + steps) - gammaln(small) - steps * jnp.log(small),
        series + correction(large + steps) - correction(large),
    )


class NegativeBinomial(dist.NegativeBinomialLogits):
    """NumPyro's, with a density that stays accurate as it nears the Poisson."""

    @validate_sample
    def log_prob(self, value: Any) -> Any:
        shape = self.total_count
        return (
            log_rising_ratio(shape, value)
            - gammaln(value + 1.0)
            + value * (jnp.log(shape) - softplus(-self.logits))
            - shape * softplus(self.logits)
        )


class StudentT(dist.StudentT):
    """NumPyro's, with a density that stays accurate as it nears the normal."""

    @validate_sample
    def log_prob(self, value: Any) -> Any:
        squares = ((value - self.loc) / self.scale) ** 2
        constant = log_rising_ratio(self.df / 2, 0.5) - math.log(math.tau) / 2
        return constant - jnp.log(self.scale) - (self.df + 1) / 2 * jnp.log1p(squares / self.df)


def _log_gamma(x: Any) -> Any:
    """Stirling's series, eight steps further up. With its slope, it is far quicker than XLA's."""
    shifted, ends = x + 8, x * (x + 7)
    square = 1 / shifted**2
    series = 1 / 12 - square * (1 / 360 - square * (1 / 1260 - square * (1 / 1680 - square / 1188)))
    leading = (shifted - 0.5) * jnp.log(shifted) - shifted + math.log(math.tau) / 2
    return leading + series / shifted - jnp.log(ends * (ends + 6) * (ends + 10) * (ends + 12))


class Beta(dist.Beta):
    """NumPyro's, with a quicker density."""

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        a, b = self.concentration1, self.concentration0
        constant = _log_gamma(a + b) - _log_gamma(a) - _log_gamma(b)
        return constant + (a - 1) * jnp.log(value) + (b - 1) * jnp.log1p(-value)


def log_far_tail(z: Any) -> Any:
    """The log normal probability below ``z``, plus ``z**2 / 2``, for ``z`` below `FAR_TAIL`."""
    series = 1 - (1 - (3 - 15 / z**2) / z**2) / z**2
    return jnp.log(-series / z) - math.log(math.tau) / 2


class ExGaussian(dist.Distribution):
    """A normal plus an exponential of the mean ``beta``. As in brms, ``loc`` is the sum's mean."""

    support = constraints.real
    pytree_data_fields = ("loc", "sigma", "beta")

    def __init__(self, loc: Any, sigma: Any, beta: Any) -> None:
        self.loc, self.sigma, self.beta = loc, sigma, beta
        shape = jnp.broadcast_shapes(*map(jnp.shape, (loc, sigma, beta)))
        super().__init__(batch_shape=shape, validate_args=False)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        keys, shape = jax.random.split(key), (*sample_shape, *self.batch_shape)
        delay = self.beta * (jax.random.exponential(keys[0], shape) - 1)
        return self.loc + self.sigma * jax.random.normal(keys[1], shape) + delay

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        z, ratio = (value - self.loc + self.beta) / self.sigma, self.sigma / self.beta
        is_far = z - ratio < FAR_TAIL
        near, far = jnp.where(is_far, 0, z - ratio), jnp.where(is_far, z - ratio, FAR_TAIL)
        direct = ratio * (ratio / 2 - z) + jnp.log(jax.lax.erfc(-near / math.sqrt(2)) / 2)
        # There the two terms would cancel, as they do when the delay is short beside sigma.
        limit = log_far_tail(far) - z**2 / 2
        return jnp.where(is_far, limit, direct) - jnp.log(self.beta)


class Sorted(dist.Distribution):
    """The order statistics of so many independent values."""

    support = constraints.ordered_vector
    pytree_data_fields = ("base_dist",)

    def __init__(self, base_dist: Any, count: int) -> None:
        self.base_dist = base_dist
        super().__init__(event_shape=(count,), validate_args=False)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return jnp.sort(self.base_dist.sample(key, (*sample_shape, *self.event_shape)))

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return self.base_dist.log_prob(value).sum(axis=-1) + math.lgamma(self.event_shape[0] + 1)
