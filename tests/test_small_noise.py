"""Gaussian mixed models whose noise is tiny beside the group effects, against exact arithmetic."""

import math
from decimal import Decimal, localcontext

import jax
import numpy as np
import numpyro
import pandas as pd
import pytest
from numpyro import handlers

import jaxbf as bf
from tests.oracles import agrees

PRIORS = {"Intercept": "normal(0, 2)", "b": "normal(0, 1)"}
# Each design's group-level terms, as (factor, column, standard deviation).
DESIGNS = {
    "(1 | g)": [("g", "Intercept", 1.0)],
    "(1 | g) + (1 | h)": [("g", "Intercept", 1.0), ("h", "Intercept", 0.5)],
    "(1 + x || g) + (1 + w || h)": [
        ("g", "Intercept", 1.0),
        ("g", "x", 2.0),
        ("h", "Intercept", 0.5),
        ("h", "w", 1e-7),
    ],
    "(1 + between || g) + (1 | h)": [
        ("g", "Intercept", 1.0),
        ("g", "between", 1.0),
        ("h", "Intercept", 0.0),
    ],
}


def simulate(bars, noise):
    """A frame, and its group-level columns, each times its standard deviation."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": np.arange(36) % 7, "h": np.arange(36) // 9, "Intercept": 1.0})
    frame = frame.assign(x=rng.normal(size=36), w=rng.normal(size=36), between=frame.g / 4)
    effects = np.hstack(
        [
            sd * pd.get_dummies(frame[group]).to_numpy(float) * frame[[column]].to_numpy()
            for group, column, sd in DESIGNS[bars]
        ]
    )
    y = 0.5 * frame.x + effects @ rng.normal(size=effects.shape[1]) + noise * rng.normal(size=36)
    return frame.drop(columns="Intercept").assign(y=y), effects


def normal_log_density(y, factor, noise):
    """Of y ~ N(0, factor factor' + noise^2 I), by Gaussian elimination with 60 digits."""
    exact = np.vectorize(Decimal, otypes=[object])
    with localcontext(prec=60):
        matrix = exact(factor) @ exact(factor).T + exact(noise * np.eye(len(y))) ** 2
        residuals, total = exact(y), Decimal(0)
        while len(residuals):
            pivot, ratios = matrix[0, 0], matrix[1:, 0] / matrix[0, 0]
            total += pivot.ln() + residuals[0] ** 2 / pivot
            residuals = residuals[1:] - ratios * residuals[0]
            matrix = matrix[1:, 1:] - np.outer(ratios, matrix[0, 1:])
    return -(float(total) + len(y) * math.log(math.tau)) / 2


def scales_of(bars):
    return {f"sd_{group}__{column}": sd for group, column, sd in DESIGNS[bars]}


def with_scales_fixed(bars, frame, noise):
    return bf.formula(f"y ~ x + {bars}", frame, priors=PRIORS).fix(sigma=noise, **scales_of(bars))


@pytest.mark.parametrize("bars", DESIGNS)
def test_the_likelihood_at_any_noise(bars):
    for noise in np.geomspace(1e-9, 1, 19):
        frame, effects = simulate(bars, noise)
        model = bf.formula(f"y ~ x + {bars}", frame, priors=PRIORS)
        point = {"sigma": noise, "b_x": 0.5, "Intercept": 0.5 * frame.x.mean(), **scales_of(bars)}
        with jax.enable_x64(True), numpyro.validation_enabled(False):
            trace = handlers.trace(handlers.substitute(model.fn, point)).get_trace()
            found = float(trace["(y)"]["fn"].log_prob(frame.y))
        truth = normal_log_density((frame.y - 0.5 * frame.x).to_numpy(), effects, noise)
        assert found == pytest.approx(truth, abs=2e-4), noise


def test_the_marginal_likelihood_and_the_effects():
    bars = "(1 | g) + (1 | h)"
    frame, effects = simulate(bars, 1e-7)
    centred = (frame.x - frame.x.mean()).to_numpy()
    factor = np.column_stack([effects, np.full(36, 2.0), centred])
    model = with_scales_fixed(bars, frame, 1e-7)
    truth = normal_log_density(frame.y.to_numpy(), factor, 1e-7)
    agrees(bf.marginal_likelihood(model, seed=1), truth)

    draws = {k: v.reshape(8000, -1) for k, v in bf.fit(model, seed=1).draws.items()}
    fitted = draws["Intercept"] + draws["b_x"] * centred
    fitted += draws["r_g"][:, frame.g] + draws["r_h"][:, frame.h]
    # The fitted values are free in the 11 directions that the design spans, with the noise's sd.
    assert np.var(fitted / 1e-7, axis=0).sum() == pytest.approx(11, rel=0.05)
    assert np.abs(fitted.mean(axis=0) - frame.y).max() < 4e-7
    # The data say nothing of how the common level is shared between the three kinds of intercept.
    prior = np.array([4, 1 / 7, 0.25 / 4])
    assert draws["r_h"].mean(axis=1).var() == pytest.approx(
        prior[2] - prior[2] ** 2 / prior.sum(), rel=0.08
    )


def test_simulated_data_with_less_noise_than_the_frame():
    frame, effects = simulate("(1 | g)", 1.0)
    null = with_scales_fixed("(1 | g)", frame, 1e-7).fix(b_x=0, Intercept=0)
    other = with_scales_fixed("(1 | g)", frame, 2e-7).fix(b_x=0, Intercept=0)
    study = bf.design_analysis(null, other, truth=null, num_datasets=3, seed=1)
    (stack,) = study.datasets.values()
    truth = [np.subtract(*(normal_log_density(y, effects, s) for s in (1e-7, 2e-7))) for y in stack]
    np.testing.assert_allclose(study.log_bf, truth, atol=1e-4)
