"""The families' densities at extreme parameters, pickling, and responses with no noise."""

import decimal
import math
import pickle

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.infer.util import log_density
from scipy import special, stats

import jaxbf as bf
from jaxbf._formula.likelihood.families import FAMILIES
from tests.oracles import agrees
from tests.test_formula import BRMS_CASES, DATA, B

SHAPES = 10.0 ** np.array([-8, -2, 0, 2, 2.999, 3, 5, 10, 16, 29, 31, 160, 300])


def in_log_of_last(family, y, *others):
    """The log density at each of `SHAPES`, and its slope in their logarithms."""

    def log_prob(log_last):
        return FAMILIES[family].distribution(*others, jax.numpy.exp(log_last)).log_prob(y)

    with jax.enable_x64(True):
        return np.array(jax.vmap(jax.value_and_grad(log_prob))(np.log(SHAPES)))


@pytest.mark.parametrize("y", [0, 1, 7, 400])
def test_negative_binomial_at_any_shape(y):
    def exact(shape):
        a, mean = decimal.Decimal(shape), decimal.Decimal(5)
        ratio = math.prod((a + k) / (a + mean) * mean / (k + 1) for k in range(y))
        log_zero = -a * (1 + mean / a).ln()
        slope = sum(a / (a + k) for k in range(y)) + log_zero + a * (mean - y) / (a + mean)
        return float(decimal.Decimal(ratio).ln() + log_zero), float(slope)

    with decimal.localcontext(prec=350):
        expected = np.transpose([exact(shape) for shape in SHAPES])
    found = in_log_of_last("negbinomial", float(y), math.log(5))
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-10)


def test_student_at_any_nu():
    values, slopes = in_log_of_last("student", 4.0, 1.0, 2.0)
    np.testing.assert_allclose(values, stats.t(SHAPES, 1, 2).logpdf(4), rtol=0, atol=1e-10)
    up, down = (stats.t(SHAPES * math.exp(step), 1, 2).logpdf(4) for step in (1e-4, -1e-4))
    np.testing.assert_allclose(slopes, (up - down) / 2e-4, rtol=0, atol=1e-7)


@pytest.mark.parametrize("shape", [2.0, 1e12, 1e300])
def test_negative_binomial_draws(shape):
    with jax.enable_x64(True):
        fn = FAMILIES["negbinomial"].distribution(math.log(5), shape)
        draws = np.array(fn.sample(jax.random.key(1), (20_000,)))
    assert [draws.mean(), draws.var()] == pytest.approx([5, 5 + 25 / shape], rel=0.06)


def test_negative_binomial_of_poisson_data_against_quadrature():
    y = np.random.default_rng(1).poisson(4, 200)
    eta, log_shape = np.linspace(0.9, 1.9, 201)[:, None], np.linspace(-2, 70, 721)
    mean, shape = np.exp(eta), np.exp(log_shape)
    rising = sum(np.sum(y > k) * np.log1p(k / shape) for k in range(y.max()))
    height = (
        rising
        + y.sum() * eta
        - (len(y) * shape + y.sum()) * np.log1p(mean / shape)
        - special.gammaln(y + 1).sum()
        + stats.t(3, round(np.log(np.median(y)), 1), 2.5).logpdf(eta)
        + stats.invgamma(0.4, scale=0.3).logpdf(shape)
        + log_shape
    )
    result = bf.marginal_likelihood(bf.formula("y ~ 1", {"y": y}, family="negbinomial"), seed=1)
    agrees(result, special.logsumexp(height) + np.log(0.005 * 0.1), reference_error=1e-6)


def wide_prior(s):
    return dist.Normal(0, 10 * s)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name in BRMS_CASES])
def test_a_pickled_model_is_the_same_model(family):
    response = BRMS_CASES[family][0].partition("~")[0]
    priors = {
        "b": "normal(0, sqrt(s), lb=-9)",
        "b_so": dist.Cauchy(0.0, 1.0),
        "Intercept": wide_prior,
    }
    text = f"{response} ~ f + so + (so | subj)"
    model = bf.formula(text, DATA, family=family, priors=priors, inputs={"s": 1})
    model = model.fix(b_fb=0).restrict(b_so=(0, None)).with_inputs(s=2).named("mine")
    copy = pickle.loads(pickle.dumps(model))
    assert (repr(copy), copy.describe_priors()) == (repr(model), model.describe_priors())
    point = dict.fromkeys(model.fn.priors, 0.5) | {"nu": 3.0, "z_subj": np.ones((14, 2))}

    def height(model):
        with jax.enable_x64(True):
            return float(log_density(model.generative().fn, (), dict(model.inputs), point)[0])

    assert height(copy) == height(model) > -np.inf
    other = DATA.assign(so=-DATA.so)
    assert height(copy.with_dataset(other)) == height(model.with_dataset(other)) != height(model)


BY_GROUP = np.sin(DATA.subj) + np.cos(DATA["item"]) + DATA.x * np.cos(DATA.subj)
EXACT = DATA.assign(
    five=5.0,
    zero=0.0,
    copy=DATA.y,
    log_rt=np.log(DATA.rt),
    line=1e6 + 0.1 * DATA.x,
    by_group=BY_GROUP,
    nearly=BY_GROUP + 1e-7 * np.sin(DATA.index),
    row=DATA.index,
    noise=np.random.default_rng(0).standard_normal(len(DATA)),
)


@pytest.mark.parametrize(
    "text", ["y ~ y + x", "y ~ log(y)", "log(y) ~ x:y", "y ~ offset(y)", "y ~ (0 + y | subj)"]
)
def test_the_response_cannot_be_a_predictor(text):
    with pytest.raises(bf.ModelError, match="'y' is on both sides"):
        bf.formula(text, DATA, priors=B)


@pytest.mark.parametrize(
    ("text", "family", "cause"),
    [
        ("five ~ noise", "gaussian", "is 5 in every row"),
        ("zero ~ 0", "gaussian", "is 0 in every row"),
        ("five ~ (1 | row)", "student", "is 5 in every row"),
        ("five ~ 1", "shifted_lognormal", "is 5 in every row"),
        ("y ~ x + copy", "gaussian", "is fitted exactly"),
        ("y ~ offset(copy)", "student", "is fitted exactly"),
        ("rt ~ log_rt", "lognormal", "is fitted exactly"),
        ("line ~ x", "gaussian", "is fitted exactly"),
        ("by_group ~ (x | subj) + (1 | item)", "gaussian", "is fitted exactly by the fixed and"),
    ],
)
def test_an_exact_fit_is_refused(text, family, cause):
    model = bf.formula(text, EXACT, family=family, priors=B)
    for refused in (model, model.restrict(sigma=(None, 1))):
        with pytest.raises(bf.ModelError, match=rf"{cause}.*\.fix\(sigma=\.\.\.\)"):
            refused.require_finite_integral()


def exact_model(text, data=EXACT, family="gaussian", **priors):
    return bf.formula(text, data, family=family, priors=B | priors)


@pytest.mark.parametrize(
    "make",
    [
        lambda: exact_model("zero ~ x", family="bernoulli"),
        lambda: exact_model("five ~ x", family="negbinomial"),
        lambda: exact_model("nearly ~ (x | subj) + (1 | item)"),
        lambda: exact_model("y ~ (1 | row)"),
        lambda: exact_model("y ~ x + n", DATA[:3]),
        lambda: exact_model("five ~ 0 + x"),
        lambda: exact_model("five ~ x").fix(sigma=1),
        lambda: exact_model("five ~ x").fix(Intercept=0),
        lambda: exact_model("five ~ x").restrict(sigma=(0.1, None)),
        lambda: exact_model("five ~ x", sigma="normal(0, 1, lb=0.01)"),
        lambda: exact_model("five ~ x", sigma="uniform(0.1, 2)"),
        lambda: exact_model("five ~ x", sigma="inv_gamma(2, 1)"),
        lambda: exact_model("y ~ copy").fix(b_copy=0),
        lambda: exact_model("by_group ~ (x || subj) + (1 | item)").fix(sd_subj__x=0),
        lambda: exact_model("five ~ x").observing({"(five)": DATA.y.to_numpy()}),
    ],
)
def test_a_finite_integral_is_not_refused(make):
    assert make().require_finite_integral() is None


def test_a_constant_response_is_refused_unless_it_is_a_placeholder():
    full = exact_model("zero ~ so", EXACT[:20])
    null = full.fix(b_so=0)
    for verb in (bf.fit, bf.marginal_likelihood):
        with pytest.raises(bf.ModelError, match="is 0 in every row"):
            verb(full)
    frames = [EXACT.assign(zero=DATA.y)[:20], EXACT[:20]]
    with pytest.raises(bf.ModelError, match="is 0 in every row"):
        bf.sensitivity(full, null, datasets=frames, seed=1)
    truth = full.fix(Intercept=0, b_so=3, sigma=0.5)
    plan = bf.design_analysis(full, null, truth=truth, num_datasets=4, seed=1)
    assert plan.log_bf.min() > 5
