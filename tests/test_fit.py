import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.infer import MCMC, NUTS
from scipy import stats

import jaxbf as bf
from benchmarks import exact_mixed
from benchmarks.models import SCHOOLS_LOG_ML, coin, eight_schools
from jaxbf._estimators import policy
from tests.oracles import agrees, two_modes

COIN = bf.Model(coin)
SCHOOLS = bf.Model(eight_schools)


def beta_draws(a, b, shape=(4, 1000)):
    return {"theta": np.random.default_rng(0).beta(a, b, shape)}


@pytest.fixture(scope="module")
def schools_fit():
    return bf.fit(
        SCHOOLS, sampler=bf.NUTS(num_chains=4, num_samples=700, target_accept_prob=0.95), seed=1
    )


def test_posterior_and_summary():
    fit = bf.fit(COIN, seed=1)
    row, exact = fit.summary().loc["theta"], stats.beta(10, 2)
    assert abs(row["mean"] - exact.mean()) < 4 * exact.std() / np.sqrt(row["ess_bulk"])
    assert row["sd"] == pytest.approx(exact.std(), rel=0.06)
    assert row["ess_bulk"] > 1500
    assert row["r_hat"] < 1.01
    assert "theta" in repr(fit)
    assert np.array_equal(bf.fit(COIN, seed=1).draws["theta"], fit.draws["theta"])


def test_draws_and_arviz_round_trip(schools_fit):
    draws = schools_fit.draws
    assert draws["z"].shape == (4, 700, 8)
    np.testing.assert_allclose(
        draws["theta"], draws["mu"][..., None] + draws["tau"][..., None] * draws["z"]
    )
    again = bf.Fit.from_draws(SCHOOLS, schools_fit.to_arviz())
    np.testing.assert_allclose(again.positions, schools_fit.positions, atol=1e-9)


def test_a_verb_samples_further_and_leaves_the_fit(schools_fit):
    before = schools_fit.positions.copy()
    rough = bf.marginal_likelihood(schools_fit, seed=1)
    fine = bf.marginal_likelihood(schools_fit, precision=0.002, seed=1)
    agrees(rough, SCHOOLS_LOG_ML)
    agrees(fine, SCHOOLS_LOG_ML, ceiling=0.002)
    assert rough.diagnostics["num_draws"] <= 2800 < fine.diagnostics["num_draws"]
    assert np.array_equal(before, schools_fit.positions)


def test_a_fit_against_its_null(schools_fit):
    null = SCHOOLS.fix(mu=0)
    direct = bf.bayes_factor(SCHOOLS, null, seed=2)
    for bottom in (null, bf.fit(null, sampler=bf.NUTS(target_accept_prob=0.95), seed=3)):
        agrees(
            bf.bayes_factor(schools_fit, bottom, seed=1), direct.log_bf, reference_error=direct.mcse
        )


def test_one_float32_numpyro_chain_of_a_model_that_closes_over_its_data():
    mcmc = MCMC(
        NUTS(eight_schools, target_accept_prob=0.95),
        num_warmup=500,
        num_samples=3000,
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0))
    agrees(bf.marginal_likelihood(bf.Fit.from_draws(SCHOOLS, mcmc), seed=1), SCHOOLS_LOG_ML)
    assert (
        numpyro.infer.util.log_density(
            eight_schools, (), {}, {"mu": 0.0, "tau": 1.0, "z": np.zeros(8)}
        )[0].dtype
        == np.float32
    )


@pytest.mark.parametrize("shape", [(4, 1000), (1, 500), (100, 30)])
def test_a_dictionary_of_draws(shape):
    agrees(
        bf.marginal_likelihood(bf.Fit.from_draws(COIN, beta_draws(10, 2, shape)), seed=1),
        -np.log(11),
    )


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        (beta_draws(10, 3), "'theta' are not from the posterior"),
        (beta_draws(20, 4), "'theta' are not from the posterior"),
        (beta_draws(10, 2, (2, 20)), "Too few draws"),
        (beta_draws(10, 2, 4000), "group_by_chain"),
        ({"p": np.ones((4, 100))}, "lack the site 'theta'"),
        ({"theta": np.full((4, 100), 1.5)}, "outside the support"),
    ],
)
def test_wrong_draws(draws, message):
    with pytest.raises(bf.ModelError, match=message):
        bf.Fit.from_draws(COIN, draws)


def test_a_fit_whose_data_have_changed():
    data = np.ones(5)

    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal())), obs=data)

    fit = bf.fit(bf.Model(model), seed=1)
    data += 1
    with pytest.raises(bf.ModelError, match="changed since it was fitted"):
        bf.marginal_likelihood(fit)


def test_draws_whose_chains_are_in_two_modes_are_flagged():
    draws = np.random.default_rng(0).normal([[6], [6], [-6], [-6]], 0.1, (4, 500)) * 25 / 25.01
    with pytest.warns(bf.ReliabilityWarning, match="R-hat"):
        fit = bf.Fit.from_draws(bf.Model(two_modes), {"x": draws})
    assert not fit.reliable
    assert fit.summary().loc["x", "r_hat"] > 1.3


def test_a_large_mixed_model_is_fitted_from_proposals(monkeypatch):
    monkeypatch.setattr(policy, "MIN_METROPOLIS_WORK", 0)
    model = exact_mixed.by_hand("poisson")
    fit = bf.fit(model, seed=1)
    assert "Metropolis-Hastings" in fit.methods_sentence()
    # Under its normal prior, the slope's mean square gives the derivative of log Z in the width.
    ends = [exact_mixed.log_ml("poisson", width) for width in (0.999, 1.001)]
    squares = fit.draws["slope"] ** 2
    error = np.sqrt(bf.core.variance_of_sum(squares)) / squares.size
    assert abs(squares.mean() - 1 - (ends[1] - ends[0]) / 0.002) < 4 * error < 0.1 * squares.mean()
    truth = exact_mixed.log_ml("poisson", 1) - exact_mixed.log_ml("poisson", 0)
    agrees(bf.savage_dickey(fit, "slope", seed=1), truth)
