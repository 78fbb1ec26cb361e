"""The time limit of one public call."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager


class OutOfTime(Exception):
    """Abandons the work in hand, so that the call can return what it has."""


class Clock:
    """A deadline, which interrupts only the work that is run under `enforced`."""

    def __init__(self, max_seconds: float | None = None) -> None:
        self._deadline = time.monotonic() + (math.inf if max_seconds is None else max_seconds)
        self._is_enforced = False

    @property
    def is_late(self) -> bool:
        return time.monotonic() >= self._deadline

    @property
    def timeout(self) -> float | None:
        """How many seconds a wait may last, or ``None`` for as long as it takes."""
        if not self._is_enforced or self._deadline == math.inf:
            return None
        return max(self._deadline - time.monotonic(), 0)

    def check(self) -> None:
        """Raise `OutOfTime` if the deadline is in force and has passed."""
        if self._is_enforced and self.is_late:
            raise OutOfTime

    @contextmanager
    def enforced(self, is_enforced: bool = True) -> Iterator[None]:
        """Put the deadline in force, or lift it for work that must not be left half done."""
        before, self._is_enforced = self._is_enforced, is_enforced
        try:
            yield
        finally:
            self._is_enforced = before
