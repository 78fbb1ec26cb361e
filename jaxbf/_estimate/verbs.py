"""`marginal_likelihood` and `bayes_factor`."""

import math
from typing import Any

from jaxbf._checks import warn_of
from jaxbf._estimate.job import open_job
from jaxbf._estimate.sides import Side, Source, describe_method, estimate
from jaxbf._settings import NUTS, Bridge
from jaxbf.results import BayesFactor, MarginalLikelihood


def marginal_likelihood(
    model_or_fit: Source,
    *,
    method: Bridge | None = None,
    sampler: NUTS | None = None,
    precision: float = 0.02,
    seed: int | None = None,
    progress: bool = True,
) -> MarginalLikelihood:
    """The log marginal likelihood of a model, with its error and a verdict.

    Parameters
    ----------
    model_or_fit
        A `Model`, or a `Fit` whose draws are used first. The fit is left as it was.
    method, sampler
        Settings of the estimator and of NUTS.
    precision
        The Monte Carlo standard error to reach, on the log scale.
    seed
        By default a fresh one, which the result records.
    progress
        Whether long work shows a progress bar, in a terminal or a notebook.

    Raises
    ------
    ModelError
        Before any sampling, if the model or its data leave the answer undefined.
    """
    with open_job(sampler, seed, progress, method, precision) as job:
        (side,) = estimate(job, [model_or_fit])
        result = MarginalLikelihood(
            log_ml=float(side.log_ml[0]),
            mcse=math.sqrt(side.variance[0]),
            name=side.name,
            observations=side.data(job),
            problems=tuple(problem.text for problem in side.problems.get(0, ())),
            method=side.method,
            seed=job.seed,
            diagnostics=_single(side),
        )
    warn_of(result.problems)
    return result


def bayes_factor(
    numerator: Source,
    denominator: Source,
    *,
    method: Bridge | None = None,
    sampler: NUTS | None = None,
    precision: float = 0.02,
    seed: int | None = None,
    progress: bool = True,
) -> BayesFactor:
    """The Bayes factor of ``numerator`` over ``denominator``, with its error and a verdict.

    Each is a `Model`, a `Fit` or a marginal likelihood, which is used as it stands.
    ``precision`` is the error of the log Bayes factor, both models included. The other
    parameters are those of `marginal_likelihood`.

    Raises
    ------
    ModelError
        Before any sampling, if a model is ill-posed or the two observe different data.
    """
    with open_job(sampler, seed, progress, method, precision) as job:
        top, bottom = sides = estimate(job, [numerator, denominator])
    result = BayesFactor(
        log_bf=float(top.log_ml[0] - bottom.log_ml[0]),
        mcse=math.sqrt(top.variance[0] + bottom.variance[0]),
        numerator=top.name,
        denominator=bottom.name,
        problems=tuple(f"{s.name}: {p.text}" for s in sides for p in s.problems.get(0, ())),
        method=describe_method(sides),
        seed=job.seed,
        diagnostics={
            role: {"log_ml": float(side.log_ml[0]), "mcse": math.sqrt(side.variance[0])}
            | _single(side)
            for role, side in zip(("numerator", "denominator"), sides, strict=True)
        },
    )
    warn_of(result.problems)
    return result


def _single(side: Side) -> dict[str, Any]:
    """The diagnostics of a side that has one cell."""
    anchors = [anchor for pool in side.pools for anchor in pool.live]
    return dict(anchors[0].diagnostics if anchors else side.diagnostics)
