"""What is known of one model's cells. Results are made from tables, and checkpoints save them."""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxbf._checks import Problem, judge
from jaxbf._estimators.contract import (
    BRIDGED,
    GIVEN,
    LINEARISED,
    REFERENCED,
    REWEIGHTED,
    TEMPERED,
    WEIGHTED,
)
from jaxbf.results._files import storable
from jaxbf.results._sentence import NOT_ESTIMATED

DIAGNOSTICS = (
    "num_draws",
    "rhat",
    "ess",
    "divergent",
    "overlap",
    "jackknife",
    "weight_ess",
    "pareto_k",
)
COLUMNS = ("log_ml", "variance", "route", *DIAGNOSTICS, "log_ratio", "ratio_variance")
"""The last two are of the ratio to the other model, where that was estimated with this cell."""
_FIXED_METHODS = (
    "importance sampling",
    "thermodynamic integration (reference path)",
    "importance sampling from a linear mixed model",
)
_CONSTANTS = {"log_ml", "trapezoid", "stepping_stone"}

Problems = tuple[Problem, ...]
Term = TypeVar("Term")


@storable
class Entry(NamedTuple):
    """News of some cells.

    Attributes
    ----------
    passes
        How many passes have looked at each. One that is not ``done`` is left to the next.
    values : (column, cell)
    non_centred
        The sites that were found to need non-centring.
    """

    cells: np.ndarray
    passes: np.ndarray
    done: np.ndarray
    values: np.ndarray
    problems: dict[int, Problems]
    non_centred: tuple[str, ...] = ()


def entry_of(
    cells: np.ndarray,
    columns: Mapping[str, Any],
    problems: Mapping[int, Problems],
    done: Any = True,
    passes: int = 1,
) -> Entry:
    """An entry from some of the `COLUMNS`, and from problems by position among the cells."""
    values = np.stack([np.broadcast_to(columns.get(name, np.nan), len(cells)) for name in COLUMNS])
    named = {int(cells[at]): own for at, own in problems.items() if own}
    return Entry(cells, np.full(len(cells), passes), np.full(len(cells), done), values, named)


@dataclass(eq=False)
class Table:
    """The estimates of a model's distinct cells, and the cell behind each row of the grid.

    Attributes
    ----------
    methods
        The names of the routes `GIVEN`, `REWEIGHTED`, `BRIDGED` and `TEMPERED`, which depend on
        settings. Those of the others do not.
    is_improper
        Whether ``log_ml`` has an arbitrary constant.
    mass
        The integral of the prior, where factors are part of that.
    cases
        Where a region is integrated piece by piece, the pieces besides this one.
    doubts
        Problems that all cells have.
    priors
        Each parameter's, as text.
    description
        The model's `Model.description`.
    details
        All the diagnostics of a lone cell.
    """

    name: str
    cell_of_row: np.ndarray
    methods: tuple[str, ...]
    factors: tuple[str, ...] = ()
    is_improper: bool = False
    mass: "Table | None" = None
    cases: "Sequence[Table]" = ()
    doubts: Problems = ()
    priors: dict[str, str] = field(default_factory=dict)
    description: dict[str, str] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.size = int(self.cell_of_row.max()) + 1
        self.passes, self.done = np.zeros(self.size, np.int8), np.zeros(self.size, bool)
        self.values = np.full((len(COLUMNS), self.size), np.nan)
        self.problems: dict[int, Problems] = {}
        self.non_centred: frozenset[str] = frozenset()
        self.unfinished = judge({"unfinished": 1})

    def enter(self, entry: Entry, overwrite: bool = False) -> int:
        """Take in what is new, in any order and however often. Returns the cells that it ends."""
        count = int(np.sum(entry.done & ~self.done[entry.cells]))
        if overwrite:
            self.done[entry.cells[entry.done]] = False
            for cell in np.intersect1d(list(self.problems), entry.cells[entry.done]).tolist():
                del self.problems[cell]
        is_new = ~self.done[entry.cells] & (entry.done | (entry.passes > self.passes[entry.cells]))
        ended = entry.cells[is_new & entry.done]
        self.passes[entry.cells[is_new]] = entry.passes[is_new]
        self.problems |= {c: own for c, own in entry.problems.items() if not self.done[c]}
        self.done[ended] = True
        # A checkpoint of format 1 lacks the last columns.
        self.values[: len(entry.values), ended] = entry.values[:, is_new & entry.done]
        self.non_centred |= set(entry.non_centred)
        return count

    def excerpt(self, cells: np.ndarray) -> Entry:
        """All that is known of these cells."""
        flagged = cells[np.isin(cells, list(self.problems))].tolist()
        return Entry(
            cells,
            self.passes[cells],
            self.done[cells],
            self.values[:, cells],
            {cell: self.problems[cell] for cell in flagged},
            tuple(sorted(self.non_centred)),
        )

    @property
    def worst(self) -> float:
        """The largest variance among the finished cells that have no problem."""
        variance = self.values[COLUMNS.index("variance")]
        return float(np.fmax.reduce(np.delete(variance, list(self.problems)), initial=0))

    @property
    def num_draws(self) -> int:
        """Behind all its cells, or behind a finished estimate."""
        own = np.nansum(self.values[COLUMNS.index("num_draws")])
        return int(own or self.details.get("num_draws", 0))

    def column(self, name: str) -> np.ndarray:
        """One of the `COLUMNS`, over the rows."""
        return self.values[COLUMNS.index(name), self.cell_of_row]

    @property
    def log_ml(self) -> np.ndarray:
        """Over the rows, with the prior renormalised."""
        return self._total() - (self.mass.log_ml if self.mass else 0)

    @property
    def variance(self) -> np.ndarray:
        own = self.column("variance")
        if self.cases:
            shares = np.exp([x.column("log_ml") for x in (self, *self.cases)] - self._total())
            own = np.sum(np.square(shares) * [own, *(x.variance for x in self.cases)], axis=0)
        return own + (self.mass.variance if self.mass else 0)

    @np.errstate(invalid="ignore")
    def _total(self) -> np.ndarray:
        return functools.reduce(np.logaddexp, (x.log_ml for x in self.cases), self.column("log_ml"))

    def verdicts(self) -> tuple[np.ndarray, list[Problems]]:
        """The distinct sets of problems, and for each row the index of its own."""
        kinds: dict[Problems, int] = {(): 0, self.unfinished: 1}
        codes = (~self.done).astype(int)
        for cell, problems in self.problems.items():
            codes[cell] = kinds.setdefault(problems, len(kinds))
        own = codes[self.cell_of_row], [self.doubts + kind for kind in kinds]
        if self.mass is None:
            return own
        codes, others = self.mass.verdicts()
        marked = [
            tuple(Problem(f"prior {code}", f"In its prior: {text}") for code, text in problems)
            for problems in others
        ]
        return join_verdicts([own, (codes, marked), *(case.verdicts() for case in self.cases)])

    def problems_at(self, row: int = 0) -> Problems:
        codes, kinds = self.verdicts()
        return kinds[codes[row]]

    def diagnostics(self) -> dict[str, Any]:
        """Arrays over the rows, or what came with a finished estimate."""
        found: dict[str, Any] = {"mcse": np.sqrt(self.variance)}
        if np.all(self.column("route") == GIVEN):
            return self.details | found
        found |= {name: self.column(name) for name in DIAGNOSTICS}
        return found | {"sampled": self.column("route") >= BRIDGED}

    def summary(self) -> dict[str, Any]:
        """The estimate and the diagnostics of a table that has one row."""
        found = self.details | {
            "log_ml": float(self.log_ml[0]),
            "mcse": math.sqrt(self.variance[0]),
        }
        if self.cases:
            # They would be those of the first piece alone.
            found.pop("modes", None)
        if self.mass is not None:
            found["log_prior_mass"] = float(self.mass.log_ml[0])
        if self.is_improper:
            found |= dict.fromkeys(found.keys() & _CONSTANTS, math.nan)
        return found


def divide(top: Table, bottom: Table) -> tuple[np.ndarray, np.ndarray]:
    """Over the rows, the log Bayes factor and its variance."""
    log_bf, variance = top.log_ml - bottom.log_ml, top.variance + bottom.variance
    for sign, table in ((-1, bottom), (1, top)):
        is_paired = np.isfinite(table.column("ratio_variance"))
        log_bf = np.where(is_paired, sign * table.column("log_ratio"), log_bf)
        variance = np.where(is_paired, table.column("ratio_variance"), variance)
    return log_bf, variance


def terms_of(models: Sequence[Term]) -> list[Term]:
    """Sides or tables, then their priors' masses, then their cases. Checkpoints number them so."""
    wholes: Any = models
    return [*models, *(x.mass for x in wholes if x.mass), *(c for x in wholes for c in x.cases)]


def join_verdicts(
    verdicts: Iterable[tuple[np.ndarray, list[Problems]]],
) -> tuple[np.ndarray, list[Problems]]:
    """Several `Table.verdicts` over the same rows, as one."""
    codes: Any = 0
    kinds: list[Problems] = [()]
    for own, theirs in verdicts:
        present, codes = np.unique(codes * len(theirs) + own, return_inverse=True)
        kinds = [kinds[code // len(theirs)] + theirs[code % len(theirs)] for code in present]
    return codes, kinds


def describe(tables: Sequence[Table]) -> dict[str, Any]:
    """The fields of a result that say what was estimated, and how."""
    routes = [
        ((*table.methods, *_FIXED_METHODS)[route], route)
        for table in terms_of(tables)
        for route in (GIVEN, WEIGHTED, LINEARISED, BRIDGED, REFERENCED, TEMPERED, REWEIGHTED)
        if route in table.values[COLUMNS.index("route")]
    ]
    names = dict.fromkeys(name for name, route in routes if name != "exact" and route != REWEIGHTED)
    reweighted = any(route == REWEIGHTED for _, route in routes)
    is_exact = all(np.all(table.column("route") == GIVEN) for table in terms_of(tables))
    method = " and ".join(names) or ("exact" if is_exact else NOT_ESTIMATED)
    return {
        "method": method + " with reweighting" * reweighted,
        "priors": {table.name: table.priors for table in tables},
        "descriptions": {table.name: table.description for table in tables if table.description},
        "num_draws": sum(table.num_draws for table in terms_of(tables)),
        "factors": tuple(dict.fromkeys(name for table in tables for name in table.factors)),
    }
