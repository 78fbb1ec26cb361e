"""Hand one model's simulated data to another."""

from typing import Any

import numpy as np

from jaxbf._errors import ModelError
from jaxbf._verbs.simulation import Data


def align(data: Data, wanted: Data, names: tuple[str, str], num_axes: int = 0) -> Data:
    """One model's data, after ``num_axes`` leading axes, under another model's sites."""
    pairs = {name: name for name in wanted}
    if len(data) == len(wanted) == 1:
        pairs = dict(zip(wanted, data, strict=True))

    def shapes(found: Data, skip: int) -> dict[str, Any]:
        return {name: values.shape[skip:] for name, values in found.items()}

    if shapes(data, num_axes) != {pairs[name]: own for name, own in shapes(wanted, 0).items()}:
        raise ModelError(
            f"{names[0]} observes {shapes(data, num_axes)} and {names[1]} observes "
            f"{shapes(wanted, 0)}. To share simulated data they need the same sites and shapes."
        )
    return {name: data[pairs[name]] for name in wanted}


def require_same_rows(first: Data, second: Data, names: tuple[str, str]) -> None:
    """Raise unless two models hold the same values in the same order."""
    for name, values in align(first, second, names).items():
        if not np.allclose(values, second[name], rtol=3e-7, atol=0, equal_nan=True):
            raise ModelError(
                f"{names[0]} and {names[1]} observe different data, or the same in another order, "
                "so simulated data cannot stand for both. Give them the same rows, on one scale."
            )
