"""`effects`: a Bayes factor for each term of a formula."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from scipy.special import logsumexp

from jaxbf._checks import warn_of
from jaxbf._errors import ModelError
from jaxbf._estimate.fit import Fit
from jaxbf._estimate.steps import solve
from jaxbf._estimate.table import Table, describe, divide, terms_of
from jaxbf._estimators.job import open_job
from jaxbf._model import Model
from jaxbf._settings import NUTS, Method
from jaxbf._sweep.assembly import gather_problems
from jaxbf._sweep.grid import Grid, read_grid, require_room
from jaxbf._verbs.problem import set_up
from jaxbf.results import Effects, SubModels
from jaxbf.results._effects import MODEL, TERM

MAX_SUB_MODELS = 256


def effects(
    model: Model | Fit,
    *,
    average: Literal["all", "matched"] | None = None,
    grid: Any = None,
    share_draws: bool = True,
    method: Method = None,
    sampler: NUTS | None = None,
    precision: float = 0.02,
    max_seconds: float | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Effects:
    """A Bayes factor in favour of each fixed term of a formula. Group-level terms always stay.

    Parameters
    ----------
    average
        With ``None``, the model over the model without the term. Otherwise an inclusion Bayes
        factor, over the sub-models that have no interaction without its lower terms, all equally
        likely before the data. ``"all"`` sets those with the term against those without it.
        ``"matched"`` uses only the pairs that differ in that term alone.
    grid, share_draws
        As in `sensitivity`, for a curve for each term.
    precision
        The Monte Carlo standard error to reach for every term, on the log scale.
    method, sampler, max_seconds, seed, progress
        As in `marginal_likelihood`.

    Raises
    ------
    ModelError
        If the model has no term to test, or over 256 sub-models.
    """
    model = model.model if isinstance(model, Fit) else model
    if not isinstance(model, Model):
        raise TypeError(f"Expected the result of jaxbf.formula, but got {type(model).__name__}.")
    if not (average is None or (isinstance(average, str) and average in ("all", "matched"))):
        raise ValueError(f"average={average!r}: give None, 'all' or 'matched'.")
    terms = model.free_terms()
    labels, variables = np.array(list(terms), object), list(terms.values())
    has_term = _list_sub_models(variables, average)
    layout = Grid({}, False) if grid is None else read_grid(grid)
    for key in layout.values.keys() & {TERM, MODEL, "probability"}:
        raise ModelError(f"The grid key {key!r} is also a column of the result. Rename that input.")
    require_room(len(has_term) * math.prod(layout.shape))
    models = [model.without(*labels[~own]) if not own.all() else model for own in has_term]
    names = [model.name, *(_name_sub_model(labels, own, average) for own in has_term[1:])]
    with open_job(sampler, seed, progress, method, precision, max_seconds=max_seconds) as job:
        columns = {} if grid is None else layout.columns()
        sides = set_up(job, models, columns, share_draws, names, is_nested=True)
        tables = [side.table for side in sides]
        job.count_cells(0, sum(table.size for table in terms_of(tables)))
        # An average can have twice the error of any one ratio to the full model.
        solve(job, sides, share_draws, against=0, ratio_share=1 / 4 if average else 1)
        settings = job.provenance["settings"] | {"share_draws": bool(share_draws)}

    log_ratios, variances = map(np.array, zip(*(divide(x, tables[0]) for x in tables), strict=True))
    log_ratios[0], variances[0] = np.abs(0 * tables[0].log_ml), 0
    compared = [_compared(has_term, at, average) for at in range(len(terms))]
    found = [_inclusion(tables, log_ratios, variances, *own) for own in compared]

    def fields(key: str, rows: Any, log_bf: Any, variance: Any, used: Any) -> dict[str, Any]:
        shape = len(rows), *layout.shape
        texts = [gather_problems(layout, list(itertools.compress(tables, x)))[0] for x in used]
        return describe(tables) | {
            "grid": {key: np.array(rows, object)} | layout.values,
            "is_table": layout.is_table,
            "log_ml": np.full(shape, np.nan),
            "log_bf": np.reshape(log_bf, shape),
            "mcse": np.sqrt(variance).reshape(shape),
            "cell_problems": np.reshape(texts, shape),
            "problems": gather_problems(layout, tables)[1],
            "diagnostics": {},
            "seed": job.seed,
            "settings": settings,
        }

    is_full = np.arange(len(tables)) == 0
    own = fields(MODEL, names, log_ratios, variances, np.eye(len(tables), dtype=bool) | is_full)
    if not tables[0].is_improper:
        own["log_ml"] = np.reshape([table.log_ml for table in tables], own["log_ml"].shape)
    own["diagnostics"] = {table.name: table.diagnostics() for table in tables}
    log_bf, variance = zip(*found, strict=True)
    by_term = fields(TERM, labels, log_bf, variance, [top | bottom for top, bottom in compared])
    by_term["priors"] = {model.name: tables[0].priors}
    by_term["descriptions"] = {model.name: model.description}
    result = Effects(
        **by_term,
        numerator=model.name,
        denominator=None,
        average=average,
        models=SubModels(**own, numerator="each sub-model", denominator=model.name),
        notes=() if average else model.notes_on_terms(),
    )
    warn_of(result.problems)
    return result


def _list_sub_models(variables: Sequence[frozenset[str]], average: str | None) -> np.ndarray:
    """A (model, term) mask, with the full model first."""
    if average is None:
        return ~np.eye(len(variables) + 1, dtype=bool)[:, 1:]
    found = np.zeros((1, len(variables)), bool)
    for at in np.argsort([len(own) for own in variables], kind="stable").tolist():
        is_lower = np.array([other < variables[at] for other in variables])
        larger = found[found[:, is_lower].all(axis=1)]
        larger[:, at] = True
        if len(found := np.vstack([found, larger])) > MAX_SUB_MODELS:
            raise ModelError(
                f"These {len(variables)} terms have over {MAX_SUB_MODELS} sub-models, which is the "
                "limit. Use average=None, or leave terms out with .without."
            )
    return found[::-1]


def _name_sub_model(labels: np.ndarray, has_term: np.ndarray, average: str | None) -> str:
    if average is None:
        return f"without {labels[~has_term][0]}"
    return " + ".join(labels[has_term]) or "no terms"


def _compared(has_term: np.ndarray, at: int, average: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Masks of the sub-models that speak for a term, and of those that speak against it."""
    is_used = np.ones(len(has_term), bool)
    if average != "all":
        others = np.delete(has_term, at, axis=1)
        is_used = np.all(others[:, None] == others, axis=-1).sum(axis=1) == 2
    return is_used & has_term[:, at], is_used & ~has_term[:, at]


@np.errstate(invalid="ignore")
def _inclusion(
    tables: Sequence[Table], log_ratios: np.ndarray, variances: np.ndarray, *masks: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Over the rows, the log ratio of two mean marginal likelihoods, and its variance.

    Errors from shared draws are correlated by an unknown amount, so they are added in full.
    """
    log_bf, slopes = np.zeros(log_ratios.shape[1]), np.zeros(log_ratios.shape)
    for sign, mask in zip((1, -1), masks, strict=True):
        total = logsumexp(log_ratios[mask], axis=0)
        log_bf += sign * (total - np.log(mask.sum()))
        slopes[mask] = sign * np.exp(log_ratios[mask] - total)
    is_paired = np.array([np.isfinite(table.column("ratio_variance")) for table in tables])[1:]
    own, slopes = np.array([table.variance for table in tables]), slopes[1:]
    is_used = slopes != 0
    shared = np.sum(np.abs(slopes) * np.sqrt(variances[1:]), axis=0, where=is_paired & is_used)
    shared += np.abs(np.sum(slopes, axis=0, where=~is_paired)) * np.sqrt(own[0])
    return log_bf, shared**2 + np.sum(slopes**2 * own[1:], axis=0, where=~is_paired & is_used)
