"""Regressions and hierarchical models of counts."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import expit
from numpyro import deterministic, handlers, plate, sample, subsample
from numpyro.infer.reparam import LocScaleReparam

import jaxbf as bf


def unknown_mean(y):
    sample("y", dist.Normal(sample("mean", dist.Normal()), 1.0), obs=y)


def batting(hits, tries, pooling):
    players = plate("players", len(hits))
    if pooling == "complete":
        given = {"probs": sample("rate", dist.Uniform())}
    elif pooling == "logit":
        prior = dist.Normal(sample("centre", dist.Normal(-1)), sample("spread", dist.HalfCauchy()))
        with players:
            given = {"logits": sample("log_odds", prior)}
    else:
        prior = dist.Uniform()
        if pooling == "beta":
            mean, size = sample("mean", dist.Uniform()), sample("size", dist.Pareto(1.0, 1.5))
            prior = dist.BetaProportion(mean, size)
        with players:
            given = {"probs": sample("rate", prior)}
    with players:
        sample("hits", dist.Binomial(tries, **given), obs=hits)


def logistic(x, y, batch_size=None):
    """The plate could subsample, the prior's mean is a scalar, and the response may be boolean."""
    weights = sample("weights", dist.MultivariateNormal(0.0, jnp.eye(x.shape[1])))
    with plate("rows", len(x), subsample_size=batch_size):
        logits = subsample(x, event_dim=1) @ weights
        sample("y", dist.Bernoulli(logits=logits), obs=subsample(y, event_dim=0))


def horseshoe(x, y, is_binary):
    overall = sample("overall", dist.HalfCauchy(jnp.ones(1)))
    local = sample("local", dist.HalfCauchy(jnp.ones(x.shape[1])))
    raw = sample("raw", dist.Normal(jnp.zeros(x.shape[1])))
    mean = x @ deterministic("weights", overall * local * raw)
    if is_binary:
        sample("y", dist.Bernoulli(logits=mean), obs=y)
    else:
        sample("y", dist.Normal(mean, sample("precision", dist.Gamma(3.0)) ** -0.5), obs=y)


def excess_zeros(x, counts):
    prior = dist.Normal().expand([x.shape[1]]).to_event(1)
    absent, rate = expit(x @ sample("absence", prior)), jnp.exp(x @ sample("abundance", prior))
    with plate("rows", len(x)):
        sample("counts", dist.ZeroInflatedPoisson(absent, rate), obs=counts)


def admissions(department, male, applied, admitted):
    """An intercept and a slope for each department, which are correlated."""
    average = sample("average", dist.Normal(0.0, jnp.array([3.0, 1.0])))
    spread = sample("spread", dist.HalfNormal(jnp.ones(2)))
    root = sample("root", dist.LKJCholesky(2, 2.0))
    raw = sample("raw", dist.Normal(jnp.zeros((np.unique(department).size, 2))))
    intercept, slope = (average + spread * (raw @ root.T))[department].T
    sample("admitted", dist.Binomial(applied, logits=intercept + slope * male), obs=admitted)


@handlers.reparam(
    config=dict.fromkeys(["region", "district", "by_age", "trend", "shock"], LocScaleReparam(0))
)
def death_rates(age, place, year, region_of, at_risk, deaths):
    """Nested places, and random walks over ages and years, each on its own plate's axis."""
    num_ages, num_years = np.unique(age).size, np.unique(year).size
    spread = sample("spread", dist.HalfNormal(jnp.ones(5)))
    with plate("regions", np.unique(region_of).size, dim=-2):
        region = sample("region", dist.Normal(0.0, spread[0]))
    with plate("districts", len(region_of), dim=-2):
        district = sample("district", dist.Normal(region[region_of], spread[1]))
    is_youngest = (jnp.arange(num_ages) == 0)[:, None, None]
    with plate("ages", num_ages, dim=-3):
        by_age = sample("by_age", dist.Normal(0.0, jnp.where(is_youngest, 5.0, spread[2])))
        trend = sample("trend", dist.Normal(0.0, jnp.where(is_youngest, 5.0, spread[3])))
    with plate("years", num_years - 1, dim=-1):
        shock = sample("shock", dist.Normal(0.0, spread[4]))
    lines = jnp.cumsum(by_age + trend * jnp.arange(num_years), axis=0)
    table = lines + district + jnp.cumulative_sum(shock, include_initial=True)
    with plate("cells", len(deaths)):
        sample("deaths", dist.Binomial(at_risk, logits=table[age, place, year]), obs=deaths)


def examples():
    rng = np.random.default_rng(6)
    tries = np.full(8, 40.0)
    season = bf.Model(batting, rng.binomial(40, rng.beta(20, 55, 8)) * 1.0, tries, "complete")
    x = rng.normal(size=(24, 3))
    signal = x @ [1.2, -0.6, 0.0]
    binary = rng.logistic(size=24) < signal
    counts = rng.poisson(np.exp(signal / 2)) * rng.binomial(1, 0.7, 24)
    department, male = np.divmod(np.arange(8), 2)
    admitted = rng.binomial(50, 0.7 - 0.15 * department)
    age, place, year = np.indices((3, 4, 3)).reshape(3, -1)
    deaths = rng.binomial(60, 0.04 * 2**age)
    return {
        "minipyro": bf.Model(unknown_mean, rng.normal(2, 1, 15)),
        **{
            f"baseball/{pooling}": season.with_inputs(pooling=pooling)
            for pooling in ("complete", "none", "beta", "logit")
        },
        "covtype": bf.Model(logistic, x, binary),
        "proportion_test": bf.Model(logistic, 1.0 * (x > [-np.inf, 0, 0]), 1 * binary),
        "hmcecs/all_rows": bf.Model(logistic, x, 1.0 * binary, batch_size=24),
        "horseshoe_regression/normal": bf.Model(horseshoe, x, rng.normal(signal, 0.5), False),
        "horseshoe_regression/binary": bf.Model(horseshoe, x, 1 * binary, True),
        "zero_inflated_poisson": bf.Model(excess_zeros, x, counts),
        "ucbadmit": bf.Model(admissions, department, male, np.full(8, 50), admitted),
        "mortality": bf.Model(death_rates, age, place, year, [0, 0, 1, 1], np.full(36, 60), deaths),
    }
