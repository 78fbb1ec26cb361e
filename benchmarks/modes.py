"""Time jaxbf on posteriors whose mass is hard to find, alone or beside nested samplers.

    python -m benchmarks.modes [--problems plateau banana] [--seeds 10]
    python -m benchmarks.modes --peers dynesty nautilus jaxns [--limit 60]

Alone, each problem gets a process, at default settings but for the banana's precision of 0.1. A
run is right if it is reliable and within four errors and 0.01.

Beside peers, every run is a new process, to an error of 0.1. A peer's live points are doubled
until it reports that error and is within 0.3, and only that last run is timed.
"""

import argparse
import importlib.util
import itertools
import statistics

from benchmarks import processes

COMPARED = "one planet", "two planets", "two planets, one fast", "sinusoid", "switchpoint"
PEERS = "dynesty", "nautilus", "jaxns"
TARGET, FEWEST_LIVE = 0.1, 125


def run_jaxbf(name, precision):
    import jaxbf as bf
    from benchmarks import hard

    for seed in itertools.count(1):
        if name == "far slope":
            model = hard.far_slope()
            result = bf.bayes_factor(model, model.fix(b_x=0), seed=seed)
            error = result.log_bf - hard.FAR_SLOPE_LOG_BF
        else:
            model, truth = hard.PROBLEMS[name]
            result = bf.marginal_likelihood(model, precision=precision, seed=seed)
            error = result.log_ml - truth
        yield {"error": error, "is_right": result.reliable and abs(error) < 4 * result.mcse + 0.01}


def alone(names, count):
    print(f"{'':<24}  cold s  warm s  slowest   right    RMSE")
    for name in names:
        precision = TARGET if name == "banana" else 0.02
        runs = processes.measure(
            __spec__.name, "run_jaxbf", name, precision, least=count, most=count
        )
        warm = [run["seconds"] for run in runs[1:] or runs]
        rmse = statistics.fmean(run["error"] ** 2 for run in runs) ** 0.5
        times = runs[0]["seconds"], statistics.median(warm), max(warm)
        right = f"{sum(run['is_right'] for run in runs)}/{len(runs)}"
        print(
            "{:<24}{:>8.1f}{:>8.2f}{:>9.2f}{:>8}{:>8.3f}".format(name, *times, right, rmse),
            flush=True,
        )


def time_peer(peer, name, limit):
    """Its seconds, and a note on how it did."""
    from benchmarks import hard

    model, truth = hard.PROBLEMS[name]
    data = (hard.YEARS, hard.COUNTS) if name == "switchpoint" else model.inputs.values()
    order, num_live = (
        ("benchmarks.peers.nested", "run", peer, name, [x.tolist() for x in data]),
        FEWEST_LIVE,
    )
    while runs := processes.measure(*order, num_live, 1, least=1, most=1, limit=limit):
        error, mcse = runs[0]["log_ml"] - truth, runs[0]["mcse"]
        if abs(error) < 3 * TARGET and mcse <= 1.05 * TARGET:
            return runs[0]["seconds"], f"{num_live} live points, off by {error:+.2f}"
        # An error that is too large says how many more it takes.
        num_live = round(num_live * ((mcse / TARGET) ** 2 if mcse > 1.05 * TARGET else 2))
    return limit, f"stopped, at {num_live} live points"


def beside_peers(names, peers, limit):
    for name in names:
        (own,) = processes.measure(__spec__.name, "run_jaxbf", name, TARGET, least=1, most=1)
        print(f"{name:<24}{'jaxbf':<10}{own['seconds']:>6.1f} s         off by {own['error']:+.2f}")
        for peer in peers:
            if not importlib.util.find_spec(peer):
                print(f"{'':<24}{peer:<10} skipped: it is not installed")
                continue
            seconds, note = time_peer(peer, name, limit)
            print(
                f"{'':<24}{peer:<10}{seconds:>6.1f} s {seconds / own['seconds']:>5.1f}x  {note}",
                flush=True,
            )


def main():
    from benchmarks.hard import PROBLEMS

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--problems", nargs="+", choices=["far slope", *PROBLEMS])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--peers", nargs="+", choices=PEERS)
    parser.add_argument("--limit", type=int, default=60, help="seconds for a run of a peer")
    options = parser.parse_args()
    print(processes.machine())
    if options.peers:
        names = [name for name in options.problems or COMPARED if name in COMPARED]
        beside_peers(names, options.peers, options.limit)
    else:
        alone(options.problems or ["far slope", *PROBLEMS], options.seeds)


if __name__ == "__main__":
    main()
