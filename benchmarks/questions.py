"""Orders, tables of effects and simulation in a new process, and JZS tests beside BayesFactor.

    python -m benchmarks.questions

The eye movements need JAXBF_DATA, and the peer needs R with BayesFactor.
"""

import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import jaxbf as bf
from benchmarks import mixed, processes
from benchmarks.models import read_data


def experiment():
    """Sixty people, each with two trials in every cell of a 2 x 3 x 2 design."""
    rng = np.random.default_rng(0)
    person, a, b, c, _ = np.indices((60, 2, 3, 2, 2)).reshape(5, -1)
    y = 0.1 * a + 0.06 * b + rng.normal(0, 0.3, (60, 3))[person, b] + rng.normal(size=len(a))
    labels = {name: np.array(list("xyz"))[own] for name, own in {"a": a, "b": b, "c": c}.items()}
    return pd.DataFrame({"y": y + rng.normal(0, 0.5, 60)[person], "id": person} | labels)


def _jzs(text):
    return bf.formula(text, experiment(), priors="jzs")


def _pair(text, term):
    return (model := _jzs(text)), model.without(term)


def _means(y):
    mean = numpyro.sample("mean", dist.Normal().expand([len(y)]))
    numpyro.sample("y", dist.Normal(mean, 0.5), obs=y)


def _ordered(y, seed):
    order = " < ".join(f"mean[{at}]" for at in range(len(y)))
    return bf.marginal_likelihood(bf.Model(_means, y).restrict(order), seed=seed)


def _restricted(condition, seed):
    model = mixed.times()[0]
    return bf.bayes_factor(model.restrict(condition), model, seed=seed)


SLOPES, SCALES = "y ~ b + (1 + b || id)", {"r_fixed": np.linspace(0.05, 1.5, 100)}
JZS = {
    "t-test": lambda seed: bf.bayes_factor(*_pair("y ~ a", "a"), seed=seed),
    "ANOVA": lambda seed: bf.effects(_jzs("y ~ a * b * c"), average="all", seed=seed),
    "random slopes": lambda seed: bf.bayes_factor(*_pair(SLOPES, "b"), seed=seed),
    "their curve": lambda seed: bf.sensitivity(*_pair(SLOPES, "b"), grid=SCALES, seed=seed),
}
ORDERS = {
    **{
        f"{k} ordered means": lambda s, k=k: _ordered(np.linspace(-1, 1, k), s)
        for k in (4, 6, 7, 8)
    },
    "12 in reverse": lambda seed: _ordered(np.linspace(1, -1, 12), seed),
}
EYE_MOVEMENTS = {
    "times, one Bayes factor": lambda seed: bf.bayes_factor(*mixed.times(), seed=seed),
    "times, three effects": lambda seed: bf.effects(mixed.times()[0], seed=seed),
    "times, an order": lambda seed: _restricted("b_x1 > b_x2 > 0", seed),
    "times, 1,000 data sets": lambda seed: bf.simulate(mixed.times()[0], seed=seed),
}


def run(name):
    for seed in (1, 2):
        result = (JZS | ORDERS | EYE_MOVEMENTS)[name](seed)
        is_sound = not getattr(result, "problems", ())
        yield {"error": float(np.max(getattr(result, "mcse", 0))), "is_sound": is_sound}


def bayesfactor(name):
    """Its seconds in a new process and in a second call, and its largest error."""
    with tempfile.TemporaryDirectory() as folder:
        experiment().to_csv(path := Path(folder, "data.csv"))
        command = ["Rscript", Path(__file__).parent / "peers" / "bayesfactor.R", path, name]
        start, done = time.time(), subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return "  BayesFactor is not installed, or failed"
    _, second, error = map(float, done.stdout.split()[-3:])
    return f"{time.time() - start - second:>9.1f}{second:>8.2f}{error:>8.3f}"


def main():
    print(processes.machine())
    print(f"{'':<26}  cold    warm   error   BayesFactor: the same")
    for name in [*ORDERS, *JZS, *(EYE_MOVEMENTS if read_data("eye_movements") is not None else ())]:
        count = 1 if name in EYE_MOVEMENTS else 2
        calls = processes.measure(__spec__.name, "run", name, least=count, most=count)
        seconds = [call["seconds"] for call in calls] + [np.nan]
        line = f"{name:<26}{seconds[0]:>6.1f}{seconds[1]:>8.2f}{calls[0]['error']:>8.3f}"
        # BayesFactor would take as long for each point of the curve as for its first.
        has_peer = name in JZS and name != "their curve" and shutil.which("Rscript")
        line += bayesfactor(name) if has_peer else ""
        print(line + "  FLAGGED" * (not calls[0]["is_sound"]), flush=True)


if __name__ == "__main__":
    main()
