"""`sensitivity`: a marginal likelihood or a Bayes factor at every cell of a grid."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbf._checks import warn_of
from jaxbf._estimate.job import open_job
from jaxbf._estimate.posing import pose
from jaxbf._estimate.sides import Side, Source, describe_method, factors_of
from jaxbf._estimate.solving import solve
from jaxbf._model.model import brief
from jaxbf._settings import NUTS, Method
from jaxbf._sweep.grid import read_grid
from jaxbf.results import Sensitivity


def sensitivity(
    numerator: Source,
    denominator: Source | None = None,
    *,
    grid: Any,
    share_draws: bool = True,
    method: Method = None,
    sampler: NUTS | None = None,
    precision: float = 0.02,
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
    share_draws
        Sample a few anchor cells and reweight their draws to the rest, adding anchors wherever
        that falls short. With ``False`` every cell has chains of its own.
    precision
        The Monte Carlo standard error to reach in every cell, on the log scale.
    method, sampler, seed, progress
        As in `marginal_likelihood`.

    Raises
    ------
    ModelError
        Before any sampling, for a key that changes no model or a value that a model cannot take.
    """
    layout = read_grid(grid)
    columns, shape = layout.columns(), layout.shape
    sources = [numerator] if denominator is None else [numerator, denominator]
    with open_job(sampler, seed, progress, method, precision) as job:
        sides = pose(job, sources, columns, share_draws)
        solve(job, sides, share_draws)
    top, bottom = sides[0], None if denominator is None else sides[1]
    cell_problems, problems = _gather_problems(sides, columns)
    result = Sensitivity(
        grid=layout.values,
        is_table=layout.is_table,
        log_ml=np.full(shape, np.nan) if top.improper else top.log_ml.reshape(shape),
        factors=factors_of(sides),
        log_bf=None if bottom is None else (top.log_ml - bottom.log_ml).reshape(shape),
        mcse=np.sqrt(sum(side.variance for side in sides)).reshape(shape),
        cell_problems=cell_problems.reshape(shape),
        numerator=top.name,
        denominator=None if bottom is None else bottom.name,
        problems=problems,
        method=describe_method(sides),
        seed=job.seed,
        diagnostics={
            role: {
                name: value.reshape(shape) if isinstance(value, np.ndarray) else value
                for name, value in ({"mcse": np.sqrt(side.variance)} | side.diagnostics).items()
            }
            for role, side in zip(("numerator", "denominator"), sides, strict=False)
        },
    )
    warn_of(result.problems)
    return result


def _gather_problems(
    sides: Sequence[Side], columns: Mapping[str, np.ndarray]
) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each cell's problems as text, and one sentence for each kind that occurs."""
    texts = np.full(len(sides[0].log_ml), "", dtype=object)
    kinds: dict[tuple[str, str], tuple[str, list[int]]] = {}
    for side in sides:
        for row, problems in sorted(side.problems.items()):
            for code, text in problems:
                texts[row] = f"{texts[row]} {side.name}: {text}".lstrip()
                kinds.setdefault((side.name, code), (text, []))[1].append(row)
    summaries = []
    for (name, _), (text, rows) in kinds.items():
        where = ", ".join(f"{key}={brief(column[rows[0]])}" for key, column in columns.items())
        others = f" and {len(rows) - 1:,} more of the {len(texts):,} cells" if len(rows) > 1 else ""
        summaries.append(f"{name}, at {where}{others}: {text}")
    return texts, tuple(summaries)
