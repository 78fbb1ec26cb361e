"""Families of hard problems with exact answers, each drawn afresh from a seed.

A family is a function of a random generator that returns a model and its log marginal likelihood.
The answers use closed forms and quadrature in NumPy and SciPy alone. Sizes come from a few values,
so that a family is compiled only a few times.
"""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
from numpyro import sample
from scipy import special, stats

import jaxbf as bf

PRIORS = {
    "normal": (dist.Normal, stats.norm),
    "Student-t": (functools.partial(dist.StudentT, 3), stats.t(3)),
    "Cauchy": (dist.Cauchy, stats.cauchy),
    "Laplace": (dist.Laplace, stats.laplace),
    "horseshoe": None,
}


def log_uniform(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_effect(name, kind, scale, shape=()):
    if kind == "horseshoe":
        local = sample(f"{name}_local", dist.HalfCauchy(1.0).expand(shape))
        return scale * local * sample(f"{name}_z", dist.Normal().expand(shape))
    return sample(name, PRIORS[kind][0](0, scale).expand(shape))


def log_prior(kind, values, scale):
    if kind != "horseshoe":
        return PRIORS[kind][1].logpdf(values / scale) - np.log(scale)
    # Carvalho, Polson & Scott (2010), with exp(x) E1(x) expanded where it would overflow.
    x = (values / scale) ** 2 / 2
    near = np.minimum(x, 500)
    scaled = np.where(
        x < 500, np.exp(near) * special.exp1(near), (1 - 1 / (x + 2)) / np.maximum(x, 1)
    )
    return np.log(scaled / scale) - np.log(2 * np.pi**3) / 2


def two_scale_grid(scale, centre, error):
    """Points and log weights that resolve a prior at 0, a likelihood at a centre, and between."""
    around = np.sinh(
        np.linspace(-1, 1, 1201) * np.arcsinh(1e5 * (abs(centre) + error + scale) / scale * 1e3)
    )
    near = np.sinh(np.linspace(-12, 12, 801))
    edges = np.unique(
        [*around * scale / 1e3, *centre + error * near, *np.linspace(0, centre, 1501)]
    )
    return (edges[1:] + edges[:-1]) / 2, np.log(np.diff(edges))


def half_cauchy_grid(scale, low, high, count=401):
    """Values of a scale parameter, and the log of the prior mass of each."""
    logs = np.linspace(np.log(low), np.log(high), count)
    log_prior = stats.halfcauchy.logpdf(np.exp(logs), scale=scale)
    return np.exp(logs), log_prior + logs + np.log(logs[1] - logs[0])


def normal_log_likelihood(count, squares, variance):
    return -(count * np.log(2 * np.pi * variance) + squares / variance) / 2


# --- The prior and the data disagree ---


def known_noise(y, noise, scale, kind):
    sample("y", dist.Normal(sample_effect("effect", kind, scale, y.shape), noise), obs=y)


def effects(rng):
    """One or three effects, each seen once, under a prior up to a million times too narrow."""
    kind, noise = str(rng.choice(list(PRIORS))), log_uniform(rng, 1e-3, 1e3)
    scale = noise * log_uniform(rng, 1e-6 if kind in ("Cauchy", "horseshoe") else 1e-2, 1)
    y = noise * rng.uniform(-7, 7, rng.choice([1, 3]))
    log_ml = 0
    for own in y:
        values, weights = two_scale_grid(scale, own, noise)
        terms = weights + log_prior(kind, values, scale) + stats.norm.logpdf(own, values, noise)
        log_ml += special.logsumexp(terms)
    return bf.Model(known_noise, y, noise, scale, kind), log_ml


def unknown_noise(x, y, scale, noise_scale, kind):
    sigma = sample("sigma", dist.HalfCauchy(noise_scale))
    sample("y", dist.Normal(sample_effect("slope", kind, scale) * x, sigma), obs=y)


def _conflict(rng, kind, size):
    """A prior scale for an effect of this size, often near where the mass changes mode."""
    return size * log_uniform(rng, *((1e-2, 1) if kind in ("normal", "Laplace") else (1e-5, 1)))


def slope_log_ml(x, y, kind, scale, noise_scale):
    best = x @ y / (x @ x)
    rest = np.sum((y - best * x) ** 2)
    sigma, sigma_weights = half_cauchy_grid(
        noise_scale, 0.02 * np.sqrt(rest / len(y)), 300 * abs(y).max()
    )
    values, weights = two_scale_grid(scale, best, np.sqrt(rest / len(y) / (x @ x)))
    squares = rest + (x @ x) * (values[:, None] - best) ** 2
    terms = normal_log_likelihood(len(y), squares, sigma**2) + sigma_weights
    return special.logsumexp(terms + (weights + log_prior(kind, values, scale))[:, None])


def slopes(rng):
    """A mean or a slope far out in its prior, which a large noise can explain instead."""
    kind, count, noise = (
        str(rng.choice(list(PRIORS))),
        rng.choice([8, 30]),
        log_uniform(rng, 1e-3, 1e3),
    )
    x = (
        np.ones(count)
        if rng.random() < 0.5
        else rng.normal(size=count) * log_uniform(rng, 1e-3, 1e3)
    )
    slope = rng.choice([-1, 1]) * noise / abs(x).mean() * log_uniform(rng, 1, 300)
    y = slope * x + noise * rng.normal(size=count)
    scales = _conflict(rng, kind, abs(slope)), noise * log_uniform(rng, 0.1, 100)
    return bf.Model(unknown_noise, x, y, *scales, kind), slope_log_ml(x, y, kind, *scales)


def _hierarchy_log_ml(y, noise, kind, scale, group_scale):
    """Of (group, row) data with known noise, a grand mean and normal group effects."""
    means, error = y.mean(axis=1), noise**2 / y.shape[1]
    within = normal_log_likelihood(y.size - len(y), np.sum((y - means[:, None]) ** 2), noise**2)
    tau, tau_weights = half_cauchy_grid(
        group_scale, 1e-5 * min(noise, group_scale), 300 * abs(y).max(), 601
    )
    values, weights = two_scale_grid(scale, means.mean(), means.std() / len(y) ** 0.5)
    squares = len(y) * (means.var() + (values[:, None] - means.mean()) ** 2)
    terms = normal_log_likelihood(len(y), squares, tau**2 + error) + tau_weights
    between = special.logsumexp(terms + (weights + log_prior(kind, values, scale))[:, None])
    return within + between - len(y) / 2 * np.log(y.shape[1])


def _grouped(rng, kinds, sizes):
    kind, noise = str(rng.choice(kinds)), log_uniform(rng, 1e-2, 1e2)
    tau, count = noise * log_uniform(rng, 0.3, 1.5), rng.choice(sizes)
    mean = rng.choice([-1, 1]) * tau * log_uniform(rng, 1, 100)
    y = mean + tau * rng.normal(size=(count, 1)) + noise * rng.normal(size=(count, 3))
    return y, noise, kind, _conflict(rng, kind, abs(mean)), tau * log_uniform(rng, 0.3, 30)


def mixed_formulas(rng):
    """A grand mean far out in its prior, which large group effects can explain instead."""
    y, noise, kind, scale, group_scale = given = _grouped(rng, list(PRIORS)[:4], [6, 20])
    frame = pd.DataFrame({"y": y.ravel(), "g": np.repeat(np.arange(len(y)), 3)})
    family = {"Student-t": "student_t(3, ", "Laplace": "double_exponential("}.get(
        kind, f"{kind.lower()}("
    )
    priors = {
        "Intercept": f"{family}0, scale)",
        "sd": "cauchy(0, group_scale)",
        "sigma": "exponential(1)",
    }
    inputs = {"scale": scale, "group_scale": group_scale}
    model = bf.formula("y ~ 1 + (1 | g)", frame, priors=priors, inputs=inputs)
    return model.fix(sigma=noise), _hierarchy_log_ml(*given)


def hierarchy(y, noise, kind, scale, group_scale):
    mean, tau = sample_effect("mean", kind, scale), sample("tau", dist.HalfCauchy(group_scale))
    groups = sample("groups", dist.Normal(mean, tau).expand([len(y)]))
    sample("y", dist.Normal(groups[:, None], noise), obs=y)


def hierarchies(rng):
    """The same, written by hand, with every group effect a parameter."""
    given = _grouped(rng, list(PRIORS), [6, 36])
    return bf.Model(hierarchy, *given), _hierarchy_log_ml(*given)


# --- Many narrow modes ---


def _linear_log_ml(designs, y, prior_sd, noise):
    """Of y ~ N(design @ b, noise) with b ~ N(0, prior_sd), for (..., row, column) designs."""
    gram = designs.swapaxes(-1, -2) @ designs / noise**2 + np.eye(designs.shape[-1]) / prior_sd**2
    scores = y @ designs / noise**2
    gain = np.sum(scores * np.linalg.solve(gram, scores[..., None])[..., 0], axis=-1)
    volume = np.linalg.slogdet(gram)[1] + 2 * designs.shape[-1] * np.log(prior_sd)
    return stats.norm.logpdf(y, 0, noise).sum() + (gain - volume) / 2


def orbit(t, y, longest, prior_sd, noise):
    phase = 2 * np.pi * t / sample("period", dist.LogUniform(1.0, longest))
    a, b, c = sample("weights", dist.Normal(0, prior_sd).expand([3]))
    sample("y", dist.Normal(a * jnp.sin(phase) + b * jnp.cos(phase) + c, noise), obs=y)


def periods(rng):
    """A signal of unknown period at uneven times, from absent to strong."""
    span, noise = log_uniform(rng, 30, 1000), log_uniform(rng, 1e-2, 1e2)
    t = np.sort(rng.uniform(0, span, 40)) - span * rng.choice([0, 0.5])
    size = noise * rng.choice([0, 1, 1, 1]) * log_uniform(rng, 0.5, 6)
    y = size * np.sin(2 * np.pi * t / log_uniform(rng, 1.05, span) + rng.uniform(0, 7))
    y, prior_sd = y + noise * rng.normal(size=40), noise * log_uniform(rng, 1, 10)
    edges = np.linspace(1 / span, 1, int(span * 120) + 2000)
    terms = []
    for own in np.array_split((edges[1:] + edges[:-1]) / 2, 20):
        phase = 2 * np.pi * own[:, None] * t
        designs = np.stack([np.sin(phase), np.cos(phase), np.ones_like(phase)], axis=-1)
        terms += [*_linear_log_ml(designs, y, prior_sd, noise) - np.log(own)]
    log_ml = special.logsumexp(terms) + np.log((edges[1] - edges[0]) / np.log(span))
    return bf.Model(orbit, t, y, span, prior_sd, noise), log_ml


CHANNELS = np.arange(200.0)


def spectrum(y, width, prior_sd):
    place = sample("place", dist.Uniform(0, 200))
    height, level = sample("weights", dist.Normal(0, prior_sd).expand([2]))
    sample(
        "y", dist.Normal(level + height * jnp.exp(-(((CHANNELS - place) / width) ** 2) / 2)), obs=y
    )


def lines(rng):
    """One narrow line at an unknown place, in a spectrum that has up to two."""
    width, prior_sd, y = log_uniform(rng, 0.5, 4), log_uniform(rng, 3, 30), rng.normal(size=200)

    def shapes(places):
        return np.exp(-(((CHANNELS - places[:, None]) / width) ** 2) / 2)

    count = rng.integers(3)
    y += rng.uniform(2, 9, count) @ shapes(rng.uniform(0, 200, count))
    columns = shapes((np.arange(20_000) + 0.5) / 100)
    terms = _linear_log_ml(np.stack([columns, np.ones_like(columns)], axis=-1), y, prior_sd, 1)
    return bf.Model(spectrum, y, width, prior_sd), special.logsumexp(terms) - np.log(len(terms))


# --- Steps ---


def switching(y, count, rate):
    places = sample("places", dist.Uniform(0, len(y)).expand([count]))
    means = sample("means", dist.Exponential(rate).expand([count + 1]))
    stage = jnp.sum(places < np.arange(len(y))[:, None], axis=1)
    sample("y", dist.Poisson(means[stage]), obs=y)


def change_points(rng):
    """Counts whose rate changes once or twice, or not at all."""
    size, count, mean = 60, int(rng.integers(1, 3)), log_uniform(rng, 0.5, 50)
    stage = np.sum(rng.uniform(0, size, rng.integers(3)) < np.arange(size)[:, None], axis=1)
    y = rng.poisson(mean * np.exp(0.7 * rng.normal(size=3))[stage])
    # A place in (k - 1, k) leaves k counts before it.
    cuts = np.sort(list(itertools.product(range(1, size + 1), repeat=count)), axis=1)
    cuts = np.pad(cuts, ((0, 0), (1, 1)), constant_values=(0, size))
    totals, lengths = np.diff(np.append(0, np.cumsum(y))[cuts]), np.diff(cuts)
    terms = special.gammaln(totals + 1) - (totals + 1) * np.log(lengths + 1 / mean) - np.log(mean)
    log_ml = special.logsumexp(terms.sum(axis=1)) - np.log(len(cuts)) - special.gammaln(y + 1).sum()
    return bf.Model(switching, y, count, 1 / mean), log_ml


# --- Exchangeable labels ---


def components(y, count, prior_sd):
    weights = sample("weights", dist.Dirichlet(np.full(count, 2.0)))
    means = sample("means", dist.Normal(0, prior_sd).expand([count]))
    sample("y", dist.MixtureSameFamily(dist.Categorical(weights), dist.Normal(means)), obs=y)


def mixtures(rng):
    """Two to four normal components. The answer is a sum over every allocation of the data."""
    count, gap = int(rng.integers(2, 5)), log_uniform(rng, 1, 15)
    size, prior_sd = {2: 16, 3: 11, 4: 9}[count], gap * count * log_uniform(rng, 0.5, 3)
    y = gap * (rng.integers(count, size=size) - (count - 1) / 2) + rng.normal(size=size)
    members = np.indices((count,) * size, np.int8).reshape(size, -1).T
    terms = special.gammaln(2 * count) - special.gammaln(2 * count + size)
    for label in range(count):
        number, total = (members == label).sum(axis=1), (members == label) @ y
        gain = 1 + number * prior_sd**2
        terms += special.gammaln(2 + number) + ((prior_sd * total) ** 2 / gain - np.log(gain)) / 2
    return bf.Model(components, y, count, prior_sd), special.logsumexp(terms) + stats.norm.logpdf(
        y
    ).sum()


FAMILIES = {
    "effects": effects,
    "slopes": slopes,
    "mixed formulas": mixed_formulas,
    "hierarchies": hierarchies,
    "periods": periods,
    "lines": lines,
    "change points": change_points,
    "mixtures": mixtures,
}


def problem(family, seed):
    """A family's model and its answer."""
    return FAMILIES[family](np.random.default_rng([list(FAMILIES).index(family), seed]))
