"""dynesty, nautilus and JAXNS, on problems with many modes or with steps.

Each problem is a map from the unit cube to its prior, and a log likelihood of (..., dim) values.
Only JAXNS imports JAX, so that the others do not pay for it.
"""

import numpy as np


def _normal(xp, y, mean, sd):
    return xp.sum(-(((y - mean) / sd) ** 2) / 2 - np.log(sd * np.sqrt(2 * np.pi)), axis=-1)


def _problem(name, data, xp, special):
    """The number of parameters, the map and the log likelihood."""
    t, y = map(np.array, data)
    count = 1 + name.startswith("two")

    def waves(frequencies, weights):
        phase = 2 * np.pi * t * frequencies[..., None]
        sines, cosines = weights[..., :count, None], weights[..., count : 2 * count, None]
        return xp.sum(sines * xp.sin(phase) + cosines * xp.cos(phase), axis=-2)

    def switching(x):
        rate = xp.where(t < x[..., :1], x[..., 1:2], x[..., 2:])
        return xp.sum(y * xp.log(rate) - rate, axis=-1) - special.gammaln(y + 1.0).sum()

    def orbits(cube):
        return xp.concatenate(
            [1e-3 ** cube[..., :count], 10 * special.ndtri(cube[..., count:])], -1
        )

    if name == "switchpoint":
        return (
            3,
            lambda u: xp.concatenate([110 * u[..., :1], -xp.log1p(-u[..., 1:])], -1),
            switching,
        )
    if name == "sinusoid":
        return (
            3,
            lambda u: xp.concatenate([u[..., :1] / 2, 2 * special.ndtri(u[..., 1:])], -1),
            lambda x: _normal(xp, y, waves(x[..., :1], x[..., 1:]), 1),
        )
    if count == 1:
        return 4, orbits, lambda x: _normal(xp, y, waves(x[..., :1], x[..., 1:]) + x[..., 3:], 5)
    return 6, orbits, lambda x: _normal(xp, y, waves(x[..., :2], x[..., 2:]), 2)


def dynesty(name, data, num_live, seed):
    """The log marginal likelihood, and its error."""
    import dynesty
    from scipy import special

    dim, prior_fn, likelihood_fn = _problem(name, data, np, special)
    rng = np.random.default_rng(seed)
    sampler = dynesty.NestedSampler(likelihood_fn, prior_fn, dim, num_live, rstate=rng)
    sampler.run_nested(print_progress=False)
    return sampler.results.logz[-1], sampler.results.logzerr[-1]


def nautilus(name, data, num_live, seed):
    """It draws on only until an error of 0.1, and not to its default of 0.01."""
    import nautilus
    from scipy import special

    dim, *fns = _problem(name, data, np, special)
    sampler = nautilus.Sampler(*fns, dim, num_live, vectorized=True, seed=seed)
    sampler.run(n_eff=100)
    return sampler.log_z, sampler.n_eff**-0.5


def jaxns(name, data, num_live, seed):
    import jax

    jax.config.update("jax_enable_x64", True)
    from jax.scipy import special
    from jaxns.core import NestedSampler
    from jaxns.model import Model
    from jaxns.priors import Prior
    from tensorflow_probability.substrates.jax import distributions

    dim, prior_fn, likelihood_fn = _problem(name, data, jax.numpy, special)

    def model():
        cube = Prior(distributions.Uniform(np.zeros(dim), np.ones(dim)), name="cube").realise()
        return likelihood_fn(prior_fn(cube))

    sampler = NestedSampler(
        Model(model), root_allocation_degree=num_live, max_samples=50 * num_live
    )
    result = sampler.run(key=jax.random.PRNGKey(seed)).to_result()
    return result.log_Z_mean, result.log_Z_uncert


def run(peer, *args):
    log_ml, error = globals()[peer](*args)
    yield {"log_ml": float(log_ml), "mcse": float(error)}
