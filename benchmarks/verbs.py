"""Every public verb, through both interfaces, on designs that nothing was tuned on.

    python -m benchmarks.verbs [--designs 11x9 44x21]

A design is so many subjects by so many items, with a Gaussian response and correlated slopes on
both. The verbs run in turn in one process, so a first call is spared what earlier ones compiled.
"""

import argparse
import functools
import tempfile
import warnings
from pathlib import Path

from benchmarks import processes

NUM_DATASETS = 10


def run(num_subj, num_item, formula):
    """Yields twice for each verb."""
    import jaxbf as bf
    from benchmarks.problems import crossed_problem

    warnings.simplefilter("ignore", bf.ReliabilityWarning)
    problem = crossed_problem(num_subj, num_item, "gaussian")
    full, null = problem.pair(formula)
    (site,), found = null.fixed, {}
    trio = {"any": full, "none": null, "positive": full.restrict(**{site: (0, None)})}
    studies = {"num_datasets": NUM_DATASETS}
    verbs = {
        "marginal_likelihood": functools.partial(bf.marginal_likelihood, full),
        "bayes_factor": functools.partial(bf.bayes_factor, full, null),
        "compare": functools.partial(bf.compare, trio),
        "sensitivity": functools.partial(
            bf.sensitivity, full, null, grid={problem.key: problem.grid(137)}
        ),
        "influence": functools.partial(bf.influence, full, null),
        **({"effects": functools.partial(bf.effects, full)} if formula else {}),
        "fit": functools.partial(bf.fit, full),
        "simulate": functools.partial(bf.simulate, full),
        "savage_dickey": lambda seed: bf.savage_dickey(found["fit"], site, seed=seed),
        "calibrate": functools.partial(bf.calibrate, full, null, **studies),
        "design_analysis": functools.partial(bf.design_analysis, full, null, truth=full, **studies),
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "curve.nc")
        verbs["save and load"] = lambda seed: found["sensitivity"].save(path) or bf.load(path)
        for name, verb in verbs.items():
            for seed in range(2):
                found[name] = verb(seed=seed)
                yield {"verb": name, "flagged": bool(getattr(found[name], "problems", ()))}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--designs", nargs="+", default=["11x9", "44x21"])
    print(processes.machine(), "Seconds, first / second call. ! is a flagged result.")
    for design in parser.parse_args().designs:
        for formula in (False, True):
            calls = processes.measure(
                __spec__.name, "run", *map(int, design.split("x")), formula, least=40
            )
            print(
                f"\n{design}, {'formula' if formula else 'NumPyro model'}: {calls[-1]['peak']:.2f} "
                "GiB"
            )
            for pair in zip(calls[::2], calls[1::2], strict=True):
                times = " / ".join(f"{call['seconds']:.2f}{'!' * call['flagged']}" for call in pair)
                print(f"  {pair[0]['verb']:<22}{times}", flush=True)


if __name__ == "__main__":
    main()
