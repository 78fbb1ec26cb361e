"""The examples that have no marginal likelihood: no data, no prior, or only a part of the data."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.example_libraries import stax
from numpyro import handlers, param, plate, sample
from numpyro.infer.reparam import LocScaleReparam

import jaxbf as bf
from benchmarks.numpyro_examples import functions, markov, regression


def funnel(size=4):
    log_variance = sample("log_variance", dist.Normal(0.0, 3.0))
    sample("point", dist.Normal(0.0, jnp.exp(log_variance / 2)).expand([size]))


class Crescents(dist.Distribution):
    """Two arcs of a circle, up to a constant."""

    support = dist.constraints.real_vector

    def __init__(self):
        super().__init__(event_shape=(2,))

    def log_prob(self, value):
        across = jnp.abs(value[..., 0]) - 2
        return -3 * (jnp.hypot(value[..., 0], value[..., 1]) - 2) ** 2 - across**2


def crescents():
    sample("point", Crescents())


def _random_matrix(name, *shape):
    return param(name, lambda key: 0.1 * jax.random.normal(key, shape))


def autoencoder(pixels):
    """The decoder's weights are to be optimised, and have no prior."""
    layers = stax.serial(stax.Dense(3), stax.Tanh, stax.Dense(pixels.shape[1]))
    decode_fn = numpyro.module("decoder", layers, (len(pixels), 2))
    with plate("images", len(pixels)):
        code = sample("code", dist.Normal().expand([2]).to_event(1))
        sample("pixels", dist.Bernoulli(logits=decode_fn(code)).to_event(1), obs=pixels)


def conditional_autoencoder(hints, pixels):
    """Weights without a prior also set the prior of the code."""
    code = sample("code", dist.Normal(hints @ _random_matrix("encoder", hints.shape[1], 2)))
    logits = code @ _random_matrix("decoder", 2, pixels.shape[1])
    sample("pixels", dist.Bernoulli(logits=logits), obs=pixels)


def topics(counts):
    """Dropout makes the density random, whatever the weights are."""
    words = param("words", np.zeros((2, counts.shape[1])))
    with plate("documents", len(counts)):
        shares = sample("shares", dist.Dirichlet(jnp.ones(2)))
        kept = jax.random.bernoulli(numpyro.prng_key(), 0.8, shares.shape)
        logits = (kept * shares) @ words
        sample("counts", dist.Multinomial(counts.sum(axis=1), logits=logits), obs=counts)


def deep_chain(notes):
    """The path is drawn without a density, and gets one from a second site."""
    path = sample("path", dist.Normal(jnp.zeros((len(notes), 2))).mask(False))
    means = jnp.tanh(jnp.vstack([jnp.zeros(2), path[:-1]]) @ _random_matrix("transition", 2, 2))
    sample("steps", dist.Normal(means), obs=path)
    logits = path @ _random_matrix("emission", 2, notes.shape[1])
    sample("notes", dist.Bernoulli(logits=logits), obs=notes)


def examples():
    rng = np.random.default_rng(8)
    pixels = rng.binomial(1, 0.4, (5, 4))
    second_order = markov.examples()["hmm_enum/second_order"]
    return {
        "funnel/centred": bf.Model(funnel),
        "funnel/non_centred": bf.Model(handlers.reparam(funnel, {"point": LocScaleReparam(0)})),
        "neutra": bf.Model(crescents),
        "hmm_enum/no_prior": second_order.with_inputs(with_prior=False),
        "hmcecs/subsampled": regression.examples()["hmcecs/all_rows"].with_inputs(batch_size=6),
        "stein_bnn/subsampled": functions.examples()["stein_bnn/all_rows"].with_inputs(
            batch_size=4
        ),
        "vae": bf.Model(autoencoder, pixels),
        "cvae": bf.Model(conditional_autoencoder, pixels[:, :2] * 1.0, pixels),
        "prodlda": bf.Model(topics, rng.poisson(2, (4, 5))),
        "stein_dmm": bf.Model(deep_chain, pixels),
    }
