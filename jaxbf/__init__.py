"""Marginal likelihoods, Bayes factors and prior-sensitivity curves for NumPyro models."""

from typing import TYPE_CHECKING, Any

from jaxbf import conjugate, core, plot
from jaxbf._errors import ModelError, ReliabilityWarning
from jaxbf._estimate.fit import Fit, fit
from jaxbf._model import Model
from jaxbf._settings import NUTS, Bridge, Thermodynamic
from jaxbf._sweep import calibrate, design_analysis, effects, load, sensitivity
from jaxbf._verbs.influence import influence
from jaxbf._verbs.savage_dickey import savage_dickey
from jaxbf._verbs.simulation import simulate
from jaxbf._verbs.verbs import bayes_factor, compare, marginal_likelihood

if TYPE_CHECKING:
    from jaxbf._formula import formula

__version__ = "0.2.0"

__all__ = [
    "NUTS",
    "Bridge",
    "Fit",
    "Model",
    "ModelError",
    "ReliabilityWarning",
    "Thermodynamic",
    "bayes_factor",
    "calibrate",
    "compare",
    "conjugate",
    "core",
    "design_analysis",
    "effects",
    "fit",
    "formula",
    "influence",
    "load",
    "marginal_likelihood",
    "plot",
    "savage_dickey",
    "sensitivity",
    "simulate",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__", "results"]


def __getattr__(name: str) -> Any:
    # Formulas need pandas, which is slow to import.
    if name == "formula":
        from jaxbf._formula import formula

        return formula
    raise AttributeError(f"module 'jaxbf' has no attribute {name!r}")
