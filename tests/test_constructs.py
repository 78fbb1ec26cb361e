"""Ordinary JAX and NumPyro constructs: loops, networks, solvers and angles."""

import diffrax
import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, sample
from numpyro.contrib import module
from numpyro.contrib.control_flow import cond, scan
from numpyro.infer.reparam import CircularReparam
from scipy import integrate, stats

import jaxbf as bf
from tests.oracles import Y, agrees, normal_mean, normal_mean_log_ml

X = np.linspace(-1, 1, len(Y))[:, None]
NARROW = jnp.zeros(())


def estimate(fn, **options):
    return bf.marginal_likelihood(bf.Model(fn), seed=1, **options)


def through(step_fn):
    """The normal mean, by a step that changes nothing."""
    return lambda: sample("y", dist.Normal(step_fn(sample("mean", dist.Normal()))), obs=Y)


def by_iteration(target):
    def unfinished(x):
        return jnp.abs(x - target) > 1e-13 * (1 + jnp.abs(target))

    return jax.lax.while_loop(unfinished, lambda x: (x + target) / 2, 0.0)


def by_numpy(x):
    return jax.pure_callback(np.asarray, jax.typeof(x), x, vmap_method="expand_dims")


def with_derivative(x):
    step_fn = jax.custom_jvp(by_numpy)
    step_fn.defjvp(lambda primals, tangents: (by_numpy(*primals), *tangents))
    return step_fn(x)


STEPS = {
    "while_loop": by_iteration,
    "a float32 carry": lambda x: scan(lambda total, _: (total + x / 4, None), NARROW, None, 4)[0],
    "an int32 carry": lambda x: (
        x * scan(lambda _, row: (jnp.argmax(row), None), jnp.int32(0), np.eye(2))[0]
    ),
    "a float32 carry in JAX's scan": lambda x: jax.lax.scan(
        lambda total, _: (total + x / 4, None), NARROW, length=4
    )[0],
    "a float32 branch": lambda x: cond(x < 1e9, lambda _: x, lambda _: NARROW, None),
}


@pytest.mark.parametrize("name", STEPS)
def test_steps_that_change_nothing(name):
    agrees(estimate(through(STEPS[name])), normal_mean_log_ml())


@pytest.mark.slow
def test_chains_through_a_while_loop():
    def model():
        pair = by_iteration(sample("a", dist.Normal())) + sample("b", dist.Normal().expand([2]))
        sample("y", dist.Normal(pair.sum()), obs=Y)

    sampler = bf.NUTS(chain_method="vectorized")
    agrees(estimate(model, method=bf.Bridge(), sampler=sampler), normal_mean_log_ml(scale=6**0.5))


def test_a_callback_without_a_gradient():
    agrees(estimate(through(by_numpy)), normal_mean_log_ml())
    exact = bf.marginal_likelihood(bf.Model(through(by_numpy)).fix(mean=0))
    assert exact.log_ml == pytest.approx(stats.norm.logpdf(Y).sum())


@pytest.mark.slow
def test_chains_through_a_callback_of_one_point_at_a_time():
    def shifted(x):
        # In float32 the shift would swallow the value.
        return jax.pure_callback(lambda x: np.float64(float(x) + 1e9), jax.typeof(x), x) - 1e9

    agrees(estimate(through(shifted), method=bf.Bridge()), normal_mean_log_ml())


def test_a_callback_with_a_derivative():
    numpyro.enable_x64()
    try:
        agrees(estimate(through(with_derivative)), normal_mean_log_ml())
    finally:
        numpyro.enable_x64(False)


def test_data_inside_scan_are_data():
    def model(y):
        mean = sample("mean", dist.Normal())
        scan(lambda level, row: (level, sample("y", dist.Normal(level), obs=row)), mean, y)

    with pytest.raises(bf.ModelError, match="different data"):
        bf.bayes_factor(bf.Model(model, Y), bf.Model(model, Y + 1))


def nnx_network(prior):
    # Flax's newest release does not always import beside JAX's newest.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    return module.random_nnx_module("net", nnx.Linear(1, 1, rngs=nnx.Rngs(0)), prior)


NETWORKS = {
    "equinox": lambda prior: jax.vmap(
        module.random_eqx_module("net", eqx.nn.Linear(1, 1, key=jax.random.key(0)), prior)
    ),
    "linen": lambda prior: module.random_flax_module(
        "net", flax.linen.Dense(1), prior, input_shape=(1,)
    ),
    "nnx": nnx_network,
}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_linear_network_is_a_regression(name):
    def model(prior):
        sample("y", dist.Normal(NETWORKS[name](prior)(X)[:, 0]), obs=Y)

    truth = stats.multivariate_normal(cov=np.eye(len(Y)) + X @ X.T + 1).logpdf(Y)
    agrees(bf.marginal_likelihood(bf.Model(model, dist.Normal()), seed=1), truth)
    without_bias = dict.fromkeys(["kernel", "weight"], dist.Normal())
    with pytest.raises(bf.ModelError, match="weights of a network that have no prior"):
        bf.marginal_likelihood(bf.Model(model, without_bias))


def test_a_key_for_a_derived_quantity_is_new_at_each_draw():
    def model():
        numpyro.deterministic("noise", jax.random.normal(numpyro.prng_key()))
        normal_mean()

    assert bf.fit(bf.Model(model), seed=1).draws["noise"].std() == pytest.approx(1, abs=0.04)


TIMES = np.linspace(0.25, 2, len(Y))


def decay(throw):
    def model():
        rate = sample("rate", dist.LogNormal(0, 2))
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, rate: -rate * y),
            diffrax.Tsit5(),
            0.0,
            2.0,
            None,
            2.0,
            rate,
            saveat=diffrax.SaveAt(ts=TIMES),
            stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-6),
            max_steps=64,
            throw=throw,
        )
        sample("y", dist.Normal(solution.ys, 0.5), obs=2 * np.exp(-TIMES))

    return model


@pytest.mark.slow
def test_a_solver_that_fails_at_wild_values():
    with pytest.raises(bf.ModelError, match=r"maximum number of solver steps.*throw=False"):
        estimate(decay(throw=True))

    def joint(log_rate):
        means = 2 * np.exp(-np.exp(log_rate) * TIMES)
        return (
            stats.norm.pdf(log_rate, 0, 2) * stats.norm.pdf(2 * np.exp(-TIMES), means, 0.5).prod()
        )

    # The solver gives up at rates above about 60, which hold under 0.1% of the posterior.
    truth = np.log(integrate.quad(joint, -12, 12)[0])
    agrees(estimate(decay(throw=False)), truth, reference_error=0.001)


def test_an_angle_counts_for_one_turn():
    def model():
        with numpyro.plate("pair", 2):
            angle = sample("angle", dist.VonMises(0.5, 2.0))
            sample("y", dist.VonMises(angle, 3.0), obs=Y[:2])

    def evidence(y):
        def joint(angle):
            return stats.vonmises.pdf(angle, 2, 0.5) * stats.vonmises.pdf(y, 3, angle)

        return np.log(integrate.quad(joint, -np.pi, np.pi)[0])

    full = bf.Model(handlers.reparam(model, {"angle": CircularReparam()}))
    agrees(bf.marginal_likelihood(full, seed=1), sum(map(evidence, Y[:2])))
    for null in (full.fix(angle=1), full.fix(angle_unwrapped=1)):
        agrees(bf.marginal_likelihood(null, seed=1), stats.vonmises.logpdf(Y[:2], 3, 1).sum())


def test_a_label_on_every_row_and_scales_in_no_plate():
    y = np.tile(Y, 2)

    def model():
        scales = sample("scales", dist.HalfNormal().expand([2]))
        with numpyro.plate("rows", len(y)):
            sample("y", dist.Normal(0, scales[sample("label", dist.Bernoulli(0.3))]), obs=y)

    grid = np.linspace(0, 7, 1401)[1:]
    each = stats.norm.pdf(y[:, None], 0, grid)
    likelihood = np.prod(0.7 * each[:, :, None] + 0.3 * each[:, None], axis=0)
    prior = stats.halfnorm.pdf(grid) * grid[0]
    agrees(estimate(model), np.log(prior @ likelihood @ prior), reference_error=0.003)


def test_a_random_walk_whose_scale_is_a_parameter():
    def model():
        scale = sample("scale", dist.Exponential(10.0))
        sample("y", dist.Normal(sample("walk", dist.GaussianRandomWalk(scale, len(Y)))), obs=Y)

    def joint(scale):
        steps = np.arange(1, len(Y) + 1)
        covariance = np.eye(len(Y)) + scale**2 * np.minimum.outer(steps, steps)
        return stats.expon.pdf(scale, scale=0.1) * stats.multivariate_normal(cov=covariance).pdf(Y)

    agrees(estimate(model), np.log(integrate.quad(joint, 0, 4, epsabs=0)[0]))
    fit = bf.fit(bf.Model(model), seed=1)
    assert fit.reliable


def test_missing_counts_are_summed_out():
    def model():
        rate = sample("rate", dist.Beta(2, 2))
        with numpyro.plate("rows", 3):
            sample("y", dist.Bernoulli(rate), obs=np.ones(3), obs_mask=np.arange(3) == 1)

    agrees(estimate(model), np.log(0.5))
