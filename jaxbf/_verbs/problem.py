"""Trace the models of a question, and refuse it if it is ill-posed."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbf._checks import (
    prepare_validation,
    require_defined,
    require_same_data,
    survives_tracing,
)
from jaxbf._errors import ModelError, suggest
from jaxbf._estimate.fit import Fit
from jaxbf._estimate.loop import grouped, prepare
from jaxbf._estimate.sides import Side, Source, model_of
from jaxbf._estimators import policy
from jaxbf._estimators.job import Job
from jaxbf._model import Part, describe_pair, trace_models
from jaxbf._model.cells import Dataset
from jaxbf._model.wording import brief
from jaxbf._verbs.defaults import Priors, require_stated_priors
from jaxbf._verbs.priors import (
    mass_of,
    require_normalised,
    require_region,
    require_shared_improper,
    split_into_cases,
)
from jaxbf.results import MarginalLikelihood


def set_up(
    job: Job,
    sources: Sequence[Source],
    columns: Mapping[str, np.ndarray],
    share_draws: bool = True,
    names: Sequence[str] = (),
    simulated: bool = False,
    is_nested: bool = False,
) -> list[Side]:
    """A side for each source, over the rows of ``columns``, checked and ready to be solved.

    With ``simulated`` the columns are data that all sources share, and a row that a model cannot
    take is flagged, not refused. With ``is_nested`` all are the first with some sites fixed, and
    share its programs.
    """
    if job.method is None:
        # Fresh proposals are quicker than a bridge from such draws.
        sources = [x.model if isinstance(x, Fit) and x.is_proposed else x for x in sources]
    sides = [split_into_cases(job, x) for x in _trace(job, sources, columns, names, is_nested)]
    alike = grouped((p.cells for side in sides for p in side.parts), lambda cells: cells.density)
    job.expect_cells(
        max((sum(1 if share_draws else c.size for c in own) for own in alike), default=1)
    )
    for side in sides:
        for index, part in enumerate(side.parts):
            prepare_validation(job.programs, part.cells)
            cells = side.stand_in(index).cells
            if cells is not part.cells and not cells.density.has_quadrature:
                prepare_validation(job.programs, cells)
                # A small model seldom needs its effects drawn.
                cells = cells if cells.density.dim > policy.SMALL_DIM else part.cells
            if cells.density.dim and not isinstance(side.source, Fit):
                # The sampler is too dear to compile for a question that may yet be refused.
                first = policy.first_estimator(job.method, job.sampler, cells.density)
                prepare(job, cells, first if first == "importance" else None)
            side.validate(job, index, lenient=simulated)
    if misled := [s for s in sides if not all(survives_tracing(job.programs, p) for p in s.parts)]:
        sources = [side.model.untraced() if side in misled else side.source for side in sides]
        return set_up(job, sources, columns, share_draws, names, simulated, is_nested)
    _require_effect(
        sides, {key: own for key, own in columns.items() if not isinstance(own[0], Dataset)}
    )
    for pair in () if simulated or is_nested else itertools.combinations(sides, 2):
        _require_same_data(job, *pair)
    require_shared_improper(job, sides, is_nested)
    for side in sides:
        if job.starts_from_prior and not all(p.cells.density.has_prior for p in side.parts):
            raise ModelError(
                f"{side.name} is a bare log density or has a flat site, so it has no prior to "
                "start from. Use Thermodynamic(path='reference'), or leave method out."
            )
        side.describe_priors()
    if not simulated:
        require_stated_priors([Priors(s.name, s.table.priors, s.priors_from_data) for s in sides])
    for side in sides:
        side.mass = mass_of(job, side)
        side.table.mass = side.mass.table if side.mass else None
        if side.mass:
            require_region(job, side.mass)
        require_normalised(job, side)
        for part in side.parts:
            require_defined(job.programs, part, job.precision)
    return sides


def _trace(
    job: Job,
    sources: Sequence[Source],
    columns: Mapping[str, np.ndarray],
    names: Sequence[str],
    is_nested: bool,
) -> list[Side]:
    num_rows = len(next(iter(columns.values()), [0]))
    models = [model for source in sources if (model := model_of(source)) is not None]
    known = list(dict.fromkeys(name for model in models for name in model.inputs))
    for key, column in columns.items():
        if key not in known and not isinstance(column[0], Dataset):
            raise ModelError(
                f"The grid key {key!r} is not an input of any model. {suggest(key, known)}"
            )
    own = (
        describe_pair(models[0], models[1], columns)
        if len(models) == 2
        else [m.name for m in models]
    )
    # A fit's draws have no coordinates for the sites that its model fixes.
    is_short = any(isinstance(source, Fit) and source.model.fixed for source in sources)
    share: Any = "never" if is_short else "always" if is_nested else "if cheap"
    parts = trace_models(models, columns, num_rows, share)
    traced = iter(zip(own, parts, strict=True))
    found = [(s.name, []) if isinstance(s, MarginalLikelihood) else next(traced) for s in sources]
    return [
        Side(job, source, names[at] if names else name, own_parts, num_rows)
        for at, (source, (name, own_parts)) in enumerate(zip(sources, found, strict=True))
    ]


def _require_effect(sides: Sequence[Side], columns: Mapping[str, np.ndarray]) -> None:
    for key in columns:
        if not any(_changes_density(side.parts, key) for side in sides):
            raise ModelError(
                f"The grid key {key!r} changes no model, so every cell would be the same. Check "
                "that the model uses this input, and that the site it feeds is not fixed."
            )


def _changes_density(parts: Sequence[Part], key: str) -> bool:
    """Whether an input reaches the density, or makes one that is not the same throughout."""
    if any(key in part.settings for part in parts):
        return True

    def others(part: Part) -> tuple:
        return tuple(brief(value) for name, value in part.static.items() if name != key)

    groups = grouped((part for part in parts if key in part.static), others)
    # A single value cannot be seen to change anything, and is taken on trust.
    return any(len(g) == 1 or not all(g[0].cells.same_as(p.cells) for p in g[1:]) for g in groups)


def _require_same_data(job: Job, first: Side, second: Side) -> None:
    """Compare the data in one row for each way in which the grid can change them."""
    kinds = {side.model.censored for side in (first, second) if side.parts} - {None}
    if len(kinds) > 1:
        raise ModelError(
            f"{first.name} and {second.name} observe different data: they do not censor the same "
            "values in the same way. Give both the same cens()."
        )
    variant = np.zeros((2, 2, len(first.table.cell_of_row)), int)
    for side, codes in zip((first, second), variant, strict=True):
        for index, part in enumerate(side.parts):
            reaching = part.cells.density.graph.inputs_reaching(part.cells.density.observed, {})
            varies = any(at + 1 in reaching for at in part.cells.varying)
            codes[0, part.rows], codes[1, part.rows] = index, part.cell_of_row * varies
    joint = np.ravel_multi_index(tuple(variant.reshape(4, -1)), variant.max(axis=-1).ravel() + 1)
    for row in np.unique(joint, return_index=True)[1].tolist():
        require_same_data(first.data(job, row), second.data(job, row), (first.name, second.name))
