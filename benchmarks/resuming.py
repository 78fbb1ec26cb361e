"""Kill a sweep at random moments, and see that it resumes to the numbers of an unbroken one.

    python -m benchmarks.resuming [--kills 20]

Each trial has a folder of its own: the sweep is killed once, read as it stands, and finished.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import jaxbf as bf
from benchmarks.models import eight_schools

# Each is several steps long, and a step grows with the cores.
SWEEPS = {
    "own chains": {
        "grid": {"tau_scale": np.geomspace(0.5, 50, 75 * os.cpu_count())},
        "share_draws": False,
    },
    "pooled": {"grid": {"tau_scale": np.geomspace(0.05, 50, 60_000)}},
}


def sweep(kind, checkpoint=None, seed=None):
    full = bf.Model(eight_schools)
    return bf.sensitivity(full, full.fix(tau=0), checkpoint=checkpoint, seed=seed, **SWEEPS[kind])


def start(kind, folder):
    """The sweep in a new process, once it has laid out its checkpoint."""
    process = subprocess.Popen([sys.executable, "-m", __spec__.name, "--worker", kind, folder])
    while process.poll() is None and not Path(folder, "sweep").exists():
        time.sleep(0.02)
    return process


def is_identical(first, second):
    return all(
        np.array_equal(getattr(first, name), getattr(second, name))
        for name in ("log_ml", "log_bf", "mcse", "cell_problems")
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return sweep(*options.worker, seed=1)
    rng, passed = np.random.default_rng(0), True
    for kind in SWEEPS:
        with tempfile.TemporaryDirectory() as folder:
            process, begun = start(kind, folder), time.perf_counter()
            process.wait()
            duration = time.perf_counter() - begun
        unbroken = sweep(kind, seed=1)
        for moment in rng.uniform(0, duration, options.kills // len(SWEEPS)):
            with tempfile.TemporaryDirectory() as folder:
                process = start(kind, folder)
                time.sleep(moment)
                process.kill()
                process.wait()
                done = np.isfinite(bf.load(folder).log_bf).mean()
                passed &= (same := is_identical(sweep(kind, folder), unbroken))
            verdict = "identical" if same else "DIFFERENT"
            print(
                f"{kind}: killed at {moment:.1f} of {duration:.1f} s, {done:.0%} saved, {verdict}",
                flush=True,
            )
    sys.exit(not passed)


if __name__ == "__main__":
    main()
