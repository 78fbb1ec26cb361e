"""`Model.restrict` with a condition, against closed forms and quadrature."""

import contextlib
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from numpyro import deterministic, plate, sample
from scipy import integrate, special, stats

import jaxbf as bf
from tests.oracles import agrees

Y, NORMAL, slow = np.array([0.3, 0.8]), stats.norm, pytest.mark.slow


def means(y):
    sample("y", dist.Normal(sample("mean", dist.Normal().expand([len(y)])), 0.5), obs=y)


def ordered_log_ml(y):
    """By integrating over one mean after another."""
    grid, below, total = np.linspace(-8, 8, 32001), 1.0, special.gammaln(len(y) + 1)
    for value in y:
        heights = below * NORMAL.pdf(grid) * NORMAL.pdf(value, grid, 0.5)
        below = integrate.cumulative_trapezoid(heights, grid, initial=0)
        total, below = total + np.log(below[-1]), below / below[-1]
    return total


def in_order(y):
    return bf.Model(means, y).restrict(" < ".join(f"mean[{at}]" for at in range(len(y))))


@pytest.mark.parametrize(
    ("count", "log_ml"),
    [pytest.param(*pair, marks=slow) for pair in [(4, -2.614), (6, -3.292), (7, -3.652)]]
    + [(8, -4.017)],
)
def test_ordered_means(count, log_ml):
    y = np.linspace(-1, 1, count)
    assert ordered_log_ml(y) == pytest.approx(log_ml, abs=6e-4)
    agrees(bf.marginal_likelihood(in_order(y), seed=1), ordered_log_ml(y))


@slow
def test_twelve_means_in_the_wrong_order():
    y = np.linspace(1, -1, 12)
    agrees(bf.marginal_likelihood(in_order(y), seed=1), ordered_log_ml(y))


def two():
    a, b = sample("a", dist.Normal()), sample("b", dist.Normal())
    deterministic("gap", b - a)
    deterministic("gain", jax.nn.sigmoid(b) - jax.nn.sigmoid(a))
    sample("y", dist.Normal(jnp.stack([a, b]), 0.5), obs=Y)


TWO, FREE = bf.Model(two), NORMAL.logpdf(Y, 0, 1.25**0.5).sum()
GAP, PRIOR_GAP, B = NORMAL(0.4, 0.4**0.5), NORMAL(0, 2**0.5), NORMAL(0.64, 0.2**0.5)


def outside(width):
    return FREE + np.logaddexp(B.logsf(width), B.logcdf(-width)) - np.log(2 * NORMAL.sf(width))


def on_a_grid(holds_fn):
    a = np.linspace(-9, 9, 2000)[:, None]
    prior = NORMAL.pdf(a) * NORMAL.pdf(b := a.T + 0.0031) * holds_fn(a, b)
    return np.log(np.sum(prior * NORMAL.pdf(Y[0], a, 0.5) * NORMAL.pdf(Y[1], b, 0.5)) / prior.sum())


def on_a_line():
    def height(a):
        return 2 * NORMAL.pdf(a, 0, 0.2**0.5) * NORMAL.pdf(Y, [a, 2 * a], 0.5).prod()

    return np.log(integrate.quad(height, 0, 9)[0])


AT_ZERO = FREE + GAP.logpdf(0) - PRIOR_GAP.logpdf(0)
QUICK = {
    "gap > 9.2": lambda: FREE + GAP.logsf(9.2) - PRIOR_GAP.logsf(9.2),
    "abs(b) > 6.5": lambda: outside(6.5),
    "2 * a = b & a > 0": on_a_line,
    "a * b > 21": lambda: on_a_grid(lambda a, b: a * b > 21),
}
OTHERS = {
    "a = b": lambda: AT_ZERO,
    "abs(gap) < 1e-10": lambda: AT_ZERO,
    "a^2 + b^2 < 1e-10": lambda: NORMAL.logpdf(Y, 0, 0.5).sum(),
    "exp(b) > 600": lambda: FREE + B.logsf(np.log(600)) - NORMAL.logsf(np.log(600)),
    "!(0 < a < b)": lambda: on_a_grid(lambda a, b: ~((a > 0) & (a < b))),
    "a > 1 | b < -1 | a + b > 1": lambda: on_a_grid(lambda a, b: (a > 1) | (b < -1) | (a + b > 1)),
    "gain > 0.98": lambda: on_a_grid(lambda a, b: special.expit(b) - special.expit(a) > 0.98),
}


@pytest.mark.parametrize("text", [*QUICK, *(pytest.param(own, marks=slow) for own in OTHERS)])
def test_regions(text):
    result = bf.marginal_likelihood(pickle.loads(pickle.dumps(TWO.restrict(text))), seed=1)
    agrees(result, (QUICK | OTHERS)[text](), reference_error=0.003)
    assert text in result.name
    assert f"given {text}" in result.methods_sentence()


def test_equalities_that_leave_no_parameter():
    result = bf.marginal_likelihood(TWO.restrict("a = b = 0.2"))
    assert result.log_ml == pytest.approx(NORMAL.logpdf(Y, 0.2, 0.5).sum())


@pytest.mark.parametrize("text", ["abs(b) > width", pytest.param("b^2 > width^2", marks=slow)])
def test_a_bound_is_swept(text):
    widths = np.linspace(0.05, 2, 12)
    agrees(bf.sensitivity(TWO.restrict(text), grid={"width": widths}, seed=1), outside(widths))


def test_a_statement_about_a_fixed_site_goes_with_its_prior():
    null = TWO.restrict("a > 0 & b > a").fix(a=0)
    expected = NORMAL.logpdf(Y, 0, [0.5, 1.25**0.5]).sum() + B.logsf(0) + np.log(2)
    agrees(bf.marginal_likelihood(null, seed=1), expected)
    assert null.fix(b=0).region is None


def test_an_input_of_either_sign():
    model = TWO.restrict("k * b > 1").with_inputs(k=-2)
    agrees(bf.marginal_likelihood(model, seed=1), FREE + B.logcdf(-0.5) - NORMAL.logcdf(-0.5))
    with pytest.raises(bf.ModelError, match=r"k=2.*another sign"):
        bf.sensitivity(model, grid={"k": [-2, 2]})


@slow
def test_draws_are_of_the_region():
    fit = bf.fit(TWO.restrict("abs(b) > 0.5 & a < 0"), seed=1)
    assert list(fit.summary().index) == ["a", "b", "gain", "gap"]
    assert np.all((np.abs(fit.draws["b"]) > 0.5) & (fit.draws["a"] < 0))
    share = B.cdf(-0.5) / (B.cdf(-0.5) + B.sf(0.5))
    assert np.mean(fit.draws["b"] < 0) == pytest.approx(share, abs=0.004)
    expected = outside(0.5) + NORMAL.logcdf(0, 0.24, 0.2**0.5) + np.log(2)
    agrees(bf.marginal_likelihood(fit, seed=1), expected)


@slow
def test_savage_dickey_of_a_contrast():
    result = bf.savage_dickey(bf.fit(TWO, seed=1), "b - a", at=0.5, seed=1)
    agrees(result, PRIOR_GAP.logpdf(0.5) - GAP.logpdf(0.5))


@slow
def test_simulated_data_follow_the_order():
    free = bf.Model(means, np.zeros(2))
    study = bf.design_analysis(ordered := in_order(np.zeros(2)), free, truth=ordered, seed=1)
    gaps = np.diff(study.datasets["y"]).ravel()
    assert gaps.mean() == pytest.approx(2 / np.pi**0.5, abs=4 * stats.sem(gaps))
    agrees(study, NORMAL.logsf(0, 0.8 * gaps, 0.4**0.5) + np.log(2), ceiling=0.05)


def shares():
    counts = np.array([30, 20, 5])
    sample("n", dist.Multinomial(55, sample("p", dist.Dirichlet(np.ones(3)))), obs=counts)


def boxed(width=2.0):
    sample("y", dist.Normal(sample("x", dist.Uniform(-width, width).expand([2])), 0.5), obs=Y)


SCORES, ERRORS = np.array([28, 8, -3, 7, -1, 1.0]), np.array([15, 10, 16, 11, 9, 11.0])


def schools():
    mean, tau = sample("mean", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    with plate("school", 6):
        sample("y", dist.Normal(sample("theta", dist.Normal(mean, tau)), ERRORS), obs=SCORES)


def schools_log_ml():
    rng, count = np.random.default_rng(0), 2_000_000
    spreads = np.abs(rng.standard_cauchy((count, 1)))
    theta = 5 * (rng.normal(size=(count, 1)) + spreads * rng.normal(size=(count, 6)))
    theta = theta[(theta[:, 0] > theta[:, 1]) & (theta[:, 1] > theta[:, 2])]
    return special.logsumexp(NORMAL.logpdf(SCORES, theta, ERRORS).sum(axis=1), b=1 / len(theta))


ROWS = np.random.default_rng(1).normal(size=(15, 3)) @ [[1, 0.5, 0.2], [0, 0.9, 0.3], [0, 0, 0.9]]


def correlated():
    root = sample("root", dist.LKJCholesky(3, 2.0))
    deterministic("R", root @ root.T)
    sample("x", dist.MultivariateNormal(jnp.zeros(3), scale_tril=root), obs=ROWS)


def correlated_log_ml():
    """Over the two other correlations, whose density is in proportion to the determinant."""
    a, b = (np.mgrid[:500, :500].reshape(2, -1) + 0.5) / 250 - 1
    matrices = np.eye(3) + np.einsum("kn,kij->nij", [a, b], [np.eye(3, k=-k) for k in (1, 2)])
    matrices[:, 2, 1] = 0
    matrices = (matrices + np.tril(matrices, -1).mT)[a**2 + b**2 < 1]
    sizes, squares = (
        np.linalg.det(matrices),
        np.sum(np.linalg.inv(matrices) * (ROWS.T @ ROWS), (1, 2)),
    )
    heights = -(15 * np.log(sizes) + squares + 45 * np.log(2 * np.pi)) / 2
    return special.logsumexp(heights, b=sizes / sizes.sum())


def boxed_log_ml():
    def height(x):
        return NORMAL.pdf(x, Y[1], 0.5) * np.ptp(NORMAL.cdf([x, -2], Y[0], 0.5))

    return np.log(integrate.quad(height, -2, 2)[0] / 8)


@pytest.mark.parametrize(
    ("fn", "text", "log_ml_fn"),
    [
        (shares, "p[0] < p[1]", lambda: np.log(2 * stats.beta.cdf(0.5, 31, 21) / (57 * 28))),
        pytest.param(boxed, "x[0] < x[-1]", boxed_log_ml, marks=slow),
        pytest.param(schools, "theta[0] > theta[1] > theta[2]", schools_log_ml, marks=slow),
        (correlated, "R[1, 2] = 0", correlated_log_ml),
    ],
)
def test_other_supports(fn, text, log_ml_fn):
    result = bf.marginal_likelihood(bf.Model(fn).restrict(text), seed=1)
    agrees(result, log_ml_fn(), reference_error=0.002)


def groups(y):
    effect, z = sample("effect", dist.Normal()), sample("z", dist.Normal().expand([len(y)]))
    sample("y", dist.Normal(effect + z * sample("sd", dist.LogNormal(0, 0.01)), 1), obs=y)


@slow
def test_a_large_model_is_integrated_piece_by_piece(tmp_path):
    y, widths = np.random.default_rng(0).normal(0.1, 2**0.5, 40), np.array([0.1, 0.3])
    model, posterior = bf.Model(groups, y), NORMAL(y.sum() / 42, (1 / 21) ** 0.5)
    options = {"grid": {"width": widths}, "checkpoint": tmp_path, "seed": 1}
    found = bf.sensitivity(model.restrict("abs(effect) > width"), model, **options)
    truth = np.log((posterior.sf(widths) + posterior.cdf(-widths)) / (2 * NORMAL.sf(widths)))
    agrees(found, truth, reference_error=0.001)
    np.testing.assert_array_equal(bf.load(tmp_path).log_bf, found.log_bf)


FRAME = pd.DataFrame(
    np.random.default_rng(0).normal(size=(60, 3)), columns=["y", "x", "my z"]
).assign(g=np.tile(list("abc"), 20), id=np.repeat(np.arange(10), 6))
MIXED = bf.formula("y ~ g * x + (x + `my z` | id)", FRAME, priors={"b": "normal(0, 1)"})


def test_an_order_of_cell_means():
    model = bf.formula("y ~ 0 + g", FRAME, priors={"b": "normal(0, 1)", "sigma": "exponential(1)"})
    model, averages = model.fix(sigma=20**0.5 / 2), FRAME.groupby("g").y.mean().to_numpy()
    expected = ordered_log_ml(averages) - NORMAL.logpdf(averages, 0, 1.25**0.5).sum()
    agrees(bf.bayes_factor(model.restrict("b_ga < b_gb < b_gc"), model, seed=1), expected)


@slow
def test_one_correlation_of_three():
    fit = bf.fit(MIXED, seed=1)
    result = bf.savage_dickey(fit, "cor_id__x__myz", seed=1)
    near = np.mean(np.abs(fit.draws["cor_id__x__myz"]) < 0.15)
    prior = np.ptp(stats.beta.cdf([0.425, 0.575], 1.5, 1.5))
    agrees(result, np.log(prior / near), reference_error=0.03)


@pytest.mark.parametrize(
    ("model", "text", "message"),
    [
        (TWO, "a < b & gap < 0", "No values of the parameters meet"),
        (TWO, "a = 1 & a = 2", "No values of the parameters meet"),
        (TWO, "a < a", "No values of the parameters meet"),
        (TWO, "a^2 < -1", "no values of the parameters were found"),
        (TWO, "a < limit", "'limit', which is not a site and has no value"),
        (TWO, "a < gian", "Did you mean 'gain'"),
        (TWO.fix(a=0), "a > 1", "already fixed"),
        (TWO, "c > 0", "names no free parameter"),
        (TWO, "a + b", "comparison is missing"),
        (TWO, "a < b; import os", "Cannot read"),
        (TWO, "__import__('os') < a", "function '__import__' is unknown"),
        (TWO, "a * b = 1", "not linear"),
        (TWO, "gain = 0.1", "cannot be solved"),
        (TWO, "a = 0 | b = 0", "one of several alternatives"),
        (TWO, "!(a = 0)", "negated"),
        (TWO, "a[0] > 0", "index does not fit"),
        (TWO, "y[0] > a", "is observed"),
        (TWO, ("a", 0), "must be a string"),
        (bf.Model(means, np.zeros(200)), "mean > 0", "over 128 comparisons"),
        (MIXED, "sd_id__x < 0", "No values of the parameters meet"),
        (MIXED, "b_gb < b_gd", "'b_gd', which is no parameter"),
        (MIXED, "x > 0", "Did you mean|'b_x'"),
        (MIXED, "r_id[0, 0] > 0", "integrated out"),
    ],
)
def test_refusals(model, text, message):
    with pytest.raises(bf.ModelError, match=message):
        bf.marginal_likelihood(model.restrict(text))


def test_a_cell_with_an_empty_region_is_refused():
    with pytest.raises(bf.ModelError, match=r"width=0\b.*no values of the parameters meet"):
        bf.sensitivity(TWO.restrict("abs(a) < width"), grid={"width": [1, 0]})


def test_names_of_a_formula():
    model = MIXED.restrict("b_gb:x < `b_gc:x` & b_Intercept > 0", sd_id__x=(0, 1))
    assert model.describe_priors()["b_gb:x"].endswith("given b_gb:x < `b_gc:x` & b_Intercept > 0")
    assert not model.region.has_walls
    with pytest.raises(bf.ModelError, match="computed from these same data"):
        bf.bayes_factor(model, MIXED)


TOKENS = "a b gap w 0 1.5 1e999 + - * / ^ < > = <= != & | ! ( ) [ ] , abs( exp( ` ' é".split()  # noqa: SIM905
SCALARS = st.recursive(
    st.sampled_from(["a", "b", "gap", "1", "0.3", "2.3"]),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("+-*/"), inner)
        | st.builds("abs({})".format, inner)
    ),
    max_leaves=3,
)
STATEMENTS = st.recursive(
    st.builds("({} {} {})".format, SCALARS, st.sampled_from("<>"), SCALARS),
    lambda inner: (
        st.builds("({} {} {})".format, inner, st.sampled_from("&|"), inner)
        | st.builds("(~{})".format, inner)
    ),
    max_leaves=3,
)


@settings(max_examples=150)
@given(st.lists(st.sampled_from(TOKENS), max_size=9).map(" ".join) | st.text(max_size=12))
def test_any_text_gives_a_model_or_an_error(text):
    with contextlib.suppress(bf.ModelError):
        assert TWO.restrict(text).region.cases


@slow
@settings(max_examples=15, phases=[Phase.generate])
@given(STATEMENTS)
@example("(~((b < 2.3) & (a < abs(a))))")
@example("(((b * a) / abs(b)) > (a - 0.3))")
def test_any_condition_has_the_mass_that_counting_gives(text):
    # Sums of so few digits are exact, so that ties stay ties.
    a, b = np.random.default_rng(0).normal(size=(2, 200_000)).astype(np.float32).astype(float)
    # Comparisons of constants must be NumPy's too, for ~ to negate them.
    source = re.sub(r"[\d.]+", r"number(\g<0>)", text)
    with np.errstate(all="ignore"):
        holds = eval(source, {"a": a, "b": b, "gap": b - a, "number": np.float64})
    share = np.mean(holds)
    try:
        result = bf.marginal_likelihood(TWO.restrict(text), seed=1)
    except bf.ModelError:
        assert share in (0, 1)
    else:
        mass = np.exp(result.diagnostics["log_prior_mass"])
        assert mass == pytest.approx(share, abs=0.005 + 4 * mass * result.mcse)
