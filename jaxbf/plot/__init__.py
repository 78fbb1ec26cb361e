"""Figures. Each function draws on the axes given, or on new ones, and returns them."""

from jaxbf.plot._effects import effects
from jaxbf.plot._predictive import predictive
from jaxbf.plot._routes import path, savage_dickey
from jaxbf.plot._sensitivity import sensitivity
from jaxbf.plot._studies import calibration, design_analysis
from jaxbf.plot._teaching import animate_explanation, explain

__all__ = [
    "animate_explanation",
    "calibration",
    "design_analysis",
    "effects",
    "explain",
    "path",
    "predictive",
    "savage_dickey",
    "sensitivity",
]
