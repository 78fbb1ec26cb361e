"""`influence`: the derivative of a log Bayes factor in each scalar input."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import softmax

from jaxbf._checks import warn_of
from jaxbf._errors import ModelError, suggest
from jaxbf._estimate.anchors import Anchors
from jaxbf._estimate.perturbation import Perturbations
from jaxbf._estimate.sides import Side, Source
from jaxbf._estimate.slopes import UNKNOWN, Differences, SlopePool
from jaxbf._estimate.steps import solve
from jaxbf._estimate.table import describe, terms_of
from jaxbf._estimators.job import Job, open_job
from jaxbf._model import Part
from jaxbf._model.inputs import is_number
from jaxbf._settings import NUTS, Method
from jaxbf._verbs.problem import set_up
from jaxbf.core._slopes import Slope, add_slopes
from jaxbf.results import Influence

_NOT_SMOOTH = (
    "The derivative cannot be estimated from one set of draws, since this input is at the edge of "
    "its range, or moves a point at which the density jumps. Vary it with jaxbf.sensitivity."
)


class _Row(NamedTuple):
    """An input at one value, and the sides that have it at that value."""

    label: str
    name: str
    value: float
    sides: list[Side]


def influence(
    numerator: Source,
    denominator: Source | None = None,
    *,
    inputs: Sequence[str] | None = None,
    method: Method = None,
    sampler: NUTS | None = None,
    precision: float = 0.02,
    max_seconds: float | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Influence:
    """How fast the log Bayes factor, or one log marginal likelihood, changes with each input.

    One run gives the derivative in every scalar input, and so shows which priors to vary.

    Parameters
    ----------
    numerator, denominator
        Models, fits or marginal likelihoods. An input changes in both models if it has the same
        value in both, and otherwise each gets a row. A marginal likelihood stays as it is.
    inputs
        The names of the inputs. By default all that are one number, except counts and switches.
    precision
        The Monte Carlo standard error to reach in a slope times its input's value, or times 1
        if that is 0. For an input so influential that a smaller change moves the posterior by a
        standard deviation, it applies to the slope times that change.
    method, sampler, max_seconds, seed, progress
        As in `marginal_likelihood`.

    Raises
    ------
    ModelError
        Before any sampling, if there is no such input, or one that is named has no derivative.
    """
    sources = [numerator] if denominator is None else [numerator, denominator]
    with open_job(sampler, seed, progress, method, precision, max_seconds=max_seconds) as job:
        sides = set_up(job, sources, {})
        names, skipped, moved = _choose_inputs(job, sides, inputs)
        slopes = _estimate(job, moved, names)
    rows, found, problems, texts = _list_rows(sides, names), [], dict[str, None](), []
    for row in rows:
        used = [side for side in row.sides if row.name in _inputs_of(side, slopes)]
        total = add_slopes(
            [(1 if x is sides[0] else -1, _total(x, row.name, slopes)) for x in used]
        )
        found.append((total.slope, np.sqrt(total.variance)))
        own = [f"{side.name}: {p.text}" for side in used for p in side.table.problems_at()]
        own = own or [f"{row.label}: {_NOT_SMOOTH}"] * bool(np.isnan(found[-1]).any())
        problems |= dict.fromkeys(own)
        texts.append(" ".join(own))
    models = describe([side.table for side in sides])
    provenance = describe([side.table for side in moved]) | job.provenance
    result = Influence(
        inputs=tuple(row.label for row in rows),
        value=np.array([row.value for row in rows]),
        slope=np.array(found)[:, 0],
        mcse=np.array(found)[:, 1],
        input_problems=np.array(texts, object),
        skipped=tuple(skipped),
        numerator=sides[0].name,
        denominator=None if denominator is None else sides[1].name,
        problems=tuple(problems),
        diagnostics={side.name: side.table.summary() for side in moved},
        **provenance | {key: models[key] for key in ("priors", "descriptions")},
    )
    warn_of(result.problems)
    return result


def _choose_inputs(job: Job, sides: Sequence[Side], given: Any) -> tuple[list, list, list[Side]]:
    """The inputs that have a derivative, those that have none, and the sides that they change."""
    models = [side.model for side in sides if side.parts]
    known = list(dict.fromkeys(name for model in models for name in model.inputs))
    scalars = [
        name
        for name in known
        if all(_is_scalar(m.inputs[name]) for m in models if name in m.inputs)
    ]
    names = scalars if given is None else [given] if isinstance(given, str) else [*given]
    for name in (name for name in names if name not in known):
        raise ModelError(f"{name!r} is not an input of any model. {suggest(str(name), known)}")
    candidates = [name for name in dict.fromkeys(names) if name in scalars]
    densities = {
        term: Perturbations(job.programs, term.parts[0], candidates)
        for term in terms_of(sides)
        if term.parts
    }
    usable = [name for name in candidates if all(x.is_continuous(name) for x in densities.values())]
    for name in (name for name in names if given is not None and name not in usable):
        raise ModelError(
            f"The input {name!r} is not one number that can change gradually, so there is no "
            "derivative with respect to it. Vary it with jaxbf.sensitivity."
        )
    if not usable:
        raise ModelError(
            "No model has an input that is one number and can change gradually. Give the priors' "
            'parameters names, as in priors={"b": "normal(0, b_sd)"} with inputs={"b_sd": 0.5}, or '
            "make them arguments of your NumPyro function."
        )
    moved = [
        side
        for side in sides
        if side.parts and any(densities[term].values.keys() & usable for term in terms_of([side]))
    ]
    return usable, [name for name in candidates if name not in usable], moved


def _is_scalar(value: Any) -> bool:
    return is_number(value) and value.ndim == 0 and bool(np.isfinite(value))


def _estimate(job: Job, sides: Sequence[Side], names: list[str]) -> dict[Side, dict[str, Slope]]:
    """The slopes of every integral that these sides are made of."""
    pools: dict[Side, SlopePool] = {}
    pieces = {term for side in sides if side.cases for term in (side, *side.cases)}

    def pool_fn(side: Side, anchors: Anchors, part: Part, add_fn: Callable) -> SlopePool:
        pools[side] = SlopePool(anchors, part, add_fn, names, side in pieces)
        return pools[side]

    if sides:
        solve(job, sides, against=1, pool_fn=pool_fn)
    slopes = {side: pool.slopes for side, pool in pools.items()}
    for term in (term for term in terms_of(sides) if term not in pools):
        own = Differences(job.programs, term.parts[0], names)
        # The time may have run out before a term was begun.
        is_sampled = term.parts[0].cells.density.dim
        slopes[term] = dict.fromkeys(own.values, UNKNOWN) if is_sampled else own.exact()
    return slopes


def _inputs_of(side: Side, slopes: dict[Side, dict[str, Slope]]) -> set[str]:
    return {name for term in terms_of([side]) for name in slopes.get(term, ())}


def _total(side: Side, name: str, slopes: dict[Side, dict[str, Slope]]) -> Slope:
    """A side's slope: the mean over the pieces of its region, less that of its prior's mass."""
    pieces, zero = [side, *side.cases], add_slopes([])
    own = [slopes[piece].get(name, zero) for piece in pieces]
    total = own[0]
    if side.cases:
        log_ml, variance = (
            np.array([x.table.column(key)[0] for x in pieces]) for key in ("log_ml", "variance")
        )
        total = add_slopes(list(zip(shares := softmax(log_ml), own, strict=True)))
        gaps = np.array([x.slope for x in own]) - total.slope
        total = total._replace(further=total.further + (shares * gaps) ** 2 @ variance)
    return add_slopes([(1, total), (-1, slopes[side.mass].get(name, zero))]) if side.mass else total


def _list_rows(sides: Sequence[Side], names: Sequence[str]) -> list[_Row]:
    rows = []
    for name in names:
        owners = [side for side in sides if side.parts and name in side.model.inputs]
        values = [float(side.model.inputs[name]) for side in owners]
        if len(set(values)) == 1:
            rows.append(_Row(name, name, values[0], owners))
        else:
            roles = zip(("numerator", "denominator"), values, owners, strict=True)
            rows += [_Row(f"{name} ({role})", name, x, [side]) for role, x, side in roles]
    return rows
