"""The coin and the reading times through every route to a Bayes factor, side by side.

python examples/every_route.py [data.csv]
"""

import argparse
import time

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from reading_times import inputs_of, reading_times, simulate

import jaxbf as bf


def coin(heads, trials):
    theta = numpyro.sample("theta", dist.Beta(1, 1))
    numpyro.sample("heads", dist.Binomial(trials, theta), obs=heads)


def show(title, full, null_values, closed_form, prior_precision):
    null = full.fix(**null_values)
    from_prior = {"method": bf.Thermodynamic(path="prior"), "precision": prior_precision}
    routes = {
        **closed_form,
        "bridge sampling": lambda: bf.bayes_factor(full, null, method=bf.Bridge(), seed=1),
        "path from a reference": lambda: bf.bayes_factor(
            full, null, method=bf.Thermodynamic(), seed=1
        ),
        "path from the prior": lambda: bf.bayes_factor(full, null, **from_prior, seed=1),
        "Savage-Dickey": lambda: bf.savage_dickey(bf.fit(full, seed=1), null_values, seed=1),
    }
    print(f"\n{title}\n{'':<28}{'BF':>7}{'log BF':>9}{'MCSE':>8}{'reliable':>10}{'seconds':>9}")
    for name, route in routes.items():
        start, result = time.perf_counter(), route()
        figures = f"{result.bf:7.2f}{result.log_bf:9.3f}{result.mcse:8.3f}{result.reliable!s:>10}"
        print(f"{name:<28}{figures}{time.perf_counter() - start:9.1f}", flush=True)


def two_stage(data):
    """An approximation: each subject's mean difference, as a published t-test would report it."""
    frame = pd.DataFrame({"subj": data["subj"], "so": data["so"], "log_rt": np.log(data["rt"])})
    means = frame.pivot_table("log_rt", "subj", "so")
    differences = means[0.5] - means[-0.5]
    return bf.conjugate.normal_effect(differences.mean(), se=differences.sem(), prior_sd=0.2)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="?", help="the reading times; simulated if left out")
    csv = parser.parse_args().csv
    data = inputs_of(pd.read_csv(csv) if csv else simulate())

    exact = bf.conjugate.beta_binomial(9, 10, a=1, b=1), bf.conjugate.binomial(9, 10, theta=0.5)
    closed_form = {"closed form": lambda: bf.bayes_factor(*exact)}
    show(
        "9 heads in 10: any bias over a fair coin",
        bf.Model(coin, 9, 10),
        {"theta": 0.5},
        closed_form,
        0.02,
    )
    # From the prior to 125 parameters is a long way, so that route is asked for less.
    closed_form = {"closed form, ignoring items": lambda: two_stage(data)}
    show(
        "Reading times: an effect over none",
        bf.Model(reading_times, **data),
        {"effect": 0},
        closed_form,
        0.3,
    )


if __name__ == "__main__":
    main()
