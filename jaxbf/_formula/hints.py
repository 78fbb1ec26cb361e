"""Hints for an unknown name: a feature of brms that jaxbf lacks, or the parameters it may mean."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxbf._errors import ModelError
from jaxbf._model.wording import brief

# Real names must not be taken for misspellings of the supported ones, which mean something else.
OTHER_FAMILIES = frozenset(
    """acat asym_laplace beta_binomial categorical com_poisson cox cratio
    custom_family dirichlet dirichlet2 discrete_weibull exponential frechet
    gen_extreme_value geometric hurdle_cumulative hurdle_gamma hurdle_lognormal hurdle_negbinomial
    hurdle_poisson inverse.gaussian logistic_normal mixture multinomial negbinomial2 skew_normal
    sratio von_mises weibull wiener zero_inflated_asym_laplace zero_inflated_beta
    zero_inflated_beta_binomial zero_inflated_binomial zero_inflated_negbinomial
    zero_inflated_poisson zero_one_inflated_beta""".split()  # noqa: SIM905
)
OTHER_PRIORS = frozenset(
    """beta_proportion dirichlet exp_mod_normal frechet gumbel horseshoe inv_chi_square inv_wishart
    lasso loglogistic multi_normal multi_student_t pareto pareto_type_2 r2d2 rayleigh
    scaled_inv_chi_square skew_double_exponential skew_normal von_mises
    wishart""".split()  # noqa: SIM905
)
_IN_NUMPYRO = "Write such a model in NumPyro, and pass it to jaxbf.Model."
_OTHER_CALLS = {
    "cat dec index mi rate subset thres vint vreal weights": (
        "brms's response term",
        f"Those here are trials(), se(), cens() and trunc(). {_IN_NUMPYRO}",
    ),
    "ar arma car cosy cs cse fcor gp ma me mm mmc mo mvbind s sar t2 te ti unstr": (
        "brms's special term",
        _IN_NUMPYRO,
    ),
    "gr": (
        "brms's special term",
        f"For gr(g) write (x | g), and for cor = FALSE write (x || g). Otherwise: {_IN_NUMPYRO}",
    ),
    "acformula lf mvbf mvbrmsformula nlf set_mecor set_nl set_rescor": ("brms's", _IN_NUMPYRO),
    "cbind": ("R's function", "Write a binomial response as successes | trials(n)."),
    "acos as.integer as.numeric asin atan bs cosh cut expm1 ifelse interaction logb logit max mean "
    "min ns ordered relevel round sd sign sinh tan tanh": (
        "R's function",
        "Compute that column in the data frame.",
    ),
}
RENAMED = str.maketrans(
    {"+": "P", "-": "M", "*": "MU", "/": "D", "^": "E", "=": "EQ", "$": "USD"}
    | dict.fromkeys(" ()[],\"'?`", "")
)
"""How brms spells a column of the design in a parameter's name."""


def refuse_unsupported(function: str) -> None:
    """Raise if this is a function of brms or R that formulas here do not have."""
    for names, (kind, remedy) in _OTHER_CALLS.items():
        if function.removeprefix("resp_") in names.split():
            raise ModelError(f"{kind} {function}() is not supported. {remedy}")


class Functions(dict[str, Callable]):
    """The functions that a text may call. Looking up another of brms's or R's says what to do."""

    def __missing__(self, name: str) -> Callable:
        refuse_unsupported(name)
        raise KeyError(name)


def spell_call(verb: str, sites: Mapping[str, Any]) -> str:
    """A call of ``fix`` or ``restrict`` that can be pasted."""
    values = {n: repr(v) if isinstance(v, tuple | list) else brief(v) for n, v in sites.items()}
    if all(name.isidentifier() for name in values):
        return f".{verb}({', '.join(f'{name}={value}' for name, value in values.items())})"
    return f".{verb}(**{{{', '.join(f'{name!r}: {value}' for name, value in values.items())}}})"


class Aliases(NamedTuple):
    """Names that people try, such as a term's or a group's, and the parameters that they cover."""

    parameters: Mapping[str, Sequence[str]]
    terms: Mapping[str, Sequence[str]]

    def of_term(self, name: str) -> Sequence[str]:
        """The parameters of a term whose columns have names of their own, as a factor's do."""
        found = (own for term, own in self.terms.items() if _parts(term) == _parts(name))
        return next((own for own in found if [*map(_parts, own)] != [_parts(name)]), ())

    def look_up(self, name: str) -> Sequence[str]:
        """The parameters that a name means, whatever its case and the order of its parts."""
        for fold in (str, str.casefold):
            for alias, names in self.parameters.items():
                # b_ can be left out of a coefficient's name, but makes no other name one.
                is_apt = alias.startswith("b_") or not name.startswith("b_")
                if is_apt and _parts(fold(alias)) == _parts(fold(name)):
                    return names
        return ()


def _parts(name: str) -> tuple:
    prefix = re.match(r"(b|sd|cor)(_|$)", name)
    rest = name[prefix.end() :] if prefix else name
    first, *others = (sorted(part.split(":")) for part in rest.translate(RENAMED).split("__"))
    return prefix[1] if prefix else "b", first, sorted(others)


def explain_intercept(names: Sequence[str]) -> str:
    """Why ``b_Intercept`` is no parameter of a model that has these, and what is."""
    if not any(name.startswith("b_") for name in names):
        return "Here it equals the parameter 'Intercept', so use that name."
    return (
        "It is derived from 'Intercept', the intercept at the means of the predictors. To make "
        "b_Intercept a parameter, write the formula with 0 + Intercept."
    )
