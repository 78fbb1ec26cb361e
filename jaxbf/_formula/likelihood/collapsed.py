"""A Gaussian mixed model's likelihood with group effects integrated out, from cross-products.

The largest grouping factor is integrated block by block. The others follow by a Schur complement
where that is cheap, and otherwise stay parameters, as more columns of the fixed design. Either
way an evaluation never touches the rows.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import block_diag, cho_solve, solve_triangular
from scipy import sparse

from jaxbf._formula.likelihood.orthogonal import Decomposition, decompose
from jaxbf._formula.terms import Grouping
from jaxbf._model.distributions import Precomputed

MAX_SCHUR_WORK = 150_000
# The least noise variance, over the response's sum of squares, at which rounding in the
# cross-products costs the log likelihood under 1e-4.
_LEAST_NOISE = 1e-11


class CrossProducts(NamedTuple):
    """Sums over rows, of the largest factor's columns Z and of W = [other groups, fixed, y].

    Levels with the same rows of the design, as in a Latin square, share one *pattern*.

    Attributes
    ----------
    origin : (fixed,)
        Least-squares coefficients, taken out of y first so that sums of squares do not cancel.
    outer : (w, w)
    cross : (level, z, w)
    pattern_of_level : (level,)
    own, linked : (pattern, z, z), (pattern, z, integrated)
        Z'Z, and the part of ``cross`` that belongs to the other groups that are integrated out.
    decomposition
        What takes the place of the sums where the noise is too small for them.
    """

    num_rows: int
    origin: np.ndarray
    outer: np.ndarray
    cross: np.ndarray
    pattern_of_level: np.ndarray
    own: np.ndarray
    linked: np.ndarray
    decomposition: Decomposition | None = None

    @property
    def num_integrated(self) -> int:
        return self.linked.shape[-1]


def _expand(grouping: Grouping) -> sparse.csr_array:
    """The (row, level * column) design of a grouping."""
    matrix = grouping.matrix
    rows, width = matrix.shape
    columns = grouping.factor.codes[:, None] * width + np.arange(width)
    return sparse.csr_array(
        (matrix.ravel(), columns.ravel(), np.arange(rows + 1) * width), (rows, grouping.size)
    )


def cross_products(
    y: np.ndarray, fixed: np.ndarray, groupings: Sequence[Grouping]
) -> CrossProducts | None:
    """The cross-products, with the largest grouping first; or ``None`` if the rows are cheaper."""
    origin = np.linalg.lstsq(fixed, y)[0]
    dense = sparse.csr_array(np.column_stack([fixed, y - fixed @ origin]))
    others = sum(grouping.size for grouping in groupings[1:])
    first = _expand(groupings[0]) if groupings else sparse.csr_array((len(y), 1))
    width = len(groupings[0].columns) if groupings else 1
    # A dense product costs about a twentieth as much for each entry as gathering for each row.
    if (first.shape[1] + others) * others > max(
        20 * len(y) * sum(len(g.columns) for g in groupings), 2**17
    ):
        return None
    rest = sparse.hstack([*map(_expand, groupings[1:]), dense], format="csr")
    cross = (first.T @ rest).toarray().reshape(-1, width, rest.shape[1])
    own = np.zeros((len(cross), width, width))
    if groupings:
        matrix = groupings[0].matrix
        np.add.at(own, groupings[0].factor.codes, matrix[:, :, None] * matrix[:, None, :])
    for integrated in (others, 0):
        joined = np.concatenate([own, cross[..., :integrated]], axis=-1)
        patterns, pattern_of_level = np.unique(joined, axis=0, return_inverse=True)
        if (len(patterns) * width + integrated) * integrated**2 <= MAX_SCHUR_WORK:
            break
    outer = (rest.T @ rest).toarray()
    sums = CrossProducts(
        len(y),
        origin,
        outer,
        cross,
        pattern_of_level.ravel(),
        patterns[..., :width],
        patterns[..., width:],
    )
    return suited_to(sums, y[None], fixed, groupings)


def suited_to(
    sums: CrossProducts, responses: np.ndarray, fixed: np.ndarray, groupings: Sequence[Grouping]
) -> CrossProducts:
    """The sums, with a decomposition if the terms all but fit any of (count, row) responses."""
    rest = sparse.hstack([*map(_expand, groupings[1:]), sparse.csr_array(fixed)], format="csr")
    residuals = (responses - fixed @ sums.origin).T
    squares, scores = np.sum(residuals**2, axis=0), rest.T @ residuals
    noise, gram = squares, sums.outer[:-1, :-1]
    ridge = np.diag(_LEAST_NOISE * np.diag(gram) + 1e-300)
    if groupings:
        totals = (_expand(groupings[0]).T @ residuals).reshape(*sums.cross.shape[:2], -1)
        inverse = np.linalg.pinv(sums.own, hermitian=True, rtol=1e-14)[sums.pattern_of_level]
        means, cross = inverse @ totals, sums.cross[..., :-1]
        noise = noise - np.sum(means * totals, axis=(0, 1))
        scores = scores - np.tensordot(cross, means, ((0, 1), (0, 1)))
        gram = gram - np.tensordot(cross, inverse @ cross, ((0, 1), (0, 1)))
    noise = noise - np.sum(scores * np.linalg.solve(gram + ridge, scores), axis=0)
    # Inverting a level's block loses more where its columns are nearly dependent, up to the square.
    condition = np.linalg.cond(sums.own).max() if sums.own.shape[-1] > 1 else 1.0
    least = _LEAST_NOISE * len(fixed)
    if not np.any(noise < max(least, min(least * condition, math.sqrt(least))) * squares):
        return sums._replace(decomposition=None)
    codes, own = np.zeros(len(fixed), int), np.zeros((len(fixed), 1))
    if groupings:
        codes, own = groupings[0].factor.codes, groupings[0].matrix
    return sums._replace(decomposition=decompose(codes, own, rest.toarray()))


def with_response(
    sums: CrossProducts, y: Any, fixed: np.ndarray, groupings: Sequence[Grouping]
) -> CrossProducts:
    """The cross-products of the same design with another response, which may be traced."""
    residuals = y - fixed @ sums.origin
    by_level = [
        jax.ops.segment_sum(g.matrix * residuals[:, None], g.factor.codes, len(g.factor.levels))
        for g in groupings
    ]
    column = jnp.concatenate(
        [*map(jnp.ravel, by_level[1:]), residuals @ fixed, (residuals @ residuals)[None]]
    )
    cross = jnp.asarray(sums.cross).at[..., -1].set(by_level[0]) if groupings else sums.cross
    outer: Any = jnp.asarray(sums.outer).at[-1].set(column).at[:, -1].set(column)
    return sums._replace(outer=outer, cross=cross)  # type: ignore[arg-type]


def _invert(matrices: Any) -> tuple[Any, Any]:
    """Inverses and log determinants of small positive definite matrices, by the sweep operator.

    A few array operations serve the whole batch, where LAPACK would be called for each matrix.
    """
    determinant: Any = 0.0
    for unit in np.eye(matrices.shape[-1]):
        column = jnp.sum(matrices * unit, axis=-1)
        pivot = jnp.sum(column * unit, axis=-1, keepdims=True)
        ratios = (column * (1 - unit) - unit / 2) / pivot
        reduced = matrices - column[..., :, None] * (column / pivot)[..., None, :]
        edges = ratios[..., :, None] * unit + ratios[..., None, :] * unit[:, None]
        matrices = reduced * np.outer(1 - unit, 1 - unit) + edges
        determinant += jnp.log(pivot[..., 0])
    return -matrices, determinant


@jax.custom_jvp
def _determinant_and_form(matrix: Any, vector: Any) -> tuple[Any, Any]:
    """``log det(matrix)`` and ``vector @ inv(matrix) @ vector``."""
    root = jnp.linalg.cholesky(matrix, symmetrize_input=False)
    scores = solve_triangular(root, vector, lower=True)
    return 2 * jnp.sum(jnp.log(jnp.diagonal(root))), scores @ scores


@_determinant_and_form.defjvp
def _through_the_inverse(primals: Any, tangents: Any) -> Any:
    # Differentiating the Cholesky factor itself would cost three times as much.
    (matrix, vector), (change, shift) = primals, tangents
    root = jnp.linalg.cholesky(matrix, symmetrize_input=False)
    half = solve_triangular(root, np.eye(len(root)), lower=True)
    inverse = half.T @ half
    solution = inverse @ vector
    values = 2 * jnp.sum(jnp.log(jnp.diagonal(root))), solution @ vector
    return values, (jnp.sum(inverse * change), solution @ (2 * shift - change @ solution))


def _product(left: Any, right: Any) -> Any:
    """A matrix product of small, batched factors that fuses with its neighbours."""
    return jnp.sum(left[..., :, :, None] * right[..., None, :, :], axis=-2)


class Collapsed(Precomputed):
    """The response's marginal distribution. It is a density of the data in ``sums`` alone.

    Parameters
    ----------
    coefficients
        Of the groups that stay parameters, and then the fixed effects.
    roots
        A Cholesky factor of the covariance of each grouping that is integrated out, with its
        number of levels.
    log_jacobian
        Of the response's transformation.
    """

    support = dist.constraints.real_vector

    def __init__(
        self,
        sums: CrossProducts,
        coefficients: Any,
        roots: Sequence[tuple[Any, int]],
        sigma: Any,
        log_jacobian: Any,
    ) -> None:
        super().__init__(event_shape=(sums.num_rows,), validate_args=False)
        self._sums, self._sigma, count = sums, sigma, sums.num_integrated
        origin = np.concatenate([np.zeros(len(coefficients) - len(sums.origin)), sums.origin])
        weights = jnp.append(origin - coefficients, 1.0)
        # Effects are in units of sigma, so that it leaves every matrix below.
        self._root = root = roots[0][0] / sigma if roots else jnp.zeros((1, 1))
        self._inverse, log_determinants = _invert(
            np.eye(len(root)) + _product(root.T, _product(sums.own, root))
        )
        shrink = _product(root, _product(self._inverse, root.T))
        self._shrink = shrink[sums.pattern_of_level]
        self._totals = sums.cross[..., count:] @ weights
        modes = jnp.sum(self._shrink * self._totals[:, None, :], axis=-1)
        repeats = np.bincount(sums.pattern_of_level).astype(float)
        log_determinant = repeats @ log_determinants
        squares = weights @ sums.outer[count:, count:] @ weights - jnp.sum(modes * self._totals)
        if count:
            self._others = block_diag(
                *(jnp.kron(np.eye(levels), r / sigma) for r, levels in roots[1:])
            )
            explained = (repeats[:, None, None] * sums.linked).reshape(-1, count).T @ (
                shrink @ sums.linked
            ).reshape(-1, count)
            self._schur = (
                np.eye(count)
                + self._others.T @ (sums.outer[:count, :count] - explained) @ self._others
            )
            left = sums.outer[:count, count:] @ weights - modes.ravel() @ sums.cross[
                ..., :count
            ].reshape(-1, count)
            self._scores = left @ self._others
            more, explained = _determinant_and_form(self._schur, self._scores)
            log_determinant, squares = log_determinant + more, squares - explained
        # Rounding can leave a negative sum of squares at absurd parameter values.
        deviance = (
            sums.num_rows * (math.log(math.tau) + 2 * jnp.log(sigma))
            + log_determinant
            + jnp.abs(squares) / sigma**2
        )
        self._log_prob = log_jacobian - deviance / 2

    def draw_effects(self, key: Any) -> tuple[Any, Any]:
        """A draw, given the data, of the first grouping's effects, and of the others' flat."""
        count, totals = self._sums.num_integrated, self._totals
        noise = self._sigma * jax.random.normal(key, (count + totals.size,))
        others = jnp.zeros(0)
        if count:
            root = jnp.linalg.cholesky(self._schur)
            others = self._others @ cho_solve((root, True), self._scores + root @ noise[:count])
            totals = totals - self._sums.cross[..., :count] @ others
        spread = (self._root @ jnp.linalg.cholesky(self._inverse))[self._sums.pattern_of_level]
        first = self._shrink @ totals[..., None] + spread @ noise[count:].reshape(*totals.shape, 1)
        return first[..., 0], others
