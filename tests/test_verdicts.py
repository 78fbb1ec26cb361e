"""Errors are honest, precision is met, and doubt is reported."""

from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxbf as bf
from benchmarks.models import SCHOOLS_LOG_ML, coin, eight_schools
from jaxbf._checks import judge, verdict
from jaxbf._estimators import policy
from tests.oracles import agrees, two_modes

SCHOOLS = bf.Model(eight_schools)


class OwnNormal(dist.Normal):
    pass


def own_class():
    numpyro.sample("y", dist.Normal(numpyro.sample("mean", OwnNormal()), 1), obs=0.5)


@pytest.mark.slow
def test_errors_match_the_scatter_of_replicates():
    results = [bf.marginal_likelihood(SCHOOLS, seed=seed) for seed in range(60)]
    scores = np.array([(result.log_ml - SCHOOLS_LOG_ML) / result.mcse for result in results])
    assert 0.75 < scores.std() < 1.25
    assert abs(scores.mean()) < 4 / np.sqrt(60)


def test_the_error_covers_both_models():
    result = bf.bayes_factor(SCHOOLS, SCHOOLS, precision=0.003, seed=1)
    agrees(result, 0, ceiling=0.003)
    sides = [result.diagnostics[role]["mcse"] for role in ("numerator", "denominator")]
    assert result.mcse == pytest.approx(np.hypot(*sides))
    assert result.log_bf != 0


def test_a_spent_budget_is_reported():
    # Draws that a repair discards would count against the budget too.
    careful = bf.NUTS(target_accept_prob=0.95)
    with pytest.warns(bf.ReliabilityWarning, match="budget"):
        result = bf.marginal_likelihood(
            SCHOOLS, precision=1e-5, method=bf.Bridge(max_draws=10_000), sampler=careful, seed=1
        )
    assert not result.reliable
    assert 10_000 <= result.diagnostics["num_draws"] < 13_000
    assert abs(result.log_ml - SCHOOLS_LOG_ML) < 4 * result.mcse < 0.02


def test_a_flag_travels_into_the_ratio():
    with pytest.warns(bf.ReliabilityWarning, match="budget"):
        doubtful = bf.marginal_likelihood(
            bf.Model(two_modes), method=bf.Bridge(max_draws=1), precision=1e-30, seed=1
        )
    with pytest.warns(bf.ReliabilityWarning, match="two_modes: The budget"):
        assert not bf.bayes_factor(doubtful, bf.Model(two_modes).fix(x=6)).reliable


def test_a_prior_whose_mass_cannot_be_checked(monkeypatch):
    monkeypatch.setitem(verdict._RULES, "overlap", (lambda overlap: overlap > 1e9, "Never."))
    monkeypatch.setattr(policy.decisions, "INCURABLE", {"overlap"})
    with pytest.warns(bf.ReliabilityWarning, match="prior of 'mean' could not be shown"):
        assert not bf.marginal_likelihood(bf.Model(own_class), seed=1).reliable


def test_a_fresh_seed_is_recorded_and_repeats():
    first, second = (bf.marginal_likelihood(bf.Model(coin)) for _ in range(2))
    assert first.seed != second.seed
    assert bf.marginal_likelihood(bf.Model(coin), seed=first.seed).log_ml == first.log_ml


@pytest.mark.parametrize("num_chains", [1, 3])
def test_few_chains(num_chains):
    agrees(
        bf.marginal_likelihood(SCHOOLS, sampler=bf.NUTS(num_chains=num_chains), seed=1),
        SCHOOLS_LOG_ML,
    )


@pytest.mark.parametrize(
    ("code", "good", "bad"),
    [
        ("rhat", 1.01, 1.1),
        ("ess", 900, 50),
        ("divergent", 0, 0.02),
        ("relapse", 0, 0.0005),
        ("non_finite", 0, 0.05),
        ("overlap", 900, 20),
        ("jackknife", 1.2, 4),
        ("tension", 2, 10),
        ("rounding", 0, 0.01),
        ("clamped", 0, 0.01),
        ("path_divergent", 0.001, 0.05),
        ("arrivals", 900, 20),
        ("shortfall", 0.9, 1.1),
    ],
)
def test_each_rule(code, good, bad):
    def codes(value):
        return [problem.code for problem in judge({code: value, f"{code}_site": "x"})]

    assert (codes(good), codes(bad), codes(np.nan)) == ([], [code], [code])


def test_the_manual_explains_each_rule():
    page = (Path(__file__).parents[1] / "docs" / "diagnostics.md").read_text("utf-8")
    assert [code for code in verdict._RULES if f"| `{code}` |" not in page] == []
