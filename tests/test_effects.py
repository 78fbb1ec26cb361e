"""`effects`, `Model.without` and the priors of terms, against exact normal marginal likelihoods."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, special, stats

import jaxbf as bf
from tests.oracles import agrees, normal_mean

_rng = np.random.default_rng(0)
FRAME = pd.DataFrame({"f": _rng.choice(list("abc"), 50), "my x": _rng.normal(size=50)})
FRAME["y"] = _rng.normal(size=50) + 0.7 * (FRAME.f == "b") + 0.3 * FRAME["my x"]
X, LEVELS = FRAME[["my x"]].to_numpy(), FRAME[["f"]].to_numpy() == np.array(["b", "c"])
COLUMNS = {"f": LEVELS * 1.0, "x": X, "fx": LEVELS * X}
PRIORS = {"Intercept": "normal(0, 2)", "b": "normal(0, 0.5)", "sigma": "exponential(1)"}
MODEL = bf.formula(
    "y ~ f * `my x`", FRAME, priors=PRIORS | {"b_f": "normal(0, width)"}, inputs={"width": 1.0}
).fix(sigma=1)


def log_ml(terms, width=1.0):
    covariance = np.eye(50) + 4
    for term in terms.split():
        centred = COLUMNS[term] - COLUMNS[term].mean(axis=0)
        covariance += (width if term == "f" else 0.5) ** 2 * centred @ centred.T
    return stats.multivariate_normal.logpdf(FRAME.y, cov=covariance)


def mean(*models):
    return special.logsumexp([log_ml(own) for own in models]) - np.log(len(models))


def dropped(width=1.0):
    return [log_ml("f x fx", width) - log_ml(own, width) for own in ("x fx", "f fx", "f x")]


def test_each_term_is_dropped(tmp_path):
    result = bf.effects(MODEL, seed=1)
    agrees(result, dropped())
    assert {"term", "log_bf", "mcse", "reliable"} <= set(result.to_frame())
    assert list(result.to_frame()["term"]) == ["f", "`my x`", "f:`my x`"]
    assert result.notes[-1] == "`my x` is tested where f is a"
    assert result.notes[-1] in repr(result)
    result.save(tmp_path / "effects.nc")
    loaded = bf.load(tmp_path / "effects.nc")
    pd.testing.assert_frame_equal(loaded.models.to_frame(), result.models.to_frame())
    assert loaded.methods_sentence() == result.methods_sentence()
    ax = bf.plot.effects(result)
    np.testing.assert_allclose(ax.lines[0].get_xdata(), result.bf)


def test_inclusion_over_all_sub_models(compilations):
    bf.effects(MODEL, seed=1)
    compilations.clear()
    result = bf.effects(MODEL, average="all", seed=1)
    assert not compilations
    expected = [
        mean("f x fx", "f x", "f") - mean("x", ""),
        mean("f x fx", "f x", "x") - mean("f", ""),
        mean("f x fx") - mean("f x", "f", "x", ""),
    ]
    agrees(result, expected)
    models = result.models.to_frame().set_index("model")
    exact = np.array([log_ml(own) for own in ("f x fx", "f x", "x", "f", "")])
    assert list(models.index[1:]) == ["f + `my x`", "`my x`", "f", "no terms"]
    np.testing.assert_allclose(models.log_ml, exact, atol=0.03)
    np.testing.assert_allclose(models.probability, special.softmax(exact), rtol=0.03)


def test_inclusion_over_matched_sub_models():
    expected = [
        mean("f x", "f") - mean("x", ""),
        mean("f x", "x") - mean("f", ""),
        mean("f x fx") - mean("f x"),
    ]
    agrees(bf.effects(MODEL, average="matched", seed=1), expected)


@pytest.mark.parametrize("kind", [dict, pd.DataFrame])
def test_a_curve_for_each_term(kind):
    widths = np.geomspace(0.2, 3, 9)
    result = bf.effects(MODEL, grid=kind({"width": widths}), seed=1)
    agrees(result, np.transpose([dropped(width) for width in widths]))
    assert result.to_xarray()["log_bf"].sel(term="f").shape == (9,)
    ax = bf.plot.effects(result)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines[:3]], result.bf)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == list(result.terms)


def test_terms_that_ran_out_of_time_are_flagged():
    with pytest.warns(bf.ReliabilityWarning, match="time ran out"):
        result = bf.effects(MODEL, average="all", max_seconds=1e-3, seed=1)
    assert not result.reliable.any()
    only = bf.plot.effects(result, terms=result.terms[-1]).get_yticklabels()
    assert [label.get_text() for label in only] == [result.terms[-1]]
    assert bf.plot.effects(result).get_legend().get_texts()[0].get_text() == "not reliable"


@pytest.mark.slow
def test_sub_models_of_a_mixed_model_share_their_draws(public_data):
    frame = public_data("eye_movements").query("TFT > 0")
    priors = {"Intercept": "normal(6, 1)", "b": "normal(0, 0.1)", "sd": "normal(0, 0.3)"}
    priors |= {"sigma": "normal(0, 1)", "cor": "lkj(2)"}
    text = "TFT ~ x1 * x2 + (x1 * x2 | subj) + (x1 * x2 | item)"
    result = bf.effects(bf.formula(text, frame, family="lognormal", priors=priors), seed=1)
    assert result.reliable.all() and result.mcse[-1] < 0.005
    assert result.log_bf[-1] == pytest.approx(-0.912, abs=4 * np.hypot(result.mcse[-1], 0.002))


def test_without_takes_any_spelling():
    for spelling in ("f:`my x`", "my x : f"):
        nested = MODEL.without(spelling)
        assert set(nested.fixed) == {"sigma", "b_fb:myx", "b_fc:myx"}
        assert nested.name.endswith("without f:`my x`)")
    assert list(MODEL.without("f:my x").free_terms()) == ["f", "`my x`"]


def test_a_parameter_overrides_its_term():
    priors = {"b": "normal(0, 1)", "b_fb": "normal(0, 2)", "f": "normal(0, 3)"}
    found = bf.formula("y ~ f + `my x`", FRAME, priors=priors).describe_priors()
    assert [found[name][-2] for name in ("b_myx", "b_fb", "b_fc")] == ["1", "2", "3"]


def test_one_prior_for_the_group_level_slopes_of_a_term():
    frame, priors = FRAME.assign(g=FRAME.index % 5), PRIORS | {"sd_g__f": "exponential(2)"}
    found = bf.formula("y ~ f + (f | g)", frame, priors=priors).describe_priors()
    assert [name for name in found if "exponential(2)" in found[name]] == ["sd_g__fb", "sd_g__fc"]


def test_a_prior_in_units_of_sigma():
    priors = PRIORS | {"b": "normal(0, r * sigma)"}
    model = bf.formula("y ~ `my x`", FRAME, priors=priors, inputs={"r": 0.4})
    sigmas, shape = (
        np.linspace(0.5, 2.5, 200),
        np.eye(50) + 0.16 * (X - X.mean()) * (X - X.mean()).T,
    )
    heights = [stats.multivariate_normal.pdf(FRAME.y, cov=4 + own**2 * shape) for own in sigmas]
    expected = np.log(integrate.trapezoid(heights * np.exp(-sigmas), sigmas))
    agrees(bf.marginal_likelihood(model, seed=1), expected)


def test_successive_differences():
    """Each coefficient is the difference of two neighbouring means, as in MASS::contr.sdif."""
    model = bf.formula("y ~ f", FRAME, priors=PRIORS, contrasts={"f": "contr.sdif"})
    assert model.fn.coefficients == ("Intercept", "b_fbMa", "b_fcMb")
    fitted = np.linalg.lstsq(model.fn.fixed, FRAME.y)[0]
    np.testing.assert_allclose(fitted[1:], np.diff(FRAME.groupby("f").y.mean()))


WIDE = pd.DataFrame(_rng.normal(size=(30, 41)), columns=["y", *(f"x{at}" for at in range(40))])


@pytest.mark.parametrize(
    ("call_fn", "message"),
    [
        (lambda: MODEL.without("g"), "no fixed term 'g'"),
        (lambda: MODEL.without("(1 | f)"), "fix its sd at 0"),
        (lambda: MODEL.without(["f"]), "string of its own"),
        (lambda: MODEL.without(), "Name a term"),
        (lambda: bf.Model(normal_mean).without("mean"), "not a formula"),
        (lambda: bf.effects(bf.Model(normal_mean)), "not a formula"),
        (lambda: bf.effects(bf.formula("y ~ 1", FRAME)), "no fixed term to test"),
        (lambda: bf.effects(MODEL, average=True), "'all' or 'matched'"),
        (lambda: bf.effects(MODEL, grid={"depth": [1, 2]}), "not an input"),
        (
            lambda: bf.effects(
                bf.formula(f"y ~ {' + '.join(WIDE.columns[1:])}", WIDE, priors=PRIORS),
                average="all",
            ),
            "over 256 sub-models",
        ),
        (
            lambda: bf.formula("y ~ f", FRAME, priors=PRIORS | {"sigma": "normal(0, sigma)"}),
            "'sigma', which is not an input",
        ),
    ],
)
def test_refusals(call_fn, message):
    with pytest.raises(ValueError, match=message):
        call_fn()
