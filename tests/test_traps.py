"""Ways in which a NumPyro density is silently wrong. Each is put right, flagged or refused.

Those that are plain bad input are in test_refusals.py, and declared priors in test_priors.py.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints, transforms
from numpyro.infer import MCMC, NUTS
from packaging.version import Version
from scipy import integrate, stats

import jaxbf as bf
from benchmarks.models import coin
from tests.oracles import Y, agrees, mean_by_quadrature, normal_mean, normal_mean_log_ml

HALF = dist.Categorical(logits=np.zeros(2))


def estimate(fn, *args, method=None):
    return bf.marginal_likelihood(bf.Model(fn, *args), method=method, seed=1)


def beside(prior_fn):
    """A model with one more site, which nothing uses, and which must therefore add nothing."""

    def model():
        numpyro.sample("extra", prior_fn())
        normal_mean()

    return model


def observing(prior_fn, family, y):
    return lambda: numpyro.sample("y", family(numpyro.sample("x", prior_fn())), obs=np.array(y))


class Bell(dist.Distribution):
    support = constraints.real

    def __init__(self, constant):
        self.constant = constant
        super().__init__()

    def log_prob(self, value):
        return self.constant - value**2 / 2


def uniforms():
    return dist.MixtureGeneral(HALF, [dist.Uniform(0, 1), dist.Uniform(0, 4)])


class Doubling(transforms.AffineTransform):
    def log_abs_det_jacobian(self, x, y, intermediates=None):
        return jnp.zeros_like(x)


def cutpoints(anchor):
    transform = transforms.SimplexToOrderedTransform(anchor)
    return dist.TransformedDistribution(dist.Dirichlet(jnp.full(3, 2.0)), transform)


def padded(used):
    def model():
        with handlers.mask(mask=np.array([True, False])):
            shares = numpyro.sample("shares", dist.Beta(2, 2).expand([2]))
        normal_mean(location=shares[1] * used)

    return model


def summed_in_a_plate():
    mean = numpyro.sample("mean", dist.Normal())
    with numpyro.plate("rows", len(Y)):
        numpyro.factor("total", dist.Normal(mean).log_prob(Y).sum())


def weighted(weights):
    def model():
        mean = numpyro.sample("mean", dist.Normal())
        with handlers.scale(scale=weights):
            numpyro.sample("y", dist.Normal(mean).expand([3]), obs=Y[:3])

    return model


NARROW_START = jnp.zeros(2)


def narrow_operand():
    mean = numpyro.sample("mean", dist.Normal())
    total = jax.lax.add(NARROW_START, mean)
    numpyro.sample("y", dist.Normal(total), obs=Y[:2])


def interval(x):
    return dist.IntervalCensoredDistribution(dist.Normal(x), np.zeros(1, bool), np.zeros(1, bool))


REFUSED = {
    "flat on an interval": (
        beside(lambda: dist.ImproperUniform(constraints.interval(0, 10), (), ())),
        "'extra'.*improper.*Uniform",
    ),
    "masked on an interval": (beside(lambda: dist.Uniform(0, 10).mask(False)), "'extra'.*improper"),
    "a masked entry in use": (padded(1), "'shares'.*uses entries whose prior is masked"),
    "a lost constant": (beside(lambda: Bell(0.0)), "'extra' does not integrate to 1.*0.919"),
    "mixed supports": (beside(uniforms), "'extra' does not integrate to 1.*-0.4[67]"),
    "a hurdle": (beside(lambda: dist.HurdleGamma(0.3, 2.0, 1.0)), "'extra' does not.*-0.35"),
    "a spike": (
        beside(
            lambda: dist.MixtureGeneral(
                HALF, [dist.Delta(0.0), dist.Normal()], support=constraints.real
            )
        ),
        "'extra' has a point mass",
    ),
    "a wrong Jacobian": (
        beside(lambda: dist.TransformedDistribution(dist.Normal(), Doubling(0.0, 2.0))),
        "'extra' does not integrate to 1.*0.69",
    ),
    "bounds that cross": (
        beside(lambda: dist.Uniform(0, numpyro.sample("top", dist.Normal(1, 1)))),
        "'extra' does not integrate to 1.*-0.1[678].*parents",
    ),
    "a cut beyond all mass": (beside(lambda: dist.TruncatedNormal(low=40.0)), "next to no mass"),
    "no bijection": (beside(lambda: dist.ProjectedNormal(jnp.ones(2))), "'extra'.*Reparameterise"),
    "a singular CAR": (
        beside(lambda: dist.CAR(0.0, 1.0, 1.0, 1 - np.eye(3))),
        "correlation",
    ),
    "a folding transform": (
        beside(lambda: dist.TransformedDistribution(dist.Normal(), transforms.AbsTransform())),
        "FoldedDistribution",
    ),
    "probabilities over 1": (
        observing(dist.Normal, lambda x: dist.Categorical(jnp.array([2.0, 2.0]) + 0 * x), [0]),
        "probs",
    ),
    "a category of -1": (
        observing(dist.Normal, lambda x: dist.Categorical(logits=x * jnp.arange(3)), [-1]),
        "-1 at index 0.*support",
    ),
    "a sum in a plate": (summed_in_a_plate, "'total' is a factor that a plate repeats"),
    "a power likelihood": (weighted(0.5), "'y'.*weighs the data by 0.5"),
    "mutable state": (
        lambda: normal_mean(location=numpyro.primitives.mutable("count", 0.0)),
        "'count' is a numpyro.mutable",
    ),
    "a random key": (
        lambda: normal_mean(location=jax.random.normal(numpyro.prng_key())),
        "prng_key",
    ),
    "a negative censored time": (
        observing(
            dist.HalfNormal,
            lambda x: dist.RightCensoredDistribution(dist.Exponential(x), True),
            [-1.0],
        ),
        "-1 at index 0.*support",
    ),
    "a narrow interval": (observing(dist.Normal, interval, [[2e5, 2e5 + 0.5]]), "so narrow"),
    "a masked state": (beside(lambda: dist.Bernoulli(0.5).mask(False)), "'extra' is discrete"),
    "a float32 operand": (narrow_operand, r"array of float32.*astype\(float\)"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    fn, message = REFUSED[name]
    with pytest.raises(bf.ModelError, match=f"(?s){message}"):
        estimate(fn)


def test_cutpoints_with_an_anchor():
    """NumPyro's Jacobian leaves the anchor out before version 0.23."""
    model = beside(lambda: cutpoints(1.0))
    if Version(numpyro.__version__) >= Version("0.23"):
        agrees(estimate(model), normal_mean_log_ml())
    else:
        with pytest.raises(bf.ModelError, match=r"'extra' does not integrate to 1.*-0.1[89]"):
            estimate(model)


@pytest.mark.slow
def test_priors_that_look_odd_and_are_proper():
    def model(high=np.inf):
        shift = transforms.AffineTransform(1.0, 2.0)
        for name, prior in {
            "own class": Bell(-math.log(math.tau) / 2),
            "covering support": dist.MixtureGeneral(
                HALF, [dist.Beta(3, 3), dist.Uniform()], support=constraints.interval(0, 1)
            ),
            "anchor at 0": cutpoints(0.0),
            "affine": dist.TransformedDistribution(dist.Beta(4, 4), shift),
            "cut": dist.TruncatedNormal(10, 5, low=0),
            "8 to 9": dist.TruncatedNormal(low=8.0, high=9.0),
            "10 to 11": dist.TruncatedNormal(low=10.0, high=11.0),
            "open above": dist.TruncatedNormal(low=0, high=high),
            "surely apart": dist.Uniform(1, numpyro.sample("top", dist.Gamma(100, 10))),
        }.items():
            numpyro.sample(name, prior)
        padded(0)()

    agrees(estimate(model), normal_mean_log_ml())


def test_frequency_weights_are_repeated_rows():
    counted, listed = (
        bf.Model(weighted(np.array([2, 1, 3]))),
        bf.Model(normal_mean, Y[[0, 0, 1, 2, 2, 2]]),
    )
    agrees(bf.bayes_factor(counted, listed, seed=1), 0)
    with pytest.raises(bf.ModelError, match="6 values against 3"):
        bf.bayes_factor(counted, listed.with_inputs(y=Y[:3]))


def test_censored_data_with_open_ends():
    left, right = np.array([True, False, False]), np.array([False, True, False])
    fn = observing(
        dist.Normal,
        lambda x: dist.IntervalCensoredDistribution(dist.Normal(x), left, right),
        [[-np.inf, 0], [1, np.inf], [0.5, 2]],
    )
    pdf, cdf = stats.norm.pdf, stats.norm.cdf
    mass, _ = integrate.quad(
        lambda x: pdf(x) * cdf(-x) * cdf(x - 1) * (cdf(2 - x) - cdf(0.5 - x)), -9, 9
    )
    agrees(estimate(fn), np.log(mass))


def tight():
    return dist.Normal(0, 0.01)


FLAGGED = {
    "censored far above": (
        observing(tight, lambda x: dist.RightCensoredDistribution(dist.Normal(x), True), [10.0]),
        "'y'.*floor",
    ),
    "censored far below": (
        observing(tight, lambda x: dist.LeftCensoredDistribution(dist.Normal(x), True), [-40.0]),
        "'y'.*floor",
    ),
    "clamped probabilities": (
        observing(tight, lambda x: dist.Bernoulli(jax.nn.sigmoid(50 + x)), [0]),
        "'y'.*floor.*logits",
    ),
    "a tiny Dirichlet": (beside(lambda: dist.Dirichlet(jnp.full(3, 0.01))), "'extra'.*floating"),
    "a tiny Beta": (beside(lambda: dist.Beta(0.1, 0.1)), "'extra'.*floating"),
    "a tiny Gamma": (beside(lambda: dist.Gamma(0.001, 0.001)), "'extra'.*floating"),
    "a tiny InverseGamma": (beside(lambda: dist.InverseGamma(0.001, 0.001)), "'extra'.*floating"),
    "a tiny LKJ": (beside(lambda: dist.LKJCholesky(2, 0.1)), "'extra'.*floating"),
}


@pytest.mark.parametrize("name", FLAGGED)
def test_flagged(name):
    fn, message = FLAGGED[name]
    with pytest.warns(bf.ReliabilityWarning, match=message) as caught:
        assert not estimate(fn).reliable
    assert len(caught) == 1


def test_a_point_null_that_the_data_rule_out():
    with pytest.warns(bf.ReliabilityWarning, match="'heads'.*floor"):
        assert not bf.marginal_likelihood(bf.Model(coin).fix(theta=1)).reliable
    assert bf.marginal_likelihood(bf.Model(coin, 10).fix(theta=1)).log_ml == pytest.approx(0)


def test_underflow_matters_only_on_the_path_from_the_prior():
    fn = observing(lambda: dist.Gamma(0.001, 0.001), dist.Poisson, [4])
    agrees(estimate(fn), stats.nbinom.logpmf(4, 0.001, 0.001 / 1.001))
    with pytest.warns(bf.ReliabilityWarning, match="'x'.*floating"):
        estimate(fn, method=bf.Thermodynamic(path="prior"))


def test_a_model_that_asks_an_input_for_its_type():
    def model(width=1.0):
        normal_mean(scale=3 * width if isinstance(width, float) else width)

    curve = bf.sensitivity(bf.Model(model), grid={"width": [0.1, 2.0]}, seed=1)
    agrees(curve, [normal_mean_log_ml(scale=0.3), normal_mean_log_ml(scale=6)])


def test_an_input_that_steers_python():
    def model(count=2, variance=4.0):
        scale = sum(math.sqrt(variance) for _ in range(count)) if variance > 1 else 1
        normal_mean(scale=scale)

    agrees(estimate(model), normal_mean_log_ml(scale=4))


@pytest.mark.filterwarnings("ignore:scatter inputs")
def test_float32_arrays_that_a_model_closes_over():
    counts = np.random.default_rng(0).poisson(1000, 20_000)
    narrow, blank = jnp.asarray(counts, jnp.float32), jnp.zeros(1)

    def model():
        rate = blank.at[0].set(numpyro.sample("rate", dist.Gamma(2, 0.002)))[0]
        _, logs = jax.lax.scan(
            lambda _, row: (0, jax.lax.lgamma(row + 1)), 0, narrow.reshape(2, -1)
        )
        constant = jnp.sum(jax.nn.relu(logs))
        numpyro.factor("counts", narrow.sum() * jnp.log(rate) - len(counts) * rate - constant)

    posterior = stats.gamma(2 + counts.sum(), scale=1 / (0.002 + len(counts)))
    joint = stats.poisson.logpmf(counts, 1000).sum() + stats.gamma.logpdf(1000, 2, scale=500)
    agrees(estimate(model), joint - posterior.logpdf(1000))


@pytest.mark.slow
def test_float32_numpyro_before_and_after():
    data, x = 100 + Y, np.linspace(1, 2, len(Y))

    def model():
        mean = numpyro.sample("mean", dist.Normal(100, 1))
        numpyro.sample("y", dist.Normal(mean * x / x, 1), obs=data)

    def users_own():
        mcmc = MCMC(NUTS(model), num_warmup=50, num_samples=50, progress_bar=False)
        mcmc.run(jax.random.key(0))
        return mcmc.get_samples()["mean"]

    before = users_own()
    agrees(estimate(model), normal_mean_log_ml())
    after = users_own()
    assert after.dtype == jnp.float32
    np.testing.assert_array_equal(after, before)


def test_float32_draws_of_a_correlation_matrix():
    rng = np.random.default_rng(0)
    prior = dist.LKJCholesky(4, 2.0)
    exact = stats.norm(Y.sum() / 9, 1 / 3).rvs((2, 1024), rng)
    draws = {"extra": prior.sample(jax.random.key(0), (2, 1024)), "mean": exact.astype(np.float32)}
    fit = bf.Fit.from_draws(bf.Model(beside(lambda: dist.LKJCholesky(4, 2.0))), draws)
    agrees(bf.marginal_likelihood(fit, seed=1), normal_mean_log_ml())


def test_a_bound_that_is_an_input_or_a_parameter():
    def model(top=0.5):
        outer = numpyro.sample("outer", dist.Uniform(0, top))
        numpyro.sample("inner", dist.TruncatedNormal(high=outer).expand([2]).to_event(1))
        normal_mean()

    fit = bf.fit(bf.Model(model).with_inputs(top=5), sampler=bf.NUTS(num_samples=8000), seed=1)
    assert fit.draws["outer"].mean() == pytest.approx(2.5, abs=0.1)
    assert np.all(fit.draws["inner"] < fit.draws["outer"][..., None])
    crossed = dict(fit.draws) | {"inner": fit.draws["inner"][::-1]}
    with pytest.raises(bf.ModelError, match=r"'inner'.*outside the support"):
        bf.Fit.from_draws(fit.model, crossed)


@pytest.mark.parametrize("case", ["a wall", "a small shift"])
def test_draws_that_cannot_be_proven_only_start_the_chains(case):
    def model():
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.factor("wall", jnp.where((mean > 0.7) | (case != "a wall"), 0, -jnp.inf))
        numpyro.sample("y", dist.Normal(mean, 1), obs=Y)

    rng, shift = np.random.default_rng(0), 0.03
    draws = rng.normal(Y.sum() / 9 + shift, 1 / 3, (4, 1024))
    if case == "a wall":
        draws = rng.uniform(0.7, 0.9, draws.shape)
    fit = bf.Fit.from_draws(bf.Model(model), {"mean": draws})
    assert not fit.is_proven
    truth = mean_by_quadrature(stats.norm(), low=0.7 if case == "a wall" else -12)
    agrees(bf.marginal_likelihood(fit, seed=1), truth)


def test_truncation_inside_scan():
    y = np.abs(Y).reshape(4, 2)

    def model():
        def step(mean, row):
            numpyro.sample(
                "unused", dist.TruncatedNormal(mean, low=0, high=3).expand([3]).to_event(1)
            )
            with numpyro.plate("pair", 2):
                numpyro.sample("y", dist.TruncatedNormal(mean, low=np.zeros(2)), obs=row)
            return mean, None

        scan(step, numpyro.sample("mean", dist.Normal()), y)

    def joint(mean):
        return stats.norm.pdf(mean) * stats.truncnorm.pdf(y, -mean, np.inf, mean).prod()

    agrees(estimate(model), np.log(integrate.quad(joint, -8, 8, epsabs=0)[0]))


def test_with_validation_switched_off():
    def stretched(**options):
        shift = transforms.AffineTransform(1.0, 2.0)
        return dist.TransformedDistribution(dist.Gamma(9.0, **options), shift)

    def model():
        numpyro.sample("extra", stretched())
        top = numpyro.sample("top", dist.Pareto(1.0, 2.0))
        numpyro.sample("y", dist.Uniform(0, top, validate_args=False), obs=3.0)

    with numpyro.validation_enabled(False):
        agrees(estimate(model), np.log(2 / 3 * 3.0**-3))
    with pytest.raises(bf.ModelError, match=r"'extra'.*Leave validation on"):
        estimate(beside(lambda: stretched(validate_args=False)))
