"""The text that reports a result in a paper."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxbf as bf
from benchmarks import models
from examples.reading_times import simulate
from tests.oracles import two_modes

BIASED = bf.Model(models.coin, a=2, b=3).named("biased")
FAIR = BIASED.fix(theta=0.5).named("fair")


def test_a_bayes_factor(tmp_path):
    result = bf.bayes_factor(BIASED, FAIR, method=bf.Bridge(), seed=12)
    text = result.methods_sentence()
    for piece in (
        "The Bayes factor of biased over fair was estimated by bridge sampling (Warp-III; Meng",
        f"from {result.diagnostics['numerator']['num_draws']:,} draws",
        f"standard error of {result.mcse:.2g} on the log scale",
        f"jaxbf {bf.__version__} (JAX {jax.__version__}, NumPyro {numpyro.__version__}",
        "seed 12.",
        "The priors of biased were: theta ~ Beta(2, 3).",
        "theta fixed at 0.5",
    ):
        assert piece in text
    assert "failed" not in text
    result.save(tmp_path / "result.nc")
    assert bf.load(tmp_path / "result.nc").methods_sentence() == text


def test_a_curve_gives_the_priors_at_its_ends(tmp_path):
    grid = {"a": [3, 50, 0.5, 7, 9]}
    curve = bf.sensitivity(BIASED, FAIR, grid=grid, checkpoint=tmp_path, seed=1)
    text = curve.methods_sentence()
    assert "at 5 values of a" in text
    assert "theta ~ Beta(0.5, 3) (ranging to Beta(50, 3))" in text
    assert f"at most {curve.mcse.max():.2g}" in text
    assert bf.load(tmp_path).methods_sentence() == text


def test_a_formula_and_its_null():
    full, null = models.reading_formula(simulate(8, 4))
    text = bf.bayes_factor(full.restrict(b_so=(0, None)), null, seed=1).methods_sentence()
    assert "b_so ~ normal(0, effect_sd=0.2), above 0;" in text
    assert "cor_subj__Intercept__so, cor_item__Intercept__so ~ lkj(2)" in text
    assert text.endswith("were the same, except: b_so fixed at 0.")


def test_finished_estimates_keep_their_priors_and_their_doubts():
    with pytest.warns(bf.ReliabilityWarning):
        doubtful = bf.marginal_likelihood(
            bf.Model(two_modes), method=bf.Bridge(max_draws=1), precision=1e-30, seed=1
        )
        text = bf.bayes_factor(doubtful, bf.Model(two_modes).fix(x=6)).methods_sentence()
    assert "x ~ Normal(0, 5)" in text
    assert f"from {doubtful.num_draws:,} draws" in text
    assert text.endswith("The estimate failed a diagnostic check.")


def test_a_fit():
    fit = bf.fit(BIASED, sampler=bf.NUTS(num_chains=4), seed=5)
    text = fit.methods_sentence()
    assert text.startswith(
        "The posterior of biased was sampled by NUTS, in 4 chains of 1,000 draws"
    )
    assert text.endswith("seed 5. The priors of biased were: theta ~ Beta(2, 3).")
    assert "sampled elsewhere" in bf.Fit.from_draws(BIASED, fit).methods_sentence()


def test_a_closed_form_has_no_error_and_no_seed():
    text = bf.conjugate.beta_binomial(9, 10, a=1, b=1).methods_sentence()
    assert "(a=1, b=1) was computed exactly, using jaxbf" in text
    assert "seed" not in text


def test_priors_as_they_were_written():
    def model(width=2.0):
        tau = numpyro.sample("tau", dist.TruncatedNormal(1, 3 * width, low=0))
        numpyro.sample("each", dist.StudentT(4, 0, tau).expand([3]))
        numpyro.sample("root", dist.LKJCholesky(3, 1.5))
        numpyro.sample("other", dist.Normal(np.array([1.0, 2]), jnp.sqrt(tau)))
        halves = dist.Categorical(np.array([0.3, 0.7]))
        numpyro.sample("mixed", dist.MixtureGeneral(halves, [dist.Normal(), dist.Cauchy(0, 2)]))

    with jax.enable_x64(True):
        assert bf.Model(model).describe_priors() == {
            "tau": "Normal(1, 6), above 0",
            "each": "StudentT(4, 0, tau)",
            "root": "LKJCholesky(3, 1.5)",
            "other": "Normal([1, 2], ...)",
            "mixed": "MixtureGeneral(CategoricalProbs([0.3, 0.7]), [Normal(0, 1), Cauchy(0, 2)])",
        }


def test_priors_that_factors_and_conditions_reshape():
    def means():
        first, second, _ = (numpyro.sample(name, dist.Normal()) for name in ("a", "b", "c"))
        numpyro.sample("flat", dist.Normal().mask(False))
        numpyro.factor("order", jnp.where(first < second, 0, -jnp.inf))

    model = bf.Model(means).allow_improper("flat")
    with jax.enable_x64(True):
        ordered = model.as_prior("order").describe_priors()
        ring = model.restrict("a * a + c * c < 1").named("ring")
        assert (
            ordered["a"] == ordered["b"] == "Normal(0, 1), multiplied by 'order' and renormalised"
        )
        assert (ordered["c"], ordered["flat"]) == ("Normal(0, 1)", "flat (improper)")
        cut = [name for name, text in ring.describe_priors().items() if "given a * a + c" in text]
    assert cut == ["a", "c"]
    assert "a * a + c * c < 1" in repr(ring)


def maximal(text="RT ~ so * x + (so + x | subj)", **options):
    data = simulate(6, 8).assign(so=lambda d: (d.condition == "objgap") - 0.5, x=np.sin(range(48)))
    data["subj"] = "s" + data.subj.astype(str)
    priors = {"b": "normal(0, 0.1)", "sd": "normal(0, 0.3)"}
    return bf.formula(text, data, family="lognormal", priors=priors, **options)


def test_a_formula_is_spelt_out_once_under_any_name(tmp_path):
    model = maximal("RT ~ so + (1 | subj)")
    for full in (model, model.named("H1")):
        result = bf.bayes_factor(full, full.without("so"), seed=1)
        text = result.methods_sentence()
        assert text.count("RT ~") == 1
        assert (
            "formula RT ~ so + (1 | subj), with the lognormal family and the identity link." in text
        )
        assert repr(result).count("RT ~") == (full is model)
    result.save(tmp_path / "result.nc")
    assert bf.load(tmp_path / "result.nc").methods_sentence() == text


def test_a_printed_formula_hides_nothing_and_adds_nothing():
    text = repr(maximal().restrict(b_so=(0, None)).named("slower"))
    assert "RT ~ so * x" in text
    assert "normal(0, 0.1), above 0" in text
    assert "cor_subj " in text
    assert "L_" not in text
    assert "contrasts" not in repr(maximal("RT ~ 0 + condition"))
    assert "treatment contrasts" in repr(maximal("RT ~ 0 + condition + (condition | subj)"))


def test_a_fit_prints_what_brms_does(tmp_path):
    fit = bf.fit(maximal(), sampler=bf.NUTS(num_samples=300), seed=1)
    rows = [
        line.split()[0]
        for line in repr(fit).splitlines()
        if re.search(r"1\.0\d\d +\d+ +\d+$", line)
    ]
    pairs = "Intercept__so", "Intercept__x", "so__x"
    assert rows == [
        *("b_Intercept", "b_so", "b_x", "b_so:x"),
        *(f"sd_subj__{term}" for term in ("Intercept", "so", "x")),
        *(f"cor_subj__{pair}" for pair in pairs),
        "sigma",
    ]
    assert "L_" not in fit.methods_sentence()
    assert not fit.summary().isna().any(axis=None)
    mean = fit.draws["r_subj"][..., 3, 1].mean()
    assert fit.summary().loc["r_subj[s3,so]", "mean"] == pytest.approx(mean)
    labelled = fit.to_xarray()["r_subj"].sel(r_subj_dim_0="s3", r_subj_dim_1="so")
    assert float(labelled.mean()) == pytest.approx(mean)
    fit.save(tmp_path / "fit.nc")
    assert repr(bf.load(tmp_path / "fit.nc")) == repr(fit)
