"""Fine grids are interpolated between cells that are reweighted in full."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxbf as bf
from jaxbf._estimate.mixture import Mixture
from tests.oracles import Y, agrees, normal_mean

MODEL = bf.Model(normal_mean)
GRID = {"location": np.linspace(-1, 1, 200), "scale": np.geomspace(0.5, 5, 200)}


def normal_log_ml(location, scale):
    """The closed form, through the sample mean."""
    constant = stats.norm.logpdf(Y, Y.mean()).sum() + np.log(2 * np.pi / len(Y)) / 2
    return constant + stats.norm.logpdf(Y.mean(), location, np.sqrt(scale**2 + 1 / len(Y)))


def test_few_cells_meet_all_the_draws_and_the_others_agree_with_that(monkeypatch):
    counts, reweight = [], Mixture.reweight
    monkeypatch.setattr(
        Mixture, "reweight", lambda *args: counts.append(args[1].size) or reweight(*args)
    )
    surface = bf.sensitivity(MODEL, grid=GRID, seed=1)
    agrees(surface, normal_log_ml(GRID["location"][:, None], GRID["scale"]))
    assert sum(counts) < surface.log_ml.size / 4

    monkeypatch.setattr("jaxbf._estimate.pool.can_interpolate", lambda _: False)
    plain = bf.sensitivity(MODEL, grid=GRID, seed=1)
    assert np.abs(surface.log_ml - plain.log_ml).max() < 0.001
    assert np.quantile(np.abs(surface.mcse / plain.mcse - 1), 0.9) < 0.2


@pytest.mark.parametrize(
    "shape_fn",
    [lambda x, xp: 1 + 0.2 * (xp.abs(x - 1.2345) < 1e-3), lambda x, xp: 0.5 + xp.abs(x - 1)],
    ids=["a narrow step", "a kink"],
)
def test_an_input_that_does_not_act_smoothly(shape_fn):
    model = bf.Model(lambda x=1.0: normal_mean(scale=shape_fn(x, jnp)))
    values = np.linspace(0.5, 2, 10_000)
    curve = bf.sensitivity(model, grid={"x": values}, seed=1)
    agrees(curve, normal_log_ml(0, shape_fn(values, np)), ceiling=0.01)


def test_one_bad_value_among_very_many():
    scales = np.linspace(0.5, 2, 70_000)
    scales[54_321] = -0.25
    with pytest.raises(bf.ModelError, match=r"scale=-0.25.*must be positive"):
        bf.sensitivity(MODEL, grid={"scale": scales})


def test_scattered_points_and_an_axis_of_two_values():
    rng = np.random.default_rng(0)
    points = pd.DataFrame(
        {"location": rng.choice([-1, 1], 10_000), "scale": rng.lognormal(0, 0.5, 10_000)}
    )
    curve = bf.sensitivity(MODEL, grid=points, seed=1)
    agrees(curve, normal_log_ml(points.location, points.scale))
