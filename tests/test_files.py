"""Results are saved whole, open in xarray, and stay readable."""

import dataclasses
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
