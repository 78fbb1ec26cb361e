"""The likelihood of `collapsed`, by QR decompositions, for data with next to no noise.

Cross-products square the ratio of the group effects to the noise, and lose twice its digits. The
penalised least squares problem itself (Bates, Mächler, Bolker & Walker 2015) loses only as many.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import block_diag, solve_triangular

from jaxbf._model.distributions import Precomputed

# What is left of a column that the earlier ones span.
_DEPENDENT = 1e-14


class Decomposition(NamedTuple):
    """The largest factor's columns Z, and the other columns W, in orthonormal bases.

    Attributes
    ----------
    codes : (row,)
        Each row's level.
    level_basis, level_root : (row, z), (level, z, z)
        Q and R of each level's rows of Z.
    between : (level, z, w)
        W in that basis.
    within_basis, within_root : (row, k), (k, w)
        Q and R of what is left of W.
    """

    codes: np.ndarray
    level_basis: np.ndarray
    level_root: np.ndarray
    between: np.ndarray
    within_basis: np.ndarray
    within_root: np.ndarray


def decompose(codes: np.ndarray, own: np.ndarray, others: np.ndarray) -> Decomposition:
    """Gram-Schmidt in all levels at once, on (row, z) and then on (row, w) columns."""
    width, columns = own.shape[1], np.hstack([own, others])
    shares = np.zeros((codes.max() + 1, width, columns.shape[1]))
    basis = np.zeros_like(own, float)
    for at in range(columns.shape[1]):
        column = columns[:, at]
        # The second pass removes what rounding left in the first.
        for earlier in [*range(min(at, width))] * 2:
            share = np.bincount(codes, basis[:, earlier] * column)
            shares[:, earlier, at] += share
            column -= basis[:, earlier] * share[codes]
        if at < width:
            norm, before = (np.sqrt(np.bincount(codes, x**2)) for x in (column, own[:, at]))
            shares[:, at, at] = norm = np.where(norm > _DEPENDENT * before, norm, 0)
            basis[:, at] = column / np.where(norm > 0, norm, np.inf)[codes]
    within = np.linalg.qr(columns[:, width:])
    return Decomposition(codes, basis, shares[..., :width], shares[..., width:], *within)


def _eliminate(design: Any, targets: Any) -> tuple[Any, Any, Any]:
    """Ridge regression of (..., n, t) targets on a (..., n, k) design, with a unit penalty.

    Returns R, the targets in the basis Q, and their (..., n + k, t) residuals.
    """
    batch, count = design.shape[:-2], design.shape[-1]
    penalty = jnp.broadcast_to(np.eye(count), (*batch, count, count))
    basis, root = jnp.linalg.qr(jnp.concatenate([design, penalty], axis=-2))
    targets = jnp.concatenate([targets, jnp.zeros((*batch, count, targets.shape[-1]))], axis=-2)
    scores = basis.swapaxes(-1, -2) @ targets
    return root, scores, targets - basis @ scores


def _log_determinant(root: Any) -> Any:
    return 2 * jnp.sum(jnp.log(jnp.abs(jnp.diagonal(root, axis1=-2, axis2=-1))))


class Orthogonal(Precomputed):
    """As `Collapsed`, of the response ``y`` on the linear scale and less its offset."""

    support = dist.constraints.real_vector

    def __init__(
        self,
        parts: Decomposition,
        y: Any,
        coefficients: Any,
        roots: Sequence[tuple[Any, int]],
        sigma: Any,
        log_jacobian: Any,
    ) -> None:
        super().__init__(event_shape=(len(y),), validate_args=False)
        codes, basis = parts.codes, parts.level_basis
        between = jax.ops.segment_sum(basis * y[:, None], codes, len(parts.level_root))
        y = y - jnp.sum(basis * between[codes], axis=1)
        within = y @ parts.within_basis
        unexplained = jnp.sum((y - parts.within_basis @ within) ** 2)

        # Effects are in units of their own scale, and residuals in units of sigma.
        self._root = roots[0][0] if roots else jnp.zeros((1, 1))
        blocks = [jnp.kron(np.eye(levels), root) for root, levels in roots[1:]]
        self._others = block_diag(*blocks) if blocks else jnp.zeros((0, 0))
        count = len(self._others)

        def targets(columns: Any, response: Any) -> Any:
            residuals = response - columns[..., count:] @ coefficients
            scaled = columns[..., :count] @ self._others
            return jnp.concatenate([scaled, residuals[..., None]], axis=-1) / sigma

        *self._levels, left = _eliminate(
            parts.level_root @ self._root / sigma, targets(parts.between, between)
        )
        left = jnp.vstack([left.reshape(-1, count + 1), targets(parts.within_root, within)])
        log_determinant = _log_determinant(self._levels[0])
        if count:
            *self._crossed, left = _eliminate(left[:, :count], left[:, count:])
            log_determinant += _log_determinant(self._crossed[0])
        deviance = len(y) * (math.log(math.tau) + 2 * jnp.log(sigma)) + log_determinant
        self._log_prob = log_jacobian - (deviance + jnp.sum(left**2) + unexplained / sigma**2) / 2

    def draw_effects(self, key: Any) -> tuple[Any, Any]:
        """A draw, given the data, of the first grouping's effects, and of the others' flat."""
        (root, scores), count = self._levels, len(self._others)
        noise = jax.random.normal(key, (count + scores[..., 0].size,))
        others = jnp.zeros(0)
        if count:
            others = solve_triangular(self._crossed[0], self._crossed[1][:, 0] + noise[:count])
        scores = scores @ jnp.append(-others, 1.0) + noise[count:].reshape(scores.shape[:-1])
        first = solve_triangular(root, scores[..., None])[..., 0]
        return first @ self._root.T, self._others @ others
