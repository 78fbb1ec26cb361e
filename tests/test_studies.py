"""Calibration, design analysis, and the user's own stack of data sets."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import jaxbf as bf
from jaxbf._estimators.job import open_job
from jaxbf._verbs.simulation import draw_data
from tests.oracles import Y, agrees, normal_mean, normal_mean_log_ml

FULL = bf.Model(normal_mean)
NULL = FULL.fix(mean=0)
SUBJ, ITEM = np.indices((6, 4)).reshape(2, -1)
FRAME = pd.DataFrame({"subj": SUBJ, "item": ITEM, "x": (SUBJ + ITEM) % 2 - 0.5})
FRAME["y"] = np.random.default_rng(0).lognormal(SUBJ / 2, 0.3)
PRIORS = {"Intercept": "normal(1, 0.5)", "b": "normal(0, s)", "sd": "normal(0, 0.3)"}


def mixed(frame=FRAME, family="lognormal"):
    priors = PRIORS | {"sigma": "normal(0.4, 0.1)"}
    text = "y ~ x + (x | subj) + (1 | item)"
    return bf.formula(text, frame, family=family, priors=priors, inputs={"s": 0.5})


def exact_log_bf(datasets, scale=1.0):
    return np.array(
        [normal_mean_log_ml(y, 0, scale) - stats.norm.logpdf(y).sum() for y in datasets]
    )


def draw(source, count=4000):
    with open_job(None, 0, False) as job:
        return draw_data(job, source, np.random.default_rng(0).integers(2**32, size=(count, 2)))


def test_calibration_matches_the_closed_form_and_passes(tmp_path):
    result = bf.calibrate(FULL, NULL, num_datasets=200, prior_odds=3, checkpoint=tmp_path, seed=1)
    agrees(result, exact_log_bf(result.datasets["y"]), ceiling=0.05)
    assert result.passed
    assert result.to_frame().truth.mean() == pytest.approx(0.75, abs=4 * 0.031)
    assert result.mean_probability == pytest.approx(0.75, abs=4 * result.standard_error)
    result.save(tmp_path / "result.nc")
    assert repr(bf.load(tmp_path / "result.nc")) == repr(result)
    again = bf.calibrate(FULL, NULL, num_datasets=200, prior_odds=3, checkpoint=tmp_path)
    assert list(again.log_bf) == list(result.log_bf)
    with pytest.raises(bf.ModelError, match="of another"):
        bf.calibrate(FULL, NULL, num_datasets=200, prior_odds=1, checkpoint=tmp_path)
    assert len(bf.plot.calibration(result).lines[2].get_xdata()) == 200


@pytest.mark.parametrize("scale", [0.1, 10])
def test_calibration_fails_under_another_prior(scale):
    other = FULL.with_inputs(scale=scale)
    result = bf.calibrate(FULL, NULL, num_datasets=200, simulate_from=other, seed=1)
    assert not result.passed, result


def test_design_analysis_against_the_sampling_distribution():
    result = bf.design_analysis(
        FULL, NULL, truth=FULL.fix(mean=0.6), num_datasets=200, threshold=2, seed=1
    )
    # The Bayes factor is exp(4 z^2 / 9) / 3, where z is normal about 0.6 sqrt(8).
    z = stats.foldnorm(0.6 * 8**0.5)
    strong, misleading = z.sf(np.sqrt(np.log(6) * 9 / 4)), z.cdf(np.sqrt(np.log(1.5) * 9 / 4))
    table = result.summary()
    for outcome, chance in (("numerator", strong), ("misleading", misleading)):
        assert abs(table.chance[outcome] - chance) < 4 * table.standard_error[outcome] < 0.15
    assert table.chance[:4].sum() == pytest.approx(1)
    bars = bf.plot.design_analysis(result).patches
    assert sum(bar.get_height() for bar in bars) == pytest.approx(1)
    assert bf.design_analysis(FULL, NULL, truth=NULL, num_datasets=2).true_side == "denominator"


def test_the_posterior_predictive():
    y = draw(bf.fit(FULL, seed=1))["y"]
    assert (
        stats.kstest(y.mean(axis=1), stats.norm(Y.sum() / 9, (1 / 9 + 1 / 8) ** 0.5).cdf).pvalue
        > 1e-4
    )


def test_simulating_cut_priors_and_lags():
    def model(y):
        start = numpyro.sample("start", dist.Normal(-3, 1))

        def step(last, datum):
            return numpyro.sample("y", dist.Normal(last, 0.001), obs=datum), None

        scan(step, start, y)

    for interval, bounds in (
        ((2, None), (5, np.inf)),
        ((None, -4), (-np.inf, -1)),
        ((0, 1), (3, 4)),
    ):
        y = draw(bf.Model(model, Y).restrict(start=interval))["y"]
        assert stats.kstest(y[:, -1], stats.truncnorm(*bounds, -3).cdf).pvalue > 1e-4
        assert np.diff(y).std() == pytest.approx(0.001, rel=0.05)


def test_simulating_binomial_counts():
    frame = FRAME.assign(k=1, n=5)
    model = bf.formula("k | trials(n) ~ 1", frame, family="binomial").fix(Intercept=0)
    (counts,) = draw(model).values()
    assert (counts.mean(), counts.var()) == pytest.approx((2.5, 1.25), abs=0.03)


@pytest.mark.slow
def test_a_formula_is_fitted_to_what_was_simulated():
    full = mixed()
    result = bf.design_analysis(
        full, full.fix(b_x=0), truth=bf.fit(full, seed=1), num_datasets=3, seed=1
    )
    (simulated,) = result.datasets.values()
    # The same subjects come back, and their data differed mostly by subject.
    assert np.corrcoef(np.log(simulated).mean(axis=0), np.log(FRAME.y))[0, 1] > 0.8
    frames = [FRAME.assign(y=y) for y in simulated]
    stack = bf.sensitivity(full, full.fix(b_x=0), datasets=frames, seed=1)
    agrees(result, stack.log_bf, ceiling=0.05, reference_error=stack.mcse)
    last = mixed(frames[-1])
    agrees(
        bf.bayes_factor(last, last.fix(b_x=0), seed=2),
        stack.log_bf[-1],
        reference_error=stack.mcse[-1],
    )


def test_data_that_a_model_cannot_take_are_flagged_and_counted():
    def bounded(top=3.0):
        numpyro.sample("y", dist.Uniform(0, top), obs=1.0)

    narrow, wide = bf.Model(bounded), bf.Model(bounded, 4)
    with pytest.warns(bf.ReliabilityWarning, match="outside the support") as caught:
        result = bf.design_analysis(narrow, wide, truth=wide, num_datasets=40, seed=1)
    assert len(caught) == 1
    assert list(result.reliable) == list(result.datasets["y"] < 3)
    assert result.summary().flagged["no estimate"] == (~result.reliable).sum() > 0
    assert "have no estimate" in repr(result)


def with_factor():
    numpyro.factor("rows", dist.Normal(numpyro.sample("mean", dist.Normal())).log_prob(Y).sum())


def flat():
    mean = numpyro.sample("mean", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.sample("y", dist.Normal(mean), obs=Y)


def lagged(y=Y):
    slope = numpyro.sample("slope", dist.Normal())
    numpyro.sample("y", dist.Normal(slope * jnp.roll(y, 1)), obs=y)


def censored():
    fn = dist.RightCensoredDistribution(dist.Normal(numpyro.sample("mean", dist.Normal())), Y > 1)
    numpyro.sample("y", fn, obs=Y)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (bf.Model(with_factor), "the factor 'rows'"),
        (bf.Model(flat).allow_improper("mean"), "improper prior"),
        (bf.Model(lagged), "uses its response 'y'"),
        (bf.Model(censored), "censored"),
        (FULL.with_inputs(y=Y[::-1]), "another order"),
        (FULL.with_inputs(y=Y[1:]), "same sites and shapes"),
    ],
)
def test_what_cannot_be_simulated(model, message):
    with pytest.raises(bf.ModelError, match=message):
        bf.calibrate(model, NULL, num_datasets=5)


def test_a_truth_with_an_invalid_prior():
    with pytest.raises(bf.ModelError, match="scale=-1"):
        bf.design_analysis(FULL, NULL, truth=FULL.with_inputs(scale=-1), num_datasets=5)


STACK = [Y, Y - 1, -2 * Y]


def test_data_sets_alone_compile_once(compilations):
    bf.sensitivity(FULL, NULL, datasets=[{"y": Y + 5}, {"y": Y}], seed=1)
    compilations.clear()
    result = bf.sensitivity(FULL, NULL, datasets=[{"y": pd.Series(y)} for y in STACK], seed=1)
    assert not compilations
    agrees(result, exact_log_bf(STACK))
    assert list(result.to_frame().dataset) == [0, 1, 2]


@pytest.mark.parametrize("kind", [dict, pd.DataFrame])
def test_data_sets_crossed_with_priors(kind):
    scales = np.geomspace(0.2, 5, 20)
    result = bf.sensitivity(
        FULL, NULL, datasets=[{"y": y} for y in STACK], grid=kind({"scale": scales}), seed=1
    )
    agrees(result, np.array([exact_log_bf(STACK, scale) for scale in scales]).T)
    assert result.to_xarray().log_bf.dims == ("dataset", "scale" if kind is dict else "point")
    assert result.to_frame().loc[21, ["dataset", "scale"]].tolist() == [1, scales[1]]
    assert len(bf.plot.sensitivity(result).get_legend().get_texts()) == 3


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ([{"Y": Y}], "Did you mean 'y'"),
        ([{"y": Y}, {"y": Y, "scale": 1}], "Data set 1 has the keys"),
        ([{"y": Y}, {"y": Y * np.nan}], "number 1.*nan"),
        ([FRAME], "data set 0.*dictionary of inputs"),
    ],
)
def test_bad_data_sets(datasets, message):
    with pytest.raises(bf.ModelError, match=message):
        bf.sensitivity(FULL, datasets=datasets)
