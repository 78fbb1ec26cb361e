"""One report, as text for a terminal and as HTML for a notebook."""

import html
import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import pandas as pd


class Report(NamedTuple):
    """What a result shows: a title, labelled facts, tables of text, and its problems."""

    title: str
    facts: Sequence[tuple[str, str]]
    problems: Sequence[str] = ()
    table: "pd.DataFrame | None" = None
    sections: "Sequence[tuple[str, pd.DataFrame]]" = ()

    @property
    def tables(self) -> "list[tuple[str, pd.DataFrame]]":
        """Each with its heading, which may be empty."""
        return [*([] if self.table is None else [("", self.table)]), *self.sections]


class Printable:
    """Gives a result its text and its HTML from one `Report`."""

    def _report(self) -> Report:
        raise NotImplementedError

    def __repr__(self) -> str:
        report = self._report()
        width = max(len(label) for label, _ in report.facts)
        lines = [report.title, *(f"  {label:<{width}}  {fact}" for label, fact in report.facts)]
        for heading, table in report.tables:
            text = f"{heading}\n" * bool(heading) + table.to_string(index=False)
            lines += ["", textwrap.indent(text, "  ")]
        for problem in report.problems:
            lines.append(
                textwrap.fill(problem, 96, initial_indent="  ! ", subsequent_indent="    ")
            )
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        report, left = self._report(), 'style="text-align:left"'
        facts = "".join(
            f"<tr><th {left}>{html.escape(label)}</th><td {left}>{html.escape(fact)}</td></tr>"
            for label, fact in report.facts
        )
        table = "".join(
            f"<p>{html.escape(heading)}</p>" * bool(heading) + own.to_html(index=False, border=0)
            for heading, own in report.tables
        )
        problems = "".join(f"<li>{html.escape(problem)}</li>" for problem in report.problems)
        # The classes keep MathJax away from dollar signs in names.
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(report.title)}</b>'
            f"<table>{facts}</table>{table}{problems and f'<ul>{problems}</ul>'}</div>"
        )


def decimals(mcse: float) -> int:
    """The decimals that show two digits of an error."""
    return min(max(1 - math.floor(math.log10(mcse)), 1), 5) if 0 < mcse < math.inf else 5


def with_error(value: float, mcse: float) -> str:
    """``value ± mcse``, to the digits that the error warrants."""
    if mcse == 0:
        return f"{value:.6f} (exact)"
    digits = decimals(mcse)
    return f"{value:.{digits}f} ± {max(mcse, 1e-5):.{digits}f}"


def exponential(log_value: float) -> str:
    """``exp(log_value)`` to three digits, however far it lies beyond floating point."""
    if not math.isfinite(log_value) or -9 < log_value < 6.9:
        return f"{math.exp(log_value):#.3g}".rstrip(".")
    power = math.floor(log_value / math.log(10))
    mantissa, _, carry = f"{math.exp(log_value - power * math.log(10)):.2e}".partition("e")
    return f"{mantissa}e{power + int(carry):+03d}"
