"""Quick versions of the calibration study and of the gallery, both in benchmarks/."""

import pandas as pd
import pytest
from scipy import stats

from benchmarks import calibration, gallery


@pytest.mark.parametrize(
    "method",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("default", "bridge")))
        for name in calibration.METHODS
    ],
)
def test_error_bars_are_honest(method):
    runs = pd.concat(calibration.study(name, method, range(20)) for name in ("bioassay", "cauchy"))
    assert not (runs.flagged | runs.wrong).any()
    scores = runs.error / runs.mcse
    assert 1e-4 < stats.chi2.cdf((scores**2).sum(), len(runs)) < 1 - 1e-4
    assert abs(scores.mean()) < 4 / len(runs) ** 0.5


@pytest.mark.parametrize("name", ["radon", "autoregression", "two_clusters", "imputation"])
@pytest.mark.slow
def test_numpyro_idioms_run_unchanged(name):
    bridge, path, gap = gallery.both_ways(gallery.make_models()[name])
    assert abs(gap) < 4
    assert max(bridge.mcse, path.mcse) <= 0.02
