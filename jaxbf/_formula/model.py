"""The `Model` that `formula` makes."""

import itertools
import numbers
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import pandas as pd

from jaxbf._errors import ModelError, suggest
from jaxbf._formula.contrasts import Basis
from jaxbf._formula.design import Designer
from jaxbf._formula.exact import refuse_exact_fit
from jaxbf._formula.hints import Aliases, explain_intercept, spell_call
from jaxbf._formula.jzs import Block
from jaxbf._formula.mixed import MixedModel
from jaxbf._formula.predictors import Predictor, correlation_site, read_predictor
from jaxbf._formula.response import read_conditions
from jaxbf._formula.syntax import Syntax
from jaxbf._formula.terms import Effect, Grouping
from jaxbf._model import Model
from jaxbf._model.expressions import normalise, parse_expression
from jaxbf._model.hypotheses import read_interval
from jaxbf._model.regions.conditions import names_in, parse_condition
from jaxbf._model.wording import brief, name_bounds
from jaxbf.results._display import Printable, Report


class Source(NamedTuple):
    """What a model was read from."""

    designer: Designer
    syntax: Syntax
    family: str

    def predictors(self, designer: Designer) -> list[Predictor]:
        """That of the mean and those of other parameters, in a designer's rows."""
        mean = read_predictor(designer, self.syntax, "", self.family == "cumulative")
        return [mean, *(read_predictor(designer, own, own.response) for own in self.syntax.others)]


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
    _description: dict[str, str]
    _source: Source
    _aliases: Aliases
    _effects: tuple[Effect, ...]
    _blocks: tuple[Block, ...]
    _bases: tuple[Basis, ...]
    _build_fn: Callable[[Any], "FormulaModel"]

    @property
    def levels(self) -> dict[str, tuple[str, ...]]:
        return {grouping.name: grouping.factor.levels for grouping in self._groupings}

    @property
    def priors_from_data(self) -> frozenset[str]:
        """Internal: the parameters whose prior is a default that these data shaped."""
        return frozenset(name for name, prior in self.fn.priors.items() if prior.from_data)

    @property
    def origin(self) -> object:
        """Internal: as `Model.origin`. Under the priors of JZS, each sub-model has its own."""
        return self._blocks or self.fn

    def fix(self, /, **sites: Any) -> Self:
        """As `Model.fix`. The null of a fixed effect keeps that effect's group-level slopes.

        To fix one correlation of three or more terms is to condition their prior on it.
        """
        for name in (name for name in sites if name in self._correlations):
            others = {other: value for other, value in sites.items() if other != name}
            if not isinstance(sites[name], numbers.Real):
                raise ModelError(f"fix({name}={sites[name]!r}): give a number between -1 and 1.")
            model = self.fix(**others) if others else self
            return model.restrict(f"{_quoted(name)} = {float(sites[name])!r}")
        self._require_parameters("fix", sites)
        return super().fix(**sites)

    def restrict(self, condition: str | None = None, /, **sites: tuple[Any, Any]) -> Self:
        """As `Model.restrict`."""
        if condition is not None:
            self._require_testable(names_in(parse_condition(condition)))
        joint = {name for block in self._blocks if block.names[1:] for name in block.names}
        # These have no prior of their own to cut, but one with other parameters.
        for name in (name for name in list(sites) if name in {*self._correlations, *joint}):
            low, high = read_interval(name, sites.pop(name))
            parts = (x for x in (low, name, high) if x is not None)
            text = " < ".join(_quoted(x) if isinstance(x, str) else repr(x) for x in parts)
            return self.restrict(text).restrict(condition, **sites)
        self._require_parameters("restrict", sites)
        return super().restrict(condition, **sites)

    def without(self, *terms: str) -> Self:
        """As `Model.without`."""
        effects = [self._find_effect(term) for term in terms]
        if not effects:
            raise ModelError(f"Name a term to leave out. {suggest('', self._term_labels)}")
        nested = self.fix(**{name: 0 for _, names in effects for name in names})
        labels = dict.fromkeys(label for label, _ in effects)
        return nested._replace(_notes=(*self._notes, f"without {' and '.join(labels)}"))

    def free_terms(self) -> dict[str, frozenset[str]]:
        """Internal: as `Model.free_terms`. An intercept counts only if it stands alone."""
        free = [own for own in self._effects if not self.fixed.keys() >= set(own.coefficients)]
        free = [own for own in free if own.columns != ("Intercept",)] or free
        if not free:
            raise ModelError(
                f"{self.name} has no fixed term to test. Add one to the formula, or write y ~ 0 + "
                "Intercept to test the mean."
            )
        return {own.labels[0]: own.variables for own in free}

    def notes_on_terms(self) -> tuple[str, ...]:
        """Internal: as `Model.notes_on_terms`."""
        notes, terms = [], self.free_terms()
        for label, variables in terms.items():
            places = {
                place: None
                for own in self._effects
                if own.labels[0] in terms and variables < own.variables
                for variable, place in own.off_centre.items()
                if variable not in variables
            }
            notes += [f"{label} is tested where {' and '.join(places)}"] * bool(places)
        return tuple(notes)

    @property
    def _groupings(self) -> list[Grouping]:
        return [*self.fn.groupings, *(g for own in self.fn.others for g in own.groupings)]

    @property
    def _term_labels(self) -> list[str]:
        return [own.labels[0] for own in self._effects]

    @property
    def _correlations(self) -> list[str]:
        """The correlations that are part of a larger matrix."""
        return [
            correlation_site(grouping, pair)
            for grouping in self._groupings
            for columns in grouping.correlated
            for pair in itertools.combinations(columns, 2)
            if len(columns) > 2
        ]

    def _find_effect(self, term: Any) -> tuple[str, tuple[str, ...]]:
        """A term's label and its coefficients, whatever its spaces and the order of its parts."""
        if not isinstance(term, str):
            raise ModelError(f"Give each term as a string of its own, and not as {term!r}.")

        def parts(text: str) -> list[str]:
            return sorted(re.sub(r"[\s`]", "", normalise(text)).split(":"))

        for effect in self._effects:
            if parts(term) in map(parts, effect.labels):
                return effect.labels[0], effect.coefficients
        if term.strip() in ("1", "Intercept") and "Intercept" in self.fn.coefficients:
            return "Intercept", ("Intercept",)
        hint = " To drop a group-level term, fix its sd at 0." * ("|" in term)
        raise ModelError(
            f"{self.name} has no fixed term {term!r}. {suggest(term, self._term_labels)}{hint}"
        )

    def _require_testable(self, names: Sequence[str]) -> None:
        """Refuse the names in a condition that look like parameters and cannot be tested."""
        known = [own for own in self.fn.priors if not own.startswith("L_")]
        known += [*self._correlations, *["b_Intercept"] * ("Intercept" in known)]
        known += [f"b_{x.owner}_Intercept" for x in self.fn.others if x.intercept in known]
        for name in (name for name in names if name not in {*known, *self.inputs}):
            if name in (f"{kind}_{g.label}" for g in self._groupings for kind in "rz"):
                raise ModelError(
                    f"A condition cannot name {name!r}, since a formula's group effects may be "
                    "integrated out. Write the model in NumPyro, and pass it to jaxbf.Model."
                )
            if (meant := self._aliases.look_up(name)) or re.match("(b|sd|cor|L)_", name):
                hint = suggest(name, [own for own in meant if own in known] or known)
                raise ModelError(f"The condition names {name!r}, which is no parameter. {hint}")
        for basis in self._bases:
            basis.require_whole("restrict", dict.fromkeys(names, ...))

    def _derive(self, notes: Sequence[str], **fields: Any) -> Self:
        fn, fixed = fields.get("fn", self.fn), fields.get("_fixed", self._fixed)
        for block in fields.get("_blocks", self._blocks):
            fields["fn"] = fn = replace(fn, priors={**fn.priors, **block.priors(fixed)})
        return super()._derive(notes, **fields)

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
                    "in (x || group). To test one, name it as cor_group__a__b."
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
        if name in (f"{kind}_{g.label}" for g in self._groupings for kind in "rz"):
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

    @property
    def rows(self) -> Any:
        """Internal: as `Model.rows`."""
        return self._source.designer.table.to_frame()

    @property
    def categories(self) -> tuple[str, ...]:
        """Internal: as `Model.categories`."""
        return self.fn.categories

    @property
    def censored(self) -> bytes:
        """Internal: as `Model.censored`."""
        limits = self.fn.recording.censoring
        if limits is None:
            return b""
        own = np.column_stack([self.fn.y, limits.codes, limits.stop])[limits.codes != 0]
        return own[np.lexsort(own.T)].tobytes()

    def public_name(self, site: str) -> str:
        """Internal: the response as the data name it."""
        return parse_expression(site[1:-1]).name or site[1:-1]

    def for_rows(self, data: Any) -> Self:
        """Internal: as `Model.for_rows`. New levels of a group come after the known ones."""
        old, designer = self.fn, self._source.designer.on_rows(data)
        y, trials, recording, *_ = read_conditions(designer, *self._source[1:])
        if old.recording.censoring is not None:
            recording = recording._replace(censoring=old.recording.censoring.in_new_rows(len(y)))
        centres = [old.centres, *(own.centres for own in old.others)]
        mean, *others = (
            own._replace(fixed=own.fixed + own.centres - known, centres=known)
            for own, known in zip(self._source.predictors(designer), centres, strict=True)
        )
        fn = replace(
            self.generative().fn,
            y=y,
            trials=trials,
            recording=recording,
            others=tuple(others),
            offset=mean.offset,
            fixed=mean.fixed,
            groupings=mean.groupings,
        )
        return self._replace(fn=fn)

    def with_dataset(self, dataset: Any) -> Self:
        """Internal: the model of another frame, under the priors that it has now."""
        other = self._build_fn(dataset)
        if list(other.fn.priors) != list(self.fn.priors):
            raise ModelError(
                f"The frame gives the parameters {list(other.fn.priors)}, and the formula's own "
                f"data give {list(self.fn.priors)}. Give its predictors the same levels."
            )
        mine, theirs = self.fn.categories, other.fn.categories
        if mine[: len(theirs)] != theirs and self._source.family == "cumulative":
            raise ModelError(
                f"The frame's response has the categories {theirs}, and the formula's own data "
                f"have {mine}. Number them alike."
            )
        # The priors of JZS follow the predictors.
        priors = other.fn.priors if self.unit else self.fn.priors
        fn = replace(other.fn, priors=priors, categories=mine)
        changed = self._replace(fn=fn, dropped_rows=other.dropped_rows, _blocks=other._blocks)
        return changed._derive([]) if self.unit else changed._replanned()

    @property
    def description(self) -> dict[str, str]:
        """Internal: as `Model.description`."""
        return self._description

    def label_axes(self) -> dict[str, tuple[tuple[str, ...], ...]]:
        """Internal: group effects, by level and term, as in brms."""
        return {
            f"{kind}_{g.label}": (
                g.factor.levels,
                tuple(column.removeprefix(f"{g.owner}_" * bool(g.owner)) for column in g.columns),
            )
            for g in self._groupings
            for kind in "rz"
        }

    def sort_sites(self, sites: Iterable[str]) -> dict[str, tuple[str, ...]]:
        """Internal: those of brms's summary, which leaves out the centred intercepts."""
        sites = list(sites)
        slopes = [name for name in sites if name.startswith("b_")]
        slopes.sort(key=lambda name: not name.endswith("Intercept"))
        sections = {"Regression coefficients": slopes}
        for g in self._groupings:
            pairs = (pair for own in g.correlated for pair in itertools.combinations(own, 2))
            title = f"Group-level parameters: {g.name}, with {len(g.factor.levels):,} levels"
            sections.setdefault(title, []).extend(
                [*g.scales, *(correlation_site(g, x) for x in pairs)]
            )
        extras = [name for name in self.fn.family.extras if name != "Intercept"]
        sections["Further distributional parameters"] = extras
        found = {
            k: tuple(dict.fromkeys(x for x in own if x in sites)) for k, own in sections.items()
        }
        return {title: own for title, own in found.items() if own}

    @property
    def working_sites(self) -> frozenset[str]:
        """Internal: Cholesky factors and standardised effects."""
        return frozenset([*self._matrix_names, *(f"z_{g.label}" for g in self._groupings)])

    @property
    def _matrix_names(self) -> dict[str, str]:
        """For each Cholesky factor, the name under which its prior is given."""
        blocks = [(g, columns) for g in self._groupings for columns in g.correlated]
        return {
            correlation_site(g, columns): "__".join(
                [f"cor_{g.name}", *columns * (sum(own.name == g.name for own, _ in blocks) > 1)]
            )
            for g, columns in blocks
            if len(columns) > 2
        }

    def describe_priors(self) -> dict[str, str]:
        """Internal: as `Model.describe_priors`, under the names that users know."""
        names = self._matrix_names
        return {names.get(name, name): text for name, text in super().describe_priors().items()}

    def _name_priors(self) -> dict[str, str]:
        def with_value(match: re.Match) -> str:
            word = match[0]
            return f"{word}={brief(self.inputs[word])}" if word in self.inputs else word

        texts = self._stated_priors()
        return {name: re.sub(r"\b\w+\b(?![(=])", with_value, text) for name, text in texts.items()}

    def _stated_priors(self) -> dict[str, str]:
        texts = {name: prior.text for name, prior in self.fn.priors.items()}
        for name, ends in self.restricted.items():
            texts[name] = texts.get(name, "its prior") + name_bounds(*ends)
        return texts

    def _report(self) -> Report:
        priors = self._stated_priors()
        priors |= {name: f"fixed at {brief(value)}" for name, value in self.fixed.items()}
        inputs = ", ".join(f"{name} = {brief(value)}" for name, value in self.inputs.items())
        text = self._description["formula"]
        facts = [("formula", text)] * (not self.name.startswith(text)) + self._facts
        facts += [("condition", own) for own in self.conditions]
        names = [self._matrix_names.get(name, name) for name in priors]
        table = pd.DataFrame({"parameter": names, "prior": list(priors.values())})
        return Report(self.name, facts + [("inputs", inputs)] * bool(inputs), table=table)


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[^\W\d][\w.:]*", name) else f"`{name}`"
