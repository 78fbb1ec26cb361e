"""A one-parameter model along its parameter, by quadrature."""

from typing import Any, NamedTuple

import numpy as np

from jaxbf._checks import observations, require_defined, require_same_data
from jaxbf._errors import ModelError
from jaxbf._estimate.fit import trace_for_sampling
from jaxbf._estimators.job import Job, open_job
from jaxbf._model import Model, Part, describe_pair
from jaxbf._model.density import JOINT

_NUM_POINTS = 4000


class Profile(NamedTuple):
    """Arrays over rising ``values`` of a site. Densities are per unit of the site.

    ``log_integral`` is the running integral of prior times likelihood, so it ends at the log
    marginal likelihood; ``prior_mass`` is that of the prior.
    """

    name: str
    site: str
    values: np.ndarray
    log_prior: np.ndarray
    log_likelihood: np.ndarray
    log_integral: np.ndarray
    prior_mass: np.ndarray


def profile_pair(first: Model, second: Model) -> tuple[Profile, Profile]:
    """The profiles of two models of the same data."""
    with open_job(None, 0, False) as job:
        parts = [trace_for_sampling(job, model) for model in (first, second)]
        for part in parts:
            require_defined(job.programs, part, job.precision)
        names = describe_pair(first, second)
        require_same_data(
            observations(job.programs, parts[0], 0), observations(job.programs, parts[1], 0), names
        )
        return _profile(job, parts[0], names[0]), _profile(job, parts[1], names[1])


def _profile(job: Job, part: Part, name: str) -> Profile:
    density = part.cells.density
    if density.dim != 1:
        raise ModelError(
            f"{name} has {density.dim} parameters, and this needs one. Hold the others with .fix()."
        )

    def at(result: str, grid: np.ndarray) -> Any:
        return job.programs.evaluate(part.cells, direction * grid[:, None], result)

    # An upper bound alone is reached by a falling transform.
    site, direction = density.blocks[0].name, 1
    direction = int(np.sign(np.diff(at("values", np.arange(2.0))[site].ravel())).item())
    centre, spread = direction * at("centre", np.zeros(1)).item(), at("spread", np.zeros(1)).item()
    grid = centre + spread * np.sinh(np.linspace(-9, 9, _NUM_POINTS))
    for refine in (True, True, True, False):
        log_prior, log_likelihood = (
            np.nan_to_num(at(x, grid), nan=-np.inf, posinf=-np.inf, neginf=-np.inf) for x in JOINT
        )
        log_integral = _running_integral(grid, log_prior + log_likelihood)
        if refine:
            # More points wherever the posterior has turned out to be.
            shares = np.exp(log_integral - log_integral[-1])
            grid = np.union1d(
                grid, np.interp(np.linspace(1e-9, 1 - 1e-9, _NUM_POINTS), shares, grid)
            )
    values, prior_mass = (
        at("values", grid)[site].ravel(),
        np.exp(_running_integral(grid, log_prior)),
    )
    step = 1e-5 * spread
    with np.errstate(invalid="ignore", divide="ignore"):
        slope = (at("values", grid + step)[site] - at("values", grid - step)[site]).ravel() / (
            2 * step
        )
        log_prior = log_prior - np.log(np.abs(slope))
    kept = np.isfinite(values) & (log_prior < np.inf)
    return Profile(
        name,
        site,
        *(x[kept] for x in (values, log_prior, log_likelihood, log_integral, prior_mass)),
    )


def _running_integral(grid: np.ndarray, log_density: np.ndarray) -> np.ndarray:
    log_density = np.where(log_density < np.inf, log_density, -np.inf)
    pieces = np.logaddexp(log_density[1:], log_density[:-1]) + np.log(np.diff(grid) / 2)
    return np.logaddexp.accumulate(np.append(-np.inf, pieces))
