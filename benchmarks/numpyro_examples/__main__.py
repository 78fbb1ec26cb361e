"""Estimate the marginal likelihood of every example, and print a table."""

import argparse
import time
import warnings

import jaxbf as bf
from benchmarks.numpyro_examples import EXAMPLES, ILL_POSED


def outcome(model, precision):
    """The last three columns of a model's row."""
    try:
        result = bf.marginal_likelihood(model, precision=precision, seed=1, progress=False)
    except bf.ModelError as error:
        return f"| | Refused. {error}"
    verdict = "Reliable" if result.reliable else " ".join(result.problems)
    return f"{result.log_ml:.2f} | {result.mcse:.3f} | {verdict}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="run only the names that start with these")
    parser.add_argument("--precision", type=float, default=0.1)
    options = parser.parse_args()
    warnings.simplefilter("ignore", bf.ReliabilityWarning)
    print(
        "| Example | Seconds | Log marginal likelihood | Error | Verdict |\n|---|---|---|---|---|"
    )
    for name, model in (EXAMPLES | ILL_POSED).items():
        if name.startswith(tuple(options.prefixes) or ""):
            start = time.perf_counter()
            columns = outcome(model, options.precision)
            print(f"| {name} | {time.perf_counter() - start:.1f} | {columns} |", flush=True)


if __name__ == "__main__":
    main()
