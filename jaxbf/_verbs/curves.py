"""The ratio of finished marginal likelihoods, of which at least one is over a grid."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxbf._checks import require_same_data
from jaxbf._errors import ModelError
from jaxbf.results import MarginalLikelihood, Sensitivity


def divide_curves(top: Any, bottom: Any) -> Any:
    """Bayes factors over the grid."""
    curves = [side for side in (top, bottom) if isinstance(side, Sensitivity)]
    finished = all(isinstance(side, Sensitivity | MarginalLikelihood) for side in (top, bottom))
    if not finished or any(curve.observations is None for curve in curves):
        raise ModelError(
            "bayes_factor takes an array of marginal likelihoods only from jaxbf.conjugate, for "
            "one data set, and against another marginal likelihood. For models, use "
            "jaxbf.sensitivity."
        )
    if len(curves) == 2 and not (
        list(top.grid) == list(bottom.grid)
        and all(map(np.array_equal, top.grid.values(), bottom.grid.values()))
    ):
        raise ModelError(
            "The two arrays of priors differ. Use the same values, or one prior on one side."
        )
    names = [side.numerator if side in curves else side.name for side in (top, bottom)]
    require_same_data(top.observations, bottom.observations, (names[0], names[1]))
    problems, shape = top.problems + bottom.problems, curves[0].log_ml.shape
    return replace(
        curves[0],
        log_ml=np.broadcast_to(top.log_ml, shape),
        log_bf=top.log_ml - bottom.log_ml,
        mcse=np.hypot(top.mcse, bottom.mcse),
        numerator=names[0],
        denominator=names[1],
        problems=problems,
        factors=tuple(dict.fromkeys(top.factors + bottom.factors)),
        cell_problems=np.full(shape, " ".join(problems), dtype=object),
        method=" and ".join(dict.fromkeys([top.method, bottom.method])),
        priors={**top.priors, **bottom.priors},
        descriptions={**top.descriptions, **bottom.descriptions},
        num_draws=top.num_draws + bottom.num_draws,
        observations=None,
    )
