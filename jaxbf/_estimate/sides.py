"""Estimate several models over one table of inputs, to a joint precision.

A single Bayes factor is a table of one row.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from jaxbf._checks import (
    Problem,
    judge,
    observations,
    prepare_validation,
    require_same_data,
    validate,
)
from jaxbf._errors import ModelError, suggest
from jaxbf._estimate import bridging, tempering
from jaxbf._estimate.anchor import Anchor, grouped
from jaxbf._estimate.chains import Chains, prepare_sampling
from jaxbf._estimate.fit import Fit
from jaxbf._estimate.funnels import Funnel
from jaxbf._estimate.job import Job
from jaxbf._estimate.mixture import prepare_reweighting
from jaxbf._estimate.pool import DIAGNOSTICS, Pool
from jaxbf._estimate.settling import settle
from jaxbf._model import Model, Part, describe_pair, trace_models
from jaxbf._model.model import brief
from jaxbf._settings import Bridge, Thermodynamic
from jaxbf.results import MarginalLikelihood, Observations

Source: TypeAlias = Model | Fit | MarginalLikelihood


@dataclass(eq=False)
class Side:
    """One model's estimates, as arrays over the rows of the table."""

    source: Source
    name: str
    log_ml: np.ndarray
    variance: np.ndarray
    method: str = "exact"
    problems: dict[int, tuple[Problem, ...]] = field(default_factory=dict)
    diagnostics: dict[str, Any] = field(default_factory=dict)
    parts: list[Part] = field(default_factory=list)
    pools: list[Pool] = field(default_factory=list)

    def avoiding(self, funnel: Funnel) -> Source:
        """The source to try next. A fit's draws are dropped, since they missed the neck."""
        model = model_of(self.source)
        if model is None or all(part.cells.density is not funnel.density for part in self.parts):
            return self.source
        return model.non_centring(funnel.sites)

    def summary(self) -> dict[str, Any]:
        """The estimate and the diagnostics of a side that has one cell."""
        anchors = [anchor for pool in self.pools for anchor in pool.live]
        estimate = {"log_ml": float(self.log_ml[0]), "mcse": math.sqrt(self.variance[0])}
        return estimate | (anchors[0].diagnostics if anchors else self.diagnostics)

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


def estimate(
    job: Job,
    sources: Sequence[Source],
    columns: Mapping[str, np.ndarray] | None = None,
    share_draws: bool = True,
    names: Sequence[str] = (),
) -> list[Side]:
    """Check the question, then estimate each source at every row of ``columns``."""
    while True:
        sides = _trace(sources, columns or {})
        for side, name in zip(sides, names, strict=False):
            side.name = name
        _require_effect(sides, columns or {})
        try:
            return _estimate(job, sides, share_draws)
        except Funnel as funnel:
            sources = [side.avoiding(funnel) for side in sides]


def _estimate(job: Job, sides: list[Side], share_draws: bool) -> list[Side]:
    job.expect_targets(
        sum(1 if share_draws else p.cells.size for side in sides for p in side.parts)
    )
    for side in sides:
        for part in side.parts:
            prepare_validation(job.programs, part.cells)
            if part.cells.density.dim and not isinstance(side.source, Fit) and not _from_prior(job):
                prepare_sampling(job, part.cells.take([0]), start=False)
            log_joint = validate(job.programs, part)
            if part.cells.density.dim == 0:
                side.log_ml[part.rows], side.variance[part.rows] = log_joint[part.cell_of_row], 0
    for pair in itertools.combinations(sides, 2):
        _require_same_data(job, *pair)

    for index, side in enumerate(sides):
        side.pools = [
            _pool(job, index, side, p, share_draws) for p in side.parts if p.cells.density.dim
        ]
    _run(job, sides)
    for side in sides:
        _collect(job, side)
    return sides


def _trace(sources: Sequence[Source], columns: Mapping[str, np.ndarray]) -> list[Side]:
    num_rows = len(next(iter(columns.values()), [0]))
    models = [model for source in sources if (model := model_of(source)) is not None]
    known = list(dict.fromkeys(name for model in models for name in model.inputs))
    for key in columns:
        if key not in known:
            raise ModelError(
                f"The grid key {key!r} is not an input of any model. {suggest(key, known)}"
            )
    names = [model.name for model in models]
    if len(models) == 2:
        names = list(describe_pair(models[0], models[1], columns))
    # A fit's draws have no coordinates for the sites that its model fixes.
    nested = any(isinstance(source, Fit) and source.model.fixed for source in sources)
    traced = iter(
        zip(
            names,
            trace_models(models, columns, num_rows, "never" if nested else "if cheap"),
            strict=True,
        )
    )

    def side_of(source: Source) -> Side:
        if not isinstance(source, MarginalLikelihood):
            name, parts = next(traced)
            return Side(source, name, np.full(num_rows, np.nan), np.zeros(num_rows), parts=parts)
        log_ml, variance = np.full(num_rows, source.log_ml), np.full(num_rows, source.mcse**2)
        problems = tuple(Problem(text, text) for text in source.problems)
        flagged = dict.fromkeys(range(num_rows), problems) if problems else {}
        return Side(
            source, source.name, log_ml, variance, source.method, flagged, dict(source.diagnostics)
        )

    return [side_of(source) for source in sources]


def _require_effect(sides: Sequence[Side], columns: Mapping[str, np.ndarray]) -> None:
    for key in columns:
        if not any(_changes_density(side.parts, key) for side in sides):
            raise ModelError(
                f"The grid key {key!r} changes no model, so every cell would be the same. Check "
                "that the model uses this input, and that the site it feeds is not fixed."
            )


def _changes_density(parts: Sequence[Part], key: str) -> bool:
    """Whether an input reaches the density, or makes one that is not the same throughout."""
    if any(key in part.settings for part in parts):
        return True

    def others(part: Part) -> tuple:
        return tuple(brief(value) for name, value in part.static.items() if name != key)

    groups = grouped((part for part in parts if key in part.static), others)
    # A single value cannot be seen to change anything, and is taken on trust.
    return any(len(g) == 1 or not all(g[0].cells.same_as(p.cells) for p in g[1:]) for g in groups)


def _require_same_data(job: Job, first: Side, second: Side) -> None:
    """Compare the data in one row for each way in which the grid can change them."""
    variant = np.zeros((2, 2, len(first.log_ml)), int)
    for side, codes in zip((first, second), variant, strict=True):
        for index, part in enumerate(side.parts):
            reaching = part.cells.density.graph.inputs_reaching(["data"], {})
            varies = any(at + 1 in reaching for at in part.cells.varying)
            codes[0, part.rows], codes[1, part.rows] = index, part.cell_of_row * varies
    joint = np.ravel_multi_index(tuple(variant.reshape(4, -1)), variant.max(axis=-1).ravel() + 1)
    for row in np.unique(joint, return_index=True)[1].tolist():
        require_same_data(first.data(job, row), second.data(job, row), (first.name, second.name))


def _from_prior(job: Job) -> bool:
    return isinstance(job.method, Thermodynamic) and job.method.path == "prior"


def _pool(job: Job, index: int, side: Side, part: Part, share_draws: bool) -> Pool:
    def make_anchor(cell: int) -> Anchor:
        rng = job.stream(index, part.cells.digest(cell))
        chains = Chains(part.cells.take([cell]), rng, job.sampler.target_accept_prob)
        anchor = Anchor(
            chains, (job.method or Bridge()).max_draws, isinstance(job.method, Thermodynamic)
        )
        if isinstance(side.source, Fit) and not part.settings and not part.static:
            anchor.adopted = side.source.positions_for(job, part)
            anchor.vetted = side.source.is_vetted
            anchor.adopted_divergent = side.source.diagnostics["divergent"]
        return anchor

    if _from_prior(job) and not part.cells.density.has_prior:
        raise ModelError(
            f"{side.name} is a bare log density, so it has no prior to start from. Use "
            "Thermodynamic(path='reference'), or leave method out."
        )
    pool = Pool(job, part, make_anchor, share_draws)
    if not isinstance(side.source, Fit) and not _from_prior(job):
        prepare_sampling(job, part.cells.take([0]))
    return pool


def _run(job: Job, sides: Sequence[Side]) -> None:
    pools = [pool for side in sides for pool in side.pools]
    for pool in pools:
        if not isinstance(job.method, Thermodynamic):
            bridging.prepare_bridge(job, pool.part.cells.take([0]))
        if pool.anchors:
            prepare_reweighting(job, pool.part.cells)
    budget = job.precision**2
    # A finished estimate cannot be improved, and may not starve the others either.
    if len(sides) == 2:
        budget = max(budget - sum(s.variance[0] for s in sides if not s.parts), budget / 4)
    while pools:
        for pool in pools:
            pool.admit(
                _room(job, pool) // len([p for p in pools if p.waiting or p.solos] or [0]) + 1
            )
        settle(job, [anchor for pool in pools for anchor in pool.live])
        for pool in pools:
            pool.update()
        limits = _limits(sides, budget)
        if any([pool.refine(*limits[pool]) for pool in pools]):  # noqa: C419
            continue
        if not any([pool.survey(limits[pool][0]) for pool in pools]):  # noqa: C419
            break
    for pool, (allowed, _) in _limits(sides, budget).items():
        for cell in np.flatnonzero(pool.variance > allowed).tolist():
            pool.problems[cell] = pool.problems.get(cell) or judge(
                {"shortfall": pool.variance[cell] / allowed}
            )


def _room(job: Job, pool: Pool) -> int:
    """How many solos fit in memory at once."""
    dim = pool.part.cells.density.dim
    numbers = 3 * bridging.MAX_TRAINING_DRAWS * (dim + 8)
    return min(2**31 // numbers, 1023) if job.engine.accelerated else min(2**26 // numbers, 63)


def _limits(sides: Sequence[Side], budget: float) -> dict[Pool, tuple[float, float]]:
    """Share the variance out among the sides. What one leaves unused, the others may take."""
    if len(sides) > 2:
        # Any two of them may be compared.
        return {pool: (budget / 2, budget / 2) for side in sides for pool in side.pools}
    # Precision is cheap on a side with few sampled cells, so that side is asked for more of it.
    weights = np.array([math.sqrt(sum(p.effective_size for p in side.pools)) for side in sides])
    shares = budget * weights / max(weights.sum(), 1)
    used = np.minimum(
        shares, [max((pool.worst for pool in side.pools), default=0) for side in sides]
    )
    return {
        pool: (budget - used.sum() + own, share)
        for side, own, share in zip(sides, used, shares, strict=True)
        for pool in side.pools
    }


def _collect(job: Job, side: Side) -> None:
    if not side.pools:
        return
    num_rows = len(side.log_ml)
    side.diagnostics = {name: np.full(num_rows, np.nan) for name in DIAGNOSTICS}
    side.diagnostics["sampled"] = np.zeros(num_rows, bool)
    for pool in side.pools:
        rows, cells = pool.part.rows, pool.part.cell_of_row
        side.log_ml[rows], side.variance[rows] = pool.log_ml[cells], pool.variance[cells]
        for name, values in (pool.diagnostics | {"sampled": pool.sampled}).items():
            side.diagnostics[name][rows] = values[cells]
        flagged = np.isin(cells, [cell for cell, problems in pool.problems.items() if problems])
        side.problems |= {
            int(r): pool.problems[c] for r, c in zip(rows[flagged], cells[flagged], strict=True)
        }
    names = {
        False: f"bridge sampling ({'Warp-III' if bridging.settings_of(job).warp else 'normal'})",
        True: f"thermodynamic integration ({tempering.settings_of(job).path} path)",
    }
    used = {tempered for pool in side.pools for tempered in pool.tempered[pool.sampled].tolist()}
    side.method = " and ".join(names[tempered] for tempered in sorted(used))


def describe_method(sides: Sequence[Side]) -> str:
    """The methods that went into an estimate, in a few words."""
    methods = dict.fromkeys(side.method for side in sides if side.method != "exact")
    reweighted = any(not pool.sampled.all() for side in sides for pool in side.pools)
    return (" and ".join(methods) or "exact") + (" with reweighting" if reweighted else "")
