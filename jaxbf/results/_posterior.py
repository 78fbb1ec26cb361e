"""Posterior draws, apart from their model."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxbf.results._display import Report
from jaxbf.results._files import storable
from jaxbf.results._modes import facts_on_modes, frame_of_modes
from jaxbf.results._result import Result
from jaxbf.results._sentence import name_software, write_paragraph
from jaxbf.results._simulations import Simulations, as_arviz

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

_ROWS_SHOWN = 20


@storable
@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Posterior(Result):
    """What is saved of a fit: all but the model's code. `Fit.from_draws` puts that back.

    Attributes
    ----------
    name
        The model's.
    draws
        For each latent or deterministic site, a (chain, draw, ...) array.
    diverging : (chain, draw)
    statistics
        The columns of `summary`, and its ``"index"``.
    labels
        For a formula's group effects, the names of their levels and of their terms.
    sections
        For a formula, the sites that are printed under each heading.
    """

    name: str
    draws: Mapping[str, np.ndarray]
    diverging: np.ndarray
    statistics: dict[str, Any]
    labels: Mapping[str, tuple[tuple[str, ...], ...]] = field(default_factory=dict)
    sections: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def modes(self) -> "pd.DataFrame":
        """Each mode found, with its ``share`` of the mass, and if there are several, its place."""
        return frame_of_modes(self.diagnostics)

    def summary(self) -> "pd.DataFrame":
        """A row for each scalar: moments, quantiles, rank-normalised R-hat, ESS, divergences."""
        import pandas as pd

        return pd.DataFrame(self.statistics).set_index("index").rename_axis(None)

    def methods_sentence(self) -> str:
        """Text for a paper: the sampler, draws, seed, versions and priors."""
        draws = "{} chains of {:,} draws".format(*self.diverging.shape)
        how = f"was sampled elsewhere, in {draws}"
        if self.seed is not None:
            software = name_software(self.versions)
            sampler = self.diagnostics.get("sampler", "NUTS")
            how = f"was sampled by {sampler}, in {draws}, using {software}, seed {self.seed}"
        doubt = ["The draws failed a diagnostic check."] * bool(self.problems)
        opening = f"The posterior of {self.name} {how}."
        return write_paragraph([opening], self.descriptions, self.priors, doubt)

    def to_xarray(self) -> "xr.Dataset":
        """The draws, with the dimensions ``chain`` and ``draw`` first."""
        import xarray as xr

        def dims(name: str, array: np.ndarray) -> tuple[str, ...]:
            return "chain", "draw", *(f"{name}_dim_{axis}" for axis in range(array.ndim - 2))

        arrays = {name: x for name, x in self.draws.items() if isinstance(x, np.ndarray)}
        return xr.Dataset({name: (dims(name, x), x) for name, x in arrays.items()}, self._coords)

    @property
    def _coords(self) -> dict[str, list[str]]:
        return {
            f"{name}_dim_{axis}": list(own)
            for name, axes in self.labels.items()
            for axis, own in enumerate(axes)
        }

    def to_arviz(self, *predictive: Simulations) -> Any:
        """The draws as ArviZ data: ``InferenceData`` in ArviZ 0, a ``DataTree`` from ArviZ 1.

        Results of `jaxbf.simulate` add the prior or the posterior predictive, and the data.
        """
        groups = {"posterior": dict(self.draws), "sample_stats": {"diverging": self.diverging}}
        for own in predictive:
            if not isinstance(own, Simulations):
                raise TypeError(f"Expected the result of jaxbf.simulate, but got {own!r}.")
            groups |= own.groups()
        return as_arviz(groups, self._coords)

    def _report(self) -> Report:
        num_chains, num_draws = self.diverging.shape
        table = self.summary().drop(columns="divergences")
        sites = table.index.str.replace(r"\[.*", "", regex=True).where(
            ~table.index.isin(self.draws), table.index
        )
        rows = {
            title: np.concatenate([np.flatnonzero(sites == site) for site in own])
            for title, own in self.sections.items()
        } or {"": _choose_rows(sites, table["sd"].to_numpy())}
        shown = table.iloc[np.concatenate(list(rows.values()))]
        formats = dict.fromkeys(table.columns, "{:.3g}") | {"r_hat": "{:.3f}"}
        formats |= dict.fromkeys(["ess_bulk", "ess_tail"], "{:.0f}")
        sections = [
            (
                title,
                table.iloc[own]
                .apply(lambda x: x.map(formats[x.name].format))
                .reset_index(names=""),
            )
            for title, own in rows.items()
        ]
        seed = "adopted" if self.seed is None else f"seed {self.seed}"
        rest = f", of which {len(shown):,} are shown; .summary() has all" * (
            len(shown) < len(table)
        )
        about = self.descriptions.get(self.name, {})
        facts = [
            *((key, text) for key, text in about.items() if not self.name.startswith(text)),
            ("draws", f"{num_chains} chains of {num_draws:,}, {seed}"),
            *[("sampler", self.diagnostics.get("sampler", ""))] * ("sampler" in self.diagnostics),
            ("quantities", f"{len(table):,}{rest}"),
            ("divergences", f"{self.diverging.sum():,}"),
            *facts_on_modes(self.diagnostics),
            ("verdict", "NOT RELIABLE" if self.problems else "reliable"),
        ]
        return Report(f"Posterior of {self.name}", facts, self.problems, sections=sections)


def _choose_rows(sites: "pd.Index", spreads: np.ndarray) -> np.ndarray:
    """Those to print, in order: of the smallest sites first, and constants last."""
    sizes = sites.map(sites.value_counts()).to_numpy()
    return np.sort(np.lexsort([sizes, spreads == 0])[:_ROWS_SHOWN])
