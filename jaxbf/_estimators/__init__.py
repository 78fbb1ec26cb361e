"""The estimators, as functions of a block of cells. A new one is a file, and a line here."""

from jaxbf._estimators import bridge, importance, mixture, thermodynamic
from jaxbf._estimators.hierarchy import estimator as hierarchy

ESTIMATORS = {
    "importance": importance.ESTIMATOR,
    "mixture": mixture.ESTIMATOR,
    "hierarchy": hierarchy.ESTIMATOR,
    "HMC bridge": bridge.with_sampler(use_nuts=False),
    "bridge": bridge.with_sampler(use_nuts=True),
    "reference path": thermodynamic.along(is_reference=True),
    "prior path": thermodynamic.along(is_reference=False),
}
