"""What a formula knows of itself, with the answers for a model that knows none of it."""

from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np

from jaxbf._errors import ModelError


class Knowledge:
    """The part of a `Model` that only a formula has better answers to."""

    dropped_rows: tuple[int, ...] = ()
    """Internal: digests of the rows of a frame that were left out."""

    may_read_types = True
    """Internal: whether the function is code that could act on the types of its inputs."""

    is_always_defined = False
    """Internal: whether every parameter value is known to give valid distributions."""

    takes_frames = False
    """Internal: whether a data set is a frame, and not a dictionary of inputs."""

    unit: str | None = None
    """Internal: an improper scale parameter, in units of which all proper priors are stated."""

    @property
    def priors_from_data(self) -> frozenset[str] | None:
        """Internal: the sites whose default prior was computed from the data, if that is known."""
        return None

    @property
    def description(self) -> dict[str, str]:
        """Internal: the ``"formula"``, and the ``"likelihood"`` in words, if they are known."""
        return {}

    def label_axes(self) -> dict[str, tuple[tuple[str, ...], ...]]:
        """Internal: for some sites, the names of the entries along each axis."""
        return {}

    def sort_sites(self, sites: Iterable[str]) -> dict[str, tuple[str, ...]]:
        """Internal: the sites of a printed fit, under headings, if the model knows their roles."""
        return {}

    @property
    def working_sites(self) -> frozenset[str]:
        """Internal: the sites that only serve to compute others, and have no row in a summary."""
        return frozenset()

    def free_terms(self) -> dict[str, frozenset[str]]:
        """Internal: the variables of each fixed term of a formula that is still there."""
        raise self._lacks_terms()

    def notes_on_terms(self) -> tuple[str, ...]:
        """Internal: where a term is tested, if leaving it out does not test an average effect."""
        return ()

    def _lacks_terms(self) -> ModelError:
        return ModelError(
            "This model is not a formula, so it has no terms. Make its nested models with "
            ".fix(site=0), and pass them to jaxbf.compare."
        )

    def suited_to(self, stacks: Mapping[str, np.ndarray]) -> Self:
        """Internal: the same model, in a form that is accurate for these stacks of data sets."""
        return self

    def require_finite_integral(self) -> None:
        """Internal: raise if the marginal likelihood is known to be infinite."""

    def generative(self) -> Self:
        """Internal: the same model, in a form whose every site can be drawn."""
        return self

    def integrated(self, rule: int) -> Self:
        """Internal: the model with effects integrated by a numbered rule, if it has that rule."""
        return self

    @property
    def categories(self) -> tuple[str, ...]:
        """Internal: the names of the response's values, if it has such."""
        return ()

    @property
    def censored(self) -> bytes | None:
        """Internal: what tells which values are censored, and how, if that is known."""
        return None

    def public_name(self, site: str) -> str:
        """Internal: an observed site's name, for users."""
        return site
