"""Draws from all the modes of a posterior, in proportion to their masses, and the list of modes."""

import math
from typing import Any

import numpy as np

from jaxbf._engine import SEGMENT
from jaxbf._estimate import loop
from jaxbf._estimate.anchors import Anchors
from jaxbf._estimate.surveys import Findings
from jaxbf._estimators import policy
from jaxbf._estimators.contract import BRIDGED
from jaxbf._estimators.job import Job
from jaxbf._model import Cells
from jaxbf.core._mixtures import DEGREES

# Larger sites, such as group effects, are left out of the list of modes.
_MAX_LISTED_SIZE = 32


def draw_in_proportion(
    job: Job, cell: Cells, findings: Findings, num_samples: int
) -> tuple[np.ndarray, dict[str, Any], tuple[str, ...]]:
    """A cell's (chain, draw, dim) draws, further diagnostics, and problems."""
    anchors = Anchors(job)
    rows = anchors.add(cell, 2**32, "bridge", None, keep=True)
    anchors.findings[0] = findings
    if findings.has_mixture:
        found: dict[str, Any] = {"sampler": "Metropolis-Hastings from a fitted mixture"}
        found |= {"unsettled": int(findings.survey.is_unsettled)} | list_modes(
            job, cell, anchors, 0
        )
        return _metropolis(job, findings, num_samples), found, ()
    loop.run(job, anchors)
    goal = np.array([math.ceil(num_samples / SEGMENT) * SEGMENT * job.num_chains])
    while anchors.want(rows, goal) or anchors.want_variance(rows, job.precision**2):
        loop.run(job, anchors)
    draws = anchors.kept(0).draws.reshape(job.num_chains, -1, cell.density.dim)[:, :num_samples]
    sampler = "NUTS" if anchors.column("route")[0] == BRIDGED else "parallel tempering"
    found = {"sampler": sampler + " in each mode" * bool(anchors.splits)}
    problems = tuple(problem.text for problem in anchors.problems(rows).get(0, ()))
    return draws, found | list_modes(job, cell, anchors, 0), problems


@np.errstate(all="ignore")
def _metropolis(job: Job, findings: Any, num_samples: int) -> np.ndarray:
    """Chains whose proposals are independent draws of the mixture, and so reach any mode."""
    landscape, rng, mixture = (
        findings.survey.landscape,
        findings.survey.rng,
        findings.population.mixture,
    )
    chains, count = [], policy.METROPOLIS_THINNING * num_samples
    for start in rng.choice(findings.population.draws, job.num_chains):
        normal = rng.standard_normal((count, landscape.dim + DEGREES))
        # The mirror images are left out, since proposals must be independent.
        points = np.vstack([start, mixture.draw(normal, rng.random((count, 2)))[::2]])
        log_weights = (landscape.heights(points) - mixture.log_density(points)).tolist()
        states = [0]
        for at, slack in enumerate(rng.exponential(size=count).tolist(), 1):
            states.append(at if log_weights[at] + slack > log_weights[states[-1]] else states[-1])
        chains.append(points[states[policy.METROPOLIS_THINNING :: policy.METROPOLIS_THINNING]])
        job.report()
    return np.stack(chains)


def list_modes(job: Job, cell: Cells, anchors: Anchors, row: int) -> dict[str, Any]:
    """The diagnostic ``modes`` of an anchor, if it has several."""
    if (own := anchors.modes(row)) is not None:
        return describe_modes(job, cell, *own)
    if (findings := anchors.findings.get(row)) is None:
        return {}
    log_share, survey = findings.log_share.copy(), findings.survey
    if split := anchors.splits.get(row):
        log_share[: len(split.rows)] = split.log_share
    elif survey.is_crowded or (survey.num_heavy > 1 and not survey.landscape.is_small):
        # The list is not complete, or has only heights, which say little about the masses.
        log_share[:] = np.nan
    return describe_modes(job, cell, findings.survey.modes.position, log_share)


def describe_modes(
    job: Job, cell: Cells, positions: np.ndarray, log_share: np.ndarray
) -> dict[str, Any]:
    """The diagnostic ``modes``: columns for the share of the mass, and for the parameters."""
    order = np.argsort(-log_share, kind="stable")
    if len(order := order[log_share[order] != -np.inf]) < 2:
        return {}
    values, columns = job.programs.evaluate(cell, positions[order], "values"), {}
    for block in cell.density.blocks:
        if math.prod(shape := values[block.name].shape[1:]) <= _MAX_LISTED_SIZE:
            for index in np.ndindex(shape):
                name = f"{block.name}[{','.join(map(str, index))}]" if index else block.name
                columns[name] = values[block.name][(slice(None), *index)]
    return {"modes": {"share": np.exp(log_share[order]), "parameters": columns}}
