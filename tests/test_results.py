"""Printing, tables and figures."""

import io
import math

import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxbf as bf
from benchmarks.models import coin
from jaxbf.results import BayesFactor, Sensitivity

COMMON = {"method": "bridge", "seed": 7, "diagnostics": {}, "problems": ()}
NASTY = "<script>$\\x^{</script> & _a$"


def factor(log_bf, **fields):
    return BayesFactor(
        **COMMON | {"log_bf": log_bf, "mcse": 0.01, "numerator": "H1", "denominator": "H0"} | fields
    )


def curve(grid, log_bf, flagged=(), name="H1"):
    problems = np.full(log_bf.shape, "", dtype=object)
    problems.flat[list(flagged)] = "doubt"
    return Sensitivity(
        grid={key: np.asarray(values) for key, values in grid.items()},
        is_table=False,
        log_ml=log_bf - 9,
        log_bf=log_bf,
        mcse=np.full(log_bf.shape, 0.02),
        cell_problems=problems,
        numerator=name,
        denominator="H0",
        **COMMON,
    )


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize(
    ("value", "label"),
    [
        (2, "not worth more than a bare mention"),
        (9, "substantial"),
        (27, "strong"),
        (50, "very strong"),
        (101, "decisive"),
    ],
)
def test_labels_for_either_side(value, label):
    assert f"{label}, for H1" in repr(factor(math.log(value)))
    assert f"{label}, for H0" in repr(factor(-math.log(value)))


def test_posterior_odds():
    assert factor(math.log(27)).posterior_odds(1 / 1000) == pytest.approx(0.027)
    assert factor(math.log(27)).posterior_probability(1 / 1000) == pytest.approx(0.027 / 1.027)
    with pytest.raises(ValueError, match="prior_odds"):
        factor(1.0).posterior_odds(-1)


@given(st.floats(-1e5, 1e5))
def test_any_bayes_factor_prints_truly(log_bf):
    result = factor(log_bf)
    title, line = repr(result).splitlines()[:2]
    mantissa, _, power = line.split()[1].partition("e")
    assert title == "Bayes factor of H1 over H0"
    assert math.log(float(mantissa)) + int(power or 0) * math.log(10) == pytest.approx(
        log_bf, abs=0.006
    )
    assert 0 <= result.posterior_probability() <= 1


def test_names_stay_text():
    grid = curve({"s": [1, 2], NASTY: [NASTY, "_b"]}, np.ones((2, 2)), name=NASTY)
    for result in (factor(1.0, numerator=NASTY, problems=(NASTY,)), grid):
        assert "<script>" not in result._repr_html_()
        assert "&lt;script&gt;" in result._repr_html_()
    ax = bf.plot.sensitivity(grid)
    ax.figure.savefig(io.BytesIO())
    assert len(ax.get_legend().get_texts()) == 2


def test_tables_follow_the_order_of_the_keys():
    result = curve({"b": [5, 1], "a": [1, 2, 3]}, np.arange(6.0).reshape(2, 3), flagged=[4])
    frame = result.to_frame()
    assert list(frame.columns) == [
        "b",
        "a",
        "bf",
        "log_bf",
        "log_ml",
        "mcse",
        "reliable",
        "problems",
    ]
    assert frame.iloc[4][["b", "a", "log_bf", "reliable"]].tolist() == [1, 2, 4, False]
    assert result.to_xarray().log_bf.sel(b=1, a=2) == 4
    assert result.to_xarray().attrs["numerator"] == "H1"
    assert "1 of 6 cells NOT RELIABLE" in repr(result)
    assert factor(1.0).to_xarray().log_bf == factor(1.0).to_frame().log_bf[0] == 1


def test_curve_plot():
    scales = np.geomspace(0.01, 10, 50)
    ax = bf.plot.sensitivity(curve({"scale": scales}, np.linspace(-1, 1, 50), flagged=[3]))
    assert [label.get_text() for label in ax.get_yticklabels()] == ["1/10", "1/3", "1", "3", "10"]
    assert (ax.get_xscale(), ax.get_yscale()) == ("log", "log")
    assert ax.get_ylabel() == "Bayes factor: H1 over H0"
    np.testing.assert_allclose(ax.lines[0].get_ydata(), np.exp(np.linspace(-1, 1, 50)))
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() == pytest.approx(
        np.exp(1 + 1.96 * 0.02)
    )
    assert list(ax.lines[-1].get_xdata()) == [scales[3]]


def test_heat_map_and_huge_factors():
    values = np.add.outer(np.arange(12.0), 200 * np.arange(9.0))
    result = curve({"a": np.arange(12), "b": np.arange(9)}, values)
    np.testing.assert_array_equal(bf.plot.sensitivity(result).collections[0].get_array(), values.T)
    ax = bf.plot.sensitivity(result, kind="lines")
    assert "10^" in ax.get_yticklabels()[-1].get_text()
    with pytest.raises(ValueError, match="Did you mean 'a'"):
        bf.plot.sensitivity(result, x="A")


@pytest.mark.parametrize(("terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_the_progress_bar_shows_only_in_a_terminal(monkeypatch, terminal, progress):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr("jaxbf._estimators.job._BAR_DELAY", 0)
    bf.marginal_likelihood(bf.Model(coin), seed=1, progress=progress)
    assert ("Sampling" in stream.getvalue()) == (terminal and progress)
