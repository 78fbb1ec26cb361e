"""Small posteriors whose mass is hard to find, with their log marginal likelihoods.

The answers are from closed forms or quadrature, to three decimals unless fewer are shown.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro import factor, sample

import jaxbf as bf


def normal_draws(count, seed=0):
    return np.random.default_rng(seed).normal(size=count)


def far_slope():
    """The answer is the log Bayes factor against a slope of 0."""
    frame = pd.DataFrame({"x": normal_draws(20)}).eval("y = 500 * x")
    frame["y"] += 100 * normal_draws(20, 1)
    priors = {
        "Intercept": "normal(0, 1000)",
        "b": "student_t(3, 0, 1)",
        "sigma": "student_t(3, 0, 500)",
    }
    return bf.formula("y ~ x", frame, priors=priors)


HEIGHTS = 170 + 7 * normal_draws(50)


def heights(scale=10.0):
    """The mass moves from one mode to the other near a scale of 9.5."""
    priors = {"Intercept": "normal(0, scale)", "sigma": "cauchy(0, 2.5)"}
    return bf.formula("y ~ 1", pd.DataFrame({"y": HEIGHTS}), priors=priors, inputs={"scale": scale})


def air_pressure():
    mean, sd = sample("mean", dist.StudentT(3, 0, 2.5)), sample("sd", dist.HalfCauchy(2.5))
    sample("y", dist.Normal(mean, sd), obs=1013 + 5 * normal_draws(10))


def narrow_cauchy():
    sample("y", dist.Normal(sample("effect", dist.Cauchy(0, 1e-4))), obs=5.0)


def narrow_horseshoe():
    effect = 1e-4 * sample("local", dist.HalfCauchy(1.0)) * sample("z", dist.Normal())
    sample("y", dist.Normal(effect), obs=5.0)


def velocities(period):
    """Times, and the velocities of a star with a planet of this period and another of 290."""
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(-500, 500, 60))
    signal = 10 * np.sin(2 * np.pi * t / period + 1) + 8 * np.sin(2 * np.pi * t / 290)
    return t, signal + rng.normal(0, 2, 60)


def one_planet(t, y):
    phase = 2 * np.pi * t / sample("period", dist.LogUniform(1.0, 1000.0))
    a, b, c = sample("weights", dist.Normal(0, 10.0).expand([3]))
    sample("y", dist.Normal(a * jnp.sin(phase) + b * jnp.cos(phase) + c, 5.0), obs=y)


def two_planets(t, y):
    phase = 2 * np.pi * t[:, None] / sample("period", dist.LogUniform(1.0, 1000.0).expand([2]))
    a, b = (sample(name, dist.Normal(0, 10.0).expand([2])) for name in "ab")
    sample("y", dist.Normal(jnp.sin(phase) @ a + jnp.cos(phase) @ b, 2.0), obs=y)


def wave():
    rng = np.random.default_rng(5)
    t = np.sort(rng.uniform(0, 300, 60))
    return t, 1.5 * np.sin(2 * np.pi * 0.137 * t + 1) + rng.normal(0, 1, 60)


def sinusoid(t, y):
    phase = 2 * np.pi * t * sample("frequency", dist.Uniform(0, 0.5))
    a, b = sample("weights", dist.Normal(0, 2).expand([2]))
    sample("y", dist.Normal(a * jnp.sin(phase) + b * jnp.cos(phase)), obs=y)


def plateau():
    x = sample("x", dist.Uniform(-3, 3).expand([2]))
    factor("step", jnp.where(x @ x < 0.09, np.log(1000.0), 0.0))


YEARS = np.arange(110)
COUNTS = np.random.default_rng(0).poisson(np.where(YEARS < 40, 3.0, 1.0))


def switchpoint():
    is_early = sample("switch", dist.Uniform(0, 110)) > YEARS
    before, after = sample("rates", dist.Exponential(1.0).expand([2]))
    sample("y", dist.Poisson(jnp.where(is_early, before, after)), obs=COUNTS)


def window():
    share = sample("shares", dist.Dirichlet(np.ones(8)))[0]
    factor("window", jnp.where((share > 0.7) & (share < 0.9), 0, -1e300))
    sample("y", dist.Normal(share, 0.2), obs=0.75)


def beta_binomial():
    """NumPyro's log likelihood is rounding noise from a size of about 1e14."""
    size, counts = (
        jnp.exp(sample("log_size", dist.Normal(0, 3))),
        np.random.default_rng(0).binomial(20, 0.3, 40),
    )
    sample("k", dist.BetaBinomial(0.3 * size, 0.7 * size, 20), obs=counts)


def callback():
    x, slope = np.linspace(-1, 1, 20), sample("slope", dist.Normal())
    shape = jax.ShapeDtypeStruct(x.shape, np.float64)
    mean = jax.pure_callback(lambda b: b[..., None] * x, shape, slope, vmap_method="expand_dims")
    sample("y", dist.Normal(mean, 0.3), obs=0.5 * x + 0.3 * normal_draws(20))


def banana():
    """Jia & Seljak's (2020) 32 dimensions, without their rotation."""
    x, y = sample("x", dist.Uniform(-15, 15).expand([16, 2])).T
    factor("banana", -jnp.sum((x**2 - y) ** 2 / 0.01 + (x - 1) ** 2))


PROBLEMS = {
    "heights": (heights(), -313.68),
    "air pressure": (bf.Model(air_pressure), -51.72),
    "narrow Cauchy": (bf.Model(narrow_cauchy), -12.731),
    "narrow horseshoe": (bf.Model(narrow_horseshoe), -12.837),
    "one planet": (bf.Model(one_planet, *velocities(3.52)), -210.757),
    "two planets": (bf.Model(two_planets, *velocities(41.0)), -152.750),
    "two planets, one fast": (bf.Model(two_planets, *velocities(3.52)), -154.197),
    "sinusoid": (bf.Model(sinusoid, *wave()), -87.809),
    "plateau": (bf.Model(plateau), 2.180),
    "switchpoint": (bf.Model(switchpoint), -188.129),
    "window": (bf.Model(window), -7.753),
    "beta-binomial": (bf.Model(beta_binomial), -92.924),
    "callback": (bf.Model(callback), -3.915),
    "banana": (bf.Model(banana), -127.364),
}
FAR_SLOPE_LOG_BF = 16.82
