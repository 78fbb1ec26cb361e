"""Small models, and their answers by SciPy. Nothing here shares arithmetic with jaxbf."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import integrate, stats

from benchmarks.models import SCHOOL_EFFECTS, SCHOOL_ERRORS

Y = np.array([1.3, 0.2, 2.1, 0.9, -0.4, 1.7, 1.1, 0.6])


def agrees(result, truth, *, ceiling=0.02, reference_error=1e-5):
    """Reliable, within four standard errors, and with a standard error under the ceiling."""
    value = result.log_ml if getattr(result, "log_bf", None) is None else result.log_bf
    assert np.all(result.reliable), result.problems
    assert np.all(result.mcse <= ceiling)
    scores = np.abs(value - np.asarray(truth)) / np.hypot(result.mcse, reference_error)
    assert np.max(scores) < 4, (value, truth, result.mcse)


def normal_mean(y=Y, location=0.0, scale=1.0):
    mean = numpyro.sample("mean", dist.Normal(location, scale))
    numpyro.sample("y", dist.Normal(mean, 1), obs=y)


def normal_mean_log_ml(y=Y, location=0.0, scale=1.0):
    return stats.multivariate_normal(np.full(len(y), location), np.eye(len(y)) + scale**2).logpdf(y)


def mean_by_quadrature(prior, low=-12, high=12):
    """log Z of Y ~ N(mean, 1) under a SciPy prior."""
    low, high = max(low, prior.support()[0]), min(high, prior.support()[1])
    means = np.linspace(low, high, 20_001)
    joint = prior.pdf(means) * stats.norm.pdf(Y[:, None], means).prod(axis=0)
    return np.log(integrate.simpson(joint, x=means))


def schools_log_ml(tau_scale):
    def joint(log_tau):
        covariance = np.diag(SCHOOL_ERRORS**2 + np.exp(2 * log_tau)) + 25
        prior = stats.halfcauchy.pdf(np.exp(log_tau), scale=tau_scale) * np.exp(log_tau)
        return 1e13 * prior * stats.multivariate_normal(np.zeros(8), covariance).pdf(SCHOOL_EFFECTS)

    return np.log(integrate.quad(joint, -20, 8, points=[0, 2])[0] / 1e13)


def two_modes(weight=0.3):
    """Narrow modes at -6 and 6, of which the first has ``weight`` of the likelihood."""
    x = numpyro.sample("x", dist.Normal(0, 5))
    mixing = dist.Categorical(
        probs=np.array([1.0, 0.0]) * weight + np.array([0.0, 1.0]) * (1 - weight)
    )
    numpyro.sample(
        "y", dist.MixtureSameFamily(mixing, dist.Normal(x * np.array([-1, 1]), 0.1)), obs=6.0
    )
