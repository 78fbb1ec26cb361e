"""The exception and the warning that jaxbf raises."""

import re
from collections.abc import Iterable, Sequence


class ModelError(ValueError):
    """The question is ill-posed. The message names the culprit and the remedy."""


class ReliabilityWarning(UserWarning):
    """The answer is doubtful. The result's ``problems`` say why, and what to do."""


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that lists the known names, and offers the one that ``name`` misspells.

    A name that is merely similar, as exgaussian is to gaussian, means something else.
    """
    names = list(known)
    guess = f"Did you mean {meant[0]!r}? " if len(meant := misspelt(name, names)) == 1 else ""
    listing = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    return f"{guess}The choices are: {listing}." if names else "There are none."


def misspelt(name: object, names: Sequence[str]) -> list[str]:
    """Those of the names that ``name`` may be a slip for."""
    given = _bare(str(name))
    return [each for each in names if _bare(each) == given] or [
        each for each in names if _is_slip(given, _bare(each))
    ]


def _bare(name: str) -> str:
    return re.sub(r"[\s_.-]", "", name.casefold())


def _is_slip(first: str, second: str) -> bool:
    """Whether one letter is added, lost or changed, or two neighbours are swapped."""
    short, long = sorted((first, second), key=len)
    if len(long) < 4 or re.findall(r"\d", short) != re.findall(r"\d", long):
        return False
    at = next((at for at, letter in enumerate(short) if letter != long[at]), len(short))
    short, long = short[at:], long[at:]
    is_swap = short[:2] == long[:2][::-1] and short[2:] == long[2:]
    return is_swap or long[1:] in (short, short[1:])
