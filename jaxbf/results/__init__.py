"""Frozen results, and how they print."""

from jaxbf.results._estimates import BayesFactor, MarginalLikelihood, Observations
from jaxbf.results._sensitivity import Sensitivity

__all__ = ["BayesFactor", "MarginalLikelihood", "Observations", "Sensitivity"]
