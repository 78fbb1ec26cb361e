"""Ten models in the manner of NumPyro's own examples, by the bridge and by a thermodynamic path.

    python -m benchmarks.gallery

Nothing in them is written for jaxbf. The data are simulated.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from numpyro.distributions import transforms
from numpyro.infer.reparam import LocScaleReparam, TransformReparam

import jaxbf as bf


def batting(at_bats, hits=None):
    average = numpyro.sample("average", dist.Uniform(0, 1))
    weight = numpyro.sample("weight", dist.Pareto(1, 1.5))
    with numpyro.plate("players", at_bats.shape[0]):
        skill = numpyro.sample("skill", dist.Beta(average * weight, (1 - average) * weight))
        return numpyro.sample("hits", dist.Binomial(at_bats, probs=skill), obs=hits)


@numpyro.handlers.reparam(config={"county": LocScaleReparam(0), "slope": TransformReparam()})
def radon(county, floor, num_counties, level=None):
    mean = numpyro.sample("mean", dist.Normal(0, 5))
    spread = numpyro.sample("spread", dist.HalfNormal(1))
    shift = transforms.AffineTransform(-0.5, 2.0)
    slope = numpyro.sample("slope", dist.TransformedDistribution(dist.Normal(), shift))
    with numpyro.plate("counties", num_counties):
        base = numpyro.sample("county", dist.Normal(mean, spread))
    noise = numpyro.sample("noise", dist.Exponential(1))
    with numpyro.plate("houses", len(county)):
        numpyro.sample("level", dist.Normal(base[county] + slope * floor, noise), obs=level)


def autoregression(y):
    weights = numpyro.sample("weights", dist.Normal(0, 0.5).expand([2]).to_event(1))
    drift = numpyro.sample("drift", dist.Normal())
    noise = numpyro.sample("noise", dist.HalfNormal())

    def step(lags, _):
        now = numpyro.sample("y", dist.Normal(drift + weights @ lags, noise))
        return jnp.array([now, lags[0]]), None

    with numpyro.handlers.condition(data={"y": y[2:]}):
        scan(step, jnp.array([y[1], y[0]]), jnp.arange(len(y) - 2))


def volatility(returns):
    pace = numpyro.sample("pace", dist.Exponential(10))
    walk = numpyro.sample("walk", dist.GaussianRandomWalk(1.0, returns.shape[0]))
    freedom = numpyro.sample("freedom", dist.Gamma(4, 0.4))
    numpyro.sample("returns", dist.StudentT(freedom, 0, jnp.exp(pace * walk)), obs=returns)


def gaussian_process(x, y):
    height, length, noise = (
        numpyro.sample(name, dist.LogNormal(-0.5, 1)) for name in ("height", "length", "noise")
    )
    kernel = height * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
    covariance = kernel + (noise + 1e-6) * jnp.eye(x.shape[0])
    numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(x.shape[0]), covariance), obs=y)


def two_clusters(data):
    shares = numpyro.sample("shares", dist.Dirichlet(2 * jnp.ones(2)))
    scale = numpyro.sample("scale", dist.LogNormal(0, 0.5))
    with numpyro.plate("clusters", 2):
        centres = numpyro.sample("centres", dist.Normal(jnp.array([-3.0, 3.0]), 0.7))
    with numpyro.plate("data", len(data)):
        label = numpyro.sample("label", dist.Categorical(shares), infer={"enumerate": "parallel"})
        numpyro.sample("data_point", dist.Normal(centres[label], scale), obs=data)


def imputation(age, survived):
    mean, spread = (
        numpyro.sample("mean", dist.Normal()),
        numpyro.sample("spread", dist.HalfNormal()),
    )
    gaps = np.nonzero(np.isnan(age))[0]
    filled = numpyro.sample("filled", dist.Normal(mean, spread).expand([len(gaps)]).mask(False))
    age = jnp.asarray(age).at[gaps].set(filled)
    numpyro.sample("age", dist.Normal(mean, spread), obs=age)
    weights = numpyro.sample("weights", dist.Normal().expand([2]))
    numpyro.sample("survived", dist.Bernoulli(logits=weights[0] + weights[1] * age), obs=survived)


def ordinal(x, rating, num_levels):
    slope = numpyro.sample("slope", dist.Normal(0, 2))
    base = dist.Normal().expand([num_levels - 1])
    cuts = numpyro.sample("cuts", dist.TransformedDistribution(base, transforms.OrderedTransform()))
    with numpyro.plate("raters", x.shape[0]):
        numpyro.sample("rating", dist.OrderedLogistic(slope * x, cuts), obs=rating)


def catches(children, fish):
    gate = numpyro.sample("gate", dist.Normal().expand([2]))
    rate = numpyro.sample("rate", dist.Normal().expand([2]))
    empty = numpyro.deterministic("empty", jax.nn.sigmoid(gate[0] + gate[1] * children))
    with numpyro.plate("parties", len(fish)):
        mean = jnp.exp(rate[0] + rate[1] * children)
        numpyro.sample("fish", dist.ZeroInflatedPoisson(empty, mean), obs=fish)


def item_response(answers):
    num_people, num_items = answers.shape
    people, items = numpyro.plate("people", num_people, dim=-2), numpyro.plate("items", num_items)
    with people:
        ability = numpyro.sample("ability", dist.Normal())
    with items:
        difficulty = numpyro.sample("difficulty", dist.Normal(0, 2))
        sharpness = numpyro.sample("sharpness", dist.LogNormal(0, 0.3))
    with people, items:
        numpyro.sample(
            "answers", dist.Bernoulli(logits=sharpness * ability - difficulty), obs=answers
        )


def make_models():
    rng = np.random.default_rng(0)
    x, county = rng.normal(size=40), np.arange(40) % 8
    noise = rng.normal(size=40)
    models = [
        bf.Model(batting, np.full(12, 45), rng.binomial(45, rng.beta(5, 14, 12))),
        bf.Model(radon, county, x > 0, 8, 1 + np.sin(county) - 0.6 * (x > 0) + 0.7 * noise),
        bf.Model(autoregression, np.convolve(noise, [1, 0.6, 0.3])),
        bf.Model(volatility, noise * np.exp(np.cumsum(0.15 * x))),
        bf.Model(gaussian_process, x[:15], np.sin(2 * x[:15]) + 0.2 * noise[:15]),
        bf.Model(two_clusters, np.where(x > 0.3, 2.5, -3) + noise),
        bf.Model(imputation, np.where(county == 0, np.nan, x), x + noise > 0),
        bf.Model(ordinal, x, np.digitize(x + noise, [-1, 0, 1]), 4),
        bf.Model(catches, county % 3, rng.poisson(4, 40) * (noise > -0.5)),
        bf.Model(item_response, x[:15, None] + rng.logistic(size=(15, 5)) > 0),
    ]
    return {model.name: model for model in models}


def both_ways(model):
    """The estimates of the default method and of the reference path, and their gap in errors."""
    bridge, path = (
        bf.marginal_likelihood(model, method=method, seed=seed)
        for seed, method in enumerate((None, bf.Thermodynamic()))
    )
    return bridge, path, (bridge.log_ml - path.log_ml) / np.hypot(bridge.mcse, path.mcse)


def main():
    print(f"{'':<18}{'bridge':>18}{'thermodynamic':>18}{'gap':>7}")
    passed = True
    for name, model in make_models().items():
        *results, gap = both_ways(model)
        passed &= abs(gap) < 4 and all(result.reliable for result in results)
        shown = "".join(f"{r.log_ml:>10.3f} ± {r.mcse:.3f}" for r in results)
        print(f"{name:<18}{shown}{gap:>7.1f}", flush=True)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
