"""A null or a restriction is the one that was asked for, or is refused."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import deterministic, handlers, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam

import jaxbf as bf
from tests.oracles import Y, agrees, normal_mean, normal_mean_log_ml


def two_means(a=0.0):
    a, b = sample("a", dist.Normal()), sample("b", dist.Normal())
    deterministic("contrast", b - a)
    total = deterministic("total", a + b)
    sample("shares", dist.Dirichlet(np.ones(3)))
    sample("root", dist.LKJCholesky(3))
    sample("first", dist.Normal(a), obs=Y[:4])
    sample("second", dist.Normal(total), obs=Y[4:])


def stepping():
    def step(level, y):
        shifted = deterministic("shifted", level + numpyro.param("shift", 1.0))
        return level, sample("y", dist.Normal(shifted), obs=y)

    scan(step, sample("mean", dist.Normal()), Y)


MEANS, SET = bf.Model(two_means), bf.Model(handlers.substitute(two_means, {"a": 1.0}))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MEANS.fix(contrast=0), "'contrast' has no prior of its own.*from 'a', 'b'"),
        (lambda: MEANS.fix(total=0), "'total' has no prior of its own"),
        (lambda: MEANS.fix(contrsat=0), r"not a parameter.*fixed\. The choices are: 'a', 'b'"),
        (lambda: MEANS.fix(root=0), r"numpy.eye\(3\)"),
        (lambda: MEANS.fix(shares=0.5), "sum to 1"),
        (lambda: bf.Model(stepping).fix(shifted=0), "'shifted' has no prior of its own"),
        (lambda: bf.Model(stepping).fix(shift=0), "'shift' has no prior of its own"),
        (lambda: SET.fix(a=0), "'a' is given its value by a handler"),
        (lambda: SET.restrict(a=(0, None)), "'a' is given its value by a handler"),
        (lambda: MEANS.restrict(b=("a", None)), "'a' is a parameter.*as a condition"),
        (lambda: MEANS.restrict(b=(0, "total")), "'total' is a parameter"),
        (lambda: MEANS.restrict(b=("-a", None)), "'-a' is a parameter"),
    ],
)
def test_refused(call, message):
    with pytest.raises(bf.ModelError, match=message):
        call()


def test_savage_dickey_on_a_derived_site():
    def model():
        deterministic("twice", 2 * (mean := sample("mean", dist.Normal())))
        sample("y", dist.Normal(mean), obs=Y)

    with pytest.raises(bf.ModelError, match="'twice' has no prior of its own"):
        bf.savage_dickey(bf.fit(bf.Model(model), seed=1), "twice")


def rescaled():
    sample("y", dist.Normal(deterministic("mean", 2 * sample("z", dist.Normal()))), obs=Y)


@pytest.mark.parametrize(
    "fn", [rescaled, handlers.reparam(lambda: normal_mean(scale=2), {"mean": LocScaleReparam(0)})]
)
def test_a_site_that_only_renames_a_parameter_can_be_fixed(fn):
    full = bf.Model(fn)
    truth = normal_mean_log_ml(scale=2) - normal_mean_log_ml(scale=0)
    agrees(bf.bayes_factor(full, full.fix(mean=0), seed=1), truth)


FRAME = pd.DataFrame({"y": Y, "ms": 100 * Y, "ok": Y > 1, "g": list("aabbccdd")})
MEAN, GROUPS = bf.formula("y ~ 1", FRAME), bf.formula("ms ~ (1 | g)", FRAME)


@pytest.mark.parametrize(
    ("first", "second", "site"),
    [
        (MEAN, MEAN.fix(Intercept=0), "Intercept"),
        (MEAN.restrict(Intercept=(0, None)), MEAN, "Intercept"),
        (bf.formula("y ~ 0", FRAME), MEAN, "Intercept"),
        (GROUPS, GROUPS.fix(sd_g__Intercept=0), "sd_g__Intercept"),
        (GROUPS, bf.formula("ms ~ 1", FRAME), "sd_g__Intercept"),
    ],
)
def test_a_tested_parameter_needs_a_prior_that_is_not_from_the_data(first, second, site):
    with pytest.raises(bf.ModelError, match=f"tests '{site}'.*computed from these same data"):
        bf.bayes_factor(first, second)


def test_by_any_route(tmp_path):
    bf.marginal_likelihood(MEAN, seed=1).save(tmp_path / "full.nc")
    for call in (
        lambda: bf.bayes_factor(bf.load(tmp_path / "full.nc"), MEAN.fix(Intercept=0)),
        lambda: bf.savage_dickey(bf.fit(MEAN, seed=1), "Intercept"),
    ):
        with pytest.raises(bf.ModelError, match="tests 'Intercept'"):
            call()


def test_a_stated_prior_can_be_tested_beside_a_default_one():
    full = bf.formula("ms ~ 1", FRAME, priors={"Intercept": "normal(0, 100)"}).fix(sigma=100)
    truth = normal_mean_log_ml() - normal_mean_log_ml(scale=0)
    agrees(bf.bayes_factor(full, full.fix(Intercept=0), seed=1), truth)
    assert bf.formula("ok ~ (1 | g)", FRAME, family="bernoulli").priors_from_data == set()
