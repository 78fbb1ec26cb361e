"""The default route for small models: right where it is used, and left where it is unsafe."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import jaxbf as bf
from benchmarks import exact, models
from jaxbf import core
from jaxbf._engine import Engine
from jaxbf._estimators import policy
from tests.oracles import Y, agrees, mean_by_quadrature, normal_mean, normal_mean_log_ml

COIN, COIN_LOG_ML = bf.Model(models.coin), -np.log(11)
SCALES = np.geomspace(0.02, 50, 30)


def test_a_small_model_compiles_no_sampler(monkeypatch):
    kernels, compile_ = set(), Engine.compile

    def spy(engine, density, kernel, *args):
        kernels.add(kernel.fn.__name__)
        return compile_(engine, density, kernel, *args)

    monkeypatch.setattr(Engine, "compile", spy)
    result = bf.marginal_likelihood(COIN, seed=1)
    agrees(result, COIN_LOG_ML)
    assert result.method == "importance sampling"
    assert kernels == {"inspect", "climb", "log_joint"}


@pytest.mark.parametrize("options", [{"method": bf.Bridge()}, {"sampler": bf.NUTS(num_chains=4)}])
def test_settings_of_chains_get_chains(options):
    result = bf.marginal_likelihood(COIN, seed=1, **options)
    agrees(result, COIN_LOG_ML)
    assert result.method.startswith("bridge")


@pytest.mark.slow
def test_under_vmap():
    options = {"sampler": bf.NUTS(chain_method="vectorized"), "share_draws": False, "seed": 1}
    curve = bf.sensitivity(bf.Model(normal_mean), grid={"scale": SCALES}, **options)
    agrees(curve, [normal_mean_log_ml(scale=scale) for scale in SCALES])
    assert curve.method == "importance sampling"


@pytest.mark.slow
def test_errors_are_honest_on_a_curved_posterior():
    model, truth = bf.Model(exact.banana), exact.banana_log_ml(1)
    results = [bf.marginal_likelihood(model, seed=seed) for seed in range(100)]
    weighted = [r for r in results if r.method == "importance sampling"]
    scores = np.array([(r.log_ml - truth) / r.mcse for r in weighted])
    assert len(scores) > 80
    assert 0.75 < scores.std() < 1.25
    assert abs(scores.mean()) < 4 / np.sqrt(len(scores))


def spike_and_slab():
    weights = dist.Categorical(np.array([0.5, 0.5]))
    parts = dist.Normal(0.8, np.array([0.05, 2]))
    numpyro.sample(
        "y", dist.Normal(numpyro.sample("mean", dist.MixtureSameFamily(weights, parts)), 1), obs=Y
    )


def two_roots():
    x = numpyro.sample("x", dist.Normal(0.5, 2))
    numpyro.sample("y", dist.Normal(x**2, 0.3), obs=4.0)


def shelf():
    """The likelihood levels off, so that a tenth of the mass lies far out, and very low."""
    x = numpyro.sample("x", dist.Normal(0, 100))
    numpyro.sample("y", dist.Normal(jnp.tanh(x), 0.25), obs=0.0)


def wall():
    numpyro.sample("y", dist.Uniform(0, numpyro.sample("x", dist.Gamma(3, 1))), obs=2.0)


def by_quadrature(density, *edges):
    return np.log(sum(integrate.quad(density, *pair)[0] for pair in itertools.pairwise(edges)))


@pytest.mark.parametrize(
    ("fn", "truth"),
    [
        (
            spike_and_slab,
            np.logaddexp(*(mean_by_quadrature(stats.norm(0.8, s)) for s in (0.05, 2))) - np.log(2),
        ),
        (
            two_roots,
            by_quadrature(
                lambda x: stats.norm.pdf([x, 4], [0.5, x**2], [2, 0.3]).prod(), -4, -2, 2, 4
            ),
        ),
        (wall, by_quadrature(lambda x: stats.gamma.pdf(x, 3) / x, 2, 60)),
    ],
    ids=["spike", "two modes", "wall"],
)
def test_what_one_normal_proposal_could_miss_is_surveyed(fn, truth):
    result = bf.marginal_likelihood(bf.Model(fn), seed=1)
    agrees(result, truth)
    assert "unsettled" in result.diagnostics


def test_a_low_shelf_is_noticed():
    truth = by_quadrature(
        lambda x: stats.norm.pdf([x, 0], [0, np.tanh(x)], [100, 0.25]).prod(), -900, -5, 5, 900
    )
    for seed in range(40):
        agrees(bf.marginal_likelihood(bf.Model(shelf), seed=seed), truth)


def test_a_pool_of_both_kinds_of_anchor(monkeypatch):
    decide = policy.decide

    def doubt_the_second(estimator, *args):
        actions = decide(estimator, *args)
        actions[1:2] = policy.Action.FALL_BACK if estimator == "importance" else actions[1:2]
        return actions

    monkeypatch.setattr(policy, "decide", doubt_the_second)
    monkeypatch.setattr(policy, "MAX_RETRIED_DIM", 0)
    curve = bf.sensitivity(bf.Model(normal_mean), grid={"scale": SCALES}, seed=1)
    agrees(curve, [normal_mean_log_ml(scale=scale) for scale in SCALES])
    assert curve.method == "importance sampling and bridge sampling (Warp-III) with reweighting"


def test_a_precision_beyond_its_budget_goes_to_the_bridge():
    result = bf.marginal_likelihood(bf.Model(exact.bioassay), precision=2e-4, seed=1)
    agrees(result, exact.CASES["bioassay"].log_ml(1), ceiling=2e-4)


@given(st.integers(1, 6), st.integers(0, 2**32 - 1))
def test_a_patched_cover_is_the_density_of_its_draws(dim, seed):
    rng = np.random.default_rng(seed)
    cover = core.patch_cover(
        core.defensive_cover(dim), rng.normal(0, 2, (50, dim)), rng.normal(size=50), 6
    )
    noise = cover.draw(rng.normal(size=(4000, dim)), rng.random(4000))
    parts = stats.norm.logpdf(noise[:, None], cover.mean, cover.scale).sum(axis=-1)
    mixture = np.exp(parts) @ cover.share / cover.share.sum()
    np.testing.assert_allclose(
        cover.log_ratio(noise) + stats.norm.logpdf(noise).sum(axis=1), np.log(mixture), atol=1e-9
    )
    # Weighted, the draws integrate a narrower normal density to 1.
    log_weights = stats.norm.logpdf(noise, 0.2, 0.9).sum(axis=1) - np.log(mixture)
    found = jax.jit(core.average_weights)(
        log_weights.reshape(-1, 2), cover.log_ratio(noise).reshape(-1, 2)
    )
    assert abs(found.log_ml) < 4 * found.mcse < 0.05
