import subprocess
import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import jaxbf as bf
from benchmarks import models
from jaxbf._model import tracing
from tests.oracles import Y, agrees, normal_mean, normal_mean_log_ml, schools_log_ml

SCALES = np.geomspace(0.5, 20, 9)


@pytest.mark.parametrize(
    ("chain_method", "share_draws"),
    [
        pytest.param("vectorized", True, marks=pytest.mark.slow),
        ("parallel", True),
        ("parallel", False),
    ],
)
def test_both_mappings(chain_method, share_draws):
    curve = bf.sensitivity(
        bf.Model(models.eight_schools),
        grid={"tau_scale": SCALES},
        share_draws=share_draws,
        sampler=bf.NUTS(chain_method=chain_method),
        seed=1,
    )
    agrees(curve, [schools_log_ml(scale) for scale in SCALES])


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


@pytest.mark.parametrize("method", [None, bf.Bridge()], ids=["default", "bridge"])
def test_new_values_compile_nothing(compilations, method):
    def curve(y, scales, **options):
        full = bf.Model(lambda scale=1: normal_mean(y, 0.125, scale))
        return bf.sensitivity(
            full, full.fix(mean=0), grid={"scale": scales}, method=method, **options
        )

    curve(Y, SCALES, seed=1)
    assert compilations
    compilations.clear()
    scales = np.geomspace(0.1, 3, 700)
    again = curve(Y + 1, scales, seed=2, precision=0.01)
    assert not compilations
    assert (
        abs(again.log_ml[350] - normal_mean_log_ml(Y + 1, 0.125, scales[350])) < 4 * again.mcse[350]
    )


CACHED = """
import sys, jax
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
import jaxbf as bf
from tests.oracles import normal_mean
bf.sensitivity(bf.Model(normal_mean), grid={"scale": range(1, 9)}, seed=1)
print(events.count("cache_hits"), events.count("cache_misses"))
"""


def test_a_second_process_finds_every_program_in_the_persistent_cache(tmp_path):
    command = [sys.executable, "-c", CACHED, tmp_path]
    first, second = (subprocess.run(command, capture_output=True, check=True) for _ in range(2))
    hits, misses = map(int, second.stdout.split())
    assert (hits, misses) == (sum(map(int, first.stdout.split())), 0)
    assert hits >= 4


def test_a_nested_pair_is_traced_once(monkeypatch):
    traced, trace = [], tracing.trace_with
    monkeypatch.setattr(tracing, "trace_with", lambda *args: traced.append(args) or trace(*args))
    full = bf.Model(models.two_proportions)
    trio = {"free": full, "zero": full.fix(slope=0), "steep": full.fix(slope=-1)}
    table = bf.compare(trio, seed=1)
    assert len(traced) == 1
    alone = [bf.marginal_likelihood(model, seed=2) for model in trio.values()]
    errors = np.hypot(table.log_ml_mcse, [result.mcse for result in alone])
    assert np.all(np.abs(table.log_ml - [result.log_ml for result in alone]) < 4 * errors)
    assert errors.max() < 0.01
    other = bf.bayes_factor(full, full.with_inputs(intercept_mean=2.0).fix(slope=0), seed=1)
    agrees(other, -62.82517 + 44.66885)


def test_a_null_that_comes_first_does_not_vouch_for_the_full_model():
    def model():
        with numpyro.handlers.scale(scale=0.5):
            shift = numpyro.sample("shift", dist.Normal())
        normal_mean(location=shift)

    with pytest.raises(bf.ModelError, match="does not integrate to 1"):
        bf.bayes_factor(bf.Model(model).fix(shift=0), bf.Model(model))


@pytest.mark.gpu
@pytest.mark.parametrize("share_draws", [True, False])
def test_gpu_agrees_with_quadrature(share_draws):
    assert jax.devices()[0].platform == "gpu"
    scales = np.geomspace(0.5, 20, 40)
    curve = bf.sensitivity(
        bf.Model(models.eight_schools), grid={"tau_scale": scales}, share_draws=share_draws, seed=1
    )
    agrees(curve, [schools_log_ml(scale) for scale in scales])
