"""Every ``jit``: densities and the core's mathematics, as batched programs."""

from jaxbf._engine.clock import OutOfTime
from jaxbf._engine.devices import read_devices
from jaxbf._engine.kernels import SEGMENT, Inspection
from jaxbf._engine.mapping import Engine, open_engine
from jaxbf._engine.programs import BUNDLE, Programs, blank_gaussian, bundle

__all__ = [
    "BUNDLE",
    "SEGMENT",
    "Engine",
    "Inspection",
    "OutOfTime",
    "Programs",
    "blank_gaussian",
    "bundle",
    "open_engine",
    "read_devices",
]
