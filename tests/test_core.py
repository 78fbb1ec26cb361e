import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, special, stats

from jaxbf import core
from jaxbf.core._bridge import BridgeSums
from jaxbf.core._diagnostics import Batches
from jaxbf.core._importance import WeightSums
from jaxbf.core._thermodynamic import PathSums

seeds = st.integers(0, 2**32 - 1)


def log_gamma_density(x):
    return jnp.sum(2 * x - jnp.exp(x)) + 40


def log_gamma_chains(rng, shape, correlation):
    """Exact draws of log Gamma(2), autocorrelated along axis -2."""
    noise = rng.normal(size=shape) * np.sqrt(1 - correlation**2)
    noise[..., 0, :] = rng.normal(size=noise[..., 0, :].shape)
    return np.log(
        stats.gamma.ppf(special.ndtr(signal.lfilter([1], [1, -correlation], noise, axis=-2)), 2)
    )


@pytest.mark.parametrize(("correlation", "warp"), [(0, True), (0.9, True), (0.5, False)])
def test_bridge_under_jit_and_vmap_in_float32(correlation, warp):
    draws = log_gamma_chains(np.random.default_rng(0), (120, 2, 800, 4), correlation)
    estimate = jax.jit(
        jax.vmap(lambda key, x: core.bridge_sampling(key, log_gamma_density, x, warp=warp))
    )
    result = estimate(jax.random.split(jax.random.key(0), 120), draws)
    scores = (result.log_ml - 40) / result.mcse
    assert result.mcse.max() < 0.05
    assert abs(scores.mean()) < 0.5
    assert 0.8 < scores.std() < 1.25


@pytest.mark.parametrize(
    ("estimator", "is_wide"),
    [
        ("importance_sampling", False),
        ("importance_sampling", True),
        pytest.param("thermodynamic_integration", False, marks=pytest.mark.slow),
    ],
)
def test_whole_estimators_under_jit_and_vmap(estimator, is_wide):
    draws = log_gamma_chains(np.random.default_rng(0), (60, 2, 200, 3), 0)
    given = 3 * draws[:, 0, 0] if estimator == "importance_sampling" else draws
    estimate = jax.vmap(lambda key, x: getattr(core, estimator)(key, log_gamma_density, x))
    with jax.enable_x64(is_wide):
        result = jax.jit(estimate)(jax.random.split(jax.random.key(0), 60), given)
    scores = (np.asarray(result.log_ml) - 40) / np.asarray(result.mcse)
    assert np.max(np.asarray(result.mcse)) < 0.02
    assert abs(scores.mean()) < 0.55
    assert 0.7 < scores.std() < 1.3


def test_bridge_never_hides_nan():
    draws = log_gamma_chains(np.random.default_rng(0), (2, 200, 1), 0)
    holed = lambda x: log_gamma_density(x) + jnp.where(x[0] > 1.5, jnp.nan, 0)  # noqa: E731
    assert np.isnan(core.bridge_sampling(jax.random.key(0), holed, draws).log_ml)


@given(seeds, st.floats(-1e5, 1e5))
def test_a_constant_factor_moves_the_estimate_alone(seed, shift):
    log_ratios = np.random.default_rng(seed).normal(size=(2, 50, 4))
    plain, shifted = core.solve_bridge(log_ratios), core.solve_bridge(log_ratios + shift)
    assert shifted.log_ml - shift == pytest.approx(plain.log_ml, abs=1e-7)
    assert shifted.mcse == pytest.approx(plain.mcse, rel=1e-6)


@given(seeds, st.integers(1, 12))
def test_the_fit_is_exact_for_a_normal_target(seed, dim):
    rng = np.random.default_rng(seed)
    root, mean = np.eye(dim) + 0.3 * np.tril(rng.normal(size=(dim, dim)), -1), rng.normal(size=dim)
    offsets = rng.normal(size=(400, dim)) @ root.T
    fitted = core.fit_gaussian(mean + offsets, -offsets @ np.linalg.inv(root @ root.T))
    factor = fitted.colour(np.eye(dim))
    np.testing.assert_allclose(factor.T @ factor, root @ root.T, atol=0.03)
    np.testing.assert_allclose(fitted.mean, mean, atol=0.02)


def test_the_transport_map_against_automatic_differentiation():
    def funnel(x):
        return -0.5 * jnp.sum((x[1:] * jnp.exp(-x[0] / 2)) ** 2) - 2.5 * x[0] - jnp.exp(x[0])

    rng = np.random.default_rng(0)
    log_scale = np.log(rng.gamma(2, size=(2000, 1)))
    draws = np.hstack([log_scale, rng.normal(size=(2000, 9)) * np.exp(log_scale / 2)])
    with jax.enable_x64(True):
        gradients = np.asarray(jax.vmap(jax.grad(funnel))(draws))
        transport = core.fit_proposal(draws, gradients).bend
        straight = transport.straighten(draws[:50])
        restored, log_jacobian = transport.restore(straight)
        jacobians = jax.vmap(jax.jacfwd(lambda y: transport.restore(y)[0]))(straight)
        pulled = jax.vmap(
            jax.grad(lambda y: funnel(transport.restore(y)[0]) + transport.restore(y)[1])
        )(straight)
    assert np.abs(transport.squeeze).max() > 0.2
    np.testing.assert_allclose(restored, draws[:50], atol=1e-9)
    np.testing.assert_allclose(log_jacobian, np.linalg.slogdet(jacobians)[1], atol=1e-9)
    np.testing.assert_allclose(
        transport.straighten_gradients(straight, gradients[:50]), pulled, atol=1e-8
    )


@pytest.mark.parametrize("correlation", [0, 0.5, 0.9])
def test_variance_of_an_autoregression(correlation):
    terms = signal.lfilter(
        [1], [1, -correlation], np.random.default_rng(0).normal(size=(200, 4, 1000))
    )
    assert core.variance_of_sum(terms).mean() == pytest.approx(
        4000 / (1 - correlation) ** 2, rel=0.1
    )


def test_reweighting_under_jit():
    rng, anchors, targets = np.random.default_rng(0), np.array([1.0, 3.0]), np.array([1.5, 2.5, 30])
    draws = np.concatenate([rng.normal(0, scale, (40, 64)) for scale in anchors])

    @jax.jit
    def pooled(draws):
        log_densities = -0.5 * (draws / np.concatenate([anchors, targets])[:, None, None]) ** 2
        mixture = core.mixture_log_density(log_densities[:2], jnp.log(anchors), np.full(2, 2560))
        return core.reweight(
            core.sum_segments(log_densities[2:] - mixture), np.repeat(np.eye(2), 40, 0)
        )

    result = pooled(draws)
    mcse = np.linalg.norm(result.influence, axis=1)
    assert np.all(np.abs(result.log_ml - np.log(targets))[:2] < 4 * mcse[:2])
    assert mcse[:2].max() < 0.02
    assert result.tail_index[:2].max() < 0.1 < 0.5 < result.tail_index[2]


def test_climb_finds_the_mode_of_a_curved_valley():
    def rosenbrock(x):
        return -100 * (x[1] - x[0] ** 2) ** 2 - (1 - x[0]) ** 2

    with jax.enable_x64(True):
        starts = jnp.array([[-1.2, 1.0], [30.0, -20.0]])
        summits = jax.vmap(lambda x: core.climb(rosenbrock, x, 1000, 1e-12))(starts)
    np.testing.assert_allclose(summits.position, 1, atol=1e-3)


@pytest.mark.parametrize("shape", [0.1, 0.6, 1.2])
def test_pareto_k_is_the_published_statistic(shape):
    log_weights = np.log(stats.genpareto.rvs(shape, size=2048, random_state=0))
    found = core.average_weights(log_weights.reshape(-1, 2), np.resize([0.1, 0, -0.1], (1024, 2)))
    with jax.enable_x64(True):
        _, expected = blackjax.diagnostics.psis_weights(jnp.asarray(log_weights))
    assert found.pareto_k == pytest.approx(float(expected), abs=1e-9)


@given(seeds, st.lists(st.integers(1, 40), min_size=1, max_size=8), st.sampled_from([4, 16]))
def test_batches_hold_the_sums_of_consecutive_values(seed, counts, room):
    values = np.random.default_rng(seed).normal(size=(2, sum(counts)))
    batches = Batches.of(values).emptied(room)
    for piece in np.split(values, np.cumsum(counts)[:-1], axis=1):
        batches = batches.add(piece)
    stretches = np.split(values, np.cumsum(batches.sizes)[:-1], axis=1)
    np.testing.assert_allclose(batches.sums.T, [x.sum(axis=1) for x in stretches], atol=1e-12)
    assert min(room // 2, sum(counts)) <= batches.num_used == np.count_nonzero(batches.sizes)


@given(seeds)
def test_running_sums_give_the_estimate_of_all_the_draws(seed):
    rng = np.random.default_rng(seed)
    weights, path = rng.normal(size=(2, 3, 256, 2)), rng.normal(size=(3, 2, 40, 4))
    temperatures = np.array([0, 0.1, 0.5, 1])
    weight_sums, path_sums = WeightSums.empty(np.float64(0.3)), PathSums.empty(2, 128, 4)
    for at in range(3):
        weight_sums = weight_sums.add(*weights[:, at])
        path_sums = path_sums.add(temperatures, path[at])
    np.testing.assert_allclose(
        weight_sums.estimate(), core.average_weights(*weights.reshape(2, -1, 2))
    )
    whole = core.integrate_path(temperatures, np.hstack(path))
    np.testing.assert_allclose(
        np.hstack(path_sums.estimate(temperatures)[:7]), np.hstack(whole[:7]), atol=1e-9
    )


def test_a_bridge_recovers_from_a_poor_pilot():
    def log_ratios(rng, gap, count):
        """Between normal densities whose means are so far apart, with a log integral of 7."""
        return 7 + gap * rng.normal(size=(2, count, 4)) + gap**2 / 2 * np.array([1, -1, -1, -1])

    scores = []
    for rng in map(np.random.default_rng, range(200)):
        sums = BridgeSums.of(log_ratios(rng, 7, 64))
        sums = sums._replace(terms=sums.terms.emptied(256).add(sums.terms.sums))
        for _ in range(12):
            sums, _ = sums.add(log_ratios(rng, 1, 64))
        found = sums.estimate()
        assert found.mcse < 0.03
        scores.append((found.log_ml - 7) / found.mcse)
    assert abs(np.mean(scores)) < 4 / np.sqrt(200)
    assert 0.8 < np.std(scores) < 1.2
