"""Factors that belong to the prior, and improper priors that two models share."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import jaxbf as bf
from tests.oracles import Y, agrees, mean_by_quadrature, normal_mean, normal_mean_log_ml

SLEEP = np.array([1.2, 2.4, 1.3, 1.3, 0, 1, 1.8, 0.8, 4.6, 1.4])


def positive_mean(location=0.0):
    mean = numpyro.sample("mean", dist.Normal(location, 1))
    numpyro.factor("sign", jnp.where(mean > 0, 0, -jnp.inf))
    numpyro.sample("unrelated", dist.Normal().expand([3]))
    numpyro.sample("y", dist.Normal(mean, 1), obs=Y)


def cut_log_ml(location=0.0):
    return mean_by_quadrature(stats.truncnorm(-location, np.inf, location))


def test_a_factor_is_likelihood_and_listed_until_declared():
    model = bf.Model(positive_mean)
    plain = bf.marginal_likelihood(model, seed=1)
    agrees(plain, cut_log_ml() - np.log(2))
    assert plain.factors == ("sign",)
    assert "sign (counted as likelihood)" in repr(plain)
    ratio = bf.bayes_factor(model.as_prior("sign"), plain, precision=0.03, seed=1)
    agrees(ratio, np.log(2), ceiling=0.03)
    assert ratio.factors == ("sign",)


def test_a_declared_factor_over_a_grid_and_against_a_null():
    full, locations = bf.Model(positive_mean).as_prior("sign"), [-1, -0.5, 0, 0.5, 1]
    curve = bf.sensitivity(full, full.fix(mean=0), grid={"location": locations}, seed=1)
    agrees(curve, np.array([cut_log_ml(x) for x in locations]) - stats.norm.logpdf(Y).sum())
    assert curve.factors == ()


def test_a_second_prior_written_as_an_observation():
    def model():
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.sample("again", dist.Normal(), obs=mean)
        numpyro.sample("y", dist.Normal(mean, 1), obs=Y)

    assert bf.marginal_likelihood(bf.Model(model), seed=1).factors == ("again",)
    fit = bf.fit(bf.Model(model).as_prior("again"), seed=1)
    truth = normal_mean_log_ml(scale=0.5**0.5) - stats.norm.logpdf(Y).sum()
    agrees(bf.savage_dickey(fit, "mean", seed=1), truth)


def ordered():
    values = numpyro.sample("values", dist.ImproperUniform(constraints.ordered_vector, (), (3,)))
    numpyro.factor("iid", dist.Normal().log_prob(values).sum())
    normal_mean()


def test_an_ordered_prior_is_refused_or_corrected():
    with pytest.raises(bf.ModelError, match=r"'values'.*\.as_prior"):
        bf.marginal_likelihood(bf.Model(ordered))
    result = bf.marginal_likelihood(bf.Model(ordered).as_prior("iid"), seed=1)
    agrees(result, normal_mean_log_ml())
    assert result.diagnostics["log_prior_mass"] == pytest.approx(-np.log(6), abs=4 * result.mcse)


def test_a_factor_that_leaves_the_prior_improper():
    def model():
        pair = numpyro.sample("pair", dist.ImproperUniform(constraints.real, (), (2,)))
        numpyro.factor("first", -(pair[0] ** 2))
        numpyro.sample("y", dist.Normal(pair), obs=Y[:2])

    with pytest.warns(bf.ReliabilityWarning, match="In its prior.*'pair'"):
        bf.marginal_likelihood(bf.Model(model).as_prior("first"), seed=1)


def t_test(width=0.5**0.5, power=1.0):
    variance = numpyro.sample("variance", dist.ImproperUniform(constraints.positive, (), ()))
    numpyro.factor("jeffreys", -power * jnp.log(variance))
    delta = numpyro.sample("delta", dist.Cauchy(0, width))
    numpyro.sample("y", dist.Normal(delta * variance**0.5, variance**0.5), obs=SLEEP)


T_TEST = bf.Model(t_test).allow_improper("variance").as_prior("jeffreys")


def test_the_sleep_t_test():
    null, above, below = (
        T_TEST.fix(delta=0),
        *(T_TEST.restrict(delta=x) for x in [(0, None), (None, 0)]),
    )
    table = bf.compare({"null": null, "any": T_TEST, "above": above, "below": below}, seed=1)
    agrees(table, np.log([1, 17.25888, 34.41694, 0.100825]))
    assert np.isnan(table.log_ml).all()
    assert table.probability.sum() == pytest.approx(1)
    assert "nan" not in repr(table)

    curve = bf.sensitivity(T_TEST, null, grid={"width": [0.5**0.5]}, seed=1)
    agrees(curve, np.log(17.25888))
    assert np.isnan(curve.log_ml).all()
    ratio = bf.savage_dickey(bf.fit(T_TEST, seed=1), "delta", seed=1)
    agrees(ratio, np.log(17.25888))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bf.marginal_likelihood(T_TEST), "cancels only in the ratio"),
        (lambda: bf.bayes_factor(T_TEST, T_TEST.fix(variance=1)), "cancels only in the ratio"),
        (
            lambda: bf.bayes_factor(T_TEST, T_TEST.with_inputs(power=0.5)),
            "differ in their improper",
        ),
        (lambda: bf.bayes_factor(T_TEST, bf.Model(t_test)), "'variance' has an improper prior"),
        (lambda: T_TEST.restrict(variance=(1, 2)), "improper prior, which cannot be restricted"),
        (lambda: T_TEST.allow_improper("delta"), "not a parameter with an improper prior"),
        (lambda: T_TEST.as_prior("Jeffreys"), "Did you mean 'jeffreys'"),
        (lambda: T_TEST.as_prior(["jeffreys"]), "as an argument"),
        (lambda: bf.marginal_likelihood(bf.Model(normal_mean).as_prior("y")), "observes nothing"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(bf.ModelError, match=message):
        call()
