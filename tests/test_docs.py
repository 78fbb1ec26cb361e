"""The manual's code runs, and the example reads data as people have them."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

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


def test_untidy_reading_times_are_the_same_data():
    clean = simulate(4, 3)
    untidy = clean.assign(condition=" " + clean.condition.str.upper()).rename(
        columns={"subj": "Subj "}
    )
    untidy = pd.concat([untidy[:5], pd.DataFrame([{}]), untidy[5:]])
    np.testing.assert_equal(inputs_of(untidy), inputs_of(clean))
    with pytest.raises(ValueError, match=r"Cannot use the row.*subject"):
        inputs_of(clean.replace("subjgap", "subject"))
