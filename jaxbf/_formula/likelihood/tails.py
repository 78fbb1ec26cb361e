"""Each family's log probabilities of a response up to a value, and of one above it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from jaxbf._formula.likelihood.distributions import FAR_TAIL, ExGaussian, log_far_tail

Tails = tuple[Any, Any]
# Past this shape or nu, a tail is within a millionth of its limit, and rounding would grow.
_LIMITING = 1e7
_TINY, _LEAST_SHAPE = 1e-300, 1e-8


def _log(probability: Any) -> Any:
    return jnp.log(jnp.maximum(probability, _TINY))


def log_difference(larger: Any, smaller: Any) -> Any:
    """``log(exp(larger) - exp(smaller))``, but no less than what rounding can tell from 0.

    A truncated density is divided by this, and would otherwise have peaks made of rounding.
    """
    least = 1e-12 * (1 + jnp.abs(larger))
    return larger + jnp.log(-jnp.expm1(jnp.minimum(smaller - larger, -least)))


def log_within(lower: Tails, upper: Tails) -> Any:
    """The log probability between two values, from whichever of their tails is the smaller."""
    is_low = upper[0] < lower[1]
    smaller = jnp.where(is_low, lower[0], upper[1])
    # A tail that has underflowed to its floor would take too much away.
    smaller = jnp.where(jnp.abs(smaller - np.log(_TINY)) < 1e-9, -np.inf, smaller)
    return log_difference(jnp.where(is_low, upper[0], lower[1]), smaller)


def log_between(tails_fn: Callable[[Any], Tails], low: Any, high: Any) -> Any:
    """The log probability of a value above ``low`` and up to ``high``, which may be infinite."""
    xp: Any = np if isinstance(low, np.ndarray) and isinstance(high, np.ndarray) else jnp
    has_low, has_high = low > -np.inf, high < np.inf
    if xp is np and has_high.all() and not has_low.any():
        return tails_fn(high)[0]
    if xp is np and has_low.all() and not has_high.any():
        return tails_fn(low)[1]
    # An open end is evaluated at the other, so that no gradient is NaN.
    other = xp.where(has_low, low, xp.where(has_high, high, 0.5))
    under, over = tails_fn(xp.where(has_low, low, other))
    upto, beyond = tails_fn(xp.where(has_high, high, other))
    under, over = jnp.where(has_low, under, -np.inf), jnp.where(has_low, over, 0)
    upto, beyond = jnp.where(has_high, upto, 0), jnp.where(has_high, beyond, -np.inf)
    return log_within((under, over), (upto, beyond))


@jax.custom_jvp
def _beta_integral(a: Any, b: Any, x: Any) -> Any:
    return special.betainc(a, b, x)


def _slope_in_shape(fn: Callable[[Any], Any], shape: Any) -> Any:
    """JAX has no such derivative. This one only steers the search and the samplers."""
    return (fn(shape * (1 + 1e-5)) - fn(shape * (1 - 1e-5))) / (2e-5 * shape)


_beta_integral.defjvps(
    lambda change, _, a, b, x: change * _slope_in_shape(lambda s: special.betainc(s, b, x), a),
    lambda change, _, a, b, x: change * _slope_in_shape(lambda s: special.betainc(a, s, x), b),
    lambda change, _, a, b, x: (
        change * jnp.exp((a - 1) * _log(x) + (b - 1) * _log(1 - x) - special.betaln(a, b))
    ),
)


def _beta_tails(a: Any, b: Any, x: Any, rest: Any) -> Tails:
    a, b, x, rest = jnp.broadcast_arrays(a, b, x, rest)
    under, over = _log(_beta_integral(a, b, x)), _log(_beta_integral(b, a, rest))
    # A negative binomial whose shape is tiny beside its mean rounds one argument to 1, and the
    # other then still holds the answer.
    return (
        jnp.where(rest < 1e-9, log_difference(0.0, over), under),
        jnp.where(x < 1e-9, log_difference(0.0, under), over),
    )


def normal(value: Any, eta: Any, sigma: Any) -> Tails:
    """From one error function, where JAX's log_ndtr would take several for each tail."""
    distance = jnp.where((z := (value - eta) / sigma) < 0, -z, z)
    outer = jax.lax.erfc(jnp.minimum(distance, -FAR_TAIL) / np.sqrt(2)) / 2
    far = -jnp.maximum(distance, -FAR_TAIL)
    small = jnp.where(distance < -FAR_TAIL, jnp.log(outer), log_far_tail(far) - far**2 / 2)
    return jnp.where(z < 0, small, large := jnp.log1p(-outer)), jnp.where(z < 0, large, small)


def lognormal(value: Any, eta: Any, sigma: Any, shift: Any = 0.0) -> Tails:
    return normal(_log(value - shift), eta, sigma)


def student(value: Any, eta: Any, sigma: Any, nu: Any) -> Tails:
    z, nu = (value - eta) / sigma, jnp.minimum(nu, _LIMITING)
    # Near the centre only the integral between -z and z is accurate, and far out only the rest.
    squares = z**2 + 1e-200
    is_near = squares < 1
    central, rest = (0.5, nu / 2, squares / (nu + squares)), (nu / 2, 0.5, nu / (nu + squares))
    found = _beta_integral(*(jnp.where(is_near, *pair) for pair in zip(central, rest, strict=True)))
    outer = _log(jnp.where(is_near, 1 - found, found) / 2)
    inner = jnp.log1p(-jnp.exp(outer))
    return jnp.where(z < 0, outer, inner), jnp.where(z < 0, inner, outer)


def exgaussian(value: Any, eta: Any, sigma: Any, beta: Any) -> Tails:
    under, over = normal(value, eta - beta, sigma)
    delayed = ExGaussian(eta, sigma, beta).log_prob(value) + jnp.log(beta)
    return log_difference(under, delayed), jnp.logaddexp(over, delayed)


def _at_any_shape(tails_fn: Callable[[Any], Tails], shape: Any) -> Tails:
    """At a tiny shape JAX gives an upper tail of 0, and the true one is in proportion to it."""
    under, over = tails_fn(jnp.maximum(shape, _LEAST_SHAPE))
    over += jnp.minimum(jnp.log(shape / _LEAST_SHAPE), 0)
    return under, jnp.maximum(over, np.log(_TINY))


def _gamma_tails(shape: Any, x: Any) -> Tails:
    shape, x = jnp.broadcast_arrays(shape, jnp.maximum(x, _TINY))
    return _log(special.gammainc(shape, x)), _log(special.gammaincc(shape, x))


def gamma(value: Any, eta: Any, shape: Any) -> Tails:
    return _at_any_shape(lambda own: _gamma_tails(own, value * shape * jnp.exp(-eta)), shape)


def beta(value: Any, eta: Any, phi: Any) -> Tails:
    value = jnp.clip(value, 0, 1)
    return _beta_tails(jax.nn.sigmoid(eta) * phi, jax.nn.sigmoid(-eta) * phi, value, 1 - value)


def _of_counts(value: Any, tails_fn: Callable[[Any], Tails]) -> Tails:
    upto, over = tails_fn(jnp.maximum(jnp.floor(value), 0) + 1)
    return jnp.where(value < 0, -np.inf, upto), jnp.where(value < 0, 0, over)


def poisson(value: Any, eta: Any) -> Tails:
    return _of_counts(value, lambda count: _gamma_tails(count, jnp.exp(eta))[::-1])


def negbinomial(value: Any, eta: Any, shape: Any) -> Tails:
    shape = jnp.minimum(shape, _LIMITING)
    logit = jnp.clip(jnp.log(shape) - eta, -600, 600)
    shares = jax.nn.sigmoid(logit), jax.nn.sigmoid(-logit)
    return _of_counts(
        value, lambda count: _at_any_shape(lambda own: _beta_tails(own, count, *shares), shape)
    )
