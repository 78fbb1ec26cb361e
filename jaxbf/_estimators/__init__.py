"""The estimators, as functions of a block of cells. A new one is a file, and a line here."""

from jaxbf._estimators import bridge, importance, thermodynamic

ESTIMATORS = {
    "importance": importance.ESTIMATOR,
    "HMC bridge": bridge.with_sampler(use_nuts=False),
    "bridge": bridge.with_sampler(use_nuts=True),
    "thermodynamic": thermodynamic.ESTIMATOR,
}
