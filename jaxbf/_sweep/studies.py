"""`calibrate` and `design_analysis`: Bayes factors over simulated data sets."""

import dataclasses
import math
import os
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from jaxbf._checks import warn_of
from jaxbf._errors import ModelError
from jaxbf._estimate.fit import Fit
from jaxbf._estimators.job import Job
from jaxbf._model import Model, describe_pair
from jaxbf._settings import NUTS, Method
from jaxbf._sweep.alignment import align, require_same_rows
from jaxbf._sweep.grid import Grid
from jaxbf._sweep.running import Sweep
from jaxbf._verbs import simulation
from jaxbf._verbs.simulation import Data
from jaxbf.results import Calibration, DesignAnalysis, Study

_STREAM = 2**33


def calibrate(
    numerator: Model,
    denominator: Model,
    *,
    num_datasets: int = 500,
    prior_odds: float = 1.0,
    simulate_from: Model | Sequence[Model] | None = None,
    checkpoint: str | os.PathLike | None = None,
    devices: Any = None,
    method: Method = None,
    sampler: NUTS | None = None,
    precision: float = 0.05,
    max_seconds: float | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Calibration:
    """Check by simulation that a Bayes factor means what it says.

    Each data set comes from one of the two models, chosen by the prior odds, with parameters from
    its prior. If all is well, the posterior probability of the numerator then averages to its prior
    probability (Schad, Nicenboim, Bürkner, Betancourt & Vasishth 2023).

    Parameters
    ----------
    numerator, denominator
        Models of the same data. Their observed sites are simulated and replaced, and all else,
        such as the design, stays as it is.
    prior_odds
        Of the numerator over the denominator.
    simulate_from
        A pair of models to simulate from instead, or one to stand for the numerator: to see what
        a wrong prior does.
    precision
        The error to reach in each log Bayes factor. It is looser than for a single one.
    checkpoint, devices, method, sampler, max_seconds, seed, progress
        As in `sensitivity`.

    Raises
    ------
    ModelError
        If a model cannot be simulated, as with a factor or an improper prior.
    """
    count = simulation.read_count("num_datasets", num_datasets)
    if not isinstance(prior_odds, Real) or not 0 < float(prior_odds) < math.inf:
        raise ValueError(f"prior_odds={prior_odds!r}: give a positive number.")
    fitted = [simulation.model_to_simulate(source) for source in (numerator, denominator)]
    sources: Any = fitted if simulate_from is None else simulate_from
    sources = list(sources) if isinstance(sources, list | tuple) else [sources, fitted[1]]
    if len(sources) != 2:
        raise ModelError("simulate_from takes a model for the numerator, or a pair of models.")
    sweep = Sweep(method, sampler, precision, seed, progress, checkpoint, devices, max_seconds)
    with sweep.open_job() as job:
        truth = job.stream(_STREAM, 0).random(count) < prior_odds / (1 + prior_odds)
        fields = _study(sweep, job, fitted, sources, np.where(truth, 0, 1))
    result = Calibration(**fields, truth=truth.astype(int), prior_odds=float(prior_odds))
    warn_of(result.problems)
    return result


def design_analysis(
    numerator: Model,
    denominator: Model,
    *,
    truth: Model | Fit,
    num_datasets: int = 500,
    threshold: float = 10.0,
    checkpoint: str | os.PathLike | None = None,
    devices: Any = None,
    method: Method = None,
    sampler: NUTS | None = None,
    precision: float = 0.05,
    max_seconds: float | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> DesignAnalysis:
    """The Bayes factors to expect from a design (Schönbrodt & Wagenmakers 2018).

    Parameters
    ----------
    numerator, denominator
        As in `calibrate`.
    truth
        A model, whose free parameters are drawn from its prior for each data set; or a fit, for its
        posterior predictive. A pilot's fit is simulated in the numerator's rows, with new effects
        for new subjects and items.
    threshold
        The Bayes factor, either way, that counts as evidence.
    precision, checkpoint, devices, method, sampler, max_seconds, seed, progress
        As in `calibrate`.
    """
    count = simulation.read_count("num_datasets", num_datasets)
    DesignAnalysis.check_threshold(threshold)
    fitted = [simulation.model_to_simulate(source) for source in (numerator, denominator)]
    model = simulation.model_to_simulate(truth)
    sweep = Sweep(method, sampler, precision, seed, progress, checkpoint, devices, max_seconds)
    with sweep.open_job() as job:
        fields = _study(sweep, job, fitted, [truth], np.zeros(count, int))
    result = DesignAnalysis(
        **fields,
        truth=f"the posterior of {model.name}" if isinstance(truth, Fit) else model.name,
        true_side=_find_true_side(model, fitted),
        threshold=float(threshold),
    )
    warn_of(result.problems)
    return result


def _find_true_side(truth: Model, fitted: Sequence[Model]) -> str | None:
    """The model that the truth is a case of: the smaller, if it is a case of both."""

    def closeness(model: Model) -> float:
        if model is truth:
            return math.inf
        fixed = truth.fixed
        holds = all(n in fixed and np.all(fixed[n] == value) for n, value in model.fixed.items())
        is_case = model.fn is truth.fn and holds and model.restricted in ({}, truth.restricted)
        is_case &= set(model.conditions) <= set(truth.conditions)
        return len(model.fixed) + len(model.restricted) + len(model.conditions) if is_case else -1

    top, bottom = map(closeness, fitted)
    return None if top == bottom else "numerator" if top > bottom else "denominator"


def _other_design(pilot: Model, seen: Data, planned: Model, wanted: Data) -> Any:
    """The rows of the planned study, if a pilot's fit is to be simulated in those."""
    if pilot.takes_frames and planned.takes_frames:
        is_same = all(map(np.array_equal, seen.values(), wanted.values()))
        return None if is_same else planned.rows
    shapes = ({name: values.shape for name, values in own.items()} for own in (seen, wanted))
    if pilot.fn is not planned.fn or next(shapes) == next(shapes):
        return None
    return planned.rows


def _study(
    sweep: Sweep, job: Job, fitted: Sequence[Model], sources: Sequence[Any], chosen: np.ndarray
) -> dict[str, Any]:
    """Simulate each data set from its chosen source, and compute its Bayes factor."""
    names = describe_pair(fitted[0], fitted[1])
    own = [simulation.own_data(job, model, any(model is s for s in sources)) for model in fitted]
    require_same_rows(own[0], own[1], names)
    simulation.require_room(own[0], len(chosen))
    keys = job.stream(_STREAM, 1).integers(2**32, size=(len(chosen), 2))
    data = {name: np.empty((len(chosen), *values.shape)) for name, values in own[0].items()}
    for index, source in enumerate(sources):
        model = simulation.model_to_simulate(source)
        design = None
        if is_other := not any(source is other for other in fitted):
            theirs = simulation.own_data(job, model, needs_prior=not isinstance(source, Fit))
            if isinstance(source, Fit):
                design = _other_design(model, theirs, fitted[0], own[0])
            if design is None and model.fn is not fitted[0].fn:
                require_same_rows(theirs, own[0], (model.name, names[0]))
        if np.any(rows := chosen == index):
            drawn = simulation.draw_data(job, source, keys[rows], design)
            if is_other and not isinstance(source, Fit):
                simulation.require_valid(job, model, drawn)
            for name, values in align(drawn, own[0], (model.name, names[0]), 1).items():
                data[name][rows] = values

    models, columns = [], dict[str, np.ndarray]()
    for model, name, wanted in zip(fitted, names, own, strict=True):
        stacks = align(data, wanted, names, 1)
        models.append(model.observing(wanted).suited_to(stacks).named(name))
        columns |= {model.data_input(site): stack for site, stack in stacks.items()}
    grid = Grid({}, False).with_datasets(np.arange(len(chosen)))
    found = sweep.run(job, models, grid, columns, share_draws=False, simulated=True)
    doubts = [text for source in sources if isinstance(source, Fit) for text in source.problems]
    problems = (*(f"The fit that made the data: {text}" for text in doubts), *found.problems)
    shared = (field.name for field in dataclasses.fields(Study))
    fields = {name: getattr(found, name) for name in shared if name != "datasets"}
    return fields | {"datasets": data, "problems": problems}
