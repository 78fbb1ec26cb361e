"""`savage_dickey`: a Bayes factor against a point null, from the full model's draws alone."""

import math
import re
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxbf._checks import (
    OUT_OF_TIME,
    require_defined,
    undefined_priors,
    validate,
    warn_of,
)
from jaxbf._engine import OutOfTime
from jaxbf._errors import ModelError
from jaxbf._estimate import loop, surveys
from jaxbf._estimate.adoption import unconstrain
from jaxbf._estimate.anchors import Anchors
from jaxbf._estimate.fit import Fit
from jaxbf._estimators import policy
from jaxbf._estimators.funnels import Funnel
from jaxbf._estimators.job import Job, open_job
from jaxbf._estimators.savage_dickey import Null, against
from jaxbf._model import Model, trace_models
from jaxbf._settings import NUTS
from jaxbf._verbs.defaults import Priors, require_stated_priors
from jaxbf._verbs.verbs import estimate, ratio_of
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
        The site and its null value, or ``{site: value, ...}`` for a joint null. In place of a site
        there may be a linear contrast such as ``"b_a - b_b"``, an equality, or one correlation of a
        larger matrix. Those nulls are made by `Model.restrict`, and both models are integrated.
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
    null = _null_of(fit, values)
    with open_job(sampler, seed, progress, None, precision, max_seconds=max_seconds) as job:
        pair = fit.model, null
        require_stated_priors(
            [Priors(m.name, m.describe_priors(), m.priors_from_data) for m in pair]
        )
        fields = (
            None if null.region or fit.is_proposed else _from_ordinate(job, fit, null, list(values))
        )
        if fields is None:
            fields = ratio_of(estimate(job, [fit, null]))
            fields["method"] += ", since the draws cannot give the ordinate"
        result = SavageDickey(
            **fields | job.provenance, ordinates=_ordinates(job, fit, null, list(values))
        )
    warn_of(result.problems)
    return result


def _null_of(fit: Fit, values: Mapping[str, Any]) -> Model:
    contrasts = [n for n in values if n not in fit.draws and re.search(r"[-+*/=[]", n)]
    sites = {name: value for name, value in values.items() if name not in contrasts}
    model = fit.model if fit.is_proposed else fit.part.model
    null = model.fix(**sites) if sites else model
    for text in contrasts:
        if re.search("[<>]", text) or np.ndim(values[text]) or ("=" in text and values[text] != 0):
            raise ModelError(
                f"{text!r} at {values[text]!r} is not a point null. Give a contrast and a number, "
                "or an equality alone. For an order, use .restrict and jaxbf.bayes_factor."
            )
        null = null.restrict(text if "=" in text else f"{text} = {float(values[text])!r}")
    return null


def _from_ordinate(job: Job, fit: Fit, null: Model, names: list[str]) -> dict[str, Any] | None:
    """The Bayes factor's fields, or ``None`` if this route cannot be trusted to give them."""
    (full,), (nested,) = trace_models([fit.part.model, null], {}, 1, "always")
    validate(job.programs, nested)
    density, given, draws = full.cells.density, fit.draws_for(job, full), fit.positions
    if nested.cells.density is not density or fit.problems:
        return None
    # A prior's mass takes the bridge to find, or to check.
    doubtful = any(block.is_doubtful for block in density.blocks)
    if doubtful or full.model.declared or undefined_priors(job.programs, full) or not fit.is_proven:
        return None
    for part in (full, nested):
        require_defined(job.programs, part, job.precision)
    try:
        with job.clock.enforced():
            block = job.lone_block(full.cells, 0)
            if not fit.is_vetted and surveys.has_other_modes(job, block, draws):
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
    anchors = Anchors(job, {"Savage-Dickey": against(Null(nested.cells, tested, at))})
    rows = anchors.add(full.cells, 0, "Savage-Dickey", given._replace(is_vetted=True), keep=False)
    if not _reach_precision(job, anchors, rows):
        return None
    (log_ml,), (variance,) = anchors.column("log_ml"), anchors.column("variance")
    weights = anchors.diagnostics(0)
    return {
        "log_bf": -float(log_ml),
        "mcse": math.sqrt(variance),
        "numerator": fit.model.name,
        "denominator": null.name,
        "problems": (OUT_OF_TIME[0].text,) if variance > job.precision**2 else (),
        "factors": density.factors,
        "method": "Savage-Dickey",
        "priors": {model.name: model.describe_priors() for model in (fit.model, null)},
        "descriptions": {m.name: m.description for m in (fit.model, null) if m.description},
        "num_draws": weights["num_draws"],
        "diagnostics": dict(fit.diagnostics) | weights,
    }


def _reach_precision(job: Job, anchors: Anchors, rows: np.ndarray) -> bool:
    """Draw on while there is time. Returns whether the ordinate can be trusted, and is cheap."""
    allowed = job.precision**2
    try:
        loop.run(job, anchors)
        while not anchors.given_up[0] and anchors.want_variance(rows, allowed):
            further = anchors.num_draws * (anchors.column("variance") / allowed - 1)
            if further[0] > policy.MAX_ORDINATE_DRAWS:
                return False
            with job.clock.enforced():
                loop.run(job, anchors)
    except OutOfTime:
        loop.take_stock(job, anchors)
    except Funnel:
        return False
    return not anchors.given_up[0]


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
