"""Estimates over grids of inputs."""

from jaxbf._sweep.loading import load
from jaxbf._sweep.sensitivity import sensitivity

__all__ = ["load", "sensitivity"]
