"""Solve comparisons for one parameter after another, by Fourier-Motzkin elimination.

Each parameter then has bounds that depend only on those placed before it, and that always leave
room for those placed after. Whether a comparison is linear in a parameter is found by trying
values, so that it may go through the model's own deterministic sites.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import null_space

from jaxbf._model.regions.conditions import Node, evaluate, node, number

# Relative to the size of a scalar's terms: what rounding can leave of a difference of zero.
_ROUNDING = 1e-11
_MAX_IMPLIED = 64


class Bound(NamedTuple):
    """A scalar that is linear in an entry. Its ``slope`` is ``None`` unless it is a constant."""

    margin: Node
    sign: float
    slope: float | None


class Step(NamedTuple):
    """An entry at which its one bound is 0, or else at which all its bounds are above 0.

    It ``may_close`` if nothing ensures that there is room between them.
    """

    entry: int
    bounds: tuple[Bound, ...]
    is_pinned: bool
    may_close: bool = False

    @property
    def num_sides(self) -> int:
        return len({bound.sign for bound in self.bounds})


class Case(NamedTuple):
    """The steps in the order of placing, and the scalars above 0 that no step takes care of.

    The ``walls`` depend on parameters, and the ``provisos`` on inputs alone. The ``shifts`` are
    some entries, and the (entry, direction) moves of them that change no scalar, each of which
    moves one entry without a step.
    """

    steps: tuple[Step, ...]
    walls: tuple[Node, ...]
    provisos: tuple[Node, ...]
    shifts: tuple[np.ndarray, np.ndarray] | None


class UnsolvableError(Exception):
    """An equality is linear in none of the parameters."""


class _Shape(NamedTuple):
    """A scalar's values, their rounding, and for each entry that moves it, its slopes if linear."""

    values: np.ndarray
    rounding: np.ndarray
    slopes: dict[int, np.ndarray | None]


class Probes:
    """Scalars at some points, and with each of ``entries`` moved twice from each point.

    Parameters
    ----------
    leaf_fn
        The (1 + 2 * entry, point) values of a name or an entry: at the points, and then moved.
    """

    def __init__(self, entries: Sequence[int], leaf_fn: Callable[[Node], np.ndarray]) -> None:
        self._entries, self._leaf_fn = entries, leaf_fn
        self._memo: dict[Node, np.ndarray] = {}
        self._magnitudes: dict[Node, Any] = {}
        self._shapes: dict[Node, _Shape] = {}
        places = [leaf_fn(node("entry", entry)) for entry in entries]
        self._size = leaf_fn(node("entry", 0)).shape
        self._moves = [x[1 + 2 * at :][:2] - x[0] for at, x in enumerate(places)]

    def _magnitude(self, tree: Node) -> Any:
        """What a scalar would be if none of its terms cancelled."""
        if tree not in self._magnitudes:
            parts = [self._magnitude(child) for child in tree.children]
            found = np.abs(self._memo[tree])
            if tree.kind in ("add", "sub", "neg", "pos", "abs", "inclusive"):
                found = sum(parts)
            elif tree.kind == "mul":
                found = parts[0] * parts[1]
            elif tree.kind == "truediv":
                found = parts[0] * parts[1] / self._memo[tree.children[1]] ** 2
            self._magnitudes[tree] = found
        return self._magnitudes[tree]

    def shape(self, tree: Node) -> _Shape:
        if tree in self._shapes:
            return self._shapes[tree]
        values = np.broadcast_to(evaluate(tree, self._leaf_fn, np, self._memo), self._size)
        rounding = np.broadcast_to(_ROUNDING * self._magnitude(tree), self._size)
        slopes = dict[int, np.ndarray | None]()
        for at, (entry, moves) in enumerate(zip(self._entries, self._moves, strict=True)):
            moved, noise = values[1 + 2 * at :][:2], rounding[0] + rounding[1 + 2 * at :][:2]
            changes, is_finite = moved - values[0], np.isfinite(values[0])
            is_clear = np.abs(changes) > 10 * noise
            if np.any(np.isfinite(moved) != is_finite):
                slopes[entry] = None
            elif is_clear.any():
                curvature = np.abs(changes[0] * moves[1] - changes[1] * moves[0])
                found = np.where(np.abs(changes) > 1e3 * noise, changes / moves, np.nan)
                is_linear = not np.any(curvature > np.sum(noise * np.abs(moves[::-1]), axis=0))
                is_signed = np.any(found > 0) != np.any(found < 0)
                slopes[entry] = found if is_linear and is_signed else None
        self._shapes[tree] = _Shape(values, rounding, slopes)
        return self._shapes[tree]

    def bound(self, tree: Node, entry: int) -> Bound:
        slopes = self.shape(tree).slopes[entry]
        assert slopes is not None
        return Bound(tree, float(np.sign(np.nanmedian(slopes))), _constant(slopes))

    def cancel(self, tree: Node, other: Node, entry: int, is_equality: bool = False) -> Node | None:
        """A scalar plus the multiple of another that takes an entry out of it, if one does."""
        own, theirs = self.shape(tree), self.shape(other)
        top, bottom = own.slopes[entry], theirs.slopes[entry]
        if top is None or bottom is None or (ratio := _constant(top / bottom)) is None:
            return None
        found = node("sub", tree, node("mul", number(ratio), other))
        # Only an equality leaves a comparison that its boundary can meet.
        found = node("inclusive", found) if is_equality and tree.kind == "inclusive" else found
        self.shape(found).slopes.pop(entry, None)
        return found

    def are_alike(self, tree: Node, other: Node) -> bool:
        """Whether one scalar is a positive multiple of another."""
        own, theirs = self.shape(tree), self.shape(other)
        ratios = own.values[0] / theirs.values[0]
        is_same = own.slopes.keys() == theirs.slopes.keys() and bool(np.all(ratios > 0))
        return is_same and bool(np.ptp(ratios) < 1e-9 * ratios[0])


def _constant(values: np.ndarray) -> float | None:
    known = values[~np.isnan(values)]
    if not known.size or np.ptp(known) > 1e-6 * abs(middle := float(np.median(known))):
        return None
    return short if abs((short := float(f"{middle:.8g}")) / middle - 1) < 1e-12 else middle


def eliminate(
    probes: Probes, equalities: Sequence[Node], margins: Sequence[Node], boxes: Sequence[Node]
) -> Case | None:
    """How to place the entries, or ``None`` if no values will do.

    The ``equalities`` are 0 and the ``margins`` above 0. The ``boxes`` are the margins of the
    entries' own supports, which hold by themselves unless a step places that entry.
    """
    steps, walls, provisos = list[Step](), list[Node](), list[Node]()
    bounded = {entry for box in boxes for entry in probes.shape(box).slopes}
    pending, rows = list(equalities), [*margins, *boxes]

    def moved_by(entry: int, trees: Sequence[Node]) -> list[Node]:
        return [tree for tree in trees if entry in probes.shape(tree).slopes]

    while pending:
        first = pending.pop(0)
        shape = probes.shape(first)
        if not shape.slopes:
            provisos.append(node("sub", number(1e-9), node("abs", first)))
            continue
        usable = [
            entry
            for entry in shape.slopes
            if all(probes.cancel(x, first, entry) for x in moved_by(entry, [first, *pending]))
        ]
        if not usable:
            raise UnsolvableError
        entry = min(usable, key=lambda at: (at in bounded, -at))
        steps.append(Step(entry, (probes.bound(first, entry),), True))
        for trees in (pending, rows):
            for tree in moved_by(entry, trees):
                trees.remove(tree)
                reduced = probes.cancel(tree, first, entry, is_equality=True)
                (trees if reduced else walls).append(reduced or tree)

    def cost(entry: int) -> tuple:
        slopes = [probes.shape(tree).slopes[entry] for tree in moved_by(entry, rows)]
        rising = [bool(np.any(own > 0)) for own in slopes if own is not None]
        sides = sum(rising), len(rising) - sum(rising)
        # The greater of two bounds has a kink, and two sides imply a further comparison.
        return len(slopes) - len(rising), entry in bounded, max(sides), min(sides), -entry

    while True:
        provisos += [tree for tree in rows if not probes.shape(tree).slopes]
        walls += [x for x in rows if _is_curved(probes.shape(x))]
        rows = [x for x in rows if probes.shape(x).slopes and not _is_curved(probes.shape(x))]
        entries = {
            entry
            for tree in rows
            for entry, slopes in probes.shape(tree).slopes.items()
            if slopes is not None and tree not in boxes
        }
        if not entries:
            break
        entry = min(entries, key=cost)
        bounds, own = list[Bound](), moved_by(entry, rows)
        for tree in own:
            if probes.shape(tree).slopes[entry] is None:
                walls.append(tree)
            elif not any(probes.are_alike(tree, bound.margin) for bound in bounds):
                bounds.append(probes.bound(tree, entry))
        pairs = [(a, b) for a, b in itertools.combinations(bounds, 2) if a.sign != b.sign]
        implied = [probes.cancel(a.margin, b.margin, entry) for a, b in pairs[:_MAX_IMPLIED]]
        rows = [x for x in rows if x not in own]
        for tree in filter(None, implied):
            rows += [] if any(probes.are_alike(tree, old) for old in rows) else [tree]
        steps.append(Step(entry, tuple(bounds), False, sum(map(bool, implied)) < len(pairs)))
    shifts = _shifts(probes, [*equalities, *margins, *boxes], steps)
    return _without_constant_provisos(
        probes, Case(tuple(steps[::-1]), tuple(walls), tuple(provisos), shifts)
    )


def _shifts(probes: Probes, trees: Sequence[Node], steps: Sequence[Step]) -> Any:
    slopes = [probes.shape(tree).slopes for tree in trees]
    entries = np.array(sorted({entry for own in slopes for entry in own}), int)
    matrix = np.zeros((len(trees), len(entries)))
    for row, own in zip(matrix, slopes, strict=True):
        for entry, values in own.items():
            row[entries == entry] = np.nan if values is None else _constant(values) or np.nan
    if np.isnan(matrix).any() or sum(not step.is_pinned for step in steps) < 2:
        return None
    basis, is_free = null_space(matrix, 1e-9), ~np.isin(entries, [step.entry for step in steps])
    if not 0 < basis.shape[1] == is_free.sum():
        return None
    return entries, basis @ np.linalg.inv(basis[is_free])


def _is_curved(shape: _Shape) -> bool:
    return bool(shape.slopes) and all(own is None for own in shape.slopes.values())


def _without_constant_provisos(probes: Probes, case: Case) -> Case | None:
    """Without the provisos that hold for any inputs; or ``None`` if one holds for none."""
    kept = []
    for tree in case.provisos:
        values, rounding = (own[0] for own in probes.shape(tree)[:2])
        if np.all(np.abs(values - values[rounding.argmin()]) <= 2 * rounding):
            least = rounding.argmin()
            if not values[least] > rounding[least] * (-1 if tree.kind == "inclusive" else 1):
                return None
        elif np.isnan(values).all():
            return None
        else:
            kept.append(tree)
    return case._replace(provisos=tuple(kept))
