"""Time series: autoregressions, exponential smoothing, volatility and a differential equation."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro import deterministic, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import integrate

import jaxbf as bf


def _two_lags():
    """The distribution of a value, as a function of the two before it."""
    drift = sample("drift", dist.Normal())
    weights = sample("weights", dist.Normal().expand([2]))
    noise = sample("noise", dist.HalfNormal())
    return lambda older, newer: dist.Normal(drift + weights[0] * newer + weights[1] * older, noise)


def scanned_autoregression(y):
    """The data reach the site through a handler around the scan, and come back in its carry."""
    next_fn = _two_lags()

    def step(lags, _):
        fn = next_fn(*lags)
        return (lags[1], sample("y", fn)), fn.mean

    with handlers.condition(data={"y": y[2:]}):
        deterministic("fitted", scan(step, (y[0], y[1]), None, length=len(y) - 2)[1])


def looped_autoregression(y):
    next_fn = _two_lags()
    for t in range(2, len(y)):
        sample(f"y{t}", next_fn(y[t - 2], y[t - 1]), obs=y[t])


def vector_autoregression(y):
    size = y.shape[1]
    drift = sample("drift", dist.Normal().expand([size]))
    weights = sample("weights", dist.Normal().expand([2, size, size]).to_event(3))
    noise = sample("noise", dist.HalfNormal().expand([size]).to_event(1))
    root = noise[:, None] * sample("root", dist.LKJCholesky(size))

    def step(carry, t):
        older, newer, data = carry
        mean = drift + weights[0] @ newer + weights[1] @ older
        # The name holds the text of a tracer, and the data are indexed out of the carry.
        value = sample(f"y{t}", dist.MultivariateNormal(mean, scale_tril=root), obs=data[t])
        return (newer, value, data), mean

    deterministic("fitted", scan(step, (y[0], y[1], y), jnp.arange(2, len(y)))[1])


def seasonal_smoothing(y, period):
    """Additive Holt-Winters smoothing, in the form that corrects each part by the last error."""
    gains = sample("gains", dist.Beta(1, 1).expand([3]))
    noise = sample("noise", dist.HalfNormal())
    start = sample("level", dist.Normal()), sample("slope", dist.Normal())
    with plate("period", period):
        seasons = sample("seasons", dist.Normal())

    def step(carry, t):
        level, slope, seasons = carry
        forecast = level + slope + seasons[0]
        sample("y", dist.Normal(forecast, noise))
        error = y[t] - forecast
        seasons = jnp.roll(seasons, -1).at[-1].add(gains[2] * (1 - gains[0]) * error)
        return (
            level + slope + gains[0] * error,
            slope + gains[0] * gains[1] * error,
            seasons,
        ), None

    with handlers.condition(data={"y": y}):
        scan(step, (*start, seasons), jnp.arange(len(y)))


def wandering_volatility(returns):
    pace = sample("pace", dist.Exponential(20.0))
    log_scale = sample("log_scale", dist.GaussianRandomWalk(pace, len(returns)))
    df = sample("df", dist.Gamma(2.0, 0.1))
    sample("returns", dist.StudentT(df, 0.0, jnp.exp(log_scale)), obs=returns)


def predator_and_prey(counts):
    """Lotka and Volterra's equations, by an adaptive solver with reverse-mode gradients only."""
    start = sample("start", dist.LogNormal(2.5, 1.0).expand([2]))
    typical = jnp.array([1.0, 0.05])
    own = dist.TruncatedNormal(typical, 0.6 * typical, low=0.0)
    prey, predator = sample("prey", own), sample("predator", own)

    def growth(sizes, _, prey, predator):
        return sizes * jnp.array(
            [prey[0] - prey[1] * sizes[1], predator[1] * sizes[0] - predator[0]]
        )

    years = jnp.arange(float(len(counts)))
    sizes = odeint(growth, start, years, prey, predator, rtol=1e-7, atol=1e-6, mxstep=1000)
    noise = sample("noise", dist.LogNormal(-1.0, 1.0).expand([2]))
    sample("counts", dist.LogNormal(jnp.log(sizes), noise), obs=counts)


def examples():
    rng = np.random.default_rng(5)
    wave = np.cos(0.8 * np.arange(14)) + rng.normal(0, 0.2, 14)
    pair = rng.normal(0, 0.4, (24, 2)).cumsum(axis=0)
    quarters = np.tile([0.8, 0.1, -1.0, 0.1], 5) + np.linspace(0, 1, 20) + rng.normal(0, 0.15, 20)
    sizes = integrate.odeint(
        lambda n, _: n * [0.7 - 0.04 * n[1], 0.03 * n[0] - 0.9], [25.0, 6.0], np.arange(9)
    )
    return {
        "ar2/scan": bf.Model(scanned_autoregression, wave),
        "ar2/loop": bf.Model(looped_autoregression, wave),
        "var2": bf.Model(vector_autoregression, pair),
        "holt_winters": bf.Model(seasonal_smoothing, quarters, 4),
        "stochastic_volatility": bf.Model(wandering_volatility, rng.standard_t(8, 16)),
        "ode": bf.Model(predator_and_prey, sizes * rng.lognormal(0, 0.2, sizes.shape)),
    }
