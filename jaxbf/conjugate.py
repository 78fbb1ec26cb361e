"""Closed forms, with ``mcse`` 0.

Arguments broadcast. Scalars give a single result, and arrays a curve, which prints, tabulates and
plots like that of `jaxbf.sensitivity`. Marginal likelihoods keep every constant, so that
`jaxbf.bayes_factor` can divide them by one another or by those of NumPyro models.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from jaxbf._errors import ModelError
from jaxbf._model.inputs import is_number, tidy
from jaxbf._model.wording import brief
from jaxbf.results import (
    Fingerprint,
    MarginalLikelihood,
    NormalEffect,
    NormalEffects,
    Observations,
    Sensitivity,
)

__all__ = ["beta_binomial", "binomial", "gamma_poisson", "normal_effect"]

_RULES: dict[str, Callable[[np.ndarray], Any]] = {
    "finite": np.isfinite,
    "positive": lambda x: x > 0,
    "0 or more": lambda x: x >= 0,
    "whole, and 0 or more": lambda x: (x >= 0) & (np.rint(x) == x),
    "from 0 to 1": lambda x: (x >= 0) & (x <= 1),
    "between 0 and 1, such as 0.95": lambda x: (x > 0) & (x < 1),
}


def binomial(
    k: Any, n: Any, *, theta: Any, weights: Any = None
) -> MarginalLikelihood | Sensitivity:
    """The marginal likelihood of ``k`` successes in ``n`` trials, under a point or discrete prior.

    Parameters
    ----------
    theta
        One probability, or the prior's support along the last axis. For a curve over point
        priors, give an array of shape (points, 1).
    weights
        The prior probabilities along that axis, which are scaled to sum to 1. By default equal.
    """
    k, n = _successes(k, n)
    theta = np.atleast_1d(_read("theta", theta, "from 0 to 1"))
    weights = (
        np.ones(theta.shape[-1]) if weights is None else _read("weights", weights, "0 or more")
    )
    if weights.shape[-1:] != theta.shape[-1:] or not weights.sum(axis=-1).all():
        raise ModelError(
            f"weights must have {theta.shape[-1]} entries on the last axis, one for each value of "
            f"theta, and they cannot all be 0. It has shape {weights.shape}."
        )
    settings = {"k": k, "n": n, "theta": _label(theta), "weights": _label(weights)}
    layout = _layout(settings)
    log_likelihood = special.xlogy(k[..., None], theta) + special.xlog1py(
        (n - k)[..., None], -theta
    )
    with np.errstate(divide="ignore"):
        log_ml = special.logsumexp(
            log_likelihood + np.log(weights / weights.sum(-1, keepdims=True)), -1
        )
    name = "binomial" if theta.ndim > 1 else f"binomial (theta={brief(theta.squeeze())})"
    return _marginal(name, log_ml + _log_choose(k, n), layout, _counts(k, n))


def beta_binomial(k: Any, n: Any, *, a: Any, b: Any) -> MarginalLikelihood | Sensitivity:
    """The marginal likelihood of ``k`` successes in ``n`` trials, under a Beta(a, b) prior."""
    (k, n), a, b = _successes(k, n), _read("a", a, "positive"), _read("b", b, "positive")
    layout = _layout({"k": k, "n": n, "a": a, "b": b})
    log_ml = _log_choose(k, n) + special.betaln(a + k, b + n - k) - special.betaln(a, b)
    return _marginal(_name("beta-binomial", a=a, b=b), log_ml, layout, _counts(k, n))


def gamma_poisson(counts: Any, *, shape: Any, rate: Any) -> MarginalLikelihood | Sensitivity:
    """The marginal likelihood of Poisson counts with one mean, under a Gamma(shape, rate) prior."""
    counts = _read("counts", counts, "whole, and 0 or more")
    if counts.ndim > 1:
        raise ModelError(f"counts has shape {counts.shape}. Give one data set, as a flat list.")
    shape, rate = _read("shape", shape, "positive"), _read("rate", rate, "positive")
    layout, total = _layout({"shape": shape, "rate": rate}), counts.sum()
    log_ml = shape * np.log(rate) - (shape + total) * np.log(rate + counts.size)
    log_ml += (
        special.gammaln(shape + total) - special.gammaln(shape) - special.gammaln(counts + 1).sum()
    )
    data = Observations(np.sort(counts.ravel()), np.zeros(0), ()).fingerprint()
    return _marginal(_name("gamma-Poisson", shape=shape, rate=rate), log_ml, layout, data)


def normal_effect(
    estimate: Any,
    *,
    se: Any = None,
    ci: Any = None,
    level: Any = 0.95,
    prior_mean: Any = 0.0,
    prior_sd: Any,
) -> NormalEffect | NormalEffects:
    """The Bayes factor of a normal prior on an effect over no effect, from a published estimate.

    The estimate's sampling distribution is taken to be normal, with a known standard error.

    Parameters
    ----------
    se, ci
        One of the standard error and the (low, high) confidence interval.
    level
        The interval's confidence level.
    """
    estimate = _read("estimate", estimate, "finite")
    if (se is None) == (ci is None):
        raise ModelError("Give exactly one of se= and ci=.")
    se = _read("se", se, "positive") if ci is None else _standard_error(estimate, ci, level)
    mean, sd = _read("prior_mean", prior_mean, "finite"), _read("prior_sd", prior_sd, "0 or more")
    layout = _layout({"estimate": estimate, "se": se, "prior_mean": mean, "prior_sd": sd})
    variance = se**2 + sd**2
    log_ml = -0.5 * ((estimate - mean) ** 2 / variance + np.log(2 * np.pi * variance))
    values = {
        "log_bf": log_ml + 0.5 * ((estimate / se) ** 2 + np.log(2 * np.pi * se**2)),
        "posterior_mean": mean + (estimate - mean) * sd**2 / variance,
        "posterior_sd": np.broadcast_to(se * sd / np.sqrt(variance), log_ml.shape),
    }
    fields: dict[str, Any] = _exact() | {
        "numerator": _name("effect", prior_mean=mean, prior_sd=sd),
        "denominator": "no effect",
    }
    if layout:
        return NormalEffects(**fields | layout | values, log_ml=log_ml)
    fields |= {name: float(value) for name, value in values.items()}
    return NormalEffect(**fields)


def _read(name: str, given: Any, rule: str) -> np.ndarray:
    values = tidy(list(given) if isinstance(given, tuple) else given)
    if not is_number(values) or not values.size:
        raise ModelError(f"{name}={given!r}: give a number, or an array of them.")
    if (bad := ~(np.isfinite(values) & _RULES[rule](values))).any():
        raise ModelError(f"{name} holds {values[bad].flat[0]:g}, but must be {rule}.")
    return values.astype(float)


def _successes(k: Any, n: Any) -> tuple[np.ndarray, np.ndarray]:
    k, n = _read("k", k, "whole, and 0 or more"), _read("n", n, "whole, and 0 or more")
    _layout({"k": k, "n": n})
    if np.any(k > n):
        raise ModelError("k is greater than n. Give the successes first, and then the trials.")
    return k, n


def _standard_error(estimate: np.ndarray, ci: Any, level: Any) -> np.ndarray:
    bounds = _read("ci", ci, "finite")
    if bounds.shape[:1] != (2,) or not np.all((bounds[0] < estimate) & (estimate < bounds[1])):
        raise ModelError(f"ci={ci!r}: give (low, high), on either side of the estimate.")
    low, high = bounds
    if np.any(np.abs((low + high) / 2 - estimate) > 0.1 * (high - low)):
        raise ModelError(
            f"ci={ci!r} is far from symmetric about the estimate, so it is not a normal interval. "
            "For a ratio, give the logs of the estimate and of the interval."
        )
    return (high - low) / (
        2 * special.ndtri((1 + _read("level", level, "between 0 and 1, such as 0.95")) / 2)
    )


def _log_choose(k: np.ndarray, n: np.ndarray) -> np.ndarray:
    return -np.log1p(n) - special.betaln(k + 1, n - k + 1)


def _counts(k: np.ndarray, n: np.ndarray) -> Fingerprint | None:
    return Observations(k.ravel(), n.ravel(), ()).fingerprint() if k.size == n.size == 1 else None


def _label(support: np.ndarray) -> np.ndarray:
    """One entry for each discrete prior: its value if it is a point, and otherwise its text."""
    if support.shape[-1] == 1:
        return support[..., 0]
    texts = [
        " ".join(f"{value:g}" for value in row) for row in support.reshape(-1, support.shape[-1])
    ]
    return np.array(texts, dtype=object).reshape(support.shape[:-1])


def _name(family: str, **settings: np.ndarray) -> str:
    held = ", ".join(f"{key}={brief(value)}" for key, value in settings.items() if not value.ndim)
    return f"{family} ({held})" if held else family


def _layout(settings: dict[str, np.ndarray]) -> dict[str, Any]:
    """The fields that place a curve's cells, or none for a single result."""
    arrays = {key: value for key, value in settings.items() if np.ndim(value)}
    try:
        shape = np.broadcast_shapes(*(value.shape for value in arrays.values()))
    except ValueError:
        shapes = ", ".join(f"{key} {value.shape}" for key, value in arrays.items())
        raise ModelError(
            f"The shapes {shapes} do not broadcast. Give lists of equal length to pair their "
            "values, or give one as numpy.array(values)[:, None] for all combinations."
        ) from None
    if not arrays:
        return {}
    order = sorted(arrays, key=lambda key: -arrays[key].ndim + int(np.argmax(arrays[key].shape)))
    crossed = tuple(arrays[key].size for key in order) == shape and min(shape) > 1
    grid = {
        key: (arrays[key] if crossed else np.broadcast_to(arrays[key], shape)).ravel()
        for key in order
    }
    cells = {"mcse": np.zeros(shape), "cell_problems": np.full(shape, "", dtype=object)}
    return {"grid": grid, "is_table": not crossed} | cells


def _exact() -> dict[str, Any]:
    return {"mcse": 0.0, "problems": (), "method": "closed form", "seed": None, "diagnostics": {}}


def _marginal(
    name: str, log_ml: np.ndarray, layout: dict[str, Any], data: Any
) -> MarginalLikelihood | Sensitivity:
    if layout:
        return Sensitivity(
            **_exact() | layout,
            log_ml=log_ml,
            log_bf=None,
            numerator=name,
            denominator=None,
            observations=data,
        )
    return MarginalLikelihood(**_exact(), log_ml=float(log_ml), name=name, observations=data)
