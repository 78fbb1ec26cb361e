"""Posterior draws that know their model."""

import contextlib
import itertools
import math
import os
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxbf import core
from jaxbf._checks import MAX_DIVERGENT, OUT_OF_TIME, judge, survives_tracing, validate, warn_of
from jaxbf._engine import SEGMENT, Block, OutOfTime, Programs, open_engine
from jaxbf._errors import ModelError
from jaxbf._estimate import adoption, independence, surveys
from jaxbf._estimate.anchors import GivenDraws
from jaxbf._estimate.proportions import describe_modes, draw_in_proportion, list_modes
from jaxbf._estimators import monitor, policy
from jaxbf._estimators.chains import Chains, advance, prepare_sampling, take_smaller_steps, warm_up
from jaxbf._estimators.funnels import Funnel, non_centre
from jaxbf._estimators.job import Job, open_job
from jaxbf._estimators.modes import doubts, starts
from jaxbf._model import Cells, Model, Part, trace_models
from jaxbf._model.density import JOINT
from jaxbf._model.regions.placing import is_auxiliary
from jaxbf._settings import NUTS
from jaxbf.results import Posterior

if TYPE_CHECKING:
    import pandas as pd

_DEFAULT_SAMPLES, _FEWEST_SAMPLES = 1000, 4
# No estimator uses it, so that draws added later are not these over again.
_STREAM = 2**32


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class Fit(Posterior):
    """Draws from a model's posterior. Every verb takes a fit in place of its model.

    Attributes
    ----------
    draws
        For each latent or deterministic site, a (chain, draw, ...) array.
    diverging : (chain, draw)
    positions : (chain, draw, dim)
        The same draws, flat and unconstrained, as `jaxbf.core` takes them.
    seed
        ``None`` for adopted draws.
    part
        Internal: the traced model that ``positions`` belong to.
    is_proven
        Internal: whether the draws are known to be this posterior's. Others only start chains.
    """

    model: Model
    positions: np.ndarray
    part: Part
    is_proven: bool = True

    @property
    def is_vetted(self) -> bool:
        """Internal: whether the draws follow a search that found one smooth mode."""
        is_ordinary = not {"modes", "sampler"} & self.diagnostics.keys()
        return self.seed is not None and is_ordinary and self.reliable

    @property
    def is_proposed(self) -> bool:
        """Internal: whether the group effects were proposed, as the estimators can do anew."""
        return self.diagnostics.get("sampler") == independence.SAMPLER

    @classmethod
    def from_draws(cls, model: Model, draws: Any) -> "Fit":
        """Adopt draws that were sampled elsewhere.

        Parameters
        ----------
        draws
            A NumPyro ``MCMC`` object that has run, ArviZ data with a posterior group, a loaded
            fit, or a dictionary with a (chain, draw, ...) array for each latent site.

        Raises
        ------
        ModelError
            If a site is missing or misshapen, or the draws are not from this model's posterior.
        """
        with open_job(sampler=None, seed=0, progress=False) as job:
            part = trace_for_sampling(job, model)
            positions, diverging, is_proven = adoption.adopt(job, part, draws)
            result = _assemble(job, model, part, _Draws(positions, diverging), None)
            result = replace(result, is_proven=is_proven)
        warn_of(result.problems)
        return result

    def draws_for(self, job: Job, part: Part) -> GivenDraws:
        """Internal: the draws, for a fresh trace of the model."""
        if part.cells.density.blocks != self.part.cells.density.blocks:
            raise ModelError(
                f"The sites of {self.model.name} have changed since it was fitted. Fit it again."
            )
        # What the model closes over may have changed in the meantime.
        if not part.cells.same_as(self.part.cells):
            points = self.positions[:, -1]
            now, then = (
                job.programs.log_joint(cell, points) for cell in (part.cells, self.part.cells)
            )
            if not np.allclose(now - then, now[0] - then[0], atol=1e-6):
                raise ModelError(
                    f"The data or priors of {self.model.name} have changed since it was fitted. "
                    "Fit it again."
                )
        divergent = self.diagnostics["divergent"]
        return GivenDraws(self.positions, divergent, self.is_proven, self.is_vetted)

    def summary(self) -> "pd.DataFrame":
        """A row for each scalar: moments, quantiles, rank-normalised R-hat, ESS, divergences."""
        if not self.statistics:
            self.statistics.update(self._summarise())
        return super().summary()

    def _summarise(self) -> dict[str, Any]:
        hidden = self.model.working_sites
        draws = {k: own for k, own in self.draws.items() if not (is_auxiliary(k) or k in hidden)}
        names = [
            f"{site}[{','.join(map(str, index))}]" if index else site
            for site, array in draws.items()
            for index in itertools.product(*self.labels.get(site, map(range, array.shape[2:])))
        ]
        columns = [array.reshape(*array.shape[:2], -1) for array in draws.values()]
        values = np.concatenate(columns, axis=-1, dtype=float).transpose(2, 0, 1).copy()
        with open_engine() as engine:
            rhat, bulk, tail = Programs(engine).summarise(self.part.cells, values)
        flat = values.reshape(len(values), -1)
        quantiles = np.quantile(flat, [0.025, 0.5, 0.975], axis=1)
        table = {"mean": flat.mean(axis=1), "sd": flat.std(axis=1, ddof=1)}
        table |= dict(zip(("2.5%", "50%", "97.5%"), quantiles, strict=True))
        varies = np.where(np.ptp(flat, axis=1) > 0, 1, np.nan)
        table |= {"r_hat": rhat * varies, "ess_bulk": bulk * varies, "ess_tail": tail * varies}
        return table | {"divergences": int(self.diverging.sum()), "index": names}

    def __getstate__(self) -> dict[str, Any]:
        # A traced graph cannot be pickled, so the model is traced again.
        return vars(self) | {"part": self.part.model}

    def __setstate__(self, state: dict[str, Any]) -> None:
        with jax.enable_x64(True):
            ((part,),) = trace_models([state["part"]], {}, 1)
        vars(self).update(state, part=part)

    def save(self, path: str | os.PathLike) -> None:
        """Write all but the model, as a `Posterior`."""
        self.summary()
        Posterior(**{f.name: getattr(self, f.name) for f in fields(Posterior)}).save(path)


def fit(
    model: Model,
    *,
    sampler: NUTS | None = None,
    max_seconds: float | None = None,
    seed: int | None = None,
    progress: bool = True,
) -> Fit:
    """Sample a model's posterior by NUTS, over many chains from dispersed starts.

    If it has several modes, the draws come from all of them, in proportion to their masses. On a
    CPU, a large mixed model is sampled by a much quicker Metropolis-Hastings method, where it can.

    Parameters
    ----------
    sampler
        By default 8 chains (32 on an accelerator) of 1,000 draws each. Giving any asks for NUTS.
    max_seconds
        Stop after about this long, and return the draws so far, flagged.
    seed
        By default a fresh one, which the result records.
    progress
        Whether long work shows a progress bar, in a terminal or a notebook.
    """
    with open_job(sampler=sampler, seed=seed, progress=progress, max_seconds=max_seconds) as job:
        part = trace_for_sampling(job, model)
        result = _fit_without_nuts(job, model, part) if sampler is None else None
        while result is None:
            try:
                result = _assemble(job, model, part, _sample(job, part), job.seed)
            except Funnel as funnel:
                part = trace_for_sampling(job, part.model.non_centring(funnel.sites))
    warn_of(result.problems)
    return result


class _Draws(NamedTuple):
    """(chain, draw, dim) positions and their divergences, with what else sampling has to say."""

    positions: np.ndarray
    diverging: np.ndarray
    diagnostics: dict[str, Any] | None = None
    problems: tuple[str, ...] = ()


def _fit_without_nuts(job: Job, model: Model, part: Part) -> Fit | None:
    """The fit of a large mixed model, unless its group effects cannot be proposed well."""
    density = part.cells.density
    is_large = density.graph.work(JOINT, [0])[0] >= policy.MIN_METROPOLIS_WORK
    is_large &= density.dim > policy.SMALL_DIM
    if not (
        is_large and policy.may_draw_effects(None, job.sampler, density, job.engine.vectorized)
    ):
        return None
    if (expanded := part.model.expanded(density.centred)) is not part.model:
        part = trace_for_sampling(job, expanded)
    # A stand-in that fails is given up at once, and is not sampled in other ways.
    job.stand_ins.add(part.cells.density)
    draws: list[np.ndarray] = []
    with contextlib.suppress(Funnel, OutOfTime), job.clock.enforced():
        if found := independence.fit_sampler(job, part.cells, _STREAM):
            job.plan(job.num_chains * _DEFAULT_SAMPLES)
            block = job.lone_block(part.cells, 0)
            chains = independence.run_chains(job, part.cells, *found[:2])
            for position in itertools.islice(chains, _DEFAULT_SAMPLES):
                draws.append(position)
                job.report(block, job.num_chains)
    job.stand_ins.clear()
    if len(draws) < _FEWEST_SAMPLES:
        return None
    assert found is not None
    positions, problems = (
        np.stack(draws, axis=1),
        (OUT_OF_TIME[0].text,) * (len(draws) < _DEFAULT_SAMPLES),
    )
    notes = {"sampler": independence.SAMPLER} | list_modes(job, part.cells, found[2], 0)
    sampled = _Draws(positions, np.zeros(positions.shape[:2], bool), notes, problems)
    result = _assemble(job, model, part, sampled, job.seed)
    return result if result.reliable or job.clock.is_late else None


def _sample(job: Job, part: Part) -> _Draws:
    num_samples = job.sampler.num_samples or _DEFAULT_SAMPLES
    job.plan(job.num_chains * (job.effort.num_warmup + num_samples))
    block = job.lone_block(part.cells, _STREAM)
    starts.prepare_search(job, block)
    doubts.prepare_doubts(job, block)
    prepare_sampling(job, block)
    chains, is_found = starts.search(job, block)
    if not is_found.all():
        raise ModelError(f"{part.model.name}: {judge({'starts': 0})[0].text}")
    modes = {}
    with contextlib.suppress(OutOfTime), job.clock.enforced():
        if findings := surveys.survey_for_fit(job, block, chains.climbs):
            survey = findings.survey
            if survey.num_heavy > 1 or (survey.landscape.density.is_rough and findings.has_mixture):
                positions, notes, problems = draw_in_proportion(
                    job, part.cells, findings, num_samples
                )
                return _Draws(positions, np.zeros(positions.shape[:2], bool), notes, problems)
            chains = block.put_each([findings.chains(job, 0)])
            modes = describe_modes(job, part.cells, survey.modes.position, findings.log_share)
    for _ in range(policy.MAX_REPAIRS + 1):
        pieces: list[tuple[np.ndarray, np.ndarray]] = []
        try:
            with job.clock.enforced():
                chains, _ = warm_up(job, block, chains)
                chains = _draw_into(pieces, job, block, chains, num_samples)
        except OutOfTime:
            if not pieces:
                _draw_into(pieces, job, block, chains, _FEWEST_SAMPLES)
            return _Draws(*_join_draws(pieces), modes, (OUT_OF_TIME[0].text,))
        positions, diverging = _join_draws(pieces)
        if diverging.mean() <= MAX_DIVERGENT or job.clock.is_late:
            break
        non_centre(part.cells.density)
        chains = take_smaller_steps(block, chains)
    return _Draws(positions, diverging, modes)


def _draw_into(pieces: list, job: Job, block: Block, chains: Chains, num_draws: int) -> Chains:
    """Advance one cell's chains, and append each segment's positions and divergences to a list."""
    for done in range(0, num_draws, SEGMENT):
        count = min(SEGMENT, num_draws - done)
        chains, draws = advance(job, block, chains, num_draws=count)
        pieces.append([x[0, :, :count] for x in block.fetch((draws.position, draws.diverging))])
    return chains


def _join_draws(pieces: list) -> tuple[np.ndarray, np.ndarray]:
    """The (chain, draw, dim) positions and (chain, draw) divergences of `_draw_into`."""
    positions, diverging = (np.concatenate(x, axis=1) for x in zip(*pieces, strict=True))
    return positions, diverging


def _measure_clamping(job: Job, cell: Cells, draws: np.ndarray) -> dict[str, Any]:
    """The diagnostic ``clamped``, from a few of (..., dim) posterior draws."""
    flat, block = draws.reshape(-1, cell.density.dim), job.lone_block(cell, 0)
    few = block.put_arrays(monitor.thinned(flat))
    return monitor.name_sites(cell.density, monitor.clamping(job, block, few))


def trace_for_sampling(job: Job, model: Any) -> Part:
    """Trace and check a model that must have a continuous parameter."""
    if not isinstance(model, Model):
        raise TypeError(
            f"Expected a Model, but got {type(model).__name__}. Use jaxbf.Model(fn, ...)."
        )
    ((part,),) = trace_models([model], {}, 1)
    if part.cells.density.dim == 0:
        raise ModelError(
            f"{model.name} has no free parameter that is continuous, so there is nothing to "
            "sample. marginal_likelihood gives its likelihood exactly."
        )
    validate(job.programs, part)
    if survives_tracing(job.programs, part):
        return part
    return trace_for_sampling(job, model.untraced())


def _assemble(
    job: Job,
    model: Model,
    part: Part,
    sampled: _Draws,
    seed: int | None,
) -> Fit:
    positions, diverging, notes, problems = sampled
    density, shape = part.cells.density, positions.shape[:2]
    values = job.programs.evaluate(part.cells, positions.reshape(-1, density.dim), "values")
    order = [block.name for block in density.blocks]
    draws = {
        name: jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), values[name])
        for name in dict.fromkeys([*order, *values])
    }
    scores = core.bounded_scores(positions, positions.mean(axis=(0, 1)), positions.std(axis=(0, 1)))
    length = max(shape[1] // 64, 1)
    stretches = scores[:, shape[1] % length :].reshape(shape[0], -1, length, density.dim)
    moments = (np.mean(stretches**power, axis=2).transpose(2, 0, 1) for power in (1, 2))
    diagnostics: dict[str, Any] = {
        "num_draws": math.prod(shape),
        "divergent": float(diverging.mean()),
    }
    with np.errstate(invalid="ignore", divide="ignore"):
        found = monitor.convergence(*moments)
    found |= monitor.rounding(density.beyond_range(positions), math.prod(shape))
    diagnostics |= monitor.name_sites(density, found) | _measure_clamping(
        job, part.cells, positions
    )
    diagnostics |= notes or {}
    problems += tuple(problem.text for problem in judge(diagnostics))
    for array in (positions, diverging, *jax.tree.leaves(draws)):
        array.flags.writeable = False
    return Fit(
        name=model.name,
        model=model,
        draws=draws,
        diverging=diverging,
        positions=positions,
        seed=seed,
        settings={} if seed is None else {"sampler": job.provenance["settings"]["sampler"]},
        diagnostics=diagnostics,
        problems=problems,
        priors={model.name: model.describe_priors()},
        descriptions={model.name: model.description} if model.description else {},
        labels={name: own for name, own in model.label_axes().items() if name in draws},
        sections=model.sort_sites(name for name in draws if name not in model.fixed),
        statistics={},
        part=part,
    )
