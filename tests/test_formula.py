"""Formula models against published values, brms, and their own plain density."""

from pathlib import Path

import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
from scipy import stats

import jaxbf as bf
from benchmarks import models
from tests.oracles import agrees

FOLDER = Path(__file__).parent / "brms"
DATA = pd.read_csv(FOLDER / "data.csv")
B = {"b": "normal(0, 1)"}
# The same models as in brms/make_reference.R.
BRMS_CASES = {
    "gaussian": ("y ~ f + x + (1 + so | subj) + (1 | item)", {"priors": B}),
    "lognormal": (
        "rt ~ so + (1 + so || subj) + (1 | item)",
        {
            "priors": B
            | {
                "sigma": "normal(0.3, 0.2)",
                "sd": "normal(0, 0.5)",
                "sd_subj": "exponential(4)",
                "sd_subj__so": "normal(0.1, 0.1)",
            }
        },
    ),
    "shifted_lognormal": ("rt ~ so + (1 | subj)", {"priors": B}),
    "student": ("y ~ x + (1 | school/class)", {"priors": B}),
    "bernoulli": ("ok ~ so * f + (1 | subj)", {"priors": B | {"b_so": "cauchy(0, 0.5)"}}),
    "binomial": ("k | trials(n) ~ scale(x) + so + (1 | item)", {"priors": B, "link": "probit"}),
    "poisson": ("count ~ log(x) + offset(log(n)) + (1 | subj)", {"priors": B}),
    "negbinomial": ("count ~ f + (1 | subj)", {"priors": B, "contrasts": {"f": "sum"}}),
    "uncentred": (
        "y ~ 0 + Intercept + x + (1 + f | subj)",
        {"family": "gaussian", "priors": {"b": "normal(0, 10, lb=0)", "cor": "lkj(2)"}},
    ),
}


@pytest.mark.parametrize("case", BRMS_CASES)
def test_agrees_with_brms(case):
    text, options = BRMS_CASES[case]
    result = bf.marginal_likelihood(bf.formula(text, DATA, **{"family": case} | options), seed=1)
    # The reference is a Monte Carlo estimate too, from 16,000 draws, and is allowed 0.015.
    agrees(
        result,
        pd.read_csv(FOLDER / "reference.csv", index_col="case").log_ml[case],
        reference_error=0.015,
    )


def test_reading_times(public_data):
    known = models.READING_LOG_BF
    curve = bf.sensitivity(
        *models.reading_formula(public_data("gg05_rc")), grid={"effect_sd": list(known)}, seed=1
    )
    agrees(curve, list(known.values()), reference_error=0.002)
    assert np.abs(curve.log_ml - curve.log_bf - models.READING_NULL).max() < 4 * 0.01


@pytest.mark.slow
def test_n400(public_data):
    result = bf.bayes_factor(*models.n400_formula(public_data("n400")), seed=1)
    agrees(result, models.N400_LOG_BF[5], reference_error=0.01)
    null = result.diagnostics["denominator"]
    assert abs(null["log_ml"] - models.N400_NULL) < 4 * np.hypot(null["mcse"], 0.005)


def test_turtles(public_data):
    priors = dict.fromkeys(["b_Intercept", "b_x"], "normal(0, sqrt(10))")
    model = bf.formula(
        "y ~ 0 + Intercept + x",
        public_data("turtles"),
        family="bernoulli(link = 'probit')",
        priors=priors,
    )
    agrees(bf.marginal_likelihood(model, seed=1), models.TURTLES_LOG_ML[0], reference_error=0.002)


def test_two_proportions_and_a_shorter_formula_as_the_null():
    data = {
        "x": np.repeat([-0.5, 0.5], 50),
        "y": np.concatenate([np.arange(50) < 49, np.arange(50) < 35]),
    }
    options = {
        "family": "bernoulli",
        "priors": {"Intercept": "normal(m, 0.1)", "b": numpyro.distributions.Normal(0, 0.5)},
        "inputs": {"m": 0},
    }
    full, null = (bf.formula(text, data, **options) for text in ("y ~ x", "y ~ 1"))
    agrees(
        bf.sensitivity(full, null, grid={"m": [0, 2]}, seed=1),
        [-62.82517 + 64.79752, -41.28256 + 44.66885],
    )


VALUES = {
    "Intercept": 21.0,
    "b_x": 0.2,
    "sigma": 1.7,
    "sd_subj__Intercept": 2.0,
    "sd_subj__so": 0.7,
    "cor_subj__Intercept__so": 0.4,
    "sd_item__Intercept": 1.1,
    "sd_school__x": 0.05,
}
TEXT = "y ~ x + offset(so) + (so | subj) + (1 | item) + (0 + x | school)"


def dense_moments():
    """The response's mean, and for each grouping its design and its effects' covariance."""
    subj, item, school = (
        pd.get_dummies(DATA[name]).to_numpy(float) for name in ("subj", "item", "school")
    )
    slopes = np.stack([subj, subj * DATA.so.to_numpy()[:, None]], axis=-1).reshape(len(DATA), -1)
    return (21 + 0.2 * (DATA.x - DATA.x.mean()) + DATA.so).to_numpy(), {
        "subj": (slopes, np.kron(np.eye(14), [[4, 0.56], [0.56, 0.49]])),
        "item": (item, 1.21 * np.eye(9)),
        "school": (school * DATA.x.to_numpy()[:, None], 0.0025 * np.eye(5)),
    }


@pytest.mark.parametrize("integrated", ["all", "largest", "none"])
def test_each_path_against_the_dense_normal_density(monkeypatch, integrated):
    if integrated == "largest":
        monkeypatch.setattr("jaxbf._formula.likelihood.collapsed.MAX_SCHUR_WORK", 0)
    if integrated == "none":
        monkeypatch.setattr("jaxbf._formula.mixed.cross_products", lambda *_: None)
    model = bf.formula(TEXT, DATA, priors=B)
    assert repr(model).count("integrated out") == {"all": 3, "largest": 1, "none": 0}[integrated]
    mean, groups = dense_moments()
    covariance = 1.7**2 * np.eye(len(DATA)) + sum(z @ g @ z.T for z, g in groups.values())
    result = bf.marginal_likelihood(model.fix(**VALUES), seed=1)
    agrees(
        result,
        stats.multivariate_normal(mean, covariance).logpdf(DATA.y),
        ceiling=0.005,
        reference_error=1e-8,
    )


def test_integrated_effects_are_drawn_from_their_posterior():
    model = bf.formula(TEXT, DATA, priors=B | {"b_x": "normal(0.2, 0.000001)"})
    fit = bf.fit(
        model.fix(**{name: value for name, value in VALUES.items() if name != "b_x"}), seed=1
    )
    mean, groups = dense_moments()
    precision = np.linalg.inv(
        1.7**2 * np.eye(len(DATA)) + sum(z @ g @ z.T for z, g in groups.values())
    )
    assert fit.draws["r_subj"].shape[2:] == (len(model.levels["subj"]), 2)
    for name, (z, g) in groups.items():
        draws, gain = fit.draws[f"r_{name}"].reshape(8000, -1), g @ z.T @ precision
        sd = np.sqrt(np.diag(g - gain @ z @ g))
        assert np.abs((draws.mean(axis=0) - gain @ (DATA.y - mean)) / sd).max() < 0.08
        np.testing.assert_allclose(draws.std(axis=0), sd, rtol=0.06)
    assert jax.tree.all(jax.tree.map(lambda x: np.isfinite(x).all(), dict(fit.draws)))


def test_orthonormal_contrasts_do_not_depend_on_the_order_of_levels():
    def log_ml(data):
        model = bf.formula("y ~ C(f, orthonormal)", data, priors=B).fix(sigma=3, Intercept=20)
        return bf.marginal_likelihood(model, seed=1).log_ml

    assert log_ml(DATA.replace({"f": {"a": "z"}})) == pytest.approx(log_ml(DATA), abs=1e-3)
