"""The mass of a prior: estimated where factors reshape it, and checked where it is in doubt."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxbf._checks import OUT_OF_TIME, judge, undefined_priors
from jaxbf._errors import ModelError
from jaxbf._estimate.fit import Fit
from jaxbf._estimate.sides import Side
from jaxbf._estimate.steps import solve
from jaxbf._estimate.table import Table
from jaxbf._estimators import policy
from jaxbf._estimators.job import Job
from jaxbf._estimators.modes import starts
from jaxbf._model import Model, Part
from jaxbf._model.lineage import ancestors
from jaxbf._settings import NUTS

_CHECK_PRECISION = 0.005


def _side_of(job: Job, side: Side, parts: list[Part], num_rows: int) -> Side:
    result = Side(job, side.model, side.name, parts, num_rows)
    for index in range(len(parts)):
        result.validate(job, index)
    return result


def _split_declared(model: Model) -> tuple[set[str], set[str]]:
    """The sites of the prior that is to be renormalised, and those of the improper prior."""
    proper, improper = set[str](), set(model.improper)
    parents = model.parents() if model.declared else {}
    for factor in model.declared:
        sources = ancestors(parents, [factor])
        if sources & model.improper and not sources <= model.improper:
            raise ModelError(
                f"In {model.name}, the factor {factor!r} ties proper priors to an improper one, so "
                "it cannot be renormalised. Write it as a truncated prior, or use .restrict."
            )
        (improper if sources and sources <= model.improper else proper).update(sources, [factor])
    return proper, improper


def prior_of(model: Model) -> Model | None:
    """The part of a model's prior that has to be renormalised, if there is one."""
    model = model.all_cases()
    if model.region and model.unit and model.unit not in model.fixed:
        # The region's mass is the same at every value of the unit.
        model = model.fix(**{model.unit: 1.0})
    kept = _split_declared(model)[0]
    return model.keeping(kept) if kept else None


def mass_of(job: Job, side: Side) -> Side | None:
    """The side that integrates a prior with its declared factors, if it has any."""
    parts = [own for part in side.parts if (m := prior_of(part.model)) for own in part.for_model(m)]
    return _side_of(job, side, parts, len(side.table.cell_of_row)) if parts else None


def split_into_cases(job: Job, side: Side) -> Side:
    """A large model's side, as one for each piece of its region. Each then has a single mode."""
    if not side.parts or isinstance(side.source, Fit):
        return side
    if side.parts[0].cells.density.dim <= policy.SMALL_DIM:
        return side
    by_part = [part.model.cases() for part in side.parts]
    if len(by_part[0]) == 1 or len(set(map(len, by_part))) > 1:
        return side
    first, *others = (
        [
            own
            for part, model in zip(side.parts, models, strict=True)
            for own in part.for_model(model)
        ]
        for models in zip(*by_part, strict=True)
    )
    whole = Side(job, side.model, side.name, first, len(side.table.cell_of_row))
    whole.cases = [_side_of(job, side, own, len(side.table.cell_of_row)) for own in others]
    whole.table.cases = [case.table for case in whole.cases]
    return whole


def require_region(job: Job, mass: Side) -> None:
    """Refuse a condition that no climb comes to meet, at a grid's extremes."""
    for part in (own for own in mass.parts if own.model.region and own.model.region.has_walls):
        for cell in part.extremes() if part.cells.density.dim else ():
            block = job.lone_block(part.cells.take([cell]), 0)
            if not starts.search(job, block)[1].all():
                raise ModelError(
                    f"In {part.describe(cell)}, no values of the parameters were found that meet "
                    "the condition. Check the direction of each comparison."
                )


def require_normalised(job: Job, side: Side) -> None:
    """Integrate the priors whose mass is in doubt, at a grid's extremes, and refuse any but 1."""
    for part in side.parts:
        blocks, model = part.cells.density.blocks, part.model
        undefined = undefined_priors(job.programs, part)
        doubtful = undefined | {block.name for block in blocks if block.is_doubtful}
        if doubtful and model.declared:
            doubtful -= _split_declared(model.unconditioned())[0]
        if not (doubtful := doubtful - model.fixed.keys()):
            continue
        # Each prior is judged given its parents, unless it is they that make it invalid.
        kept = doubtful | (ancestors(model.parents(), undefined) if undefined else set())
        few = part.only(part.extremes())
        mass = _side_of(job, side, few.for_model(model.keeping(kept)), few.cells.size)
        strict = replace(job, sampler=NUTS(), method=None, precision=_CHECK_PRECISION)
        solve(strict, [mass], share_draws=False)
        names = ", ".join(map(repr, sorted(doubtful)))
        if any(OUT_OF_TIME[0] in mass.table.problems_at(row) for row in range(few.cells.size)):
            side.table.doubts = OUT_OF_TIME
            return
        _judge_mass(few, mass.table, names, bool(undefined))
        if mass.table.problems:
            side.table.doubts += judge({"prior_mass": math.nan, "prior_sites": names})


def _judge_mass(few: Part, mass: Table, names: str, is_undefined: bool) -> None:
    remedy = (
        "Its arguments are invalid for some values of its parents: give those priors that keep "
        "them valid."
        if is_undefined
        else "Look for a missing constant or Jacobian, a point mass (compare two models instead), "
        "a mixture that needs support=, or, before NumPyro 0.23, a SimplexToOrderedTransform "
        "whose anchor is not 0."
    )
    for cell, (log_mass, variance) in enumerate(zip(mass.log_ml, mass.variance, strict=True)):
        problems = mass.problems_at(cell)
        if not abs(log_mass) <= 5 * np.sqrt(variance) + (0.1 if problems else 0.002):
            raise ModelError(
                f"In {few.describe(cell)}, the prior of {names} does not integrate to 1: the log "
                f"of its mass comes out as {log_mass:.3g}. {remedy}"
            )


def require_shared_improper(job: Job, sides: Sequence[Side], is_nested: bool) -> None:
    """Refuse improper priors whose constant does not cancel between the sides."""
    if not (names := frozenset.union(*(side.improper for side in sides))):
        return
    listed = ", ".join(map(repr, sorted(names)))
    if len(sides) == 1 or any(side.improper != names for side in sides):
        raise ModelError(
            f"The improper prior on {listed} has an arbitrary constant, which cancels only in the "
            "ratio of models that all have it and name it in .allow_improper. Compare such "
            "models, or give it a proper prior."
            + ' Under priors="jzs", a test of the mean is written y ~ 0 + Intercept.'
            * ("Intercept" in names and any(side.parts and side.model.unit for side in sides))
        )
    if is_nested:
        return
    first, *others = (_profile_improper(job, side) for side in sides)
    for other in others:
        if first.shape != other.shape or not np.allclose(first, other, rtol=1e-9, equal_nan=True):
            raise ModelError(
                f"The models differ in their improper prior on {listed}, so its constant does not "
                "cancel. Give it the same shape, support and factors in each."
            )


def _profile_improper(job: Job, side: Side) -> np.ndarray:
    """The improper sites' values and log prior at a few points, in a few rows."""
    profile = []
    for row in np.unique(np.linspace(0, len(side.table.cell_of_row) - 1, 4).astype(int)):
        part = next(part for part in side.parts if row in part.rows)
        one = part.only(part.cell_of_row[part.rows == row])
        model = part.model.unconditioned()
        (prior,) = one.for_model(model.keeping(_split_declared(model)[1]))
        # Each site draws by its name, since the models may list them in any order.
        points = np.hstack(
            [
                np.random.default_rng(list(b.name.encode())).normal(size=(3, b.stop - b.start))
                for b in prior.cells.density.blocks
            ]
        )
        values = job.programs.evaluate(prior.cells, points, "values")
        profile += [job.programs.spot_check(prior.cells, points)]
        profile += [values[name].ravel() for name in sorted(side.improper)]
    return np.concatenate(profile)
