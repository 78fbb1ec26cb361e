"""From a brms-style formula and a data frame to an ordinary `Model`."""

from jaxbf._formula.build import formula

__all__ = ["formula"]
