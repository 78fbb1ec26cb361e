"""`max_seconds`. The clock is replaced by a count of its readings, so nothing here is timed."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import jaxbf as bf
from benchmarks import resuming
from benchmarks.models import coin
from tests.oracles import agrees, normal_mean, normal_mean_log_ml

MODEL = bf.Model(normal_mean)
NULL = MODEL.fix(mean=0)
SCALES = np.geomspace(0.1, 10, 24)


@pytest.fixture(autouse=True)
def ticking(monkeypatch):
    """Each reading of the clock takes a second, and compiling takes none."""
    monkeypatch.setattr(
        "jaxbf._engine.clock.time", SimpleNamespace(monotonic=itertools.count().__next__)
    )
    monkeypatch.setattr("jaxbf._engine.clock.Clock.timeout", None)


def late(verb, *args, **options):
    with pytest.warns(bf.ReliabilityWarning, match="time ran out") as caught:
        result = verb(*args, seed=1, **options)
    assert len(caught) == 1
    assert "NOT RELIABLE" in repr(result)
    return result


@pytest.mark.parametrize(
    ("method", "seconds"), [(None, 150), (bf.Bridge(), 400), (bf.Thermodynamic(), 600)]
)
def test_the_estimate_so_far_has_an_honest_error(method, seconds):
    options = {"method": method, "precision": 1e-9, "max_seconds": seconds}
    result = late(bf.marginal_likelihood, bf.Model(coin), **options)
    assert abs(result.log_ml + np.log(11)) < 4 * result.mcse < 0.02


def test_a_curve_so_far():
    curve = late(bf.sensitivity, MODEL, grid={"scale": SCALES}, precision=1e-9, max_seconds=600)
    errors = curve.log_ml - [normal_mean_log_ml(scale=scale) for scale in SCALES]
    assert not curve.reliable.any()
    # A cell that the anchors do not cover yet has no estimate.
    known = np.isfinite(curve.log_ml)
    assert known.mean() > 0.5
    assert np.all(np.abs(errors[known]) < 4 * curve.mcse[known])
    assert curve.mcse[known].max() < 0.02


@pytest.mark.parametrize(
    ("verb", "args", "options"),
    [
        (bf.bayes_factor, (MODEL, NULL), {}),
        (bf.compare, ({"null": NULL, "full": MODEL},), {}),
        (bf.sensitivity, (MODEL, NULL), {"grid": {"scale": SCALES}}),
        (bf.calibrate, (MODEL, NULL), {"num_datasets": 4}),
        (bf.design_analysis, (MODEL, NULL), {"truth": NULL, "num_datasets": 4}),
    ],
)
def test_no_time_gives_no_number(verb, args, options):
    result = late(verb, *args, max_seconds=0.5, **options)
    assert np.isnan(np.ravel(result.log_bf)[-1])
    assert "not estimated, using" in result.methods_sentence()
    assert not getattr(result, "passed", False)


def test_a_fit_and_its_ratio():
    for seconds, fewest, most in ((0.5, 4, 4), (300, 64, 9999)):
        fit = late(bf.fit, MODEL, sampler=bf.NUTS(num_samples=10_000), max_seconds=seconds)
        assert fewest <= fit.draws["mean"].shape[1] <= most
    ratio = late(bf.savage_dickey, bf.fit(MODEL, seed=1), "mean", precision=1e-3, max_seconds=0.5)
    truth = normal_mean_log_ml() - normal_mean_log_ml(scale=0)
    assert abs(ratio.log_bf - truth) < 4 * ratio.mcse < 0.01


def test_a_sweep_resumes_to_the_numbers_of_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxbf._estimators.job.Job.capacity", lambda *_: 4)
    options = {"grid": {"scale": SCALES}, "share_draws": False}
    first = late(bf.sensitivity, MODEL, checkpoint=tmp_path, max_seconds=600, **options)
    assert 0 < first.reliable.sum() < len(SCALES)
    np.testing.assert_array_equal(bf.load(tmp_path).reliable, first.reliable)
    resumed = bf.sensitivity(MODEL, checkpoint=tmp_path, **options)
    assert resuming.is_identical(resumed, bf.sensitivity(MODEL, seed=1, **options))


def test_enough_time_changes_nothing():
    limited = bf.marginal_likelihood(MODEL, max_seconds=10**6, seed=1)
    agrees(limited, normal_mean_log_ml())
    assert limited.log_ml == bf.marginal_likelihood(MODEL, seed=1).log_ml
    for seconds in (0, -1, np.nan, "10"):
        with pytest.raises(ValueError, match="max_seconds"):
            bf.marginal_likelihood(MODEL, max_seconds=seconds)
