"""One model over a grid of inputs. A single Bayes factor has a grid of one row."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from jaxbf._checks import Problem, clamped_cells, judge, observations, validate
from jaxbf._estimate.fit import Fit
from jaxbf._estimate.table import Table, entry_of
from jaxbf._estimators import bridge, policy, thermodynamic
from jaxbf._estimators.contract import GIVEN
from jaxbf._estimators.hierarchy.estimator import structure_of
from jaxbf._estimators.job import Job
from jaxbf._model import Density, Model, Part
from jaxbf.results import Fingerprint, MarginalLikelihood, Observations

# Among a table's non-centred sites, which checkpoints save, such names count the failed stand-ins.
_FAILED_FORM = "(form) "

Source: TypeAlias = Model | Fit | MarginalLikelihood


class Side:
    """A source, its traced parts, and its table, which numbers the cells part after part.

    Attributes
    ----------
    mass
        The side that integrates the prior, where factors are part of that.
    cases
        Where a region is integrated piece by piece, the sides of the pieces besides this one.
    """

    def __init__(
        self, job: Job, source: Source, name: str, parts: Sequence[Part], num_rows: int
    ) -> None:
        self.source, self.name, self.parts = source, name, list(parts)
        self.mass: Side | None = None
        self.cases: list[Side] = []
        self._job, self._stand_ins = job, dict[tuple[int, int], Part]()
        self.offsets = np.cumsum([0, *(part.cells.size for part in parts)])
        # Rows that no part covers share one last cell.
        cell_of_row = np.full(num_rows, self.offsets[-1])
        for part, offset in zip(parts, self.offsets, strict=False):
            cell_of_row[part.rows] = offset + part.cell_of_row
        methods = (
            "reweighting",
            f"bridge sampling ({'Warp-III' if bridge.settings_of(job).warp else 'normal'})",
            f"thermodynamic integration ({thermodynamic.settings_of(job).path} path)",
        )
        given = {"log_ml": 0.0, "variance": 0.0, "route": GIVEN}
        problems: tuple[Problem, ...] = ()
        if isinstance(source, MarginalLikelihood):
            self.table = Table(name, cell_of_row, (source.method, *methods), source.factors)
            self.table.details = dict(source.diagnostics)
            self.table.priors = dict(source.priors.get(source.name, {}))
            self.table.description = dict(source.descriptions.get(source.name, {}))
            given |= {"log_ml": source.log_ml, "variance": source.mcse**2}
            problems = tuple(Problem(text, text) for text in source.problems)
        else:
            factors = tuple(dict.fromkeys(n for p in parts for n in p.cells.density.factors))
            self.table = Table(name, cell_of_row, ("exact", *methods), factors)
            self.table.is_improper = bool(self.improper)
            self.table.description = self.model.description
        if self.table.size > self.offsets[-1]:
            self.table.enter(entry_of(self.offsets[-1:], given, {0: problems}))

    @property
    def model(self) -> Model:
        """The model of a side that is not a finished estimate."""
        model = model_of(self.source)
        assert model is not None
        return model

    @property
    def improper(self) -> frozenset[str]:
        """The sites whose improper prior is allowed."""
        return self.model.improper if self.parts else frozenset()

    @property
    def priors_from_data(self) -> tuple[str, ...] | None:
        """The sites whose default prior was computed from the data, if that is known."""
        source = self.source if isinstance(self.source, MarginalLikelihood) else self.model
        return None if source.priors_from_data is None else tuple(sorted(source.priors_from_data))

    def describe_priors(self) -> None:
        """Put the priors in the table: over a grid, those of its lowest and its highest cell."""
        ends: list[dict[str, str]] = []
        for part, at in zip(self.parts[:1] + self.parts[-1:], (0, -1), strict=False):
            levels = part.levels()
            if not ends or levels or len(self.parts) > 1:
                cell = np.lexsort(levels)[at] if levels else 0
                ends.append(part.model_at(cell).describe_priors())
        for site in dict.fromkeys(site for end in ends for site in end):
            first, *other = dict.fromkeys(end[site] for end in ends if site in end)
            self.table.priors[site] = first + "".join(f" (ranging to {text})" for text in other)

    def validate(self, job: Job, index: int, lenient: bool = False) -> None:
        """Check a part's inputs. Without parameters, that also gives its estimates.

        With ``lenient`` a cell that fails is flagged and left without an estimate.
        """
        part = self.parts[index]
        failures: dict[int, str] = {}
        log_joint = validate(job.programs, part, failures if lenient else None)
        if failures:
            texts = [
                (Problem("invalid", f"The data cannot be fitted: {why}"),)
                for why in failures.values()
            ]
            cells = self.offsets[index] + np.array(list(failures))
            self.table.enter(entry_of(cells, {"route": GIVEN}, dict(enumerate(texts)), passes=0))
        if part.cells.density.dim == 0:
            problems = {
                cell: judge({"clamped": 1, "clamped_site": site})
                for site, flags in clamped_cells(job.programs, part.cells).items()
                for cell in np.flatnonzero(flags).tolist()
            }
            columns = {"log_ml": log_joint, "variance": 0, "route": GIVEN}
            self.table.enter(entry_of(np.arange(*self.offsets[index:][:2]), columns, problems))

    def change_form(self, sites: frozenset[str]) -> None:
        """Non-centre these sites from now on, or with none, go on to the next stand-in."""
        self.table.non_centred |= sites or {f"{_FAILED_FORM}{self._num_failed_forms}"}

    @property
    def _num_failed_forms(self) -> int:
        return sum(name.startswith(_FAILED_FORM) for name in self.table.non_centred)

    def stand_in(self, index: int) -> Part:
        """A part with the same integrals, in the quickest form that has not failed."""
        job, part, number = self._job, self.parts[index], self._num_failed_forms
        if (index, number) not in self._stand_ins:
            model, density = part.model.integrated(number), part.cells.density
            settings = job.method, job.sampler, density, job.engine.vectorized
            if model is part.model and not number and policy.may_draw_effects(*settings):
                model = _with_standard_effects(model, density)
            if model is not part.model and not isinstance(self.source, Fit):
                part = part.in_form(model)
                job.stand_ins.add(part.cells.density)
            self._stand_ins[index, number] = part
        return self._stand_ins[index, number]

    def part_to_sample(self, index: int) -> Part:
        """Its `stand_in` if that is of use, and else non-centred wherever the table says so."""
        part, cells = self.parts[index], self.stand_in(index).cells
        is_other = cells.density in self._job.stand_ins
        if is_other and (cells.density.has_quadrature or structure_of(self._job, cells)):
            return self.stand_in(index)
        if sites := part.cells.density.centred & self.table.non_centred:
            self.parts[index] = part.in_form(part.model.non_centring(sites))
            # A fit's draws missed the neck.
            self.source = self.model
        return self.parts[index]

    def data(self, job: Job, row: int = 0) -> Observations | Fingerprint:
        """The data that the model observes in a row."""
        if isinstance(self.source, MarginalLikelihood):
            return self.source.observations
        cell = self.table.cell_of_row[row]
        index = np.searchsorted(self.offsets, cell, "right") - 1
        return observations(job.programs, self.parts[index], cell - self.offsets[index])


def _with_standard_effects(model: Model, density: Density) -> Model:
    """The form in which group effects are looked for. A small model keeps any integrated out."""
    if density.dim > policy.SMALL_DIM:
        return model.expanded(density.centred)
    size = sum(own.stop - own.start for own in density.blocks if own.name in density.centred)
    return model.non_centring(density.centred) if 2 * size >= density.dim else model


def model_of(source: Any) -> Model | None:
    """The model behind an argument of a verb, or ``None`` for a finished estimate."""
    if not isinstance(source, Model | Fit | MarginalLikelihood):
        hint = " Wrap it with its inputs: jaxbf.Model(fn, ...)." if callable(source) else ""
        if hasattr(source, "diverging"):
            hint = " Give loaded draws their model: jaxbf.Fit.from_draws(model, draws)."
        raise TypeError(
            "Expected a Model, a Fit or a marginal likelihood, but got "
            f"{type(source).__name__}.{hint}"
        )
    if isinstance(source, Fit):
        return source.part.model
    return source if isinstance(source, Model) else None
