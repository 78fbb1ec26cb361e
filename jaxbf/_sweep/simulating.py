"""Simulate data sets, and hand them to models as a column of inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxbf._checks import validate
from jaxbf._errors import ModelError
from jaxbf._estimate.fit import Fit, fit
from jaxbf._estimate.sides import model_of
from jaxbf._estimators.job import Job
from jaxbf._model import Cells, Model, trace_models
from jaxbf._model.simulation import trace_data, trace_simulator
from jaxbf._verbs.priors import prior_of

Data = dict[str, np.ndarray]
"""Each observed site's values, perhaps with the data set as a leading axis."""

_MAX_NUMBERS = 2**28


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


def align(data: Data, wanted: Data, names: tuple[str, str], num_axes: int = 0) -> Data:
    """One model's data, after ``num_axes`` leading axes, under another model's sites."""
    pairs = {name: name for name in wanted}
    if len(data) == len(wanted) == 1:
        pairs = dict(zip(wanted, data, strict=True))

    def shapes(found: Data, skip: int) -> dict[str, Any]:
        return {name: values.shape[skip:] for name, values in found.items()}

    if shapes(data, num_axes) != {pairs[name]: own for name, own in shapes(wanted, 0).items()}:
        raise ModelError(
            f"{names[0]} observes {shapes(data, num_axes)} and {names[1]} observes "
            f"{shapes(wanted, 0)}. To share simulated data they need the same sites and shapes."
        )
    return {name: data[pairs[name]] for name in wanted}


def require_same_rows(first: Data, second: Data, names: tuple[str, str]) -> None:
    """Raise unless two models hold the same values in the same order."""
    for name, values in align(first, second, names).items():
        if not np.allclose(values, second[name], rtol=3e-7, atol=0, equal_nan=True):
            raise ModelError(
                f"{names[0]} and {names[1]} observe different data, or the same in another order, "
                "so simulated data cannot stand for both. Give them the same rows, on one scale."
            )


def require_valid(job: Job, model: Model, drawn: Data) -> None:
    """Raise if a model rejects all of a few data sets of its own, as under a negative scale."""
    columns = {model.data_input(site): stack[:4] for site, stack in drawn.items()}
    observing = model.observing({site: stack[0] for site, stack in drawn.items()})
    for part in trace_models([observing], columns, min(map(len, columns.values())))[0]:
        validate(job.programs, part, failures={})


def require_room(data: Data, count: int) -> None:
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


def simulate(job: Job, source: Model | Fit, keys: np.ndarray) -> Data:
    """A data set for each of the (count, 2) keys, from a prior or a posterior predictive."""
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
    (simulator, args), _ = (
        model.unconditioned()
        .generative()
        .traced(lambda call, args: trace_simulator(call, args, shapes), purpose="simulate")
    )
    points = np.hstack(
        [keys, *(draws.reshape(len(keys), -1) for draws in given.values())], dtype=float
    )
    return job.programs.evaluate(Cells(simulator, tuple(args)), points, "data")
