"""Time and peak memory as a sweep grows tenfold in cells, rows or draws, with every cell checked.

    python -m benchmarks.scaling

Each line is a new process. Its time is that of a second call, so it leaves out compilation. The
lines marked cold have a million cells, and are of a first call.
"""

import time

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import jaxbf as bf
from benchmarks import models, processes

JOBS = {
    "100 x 100 cells": {"shape": [100, 100]},
    "316 x 316 cells": {"shape": [316, 316]},
    "1,000 x 1,000 cells": {"shape": [1000, 1000]},
    "50 cells, own draws": {"shape": [10, 5], "share_draws": False},
    "500 cells, own draws": {"shape": [25, 20], "share_draws": False},
    "2,000 rows": {"shape": [10, 10], "rows": 2000},
    "20,000 rows": {"shape": [10, 10], "rows": 20_000},
    "16,384 draws": {"shape": [30, 30], "draws": 2048},
    "163,840 draws": {"shape": [30, 30], "draws": 20_480},
}


def counts_model(counts, shape=1.0, rate=1.0):
    numpyro.sample(
        "counts", dist.Poisson(numpyro.sample("mean", dist.Gamma(shape, rate))), obs=counts
    )


def run(shape, rows=10, draws=None, share_draws=True):
    counts = np.random.default_rng(0).poisson(2, rows)
    model = bf.Model(counts_model, counts)

    def sweep(shape):
        grid = {"shape": np.geomspace(0.5, 20, shape[0]), "rate": np.geomspace(0.1, 10, shape[1])}
        sampler = bf.NUTS(num_samples=draws)
        return bf.sensitivity(model, grid=grid, share_draws=share_draws, sampler=sampler, seed=1)

    sweep([3, 3])
    start = time.perf_counter()
    result = sweep(shape)
    seconds = time.perf_counter() - start
    a, b = result.grid["shape"][:, None], result.grid["rate"]
    joint = stats.gamma.logpdf(2, a, scale=1 / b) + stats.poisson.logpmf(counts, 2).sum()
    errors = result.log_ml - joint + stats.gamma.logpdf(2, a + counts.sum(), scale=1 / (b + rows))
    scores, flagged = np.abs(errors / result.mcse), int((~result.reliable).sum())
    yield {"warm": seconds, "accuracy": [np.abs(errors).max(), scores.max(), flagged]}


def timed(sweep_fn, rows, truth, reference_error=0.0):
    start = time.perf_counter()
    result = sweep_fn()
    seconds = time.perf_counter() - start
    errors = (result.log_ml if result.log_bf is None else result.log_bf)[rows] - truth
    scores = np.abs(errors) / np.hypot(result.mcse[rows], reference_error)
    accuracy = [np.abs(errors).max(), scores.max(), int((~result.reliable).sum())]
    yield {"warm": seconds, "accuracy": accuracy}


def beta_priors():
    sizes = np.linspace(0.5, 100, 1000)
    model, truth = (
        bf.Model(models.coin, 37, 52),
        stats.betabinom.logpmf(37, 52, sizes[:, None], sizes),
    )
    return timed(lambda: bf.sensitivity(model, grid={"a": sizes, "b": sizes}, seed=1), ..., truth)


def reading_times():
    """Checked where the prior of the group effects is that of the known answers."""
    known, pair = models.READING_LOG_BF, models.reading_pair(models.read_data("gg05_rc"))
    grid = {
        "effect_sd": np.union1d(np.geomspace(0.0051, 4.9, 990), list(known)),
        "group_sd": np.union1d(np.geomspace(0.1, 1, 999), [0.2]),
    }
    rows = np.searchsorted(grid["effect_sd"], list(known)), np.searchsorted(grid["group_sd"], 0.2)
    return timed(
        lambda: bf.sensitivity(*pair, grid=grid, seed=1), rows, list(known.values()), 0.002
    )


SURFACES = {"Beta priors, cold": beta_priors}
if models.read_data("gg05_rc") is not None:
    SURFACES["Reading times, cold"] = reading_times


def work(name):
    return SURFACES[name]() if name in SURFACES else run(**JOBS[name])


def main():
    print(f"{'':<24} seconds  peak GiB  worst error  in errors  flagged")
    for name in [*JOBS, *SURFACES]:
        (found,) = processes.measure(__spec__.name, "work", name)
        row = name, found["warm"], found["peak"], *found["accuracy"]
        print("{:<24}{:>8.1f}{:>10.2f}{:>13.4f}{:>11.1f}{:>9}".format(*row), flush=True)


if __name__ == "__main__":
    main()
