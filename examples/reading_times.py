"""How does the evidence for a reading-time effect depend on the prior for its size?

    python examples/reading_times.py [data.csv] [--plot curve.png]

The CSV has the columns subj, item, condition (objgap or subjgap) and RT, as in Grodner & Gibson
(2005), Experiment 1. Without one, data of the same design are simulated.
"""

import argparse

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import jaxbf as bf

CONTRAST = {"objgap": 0.5, "subjgap": -0.5}


def group_effects(name, num_levels, sd_scale, concentration):
    """Correlated intercepts and slopes, (level, 2), non-centred."""
    sd = numpyro.sample(f"sd_{name}", dist.HalfNormal(sd_scale).expand([2]).to_event(1))
    root = numpyro.sample(f"L_{name}", dist.LKJCholesky(2, concentration))
    z = numpyro.sample(f"z_{name}", dist.Normal().expand([num_levels, 2]).to_event(2))
    return z @ (sd[:, None] * root).T


def reading_times(subj, item, so, rt, num_subj, num_item, effect_sd=0.2, group_sd=0.2):
    """RT ~ so + (1 + so | subj) + (1 + so | item), lognormal."""
    intercept = numpyro.sample("intercept", dist.Normal(6, 0.6))
    effect = numpyro.sample("effect", dist.Normal(0, effect_sd))
    sigma = numpyro.sample("sigma", dist.HalfNormal(0.5))
    by_row = (
        group_effects("subj", num_subj, group_sd, 2.0)[subj]
        + group_effects("item", num_item, group_sd, 2.0)[item]
    )
    mean = intercept + by_row[:, 0] + so * (effect + by_row[:, 1])
    numpyro.sample("rt", dist.LogNormal(mean, sigma), obs=rt)


def simulate(num_subj=42, num_item=16, seed=0):
    """A Latin square in which object relatives are read about 12% more slowly."""
    rng = np.random.default_rng(seed)
    subj, item = np.indices((num_subj, num_item)).reshape(2, -1)
    so = np.where((subj + item) % 2, 0.5, -0.5)
    by_row = (
        rng.normal(0, [0.32, 0.22], (num_subj, 2))[subj]
        + rng.normal(0, [0.04, 0.09], (num_item, 2))[item]
    )
    rt = rng.lognormal(5.88 + by_row[:, 0] + so * (0.12 + by_row[:, 1]), 0.31).round()
    condition = np.where(so > 0, "objgap", "subjgap")
    return pd.DataFrame({"subj": subj, "item": item, "condition": condition, "RT": rt})


def inputs_of(frame):
    """The model's data, from a frame."""
    frame = frame.rename(columns=lambda name: name.strip().lower()).dropna(how="all")
    if missing := [name for name in ("subj", "item", "condition", "rt") if name not in frame]:
        raise ValueError(f"The data need the columns {missing}, but have {list(frame.columns)}.")
    labels = (
        frame[["subj", "item", "condition"]]
        .astype("string")
        .apply(lambda c: c.str.strip().str.lower())
    )
    so = labels["condition"].map(CONTRAST)
    rt = pd.to_numeric(frame["rt"], errors="coerce")
    if (bad := labels.isna().any(axis=1) | so.isna() | rt.isna()).any():
        raise ValueError(
            f"Cannot use the row {frame[bad].iloc[0].to_dict()}. Each needs a subj, an item, the "
            "condition objgap or subjgap, and a number for RT."
        )
    (subj, subjects), (item, items) = labels["subj"].factorize(), labels["item"].factorize()
    data = {"subj": subj, "item": item, "so": so.to_numpy(float), "rt": rt.to_numpy(float)}
    return data | {"num_subj": len(subjects), "num_item": len(items)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("csv", nargs="?", help="the data; simulated if left out")
    parser.add_argument("--plot", default="sensitivity.png", help="where to write the figure")
    options = parser.parse_args()
    try:
        data = inputs_of(pd.read_csv(options.csv) if options.csv else simulate())
        effect = bf.Model(reading_times, **data).named("effect")
        null = effect.fix(effect=0).named("no effect")
        curve = bf.sensitivity(
            effect, null, grid={"effect_sd": np.geomspace(0.005, 5, 1000)}, seed=1
        )
        print(curve)
        ax = bf.plot.sensitivity(curve)
        ax.set_xlabel("Prior sd of the effect (log ms)")
        ax.figure.savefig(options.plot)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    print(f"\nThe figure is in {options.plot}")


if __name__ == "__main__":
    main()
