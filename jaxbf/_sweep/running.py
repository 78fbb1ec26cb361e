"""Run a sweep: on its devices, among its processes, and against its checkpoint."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxbf._engine import read_devices
from jaxbf._estimate.sides import Side, Source
from jaxbf._estimate.steps import Journal, solve
from jaxbf._estimate.table import Entry, Table, terms_of
from jaxbf._estimators.job import Job, fresh_seed, open_job, read_seed
from jaxbf._estimators.policy import effort_for_simulations
from jaxbf._settings import NUTS, Method
from jaxbf._sweep import hosts
from jaxbf._sweep.assembly import assemble
from jaxbf._sweep.checkpoint import Checkpoint
from jaxbf._sweep.grid import Grid
from jaxbf._sweep.identity import Inputs, find_difference, identify
from jaxbf._verbs.problem import set_up
from jaxbf.results import Sensitivity


class Sweep:
    """The options of one sweep, checked, and with its seed agreed."""

    def __init__(
        self,
        method: Method,
        sampler: NUTS | None,
        precision: float,
        seed: int | None,
        progress: bool,
        checkpoint: str | os.PathLike | None,
        devices: Any,
        max_seconds: float | None,
    ) -> None:
        self._devices, self._is_shared = read_devices(devices)
        self._checkpoint = None if checkpoint is None else Checkpoint(Path(checkpoint))
        self._given_seed = seed = read_seed(seed)
        if seed is None:
            head = self._checkpoint.head if self._checkpoint else {}
            seed = head["provenance"]["seed"] if head else fresh_seed()
        if self._is_shared:
            seed = hosts.gather(seed)[0]
        watched = progress and not (self._is_shared and jax.process_index())
        self._options = sampler, seed, watched, method, precision, self._devices, max_seconds

    def open_job(self) -> Any:
        """The scope of the call."""
        return open_job(*self._options)

    def run(
        self,
        job: Job,
        sources: Sequence[Source],
        grid: Grid,
        columns: Mapping[str, np.ndarray],
        share_draws: bool,
        simulated: bool = False,
    ) -> Sensitivity:
        """Estimate the sources over the grid, whose inputs are in ``columns``. See `set_up`."""
        sides = set_up(job, sources, columns, share_draws, simulated=simulated)
        if simulated:
            dim = max(part.cells.density.dim for side in sides for part in side.parts)
            job.effort = effort_for_simulations(dim, job.precision)
        tables = [side.table for side in sides]
        settings = job.provenance["settings"] | {"share_draws": bool(share_draws)}
        if self._checkpoint is not None:
            inputs = Inputs(grid, columns, simulated)
            self._resume(job, sides, inputs, settings, self._checkpoint)
        terms = terms_of(tables)
        job.count_cells(sum(int(x.done.sum()) for x in terms), sum(x.size for x in terms))
        try:
            journal = _Journal(job, terms, self._checkpoint, self._is_shared)
            # The errors of ratios are kept with the side that has a cell for each.
            solve(job, sides, share_draws, journal, against=int(tables[0].size >= tables[-1].size))
        finally:
            if self._checkpoint is not None:
                self._checkpoint.flush()
        return assemble(grid, tables, {"seed": job.seed, "settings": settings})

    def _resume(
        self, job: Job, sides: Sequence[Side], inputs: Inputs, settings: Any, checkpoint: Checkpoint
    ) -> None:
        terms = terms_of(sides)

        def head_fn() -> dict[str, Any]:
            provenance = {"seed": job.seed, "settings": settings}
            return {"provenance": provenance, "identity": identify(job, terms, inputs, settings)}

        def difference_fn(head: dict[str, Any]) -> str | None:
            if self._given_seed not in (None, head["provenance"]["seed"]):
                return f"seed ({head['provenance']['seed']})"
            return find_difference(job, terms, inputs, settings, head["identity"])

        checkpoint.open(inputs.grid, [side.table for side in sides], head_fn, difference_fn)
        job.seed = checkpoint.head["provenance"]["seed"]


@dataclass
class _Journal(Journal):
    job: Job
    tables: Sequence[Table]
    checkpoint: Checkpoint | None
    is_shared: bool

    def record(self, side: int, entry: Entry) -> None:
        if self.checkpoint is not None:
            self.checkpoint.record(side, entry)

    def end_step(self) -> None:
        if self.checkpoint is not None:
            self.checkpoint.flush_if_due()

    def claim(self, number: int) -> bool:
        return not self.is_shared or number % jax.process_count() == jax.process_index()

    def end_pass(self, owned: Sequence[tuple[int, np.ndarray]], is_late: bool) -> bool:
        if not self.is_shared:
            return is_late
        if self.checkpoint is not None:
            self.checkpoint.flush()
        own = [
            (side, table.excerpt(np.concatenate(cells)))
            for side, table in enumerate(self.tables)
            if (cells := [group for at, group in owned if at == side])
        ]
        everyone, late = zip(*hosts.gather((own, is_late)), strict=True)
        # The first step is done everywhere. One version of it is kept, so that all agree.
        for side, entry in (item for entries in everyone[::-1] for item in entries):
            self.job.report_cells(self.tables[side].enter(entry, overwrite=True))
        return any(late)
