"""A model-averaged meta-analysis: is there an effect, and do the studies differ?

python examples/meta_analysis.py [--plot meta_analysis.png]

The effect and the heterogeneity are each present or absent, which makes four models (Gronau, Heck,
Berkhout, Haaf & Wagenmakers 2021). The studies are simulated.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.special import logsumexp

import jaxbf as bf

GRID = {"effect_sd": np.geomspace(0.1, 2, 15), "tau_scale": [0.05, 0.15, 0.5]}
# The models that speak for each claim. The other two speak against it.
CLAIMS = {"an effect": ["both", "effect only"], "heterogeneity": ["both", "heterogeneity only"]}


def simulate_studies(count=12):
    """Standardised mean differences, with their standard errors."""
    rng = np.random.default_rng(3)
    errors = np.sqrt(4 / rng.integers(40, 300, count))
    d = rng.normal(rng.normal(0.2, 0.15, count), errors)
    return pd.DataFrame({"study": np.arange(count), "d": d, "error": errors})


def four_models(studies):
    both = bf.formula(
        "d | se(error) ~ 1 + (1 | study)",
        studies,
        priors={"Intercept": "normal(0, effect_sd)", "sd": "inv_gamma(1, tau_scale)"},
        inputs={"effect_sd": 0.7, "tau_scale": 0.15},
    )
    return {
        "neither": both.fix(Intercept=0, sd_study__Intercept=0),
        "effect only": both.fix(sd_study__Intercept=0),
        "heterogeneity only": both.fix(Intercept=0),
        "both": both,
    }


def inclusion(log_ml, supporting):
    """The log Bayes factor of two models over the other two, all equally likely beforehand."""
    top = [own for name, own in log_ml.items() if name in supporting]
    bottom = [own for name, own in log_ml.items() if name not in supporting]
    return logsumexp(top, axis=0) - logsumexp(bottom, axis=0)


def over_the_grid(models):
    """Each model's log marginal likelihood, less that of the model with neither."""
    log_ml = {"neither": np.zeros(tuple(map(len, GRID.values())))}
    uses = {"effect only": ["effect_sd"], "heterogeneity only": ["tau_scale"], "both": list(GRID)}
    for name, keys in uses.items():
        grid = {key: GRID[key] for key in keys}
        found = bf.sensitivity(models[name], models["neither"], grid=grid, seed=1)
        shape = [len(values) if key in keys else 1 for key, values in GRID.items()]
        log_ml[name] = log_ml["neither"] + found.log_bf.reshape(shape)
    return log_ml


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--plot", default="meta_analysis.png")
    path, models = parser.parse_args().plot, four_models(simulate_studies())
    table = bf.compare(models, seed=1)
    print(table)
    at_default, curves = dict(zip(table.names, table.log_ml, strict=True)), over_the_grid(models)
    _, axes = plt.subplots(1, 2, figsize=(9, 3.6), dpi=150, layout="constrained", sharey=True)
    for ax, (claim, supporting) in zip(axes, CLAIMS.items(), strict=True):
        print(f"Bayes factor for {claim}: {np.exp(inclusion(at_default, supporting)):.3g}")
        ax.loglog(GRID["effect_sd"], np.exp(inclusion(curves, supporting)), label=GRID["tau_scale"])
        ax.axhline(1, color="0.35", lw=0.8)
        ax.set(xlabel="prior sd of the effect", ylabel=f"Bayes factor for {claim}")
        ax.set_xticks(ticks := [0.1, 0.2, 0.5, 1, 2], map(str, ticks))
        ax.set_yticks(ticks := [1, 3, 10, 30], map(str, ticks))
    axes[1].legend(title="prior scale of tau", frameon=False)
    plt.savefig(path)


if __name__ == "__main__":
    main()
