"""Refusals before sampling, and verdicts after it."""

from jaxbf._checks.inputs import (
    observations,
    prepare_validation,
    require_same_data,
    scatter,
    validate,
)
from jaxbf._checks.verdict import MAX_DIVERGENT, Problem, judge, warn_of

__all__ = [
    "MAX_DIVERGENT",
    "Problem",
    "judge",
    "observations",
    "prepare_validation",
    "require_same_data",
    "scatter",
    "validate",
    "warn_of",
]
