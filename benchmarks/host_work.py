"""What each further cell of a sweep costs the host, on an accelerator's programs.

    python -m benchmarks.host_work [--cells 16 48]

Two sweeps with own draws run under vmap, on any device, and the difference is divided by the
difference in cells. The time is that of the calling thread, outside the compiled programs.
"""

import argparse
import cProfile
import pstats
import time
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

import jaxbf as bf
from benchmarks import models, processes
from benchmarks.problems import PROBLEMS
from jaxbf import core
from jaxbf._engine import Engine

METHODS = {"default": None, "bridge": bf.Bridge(), "thermodynamic": bf.Thermodynamic()}


class Work(NamedTuple):
    """Python calls, bytes copied to the host, CPU seconds, and what runs one after another.

    That is calls of compiled programs, and the leapfrog steps of chains in lock step.
    """

    calls: float
    copied: float
    seconds: float
    programs: float
    steps: float


def work_of(sweep_fn, is_timed):
    """The `Work` of a sweep that has run before. Counting its calls would spoil its time."""
    call, fetch, totals = Engine.call, jax.device_get, np.zeros(4)

    def timed_call(*args):
        start = time.thread_time()
        results = call(*args)
        totals[1:3] += start - time.thread_time(), 1
        if isinstance(results, tuple) and isinstance(results[-1], core.Draws):
            totals[3] += np.max(np.asarray(results[-1].num_steps), axis=(0, 1)).sum()
        return results

    def counted_fetch(tree):
        totals[0] += sum(leaf.nbytes for leaf in jax.tree.leaves(tree))
        return fetch(tree)

    profile = cProfile.Profile()
    with mock.patch.object(Engine, "call", timed_call), mock.patch("jax.device_get", counted_fetch):
        start = time.thread_time()
        sweep_fn() if is_timed else profile.runcall(sweep_fn)
        totals[1] += time.thread_time() - start
    return Work(0 if is_timed else pstats.Stats(profile).total_calls, *totals)


def sweep_of(model, key, span, method, size):
    """A function that runs a sweep of so many cells."""
    options = {"method": method, "share_draws": False, "seed": 1}
    # Short trees spare a CPU the wait for the longest of thousands, and the host does not see them.
    depth = 3 if isinstance(method, bf.Thermodynamic) else 10
    sampler = bf.NUTS(chain_method="vectorized", max_tree_depth=depth)
    grid = {key: np.geomspace(*span, size)}
    return lambda: bf.sensitivity(model, grid=grid, sampler=sampler, **options)


def work_per_cell(line, sizes, is_timed=False):
    """The `Work` of the smaller of two sweeps, and of each further cell."""
    first, second = (work_of(sweep_of(*line, size), is_timed) for size in sizes)
    return first, Work(*np.subtract(second, first) / (sizes[1] - sizes[0]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cells", nargs=2, type=int, default=[16, 48])
    sizes = parser.parse_args().cells
    coin = bf.Model(models.coin), "a", (1, 10)
    lines = {f"Coin, {name}": (*coin, method) for name, method in METHODS.items()}
    reading = PROBLEMS["reading"]()
    lines["Reading times, default"] = reading.pair()[0], reading.key, reading.span, None
    print(processes.machine())
    print(f"{'For each further cell':<26}   calls      kB      ms  | programs   steps in all")
    for name, line in lines.items():
        for size in sizes:
            sweep_of(*line, size)()
        (first, each), (_, timed) = (work_per_cell(line, sizes, x) for x in (False, True))
        row = each.calls, each.copied / 1e3, timed.seconds * 1e3, first.programs, first.steps
        print(f"{name:<26}" + "{:>8.1f}{:>8.2f}{:>8.2f}{:>12.0f}{:>8.0f}".format(*row), flush=True)


if __name__ == "__main__":
    main()
