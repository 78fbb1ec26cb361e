"""Whole runs of importance sampling and of thermodynamic integration, of a fixed length."""

import jax
import jax.numpy as jnp

from jaxbf.core._bridge import Proposal, fit_proposal
from jaxbf.core._copula import normal_proposal, profile_lines, skew_marginals
from jaxbf.core._importance import (
    Cover,
    ImportanceEstimate,
    average_weights,
    defensive_cover,
    patch_cover,
)
from jaxbf.core._mcmc import Tuning
from jaxbf.core._modes import climb
from jaxbf.core._namespace import Array, LogDensityFn
from jaxbf.core._thermodynamic import (
    Ladder,
    PathEstimate,
    integrate_path,
    reference_path,
    sweep_ladder,
)

_NUM_PATCHES = 12
_BATCH_SIZE = 256


def importance_sampling(
    key: Array, log_density_fn: LogDensityFn, start: Array, *, num_draws: int = 4096
) -> ImportanceEstimate:
    """Estimate the log integral of a density that has one mode, without a sampler.

    Laplace's approximation at the mode gets skewed marginals, and further mixture components where
    a trial run shows that the target exceeds it. Works under ``jit`` and ``vmap``, in the precision
    of ``start``.

    Parameters
    ----------
    key
        A JAX random key.
    log_density_fn
        The unnormalised log density of one (dim,) point, on the whole real space. It must be
        twice differentiable.
    start : (dim,)
        Where to start the climb to the mode.
    num_draws
        An even number, for the trial run and again for the estimate.

    Returns
    -------
    ImportanceEstimate
        Trust it only if ``ess`` is at least a fifth of the draws. NaN if the density is NaN at any
        point drawn, or is not concave where the climb ends.
    """
    start = jnp.asarray(start)
    if start.ndim != 1 or num_draws < 256 or num_draws % 2:
        raise ValueError(
            f"start has shape {start.shape} and num_draws is {num_draws}. Give start the shape "
            "(dim,), and make num_draws an even number of at least 256."
        )

    def evaluate(points: Array) -> Array:
        flat = points.reshape(-1, len(start)).astype(start.dtype)
        return jax.lax.map(log_density_fn, flat, batch_size=_BATCH_SIZE).reshape(points.shape[:-1])

    def draw(key: Array, proposal: Proposal, cover: Cover) -> tuple[Array, Array, Array]:
        normal_key, uniform_key = jax.random.split(key)
        noise = cover.draw(
            jax.random.normal(normal_key, (num_draws // 2, len(start))),
            jax.random.uniform(uniform_key, (num_draws // 2,)),
        )
        points, log_proposal = proposal.place(noise)
        return noise, evaluate(points) - log_proposal, cover.log_ratio(noise)

    def estimate(log_target: Array, log_cover: Array) -> ImportanceEstimate:
        return average_weights((log_target - log_cover).reshape(-1, 2), log_cover.reshape(-1, 2))

    mode = climb(log_density_fn, start, 400, 1e-4).position
    root = jnp.linalg.cholesky(-jax.hessian(log_density_fn)(mode))
    normal = normal_proposal(mode, jax.scipy.linalg.cho_solve((root, True), jnp.eye(len(mode))))
    proposal = skew_marginals(normal, evaluate(profile_lines(normal)))
    proposal, cover = jax.tree.map(jnp.asarray, (proposal, defensive_cover(len(mode))))
    trial_key, key = jax.random.split(key)
    noise, log_target, log_cover = draw(trial_key, proposal, cover)
    log_target -= estimate(log_target, log_cover).log_ml
    return estimate(*draw(key, proposal, patch_cover(cover, noise, log_target, _NUM_PATCHES))[1:])


def thermodynamic_integration(
    key: Array,
    log_density_fn: LogDensityFn,
    draws: Array,
    *,
    num_rungs: int = 8,
    num_sweeps: int = 256,
    max_tree_depth: int = 6,
) -> PathEstimate:
    """Estimate the log integral of a density along a path from a reference that is fitted to it.

    Works under ``jit`` and ``vmap``, in the precision of ``draws``.

    Parameters
    ----------
    key
        A JAX random key.
    log_density_fn
        The unnormalised log density of one (dim,) point, on the whole real space.
    draws : (chain, draw, dim)
        Unconstrained draws of it. They fit the reference, and each chain's last starts a ladder.
    num_rungs
        The number of temperatures.
    num_sweeps
        NUTS transitions on every rung: so many to tune the step sizes, and again for the estimate.
    max_tree_depth
        A trajectory has fewer than ``2 ** max_tree_depth`` steps.
    """
    draws = jnp.asarray(draws)
    if draws.ndim != 3 or draws.shape[1] < 16 or num_rungs < 2 or num_sweeps < 16:
        raise ValueError(
            f"draws has shape {draws.shape}, num_rungs is {num_rungs} and num_sweeps is "
            f"{num_sweeps}. Give draws the shape (chain, draw, dim) with at least 16 draws in a "
            "chain, and use at least 2 rungs and 16 sweeps."
        )
    flat = draws.reshape(-1, draws.shape[-1])
    reference = fit_proposal(
        flat, jax.lax.map(jax.grad(log_density_fn), flat, batch_size=_BATCH_SIZE)
    )
    path_fns = reference_path(log_density_fn, reference)
    temperatures = jnp.linspace(0, 1, num_rungs, dtype=draws.dtype) ** 2

    def run(key: Array, start: Array) -> Array:
        def stage(ladder: Ladder, plan: tuple[Array, Array]) -> tuple[Ladder, Array]:
            stage_key, adapt = plan
            ladder, seen = sweep_ladder(
                stage_key,
                *path_fns,
                ladder,
                Tuning(num_sweeps, adapt, 0.8, jnp.inf),
                capacity=num_sweeps,
                max_tree_depth=max_tree_depth,
                vectorized=True,
            )
            return ladder, seen.integrand

        position = jnp.tile(reference.locate(start), (num_rungs, 1))
        steps, climbing = jnp.full_like(temperatures, 0.3), jnp.zeros(num_rungs, bool)
        ladder = Ladder(num_rungs, temperatures, steps, jnp.ones_like(position), position, climbing)
        # Tuning and sampling are one loop, so that the density is compiled once.
        return jax.lax.scan(stage, ladder, (jax.random.split(key), jnp.array([True, False])))[1][1]

    integrand = jax.vmap(run)(jax.random.split(key, len(draws)), draws[:, -1])
    return integrate_path(temperatures, integrand)
