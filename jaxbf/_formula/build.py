"""`formula`: a brms-style mixed model, as a `Model`."""

import functools
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxbf._errors import ModelError
from jaxbf._formula import jzs
from jaxbf._formula.contrasts import Basis
from jaxbf._formula.design import Designer, Effect, Grouping
from jaxbf._formula.hints import Aliases
from jaxbf._formula.likelihood.collapsed import cross_products
from jaxbf._formula.likelihood.families import FAMILIES, default_priors, read_family
from jaxbf._formula.likelihood.layout import lay_out
from jaxbf._formula.mixed import MixedModel, correlation_site
from jaxbf._formula.model import FormulaModel
from jaxbf._formula.priors import Parameter, assign_priors
from jaxbf._formula.syntax import Syntax, parse_formula
from jaxbf._model.expressions import parse_expression


def formula(
    text: str,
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
        Such as ``"RT ~ so + (1 + so | subj) + (1 | item)"``.
    data
        A pandas, polars or Arrow table. Rows with a missing value in a column that the formula
        uses are dropped, with a warning.
    family
        ``gaussian``, ``lognormal``, ``shifted_lognormal``, ``student``, ``bernoulli``,
        ``binomial``, ``poisson`` or ``negbinomial``.
    priors
        By class (``"sd"``), group (``"sd_subj"``), term (``"b_cond"``) or parameter
        (``"sd_subj__so"``, ``"b_so"``): a string such as ``"normal(0, effect_sd, lb=0)"``, a
        NumPyro distribution, or a function from inputs to one. Any of them may use ``sigma``.
        Slopes need a prior; other parameters have brms's defaults. Or ``"jzs"``, for BayesFactor's
        priors, with the scales ``r_fixed``, ``r_random`` and ``r_continuous`` as inputs.
    inputs
        Values for the names that the priors use. A grid can vary any of them.
    link
        ``"probit"`` for binary data; the default is brms's.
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
    syntax, (name, link) = parse_formula(text), read_family(family, link)
    if is_jzs:
        jzs.require_jzs_form(syntax, name, contrasts or {})
    designer = Designer(syntax, data, contrasts or {}, is_jzs)
    table, (y, trials) = designer.table, _read_response(designer, syntax, name)
    offset = sum(
        (designer.numbers(term, "offset") for term in syntax.offsets), np.zeros(table.size)
    )
    is_centred = () in syntax.terms
    # brms codes factors as beside an intercept after 0 + Intercept, though not inside a bar.
    design = designer.design(
        syntax.terms, is_centred or any("Intercept" in t for t in syntax.terms)
    )
    columns, groupings = design.columns, designer.groupings(syntax.bars)
    options = {key: dict(value or {}) for key, value in options.items()}
    options["contrasts"] = designer.used_contrasts()
    coefficients = tuple(c if c == "Intercept" and is_centred else f"b_{c}" for c in columns)
    fixed = np.column_stack([np.zeros((table.size, 0)), *columns.values()])
    centres = np.array([is_centred * fixed[:, at].mean() * (at > 0) for at in range(len(columns))])
    fixed = fixed - centres
    parameters = _parameters(coefficients, groupings, default_priors(FAMILIES[name], y, offset))
    aliases, blocks = _aliases(parameters, design.effects, groupings), []
    linked = (np.log(y) if name == "lognormal" else y) - offset
    if is_jzs:
        blocks = jzs.find_blocks(design.effects, dict(zip(coefficients, fixed.T, strict=True)))
        assigned, options["priors"] = jzs.jzs_priors(coefficients, blocks, groupings, linked), "jzs"
        inputs = jzs.read_scales(inputs or {}, blocks, groupings)
    else:
        assigned = assign_priors(parameters, given or {}, list(inputs or {}), aliases)

    by_size = tuple(sorted(groupings, key=lambda grouping: -grouping.size))
    sums = None
    if name in ("gaussian", "lognormal"):
        sums = cross_products(linked, fixed, by_size)
    # The brackets keep the response's site apart from every parameter's.
    site = f"({syntax.response})"
    fn = MixedModel(
        FAMILIES[name],
        link,
        site,
        y,
        trials,
        offset,
        coefficients,
        fixed,
        centres,
        by_size,
        assigned,
        sums,
        None if sums else lay_out(fixed, offset, by_size, bool(FAMILIES[name].merging)),
    )
    model = FormulaModel(fn, **(inputs or {})).named(" ".join(text.split()))
    model.may_read_types = any(map(callable, (given or {}).values()))
    model._build_fn = functools.partial(formula, text, family=family, link=link, **options)
    model._aliases, model._effects, model._blocks = aliases, design.effects, tuple(blocks)
    if is_jzs:
        model.unit, model._improper = "sigma", frozenset(assigned.keys() & {"Intercept", "sigma"})
    model._bases = tuple(Basis(b.column, tuple(f"b_{n}" for n in b.names)) for b in design.bases)
    model.num_dropped, model.dropped_rows = table.num_dropped, table.dropped
    dropped = f" ({table.num_dropped:,} dropped for missing values)" if table.num_dropped else ""
    integrated = [] if sums is None else by_size if sums.num_integrated else by_size[:1]
    model._facts = [
        ("family", f"{name}, {link} link"),
        ("rows", f"{table.size:,}{dropped}"),
        *(
            (
                g.name,
                f"{len(g.factor.levels):,} levels"
                + ", integrated out" * any(g is i for i in integrated),
            )
            for g in groupings
        ),
        *designer.describe_codings(),
    ]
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


def _read_response(designer: Designer, syntax: Syntax, family: str) -> tuple[np.ndarray, Any]:
    table, column = designer.table, parse_expression(syntax.response).name
    if (syntax.trials is None) == (family == "binomial"):
        raise ModelError(
            "Write the response as successes | trials(n) for the binomial family, and for no other."
        )
    trials = None if syntax.trials is None else designer.numbers(syntax.trials, "trials")
    if trials is not None and np.any(trials % 1):
        raise ModelError(f"{syntax.trials} must be whole numbers.")
    if (
        family == "bernoulli"
        and column
        and not table.is_numeric(column)
        and len(table.factor(column).levels) == 2
    ):
        y = table.factor(column).codes.astype(float)
    else:
        y = np.array(designer.numbers(syntax.response))
    rule, holds = FAMILIES[family].support
    if (bad := np.flatnonzero(~holds(y, trials))).size:
        raise ModelError(
            f"The response {syntax.response!r} is {y[bad[0]]:g} in {table.row(bad[0])}, but for "
            f"the {family} family it must be {rule} ({bad.size:,} rows are not). Correct the "
            "data, or choose another family."
        )
    return y, trials


def _parameters(
    coefficients: Sequence[str], groupings: Sequence[Grouping], defaults: dict[str, Parameter]
) -> dict[str, Parameter]:
    intercept, sd = defaults.pop("Intercept"), defaults.pop("sd")
    parameters = {
        name: intercept if name == "Intercept" else Parameter((name, "b"), None)
        for name in coefficients
    }
    for grouping in groupings:
        for site in grouping.scales:
            parameters[site] = sd._replace(keys=(site, f"sd_{grouping.name}", "sd"))
        for columns in grouping.correlated:
            keys = "__".join([f"cor_{grouping.name}", *columns]), f"cor_{grouping.name}", "cor"
            parameters[correlation_site(grouping, columns)] = Parameter(keys, "lkj(1)")
    return parameters | defaults


def _aliases(
    parameters: Mapping[str, Parameter],
    effects: Sequence[Effect],
    groupings: Sequence[Grouping],
) -> Aliases:
    covered: dict[str, list[str]] = {}
    for name, parameter in parameters.items():
        for key in parameter.keys:
            covered.setdefault(key, []).append(name)
    terms = {f"b_{label}": own.coefficients for own in effects for label in own.labels}
    for g in groupings:
        scales = dict(zip(g.columns, g.scales, strict=True))
        for effect, label in ((own, label) for own in g.effects for label in own.labels):
            terms[f"sd_{g.name}__{label}"] = tuple(dict.fromkeys(scales[c] for c in effect.columns))
    covered |= {name: list(own) for name, own in terms.items() if name not in covered}
    for grouping in groupings:
        for columns in grouping.correlated:
            for pair in itertools.combinations(columns, 2):
                site = correlation_site(grouping, columns)
                covered.setdefault(correlation_site(grouping, pair), [site])
    return Aliases(covered, terms)
