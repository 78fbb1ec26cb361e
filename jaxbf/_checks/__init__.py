"""Refusals before sampling, and verdicts after it."""

from jaxbf._checks.definedness import require_defined
from jaxbf._checks.fidelity import (
    clamped_cells,
    measure_clamping,
    measure_rounding,
    survives_tracing,
    undefined_priors,
)
from jaxbf._checks.inputs import (
    inspect_at,
    place_points,
    prepare_validation,
    scatter,
    validate,
)
from jaxbf._checks.sameness import observations, require_same_data
from jaxbf._checks.verdict import (
    INCURABLE,
    MAX_DIVERGENT,
    MIN_ESS,
    OUT_OF_TIME,
    Problem,
    judge,
    warn_of,
)

__all__ = [
    "INCURABLE",
    "MAX_DIVERGENT",
    "MIN_ESS",
    "OUT_OF_TIME",
    "Problem",
    "clamped_cells",
    "inspect_at",
    "judge",
    "measure_clamping",
    "measure_rounding",
    "observations",
    "place_points",
    "prepare_validation",
    "require_defined",
    "require_same_data",
    "scatter",
    "survives_tracing",
    "undefined_priors",
    "validate",
    "warn_of",
]
