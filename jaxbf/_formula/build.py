"""`formula`: a brms-style mixed model, as a `Model`."""

import functools
import itertools
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import jax
import numpy as np
import pandas as pd

from jaxbf._errors import ModelError, suggest
from jaxbf._formula.contrasts import Basis
from jaxbf._formula.design import Designer, Grouping
from jaxbf._formula.exact import refuse_exact_fit
from jaxbf._formula.expressions import parse_expression
from jaxbf._formula.hints import Aliases, explain_intercept, spell_call
from jaxbf._formula.likelihood.collapsed import cross_products
from jaxbf._formula.likelihood.families import FAMILIES, default_priors, read_family
from jaxbf._formula.likelihood.layout import lay_out
from jaxbf._formula.mixed import MixedModel, correlation_site
from jaxbf._formula.priors import Parameter, assign_priors
from jaxbf._formula.syntax import Syntax, parse_formula
from jaxbf._model import Model
from jaxbf._model.wording import brief, name_bounds
from jaxbf.results._display import Printable, Report


class FormulaModel(Printable, Model):
    """A `Model` made by `formula`.

    Attributes
    ----------
    levels
        For each grouping factor, its levels in the order of the draws of ``r_<factor>``.
    num_dropped
        The rows that were left out for a missing value.
    """

    fn: MixedModel
    num_dropped: int
    takes_frames = is_always_defined = True
    _facts: list[tuple[str, str]]
    _aliases: Aliases
    _bases: tuple[Basis, ...]
    _build_fn: Callable[[Any], "FormulaModel"]

    @property
    def levels(self) -> dict[str, tuple[str, ...]]:
        return {grouping.name: grouping.factor.levels for grouping in self.fn.groupings}

    @property
    def priors_from_data(self) -> frozenset[str]:
        """Internal: the parameters whose prior is a default that these data shaped."""
        return frozenset(name for name, prior in self.fn.priors.items() if prior.from_data)

    def fix(self, /, **sites: Any) -> Self:
        """As `Model.fix`. The null of a fixed effect keeps that effect's group-level slopes."""
        self._require_parameters("fix", sites)
        return super().fix(**sites)

    def restrict(self, /, **sites: tuple[Any, Any]) -> Self:
        """As `Model.restrict`."""
        self._require_parameters("restrict", sites)
        return super().restrict(**sites)

    def _require_parameters(self, verb: str, sites: Mapping[str, Any]) -> None:
        """Refuse what cannot be fixed or restricted, with a call that means the same and works."""
        priors, meant = self.fn.priors, dict[str, Any]()
        for name, value in sites.items():
            covered = [name] if name in priors else self._aliases.look_up(name)
            if not covered:
                raise ModelError(self._explain_absent(verb, name))
            is_matrix = verb == "fix" and name in priors and np.ndim(value) == 2
            if not is_matrix and any(own.startswith("L_") for own in covered):
                raise ModelError(
                    f"Cannot {verb} {name!r}: the correlations of three or more terms are one "
                    "matrix, with one prior. For a model without them, write the bar with ||, as "
                    "in (x || group). To drop only some, split it: (x | group) + (0 + z | group)."
                )
            meant |= dict.fromkeys(covered, value)
        for basis in self._bases:
            basis.require_whole(verb, meant)
        for name in (name for name in sites if name not in priors):
            raise ModelError(
                f"{name!r} is not the name of a parameter. Write {spell_call(verb, meant)}."
            )

    def _explain_absent(self, verb: str, name: str) -> str:
        names = [own for own in self.fn.priors if not own.startswith("L_")]
        if name == "b_Intercept" and "Intercept" in names:
            return f"{name!r} has no prior of its own. {explain_intercept(names)}"
        if name in (f"{kind}_{g.name}" for g in self.fn.groupings for kind in "rz"):
            return (
                f"{name!r} has no prior of its own. To remove these group effects, write "
                f"{spell_call('fix', dict.fromkeys(self._aliases.look_up(f'sd{name[1:]}'), 0))}."
            )
        return f"There is no parameter {name!r} to {verb}. {suggest(name, names)}"

    def require_finite_integral(self) -> None:
        """Internal: refuse a response that the terms fit exactly, unless others replace it."""
        if self.fn.response not in self._inputs:
            with jax.enable_x64(True):
                refuse_exact_fit(self.fn, self._inputs, self._fixed, self._restricted)

    def data_input(self, site: str) -> str:
        """Internal: the response is an input of the function itself."""
        return site if site == self.fn.response else super().data_input(site)

    def observing(self, data: Mapping[str, np.ndarray]) -> Self:
        """Internal: as `Model.observing`."""
        return self._replace(_inputs=self._inputs | dict(data))

    def suited_to(self, stacks: Mapping[str, np.ndarray]) -> Self:
        """Internal: as `Model.suited_to`."""
        return self._replace(fn=self.fn.suited_to(stacks[self.fn.response]))

    def generative(self) -> Self:
        """Internal: the model with its group effects as parameters."""
        return self._replace(fn=replace(self.fn, sums=None, layout=None, levels=None))

    def integrated(self, rule: int) -> Self:
        """Internal: as `Model.integrated`."""
        fn = self.fn.integrated(self.fn.response not in self._inputs, rule)
        return (
            self if fn is self.fn or fn.priors.keys() <= self.fixed.keys() else self._replace(fn=fn)
        )

    def expanded(self, centred: Collection[str]) -> Self:
        """Internal: as `Model.expanded`."""
        return self if (fn := self.fn.expanded()) is self.fn else self._replace(fn=fn)

    def with_dataset(self, dataset: Any) -> Self:
        """Internal: the model of another frame, under the priors that it has now."""
        other = self._build_fn(dataset)
        if list(other.fn.priors) != list(self.fn.priors):
            raise ModelError(
                f"The frame gives the parameters {list(other.fn.priors)}, and the formula's own "
                f"data give {list(self.fn.priors)}. Give its predictors the same levels."
            )
        fn = replace(other.fn, priors=self.fn.priors)
        return self._replace(fn=fn, dropped_rows=other.dropped_rows)

    def _name_priors(self) -> dict[str, str]:
        def with_value(match: re.Match) -> str:
            word = match[0]
            return f"{word}={brief(self.inputs[word])}" if word in self.inputs else word

        texts = {name: prior.text for name, prior in self.fn.priors.items()}
        for name, ends in self.restricted.items():
            texts[name] = texts.get(name, "its prior") + name_bounds(*ends)
        return {name: re.sub(r"\b\w+\b(?![(=])", with_value, text) for name, text in texts.items()}

    def _report(self) -> Report:
        priors = {name: prior.text for name, prior in self.fn.priors.items()}
        priors |= {name: f"fixed at {brief(value)}" for name, value in self.fixed.items()}
        inputs = ", ".join(f"{name} = {brief(value)}" for name, value in self.inputs.items())
        table = pd.DataFrame({"parameter": list(priors), "prior": list(priors.values())})
        return Report(self.name, self._facts + [("inputs", inputs)] * bool(inputs), table=table)


def formula(
    text: str,
    data: Any,
    *,
    family: str = "gaussian",
    priors: Mapping[str, Any] | None = None,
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
        By class (``"sd"``), group (``"sd_subj"``) or parameter (``"sd_subj__so"``, ``"b_so"``):
        a string such as ``"normal(0, effect_sd, lb=0)"``, a NumPyro distribution, or a function
        from inputs to one. Slopes need one; other parameters have brms's defaults.
    inputs
        Values for the names that the priors use. A grid can vary any of them.
    link
        ``"probit"`` for binary data; the default is brms's.
    contrasts
        For a factor's column: ``"treatment"`` (the default), ``"sum"``, ``"helmert"``, ``"poly"``,
        ``"orthonormal"``, or a matrix with a row for each level. An entry for a column that the
        formula does not use is ignored, so that a smaller model can share the dictionary.

    Raises
    ------
    ModelError
        Naming the column, prior or part of the formula that is wrong.
    """
    options: dict[str, Any] = {"priors": priors, "inputs": inputs, "contrasts": contrasts}
    for option, value in options.items():
        if value is not None and not (
            isinstance(value, Mapping) and all(isinstance(k, str) for k in value)
        ):
            raise ModelError(
                f"{option} must be a dictionary with names as its keys, but is {value!r}."
            )
    syntax, (name, link) = parse_formula(text), read_family(family, link)
    designer = Designer(syntax, data, contrasts or {})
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
    aliases = _aliases(parameters, design.terms, groupings)
    assigned = assign_priors(parameters, priors or {}, list(inputs or {}), aliases)

    by_size = tuple(sorted(groupings, key=lambda grouping: -grouping.size))
    sums = None
    if name in ("gaussian", "lognormal"):
        sums = cross_products((np.log(y) if name == "lognormal" else y) - offset, fixed, by_size)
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
    model.may_read_types = any(map(callable, (priors or {}).values()))
    model._build_fn = functools.partial(formula, text, family=family, link=link, **options)
    model._aliases = aliases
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
        for basis in model._bases:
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
        for column in grouping.columns:
            site = f"sd_{grouping.name}__{column}"
            parameters[site] = sd._replace(keys=(site, f"sd_{grouping.name}", "sd"))
        for columns in grouping.correlated:
            keys = "__".join([f"cor_{grouping.name}", *columns]), f"cor_{grouping.name}", "cor"
            parameters[correlation_site(grouping, columns)] = Parameter(keys, "lkj(1)")
    return parameters | defaults


def _aliases(
    parameters: Mapping[str, Parameter],
    terms: Mapping[str, Sequence[str]],
    groupings: Sequence[Grouping],
) -> Aliases:
    covered: dict[str, list[str]] = {}
    for name, parameter in parameters.items():
        for key in parameter.keys:
            covered.setdefault(key, []).append(name)
    prefixes = [("b_", terms), *((f"sd_{g.name}__", g.terms) for g in groupings)]
    for prefix, own in prefixes:
        for label, columns in own.items():
            covered.setdefault(prefix + label, [prefix + column for column in columns])
    for grouping in groupings:
        for columns in grouping.correlated:
            for pair in itertools.combinations(columns, 2):
                site = correlation_site(grouping, columns)
                covered.setdefault(correlation_site(grouping, pair), [site])
    return Aliases(covered)
