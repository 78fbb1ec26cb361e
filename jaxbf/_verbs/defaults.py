"""Refuse to test a parameter whose default prior was computed from the data under test."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jaxbf._errors import ModelError


class Priors(NamedTuple):
    """A model's priors as text, and those that the data shaped, or ``None`` if that is unknown."""

    name: str
    texts: Mapping[str, str]
    from_data: Collection[str] | None

    def is_free(self, site: str) -> bool:
        return not self.texts.get(site, "fixed").startswith("fixed")

    def bounds(self, site: str) -> str:
        """What follows a default prior in its text."""
        return self.texts[site].partition("(default)")[2]


def require_stated_priors(models: Sequence[Priors]) -> None:
    """Raise if one model has such a prior on a parameter that another lacks, fixes or restricts."""
    for own, other in itertools.permutations(models, 2):
        if own.from_data is None or other.from_data is None:
            continue
        for site in sorted(filter(own.is_free, own.from_data)):
            if not other.is_free(site) or (
                site in other.from_data and own.bounds(site) != other.bounds(site)
            ):
                raise ModelError(
                    f"The comparison of {own.name} with {other.name} tests {site!r}, whose default "
                    f"prior, {own.texts[site].partition(' (default)')[0]}, was computed from these "
                    "same data. State a prior that does not depend on them, with a scale that "
                    f'suits the effect: priors={{"{site}": "normal(mean, sd)"}}.'
                )
