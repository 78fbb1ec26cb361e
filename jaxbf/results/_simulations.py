"""Simulated data sets."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxbf.results._display import Printable, Report


class Simulations(Printable, dict[str, np.ndarray]):
    """A dictionary with a (draw, ...) array for each observed site, or for a formula's response.

    Attributes
    ----------
    name
        The model's.
    is_posterior
        Whether the parameters came from a fit, and not from the prior.
    observed
        The data of the same rows, unless those rows are new.
    categories
        The names of an ordinal or a binary response's values, in order.
    seed
        What it takes to repeat the draws.
    """

    name: str
    is_posterior: bool
    observed: Mapping[str, np.ndarray]
    categories: tuple[str, ...]
    seed: int

    @property
    def kind(self) -> str:
        """``"prior"`` or ``"posterior"``."""
        return "posterior" if self.is_posterior else "prior"

    def groups(self) -> dict[str, Any]:
        """Internal: ArviZ's groups, with the draws as one chain."""
        drawn = {f"{self.kind}_predictive": {name: own[None] for name, own in self.items()}}
        return drawn | ({"observed_data": dict(self.observed)} if self.observed else {})

    def to_arviz(self) -> Any:
        """The draws and the data, as `Fit.to_arviz` gives them, without the parameters."""
        return as_arviz(self.groups())

    def _report(self) -> Report:
        facts = [
            (name, f"{len(own):,} draws of the shape {own.shape[1:]}") for name, own in self.items()
        ]
        title = f"{self.kind.title()} predictive draws of {self.name}"
        return Report(title, [*facts, ("seed", str(self.seed))])


def as_arviz(groups: Any, coords: Any = None) -> Any:
    """``InferenceData`` in ArviZ 0, and a ``DataTree`` from ArviZ 1."""
    try:
        import arviz
    except ImportError:
        raise ImportError("to_arviz needs ArviZ: pip install arviz") from None
    is_old = arviz.__version__.startswith("0.")
    return (
        arviz.from_dict(**groups, coords=coords)
        if is_old
        else arviz.from_dict(groups, coords=coords)
    )
