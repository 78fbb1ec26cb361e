"""Blocks of cells: what they cost the host, and what becomes of a cell that needs more."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxbf as bf
from benchmarks import exact, host_work, models
from jaxbf._engine import Engine
from jaxbf._estimate import loop
from jaxbf._estimators import policy
from tests.oracles import agrees, normal_mean, normal_mean_log_ml

VECTORIZED = bf.NUTS(chain_method="vectorized")


@pytest.fixture
def started(monkeypatch):
    """The estimator, cells and width of each batch, as it starts."""
    seen, initialise = [], loop._initialise

    def spy(job, anchors, batch):
        seen.append((batch.estimator, batch.block.cells.size, batch.block.width))
        initialise(job, anchors, batch)

    monkeypatch.setattr(loop, "_initialise", spy)
    return seen


def means(scale=1.0, count=40):
    with numpyro.plate("group", count):
        mean = numpyro.sample("mean", dist.Normal(0, scale))
        numpyro.sample("y", dist.Normal(mean, 1), obs=np.linspace(-2, 2, count))


def means_log_ml(scale):
    return stats.norm.logpdf(np.linspace(-2, 2, 40), 0, np.hypot(scale, 1)).sum()


@pytest.fixture
def lowered(monkeypatch):
    """The names of the kernels that are compiled. Every program must lower for CUDA."""
    seen, kernels, compile_ = set(), set(), Engine.compile

    def spy(engine, density, name, *program):
        if name not in seen:
            seen.add(name)
            kernels.update([name.fn.__name__] if hasattr(name, "fn") else [])
            text = engine.trace(*program).lower(lowering_platforms=("cuda",)).as_text()
            assert not any(word in text for word in ("callback", "infeed", "outfeed", "xf32>"))
        return compile_(engine, density, name, *program)

    monkeypatch.setattr(Engine, "compile", spy)
    return kernels


@pytest.mark.parametrize(
    "method", ["default", "bridge", pytest.param("thermodynamic", marks=pytest.mark.slow)]
)
def test_a_further_cell_costs_the_host_little_and_every_program_lowers(lowered, method):
    line = bf.Model(models.coin), "a", (1, 10), host_work.METHODS[method]
    curve = host_work.sweep_of(*line, 129)()
    agrees(curve, stats.betabinom.logpmf(9, 10, curve.grid["a"], 1))
    # Both sizes have blocks of one width, so nothing more is compiled.
    _, each = host_work.work_per_cell(line, (129, 160))
    assert each.calls < 50
    assert each.copied < 10_000
    kernel = {"default": "log_joint", "bridge": "bridge", "thermodynamic": "temper"}[method]
    assert kernel in lowered


@pytest.mark.slow
def test_a_pool_of_fixed_length_chains_lowers(lowered, started):
    scales = np.linspace(1, 1.2, 8)
    curve = bf.sensitivity(bf.Model(means), grid={"scale": scales}, sampler=VECTORIZED, seed=1)
    agrees(curve, list(map(means_log_ml, scales)))
    assert {name for name, *_ in started} == {"HMC bridge"}
    assert {"advance", "weigh"} <= lowered


def test_a_cell_that_fails_is_retried_in_a_small_block(started):
    def wall(y=1.0):
        x = numpyro.sample("x", dist.Gamma(3, 1))
        numpyro.sample("y", dist.Uniform(0, x), obs=y)

    y = np.append(1e-9 * np.arange(1, 20), 2)
    curve = bf.sensitivity(
        bf.Model(wall), grid={"y": y}, share_draws=False, sampler=VECTORIZED, seed=1
    )
    agrees(curve, stats.gamma.logsf(y, 2) - np.log(2))
    assert started[:2] == [("importance", 20, 20), ("mixture", 1, 2)]
    assert all(size == 1 for _, size, _ in started[1:])


def test_a_cell_does_not_depend_on_its_block():
    options = {"share_draws": False, "method": bf.Bridge(), "precision": 0.002, "seed": 1}
    few, many = (
        bf.sensitivity(bf.Model(exact.bioassay), grid={"width": widths}, **options)
        for widths in ([1, 3], [3, 0.2, 0.5, 1])
    )
    assert list(few.log_ml) == list(many.log_ml[[3, 0]])


def test_many_parameters_get_trajectories_of_a_fixed_length(started):
    agrees(bf.marginal_likelihood(bf.Model(means), seed=1), means_log_ml(1))
    agrees(
        bf.marginal_likelihood(bf.Model(means), sampler=bf.NUTS(num_chains=4), seed=1),
        means_log_ml(1),
    )
    assert [name for name, *_ in started] == ["HMC bridge", "bridge"]


def test_nuts_takes_over_where_they_are_too_short(monkeypatch, started):
    monkeypatch.setattr(policy, "MAX_HMC_LENGTH", 0.1)
    monkeypatch.setattr(policy.decisions, "MAX_HMC_DRAWS", policy.PILOT_DRAWS)
    agrees(bf.marginal_likelihood(bf.Model(means), seed=1), means_log_ml(1))
    assert [name for name, *_ in started] == ["HMC bridge", "bridge"]


@pytest.mark.slow
def test_a_straggler_goes_on_in_a_narrow_block(monkeypatch):
    widths, extend = [], loop._extend

    def spy(job, anchors, batch):
        if not widths:
            anchors.wanted[batch.rows[3]] = 40_000
        extend(job, anchors, batch)
        widths.append((batch.block.width, anchors.num_draws.max()))

    monkeypatch.setattr(loop, "_extend", spy)
    scales = np.geomspace(0.1, 10, 16)
    curve = bf.sensitivity(
        bf.Model(normal_mean), grid={"scale": scales}, share_draws=False, sampler=VECTORIZED, seed=1
    )
    agrees(curve, [normal_mean_log_ml(scale=scale) for scale in scales])
    assert widths == [(16, 2048), (2, 40_448)]


# After a program's first call, JAX raises the second kind.
@pytest.mark.parametrize("error", [jax.errors.JaxRuntimeError, ValueError])
def test_running_out_of_memory_halves_the_block(monkeypatch, started, error):
    call = Engine.call

    def exhausted(*_):
        raise error("RESOURCE_EXHAUSTED: Out of memory")

    def cramped(engine, program, *inputs):
        return call(engine, exhausted if started and started[-1][2] > 2 else program, *inputs)

    monkeypatch.setattr(Engine, "call", cramped)
    scales = [0.5, 1, 2, 4]
    curve = bf.sensitivity(
        bf.Model(normal_mean), grid={"scale": scales}, share_draws=False, sampler=VECTORIZED, seed=1
    )
    assert [width for *_, width in started] == [4, 2, 2]
    agrees(curve, [normal_mean_log_ml(scale=scale) for scale in scales])
