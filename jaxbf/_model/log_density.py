"""A bare log density, as a NumPyro function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro

from jaxbf._errors import ModelError
from jaxbf._model.distributions import Flat


@dataclass(frozen=True, eq=False)
class LogDensity:
    """A flat site for each of ``starts``, and a factor: ``fn`` of them in this ``structure``."""

    fn: Callable[[Any], Any]
    starts: dict[str, np.ndarray]
    structure: Any

    def __call__(self) -> None:
        values = [numpyro.sample(name, Flat(start)) for name, start in self.starts.items()]
        value = self.fn(jax.tree.unflatten(self.structure, values))
        if jnp.size(value) != 1:
            raise ModelError(
                f"The log density must be one number, but has shape {jnp.shape(value)}. Sum it."
            )
        numpyro.factor("log density", jnp.reshape(value, ()))
