"""`sensitivity`: a marginal likelihood or a Bayes factor at every cell of a grid."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from jaxbf._checks import warn_of
from jaxbf._estimate.sides import Source
from jaxbf._settings import NUTS, Method
from jaxbf._sweep.datasets import lay_out_datasets
from jaxbf._sweep.grid import read_grid
from jaxbf._sweep.running import Sweep
from jaxbf.results import Sensitivity


def sensitivity(
    numerator: Source,
    denominator: Source | None = None,
    *,
    grid: Any = None,
    datasets: Sequence[Any] | Mapping[Any, Any] | None = None,
    share_draws: bool = True,
    checkpoint: str | os.PathLike | None = None,
    devices: Any = None,
    method: Method = None,
    sampler: NUTS | None = None,
    precision: float = 0.02,
    max_seconds: float | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Sensitivity:
    """The Bayes factor, or one model's marginal likelihood, over a grid of inputs.

    Parameters
    ----------
    numerator, denominator
        Models, fits or marginal likelihoods. A grid key reaches every model that has an input of
        that name; to hold one side still, pass its marginal likelihood.
    grid
        A dictionary of input names and their values, which are crossed, or a data frame with a
        row for each point.
    datasets
        A list with a dictionary of inputs for each data set, or for a formula a frame. It adds the
        leading axis ``dataset``, alone or before the grid's. In a dictionary of data sets, the keys
        label that axis.
    share_draws
        Sample a few anchor cells and reweight their draws to the rest, adding anchors wherever
        that falls short. With ``False`` every cell has draws of its own.
    checkpoint
        A folder for finished cells. The same call resumes from it, and `load` reads it.
    devices
        A list of JAX devices, or how many to use. By default all, and under ``jax.distributed``
        those of every process, each of which must make this call.
    precision
        The Monte Carlo standard error to reach in every cell, on the log scale.
    method, sampler, max_seconds, seed, progress
        As in `marginal_likelihood`.

    Raises
    ------
    ModelError
        Before any sampling, for a key that changes no model, a value that a model cannot take,
        or a checkpoint of another sweep.
    """
    sources: Sequence[Source] = [numerator] if denominator is None else [numerator, denominator]
    if datasets is None:
        layout = read_grid(grid)
        columns = layout.columns()
    else:
        priors = None if grid is None else read_grid(grid)
        sources, layout, columns = lay_out_datasets(datasets, sources, priors)
        share_draws = share_draws and grid is not None
    sweep = Sweep(method, sampler, precision, seed, progress, checkpoint, devices, max_seconds)
    with sweep.open_job() as job:
        result = sweep.run(job, sources, layout, columns, share_draws)
    warn_of(result.problems)
    return result
