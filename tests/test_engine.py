import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import jaxbf as bf
from benchmarks import models
from jaxbf._engine import Engine
from tests.oracles import Y, agrees, normal_mean, normal_mean_log_ml, schools_log_ml

SCALES = np.geomspace(0.5, 20, 9)


@pytest.mark.parametrize("share_draws", [True, False])
@pytest.mark.parametrize("chain_method", ["vectorized", "parallel"])
def test_both_mappings(chain_method, share_draws):
    curve = bf.sensitivity(
        bf.Model(models.eight_schools),
        grid={"tau_scale": SCALES},
        share_draws=share_draws,
        sampler=bf.NUTS(chain_method=chain_method),
        seed=1,
    )
    agrees(curve, [schools_log_ml(scale) for scale in SCALES])


def test_batched_programs_lower_for_cuda_without_callbacks(monkeypatch):
    texts, prepare = {}, Engine.prepare

    def spy(engine, kernel, cells, lanes, *options):
        if kernel.fn.__name__ not in [*texts, "log_joint"]:
            assert kernel.width > 1
            lowered = engine.trace(kernel, cells, lanes).lower(lowering_platforms=("cuda",))
            texts[kernel.fn.__name__] = lowered.as_text()
        return prepare(engine, kernel, cells, lanes, *options)

    monkeypatch.setattr(Engine, "prepare", spy)
    sampler = bf.NUTS(chain_method="vectorized")
    bf.sensitivity(
        bf.Model(models.eight_schools), grid={"tau_scale": SCALES}, sampler=sampler, seed=1
    )
    assert set(texts) == {"inspect", "climb", "advance", "bridge", "weigh"}
    for text in texts.values():
        assert "xf64>" in text
        assert not any(word in text for word in ("callback", "infeed", "outfeed", "xf32>"))


def test_a_gaussian_process_does_not_deadlock_the_threads():
    x = np.linspace(0, 5, 40)
    y, kernel = np.sin(x), np.exp(-(np.subtract.outer(x, x) ** 2))

    def process(scale=1.0):
        height = numpyro.sample("height", dist.HalfNormal(scale))
        numpyro.sample("y", dist.MultivariateNormal(0, height * kernel + 0.1 * np.eye(40)), obs=y)

    heights, scales = np.linspace(0, 12, 1201), np.geomspace(0.3, 3, 500)
    likelihood = [
        stats.multivariate_normal(cov=h * kernel + 0.1 * np.eye(40)).pdf(y) for h in heights
    ]
    truth = np.log(
        integrate.simpson(
            stats.halfnorm.pdf(heights, scale=scales[:, None]) * likelihood, x=heights
        )
    )
    agrees(bf.sensitivity(bf.Model(process), grid={"scale": scales}, seed=1), truth)


def test_new_values_compile_nothing(compilations):
    def curve(y, scales, **options):
        full = bf.Model(lambda scale=1: normal_mean(y, 0.125, scale))
        return bf.sensitivity(full, full.fix(mean=0), grid={"scale": scales}, **options)

    curve(Y, SCALES, seed=1)
    assert compilations
    compilations.clear()
    scales = np.geomspace(0.1, 3, 700)
    again = curve(Y + 1, scales, seed=2, precision=0.01)
    assert not compilations
    assert (
        abs(again.log_ml[350] - normal_mean_log_ml(Y + 1, 0.125, scales[350])) < 4 * again.mcse[350]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("share_draws", [True, False])
def test_gpu_agrees_with_quadrature(share_draws):
    assert jax.devices()[0].platform == "gpu"
    scales = np.geomspace(0.5, 20, 40)
    curve = bf.sensitivity(
        bf.Model(models.eight_schools), grid={"tau_scale": scales}, share_draws=share_draws, seed=1
    )
    agrees(curve, [schools_log_ml(scale) for scale in scales])
