"""From a NumPyro function to a log density over one flat vector."""

from jaxbf._model.cells import Cells, Part, trace_models
from jaxbf._model.density import Density
from jaxbf._model.model import Model, describe_pair

__all__ = ["Cells", "Density", "Model", "Part", "describe_pair", "trace_models"]
