"""Posteriors whose mass is hard to find: several modes, steps, ridges and rounding noise."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro import factor, sample
from scipy import special, stats

import jaxbf as bf
from benchmarks import calibration, generated, hard
from jaxbf._estimators import policy
from jaxbf._estimators.modes.symmetries import Symmetries
from jaxbf._model.readout import Block
from jaxbf.core._mixtures import DEGREES, NormalMixture
from tests.oracles import agrees, two_modes

TWO_MODES = stats.norm.logpdf(6, 0, 25.01**0.5)
SLOW = "beta-binomial", "banana", "window", "two planets"


def heights_log_ml(scale):
    return generated.slope_log_ml(np.ones(50), hard.HEIGHTS, "normal", scale, 2.5)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n in SLOW)) for n in hard.PROBLEMS]
)
def test_the_mass_is_found_by_default(name):
    (model, truth), precision = hard.PROBLEMS[name], 0.1 if name == "banana" else 0.02
    result = bf.marginal_likelihood(model, precision=precision, seed=1)
    agrees(result, truth, ceiling=precision, reference_error=0.003)


def test_a_slope_far_out_in_its_prior():
    model = hard.far_slope()
    result = bf.bayes_factor(model, model.fix(b_x=0), seed=1)
    agrees(result, hard.FAR_SLOPE_LOG_BF, reference_error=0.003)
    assert "2 found in y ~ x" in repr(result)


@pytest.mark.parametrize(("family", "seed"), [("slopes", 12), ("mixed formulas", 0), ("lines", 1)])
def test_generated_problems(family, seed):
    model, truth = generated.problem(family, seed)
    agrees(bf.marginal_likelihood(model, seed=1), truth, reference_error=0.001)


@pytest.mark.slow
@pytest.mark.parametrize("family", generated.FAMILIES)
def test_no_generated_problem_is_silently_wrong(family):
    assert not calibration.study(family, "default", range(4)).wrong.any()


def test_the_modes_are_listed_printed_and_saved(tmp_path):
    result = bf.marginal_likelihood(bf.Model(two_modes), seed=1)
    agrees(result, TWO_MODES)
    result.save(tmp_path / "result.nc")
    for own in (result, bf.load(tmp_path / "result.nc")):
        np.testing.assert_allclose(own.modes[["share", "x"]], [[0.7, 6], [0.3, -6]], atol=0.01)
        assert "2 found, of which the largest holds 70% of the mass" in repr(own)


def test_one_mode_is_not_remarked_on():
    result = bf.marginal_likelihood(hard.heights(1.0).fix(sigma=7.0), seed=1)
    assert result.modes.share.tolist() == [1]
    assert "modes" not in repr(result)


def test_a_fit_has_every_mode_in_proportion():
    fit = bf.fit(bf.Model(two_modes), seed=1)
    assert fit.reliable
    np.testing.assert_allclose((fit.draws["x"] > 0).mean(axis=1), 0.7, atol=0.06)
    assert abs(fit.draws["x"]).std() == pytest.approx(0.1, rel=0.05)
    assert "Metropolis" in fit.methods_sentence()
    agrees(bf.marginal_likelihood(fit, seed=1), TWO_MODES)


@pytest.mark.parametrize("method", [None, bf.Bridge()])
def test_draws_from_one_mode_of_two(method):
    draws = {"x": np.random.default_rng(0).normal(6 * 25 / 25.01, 0.1, (4, 1000))}
    fit = bf.Fit.from_draws(bf.Model(two_modes), draws)
    agrees(bf.marginal_likelihood(fit, method=method, seed=1), TWO_MODES)


def needle():
    x = sample("x", dist.Normal().expand([3]))
    factor("needle", jnp.logaddexp(0, dist.Normal(1.234, 1e-4).log_prob(x).sum() + 12))


def test_draws_are_not_dropped_for_a_lesser_mode():
    draws = {"x": np.random.default_rng(0).normal(1.234, 1e-4, (4, 1000, 3))}
    result = bf.marginal_likelihood(bf.Fit.from_draws(bf.Model(needle), draws), seed=1)
    agrees(result, np.logaddexp(0, 12 + 3 * stats.norm.logpdf(1.234)))


@pytest.mark.parametrize(("count", "share_draws"), [(200, True), (9, False)])
def test_a_curve_along_which_the_mass_changes_mode(count, share_draws):
    scales = np.union1d(np.geomspace(1, 100, count), [9.2, 9.5, 9.8])
    curve = bf.sensitivity(hard.heights(), grid={"scale": scales}, share_draws=share_draws, seed=1)
    rows = np.flatnonzero((abs(scales - 9.5) < 0.7) | (np.arange(len(scales)) % 40 == 0))
    scores = (curve.log_ml[rows] - list(map(heights_log_ml, scales[rows]))) / curve.mcse[rows]
    assert curve.reliable.all() and curve.mcse.max() <= 0.02 and abs(scores).max() < 4
    assert curve.diagnostics["numerator"]["sampled"].sum() <= 20


def test_a_cell_learns_of_its_neighbours_modes():
    def fading(width=1.0):
        x = sample("x", dist.Normal().expand([3]))
        factor("peak", jnp.logaddexp(0, dist.Normal(1.5, width).log_prob(x).sum() + 7))

    widths = np.geomspace(1e-4, 0.2, 4)
    curve = bf.sensitivity(bf.Model(fading), grid={"width": widths}, share_draws=False, seed=1)
    agrees(curve, np.logaddexp(0, 7 + 3 * stats.norm.logpdf(1.5, 0, np.hypot(1, widths))))


@pytest.mark.slow
def test_modes_under_vmap():
    sampler, scales = bf.NUTS(chain_method="vectorized"), [9.0, 9.5, 50.0]
    curve = bf.sensitivity(hard.heights(), grid={"scale": scales}, sampler=sampler, seed=1)
    agrees(curve, list(map(heights_log_ml, scales)))


def signed(count=40):
    """Two modes, among too many parameters for importance sampling."""
    x = sample("x", dist.Normal(1, 3))
    rest = sample("rest", dist.Normal().expand([count]))
    sample("y", dist.Normal(x**2, 0.7), obs=9.0)
    sample("others", dist.Normal(rest), obs=np.zeros(count))


def test_many_parameters_get_a_bridge_for_each_mode():
    x = np.linspace(-6, 6, 24_001)
    joint = stats.norm.pdf(x, 1, 3) * stats.norm.pdf(9, x**2, 0.7) / 2000
    result, share = (
        bf.marginal_likelihood(bf.Model(signed), seed=1),
        joint[x > 0].sum() / joint.sum(),
    )
    agrees(result, np.log(joint.sum()) + 40 * stats.norm.logpdf(0, 0, 2**0.5))
    assert result.method.startswith("bridge")
    np.testing.assert_allclose(result.modes.share, [share, 1 - share], atol=0.01)
    fit = bf.fit(bf.Model(signed), seed=1)
    assert fit.reliable and fit.draws["x"].shape == (8, 1000)
    assert (fit.draws["x"] > 0).mean() == pytest.approx(share, abs=0.025)


@pytest.mark.parametrize(
    "names", [("mu0", "mu1", "mu2", "mu3"), ("north", "east", "south", "west")]
)
def test_sites_of_their_own_are_exchanged(names):
    centres = np.array([-30.0, -10, 10, 30])

    def model():
        means = jnp.stack([sample(name, dist.Normal(0, 30)) for name in names])
        factor("y", over_labels(dist.Normal(means[:, None], 0.1).log_prob(centres)))

    def over_labels(terms):
        return jnp.logaddexp.reduce(terms, axis=0).sum()

    result = bf.marginal_likelihood(bf.Model(model), seed=1)
    agrees(result, special.gammaln(5) + stats.norm.logpdf(centres, 0, np.hypot(30, 0.1)).sum())
    assert (result.modes.share > 0.02).sum() == 24


def test_rounding_noise_is_not_a_mode():
    def model():
        size = jnp.exp(sample("log_size", dist.Normal(0, 4)))
        # This is 0 at every size, but for rounding.
        factor("noise", 300 * ((size + 1.3) - size - 1.3))

    agrees(bf.marginal_likelihood(bf.Model(model), seed=1), 0, reference_error=1e-4)


def test_a_search_that_cannot_settle_is_flagged_until_it_has_more_effort(monkeypatch):
    monkeypatch.setattr(policy, "MAX_SCAN_POINTS", 300)
    model, truth = hard.PROBLEMS["sinusoid"]
    with pytest.warns(bf.ReliabilityWarning, match=r"narrow modes.*search_effort"):
        assert not bf.marginal_likelihood(model, seed=1).reliable
    result = bf.marginal_likelihood(model, sampler=bf.NUTS(search_effort=8), seed=1)
    agrees(result, truth, reference_error=0.001)
    with pytest.raises(ValueError, match="search_effort=0"):
        bf.NUTS(search_effort=0)


def test_chains_that_miss_what_the_search_found_are_flagged():
    method = bf.Thermodynamic(max_draws=100_000)
    with pytest.warns(bf.ReliabilityWarning):
        result = bf.marginal_likelihood(hard.heights(9.5), method=method, seed=1)
    assert not result.reliable and "missed" in result.diagnostics


@given(st.integers(0, 2**32), st.integers(2, 5))
def test_a_swap_permutes_the_weights_of_a_simplex(seed, count):
    limits = True, False, (-np.inf, np.inf)
    blocks = [
        Block("w", 0, (count - 1,), (count,), *limits),
        Block("m", count - 1, (count,), (count,), *limits),
    ]
    symmetries, point = (
        Symmetries(blocks, *np.ones((2, 2 * count - 1))),
        np.random.default_rng(seed).normal(size=2 * count - 1),
    )
    image = symmetries.apply(symmetries.moves[:1], point[None])[0, 0]
    before, after = (
        np.stack([dist.transforms.StickBreakingTransform()(x[: count - 1]), x[count - 1 :]])
        for x in (point, image)
    )
    np.testing.assert_allclose(after, before[:, [1, 0, *range(2, count)]], atol=1e-6)


@given(st.integers(0, 2**32), st.integers(1, 4), st.integers(1, 40))
def test_a_mixture_has_the_density_of_its_draws(seed, dim, count):
    rng = np.random.default_rng(seed)
    roots = np.eye(dim) + np.triu(rng.normal(0, 0.3, (count, dim, dim)), 1)
    mixture = NormalMixture.of(
        *rng.uniform(0.5, 1, (2, count)), rng.normal(0, 0.3, (count, dim)), roots
    )
    points = mixture.draw(rng.normal(size=(2000, dim + DEGREES)), rng.random((2000, 2)))[::2]
    log_density, _, log_ratio = mixture.evaluate(points)
    for weights in np.exp([stats.norm.logpdf(points).sum(axis=1) - log_density, -log_ratio]):
        assert abs(weights.mean() - 1) < 4.5 * stats.sem(weights) < 0.15
