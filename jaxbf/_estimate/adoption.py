"""Take in draws that were sampled elsewhere, and make sure that they are this model's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxbf import core
from jaxbf._checks import scatter
from jaxbf._errors import ModelError
from jaxbf._estimators import policy
from jaxbf._estimators.job import Job
from jaxbf._model import Part
from jaxbf._model.readout import join
from jaxbf._model.regions.placing import is_auxiliary
from jaxbf._model.sites import transform_of
from jaxbf.results import Posterior


def adopt(job: Job, part: Part, source: Any) -> tuple[np.ndarray, np.ndarray, bool]:
    """Unconstrained (chain, draw, dim) positions, divergences, and whether they passed the test.

    Draws that neither pass nor clearly fail `_require_posterior` serve only to start chains.
    """
    density, (draws, diverging) = part.cells.density, _unpack(source)
    shape = _common_shape(part, draws)
    least = max(policy.MIN_GIVEN_DRAWS, density.dim)
    if shape[1] < 4 or np.prod(shape) < least:
        raise ModelError(
            f"Too few draws: {shape[0]} chains of {shape[1]}, for {density.dim} parameters. Give "
            f"at least {least} in all, or let jaxbf.fit sample the model."
        )
    positions = unconstrain(job, part, draws, int(np.prod(shape)))
    # Draws made in float32 can sit exactly on a bound.
    positions = np.where(np.isinf(positions), np.sign(positions) * 17, positions)
    if not np.isfinite(positions).all():
        site = density.coordinate_name(int(np.argmin(np.isfinite(positions).all(axis=0))))
        raise ModelError(
            f"Some draws of {site!r} are NaN, or outside the support of its prior. Give this "
            "model's draws as numpyro.sample returns them, not transformed to the unconstrained "
            "scale."
        )
    is_proven = _require_posterior(job, part, positions.reshape(*shape, -1))
    diverging = (
        np.zeros(shape, bool) if diverging is None else np.array(diverging, bool).reshape(shape)
    )
    return positions.reshape(*shape, -1), diverging, is_proven


def unconstrain(job: Job, part: Part, draws: Mapping[str, Any], count: int) -> np.ndarray:
    """The (count, dim) positions of so many values of every latent site."""
    density = part.cells.density
    columns = [np.array(draws[b.name], float).reshape(count, -1) for b in density.blocks]

    def invert(trace: dict) -> dict:
        latents = [trace[block.name] for block in density.blocks]
        return {"position": join([transform_of(site).inv(site["value"]) for site in latents])}

    inverse = part.at_values(invert)
    return job.programs.evaluate(inverse, np.hstack(columns), "position")


def _unpack(source: Any) -> tuple[Mapping[str, Any], Any]:
    if isinstance(source, Posterior):
        return source.draws, source.diverging
    if hasattr(source, "get_samples"):
        if source.last_state is None:
            raise ModelError("This MCMC object has no draws yet. Call its run method first.")
        extra = source.get_extra_fields(group_by_chain=True)
        return source.get_samples(group_by_chain=True), extra.get("diverging")
    if hasattr(source, "posterior"):
        statistics = getattr(source, "sample_stats", {})
        draws = {
            k: v.transpose("chain", "draw", ...) for k, v in source.posterior.data_vars.items()
        }
        return draws, statistics.get("diverging")
    if isinstance(source, Mapping):
        return source, None
    raise TypeError(
        f"Cannot take draws from {type(source).__name__}. Give a NumPyro MCMC object, ArviZ data, "
        "or a dictionary of (chain, draw, ...) arrays."
    )


def _common_shape(part: Part, draws: Mapping[str, Any]) -> tuple[int, ...]:
    shape: tuple[int, ...] = ()
    for name in part.model.fixed:
        if name in draws and np.ptp(np.asarray(draws[name]), axis=(0, 1)).any():
            raise ModelError(
                f"The draws of {name!r} vary, but {part.model.name} fixes it to a constant, so "
                "they are from another model. Give draws of the model in which it is fixed."
            )
    for block in part.cells.density.blocks:
        if block.name not in draws and is_auxiliary(block.name):
            raise ModelError(
                f"{part.model.name} is restricted by a condition, so it takes only draws that "
                "jaxbf.fit made of it. Pass the model itself to the other functions."
            )
        if block.name not in draws:
            raise ModelError(
                f"The draws lack the site {block.name!r}, which is a parameter of "
                f"{part.model.name}. Give draws of every parameter. These have: "
                f"{', '.join(map(repr, draws))}."
            )
        found = np.shape(draws[block.name])
        shape = shape or found[:2]
        if len(found) < 2 or found != (*shape, *block.constrained_shape):
            wanted = ", ".join(["chain", "draw", *map(str, block.constrained_shape)])
            raise ModelError(
                f"The draws of {block.name!r} have shape {found}, but need ({wanted}). From "
                "NumPyro, pass the MCMC object, or get_samples(group_by_chain=True)."
            )
    return shape


def _require_posterior(job: Job, part: Part, positions: np.ndarray) -> bool:
    """Refuse draws that are clearly not the posterior's. Returns whether they clearly are.

    By Stein's identities: under the posterior, E[gradient] = 0 and E[offset * gradient] = -1.
    """
    cell, dim = part.cells, positions.shape[-1]
    flat = positions.reshape(-1, dim)
    impossible = ~np.isfinite(job.programs.log_joint(cell, flat))
    if impossible.any():
        raise ModelError(
            f"{part.model.name} gives zero density to {impossible.sum():,} of the draws, so they "
            "are from another model or other data. Check the inputs, or use jaxbf.fit."
        )
    # The identities fail if the density drops to zero at a boundary near the draws.
    noise, _ = scatter(np.random.default_rng(0), 512, dim, widen=False)
    if not np.isfinite(
        job.programs.log_joint(cell, flat[np.arange(512) % len(flat)] + noise * flat.std(axis=0))
    ).all():
        return False
    is_proven = True
    gradients = job.programs.evaluate(cell, flat, "gradient").reshape(positions.shape)
    for terms in (gradients, (positions - flat.mean(axis=0)) * gradients + 1):
        terms = terms.transpose(2, 0, 1)
        errors = np.sqrt([core.variance_of_sum(term) for term in terms])
        scores = np.abs(terms.sum(axis=(1, 2))) / (errors + 1e-300)
        # Many small misses add up to as much as one large one.
        is_proven &= scores.max() < policy.SUSPECT_SCORE and np.sum(scores**2) < 16 + 2 * dim
        if scores.max() > policy.WRONG_SCORE:
            site = cell.density.coordinate_name(int(scores.argmax()))
            raise ModelError(
                f"The draws of {site!r} are not from the posterior of {part.model.name}: their "
                "mean or spread does not fit this model's priors and data. Check that the draws "
                "come from the same priors and data, and that their chains converged, or let "
                "jaxbf.fit sample the model."
            )
    return bool(is_proven)
