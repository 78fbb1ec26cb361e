"""What one public call carries around: its engine, settings, seed and progress bar."""

import math
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxbf._engine import SEGMENT, Engine, Programs, open_engine
from jaxbf._settings import NUTS, Method

PILOT_DRAWS = 2048
_FEW_TARGETS = 32
_BAR_DELAY = 2.0


@dataclass
class Job:
    """One public call."""

    programs: Programs
    sampler: NUTS
    method: Method
    precision: float
    seed: int
    bar: tqdm
    num_draws: int | None = None
    """The draws so far, once the bar has gone over to counting cells."""

    @property
    def engine(self) -> Engine:
        return self.programs.engine

    @property
    def num_chains(self) -> int:
        idle = self.engine.accelerated and not self.programs.many
        return self.sampler.num_chains or (32 if idle else 8)

    @property
    def pilot_segments(self) -> int:
        """Segments of each chain in the first instalment of draws."""
        draws = max(self.sampler.num_samples or 0, PILOT_DRAWS / self.num_chains, 2 * SEGMENT)
        return math.ceil(draws / SEGMENT)

    @property
    def provenance(self) -> dict[str, Any]:
        """The fields ``seed`` and ``settings`` of a result."""
        method = self.method and {"name": type(self.method).__name__} | asdict(self.method)
        settings = {"precision": self.precision, "sampler": asdict(self.sampler), "method": method}
        return {"seed": self.seed, "settings": settings}

    def expect_targets(self, count: int) -> None:
        """Choose batch shapes for this many posteriors at once."""
        self.programs = Programs(self.engine, many=count > _FEW_TARGETS)

    def stream(self, *identity: int) -> np.random.Generator:
        """Random numbers that depend on the seed and on what is computed, and on nothing else."""
        return np.random.default_rng([self.seed, *identity])

    def plan(self, num_draws: int) -> None:
        """Tell the progress bar how many draws are still to come, as far as is known."""
        if self.num_draws is None:
            self.bar.total = self.bar.n + num_draws

    def report(self, num_draws: int) -> None:
        if self.num_draws is None:
            self.bar.total = max(self.bar.total or 0, self.bar.n + num_draws)
            self.bar.update(num_draws)
        else:
            self.num_draws += num_draws
            self.bar.set_postfix_str(f"{self.num_draws:,} draws", refresh=False)
            self.bar.update(0)

    def count_cells(self, done: int, total: int) -> None:
        """Have the bar show cells, of which some may be done already."""
        self.num_draws, bar = 0, self.bar
        bar.unit, bar.total, bar.unit_scale = " cells", total, total >= 10_000
        bar.n = bar.last_print_n = bar.initial = done

    def report_cells(self, count: int) -> None:
        if self.num_draws is not None:
            self.bar.update(count)


def read_seed(seed: Any) -> int | None:
    """Check a seed."""
    if isinstance(seed, float) and seed.is_integer():
        seed = int(seed)
    if seed is not None and (not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63):
        raise ValueError(f"seed={seed!r}: give a whole number from 0, or None for a fresh one.")
    return None if seed is None else int(seed)


def fresh_seed() -> int:
    return secrets.randbelow(2**31)


@contextmanager
def open_job(
    sampler: Any,
    seed: Any,
    progress: bool,
    method: Any = None,
    precision: Any = 0.02,
    devices: Sequence[Any] = (),
) -> Iterator[Job]:
    """Check the options of a public call, and open its engine."""
    if not isinstance(sampler, NUTS | None):
        raise TypeError(f"sampler={sampler!r}: give settings such as jaxbf.NUTS(num_chains=4).")
    if not isinstance(method, Method):
        raise TypeError(
            f"method={method!r}: give settings such as jaxbf.Bridge() or jaxbf.Thermodynamic()."
        )
    if not isinstance(precision, Real) or not 0 < float(precision) < math.inf:
        raise ValueError(
            f"precision={precision!r}: give the standard error to reach on the log scale, a "
            "positive number such as 0.02."
        )
    seed = read_seed(seed)
    seed = fresh_seed() if seed is None else seed
    sampler = sampler or NUTS()
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    bar = tqdm(
        desc="Sampling",
        unit=" draws",
        unit_scale=True,
        delay=_BAR_DELAY,
        leave=False,
        miniters=0,
        smoothing=0,
        disable=not (progress and watched),
        total=0,
    )
    with open_engine(sampler.chain_method, devices) as engine, bar:
        yield Job(Programs(engine), sampler, method, float(precision), seed, bar)
