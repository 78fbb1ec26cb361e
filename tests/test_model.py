"""Models as people write them, and inputs as people have them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from scipy import integrate, stats

import jaxbf as bf
from benchmarks.models import SCHOOLS_LOG_ML, coin, eight_schools
from tests.oracles import Y, agrees, normal_mean, normal_mean_log_ml


def estimate(fn, *args, **kwargs):
    return bf.marginal_likelihood(bf.Model(fn, *args, **kwargs), seed=1)


@given(st.integers(1, 500), st.floats(0, 1))
def test_no_free_parameter_is_exact(trials, share):
    heads = round(share * trials)
    result = bf.marginal_likelihood(bf.Model(coin, heads, trials).fix(theta=0.3))
    assert result.log_ml == pytest.approx(stats.binom.logpmf(heads, trials, 0.3), abs=1e-9)
    assert (result.mcse, result.method) == (0, "exact")


def grouped(counts, group, num_groups, rate=1.0):
    with numpyro.plate("group", num_groups):
        mean = numpyro.sample("mean", dist.Gamma(2, rate))
    numpyro.sample("counts", dist.Poisson(mean[group]), obs=counts)


@pytest.mark.parametrize(
    "column",
    [
        list,
        lambda values: np.array(values, np.float32),
        jnp.array,
        lambda values: pd.Series(values, index=[9, 7, 5, 3]),
        lambda values: pd.Series(values, dtype="Int64"),
        lambda values: pd.Series(values, dtype="category"),
        lambda values: pd.Series(values, dtype=object),
    ],
)
def test_types_change_nothing(column):
    counts, group = [3, 0, 4, 7], [0, 0, 1, 1]
    clean = estimate(grouped, np.array(counts), np.array(group), 2, 1.0)
    assert estimate(grouped, column(counts), column(group), 2.0, 1).log_ml == clean.log_ml


def test_inputs_are_copied_and_closures_are_followed():
    data = Y.copy()
    passed, closed = bf.Model(normal_mean, data), bf.Model(lambda: normal_mean(data))
    agrees(bf.marginal_likelihood(closed, seed=1), normal_mean_log_ml(Y))
    data += 2
    agrees(bf.marginal_likelihood(passed, seed=1), normal_mean_log_ml(Y))
    agrees(bf.marginal_likelihood(closed, seed=1), normal_mean_log_ml(Y + 2))


def test_every_kind_of_argument():
    def model(data, /, *scales, options, **more):
        normal_mean(data["y"], options["location"] + more["shift"], scales[0] * scales[1])

    full = bf.Model(model, pd.DataFrame({"y": Y}), 2, 3, options={"location": 1}, shift=5)
    agrees(
        bf.marginal_likelihood(full.with_inputs(shift=0.5), seed=1), normal_mean_log_ml(Y, 1.5, 6)
    )


def test_float64_inside_and_float32_outside():
    data = 1e7 + np.random.default_rng(0).normal(size=30)

    def model():
        mean = numpyro.sample("mean", dist.Normal(1e7, 1))
        numpyro.sample("y", dist.Normal(mean, 1), obs=jnp.asarray(data))

    users_own = jax.jit(lambda x: jnp.sum(data - x))
    before = users_own(1.0)
    agrees(estimate(model), normal_mean_log_ml(data - 1e7))
    assert not jax.config.jax_enable_x64
    after = jax.jit(lambda x: jnp.sum(data - x))(1.0)
    assert (after.dtype, after) == (jnp.float32, before)


def test_scan():
    def walk(y):
        def step(previous, datum):
            state = numpyro.sample("state", dist.Normal(previous, 1))
            numpyro.sample("unused", dist.Uniform(0, 1 + state**2))
            numpyro.sample("y", dist.Normal(state, 0.5), obs=datum)
            return state, None

        scan(step, 0.0, y)

    steps = np.arange(1, 9)
    covariance = np.minimum.outer(steps, steps) + 0.25 * np.eye(8)
    agrees(estimate(walk, Y), stats.multivariate_normal(cov=covariance).logpdf(Y))


def test_constrained_priors_integrate_to_one():
    def model():
        numpyro.sample("simplex", dist.Dirichlet(jnp.array([0.5, 2, 3])))
        numpyro.sample("root", dist.LKJCholesky(3, 2.0))
        numpyro.sample("cut", dist.TruncatedNormal(-0.03, 0.003, low=0))
        numpyro.sample("below", dist.Uniform(0, numpyro.sample("top", dist.Gamma(2.0))))
        normal_mean()

    agrees(estimate(model), normal_mean_log_ml())


@pytest.mark.parametrize("shape", ["scan", "multivariate"])
def test_centred_funnels(shape):
    mixing = np.array([[1, 0], [0.8, 0.6]])

    def model():
        sd = numpyro.sample("sd", dist.HalfNormal())
        if shape == "scan":
            _, means = scan(
                lambda last, _: (numpyro.sample("x", dist.Normal(last, sd)),) * 2, 0.0, None, 8
            )
        else:
            means = numpyro.sample(
                "x", dist.MultivariateNormal(0, scale_tril=sd * mixing).expand([4])
            )
        numpyro.sample("y", dist.Normal(means.ravel(), 1), obs=Y)

    root = np.tri(8) if shape == "scan" else np.kron(np.eye(4), mixing)

    def joint(sd):
        return stats.halfnorm.pdf(sd) * stats.multivariate_normal(
            cov=sd**2 * root @ root.T + np.eye(8)
        ).pdf(Y)

    agrees(estimate(model), np.log(integrate.quad(joint, 0, 8, epsabs=0)[0]))


def test_reparameterised():
    model = numpyro.handlers.reparam(eight_schools, {"theta": LocScaleReparam(0)})
    agrees(estimate(model, centred=True), SCHOOLS_LOG_ML)


@pytest.mark.parametrize("how", ["mask", "obs_mask"])
def test_missing_data_under_a_mask(how):
    def model(y, seen):
        mean = numpyro.sample("mean", dist.Normal())
        with numpyro.plate("row", len(y)):
            if how == "mask":
                numpyro.sample("y", dist.Normal(mean, 1).mask(seen), obs=y)
            else:
                numpyro.sample("y", dist.Normal(mean, 1), obs=y, obs_mask=seen)

    y = np.append(Y, [np.nan, np.nan])
    agrees(estimate(model, y, ~np.isnan(y)), normal_mean_log_ml())


def test_support_that_depends_on_a_parameter():
    def model(y):
        top = numpyro.sample("top", dist.Pareto(1.0, 2.0))
        numpyro.sample("y", dist.Uniform(0, top), obs=y)

    agrees(estimate(model, [3.0, 11.0, 7.0]), np.log(2 / 5 * 11.0**-5))


def test_zero_likelihood_on_half_the_space():
    def model():
        numpyro.factor("sign", jnp.where(numpyro.sample("x", dist.Normal()) > 0, 0, -jnp.inf))

    agrees(estimate(model), np.log(0.5))


def test_badly_scaled_and_correlated():
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(40), rng.normal(2000, 10, 40), rng.normal(0, 1e-3, 40)])
    y = design @ [-4000, 2.5, 3000] + rng.normal(size=40)

    def model():
        weights = numpyro.sample("weights", dist.Normal(0, 1e4).expand([3]))
        numpyro.sample("y", dist.Normal(design @ weights, 1), obs=y)

    precision = design.T @ design + np.eye(3) / 1e8
    mode = np.linalg.solve(precision, design.T @ y)
    peak = stats.norm.logpdf(y, design @ mode).sum() + stats.norm.logpdf(mode, 0, 1e4).sum()
    agrees(estimate(model), peak - np.linalg.slogdet(precision / (2 * np.pi))[1] / 2)


def test_a_thousand_dimensions():
    def model():
        means = numpyro.sample("means", dist.Normal().expand([1000]))
        numpyro.sample("y", dist.Normal(means, 1), obs=np.zeros(1000))

    agrees(estimate(model), -500 * np.log(4 * np.pi))


def test_fixing_a_vector_drops_its_prior_alone():
    full = bf.Model(eight_schools)
    pooled = bf.marginal_likelihood(full.fix(z=0), seed=1)
    agrees(
        bf.bayes_factor(full.fix(tau=0), full, seed=2),
        pooled.log_ml - SCHOOLS_LOG_ML,
        reference_error=pooled.mcse,
    )


def test_from_log_density():
    def log_density(point):
        return 50 + jnp.sum(3 * point["a"] - jnp.exp(point["a"])) - 0.5 * (point["b"] - 100) ** 2

    model = bf.Model.from_log_density(log_density, {"a": [0, 0], "b": 99})
    agrees(bf.marginal_likelihood(model, seed=1), 50 + 2 * np.log(2) + 0.5 * np.log(2 * np.pi))
    plain = bf.Model.from_log_density(lambda x: -jnp.sum(jnp.abs(x)), np.ones(3))
    agrees(bf.marginal_likelihood(plain, seed=1), 3 * np.log(2))
