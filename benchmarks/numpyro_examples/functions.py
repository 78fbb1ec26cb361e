"""Priors over functions: Gaussian processes and neural networks."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import i0e, i1e
from numpyro import deterministic, handlers, plate, sample, subsample

import jaxbf as bf

JITTER = 1e-6


def squared_exponential(distance):
    return jnp.exp(-(distance**2) / 2)


def matern(distance):
    """Matérn's correlation of order 5/2."""
    scaled = 5**0.5 * distance
    return jnp.polyval(jnp.array([1 / 3, 1, 1]), scaled) * jnp.exp(-scaled)


def _process(covariance, nugget=0.0):
    identity = jnp.eye(len(covariance))
    return dist.MultivariateNormal(0 * identity[0], covariance + (nugget + JITTER) * identity)


def process_regression(x, y, correlation_fn, vagueness, is_noisy):
    """Under vague priors, much of the prior's mass has a matrix that rounding makes singular."""
    prior = dist.LogNormal(0.0, vagueness)
    correlation = correlation_fn(jnp.abs(x - x[:, None]) / sample("length", prior))
    nugget = sample("nugget", prior) if is_noisy else 0.0
    sample("y", _process(sample("variance", prior) * correlation, nugget), obs=y)


def process_classifier(x, y, length=0.25):
    curve = sample("curve", _process(squared_exponential((x - x[:, None]) / length)))
    sample("y", dist.Bernoulli(logits=curve**3), obs=y)


def sparse_interactions(x, y, settings):
    """Main effects and products of pairs, integrated out, under a regularised horseshoe prior."""
    num_rows, num_columns = x.shape
    odds = settings["num_active"] / (num_columns - settings["num_active"])
    noise = sample("noise", dist.HalfNormal())
    overall = sample("overall", dist.HalfCauchy(noise * odds / jnp.sqrt(num_rows)))
    slab, pairs = (sample(n, dist.InverseGamma(settings["shape"])) for n in ("slab", "pairs"))
    local = sample("local", dist.HalfCauchy(jnp.ones(num_columns)))
    scaled = x * overall * local / jnp.sqrt(1 + (overall * local) ** 2 / slab)
    linear, squares = scaled @ scaled.T, scaled**2 @ scaled.T**2
    sample("y", _process(1 + linear + pairs * (linear**2 - squares) / 2, noise**2), obs=y)


def _slow_curve(x, bound, num_terms):
    """A squared exponential process in the sine basis of an interval."""
    height = sample("height", dist.HalfNormal())
    length = sample("length", dist.InverseGamma(6.0, 2.0))
    frequency = jnp.arange(1, num_terms + 1) * jnp.pi / (2 * bound)
    power = height**2 * length * jnp.sqrt(2 * jnp.pi) * squared_exponential(length * frequency)
    with plate("terms", num_terms):
        weights = jnp.sqrt(power / bound) * sample("raw", dist.Normal())
    return deterministic("curve", jnp.sin(jnp.outer(x + bound, frequency)) @ weights)


def _yearly_curve(phase):
    """The constant and the first harmonic of a periodic process."""
    sharpness = sample("length", dist.HalfNormal(0.5)) ** -2
    raw = sample("raw", dist.Normal(jnp.zeros(3)))
    angles = jnp.outer(phase, jnp.arange(2, dtype=jnp.float32))
    sd = jnp.sqrt(jnp.array([i0e(sharpness), 2 * i1e(sharpness)]))
    return jnp.cos(angles) @ (sd * raw[:2]) + jnp.sin(angles[:, 1]) * sd[1] * raw[2]


def daily_births(x, phase, weekday, y, bound, num_terms):
    """The parts reuse the names of their sites, which `handlers.scope` keeps apart."""
    trend = handlers.scope(_slow_curve, "trend")(x, bound, num_terms)
    log_gain = handlers.scope(_slow_curve, "gain")(x, bound, num_terms)
    season = handlers.scope(_yearly_curve, "season")(phase)
    with handlers.scope(prefix="week"), plate("days", 6):
        week = sample("raw", dist.Normal())
    mean = trend + season + jnp.exp(log_gain) * jnp.append(week, -week.sum())[weekday]
    sample("y", dist.Normal(mean, sample("noise", dist.HalfNormal(0.5))), obs=y)


def tanh_network(x, y, width):
    """Two hidden layers, and a response that is a column."""
    units = x
    for layer, size in enumerate([width, width, 1]):
        units = jnp.tanh(units) if layer else units
        units @= sample(f"layer{layer}", dist.Normal(jnp.zeros((units.shape[1], size))))
    noise = sample("precision", dist.Gamma(3.0)) ** -0.5
    with plate("rows", len(x)):
        sample("y", dist.Normal(units, noise).to_event(1), obs=y)


def relu_network(x, y, width, batch_size):
    """One hidden layer, whose weights share an unknown precision."""
    prior = dist.Normal(0.0, sample("shrinkage", dist.Gamma(2.0, 0.5)) ** -0.5)
    with plate("units", width, dim=-1):
        bias, outgoing = sample("bias", prior), sample("outgoing", prior)
        with plate("features", x.shape[1], dim=-2):
            incoming = sample("incoming", prior)
    noise = sample("precision", dist.Gamma(2.0, 0.5)) ** -0.5
    with plate("rows", len(x), subsample_size=batch_size):
        mean = jax.nn.relu(subsample(x, event_dim=1) @ incoming + bias) @ outgoing
        sample("y", dist.Normal(mean, noise), obs=subsample(y, event_dim=0))


def examples():
    rng = np.random.default_rng(7)
    x = np.linspace(-1, 1, 16)
    y = x + np.sin(4 * x) + rng.normal(0, 0.2, 16)
    features = rng.normal(size=(16, 3))
    response = features[:, 0] * (1 + features[:, 1]) + rng.normal(0, 0.3, 16)
    day = 23 * np.arange(32)
    phase = 2 * np.pi * day / 365
    births = np.cos(phase) - (day % 7 > 4) + rng.normal(0, 0.3, 32)
    return {
        "gp": bf.Model(process_regression, x, y, squared_exponential, 10.0, True),
        "thompson_sampling": bf.Model(process_regression, 4 * x[::2], y[::2], matern, 1.0, False),
        "dais_demo": bf.Model(process_classifier, x, 1 * (rng.logistic(size=16) < y)),
        "sparse_regression": bf.Model(
            sparse_interactions, features, response, {"num_active": 1.0, "shape": 3.0}
        ),
        "hsgp": bf.Model(daily_births, day / 360 - 1, phase, day % 7, births, 1.5, 3),
        "bnn": bf.Model(tanh_network, np.vander(x, 2), y[:, None], 2),
        "stein_bnn/all_rows": bf.Model(relu_network, features[:, :2], response, 2, 16),
    }
