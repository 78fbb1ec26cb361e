"""Bad input is refused by name, before any sampling."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest

import jaxbf as bf
from benchmarks.models import coin
from jaxbf._errors import suggest
from tests.oracles import Y, normal_mean

MODEL = bf.Model(normal_mean)


@pytest.fixture(autouse=True)
def no_sampling(monkeypatch):
    monkeypatch.setattr("jaxbf._estimators.chains.advance", lambda *_, **__: pytest.fail("sampled"))


def with_prior(prior_fn):
    return lambda: numpyro.sample(
        "y", dist.Normal(numpyro.sample("effect", prior_fn()), 1), obs=1.0
    )


def with_data(family, y):
    return lambda: numpyro.sample(
        "y", family(numpyro.sample("x", dist.Beta(2, 2))), obs=np.array(y)
    )


def subsampled():
    with numpyro.plate("rows", 8, subsample_size=4):
        normal_mean(Y[:4])


def indexed(group=(1, 2, 3)):
    means = numpyro.sample("means", dist.Normal().expand([3]))
    numpyro.sample("y", dist.Normal(means[np.array([1, 2, 3])]), obs=Y[:3])


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (
            with_prior(lambda: dist.ImproperUniform(dist.constraints.real, (), ())),
            "'effect'.*improper",
        ),
        (with_prior(lambda: dist.Normal().mask(False)), "'effect'.*improper"),
        (with_prior(lambda: dist.Poisson(2.0)), "'effect' is discrete"),
        (with_prior(lambda: dist.Delta(2.0)), "'effect' has a point mass"),
        (numpyro.handlers.scale(lambda: normal_mean(), 0.5), "'mean' is under handlers.scale"),
        (with_data(dist.Normal, [1, np.nan]), "'y'.*nan at index 1"),
        (with_data(dist.Exponential, [1, 2, -1]), "'y'.*-1 at index 2.*support of Exponential"),
        (with_data(dist.Poisson, [1.5]), "'y'.*1.5.*support of Poisson"),
        (with_data(dist.Bernoulli, [0, 2]), "'y'.*2 at index 1.*support of Bernoulli"),
        (with_data(dist.Normal, []), "'y' is given no data"),
        (with_data(dist.Normal, ["1,5"]), "'y'.*not numbers"),
        (with_data(lambda x: dist.Normal(x * np.ones(2)), [[1], [2]]), "'y'.*count several times"),
        (with_data(lambda x: dist.Normal(x * np.array([1, np.nan])), [1, 2]), "loc=nan at index 1"),
        (lambda: normal_mean(None), "observes nothing"),
        (lambda: normal_mean(location=numpyro.param("shift", 0.0)), "'shift' is a numpyro.param"),
        (subsampled, "'rows' subsamples"),
        (indexed, "index 3 is used on an axis of length 3"),
        (lambda: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_ill_posed_models(fn, message):
    with pytest.raises(bf.ModelError, match=message):
        bf.marginal_likelihood(bf.Model(fn))


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"scale": [1, 2, -3]}, "scale=-3.*'mean'.*must be positive"),
        ({"scale": [0, 1]}, "scale=0"),
        ({"scale": [1, np.inf]}, "scale=inf"),
        ({"scale": [1, np.nan]}, "'scale' has a missing value"),
        (pd.DataFrame({"scale": pd.array([1, None], "Int64")}), "'scale' has a missing value"),
        ({"scale": ["wide"]}, "scale='wide'"),
        ({"scale": []}, "'scale' has no values"),
        ({"Scale ": [1, 2]}, "Did you mean 'scale'"),
        ({}, "Name each input"),
        ({"scale": np.ones(10_000), "location": np.ones(10_000)}, "limit"),
        ({"scale": range(1, 10**10)}, "9,999,999,999 cells.*limit"),
        ({"scale": range(1, 10**30)}, "limit"),
        ({"scale": np.broadcast_to(1.0, 10**11), "location": []}, "limit"),
    ],
)
def test_bad_grids(grid, message):
    with pytest.raises(bf.ModelError, match=message):
        bf.sensitivity(MODEL, grid=grid)


@pytest.mark.parametrize("values", [[1, 2], ["a", "b"]])
def test_a_key_that_nothing_uses(values):
    with pytest.raises(bf.ModelError, match="'unused' changes no model"):
        bf.sensitivity(bf.Model(lambda unused=0: normal_mean()), grid={"unused": values})


def test_a_key_whose_site_is_fixed():
    with pytest.raises(bf.ModelError, match="'scale' changes no model"):
        bf.sensitivity(MODEL.fix(mean=0), grid={"scale": [1, 2]})


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (MODEL, MODEL.with_inputs(y=Y[1:]), "8 values against 7"),
        (MODEL, MODEL.with_inputs(y=np.exp(Y)), "values that sum to"),
        (bf.Model(coin, 9, 10), bf.Model(coin, 9, 20), "10 trials against 20"),
        (
            bf.Model(coin, 2, 3),
            bf.Model(with_data(dist.Bernoulli, [1, 0, 1])),
            "1 values against 3",
        ),
    ],
)
def test_different_data(first, second, message):
    with pytest.raises(bf.ModelError, match=f"different data: {message}"):
        bf.bayes_factor(first, second)


@pytest.mark.parametrize(
    ("name", "known", "meant"),
    [
        ("Effect SD", ["effect_sd", "effect"], "effect_sd"),
        ("sigam", ["sigma", "shape"], "sigma"),
        ("exgaussian", ["gaussian"], None),
        ("cens", ["center"], None),
        ("b_x2", ["b_x1"], None),
        ("b_cond", ["b_condA", "b_condB"], None),
    ],
)
def test_only_a_misspelling_gets_a_guess(name, known, meant):
    guess = f"Did you mean {meant!r}? " if meant else ""
    assert suggest(name, known).startswith(f"{guess}The choices are")


def test_finished_estimates_remember_their_data():
    plain, shuffled, other = (
        bf.marginal_likelihood(MODEL.with_inputs(y=y).fix(mean=0)) for y in (Y, Y[::-1], Y + 1)
    )
    assert bf.bayes_factor(plain, shuffled).log_bf == pytest.approx(0, abs=1e-12)
    with pytest.raises(bf.ModelError, match="different data"):
        bf.bayes_factor(plain, other)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: MODEL.fix(maen=0), bf.ModelError, "Did you mean 'mean'"),
        (lambda: MODEL.fix(y=0), bf.ModelError, "'y' is observed"),
        (lambda: MODEL.fix(mean=[0, 1]), bf.ModelError, "has shape"),
        (lambda: MODEL.fix(mean=np.nan), bf.ModelError, "finite"),
        (lambda: MODEL.with_inputs(scal=1), bf.ModelError, "Did you mean 'scale'"),
        (lambda: bf.Model(normal_mean, width=1), bf.ModelError, "width"),
        (lambda: bf.fit(MODEL.fix(mean=0)), bf.ModelError, "no free parameter"),
        (lambda: bf.marginal_likelihood(bf.Model(coin).fix(theta=1.5)), bf.ModelError, "probs"),
        (lambda: bf.marginal_likelihood(normal_mean), TypeError, "jaxbf.Model"),
        (lambda: bf.marginal_likelihood(MODEL, precision=0), ValueError, "precision"),
        (lambda: bf.marginal_likelihood(MODEL, seed=-1), ValueError, "seed"),
        (lambda: bf.marginal_likelihood(MODEL, method="bridge"), TypeError, "jaxbf.Bridge"),
        (lambda: bf.NUTS(num_chains=0), ValueError, "num_chains"),
        (lambda: bf.NUTS(target_accept_prob=80), ValueError, "target_accept_prob"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()
