"""Whether the density that is computed is the density that the user wrote."""

from typing import Any

import numpy as np

from jaxbf._checks.inputs import inspect_at, place_points, scatter
from jaxbf._engine import Programs
from jaxbf._errors import ModelError
from jaxbf._model import Cells, Part
from jaxbf._model.inputs import flatten

_NUM_POINTS = 256


def _probe(programs: Programs, cell: Cells, noise: np.ndarray, reach: Any) -> Any:
    return inspect_at(programs, cell.take(np.zeros(len(noise), int)), noise, np.asarray(reach))


def survives_tracing(programs: Programs, part: Part) -> bool:
    """Whether the model has the same density on traced inputs as on plain ones.

    It need not, if it asks an input for its type. That is looked into once for each structure.
    """
    if not part.model.may_read_types:
        return True
    cell, density, model = part.cells.take([0]), part.cells.density, part.model
    types = tuple(getattr(leaf, "dtype", None) for leaf in flatten(model.inputs)[1])
    key: Any = "survives tracing", getattr(model.fn, "__code__", type(model.fn)), types
    if key not in density.programs:
        try:
            plain = part.untraced(0) if model.inputs else cell
        except ModelError:
            # Such as 2.0 for the size of a plate. There is nothing to disagree with.
            plain = cell
        density.programs[key] = plain.density is density or _agree(programs, cell, plain)
    return density.programs[key]


def _agree(programs: Programs, traced: Cells, plain: Cells) -> bool:
    if [b[:4] for b in traced.density.blocks] != [b[:4] for b in plain.density.blocks]:
        return False
    noise, reach = scatter(np.random.default_rng(0), 16, traced.density.dim, widen=False)
    found = place_points(programs, traced, noise / 2, np.minimum(reach, 1.5))
    positions, expected = (x[np.isfinite(found[1])] for x in found)
    # The median ignores a point at which the two round differently on the way to an overflow.
    gaps = np.abs(programs.spot_check(plain, positions) - expected) / (1 + np.abs(expected))
    return not len(gaps) or bool(np.median(gaps) < 1e-9)


def undefined_priors(programs: Programs, part: Part) -> set[str]:
    """The sites whose prior has an invalid argument somewhere in its parents' typical range."""
    density = part.cells.density
    if 0 not in density.graph.inputs_reaching(["undefined"], {}):
        return set()
    noise, reach = scatter(np.random.default_rng(0), _NUM_POINTS, density.dim, widen=False)
    return {
        site
        for cell in part.extremes()
        for site, flags in _probe(programs, part.cells.take([cell]), noise, reach).undefined.items()
        if flags.any()
    }


def clamped_cells(programs: Programs, cells: Cells) -> dict[str, np.ndarray]:
    """For a model without parameters: by site and cell, whether NumPyro clamps a probability."""
    if not cells.density.graph.shapes["clamped"]:
        return {}
    return inspect_at(programs, cells, np.zeros(0), np.zeros(())).clamped
