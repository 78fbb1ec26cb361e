"""`simulate`: draws from a prior or a posterior predictive distribution."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from jaxbf._checks import validate, warn_of
from jaxbf._errors import ModelError
from jaxbf._estimate.fit import Fit, fit
from jaxbf._estimate.sides import model_of
from jaxbf._estimators.job import Job, open_job
from jaxbf._model import Cells, Model, trace_models
from jaxbf._model.simulation import data_shapes, trace_data, trace_simulator
from jaxbf._verbs.priors import prior_of
from jaxbf.results import Simulations

Data = dict[str, np.ndarray]
"""Each observed site's values, perhaps with the data set as a leading axis."""

_MAX_NUMBERS, _MAX_DATASETS = 2**28, 1_000_000
_STREAM = 2**35


def simulate(
    model_or_fit: Model | Fit, *, data: Any = None, num_draws: int = 1000, seed: int | None = None
) -> Simulations:
    """Data sets from a model's prior predictive distribution, or from a fit's posterior one.

    Parameters
    ----------
    data
        Other rows to simulate: a frame of predictors for a formula, and otherwise a dictionary of
        inputs. A subject or item that a fit has seen keeps its effects, and a new one gets new
        effects. In a NumPyro model, the new ones are the entries that a site gains at its end.
    num_draws
        The number of data sets, each with parameters of its own.
    seed
        By default a fresh one, which the result records.

    Returns
    -------
    Simulations
        A dictionary with a (draw, ...) array for each observed site, or a formula's response.

    Raises
    ------
    ModelError
        If the model cannot be simulated, as with a factor or an improper prior.
    """
    count, model = read_count("num_draws", num_draws), model_to_simulate(model_or_fit)
    is_fit = isinstance(model_or_fit, Fit)
    with open_job(None, seed, progress=False) as job:
        own, rng = own_data(job, model, needs_prior=not is_fit), job.stream(_STREAM)
        keys = rng.integers(2**32, size=(count, 2))
        if isinstance(model_or_fit, Fit):
            keys[:, 0] = np.resize(rng.permutation(model_or_fit.diverging.size), count)
        drawn = draw_data(job, model_or_fit, keys, data)
        if not is_fit:
            _require_valid_inputs(job, model, data, drawn)
        is_discrete = model.unconditioned().read_sites(
            lambda found, _: {name: found[name]["fn"].support.is_discrete for name in drawn}
        )
    for name in (name for name, values in drawn.items() if np.isnan(values).all()):
        raise ModelError(f"Every draw of {name!r} is NaN. Check the inputs of {model.name}.")
    result = Simulations()
    for name, values in drawn.items():
        is_whole = is_discrete[name] and bool(np.all(np.abs(values) < 2**53))
        result[model.public_name(name)] = values.astype(int if is_whole else float)
    result.observed = {model.public_name(n): x for n, x in own.items() if data is None}
    result.name, result.categories = model.name, model.categories
    result.is_posterior, result.seed = is_fit, job.seed
    warn_of([f"The fit: {text}" for text in getattr(model_or_fit, "problems", ())])
    return result


def _require_valid_inputs(job: Job, model: Model, data: Any, drawn: Data) -> None:
    """Raise if the inputs give a distribution an argument that it cannot take."""
    if model.takes_frames:
        # NumPyro checks plain numbers itself, and a formula's likelihood is slow to compile.
        model.untraced().read_sites(lambda *_: None)
    elif data is None or all(value is not None for value in data.values()):
        require_valid(job, model if data is None else model.for_rows(data), drawn)


def read_count(option: str, count: Any) -> int:
    """Check a number of data sets."""
    if not isinstance(count, Real) or not 1 <= float(count) <= _MAX_DATASETS or count % 1:
        raise ValueError(f"{option}={count!r}: give a whole number from 1 to {_MAX_DATASETS:,}.")
    return int(float(count))


def model_to_simulate(source: Any) -> Model:
    """The model behind an argument that cannot be a finished estimate."""
    if (model := model_of(source)) is None:
        raise ModelError(
            f"The marginal likelihood of {source.name} is of one data set. Give the model itself."
        )
    return model


def own_data(job: Job, model: Model, needs_prior: bool) -> Data:
    """The data that a model came with. Raises if others cannot be simulated or put in for them."""
    model = model.unconditioned()
    ((part,),) = trace_models([model], {}, 1)
    density, reason = part.cells.density, ""
    if density.factors:
        reason = f"its likelihood has the factor {density.factors[0]!r}. Write that with obs="
    elif needs_prior and (model.improper or not density.has_prior):
        reason = "it has an improper prior. Give every site a proper one"
    elif needs_prior and model.declared:
        reason = "its prior has factors. Write them as truncated priors, or use .restrict"
    if reason:
        raise ModelError(f"Data cannot be simulated for {model.name}: {reason}.")
    (reader, args), slots = model.traced(trace_data, purpose="data")
    found = job.programs.evaluate(Cells(reader, tuple(args)), np.zeros((1, 1)), "data")
    data = {name: values[0] for name, values in found.items()}
    sources = [
        name
        for name, slot in slots.items()
        if slot + 1 in reader.graph.inputs_reaching(["data"], {})
    ]
    if len(sources) == len(data):
        _require_unused(model.observing(data), sources)
    return data


def _require_unused(model: Model, inputs: Sequence[str]) -> None:
    """Refuse a model that reads its response other than through ``obs=``."""
    columns = {name: model.inputs[name] for name in inputs}
    columns = {name: own[None] for name, own in columns.items() if isinstance(own, np.ndarray)}
    ((part,),) = trace_models([model], columns, 1)
    for name in part.settings:
        raise ModelError(
            f"{model.name} uses its response {name!r} for more than obs=, and that use would not "
            "follow the simulated data. Pass what else it needs as another input, or write lagged "
            "responses with scan."
        )


def require_valid(job: Job, model: Model, drawn: Data) -> None:
    """Raise if a model rejects all of a few data sets of its own, as under a negative scale."""
    columns = {model.data_input(site): stack[:4] for site, stack in drawn.items()}
    observing = model.observing({site: stack[0] for site, stack in drawn.items()})
    for part in trace_models([observing], columns, min(map(len, columns.values())))[0]:
        validate(job.programs, part, failures={})


def require_room(data: Mapping[str, Any], count: int) -> None:
    """Refuse more simulated values than the limit."""
    if (total := count * sum(values.size for values in data.values())) > _MAX_NUMBERS:
        raise ModelError(
            f"{count:,} data sets would hold {total:,} values, and the limit is {_MAX_NUMBERS:,}. "
            "Make several calls, with different seeds."
        )


def _draw_from_region(job: Job, model: Model) -> dict[str, np.ndarray]:
    """(chain, draw, ...) draws from the prior of the sites that a condition bears on."""
    prior = prior_of(model)
    assert prior is not None and model.region is not None
    ((part,),) = trace_models([prior], {}, 1)
    if part.cells.density.dim:
        found = fit(prior, seed=job.seed, progress=False).draws
    else:
        found = job.programs.evaluate(part.cells, np.zeros((1, 0)), "values")
        found = {name: own[None] for name, own in found.items()}
    kept = {*model.region.charts, *(block.name for block in part.cells.density.blocks)}
    return {name: own for name, own in found.items() if name in kept}


def draw_data(job: Job, source: Model | Fit, keys: np.ndarray, rows: Any = None) -> Data:
    """A data set for each of the (count, 2) keys, of the model's own design or of other rows."""
    model, draws = model_to_simulate(source), dict[str, Any]()
    if isinstance(source, Fit):
        draws = dict(source.draws)
    elif model.region:
        draws = _draw_from_region(job, model)
    given = {
        name: (flat := own.reshape(-1, *own.shape[2:]))[keys[:, 0] % len(flat)]
        for name, own in draws.items()
        if isinstance(own, np.ndarray)
    }
    shapes = {name: draws.shape[1:] for name, draws in given.items()}
    model = model.unconditioned().generative()
    observed = model.read_sites(lambda found, _: data_shapes(found))
    (simulator, args), _ = (model if rows is None else model.for_rows(rows)).traced(
        lambda call, args: trace_simulator(call, args, shapes, observed), purpose="simulate"
    )
    require_room(simulator.graph.shapes["data"], len(keys))
    points = np.hstack(
        [keys, *(draws.reshape(len(keys), -1) for draws in given.values())], dtype=float
    )
    return job.programs.evaluate(Cells(simulator, tuple(args)), points, "data")
