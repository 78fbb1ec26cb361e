"""Frozen results, and how they print."""

from jaxbf.results._comparison import Comparison
from jaxbf.results._estimates import (
    BayesFactor,
    MarginalLikelihood,
    NormalEffect,
    Observations,
    Ordinates,
    SavageDickey,
)
from jaxbf.results._sensitivity import NormalEffects, Sensitivity

__all__ = [
    "BayesFactor",
    "Comparison",
    "MarginalLikelihood",
    "NormalEffect",
    "NormalEffects",
    "Observations",
    "Ordinates",
    "SavageDickey",
    "Sensitivity",
]
