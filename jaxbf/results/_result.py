"""What every result has: a verdict, its provenance, and a way to be saved."""

import functools
import importlib.metadata
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from jaxbf.results._display import Printable
from jaxbf.results._files import to_bytes, write

if TYPE_CHECKING:
    import xarray as xr

_PACKAGES = "jaxbf", "jax", "numpyro", "blackjax", "numpy"


@functools.cache
def _version(name: str) -> str:
    return (
        sys.modules[name].__version__ if name in sys.modules else importlib.metadata.version(name)
    )


def _versions() -> dict[str, str]:
    return {name: _version(name) for name in _PACKAGES}


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Result(Printable):
    """A frozen result.

    Attributes
    ----------
    problems
        Reasons for doubt, each with what to do.
    diagnostics
        The numbers behind the verdict.
    priors
        For each model, its parameters' priors as text.
    descriptions
        For each model that is a formula, its ``"formula"`` and its ``"likelihood"``.
    seed, settings, versions
        What it takes to repeat the result.
    """

    problems: tuple[str, ...]
    diagnostics: Mapping[str, Any]
    seed: int | None
    priors: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    descriptions: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=_versions)

    @property
    def reliable(self) -> Any:
        """Whether every diagnostic passed."""
        return not self.problems

    def to_xarray(self) -> "xr.Dataset":
        """The result with labelled axes."""
        raise NotImplementedError

    def save(self, path: str | os.PathLike) -> None:
        """Write the result as netCDF, for `jaxbf.load` or xarray.

        A file that is there is replaced, and keeps its permissions.
        """
        view = self.to_xarray().assign_attrs(problems=" ".join(self.problems))
        write(path, to_bytes(self, view))
