"""Small inputs on which users of other tools have been misled."""

import gc
import subprocess
import sys
import tracemalloc

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import jaxbf as bf
from benchmarks.models import coin
from tests.oracles import Y, agrees, normal_mean, normal_mean_log_ml


def test_a_count_and_its_rows_are_different_data():
    def rows():
        theta = numpyro.sample("theta", dist.Uniform())
        numpyro.sample("y", dist.Bernoulli(theta), obs=np.arange(10) < 2)

    count, listed = (
        bf.marginal_likelihood(m, seed=1) for m in (bf.Model(coin, 2, 10), bf.Model(rows))
    )
    agrees(count, -np.log(11))
    agrees(listed, -np.log(495))
    with pytest.raises(bf.ModelError, match="different data"):
        bf.bayes_factor(count, listed)


def test_bookkeeping_changes_nothing():
    def reordered():
        order = np.array([5, 2, 7, 0, 1, 6, 3, 4])
        second, first = (numpyro.sample(name, dist.Normal()) for name in ("b", "a"))
        total = numpyro.deterministic("total", first + second)
        numpyro.sample("later", dist.Normal(total), obs=Y[order[:3]])
        numpyro.sample("earlier", dist.Normal(total), obs=Y[order[3:]])

    agrees(bf.bayes_factor(bf.Model(reordered), bf.Model(normal_mean, scale=2**0.5), seed=1), 0)
    frame = pd.DataFrame({"y": Y, "g": list("aabbccdd")})
    renamed = frame[::-1].replace({"a": "z", "d": "1"})
    agrees(bf.bayes_factor(*(bf.formula("y ~ (1 | g)", f) for f in (frame, renamed)), seed=1), 0)


def test_a_logged_response_is_other_data():
    frame = pd.DataFrame({"y": np.exp(Y)})
    with pytest.raises(bf.ModelError, match="different data"):
        bf.bayes_factor(
            bf.formula("log(y) ~ 1", frame), bf.formula("y ~ 1", frame, family="lognormal")
        )


def test_fifty_draws_of_two_hundred_parameters():
    def model():
        means = numpyro.sample("means", dist.Normal().expand([200]))
        numpyro.sample("y", dist.Normal(means), obs=np.zeros(200))

    draws = np.random.default_rng(0).normal(0, 0.5**0.5, (1, 50, 200))
    with pytest.raises(bf.ModelError, match="Too few draws"):
        bf.Fit.from_draws(bf.Model(model), {"means": draws})


@pytest.mark.slow
def test_a_loop_over_data_sets_compiles_once_and_keeps_nothing(compilations):
    def run(seeds):
        for seed in seeds:
            y = np.random.default_rng(seed).normal(seed / 50, 1, 8)
            result = bf.marginal_likelihood(bf.Model(normal_mean, y), seed=seed)
            agrees(result, normal_mean_log_ml(y))
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    run([0])
    compilations.clear()
    run(range(1, 180))
    tracemalloc.start()
    growth = -run(range(180, 185)) + run(range(185, 200))
    tracemalloc.stop()
    assert not compilations
    assert growth < 15 * 20_000


MANY_DRAWS = """
import numpy as np, jaxbf as bf
from tests.oracles import normal_mean
rng = np.random.default_rng(0)
y = rng.normal(size=2863)
draws = rng.normal(y.sum() / 2864, 2864**-0.5, (4, 18_000))
fit = bf.Fit.from_draws(bf.Model(normal_mean, y), {"mean": draws})
print(bf.marginal_likelihood(fit, seed=1).diagnostics["num_draws"])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory in Linux's units")
def test_draws_never_meet_the_rows_all_at_once():
    output = subprocess.run([sys.executable, "-c", MANY_DRAWS], capture_output=True, check=True)
    num_draws, peak_kib = map(int, output.stdout.split())
    assert num_draws > 71_000
    assert peak_kib * 1024 < 8 * num_draws * 2863 * 0.6
