import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats

import jaxbf as bf
from benchmarks.models import eight_schools
from tests.oracles import (
    Y,
    agrees,
    mean_by_quadrature,
    normal_mean,
    normal_mean_log_ml,
    schools_log_ml,
)

MODEL = bf.Model(normal_mean)
SCALES = np.geomspace(0.01, 100, 40)
both_routes = pytest.mark.parametrize("method", [None, bf.Bridge()], ids=["default", "bridge"])


@both_routes
@pytest.mark.slow
def test_scale_and_location_far_into_conflict(method):
    locations, scales = np.linspace(-6, 6, 25), np.geomspace(0.1, 10, 7)
    curve = bf.sensitivity(
        MODEL, grid={"location": locations, "scale": scales}, method=method, seed=1
    )
    agrees(curve, [[normal_mean_log_ml(Y, m, s) for s in scales] for m in locations])
    assert curve.log_bf is None
    assert 5 < curve.diagnostics["numerator"]["sampled"].sum() < 100


@both_routes
def test_bound(method):
    def bounded(high=1.0):
        mean = numpyro.sample("mean", dist.TruncatedNormal(0, 1, low=-1, high=high))
        numpyro.sample("y", dist.Normal(mean, 1), obs=Y)

    highs = np.linspace(-0.9, 4, 30)
    curve = bf.sensitivity(bf.Model(bounded), grid={"high": highs}, method=method, seed=1)
    agrees(curve, [mean_by_quadrature(stats.truncnorm(-1, high)) for high in highs])


def test_a_wall_that_moves_is_never_reweighted():
    def window(centre=0.0):
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("inside", jnp.where(jnp.abs(x - centre) < 0.6, 0, -jnp.inf))

    centres = np.linspace(-1.5, 1.5, 7)
    curve = bf.sensitivity(bf.Model(window), grid={"centre": centres}, seed=1)
    agrees(curve, np.log(stats.norm.cdf(centres + 0.6) - stats.norm.cdf(centres - 0.6)))
    assert curve.diagnostics["numerator"]["sampled"].all()


def test_group_level_scale():
    scales = np.geomspace(0.05, 50, 20)
    curve = bf.sensitivity(bf.Model(eight_schools), grid={"tau_scale": scales}, seed=1)
    agrees(curve, [schools_log_ml(scale) for scale in scales])


def test_input_that_reaches_the_likelihood():
    def non_centred(scale=1.0):
        numpyro.sample("y", dist.Normal(scale * numpyro.sample("z", dist.Normal()), 1), obs=Y)

    curve = bf.sensitivity(bf.Model(non_centred), grid={"scale": SCALES}, seed=1)
    agrees(curve, [normal_mean_log_ml(scale=scale) for scale in SCALES])


def test_input_that_picks_the_family():
    def either(family="normal", scale=1.0):
        prior = {"normal": dist.Normal, "cauchy": dist.Cauchy}[family](0, scale)
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", prior), 1), obs=Y)

    full, scales = bf.Model(either), np.geomspace(0.2, 5, 6)
    curve = bf.sensitivity(
        full, full.fix(mean=0), grid={"scale": scales, "family": ["normal", "cauchy"]}, seed=1
    )
    truth = [
        [mean_by_quadrature(family(0, s)) for family in (stats.norm, stats.cauchy)] for s in scales
    ]
    agrees(curve, truth - stats.norm.logpdf(Y).sum())
    assert list(curve.to_xarray().family) == ["normal", "cauchy"]


def test_input_that_goes_into_numpy():
    def by_variance(variance=1):
        normal_mean(scale=np.sqrt(variance))

    curve = bf.sensitivity(bf.Model(by_variance), grid={"variance": [1, 2.5]}, seed=1)
    agrees(curve, [normal_mean_log_ml(scale=variance**0.5) for variance in (1, 2.5)])


def test_table_of_points_keeps_order_and_repeats():
    points = pd.DataFrame(
        {"scale": [2, 0.5, 1, 2, 3, 0.7], "location": [0, 1, 2, 0, -1, 0]}, index=list("fedcba")
    )
    curve = bf.sensitivity(MODEL, grid=points, seed=1)
    agrees(curve, [normal_mean_log_ml(Y, row.location, row.scale) for row in points.itertuples()])
    assert curve.log_ml[0] == curve.log_ml[3]
    assert list(curve.to_frame().scale) == list(points.scale)


def test_data_as_a_grid_key():
    datasets = [Y, Y + 1, -Y]
    curve = bf.sensitivity(MODEL, MODEL.fix(mean=0), grid={"y": datasets}, seed=1)
    agrees(curve, [normal_mean_log_ml(y) - stats.norm.logpdf(y).sum() for y in datasets])


def test_a_key_reaches_both_models_unless_one_is_finished():
    shifted, grid = MODEL.with_inputs(location=2), {"scale": SCALES}
    top = np.array([normal_mean_log_ml(scale=scale) for scale in SCALES])
    bottom = np.array([normal_mean_log_ml(location=2, scale=scale) for scale in SCALES])
    agrees(bf.sensitivity(MODEL, shifted, grid=grid, seed=1), top - bottom)
    still = bf.marginal_likelihood(shifted, seed=2)
    agrees(bf.sensitivity(MODEL, still, grid=grid, seed=1), top - normal_mean_log_ml(location=2))


def test_a_null_that_ignores_the_key_is_sampled_once():
    def two(scale=1.0):
        mean = numpyro.sample("mean", dist.Normal(0, scale))
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("sd", dist.Exponential())), obs=Y)

    full = bf.Model(two)
    curve = bf.sensitivity(
        full, full.fix(mean=0), grid={"scale": SCALES[15:20]}, share_draws=False, seed=1
    )
    assert np.ptp(curve.log_ml - curve.log_bf) < 1e-12


def test_one_failing_cell_leaves_the_others():
    def sometimes(gap=0.0):
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("hole", jnp.where(jnp.abs(x) < gap, jnp.nan, 0))

    with pytest.warns(bf.ReliabilityWarning, match="gap=0.3.*NaN") as caught:
        curve = bf.sensitivity(bf.Model(sometimes), grid={"gap": [0, 0.3]}, seed=1)
    assert len(caught) == 1
    assert caught[0].filename == __file__
    assert list(curve.reliable) == list(curve.to_frame().reliable) == [True, False]
    assert abs(curve.log_ml[0]) < 1e-3


def test_a_cell_does_not_depend_on_its_place_in_the_grid():
    forward, backward = (
        bf.sensitivity(MODEL, grid={"scale": scales}, share_draws=False, seed=1).log_ml
        for scales in ([1, 2, 3], [3, 2])
    )
    assert list(forward[1:]) == list(backward[::-1])


@pytest.mark.slow
def test_errors_of_reweighted_cells_match_their_scatter():
    model, scales = bf.Model(eight_schools), np.geomspace(0.5, 50, 8)
    truth = [schools_log_ml(scale) for scale in scales]
    curves = [bf.sensitivity(model, grid={"tau_scale": scales}, seed=seed) for seed in range(24)]
    scores = np.array([(curve.log_ml - truth) / curve.mcse for curve in curves])
    assert 0.7 < np.sqrt(np.mean(scores**2)) < 1.3
    assert all(curve.mcse.max() <= 0.02 for curve in curves)


def test_a_table_with_an_input_called_dataset():
    model = bf.Model(lambda dataset=0, mean=0: numpyro.sample("y", dist.Normal(mean), obs=dataset))
    result = bf.sensitivity(model, grid=pd.DataFrame({"dataset": [1, 2], "mean": [0, 5]}))
    assert result.log_ml.tolist() == pytest.approx(stats.norm.logpdf([1, 3]))
