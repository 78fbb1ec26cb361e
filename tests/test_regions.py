"""The ranges of a prior over which each conclusion holds, and figures of several curves."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.colors import to_hex
from scipy import optimize, stats

import jaxbf as bf
from jaxbf.results._regions import find_regions

WIDTHS = np.geomspace(0.001, 1000, 120)


def published(widths=WIDTHS, estimate=0.3):
    return bf.conjugate.normal_effect(estimate, se=0.1, prior_sd=widths)


def log_bf(width):
    return stats.norm.logpdf(0.3, 0, np.hypot(0.1, width)) - stats.norm.logpdf(0.3, 0, 0.1)


def with_doubts(curve, cells):
    problems = np.where(np.isin(np.arange(curve.mcse.size), cells), "doubt", "").astype(object)
    return dataclasses.replace(curve, cell_problems=problems, problems=("doubt",))


@pytest.mark.parametrize("threshold", [3, 10])
def test_the_ends_are_where_the_true_curve_crosses(threshold):
    found, limit = (
        published(np.random.default_rng(0).permutation(WIDTHS)).regions(threshold),
        np.log(threshold),
    )
    ends = [
        optimize.brentq(lambda width, level=level: log_bf(width) - level, *bracket)
        for level, bracket in [(limit, (0.001, 0.3)), (limit, (0.3, 1000)), (-limit, (0.3, 1000))]
    ]
    assert list(found.columns) == ["low", "high", "favours"]
    assert list(found.favours) == ["neither", "numerator", "neither", "denominator"]
    np.testing.assert_allclose(found.low, [0.001, *ends], rtol=0.005)
    np.testing.assert_allclose(found.high, [*ends, 1000], rtol=0.005)


def test_a_flagged_stretch_is_a_range_of_its_own():
    curve = with_doubts(published(), [50, 51, 119])
    found = curve.regions()
    doubtful = found[found.favours == "unreliable"]
    assert doubtful[["low", "high"]].to_numpy().tolist() == WIDTHS[[[49, 52], [118, 119]]].tolist()
    assert list(found.favours[1:4]) == ["numerator", "unreliable", "numerator"]
    ranges = "prior_sd from {:.3g} to {:.3g} and from {:.3g} to 1000".format(*WIDTHS[[49, 52, 118]])
    assert f"NOT RELIABLE for {ranges}" in repr(curve)
    assert f"not estimated reliably for {ranges}" in curve.methods_sentence()


def test_the_print_and_the_sentence_say_them():
    curve = published()
    low, high = (f"{x:.3g}" for x in curve.regions().iloc[1, :2])
    assert f"BF > 3 for prior_sd from {low} to {high} (favours effect" in repr(curve)
    assert (
        f"above 3, favouring {curve.numerator}, for prior_sd from {low} to {high};"
        in curve.methods_sentence()
    )
    assert (
        "below 1/3, favouring no effect, for prior_sd from 27 to 1000." in curve.methods_sentence()
    )


def test_noise_at_a_threshold_makes_no_slivers():
    values = np.linspace(0, 1, 2000)
    noisy = 2 * np.log(3) * values + np.random.default_rng(0).normal(0, 0.005, 2000)
    first, second = find_regions(values, noisy, np.full(2000, 0.02), values < 2, np.log(3))
    assert (first.favours, second.favours) == ("neither", "numerator")
    assert first.high == pytest.approx(0.5, abs=0.01)


@given(
    st.lists(st.tuples(st.floats(-5, 5), st.booleans()), min_size=1, max_size=12), st.floats(0, 3)
)
def test_ranges_cover_the_grid_and_agree_with_its_cells(cells, limit):
    logs, reliable = map(np.array, zip(*cells, strict=True))
    values = np.arange(len(cells))
    found = find_regions(values, logs, 0 * logs, reliable, limit)
    assert [x.low for x in found] == [0, *(x.high for x in found[:-1])]
    assert found[-1].high == values[-1]
    for value in values[~reliable | (np.abs(np.abs(logs) - limit) > 1e-6)]:
        own = (
            "neither"
            if abs(logs[value]) < limit
            else "numerator"
            if logs[value] > 0
            else "denominator"
        )
        claims = {x.favours for x in found if x.low <= value <= x.high}
        assert claims - {"unreliable"} == ({own} if reliable[value] else set())


def test_what_has_no_ranges():
    surface = bf.conjugate.normal_effect(0.3, se=0.1, prior_mean=[[0], [1]], prior_sd=WIDTHS)
    with pytest.raises(ValueError, match="varies one key"):
        surface.regions()
    assert "evidence" not in repr(surface)
    with pytest.raises(ValueError, match="denominator"):
        bf.conjugate.beta_binomial(9, 10, a=WIDTHS, b=1).regions()
    with pytest.raises(ValueError, match=r"threshold=0\.3"):
        published().regions(0.3)


def test_the_figure_shades_them():
    curve = with_doubts(published(), [5])
    ax, found = bf.plot.sensitivity(curve, regions=10), curve.regions(10)
    spans = [(own.get_x(), own.get_x() + own.get_width()) for own in ax.patches]
    np.testing.assert_allclose(spans, found[found.favours != "neither"][["low", "high"]])
    assert "favours no effect (BF < 1/10)" in [x.get_text() for x in ax.get_legend().get_texts()]


@pytest.mark.parametrize("estimate", [0.6, 60])
def test_a_second_curve_leaves_the_first_in_view(estimate):
    ax = bf.plot.sensitivity(published(), label="first $study$")
    bf.plot.sensitivity(published(10 * WIDTHS, estimate), label="_second", ax=ax)
    ax.figure.canvas.draw()
    curves = [line for line in ax.lines if len(line.get_xdata()) > 2]
    assert len({to_hex(line.get_color()) for line in curves}) == 2
    assert [x.get_text() for x in ax.get_legend().get_texts()] == [r"first \$study\$", "_second"]
    points = np.vstack([line.get_xydata() for line in curves])
    inside = (ax.transData + ax.transAxes.inverted()).transform(points)
    assert np.all((inside > 0) & (inside < 1))
    height = np.exp if ax.get_yscale() == "log" else np.asarray
    np.testing.assert_allclose(curves[0].get_ydata(), height(log_bf(WIDTHS)), atol=1e-9)
    ax.clear()
    assert bf.plot.sensitivity(published(), ax=ax).get_legend() is None


def test_keys_that_move_together_are_one_curve():
    biased = bf.conjugate.beta_binomial(9, 10, a=WIDTHS, b=WIDTHS)
    curve = bf.bayes_factor(biased, bf.conjugate.binomial(9, 10, theta=0.5))
    ax = bf.plot.sensitivity(curve, regions=True)
    assert ax.get_xlabel() == "a, together with b"
    np.testing.assert_allclose(ax.lines[0].get_xydata(), np.column_stack([WIDTHS, curve.bf]))
    for end in curve.regions().low[1:]:
        ratio = stats.betabinom.pmf(9, 10, end, end) / stats.binom.pmf(9, 10, 0.5)
        assert abs(np.log(ratio)) == pytest.approx(np.log(3), abs=0.005)
