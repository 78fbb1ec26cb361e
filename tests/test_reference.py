"""Published and exact values, under default settings."""

import numpy as np
import pytest
from scipy import stats

import jaxbf as bf
from benchmarks import models
from tests.oracles import agrees

both_ways = pytest.mark.parametrize("share_draws", [True, False])


@both_ways
@pytest.mark.parametrize(
    ("name", "pair_fn", "known", "null_log_ml", "reference_error"),
    [
        ("gg05_rc", models.reading_pair, models.READING_LOG_BF, models.READING_NULL, 0.002),
        pytest.param(
            "n400",
            models.n400_pair,
            models.N400_LOG_BF,
            models.N400_NULL,
            0.01,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["reading times", "N400"],
)
def test_published_curves(
    public_data, name, pair_fn, known, null_log_ml, reference_error, share_draws
):
    grid = {"effect_sd": list(known)}
    curve = bf.sensitivity(*pair_fn(public_data(name)), grid=grid, share_draws=share_draws, seed=1)
    agrees(curve, list(known.values()), reference_error=reference_error)
    assert curve.diagnostics["numerator"]["sampled"].all() != share_draws
    assert np.abs(curve.log_ml - curve.log_bf - null_log_ml).max() < 4 * 0.02


def test_turtles(public_data):
    pair = models.turtle_pair(public_data("turtles"))
    for model, truth in zip(pair, models.TURTLES_LOG_ML, strict=True):
        agrees(bf.marginal_likelihood(model, seed=1), truth, reference_error=0.002)
    agrees(bf.bayes_factor(*pair, seed=1), np.log(1.273), reference_error=0.003)


@pytest.mark.parametrize("warp", [True, False])
def test_eight_schools(warp):
    result = bf.marginal_likelihood(
        bf.Model(models.eight_schools), method=bf.Bridge(warp=warp), seed=1
    )
    agrees(result, models.SCHOOLS_LOG_ML)
    assert ("Warp" in result.method) == warp


def test_centred_eight_schools():
    model = bf.Model(models.eight_schools, centred=True)
    agrees(bf.marginal_likelihood(model, seed=1), models.SCHOOLS_LOG_ML, ceiling=0.005)
    fit = bf.fit(model, seed=1)
    assert fit.model is model
    assert np.quantile(fit.draws["tau"], 0.02) < 0.2
    agrees(bf.marginal_likelihood(fit, seed=1), models.SCHOOLS_LOG_ML, ceiling=0.005)


def test_two_proportions():
    full = bf.Model(models.two_proportions)
    curve = bf.sensitivity(full, full.fix(slope=0), grid={"intercept_mean": [0, 2]}, seed=1)
    agrees(curve, [-62.82517 + 64.79752, -41.28256 + 44.66885])
    agrees(bf.marginal_likelihood(full.fix(slope=0), seed=1), -64.79752)


def test_coin():
    biased = bf.Model(models.coin)
    agrees(bf.bayes_factor(biased, biased.fix(theta=0.5), seed=1), np.log(1024 / 110))
    first, second = (bf.Model(models.coin, 48, 100, *prior) for prior in [(6, 10), (20, 12)])
    result = bf.bayes_factor(first, second, seed=1)
    agrees(result, np.log(1.541174))
    assert (result.numerator, result.denominator) == ("coin (a=6, b=10)", "coin (a=20, b=12)")


@both_ways
@pytest.mark.parametrize("method", [None, bf.Bridge()], ids=["default", "bridge"])
def test_grid_of_beta_priors(share_draws, method):
    a, b = np.geomspace(0.2, 100, 30 if share_draws else 9), np.geomspace(0.5, 50, 8)
    biased = bf.Model(models.coin)
    curve = bf.sensitivity(
        biased,
        biased.fix(theta=0.5),
        grid={"a": a, "b": b},
        share_draws=share_draws,
        method=method,
        seed=1,
    )
    agrees(curve, stats.betabinom.logpmf(9, 10, a[:, None], b) - stats.binom.logpmf(9, 10, 0.5))
