"""BayesFactor's default priors, against the numbers of bayesfactor/make_reference.R."""

import math
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import jaxbf as bf
from tests.oracles import agrees

FOLDER = Path(__file__).parent / "bayesfactor"
DATA = pd.read_csv(FOLDER / "data.csv")
REFERENCE = pd.read_csv(FOLDER / "reference.csv", index_col="case")


def jzs(text, data=DATA, **inputs):
    return bf.formula(text, data, priors="jzs", inputs=inputs)


def dropping(text, *terms, **inputs):
    return lambda: (model := jzs(text, **inputs), model.without(*terms))


def one_side():
    model = jzs("change ~ 0 + Intercept")
    return model.restrict(b_Intercept=(0, None)), model.without("Intercept")


def interval():
    model = jzs("change ~ 0 + Intercept")
    return tuple(model.restrict(f"abs(b_Intercept) / sigma {sign} 0.1") for sign in "><")


def random_factor():
    model = jzs("y ~ a + (1 | id) + (1 | item)", r_random=0.5)
    return model, model.fix(sd_item__Intercept=0)


PAIRS = {
    "one sample": dropping("change ~ 0 + Intercept", "Intercept"),
    "one sample, wide": dropping("change ~ 0 + Intercept", "Intercept", r_fixed=math.sqrt(0.5)),
    "one side": one_side,
    "interval": interval,
    "two samples": lambda: (jzs("y ~ a"), jzs("y ~ 1")),
    "one way": dropping("y ~ b", "b"),
    "interaction": dropping("y ~ a * b", "b:a"),
    "main effect": dropping("y ~ a * b", "b"),
    "regression": dropping("y ~ x + z + w", "x", "z", "w"),
    "one of three slopes": dropping("y ~ x + z + w", "x"),
    "product of slopes": dropping("y ~ x * z", "x:z"),
    "covariate": dropping("y ~ b + x", "b"),
    "slope by factor": dropping("y ~ a * x", "a"),
    "repeated measures": dropping("y ~ a + (1 | id)", "a"),
    "random slopes": dropping("y ~ b + (1 + b || id)", "b"),
    "random factor": random_factor,
}
QUICK = "one sample", "interval", "one of three slopes", "slope by factor", "random slopes"
AVERAGED = {
    "two way": "y ~ a * b",
    "three way": "y ~ a * b * c",
    "mixed": "y ~ a * b + (1 | id)",
    "slopes": "y ~ x + z + w",
}


def cases(names, quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


@pytest.mark.parametrize("name", cases(PAIRS, QUICK))
def test_against_bayesfactor(name):
    row = REFERENCE.loc[name]
    agrees(bf.bayes_factor(*PAIRS[name](), seed=1), row.log_bf, reference_error=row.error + 1e-4)


@pytest.mark.parametrize("average", ["all", "matched"])
@pytest.mark.parametrize("name", cases(AVERAGED, ["two way"]))
def test_inclusion_against_bayestestr(name, average):
    result = bf.effects(jzs(AVERAGED[name]), average=average, seed=1)
    rows = REFERENCE.loc[f"{name} {average}"].set_index("row").loc[list(result.terms)]
    agrees(result, rows.log_bf.to_numpy(), reference_error=rows.error.to_numpy() + 1e-4)


def t_test(values, scale):
    """Rouder et al. (2009), from the noncentral t."""
    count, t = len(values), stats.ttest_1samp(values, 0).statistic

    def height(delta):
        return stats.nct.pdf(t, count - 1, delta * count**0.5) * stats.cauchy.pdf(delta, 0, scale)

    return np.log(integrate.quad(height, -2, 2, points=[0])[0] / stats.t.pdf(t, count - 1))


def test_robustness_to_the_scale():
    model, scales = jzs("change ~ 0 + Intercept"), np.linspace(0.05, 1, 12)
    curve = bf.sensitivity(model, model.without("Intercept"), grid={"r_fixed": scales}, seed=1)
    agrees(curve, [t_test(DATA.change, math.sqrt(2) * scale) for scale in scales])


def test_a_sequential_bayes_factor():
    model, frames = jzs("change ~ 0 + Intercept"), {n: DATA[:n] for n in (20, 45, 120)}
    found = bf.sensitivity(model, model.without("Intercept"), datasets=frames, seed=1)
    assert list(found.to_frame()["dataset"]) == [20, 45, 120]
    agrees(found, [t_test(own.change, math.sqrt(0.5)) for own in frames.values()])


@pytest.mark.slow
def test_the_prior_of_slopes_follows_each_data_set():
    model = pickle.loads(pickle.dumps(jzs("y ~ x + z + w", DATA.assign(x=DATA.x**3)[:30])))
    found = bf.sensitivity(model, model.without("x"), datasets={"whole": DATA}, seed=1)
    agrees(found, REFERENCE.loc["one of three slopes"].log_bf, reference_error=1e-4)


@pytest.mark.parametrize(
    ("make_fn", "message"),
    [
        (lambda: bf.formula("y ~ a", DATA, priors="jzs", family="student"), "normal errors"),
        (lambda: bf.formula("y ~ a", DATA, priors="jzs", contrasts={"a": "sum"}), "orthonormal"),
        (lambda: bf.formula("y ~ a", DATA, priors="default"), 'also be "jzs"'),
        (lambda: jzs("y ~ C(a, sum)"), r"Write factor\(a\)"),
        (lambda: jzs("y ~ 0 + a"), "needs the intercept"),
        (lambda: jzs("y ~ a + (a | id)"), r"\|\| group"),
        (lambda: jzs("y ~ x + (x || id)"), "only for factors"),
        (lambda: jzs("y ~ x + I(2 * x)"), "combination of the others"),
        (lambda: jzs("y ~ a", rfixed=1), "Did you mean 'r_fixed'"),
        (lambda: jzs("y ~ a").restrict("b_a1 > 5"), "in units of sigma"),
        (lambda: jzs("y ~ a").restrict("Intercept > 0"), "improper"),
        (lambda: jzs("y ~ b").restrict("b_b1 > 0"), "arbitrary basis"),
        (lambda: bf.marginal_likelihood(jzs("y ~ a")), "cancels only in the ratio"),
        (lambda: bf.bayes_factor(*dropping("y ~ 1", "Intercept")()), r"y ~ 0 \+ Intercept"),
        (lambda: bf.bayes_factor(*dropping("y ~ a", "a", r_fixed=-1)()), "must be positive"),
    ],
)
def test_refusals(make_fn, message):
    with pytest.raises(bf.ModelError, match=message):
        make_fn()
