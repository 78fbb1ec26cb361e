"""Refuse a prior that has mass where the model is undefined, since that mass would be lost."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

from jaxbf._checks.inputs import inspect_at
from jaxbf._engine import Programs
from jaxbf._errors import ModelError
from jaxbf._model import Cells, Model, Part
from jaxbf._model.discrete import find_choices
from jaxbf._model.domains import ROUNDING, SOLVER_ERROR
from jaxbf._model.prior_draws import Fault, trace_faults

# A loss of 0.5% shows in the first draws 99 times in 100, and the others measure it.
_FIRST_DRAWS, _NUM_DRAWS = 1024, 4096
# A tenth of the default precision: losing less moves no result by a visible amount.
_MAX_LOST = 0.002
_NUM_POINTS, _MIN_POINTS = 256, 64
# In units of a prior's scale. A Cauchy prior has less than `_MAX_LOST` beyond it.
_FARTHEST = 200.0
_NUM_SPREAD, _MAX_CORNER_KEYS = 8, 4


def require_defined(programs: Programs, part: Part, precision: float) -> None:
    """Raise if the model is undefined at more than a negligible share of the prior's draws."""
    density, model = part.cells.density, part.model
    has_mass = model.declared or any(block.has_prior for block in density.blocks)
    if model.is_always_defined or not (has_mass or density.may_narrow):
        return
    for cell in _suspects(programs, part):
        _require_defined_at(programs, part, cell, min(_MAX_LOST, precision / 4))


def _representatives(part: Part) -> np.ndarray:
    """The extremes and the corners of a grid, and a few cells between them."""
    # Masked data can hold NaN, which equals no extreme.
    levels = [np.nan_to_num(own) for own in part.levels()[:_MAX_CORNER_KEYS]]
    corners = [np.arange(part.cells.size)]
    for own in reversed(levels):
        corners = [
            rows[own[rows] == end(own[rows])] for rows in corners for end in (np.min, np.max)
        ]
    spread = np.linspace(0, part.cells.size - 1, _NUM_SPREAD).astype(int)
    return np.unique([*part.extremes(), *(rows[0] for rows in corners), *spread])


def _suspects(programs: Programs, part: Part) -> np.ndarray:
    """The cells in which to draw from the prior, which is slow to compile. Most models have none.

    They are found by a program that is compiled anyway, which looks for an invalid argument of a
    distribution far out in every direction.
    """
    density, cells = part.cells.density, _representatives(part)
    # That program sees one value of a discrete site, and a loop may never end so far out.
    if density.sums_out or density.may_narrow or density.has_open_loop:
        return cells
    count = max(_NUM_POINTS // len(cells), _MIN_POINTS)
    noise = np.random.default_rng(0).standard_normal((count, density.dim))
    noise = np.clip(noise * 4.0 ** (np.arange(count) % 5)[:, None], -_FARTHEST, _FARTHEST)
    lanes = part.cells.take(np.repeat(cells, count)), np.tile(noise, (len(cells), 1))
    return cells[inspect_at(programs, *lanes, np.array(np.inf)).suspect.reshape(-1, count).any(1)]


def _readers(part: Part, model: Model, extend: bool) -> Iterator[tuple[Cells, list[Fault]]]:
    """The programs that draw from the prior: one, unless the model branches on a discrete site."""
    slack = SOLVER_ERROR if part.cells.density.has_open_loop else ROUNDING

    def traced(state: int | None) -> tuple[Cells, list[Fault]]:
        (reader, args, faults), _ = model.traced(
            lambda call, args: trace_faults(call, args, model.improper, slack, extend, state),
            purpose=f"faults in state {state}",
        )
        return Cells(reader, tuple(args)), faults

    try:
        yield traced(None)
    except ModelError:
        choices = model.read_sites(lambda found, _: find_choices(found))
        yield from map(traced, range(max((len(c.values) for c in choices), default=1)))


def _draw(programs: Programs, part: Part, model: Model, extend: bool, count: int) -> tuple:
    """So many draws, shared out among the readers, and the faults that their flags stand for."""
    readers = list(_readers(part, model, extend))
    faults = list(dict.fromkeys(fault for _, own in readers for fault in own))
    keys = np.random.default_rng(0).integers(2**32, size=(count, 2)).astype(float)
    pieces = []
    for (cell, own), rows in zip(readers, np.array_split(keys, len(readers)), strict=True):
        piece = programs.evaluate(cell, rows, "draw")
        is_same = np.array([[first == second for second in faults] for first in own])
        pieces.append(piece | {"flags": piece["flags"] @ is_same})
    return jax.tree.map(lambda *x: np.concatenate(x), *pieces), faults


def _require_defined_at(programs: Programs, part: Part, cell: int, max_lost: float) -> None:
    model = part.model_at(cell)
    draw_fn = functools.partial(_draw, programs, part, model)
    if not draw_fn(False, _FIRST_DRAWS)[0]["flags"].any():
        return
    draws, faults = draw_fn(False, _NUM_DRAWS)
    log_weights = np.where(np.isfinite(draws["log_weight"]), draws["log_weight"], -np.inf)
    if not np.isfinite(log_weights.max()):
        return
    weights = np.exp(log_weights - log_weights.max())
    flags, weights = draws["flags"], weights / weights.sum()
    is_nan = np.array([fault.is_nan for fault in faults], bool)
    if weights @ flags[:, ~is_nan].any(axis=1) > max_lost:
        flags = flags & ~is_nan
    elif weights @ flags.any(axis=1) > max_lost:
        flags = flags & ~(is_nan & draw_fn(True, _NUM_DRAWS)[0]["flags"])
    if (lost := weights @ flags.any(axis=1)) <= max_lost:
        return
    worst = int(np.argmax(weights @ flags))
    fault, where = faults[worst], f"In {part.describe(cell)},"
    share = f"{lost:.0%}" if lost > 0.095 else f"{lost:.1%}"
    if fault.prior is None:
        raise ModelError(
            f"{where} the distribution of {fault.site!r} is undefined in about {share} of the "
            f"draws from the prior: {fault.cause}. Use a base distribution that stays within that "
            "range, such as HalfNormal or TruncatedNormal."
        )
    # With a discrete site, which parameters a site reads can depend on its value.
    if part.cells.density.sums_out:
        parents = frozenset(block.name for block in part.cells.density.blocks) - {fault.site}
    else:
        parents = model.parents()[fault.site] - {fault.site}
    ends = {name: own for name, own in draws["ends"].items() if name in parents}
    # A site that was held still, and not one that was drawn, can be the cause.
    if ends and (lost < 0.99 or parents == ends.keys()):
        culprit = max(ends, key=lambda name: _separation(ends[name], flags[:, worst]))
        raise ModelError(
            f"{where} the prior of {culprit!r} puts about {share} of its mass where the site "
            f"{fault.site!r} is undefined: {fault.cause}. That mass would be lost, and the "
            f"marginal likelihood too low. Give {culprit!r} a prior that keeps the model valid, "
            f"such as {fault.prior}; or truncate its prior with .restrict."
        )


def _separation(ends: np.ndarray, flags: np.ndarray) -> float:
    """How well a site's (draw, 2) least and greatest entries predict the flagged draws, by rank."""
    ranks = np.hstack([ends, np.abs(ends)]).argsort(axis=0).argsort(axis=0)
    return float(np.abs(ranks[flags].mean(axis=0) - ranks.mean(axis=0)).max())
