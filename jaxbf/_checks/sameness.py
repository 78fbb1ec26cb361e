"""Whether two models are of the same data."""

from typing import TypeAlias

import numpy as np

from jaxbf._engine import Programs
from jaxbf._errors import ModelError
from jaxbf._model import Part
from jaxbf.results import Fingerprint, Observations

Data: TypeAlias = Observations | Fingerprint

_MAX_REPEATS = 10**7


def observations(programs: Programs, part: Part, cell: int) -> Observations:
    """The data that a cell observes."""
    density = part.cells.density
    lanes = np.zeros((1, density.dim)), np.full(1, 1.5)
    data = programs.engine.run(programs.inspect(density), part.cells.take([cell]), lanes).data
    values, repeats, trials = (
        np.concatenate([np.zeros(0), *(np.ravel(site[at]) for site in data)]) for at in range(3)
    )
    if repeats.sum() <= _MAX_REPEATS:
        values, trials = (np.repeat(x, repeats.astype(int)) for x in (values, trials))
    values, trials = (np.sort(x[~np.isnan(x)]) for x in (values, trials))
    return Observations(values, trials, density.factors, part.model.dropped_rows)


def require_same_data(first: Data, second: Data, names: tuple[str, str]) -> None:
    """Raise if two models describe different data. Order and site names do not matter."""
    if first.num_values != second.num_values and first.factors == second.factors:
        difference = f"{first.num_values:,} values against {second.num_values:,}"
    elif isinstance(first, Observations) and isinstance(second, Observations):
        difference = _compare_values(first, second)
    else:
        difference = _compare_hashes(first.fingerprint(), second.fingerprint())
    dropped = set(first.dropped_rows), set(second.dropped_rows)
    if not difference and all(dropped) and not set.intersection(*dropped):
        difference = "they dropped different rows because of missing values"
    if difference:
        raise ModelError(
            f"{names[0]} and {names[1]} observe different data: {difference}. A Bayes factor "
            "compares models of the same data, so give both the same rows, on the same scale."
        )


def _compare_values(first: Observations, second: Observations) -> str:
    def differ(these: np.ndarray, those: np.ndarray) -> bool:
        # The tolerance lets a float32 copy of the data through.
        return len(these) == len(those) and not np.allclose(these, those, rtol=3e-7, atol=0)

    if differ(first.values, second.values):
        return f"values that sum to {first.values.sum():.9g} against {second.values.sum():.9g}"
    if differ(first.trials, second.trials):
        return f"{first.trials.sum():g} trials against {second.trials.sum():g}"
    return ""


def _compare_hashes(first: Fingerprint, second: Fingerprint) -> str:
    if first.num_values == second.num_values and first.values != second.values:
        return "equally many values, which differ within their first seven digits"
    if first.num_trials == second.num_trials and first.trials != second.trials:
        return "different numbers of trials"
    return ""
