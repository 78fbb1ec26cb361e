"""What one public call carries around: its engine, settings, seed and progress bar."""

import math
import secrets
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np
from tqdm import tqdm

from jaxbf._engine import SEGMENT, Block, Engine, Programs, open_engine
from jaxbf._engine.clock import Clock
from jaxbf._estimators import policy
from jaxbf._model import Cells, Density
from jaxbf._model.cells import scramble
from jaxbf._model.density import JOINT
from jaxbf._settings import NUTS, Method, Thermodynamic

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
    effort: policy.Effort = field(default_factory=policy.Effort)
    num_draws: int | None = None
    """The draws so far, once the bar has gone over to counting cells."""
    max_width: int = 2**31
    """The cells in a block, once one has run out of memory."""
    shares_noise: bool = False
    """Whether the cells now being sampled are to use the same random numbers, where they can."""
    is_pooling: bool = False
    """Whether any of them are anchors, whose draws other cells reweight."""
    drafts: dict[Density, list] = field(default_factory=dict)
    """For such cells, the proposals from which a further one may start."""
    structures: dict[Density, Any] = field(default_factory=dict)
    """The group effects of each density in which they have been looked for."""
    probed: set[tuple[Density, int]] = field(default_factory=set)
    """The cells in which they have been looked for, by their digests."""
    searched: set[Density] = field(default_factory=set)
    """The densities whose chains were moved to modes that another form's search might miss."""
    stand_ins: set[Density] = field(default_factory=set)
    """The densities that are sampled in place of a model's own, for as long as that goes well."""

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
    def has_many_cells(self) -> bool:
        return self.programs.num_cells > policy.FEW_CELLS

    @property
    def num_chains(self) -> int:
        is_idle = self.engine.accelerated and not self.has_many_cells
        return self.sampler.num_chains or (
            policy.IDLE_CHAINS if is_idle else self.effort.num_chains
        )

    @property
    def pilot_segments(self) -> int:
        """Segments of each chain in the pilot run."""
        return max(math.ceil(self.effort.pilot_draws / self.num_chains / SEGMENT), 2)

    @property
    def first_draws(self) -> int:
        """The draws of a cell's chains before they are first judged."""
        return self.num_chains * max(self.sampler.num_samples or 0, self.pilot_segments * SEGMENT)

    @property
    def provenance(self) -> dict[str, Any]:
        """The fields ``seed`` and ``settings`` of a result."""
        method = self.method and {"name": type(self.method).__name__} | asdict(self.method)
        settings = {"precision": self.precision, "sampler": asdict(self.sampler), "method": method}
        return {"seed": self.seed, "settings": settings}

    def expect_cells(self, count: int) -> None:
        """Choose the shapes of blocks for this many posteriors of one density."""
        self.programs = Programs(self.engine, count)

    def capacity(self, density: Density) -> int:
        """The cells to sample at once: all that fit, and on threads only a few seconds' worth."""
        if self.engine.vectorized:
            # Each rung of a path takes about as much memory as a chain.
            rungs = policy.FIRST_PRIOR_RUNGS if isinstance(self.method, Thermodynamic) else 1
            num_draws = self.num_chains * self.pilot_segments * SEGMENT
            return self.programs.capacity(density, rungs * self.num_chains, num_draws)
        brief = 2**17 * self.engine.num_threads // (density.graph.work(JOINT, [0])[0] + 4096)
        brief *= policy.PILOT_DRAWS // self.effort.pilot_draws
        return min(max(brief, 4), 2**26 // (9 * policy.PILOT_DRAWS * (density.dim + 8)) + 1)

    def stream(self, *identity: int) -> np.random.Generator:
        """Random numbers that depend on the seed and on what is computed, and on nothing else."""
        return np.random.default_rng([self.seed, *identity])

    def streams(self, cells: Cells, purpose: int) -> np.ndarray:
        """`stream` for each of some cells, in the form of `Block.streams`."""
        return scramble(cells.digests() + self.stream(purpose).integers(2**64, dtype=np.uint64))

    def most_in_block(self, density: Density) -> int:
        """The cells of a full block, which has room for a null beside a step of a sweep."""
        return min(self.capacity(density) + 1, self.max_width) if self.engine.vectorized else 2**31

    def width(self, density: Density, size: int) -> int:
        """The rows of a block of so many cells."""
        return self.programs.width(size, self.most_in_block(density))

    def open_block(self, cells: Cells, streams: np.ndarray) -> Block:
        return self.programs.open_block(cells, streams, self.width(cells.density, cells.size))

    def lone_block(self, cell: Cells, purpose: int) -> Block:
        """A block for a cell that no other will join."""
        return self.programs.open_block(cell, self.streams(cell, purpose), len(self.engine.devices))

    def plan(self, num_draws: int) -> None:
        """Tell the progress bar how many draws are still to come, as far as is known."""
        if self.num_draws is None:
            self.bar.total = self.bar.n + num_draws

    def report(self, block: Block | None = None, num_draws: int = 0) -> None:
        """Count so many draws for each active cell, or only let the bar move on."""
        num_draws *= 0 if block is None or block.is_rehearsal else int(block.active.sum())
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
