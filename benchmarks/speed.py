"""Time jaxbf beside the NumPyro loop on the reading-time model, cold and warm.

    python -m benchmarks.speed

Each row runs in a process of its own, and a cold time runs from the start of that process, so it
includes imports and compilation. jaxbf uses JAX's default device; the loop always uses two CPU
cores, where it is fastest. With JAXBF_DATA unset the data are simulated, and errors are not shown.
"""

import argparse
import itertools
import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from importlib.metadata import version

NUM_REPEATS = 3
JOBS = {
    "One Bayes factor": {"cells": 1},
    "11 cells": {"cells": 11},
    "1,000 cells": {"cells": 1000},
    "11 cells, own chains": {"cells": 11, "share_draws": False},
    "Formula, one": {"cells": 1, "formula": True},
    "Formula, 1,000 cells": {"cells": 1000, "formula": True},
}


def load():
    from benchmarks.models import read_data
    from examples.reading_times import simulate

    frame = read_data("gg05_rc")
    return (simulate(), False) if frame is None else (frame, True)


def run_loop():
    """Yields after each Bayes factor: its error, or None."""
    from benchmarks.numpyro_loop import make_estimator

    # isort: split
    from benchmarks.models import READING_LOG_BF, inputs_of, reading_times

    frame, real = load()
    full, null = (make_estimator(reading_times, inputs_of(frame), null) for null in (False, True))
    for seed in range(1 + 2 * NUM_REPEATS):
        log_bf = full(2 * seed, 0.2) - null(2 * seed + 1, 0.2)
        yield {"errors": [log_bf - READING_LOG_BF[0.2]] * real, "mcse": None, "device": "cpu"}


def run_jaxbf(cells, repeats=NUM_REPEATS, formula=False, **options):
    """Yields after each call: its errors at the reference priors, and its largest MCSE."""
    import jax
    import numpy as np

    import jaxbf as bf
    from benchmarks.models import READING_LOG_BF, reading_formula, reading_pair

    frame, real = load()
    known = list(READING_LOG_BF) if cells > 1 else [0.2]
    grid = {"effect_sd": [*known, *np.geomspace(0.006, 4.9, cells - len(known))]}
    for seed in range(1 + repeats):
        full, null = (reading_formula if formula else reading_pair)(frame)
        if cells == 1:
            result = bf.bayes_factor(full, null, seed=seed, progress=False, **options)
        else:
            result = bf.sensitivity(full, null, grid=grid, seed=seed, progress=False, **options)
        errors = np.ravel(result.log_bf)[: len(known)] - [READING_LOG_BF[sd] for sd in known]
        device = jax.devices()[0].device_kind
        yield {
            "errors": errors.tolist() * real,
            "mcse": float(np.max(result.mcse)),
            "device": device,
        }


def measure(options):
    """Run one job in a new process."""
    command = [sys.executable, "-m", "benchmarks.speed", "--worker", json.dumps(options)]
    times = [time.time()]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    calls = [json.loads(line) for line in output.splitlines()]
    times += [call["time"] for call in calls]
    errors = [error for call in calls for error in call["errors"]]
    return calls[-1] | {
        "cold": times[1] - times[0],
        "warm": statistics.median(
            [b - a for a, b in itertools.pairwise(times[1:])] or [float("nan")]
        ),
        "rmse": f"{statistics.fmean(e * e for e in errors) ** 0.5:.3f}" if errors else "-",
        "mcse": f"{max(call['mcse'] for call in calls):.3f}" if options else "-",
    }


def processor():
    if not os.path.exists("/proc/cpuinfo"):
        return platform.processor()
    with open("/proc/cpuinfo") as lines:
        return next(
            (x.split(":")[1].strip() for x in lines if "model name" in x), platform.machine()
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--own-chains", type=int, metavar="CELLS", help="add a large grid, run once"
    )
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        options = json.loads(arguments.worker)
        for call in run_jaxbf(**options) if options else run_loop():
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            peak /= 2**30 if sys.platform == "darwin" else 2**20
            print(json.dumps(call | {"time": time.time(), "peak": peak}), flush=True)
        return

    jobs = dict(JOBS)
    if cells := arguments.own_chains:
        jobs[f"{cells:,} cells, own chains"] = {"cells": cells, "share_draws": False, "repeats": 0}
    row = "{:<26}{:>8}{:>8}{:>9}{:>9}{:>8}{:>8}{:>7}".format
    print(row("", "cold s", "warm s", "cold x", "warm x", "RMSE", "MCSE", "GiB"))

    def show(name, result, ratios):
        times = (f"{result[key]:.2f}" for key in ("cold", "warm"))
        print(
            row(name, *times, *ratios, result["rmse"], result["mcse"], f"{result['peak']:.2f}"),
            flush=True,
        )

    show("NumPyro loop, one", loop := measure({}), ("1", "1"))
    for name, options in jobs.items():
        result = measure(options)
        # The loop fits the null once, and the full model at every cell.
        more = (options["cells"] - 1) * loop["warm"] / 2
        show(name, result, [f"{(loop[key] + more) / result[key]:.1f}" for key in ("cold", "warm")])
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "numpyro", "blackjax"))
    print(f"\nDevice: {result['device']}. Host: {processor()}, {os.cpu_count()} cores.")
    print(f"Python {platform.python_version()}, {packages}. x is the loop's time over jaxbf's.")


if __name__ == "__main__":
    main()
