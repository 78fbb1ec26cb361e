"""The suite bites: each classic mistake, made on purpose, fails a test that otherwise passes."""

import jax.numpy as jnp
import pytest

from jaxbf import core
from jaxbf._engine import kernels
from jaxbf._model import sites
from jaxbf._model.distributions import Restricted
from tests import test_hypotheses, test_reference, test_thermodynamic


def fails():
    """The estimate is wrong, or it is flagged. The suite takes either for a failure."""
    return pytest.raises((AssertionError, UserWarning))


def test_dropping_a_jacobian(monkeypatch):
    monkeypatch.setattr(sites, "log_jacobian_of", lambda *_: 0.0)
    with fails():
        test_reference.test_coin()


def test_dropping_a_truncation_constant(monkeypatch):
    monkeypatch.setattr(Restricted, "mass", 1.0)
    with fails():
        test_hypotheses.test_one_sided_hypotheses_average_to_the_two_sided(0)


def test_tempering_the_prior(monkeypatch):
    sweep, temper = core.sweep_ladder, kernels.temper

    def wrongly(key, log_prior, log_likelihood, *args, **options):
        def log_base(x):
            return 0.5 * log_prior(x)

        return sweep(key, log_base, lambda x: log_base(x) + log_likelihood(x), *args, **options)

    monkeypatch.setattr(core, "sweep_ladder", wrongly)
    # Compiled programs are found by their kernel, so this one needs a kernel of its own.
    monkeypatch.setattr(kernels, "temper", lambda *args, **options: temper(*args, **options))
    with fails():
        test_thermodynamic.test_a_normal_mean_from_the_prior()


def test_keeping_the_prior_of_a_fixed_site(monkeypatch):
    log_prior_of = sites.log_prior_of

    def wrongly(site, unconstrained, switch):
        kept = jnp.sum(site["fn"].log_prob(site["value"]))
        return log_prior_of(site, unconstrained, switch) + (switch.on * kept if switch else 0)

    monkeypatch.setattr(sites, "log_prior_of", wrongly)
    with fails():
        test_reference.test_two_proportions()
