"""Time this checkout beside another one, on jaxbf's lines of the speed benchmark.

    git worktree add ../released 497b458
    python -m benchmarks.releases ../released [--problems reading coin] [--cells 1 1000]

The other checkout's dependencies must be installed. Each line is a new process in each checkout.
The last lines are sweeps in which every cell has its own draws.
"""

import argparse
import statistics

from benchmarks import processes
from benchmarks.problems import PROBLEMS

OWN_DRAWS = {"reading": 8, "coin": 100}


def time_line(folder, name, cells, formula, share_draws):
    """The seconds of the first call, and the median of later ones."""
    args = "benchmarks.speed", "run_jaxbf", name, cells, formula
    options = {} if share_draws else {"share_draws": False}
    calls = processes.measure(*args, seconds=1.5, folder=folder, **options)
    return calls[0]["seconds"], statistics.median(call["seconds"] for call in calls[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="the other checkout")
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument("--cells", nargs="+", type=int, default=[1, 1000])
    options = parser.parse_args()
    problems = {name: own for name in options.problems if (own := PROBLEMS[name]())}
    lines = [
        (name, cells, formula, True)
        for cells in options.cells
        for name, problem in problems.items()
        for formula in [False, True][: 1 + bool(problem.formula_fn)]
    ]
    lines += [(name, OWN_DRAWS[name], False, False) for name in problems if name in OWN_DRAWS]
    print(processes.machine())
    print(f"{'':<44}  the other: cold  warm   this: cold  warm  ratio: cold  warm")
    for line in lines:
        theirs, ours = (time_line(folder, *line) for folder in (options.folder, None))
        name, cells, formula, share_draws = line
        label = f"{name}, {'formula' if formula else 'NumPyro model'}, {cells:,}"
        label += "" if share_draws else " with own draws"
        row = *theirs, *ours, *(old / new for old, new in zip(theirs, ours, strict=True))
        print(f"{label:<48}" + ("{:>13.1f}{:>6.2f}" * 3).format(*row), flush=True)


if __name__ == "__main__":
    main()
