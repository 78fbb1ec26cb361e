"""Trace the models of one question, so that a model and its nested null share one density."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxbf._model import sites
from jaxbf._model.density import JOINT, Density, switch_arguments, trace_density
from jaxbf._model.model import Model


class Traced(NamedTuple):
    """A density and its arguments, with the position of each traced input and switch's flag."""

    density: Density
    args: list[np.ndarray]
    slots: dict[str, int]
    flags: dict[str, int]

    def live_inputs(self) -> set[str]:
        """The traced inputs that reach the joint density, as the switches stand."""
        # The graph's first input is the position.
        switches = {at + 1: bool(self.args[at]) for at in self.flags.values()}
        reaching = self.density.graph.inputs_reaching(JOINT, switches)
        return {name for name, at in self.slots.items() if at + 1 in reaching}


def trace_with(
    model: Model, columns: Mapping[str, np.ndarray], switchable: frozenset[str]
) -> Traced:
    """Trace a model whose inputs will take the values in ``columns``."""
    (density, args, flags), slots = model.traced(
        lambda call, args: trace_density(call, args, switchable), columns
    )
    return Traced(density, args, slots, flags)


class Relatives:
    """Models that may differ only in which sites they fix.

    With ``always`` they share a density even where the null's unused parameters are costly.
    """

    def __init__(self, models: Sequence[Model], always: bool) -> None:
        fixed_sets = [set(model.fixed) for model in models] or [set()]
        self._disputed = set.union(*fixed_sets) - set.intersection(*fixed_sets)
        self._always = always
        self._last: tuple[Model, Traced] | None = None

    def trace(self, model: Model, columns: Mapping[str, np.ndarray]) -> Traced:
        """Trace one of the models. A null of the last one only needs its switches set."""
        if self._last is None or not model.is_null_of(self._last[0], self._last[1].flags, columns):
            self._last = model, trace_with(model, columns, self._switchable(model))
        traced = self._last[1]
        args = list(traced.args)
        for block in traced.density.blocks:
            if (at := traced.flags.get(block.name)) is not None:
                args[at : at + 2] = switch_arguments(block, model.fixed)
        return traced._replace(args=args)

    def _switchable(self, model: Model) -> frozenset[str]:
        """The sites that some of the models fix and others do not, if a flag can decide that."""
        disputed = self._disputed

        def choose(found: dict[str, sites.Site], _: Any) -> frozenset[str]:
            sizes = {
                name: math.prod(np.shape(site["value"]))
                for name, site in found.items()
                if site["free"] or name in disputed
            }
            idle = sum(sizes.get(name, 0) for name in disputed)
            simple = all(name in found and sites.can_switch(found[name]) for name in disputed)
            simple &= not any(
                site["free"] and site["fn"].support.is_discrete for site in found.values()
            )
            cheap = idle < sum(sizes.values()) and idle <= max(4, sum(sizes.values()) // 10)
            return frozenset(disputed if simple and (cheap or self._always) else ())

        return model.read_sites(choose) if disputed else frozenset()
