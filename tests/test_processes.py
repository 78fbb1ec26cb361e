"""Models and results go to worker processes and back."""

import multiprocessing
import pickle
import subprocess
import sys

import numpy as np
import pytest

import jaxbf as bf
from tests.oracles import Y, agrees, normal_mean, normal_mean_log_ml

FORKED = """
import multiprocessing, jaxbf as bf
from tests.oracles import Y

def work(model):
    try:
        return bf.marginal_likelihood(model, seed=1)
    except RuntimeError as error:
        return error

model = bf.formula("y ~ 1", {"y": Y}, priors={"Intercept": "normal(0, 1)"}).fix(sigma=1)
for _ in range(2):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        result = pool.apply_async(work, [model]).get(120)
    print(getattr(result, "log_ml", result))
    bf.marginal_likelihood(model.fix(Intercept=0))
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_worker_answers_or_says_why_it_cannot():
    run = subprocess.run([sys.executable, "-c", FORKED], capture_output=True, text=True, check=True)
    before, after = run.stdout.splitlines()
    assert float(before) == pytest.approx(normal_mean_log_ml(), abs=0.01)
    assert 'get_context("spawn")' in after


def bell(x):
    return -x @ x / 2


def test_fits_and_bare_densities_can_be_pickled():
    fit = bf.fit(bf.Model(normal_mean, Y).restrict(mean=(-9, None)), seed=1)
    copy = pickle.loads(pickle.dumps(fit))
    np.testing.assert_array_equal(copy.draws["mean"], fit.draws["mean"])
    agrees(bf.marginal_likelihood(copy, seed=1), normal_mean_log_ml())
    bare = pickle.loads(pickle.dumps(bf.Model.from_log_density(bell, np.zeros(2))))
    agrees(bf.marginal_likelihood(bare, seed=1), np.log(2 * np.pi))
