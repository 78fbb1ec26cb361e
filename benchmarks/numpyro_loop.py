"""The yardstick: the fastest loop over priors that a careful NumPyro user can write by hand.

NumPyro's NUTS in float64, two chains of 500 + 8,000 on two CPU devices under one ``pmap`` (so
that it compiles once), then a jitted bridge with a normal proposal. It shares no code with jaxbf.
Import it before JAX has done anything, since it sets JAX's global options.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.flatten_util import ravel_pytree
from jax.scipy.special import logsumexp
from numpyro.infer.hmc import hmc
from numpyro.infer.util import initialize_model, potential_energy

numpyro.set_platform("cpu")
numpyro.set_host_device_count(2)
numpyro.enable_x64()
NUM_WARMUP, NUM_SAMPLES = 500, 8000


def make_estimator(model, data, null):
    """A function from a key and the effect's prior sd to a log marginal likelihood."""
    if null:
        fixed = numpyro.handlers.substitute(model, {"effect": 0.0})
        model = numpyro.handlers.block(fixed, hide=["effect"])
    shapes = jax.eval_shape(
        lambda key: initialize_model(key, model, model_kwargs=data).param_info.z, jax.random.key(0)
    )
    start, unravel = ravel_pytree(jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes))

    def potential(effect_sd):
        return lambda x: potential_energy(model, (), data | {"effect_sd": effect_sd}, unravel(x))

    def chain(key, effect_sd):
        init, step = hmc(potential(effect_sd), algo="NUTS")
        position = jax.random.uniform(jax.random.fold_in(key, 1), start.shape, minval=-2, maxval=2)
        state = init(position, NUM_WARMUP, rng_key=key)
        _, draws = jax.lax.scan(lambda s, _: (step(s), s.z), state, length=NUM_WARMUP + NUM_SAMPLES)
        return draws[NUM_WARMUP:]

    @jax.jit
    def bridge(key, draws, effect_sd):
        train, test = (half.reshape(-1, start.size) for half in jnp.split(draws, 2, axis=1))
        proposal = numpyro.distributions.MultivariateNormal(train.mean(0), jnp.cov(train.T))
        points = jnp.concatenate([test, proposal.sample(key, (len(test),))])
        log_ratios = -jax.lax.map(potential(effect_sd), points, batch_size=64) - proposal.log_prob(
            points
        )
        at_draws, at_proposals = jnp.split(log_ratios, 2)

        def update(_, log_z):
            top = logsumexp(at_proposals - jnp.logaddexp(at_proposals, log_z))
            return top - logsumexp(-jnp.logaddexp(at_draws, log_z))

        return jax.lax.fori_loop(0, 30, update, jnp.median(at_draws))

    chains = jax.pmap(chain, in_axes=(0, None))

    def estimate(seed, effect_sd):
        keys = jax.random.split(jax.random.key(seed), 3)
        return float(bridge(keys[2], np.asarray(chains(keys[:2], effect_sd)), effect_sd))

    return estimate
