"""Frozen results, how they print, and how they are saved."""

from jaxbf.results._comparison import Comparison
from jaxbf.results._effects import Effects, SubModels
from jaxbf.results._estimates import (
    BayesFactor,
    Estimate,
    MarginalLikelihood,
    NormalEffect,
    Ordinates,
    SavageDickey,
)
from jaxbf.results._fingerprint import Fingerprint, Observations
from jaxbf.results._influence import Influence
from jaxbf.results._posterior import Posterior
from jaxbf.results._result import Result
from jaxbf.results._sensitivity import NormalEffects, Sensitivity
from jaxbf.results._simulations import Simulations
from jaxbf.results._studies import Calibration, DesignAnalysis, Study

__all__ = [
    "BayesFactor",
    "Calibration",
    "Comparison",
    "DesignAnalysis",
    "Effects",
    "Estimate",
    "Fingerprint",
    "Influence",
    "MarginalLikelihood",
    "NormalEffect",
    "NormalEffects",
    "Observations",
    "Ordinates",
    "Posterior",
    "Result",
    "SavageDickey",
    "Sensitivity",
    "Simulations",
    "Study",
    "SubModels",
]
