"""`simulate` and its figure, against moments in closed form."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import factor, plate, sample
from scipy import special, stats

import jaxbf as bf

_rng = np.random.default_rng(0)
FRAME = pd.DataFrame({"subj": np.repeat(list("abcdef"), 8), "x": _rng.normal(5, 2, 48)})
FRAME["f"] = np.tile(["u", "v"], 24)
FRAME["my y"] = np.repeat(_rng.normal(0, 2, 6), 8) + 0.3 * FRAME.x + _rng.normal(size=48)
PRIORS = {"Intercept": "normal(1, 2)", "b": "normal(0, 0.5)"}
TEXT = "`my y` ~ scale(x) + f + (1 | subj)"
MODEL = bf.formula(TEXT, FRAME, priors=PRIORS).fix(sigma=1, sd_subj__Intercept=2)
NEW = pd.DataFrame({"subj": ["B", "new", "new", "other"], "x": [9.0, 9, 1, 5], "f": "v"})


def covariance(rows):
    """Of the responses of some rows, under the prior."""
    x, f = (rows.x - FRAME.x.mean()) / FRAME.x.std(), (rows.f == "v") - 0.5
    subj = rows.subj.str.lower().to_numpy()
    fixed = 4 + 0.25 * (np.outer(x, x) + np.outer(f, f))
    return fixed + 4 * (subj[:, None] == subj) + np.eye(len(rows))


def has_moments(drawn, mean, covariance, num_effective=None):
    count, spreads = num_effective or len(drawn), np.sqrt(np.diag(covariance))
    assert np.abs((drawn.mean(axis=0) - mean) / spreads).max() < 4 / count**0.5
    gaps = (np.cov(drawn.T) - covariance) / np.outer(spreads, spreads)
    assert np.abs(gaps).max() < 4.5 * (2 / count) ** 0.5


@pytest.fixture(scope="module")
def fit():
    return bf.fit(MODEL, seed=1)


def test_the_prior_predictive():
    found = bf.simulate(MODEL, num_draws=20_000, seed=1)
    assert list(found) == ["my y"]
    has_moments(found["my y"], 1, covariance(FRAME))
    again = bf.simulate(MODEL, data=NEW, num_draws=20_000, seed=1)
    has_moments(again["my y"], 1, covariance(NEW))
    assert not again.observed and found.seed == 1


def test_seen_and_new_levels_in_the_posterior_predictive(fit):
    joint = covariance(pd.concat([FRAME, NEW]))
    gain = np.linalg.solve(joint[:48, :48], joint[:48, 48:]).T
    drawn = bf.simulate(fit, data=NEW, num_draws=8000, seed=1)["my y"]
    mean = 1 + gain @ (FRAME["my y"] - 1)
    has_moments(drawn, mean, joint[48:, 48:] - gain @ joint[:48, 48:], 4000)


def test_new_rows_keep_the_fitted_polynomials():
    model = bf.formula("`my y` ~ poly(x, 2) + center(log(x))", FRAME, priors=PRIORS)
    np.testing.assert_allclose(model.for_rows(FRAME[7:9]).fn.fixed, model.fn.fixed[7:9], atol=1e-12)


def test_predictive_draws_go_to_arviz(fit):
    pytest.importorskip("arviz")
    both = bf.simulate(fit, num_draws=10, seed=1), bf.simulate(MODEL, num_draws=5, seed=1)
    found = fit.to_arviz(*both)
    np.testing.assert_array_equal(found.posterior_predictive["my y"][0], both[0]["my y"])
    np.testing.assert_array_equal(found.observed_data["my y"], FRAME["my y"])
    assert found.prior_predictive["my y"].shape == (1, 5, 48)


def test_a_pilot_plans_a_larger_study(fit):
    rows = pd.concat([FRAME, FRAME.assign(subj=FRAME.subj + "2")], ignore_index=True)
    planned = bf.formula(TEXT, rows, priors=PRIORS).fix(sigma=1, sd_subj__Intercept=2)
    plan = bf.design_analysis(planned, planned.without("f"), truth=fit, num_datasets=60, seed=1)
    (drawn,) = plan.datasets.values()
    # The first subject has been seen, and the last is new.
    assert drawn[:, :8].mean(axis=1).std() < 0.7 < 1.6 < drawn[:, -8:].mean(axis=1).std()


def groups(group, y, num_groups=3):
    mean = sample("mean", dist.Normal(0, 1))
    with plate("groups", num_groups):
        effects = sample("effects", dist.Normal(0, 2))
    sample("y", dist.Normal(mean + effects[group], 1), obs=y)


@pytest.mark.parametrize("extra", [{}, {"y": None}])
def test_new_levels_of_a_numpyro_model(extra):
    group, y = np.array([0, 0, 1, 1, 2, 2, 1, 3, 3]), np.array([3, 2.5, -2, -1, 0, 1])
    fit = bf.fit(bf.Model(groups, group[:6], y), seed=1)
    data = {"group": group[6:], "num_groups": 4} | extra
    joint = 1 + 4 * (group[:, None] == group) + np.eye(9)
    gain = np.linalg.solve(joint[:6, :6], joint[:6, 6:]).T
    drawn = bf.simulate(fit, data=data, num_draws=8000, seed=1)["y"]
    has_moments(drawn, gain @ y, joint[6:, 6:] - gain @ joint[:6, 6:], 3000)


@pytest.mark.slow
def test_restrictions_are_honoured():
    rows = pd.DataFrame({"f": list("uv"), "y": [0.0, 1]})
    model = bf.formula("y ~ 0 + f", rows, priors={"b": "normal(0, 1)"}).fix(sigma=0.1)
    ordered = bf.simulate(model.restrict("b_fu < b_fv"), num_draws=8000, seed=1)["y"]
    shared = np.full((2, 2), 1 / np.pi) + np.eye(2) * (1.01 - 2 / np.pi)
    has_moments(ordered, np.array([-1, 1]) / np.pi**0.5, shared, 2000)
    positive = bf.simulate(model.restrict(b_fu=(0, None)), num_draws=8000, seed=1)["y"]
    has_moments(positive, [(2 / np.pi) ** 0.5, 0], np.diag([1.01 - 2 / np.pi, 1.01]))


@pytest.mark.parametrize(
    ("family", "point", "fn"),
    [
        ("exgaussian", {"sigma": 0.5, "beta": 2}, stats.exponnorm(4, -1, 0.5)),
        ("gamma", {"shape": 3}, stats.gamma(3, scale=np.e / 3)),
        ("beta", {"phi": 5}, stats.beta(*5 * special.expit([1, -1]))),
    ],
)
def test_continuous_families(family, point, fn):
    model = bf.formula("y ~ 1", {"y": [0.2, 0.4]}, family=family).fix(Intercept=1, **point)
    assert stats.kstest(bf.simulate(model, seed=1)["y"].ravel(), fn.cdf).pvalue > 1e-3


def test_ratings_and_their_figure():
    labels = pd.Categorical(["no", "$so-so$", "yes"] * 20, ["no", "$so-so$", "yes"], ordered=True)
    model = bf.formula("y ~ 1", {"y": labels}, family="cumulative").fix(Intercept=[-1, 0.5])
    found = bf.simulate(model, seed=1)
    shares = np.diff(special.expit([-np.inf, -1, 0.5, np.inf]))
    assert stats.chisquare(np.bincount(found["y"].ravel())[1:], 60_000 * shares).pvalue > 1e-3
    ax = bf.plot.predictive(found)
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], 1 / 3)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), shares, atol=1 / 60)
    assert [text.get_text() for text in ax.get_xticklabels()] == ["no", r"\$so-so\$", "yes"]


def test_figures_of_a_continuous_response(fit):
    found = bf.simulate(fit, seed=1)
    across, height = bf.plot.predictive(found).lines[-1].get_data()
    assert np.trapezoid(height, across) == pytest.approx(1, abs=0.05)
    assert np.average(across, weights=height) == pytest.approx(FRAME["my y"].mean(), abs=0.1)
    ax = bf.plot.predictive(found, statistic=np.std)
    assert ax.lines[0].get_xdata()[0] == np.std(FRAME["my y"].to_numpy())
    assert (sum(bar.get_height() for bar in ax.patches), ax.get_xlabel()) == (1000, "std of my y")
    with pytest.raises(ValueError, match="one number"):
        bf.plot.predictive(found, statistic=np.sort)


def with_factor():
    factor("penalty", -(sample("x", dist.Normal()) ** 2))


def scaled(scale):
    sample("y", dist.Normal(sample("x", dist.Normal(0, scale)), 1), obs=0.0)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (MODEL, {"data": NEW.assign(f="w")}, "new level 'w'"),
        (MODEL, {"data": NEW.drop(columns="x")}, "no column 'x'"),
        (MODEL, {"data": NEW.assign(x=[1, 2, None, 3])}, "missing values"),
        (MODEL, {"data": NEW.assign(x="high")}, "must hold numbers"),
        (MODEL, {"num_draws": 0}, "num_draws=0"),
        (MODEL, {"num_draws": 10**6, "data": pd.concat([NEW] * 100)}, "the limit is"),
        (bf.formula("x ~ f", FRAME, priors="jzs"), {}, "improper prior"),
        (bf.formula("x ~ f", FRAME, priors={"b": "normal(0, s)"}, inputs={"s": -1}), {}, "scale"),
        (bf.Model(with_factor), {}, "factor 'penalty'"),
        (bf.Model(scaled, -1), {}, "must be positive"),
        (bf.Model(scaled, 1), {"data": {"scale": -1}}, "must be positive"),
        (bf.Model(scaled, 1), {"data": {"scael": 2}}, "Did you mean 'scale'"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(ValueError, match=message):
        bf.simulate(model, **options)
