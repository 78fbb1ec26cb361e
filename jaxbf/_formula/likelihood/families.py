"""Response distributions, and brms's default priors for them."""

import functools
import itertools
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
from scipy import special

from jaxbf._errors import ModelError, suggest
from jaxbf._formula.hints import OTHER_FAMILIES
from jaxbf._formula.likelihood import tails
from jaxbf._formula.likelihood.distributions import (
    Beta,
    ExGaussian,
    NegativeBinomial,
    ShiftedLogNormal,
    StudentT,
    log_rising_ratio,
)
from jaxbf._formula.priors import Parameter

# Past this shape or nu a density equals its limit to rounding, and its gradient would underflow.
_LIMITING = 1e30


class Merging(NamedTuple):
    """The log likelihood of rows that share a predictor, in two parts.

    Attributes
    ----------
    of_sums
        From the predictor, the sums of the rows' ``statistics``, and the other parameters.
    of_rows
        The sum of the rest: from the rows, their trials and the other parameters.
    statistics
        From the rows, their trials and the number of categories. By default, the first two.
    """

    of_sums: Callable[..., Any]
    of_rows: Callable[..., Any]
    statistics: Callable[..., list] | None = None


class Family(NamedTuple):
    """A response distribution.

    Attributes
    ----------
    links
        The links that it takes, the default first.
    support
        In words, and as a test of the response and the trials.
    distribution
        From the linear predictor and the other parameters. Where the link is a logit or a probit,
        the predictor comes as a logit, unless the family has a form of its own for the ``probit``.
    merging
        If the predictor meets the response only through sums.
    tails
        If it can be censored and truncated: from a value, and the arguments of ``distribution``.
    """

    links: tuple[str, ...]
    support: tuple[str, Callable[[np.ndarray, Any], np.ndarray]]
    extras: tuple[str, ...]
    distribution: Callable[..., Any]
    logs_response: bool = False
    merging: Merging | None = None
    tails: Any = None
    probit: "Family | None" = None

    @property
    def is_count(self) -> bool:
        return self.support == _COUNT


# These are named functions, and not lambdas, so that a model can be pickled.
def _student(eta: Any, sigma: Any, nu: Any) -> StudentT:
    return StudentT(jnp.minimum(nu, _LIMITING), eta, sigma)


def _poisson(eta: Any) -> dist.Poisson:
    return dist.Poisson(jnp.exp(eta))


def _negbinomial(eta: Any, shape: Any) -> NegativeBinomial:
    shape = jnp.minimum(shape, _LIMITING)
    return NegativeBinomial(shape, eta - jnp.log(shape))


def _gamma(eta: Any, shape: Any) -> dist.Gamma:
    return dist.Gamma(shape, shape * jnp.exp(-eta))


def _beta(logit: Any, phi: Any) -> Beta:
    phi = jnp.minimum(phi, _LIMITING)
    return Beta(jax.nn.sigmoid(logit) * phi, jax.nn.sigmoid(-logit) * phi)


class _Ordinal(dist.Distribution):
    """Categories from 1, whose log probabilities ``sums_fn`` gives as it does those of counts."""

    def __init__(self, sums_fn: Callable[..., Any], eta: Any, thresholds: Any) -> None:
        self._sums_fn, self._eta, self._thresholds = sums_fn, eta, thresholds
        super().__init__(batch_shape=jnp.shape(eta), validate_args=False)

    @property
    def support(self) -> Any:
        return dist.constraints.integer_interval(1, len(self._thresholds) + 1)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        count = len(self._thresholds) + 1
        if count < 4:
            return self._sums_fn(self._eta, *_indicators(value, None, count), self._thresholds)
        # Each row needs only two neighbouring thresholds, which part three categories.
        first = jnp.clip(value - 1, 1, count - 2)
        chosen = jnp.stack(_indicators(first, None, count - 2))
        pair = [
            jnp.tensordot(own, chosen, 1) for own in (self._thresholds[:-1], self._thresholds[1:])
        ]
        return self._sums_fn(self._eta, *_indicators(value - first + 1, None, 3), pair)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        noise_fn = jax.random.normal if self._sums_fn is _probit_sums else jax.random.logistic
        latent = self._eta + noise_fn(key, (*sample_shape, *self.batch_shape))
        return 1 + jnp.sum(latent[..., None] > self._thresholds, axis=-1)


def _indicators(y: Any, trials: Any, count: int) -> list[Any]:
    return [(y == category) * 1.0 for category in range(1, count + 1)]


def _logit_sums(eta: Any, *arguments: Any) -> Any:
    """A category's probability is a product of two logistic ones, and of a term in its width."""
    *counts, thresholds = arguments
    widths = [tails.log_difference(0.0, a - b) for a, b in itertools.pairwise(thresholds)]
    return sum(
        _binomial_sums(threshold - eta, counts[at], counts[at] + counts[at + 1])
        + (counts[at] * widths[at - 1] if at else 0)
        for at, threshold in enumerate(thresholds)
    )


def _probit_sums(eta: Any, *arguments: Any) -> Any:
    *counts, thresholds = arguments
    ends = [tails.normal(threshold, eta, 1.0) for threshold in thresholds]
    inner = [tails.log_within(*pair) for pair in itertools.pairwise(ends)]
    return sum(n * own for n, own in zip(counts, [ends[0][0], *inner, ends[-1][1]], strict=True))


def _nothing(*_: Any) -> float:
    return 0.0


def _cumulative(sums_fn: Callable[..., Any], probit: Family | None = None) -> Family:
    distribution = functools.partial(_Ordinal, sums_fn)
    merging = Merging(sums_fn, _nothing, _indicators)
    support = "a whole number from 1", _is_category
    return Family(_BINARY, support, ("Intercept",), distribution, False, merging, None, probit)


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
    rising = log_rising_ratio(jnp.minimum(shape, _LIMITING), values)
    return repeats @ rising + _poisson_rows(y, trials)


def _is_finite(y: np.ndarray, trials: Any) -> np.ndarray:
    return np.isfinite(y)


def _is_positive(y: np.ndarray, trials: Any) -> np.ndarray:
    return y > 0


def _is_count(y: np.ndarray, trials: Any) -> np.ndarray:
    return (y >= 0) & (y == np.rint(y)) & (y <= (np.inf if trials is None else trials))


def _is_category(y: np.ndarray, trials: Any) -> np.ndarray:
    return _is_count(y - 1, None)


def _is_share(y: np.ndarray, trials: Any) -> np.ndarray:
    return (y > 0) & (y < 1)


def _is_binary(y: np.ndarray, trials: Any) -> np.ndarray:
    return _is_count(y, 1)


_ANY = "finite", _is_finite
_POSITIVE = "above 0", _is_positive
_COUNT = "a whole number from 0", _is_count
_BINARY = ("logit", "probit")
_SUCCESSES = Merging(_successes, _binomial_rows)
_LEAST_SCALE = 2.5  # Of brms's default priors.
FAMILIES = {
    "gaussian": Family(("identity",), _ANY, ("sigma",), dist.Normal, tails=tails.normal),
    "lognormal": Family(
        ("identity",), _POSITIVE, ("sigma",), dist.LogNormal, True, tails=tails.lognormal
    ),
    "shifted_lognormal": Family(
        ("identity",), _POSITIVE, ("sigma", "ndt"), ShiftedLogNormal, True, tails=tails.lognormal
    ),
    "student": Family(("identity",), _ANY, ("sigma", "nu"), _student, tails=tails.student),
    "exgaussian": Family(
        ("identity",), _ANY, ("sigma", "beta"), ExGaussian, tails=tails.exgaussian
    ),
    "gamma": Family(("log",), _POSITIVE, ("shape",), _gamma, True, tails=tails.gamma),
    "beta": Family(_BINARY, ("between 0 and 1", _is_share), ("phi",), _beta, tails=tails.beta),
    "cumulative": _cumulative(_logit_sums, _cumulative(_probit_sums)),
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
    "poisson": Family(
        ("log",), _COUNT, (), _poisson, True, Merging(_poisson_sums, _poisson_rows), tails.poisson
    ),
    "negbinomial": Family(
        ("log",),
        _COUNT,
        ("shape",),
        _negbinomial,
        True,
        Merging(_negbinomial_sums, _negbinomial_rows),
        tails.negbinomial,
    ),
}
_ALIASES: Mapping[str, str] = {
    "normal": "gaussian",
    "ex_gaussian": "exgaussian",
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
            f"The {name} family takes one link of {list(links)}, but is given {sorted(chosen)}. "
            "Other links and arguments are not supported."
        )
    return name, chosen.pop()


def to_logit(eta: Any, link: str) -> Any:
    """A probit as the logit of the same probability, accurately in both tails."""
    # `tails.normal` compares its argument with 0, which `Density.has_steps` would take for a jump.
    return log_ndtr(eta) - log_ndtr(-eta) if link == "probit" else eta


def round_as_r(value: float) -> float:
    """To one decimal: the nearer neighbour as floating point measures it, or else the even one."""
    if abs(value) >= 1e14:
        return value
    tenths = math.floor(abs(value) * 10)
    nearest = min(tenths, tenths + 1, key=lambda n: (abs(n / 10 - abs(value)), n % 2))
    return math.copysign(nearest / 10, value) + 0.0


def _robust_scale(values: np.ndarray) -> float:
    deviation = 1.4826 * float(np.median(np.abs(values - np.median(values))))
    return max(_LEAST_SCALE, round_as_r(deviation))


def default_priors(family: Family, y: np.ndarray, offset: np.ndarray) -> dict[str, Parameter]:
    """brms's default priors of the intercept, ``sd``, and the family's other parameters."""
    location, scale = 0.0, _LEAST_SCALE
    logs = np.log(np.where(y == 0, 0.1, y)) if y.min() >= 0 else np.zeros(1)
    if is_located := family.links != _BINARY:
        linked = logs if family.logs_response else y
        location = round_as_r(float(np.median(linked))) - float(offset.mean())
        scale = _robust_scale(linked)
    half_t, log_scale = f"student_t(3, 0, {scale:.15g})", _robust_scale(logs)
    log_t = f"student_t(3, 0, {log_scale:.15g})"
    defaults: dict[str, tuple] = {
        "Intercept": (f"student_t(3, {location:.15g}, {scale:.15g})", None, None, is_located),
        "sd": (half_t, 0.0, None, scale > _LEAST_SCALE),
        "sigma": (half_t, 0.0, None, scale > _LEAST_SCALE),
        "nu": ("gamma(2, 0.1)", 1.0),
        "shape": ("inv_gamma(0.4, 0.3)" if family.is_count else "gamma(0.01, 0.01)", 0.0),
        "phi": ("gamma(0.01, 0.01)", 0.0),
        "beta": ("gamma(1, 0.1)", 0.0),
        "ndt": (f"uniform(0, {float(y.min())!r})", 0.0, float(y.min()), True),
        "Intercept_sigma": (log_t, None, None, log_scale > _LEAST_SCALE),
        "Intercept_nu": ("normal(2.7, 0.8)",),
        "Intercept_beta": ("normal(1.7, 1.3)",),
        "Intercept_shape": ("student_t(3, 0, 2.5)",),
        "Intercept_phi": ("student_t(3, 0, 2.5)",),
    }
    return {name: Parameter((name,), *own) for name, own in defaults.items()}
