"""Inputs as users give them, and the search for those that can be traced."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import IntEnum
from typing import Any, TypeVar

import jax
import numpy as np

from jaxbf._errors import ModelError

Result = TypeVar("Result")


class Role(IntEnum):
    """How a number reaches the model, best first. A static one compiles anew for each value."""

    FLOAT = 0
    INTEGER = 1
    STATIC_FLOAT = 2
    STATIC_INTEGER = 3
    AS_GIVEN = 4


_plans: dict[Hashable, tuple[Role, ...]] = {}


def tidy(value: Any) -> Any:
    """Copy an input. Lists, columns and arrays of numbers become NumPy arrays."""
    if type(value) is dict:
        return {key: tidy(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(map(tidy, value))
    if hasattr(value, "columns") or isinstance(value, bool | str | np.ma.MaskedArray):
        return value
    if isinstance(value, np.bool_ | np.str_):
        return value.item()
    if hasattr(value, "isna") and getattr(value, "ndim", 0) == 1:
        # Through Python objects, so that categorical and nullable columns give plain numbers.
        value = np.where(value.isna(), np.nan, np.asarray(value, dtype=object)).tolist()
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        return value
    if not (isinstance(value, int | float | list | range) or hasattr(value, "__array__")):
        return value
    try:
        array = np.array(value)
        if array.dtype == object:
            array = np.array(array.tolist())
    except ValueError:
        return [tidy(item) for item in value]
    if array.dtype.kind in "iuf":
        return array.astype(np.float64 if array.dtype.kind == "f" else np.int64)
    return list(value) if isinstance(value, list) and array.dtype != bool else array


def is_number(leaf: Any) -> bool:
    """Whether a tidy leaf is an array of real numbers."""
    return type(leaf) is np.ndarray and leaf.dtype.kind in "if"


def flatten(inputs: Mapping[str, Any]) -> tuple[list[str], list[Any], Callable[[list], dict]]:
    """The name of each leaf's input, the leaves, and the function that puts them back."""
    names: list[str] = []
    leaves: list[Any] = []

    def take(name: str, value: Any) -> Callable[[list], Any]:
        if type(value) is dict:
            fields = {key: take(name, item) for key, item in value.items()}
            return lambda flat: {key: field(flat) for key, field in fields.items()}
        if type(value) in (tuple, list):
            items = [take(name, item) for item in value]
            return lambda flat: type(value)(item(flat) for item in items)
        position = len(leaves)
        names.append(name)
        leaves.append(value)
        return lambda flat: flat[position]

    builders = {name: take(name, value) for name, value in inputs.items()}
    return names, leaves, lambda flat: {name: build(flat) for name, build in builders.items()}


def cast(leaf: Any, role: Role) -> Any:
    """A leaf as the model is to see it. Static scalars are Python numbers."""
    if not is_number(leaf):
        return leaf
    if role != Role.AS_GIVEN:
        leaf = leaf.astype(np.float64 if role in (Role.FLOAT, Role.STATIC_FLOAT) else np.int64)
    # A copy, since JAX may remember the precision in which it first saw an array.
    return leaf.item() if role > Role.INTEGER and leaf.ndim == 0 else leaf.copy()


def is_whole(values: Any) -> bool:
    """Whether a leaf holds nothing but whole numbers."""
    return is_number(values) and bool(
        np.all((np.abs(values) < 2**53) & (np.rint(values) == values))
    )


def with_best_roles(
    attempt: Callable[[tuple[Role, ...]], Result],
    leaves: Sequence[Any],
    whole: Sequence[bool],
    identity: Hashable,
) -> Result:
    """The result of ``attempt`` with as many leaves traced, as floats, as the model allows.

    Roles depend on values and not on types, so 1 and 1.0 end up alike. If the model fails
    however its inputs are passed, the error is the one that it raises on them as given.
    """
    # An infinite scalar is an open bound, which changes the support.
    traceable = [is_number(leaf) and not (leaf.ndim == 0 and np.isinf(leaf)) for leaf in leaves]
    kinds = [x.shape if free else _kind(x) for x, free in zip(leaves, traceable, strict=True)]
    key = (identity, tuple(kinds), tuple(whole))

    def plan(whole_array: Role, whole_scalar: Role, other: Role) -> tuple[Role, ...]:
        def role(leaf: Any, is_integer: bool, is_traceable: bool) -> Role:
            if not is_traceable:
                return Role.AS_GIVEN
            return (whole_array if leaf.ndim else whole_scalar) if is_integer else other

        return tuple(map(role, leaves, whole, traceable))

    starts = [
        plan(Role.FLOAT, Role.FLOAT, Role.FLOAT),
        plan(Role.INTEGER, Role.FLOAT, Role.FLOAT),
        plan(Role.INTEGER, Role.STATIC_INTEGER, Role.FLOAT),
        plan(Role.STATIC_INTEGER, Role.STATIC_INTEGER, Role.STATIC_FLOAT),
        plan(Role.STATIC_FLOAT, Role.STATIC_FLOAT, Role.STATIC_FLOAT),
        plan(Role.AS_GIVEN, Role.AS_GIVEN, Role.AS_GIVEN),
    ]
    failures: dict[tuple[Role, ...], Exception] = {}

    def succeed(roles: tuple[Role, ...]) -> list[Result]:
        if roles not in failures:
            try:
                return [attempt(roles)]
            except ModelError:
                raise
            except Exception as error:
                failures[roles] = error
        return []

    if key in _plans and (found := succeed(_plans[key])):
        return found[0]
    for roles in starts:
        if found := succeed(roles):
            break
    else:
        raise failures[starts[-1]]
    for position, is_traceable in enumerate(traceable):
        for better in list(Role)[: roles[position] if is_traceable else 0]:
            trial = (*roles[:position], better, *roles[position + 1 :])
            possible = whole[position] or better in (Role.FLOAT, Role.STATIC_FLOAT)
            if possible and (improved := succeed(trial)):
                roles, found = trial, improved
                break
    if len(_plans) > 1024:
        _plans.clear()
    _plans[key] = roles
    return found[0]


def _kind(leaf: Any) -> Any:
    return leaf if isinstance(leaf, str | bool | None) else type(leaf)
