"""Survey the cells that may have several modes, and send each to an estimator that suits it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxbf import core
from jaxbf._engine import Block
from jaxbf._estimate.anchors import Anchors, Batch
from jaxbf._estimate.splitting import Split
from jaxbf._estimators import mixture, policy
from jaxbf._estimators.chains import Chains, place_chains
from jaxbf._estimators.funnels import non_centre
from jaxbf._estimators.job import Job
from jaxbf._estimators.modes import starts
from jaxbf._estimators.modes.doubts import Doubt, find_doubts
from jaxbf._estimators.modes.landscape import Landscape, Modes
from jaxbf._estimators.modes.population import Population, fit_population
from jaxbf._estimators.modes.survey import Survey
from jaxbf._model import Cells
from jaxbf._model.cells import scramble

# Trouble comes back as NaN, as it does from a compiled program.
_quiet = np.errstate(all="ignore")


@dataclass
class Findings:
    """A cell's survey, the mixture that was fitted to it, and a floor for its estimate."""

    survey: Survey
    population: Population | None = None
    floor: float = -np.inf

    @property
    def log_share(self) -> np.ndarray:
        """Of each of the survey's modes, as well as it is known."""
        return self.population.log_share if self.population else self.survey.modes.log_share

    @property
    def has_mixture(self) -> bool:
        return bool(self.population and self.population.mixture)

    @_quiet
    def fit(self) -> None:
        """Fit the mixture, where weights can be trusted."""
        survey, density = self.survey, self.survey.landscape.density
        if survey.landscape.is_small and not density.centred:
            self.population = fit_population(survey)
            self.floor = self.population.floor if self.population else self.floor

    def chains(self, job: Job, mode: int | None = None) -> Chains:
        """On the host: chains in one mode, or else spread over the mass."""
        modes, order = self.survey.modes, np.arange(job.num_chains)
        points = modes.position[order % self.survey.num_heavy if mode is None else 0 * order + mode]
        if mode is None and self.population and np.isfinite(self.floor):
            points = self.survey.rng.choice(self.population.draws, job.num_chains)
        found = self.survey.landscape.climb(starts.exactly(points), 1)
        chains = place_chains(found, target_accept_prob=job.sampler.target_accept_prob)
        return chains._replace(metric=chains.metric._replace(scale=modes.width[mode or 0]))


@_quiet
def survey_block(
    job: Job, block: Block, climbs: Any, doubts: np.ndarray, seeds: np.ndarray | None = None
) -> dict[int, Survey]:
    """Surveys of the cells in doubt, and of neighbours that share their modes, by place.

    Each cell also climbs from the modes of the cells on either side, and from any (n, dim) seeds.
    """
    surveys: dict[int, Survey] = {}
    if not doubts.any() and seeds is None:
        return surveys
    climbs, places = block.fetch(climbs), np.flatnonzero(block.active).tolist()
    for order, first in ((places, seeds), (places[::-1], None)):
        carried = first
        for at in order:
            if at not in surveys and (doubts[at] or carried is not None):
                landscape = Landscape(job, block.cells.take([at]))
                rng = np.random.default_rng(block.streams[at])
                surveys[at] = Survey(landscape, jax.tree.map(lambda x, at=at: x[at], climbs), rng)
            if at in surveys:
                if carried is not None:
                    surveys[at].visit(carried)
                if doubts[at] == Doubt.MASS or len(surveys[at].modes.height) > 1:
                    surveys[at].search()
                leading = surveys[at].modes.position[: policy.SHARED_MODES]
                carried = first
                if len(leading) > 1:
                    carried = leading if first is None else np.vstack([leading, first])
    return {
        at: survey
        for at, survey in surveys.items()
        if len(survey.modes.height) > (0 if doubts[at] else 1)
    }


def is_ordinary(survey: Survey) -> bool:
    """Whether it found one mode and nothing else, so that any estimator will do."""
    density = survey.landscape.density
    is_rough = density.is_rough and survey.landscape.is_small and not density.centred
    return len(survey.modes.height) == 1 and not (
        is_rough or survey.has_noise or survey.is_unsettled
    )


def look_further(job: Job, anchors: Anchors, batch: Batch, given: np.ndarray | None) -> None:
    """After the first climbs, take the cells that need it out of a batch.

    A fit's (chain, draw, dim) draws count as further starts.
    """
    block, density = batch.block, batch.block.cells.density
    if batch.rows[0] in anchors.findings:
        return _dispatch(job, anchors, batch, {0: anchors.findings[batch.rows[0]]})
    if given is not None:
        last = starts.last_draws(job, given)
        surveys = survey_block(job, block, batch.chains.climbs, block.active * Doubt.MASS, last)
        surveys = {at: survey for at, survey in surveys.items() if not is_ordinary(survey)}
        return _dispatch(job, anchors, batch, _fitted(surveys))
    doubts = find_doubts(job, block, batch.chains.climbs)
    if batch.estimator == "hierarchy":
        # Such ends mostly lie along one ridge, which is gone when the effects are integrated out.
        climbs = batch.chains.climbs._replace(is_doubtful=block.put(doubts > Doubt.NONE))
        batch.chains, doubts = batch.chains._replace(climbs=climbs), doubts * (doubts != Doubt.ENDS)
        if density.dim <= policy.SMALL_DIM:
            # It is here since a survey may fail it, and goes back to one if this estimator does.
            return None
    earlier = [
        own.survey.modes.position[: policy.SHARED_MODES]
        for own in anchors.findings.values()
        if own.survey.landscape.density is density and len(own.survey.modes.height) > 1
    ]
    seeds = np.vstack(earlier[-policy.SHARED_MODES :]) if earlier else None
    surveys = survey_block(job, block, batch.chains.climbs, doubts, seeds)
    # One mode can still have a far shoulder, which a mixture covers better than chains do.
    if not policy.can_weigh(job.method, density.dim) or density.centred:
        surveys = {at: survey for at, survey in surveys.items() if not is_ordinary(survey)}
    return _dispatch(job, anchors, batch, _fitted(surveys))


def look_again(job: Job, anchors: Anchors, batch: Batch, mask: np.ndarray, must_move: bool) -> None:
    """Survey cells whose estimator has failed, and move all, or those that this helps."""
    if not mask.any():
        return
    block = batch.block.only(mask)
    non_centre(block.cells.density)
    climbs, positions = (
        starts.search(job, block)[0].climbs,
        block.fetch(batch.state.chains.state[0]),
    )
    surveys: dict[int, Survey] = {}
    for at in np.flatnonzero(mask):
        lone = block.only(np.arange(len(mask)) == at)
        surveys |= survey_block(job, lone, climbs, lone.active * Doubt.MASS, positions[at])
    findings = _fitted(surveys)
    anchors.findings |= {int(batch.rows[at]): own for at, own in findings.items()}
    helped = {at: own for at, own in findings.items() if _route(job, own, "") or must_move}
    _dispatch(job, anchors, batch, helped)


def leave_mixture(job: Job, anchors: Anchors, batch: Batch, mask: np.ndarray) -> None:
    """Hand cells over to chains, since their mixture's weights turned out to be poor."""
    findings = {int(at): anchors.findings[batch.rows[at]] for at in np.flatnonzero(mask)}
    for own in findings.values():
        own.population = own.population._replace(mixture=None)
    _dispatch(job, anchors, batch, findings)


def leave_split(job: Job, anchors: Anchors, row: int) -> None:
    """Temper a cell whose modes could not be bridged one by one."""
    split, findings, rows = anchors.splits.pop(row), anchors.findings[row], np.array([row])
    if not anchors.is_flagged[split.leader]:
        log_ml, variance = (anchors.column(name)[split.leader] for name in ("log_ml", "variance"))
        findings.floor = max(findings.floor, log_ml - policy.FLOOR_ERRORS * np.sqrt(variance))
    anchors.given_up[split.rows], anchors.cost[row] = True, 0
    cell = findings.survey.landscape.cell
    block = job.open_block(cell, findings.survey.rng.integers(2**64, size=1, dtype=np.uint64))
    anchors.batches.append(Batch(block, rows, "prior path", block.put_each([findings.chains(job)])))
    anchors.restart(rows, "prior path")


def survey_for_fit(job: Job, block: Block, climbs: Any) -> Findings | None:
    """For a block of one cell, what a survey finds, if that is more than one smooth mode."""
    surveys = survey_block(job, block, climbs, find_doubts(job, block, climbs))
    return _fitted({at: own for at, own in surveys.items() if not is_ordinary(own)}).get(0)


def has_other_modes(job: Job, block: Block, draws: np.ndarray) -> bool:
    """For a block of one cell, whether the posterior is more than one smooth mode."""
    climbs = starts.search(job, block)[0].climbs
    surveys = survey_block(
        job, block, climbs, block.active * Doubt.MASS, starts.last_draws(job, draws)
    )
    return not all(map(is_ordinary, surveys.values()))


@_quiet
def follow_modes(
    job: Job, cells: Cells, findings: Sequence[Findings], choices: np.ndarray
) -> tuple[core.Summit, np.ndarray]:
    """Climb in each cell from the leading modes of (cell, n) choices among other cells' findings.

    Returns the (cell, climb) ends, and a mask of those that may hold mass.
    """
    leading = [
        own.survey.modes.take(np.arange(policy.SHARED_MODES) % len(own.log_share))
        for own in findings
    ]
    modes = Modes(*map(np.stack, zip(*leading, strict=True))).take(choices)
    points, widths = (x.reshape(cells.size, -1, x.shape[-1]) for x in (modes.position, modes.width))
    block = job.programs.host_block(cells)
    first = block.put_each(list(map(starts.exactly, points, widths)))
    ends = block.fetch(
        starts.climb(job, block, first, policy.SEARCH_STEPS, policy.POLISH_TOLERANCE)[1]
    )
    masses = ends.log_density + (modes.log_mass - modes.height).reshape(cells.size, -1)
    margin = policy.negligible_rough_mass(cells.density.dim)
    return ends, masses > masses.max(axis=1, keepdims=True) - margin


def _fitted(surveys: Mapping[int, Survey]) -> dict[int, Findings]:
    findings = {at: Findings(survey) for at, survey in surveys.items()}
    for own in findings.values():
        if own.survey.has_neck:
            non_centre(own.survey.landscape.density)
        own.fit()
    return findings


def _route(job: Job, findings: Findings, otherwise: str) -> str:
    survey, has_mixture = findings.survey, findings.has_mixture
    return (
        policy.after_survey(job.method, has_mixture, survey.num_heavy, survey.is_crowded)
        or otherwise
    )


def _dispatch(job: Job, anchors: Anchors, batch: Batch, findings: Mapping[int, Findings]) -> None:
    """Move cells, given by their places in a batch, into new batches."""
    is_weighted = batch.estimator in policy.WEIGHTED_ESTIMATORS
    otherwise, old = "bridge" if is_weighted else batch.estimator, batch.block
    routes = {at: _route(job, own, otherwise) for at, own in sorted(findings.items())}
    batch.block = old.only(~np.isin(np.arange(old.cells.size), list(routes)))
    anchors.findings |= {int(batch.rows[at]): own for at, own in findings.items()}
    for route in dict.fromkeys(routes.values()):
        places = np.array([at for at in routes if routes[at] == route])
        own, rows = [findings[at] for at in places.tolist()], batch.rows[places]
        anchors.cost[rows] = 0
        if route == "split":
            for at in places.tolist():
                _split(job, anchors, old, at, int(batch.rows[at]))
            continue
        block = job.open_block(old.cells.take(places), scramble(~old.streams[places]))
        first = _mixtures(job, own) if route == "mixture" else [x.chains(job) for x in own]
        anchors.batches.append(Batch(block, rows, route, block.put_each(first)))
        anchors.restart(rows, route)


def _mixtures(job: Job, findings: list[Any]) -> list[mixture.Start]:
    found = [
        mixture.Start(own.population.mixture, own.survey.landscape.limits, np.float64(own.floor))
        for own in findings
    ]
    if not job.engine.vectorized:
        return found
    # Each number of components is compiled for.
    count = 1 << (max(len(start.mixture.share) for start in found) - 1).bit_length()
    return [
        start._replace(mixture=mixture.padded(start.mixture, max(count, 32))) for start in found
    ]


def _split(job: Job, anchors: Anchors, block: Block, at: int, row: int) -> None:
    """Give each heavy mode of a cell a row and chains of its own."""
    findings = anchors.findings[row]
    order = np.arange(findings.survey.num_heavy)
    streams = scramble(block.streams[at] + order.astype(np.uint64))
    block = job.open_block(block.cells.take(0 * order + at), streams)
    anchors.restart(np.array([row]), "bridge")
    anchors.wanted[row], rows = 0, anchors.add_rows(len(order), "bridge", keep=True)
    anchors.is_part[rows] = True
    anchors.splits[row] = Split(anchors, row, rows)
    chains = block.put_each([findings.chains(job, mode) for mode in order])
    anchors.batches.append(Batch(block, rows, "bridge", chains))
