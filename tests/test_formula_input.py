"""Formulas, priors and frames as people write and have them."""

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxbf as bf
from tests.test_formula import DATA, B

TEXT = "y ~ f + x + (1 | subj)"


def exact(data, text=TEXT):
    """The likelihood at one point, which depends on every column's coding."""
    model = bf.formula(text, data, priors=B)
    point = dict(zip(model.fn.priors, [20, 0.5, 1.5, 0.1, 2, 3], strict=True))
    return bf.marginal_likelihood(model.fix(**point)).log_ml


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d.sample(frac=1, random_state=0),
        lambda d: d.convert_dtypes(),
        lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
        lambda d: d.astype(object),
        lambda d: d.assign(
            f=pd.Categorical(d.f, ["unused", "a", "b", "c"]), subj=d.subj.astype("category")
        ),
        lambda d: d.assign(subj="s" + d.subj.astype(str), f=d.f.where(d.x > 50, d.f + " ")),
        lambda d: d.assign(f=d.f.replace({"b": "B"})).rename(columns={"x": " x "}),
        lambda d: d.reindex(range(-2, len(d) + 2)),
        lambda d: d.assign(unused=np.nan),
        polars.from_pandas,
        pyarrow.Table.from_pandas,
    ],
)
def test_untidy_frames_are_the_same_data(change):
    assert exact(change(DATA)) == pytest.approx(exact(DATA), abs=1e-8)


def test_names_with_spaces_and_accents():
    data = DATA.rename(columns={"y": "re\u0301ponse (ms)", "x": "word | length", "subj": "sujet.é"})
    assert exact(data, "`réponse (ms)` ~ f + `word | length` + (1 | sujet.é)") == pytest.approx(
        exact(DATA)
    )


@pytest.mark.parametrize(
    ("terms", "names"),
    [
        ("so * f", "Intercept b_so b_fb b_fc b_so:fb b_so:fc"),
        ("x:so + so + x", "Intercept b_so b_x b_so:x"),
        ("0 + f", "b_fa b_fb b_fc"),
        ("x - 1", "b_x"),
        ("(x + so + n)^2 - x:n", "Intercept b_x b_so b_n b_x:so b_so:n"),
        ("f/so", "Intercept b_fb b_fc b_fa:so b_fb:so b_fc:so"),
        ("log(x) + I(x^2) + poly(n, 2)", "Intercept b_logx b_IxE2 b_polyn21 b_polyn22"),
        ("factor(ok) + (so || subj)", "Intercept b_factorok1 sd_subj__Intercept sd_subj__so"),
        ("(1 | subj) + (0 + so | subj)", "Intercept sd_subj__Intercept sd_subj__so"),
        ("(1 | school/class)", "Intercept sd_school__Intercept sd_school:class__Intercept"),
    ],
)
def test_parameters_have_brms_names(terms, names):
    assert list(bf.formula(f"y ~ {terms}", DATA, priors=B).fn.priors) == [*names.split(), "sigma"]


@pytest.mark.parametrize(
    ("response", "family", "priors", "names"),
    [
        ("y", "gaussian", {}, "Intercept sigma sd_subj__Intercept"),
        ("y", "student", {"Intercept": "normal(0, 9)", "sd": "exponential(1)"}, "sigma"),
        ("rt", "shifted_lognormal", {}, "Intercept ndt"),
        ("count", "negbinomial", {}, "Intercept"),
        ("ok", "bernoulli", {}, ""),
    ],
)
def test_default_priors_that_the_data_shaped(response, family, priors, names):
    model = bf.formula(f"{response} ~ x + (1 | subj)", DATA, family=family, priors=B | priors)
    assert model.priors_from_data == set(names.split())


def test_nested_labels_do_not_collide():
    data = {"y": [1.0, 2.0], "a": ["1_1", "1"], "b": ["1", "1_1"]}
    assert len(bf.formula("y ~ (1 | a:b)", data).levels["a:b"]) == 2


def test_printing_lists_priors_and_contrasts():
    model = bf.formula(
        TEXT, DATA.replace({"f": {"a": "<a>"}}), priors={"b": "normal(0, s)"}, inputs={"s": 2}
    )
    for line in (
        "treatment contrasts: <a> = (0 0), b = (1 0)",
        "normal(0, s)",
        "s = 2",
        "(default), above 0",
    ):
        assert line in repr(model)
    assert "fixed at 0" in repr(model.fix(b_x=0))
    assert "<a>" not in model._repr_html_()


def test_missing_rows_are_counted_and_never_compared():
    data = DATA.assign(ok=1, x=DATA.x.mask(DATA.index == 3), so=DATA.so.mask(DATA.index == 4))
    with pytest.warns(UserWarning, match="Dropped 1 rows with missing values: 1 in"):
        first, second = (
            bf.formula(f"ok ~ {name}", data, family="bernoulli", priors=B) for name in ("x", "so")
        )
    assert first.num_dropped == 1
    for other, message in (
        (second, "dropped different rows"),
        (bf.formula("ok ~ 1", data, family="bernoulli"), "114 values against 115"),
    ):
        with pytest.raises(bf.ModelError, match=message):
            bf.bayes_factor(first, other)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("y ~ x", {"priors": {}}, '"b_x": "normal'),
        ("y ~ X", {}, "Did you mean 'x'"),
        ("y ~ x", {"priors": {"x": "normal(0, 1)"}}, "Did you mean 'b_x'"),
        ("y ~ x", {"priors": {"b": "nromal(0, 1)"}}, "Did you mean 'normal'"),
        ("y ~ x", {"priors": {"b": "normal(0)"}}, r"Write normal\(mu, sigma\)"),
        ("y ~ x", {"priors": {"b": "normal(0, s)"}}, "'s', which is not an input"),
        ("y ~ x", {"priors": {"b": "normal(0, -1)"}}, "scale"),
        ("y ~ x", {"priors": {"b": "lkj(1)"}}, "must be a continuous"),
        ("y ~ x", {"priors": {"b": "normal(0, exit(1))"}}, "'exit' is unknown"),
        ("y ~ print(x)", {}, "'print' is unknown"),
        ("y ~ comma", {}, "'comma' holds numbers as text.*such as '[0-9]+,"),
        ("comma ~ 1", {}, "'comma' holds numbers as text"),
        ("y ~ boxed", {}, "'boxed' holds numbers as text or as categories"),
        ("y ~ cased", {}, "'cased' has the levels"),
        ("y ~ log(so)", {}, r"log\(so\) is nan in row"),
        ("so ~ 1", {"family": "lognormal"}, "'so' is -0.5 in row.*above 0"),
        ("y ~ 1", {"family": "poisson"}, "'y'.*whole number"),
        ("k ~ 1", {"family": "binomial"}, "trials"),
        ("n | trials(k) ~ 1", {"family": "binomial"}, "from 0 to its trials"),
        ("y ~ 1", {"family": "gausian"}, "Did you mean 'gaussian'"),
        ("y ~ f", {"contrasts": {"F": "sum"}}, "Did you mean 'f'"),
        ("y ~ x^2", {}, r"I\(x\^2\)"),
        ("y ~ (1 | subj) + (so | subj)", {}, "repeat a coefficient"),
        ("y ~ " + "*".join(f"a{at}" for at in range(60)), {}, "over 200 terms"),
    ],
)
def test_refusals(text, options, message):
    data = DATA.assign(
        boxed=DATA.x.astype("category"),
        comma=DATA.x.astype(str).str.replace(".", ","),
        cased=DATA.f.replace({"b": "A"}),
    )
    with pytest.raises(bf.ModelError, match=message):
        bf.formula(text, data, **{"priors": B} | options)


def test_a_derived_quantity_cannot_be_fixed():
    with pytest.raises(bf.ModelError, match="'b_Intercept' has no prior of its own"):
        bf.formula("y ~ x", DATA, priors=B).fix(b_Intercept=0)


def soup(*words):
    return st.lists(st.sampled_from(words), max_size=9).map("".join) | st.text(max_size=12)


def terms_from(children):
    pairs = st.tuples(
        children, st.sampled_from(["+", "-", "*", ":", "/", "|", "||", "^", ","]), children
    ).map("".join)
    return pairs | st.tuples(
        st.sampled_from(["", "", "log", "C", "poly", "offset", "I"]), children
    ).map("{0[0]}({0[1]})".format)


def builds_or_explains(text, priors):
    try:
        model = bf.formula(text, DATA, priors=priors, inputs={"s": 1})
    except bf.ModelError as error:
        assert len(str(error)) > 20
    else:
        assert "sigma" in repr(model)


@settings(max_examples=400)
@given(
    soup(
        *[
            "x",
            "f",
            "subj",
            "0",
            "1",
            "2",
            "+",
            "-",
            "*",
            ":",
            "/",
            "|",
            "(",
            ")",
            "`",
            "~",
            "^",
            ".",
            "log(",
            "é",
        ],
        " ",
    )
    | st.recursive(
        st.sampled_from(["x", "so", "f", "subj", "0", "1", "2", "Intercept"]),
        terms_from,
        max_leaves=6,
    )
)
def test_any_formula_gives_a_model_or_a_clear_error(text):
    builds_or_explains(f"y ~ {text}", B)


@settings(max_examples=300)
@given(
    st.sampled_from(["", "normal(0,", "gamma(", "uniform(", "lkj("]),
    soup(
        *[
            "0",
            "1",
            ".5",
            "1e999",
            "s",
            ",",
            "(",
            ")",
            "-",
            "^",
            "/",
            "*",
            "lb=",
            "ub=",
            "T[",
            "]",
            "sqrt(",
            "'",
            "lambda",
            "__import__",
        ]
    ),
    st.sampled_from(["", ")"]),
)
def test_any_prior_gives_a_model_or_a_clear_error(start, middle, end):
    builds_or_explains("y ~ 1", {"sigma": start + middle + end})
