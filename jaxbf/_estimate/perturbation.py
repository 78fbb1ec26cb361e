"""A model's density when one scalar input is moved a little."""

from dataclasses import replace

import numpy as np

from jaxbf._checks import validate
from jaxbf._checks.inputs import inspect_at
from jaxbf._engine import Programs
from jaxbf._errors import ModelError
from jaxbf._model import Cells, Part
from jaxbf._model.tracing import trace_with

# So small a relative change moves a continuous density by less than the tolerance.
_TINY_STEP, _TOLERANCE = 1e-13, 1e-4
_NUM_CHECKED = 16


def size_of(value: float) -> float:
    """The unit in which a change of this value is measured."""
    return abs(value) or 1.0


class Perturbations:
    """A part of one cell, at other values of its inputs and in the same coordinates."""

    def __init__(self, programs: Programs, part: Part, names: list[str]) -> None:
        self._programs, self._part, model = programs, part, part.model
        density, args, slots, _ = traced = trace_with(model, {}, part.switchable)
        self.values = {name: float(model.inputs[name]) for name in names if name in model.inputs}
        # At 0, a change of sign can turn a condition round, and the model must be traced again.
        signs = model.region.signs if model.region else {}
        self._slots = {
            name: slots[name]
            for name, value in self.values.items()
            if name in slots and args[slots[name]].dtype == float and (value or name not in signs)
        }
        self._centre = Cells(density, tuple(args))
        for name in self._slots.keys() - traced.live_inputs():
            del self.values[name], self._slots[name]
        self._retraced: dict[tuple[str, float], Cells | None] = {}

    def is_continuous(self, name: str) -> bool:
        """Whether an input can move without a jump, unlike a count, a size or a switch."""
        if name not in self.values:
            return True
        value, heights = self.values[name], []
        for step in (0, -_TINY_STEP, _TINY_STEP):
            if (cell := self._cell(name, value + step * size_of(value))) is None:
                return False
            try:
                heights += [validate(self._programs, replace(self._part, cells=cell))[0]]
            except ModelError:
                continue
        return len(heights) > 1 and np.allclose(heights, heights[0], _TOLERANCE, _TOLERANCE)

    def log_joint(self, name: str, values: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """(value, segment, draw) log densities at (segment, draw, dim) draws.

        Terms that no input changes may be left out. They are NaN for a value that the model
        cannot take at any of a few of the draws.
        """
        programs, found = self._programs, np.full((len(values), *draws.shape[:2]), np.nan)
        cells = {at: own for at, x in enumerate(values) if (own := self._cell(name, x)) is not None}
        few = draws[0, :_NUM_CHECKED]
        checks = {
            at: inspect_at(programs, own.take(np.zeros(len(few), int)), few, np.zeros(()))
            for at, own in cells.items()
        }
        valid = [at for at, check in checks.items() if check.valid.any()]
        if not draws.shape[-1]:
            for at in valid:
                found[at] = checks[at].log_joint
        elif name not in self._slots:
            for at in valid:
                points = draws.reshape(-1, draws.shape[-1])
                found[at] = programs.log_joint(cells[at], points).reshape(draws.shape[:2])
        elif valid:
            batch = self._batch({name: values[valid]})
            zeros = np.zeros(draws.shape[:2])
            found[valid] = programs.weigh_cells(batch, draws, zeros, True, raw=True)
        return found

    def _batch(self, column: dict[str, np.ndarray]) -> Cells:
        """Every traced input varies in it, so that one program serves them all."""
        args, size = list(self._centre.args), len(*column.values())
        for name, at in self._slots.items():
            args[at] = column.get(name, np.full(size, self.values[name]))
        return Cells(self._centre.density, tuple(args), frozenset(self._slots.values()), size)

    def _cell(self, name: str, value: float) -> Cells | None:
        """``None`` if the model cannot be run at that value, or has other parameters there."""
        if name in self._slots:
            return self._batch({name: np.array([value])})
        if (name, value) not in self._retraced:
            self._retraced[name, value] = None
            try:
                model = self._part.model.with_inputs(**{name: value})
                density, args, _, _ = trace_with(model, {}, self._part.switchable)
            except ModelError:
                return None
            if density.blocks == self._centre.density.blocks:
                self._retraced[name, value] = Cells(density, tuple(args))
        return self._retraced[name, value]
