"""A traced function with its constants as arguments: comparable, prunable, free of NumPyro.

Models are traced afresh on every call, so that an answer always follows the data, whatever the
model closes over. Compiled programs are found again by the graph's fingerprint.
"""

import gc
import hashlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from jaxbf._errors import ModelError
from jaxbf._model.callbacks import has_callback, wrap_callbacks
from jaxbf._model.widening import has_narrow, widen

_DERIVATIVE_RULES = ("custom_jvp_call", "custom_vjp_call")
_LAPACK = ("cholesky", "triangular_solve", "custom_linear_solve", "lu", "qr", "eigh", "eig", "svd")
_STEPS = (
    "lt",
    "le",
    "gt",
    "ge",
    "floor",
    "ceil",
    "round",
    "rem",
    "argmax",
    "argmin",
    "lt_to",
    "le_to",
)
_born_narrow: set[bytes] = set()


class Graph:
    """A function of flat arguments, with a dictionary of pytrees as its result."""

    def __init__(self, closed: Any, result_shapes: dict[str, Any]) -> None:
        jaxpr = closed.jaxpr
        self.inputs = [*jaxpr.invars, *jaxpr.constvars]
        self.equations = list(jaxpr.eqns)
        self.shapes = result_shapes
        self._outputs = jax.tree.unflatten(jax.tree.structure(result_shapes), jaxpr.outvars)
        self._debug_info = jaxpr.debug_info.with_unknown_names()
        self._work: dict[tuple, tuple[int, int]] = {}
        self._functions: dict[tuple[str, ...], Callable[..., Any]] = {}
        self.fingerprint = _fingerprint(self.inputs, self.equations, jaxpr.outvars)

    def function(self, *names: str) -> Callable[..., Any]:
        """The function that computes the named results alone, as a tuple."""
        if names not in self._functions:
            outputs, structure = jax.tree.flatten(tuple(self._outputs[name] for name in names))
            flat_fn = self._callable(self.inputs, outputs, self._ancestry(outputs, {})[0])
            self._functions[names] = lambda *args: jax.tree.unflatten(structure, flat_fn(*args))
        return self._functions[names]

    def stages(self, names: Iterable[str], late: Iterable[int]) -> tuple[Callable, Callable]:
        """Split the work for some results into what the ``late`` inputs leave alone, and the rest.

        Returns ``early_fn(*inputs) -> shared`` and ``late_fn(*shared, *late_inputs) -> results``.
        """
        outputs = self._leaves(names)
        late_inputs = [self.inputs[position] for position in late]
        early, after, touched = self._partition(outputs, late_inputs)
        used = _variables([*(atom for equation in after for atom in equation.invars), *outputs])
        shared = [variable for variable in dict.fromkeys(used) if variable not in touched]
        late_fn = self._callable([*shared, *late_inputs], outputs, after)
        return self._callable(self.inputs, shared, early), late_fn

    def inputs_reaching(self, names: Iterable[str], switches: Mapping[int, bool]) -> set[int]:
        """Positions of the inputs that the named results depend on, given boolean inputs."""
        outputs = self._leaves(names)
        flags = {self.inputs[at]: on for at, on in switches.items()}
        _, live = self._ancestry(outputs, flags, exact=True)
        return {position for position, variable in enumerate(self.inputs) if variable in live}

    def primitives(self, names: Iterable[str], after: Iterable[int]) -> set[str]:
        """The names of the operations between the given inputs and some results."""
        return {equation.primitive.name for equation in _nested(self._between(names, after))}

    def has_callback(self, names: Iterable[str], after: Iterable[int]) -> bool:
        """Whether a callback without a derivative lies between some inputs and some results."""
        return has_callback(self._between(names, after))

    def has_steps(self, names: Iterable[str], after: Iterable[int]) -> bool:
        """Whether a comparison or a rounding lies between the given inputs and some results."""
        outputs = self._leaves(name for name in names if name in self._outputs)
        equations = self._ancestry(outputs, {}, exact=True)[0]
        return _has_steps(equations, {self.inputs[at] for at in after})

    def marks(self, names: Iterable[str]) -> set[str]:
        """The names that ``checkpoint_name`` gave to the values which some results depend on."""
        outputs = self._leaves(names)
        equations = _nested(self._ancestry(outputs, {}, exact=True)[0])
        return {each.params["name"] for each in equations if each.primitive.name == "name"}

    def work(self, names: Iterable[str], after: Iterable[int]) -> tuple[int, int]:
        """The total and the largest size of the values that depend on the given inputs."""
        if (key := (tuple(names), tuple(after))) not in self._work:
            equations = self._between(*key)
            sizes = [1, *(size for equation in equations for size in _sizes(equation))]
            self._work[key] = sum(sizes), max(sizes)
        return self._work[key]

    def lapack_ndim(self, names: Iterable[str], after: Iterable[int]) -> int:
        """The most axes of any matrix that is factorised after the given inputs, or 0."""
        return lapack_ndim(self._between((name for name in names if name in self._outputs), after))

    def add_index_checks(self) -> list[tuple[int, ...]]:
        """Add the result ``"indices"``: the indices of every plain ``array[index]``.

        JAX clamps an index that is out of range. Returns the largest that each may be.
        """
        indices, limits = [], []
        for equation in self.equations:
            mode = equation.params.get("mode")
            if equation.primitive.name == "gather" and mode.name == "PROMISE_IN_BOUNDS":
                shape, sizes = equation.invars[0].aval.shape, equation.params["slice_sizes"]
                axes = equation.params["dimension_numbers"].start_index_map
                indices.append(equation.invars[1])
                limits.append(tuple(shape[axis] - sizes[axis] for axis in axes))
        self._outputs["indices"] = indices
        return limits

    def _leaves(self, names: Iterable[str]) -> list[Any]:
        return jax.tree.leaves([self._outputs[name] for name in names])

    def _between(self, names: Iterable[str], after: Iterable[int]) -> list[Any]:
        """The equations that lead from the inputs at some positions to the named results."""
        return self._partition(self._leaves(names), [self.inputs[at] for at in after])[1]

    def _callable(self, inputs: list, outputs: list, equations: list) -> Callable[..., Any]:
        effects = frozenset(effect for equation in equations for effect in equation.effects)
        jaxpr = core.Jaxpr([], inputs, outputs, equations, effects, self._debug_info)
        return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, []))

    def _partition(self, outputs: list, sources: list) -> tuple[list, list, set]:
        """The equations that do not depend on the sources, those that do, and their variables."""
        before, after, touched = [], [], set(sources)
        for equation in self._ancestry(outputs, {})[0]:
            if touched.intersection(_variables(equation.invars)):
                touched.update(equation.outvars)
                after.append(equation)
            else:
                before.append(equation)
        return before, after, touched

    def _ancestry(
        self, outputs: list[Any], switches: Mapping[Any, bool], exact: bool = False
    ) -> tuple[list, set]:
        """The equations and variables behind some outputs. ``exact`` looks inside loops too."""
        live, kept = set(_variables(outputs)), []
        for equation in reversed(self.equations):
            if live.intersection(equation.outvars):
                sources = equation.invars
                if exact and not live.issuperset(equation.outvars):
                    equation, sources = self._trimmed(equation, live)
                if equation.primitive.name == "select_n":
                    for switch in switches.keys() & _variables(sources[:1]):
                        sources = [sources[1 + switches[switch]]]
                live.update(_variables(sources))
                kept.append(equation)
        return kept[::-1], live

    def _trimmed(self, equation: Any, live: set) -> tuple[Any, list]:
        """A loop or a call without the work for its unused results, and what it then reads."""
        if equation.primitive.name not in ("scan", "cond", "jit") or equation.effects:
            return equation, equation.invars
        inputs = list(dict.fromkeys(_variables(equation.invars)))
        outputs = [variable for variable in equation.outvars if variable in live]
        alone = core.Jaxpr([], inputs, outputs, [equation], frozenset(), self._debug_info)
        trimmed, is_read = dce_jaxpr(alone, True)
        return trimmed.eqns[0], list(itertools.compress(inputs, is_read))


def trace_graph(
    fn: Callable[..., dict[str, Any]], args: Sequence[Any]
) -> tuple[Graph, list[np.ndarray]]:
    """Trace ``fn``. The graph takes ``args`` and then the constants, which are returned too."""

    def attempt() -> tuple[Any, Any]:
        # A new function each time, or JAX would return its own cached trace.
        return jax.make_jaxpr(lambda *values: fn(*values), return_shape=True)(*args)

    closed, shapes = attempt()
    # JAX keeps the 32-bit copy that it made of a NumPy array for as long as any earlier trace
    # is cached, and hands it out again under float64.
    if not _narrow_constants(closed) <= _born_narrow or _mistyped(closed):
        del closed
        jax.clear_caches()
        gc.collect()
        closed, shapes = attempt()
        _born_narrow.update(_narrow_constants(closed))
        if _mistyped(closed):
            raise ModelError(
                "The model closes over a NumPy array of which JAX still holds a 32-bit copy. "
                "Pass the array to the model as an argument instead."
            )
    if has_narrow(closed.jaxpr.eqns):
        closed = widen(closed)
    if has_callback(closed.jaxpr.eqns):
        closed = wrap_callbacks(closed)
    return Graph(closed, shapes), [np.array(constant) for constant in closed.consts]


def _narrow_constants(closed: Any) -> set[bytes]:
    return {
        hashlib.blake2b(constant.tobytes()).digest()
        for constant in closed.consts
        if isinstance(constant, np.ndarray) and constant.dtype == np.float32
    }


def _mistyped(closed: Any) -> bool:
    if not any(isinstance(c, np.ndarray) and c.itemsize == 4 for c in closed.consts):
        return False
    try:
        core.check_jaxpr(closed.jaxpr)
    except (TypeError, core.JaxprTypeError):
        return True
    return False


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if isinstance(atom, core.Var)]


def _nested(equations: Iterable[Any]) -> Iterator[Any]:
    for equation in equations:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _nested(inner.eqns)


def _has_steps(equations: Sequence[Any], moving: set) -> bool:
    for equation in equations:
        moves = [isinstance(atom, core.Var) and atom in moving for atom in equation.invars]
        if not any(moves):
            continue
        name = equation.primitive.name
        if name in _STEPS or (
            name == "convert_element_type"
            and equation.invars[0].aval.dtype.kind == "f"
            and equation.outvars[0].aval.dtype.kind == "i"
        ):
            return True
        # A function with a derivative of its own is smooth, whatever it compares inside.
        for inner in core.jaxprs_in_params(equation.params) if name in ("jit", "scan") else ():
            if _has_steps(inner.eqns, set(itertools.compress(inner.invars, moves))):
                return True
        moving.update(equation.outvars)
    return False


def lapack_ndim(equations: Iterable[Any]) -> int:
    """The most axes of any matrix that these equations factorise, or 0."""
    factorings = (each for each in _nested(equations) if each.primitive.name in _LAPACK)
    return max((atom.aval.ndim for each in factorings for atom in each.invars), default=0)


def _sizes(equation: Any) -> list[int]:
    sizes = [math.prod(getattr(variable.aval, "shape", ())) for variable in equation.outvars]
    repeats = equation.params.get("length", 1) if equation.primitive.name == "scan" else 1
    for inner in core.jaxprs_in_params(equation.params):
        sizes += [repeats * size for nested in inner.eqns for size in _sizes(nested)]
    return sizes


def _fingerprint(inputs: Sequence[Any], equations: Sequence[Any], outputs: Sequence[Any]) -> tuple:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, np.asarray(atom.val).tobytes()
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def describe(equation: Any) -> Hashable:
        params = equation.params
        if equation.primitive.name in _DERIVATIVE_RULES:
            # The rules are new closures in every trace, and the primal decides the density.
            params = {"call_jaxpr": params["call_jaxpr"]}
        atoms = tuple(map(name, [*equation.invars, *equation.outvars]))
        return equation.primitive, atoms, tuple((k, _freeze(v)) for k, v in params.items())

    return tuple(map(name, inputs)), tuple(map(describe, equations)), tuple(map(name, outputs))


def _freeze(value: Any) -> Hashable:
    if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
        jaxpr = getattr(value, "jaxpr", value)
        inner = _fingerprint([*jaxpr.constvars, *jaxpr.invars], jaxpr.eqns, jaxpr.outvars)
        return inner, _freeze(list(getattr(value, "consts", ())))
    if isinstance(value, tuple | list):
        return tuple(map(_freeze, value))
    if isinstance(value, np.ndarray | jnp.ndarray):
        return value.shape, np.asarray(value).tobytes()
    return value if isinstance(value, Hashable) else object()
