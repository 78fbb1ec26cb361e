"""Estimates over grids of inputs, and over data sets."""

from jaxbf._sweep.effects import effects
from jaxbf._sweep.loading import load
from jaxbf._sweep.sensitivity import sensitivity
from jaxbf._sweep.studies import calibrate, design_analysis

__all__ = ["calibrate", "design_analysis", "effects", "load", "sensitivity"]
