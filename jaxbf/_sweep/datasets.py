"""The user's own data sets, as the leading axis of a grid."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbf._errors import ModelError, suggest
from jaxbf._estimate.sides import Source
from jaxbf._model import Model
from jaxbf._model.cells import DATASET, Dataset
from jaxbf._model.inputs import is_number, tidy
from jaxbf._sweep.grid import Grid
from jaxbf._sweep.simulating import model_to_simulate


def lay_out_datasets(
    datasets: Any, sources: Sequence[Source], grid: Grid | None
) -> tuple[list[Model], Grid, dict[str, np.ndarray]]:
    """The models, the grid with its new axis, and the columns of inputs.

    Data alone become columns like any other. Frames, ragged data, and data that are crossed with
    priors become one column of whole data sets, each traced by itself and pooled within itself.
    """
    if not isinstance(datasets, list | tuple) or not datasets:
        raise TypeError(
            "datasets takes a list, with a dictionary of inputs for each data set, or for a "
            "formula a frame. Give it at least one."
        )
    models, count = [model_to_simulate(source) for source in sources], len(datasets)
    crossed = (grid or Grid({}, False)).with_datasets(count)
    columns = crossed.columns()
    index = columns.pop(DATASET)
    if all(isinstance(each, Mapping) for each in datasets) and not all(
        model.takes_frames for model in models
    ):
        _require_same_keys(datasets, models, columns)
        stacks = {key: tidy([tidy(dataset[key]) for dataset in datasets]) for key in datasets[0]}
        if grid is None and all(map(is_number, stacks.values())):
            return models, crossed, stacks
    whole = np.fromiter((Dataset(at, dataset) for at, dataset in enumerate(datasets)), object)
    return models, crossed, {DATASET: whole[index]} | columns


def _require_same_keys(
    datasets: Sequence[Mapping], models: Sequence[Model], columns: Mapping
) -> None:
    known = list(dict.fromkeys(name for model in models for name in model.inputs))
    for at, dataset in enumerate(datasets):
        if not dataset or dataset.keys() != datasets[0].keys():
            raise ModelError(
                f"Data set {at} has the keys {list(dataset)}, and the first has "
                f"{list(datasets[0])}. Give each the same inputs, and at least one."
            )
    for key in datasets[0]:
        if key not in known:
            raise ModelError(f"The data sets' key {key!r} is not an input. {suggest(key, known)}")
        if key in columns:
            raise ModelError(f"{key!r} is in both the grid and the data sets. Leave it in one.")
