"""Group effects that are drawn from a linear mixed model, and ratios from shared random numbers."""

import functools
import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jaxbf as bf
from benchmarks import calibration, exact_mixed, generated, mixed
from benchmarks.problems import crossed_problem
from jaxbf._estimators.hierarchy.estimator import structure_of
from jaxbf._estimators.hierarchy.marginal_modes import find_modes
from jaxbf._estimators.hierarchy.proposal import Target
from jaxbf._estimators.job import open_job
from jaxbf._model import trace_models
from tests.oracles import agrees

METHOD = "importance sampling from a linear mixed model"
QUICKEST = "bernoulli", "shared ratio"
RNG = np.random.default_rng(1)
SUBJ, ITEM = np.indices((20, 20)).reshape(2, -1)[:, RNG.random(400) < 0.4]
X = RNG.choice([-0.5, 0.5], len(SUBJ))
Y = RNG.normal(0.3 * X + RNG.normal(0, 0.8, 20)[SUBJ] + RNG.normal(0, 0.4, 20)[ITEM])


def crossed(effect_sd=1.0, weight=1.0, sigma=1.0):
    """As many subjects as items, and each subject's two terms at sites of their own."""
    mean, effect = (
        numpyro.sample(name, dist.Normal(0, sd)) for name, sd in [("mean", 1), ("b", effect_sd)]
    )
    sd = numpyro.sample("sd", dist.HalfNormal(jnp.ones(2)))
    first, item, second = (numpyro.sample(name, dist.Normal().expand([20])) for name in "uvw")
    by_subj = first[SUBJ] + X * (0.3 * first + 0.4 * second)[SUBJ]
    centre = mean + weight * effect * X + sd[0] * by_subj + sd[1] * item[ITEM]
    numpyro.sample("y", dist.Normal(centre, sigma), obs=Y)


@functools.cache
def _crossed_terms():
    logs, is_same = np.linspace(-7, 1.5, 52), SUBJ[:, None] == SUBJ
    by_subj = is_same * (np.outer(1 + 0.3 * X, 1 + 0.3 * X) + 0.16 * np.outer(X, X))
    terms = []
    for first, second in ((a, b) for a in logs[30:] for b in logs):
        sd = np.exp([first, second])
        covariance = (
            np.eye(len(Y)) + 1 + sd[0] ** 2 * by_subj + sd[1] ** 2 * (ITEM[:, None] == ITEM)
        )
        (yy, xy), (_, xx) = np.stack([Y, X]) @ np.linalg.solve(covariance, np.stack([Y, X]).T)
        height = -(np.linalg.slogdet(2 * np.pi * covariance)[1] + yy) / 2
        terms.append([height + np.sum(stats.halfnorm.logpdf(sd) + np.log(sd / 6)), xy, xx])
    return np.transpose(terms)


def crossed_log_ml(effect_sd):
    height, xy, xx = _crossed_terms()
    ratio = 1 + effect_sd**2 * xx
    return special.logsumexp(height + (effect_sd * xy) ** 2 / ratio / 2 - np.log(ratio) / 2)


def structure(model):
    with open_job(None, 0, False) as job:
        return structure_of(job, trace_models([model], {}, 1)[0][0].cells)


def test_terms_are_grouped_by_their_levels_and_not_by_their_sites():
    found = structure(bf.Model(crossed))
    assert [factor[:, 0].tolist() for factor in found.factors] == [[4, 44], [24]]
    assert (found.coefficients.tolist(), found.others.tolist()) == ([0, 1], [2, 3])


def test_a_random_walk_has_no_groups():
    def walk():
        steps = numpyro.sample("steps", dist.Normal().expand([len(Y)]))
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("sd", dist.HalfNormal()) * steps.cumsum()), obs=Y
        )

    assert structure(bf.Model(walk)) is None


def test_the_precision_goes_to_the_ratio_and_each_side_keeps_its_own_error():
    model = bf.Model(crossed)
    result = bf.bayes_factor(model, model.fix(b=0), seed=1)
    assert result.method == METHOD
    assert "(Durbin & Koopman 1997)" in result.methods_sentence()
    agrees(result, crossed_log_ml(1) - crossed_log_ml(0), ceiling=0.01)
    for side, width in zip(result.diagnostics.values(), (1, 0), strict=True):
        assert 2 * result.mcse < side["mcse"] < 0.06
        assert abs(side["log_ml"] - crossed_log_ml(width)) < 4 * side["mcse"]


def test_a_comparison_has_independent_errors():
    model = bf.Model(crossed)
    result = bf.compare({"null": model.fix(b=0), "full": model}, seed=1)
    assert np.hypot(*result.log_ml_mcse) <= 0.02
    assert np.all(
        abs(result.log_ml - [crossed_log_ml(0), crossed_log_ml(1)]) < 4 * result.log_ml_mcse
    )


@pytest.mark.parametrize(("size", "share_draws"), [(5000, True), (3, True), (3, False)])
def test_a_curve_of_ratios(size, share_draws, tmp_path):
    model, widths = bf.Model(crossed), np.geomspace(0.01, 10, size)
    options = {"grid": {"effect_sd": widths}, "share_draws": share_draws, "checkpoint": tmp_path}
    curve = bf.sensitivity(model, model.fix(b=0), seed=1, **options)
    agrees(curve, np.array([crossed_log_ml(width) for width in widths]) - crossed_log_ml(0))
    saved = bf.load(tmp_path)
    np.testing.assert_array_equal([saved.log_bf, saved.mcse], [curve.log_bf, curve.mcse])


@pytest.mark.parametrize("size", [3, 5000])
def test_a_grid_that_changes_both_models(size, tmp_path):
    model, widths = exact_mixed.by_hand("poisson"), np.geomspace(0.05, 2, size)
    wider = model.with_inputs(share=2.0)
    curve = bf.sensitivity(model, wider, grid={"width": widths}, checkpoint=tmp_path, seed=1)
    own, theirs = (np.array([exact_mixed.log_ml("poisson", k * w) for w in widths]) for k in (1, 2))
    agrees(curve, own - theirs)
    errors = [side["mcse"] for side in curve.diagnostics.values()]
    assert np.all(np.abs(curve.log_ml - own) < 4 * errors[0])
    assert np.median(curve.mcse / np.hypot(*errors)) < 0.5
    np.testing.assert_array_equal(bf.load(tmp_path).mcse, curve.mcse)


def test_a_side_with_fewer_cells_than_the_other():
    model, grid = exact_mixed.by_hand("poisson"), {"width": [0.1, 0.3, 1], "share": [1, 1.5, 2]}
    fewer = bf.Model(functools.partial(lambda fn, width=1.0: fn(width), model.fn))
    log_ml = np.vectorize(functools.partial(exact_mixed.log_ml, "poisson"))
    truth = log_ml(np.array(grid["width"]))[:, None] - log_ml(np.outer(*grid.values()))
    agrees(bf.sensitivity(fewer, model, grid=grid, seed=1), truth)


def test_an_outlier_that_all_anchors_share_does_not_call_for_more_of_them():
    problem = crossed_problem(11, 9, "gaussian")
    curve = bf.sensitivity(*problem.pair(), grid={problem.key: problem.grid(137)}, seed=0)
    assert curve.diagnostics["numerator"]["sampled"].sum() <= 8
    assert curve.mcse.max() <= 0.02


def test_a_curve_of_marginal_likelihoods():
    widths = np.geomspace(0.05, 5, 30)
    curve = bf.sensitivity(bf.Model(crossed), grid={"effect_sd": widths}, seed=1)
    assert curve.method == f"{METHOD} with reweighting"
    agrees(curve, [crossed_log_ml(width) for width in widths])


MEANS = np.random.default_rng(2).normal(0.45, 1.45, 60)


def means(mean_prior, sd_prior):
    mean, sd = numpyro.sample("mean", mean_prior), numpyro.sample("sd", sd_prior)
    numpyro.sample(
        "y", dist.Normal(numpyro.sample("each", dist.Normal(mean, sd).expand([60]))), obs=MEANS
    )


def means_log_ml(mean_prior, sd_prior):
    steps, logs = np.linspace(-8, 8, 801), np.linspace(-28, 2, 601)
    mean, sd = np.sinh(steps)[:, None] / 500, np.exp(logs)
    squares = np.sum((MEANS - mean) ** 2, axis=1, keepdims=True)
    heights = -squares / 2 / (1 + sd**2) - 30 * np.log(2 * np.pi * (1 + sd**2))
    heights += mean_prior.logpdf(mean) + sd_prior.logpdf(sd) + logs
    return special.logsumexp(heights, b=np.cosh(steps)[:, None] / 500 * 0.02 * 0.05)


def test_the_tail_of_a_narrow_cauchy_prior_is_covered():
    model = bf.Model(functools.partial(means, dist.Cauchy(0, 0.02), dist.HalfNormal(1)))
    result = bf.marginal_likelihood(model, seed=1)
    assert result.method == METHOD
    agrees(result, means_log_ml(stats.cauchy(0, 0.02), stats.halfnorm()))


@pytest.mark.parametrize("scale", [1e-3, 1e-5, 1e-6])
def test_both_modes_of_a_variance_are_weighed(scale):
    model = bf.Model(lambda scale: means(dist.Normal(0, 1), dist.HalfCauchy(scale)), scale)
    result = bf.marginal_likelihood(model, seed=1)
    assert result.method == METHOD
    agrees(result, means_log_ml(stats.norm(), stats.halfcauchy(scale=scale)))


@pytest.mark.parametrize(("seed", "lesser"), [(67, [4.1e-8]), (11, [3.5e-4]), (1000, [])])
def test_a_mode_that_only_the_marginal_posterior_has(seed, lesser):
    """In the joint density, wide group effects beat a mean that lies far out in its prior.

    The lesser shares are the mass of means under a fifth of the data's, by quadrature.
    """
    model, log_ml = generated.problem("hierarchies", seed)
    result = bf.marginal_likelihood(model, seed=1)
    agrees(result, log_ml)
    assert result.method == METHOD
    assert list(result.modes["share"][1:]) == pytest.approx(lesser, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [16, 54, 94])
def test_a_coefficient_under_a_horseshoe_is_drawn_like_a_group(seed):
    model, log_ml = generated.problem("hierarchies", seed)
    result = bf.marginal_likelihood(model, seed=1)
    agrees(result, log_ml)
    assert result.method == METHOD
    assert result.diagnostics["num_draws"] <= 2048


@pytest.mark.parametrize("seed", [3042, 3073])
def test_a_few_groups_under_a_prior_that_conflicts_with_them(seed):
    model, log_ml = generated.problem("hierarchies", seed)
    assert len(model.inputs["y"]) == 6
    agrees(bf.marginal_likelihood(model, seed=seed), log_ml)


def test_chains_that_take_over_start_from_the_marginal_modes():
    model, log_ml = generated.problem("hierarchies", 569)
    with warnings.catch_warnings(action="ignore", category=bf.ReliabilityWarning):
        result = bf.marginal_likelihood(model, seed=569, max_seconds=40)
    # The centred model's own search misses this mode, and would be 108 too low without a flag.
    assert not result.reliable or abs(result.log_ml - log_ml) < 4 * result.mcse


@pytest.mark.parametrize(
    ("family", "method"),
    [
        pytest.param(family, method, marks=[pytest.mark.slow] * ((family, method) != QUICKEST))
        for family in exact_mixed.FAMILIES
        for method in calibration.MIXED
    ],
)
def test_error_bars_are_honest(family, method):
    runs = calibration.study(family, method, range(12))
    assert not (runs.flagged | runs.wrong).any()
    scores = runs.error / runs.mcse
    assert stats.chi2.cdf((scores**2).sum(), len(runs)) < 1 - 1e-4
    assert abs(scores.mean()) < 4 / len(runs) ** 0.5
    assert runs.mcse.max() <= 0.02


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.slow] * (n != "regressions")) for n in mixed.REFERENCE],
)
def test_studies_of_real_size(name, public_data):
    public_data("stroop_accuracy" if name == "stroop" else "eye_movements")
    log_bf, ratio_error, log_ml, error = mixed.REFERENCE[name]
    result = bf.bayes_factor(*mixed.REAL[name](), seed=1)
    agrees(result, log_bf, reference_error=ratio_error)
    own = result.diagnostics["numerator"]
    assert abs(own["log_ml"] - log_ml) < 4 * np.hypot(own["mcse"], error) < 0.4


@pytest.mark.parametrize("is_fixed", [True, False])
def test_a_null_that_comes_first_does_not_hide_a_coefficient(is_fixed):
    model = bf.Model(lambda weight=1.0: crossed(weight=weight))
    null = model.fix(b=0) if is_fixed else model.with_inputs(weight=0.0)
    with open_job(None, 0, False) as job:
        found = [structure_of(job, own.cells) for (own,) in trace_models([null, model], {}, 1)]
    assert [own.coefficients.tolist() for own in found] == [[0], [0, 1]]


@np.errstate(all="ignore")
def test_normal_effects_are_drawn_exactly_whatever_the_residual_scale():
    model = bf.Model(lambda: crossed(sigma=numpyro.sample("sigma", dist.HalfNormal())))
    with open_job(None, 0, False) as job:
        cell = trace_models([model], {}, 1)[0][0].cells
        rng, found = np.random.default_rng(0), structure_of(job, cell)
        target = Target(job, cell, found, np.zeros(cell.density.dim))
        conditional = find_modes([target], target.start, rng)[0][0].conditional
        others = conditional.reference[None] + 0.1 * found.is_direct
        effects, log_density = conditional.draw(others, *conditional.noise(rng, 1, 64))
        log_weights = target.gradients(others, effects[0])[0] - log_density[0]
    assert log_weights.std() < 0.1


def learning(effect_fn):
    """Normal data whose mean is `effect_fn`, given standard normal effects for 40 groups."""

    def model():
        z = numpyro.sample("z", dist.Normal().expand([40]))
        numpyro.sample("y", dist.Normal(effect_fn(z[:, None]), 0.3), obs=CURVES)

    return bf.Model(model)


TRIALS = np.arange(1, 13.0)
CURVES = np.random.default_rng(2).normal(
    0.25 * TRIALS**-0.6 + np.linspace(-0.4, 0.4, 40)[:, None], 0.3
)
SCALES = np.exp(np.linspace(-3, 0, 61))


def learning_log_ml(means, log_prior):
    """Of (point, trial) means plus half-normal group intercepts, over points with these masses."""
    within = CURVES - CURVES.mean(axis=1, keepdims=True)
    centred = means - means.mean(axis=1, keepdims=True)
    squares = np.sum(within**2) - 2 * centred @ within.sum(axis=0) + 40 * np.sum(centred**2, axis=1)
    heights = -squares / 0.18 - 220 * np.log(0.18 * np.pi) - 20 * np.log(12) + log_prior
    gaps = CURVES.mean(axis=1) - means.mean(axis=1)[:, None]
    variances = SCALES**2 + 0.09 / 12
    between = -np.sum(gaps**2, axis=1)[:, None] / variances / 2 - 20 * np.log(2 * np.pi * variances)
    between += stats.halfnorm.logpdf(SCALES) + np.log(SCALES * 0.05)
    return special.logsumexp(heights[:, None] + between)


def test_a_coefficient_with_a_bound_is_followed_exactly():
    def mean(z):
        effect, sd = (numpyro.sample(name, dist.HalfNormal()) for name in ("b", "sd"))
        return effect + sd * z

    logs = np.linspace(-12, 1, 1301)
    log_prior = stats.halfnorm.logpdf(np.exp(logs)) + logs + np.log(0.01)
    result = bf.marginal_likelihood(learning(mean), seed=1)
    assert result.method == METHOD
    agrees(result, learning_log_ml(np.outer(np.exp(logs), np.ones(12)), log_prior))


def test_a_curved_predictor_is_left_to_chains():
    def mean(z):
        size, rate = (numpyro.sample(name, dist.Normal()) for name in "bc")
        return size * TRIALS ** -jnp.exp(rate) + numpyro.sample("sd", dist.HalfNormal()) * z

    sizes, rates = np.reshape(
        np.meshgrid(*[np.linspace(-1, 1, 201) * k for k in (1, 6)]), (2, -1, 1)
    )
    log_prior = stats.norm.logpdf([sizes, rates]).sum(axis=(0, 2)) + np.log(0.01 * 0.06)
    result = bf.marginal_likelihood(learning(mean), seed=1)
    assert result.method != METHOD
    agrees(result, learning_log_ml(sizes * TRIALS ** -np.exp(rates), log_prior))


def test_effects_that_a_coefficient_multiplies_are_left_to_chains():
    def mean(z):
        spread = numpyro.sample("cv", dist.HalfNormal())
        return numpyro.sample("b", dist.Normal()) * (1 + spread * z)

    assert structure(learning(mean)) is None
