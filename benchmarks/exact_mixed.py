"""Mixed models of each family whose marginal likelihoods are known, by quadrature in SciPy.

Each has 48 groups of 8 rows, and a slope with the prior N(0, ``width``), which its null lacks.
"""

import functools

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from scipy import special, stats

import jaxbf as bf

NUM_GROUPS, NUM_ROWS = 48, 8
X = np.resize([-0.5, 0.5], NUM_ROWS)
GROUP = np.repeat(np.arange(NUM_GROUPS), NUM_ROWS)
# Each family's NumPyro distribution and SciPy's log density at a predictor, and its draws.
FAMILIES = {
    "bernoulli": (
        lambda eta: dist.Bernoulli(logits=eta),
        lambda y, eta: special.log_expit((2 * y - 1) * eta),
        lambda rng, eta: 1 * (rng.logistic(eta) > 0),
    ),
    "poisson": (
        lambda eta: dist.Poisson(np.e**eta),
        lambda y, eta: stats.poisson.logpmf(y, np.exp(eta)),
        lambda rng, eta: rng.poisson(np.exp(eta)),
    ),
    "negbinomial": (
        lambda eta: dist.NegativeBinomial2(np.e**eta, 3.0),
        lambda y, eta: stats.nbinom.logpmf(y, 3, 3 / (3 + np.exp(eta))),
        lambda rng, eta: rng.negative_binomial(3, 3 / (3 + np.exp(eta))),
    ),
    "student": (
        lambda eta: dist.StudentT(4.0, eta, 1.0),
        lambda y, eta: stats.t.logpdf(y - eta, 4),
        lambda rng, eta: eta + rng.standard_t(4, eta.shape),
    ),
    "shifted_lognormal": (
        lambda eta: dist.TransformedDistribution(
            dist.LogNormal(eta, 1.0),
            dist.transforms.AffineTransform(0.3, 1, dist.constraints.positive),
        ),
        lambda y, eta: stats.norm.logpdf(np.log(y - 0.3) - eta) - np.log(y - 0.3),
        lambda rng, eta: 0.3 + rng.lognormal(eta),
    ),
    "lognormal": (
        lambda eta: dist.LogNormal(eta, 1.0),
        lambda y, eta: stats.norm.logpdf(np.log(y) - eta) - np.log(y),
        lambda rng, eta: rng.lognormal(eta),
    ),
}


@functools.cache
def responses(family):
    """(group, row) data, with group effects that are barely to be seen for the last family."""
    rng, sd = np.random.default_rng(3), 0.15 if family == "lognormal" else 0.7
    return FAMILIES[family][2](rng, 0.4 + 0.2 * X + rng.normal(0, sd, (NUM_GROUPS, 1)))


def by_hand(family):
    """y ~ x + (1 | group) in NumPyro, where no quadrature is used. ``share`` scales the width."""

    def model(width=1.0, share=1.0):
        intercept = numpyro.sample("intercept", dist.Normal(0, 1))
        slope = numpyro.sample("slope", dist.Normal(0, share * width))
        sd = numpyro.sample("sd", dist.HalfNormal(1))
        z = numpyro.sample("z", dist.Normal().expand([NUM_GROUPS]))
        eta = intercept + sd * z[GROUP] + slope * np.tile(X, NUM_GROUPS)
        numpyro.sample("y", FAMILIES[family][0](eta), obs=responses(family).ravel())

    return bf.Model(model)


def as_formula(family):
    """The same model, with the family's own parameters fixed as above."""
    frame = pd.DataFrame({"y": responses(family).ravel(), "x": np.tile(X, NUM_GROUPS), "g": GROUP})
    priors = {"Intercept": "normal(0, 1)", "b": "normal(0, width)", "sd": "normal(0, 1)"}
    own = {"negbinomial": {"shape": 3}, "student": {"sigma": 1, "nu": 4}, "lognormal": {"sigma": 1}}
    own["shifted_lognormal"] = {"sigma": 1, "ndt": 0.3}
    model = bf.formula("y ~ x + (1 | g)", frame, family=family, priors=priors, inputs={"width": 1})
    return model.fix(**own.get(family, {}))


SLOPES = np.linspace(-1.5, 1.5, 151)


@functools.cache
def _given_slopes(family):
    """The log marginal likelihood at each of `SLOPES`, by the trapezoid rule in the rest."""
    means, (z, step) = np.linspace(-9, 9, 1801), np.linspace(-8, 8, 81, retstep=True)
    intercepts, log_sds = np.linspace(-0.4, 1.2, 49), np.linspace(-9, 1, 126)
    sds, y = np.exp(log_sds), responses(family)[:, :, None]
    log_prior = stats.norm.logpdf(intercepts)[:, None] + stats.halfnorm.logpdf(sds) + log_sds
    # The weights that take a group's likelihood over its mean to its integral over z.
    places = np.clip((intercepts[:, None, None] + sds[:, None] * z + 9) * 100, 1, 1798).reshape(
        -1, 81
    )
    weights, rows = np.zeros((len(places), len(means))), np.arange(len(places))[:, None]
    nearest, mass = np.rint(places).astype(int), stats.norm.pdf(z) * step
    gap = places - nearest
    for shift, share in enumerate([gap * (gap - 1) / 2, 1 - gap**2, gap * (gap + 1) / 2]):
        np.add.at(weights, (rows, nearest + shift - 1), share * mass)
    found = []
    for slope in SLOPES:
        heights = FAMILIES[family][1](y, means + slope * X[:, None]).sum(axis=1)
        tops = heights.max(axis=1)
        by_group = np.log(np.maximum(weights @ np.exp(heights.T - tops), 1e-300)) + tops
        found.append(special.logsumexp(by_group.sum(axis=1) + log_prior.ravel()))
    return np.array(found) + np.log((intercepts[1] - intercepts[0]) * (log_sds[1] - log_sds[0]))


def log_ml(family, width):
    """With a width of 0, that of the null."""
    if not width:
        return _given_slopes(family)[len(SLOPES) // 2]
    heights = _given_slopes(family) + stats.norm.logpdf(SLOPES, 0, width)
    return special.logsumexp(heights) + np.log(SLOPES[1] - SLOPES[0])
