"""Ordinal, censored, truncated and distributional models, against brms and SciPy."""

import math
import pickle
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import handlers
from scipy import special, stats

import jaxbf as bf
from jaxbf._formula.likelihood.families import FAMILIES
from tests.oracles import agrees

FOLDER = Path(__file__).parent / "brms"
DATA = pd.read_csv(FOLDER / "responses.csv")
B, WIDE = {"b": "normal(0, 1)"}, {"b": "normal(0, 50)"}
NARROW = {"Intercept": "normal(480, 40)", "sigma": "normal(120, 30)"}
CASES = {
    "cumulative": ("rating ~ so + x + (1 + so | subj)", "cumulative", B),
    "cumulative_probit": ("rating ~ so + (1 | subj) + (1 | item)", "cumulative('probit')", B),
    "exgaussian": ("rt ~ so + (1 | subj)", "exgaussian", WIDE | {"beta": "gamma(4, 0.05)"}),
    "gamma": ("cost ~ so + x + (1 | subj)", "Gamma(link = 'log')", B),
    "beta": ("share ~ so + (1 | subj)", "Beta()", B),
    "se": ("y | se(s) ~ so + (1 + so | subj) + (1 | item)", "gaussian", B),
    "se_sigma": ("y | se(s, sigma = TRUE) ~ so", "student", B),
    "right_censored": ("capped | cens(late) ~ so + (1 | subj)", "lognormal", B),
    "interval_censored": ("y | cens(kind, upper) ~ so", "student", B),
    "censored_counts": ("count | cens(side) ~ so", "poisson", B),
    "truncated": ("rt | trunc(lb = 250, ub = 900) ~ so", "gaussian", WIDE | NARROW),
    "truncated_counts": ("count | trunc(lb = 1) ~ so", "negbinomial", B),
    "sigma": (
        "bf(y ~ so + (1 | subj), sigma ~ so + s + (1 | item))",
        "gaussian",
        B | {"b_sigma": "normal(0, 1)"},
    ),
    "phi": (["share ~ so", "phi ~ so"], "beta", B | {"b_phi": "normal(0, 1)"}),
}
QUICK = "cumulative", "exgaussian", "se", "right_censored", "truncated_counts", "phi"


def build(case, data=DATA, **priors):
    text, family, own = CASES[case]
    return bf.formula(text, data, family=family, priors=own | priors)


def cases(quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in CASES]


@pytest.mark.parametrize("case", cases(QUICK))
def test_agrees_with_brms(case):
    row = pd.read_csv(FOLDER / "responses_reference.csv", index_col="case").loc[case]
    # brms does not renormalise the prior of its four thresholds for their order.
    expected = row.log_ml + math.lgamma(5) * case.startswith("cumulative")
    model = pickle.loads(pickle.dumps(build(case)))
    agrees(bf.marginal_likelihood(model, seed=1), expected, reference_error=0.015)


@pytest.mark.parametrize("case", CASES)
def test_default_priors_are_those_of_brms(case):
    row = pd.read_csv(FOLDER / "responses_reference.csv", index_col="case").fillna("").loc[case]
    texts = build(case).describe_priors().values()
    own = {text.partition(" (default)")[0] for text in texts if "(default)" in text}
    assert own - {"inv_gamma(0.4, 0.3)"} == set(
        filter(None, row.defaults.replace("_corr_cholesky", "").split("; "))
    )


def test_the_default_prior_of_the_delay():
    model = bf.formula("rt ~ 1", DATA, family="exgaussian")
    assert model.describe_priors()["beta"].startswith("gamma(1, 0.1) (default)")


SCIPY = {
    "gaussian": (lambda eta, sd: stats.norm(eta, sd), [0.7]),
    "lognormal": (lambda eta, sd: stats.lognorm(sd, scale=np.exp(eta)), [0.7]),
    "shifted_lognormal": (lambda eta, sd, ndt: stats.lognorm(sd, ndt, np.exp(eta)), [0.7, 0.1]),
    "student": (lambda eta, sd, nu: stats.t(nu, eta, sd), [0.7, 3.5]),
    "exgaussian": (lambda eta, sd, beta: stats.exponnorm(beta / sd, eta - beta, sd), [0.7, 0.4]),
    "gamma": (lambda eta, shape: stats.gamma(shape, scale=np.exp(eta) / shape), [2.5]),
    "beta": (lambda eta, phi: stats.beta(*special.expit([eta, -eta]) * phi), [6.0]),
    "poisson": (lambda eta: stats.poisson(np.exp(eta)), []),
    "negbinomial": (lambda eta, size: stats.nbinom(size, size / (size + np.exp(eta))), [2.5]),
}


def likelihood(model, point, **inputs):
    with jax.enable_x64(True):
        site = handlers.trace(handlers.substitute(model.fn, point)).get_trace(**inputs)["(y)"]
        return float(site["fn"].log_prob(site["value"]).sum())


TRUNCATED = [name for name in SCIPY if name != "beta"]


def test_a_censored_beta():
    model = bf.formula("y | cens(how) ~ 1", {"y": [0.2, 0.9], "how": [-1, 1]}, family="beta")
    fn = SCIPY["beta"][0](0.8, 6.0)
    found = likelihood(model, {"Intercept": 0.8, "phi": 6.0})
    assert found == pytest.approx(fn.logcdf(0.2) + fn.logsf(0.9))


def test_a_truncated_gamma_of_a_tiny_shape_is_log_uniform():
    model = bf.formula("y | trunc(1, 3) ~ 1", {"y": [2.0]}, family="gamma")
    for shape in (1e-7, 1e-18, 1e-100):
        found = likelihood(model, {"Intercept": 0.0, "shape": shape})
        assert found == pytest.approx(-np.log(2 * np.log(3)), abs=1e-4)


@pytest.mark.parametrize("family", TRUNCATED)
def test_censored_and_truncated_likelihoods(family):
    make_fn, extras = SCIPY[family]
    fn, is_count = make_fn(0.8, *extras), FAMILIES[family].is_count
    low, *y, upper, high = fn.ppf([0.02, 0.3, 0.5, 0.7, 0.4, 0.9, 0.995])
    frame = pd.DataFrame({"y": y, "how": ["Left", "none", " right", "interval"], "low": low})
    frame["end"] = [np.nan, np.nan, np.nan, upper]
    model = bf.formula(f"y | cens(how, end) + trunc(low, {high:.17g}) ~ 1", frame, family=family)
    below, exact = fn.cdf(low - is_count), fn.pmf(y[1]) if is_count else fn.pdf(y[1])
    parts = fn.cdf(y[0]) - below, exact, fn.sf(y[2]) - fn.sf(high), fn.cdf(upper) - fn.cdf(y[3])
    expected = np.sum(np.log(parts) - np.log(fn.cdf(high) - below))
    point = dict(zip(FAMILIES[family].extras, extras, strict=True), Intercept=0.8)
    assert likelihood(model, point) == pytest.approx(expected, rel=1e-7)
    # Simulated counts are reported as the first value that is censored.
    reported = model.fn.y + is_count * np.array([0, 0, 1, 1])
    if not is_count:
        reported[1] = fn.ppf(0.35)
        expected += fn.logpdf(reported[1]) - np.log(exact)
        assert likelihood(model.generative(), point, **{"(y)": reported}) == pytest.approx(expected)


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(x, marks=[pytest.mark.slow] * (x not in ("exgaussian", "poisson")))
        for x in TRUNCATED
    ],
)
def test_simulated_values_are_truncated_and_censored(family):
    make_fn, extras = SCIPY[family]
    fn, is_count = make_fn(0.8, *extras), FAMILIES[family].is_count
    low, middle, deadline = fn.ppf([0.3, 0.6, 0.85])
    frame = pd.DataFrame({"y": [middle, deadline], "late": [False, True]})
    model = bf.formula(f"y | trunc(lb={low:.17g}) + cens(late) ~ 1", frame, family=family)
    model = model.fix(Intercept=0.8, **dict(zip(FAMILIES[family].extras, extras, strict=True)))
    drawn = bf.simulate(model, num_draws=4000, seed=1)["y"]
    assert low <= drawn.min() and drawn[:, 0].max() == deadline + is_count
    for share, above in ((drawn > middle, middle), (drawn == deadline + is_count, deadline)):
        expected = fn.sf(above) / fn.sf(low - is_count)
        assert share.mean() == pytest.approx(expected, abs=4 * 0.5 / drawn.size**0.5)


@pytest.mark.parametrize("family", ["gaussian", "student", "exgaussian"])
def test_a_truncated_density_has_no_peak_from_rounding(family):
    """As sigma grows, it tends to the uniform density between the bounds."""
    model = bf.formula("y | trunc(1, 3) ~ 1", {"y": [1.5, 2]}, family=family)
    point = {"Intercept": -5.0, "nu": 4.0, "beta": 1.0}
    heights = [likelihood(model, point | {"sigma": sd}) for sd in (1e3, 1e7, 1e13, 1e20, 1e100)]
    assert heights[0] == pytest.approx(np.log(1 / 4), abs=1e-3)
    assert max(heights) < np.log(1 / 4) + 0.01


@pytest.mark.parametrize("family", ["poisson", "negbinomial"])
@pytest.mark.parametrize("bounds", ["lb = 1", "lb = 2", "ub = 3", "2, 3"])
def test_truncated_counts_have_no_probability_above_one(family, bounds):
    model = bf.formula(f"y | trunc({bounds}) ~ 1", {"y": [2]}, family=family)

    def height(eta, log_shape):
        point = {"Intercept": eta, "shape": jax.numpy.exp(log_shape)}
        site = handlers.trace(handlers.substitute(model.fn, point)).get_trace()["(y)"]
        return site["fn"].log_prob(site["value"])

    with jax.enable_x64(True):
        heights = jax.jit(jax.vmap(height))(*np.sinh(np.mgrid[-7:7:60j, -6:6:60j]).reshape(2, -1))
    assert -2 < np.nanmax(heights) < 1e-3


@given(st.floats(-40, 40), st.floats(-25, 8))
def test_the_exgaussian_at_any_delay(z, log_beta):
    with jax.enable_x64(True):
        found = (
            FAMILIES["exgaussian"].distribution(0.0, 1.0, beta := math.exp(log_beta)).log_prob(z)
        )
    shifted = z + beta - 1 / beta
    if shifted < 0:
        expected = np.log(special.erfcx(-shifted / 2**0.5) / (2 * beta)) - (z + beta) ** 2 / 2
    else:
        expected = stats.exponnorm.logpdf(z, beta, -beta)
    assert float(found) == pytest.approx(expected, abs=1e-7, rel=1e-9)


@given(st.floats(-30, 30), st.floats(-8, 8), st.floats(1e-9, 1 - 1e-9))
def test_the_beta_at_any_precision(eta, log_phi, y):
    with jax.enable_x64(True):
        found = FAMILIES["beta"].distribution(eta, math.exp(log_phi)).log_prob(y)
    expected = SCIPY["beta"][0](eta, math.exp(log_phi)).logpdf(y)
    assert float(found) == pytest.approx(expected, abs=1e-9, rel=1e-10)


@pytest.mark.parametrize(("link", "cdf"), [("logit", special.expit), ("probit", stats.norm.cdf)])
def test_ordinal_likelihood_and_labels(link, cdf):
    labels = pd.CategoricalDtype(["low", "fair", "mid", "good", "Top"], ordered=True)
    frame = DATA.assign(y=pd.Categorical.from_codes(DATA.rating - 1, dtype=labels))
    model = bf.formula("y ~ so", frame, family="cumulative", link=link, priors=B)
    cuts, eta = np.array([-np.inf, -1, -0.2, 0.3, 2, np.inf]), 0.7 * (DATA.so - DATA.so.mean())
    expected = np.log(cdf(cuts[DATA.rating] - eta) - cdf(cuts[DATA.rating - 1] - eta)).sum()
    for form in (model, model.generative()):
        assert likelihood(form, {"b_so": 0.7, "Intercept": cuts[1:-1]}) == pytest.approx(expected)
    assert "low < fair < mid < good < Top" in repr(model)


TIGHT = {"Intercept": "normal(0, 1)", "sd": "normal(0, 0.5)", "sigma": "lognormal(0, 0.3)"}
TIGHT |= {"shape": "gamma(20, 4)", "phi": "gamma(40, 2)", "beta": "gamma(9, 9)"}
TIGHT |= {"Intercept_sigma": "normal(0, 0.5)", "Intercept_phi": "normal(3.5, 0.2)"}
ON_SCALE = {
    "right_censored": {"Intercept": "normal(6, 0.3)"},
    "truncated": NARROW | {"b_so": "normal(0, 50)"},
    "phi": {"b_phi": "normal(0, 0.3)"},
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_calibration(case, monkeypatch):
    # With group effects on sigma, so many data sets would take many minutes.
    monkeypatch.setitem(CASES, "sigma", ("y ~ so + (1 | subj), sigma ~ so", *CASES["sigma"][1:]))
    known = {*build(case).fn.priors, "sd"}
    priors = {key: own for key, own in TIGHT.items() if key in known}
    priors |= {"b": "normal(0, 0.1)", "b_so": "normal(0, 0.7)"}
    model = build(case, **priors | ON_SCALE.get(case, {}))
    check = bf.calibrate(model, model.without("so"), num_datasets=100, seed=1)
    assert check.passed and check.reliable.all()


def test_a_deadline_holds_in_new_rows():
    model = build("right_censored", Intercept="normal(6.4, 0.1)")
    drawn = bf.simulate(model, data={"so": [0.5], "subj": ["new"]}, seed=1)["capped"]
    assert drawn.max() == 600
    assert np.mean(drawn == 600) == pytest.approx(0.5, abs=0.07)


def test_terms_of_other_parameters():
    model = build("sigma")
    assert list(model.free_terms()) == ["so", "sigma_so", "sigma_s"]
    assert set(model.without("sigma_so").fixed) == {"b_sigma_so"}
    assert {"Intercept_sigma", "sd_item__sigma_Intercept"} < model.describe_priors().keys()


def make(text, family="gaussian", data=DATA, **priors):
    return lambda: bf.formula(text, data, family=family, priors=B | priors)


@pytest.mark.parametrize(
    ("make_fn", "message"),
    [
        (make("I(rating - 1) ~ so", "cumulative"), "a whole number from 1"),
        (make("rt ~ so", "cumulative"), "from 2 to 30"),
        (make("kind ~ so", "cumulative"), "no stated order"),
        (make("rating ~ 0 + so", "cumulative"), "cannot be removed"),
        (make("rating ~ so", "cumulative", Intercept="uniform(-5, 5)"), "bounds on them"),
        (make("rating ~ so", "cumulative", **{"Intercept[1]": "normal(0, 1)"}), "one threshold"),
        (make("rating ~ so, disc ~ so", "cumulative"), "formula for 'disc' is not supported"),
        (make("rating ~ cs(so)", "cumulative"), r"cs\(\) is not supported"),
        (make("rating ~ so", "cumulative('cloglog')"), "cloglog.*not supported"),
        (make("late ~ so", "beta"), "between 0 and 1"),
        (make("y | weights(s) ~ so"), r"weights\(\) is not supported"),
        (make("share | trunc(0, 1) ~ 1", "beta"), "not supported for the beta"),
        (make("y | se(so) ~ 1"), "must be positive"),
        (make("y | se(s) + se(s) ~ 1"), "twice"),
        (make("y | se(s, sigma = 2) ~ 1"), "sigma = TRUE"),
        (make("cost | se(s) ~ 1", "gamma"), r"se\(\) is not supported for the gamma"),
        (make("y | se(s) ~ 1, sigma ~ 1"), "no sigma to predict"),
        (make("y | cens(rating) ~ 1"), "cannot read the censoring code in row"),
        (make("y | cens(kind) ~ 1"), "upper_end"),
        (make("upper | cens(kind, y) ~ 1"), "below its interval's upper end"),
        (make("y | trunc(lb = 0) ~ 1"), "within the bounds"),
        (make("y | trunc(9, -9) ~ 1"), "lb must be below ub"),
        (make("y | trunc(low = 0) ~ 1"), "takes the arguments lb, ub"),
        (make("y ~ so, sigma ~ so"), '"b_sigma_so": '),
        (make("bf(y ~ a, a ~ 1, nl = TRUE)"), "nl= is not supported"),
        (
            lambda: bf.bayes_factor(make("capped | cens(late) ~ so")(), make("capped ~ so")()),
            "do not censor the same",
        ),
    ],
)
def test_refusals(make_fn, message):
    with pytest.raises(bf.ModelError, match=message):
        make_fn()
