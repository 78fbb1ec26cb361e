"""Derivatives of Bayes factors, against differences of closed forms and of quadrature."""

import math

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxbf as bf
from benchmarks import exact_mixed, models
from jaxbf._estimators import policy

Y = np.array([0.9, 1.4, 0.2, 1.1, 0.7, 1.6])


def agrees(result, log_fn, ceiling=0.03, **values):
    """``log_fn(**values)`` is the true log Bayes factor."""
    frame = result.to_frame().set_index("input")
    assert list(frame.index) == list(values)
    assert frame.reliable.all()
    for name, value in values.items():
        step = 1e-4 * (abs(value) or 1)
        ends = [log_fn(**values | {name: value + sign * step}) for sign in (-1, 1)]
        slope, mcse = frame.loc[name, ["slope", "mcse"]]
        assert abs(slope - (ends[1] - ends[0]) / (2 * step)) < 4 * mcse + 1e-7, name
        assert mcse * (abs(value) or 1) < ceiling, name


def mean_of(y, location=0.0, scale=1.0, noise=0.5):
    mean = numpyro.sample("mean", dist.Normal(location, scale))
    numpyro.sample("y", dist.Normal(mean, noise), obs=y)


def log_ml(location, scale, noise, y=Y):
    covariance = scale**2 + noise**2 * np.eye(len(y))
    return stats.multivariate_normal.logpdf(y, np.full(len(y), location), covariance)


def test_counts_are_skipped_and_whole_numbers_are_not(tmp_path):
    biased = bf.Model(models.coin, heads=9, trials=10, a=2, b=3)
    result = bf.influence(biased, biased.fix(theta=0.5), seed=1)
    agrees(result, lambda a, b: special.betaln(a + 9, b + 1) - special.betaln(a, b), a=2, b=3)
    assert result.skipped == ("heads", "trials")
    assert "with respect to a and b" in result.methods_sentence()
    result.save(tmp_path / "slopes.nc")
    assert repr(bf.load(tmp_path / "slopes.nc")) == repr(result)
    with pytest.raises(bf.ModelError, match="'trials' is not one number that can change gradually"):
        bf.influence(biased, inputs=["a", "trials"])
    with pytest.raises(bf.ModelError, match="'c' is not an input"):
        bf.influence(biased, inputs="c")


@pytest.mark.parametrize("method", [None, bf.Bridge()])
def test_an_input_that_both_models_have(method):
    def log_bf(location, scale, noise):
        return log_ml(location, scale, noise) - log_ml(0, 0, noise)

    model = bf.Model(mean_of, Y)
    result = bf.influence(model, model.fix(mean=0), method=method, seed=1)
    agrees(result, log_bf, location=0, scale=1, noise=0.5)


def test_errors_are_honest():
    model, step = bf.Model(mean_of, Y, scale=0.3), 1e-5
    truth = (log_ml(0, 0.3 + step, 0.5) - log_ml(0, 0.3 - step, 0.5)) / (2 * step)
    runs = [bf.influence(model, inputs="scale", seed=seed) for seed in range(30)]
    assert 0.6 < np.sqrt(np.mean([((x.slope - truth) / x.mcse) ** 2 for x in runs])) < 1.4


def test_each_value_of_an_input_has_a_row():
    wide = bf.Model(mean_of, Y, scale=3)
    result = bf.influence(wide, wide.with_inputs(scale=1), inputs=["scale"], seed=1)

    def log_bf(**scales):
        top, bottom = (log_ml(0, scale, 0.5) for scale in scales.values())
        return top - bottom

    agrees(result, log_bf, **{"scale (numerator)": 3, "scale (denominator)": 1})


def test_a_location_far_larger_than_its_scale():
    result = bf.influence(bf.Model(mean_of, Y + 1e6, location=1e6), inputs="location", seed=1)
    assert abs(result.slope[0] - Y.mean() / (1 + 0.25 / 6)) < 4 * result.mcse[0] < 0.02


def test_an_input_that_numpy_reads_and_a_switch():
    def model(variance=2.0, is_wide=1, size=6):
        mean_of(Y[:size], scale=math.sqrt(variance), noise=0.5 if is_wide == 1 else 0.1)

    result = bf.influence(bf.Model(model), seed=1)
    agrees(result, lambda variance: log_ml(0, variance**0.5, 0.5), variance=2)
    assert result.skipped == ("is_wide", "size")


@pytest.mark.parametrize("is_condition", [False, True])
def test_a_bound_and_the_mass_inside_it(is_condition):
    def log_fn(scale, edge):
        variance = 1 / (1 / scale**2 + len(Y) / 0.25)
        posterior = stats.norm(variance * Y.sum() / 0.25, variance**0.5)
        return log_ml(0, scale, 0.5) + posterior.logsf(edge) - stats.norm.logsf(edge, 0, scale)

    model = bf.Model(mean_of, Y)
    cut = model.restrict("mean > edge") if is_condition else model.restrict(mean=("edge", None))
    result = bf.influence(
        cut.with_inputs(edge=0.8), inputs=["scale", "edge"], precision=0.005, seed=1
    )
    agrees(result, log_fn, 0.04, scale=1, edge=0.8)


def test_an_input_that_moves_a_jump_is_flagged_alone():
    def model(edge=1.0, scale=1.0):
        mean = numpyro.sample("mean", dist.Normal(0, scale))
        numpyro.factor("y", dist.Normal(mean, 0.5).log_prob(Y).sum() - 30 * (mean > edge))

    with pytest.warns(bf.ReliabilityWarning, match="edge: The derivative cannot be estimated"):
        result = bf.influence(bf.Model(model), seed=1)
    assert result.reliable.tolist() == [False, True]
    assert np.isnan(result.slope[0])


@pytest.mark.parametrize("method", [None, pytest.param(bf.Bridge(), marks=pytest.mark.slow)])
def test_separate_modes(method):
    def model(location=0.05):
        x = numpyro.sample("x", dist.Normal(location, 1))
        numpyro.sample("y", dist.Normal(jnp.abs(x), 0.1), obs=3.0)

    def log_fn(location):
        return special.logsumexp(stats.norm.logpdf([-3, 3], location, 1.01**0.5))

    agrees(bf.influence(bf.Model(model), method=method, seed=1), log_fn, location=0.05)


def test_a_mixed_model_whose_draws_outgrow_their_store(monkeypatch):
    monkeypatch.setattr(policy, "MAX_KEPT_NUMBERS", 2**12)
    model = exact_mixed.by_hand("poisson")
    result = bf.influence(model, inputs="width", precision=0.002, seed=1)
    agrees(result, lambda width: exact_mixed.log_ml("poisson", width), 0.002, width=1)


def test_a_model_without_inputs():
    with pytest.raises(bf.ModelError, match="Give the priors' parameters names"):
        bf.influence(bf.Model(lambda: mean_of(Y)))
