"""Frozen settings for ``sampler=`` and ``method=``."""

from dataclasses import dataclass
from numbers import Real
from typing import Literal, TypeAlias

MAX_RUNGS = 128


def _require_count(settings: object, field: str, minimum: int, maximum: int = 2**31) -> None:
    value = getattr(settings, field)
    if value is None and getattr(type(settings), field) is None:
        return
    if not isinstance(value, Real) or not minimum <= float(value) <= maximum or value % 1:
        raise ValueError(
            f"{type(settings).__name__}({field}={value!r}): give a whole number "
            f"from {minimum} to {maximum:,}."
        )
    object.__setattr__(settings, field, int(float(value)))


@dataclass(frozen=True, kw_only=True)
class NUTS:
    """Settings of the No-U-Turn sampler, under NumPyro's names.

    Parameters
    ----------
    num_chains
        Chains for each posterior. By default 8, or 32 on an accelerator that would otherwise
        stand mostly idle.
    num_warmup
        Warm-up steps of each chain. Adaptation is pooled across chains, so the default is 150,
        extended for as long as the adaptation is still moving.
    num_samples
        Draws of each chain. `fit` takes exactly these, 1,000 by default. The estimators take
        them as a first instalment and go on until ``precision`` is reached.
    target_accept_prob
        The acceptance rate that the step size is tuned to. The estimators raise it themselves
        when trajectories diverge.
    max_tree_depth
        A trajectory has fewer than ``2 ** max_tree_depth`` steps.
    chain_method
        ``"vectorized"`` runs cells and chains under ``vmap``; ``"parallel"`` spreads them over
        threads. By default the first on an accelerator and the second on a CPU.
    search_effort
        Multiplies the work of the search for modes, which comes before any sampling.
    """

    num_chains: int | None = None
    num_warmup: int | None = None
    num_samples: int | None = None
    target_accept_prob: float = 0.8
    max_tree_depth: int = 10
    chain_method: Literal["vectorized", "parallel"] | None = None
    search_effort: int = 1

    def __post_init__(self) -> None:
        _require_count(self, "num_chains", 1, 65_536)
        _require_count(self, "num_warmup", 0)
        _require_count(self, "num_samples", 4)
        _require_count(self, "max_tree_depth", 1, 20)
        _require_count(self, "search_effort", 1, 64)
        if not isinstance(self.target_accept_prob, Real) or not 0 < self.target_accept_prob < 1:
            raise ValueError(
                f"NUTS(target_accept_prob={self.target_accept_prob!r}): give a number between "
                "0 and 1."
            )
        if self.chain_method not in (None, "vectorized", "parallel"):
            raise ValueError(
                f"NUTS(chain_method={self.chain_method!r}): give 'vectorized' or 'parallel'."
            )


@dataclass(frozen=True, kw_only=True)
class Bridge:
    """Settings of bridge sampling.

    Parameters
    ----------
    warp
        Symmetrise the posterior first (Warp-III). ``False`` gives the plain normal proposal.
    max_draws
        The budget: posterior draws for each sampled cell. A draw that takes more than 64
        leapfrog steps counts in proportion. A result that runs out says so.
    """

    warp: bool = True
    max_draws: int = 400_000

    def __post_init__(self) -> None:
        _require_count(self, "max_draws", 1)
        if self.warp not in (True, False):
            raise ValueError(f"Bridge(warp={self.warp!r}): give True or False.")


@dataclass(frozen=True, kw_only=True)
class Thermodynamic:
    """Settings of thermodynamic integration.

    Parameters
    ----------
    path
        ``"reference"`` starts from a distribution fitted to the posterior, and is short and
        precise. ``"prior"`` starts from the prior: far longer, but it finds and weighs modes.
    num_rungs
        The number of temperatures, at most 128. By default as many as keep 60% of swaps.
    max_draws
        The budget: draws over all rungs, for each sampled cell, counted as in `Bridge`.
    """

    path: Literal["reference", "prior"] = "reference"
    num_rungs: int | None = None
    max_draws: int = 8_000_000

    def __post_init__(self) -> None:
        _require_count(self, "num_rungs", 2, MAX_RUNGS)
        _require_count(self, "max_draws", 1)
        if self.path not in ("reference", "prior"):
            raise ValueError(f"Thermodynamic(path={self.path!r}): give 'reference' or 'prior'.")


Method: TypeAlias = Bridge | Thermodynamic | None
