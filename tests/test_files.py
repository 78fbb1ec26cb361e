"""Results are saved whole, open in xarray, and stay readable."""

import dataclasses
import os
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import jaxbf as bf
from jaxbf.results import _files
from tests.oracles import Y, agrees, normal_mean, normal_mean_log_ml

MODEL = bf.Model(normal_mean).named("<b>größe/1</b>")
NULL = MODEL.fix(mean=0)
SAVED = Path(__file__).parent / "saved"


def flagged_curve():
    with pytest.warns(bf.ReliabilityWarning, match="budget"):
        return bf.sensitivity(
            MODEL.restrict(mean=(0, None)),
            NULL,
            grid={"scale": [1, 2], "location": [0]},
            precision=1e-9,
            method=bf.Bridge(max_draws=2000),
            seed=1,
        )


def with_any_prior(prior=None):
    normal_mean(location=prior.mean)


MAKERS = {
    "path": lambda: bf.marginal_likelihood(MODEL, method=bf.Thermodynamic(), seed=1),
    "ratio": lambda: bf.bayes_factor(MODEL, NULL, seed=1),
    "savage_dickey": lambda: bf.savage_dickey(bf.fit(MODEL, seed=1), "mean", seed=1),
    "comparison": lambda: bf.compare({"a/b": MODEL, "é": NULL}, seed=1),
    "flagged": flagged_curve,
    "table": lambda: bf.sensitivity(MODEL, grid=pd.DataFrame({"scale": np.arange(1, 99)}), seed=1),
    "arrays": lambda: bf.sensitivity(NULL, grid={"y": [Y, Y + 1]}),
    "closed form": lambda: bf.conjugate.normal_effect(0.1, se=0.05, prior_sd=0.2),
    "closed forms": lambda: bf.conjugate.normal_effect(0.1, se=0.05, prior_sd=[0.1, 0.2]),
}


def fields_of(result):
    return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}


@pytest.mark.parametrize("kind", MAKERS)
def test_every_field_comes_back(kind, tmp_path):
    result = MAKERS[kind]()
    result.save(tmp_path / "result.nc")
    loaded = bf.load(tmp_path / "result.nc")
    assert (type(loaded), repr(loaded)) == (type(result), repr(result))
    np.testing.assert_equal(fields_of(loaded), fields_of(result))
    assert loaded.versions["jaxbf"] == bf.__version__
    view = xr.load_dataset(tmp_path / "result.nc")
    np.testing.assert_array_equal(view["reliable"], result.reliable)
    np.testing.assert_array_equal(view["mcse"], result.mcse)


def test_a_loaded_result_is_as_good_as_new(tmp_path):
    fit = bf.fit(MODEL, seed=1)
    fit.save(tmp_path / "fit.nc")
    draws = bf.load(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(draws.summary(), fit.summary())
    assert repr(draws) == repr(fit)
    bf.marginal_likelihood(bf.Fit.from_draws(MODEL, draws), seed=1).save(tmp_path / "top.nc")
    top = bf.load(tmp_path / "top.nc")
    assert top.settings["precision"] == 0.02
    agrees(bf.bayes_factor(top, NULL), normal_mean_log_ml() - normal_mean_log_ml(scale=0))
    with pytest.raises(bf.ModelError, match="different data"):
        bf.bayes_factor(top, NULL.with_inputs(y=Y + 1))


def test_objects_in_a_grid_are_saved_as_their_labels(tmp_path):
    grid = {"prior": [dist.Normal(0.0), dist.Normal(1.0)]}
    curve = bf.sensitivity(bf.Model(with_any_prior, grid["prior"][0]), grid=grid, seed=1)
    curve.save(tmp_path / "curve.nc")
    pd.testing.assert_frame_equal(bf.load(tmp_path / "curve.nc").to_frame(), curve.to_frame())


LEAVES = st.one_of(
    st.none(),
    st.text(),
    st.floats(),
    st.integers(),
    arrays.arrays(st.sampled_from([bool, np.int8, np.int64, float]), st.integers(0, 99)),
)


@given(st.recursive(LEAVES, lambda x: st.lists(x) | st.dictionaries(st.text(), x), max_leaves=4))
def test_any_value_survives(value):
    np.testing.assert_equal(_files.from_bytes(_files.to_bytes([value]), "test"), [value])


def test_files_that_cannot_be_read(tmp_path, monkeypatch):
    result, path = MAKERS["closed form"](), tmp_path / "result.nc"
    result.save(path)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ValueError, match="damaged"):
        bf.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(_files, "FORMAT_VERSION", 99)
        result.save(path)
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        bf.load(path)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        bf.load(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"nowhere.result\.nc"):
        result.save(tmp_path / "nowhere" / "result.nc")


SECRET = np.random.default_rng(0).normal(500, 100, 300).round(3)


def exact(y):
    return bf.marginal_likelihood(NULL.with_inputs(y=y))


@pytest.mark.parametrize("y", [SECRET[:5], SECRET])
def test_a_saved_result_holds_no_response(y, tmp_path):
    result, path = exact(y), tmp_path / "result.nc"
    result.save(path)
    for content in (path.read_bytes(), pickle.dumps(result)):
        assert not any(value.tobytes() in content or f"{value}".encode() in content for value in y)
    loaded = bf.load(path)
    for same in (y[::-1], y.astype(np.float32), y * (1 + 1e-14)):
        assert abs(bf.bayes_factor(loaded, exact(same)).log_bf) < 1e-6 * abs(loaded.log_ml)
    # The second has the same sum.
    for other in (np.append(y[1:], y[0] + 0.001), y + np.eye(len(y))[0] - np.eye(len(y))[1], y[1:]):
        with pytest.raises(bf.ModelError, match="different data"):
            bf.bayes_factor(loaded, NULL.with_inputs(y=other))


def test_a_file_of_format_1_knows_its_data_and_is_saved_again_without_them(tmp_path):
    bf.load(SAVED / "1" / "path.nc").save(tmp_path / "again.nc")
    for path, has_data in ((SAVED / "1" / "path.nc", True), (tmp_path / "again.nc", False)):
        assert (b"-0.4, 0.2, 0.6" in path.read_bytes()) == has_data
        truth = normal_mean_log_ml() - normal_mean_log_ml(scale=0)
        agrees(bf.bayes_factor(bf.load(path), NULL), truth)
        with pytest.raises(bf.ModelError, match="different data"):
            bf.bayes_factor(bf.load(path), NULL.with_inputs(y=Y + 1))


@given(st.floats(0, 1, exclude_max=True), st.integers(1, 255))
def test_any_altered_byte_is_noticed(where, change):
    content = bytearray(_files.to_bytes({"log_bf": 1.2345, "draws": SECRET}))
    # Half of the changes go to the checksum itself, and to the marker before it.
    content[int(where * len(content)) if change % 2 else -1 - int(where * 80)] ^= change
    with pytest.raises(ValueError, match="damaged or altered"):
        _files.from_bytes(bytes(content), "test")


@pytest.mark.skipif(os.name != "posix", reason="sets POSIX permissions")
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400])
def test_a_replaced_file_keeps_its_permissions(mode, tmp_path):
    result, path, link = MAKERS["closed form"](), tmp_path / "result.nc", tmp_path / "link.nc"
    path.touch()
    path.chmod(mode)
    link.symlink_to(path)
    for target in (path, link):
        result.save(target)
        assert path.stat().st_mode & 0o777 == mode
    assert link.is_symlink()
    assert bf.load(path).log_bf == result.log_bf


@pytest.mark.parametrize(
    "path", sorted(SAVED.glob("*/*.nc")), ids=lambda p: f"{p.parent.name}/{p.stem}"
)
def test_files_of_every_format_still_open(path):
    """These files are never written again. Beside each is how it printed when it was saved."""
    result = bf.load(path)
    numbers = re.compile(r"-?\d+\.\d+")
    assert numbers.findall(repr(result)) == numbers.findall(
        path.with_suffix(".txt").read_text("utf-8")
    )
    assert result.versions["jaxbf"]


@pytest.mark.parametrize("folder", sorted(SAVED.glob("*/checkpoint")), ids=lambda p: p.parent.name)
def test_checkpoints_of_every_format_still_resume(folder, tmp_path):
    before, scales = bf.load(folder), [0.5, 1, 2, 4, 8, 16]
    assert before.reliable.tolist() == [True] * 4 + [False] * 2
    copy = shutil.copytree(folder, tmp_path / "copy")
    after = bf.sensitivity(MODEL, grid={"scale": scales}, share_draws=False, checkpoint=copy)
    assert list(after.log_ml[:4]) == list(before.log_ml[:4])
    agrees(after, [normal_mean_log_ml(scale=scale) for scale in scales])
