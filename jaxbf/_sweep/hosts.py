"""Share values among the processes of ``jax.distributed``."""

from typing import Any

import numpy as np
from jax.experimental.multihost_utils import process_allgather

from jaxbf.results._files import from_bytes, to_bytes


def gather(value: Any) -> list[Any]:
    """Every process's value, in their order. All of them must call it."""
    own = np.frombuffer(to_bytes(value), np.uint8)
    sizes = process_allgather(np.array(len(own)))
    padded = process_allgather(np.pad(own, (0, sizes.max() - len(own))))
    return [
        from_bytes(row[:size].tobytes(), "A message")
        for row, size in zip(padded, sizes, strict=True)
    ]
