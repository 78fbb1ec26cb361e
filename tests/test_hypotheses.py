"""Point nulls, one-sided and interval hypotheses, discrete sites, and comparisons."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import integrate, special, stats

import jaxbf as bf
from benchmarks import models
from tests.oracles import (
    Y,
    agrees,
    mean_by_quadrature,
    normal_mean,
    normal_mean_log_ml,
    schools_log_ml,
)

MODEL, COIN = bf.Model(normal_mean), bf.Model(models.coin)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_savage_dickey_and_its_figure():
    result = bf.savage_dickey(bf.fit(COIN, seed=1), "theta", at=0.5, seed=1)
    agrees(result, np.log(1024 / 110))
    posterior, prior = (line.get_ydata()[0] for line in bf.plot.savage_dickey(result).lines[-2:])
    assert (prior, posterior) == pytest.approx((1, stats.beta.pdf(0.5, 10, 2)), rel=0.02)


def test_savage_dickey_in_the_far_tail():
    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal()), 0.1), obs=1.0)

    agrees(
        bf.savage_dickey(bf.fit(bf.Model(model), seed=1), "mean", seed=1),
        47.1974,
        reference_error=1e-4,
    )


@pytest.mark.parametrize("shift", [-0.6, 6])
def test_savage_dickey_with_a_prior_that_depends_on_sigma(shift):
    y = Y + shift

    def model():
        sigma = numpyro.sample("sigma", dist.LogNormal())
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("mean", dist.Normal(0, 2 * sigma)), sigma), obs=y
        )

    def evidence(spread):
        def joint(sigma):
            return stats.lognorm.pdf(sigma, 1) * stats.multivariate_normal(
                cov=sigma**2 * (np.eye(8) + spread)
            ).pdf(y)

        return integrate.quad(joint, 0.1, 80, epsabs=0, points=[1, 3, 8])[0]

    result = bf.savage_dickey(bf.fit(bf.Model(model), seed=1), "mean", seed=1)
    agrees(result, np.log(evidence(4) / evidence(0)))
    assert ("bridge" in result.method) == (shift == 6)
    with pytest.raises(ValueError, match="no ordinates"):
        bf.plot.savage_dickey(result)


def test_joint_and_boundary_nulls():
    fit = bf.fit(bf.Model(models.eight_schools), seed=1)
    nothing = stats.norm.logpdf(models.SCHOOL_EFFECTS, 0, models.SCHOOL_ERRORS).sum()
    agrees(bf.savage_dickey(fit, {"mu": 0, "tau": 0}, seed=1), schools_log_ml(5) - nothing)
    finer = bf.savage_dickey(fit, {"mu": 0, "tau": 0}, precision=0.006, seed=1)
    agrees(finer, schools_log_ml(5) - nothing, ceiling=0.006)


@pytest.mark.parametrize("shift", [0, 5])
def test_one_sided_hypotheses_average_to_the_two_sided(shift):
    full = MODEL.with_inputs(y=Y + shift)
    mean, sd = (Y + shift).sum() / 9, 1 / 3
    for interval, sign in [((0, None), 1), ((-np.inf, 0), -1)]:
        result = bf.bayes_factor(full.restrict(mean=interval), full, seed=1)
        agrees(result, np.log(2) + special.log_ndtr(sign * mean / sd))
    assert result.numerator == "normal_mean (mean < 0)"


def test_restriction_in_a_grid():
    scales, highs = np.geomspace(0.3, 3, 5), np.linspace(0.2, 3, 4)
    curve = bf.sensitivity(
        MODEL.restrict(mean=(-0.1, "high")), grid={"scale": scales, "high": highs}, seed=1
    )
    agrees(
        curve,
        [
            [mean_by_quadrature(stats.truncnorm(-0.1 / s, h / s, scale=s)) for h in highs]
            for s in scales
        ],
    )


def test_restriction_of_bounded_dependent_and_remote_priors():
    agrees(
        bf.marginal_likelihood(COIN.restrict(theta=(0.5, 7)), seed=1),
        np.log(2 / 11 * stats.beta.sf(0.5, 10, 2)),
    )

    def model():
        numpyro.sample("child", dist.Normal(numpyro.sample("parent", dist.Normal()), 1).expand([2]))
        numpyro.sample("remote", dist.Normal())
        normal_mean()

    agrees(
        bf.marginal_likelihood(bf.Model(model).restrict(child=(1, None), remote=(10, 11)), seed=1),
        normal_mean_log_ml(),
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MODEL.restrict(mean=(1, 0)), "low below high"),
        (lambda: MODEL.restrict(mean=0), "low below high"),
        (lambda: MODEL.restrict(men=(0, 1)), "Did you mean 'mean'"),
        (lambda: bf.marginal_likelihood(COIN.restrict(theta=(2, 3))), "no mass"),
        (lambda: bf.compare({"a": MODEL}), "two or more"),
        (lambda: bf.compare({"a": MODEL, "b": COIN}), "a and b observe different data"),
        (lambda: bf.compare({"a": MODEL, "b": MODEL}, prior={"a": 1}), "prior="),
        (lambda: bf.compare({"a": MODEL, "b": MODEL}, against="A"), "Did you mean 'a'"),
        (lambda: bf.plot.explain(*[bf.Model(models.eight_schools)] * 2), "10 parameters"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(bf.ModelError, match=message):
        call()


def test_a_discrete_site_that_indexes_a_list():
    def model():
        numpyro.sample(
            "y", dist.Normal([0, 2][numpyro.sample("z", dist.Bernoulli(0.5))], 1), obs=1.0
        )

    assert bf.marginal_likelihood(bf.Model(model)).log_ml == pytest.approx(-1.41894, abs=1e-5)
    assert bf.marginal_likelihood(bf.Model(model).fix(z=1)).log_ml == pytest.approx(
        stats.norm.logpdf(1)
    )


def test_a_discrete_site_that_picks_a_prior():
    def model():
        normal_mean(scale=jnp.array([0.2, 3.0])[numpyro.sample("wide", dist.Bernoulli(0.3))])

    terms = np.log([0.7, 0.3]) + [normal_mean_log_ml(scale=scale) for scale in (0.2, 3)]
    for method in (None, bf.Thermodynamic(path="prior")):
        agrees(
            bf.marginal_likelihood(bf.Model(model), method=method, seed=1), special.logsumexp(terms)
        )
    assert bf.fit(bf.Model(model), seed=1).draws["wide"].mean() == pytest.approx(
        special.softmax(terms)[1], abs=0.04
    )


@pytest.mark.slow
def test_a_label_on_every_row():
    y = np.concatenate([Y, Y + 3, Y - 1])

    def model():
        share = numpyro.sample("share", dist.Beta(2, 2))
        with numpyro.plate("row", len(y)):
            numpyro.sample(
                "y", dist.Normal(3.0 * numpyro.sample("z", dist.Bernoulli(share)), 1), obs=y
            )

    def joint(share):
        return stats.beta.pdf(share, 2, 2) * np.prod(
            share * stats.norm.pdf(y, 3) + (1 - share) * stats.norm.pdf(y)
        )

    for method in (None, bf.Thermodynamic(path="prior")):
        agrees(
            bf.marginal_likelihood(bf.Model(model), method=method, seed=1),
            np.log(integrate.quad(joint, 0, 1, epsabs=0)[0]),
        )


def test_compare():
    sources = {
        "any": COIN,
        "fair": COIN.fix(theta=0.5),
        "high": COIN.with_inputs(a=5),
        "closed": bf.conjugate.beta_binomial(9, 10, a=2, b=2),
    }
    result = bf.compare(
        sources, prior={"fair": 5, "any": 1, "high": 1, "closed": 1}, against="fair", seed=1
    )
    evidence = np.array([1 / 11, 10 / 1024, *stats.betabinom.pmf(9, 10, [5, 2], [1, 2])])
    agrees(result, np.log(evidence / evidence[1]))
    frame, posterior = result.to_frame(), evidence * [1, 5, 1, 1] / (evidence @ [1, 5, 1, 1])
    assert list(frame.index) == list(sources)
    assert np.all(np.abs(frame.probability - posterior) < 4 * frame.probability_mcse)
    assert frame.probability_mcse.max() < 0.002
    assert "Each model over fair" in repr(result)


def test_the_teaching_figure(tmp_path):
    pair = bf.Model(models.coin, 48, 100, 6, 10), bf.Model(models.coin, 48, 100, 20, 12)
    given, _, area, ratio = bf.plot.explain(*pair).axes
    theta, prior = given.lines[1].get_data()
    np.testing.assert_allclose(prior, stats.beta.pdf(theta, 6, 10), atol=0.01)
    assert area.lines[0].get_ydata()[-1] == pytest.approx(
        stats.betabinom.pmf(48, 100, 6, 10), rel=1e-3
    )
    assert np.exp(ratio.lines[0].get_ydata()[-1]) == pytest.approx(1.541174, rel=1e-3)
    bf.plot.animate_explanation(*pair, num_frames=3).save(tmp_path / "sweep.gif", "pillow", dpi=40)
    assert (tmp_path / "sweep.gif").read_bytes().startswith(b"GIF")
