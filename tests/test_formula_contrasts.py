"""Contrasts: sharing them, a matrix of one's own, and questions that need a definite basis."""

import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxbf as bf
from tests.oracles import agrees
from tests.test_formula import DATA, B

FRAME = DATA.assign(h=np.where(DATA.so > 0, "v", "u"), m=DATA.n % 3)
EQUAL = {"f": "contr.equalprior"}
# What bayestestR 0.13 gave for three levels.
OF_BAYESTESTR = np.array([[0, 2], [-(3**0.5), -1], [3**0.5, -1]]) / 6**0.5


def test_a_one_sided_test_of_two_levels_has_the_sign_of_bayestestr():
    model = bf.formula("y ~ h", FRAME, priors=B, contrasts={"h": "contr.equalprior"})
    above = model.fix(Intercept=20, sigma=4).restrict(b_h1=(0, None))
    x, b = FRAME.so.to_numpy() * 2**0.5, np.linspace(0, 8, 8001)
    likelihood = stats.norm(20 + b[:, None] * (x - x.mean()), 4).logpdf(FRAME.y).sum(axis=1)
    truth = np.log(np.trapezoid(np.exp(likelihood) * stats.halfnorm.pdf(b), b))
    agrees(bf.marginal_likelihood(above, seed=1), truth, reference_error=1e-6)


@pytest.mark.parametrize(
    ("text", "priors", "null"),
    [
        ("f", {"b": "normal(0, 2 * s)"}, ["b_f1", "b_f2"]),
        ("f", {"b_f1": dist.Normal(0, 1), "b_f2": "std_normal()"}, []),
        ("f", {"b": lambda s: dist.Normal(0, s)}, []),
        ("f * h", B | {"b_hv": "cauchy(1, 1)"}, ["b_f1:hv", "b_f2:hv"]),
        (
            "f * factor(m)",
            B | dict.fromkeys(["b_f1:factorm1", "b_f2:factorm1"], "normal(0, 3)"),
            ["b_f1:factorm2", "b_f2:factorm2"],
        ),
        ("0 + f + (0 + f | subj)", {"b": "cauchy(1, 1)"}, ["b_fa"]),
    ],
)
def test_what_is_allowed_is_the_same_in_another_basis(text, priors, null):
    def moments(contrasts):
        options = {"priors": priors, "inputs": {"s": 1.5}, "contrasts": {"f": contrasts}}
        model = bf.formula(f"y ~ {text}", FRAME, **options).fix(**dict.fromkeys(null, 0))
        free = [n for n in model.fn.coefficients if n not in null]
        scales = [model.fn.priors[name].make(model.inputs).scale for name in free]
        root = model.fn.fixed[:, [model.fn.coefficients.index(name) for name in free]] * scales
        return root @ root.T

    np.testing.assert_allclose(moments("orthonormal"), moments(OF_BAYESTESTR), atol=1e-10)


@pytest.mark.parametrize(
    "priors",
    [
        {"b": "normal(0, 1, lb=0)"},
        {"b": "normal(0.1, 1)"},
        {"b": "cauchy(0, 1)"},
        {"b": "normal(zero, 1)"},
        B | {"b_f1": "normal(0, 2)"},
        B | {"b_f1": "normal(0, one)"},
        B | {"b_f2:x": "normal(0, 2)"},
        {"b": lambda one: dist.Laplace(0, one)},
    ],
)
def test_priors_that_depend_on_the_basis_are_refused(priors):
    options = {"priors": priors, "inputs": {"zero": 0, "one": 1.0}}
    with pytest.raises(bf.ModelError, match=r"arbitrary basis.*same normal\(0, scale\)"):
        bf.formula("y ~ f * x", FRAME, contrasts=EQUAL, **options)
    model = bf.formula("y ~ f * x", FRAME, contrasts={"f": OF_BAYESTESTR}, **options)
    assert "custom contrasts: a = (0 0.816), b = (-0.707 -0.408)" in repr(model)


@pytest.mark.parametrize(
    "derive",
    [
        lambda model: model.fix(b_f1=0),
        lambda model: model.fix(b_f1=1, b_f2=1),
        lambda model: model.fix(b_f=1),
        lambda model: model.restrict(b_f1=(0, None), b_f2=(0, None)),
    ],
)
def test_hypotheses_that_depend_on_the_basis_are_refused(derive):
    with pytest.raises(bf.ModelError, match=r"arbitrary basis.*\.fix\(b_f1=0, b_f2=0\)"):
        derive(bf.formula("y ~ f", FRAME, priors=B, contrasts=EQUAL))


def test_group_level_slopes_need_a_definite_basis():
    with pytest.raises(bf.ModelError, match=r"\(1 \| subj\) \+ \(1 \| subj:f\).*C\(f, sum\)"):
        bf.formula("y ~ f + (f || subj)", FRAME, priors=B, contrasts=EQUAL)
    model = bf.formula("y ~ f + (C(f, sum) || subj)", FRAME, priors=B, contrasts=EQUAL)
    assert {"b_f2", "sd_subj__Cfsum2"} < model.fn.priors.keys()


def test_a_smaller_model_shares_the_contrasts():
    contrasts = {"f": "sum", "h": "sum", "m": "sum", "subj": "sum"}
    model = bf.formula("y ~ h + (1 | subj)", FRAME, priors=B, contrasts=contrasts)
    assert model.fn.coefficients == ("Intercept", "b_h1")
    assert model.with_dataset(FRAME[["y", "h", "subj"]]).fn.coefficients == ("Intercept", "b_h1")


@pytest.mark.parametrize(
    ("contrasts", "message"),
    [
        ({"ff": "sum"}, "'ff', which is not a column"),
        ({"m": "sum"}, r"uses as a number. Write factor\(m\)"),
        ({"h": "summ"}, "'summ' are unknown"),
        ({"f": np.eye(3)}, r"a row for each of its levels \['a', 'b', 'c'\], and one column fewer"),
        ({"f": None}, "neither a name"),
    ],
)
def test_wrong_contrasts_are_refused(contrasts, message):
    with pytest.raises(bf.ModelError, match=message):
        bf.formula("y ~ f + m", FRAME, priors=B, contrasts=contrasts)
