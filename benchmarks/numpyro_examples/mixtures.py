"""Mixtures whose labels are summed out: raters of items, a hidden cause, rings and angles."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro import handlers, plate, sample
from numpyro.contrib.funsor import config_enumerate
from numpyro.infer.reparam import CircularReparam, LocScaleReparam
from numpyro.ops.indexing import Vindex

import jaxbf as bf


def _label(name, fn):
    return sample(name, fn, infer={"enumerate": "parallel"})


def _count(codes):
    # NumPy here makes the input static.
    return int(np.max(codes)) + 1


def _per_class(name, fn, num_classes):
    """For each true class, a value for every answer but the last, whose log odds are 0."""
    with plate("classes", num_classes):
        return sample(name, fn.expand([num_classes - 1]).to_event(1))


def _log_odds(name, loc, scale):
    with handlers.reparam(config={name: LocScaleReparam(0)}):
        free = sample(name, dist.Normal(loc, scale).to_event(1))
    return jnp.concatenate([free, jnp.zeros_like(free[..., :1])], axis=-1)


def _rate(ratings, answer_fn):
    """Observe (item, column) ratings. ``answer_fn`` gives their distribution for a true class."""
    shares = sample("shares", dist.Dirichlet(jnp.ones(_count(ratings))))
    with plate("items", ratings.shape[0], dim=-2):
        answers = answer_fn(_label("truth", dist.Categorical(shares)))
        with plate("columns", ratings.shape[1]):
            sample("ratings", answers, obs=ratings)


def identical_raters(ratings):
    with plate("classes", _count(ratings)):
        confusion = sample("confusion", dist.Dirichlet(jnp.ones(_count(ratings))))
    _rate(ratings, lambda truth: dist.Categorical(confusion[truth]))


def separate_raters(ratings, rater):
    """Dawid and Skene's model. ``rater`` says who filled each column."""
    with plate("raters", _count(rater), dim=-2), plate("classes", _count(ratings)):
        confusion = sample("confusion", dist.Dirichlet(jnp.ones(_count(ratings))))
    _rate(ratings, lambda truth: dist.Categorical(Vindex(confusion)[rater, truth, :]))


def _rater_log_odds(num_raters, num_classes):
    centre = _per_class("centre", dist.Normal(), num_classes)
    spread = _per_class("spread", dist.HalfNormal(), num_classes)
    with plate("raters", num_raters, dim=-2), plate("classes", num_classes):
        return _log_odds("skill", centre, spread)


def pooled_raters(ratings, rater):
    skill = _rater_log_odds(_count(rater), _count(ratings))
    _rate(ratings, lambda truth: dist.Categorical(logits=Vindex(skill)[rater, truth, :]))


def uneven_items(ratings):
    """A continuous site for each item, whose location and scale depend on its hidden class."""
    centre = _per_class("centre", dist.Normal(), _count(ratings))
    width = _per_class("width", dist.HalfNormal(), _count(ratings))
    _rate(ratings, lambda c: dist.Categorical(logits=_log_odds("ease", centre[c], width[c])))


def uneven_items_and_raters(ratings, rater):
    skill = _rater_log_odds(_count(rater), _count(ratings))
    width = _per_class("width", dist.HalfNormal(), _count(ratings))

    def answer_fn(truth):
        ease = _log_odds("ease", 0.0, width[truth])
        return dist.Categorical(logits=Vindex(skill)[rater, truth, :] + ease)

    _rate(ratings, answer_fn)


def careless_raters(ratings, rater):
    """Each rating is either the truth or a guess: one enumerated site inside another's plate."""
    num_classes = _count(ratings)
    with plate("raters", _count(rater)):
        care = sample("care", dist.Beta(0.5, 0.5))
        habit = sample("habit", dist.Dirichlet(jnp.full(num_classes, 10)))
    with plate("items", ratings.shape[0], dim=-2):
        truth = _label("truth", dist.DiscreteUniform(0, num_classes - 1))
        with plate("columns", ratings.shape[1]):
            knows = _label("knows", dist.Bernoulli(care[rater]))[..., None]
            probs = knows * jax.nn.one_hot(truth, num_classes) + (1 - knows) * habit[rater]
            sample("ratings", dist.Categorical(probs), obs=ratings)


@config_enumerate
def hidden_mediator(columns, num_rows):
    """A binary cause acts on a binary effect through a binary site that nobody sees."""
    exposure = sample("exposure", dist.Beta(1, 1))
    uptake, response = (
        sample(name, dist.Beta(1, 1).expand([2]).to_event(1)) for name in ("uptake", "response")
    )
    with plate("rows", num_rows):
        cause = sample("cause", dist.Bernoulli(exposure), obs=columns["cause"])
        mediator = sample("mediator", dist.Bernoulli(Vindex(uptake)[cause]))
        sample("effect", dist.Bernoulli(Vindex(response)[mediator]), obs=columns["effect"])


class Ring(dist.Distribution):
    """A ridge around a circle, which is normal in the distance and does not integrate to 1."""

    support = dist.constraints.real_vector

    def __init__(self, centre, radius, width):
        self.centre, self.radius, self.width = centre, radius, width
        super().__init__(centre.shape[:-1], (2,))

    def log_prob(self, value):
        distance = jnp.sqrt(jnp.sum((value - self.centre) ** 2, axis=-1))
        return dist.Normal(self.radius, self.width).log_prob(distance)


def two_rings(centres, radius, width):
    """The observed value is itself a parameter."""
    which = sample("which", dist.Bernoulli(0.5))
    point = sample("point", dist.Uniform(-6.0, 6.0).expand([2]).to_event(1))
    sample("ring", Ring(centres[which], radius, width), obs=point)


@handlers.reparam(config={"first": CircularReparam()})
def torus_mixture(angles):
    """Two skewed clusters of (row, 2) angles. The first angle's centres range over the whole line.

    A cluster's angles are independent before the skew, since the constant of
    ``SineBivariateVonMises`` is a sum of half a million terms.
    """
    shares = sample("shares", dist.Dirichlet(jnp.ones(2)))
    mean, size = sample("mean", dist.Beta(4, 4)), sample("size", dist.Gamma(8.0))
    with plate("clusters", 2):
        first = sample("first", dist.VonMises(np.pi, 1.0))
        second = sample("second", dist.VonMises(0.0, 0.2))
        sharpness = 40 * sample("sharpness", dist.Beta(mean * size, (1 - mean) * size))
        lean = sample("lean", dist.Normal(0, 0.5).expand([2]).to_event(1))
    centres, skewness = jnp.stack([first, second], -1), dist.transforms.L1BallTransform()(lean)
    with plate("rows", len(angles)):
        k = _label("cluster", dist.Categorical(shares))
        symmetric = dist.VonMises(centres[k], sharpness[k][..., None]).to_event(1)
        sample("angles", dist.SineSkewed(symmetric, skewness[k]), obs=angles)


def examples():
    rng = np.random.default_rng(4)
    rater = np.array([0, 0, 1, 2])
    truth, guesses = np.arange(9)[:, None] % 3, rng.integers(3, size=(9, 4))
    ratings = np.where(rng.random((9, 4)) < 0.7, truth, guesses)
    cause = rng.binomial(1, 0.4, 25)
    columns = {"cause": cause, "effect": rng.binomial(1, 0.2 + 0.6 * cause)}
    angles = rng.vonmises(np.tile([[-2.9, -0.7], [-1.2, 2.3]], (6, 1)), 15)
    return {
        "annotation/identical": bf.Model(identical_raters, ratings),
        "annotation/separate": bf.Model(separate_raters, ratings, rater),
        "annotation/careless": bf.Model(careless_raters, ratings, rater),
        "annotation/pooled": bf.Model(pooled_raters, ratings, rater),
        "annotation/items": bf.Model(uneven_items, ratings),
        "annotation/items_and_raters": bf.Model(uneven_items_and_raters, ratings, rater),
        "toy_mixture": bf.Model(hidden_mediator, columns, 25),
        "gaussian_shells": bf.Model(two_rings, np.array([[-3.0, 0.0], [3.0, 1.0]]), 2.0, 0.15),
        "ssbvm_mixture": bf.Model(torus_mixture, angles),
    }
