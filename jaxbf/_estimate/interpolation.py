"""Interpolate reweighted estimates over a fine grid, so that most cells never meet most draws.

Given the pooled draws, an estimate is as smooth in the inputs as the density is. Each tile of cells
gets a polynomial through a few cells that are reweighted in full, and is halved until leaving any
one of them out predicts it. Every cell is also reweighted from a few of the draws, and must agree
with the same interpolation of that, so an input with a step or a special value is not smoothed.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial.chebyshev import chebvander

from jaxbf._estimate.mixture import Mixture, PooledCells
from jaxbf._estimators import policy
from jaxbf._model import Cells

# By the number of inputs. Beyond three, tiles of any real grid are too coarse to gain.
_DEGREES = {1: 8, 2: 6, 3: 4}
_NODES_PER_TERM = 2
# The ridge gives a huge leverage to a cell that the nodes say nothing of.
_RIDGE, _MAX_LEVERAGE = 1e-9, 100


class _Tile(NamedTuple):
    """Cells, their (cell, input) values, the nodes among them, and each cell's nearest node."""

    rows: np.ndarray
    inputs: np.ndarray
    nodes: np.ndarray
    nearest: np.ndarray


class _Polynomial(NamedTuple):
    """A least-squares fit to a tile's nodes, with some inputs on the log scale.

    Attributes
    ----------
    design, inverse : (node, term), (term, term)
        The terms at the nodes, and the inverse of their cross-product.
    error
        The largest, when each node in turn is predicted from the others.
    """

    logged: tuple[bool, ...]
    design: np.ndarray
    inverse: np.ndarray
    coefficients: np.ndarray
    error: float


def can_interpolate(cells: Cells) -> bool:
    """Whether the cells differ in a few numbers alone."""
    columns = [cells.args[at] for at in cells.varying]
    return len(columns) in _DEGREES and all(x.ndim == 1 and np.isfinite(x).all() for x in columns)


def interpolate(mixture: Mixture, cells: Cells, precision: float) -> PooledCells:
    """`Mixture.reweight` of the cells, with the interpolation's error in the variance.

    ``parts`` is left empty, and a cell's diagnostics are those of the nearest node.
    """
    inputs = np.column_stack([cells.args[at] for at in sorted(cells.varying)]).astype(float)
    num_nodes = _NODES_PER_TERM * len(_powers(inputs.shape[1]))
    result = PooledCells(*np.full((len(PooledCells._fields), cells.size), np.nan))
    result = result._replace(parts=np.zeros((cells.size, 0)), covered=np.zeros(cells.size, bool))

    def store(rows: np.ndarray, found: PooledCells) -> None:
        for name in set(PooledCells._fields) - {"parts"}:
            getattr(result, name)[rows] = getattr(found, name)

    pending, in_full = [np.arange(cells.size)], []
    while pending:
        in_full += [rows for rows in pending if len(rows) < policy.CELLS_PER_NODE * num_nodes]
        tiles = [
            _lay_out(rows, inputs[rows], num_nodes)
            for rows in pending
            if len(rows) >= policy.CELLS_PER_NODE * num_nodes
        ]
        if not tiles:
            break
        pending = []
        at_nodes = mixture.reweight(cells.take(np.concatenate([t.rows[t.nodes] for t in tiles])))
        for tile, own in zip(
            tiles, np.arange(len(at_nodes.log_ml)).reshape(len(tiles), -1), strict=True
        ):
            known = PooledCells(*(field[own] for field in at_nodes))
            if not known.covered.any():
                # The anchors are far from here, and a later pool will be nearer.
                continue
            fit = min(_fits(tile, known.log_ml), key=lambda each: each.error)
            if known.covered.all() and fit.error <= policy.TILE_TOLERANCE * precision:
                rough = mixture.reweight_roughly(cells.take(tile.rows), known.parts.argmax(axis=1))
                found, agrees = _predict(tile, fit, known, rough, precision)
                if agrees.mean() > policy.MIN_AGREEING:
                    store(tile.rows, found)
                    in_full.append(tile.rows[~agrees])
                    continue
            pending += _halves(
                tile,
                fit
                if known.covered.all() and fit.error > policy.TILE_TOLERANCE * precision
                else None,
            )
    if len(rows := np.concatenate([np.zeros(0, int), *in_full])):
        store(rows, mixture.reweight(cells.take(rows)))
    return result


@functools.cache
def _powers(num_inputs: int) -> np.ndarray:
    degree = _DEGREES[num_inputs]
    every = itertools.product(range(degree + 1), repeat=num_inputs)
    return np.array([powers for powers in every if sum(powers) <= degree])


def _place(inputs: np.ndarray, logged: Sequence[bool], among: np.ndarray) -> np.ndarray:
    """(input, cell) places, on which the (cell, input) values ``among`` range from -1 to 1."""
    places = []
    for values, every, is_logged in zip(inputs.T, among.T, logged, strict=True):
        ends = np.array([every.min(), every.max()])
        values, (low, high) = (np.log(values), np.log(ends)) if is_logged else (values, ends)
        places.append(np.clip((2 * values - low - high) / (high - low or 1), -1, 1))
    return np.array(places)


def _terms(places: np.ndarray) -> np.ndarray:
    powers = _powers(len(places))
    each = chebvander(places, powers.max())
    return functools.reduce(np.multiply, (x[:, own] for x, own in zip(each, powers.T, strict=True)))


def _lay_out(rows: np.ndarray, inputs: np.ndarray, num_nodes: int) -> _Tile:
    """Choose nodes, each as far as can be from the others, and closer together near the edges."""
    low, high = inputs.min(axis=0), inputs.max(axis=0)
    # A grid that is spaced on the log scale has most of its values near the low end.
    logged = (low > 0) & (inputs.mean(axis=0) < low + 0.45 * (high - low))
    angles = np.arcsin(_place(inputs, logged, inputs)).astype(np.float32)
    nodes, nearest, distance = [0], np.zeros(len(rows), int), np.full(len(rows), np.inf, np.float32)
    for index in range(num_nodes):
        own = sum((axis - axis[nodes[index]]) ** 2 for axis in angles)
        nearest[own < distance] = index
        distance = np.minimum(distance, own)
        nodes.append(int(distance.argmax()))
    return _Tile(rows, inputs, np.array(nodes[:-1]), nearest)


def _fits(tile: _Tile, log_ml: np.ndarray) -> Iterator[_Polynomial]:
    """A fit for each way of putting the positive inputs on the log scale."""
    heights = np.nan_to_num(log_ml - log_ml[0], posinf=0, neginf=0)
    ends = np.array([tile.inputs.min(axis=0), tile.inputs.max(axis=0)])
    for logged in itertools.product(*({False, bool(low > 0)} for low in ends[0])):
        design = _terms(_place(tile.inputs[tile.nodes], logged, ends))
        inverse = np.linalg.inv(design.T @ design + _RIDGE * np.eye(design.shape[1]))
        coefficients = inverse @ (design.T @ heights)
        freedom = np.maximum(1 - np.sum((design @ inverse) * design, axis=1), _RIDGE)
        error = np.abs((heights - design @ coefficients) / freedom).max()
        yield _Polynomial(logged, design, inverse, coefficients, error)


def _halves(tile: _Tile, poor: _Polynomial | None) -> list[np.ndarray]:
    """Cut across the input in which a poor fit is roughest, or else that with the most values."""
    counts = np.array([len(np.unique(column)) for column in tile.inputs.T])
    scores: np.ndarray = counts
    if poor is not None:
        powers = _powers(len(counts))
        highest = powers.sum(axis=1) >= powers.max() - 1
        scores = np.abs(poor.coefficients[highest]) @ powers[highest] ** 2 * (counts > 1)
    return np.array_split(tile.rows[np.argsort(tile.inputs[:, scores.argmax()], kind="stable")], 2)


def _predict(
    tile: _Tile, fit: _Polynomial, known: PooledCells, rough: np.ndarray, precision: float
) -> tuple[PooledCells, np.ndarray]:
    """A tile's estimates, and whether each cell's ``rough`` one is where the same fit puts it."""
    terms = _terms(_place(tile.inputs, fit.logged, tile.inputs))
    leverage = np.sum((terms @ fit.inverse) * terms, axis=1)
    error = fit.error * np.sqrt(np.maximum(leverage, 1))
    rough = rough - rough[tile.nodes[0]]
    expected = terms @ (fit.inverse @ (fit.design.T @ rough[tile.nodes]))
    agrees = np.abs(rough - expected) <= policy.CELL_TOLERANCE * precision
    agrees &= (error <= 2 * policy.TILE_TOLERANCE * precision) & (leverage <= _MAX_LEVERAGE)
    near = PooledCells(*(x[tile.nearest] for x in known._replace(parts=known.parts[:, :0])))
    log_ml = known.log_ml[0] + terms @ fit.coefficients
    return near._replace(
        log_ml=log_ml, variance=near.variance + error**2, alone=near.alone + error**2
    ), agrees
