"""Refuse bad data and bad grid values, before any sampling."""

import numpy as np

from jaxbf._engine import Inspection, Programs
from jaxbf._errors import ModelError
from jaxbf._model import Cells, Part
from jaxbf.core._namespace import Array, namespace

_NUM_TRIES = 512
_CELLS_AT_ONCE = 65_536


def scatter(rng: np.random.Generator, count: int, dim: int, widen: bool) -> tuple[np.ndarray, ...]:
    """`spread_noise` for so many points."""
    return spread_noise(rng.standard_normal((count, dim)), rng.random((count, 3)), widen)


def spread_noise(normal: Array, uniform: Array, widen: Array) -> tuple[Array, Array]:
    """Noise and a limit on its scale, for points of which most span the prior and some stay near.

    With ``widen`` they range much further, in search of a region where the density is positive.
    """
    xp, (shift, coin, size) = namespace(normal), uniform.T[..., None]
    wide = (normal + 7 * (shift - 0.5) * (coin < 0.5)) * 2.0 ** xp.floor(5 * size - 2)
    return xp.where(widen, wide, normal), np.where(np.arange(len(normal)) % 4, np.inf, 1.5)


def inspect_at(
    programs: Programs, cells: Cells, noise: np.ndarray, reach: np.ndarray, explain: bool = False
) -> Inspection:
    """Check each cell at a point, from (dim,) or (cell, dim) noise. See `kernels.inspect`."""
    lanes = (
        np.broadcast_to(noise, (cells.size, noise.shape[-1])),
        np.broadcast_to(reach, cells.size),
    )
    kernel = programs.inspect(cells.density, explain)
    return programs.engine.run(
        kernel, cells, lanes, lambda out: out._replace(data=None, position=None)
    )


def place_points(
    programs: Programs, cells: Cells, noise: np.ndarray, reach: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The positions for `scatter`'s noise, shared equally among the cells, and their log joints."""
    lanes = cells.take(np.arange(len(noise)) * cells.size // len(noise)), (noise, reach)
    kernel = programs.inspect(cells.density)
    return programs.engine.run(kernel, *lanes, lambda out: (out.position, out.log_joint))


def prepare_validation(programs: Programs, cells: Cells) -> None:
    """Start compiling what `validate` runs."""
    lanes = np.zeros((1, cells.density.dim)), np.zeros(1)
    programs.engine.prepare(programs.inspect(cells.density), cells, lanes)


def validate(programs: Programs, part: Part, failures: dict[int, str] | None = None) -> np.ndarray:
    """Raise unless every cell passes every check at some parameter value.

    For a model without parameters, returns each cell's log marginal likelihood.
    Given ``failures``, the reasons go there instead, by cell, unless every cell fails.
    """
    cells, dim = part.cells, part.cells.density.dim
    part.model.require_finite_integral()
    rng = np.random.default_rng(0)
    log_joint, doubtful = np.empty(cells.size), _doubtful(programs, cells)
    for start in range(0, len(doubtful), _CELLS_AT_ONCE):
        pending = doubtful[start : start + _CELLS_AT_ONCE]
        noise, reach = 0.1 * rng.standard_normal(dim), np.array(1.5)
        while len(pending):
            found = inspect_at(programs, cells.take(pending), noise, reach)
            log_joint[pending] = found.log_joint
            pending = pending[~found.valid]
            if not len(pending):
                break
            noises, reaches = scatter(rng, _NUM_TRIES if dim else 1, dim, widen=True)
            suspect = cells.take(np.full(len(noises), pending[0]))
            passed = np.flatnonzero(inspect_at(programs, suspect, noises, reaches).valid)
            strict = [at for at, check in enumerate(cells.density.checks) if check.is_strict]
            if strict or not len(passed):
                tries = inspect_at(programs, suspect, noises, reaches, explain=True)
                if not len(passed) or tries.valid[:, strict].mean(axis=0).min() < 0.9:
                    cell, why = int(pending[0]), _explain(cells, tries)
                    if failures is None or len(failures) == cells.size - 1:
                        raise ModelError(f"In {part.describe(cell)}, {why}")
                    failures[cell], pending = why, pending[1:]
                    continue
            noise, reach = noises[passed[0]], reaches[passed[0]]
    return log_joint


def _doubtful(programs: Programs, cells: Cells) -> np.ndarray:
    """The cells to check one by one: of very many, those that fail at a point that suits most."""
    density = cells.density
    moves_indices = any(
        at - 1 in cells.varying for at in density.graph.inputs_reaching(["indices"], {})
    )
    if cells.size <= _CELLS_AT_ONCE or not density.dim or moves_indices:
        return np.arange(cells.size)
    noise = 0.1 * np.random.default_rng(0).standard_normal((1, density.dim))
    position, _ = place_points(programs, cells.take([cells.size // 2]), noise, np.array([1.5]))
    # The first cell has its indices checked, which are the same in all.
    return np.union1d([0], np.flatnonzero(~programs.screen(cells, position[0])))


def _explain(cells: Cells, tries: Inspection) -> str:
    checks, limits = cells.density.checks, cells.density.index_limits
    failures = (~tries.valid).sum(axis=0)
    worst = np.flatnonzero(failures == failures.max())
    # A bad index is a cause, and a density that is not finite only ever a symptom.
    index = min(worst, key=lambda at: 0 if at >= len(checks) else 1 + checks[at].is_symptom)
    attempt = np.argmin(tries.valid[:, index])
    value, first = tries.value[attempt, index], tries.first[attempt, index]
    if index >= len(checks):
        limit = limits[index - len(checks)]
        return (
            f"the index {value:g} is used on an axis of length {limit[first % len(limit)] + 1}. "
            "Indices start at 0 in Python: make them with pandas.factorize, or subtract 1."
        )
    check = checks[index]
    position = ", ".join(map(str, np.unravel_index(first, check.shape))) if check.shape else ""
    details = check.message.format(value=f"{value:g}", where=position and f" at index {position}")
    return f"at the site {check.site!r}, {details}"
