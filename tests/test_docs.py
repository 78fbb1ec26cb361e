"""The manual's code runs, and the example reads data as people have them."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

from examples import meta_analysis
from examples.reading_times import inputs_of, simulate

PAGES = [
    p
    for p in sorted(Path(__file__).parents[1].glob("docs/*.md"))
    if "```python" in p.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)), names)
    assert all(
        np.all(value.reliable)
        for value in names.values()
        if hasattr(value, "mcse") and hasattr(value, "reliable")
    )


@pytest.mark.slow
def test_the_meta_analysis():
    studies = meta_analysis.simulate_studies()
    found = meta_analysis.over_the_grid(meta_analysis.four_models(studies))["both"][-1, -1]

    def height(tau):
        covariance = np.diag(studies.error**2 + tau**2) + 2**2
        return stats.multivariate_normal.pdf(studies.d, cov=covariance) * stats.invgamma.pdf(
            tau, 1, scale=0.5
        )

    null = stats.norm.logpdf(studies.d, 0, studies.error).sum()
    assert found == pytest.approx(np.log(integrate.quad(height, 0, 3)[0]) - null, abs=0.06)


def test_untidy_reading_times_are_the_same_data():
    clean = simulate(4, 3)
    untidy = clean.assign(condition=" " + clean.condition.str.upper()).rename(
        columns={"subj": "Subj "}
    )
    untidy = pd.concat([untidy[:5], pd.DataFrame([{}]), untidy[5:]])
    np.testing.assert_equal(inputs_of(untidy), inputs_of(clean))
    with pytest.raises(ValueError, match=r"Cannot use the row.*subject"):
        inputs_of(clean.replace("subjgap", "subject"))
