"""The text that reports a result in a paper."""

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
