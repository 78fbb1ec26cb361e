"""`marginal_likelihood`, `bayes_factor` and `compare`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbf._checks import warn_of
from jaxbf._errors import ModelError, suggest
from jaxbf._estimate.sides import Side, Source
from jaxbf._estimate.steps import solve
from jaxbf._estimate.table import describe, divide
from jaxbf._estimators.job import Job, open_job
from jaxbf._settings import NUTS, Method
from jaxbf._verbs.curves import divide_curves
from jaxbf._verbs.problem import set_up
from jaxbf.results import BayesFactor, Comparison, MarginalLikelihood, Sensitivity


def estimate(job: Job, sources: Sequence[Source], names: Sequence[str] = ()) -> list[Side]:
    """Check a question of one row, and answer it."""
    sides = set_up(job, sources, {}, names=names)
    solve(job, sides, against=None if names else 1)
    return sides


def marginal_likelihood(
    model_or_fit: Source,
    *,
    method: Method = None,
    sampler: NUTS | None = None,
    precision: float = 0.02,
    max_seconds: float | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> MarginalLikelihood:
    """The log marginal likelihood of a model, with its error and a verdict.

    Parameters
    ----------
    model_or_fit
        A `Model`, or a `Fit` whose draws are used first. The fit is left as it was.
    method, sampler
        Settings of the estimator and of NUTS. With neither, jaxbf picks the route, and a small
        model may need no chains.
    precision
        The Monte Carlo standard error to reach, on the log scale.
    max_seconds
        Stop after about this long, and return what there is by then, flagged.
    seed
        By default a fresh one, which the result records.
    progress
        Whether long work shows a progress bar, in a terminal or a notebook.

    Raises
    ------
    ModelError
        Before any sampling, if the model or its data leave the answer undefined.
    """
    with open_job(sampler, seed, progress, method, precision, max_seconds=max_seconds) as job:
        (side,) = estimate(job, [model_or_fit])
        result = MarginalLikelihood(
            log_ml=float(side.table.log_ml[0]),
            mcse=math.sqrt(side.table.variance[0]),
            name=side.name,
            observations=side.data(job).fingerprint(),
            priors_from_data=side.priors_from_data,
            problems=tuple(problem.text for problem in side.table.problems_at()),
            diagnostics=side.table.summary(),
            **describe([side.table]) | job.provenance,
        )
    warn_of(result.problems)
    return result


def bayes_factor(
    numerator: Source,
    denominator: Source,
    *,
    method: Method = None,
    sampler: NUTS | None = None,
    precision: float = 0.02,
    max_seconds: float | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> BayesFactor:
    """The Bayes factor of ``numerator`` over ``denominator``, with its error and a verdict.

    Each is a `Model`, a `Fit` or a marginal likelihood, which is used as it stands.
    ``precision`` is the error of the log Bayes factor, both models included. The other
    parameters are those of `marginal_likelihood`. If either is a closed form over an array of
    priors, so is the result.

    Raises
    ------
    ModelError
        Before any sampling, if a model is ill-posed or the two observe different data.
    """
    if isinstance(numerator, Sensitivity) or isinstance(denominator, Sensitivity):
        result = divide_curves(numerator, denominator)
    else:
        with open_job(sampler, seed, progress, method, precision, max_seconds=max_seconds) as job:
            result = BayesFactor(
                **ratio_of(estimate(job, [numerator, denominator])) | job.provenance
            )
    warn_of(result.problems)
    return result


def ratio_of(sides: Sequence[Side]) -> dict[str, Any]:
    """The fields of the Bayes factor of one side over another."""
    top, bottom = (side.table for side in sides)
    (log_bf,), (variance,) = divide(top, bottom)
    return {
        "log_bf": float(log_bf),
        "mcse": math.sqrt(variance),
        "numerator": top.name,
        "denominator": bottom.name,
        "problems": _problems(sides),
        **describe([top, bottom]),
        "diagnostics": {"numerator": top.summary(), "denominator": bottom.summary()},
    }


def compare(
    models: Mapping[str, Source],
    *,
    prior: Mapping[str, float] | Sequence[float] | None = None,
    against: str | None = None,
    method: Method = None,
    sampler: NUTS | None = None,
    precision: float = 0.02,
    max_seconds: float | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Comparison:
    """Marginal likelihoods, Bayes factors and posterior probabilities of several models.

    Parameters
    ----------
    models
        Models, fits or marginal likelihoods of the same data, by name.
    prior
        Their prior probabilities, by name or in order, which are scaled to sum to 1. By default
        equal.
    against
        The name of the Bayes factors' denominator. By default the first.
    precision
        The error to reach in the log Bayes factor of any two.
    method, sampler, max_seconds, seed, progress
        As in `marginal_likelihood`.
    """
    if not isinstance(models, Mapping) or len(models) < 2:
        raise ModelError("compare takes a dictionary of two or more models, by name.")
    names = [str(name) for name in models]
    against = names[0] if against is None else str(against)
    if against not in names:
        raise ModelError(f"against={against!r} is not one of the models. {suggest(against, names)}")
    weights = _read_prior(prior, list(models))
    with open_job(sampler, seed, progress, method, precision, max_seconds=max_seconds) as job:
        sides = estimate(job, list(models.values()), names=names)
    tables = [side.table for side in sides]
    log_ml = np.array([table.log_ml[0] for table in tables])
    result = Comparison(
        names=tuple(names),
        against=against,
        prior=weights,
        log_ml=np.full_like(log_ml, np.nan) if sides[0].improper else log_ml,
        log_bf=log_ml - log_ml[names.index(against)],
        log_ml_mcse=np.sqrt([table.variance[0] for table in tables]),
        sound=np.array([not table.problems_at() for table in tables]),
        problems=_problems(sides),
        diagnostics={table.name: table.summary() for table in tables},
        **describe(tables) | job.provenance,
    )
    warn_of(result.problems)
    return result


def _read_prior(prior: Any, names: list[str]) -> np.ndarray:
    given: Any = [1] * len(names) if prior is None else prior
    if hasattr(given, "keys"):
        given = [given[name] for name in names] if set(given.keys()) == set(names) else []
    weights = np.asarray(given)
    valid = weights.shape == (len(names),) and weights.dtype.kind in "iuf"
    if not (valid and np.all(weights >= 0) and 0 < weights.sum() < np.inf):
        raise ModelError(f"prior={prior!r}: give a probability, 0 or more, for each of {names}.")
    return weights / weights.sum()


def _problems(sides: Sequence[Side]) -> tuple[str, ...]:
    return tuple(f"{side.name}: {p.text}" for side in sides for p in side.table.problems_at())
