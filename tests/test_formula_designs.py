"""Design matrices, names and default priors against brms's, which brms/make_designs.R wrote."""

import json
import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxbf as bf
from jaxbf._formula.likelihood.families import round_as_r

BRMS = json.loads((Path(__file__).parent / "brms" / "designs.json").read_text())
DATA = pd.DataFrame(BRMS["data"]).astype(
    {"category": pd.CategoricalDtype(["c", "unused", "a", "b"])}
)
B = {"b": "normal(0, 1)"}


def digest(column):
    return column @ np.sin(np.arange(1, len(column) + 1))


def near(expected):
    return pytest.approx(expected, rel=1e-7, abs=1e-7)


def describe(case):
    extras = case["family"], case.get("link"), *case.get("contrasts", {}).values()
    return ", ".join(filter(None, [case["formula"], *extras]))


@pytest.mark.parametrize("case", BRMS["cases"], ids=describe)
def test_design_is_that_of_brms(case):
    options = {key: case.get(key) for key in ("family", "link", "contrasts")}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dropped")
        fn = bf.formula(case["formula"], DATA, priors=B, **options).fn
    names = [f"b_{name.removeprefix('b_')}" for name in fn.coefficients]
    found = dict(zip(names, map(digest, (fn.fixed + fn.centres).T), strict=True))
    assert names == [name for name in case["columns"] if name.startswith("b_")]
    for g in fn.groupings:
        found |= {f"sd_{g.name}__{name}": digest(values) for name, values in g.columns.items()}
        first_row = np.unique(g.factor.codes, return_index=True)[1]
        assert digest(first_row[g.factor.codes] + 1) == near(case["groups"][g.name])
    assert found == near(case["columns"])
    blocks = {"__".join([g.name, *block]) for g in fn.groupings for block in g.correlated}
    assert blocks == set(case.get("correlated", ()))
    if "priors" not in case:
        return
    assert [digest(fn.y), digest(fn.offset)] == near([case["y"], case["offset"]])
    defaults = {
        re.sub("^L$", "cor", name.split("_")[0]): prior.text.partition(" (default)")[0]
        for name, prior in fn.priors.items()
        if "(default)" in prior.text
    }
    assert defaults.keys() == case["priors"].keys()
    # Later versions of brms have this prior on shape.
    later = {"shape": "inv_gamma(0.4, 0.3)"}
    for name, text in defaults.items():
        expected = later.get(name, case["priors"][name]).replace("min_Y", str(fn.y.min()))
        (family, *numbers), (wanted, *values) = (
            re.split(r"[(,]", t[:-1]) for t in (text, expected)
        )
        assert family == wanted
        assert list(map(float, numbers)) == near(list(map(float, values)))


def test_medians_are_rounded_as_in_r():
    assert [[x, round_as_r(x)] for x, _ in BRMS["rounded"]] == BRMS["rounded"]


def test_center_and_poly_use_every_row_that_has_the_variable():
    with pytest.warns(UserWarning, match="Dropped"):
        fn = bf.formula("gap_y ~ 0 + center(gap_x) + poly(gap_x, 1)", DATA, priors=B).fn
    centred = DATA.gap_x - DATA.gap_x.mean()
    expected = np.column_stack([centred, centred / np.sqrt((centred**2).sum())])
    np.testing.assert_allclose(fn.fixed, expected[DATA.gap_x.notna() & DATA.gap_y.notna()])
