"""`savage_dickey`: a Bayes factor against a point null, from the full model's draws alone."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxbf import core
from jaxbf._checks import (
    MAX_DIVERGENT,
    OUT_OF_TIME,
    require_defined,
    undefined_priors,
    validate,
    warn_of,
)
from jaxbf._engine import SEGMENT, Block, OutOfTime
from jaxbf._errors import ModelError
from jaxbf._estimate.adoption import unconstrain
from jaxbf._estimate.fit import Fit, draw_into, join_draws, measure_clamping
from jaxbf._estimators import policy, starts
from jaxbf._estimators.chains import Chains, warm_up
from jaxbf._estimators.funnels import Funnel
from jaxbf._estimators.job import Job, open_job
from jaxbf._model import Cells, Model, trace_models
from jaxbf._settings import NUTS
from jaxbf._verbs.defaults import Priors, require_stated_priors
from jaxbf._verbs.verbs import estimate, ratio_of
from jaxbf.core._bridge import NUM_FOLDS, split_folds
from jaxbf.results import Ordinates, SavageDickey


def savage_dickey(
    fit: Fit,
    site: str | Mapping[str, Any],
    *,
    at: Any = 0.0,
    sampler: NUTS | None = None,
    precision: float = 0.02,
    max_seconds: float | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> SavageDickey:
    """The Bayes factor of a fitted model over its point null, ``model.fix(site=at)``.

    It is the prior density at the null over the posterior density there. The posterior ordinate
    comes from conditional densities, not from a kernel estimate, and where the site's prior
    depends on other parameters the ratio is corrected for that. If the null lies where the draws
    say too little, both models are bridged instead, and ``method`` says so.

    Parameters
    ----------
    fit
        The full model's posterior. It is left as it was.
    site, at
        The site and its null value, or ``{site: value, ...}`` for a joint null.
    sampler, precision, max_seconds, seed, progress
        As in `marginal_likelihood`.
    """
    if not isinstance(fit, Fit):
        raise TypeError(
            f"Expected a Fit, but got {type(fit).__name__}. Call jaxbf.fit(model) first."
        )
    values = dict(site) if isinstance(site, Mapping) else {site: at}
    if not values or not all(isinstance(n, str) and n not in fit.model.fixed for n in values):
        raise ModelError(f"site={site!r}: name a free site, or give {{site: value, ...}}.")
    null = fit.part.model.fix(**values)
    with open_job(sampler, seed, progress, None, precision, max_seconds=max_seconds) as job:
        pair = fit.model, null
        require_stated_priors(
            [Priors(m.name, m.describe_priors(), m.priors_from_data) for m in pair]
        )
        fields = _from_ordinate(job, fit, null, list(values))
        if fields is None:
            fields = ratio_of(estimate(job, [fit, null]))
            fields["method"] += ", since the draws cannot give the ordinate"
        result = SavageDickey(
            **fields | job.provenance, ordinates=_ordinates(job, fit, null, list(values))
        )
    warn_of(result.problems)
    return result


def _from_ordinate(job: Job, fit: Fit, null: Model, names: list[str]) -> dict[str, Any] | None:
    """The Bayes factor's fields, or ``None`` if this route cannot be trusted to give them."""
    (full,), (nested,) = trace_models([fit.part.model, null], {}, 1, "always")
    validate(job.programs, nested)
    density, draws = full.cells.density, fit.draws_for(job, full).positions
    if nested.cells.density is not density or fit.problems or draws.shape[1] < SEGMENT:
        return None
    # A prior's mass takes the bridge to find, or to check.
    doubtful = any(block.is_doubtful for block in density.blocks)
    if doubtful or full.model.declared or undefined_priors(job.programs, full) or not fit.is_proven:
        return None
    for part in (full, nested):
        require_defined(job.programs, part, job.precision)
    block, chains = job.lone_block(full.cells, 2**32 + 1), None
    try:
        with job.clock.enforced():
            if not fit.is_vetted and starts.chains_elsewhere(job, block, draws):
                return None
    except (Funnel, OutOfTime):
        return None
    spans = [np.arange(block.start, block.stop) for block in density.blocks if block.name in names]
    tested = (np.concatenate(spans)[:, None] == np.arange(density.dim)).astype(float)
    last = {block.name: fit.draws[block.name][0, -1] for block in density.blocks}
    last |= {name: np.broadcast_to(null.fixed[name], last[name].shape) for name in names}
    at = tested @ np.nan_to_num(unconstrain(job, full, last, 1)[0], nan=1e9, posinf=1e9, neginf=1e9)
    # A null on a bound has no coordinates, and the middle of the posterior will do.
    at = np.where(np.abs(at) < 700, at, tested @ draws.mean(axis=(0, 1)))
    batches = [_log_terms(job, full.cells, nested.cells, tested, at, draws)]
    while True:
        flat = np.concatenate([batch.reshape(-1, SEGMENT) for batch in batches])
        if np.isnan(flat).any() or not np.isfinite(flat.max()):
            return None
        pooled = core.reweight(core.sum_segments(flat[None]), np.ones((len(flat), 1)))
        variance = sum(core.variance_of_sum(np.exp(batch - pooled.log_ml[0])) for batch in batches)
        extra = flat.size * (variance / job.precision**2 - 1)
        if (
            pooled.ess[0] < max(policy.MIN_ORDINATE_ESS, policy.MIN_ORDINATE_EFFICIENCY * flat.size)
            or pooled.tail_index[0] > policy.MAX_ORDINATE_TAIL_INDEX
            or extra > policy.MAX_ORDINATE_DRAWS
        ):
            return None
        if extra <= 0:
            break
        try:
            with job.clock.enforced():
                chains = chains or warm_up(job, block, starts.resume(job, block, draws))[0]
                chains, more, diverging = _draw_more(job, block, chains, extra + 0.15 * flat.size)
        except OutOfTime:
            break
        except Funnel:
            return None
        if diverging.mean() > MAX_DIVERGENT:
            return None
        batches.append(_log_terms(job, full.cells, nested.cells, tested, at, more))
    weights = {
        "num_draws": flat.size,
        "weight_ess": float(pooled.ess[0]),
        "pareto_k": float(pooled.pareto_k[0]),
        "tail_index": float(pooled.tail_index[0]),
    }
    return {
        "log_bf": math.log(flat.size) - float(pooled.log_ml[0]),
        "mcse": math.sqrt(variance),
        "numerator": fit.model.name,
        "denominator": null.name,
        "problems": (OUT_OF_TIME[0].text,) if extra > 0 else (),
        "factors": density.factors,
        "method": "Savage-Dickey",
        "priors": {model.name: model.describe_priors() for model in (fit.model, null)},
        "num_draws": flat.size,
        "diagnostics": dict(fit.diagnostics) | weights,
    }


def _draw_more(
    job: Job, block: Block, chains: Chains, count: float
) -> tuple[Chains, np.ndarray, np.ndarray]:
    length = math.ceil(max(count, job.first_draws) / job.num_chains / SEGMENT) * SEGMENT
    chains = draw_into(pieces := list[Any](), job, block, chains, length)
    return chains, *join_draws(pieces)


def _log_terms(
    job: Job, full: Cells, null: Cells, tested: np.ndarray, at: np.ndarray, draws: np.ndarray
) -> np.ndarray:
    """For each (chain, draw), the log of a term whose mean is the null's Bayes factor."""
    draws = draws[:, draws.shape[1] % SEGMENT :]
    flat = draws.reshape(-1, draws.shape[-1])
    folds, training = split_folds(draws)
    _, gradients = split_folds(job.programs.evaluate(full, flat, "gradient").reshape(draws.shape))

    def weigh(fold: int) -> tuple[np.ndarray, ...]:
        proposal = core.fit_proposal(training[fold], gradients[fold])
        return core.conditional_weights(proposal, folds[fold], tested, at)

    log_weights, slid, mirrored = map(
        np.concatenate, zip(*job.engine.each(weigh, range(NUM_FOLDS)), strict=True)
    )
    # In the null the tested coordinates are idle and standard normal: at 0, they add a constant.
    log_null = job.programs.log_joint(null, slid * (1 - tested.sum(axis=0)))
    log_null += len(tested) / 2 * math.log(math.tau)
    terms = log_weights + log_null - job.programs.log_joint(full, flat)
    if measure_clamping(job, null, slid).get("clamped"):
        terms[:] = np.nan
    # Weight that falls beyond a wall of zero density would be lost without a trace.
    return np.where(np.isfinite(job.programs.log_joint(full, mirrored)), terms, np.nan).reshape(
        draws.shape[:2]
    )


def _ordinates(job: Job, fit: Fit, null: Model, names: list[str]) -> Ordinates | None:
    """The curves behind the ratio, for one scalar site whose prior depends on no other."""
    blocks, name = fit.part.cells.density.blocks, names[0]
    sizes = [math.prod(block.constrained_shape) for block in blocks]
    index = next((at for at, block in enumerate(blocks) if block.name == name), None)
    if (
        len(names) > 1
        or index is None
        or sizes[index] != 1
        or not blocks[index].has_prior
        or fit.part.cells.density.sums_out
        or fit.model.declared
    ):
        return None

    def read(trace: dict) -> dict:
        prior = trace[name]["fn"]
        log_prior = jnp.where(
            prior.support(trace[name]["value"]), prior.log_prob(trace[name]["value"]), -np.inf
        )
        return {
            "log_prior": jnp.sum(log_prior),
            "parents": prior.log_prob(jnp.full(prior.shape(), at)),
        }

    at, draws = null.fixed[name].item(), fit.draws[name].ravel()
    cell = fit.part.at_values(read)
    if 0 in cell.density.graph.inputs_reaching(["parents"], {}):
        return None
    low, high = np.quantile(draws, [0.001, 0.999])
    low, high = min(low, at), max(high, at)
    values = np.append(np.linspace(low - 0.6 * (high - low), high + 0.6 * (high - low), 600), at)
    points = np.zeros((len(values), sum(sizes)))
    points[:, sum(sizes[:index])] = values
    log_prior = job.programs.evaluate(cell, points, "log_prior")
    return (
        Ordinates(name, at, float(log_prior[-1]), values[:-1], log_prior[:-1], draws)
        if np.isfinite(log_prior[-1])
        else None
    )
