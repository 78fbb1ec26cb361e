"""Are the error bars honest? Many fresh runs of each method, on models with known answers.

    python -m benchmarks.calibration [--runs 200] [--models coin pumps] [--methods bridge]
    python -m benchmarks.calibration --generated [--runs 130] [--models periods] [--first-seed 1000]
    python -m benchmarks.calibration --mixed [--runs 100] [--models poisson]

A run is *wrong* if it is off by more than both 5 reported errors and 0.1. For reweighted cells,
bias and coverage use one cell of each grid, so that runs are independent, and every cell can be
wrong. With --generated, every run is of a new problem from a family of hard ones, by the default
method. One that takes over a minute counts as flagged. The library was tuned on seeds below 1,000.
With --mixed, the runs are of a mixed model of each family: its marginal likelihood, and one Bayes
factor, a curve of them or its slope, whose two models share their random numbers. With
"two curves", the grid changes both models.

The exit status says whether the targets were met.
"""

import argparse
import functools
import sys
import time
import warnings

import numpy as np
import pandas as pd
from scipy import stats

import jaxbf as bf
from benchmarks import exact_mixed, generated
from benchmarks.exact import CASES

WIDTHS = np.geomspace(0.5, 2, 12)
GENERATED_LIMIT = 60
METHODS = {
    "default": None,
    "bridge": bf.Bridge(),
    "reference path": bf.Thermodynamic(),
    "prior path": bf.Thermodynamic(path="prior"),
    "Savage-Dickey": None,
    "reweighted": None,
    "reweighted bridge": bf.Bridge(),
    "influence": None,
}
MIXED, MIXED_WIDTHS = (
    ("formula", "by hand", "shared ratio", "shared curve", "two curves", "shared slope"),
    np.geomspace(0.03, 3, 12),
)
# Where the default is importance sampling.
WEIGHTED = "coin", "bioassay", "banana", "cauchy", "rare events", "votes", "pumps"


@functools.cache
def truth(name, width=1.0):
    return CASES[name].log_ml(width)


def _slope(log_fn):
    """The derivative at a width of 1."""
    return (log_fn(1.002) - log_fn(0.998)) / 0.004


def _run_mixed(family, method, seed):
    """The result, its errors, and the cell to judge coverage by."""
    # The families have like models, in which one seed would give like errors.
    is_formula, seed = method == "formula", seed + 10**6 * list(exact_mixed.FAMILIES).index(family)
    model = (exact_mixed.as_formula if is_formula else exact_mixed.by_hand)(family)
    if method in ("formula", "by hand"):
        result = bf.marginal_likelihood(model, seed=seed)
        return result, result.log_ml - exact_mixed.log_ml(family, 1), 0
    if method == "shared slope":
        result = bf.influence(model, model.fix(slope=0), inputs="width", seed=seed)
        return result, result.slope - _slope(functools.partial(exact_mixed.log_ml, family)), 0
    widths = [1.0] if method == "shared ratio" else MIXED_WIDTHS
    share = 2.0 if method == "two curves" else 0
    other = model.with_inputs(share=share) if share else model.fix(slope=0)
    truth = [exact_mixed.log_ml(family, w) - exact_mixed.log_ml(family, share * w) for w in widths]
    result = bf.sensitivity(model, other, grid={"width": widths}, seed=seed)
    return result, result.log_bf - truth, seed % len(widths)


def run_once(name, method, seed):
    """One run's error, its reported error, and whether it was flagged or wrong."""
    case, pick = CASES.get(name), 0
    if method not in MIXED:
        model, log_ml = (bf.Model(case.fn), truth(name)) if case else generated.problem(name, seed)
    with warnings.catch_warnings(action="ignore", category=bf.ReliabilityWarning):
        if method in MIXED:
            result, errors, pick = _run_mixed(name, method, seed)
        elif method == "Savage-Dickey":
            result = bf.savage_dickey(bf.fit(model, seed=seed), case.null, seed=seed)
            errors = result.log_bf - log_ml + case.null_log_ml
        elif method == "influence":
            result = bf.influence(model, inputs="width", seed=seed)
            errors = result.slope - _slope(functools.partial(truth, name))
        elif method.startswith("reweighted"):
            result = bf.sensitivity(
                model, grid={"width": WIDTHS}, method=METHODS[method], seed=seed
            )
            errors = result.log_ml - [truth(name, width) for width in WIDTHS]
            cells = np.flatnonzero(~result.diagnostics["numerator"]["sampled"])
            pick = cells[seed % len(cells)] if len(cells) else seed % len(WIDTHS)
        else:
            result = bf.marginal_likelihood(
                model,
                method=METHODS[method],
                max_seconds=None if case else GENERATED_LIMIT,
                seed=seed,
            )
            errors = result.log_ml - log_ml
    errors, mcse, reliable = np.atleast_1d(errors, result.mcse, result.reliable)
    wrong = reliable & ~(np.abs(errors) <= np.maximum(5 * mcse, 0.1))
    return {
        "error": errors[pick],
        "mcse": mcse[pick],
        "flagged": not reliable[pick],
        "wrong": wrong.any(),
    }


def study(name, method, seeds):
    """A row for each run."""
    runs = pd.DataFrame([run_once(name, method, seed) for seed in seeds])
    well_behaved = name not in CASES or CASES[name].well_behaved
    return runs.assign(model=name, method=method, seed=list(seeds), well_behaved=well_behaved)


def summarise(runs):
    """Bias, RMSE and coverage are of the runs that were not flagged."""
    kept = runs[~runs.flagged]
    covered = kept.error.abs() <= 1.96 * kept.mcse
    return {
        "runs": len(runs),
        "bias": kept.error.mean(),
        "RMSE": np.sqrt((kept.error**2).mean()),
        "coverage": covered.mean(),
        "flagged": runs.flagged.mean(),
        "wrong": runs.wrong.mean(),
        # The chance of covering so seldom if the true rate were 88%.
        "chance": stats.binom.cdf(covered.sum(), len(kept), 0.88),
    }


def misses(runs):
    """The targets that these runs miss."""
    for method, rows in runs.groupby("method", sort=False):
        if not 0.93 <= (coverage := summarise(rows)["coverage"]) <= 0.97:
            yield f"{method} covers {coverage:.1%}"
        if (share := rows[rows.well_behaved].flagged.mean()) > 0.02:
            yield f"{method} flags {share:.1%} of the runs on well-behaved models"
    for (name, method), rows in runs.groupby(["model", "method"], sort=False):
        if summarise(rows)["chance"] < 0.01 or rows.wrong.any():
            yield f"{method} on {name} is wrong, or covers too seldom"


def is_dear(name, method):
    """Whether a run takes over about a second."""
    if name in ("pumps", "funnel"):
        return method.endswith("path") or (name, method) == ("funnel", "reweighted")
    return name in ("groups", "thousand", "two modes", "mixture")


def applies(name, method):
    if name in exact_mixed.FAMILIES or method in MIXED:
        return name in exact_mixed.FAMILIES and method in MIXED
    if name not in CASES:
        return method == "default"
    if method == "Savage-Dickey":
        return CASES[name].null is not None
    if (name == "thousand" and method.endswith("path")) or (name, method) == (
        "mixture",
        "reference path",
    ):
        # Each run would take from half a minute to many.
        return False
    if method == "reweighted bridge":
        return name in WEIGHTED
    # On other models the default is the bridge.
    return method != "default" or name in (*WEIGHTED, "groups", "two modes", "mixture")


def show(name, method, runs, seconds=None):
    row = summarise(runs)
    print(
        f"{name:<18}{method:<18}{row['runs']:>5}{row['bias']:>+9.4f}{row['RMSE']:>8.4f}"
        f"{row['coverage']:>10.1%}{row['flagged']:>9.1%}{row['wrong']:>7.1%}"
        + (f"{seconds / len(runs):>9.2f}" if seconds else ""),
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=200, help="where a run is cheap")
    parser.add_argument("--dear-runs", type=int, default=30, help="where it takes over a second")
    parser.add_argument(
        "--models", nargs="+", choices=[*CASES, *generated.FAMILIES, *exact_mixed.FAMILIES]
    )
    parser.add_argument("--generated", action="store_true")
    parser.add_argument("--mixed", action="store_true")
    methods = [*METHODS, *MIXED]
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--csv", help="a file for every run")
    options = parser.parse_args()
    print(f"{'':<36} runs     bias    RMSE  coverage  flagged  wrong  s a run")
    runs = pd.DataFrame()
    names = (
        generated.FAMILIES
        if options.generated
        else exact_mixed.FAMILIES
        if options.mixed
        else CASES
    )
    for name in options.models or names:
        for method in filter(functools.partial(applies, name), options.methods):
            count = min(options.runs, options.dear_runs) if is_dear(name, method) else options.runs
            start = time.perf_counter()
            rows = study(name, method, range(options.first_seed, options.first_seed + count))
            show(name, method, rows, time.perf_counter() - start)
            runs = pd.concat([runs, rows])
            if options.csv:
                runs.to_csv(options.csv, index=False)
    for method, rows in runs.groupby("method", sort=False):
        show("all", method, rows)
    sys.exit("\n".join(misses(runs)) or 0)


if __name__ == "__main__":
    main()
