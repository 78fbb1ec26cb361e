"""The exception and the warning that jaxbf raises."""

import difflib
from collections.abc import Iterable


class ModelError(ValueError):
    """The question is ill-posed. The message names the culprit and the remedy."""


class ReliabilityWarning(UserWarning):
    """The answer is doubtful. The result's ``problems`` say why, and what to do."""


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the known names, and lists them."""
    names = list(known)
    folded = {candidate.casefold(): candidate for candidate in names}
    nearest = difflib.get_close_matches(str(name).strip().casefold(), folded, n=1)
    guess = f"Did you mean {folded[nearest[0]]!r}? " if nearest else ""
    listing = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    return f"{guess}The choices are: {listing}." if names else "There are none."
