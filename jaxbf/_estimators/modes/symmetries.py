"""Guesses at other modes from the layout of the sites: swapped labels, flipped signs, crossovers.

They only give starts for climbs, so a wrong guess costs a little time and nothing else.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import log_expit

from jaxbf._estimators import policy
from jaxbf._model.readout import Block

# A label is a number or a letter that ends a name, or its last or first word.
_NAME_PATTERNS = (
    r"(?P<stem>.*?)(?P<label>\d+|[^\W_])",
    r"(?P<stem>.+_)(?P<label>[^_]+)",
    r"(?P<label>[^_]+)(?P<stem>_.+)",
)


class Move(NamedTuple):
    """A signed permutation of the entries of all sites."""

    order: np.ndarray
    sign: np.ndarray


class Symmetries:
    """The moves to try on a model's positions.

    Attributes
    ----------
    units
        For each label of each set of labels, such as a component of a mixture, a mask of entries.
    """

    def __init__(self, blocks: Sequence[Block], centre: np.ndarray, spread: np.ndarray) -> None:
        self._blocks = blocks
        shapes = [b.constrained_shape if _is_simplex(b) else b.shape for b in blocks]
        self._stops = np.cumsum([np.prod(shape, dtype=int) for shape in shapes])
        self._order = np.arange(self._stops[-1])
        self._entries = [
            own.reshape(shape)
            for own, shape in zip(np.split(self._order, self._stops[:-1]), shapes, strict=True)
        ]
        self._named = [*self._by_name(), *self._by_prior(centre, spread)]
        groups = [*self._by_axis(), *self._named]
        labels = [[np.isin(self._order, own) for own in group] for group in groups]
        self.units = [unit for group in labels for unit in group]
        sites = [np.isin(self._order, own) for own in self._entries]
        flipped = [*self.units, *sites, *(u & site for u in self.units for site in sites)]
        orders = [*self._swaps_of_axes(), *self._swaps_of_names()]
        moves = [Move(order, np.ones(len(order))) for order in orders]
        moves += [Move(self._order, 1.0 - 2 * mask) for mask in flipped if mask.any()]
        distinct = {(move.order.tobytes(), move.sign.tobytes()): move for move in moves}
        self.moves = list(distinct.values())[: policy.MAX_MOVES]

    def apply(self, moves: Sequence[Move], points: np.ndarray) -> np.ndarray:
        """The (move, n, dim) images of (n, dim) points."""
        entries = self._expand(points)
        return self._contract(np.stack([entries[:, m.order] * m.sign for m in moves]))

    def cross(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Each of (n, dim) points, with one unit at a time from its partner among others."""
        masks = np.reshape(self.units, (-1, 1, len(self._order)))
        mixed = np.where(masks, self._expand(second), self._expand(first))
        return self._contract(mixed).reshape(-1, first.shape[1])

    def _lengths(self) -> list[int]:
        lengths = {length for own in self._entries for length in own.shape}
        return sorted(length for length in lengths if 1 < length <= policy.MAX_LABELS)

    def _by_axis(self) -> Iterator[list[np.ndarray]]:
        for length in self._lengths():
            rows = [
                np.moveaxis(own, own.shape.index(length), 0).reshape(length, -1)
                for own in self._entries
                if length in own.shape
            ]
            yield list(np.hstack(rows))

    def _by_name(self) -> Iterator[list[np.ndarray]]:
        """For sites such as ``mu1``, ``mu2``, ``sd1`` and ``sd2``, each label's entries."""
        for pattern in _NAME_PATTERNS:
            stems: dict[tuple, dict[str, np.ndarray]] = defaultdict(dict)
            for block, own in zip(self._blocks, self._entries, strict=True):
                if match := re.fullmatch(pattern, block.name):
                    stems[match["stem"], own.shape][match["label"]] = own.ravel()
            for labels in dict.fromkeys(tuple(sorted(own)) for own in stems.values()):
                if 1 < len(labels) <= policy.MAX_LABELS:
                    alike = [own for own in stems.values() if tuple(sorted(own)) == labels]
                    yield [np.concatenate([own[label] for own in alike]) for label in labels]

    def _by_prior(self, centre: np.ndarray, spread: np.ndarray) -> Iterator[list[np.ndarray]]:
        """The same for any names, from sites with like priors, in the order of the model."""
        kinds = defaultdict(list)
        for block, own in zip(self._blocks, self._entries, strict=True):
            if own.size:
                ranges = (f"{x[block.start]:.6g}" for x in (centre, spread))
                kinds[own.shape, block.safe_range, *ranges].append(own.ravel())
        for count, order in itertools.product(range(2, policy.MAX_UNNAMED_LABELS + 1), "CF"):
            tables = [
                np.stack(alike)[np.arange(len(alike)).reshape(count, -1, order=order)]  # type: ignore
                for alike in kinds.values()
                if len(alike) % count == 0
            ]
            if tables:
                yield list(np.hstack([table.reshape(count, -1) for table in tables]))

    def _swap_axes(self, order: np.ndarray, length: int, pair: tuple, sites: Sequence) -> None:
        labels = np.arange(length)
        labels[list(pair)] = pair[::-1]
        for own in sites:
            axes = [labels if size == length else np.arange(size) for size in own.shape]
            order[own] = own[np.ix_(*axes)]

    def _swaps_of_axes(self) -> Iterator[np.ndarray]:
        for length in self._lengths():
            sites = [own for own in self._entries if length in own.shape]
            for chosen, pair in itertools.product([sites, *zip(sites)], _pairs(length)):
                self._swap_axes(order := self._order.copy(), length, pair, chosen)
                yield order

    def _swaps_of_names(self) -> Iterator[np.ndarray]:
        for group in self._named:
            weights = [own for own in self._entries if own.shape == (len(group),)]
            for chosen, (a, b) in itertools.product([weights, []], _pairs(len(group))):
                order = self._order.copy()
                order[group[a]], order[group[b]] = group[b], group[a]
                self._swap_axes(order, len(group), (a, b), chosen)
                yield order

    def _expand(self, points: np.ndarray) -> np.ndarray:
        """Positions, with the logs of a simplex's weights in place of its broken stick."""
        pieces = []
        for block in self._blocks:
            own = points[:, block.start : block.stop].reshape(-1, *block.shape)
            if _is_simplex(block):
                own = own - np.log(np.arange(block.shape[-1], 0, -1))
                zero = np.zeros_like(own[..., :1])
                left = np.cumsum(np.append(zero, log_expit(-own), axis=-1), axis=-1)
                own = left + np.append(log_expit(own), zero, axis=-1)
            pieces.append(own.reshape(len(points), -1))
        return np.hstack(pieces)

    def _contract(self, entries: np.ndarray) -> np.ndarray:
        pieces, lead = np.split(entries, self._stops[:-1], axis=-1), entries.shape[:-1]
        for at, block in enumerate(self._blocks):
            if _is_simplex(block):
                own = pieces[at].reshape(*lead, *block.constrained_shape)
                rest = np.logaddexp.accumulate(own[..., :0:-1], axis=-1)[..., ::-1]
                own = own[..., :-1] - rest + np.log(np.arange(block.shape[-1], 0, -1))
                pieces[at] = own.reshape(*lead, block.stop - block.start)
        return np.concatenate(pieces, axis=-1)


def _is_simplex(block: Block) -> bool:
    return bool(block.shape) and block.constrained_shape == (*block.shape[:-1], block.shape[-1] + 1)


def _pairs(length: int) -> list[tuple[int, int]]:
    """Swaps of neighbours reach every order, and the others help if only some are exchangeable."""
    return [(a, b) for a, b in itertools.combinations(range(length), 2) if length < 5 or b == a + 1]
