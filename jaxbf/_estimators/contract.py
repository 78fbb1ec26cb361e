"""What the host loop asks of an estimator."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

GIVEN, REWEIGHTED, BRIDGED, TEMPERED, WEIGHTED, REFERENCED, LINEARISED = range(7)
"""How a cell was estimated. Checkpoints hold these numbers."""


class Step(NamedTuple):
    """What `Estimator.init` and `Estimator.extend` return.

    Attributes
    ----------
    state
        A pytree of the block's rows, of the same shapes after every step. It has a field
        ``monitor``, and ``chains`` if another estimator may take over from those.
    num_draws
        The draws that the step added to each cell.
    segments
        Those draws, for a pool to keep: pairs of (chain, draw, dim) draws and, if the estimate is
        correlated with them, their (chain, 2) terms of the bridge equation.
    unsuited
        A mask of the cells that turned out to need the next estimator.
    """

    state: Any
    num_draws: int = 0
    segments: Sequence[tuple[Any, Any]] = ()
    unsuited: Any = False


class Estimator(NamedTuple):
    """Functions of a job and a block of cells, which change neither a state nor the job.

    Attributes
    ----------
    prepare
        ``(job, block)``: start compiling the kernels, where a block allows it.
    init
        ``(job, block, chains, num_repairs) -> Step``, from chains that are placed, or from what
        else the estimator starts with.
    extend
        ``(job, block, state, remaining) -> Step``: a few more draws, of so many still wanted.
    result
        ``(job, block, state)``: ``log_ml``, ``mcse`` and diagnostics, over the cells.
    adopt
        ``(job, block, pilot) -> Step``, in place of ``init``, if a fit's draws can be used.
    draw_density
        ``(state)``: the distribution of the draws, if that is not the posterior.
    log_weights
        ``(state, place)``: a cell's (draw, n) log weights, if its draws stand for the posterior
        only with those.
    modes
        ``(state, place)``: a cell's (mode, dim) modes and their log shares, if it has found them.
    """

    route: int
    prepare: Callable[..., None]
    init: Callable[..., Step]
    extend: Callable[..., Step]
    result: Callable[..., dict[str, Any]]
    adopt: Callable[..., Step] | None = None
    draw_density: Callable[[Any], Any] = lambda _: None
    log_weights: Callable[[Any, int], Any] = lambda *_: None
    modes: Callable[[Any, int], Any] = lambda *_: None
