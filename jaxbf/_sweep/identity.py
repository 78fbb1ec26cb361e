"""What makes a sweep the same sweep, on any hardware and under any version of JAX.

Code cannot be compared, so the models are known by their data, and by their densities at a few
points that the checkpoint keeps.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import numpy as np

from jaxbf._checks import inspect_at, place_points, scatter
from jaxbf._estimate.sides import Side
from jaxbf._estimators.job import Job
from jaxbf._model import Part
from jaxbf._model.inputs import flatten, is_number
from jaxbf._settings import NUTS
from jaxbf._sweep.grid import Grid
from jaxbf.results._sensitivity import labels

_NUM_PROBES = 3
_SETTINGS = "choice of settings"


class Inputs(NamedTuple):
    """The grid of a sweep, the inputs in its cells, and whether those are simulated data."""

    grid: Grid
    columns: Mapping[str, np.ndarray]
    is_simulated: bool


def _digest(arrays: Sequence[np.ndarray]) -> str:
    hasher = hashlib.blake2b(digest_size=16)
    for array in arrays:
        is_text = array.dtype == object
        hasher.update(repr(array.tolist() if is_text else array.shape).encode())
        hasher.update(b"" if is_text else np.ascontiguousarray(array, "<f8").tobytes())
    return hasher.hexdigest()


def _parts(sides: Sequence[Side]) -> list[Part]:
    return [part for side in sides for part in side.parts]


def _describe(sides: Sequence[Side], inputs: Inputs, settings: Any) -> dict[str, Any]:
    """What must match exactly, under the words that a refusal uses for it."""
    grid, columns, is_simulated = inputs
    values = [x if is_number(x) else labels(x) for x in grid.values.values()]
    models = [part.model for part in _parts(sides)]
    given = [side.table.log_ml[:1] for side in sides if not side.parts]
    arrays = [
        leaf
        for model in models
        for name, leaf in zip(*flatten(model.inputs)[:2], strict=True)
        if name not in columns
    ]
    # The last digits of simulated data vary with the hardware, so the densities speak for them.
    arrays += [own for key, own in columns.items() if not (is_simulated or key in grid.values)]
    return {
        "grid": [list(grid.values), grid.is_table, _digest(values)],
        _SETTINGS: settings,
        "model": [
            [len(side.parts) for side in sides],
            [[list(block[:4]) for block in part.cells.density.blocks] for part in _parts(sides)],
            [sorted([*model.declared, *model.improper]) for model in models],
            _digest([*given, *(side.table.cell_of_row for side in sides)]),
        ],
        "set of data or inputs": _digest(list(filter(is_number, arrays))),
    }


def _densities(job: Job, part: Part, points: np.ndarray) -> np.ndarray:
    cells = part.extremes()
    lanes = part.cells.take(np.repeat(cells, len(points))), np.tile(points, (len(cells), 1))
    found = inspect_at(job.programs, *lanes, np.zeros(()))
    return np.concatenate([found.log_prior, found.log_joint])


def identify(job: Job, sides: Sequence[Side], inputs: Inputs, settings: Any) -> dict[str, Any]:
    """The identity of a sweep, to be stored."""
    points = []
    for part in _parts(sides):
        noise, reach = scatter(np.random.default_rng(0), 64, part.cells.density.dim, widen=False)
        positions, heights = place_points(job.programs, part.cells.take([0]), noise, reach)
        # The highest points are those at which a small change is least likely to be swamped.
        points.append(positions[np.argsort(-heights)[:_NUM_PROBES]])
    densities = [_densities(job, *pair) for pair in zip(_parts(sides), points, strict=True)]
    return {"exact": _describe(sides, inputs, settings), "points": points, "densities": densities}


def find_difference(
    job: Job, sides: Sequence[Side], inputs: Inputs, settings: Any, stored: dict[str, Any]
) -> str | None:
    """The words for what differs between this sweep and a stored identity, if anything does."""
    exact, choice = dict(stored["exact"]), stored["exact"][_SETTINGS]
    # A setting that the checkpoint lacks had its default.
    exact[_SETTINGS] = choice | {"sampler": asdict(NUTS()) | choice["sampler"]}
    for what, own in _describe(sides, inputs, settings).items():
        if own != exact[what]:
            return what
    for part, points, expected in zip(
        _parts(sides), stored["points"], stored["densities"], strict=True
    ):
        found = _densities(job, part, points)
        if not np.allclose(found, expected, rtol=1e-11, atol=1e-9, equal_nan=True):
            return "model, or set of data"
    return None
