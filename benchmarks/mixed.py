"""Mixed models of the size of a real study: seconds for one Bayes factor, in a new process.

    python -m benchmarks.mixed [--studies regressions stroop] [--cells 1 1000] [--limit 400]

The real studies need JAXBF_DATA. The others are simulated. With --brms, the ratings' full model is
then run in brms, with the lean settings.
"""

import argparse
import functools

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import jaxbf as bf
from benchmarks import processes
from benchmarks.models import read_data
from benchmarks.peers import brms

BINARY = {"Intercept": "normal(0, 1.5)", "b": "normal(0, 0.5)", "sd": "normal(0, 0.5)"}
TIMES = {
    "Intercept": "normal(6, 1)",
    "b": "normal(0, 0.1)",
    "sd": "normal(0, 0.3)",
    "sigma": "normal(0, 1)",
}
# The log Bayes factor and the full model's log marginal likelihood, each with its error.
REFERENCE = {
    "regressions": (-0.324, 0.007, -3780.24, 0.03),
    "regressions by hand": (-0.324, 0.007, -3780.24, 0.03),
    "times": (-0.912, 0.002, -56543.70, 0.03),
    "stroop": (138.138, 0.008, -28238.271, 0.006),
}


def _pair(text, frame, family, priors, tested):
    """The model and its null. The tested coefficient's prior has the input ``effect_sd``."""
    width = float(priors["b"].removesuffix(")").split(",")[1])
    priors = priors | {tested: "normal(0, effect_sd)", "cor": "lkj(2)"}
    full = bf.formula(text, frame, family=family, priors=priors, inputs={"effect_sd": width})
    return full, full.fix(**{tested: 0})


def _maximal(response, terms):
    return f"{response} ~ {terms} + ({terms} | subj) + ({terms} | item)"


def regressions():
    frame = read_data("eye_movements")
    return _pair(_maximal("FPR", "x1 * x2"), frame, "bernoulli", BINARY, "b_x1:x2")


def times(terms="x1 * x2"):
    frame = read_data("eye_movements").query("TFT > 0")
    return _pair(_maximal("TFT", terms), frame, "lognormal", TIMES, "b_x1:x2")


def stroop():
    counts = read_data("stroop_accuracy")
    frame = counts.loc[counts.index.repeat(counts["n"])]
    frame = frame.assign(correct=1 * (frame.groupby(level=0).cumcount() < frame["k"]))
    return _pair("correct ~ c + (c | subj)", frame, "bernoulli", BINARY, "b_c")


RATINGS = "rating ~ attractor * interference + (attractor * interference | item)"
ORDINAL = {"Intercept": "normal(0, 3)", "b": "normal(0, 0.5)", "sd": "normal(0, 0.5)"}


def ratings():
    frame, tested = read_data("ratings"), "b_attractormismatch:interferencenointerference"
    return _pair(RATINGS, frame, "cumulative", ORDINAL, tested)


def maximal_logistic(design, subj, item, y, num_subj, num_item, effect_sd=0.5):
    """The regressions, as a user would write them in NumPyro."""
    intercept = numpyro.sample("intercept", dist.Normal(0, 1.5))
    main = numpyro.sample("main", dist.Normal(0, 0.5).expand([2]))
    effect = numpyro.sample("effect", dist.Normal(0, effect_sd))
    eta = intercept + design[:, 1:3] @ main + design[:, 3] * effect
    for name, codes, count in (("subj", subj, num_subj), ("item", item, num_item)):
        sd = numpyro.sample(f"sd_{name}", dist.HalfNormal(0.5).expand([4]))
        root = numpyro.sample(f"L_{name}", dist.LKJCholesky(4, 2.0))
        z = numpyro.sample(f"z_{name}", dist.Normal().expand([count, 4]))
        eta += ((z @ (sd[:, None] * root).T)[codes] * design).sum(axis=1)
    numpyro.sample("y", dist.Bernoulli(logits=eta), obs=y)


def regressions_by_hand():
    frame = read_data("eye_movements")
    (subj, subjects), (item, items) = frame["subj"].factorize(), frame["item"].factorize()
    design = np.column_stack([np.ones(len(frame)), frame.x1, frame.x2, frame.x1 * frame.x2])
    data = design, subj, item, frame["FPR"].to_numpy(), len(subjects), len(items)
    full = bf.Model(maximal_logistic, *data)
    return full, full.fix(effect=0)


def simulated(
    family, num_subj=160, num_item=40, *, base=0.5, sd=0.4, kept=1.0, bars=None, form="y ~ {}"
):
    """A 2 x 2 Latin square with a small interaction, of which a share of the rows is kept."""
    rng = np.random.default_rng(7)
    subj, item = np.indices((num_subj, num_item)).reshape(2, -1)
    x1, x2 = (subj + item) % 2 - 0.5, (subj + item) // 2 % 2 - 0.5
    design, lab = np.column_stack([np.ones_like(x1), x1, x2, x1 * x2]), subj % 9
    spreads = sd * np.array([1, 0.5, 0.3, 0.1])
    effects = rng.normal(0, spreads, (num_subj, 4))[subj]
    effects += rng.normal(0, spreads / 2, (num_item, 4))[item]
    eta = base + 0.2 * x1 + 0.08 * x1 * x2 + np.sum(design * effects, axis=1)
    eta += rng.normal(0, sd / 2, 9)[lab]
    y = {
        "bernoulli": lambda: 1 * (rng.logistic(eta) > 0),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "negbinomial": lambda: rng.poisson(np.exp(eta) * rng.gamma(3, 1 / 3, len(eta))),
        "student": lambda: eta + rng.standard_t(4, len(eta)),
        "shifted_lognormal": lambda: 0.5 + rng.lognormal(eta, 0.6),
        "gaussian": lambda: rng.normal(eta, np.exp(0.2 * x1 + rng.normal(0, 0.2, num_subj)[subj])),
        "exgaussian": lambda: rng.normal(eta, 0.5) + rng.exponential(1, len(eta)) - 1,
        "gamma": lambda: rng.gamma(4, np.exp(eta) / 4),
        "beta": lambda: rng.beta(*(10 / (1 + np.exp([-eta, eta])))),
        "cumulative": lambda: 1 + np.searchsorted([-2, -1, 0, 0.5, 1.5, 3], rng.logistic(eta)),
    }[family]()
    frame = pd.DataFrame({"y": y, "x1": x1, "x2": x2, "subj": subj, "item": item, "lab": lab})
    frame = frame.assign(capped=np.minimum(y, 2), late=y > 2)[rng.random(len(frame)) < kept]
    text = form.format(f"x1 * x2 + {bars or '(x1 * x2 | subj) + (x1 * x2 | item)'}")
    priors = BINARY | ({"b_sigma": "normal(0, 0.5)"} if "sigma ~" in form else {})
    return _pair(text, frame, family, priors, "b_x1:x2")


REAL = {
    "regressions": regressions,
    "regressions by hand": regressions_by_hand,
    "times": times,
    "three-way times": functools.partial(times, "x1 * x2 * x3"),
    "stroop": stroop,
    "ratings": ratings,
}
_TWO_TERMS = "(x1 | subj) + (x1 | item)"
SIMULATED = {
    name: functools.partial(simulated, *args, **options)
    for name, args, options in [
        *((f, [f], {}) for f in ("poisson", "negbinomial", "student", "shifted_lognormal")),
        *((f, [f], {}) for f in ("exgaussian", "gamma", "beta", "cumulative")),
        ("censored", ["gaussian"], {"form": "capped | cens(late) ~ {}"}),
        ("truncated", ["gaussian"], {"form": "y | trunc(lb = -7) ~ {}"}),
        ("sigma formula", ["gaussian"], {"form": "y ~ {}, sigma ~ x1 * x2"}),
        ("few rows", ["bernoulli", 1000], {"kept": 0.1, "bars": _TWO_TERMS}),
        ("rare events", ["bernoulli"], {"base": -4.5}),
        ("no variance", ["bernoulli"], {"sd": 0.0}),
        ("three factors", ["bernoulli"], {"bars": f"{_TWO_TERMS} + (1 | lab)"}),
        ("100 subjects", ["bernoulli", 100], {"bars": _TWO_TERMS}),
        ("1,000 subjects", ["bernoulli", 1000], {"bars": _TWO_TERMS}),
    ]
}


def run(name, cells):
    full, null = (REAL | SIMULATED)[name]()
    if cells == 1:
        result = bf.bayes_factor(full, null, seed=1, progress=False)
    else:
        widths = full.inputs["effect_sd"] * np.append(1, np.geomspace(0.02, 20, cells - 1))
        result = bf.sensitivity(full, null, grid={"effect_sd": widths}, seed=1, progress=False)
    own = result.diagnostics["numerator"]
    first = result.log_bf, result.mcse, own["log_ml"] if cells == 1 else result.log_ml, own["mcse"]
    yield {"found": [float(np.ravel(x)[0]) for x in first], "is_sound": not result.problems}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--studies", nargs="+", choices=[*REAL, *SIMULATED])
    parser.add_argument("--cells", nargs="+", type=int, default=[1])
    parser.add_argument("--limit", type=int, default=400, help="seconds for each line")
    parser.add_argument("--brms", action="store_true")
    options = parser.parse_args()
    print(processes.machine())
    print(f"{'':<22}cells  seconds   GiB   log BF  error       log Z  error  errors off")
    for name in options.studies or [*REAL, *SIMULATED]:
        if name in REAL and read_data("eye_movements") is None:
            print(f"{name:<22}skipped, since its data are not in the folder that JAXBF_DATA names")
            continue
        for cells in options.cells:
            limits = {"least": 1, "most": 1, "limit": options.limit}
            if not (calls := processes.measure(__spec__.name, "run", name, cells, **limits)):
                print(f"{name:<22}{cells:>5}  stopped after {options.limit} s", flush=True)
                continue
            found, truth = np.array(calls[0]["found"]), np.array(REFERENCE.get(name, [np.nan] * 4))
            off = (found - truth)[::2] / np.hypot(found, truth)[1::2]
            print(
                f"{name:<22}{cells:>5}{calls[0]['seconds']:>9.1f}{calls[0]['peak']:>6.2f}"
                + "{:>9.3f}{:>7.3f}{:>12.2f}{:>7.3f}{:>+6.1f}{:>+6.1f}".format(*found, *off)
                + ("" if calls[0]["is_sound"] else "  FLAGGED"),
                flush=True,
            )
    if options.brms:
        priors = [f"{key}={text.replace(' ', '')}" for key, text in ORDINAL.items()]
        settings = brms.SETTINGS["brms, lean", "bernoulli"]
        found = brms.run(
            read_data("ratings"), RATINGS, "cumulative", *settings, *priors, "cor=lkj(2)"
        )
        print("brms, one model: compiling {:.0f} s, the rest {:.0f} s, log Z {:.3f}".format(*found))


if __name__ == "__main__":
    main()
