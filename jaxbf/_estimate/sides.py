"""One model's estimates over a table of inputs. A single Bayes factor has a table of one row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from jaxbf._checks import (
    Problem,
    clamped_cells,
    judge,
    observations,
    validate,
)
from jaxbf._estimate.fit import Fit
from jaxbf._estimate.funnels import Funnel
from jaxbf._estimate.job import Job
from jaxbf._estimate.pool import Pool
from jaxbf._model import Model, Part
from jaxbf.results import MarginalLikelihood, Observations

Source: TypeAlias = Model | Fit | MarginalLikelihood

_CONSTANTS = {"log_ml", "trapezoid", "stepping_stone"}


@dataclass(eq=False)
class Side:
    """One model's estimates, as arrays over the rows of the table.

    ``mass`` is the integral of its prior, where factors are part of that.
    """

    source: Source
    name: str
    log_ml: np.ndarray
    variance: np.ndarray
    method: str = "exact"
    problems: dict[int, tuple[Problem, ...]] = field(default_factory=dict)
    diagnostics: dict[str, Any] = field(default_factory=dict)
    parts: list[Part] = field(default_factory=list)
    pools: list[Pool] = field(default_factory=list)
    mass: "Side | None" = None

    @property
    def model(self) -> Model:
        """The model of a side that is not a finished estimate."""
        model = model_of(self.source)
        assert model is not None
        return model

    @property
    def factors(self) -> list[str]:
        """The factors that count as likelihood."""
        if isinstance(self.source, MarginalLikelihood):
            return list(self.source.factors)
        return [name for part in self.parts for name in part.cells.density.factors]

    @property
    def improper(self) -> frozenset[str]:
        """The sites whose improper prior makes ``log_ml`` meaningless on its own."""
        return self.model.improper if self.parts else frozenset()

    def validate(self, job: Job, part: Part) -> None:
        """Check a part's inputs. Without parameters, that also gives its estimates."""
        log_joint = validate(job.programs, part)
        if part.cells.density.dim:
            return
        self.log_ml[part.rows], self.variance[part.rows] = log_joint[part.cell_of_row], 0
        for site, flags in clamped_cells(job.programs, part.cells).items():
            problems = judge({"clamped": 1, "clamped_site": site})
            self.problems |= dict.fromkeys(part.rows[flags[part.cell_of_row]].tolist(), problems)

    def avoid(self, funnel: Funnel) -> None:
        """Non-centre a funnel's sites. A fit's draws are dropped, since they missed the neck."""
        for at, part in enumerate(self.parts):
            if part.cells.density is funnel.density:
                model = part.model.non_centring(funnel.sites)
                (self.parts[at],) = part.for_model(model, part.switchable)
                self.source = self.model

    def divide_by_mass(self) -> None:
        """Renormalise the prior, once both estimates are there."""
        if self.mass is not None:
            self.log_ml -= self.mass.log_ml
            self.variance += self.mass.variance
            for row, problems in self.mass.problems.items():
                own = (Problem(f"prior {code}", f"In its prior: {text}") for code, text in problems)
                self.problems[row] = (*self.problems.get(row, ()), *own)

    def summary(self) -> dict[str, Any]:
        """The estimate and the diagnostics of a side that has one cell."""
        anchors = [anchor for pool in self.pools for anchor in pool.live]
        found = {"log_ml": float(self.log_ml[0]), "mcse": math.sqrt(self.variance[0])}
        found |= anchors[0].diagnostics if anchors else self.diagnostics
        if self.mass is not None:
            found["log_prior_mass"] = float(self.mass.log_ml[0])
        if self.improper:
            found |= dict.fromkeys(found.keys() & _CONSTANTS, math.nan)
        return found

    def data(self, job: Job, row: int = 0) -> Observations:
        """The data that the model observes in a row."""
        if isinstance(self.source, MarginalLikelihood):
            return self.source.observations
        part = next(part for part in self.parts if row in part.rows)
        return observations(job.programs, part, part.cell_of_row[part.rows == row][0])


def model_of(source: Any) -> Model | None:
    """The model behind an argument of a verb, or ``None`` for a finished estimate."""
    if not isinstance(source, Model | Fit | MarginalLikelihood):
        hint = " Wrap it with its inputs: jaxbf.Model(fn, ...)." if callable(source) else ""
        raise TypeError(
            "Expected a Model, a Fit or a marginal likelihood, but got "
            f"{type(source).__name__}.{hint}"
        )
    if isinstance(source, Fit):
        return source.part.model
    return source if isinstance(source, Model) else None


def describe_method(sides: Sequence[Side]) -> str:
    """The methods that went into an estimate, in a few words."""
    methods = dict.fromkeys(side.method for side in sides if side.method != "exact")
    reweighted = any(not pool.sampled.all() for side in sides for pool in side.pools)
    return (" and ".join(methods) or "exact") + (" with reweighting" if reweighted else "")


def factors_of(sides: Sequence[Side]) -> tuple[str, ...]:
    """The factors that any of the sides counted as likelihood."""
    return tuple(dict.fromkeys(name for side in sides for name in side.factors))
