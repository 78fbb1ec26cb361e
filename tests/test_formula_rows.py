"""Merged rows, their layout and quadrature, against the plain density and SciPy."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpyro.infer.util import log_density
from scipy import special, stats

import jaxbf as bf
from benchmarks import exact_mixed
from tests.oracles import agrees

FAMILIES = "bernoulli", "binomial", "poisson", "negbinomial", "student", "shifted_lognormal"
BARS = "", "+ (x | a)", "+ (x | a) + (1 | b)", "+ (1 | a) + (x || b) + (1 | c)"
B = {"b": "normal(0, 1)"}


@settings(max_examples=12)
@given(
    st.sampled_from(FAMILIES), st.sampled_from(BARS), st.sampled_from([9, 200]), st.integers(0, 99)
)
def test_the_layout_has_the_plain_density(family, bars, size, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({name: rng.permutation(np.arange(size) % 3) for name in "abcx"})
    frame["a"] = np.where(rng.random(size) < seed % 2 * 0.7, 0, rng.permutation(size) % 7)
    frame["n"], counts = 5, rng.integers(2 if family == "bernoulli" else 6, size=size)
    frame["y"] = counts + rng.random(size) + 1 if family in FAMILIES[4:] else counts
    response = "y | trials(n)" if family == "binomial" else "y"
    model = bf.formula(f"{response} ~ x + offset(c) {bars}", frame, family=family, priors=B)
    point = {name: rng.uniform(0.1, 0.9) for name in model.fn.priors} | {"nu": 3.0}
    for grouping in model.fn.groupings:
        shape = len(grouping.factor.levels), len(grouping.columns)
        point[f"z_{grouping.name}"] = rng.standard_normal(shape)

    def height(fn, intercept, **inputs):
        return log_density(fn, (), inputs, point | {"Intercept": intercept})[0]

    with jax.enable_x64(True):
        own, plain = (
            jax.jit(jax.value_and_grad(lambda x, m=m: height(m.fn, x)))(0.3)
            for m in (model, model.generative())
        )
        traced = jax.jit(lambda y: height(model.fn, 0.3, **{"(y)": y}))(model.fn.y)
    np.testing.assert_allclose([*own, traced], [*plain, plain[0]], rtol=1e-11)


def test_rows_and_their_counts_differ_by_the_binomial_coefficients():
    rng = np.random.default_rng(0)
    counts = pd.DataFrame({"g": np.arange(400) // 2, "x": np.arange(400) % 2, "n": 4})
    counts["k"] = rng.binomial(4, special.expit(rng.normal(size=200)[counts.g]))
    rows = counts.loc[counts.index.repeat(4)]
    rows = rows.assign(y=1 * (rows.groupby(level=0).cumcount() < rows.k)).sample(
        frac=1, random_state=0
    )
    by_row = bf.formula("y ~ x + (1 | g)", rows, family="bernoulli", priors=B)
    assert by_row.fn.layout.counts.shape == (2, 200)
    assert len(by_row.integrated(0).fn.levels.numbers) <= 28
    merged = bf.formula("k | trials(n) ~ x + (1 | g)", counts, family="binomial", priors=B)
    first, second = (bf.marginal_likelihood(m, seed=1) for m in (by_row, merged))
    ways = np.log(special.comb(4, counts.k)).sum()
    agrees(first, second.log_ml - ways, reference_error=second.mcse)
    with pytest.raises(bf.ModelError, match="different data"):
        bf.bayes_factor(first, second)


def test_quadrature_of_two_terms():
    y, x = exact_mixed.responses("poisson")[:4], exact_mixed.X
    frame = pd.DataFrame({"y": y.ravel(), "x": np.tile(x, 4), "g": np.repeat(range(4), len(x))})
    frame = pd.concat(frame.assign(g=frame.g + 4 * copy) for copy in range(50))
    model = bf.formula("y ~ x + (x | g)", frame, family="poisson", priors=B)
    model = model.fix(Intercept=0.3, sd_g__Intercept=0.8, sd_g__x=0.5, cor_g__Intercept__x=0.6)
    z, step = np.linspace(-7, 7, 81, retstep=True)
    first, second = (own.ravel() for own in np.meshgrid(z, z))
    slopes = np.linspace(-0.6, 1.2, 61)
    eta = 0.3 + 0.8 * first + x[:, None] * (slopes[:, None, None] + 0.3 * first + 0.4 * second)
    rows = stats.poisson.logpmf(y[:, None, :, None], np.exp(eta)).sum(axis=2)
    weights = stats.norm.pdf(first) * stats.norm.pdf(second) * step**2
    heights = 50 * special.logsumexp(rows, axis=-1, b=weights).sum(axis=0)
    result = bf.marginal_likelihood(model, seed=1)
    assert result.method == "importance sampling"
    agrees(result, special.logsumexp(heights, b=stats.norm.pdf(slopes) * 0.03), ceiling=0.002)


@pytest.mark.slow
@pytest.mark.parametrize("sd", [5, 30])
def test_a_rule_that_is_too_coarse_is_not_used(sd):
    """With so wide a spread, a group that always succeeds has a step for its likelihood."""
    successes = np.repeat([0, 6, 3], [14, 14, 2])
    frame = pd.DataFrame({"k": successes, "n": 6, "g": range(30)})
    model = bf.formula(
        "k | trials(n) ~ (1 | g)", frame, family="binomial", priors={"Intercept": "normal(0, 1)"}
    )
    eta, means = np.linspace(-300, 300, 12_001), np.linspace(-6, 6, 121)
    by_group = stats.binom.pmf(successes[:, None], 6, special.expit(eta))
    heights = np.log(by_group @ stats.norm.pdf(eta[:, None], means, sd) * 0.05).sum(axis=0)
    truth = special.logsumexp(heights, b=stats.norm.pdf(means) * 0.1)
    agrees(bf.marginal_likelihood(model.fix(sd_g__Intercept=sd), seed=1), truth)
