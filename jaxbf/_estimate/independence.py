"""Posterior draws of a large mixed model, by Metropolis-Hastings from its importance proposal.

A proposal is one draw of the variance parameters, with several draws of the group effects. Their
mean weight is unbiased, so the chains keep the exact posterior (Andrieu & Roberts 2009).
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from jaxbf._estimate import loop
from jaxbf._estimate.anchors import Anchors
from jaxbf._estimators import policy
from jaxbf._estimators.hierarchy.estimator import Sampler, weighted_draws, without_nan
from jaxbf._estimators.job import Job
from jaxbf._model import Cells

SAMPLER = "Metropolis-Hastings with proposals from a linear mixed model"


def fit_sampler(job: Job, cell: Cells, purpose: int) -> tuple[Sampler, int, Anchors] | None:
    """A proposal that has passed its checks, with the thinning that it needs, if there is one."""
    if loop.first_estimator(job, cell) != "hierarchy":
        return None
    anchors = Anchors(job)
    anchors.add(cell, purpose, "hierarchy", None, keep=False)
    loop.run(job, anchors)
    if anchors.log_weights(0) is None or anchors.is_flagged[0]:
        return None
    efficiency = anchors.column("weight_ess")[0] / anchors.num_draws[0]
    thinning = math.ceil(policy.METROPOLIS_EFFICIENCY / efficiency)
    if thinning > policy.MAX_METROPOLIS_THINNING:
        return None
    return anchors.batches[0].state.sampler[0], thinning, anchors


def run_chains(job: Job, cell: Cells, sampler: Sampler, thinning: int) -> Iterator[np.ndarray]:
    """Yields (chain, dim) draws without end. The first batches are the warm-up."""
    rng, count = job.stream(policy.METROPOLIS_STREAM), job.num_chains
    position, held = np.zeros((count, cell.density.dim)), np.full(count, -np.inf)
    steps = itertools.count(-policy.METROPOLIS_WARM_UP)
    for number in itertools.count(policy.METROPOLIS_STREAM):
        points, log_weights = weighted_draws(job, cell, sampler, number)
        log_weights = without_nan(log_weights)
        chosen = np.argmax(log_weights + rng.gumbel(size=log_weights.shape), axis=1)
        points, totals = points[np.arange(len(points)), chosen], np.logaddexp.reduce(log_weights, 1)
        for rows in np.arange(len(points) // count * count).reshape(-1, count):
            moves = totals[rows] + rng.exponential(size=count) > held
            position = np.where(moves[:, None], points[rows], position)
            held = np.where(moves, totals[rows], held)
            if (step := next(steps)) >= 0 and step % thinning == 0:
                yield position
