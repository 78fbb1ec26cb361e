"""Figures of results. Each function draws on the axes given, or on new ones, and returns them."""

from jaxbf.plot._sensitivity import sensitivity

__all__ = ["sensitivity"]
