"""Response distributions, and brms's default priors for them."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.nn import softplus
from jax.scipy.special import gammaln, log_ndtr
from numpyro.distributions.util import validate_sample
from scipy import special

from jaxbf._errors import ModelError, suggest
from jaxbf._formula.hints import OTHER_FAMILIES
from jaxbf._formula.priors import Parameter

# From here two terms of Stirling's series are exact, and a difference of gammaln loses 1e-12.
_STIRLING_FROM = 1e3
# Past this shape or nu a density equals its limit to rounding, and its gradient would underflow.
_LIMITING = 1e30


class Merging(NamedTuple):
    """The log likelihood of rows that share a predictor, in two parts.

    Attributes
    ----------
    of_sums
        From the predictor, the rows' total, their number or trials, and the other parameters.
    of_rows
        The sum of the rest: from the rows, their trials and the other parameters.
    """

    of_sums: Callable[..., Any]
    of_rows: Callable[..., Any]


class Family(NamedTuple):
    """A response distribution.

    Attributes
    ----------
    links
        The links that it takes, the default first.
    support
        In words, and as a test of the response and the trials.
    distribution
        From the linear predictor (as a logit, for binary data) and the other parameters.
    merging
        If the predictor meets the response only through sums.
    """

    links: tuple[str, ...]
    support: tuple[str, Callable[[np.ndarray, Any], np.ndarray]]
    extras: tuple[str, ...]
    distribution: Callable[..., Any]
    logs_response: bool = False
    merging: Merging | None = None


class _ShiftedLogNormal(dist.Distribution):
    support = dist.constraints.positive
    pytree_data_fields = ("base_dist", "shift")

    def __init__(self, loc: Any, scale: Any, shift: Any) -> None:
        self.base_dist, self.shift = dist.LogNormal(loc, scale), shift
        super().__init__(batch_shape=self.base_dist.batch_shape)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return self.shift + self.base_dist.sample(key, sample_shape)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return self.base_dist.log_prob(value - self.shift)


def _log_rising_ratio(start: Any, steps: Any) -> Any:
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
            _log_rising_ratio(shape, value)
            - gammaln(value + 1.0)
            + value * (jnp.log(shape) - softplus(-self.logits))
            - shape * softplus(self.logits)
        )


class StudentT(dist.StudentT):
    """NumPyro's, with a density that stays accurate as it nears the normal."""

    @validate_sample
    def log_prob(self, value: Any) -> Any:
        squares = ((value - self.loc) / self.scale) ** 2
        constant = _log_rising_ratio(self.df / 2, 0.5) - math.log(math.tau) / 2
        return constant - jnp.log(self.scale) - (self.df + 1) / 2 * jnp.log1p(squares / self.df)


# These have names, and are no lambdas, so that a model can be pickled.
def _student(eta: Any, sigma: Any, nu: Any) -> StudentT:
    return StudentT(jnp.minimum(nu, _LIMITING), eta, sigma)


def _poisson(eta: Any) -> dist.Poisson:
    return dist.Poisson(jnp.exp(eta))


def _negbinomial(eta: Any, shape: Any) -> NegativeBinomial:
    shape = jnp.minimum(shape, _LIMITING)
    return NegativeBinomial(shape, eta - jnp.log(shape))


def _successes(logit: Any, total: Any, trials: Any) -> Any:
    return _binomial_sums(logit, total, trials)


@jax.custom_jvp
def _binomial_sums(logit: Any, total: Any, trials: Any) -> Any:
    # A plain log is much quicker than log1p, and is off by only the rounding of 1.
    larger = jnp.where(logit > 0, total - trials, total) * logit
    return larger - trials * jnp.log(1 + jnp.exp(-jnp.abs(logit)))


_binomial_sums.defjvps(
    lambda change, _, logit, total, trials: change * (total - trials * jax.nn.sigmoid(logit)),
    None,
    None,
)


def _log_factorial(values: Any) -> Any:
    return (gammaln if isinstance(values, jax.Array) else special.gammaln)(values + 1.0)


def _binomial_rows(y: Any, trials: Any) -> Any:
    # An array, so that other data of this shape do not compile again.
    ways = _log_factorial(trials) - _log_factorial(y) - _log_factorial(trials - y)
    return jnp.sum(ways.sum(keepdims=True))


def _poisson_sums(eta: Any, total: Any, count: Any) -> Any:
    return total * eta - count * jnp.exp(eta)


def _poisson_rows(y: Any, trials: Any) -> Any:
    return -jnp.sum(_log_factorial(y).sum(keepdims=True))


def _negbinomial_sums(eta: Any, total: Any, count: Any, shape: Any) -> Any:
    shape = jnp.minimum(shape, _LIMITING)
    return total * eta - (total + count * shape) * softplus(eta - jnp.log(shape))


def _negbinomial_rows(y: Any, trials: Any, shape: Any) -> Any:
    values, repeats = y, trials
    if isinstance(y, np.ndarray):
        values, repeats = np.unique(y, return_counts=True)
        spare = 0, (1 << len(values).bit_length()) - len(values)
        values, repeats = np.pad(values, spare), np.pad(repeats * 1.0, spare)
    rising = _log_rising_ratio(jnp.minimum(shape, _LIMITING), values)
    return repeats @ rising + _poisson_rows(y, trials)


def _is_finite(y: np.ndarray, trials: Any) -> np.ndarray:
    return np.isfinite(y)


def _is_positive(y: np.ndarray, trials: Any) -> np.ndarray:
    return y > 0


def _is_count(y: np.ndarray, trials: Any) -> np.ndarray:
    return (y >= 0) & (y == np.rint(y)) & (y <= (np.inf if trials is None else trials))


def _is_binary(y: np.ndarray, trials: Any) -> np.ndarray:
    return _is_count(y, 1)


_ANY = "finite", _is_finite
_POSITIVE = "above 0", _is_positive
_COUNT = "a whole number from 0", _is_count
_BINARY = ("logit", "probit")
_SUCCESSES = Merging(_successes, _binomial_rows)
_LEAST_SCALE = 2.5  # Of brms's default priors.
FAMILIES = {
    "gaussian": Family(("identity",), _ANY, ("sigma",), dist.Normal),
    "lognormal": Family(("identity",), _POSITIVE, ("sigma",), dist.LogNormal, True),
    "shifted_lognormal": Family(
        ("identity",), _POSITIVE, ("sigma", "ndt"), _ShiftedLogNormal, True
    ),
    "student": Family(("identity",), _ANY, ("sigma", "nu"), _student),
    "bernoulli": Family(
        _BINARY, ("0 or 1", _is_binary), (), dist.BernoulliLogits, merging=_SUCCESSES
    ),
    "binomial": Family(
        _BINARY,
        ("a whole number from 0 to its trials", _is_count),
        (),
        dist.BinomialLogits,
        merging=_SUCCESSES,
    ),
    "poisson": Family(("log",), _COUNT, (), _poisson, True, Merging(_poisson_sums, _poisson_rows)),
    "negbinomial": Family(
        ("log",),
        _COUNT,
        ("shape",),
        _negbinomial,
        True,
        Merging(_negbinomial_sums, _negbinomial_rows),
    ),
}
_ALIASES: Mapping[str, str] = {
    "normal": "gaussian",
    "negative_binomial": "negbinomial",
    "student_t": "student",
}


def read_family(text: Any, link: str | None) -> tuple[str, str]:
    """The family's name and its link, from text such as ``"bernoulli(link='probit')"``."""
    name, _, rest = str(text).casefold().partition("(")
    name = re.sub(r"[-\s]+", "_", name.strip())
    name = _ALIASES.get(name, name)
    if name in OTHER_FAMILIES:
        raise ModelError(
            f"brms's family {name!r} is not supported. Write the model in NumPyro, and pass it to "
            f"jaxbf.Model. Formulas have the families {', '.join(FAMILIES)}."
        )
    if name not in FAMILIES:
        raise ModelError(f"The family {text!r} is unknown. {suggest(name, FAMILIES)}")
    links = FAMILIES[name].links
    chosen = {choice for choice in (re.sub(r"link\s*=|[\s'\")]", "", rest), link) if choice} or {
        links[0]
    }
    if len(chosen) > 1 or not chosen <= set(links):
        raise ModelError(
            f"The {name} family takes one link of {list(links)}, but is given {sorted(chosen)}."
        )
    return name, chosen.pop()


def to_logit(eta: Any, link: str) -> Any:
    """A probit as the logit of the same probability, accurately in both tails."""
    return log_ndtr(eta) - log_ndtr(-eta) if link == "probit" else eta


def round_as_r(value: float) -> float:
    """To one decimal: the nearer neighbour as floating point measures it, or else the even one."""
    if abs(value) >= 1e14:
        return value
    tenths = math.floor(abs(value) * 10)
    nearest = min(tenths, tenths + 1, key=lambda n: (abs(n / 10 - abs(value)), n % 2))
    return math.copysign(nearest / 10, value) + 0.0


def default_priors(family: Family, y: np.ndarray, offset: np.ndarray) -> dict[str, Parameter]:
    """The intercept, ``sd`` and the family's own parameters, with brms's defaults."""
    location, scale = 0.0, _LEAST_SCALE
    if is_located := family.links != _BINARY:
        linked = np.log(np.where(y == 0, 0.1, y)) if family.logs_response else y
        median = np.median(linked)
        location = round_as_r(float(median)) - float(offset.mean())
        scale = max(scale, round_as_r(1.4826 * float(np.median(np.abs(linked - median)))))
    half_t = f"student_t(3, 0, {scale:.15g})"
    defaults = {
        "Intercept": (f"student_t(3, {location:.15g}, {scale:.15g})", None, None, is_located),
        "sd": (half_t, 0.0, None, scale > _LEAST_SCALE),
        "sigma": (half_t, 0.0, None, scale > _LEAST_SCALE),
        "nu": ("gamma(2, 0.1)", 1.0, None, False),
        "shape": ("inv_gamma(0.4, 0.3)", 0.0, None, False),
        "ndt": (f"uniform(0, {float(y.min())!r})", 0.0, float(y.min()), True),
    }
    return {
        name: Parameter((name,), *defaults[name]) for name in ("Intercept", "sd", *family.extras)
    }
