"""Models of many shapes whose marginal likelihoods are known, from closed forms or quadrature.

Each takes one prior setting, ``width``, which a grid can vary. The answers use SciPy alone.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

from benchmarks import models

RNG = np.random.default_rng(0)


class Case(NamedTuple):
    """A model, its log marginal likelihood by ``width``, and a point null with its own."""

    shape: str
    fn: Callable
    log_ml: Callable
    null: dict | None = None
    null_log_ml: float | None = None
    well_behaved: bool = True


def integral(log_density, *ranges, count=2001):
    """The log integral over a box, by the midpoint rule."""
    axes = [low + (np.arange(count) + 0.5) * (high - low) / count for low, high in ranges]
    volume = np.prod([axis[1] - axis[0] for axis in axes])
    return special.logsumexp(log_density(*np.meshgrid(*axes, sparse=True))) + np.log(volume)


def coin(width=1.0):
    models.coin(9, 10, width, 1.0)


COUNTS = np.array([0, 1, 0, 3, 2])


def rare_events(width=1.0):
    first = numpyro.sample("first", dist.Gamma(0.6, width))
    rest = numpyro.sample("rest", dist.Gamma(0.6, width).expand([4]))
    numpyro.sample("y", dist.Poisson(jnp.append(rest, first)), obs=COUNTS)


def rare_events_log_ml(width, counts=COUNTS):
    return stats.nbinom.logpmf(counts, 0.6, width / (1 + width)).sum()


VOTES = np.array([7, 0, 2, 12, 1, 0])


def votes(width=1.0):
    shares = numpyro.sample("shares", dist.Dirichlet(width * jnp.ones(6)))
    numpyro.sample("y", dist.Multinomial(22, shares), obs=VOTES)


def cauchy(width=1.0):
    first = numpyro.sample("first", dist.Cauchy(0, width))
    rest = numpyro.sample("rest", dist.Cauchy(0, width).expand([2]))
    numpyro.sample("y", dist.Cauchy(jnp.append(first, rest), 2), obs=np.array([1.0, -2, 0.5]))


DOSE, DIED = np.array([-0.86, -0.3, -0.05, 0.73]), np.array([0, 1, 3, 5])


def bioassay(width=1.0):
    a, b = numpyro.sample("a", dist.Normal(0, 2)), numpyro.sample("b", dist.Normal(0, 8 * width))
    numpyro.sample("y", dist.Binomial(5, logits=a + b * DOSE), obs=DIED)


def bioassay_joint(a, b):
    chance = special.expit(a[..., None] + b[..., None] * DOSE)
    return stats.norm.logpdf(a, 0, 2) + stats.binom.logpmf(DIED, 5, chance).sum(axis=-1)


DESIGN = RNG.normal(size=(30, 9)) + RNG.normal(size=(30, 1))
RESPONSE = DESIGN @ RNG.normal(0, 0.4, 9) + RNG.normal(size=30)


def regression(width=1.0):
    sigma = jnp.sqrt(numpyro.sample("variance", dist.InverseGamma(2, 2)))
    effect = numpyro.sample("effect", dist.Normal(0, sigma * width))
    rest = numpyro.sample("rest", dist.Normal(0, sigma * width).expand([8]))
    numpyro.sample("y", dist.Normal(DESIGN @ jnp.append(effect, rest), sigma), obs=RESPONSE)


def regression_log_ml(width, design=DESIGN):
    return stats.multivariate_t(shape=np.eye(30) + width**2 * design @ design.T, df=4).logpdf(
        RESPONSE
    )


def banana(width=1.0):
    x, z = numpyro.sample("x", dist.Normal(0, width)), numpyro.sample("z", dist.Normal())
    numpyro.sample("y", dist.Normal(z + x**2, 0.5), obs=0.0)


def banana_log_ml(width):
    return integral(
        lambda x: stats.norm.logpdf(x, 0, width) + stats.norm.logpdf(x**2, 0, 1.25**0.5), (-6, 6)
    )


def funnel(width=1.0):
    """The funnel is in the likelihood, where no site can be non-centred."""
    bounds = np.array([4.0] + [30.0] * 15)
    x = numpyro.sample("x", dist.Uniform(-bounds, bounds))
    rest = dist.Normal(0, jnp.exp(x[0] / 2)).log_prob(x[1:])
    numpyro.factor("likelihood", dist.Normal(0, width).log_prob(x[0]) + rest.sum())


def funnel_log_ml(width):
    def marginal(x):
        return stats.norm.logpdf(x, 0, width) + 15 * np.log(
            special.erf(30 / np.sqrt(2 * np.exp(x)))
        )

    return integral(marginal, (-4, 4)) - np.log(8) - 15 * np.log(60)


def schools(width=1.0):
    models.eight_schools(5 * width)


def centred_schools(width=1.0):
    models.eight_schools(5 * width, centred=True)


def hierarchy_log_ml(y, errors, mean_sd, scale_prior):
    """Of y ~ N(mean + scale * z, errors), with the mean ~ N(0, mean_sd) integrated exactly."""

    def marginal(log_scale):
        variance = errors**2 + np.exp(2 * log_scale[:, None])
        gain = 1 + mean_sd**2 * np.sum(1 / variance, axis=1)
        shared = (mean_sd * np.sum(y / variance, axis=1)) ** 2 / gain - np.log(gain)
        alone = stats.norm.logpdf(y, 0, np.sqrt(variance)).sum(axis=1)
        return alone + shared / 2 + scale_prior.logpdf(np.exp(log_scale)) + log_scale

    return integral(marginal, (-25, 10))


def schools_log_ml(width, mean_sd=5):
    prior = stats.halfcauchy(scale=5 * width)
    return hierarchy_log_ml(models.SCHOOL_EFFECTS, models.SCHOOL_ERRORS, mean_sd, prior)


GROUP_MEANS = RNG.normal(0.2, 1.1, 100)


def groups(width=1.0):
    mean = numpyro.sample("mean", dist.Normal())
    scale = numpyro.sample("scale", dist.HalfNormal(width))
    effects = numpyro.sample("effects", dist.Normal(mean, scale).expand([100]))
    numpyro.sample("y", dist.Normal(effects, 0.5), obs=GROUP_MEANS)


def groups_log_ml(width, mean_sd=1):
    return hierarchy_log_ml(GROUP_MEANS, np.full(100, 0.5), mean_sd, stats.halfnorm(scale=width))


FAILURES = np.array([5, 1, 5, 14, 3, 19, 1, 1, 4, 22])
HOURS = np.array([94.3, 15.7, 62.9, 126, 5.24, 31.4, 1.05, 1.05, 2.1, 10.5])


def pumps(width=1.0):
    """Gaver & O'Muircheartaigh's (1987) failure counts, as a centred gamma hierarchy.

    Its prior is a funnel that reaches beyond floating point.
    """
    shape = numpyro.sample("shape", dist.Exponential(1 / width))
    rate = numpyro.sample("rate", dist.Exponential(1.0))
    each = numpyro.sample("each", dist.Gamma(shape, rate).expand([10]))
    numpyro.sample("y", dist.Poisson(each * HOURS), obs=FAILURES)


def pumps_joint(log_shape, rate, width):
    shape, chance = np.exp(log_shape), rate[..., None] / (rate[..., None] + HOURS)
    prior = stats.expon.logpdf(shape, scale=width) + log_shape
    return prior + stats.nbinom.logpmf(FAILURES, shape[..., None], chance).sum(axis=-1)


def pumps_log_ml(width):
    return integral(
        lambda a, b: pumps_joint(a, np.exp(b), width) - np.exp(b) + b, (-6, 3), (-9, 4), count=201
    )


def two_modes(width=1.0):
    x = numpyro.sample("x", dist.Normal(1, 3 * width))
    numpyro.sample("y", dist.Normal(x**2, 0.7), obs=9.0)


def two_modes_log_ml(width):
    return integral(
        lambda x: stats.norm.logpdf(x, 1, 3 * width) + stats.norm.logpdf(9, x**2, 0.7), (-6, 6)
    )


def mixture(width=1.0):
    models.mixture(5 * width)


MANY_COUNTS = RNG.poisson(RNG.gamma(40, 1 / 8, 1000))


def thousand(width=1.0):
    rates = numpyro.sample("rates", dist.Gamma(40, 8 * width**0.01).expand([1000]))
    numpyro.sample("y", dist.Poisson(rates), obs=MANY_COUNTS)


def thousand_log_ml(width):
    return stats.nbinom.logpmf(MANY_COUNTS, 40, 1 / (1 + 1 / (8 * width**0.01))).sum()


CASES = {
    "coin": Case(
        "1-D, bounded",
        coin,
        lambda width: stats.betabinom.logpmf(9, 10, width, 1),
        {"theta": 0.5},
        stats.binom.logpmf(9, 10, 0.5),
    ),
    "bioassay": Case(
        "2-D, skewed",
        bioassay,
        lambda width: integral(
            lambda a, b: bioassay_joint(a, b) + stats.norm.logpdf(b, 0, 8 * width),
            (-10, 12),
            (-15, 70),
            count=201,
        ),
        {"a": 0},
        integral(lambda b: bioassay_joint(0 * b, b) + stats.norm.logpdf(b, 0, 8), (-15, 70))
        - stats.norm.logpdf(0, 0, 2),
    ),
    "banana": Case(
        "2-D, curved", banana, banana_log_ml, {"x": 0}, stats.norm.logpdf(0, 0, 1.25**0.5)
    ),
    "cauchy": Case(
        "3-D, heavy-tailed",
        cauchy,
        lambda width: stats.cauchy.logpdf([1, -2, 0.5], 0, 2 + width).sum(),
        {"first": 0},
        stats.cauchy.logpdf([1, -2, 0.5], 0, [2, 3, 3]).sum(),
    ),
    "rare events": Case(
        "5-D, skewed",
        rare_events,
        rare_events_log_ml,
        {"first": 1},
        rare_events_log_ml(1, COUNTS[:4]) + stats.poisson.logpmf(2, 1),
    ),
    "votes": Case(
        "5-D, simplex",
        votes,
        lambda width: stats.dirichlet_multinomial.logpmf(VOTES, np.full(6, width), 22),
    ),
    "regression": Case(
        "10-D, correlated",
        regression,
        regression_log_ml,
        {"effect": 0},
        regression_log_ml(1, DESIGN[:, 1:]),
    ),
    "schools": Case("10-D, non-centred", schools, schools_log_ml, {"mu": 0}, schools_log_ml(1, 0)),
    "centred schools": Case(
        "10-D, centred", centred_schools, schools_log_ml, {"mu": 0}, schools_log_ml(1, 0)
    ),
    "pumps": Case(
        "12-D, centred gamma",
        pumps,
        pumps_log_ml,
        {"rate": 1},
        integral(lambda a: pumps_joint(a, np.ones(1), 1), (-6, 3)),
        well_behaved=False,
    ),
    "funnel": Case("16-D, funnel", funnel, funnel_log_ml, well_behaved=False),
    "groups": Case("102-D, centred", groups, groups_log_ml, {"mean": 0}, groups_log_ml(1, 0)),
    "thousand": Case("1,000-D, skewed", thousand, thousand_log_ml),
    "two modes": Case("1-D, two modes", two_modes, two_modes_log_ml, well_behaved=False),
    "mixture": Case(
        "3-D, six modes", mixture, lambda w: models.mixture_log_ml(5 * w), well_behaved=False
    ),
}
