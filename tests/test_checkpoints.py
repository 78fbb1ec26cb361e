"""A sweep survives what happens to long jobs, and resumes to the same numbers."""

import errno
import os
import shutil
import time

import jax
import numpy as np
import pytest

import jaxbf as bf
from benchmarks import resuming
from jaxbf._engine import Engine
from jaxbf._estimate import steps
from jaxbf._sweep import checkpoint
from tests.oracles import Y, agrees, normal_mean, normal_mean_log_ml

MODEL = bf.Model(normal_mean)
SCALES = np.geomspace(0.1, 10, 24)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr("jaxbf._estimators.job.Job.capacity", lambda *_: 4)
    monkeypatch.setattr(checkpoint, "_SECONDS_BETWEEN_FILES", 0)


def sweep(folder, model=MODEL, **options):
    options = {"grid": {"scale": SCALES}, "share_draws": False} | options
    return bf.sensitivity(model, checkpoint=folder, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.nc")}


def interrupt_after(monkeypatch, count):
    enter, calls = steps._Solver._enter, iter(range(count))

    def counted(*args):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        enter(*args)

    monkeypatch.setattr(steps._Solver, "_enter", counted)


def test_ctrl_c_then_reading_then_resuming(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "_SECONDS_BETWEEN_FILES", 1000)
        interrupt_after(patch, 2)
        sweep(tmp_path)
    partial = bf.load(tmp_path)
    assert partial.reliable.tolist() == [True] * 8 + [False] * 16
    assert np.isnan(partial.log_ml[8:]).all()
    assert "resume" in partial.problems[0]
    with monkeypatch.context() as patch:
        interrupt_after(patch, 4)
        resumed = sweep(tmp_path)
    assert resumed.seed == partial.seed
    assert resuming.is_identical(resumed, sweep(None, seed=partial.seed))
    assert resuming.is_identical(resumed, bf.load(tmp_path))


@pytest.mark.parametrize("count", [1, 3, 5])
def test_a_pool_resumes_in_any_pass(tmp_path, monkeypatch, count):
    monkeypatch.setattr("jaxbf._estimators.policy.MAX_FOCUS", 40)
    monkeypatch.setattr("jaxbf._engine.Programs.block_size", 100)
    monkeypatch.setattr("jaxbf._estimators.policy.MAX_ANCHORS", 4)
    locations = np.linspace(-30, 30, 300)
    options = {"grid": {"location": locations}, "share_draws": True, "seed": 1}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, count)
        sweep(tmp_path, **options)
    resumed = sweep(tmp_path, **options)
    assert resuming.is_identical(resumed, sweep(None, **options))
    agrees(resumed, [normal_mean_log_ml(location=x) for x in locations])


def test_other_hardware_still_resumes(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, 2)
        sweep(tmp_path, seed=1)
    before = bf.load(tmp_path).log_ml[:8]
    monkeypatch.setattr("jaxbf._estimators.job.Job.capacity", lambda *_: 7)
    resumed = sweep(tmp_path)
    assert list(resumed.log_ml[:8]) == list(before)
    agrees(resumed, [normal_mean_log_ml(scale=scale) for scale in SCALES])


def test_damaged_files_are_redone(tmp_path):
    whole = sweep(tmp_path, seed=1)
    first, second, *_ = tmp_path.glob("cells-*.nc")
    for path, size in ((first, 3000), (second, 0), (tmp_path / "sweep/layout.nc", 900)):
        path.write_bytes(path.read_bytes()[:size])
    assert resuming.is_identical(sweep(tmp_path), whole)
    assert resuming.is_identical(bf.load(tmp_path), whole)


def test_another_sweep_is_refused_and_changes_nothing(tmp_path):
    def closure(y=Y, location=0.0):
        return bf.Model(lambda scale=1.0: normal_mean(y, location, scale))

    sweep(tmp_path, closure(), seed=1)
    before = contents(tmp_path)
    for model, options, what in [
        (closure(y=Y + 1e-6), {}, "model, or set of data"),
        (closure(location=1e-4), {}, "model, or set of data"),
        (closure().restrict(mean=(0, None)), {}, "model"),
        (closure(), {"grid": {"scale": SCALES * 1.001}}, "grid"),
        (closure(), {"precision": 0.01}, "choice of settings"),
        (closure(), {"share_draws": True}, "choice of settings"),
        (closure(), {"seed": 2}, "seed"),
    ]:
        with pytest.raises(bf.ModelError, match=f"of another {what}"):
            sweep(tmp_path, model, **options)
    assert contents(tmp_path) == before
    with pytest.raises(NotADirectoryError, match="Give it a folder"):
        sweep(next(iter(before)))


def test_a_full_disk_loses_nothing(tmp_path, monkeypatch):
    fsync, calls = os.fsync, iter(range(100))

    def sometimes_full(descriptor):
        if 2 <= next(calls) < 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr("os.fsync", sometimes_full)
    with pytest.warns(UserWarning, match="No space left") as caught:
        result = sweep(tmp_path, seed=1)
    assert len(caught) == 1
    assert resuming.is_identical(bf.load(tmp_path), result)
    assert not list(tmp_path.glob(".*"))


def test_a_second_process_that_starts_first(tmp_path, monkeypatch):
    other = sweep(tmp_path / "other", seed=7)
    found = checkpoint.Checkpoint._found

    def too_late(self, layout):
        shutil.copytree(tmp_path / "other/sweep", tmp_path / "shared/sweep")
        found(self, layout)

    monkeypatch.setattr(checkpoint.Checkpoint, "_found", too_late)
    assert resuming.is_identical(sweep(tmp_path / "shared"), other)


@pytest.mark.slow
def test_sigkill(tmp_path, monkeypatch):
    monkeypatch.undo()
    process = resuming.start("own chains", str(tmp_path))
    while process.poll() is None and not bf.load(tmp_path).reliable.any():
        time.sleep(0.1)
    process.kill()
    process.wait()
    assert 0 < bf.load(tmp_path).reliable.mean() < 1
    resumed = resuming.sweep("own chains", tmp_path)
    assert resuming.is_identical(resumed, resuming.sweep("own chains", seed=1))


def test_a_backend_that_does_not_report_memory(monkeypatch):
    monkeypatch.setattr(jax.stages.Compiled, "memory_analysis", lambda _: None)
    result = bf.marginal_likelihood(bf.Model(lambda: normal_mean(Y[:7])).fix(mean=0))
    assert result.log_ml == pytest.approx(normal_mean_log_ml(Y[:7], scale=0))


def test_a_program_that_would_not_fit_is_never_run(monkeypatch):
    call, sizes = Engine._call, []

    def measured(engine, program, kernel, *args):
        if kernel.fn.__name__ == "inspect":
            sizes.append(program.memory_analysis().output_size_in_bytes)
        return call(engine, program, kernel, *args)

    monkeypatch.setattr(Engine, "_call", measured)
    monkeypatch.setattr(Engine, "memory", 150_000)
    result = sweep(None, MODEL.fix(mean=0), grid={"y": [Y, Y + 1]})
    assert 0 < max(sizes) < 150_000
    assert result.log_ml[0] == pytest.approx(normal_mean_log_ml(scale=0))
