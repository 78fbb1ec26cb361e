"""Every ``jit``: densities and the core's mathematics, as batched programs."""

from jaxbf._engine.batch import Block, Rehearsal
from jaxbf._engine.clock import OutOfTime
from jaxbf._engine.devices import read_devices
from jaxbf._engine.kernels import SEGMENT, Inspection, Starts
from jaxbf._engine.mapping import Engine, open_engine, pad
from jaxbf._engine.programs import POINTS, Programs, bundle

__all__ = [
    "POINTS",
    "SEGMENT",
    "Block",
    "Engine",
    "Inspection",
    "OutOfTime",
    "Programs",
    "Rehearsal",
    "Starts",
    "bundle",
    "open_engine",
    "pad",
    "read_devices",
]
