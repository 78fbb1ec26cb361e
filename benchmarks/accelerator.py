"""Cells per second against batch size: on an accelerator, on its host's CPU, and in NumPyro.

    python -m benchmarks.accelerator [--minutes 8]

The work is the reading-time grid. Each line is a new process, timed with its compilation and
checked against the reference values if JAXBF_DATA has the data. A line that would overrun its
share of the minutes is stopped, and says so. NumPyro's lines only sample: eight vectorised chains
for each cell, as long as jaxbf's first instalment.
"""

import argparse
import os
import subprocess
import sys
import time

from benchmarks import processes
from benchmarks.speed import run_jaxbf

# Where it runs, what runs, the cells, and its weight in the budget of time.
LINES = [
    ("accelerator", "own chains", 1000, 8),
    ("accelerator", "own draws, formula", 10_000, 8),
    ("accelerator", "own chains", 128, 5),
    ("accelerator", "pooled", 1000, 5),
    ("accelerator", "pooled", 1_000_000, 8),
    ("accelerator", "NumPyro", 1000, 6),
    ("cpu", "own chains", 128, 6),
    ("cpu", "own draws, formula", 1000, 6),
    ("cpu", "pooled", 1000, 2),
]


def run_numpyro(cells):
    import jax
    from numpyro.infer import MCMC, NUTS

    from benchmarks.problems import reading

    jax.config.update("jax_enable_x64", True)
    options = {"num_chains": 8 * cells, "chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(NUTS(reading().fn), num_warmup=150, num_samples=256, **options)
    mcmc.run(jax.random.key(0), **reading().inputs)
    jax.block_until_ready(mcmc.last_state)
    return {"errors": [], "device": jax.devices()[0].device_kind}


def work(where, kind, cells):
    if where == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"
    if kind == "NumPyro":
        yield run_numpyro(cells)
    else:
        yield next(run_jaxbf("reading", cells, "formula" in kind, share_draws=kind == "pooled"))


def run_line(where, kind, cells, seconds):
    """Print one line. Returns whether its answers were right."""
    label = f"{where:<13}{kind:<20}{cells:>10,}"
    if not (calls := processes.measure(__spec__.name, "work", where, kind, cells, limit=seconds)):
        print(f"{label}  stopped after {seconds:.0f} s", flush=True)
        return True
    elapsed, found = calls[0]["seconds"], calls[0]
    worst = max(map(abs, found["errors"]), default=None)
    is_right = worst is None or not worst > 4 * 0.02
    check = "-" if worst is None else f"{worst:.3f}{'' if is_right else ' WRONG'}"
    print(
        f"{label}{elapsed:>9.1f}{cells / elapsed:>11.2f}{check:>13}  {found['device']}", flush=True
    )
    return is_right


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=8)
    options = parser.parse_args()
    deadline = time.perf_counter() + 60 * options.minutes - 5
    # In a process of its own, so that this one takes none of the accelerator's memory.
    probe = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    lines = LINES
    if subprocess.run(probe, stdout=subprocess.PIPE, text=True, check=True).stdout.strip() == "cpu":
        print("JAX finds no accelerator, so only the CPU's lines are run.")
        lines = [line for line in LINES if line[0] == "cpu"]
    print(f"{'':<33}     cells  seconds  cells / s  worst error")
    passed = True
    for index, (where, kind, cells, weight) in enumerate(lines):
        share = weight / sum(line[3] for line in lines[index:])
        passed &= run_line(where, kind, cells, share * (deadline - time.perf_counter()))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
