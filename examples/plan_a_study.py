"""How many subjects does a reading-time study need for strong evidence of a 10% effect?

python examples/plan_a_study.py [--subjects 20 40 80] [--datasets 100] [--plot plan.png]
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxbf as bf

PRIORS = {
    "Intercept": "normal(6, 0.6)",
    "b_so": "normal(0, 0.1)",
    "sd": "normal(0, 0.2)",
    "sigma": "normal(0, 0.5)",
    "cor": "lkj(2)",
}
# What earlier studies suggest. Parameters that are left out are drawn from their priors.
EXPECTED = {"b_so": 0.1, "sigma": 0.3, "sd_subj__so": 0.15, "sd_item__so": 0.05}


def planned_model(num_subjects, num_items=16):
    """A Latin square. Its responses are placeholders, which the simulation replaces."""
    subj, item = np.indices((num_subjects, num_items)).reshape(2, -1)
    design = pd.DataFrame({"subj": subj, "item": item, "so": (subj + item) % 2 - 0.5, "RT": 400.0})
    text = "RT ~ so + (1 + so | subj) + (1 + so | item)"
    return bf.formula(text, design, family="lognormal", priors=PRIORS).named("effect")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--subjects", type=int, nargs="+", default=[20, 40, 80])
    parser.add_argument("--datasets", type=int, default=100)
    parser.add_argument("--plot", default="plan.png")
    options = parser.parse_args()
    count = len(options.subjects)
    figure, axes = plt.subplots(
        count, figsize=(6, 2.8 * count), squeeze=False, layout="constrained"
    )
    for num_subjects, ax in zip(options.subjects, axes[:, 0], strict=True):
        effect = planned_model(num_subjects)
        result = bf.design_analysis(
            effect,
            effect.fix(b_so=0).named("no effect"),
            truth=effect.fix(**EXPECTED).named(f"a 10% effect in {num_subjects} subjects"),
            num_datasets=options.datasets,
            seed=1,
        )
        print(result, end="\n\n")
        bf.plot.design_analysis(result, ax=ax)
    figure.savefig(options.plot, dpi=150)
    print(f"The figure is in {options.plot}")


if __name__ == "__main__":
    main()
