"""Versions of NumPyro's examples, against likelihoods that are written in NumPy and SciPy.

With every continuous site fixed a marginal likelihood is exact, so that checks the tracing, the
masks and the sums over discrete sites without any sampling.
"""

import itertools

import numpy as np
import pytest
from scipy import integrate, special, stats
from scipy.special import expit, softmax

import jaxbf as bf
from benchmarks.numpyro_examples import EXAMPLES, ILL_POSED
from jaxbf._estimators.job import open_job
from jaxbf._verbs.problem import set_up
from tests.oracles import agrees

ORACLES = {}
ROOT = np.linalg.cholesky([[1.0, -0.4], [-0.4, 1.0]])


def reals(*shape, shift=0):
    """Arbitrary values between -1 and 1, all different."""
    return np.sin(shift + 1 + 2.3 * np.arange(np.prod(shape))).reshape(shape)


def shares(*shape, shift=0):
    """Arbitrary probabilities that sum to 1 along the last axis."""
    return softmax(reals(*shape, shift=shift), axis=-1)


def oracle(*names, tolerance=1e-9, **sites):
    """Register a log likelihood, of the inputs and sites, and the point at which to check it."""

    def register(log_likelihood_fn):
        ORACLES.update(dict.fromkeys(names, (sites, log_likelihood_fn, tolerance)))
        return log_likelihood_fn

    return register


# Hidden Markov chains


def forward(notes, lengths, num_parts, move_fn, press_fn):
    """The forward algorithm over states that are tuples of bits, and start as zeros."""
    states, total = list(itertools.product((0, 1), repeat=num_parts)), 0.0
    for tune, length in zip(notes, lengths, strict=True):
        weights, before = {states[0]: 1.0}, np.zeros(2, int)
        for chord in tune[:length]:
            weights = {
                new: sum(weight * move_fn(*old, *new) for old, weight in weights.items())
                * stats.bernoulli.pmf(chord, press_fn(new, before)).prod()
                for new in states
            }
            before = chord
        total += np.log(sum(weights.values()))
    return total


@oracle("hmm_enum/plain", "hmm_enum/short", moves=shares(2, 2), presses=expit(2 * reals(2, 2)))
def one_chain(notes, lengths, moves, presses):
    return forward(notes, lengths, 1, lambda *pair: moves[pair], lambda new, _: presses[new])


@oracle("hmm_enum/autoregressive", moves=shares(2, 2), presses=expit(reals(2, 2, 2)))
def autoregressive_chain(notes, lengths, moves, presses):
    return forward(
        notes, lengths, 1, lambda *pair: moves[pair], lambda new, old: presses[new][old, [0, 1]]
    )


TWO_CHAINS = {"leads": shares(2, 2, shift=1), "presses": expit(reals(2, 2, 2))}


@oracle("hmm_enum/factorial", moves=shares(2, 2), **TWO_CHAINS)
@oracle("hmm_enum/coupled", moves=shares(2, 2, 2), **TWO_CHAINS)
def two_chains(notes, lengths, coupled, leads, moves, presses):
    def move_fn(leader, follower, new_leader, new_follower):
        table = moves[new_leader] if coupled else moves
        return leads[leader, new_leader] * table[follower, new_follower]

    return forward(notes, lengths, 2, move_fn, lambda new, _: presses[new])


@oracle("hmm_enum/second_order", moves=shares(2, 2, 2), presses=expit(reals(2, 2)))
def second_order_chain(notes, lengths, with_prior, moves, presses):
    def move_fn(older, newer, kept, newest):
        return (kept == newer) * moves[older, newer, newest]

    return forward(notes, lengths, 2, move_fn, lambda new, _: presses[new[1]])


@oracle("hmm", moves=shares(2, 2), usage=shares(2, 3, shift=1))
def partly_tagged_text(tags, words, untagged, moves, usage):
    def probability(tags, words):
        return moves[tags[:-1], tags[1:]].prod() * usage[tags, words].prod()

    paths = np.array(list(itertools.product((0, 1), repeat=len(untagged))))
    return np.log(probability(tags, words) * sum(probability(p, untagged) / 2 for p in paths))


def cormack_jolly_seber(seen, survival_fn, detection):
    """The closed form: alive from the first capture to the last, and then never seen again."""
    total = 0.0
    for animal, row in enumerate(seen):
        first, last = np.flatnonzero(row)[[0, -1]]
        for year in range(first, last):
            outcome = detection if row[year + 1] else 1 - detection
            total = total + np.log(survival_fn(animal, year) * outcome)
        never_again = 1.0
        for year in reversed(range(last, len(row) - 1)):
            never_again = 1 - survival_fn(animal, year) * (1 - (1 - detection) * never_again)
        total = total + np.log(never_again)
    return total


@oracle("capture_recapture/constant", "capture_recapture/short", survival=0.7, detection=0.4)
def constant_survival(seen, survival, detection):
    return cormack_jolly_seber(seen, lambda *_: survival, detection)


@oracle("capture_recapture/yearly", survival=expit(reals(4)), detection=0.4)
def yearly_survival(seen, survival, detection):
    return cormack_jolly_seber(seen, lambda _, year: survival[year], detection)


@oracle(
    "capture_recapture/pooled", typical=0.6, spread=1.5, log_odds_decentered=reals(4), detection=0.4
)
def pooled_survival(seen, typical, spread, log_odds_decentered, detection):
    survival = expit(special.logit(typical) + spread * log_odds_decentered)
    return yearly_survival(seen, survival, detection)


@oracle("capture_recapture/sex", females=0.8, males=0.55, detection=0.4)
def survival_by_sex(seen, male, females, males, detection):
    return cormack_jolly_seber(seen, lambda i, _: males if male[i] else females, detection)


@oracle("capture_recapture/sex_and_year", gap=-0.8, log_odds=reals(4), detection=0.4)
def survival_by_sex_and_year(seen, male, gap, log_odds, detection):
    return cormack_jolly_seber(seen, lambda i, t: expit(log_odds[t] + gap * male[i]), detection)


# Mixtures


def rated(ratings, prevalence, answers):
    """``answers`` broadcasts to the probabilities of (item, column, true class, answer)."""
    answers = np.broadcast_to(answers, (*ratings.shape, 3, 3))
    item, column = np.indices(ratings.shape)
    return np.log(answers[item, column, :, ratings].prod(axis=1) @ prevalence).sum()


def against_last(log_odds):
    odds = np.insert(np.exp(log_odds), 2, 1.0, axis=-1)
    return odds / odds.sum(axis=-1, keepdims=True)


CLASSES = {"shares": shares(3, shift=2)}
SKILL = {"centre": reals(3, 2), "spread": 1.2 + reals(3, 2), "skill_decentered": reals(3, 3, 2)}
EASE = {"width": 1.1 + reals(3, 2, shift=1), "ease_decentered": reals(9, 1, 2, shift=2)}


@oracle("annotation/identical", confusion=shares(3, 3), **CLASSES)
def identical_raters(ratings, confusion, shares):
    return rated(ratings, shares, confusion)


@oracle("annotation/separate", confusion=shares(3, 3, 3), **CLASSES)
def separate_raters(ratings, rater, confusion, shares):
    return rated(ratings, shares, confusion[rater])


@oracle("annotation/careless", care=expit(reals(3)), habit=shares(3, 3))
def careless_raters(ratings, rater, care, habit):
    answers = [care[who] * np.eye(3) + (1 - care[who]) * habit[who] for who in rater]
    return rated(ratings, np.full(3, 1 / 3), answers)


@oracle("annotation/pooled", **SKILL, **CLASSES)
def pooled_raters(ratings, rater, centre, spread, skill_decentered, shares):
    return rated(ratings, shares, against_last(centre + spread * skill_decentered[rater]))


@oracle("annotation/items", centre=reals(3, 2), **EASE, **CLASSES)
def uneven_items(ratings, centre, width, ease_decentered, shares):
    return rated(ratings, shares, against_last(centre + width * ease_decentered[:, None]))


@oracle("annotation/items_and_raters", **SKILL, **EASE, **CLASSES)
def uneven_items_and_raters(ratings, rater, centre, spread, skill_decentered, **others):
    return uneven_items(ratings, centre + spread * skill_decentered[rater], **others)


@oracle("toy_mixture", exposure=0.3, uptake=np.array([0.2, 0.9]), response=np.array([0.1, 0.6]))
def hidden_mediator(columns, num_rows, exposure, uptake, response):
    cause, effect = columns["cause"], columns["effect"]
    chance = np.interp(uptake[cause], [0, 1], response)
    return np.sum(stats.bernoulli.logpmf(cause, exposure) + stats.bernoulli.logpmf(effect, chance))


@oracle("gaussian_shells", point=np.array([0.05, 0.3]))
def two_rings(centres, radius, width, point):
    return np.log(stats.norm.pdf(np.linalg.norm(point - centres, axis=1), radius, width).mean())


TORUS = {
    "shares": shares(2),
    "mean": 0.4,
    "size": 5.0,
    "second": np.array([-0.5, 2.0]),
    "sharpness": np.array([0.1, 0.25]),
    "lean": reals(2, 2),
}


@oracle("ssbvm_mixture", first_unwrapped=np.array([3.0, -1.0]), **TORUS)
def torus_mixture(angles, first_unwrapped, shares, second, sharpness, lean, **_):
    """``first_unwrapped`` may have leading axes."""
    u, v = angles[:, :1] - first_unwrapped[..., None, :], angles[:, 1:] - second
    symmetric = stats.vonmises.pdf(u, 40 * sharpness) * stats.vonmises.pdf(v, 40 * sharpness)
    a, b = np.tanh(lean.T)
    skew = 1 + a * np.sin(u) + b * (1 - abs(a)) * np.sin(v)
    return np.log((symmetric * skew) @ shares).sum(axis=-1)


# Time series


@oracle("ar2/scan", "ar2/loop", drift=0.1, weights=np.array([1.1, -0.7]), noise=0.4)
def autoregression(y, drift, weights, noise):
    return stats.norm.logpdf(y[2:], drift + np.convolve(y[:-1], weights, "valid"), noise).sum()


@oracle("var2", drift=reals(2), weights=reals(2, 2, 2) / 2, noise=np.array([0.6, 1.3]), root=ROOT)
def vector_autoregression(y, drift, weights, noise, root):
    errors = y[2:] - drift - y[1:-1] @ weights[0].T - y[:-2] @ weights[1].T
    return stats.multivariate_normal.logpdf(
        errors, cov=np.outer(noise, noise) * (root @ root.T)
    ).sum()


@oracle("holt_winters", gains=expit(reals(3)), noise=0.5, level=0.2, slope=0.1, seasons=reals(4))
def seasonal_smoothing(y, period, gains, noise, level, slope, seasons):
    """In the form of weighted averages."""
    (a, b), c, seasons, total = gains[:2], gains[2] * (1 - gains[0]), list(seasons), 0.0
    for value in y:
        season = seasons[-period]
        total += stats.norm.logpdf(value, level + slope + season, noise)
        seasons.append(c * (value - level - slope) + (1 - c) * season)
        new_level = a * (value - season) + (1 - a) * (level + slope)
        level, slope = new_level, b * (new_level - level) + (1 - b) * slope
    return total


@oracle("stochastic_volatility", pace=0.1, log_scale=reals(16), df=5.0)
def wandering_volatility(returns, pace, log_scale, df):
    return stats.t.logpdf(returns, df, scale=np.exp(log_scale)).sum()


# The tolerance allows for the error of the model's own solver.
@oracle(
    "ode",
    tolerance=1e-3,
    start=np.array([24.0, 7.0]),
    prey=np.array([0.65, 0.04]),
    predator=np.array([0.95, 0.03]),
    noise=np.array([0.3, 0.4]),
)
def predator_and_prey(counts, start, prey, predator, noise):
    def log_growth(log_sizes, _):
        hares, lynxes = np.exp(log_sizes)
        return prey[0] - prey[1] * lynxes, predator[1] * hares - predator[0]

    path = integrate.odeint(log_growth, np.log(start), np.arange(len(counts)), rtol=1e-11)
    return stats.lognorm.logpdf(counts, noise, scale=np.exp(path)).sum()


# Regressions


@oracle("minipyro", mean=1.5)
def unknown_mean(y, mean):
    return stats.norm.logpdf(y, mean).sum()


@oracle("baseball/complete", rate=0.3)
@oracle("baseball/none", rate=expit(reals(8) - 1))
@oracle("baseball/beta", rate=expit(reals(8) - 1), mean=0.3, size=9.0)
@oracle("baseball/logit", log_odds=reals(8) - 1, centre=-1.0, spread=0.5)
def batting(hits, tries, rate=None, log_odds=None, **_):
    return stats.binom.logpmf(hits, tries, expit(log_odds) if rate is None else rate).sum()


def binary(y, log_odds):
    return stats.bernoulli.logpmf(1 * y, expit(log_odds)).sum()


@oracle("covtype", "proportion_test", "hmcecs/all_rows", weights=reals(3))
def logistic(x, y, batch_size, weights):
    return binary(y, x @ weights)


HORSESHOE = {"overall": 0.7, "local": np.exp(reals(3)), "raw": reals(3, shift=1)}


@oracle("horseshoe_regression/normal", precision=2.0, **HORSESHOE)
@oracle("horseshoe_regression/binary", **HORSESHOE)
def horseshoe(x, y, is_binary, overall, local, raw, precision=None):
    mean = overall * (x * local) @ raw
    return binary(y, mean) if is_binary else stats.norm.logpdf(y, mean, precision**-0.5).sum()


@oracle("zero_inflated_poisson", absence=reals(3), abundance=reals(3, shift=1))
def excess_zeros(x, counts, absence, abundance):
    absent, present = expit(x @ absence), stats.poisson.pmf(counts, np.exp(x @ abundance))
    return np.log(absent * (counts == 0) + (1 - absent) * present).sum()


@oracle("ucbadmit", average=reals(2), spread=np.array([0.8, 0.3]), root=ROOT, raw=reals(4, 2))
def admissions(department, male, applied, admitted, average, spread, root, raw):
    log_odds = [
        (average + np.diag(spread) @ root @ raw[own]) @ [1, is_male]
        for own, is_male in zip(department, male, strict=True)
    ]
    return stats.binom.logpmf(admitted, applied, expit(log_odds)).sum()


@oracle(
    "mortality",
    spread=shares(5),
    region_decentered=reals(2, 1),
    district_decentered=reals(4, 1, shift=1),
    by_age_decentered=reals(3, 1, 1, shift=3) / 2,
    trend_decentered=reals(3, 1, 1) / 20,
    shock_decentered=reals(2, shift=2),
)
def death_rates(age, place, year, region_of, at_risk, deaths, spread, **raw):
    region, district, by_age, trend, shock = (own.ravel() for own in raw.values())
    log_odds = [
        spread[0] * region[region_of[p]]
        + spread[1] * district[p]
        + 5 * (by_age[0] + t * trend[0])
        + np.sum((spread[2] * by_age + t * spread[3] * trend)[1 : a + 1])
        + spread[4] * shock[:t].sum()
        for a, p, t in zip(age, place, year, strict=True)
    ]
    return stats.binom.logpmf(deaths, at_risk, expit(log_odds)).sum()


# Priors over functions


def process(y, covariance, nugget):
    return stats.multivariate_normal.logpdf(y, cov=covariance + (nugget + 1e-6) * np.eye(len(y)))


@oracle("gp", length=0.4, variance=1.5, nugget=0.1)
def smooth_process(x, y, length, variance, nugget, **_):
    return process(y, variance * np.exp(-0.5 * (np.subtract.outer(x, x) / length) ** 2), nugget)


@oracle("thompson_sampling", length=1.4, variance=1.5)
def matern_process(x, y, length, variance, **_):
    r = abs(np.subtract.outer(x, x)) / length
    return process(y, variance * (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r), 0.0)


@oracle("dais_demo", curve=reals(16))
def process_classifier(x, y, length, curve):
    return binary(y, curve**3)


@oracle("sparse_regression", noise=0.5, overall=0.6, slab=2.0, pairs=0.7, local=np.exp(reals(3)))
def sparse_interactions(x, y, settings, noise, overall, slab, pairs, local):
    """With a column for every product, in place of the kernel."""
    main = (x / np.sqrt((overall * local) ** -2 + 1 / slab)).T
    products = [pairs**0.5 * a * b for a, b in itertools.combinations(main, 2)]
    design = np.column_stack([np.ones(len(y)), *main, *products])
    return process(y, design @ design.T, noise**2)


BIRTHS = {
    "trend": {"height": 0.9, "length": 0.4, "raw": reals(3)},
    "gain": {"height": 0.3, "length": 0.6, "raw": reals(3, shift=1)},
    "season": {"length": 0.7, "raw": reals(3, shift=2)},
    "week": {"raw": reals(6)},
}


@oracle(
    "hsgp",
    noise=0.8,
    **{f"{part}/{name}": value for part, own in BIRTHS.items() for name, value in own.items()},
)
def daily_births(x, phase, weekday, y, bound, num_terms, noise, **_):
    def slow(height, length, raw):
        frequency = np.arange(1, num_terms + 1) * np.pi / (2 * bound)
        power = 2 * np.pi * height**2 * stats.norm.pdf(frequency, scale=1 / length)
        return (raw * np.sqrt(power / bound)) @ np.sin(frequency[:, None] * (x + bound))

    season, week = BIRTHS["season"], BIRTHS["week"]["raw"]
    sd = np.sqrt([1, 2, 2] * special.ive([0, 1, 1], season["length"] ** -2))
    mean = slow(**BIRTHS["trend"]) + (sd * season["raw"]) @ [phase**0, np.cos(phase), np.sin(phase)]
    mean += np.exp(slow(**BIRTHS["gain"])) * np.array([*week, -sum(week)])[weekday]
    return stats.norm.logpdf(y, mean, noise).sum()


@oracle("bnn", layer0=reals(2, 2), layer1=reals(2, 2, shift=1), layer2=reals(2, 1), precision=2.0)
def tanh_network(x, y, width, layer0, layer1, layer2, precision):
    mean = np.tanh(np.tanh(x @ layer0) @ layer1) @ layer2
    return stats.norm.logpdf(y, mean, precision**-0.5).sum()


@oracle(
    "stein_bnn/all_rows",
    shrinkage=3.0,
    incoming=reals(2, 2),
    bias=reals(2, shift=1),
    outgoing=reals(2, shift=2),
    precision=2.0,
)
def relu_network(x, y, incoming, bias, outgoing, precision, **_):
    mean = np.maximum(x @ incoming + bias, 0) @ outgoing
    return stats.norm.logpdf(y, mean, precision**-0.5).sum()


@pytest.mark.parametrize("name", ORACLES)
def test_likelihood_is_exact_with_every_continuous_site_fixed(name):
    model, (sites, log_likelihood_fn, tolerance) = EXAMPLES[name], ORACLES[name]
    result = bf.marginal_likelihood(model.fix(**sites), seed=1)
    assert result.mcse == 0
    assert result.log_ml == pytest.approx(log_likelihood_fn(**model.inputs, **sites), abs=tolerance)


def test_a_vague_prior_is_accepted_though_rounding_makes_its_far_matrices_singular():
    with open_job(None, 1, False) as job:
        (side,) = set_up(job, [EXAMPLES["gp"]], {})
    assert {block.name for block in side.parts[0].cells.density.blocks} == set(ORACLES["gp"][0])


def log_integral_over_square(log_density_fn):
    """Gauss-Legendre quadrature over two probabilities."""
    nodes, weights = special.roots_sh_legendre(40)
    values = log_density_fn(nodes[:, None], nodes)
    return special.logsumexp(values, b=np.outer(weights, weights))


@pytest.mark.slow
def test_marginal_likelihood_of_a_hidden_markov_model():
    presses = np.array([[0.8, 0.3], [0.1, 0.6]])
    model = EXAMPLES["hmm_enum/plain"].fix(presses=presses)

    def log_joint(*stay):
        stay = np.broadcast_arrays(*stay)
        moves = np.array([[stay[0], 1 - stay[0]], [1 - stay[1], stay[1]]])
        log_prior = stats.beta.logpdf(stay, 2, 1).sum(axis=0)
        return log_prior + one_chain(**model.inputs, moves=moves, presses=presses)

    agrees(bf.marginal_likelihood(model, seed=1), log_integral_over_square(log_joint))


@pytest.mark.slow
def test_marginal_likelihood_of_recaptures():
    model = EXAMPLES["capture_recapture/constant"]
    truth = log_integral_over_square(lambda *both: constant_survival(model.inputs["seen"], *both))
    agrees(bf.marginal_likelihood(model, seed=1), truth)


@pytest.mark.slow
def test_marginal_likelihood_of_angles_under_a_circular_reparameteriser():
    model = EXAMPLES["ssbvm_mixture"].fix(**TORUS)
    circle = np.linspace(-np.pi, np.pi, 120, endpoint=False)
    first = np.stack(np.meshgrid(circle, circle), axis=-1)
    log_prior = stats.vonmises.logpdf(first, 1.0, loc=np.pi).sum(axis=-1)
    log_joint = log_prior + torus_mixture(model.inputs["angles"], first, **TORUS)
    truth = special.logsumexp(log_joint) + 2 * np.log(circle[1] - circle[0])
    agrees(bf.marginal_likelihood(model, seed=1), truth)


REFUSALS = {
    "funnel/centred": "observes nothing",
    "funnel/non_centred": "observes nothing",
    "neutra": "observes nothing",
    "hmm_enum/no_prior": "'moves'.*(masked|improper|no density)",
    "hmcecs/subsampled": "'rows' subsamples",
    "stein_bnn/subsampled": "'rows' subsamples",
    "vae": r"'decoder\$params' holds weights of a network that have no prior",
    "cvae": "'encoder' is a numpyro.param, which has no prior",
    "prodlda": "'words' is a numpyro.param, which has no prior|prng_key.*random",
    "stein_dmm": "'transition' is a numpyro.param, which has no prior",
}


@pytest.mark.parametrize("name", REFUSALS)
def test_examples_without_a_marginal_likelihood_are_refused_for_the_true_reason(name):
    with pytest.raises(bf.ModelError, match=REFUSALS[name]):
        bf.marginal_likelihood(ILL_POSED[name], seed=1)


def test_dropout_is_refused_though_the_weights_are_fixed():
    with pytest.raises(bf.ModelError, match=r"prng_key.*random"):
        bf.marginal_likelihood(ILL_POSED["prodlda"].fix(words=reals(2, 5)), seed=1)
