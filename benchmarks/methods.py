"""Time and accuracy of each route to a marginal likelihood or a Bayes factor.

    python -m benchmarks.methods [--repeats 3] [--slow]

Times are warm: the median of the repeats, after a first call that compiles. --slow adds the
30-dimensional shells. The reading times need JAXBF_DATA.
"""

import argparse
import statistics
import time
import warnings

import numpy as np

import jaxbf as bf
from benchmarks import models

METHODS = {
    "bridge": bf.Bridge(),
    "reference path": bf.Thermodynamic(),
    "prior path": bf.Thermodynamic(path="prior"),
}


def cases(slow):
    """Each case's name, route, function of a seed, and true log value."""

    def ratio(name, full, null, truth, routes):
        for route in routes:
            yield (
                name,
                route,
                lambda s, r=route: bf.bayes_factor(
                    full, full.fix(**null), method=METHODS[r], seed=s
                ),
                truth,
            )
        yield (
            name,
            "fit + Savage-Dickey",
            lambda s: bf.savage_dickey(bf.fit(full, seed=s), null, seed=s),
            truth,
        )

    yield from ratio("coin", bf.Model(models.coin), {"theta": 0.5}, np.log(1024 / 110), METHODS)
    if (frame := models.read_data("gg05_rc")) is not None:
        full = models.reading_pair(frame)[0]
        yield from ratio(
            "reading times", full, {"effect": 0}, models.READING_LOG_BF[0.2], list(METHODS)[:2]
        )
    hard = {
        "funnel": (bf.Model(models.funnel), models.FUNNEL_LOG_ML),
        "egg-box": (bf.Model(models.egg_box), models.EGG_BOX_LOG_ML),
        "mixture": (bf.Model(models.mixture), models.mixture_log_ml()),
    } | {
        f"shells, {d}-D": (bf.Model(models.shells, d), z)
        for d, z in models.SHELLS_LOG_ML.items()
        if slow or d < 30
    }
    for name, (model, truth) in hard.items():
        yield name, "default", lambda s, m=model: bf.marginal_likelihood(m, seed=s), truth


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--slow", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore", bf.ReliabilityWarning)
    row = "{:<16}{:<21}{:>8}{:>8}{:>8}{:>8}{:>9}".format
    print(row("", "route", "first s", "warm s", "RMSE", "MCSE", "flagged"))
    for name, route, run, truth in cases(options.slow):
        times, results = [], []
        for seed in range(1 + options.repeats):
            start = time.perf_counter()
            results.append(run(seed))
            times.append(time.perf_counter() - start)
        errors = np.array([r.log_bf if hasattr(r, "log_bf") else r.log_ml for r in results]) - truth
        accuracy = (
            f"{np.sqrt(np.mean(np.square(x))):.3f}" for x in (errors, [r.mcse for r in results])
        )
        flagged = f"{sum(not r.reliable for r in results)}/{len(results)}"
        print(
            row(
                name,
                route,
                f"{times[0]:.1f}",
                f"{statistics.median(times[1:]):.2f}",
                *accuracy,
                flagged,
            ),
            flush=True,
        )


if __name__ == "__main__":
    main()
