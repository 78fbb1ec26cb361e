"""What one public call carries around: its engine, settings, seed and progress bar."""

import math
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from jaxbf._checks import MIN_ESS
from jaxbf._engine import BUNDLE, SEGMENT, Engine, Programs, open_engine
from jaxbf._engine.clock import Clock
from jaxbf._settings import NUTS, Bridge, Method, Thermodynamic

PILOT_DRAWS = 2048
_FEW_TARGETS = 32
_BAR_DELAY = 2.0


class Effort(NamedTuple):
    """The least and the most work that goes into a posterior, where the settings leave it open.

    Attributes
    ----------
    num_starts
        Optimiser runs in the search for modes. Small models get four times as many.
    max_draws, max_path_draws
        The budgets of the default method: for the bridge, and for tempering if chains stay apart.
    """

    num_chains: int = 8
    num_warmup: int = 150
    pilot_draws: int = PILOT_DRAWS
    num_starts: int = 24
    min_ess: int = MIN_ESS
    max_draws: int = Bridge().max_draws
    max_path_draws: int = Thermodynamic().max_draws


def effort_for_simulations(dim: int, precision: float) -> Effort:
    """Among many simulated data sets, easy ones must be quick and hard ones must end."""
    if precision < 0.04:
        return Effort()
    if dim > 32:
        return Effort(max_draws=40_000, max_path_draws=0)
    return Effort(4, 80, 512, 8, 100, max_draws=40_000, max_path_draws=400_000)


@dataclass
class Job:
    """One public call."""

    programs: Programs
    sampler: NUTS
    method: Method
    precision: float
    seed: int
    bar: tqdm
    effort: Effort = field(default_factory=Effort)
    num_draws: int | None = None
    """The draws so far, once the bar has gone over to counting cells."""

    @property
    def engine(self) -> Engine:
        return self.programs.engine

    @property
    def clock(self) -> Clock:
        return self.engine.clock

    @property
    def starts_from_prior(self) -> bool:
        """Whether the method is the thermodynamic path from the prior."""
        return isinstance(self.method, Thermodynamic) and self.method.path == "prior"

    @property
    def num_chains(self) -> int:
        idle = self.engine.accelerated and not self.programs.many
        return self.sampler.num_chains or (32 if idle else self.effort.num_chains)

    @property
    def pilot_segments(self) -> int:
        """Segments of each chain in the first instalment of draws."""
        draws = max(
            self.sampler.num_samples or 0, self.effort.pilot_draws / self.num_chains, 2 * SEGMENT
        )
        return math.ceil(draws / SEGMENT)

    @property
    def bundle_size(self) -> int:
        """Segments in one lane of the bridge: a fold of the first instalment."""
        return BUNDLE * self.effort.pilot_draws // PILOT_DRAWS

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
    max_seconds: Any = None,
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
    if max_seconds is not None and not (isinstance(max_seconds, Real) and float(max_seconds) > 0):
        raise ValueError(
            f"max_seconds={max_seconds!r}: give a positive number of seconds, or None for no limit."
        )
    limit = None if max_seconds is None else float(max_seconds)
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
    with (
        open_engine(sampler.chain_method, devices, limit) as engine,
        bar,
    ):
        yield Job(Programs(engine), sampler, method, float(precision), seed, bar)
