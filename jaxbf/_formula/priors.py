"""Priors: brms's strings, NumPyro's distributions, or functions that make one from inputs."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from jaxbf._errors import ModelError, suggest
from jaxbf._formula.hints import OTHER_PRIORS, Aliases, Functions, explain_intercept
from jaxbf._formula.likelihood.distributions import Sorted
from jaxbf._model.distributions import Restricted
from jaxbf._model.expressions import Expression, normalise, parse_expression, require_modest
from jaxbf._model.wording import brief, name_bounds

_CLASSES = ("Intercept", "b", "sd", "cor")
# Stan's names, and the order of its arguments.
_FAMILIES: dict[str, Callable[..., Any]] = {
    "normal": lambda mu, sigma: dist.Normal(mu, sigma),
    "std_normal": lambda: dist.Normal(0.0, 1.0),
    "student_t": lambda nu, mu, sigma: dist.StudentT(nu, mu, sigma),
    "cauchy": lambda mu, sigma: dist.Cauchy(mu, sigma),
    "logistic": lambda mu, sigma: dist.Logistic(mu, sigma),
    "double_exponential": lambda mu, sigma: dist.Laplace(mu, sigma),
    "lognormal": lambda mu, sigma: dist.LogNormal(mu, sigma),
    "exponential": lambda rate: dist.Exponential(rate),
    "gamma": lambda shape, rate: dist.Gamma(shape, rate),
    "inv_gamma": lambda shape, scale: dist.InverseGamma(shape, scale),
    "weibull": lambda shape, scale: dist.Weibull(scale, shape),
    "chi_square": lambda nu: dist.Chi2(nu),
    "beta": lambda a, b: dist.Beta(a, b),
    "uniform": lambda lower, upper: dist.Uniform(lower, upper),
    "lkj": lambda eta: dist.LKJCholesky(2, eta),
}
_FUNCTIONS = Functions(
    (name, lambda x, name=name: getattr(np if isinstance(x, float) else jnp, name)(x))
    for name in ("sqrt", "log", "exp")
)


class Prior(NamedTuple):
    """A prior as printed, and the function from the model's inputs to its distribution.

    That function is never a closure, so that a model can be pickled. If the prior ``uses_sigma``,
    it is also given that, and the parameters that come before its own.
    """

    text: str
    make: Callable[[Mapping[str, Any]], Any]
    from_data: bool = False
    uses_sigma: bool = False


class Parameter(NamedTuple):
    """A parameter in need of a prior.

    Attributes
    ----------
    keys
        The names under which one can be given, most specific first.
    default
        ``None`` if it must be given.
    from_data
        Whether the response shaped the default.
    """

    keys: tuple[str, ...]
    default: str | None
    low: float | None = None
    high: float | None = None
    from_data: bool = False


def assign_priors(
    parameters: Mapping[str, Parameter],
    given: Mapping[str, Any],
    inputs: Collection[str],
    aliases: Aliases,
) -> dict[str, Prior]:
    """The prior of each parameter, cut to its bounds."""
    given = {re.sub("^L(?=_|$)", "cor", normalise(key)): value for key, value in given.items()}
    known = list(
        dict.fromkeys([*(key for p in parameters.values() for key in p.keys[::-1]), *_CLASSES])
    )
    by_term = {key: own for key in given if key not in known and (own := aliases.of_term(key))}
    for key, names in by_term.items():
        given = dict.fromkeys(names, given.pop(key)) | given
    for key in given:
        if key not in known:
            hint = _redirect(key, parameters, aliases) or suggest(key, known)
            raise ModelError(f"There is no parameter {key!r} to give a prior to. {hint}")
    if "b_Intercept" in parameters and "Intercept" in given and "b_Intercept" not in given:
        raise ModelError(
            "With 0 + Intercept the intercept is an ordinary coefficient, which the prior for "
            "'Intercept' would not reach. Give that prior to 'b_Intercept'."
        )
    read = {
        key: read_prior(key, value, inputs, "sigma" in parameters.keys() - {key, *inputs})
        for key, value in given.items()
    }
    priors = {}
    for name, parameter in parameters.items():
        if key := next((key for key in parameter.keys if key in read), ""):
            priors[name] = _bounded(name, read[key], parameter)
        elif parameter.default is not None:
            default = read_prior(name, parameter.default, ())
            default = Prior(f"{default.text} (default)", default.make, parameter.from_data)
            priors[name] = _bounded(name, default, parameter)
    if missing := [name for name in parameters if name not in priors]:
        lines = "".join(f'\n    "{name}": "normal(0, 1)",' for name in missing)
        raise ModelError(
            "A slope without a prior makes the Bayes factor arbitrary. Add to priors, with a "
            f'scale that suits the effect (or give one prior for all slopes as "b"):{lines}'
        )
    return priors


def _redirect(key: str, parameters: Mapping[str, Parameter], aliases: Aliases) -> str:
    """What to write for a key that means something in this model, or else nothing."""
    if key.startswith("Intercept[") and "Intercept" in parameters:
        return "A prior for one threshold is not supported. Give one for all, as 'Intercept'."
    if key == "b_Intercept" and "Intercept" in parameters:
        return explain_intercept(list(parameters))
    meant = [parameters[name].keys[0] for name in aliases.look_up(key)]
    if len(meant) > 1:
        return f"Give a prior to each of {', '.join(map(repr, meant))}."
    if meant and meant[0].startswith("cor_") and meant[0].count("__") > 2:
        return f"A matrix of correlations has one prior: give it to {meant[0]!r}."
    return f"Did you mean {meant[0]!r}?" if meant else ""


def read_prior(key: str, given: Any, inputs: Collection[str], has_sigma: bool = False) -> Prior:
    """One entry of ``priors``. With ``has_sigma`` it may use that parameter like an input."""
    used = set[str]()

    def require_input(name: str) -> np.float64:
        used.add(name)
        if name not in inputs and not (has_sigma and name == "sigma"):
            raise ModelError(
                f"The prior for {key!r} uses {name!r}, which is not an input. Give it a value: "
                f"inputs={{{name!r}: ...}}. {suggest(name, inputs) if inputs else ''}".rstrip()
            )
        return np.float64(1)

    if isinstance(given, dist.Distribution):
        return Prior(brief(given), functools.partial(_as_given, given))
    if callable(given):
        names = list(inspect.signature(given).parameters)
        for name in names:
            require_input(name)
        text, make = f"a function of {', '.join(names)}", functools.partial(_call, given, names)
    else:
        text = require_modest(given, f"prior for {key!r}")
        family, arguments, bounds = _split(key, text)
        for expression in (*arguments, *bounds.values()):
            expression.evaluate(require_input, _FUNCTIONS)
        make = functools.partial(_evaluate, family, arguments, bounds)
    return Prior(text, make, uses_sigma=has_sigma and "sigma" in used)


def _as_given(fn: Any, inputs: Mapping[str, Any]) -> Any:
    return fn


def _call(prior_fn: Callable[..., Any], names: Sequence[str], inputs: Mapping[str, Any]) -> Any:
    return prior_fn(**{name: inputs[name] for name in names})


def _evaluate(
    family: str,
    arguments: Sequence[Expression],
    bounds: Mapping[str, Expression],
    inputs: Mapping[str, Any],
) -> Any:
    def value(expression: Expression | None) -> Any:
        return None if expression is None else expression.evaluate(inputs.__getitem__, _FUNCTIONS)

    fn = _FAMILIES[family](*map(value, arguments))
    return Restricted(fn, value(bounds.get("lb")), value(bounds.get("ub"))) if bounds else fn


def _split(key: str, text: str) -> tuple[str, Sequence[Expression], dict[str, Expression]]:
    truncation = re.search(r"T\s*\[([^,]*),([^,]*)\]$", text)
    family, arguments, bounds = parse_expression(
        text[: truncation.start()] if truncation else text
    ).call()
    if truncation:
        bounds |= {
            side: parse_expression(end)
            for side, end in zip(("lb", "ub"), truncation.groups(), strict=True)
            if end.strip()
        }
    family = (family or text).casefold().removesuffix("_corr_cholesky")
    if family == "constant":
        raise ModelError(f"The prior for {key!r} is {text!r}. Use .fix() for a constant.")
    if family in OTHER_PRIORS:
        raise ModelError(
            f"The prior for {key!r} is {family}(), which is not supported. Give a univariate "
            f"NumPyro distribution, or one of {', '.join(_FAMILIES)}."
        )
    if family not in _FAMILIES:
        raise ModelError(
            f"The prior for {key!r}, {text!r}, is not a known distribution. "
            f"{suggest(family, _FAMILIES)}"
        )
    wanted = list(inspect.signature(_FAMILIES[family]).parameters)
    if len(arguments) != len(wanted) or bounds.keys() - (
        set() if family == "lkj" else {"lb", "ub"}
    ):
        raise ModelError(
            f"The prior for {key!r} is {text!r}. Write {family}({', '.join(wanted)}), with lb= and "
            "ub= for any bounds."
        )
    return family, arguments, bounds


def _bounded(name: str, prior: Prior, parameter: Parameter) -> Prior:
    return prior._replace(
        text=prior.text + name_bounds(parameter.low, parameter.high),
        make=functools.partial(_cut, name, prior, parameter),
    )


def _cut(name: str, prior: Prior, parameter: Parameter, inputs: Mapping[str, Any]) -> Any:
    fn, is_correlation = prior.make(inputs), parameter.keys[-1] == "cor"
    is_lkj = isinstance(fn, dist.LKJ | dist.LKJCholesky)
    if is_lkj != is_correlation or not (
        is_lkj
        or (isinstance(fn, dist.Distribution) and not fn.shape() and not fn.support.is_discrete)
    ):
        kind = "lkj(eta)" if is_correlation else "a continuous univariate distribution"
        raise ModelError(f"The prior for {name!r} is {prior.text}, but must be {kind}.")
    low, high = parameter.low, parameter.high
    if is_lkj or (
        _within(fn, "lower_bound", low, np.greater_equal)
        and _within(fn, "upper_bound", high, np.less_equal)
    ):
        return fn
    return Restricted(fn, low, high)


def as_thresholds(prior: Prior, count: int) -> Prior:
    """The prior of so many thresholds, each with this one, and in increasing order."""
    text = f"{prior.text}, {count} in increasing order"
    return prior._replace(text=text, make=functools.partial(_sorted, prior, count))


def _sorted(prior: Prior, count: int, inputs: Mapping[str, Any]) -> Any:
    if (fn := prior.make(inputs)).support is not dist.constraints.real:
        raise ModelError(
            f"The prior for the thresholds is {prior.text}, and bounds on them are not supported. "
            "Give 'Intercept' a prior such as normal(0, 3)."
        )
    return Sorted(fn, count)


def _within(fn: Any, side: str, limit: float | None, holds: Callable) -> bool:
    """Whether a distribution is known to respect a limit already."""
    bound = getattr(fn.support, side, None)
    return limit is None or (isinstance(bound, int | float) and bool(holds(bound, limit)))
