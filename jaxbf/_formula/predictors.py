"""The linear predictor of the mean, or of another parameter, and the parameters in it."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxbf._formula.contrasts import Basis
from jaxbf._formula.design import Designer
from jaxbf._formula.hints import Aliases
from jaxbf._formula.priors import Parameter
from jaxbf._formula.syntax import Syntax
from jaxbf._formula.terms import Effect, Grouping


class Predictor(NamedTuple):
    """One formula's design, under brms's names.

    Attributes
    ----------
    owner
        The parameter that it predicts, or nothing for the mean.
    fixed : (row, coefficient)
        Less its ``centres``, which are 0 unless the formula has an intercept.
    """

    owner: str
    coefficients: tuple[str, ...]
    fixed: np.ndarray
    centres: np.ndarray
    offset: np.ndarray
    groupings: tuple[Grouping, ...]
    effects: tuple[Effect, ...]
    bases: tuple[Basis, ...]

    @property
    def intercept(self) -> str:
        return f"Intercept_{self.owner}" if self.owner else "Intercept"

    def parameters(self, defaults: Mapping[str, Parameter]) -> dict[str, Parameter]:
        """As in brms, a class's prior reaches only the predictor that it is given for."""
        suffix = f"_{self.owner}" * bool(self.owner)
        found = {
            name: defaults[name]
            if name == self.intercept
            else Parameter((name, f"b{suffix}"), None)
            for name in self.coefficients
        }
        for g in self.groupings:
            for site in g.scales:
                found[site] = defaults["sd"]._replace(keys=(site, f"sd_{g.label}", f"sd{suffix}"))
            for columns in g.correlated:
                keys = "__".join([f"cor_{g.name}", *columns]), f"cor_{g.name}", "cor"
                found[correlation_site(g, columns)] = Parameter(keys, "lkj(1)")
        return found


def correlation_site(grouping: Grouping, columns: Sequence[str]) -> str:
    """The site of an LKJ matrix: its one correlation, or else its Cholesky factor."""
    return "__".join([f"{'cor' if len(columns) == 2 else 'L'}_{grouping.name}", *columns])


def read_predictor(
    designer: Designer, syntax: Syntax, owner: str = "", has_thresholds: bool = False
) -> Predictor:
    """The predictor in the designer's rows. Thresholds take the place of an intercept."""
    is_centred, prefix = () in syntax.terms, f"{owner}_" * bool(owner)
    # brms codes factors as beside an intercept after 0 + Intercept, though not inside a bar.
    design = designer.design(
        syntax.terms, is_centred or any("Intercept" in term for term in syntax.terms)
    )
    columns = dict(list(design.columns.items())[has_thresholds:])
    names = [f"b_{prefix}{column}" for column in columns]
    fixed = np.column_stack([np.zeros((designer.table.size, 0)), *columns.values()])
    centres = np.array([is_centred * own.mean() for own in fixed.T])
    if is_centred and not has_thresholds:
        names[0], centres[0] = f"Intercept_{owner}" if owner else "Intercept", 0

    def named(texts: Sequence[str]) -> tuple[str, ...]:
        return tuple(prefix + text for text in texts)

    def owned(effect: Effect) -> Effect:
        variables = frozenset(named(list(effect.variables)))
        places = {prefix + name: place for name, place in effect.off_centre.items()}
        labels, own = named(effect.labels), named(effect.columns)
        return Effect(labels, variables, own, effect.is_categorical, places)

    groupings = [
        Grouping(
            g.name,
            g.factor,
            dict(zip(named(list(g.columns)), g.columns.values(), strict=True)),
            tuple(map(named, g.correlated)),
            tuple(map(owned, g.effects)),
            tuple(site.replace(f"sd_{g.name}__", f"sd_{g.name}__{prefix}", 1) for site in g.scales),
            owner,
        )
        for g in designer.groupings(syntax.bars)
    ]
    return Predictor(
        owner,
        tuple(names),
        fixed - centres,
        centres,
        designer.offset(syntax.offsets),
        tuple(groupings),
        tuple(map(owned, design.effects)),
        tuple(Basis(b.column, tuple(f"b_{n}" for n in named(b.names))) for b in design.bases),
    )


def list_aliases(parameters: Mapping[str, Parameter], predictors: Sequence[Predictor]) -> Aliases:
    """The names of classes, terms and pairs of correlated terms, with what each covers."""
    covered: dict[str, list[str]] = {}
    for name, parameter in parameters.items():
        for key in parameter.keys:
            covered.setdefault(key, []).append(name)
    effects = [effect for own in predictors for effect in own.effects]
    groupings = [grouping for own in predictors for grouping in own.groupings]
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
