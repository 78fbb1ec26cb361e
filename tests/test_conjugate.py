"""The exact table, by closed form and by the general estimators."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import jaxbf as bf
from benchmarks.models import coin
from jaxbf import conjugate
from tests.oracles import agrees

POINT = conjugate.binomial(9, 10, theta=0.5)
METHODS = [bf.Bridge(), bf.Thermodynamic(), bf.Thermodynamic(path="prior")]


def listed(values):
    index = numpyro.sample("index", dist.Categorical(jnp.ones(len(values)) / len(values)))
    numpyro.sample("heads", dist.Binomial(10, values[index]), obs=9)


def published(estimate, se, prior_sd):
    numpyro.sample(
        "y", dist.Normal(numpyro.sample("effect", dist.Normal(0, prior_sd)), se), obs=estimate
    )


@pytest.mark.parametrize(
    ("theta", "evidence", "over_point"),
    [
        ([0.5], 0.009765625, 1),
        ([0.1, 0.5, 0.9], 0.1323954, 1 / 0.0737611),
        (np.arange(1, 11) / 10, 0.0828708, 8.48597),
    ],
)
def test_discrete_priors(theta, evidence, over_point):
    for result in (
        conjugate.binomial(9, 10, theta=theta),
        bf.marginal_likelihood(bf.Model(listed, theta)),
    ):
        assert result.mcse == 0
        assert np.exp(result.log_ml) == pytest.approx(evidence, rel=1e-6)
        assert bf.bayes_factor(result, POINT).bf == pytest.approx(over_point, rel=1e-6)


@pytest.mark.parametrize("method", METHODS)
def test_beta_priors(method):
    assert bf.bayes_factor(conjugate.beta_binomial(9, 10, a=1, b=1), POINT).bf == pytest.approx(
        9.309, abs=1e-4
    )
    agrees(bf.bayes_factor(bf.Model(coin), POINT, method=method, seed=1), np.log(1024 / 110))
    closed = [conjugate.beta_binomial(48, 100, a=a, b=b) for a, b in [(6, 10), (20, 12)]]
    assert bf.bayes_factor(*closed).bf == pytest.approx(1.541174, rel=1e-6)
    agrees(
        bf.bayes_factor(bf.Model(coin, 48, 100, 6, 10), closed[1], method=method, seed=1),
        np.log(1.541174),
    )


@pytest.mark.parametrize(
    ("estimate", "se", "sd", "factor", "posterior"),
    [
        (0.12403, 0.04932, 0.2, 4.71778, (0.116920, 0.047885)),
        (0.12403, 0.04932, 1, 1.15465, None),
        (-50, 32.5, 50, 1.25226, (-35.1494, 27.2494)),
    ],
)
def test_published_estimates(estimate, se, sd, factor, posterior):
    result = conjugate.normal_effect(estimate, se=se, prior_sd=sd)
    assert result.bf == pytest.approx(factor, rel=1e-5)
    assert posterior is None or (result.posterior_mean, result.posterior_sd) == pytest.approx(
        posterior, rel=2e-5
    )
    interval = stats.norm.interval(0.9, estimate, se)
    assert conjugate.normal_effect(
        estimate, ci=interval, level=0.9, prior_sd=sd
    ).bf == pytest.approx(result.bf)
    full = bf.Model(published, estimate, se, sd)
    for method in METHODS:
        agrees(bf.bayes_factor(full, full.fix(effect=0), method=method, seed=1), np.log(factor))
    agrees(bf.savage_dickey(bf.fit(full, seed=1), "effect", seed=1), np.log(factor))


@given(st.lists(st.integers(0, 12), min_size=1, max_size=5), st.floats(1, 9), st.floats(0.2, 4))
def test_gamma_poisson_against_quadrature(counts, shape, rate):
    means = np.linspace(0, 80, 80_001)
    joint = stats.gamma.pdf(means, shape, scale=1 / rate) * stats.poisson.pmf(
        np.c_[counts], means
    ).prod(axis=0)
    truth = np.log(integrate.simpson(joint, x=means))
    assert conjugate.gamma_poisson(counts, shape=shape, rate=rate).log_ml == pytest.approx(
        truth, abs=2e-3
    )


def test_arrays_make_curves():
    a, b = np.geomspace(0.5, 50, 20), np.array([1, 2, 5])
    crossed = bf.bayes_factor(conjugate.beta_binomial(9, 10, a=a[:, None], b=b), POINT)
    truth = stats.betabinom.logpmf(9, 10, a[:, None], b) - POINT.log_ml
    np.testing.assert_allclose(crossed.to_xarray().log_bf.transpose("a", "b"), truth)
    assert len(bf.plot.sensitivity(crossed).get_legend().get_texts()) == 3
    assert conjugate.beta_binomial(9, 10, a=a, b=a).to_frame().shape[0] == 20
    weighted = conjugate.binomial(9, 10, theta=[[0.5, 0.9], [0.5, 0.1]], weights=[3, 0])
    np.testing.assert_allclose(weighted.log_ml, POINT.log_ml)
    effects = conjugate.normal_effect(0.12403, se=0.04932, prior_sd=[0.2, 1])
    np.testing.assert_allclose(
        bf.plot.sensitivity(effects).lines[0].get_ydata(), [4.71778, 1.15465], rtol=1e-5
    )
    assert "posterior_mean" in repr(effects)
    plt.close("all")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: conjugate.binomial(10, 9, theta=0.5), "k is greater than n"),
        (lambda: conjugate.binomial(1, 9, theta=50), "theta holds 50"),
        (lambda: conjugate.binomial(1, 9, theta=[0.1, 0.2], weights=[1]), "weights"),
        (lambda: conjugate.beta_binomial(1, 9, a=[1, 0], b=1), "a holds 0"),
        (lambda: conjugate.beta_binomial(1, 9, a=[1, 2], b=[1, 2, 3]), "do not broadcast"),
        (lambda: conjugate.gamma_poisson([1, np.nan], shape=1, rate=1), "counts holds nan"),
        (lambda: conjugate.normal_effect(1, prior_sd=1), "one of se= and ci="),
        (lambda: conjugate.normal_effect(1, ci=(0, 2), level=95, prior_sd=1), "level holds 95"),
        (lambda: conjugate.normal_effect(2, ci=(1, 4), prior_sd=1), "symmetric"),
        (
            lambda: bf.bayes_factor(conjugate.beta_binomial(8, 10, a=[1, 2], b=1), POINT),
            "different data",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(bf.ModelError, match=message):
        call()
