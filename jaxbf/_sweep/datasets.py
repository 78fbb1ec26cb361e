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
from jaxbf._verbs.simulation import model_to_simulate


def lay_out_datasets(
    datasets: Any, sources: Sequence[Source], grid: Grid | None
) -> tuple[list[Model], Grid, dict[str, np.ndarray]]:
    """The models, the grid with its new axis, and the columns of inputs.

    Data alone become columns like any other. Frames, ragged data, and data that are crossed with
    priors become one column of whole data sets, each traced by itself and pooled within itself.
    """
    labels = None
    if isinstance(datasets, Mapping) and not any(map(is_number, map(tidy, datasets.values()))):
        labels, datasets = list(datasets), list(datasets.values())
    if not isinstance(datasets, list | tuple) or not datasets:
        raise TypeError(
            "datasets takes a list of data sets, or a dictionary of them by label. Each is a "
            "dictionary of inputs, or for a formula a frame. Give it at least one."
        )
    models, numbers = [model_to_simulate(source) for source in sources], np.arange(len(datasets))
    grid_alone = grid or Grid({}, False)
    crossed = grid_alone.with_datasets(labels or numbers)
    columns = grid_alone.with_datasets(numbers).columns()
    index, named = (
        columns.pop(DATASET),
        dict(zip(labels or numbers.tolist(), datasets, strict=True)),
    )
    if all(isinstance(each, Mapping) for each in datasets) and not all(
        model.takes_frames for model in models
    ):
        _require_same_keys(named, models, columns)
        stacks = {key: tidy([tidy(dataset[key]) for dataset in datasets]) for key in datasets[0]}
        if grid is None and all(map(is_number, stacks.values())):
            return models, crossed, stacks
    whole = np.fromiter((Dataset(*pair) for pair in named.items()), object)
    return models, crossed, {DATASET: whole[index]} | columns


def _require_same_keys(
    datasets: Mapping[Any, Mapping], models: Sequence[Model], columns: Mapping
) -> None:
    known = list(dict.fromkeys(name for model in models for name in model.inputs))
    first = next(iter(datasets.values()))
    for at, dataset in datasets.items():
        if not dataset or dataset.keys() != first.keys():
            raise ModelError(
                f"Data set {at} has the keys {list(dataset)}, and the first has "
                f"{list(first)}. Give each the same inputs, and at least one."
            )
    for key in first:
        if key not in known:
            raise ModelError(f"The data sets' key {key!r} is not an input. {suggest(key, known)}")
        if key in columns:
            raise ModelError(f"{key!r} is in both the grid and the data sets. Leave it in one.")
