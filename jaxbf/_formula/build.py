"""`formula`: a brms-style mixed model, as a `Model`."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax

from jaxbf._errors import ModelError, suggest
from jaxbf._formula import jzs
from jaxbf._formula.design import Designer
from jaxbf._formula.likelihood.families import FAMILIES, default_priors, read_family
from jaxbf._formula.mixed import MixedModel
from jaxbf._formula.model import FormulaModel, Source
from jaxbf._formula.predictors import Predictor, list_aliases
from jaxbf._formula.priors import Parameter, as_thresholds, assign_priors
from jaxbf._formula.response import Response, read_response
from jaxbf._formula.syntax import Syntax, parse_formula
from jaxbf._model.wording import listed


def formula(
    text: str | Sequence[str],
    data: Any,
    *,
    family: str = "gaussian",
    priors: Mapping[str, Any] | Literal["jzs"] | None = None,
    inputs: Mapping[str, Any] | None = None,
    link: str | None = None,
    contrasts: Mapping[str, Any] | None = None,
) -> FormulaModel:
    """A mixed model with brms's priors and marginal likelihood, as an ordinary `Model`.

    Parameters
    ----------
    text
        Such as ``"RT ~ so + (1 + so | subj) + (1 | item)"``. The response may have ``trials()``,
        ``se()``, ``cens()`` and ``trunc()``. Formulas for the family's other parameters follow in
        a list, or after commas: ``"y ~ x, sigma ~ x"``.
    data
        A pandas, polars or Arrow table. Rows with a missing value in a column that the formula
        uses are dropped, with a warning.
    family
        ``gaussian``, ``lognormal``, ``shifted_lognormal``, ``student``, ``exgaussian``, ``gamma``,
        ``beta``, ``bernoulli``, ``binomial``, ``cumulative``, ``poisson`` or ``negbinomial``.
    priors
        By class (``"sd"``), group (``"sd_subj"``), term (``"b_cond"``) or parameter
        (``"sd_subj__so"``, ``"b_so"``): a string such as ``"normal(0, effect_sd, lb=0)"``, a
        NumPyro distribution, or a function from inputs to one. Any of them may use ``sigma``.
        Slopes need a prior; other parameters have brms's defaults. Or ``"jzs"``, for BayesFactor's
        priors, with the scales ``r_fixed``, ``r_random`` and ``r_continuous`` as inputs.
    inputs
        Values for the names that the priors use. A grid can vary any of them.
    link
        ``"probit"`` in place of a logit; the default is brms's.
    contrasts
        For a factor's column: ``"treatment"`` (the default), ``"sum"``, ``"sdif"`` (successive
        differences), ``"helmert"``, ``"poly"``, ``"orthonormal"``, or a matrix with a row for each
        level. An entry for a column that the formula does not use is ignored, so that a smaller
        model can share the dictionary.

    Raises
    ------
    ModelError
        Naming the column, prior or part of the formula that is wrong.
    """
    is_jzs = isinstance(priors, str) and priors.strip().casefold() == "jzs"
    given: Any = None if is_jzs else priors
    options: dict[str, Any] = {"priors": given, "inputs": inputs, "contrasts": contrasts}
    for option, value in options.items():
        if value is not None and not (
            isinstance(value, Mapping) and all(isinstance(k, str) for k in value)
        ):
            raise ModelError(
                f"{option} must be a dictionary with names as its keys, but is {value!r}."
                + ' It can also be "jzs".' * (option == "priors")
            )
    if isinstance(text, list | tuple) and all(isinstance(own, str) for own in text):
        text = ", ".join(text)
    syntax, (name, link) = parse_formula(text), read_family(family, link)
    if is_jzs:
        jzs.require_jzs_form(syntax, name, contrasts or {})
    _require_form(syntax, name)
    designer = Designer(syntax, data, contrasts or {}, is_jzs)
    source, table = Source(designer, syntax, name), designer.table
    response = read_response(designer, syntax, name)
    mean, *others = predictors = source.predictors(designer)
    options = {key: dict(value or {}) for key, value in options.items()}
    options["contrasts"] = designer.used_contrasts()
    parameters = _list_parameters(name, response, predictors)
    aliases, blocks = list_aliases(parameters, predictors), []
    if is_jzs:
        columns = dict(zip(mean.coefficients, mean.fixed.T, strict=True))
        blocks, options["priors"] = jzs.find_blocks(mean.effects, columns), "jzs"
        assigned = jzs.jzs_priors(mean, blocks, response.y, name == "lognormal")
        inputs = jzs.read_scales(inputs or {}, blocks, mean.groupings)
    else:
        assigned = assign_priors(parameters, given or {}, list(inputs or {}), aliases)
    if name == "cumulative":
        assigned["Intercept"] = as_thresholds(assigned["Intercept"], len(response.categories) - 1)

    own_form = FAMILIES[name].probit if link == "probit" else None
    fn = MixedModel(
        own_form or FAMILIES[name],
        "identity" if own_form else link,
        # The brackets keep the response's site apart from every parameter's.
        f"({syntax.response})",
        response.y,
        response.trials,
        mean.offset,
        mean.coefficients,
        mean.fixed,
        mean.centres,
        tuple(sorted(mean.groupings, key=lambda grouping: -grouping.size)),
        assigned,
        None,
        None,
        response.recording,
        tuple(others),
        response.categories,
    ).arranged()
    model = FormulaModel(fn, **(inputs or {})).named(" ".join(str(text).split()))
    model.may_read_types = any(map(callable, (given or {}).values()))
    model._build_fn = functools.partial(formula, text, family=family, link=link, **options)
    model._source, model._aliases, model._blocks = source, aliases, tuple(blocks)
    model._effects = tuple(effect for own in predictors for effect in own.effects)
    model._bases = tuple(basis for own in predictors for basis in own.bases)
    if is_jzs:
        model.unit, model._improper = "sigma", frozenset(assigned.keys() & {"Intercept", "sigma"})
    model.num_dropped, model.dropped_rows = table.num_dropped, table.dropped
    model._facts = [("family", f"{name}, {link} link"), *_describe(fn, predictors, designer)]
    model._description = {
        "formula": model.name,
        "likelihood": _name_likelihood(name, link, designer),
    }
    with jax.enable_x64(True):
        model.read_sites(lambda *_: None)
        for basis in () if is_jzs else model._bases:
            basis.require_spherical(assigned, model.inputs)
    if table.dropped:
        gaps = ", ".join(f"{count:,} in {column!r}" for column, count in table.gaps.items())
        warnings.warn(
            f"Dropped {table.num_dropped:,} rows with missing values: {gaps}.", stacklevel=2
        )
    return model


def _require_form(syntax: Syntax, family: str) -> None:
    if family == "cumulative" and () not in syntax.terms:
        raise ModelError(
            "The thresholds of the cumulative family are its intercepts, and cannot be removed. "
            "Leave 0 + or - 1 out of the formula."
        )
    known = [name for name in FAMILIES[family].extras if name not in ("ndt", "Intercept")]
    names = [own.response for own in syntax.others]
    for own in syntax.others:
        if own.response not in known or own.additions or names.count(own.response) > 1:
            raise ModelError(
                f"A formula for {own.response!r} is not supported here. There is one response, and "
                f"at most one formula for each other parameter of the {family} family. "
                f"{suggest(own.response, known)}"
            )


def _list_parameters(
    family: str, response: Response, predictors: Sequence[Predictor]
) -> dict[str, Parameter]:
    defaults = default_priors(FAMILIES[family], response.y, predictors[0].offset)
    absent = {own.owner for own in predictors}
    if response.lacks_sigma and "sigma" in absent:
        raise ModelError("With se(), there is no sigma to predict. Write se(column, sigma = TRUE).")
    absent |= {"sigma"} if response.lacks_sigma else set()
    found: dict[str, Parameter] = {}
    for predictor in predictors:
        own = predictor.parameters(defaults)
        if clashes := found.keys() & {*own, f"b_{predictor.owner}"}:
            raise ModelError(f"Two parameters get the name {clashes.pop()!r}. Rename that column.")
        found |= own
    return found | {name: defaults[name] for name in FAMILIES[family].extras if name not in absent}


def _name_likelihood(family: str, link: str, designer: Designer) -> str:
    kinds = [f"{own.kind} contrasts for {own.column}" for own in designer.codings.values()]
    return listed([f"the {family} family", f"the {link} link", *dict.fromkeys(kinds)])


def _describe(
    fn: MixedModel, predictors: Sequence[Predictor], designer: Designer
) -> list[tuple[str, str]]:
    table, sums = designer.table, fn.sums
    dropped = f" ({table.num_dropped:,} dropped for missing values)" if table.num_dropped else ""
    facts = [("rows", f"{table.size:,}{dropped}")]
    if fn.recording.censoring is not None:
        facts.append(("censored", f"{(fn.recording.censoring.codes != 0).sum():,} rows"))
    if "Intercept" in fn.family.extras:
        facts.append(("categories", " < ".join(fn.categories)))
    count = 0 if sums is None else len(fn.groupings) if sums.num_integrated else 1
    integrated = [g.name for g in fn.groupings[:count]]
    groups = {g.name: len(g.factor.levels) for own in predictors for g in own.groupings}
    for name, count in groups.items():
        facts.append((name, f"{count:,} levels" + ", integrated out" * (name in integrated)))
    return facts + [(text, own.describe()) for text, own in designer.codings.items()]
