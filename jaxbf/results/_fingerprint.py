"""What a result keeps of its data: enough to tell other data apart, and none of the values."""

import hashlib
from typing import NamedTuple

import numpy as np

from jaxbf.results._files import migration, storable


@storable
class Fingerprint(NamedTuple):
    """`Observations` with a hash in place of each array."""

    num_values: int
    values: str
    num_trials: int
    trials: str
    factors: tuple[str, ...]
    dropped_rows: tuple[int, ...]

    def fingerprint(self) -> "Fingerprint":
        """Itself."""
        return self


class Observations(NamedTuple):
    """The data behind a likelihood: sorted values, sorted binomial trials, and factors' names."""

    values: np.ndarray
    trials: np.ndarray
    factors: tuple[str, ...]
    dropped_rows: tuple[int, ...] = ()

    @property
    def num_values(self) -> int:
        return len(self.values)

    def fingerprint(self) -> Fingerprint:
        """The same data, in the form that may be shared."""
        values, trials = ((len(x), _hash(x)) for x in (self.values, self.trials))
        return Fingerprint(*values, *trials, self.factors, self.dropped_rows)


migration("Observations", lambda **fields: Observations(**fields).fingerprint())


def _hash(values: np.ndarray) -> str:
    # The digits of float32 with the range of float64, so that a float32 copy is the same data.
    fraction, exponent = np.frexp(np.asarray(values, float))
    rounded = np.ldexp(np.rint(fraction * 2**24), exponent - 24) + 0.0
    return hashlib.sha256(rounded.astype("<f8").tobytes()).hexdigest()
