"""Response distributions, and brms's default priors for them."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import log_ndtr

from jaxbf._errors import ModelError, suggest
from jaxbf._formula.priors import Parameter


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
    """

    links: tuple[str, ...]
    support: tuple[str, Callable[[np.ndarray, Any], np.ndarray]]
    extras: tuple[str, ...]
    distribution: Callable[..., Any]
    logs_response: bool = False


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


def _is_count(y: np.ndarray, trials: Any) -> np.ndarray:
    return (y >= 0) & (y == np.rint(y)) & (y <= (np.inf if trials is None else trials))


_ANY = "finite", lambda y, _: np.isfinite(y)
_POSITIVE = "above 0", lambda y, _: y > 0
_COUNT = "a whole number from 0", _is_count
_BINARY = ("logit", "probit")
_LEAST_SCALE = 2.5  # Of brms's default priors.
FAMILIES = {
    "gaussian": Family(("identity",), _ANY, ("sigma",), lambda eta, sigma: dist.Normal(eta, sigma)),
    "lognormal": Family(
        ("identity",), _POSITIVE, ("sigma",), lambda eta, sigma: dist.LogNormal(eta, sigma), True
    ),
    "shifted_lognormal": Family(
        ("identity",), _POSITIVE, ("sigma", "ndt"), _ShiftedLogNormal, True
    ),
    "student": Family(
        ("identity",), _ANY, ("sigma", "nu"), lambda eta, sigma, nu: dist.StudentT(nu, eta, sigma)
    ),
    "bernoulli": Family(
        _BINARY, ("0 or 1", lambda y, _: _is_count(y, 1)), (), dist.BernoulliLogits
    ),
    "binomial": Family(
        _BINARY, ("a whole number from 0 to its trials", _is_count), (), dist.BinomialLogits
    ),
    "poisson": Family(("log",), _COUNT, (), lambda eta: dist.Poisson(jnp.exp(eta)), True),
    "negbinomial": Family(
        ("log",),
        _COUNT,
        ("shape",),
        lambda eta, shape: dist.NegativeBinomialLogits(shape, eta - jnp.log(shape)),
        True,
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


def default_priors(family: Family, y: np.ndarray, offset: np.ndarray) -> dict[str, Parameter]:
    """The intercept, ``sd`` and the family's own parameters, with brms's defaults."""
    location, scale = 0.0, _LEAST_SCALE
    if is_located := family.links != _BINARY:
        linked = np.log(np.where(y == 0, 0.1, y)) if family.logs_response else y
        median = np.median(linked)
        location = round(float(median), 1) - float(offset.mean())
        scale = max(scale, round(1.4826 * float(np.median(np.abs(linked - median))), 1))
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
