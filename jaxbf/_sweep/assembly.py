"""From tables to the result of a sweep."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxbf._checks import Problem
from jaxbf._estimate.table import Table, describe, divide, join_verdicts
from jaxbf._sweep.grid import Grid
from jaxbf.results import Sensitivity


def assemble(grid: Grid, tables: Sequence[Table], provenance: Mapping[str, Any]) -> Sensitivity:
    """The numerator's estimates over the grid, and its ratios to a denominator if there is one."""
    top, bottom, shape = tables[0], tables[1] if len(tables) > 1 else None, grid.shape
    cell_problems, problems = gather_problems(grid, tables)
    log_bf, variance = (None, top.variance) if bottom is None else divide(top, bottom)
    return Sensitivity(
        grid=grid.values,
        is_table=grid.is_table,
        log_ml=np.full(shape, np.nan) if top.is_improper else top.log_ml.reshape(shape),
        log_bf=None if log_bf is None else log_bf.reshape(shape),
        mcse=np.sqrt(variance).reshape(shape),
        cell_problems=cell_problems.reshape(shape),
        numerator=top.name,
        denominator=None if bottom is None else bottom.name,
        problems=problems,
        diagnostics={
            role: {
                name: value.reshape(shape) if isinstance(value, np.ndarray) else value
                for name, value in table.diagnostics().items()
            }
            for role, table in zip(("numerator", "denominator"), tables, strict=False)
        },
        **describe(tables) | dict(provenance),
    )


def gather_problems(grid: Grid, tables: Sequence[Table]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Each cell's problems as text, and one sentence for each kind that occurs."""
    verdicts, summaries = [], []
    for table in tables:
        codes, kinds = table.verdicts()
        found: dict[str, tuple[str, Any, Any]] = {}
        present = zip(*np.unique(codes, return_index=True, return_counts=True), strict=True)
        for kind, row, count in sorted(present, key=lambda item: item[1]):
            for code, text in kinds[kind]:
                text, first, total = found.get(code, (text, row, 0))
                found[code] = text, first, total + count
        for text, first, total in found.values():
            others = f" and {total - 1:,} more of the {len(codes):,} cells" if total > 1 else ""
            where = f", at {grid.describe(first)}{others}" if grid.values else ""
            summaries.append(f"{table.name}{where}: {text}")
        named = [tuple(Problem(p.code, f"{table.name}: {p.text}") for p in own) for own in kinds]
        verdicts.append((codes, named))
    codes, kinds = join_verdicts(verdicts)
    texts = np.array([" ".join(problem.text for problem in own) for own in kinds], dtype=object)
    return texts[codes], tuple(summaries)
