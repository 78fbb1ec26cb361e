"""Refusals before sampling, and verdicts after it."""

from jaxbf._checks.definedness import require_defined
from jaxbf._checks.fidelity import (
    clamped_cells,
    survives_tracing,
    undefined_priors,
)
from jaxbf._checks.inputs import (
    inspect_at,
    place_points,
    prepare_validation,
    scatter,
    spread_noise,
    validate,
)
from jaxbf._checks.sameness import observations, require_same_data
from jaxbf._checks.verdict import (
    INCURABLE,
    MAX_DIVERGENT,
    MIN_ARRIVALS,
    MIN_ESS,
    OUT_OF_TIME,
    Problem,
    failures,
    judge,
    warn_of,
)

__all__ = [
    "INCURABLE",
    "MAX_DIVERGENT",
    "MIN_ARRIVALS",
    "MIN_ESS",
    "OUT_OF_TIME",
    "Problem",
    "clamped_cells",
    "failures",
    "inspect_at",
    "judge",
    "observations",
    "place_points",
    "prepare_validation",
    "require_defined",
    "require_same_data",
    "scatter",
    "spread_noise",
    "survives_tracing",
    "undefined_priors",
    "validate",
    "warn_of",
]
