"""A hint means the same as what was written, and works."""

import datetime
import re

import numpy as np
import pandas as pd
import pyarrow
import pytest

import jaxbf as bf
from tests.test_formula import DATA, B

TEXT = "y ~ f * x + (so | subj) + (f | item)"


@pytest.fixture(scope="module")
def model():
    return bf.formula(TEXT, DATA, priors=B)


def message_of(fn, *args, **kwargs):
    with pytest.raises(bf.ModelError) as caught:
        fn(*args, **kwargs)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "options", "name"),
    [
        ("y | mi(ok) ~ x", {}, "mi()"),
        ("k | trials(n) + weights(x) ~ 1", {"family": "binomial"}, "weights()"),
        ("y ~ s(x, by = f)", {}, "s()"),
        ("y ~ f * mo(n)", {}, "mo()"),
        ("y ~ I(2 * sign(x))", {}, "sign()"),
        ("y ~ (1 | gr(subj, cor = FALSE))", {}, "gr()"),
        ("y ~ (1 | mm(subj, item))", {}, "mm()"),
        ("y ~ (1 | p | subj)", {}, "|ID|"),
        ("cbind(k, n - k) ~ 1", {"family": "binomial"}, "cbind()"),
        ("y ~ 1", {"family": "skew_normal"}, "'skew_normal'"),
        ("y ~ 1", {"family": "negbinomial2()"}, "'negbinomial2'"),
        ("y ~ 1", {"family": "Weibull(link = 'log')"}, "'weibull'"),
        ("y ~ x", {"priors": {"b": "loglogistic(1, 1)"}}, "loglogistic(), which"),
        ("y ~ x", {"priors": {"b": "horseshoe(1)"}}, "horseshoe(), which"),
    ],
)
def test_the_rest_of_brms_is_refused_by_name(text, options, name):
    message = message_of(bf.formula, text, DATA, **{"priors": B} | options)
    assert f"{name} is not supported" in message
    assert "Did you mean" not in message


@pytest.mark.parametrize(
    ("verb", "name", "meant"),
    [
        ("fix", "b_f", "b_fb b_fc"),
        ("fix", "b_F", "b_fb b_fc"),
        ("fix", "x", "b_x"),
        ("fix", "b_x:f", "b_fb:x b_fc:x"),
        ("fix", "b_x:fb", "b_fb:x"),
        ("fix", "cor_subj", "cor_subj__Intercept__so"),
        ("fix", "sd_item__f", "sd_item__fb sd_item__fc"),
        ("fix", "sd_subj", "sd_subj__Intercept sd_subj__so"),
        ("fix", "r_subj", "sd_subj__Intercept sd_subj__so"),
        ("restrict", "b_f", "b_fb b_fc"),
        ("restrict", "cor_subj", "cor_subj__Intercept__so"),
    ],
)
def test_a_term_or_group_is_pointed_at_a_call_that_works(model, verb, name, meant):
    message = message_of(getattr(model, verb), **{name: 0 if verb == "fix" else (0, None)})
    nested = eval("model" + re.search(r"\.(fix|restrict)\(.*\)", message)[0])
    assert list(nested.fixed or nested.restricted) == meant.split()


@pytest.mark.parametrize("name", ["cor", "cor_item", "L_item__Intercept__fb__fc"])
def test_a_matrix_of_correlations_is_pointed_at_the_double_bar(model, name):
    assert "with ||" in message_of(model.fix, **{name: 0})
    assert "with ||" in message_of(model.restrict, **{name: (0, None)})


def test_only_what_can_be_fixed_is_listed(model):
    listed = re.findall(r"'([^']+)'", message_of(model.fix, b_sigma=1).partition("choices")[2])
    assert listed == [name for name in model.fn.priors if name != "L_item__Intercept__fb__fc"]
    assert "L_item__Intercept__fb__fc" in model.fix(L_item__Intercept__fb__fc=np.eye(3)).fixed


@pytest.mark.parametrize(
    ("text", "key", "hint"),
    [
        (TEXT, "b_F", "each of 'b_fb', 'b_fc'."),
        (TEXT, "cor_item__Intercept__fb", "give it to 'cor_item__Intercept__fb__fc'."),
        (TEXT, "b_Intercept", "write the formula with 0 + Intercept."),
        ("y ~ 0 + Intercept + x", "Intercept", "Give that prior to 'b_Intercept'."),
        ("y ~ (1 | school:class)", "sd_class:school", "Did you mean 'sd_school:class__Intercept'?"),
    ],
)
def test_keys_of_priors(text, key, hint):
    assert message_of(bf.formula, text, DATA, priors=B | {key: "normal(0, 1)"}).endswith(hint)


DAYS = pd.Series(pd.Timestamp("2020-01-01") + pd.to_timedelta(DATA.index % 3, "D"))


@pytest.mark.parametrize("as_category", [False, True])
@pytest.mark.parametrize(
    "column",
    [
        DAYS,
        DAYS.dt.tz_localize("UTC"),
        DAYS.dt.date,
        DAYS.dt.date.astype(pd.ArrowDtype(pyarrow.date32())),
        DAYS.dt.to_period("D"),
        DAYS.dt.day.map(datetime.time),
        DAYS.dt.day.map(datetime.time).astype(pd.ArrowDtype(pyarrow.time64("us"))),
        (DAYS - DAYS[0]).astype(object),
        pd.cut(DAYS.dt.day, 3).astype("interval"),
    ],
    ids=lambda column: str(column.dtype),
)
def test_times_are_a_factor_only_when_asked(column, as_category):
    data = DATA.assign(t=column.astype("category") if as_category else column)
    for text in ("y ~ t", "y ~ (0 + t | subj)", "y ~ scale(t)"):
        assert "write factor(t)" in message_of(bf.formula, text, data, priors=B)
    fn = bf.formula("y ~ 0 + factor(t) + (1 | t)", data, priors=B).fn
    np.testing.assert_array_equal(fn.fixed, np.eye(3)[DATA.index % 3])
    np.testing.assert_array_equal(fn.groupings[0].factor.codes, DATA.index % 3)
