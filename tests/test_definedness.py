"""A prior with mass where the model is undefined is refused. Overflow in its tail is not that."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints, transforms
from scipy import integrate, stats

import jaxbf as bf
from jaxbf._estimators.job import open_job
from jaxbf._verbs.problem import set_up
from tests.oracles import Y, agrees

COUNTS = np.array([0, 3, 1, 2])
X = np.linspace(-1, 1, len(Y))


def observing(prior, family, y=Y):
    def model():
        nuisance = sample("nuisance", dist.Normal())
        sample("other", dist.Normal(nuisance), obs=0.5)
        sample("y", family(sample("x", prior())), obs=y)

    return model


def hierarchy():
    scale = jnp.sqrt(sample("x", dist.Normal(1, 1)))
    sample("y", dist.Normal(sample("mean", dist.Normal(0, scale))), obs=Y)


def in_a_factor():
    factor("y", dist.Normal(0, sample("x", dist.Normal(1, 1))).log_prob(Y).sum())


def in_a_scan():
    variance = sample("x", dist.Normal(1, 1))

    def step(level, y):
        sample("y", dist.Normal(level, variance**0.5), obs=y)
        return y, None

    scan(step, 0.0, Y)


def occupancy():
    chance = sample("x", dist.Normal(0.5, 0.5))
    with plate("sites", 12):
        present = sample("present", dist.Bernoulli(0.5))
        sample("y", dist.Bernoulli(present * chance), obs=np.arange(12) % 2)


def listed():
    scales = [sample("first", dist.HalfNormal()), sample("x", dist.Normal())]
    sample("y", dist.Normal(0, scales[sample("which", dist.Bernoulli(0.5))]), obs=Y)


def correlated(x):
    return dist.MultivariateNormal(jnp.zeros(2), jnp.eye(2) + x * (1 - jnp.eye(2)))


class Bell(dist.Distribution):
    """A standard normal that has no sampler."""

    support = constraints.real

    def log_prob(self, value):
        return dist.Normal().log_prob(value)


def squared(base):
    return dist.TransformedDistribution(base, transforms.PowerTransform(2.0))


SHARE = r"'x' puts about {}% of its mass where the site '\w+' is undefined.*"
REFUSED = {
    "a scale": (
        observing(dist.Normal, lambda x: dist.Normal(1, x)),
        SHARE.format("(49|50|51)") + "scale to be positive.*HalfNormal",
    ),
    "a rate that no count contradicts": (
        observing(lambda: dist.Normal(1, 1), dist.Poisson, np.zeros(3)),
        SHARE.format("1[567]") + "rate",
    ),
    "a probability": (
        observing(lambda: dist.Exponential(3.0), lambda x: dist.Binomial(9, x), COUNTS),
        SHARE.format(r"[45]\.\d") + "between 0 and 1.*Beta",
    ),
    "a heavy tail": (
        observing(lambda: dist.Cauchy(10, 0.5), lambda x: dist.Normal(0, jnp.sqrt(x))),
        SHARE.format(r"1\.\d") + "a root",
    ),
    "masked data": (
        observing(dist.Normal, lambda x: dist.Normal(0, x).expand([8]).mask(X > 0)),
        "'x' puts",
    ),
    "cutpoints": (
        observing(
            lambda: dist.Normal().expand([3]), lambda x: dist.OrderedLogistic(0.0, x), COUNTS
        ),
        SHARE.format("8[234]") + "OrderedTransform",
    ),
    "a correlation": (
        observing(dist.Normal, correlated, Y.reshape(4, 2)),
        SHARE.format("3[0-3]") + "Cholesky",
    ),
    "a transform's argument": (
        observing(
            dist.Normal,
            lambda x: dist.TransformedDistribution(
                dist.Normal(), transforms.AffineTransform(0.0, jnp.sqrt(x))
            ),
        ),
        SHARE.format("(49|50|51)"),
    ),
    "a prior with no sampler": (observing(Bell, lambda x: dist.Normal(0, x)), "'x'"),
    "a variance in a hierarchy": (hierarchy, SHARE.format("1[567]")),
    "a factor": (in_a_factor, SHARE.format("1[567]")),
    "a scan": (in_a_scan, SHARE.format("1[567]")),
    "an argument that a subclass passes on": (
        observing(lambda: dist.Uniform(0, 1.1), lambda x: dist.BetaProportion(x, 5.0), 0.5),
        SHARE.format(r"(\d\.\d|10)"),
    ),
    "a small scale beside a large one": (
        observing(dist.Normal, lambda x: dist.Normal(0, jnp.where(X > 0, 1e6, x))),
        SHARE.format("(49|50|51)"),
    ),
    "a list that a state indexes": (listed, SHARE.format("2[3-7]")),
    "discrete states": (occupancy, SHARE.format("3[0-3]")),
    "a transform of a prior": (
        observing(lambda: squared(dist.Normal()), dist.Normal),
        "'x' is undefined in.*PowerTransform needs values that are positive.*HalfNormal",
    ),
    "an inverse transform": (
        observing(
            lambda: dist.TransformedDistribution(
                dist.Exponential(4.0), transforms.SigmoidTransform().inv
            ),
            dist.Normal,
        ),
        r"'x' is undefined in about [12]\.\d%.*inverse of SigmoidTransform",
    ),
    "a transform of the data": (
        observing(dist.Normal, lambda x: squared(dist.Normal(x)), Y**2),
        "distribution of 'y' is undefined in",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    fn, message = REFUSED[name]
    with pytest.raises(bf.ModelError, match=message):
        bf.marginal_likelihood(bf.Model(fn), seed=1)


def vague_counts():
    a, b = (sample(name, dist.Normal(0, 1000)) for name in "ab")
    rate = jnp.exp(a) * jnp.exp(b * X[:4])
    factor("y", dist.Poisson(rate).log_prob(COUNTS).sum())


def gaussian_process():
    size, length, noise = (sample(name, dist.LogNormal(0, 10)) for name in ("size", "l", "noise"))
    covariance = size * jnp.exp(-(((X[:, None] - X) / length) ** 2)) + noise * jnp.eye(len(X))
    sample("y", dist.MultivariateNormal(jnp.zeros(len(X)), covariance), obs=Y)


def unused_branch():
    x = sample("x", dist.Normal(0, 1000))
    factor("y", jnp.where(x > 0, jnp.log(x), 0) + jnp.exp(x) - jnp.exp(x) - x**2)


def padding():
    scale = sample("x", dist.HalfNormal())
    with handlers.mask(mask=X > 0):
        sample("y", dist.Normal(0, scale * jnp.sign(X)), obs=Y)


def ordered():
    prior = dist.Normal(0, 100).expand([3])
    return dist.TransformedDistribution(prior, transforms.OrderedTransform())


QUIET = {
    "overflow": vague_counts,
    "rounding in a covariance": gaussian_process,
    "a branch that is not taken": unused_branch,
    "padding": padding,
    "underflow": observing(lambda: dist.Gamma(0.001, 0.001), lambda x: dist.Normal(0, x**-0.5)),
    "cutpoints that round together": observing(
        ordered, lambda x: dist.OrderedLogistic(0.0, x), COUNTS
    ),
    "a trace of mass": observing(lambda: dist.Normal(4, 1), lambda x: dist.Normal(0, x)),
    "a prior with no mean": observing(lambda: dist.InverseGamma(1.0, 1.0), dist.Exponential, Y**2),
    "a whole power": observing(dist.Normal, lambda x: dist.Normal(0, x**2.0)),
}


@pytest.mark.parametrize("name", QUIET)
def test_accepted(name):
    with open_job(None, 1, False) as job:
        (side,) = set_up(job, [bf.Model(QUIET[name])], {})
    assert not side.table.doubts


def spread(location=5.0, width=1.0):
    scale = sample("scale", dist.Normal(location, width))
    sample("y", dist.Normal(1, scale), obs=Y)


def spread_log_ml(prior):
    def joint(scale):
        return prior.pdf(scale) * stats.norm.pdf(Y, 1, scale).prod()

    return np.log(integrate.quad(joint, 0.01, 12, epsabs=0)[0])


@pytest.mark.parametrize("count", [30, 40_000])
def test_one_corner_of_a_grid(count):
    grid = {"location": np.linspace(6, 2, count), "width": [0.3, 0.9, 0.5, 0.2]}
    with pytest.raises(bf.ModelError, match=r"location=2, width=0.9.*'scale' puts about 1\.\d%"):
        bf.sensitivity(bf.Model(spread), grid=grid)


def test_the_remedies_give_the_half_normal():
    def declared():
        scale = sample("scale", dist.Normal())
        factor("sign", jnp.where(scale > 0, 0, -jnp.inf))
        sample("y", dist.Normal(1, jnp.where(scale > 0, scale, 1)), obs=Y)

    cut = bf.Model(spread, 0.0).restrict(scale=(0, None))
    for model in (cut, bf.Model(declared).as_prior("sign")):
        agrees(bf.marginal_likelihood(model, seed=1), spread_log_ml(stats.halfnorm()))


def test_a_fit_has_a_posterior_but_no_bayes_factor():
    fit = bf.fit(bf.Model(spread, 1.0, 0.5), seed=1)
    with pytest.raises(bf.ModelError, match="'scale' puts"):
        bf.savage_dickey(fit, "scale", at=1)


def test_a_transform_whose_base_stays_in_its_domain():
    def model():
        variance = sample("variance", squared(dist.Normal(5, 1)))
        sample("y", dist.Normal(1, jax.lax.sqrt(variance)), obs=Y)

    agrees(bf.marginal_likelihood(bf.Model(model), seed=1), spread_log_ml(stats.norm(5)))
