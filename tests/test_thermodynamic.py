import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, stats

import jaxbf as bf
from benchmarks import models
from jaxbf import core
from jaxbf._estimators import policy, thermodynamic
from tests.oracles import Y, agrees, normal_mean, normal_mean_log_ml, schools_log_ml, two_modes

PRIOR = bf.Thermodynamic(path="prior")
TWO_MODES = stats.norm.logpdf(6, 0, 25.01**0.5)


def test_a_normal_mean_from_the_prior():
    agrees(
        bf.marginal_likelihood(bf.Model(normal_mean), method=PRIOR, seed=1), normal_mean_log_ml()
    )


def awkward():
    mean = numpyro.sample("mean", dist.Cauchy())
    numpyro.sample("y", dist.Normal(mean, numpyro.sample("sd", dist.HalfNormal())), obs=Y)
    numpyro.sample(
        "count", dist.Poisson(jnp.exp(numpyro.sample("vague", dist.Normal(0, 1000)))), obs=3
    )


@pytest.mark.parametrize("path", ["reference", pytest.param("prior", marks=pytest.mark.slow)])
def test_half_normal_cauchy_and_vague_priors(path):
    mean, sd = np.linspace(-6, 8, 1401)[:, None], np.linspace(0.05, 7, 1401)
    joint = (
        stats.cauchy.pdf(mean)
        * stats.halfnorm.pdf(sd)
        * stats.norm.pdf(Y[:, None, None], mean, sd).prod(axis=0)
    )
    truth = np.log(
        integrate.simpson(integrate.simpson(joint, x=sd), x=mean[:, 0])
        * stats.norm.pdf(0, 0, 1000)
        / 3
    )
    result = bf.marginal_likelihood(bf.Model(awkward), method=bf.Thermodynamic(path=path), seed=1)
    agrees(result, truth)
    assert abs(result.diagnostics["stepping_stone"] - truth) < 4 * result.mcse
    line = bf.plot.path(result).lines[0]
    assert (line.get_xdata()[-1], line.get_ydata()[-1]) == (
        1,
        result.diagnostics["path"]["mean"][-1],
    )
    plt.close("all")


@pytest.mark.slow
def test_reading_times_by_every_route(public_data):
    full, null = models.reading_pair(public_data("gg05_rc"))
    agrees(
        bf.bayes_factor(full, null, method=bf.Thermodynamic(), seed=1), 1.494, reference_error=0.002
    )
    fit = bf.fit(full, seed=1)
    agrees(bf.savage_dickey(fit, "effect", seed=1), 1.494, reference_error=0.002)
    # With the group effects as parameters the ordinate's terms are usually too uneven, wherever
    # the null lies, and the bridge takes over. With them integrated out they are not.
    collapsed = models.reading_formula(public_data("gg05_rc"))[0]
    near, bridged = (
        bf.savage_dickey(bf.fit(collapsed, seed=1), "b_so", at=0.08, seed=1),
        bf.bayes_factor(full, full.fix(effect=0.08), seed=1),
    )
    agrees(near, bridged.log_bf, reference_error=bridged.mcse)
    assert near.method == "Savage-Dickey"


@pytest.mark.parametrize(
    ("share_draws", "chain_method"),
    [(True, "parallel"), pytest.param(False, "vectorized", marks=pytest.mark.slow)],
)
def test_as_the_method_of_a_grid(share_draws, chain_method):
    scales, options = (
        np.geomspace(1, 20, 6),
        {"method": bf.Thermodynamic(num_rungs=5), "sampler": bf.NUTS(chain_method=chain_method)},
    )
    curve = bf.sensitivity(
        bf.Model(models.eight_schools),
        grid={"tau_scale": scales},
        share_draws=share_draws,
        seed=1,
        **options,
    )
    agrees(curve, [schools_log_ml(scale) for scale in scales])
    assert "thermodynamic" in curve.method


@pytest.mark.parametrize(
    ("model", "truth", "rounding"),
    [
        (bf.Model(models.funnel), models.FUNNEL_LOG_ML, 1e-4),
        (bf.Model(models.egg_box), models.EGG_BOX_LOG_ML, 1e-3),
        (bf.Model(models.shells, 2), models.SHELLS_LOG_ML[2], 1e-3),
        pytest.param(
            bf.Model(models.shells, 10), models.SHELLS_LOG_ML[10], 5e-3, marks=pytest.mark.slow
        ),
        (bf.Model(models.mixture), models.mixture_log_ml(), 1e-9),
        (
            bf.Model.from_log_density(
                lambda x: jnp.logaddexp(-8 * (x - 4) ** 2, -2 * (x + 4) ** 2), 0.0
            ),
            np.log(1.5 * np.sqrt(np.pi / 2)),
            1e-9,
        ),
    ],
    ids=["funnel", "egg-box", "shells-2", "shells-10", "mixture", "bare density"],
)
def test_hard_posteriors_by_default(model, truth, rounding):
    agrees(bf.marginal_likelihood(model, seed=1), truth, reference_error=rounding)


def test_the_path_from_the_prior_weighs_two_modes():
    agrees(bf.marginal_likelihood(bf.Model(two_modes), method=PRIOR, seed=1), TWO_MODES)


def test_a_bare_density_has_no_prior_path():
    with pytest.raises(bf.ModelError, match="no prior to start from"):
        bf.marginal_likelihood(bf.Model.from_log_density(lambda x: -(x**2), 0.0), method=PRIOR)


@pytest.mark.parametrize("num_rungs", [3, 12])
def test_errors_cover_coarse_and_fine_ladders(num_rungs):
    # A standard normal base and an integrand of -2 x^2: each rung is normal, and Z = 5^-0.5.
    temperatures = np.linspace(0, 1, num_rungs) ** 2
    draws = np.random.default_rng(0).normal(size=(200, 4, 200, num_rungs)) / np.sqrt(
        1 + 4 * temperatures
    )
    result = jax.jit(jax.vmap(core.integrate_path, (None, 0)))(temperatures, -2 * draws**2)
    scores = (result.log_ml + 0.5 * np.log(5)) / result.mcse
    assert abs(scores.mean()) < 0.3
    assert 0.8 < scores.std() < 1.2
    assert (abs(result.trapezoid.mean() + 0.5 * np.log(5)) < 0.003) == (num_rungs == 12)


def test_a_reference_that_leaves_the_chains_apart_is_fitted_again(monkeypatch):
    fits, fit = [], thermodynamic._fit_reference

    def first_far_too_narrow(pilot):
        fits.append(reference := fit(pilot))
        shrunk = reference.normal._replace(scale=reference.normal.scale / 1e4)
        return reference._replace(normal=shrunk) if len(fits) == 1 else reference

    monkeypatch.setattr(thermodynamic, "_fit_reference", first_far_too_narrow)
    monkeypatch.setattr(policy, "MAX_LADDER_ROUNDS", 0)
    options = {"method": bf.Thermodynamic(), "sampler": bf.NUTS(max_tree_depth=3), "seed": 1}
    agrees(bf.marginal_likelihood(bf.Model(models.coin), **options), -np.log(11))
    assert len(fits) == 2
