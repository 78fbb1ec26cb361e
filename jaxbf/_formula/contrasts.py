"""How factors are coded, and which questions depend on an arbitrary choice of columns."""

import contextlib
import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.linalg import helmert

from jaxbf._errors import ModelError, suggest
from jaxbf._formula.hints import spell_call
from jaxbf._formula.priors import Prior


def orthogonal_polynomials(values: np.ndarray, degree: int, count: int | None = None) -> np.ndarray:
    """(row, degree) columns as R's poly, which are orthonormal over the first ``count`` rows."""
    own = slice(count)
    centred = values - values[own].mean()
    basis = np.full((len(values), 1), len(values[own]) ** -0.5)
    for _ in range(degree):
        column = centred * basis[:, -1]
        # A second pass removes what rounding left of the lower powers.
        for _ in range(2):
            column = column - basis @ (column[own] @ basis[own])
        basis = np.column_stack([basis, column / np.linalg.norm(column[own])])
    return basis[:, 1:]


_CONTRASTS: dict[str, Callable[[int], np.ndarray]] = {
    "treatment": lambda count: np.eye(count)[:, 1:],
    "sum": lambda count: np.vstack([np.eye(count - 1), -np.ones(count - 1)]),
    "helmert": lambda count: (np.diag(np.arange(count)) - np.tri(count, k=-1).T)[:, 1:],
    "sdif": lambda count: np.arange(1, count) / count - np.tri(count - 1, count).T,
    "poly": lambda count: orthogonal_polynomials(np.arange(count), count - 1),
    # Only for two levels does bayestestR have one answer, in which the second level is positive.
    "orthonormal": lambda count: helmert(count).T * (-1 if count == 2 else 1),
}
_ALIASES = dict.fromkeys(["equalprior", "orthonorm"], "orthonormal") | {"polynomial": "poly"}
_ALIASES |= dict.fromkeys(["successive", "successivedifferences", "repeated", "sliding"], "sdif")


class Coding(NamedTuple):
    """A factor's (level, column) contrasts."""

    column: str
    kind: str
    levels: tuple[str, ...]
    matrix: np.ndarray

    @property
    def suffixes(self) -> Sequence[str]:
        """What R appends to the factor's name, for each contrast."""
        if self.kind == "treatment":
            return self.levels[1:]
        if self.kind == "sdif":
            return [f"{later}-{earlier}" for earlier, later in itertools.pairwise(self.levels)]
        ranks = range(1, len(self.levels))
        if self.kind == "poly":
            return [f".{'LQC'[rank - 1]}" if rank <= 3 else f"^{rank}" for rank in ranks]
        return [str(rank) for rank in ranks]

    @property
    def is_arbitrary(self) -> bool:
        """Whether any rotation of the columns has as good a claim to the name of this coding."""
        return self.kind == "orthonormal" and len(self.levels) > 2

    def describe(self) -> str:
        """The contrasts, for printing."""
        rows = (" ".join(f"{value + 0:.3g}" for value in row) for row in self.matrix.round(12))
        table = ", ".join(
            f"{level} = ({row})" for level, row in zip(self.levels, rows, strict=True)
        )
        return (
            f"{self.kind} contrasts: {table if len(self.levels) <= 6 else ', '.join(self.levels)}"
        )


def read_contrasts(given: Any) -> str | np.ndarray:
    """The name of a coding, or a copy of the user's own matrix."""
    if not isinstance(given, str):
        with contextlib.suppress(TypeError, ValueError):
            matrix = np.array(given, float)
            if matrix.ndim in (1, 2) and np.isfinite(matrix).all():
                return matrix[:, None] if matrix.ndim == 1 else matrix
        raise ModelError(
            f"The contrasts {given!r} are neither a name, such as 'sum', nor a matrix of numbers."
        )
    kind = given.casefold().removeprefix("contr.").replace("-", "").replace("_", "")
    kind = _ALIASES.get(kind.replace(" ", ""), kind)
    if kind not in _CONTRASTS:
        raise ModelError(
            f"The contrasts {given!r} are unknown. {suggest(kind, _CONTRASTS)} For others, give "
            "their matrix in contrasts=, with a row for each level."
        )
    return kind


def code_factor(column: str, levels: tuple[str, ...], contrasts: str | np.ndarray) -> Coding:
    """The coding of a column's levels by what `read_contrasts` gave."""
    if isinstance(contrasts, str):
        return Coding(column, contrasts, levels, _CONTRASTS[contrasts](len(levels)))
    if contrasts.shape != (len(levels), len(levels) - 1):
        raise ModelError(
            f"The contrasts for {column!r} have the shape {contrasts.shape}. Give a row for each "
            f"of its levels {list(levels)}, and one column fewer than that."
        )
    return Coding(column, "custom", levels, contrasts)


class Basis(NamedTuple):
    """Coefficients that another orthonormal coding of the factor ``column`` would mix.

    Independent normals of mean zero and one scale are the only independent priors that a
    rotation leaves alone (Maxwell's theorem), and zero is the only such point.
    """

    column: str
    names: tuple[str, ...]

    def refusal(self, question: str, remedy: str) -> ModelError:
        """The error for a question whose answer depends on the basis."""
        return ModelError(
            f"The orthonormal contrasts of {self.column!r} are an arbitrary basis: with more than "
            f"two levels, no single coefficient has a meaning of its own, and with {question} the "
            f"result would depend on which basis was chosen. {remedy}; or choose contrasts that "
            f"have a meaning, such as contrasts={{{self.column!r}: 'sum'}} or a matrix of your "
            "own."
        )

    def require_spherical(self, priors: Mapping[str, Prior], inputs: Mapping[str, Any]) -> None:
        """Refuse priors that a rotation would change, here or at other values of the inputs."""

        def is_spherical(values: Mapping[str, Any]) -> bool:
            with numpyro.validation_enabled(False):
                fns = [priors[name].make(values) for name in self.names]
            return all(
                type(fn) is dist.Normal and fn.loc == 0 and not abs(fn.scale - fns[0].scale) > 0
                for fn in fns
            )

        inputs = {"sigma": 1.0, **inputs}
        holds = is_spherical(inputs)
        # A grid can move any input, so a mean that is zero only for now does not count.
        moved = {
            name: value + 1 / (at + np.pi)
            for at, (name, value) in enumerate(inputs.items())
            if isinstance(value, numbers.Real) or np.asarray(value).dtype.kind in "iuf"
        }
        # A function of the user's may take only whole numbers.
        with contextlib.suppress(TypeError, LookupError):
            holds = holds and is_spherical({**inputs, **moved})
        if not holds:
            texts = ", ".join(f"{name} ~ {priors[name].text}" for name in self.names)
            raise self.refusal(
                f"the priors {texts}", "Give them all the same normal(0, scale), without bounds"
            )

    def require_whole(self, verb: str, sites: Mapping[str, Any]) -> None:
        """Refuse to ``fix`` or ``restrict`` these coefficients, unless all are fixed at zero."""
        named = [name for name in self.names if name in sites]
        is_null = verb == "fix" and all(np.array_equal(sites.get(n, 1), 0) for n in self.names)
        if named and not is_null:
            raise self.refusal(
                spell_call(verb, {name: sites[name] for name in named}),
                f"Test them together, with {spell_call('fix', dict.fromkeys(self.names, 0))}",
            )
