"""R's formula language, with lme4's bars, expanded into terms."""

import re
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

from jaxbf._errors import ModelError
from jaxbf._formula.hints import refuse_unsupported
from jaxbf._model.expressions import NAME, Expression, parse_expression, require_modest

Term: TypeAlias = tuple[str, ...]
"""The variables of an interaction, as written. The intercept has none."""

MAX_TERMS = 200
_NO_INTERCEPT = ("0",)
_ADDITIONS = {"trials": ["x"], "se": ["x", "sigma"], "cens": ["x", "y2"], "trunc": ["lb", "ub"]}


class Bar(NamedTuple):
    """Terms that vary by a grouping factor."""

    terms: tuple[Term, ...]
    group: Term
    correlated: bool


class Syntax(NamedTuple):
    """A formula, with its terms in R's order.

    Attributes
    ----------
    additions
        The arguments by name of each term that follows the response, such as ``trials(n)``.
    others
        The formulas of the family's other parameters, whose names are their responses.
    """

    response: str
    additions: dict[str, dict[str, Expression]]
    terms: tuple[Term, ...]
    bars: tuple[Bar, ...]
    offsets: tuple[str, ...]
    others: tuple["Syntax", ...] = ()


def parse_formula(text: Any) -> Syntax:
    """Expand a formula, or several that commas part, as inside brms's bf()."""
    text = require_modest(text, "formula")
    inner = re.fullmatch(r"(?:bf|brmsformula)\s*\((.*~.*)\)", text, re.DOTALL)
    text, depth, cuts = inner[1] if inner else text, 0, [-1]
    for match in re.finditer(r"`[^`]*`|[(),;]", text):
        depth += (match[0] == "(") - (match[0] == ")")
        cuts += [match.start()] if match[0] in ",;" and not depth else []
    pieces = [text[start + 1 : stop].strip() for start, stop in pairwise([*cuts, len(text)])]
    for piece in pieces[1:]:
        if option := re.match(r"([\w.]+)\s*=", piece):
            raise ModelError(
                f"brms's option {option[1]}= is not supported. Write a non-linear model in "
                "NumPyro, and use .fix() on the model to hold a parameter constant."
            )
    first, *others = (_Parser(piece).formula() for piece in pieces)
    return first._replace(others=tuple(others))


def _as_brms_names(terms: list[Term]) -> tuple[Term, ...]:
    """brms has R expand the sorted terms again, so main effects set the order in interactions."""
    order = [name for term in terms for name in term]
    return tuple(tuple(sorted(term, key=order.index)) for term in terms)


class _Parser:
    """Recursive descent. Each level returns a list of terms and bars."""

    def __init__(self, text: str) -> None:
        self.text, self.rest = text, text
        self.order: list[str] = []

    def fail(self, advice: str) -> ModelError:
        where = f"at {self.rest[:20]!r}" if self.rest else "at its end"
        return ModelError(f"Cannot read the formula {self.text!r} {where}: {advice}.")

    def take(self, pattern: str) -> str:
        match = re.match(pattern, self.rest)
        self.rest = self.rest[match.end() :].lstrip() if match else self.rest
        return match[0] if match else ""

    def formula(self) -> Syntax:
        response = self.variable()
        additions: dict[str, dict[str, Expression]] = {}
        while self.take(r"\+" if additions else r"\|"):
            name, arguments = self.addition()
            if additions.setdefault(name, arguments) is not arguments:
                raise self.fail(f"the response has {name}() twice")
        if not self.take("~"):
            raise self.fail(
                "write response ~ terms, with `backticks` around a name that has spaces"
            )
        items = self.sum(whole=True)
        if self.rest:
            raise self.fail(
                "expected an operator such as +. A group-level term goes in brackets, as in (1 | "
                "group), and a name with spaces goes in `backticks`"
            )
        terms = [item for item in items if not isinstance(item, Bar)]
        offsets = [term for term in terms if any(name.startswith("offset(") for name in term)]
        if any(len(term) > 1 for term in offsets):
            raise self.fail("an offset cannot be in an interaction")
        bars = tuple(item for item in items if isinstance(item, Bar))
        return Syntax(
            response,
            additions,
            _as_brms_names([t for t in terms if t not in offsets]),
            bars,
            tuple(t[0] for t in offsets),
        )

    def addition(self) -> tuple[str, dict[str, Expression]]:
        function, arguments, keywords = parse_expression(self.variable()).call()
        name = str(function).removeprefix("resp_")
        if name not in _ADDITIONS:
            raise self.fail("the response takes only trials(), se(), cens() and trunc()")
        names = [own for own in _ADDITIONS[name] if own not in keywords]
        given = dict(zip(names, arguments, strict=False)) | keywords
        is_whole = given and ("x" in given or name == "trunc") and len(arguments) <= len(names)
        if not is_whole or given.keys() - set(_ADDITIONS[name]):
            raise self.fail(f"{name}() takes the arguments {', '.join(_ADDITIONS[name])}")
        return name, given

    def sum(self, whole: bool) -> list:
        """Terms added and removed. A ``whole`` sum has an intercept unless it says otherwise."""
        items: list = [()] if whole else []
        sign = self.take("[-+]") or "+"
        while sign:
            for item in self.product():
                if item in ((), _NO_INTERCEPT):
                    items = [old for old in items if old not in ((), _NO_INTERCEPT)]
                    is_added = (item == ()) == (sign == "+")
                    items += [()] if is_added else [] if whole else [_NO_INTERCEPT]
                else:
                    items = [*items, item] if sign == "+" else [old for old in items if old != item]
            sign = self.take("[-+]")
        if whole:
            items.sort(key=lambda item: 99 if isinstance(item, Bar) else len(item))
        return self.bounded(items)

    def product(self) -> list:
        items = self.interaction()
        while sign := self.take(r"[*/]"):
            other = self.interaction()
            if sign == "*":
                items = self.bounded([*items, *other, *self.cross(items, other)])
            else:
                everything = tuple(name for term in self.cross(items, [()]) for name in term)
                items = self.bounded([*items, *self.cross([everything], other)])
        return items

    def interaction(self) -> list:
        items = self.power()
        while self.take(":"):
            # In R, 1 only switches the intercept on, and is no part of a product.
            sides = items, self.power()
            if [()] in sides:
                raise self.fail("1 cannot be in an interaction")
            items = self.cross(*([item for item in side if item != ()] for side in sides))
        return items

    def power(self) -> list:
        items = base = self.primary()
        if self.take(r"\^|\*\*"):
            degree = self.take(r"[1-9](?![\w.])")
            if not degree or len(base) < 2:
                raise self.fail(
                    "^ takes a sum and a degree, as in (a + b + c)^2. For a power, write I(x^2)"
                )
            for _ in range(int(degree) - 1):
                items = self.cross(base, items)
        return items

    def primary(self) -> list:
        if digit := self.take(r"[01](?![\w.])"):
            return [()] if digit == "1" else [_NO_INTERCEPT]
        if not self.take(r"\("):
            return [(self.variable(),)]
        items = self.bars() if self.bar_ahead() else self.sum(whole=False)
        if not self.take(r"\)"):
            raise self.fail("expected a closing bracket")
        return items

    def bars(self) -> list[Bar]:
        """Each side of a bar is a formula of its own, with its own order of variables."""
        outer, self.order = self.order, []
        terms = _as_brms_names(self.cross(self.sum(whole=True), [()]))
        bar, self.order = self.take(r"\|\|?"), []
        groups = self.cross(self.sum(whole=False), [()]) if bar else []
        if groups and self.take(r"\|"):
            raise self.fail("brms's |ID| is not supported. Write (1 + x | group)")
        if not terms or not groups or () in groups:
            raise self.fail("write group-level terms as (1 + x | group)")
        self.order = outer
        return [Bar(terms, group, bar == "|") for group in groups]

    def brackets_ahead(self) -> list[tuple[re.Match, int]]:
        """The brackets and bars up to the close of the present bracket, with their depths."""
        found, depth = [], 1
        for match in re.finditer(r"`[^`]*`|[()|]", self.rest):
            depth += (match[0] == "(") - (match[0] == ")")
            found.append((match, depth))
            if depth == 0:
                return found
        raise self.fail("a bracket is never closed")

    def bar_ahead(self) -> bool:
        return any(match[0] == "|" and depth == 1 for match, depth in self.brackets_ahead())

    def variable(self) -> str:
        name = self.take(NAME)
        if not name:
            raise self.fail("expected a column's name, a call such as log(x), 0 or 1")
        if not name.startswith("`") and self.take(r"\("):
            refuse_unsupported(name)
            end = self.brackets_ahead()[-1][0].end()
            name, self.rest = f"{name}({self.rest[:end]}", self.rest[end:].lstrip()
        # One spelling for each variable, whatever its spaces and needless backticks.
        name = re.sub(r"`[^`]*`|\s+", lambda match: match[0].strip(), name)
        name = re.sub(r"`([^\W\d][\w.]*)`|`[^`]*`", lambda match: match[1] or match[0], name)
        self.order.append(name)
        return name

    def cross(self, left: list, right: list) -> list:
        if any(isinstance(item, Bar) or item == _NO_INTERCEPT for item in (*left, *right)):
            raise self.fail(
                "0 and group-level terms can only be added with +, and cannot be part of an "
                "interaction"
            )
        return self.bounded(
            [tuple(sorted({*a, *b}, key=self.order.index)) for a in left for b in right]
        )

    def bounded(self, items: list) -> list:
        if len(items := list(dict.fromkeys(items))) > MAX_TERMS:
            raise self.fail(f"it has over {MAX_TERMS} terms")
        return items
