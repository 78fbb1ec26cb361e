"""A condition's text as comparisons of scalars with zero, and as disjoint cases of those."""

import ast
import itertools
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxbf._errors import ModelError, suggest
from jaxbf._model.expressions import NAME, Expression, parse_expression, require_modest

MAX_COMPARISONS, MAX_CASES = 128, 32
_MAX_ABSOLUTES = 4
_SYMBOLS = {"&": " and ", "&&": " and ", "|": " or ", "||": " or ", "!": " not ", "~": " not "}
_SYMBOLS |= {"=": "==", "==": "==", "<": "<", "<=": "<=", ">": ">", ">=": ">=", "[": "[", "]": "]"}
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow"}
_FUNCTIONS = "abs", "exp", "log", "sqrt"
_GRAMMAR = (
    "Write comparisons such as 'a < b < c', 'abs(a - b) > 0.1' or 'theta[0] = theta[1]', joined "
    "by & and |, with `backticks` around a name that has spaces."
)


@dataclass(frozen=True, eq=False)
class Node:
    """A scalar, or a statement about scalars.

    A scalar is a ``number``, a ``name`` with a flat index, an ``entry`` of the vector of
    parameters, or an operator or function of scalars. One that is marked ``inclusive`` counts as
    positive at 0 too. A statement is that a scalar is ``positive``
    or ``zero``, or that ``all`` or ``any`` of some statements hold.
    """

    kind: str
    parts: tuple

    @property
    def children(self) -> tuple["Node", ...]:
        return () if self.kind in ("number", "name", "entry") else self.parts

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()


def node(kind: str, *parts: Any) -> Node:
    return Node(kind, parts)


def number(value: float) -> Node:
    return node("number", np.float64(value))


def evaluate(tree: Node, leaf_fn: Callable[[Node], Any], xp: Any, memo: dict[Node, Any]) -> Any:
    """A scalar's value, or how far a statement is from holding, which is 0 where it does."""
    if tree not in memo:
        values = [evaluate(child, leaf_fn, xp, memo) for child in tree.children]
        if not values:
            memo[tree] = tree.parts[0] if tree.kind == "number" else leaf_fn(tree)
        elif tree.kind == "inclusive":
            memo[tree] = values[0] + 1e-300
        elif tree.kind == "positive":
            memo[tree] = xp.where(values[0] > 0, 0, xp.nan_to_num(xp.abs(values[0]), nan=1) + 1e-99)
        elif tree.kind in ("all", "any"):
            stacked = xp.stack(xp.broadcast_arrays(*values))
            memo[tree] = stacked.sum(axis=0) if tree.kind == "all" else stacked.min(axis=0)
        else:
            memo[tree] = getattr(xp if tree.kind in _FUNCTIONS else operator, tree.kind)(*values)
    return memo[tree]


def parse_condition(text: Any) -> Expression:
    """Parse a condition, before the model's names are known."""
    text = require_modest(text, "condition")
    try:
        # brms's names of interactions have colons.
        return parse_expression(text, _SYMBOLS, NAME + r"(?::[\w.]+)*")
    except ModelError:
        raise ModelError(f"Cannot read the condition {text!r}. {_GRAMMAR}") from None


def names_in(condition: Expression) -> list[str]:
    """The names of the sites and inputs in a condition."""
    nodes = list(ast.walk(condition.node))
    called = [each.func for each in nodes if isinstance(each, ast.Call)]
    found = [each for each in nodes if isinstance(each, ast.Name) and each not in called]
    return list(dict.fromkeys(str(condition._replace(node=each).name) for each in found))


def read_statements(
    condition: Expression, shapes: Mapping[str, tuple[int, ...]], sites: Collection[str]
) -> list[Node]:
    """The statements that must all hold. An array is compared entry by entry."""

    def fail(cause: str) -> ModelError:
        return ModelError(f"In the condition {condition.text!r}, {cause}")

    def each(kind: str, *arrays: np.ndarray) -> np.ndarray:
        try:
            size = np.broadcast(*arrays).size
        except ValueError:
            sizes = " and ".join(str(array.shape) for array in arrays)
            raise fail(
                f"arrays of the shapes {sizes} cannot be combined. Pick single entries, as in "
                "name[0]."
            ) from None
        require_few(size)
        return np.asarray(np.frompyfunc(lambda *x: Node(kind, x), len(arrays), 1)(*arrays))

    def require_few(count: int) -> None:
        if count > MAX_COMPARISONS:
            raise fail(f"there are over {MAX_COMPARISONS} comparisons. Test fewer parameters.")

    def entries(part: Any, index: Any) -> np.ndarray:
        name = str(condition._replace(node=part).name)
        flat = np.arange(np.prod(shapes[name], dtype=int)).reshape(shapes[name])
        try:
            given = np.atleast_1d(() if index is None else ast.literal_eval(index))
            chosen = flat[tuple(int(at) if at % 1 == 0 else at for at in given.tolist())]
        except (IndexError, ValueError, TypeError):
            raise fail(
                f"{name!r} has the shape {shapes[name]}, and its index does not fit that. Indices "
                "are whole numbers that start at 0."
            ) from None
        require_few(chosen.size)
        return np.asarray(np.frompyfunc(lambda at: node("name", name, at), 1, 1)(chosen))

    def scalars(part: Any) -> np.ndarray:
        function, arguments, keywords = condition._replace(node=part).call()
        if isinstance(part, ast.Name):
            return entries(part, None)
        if isinstance(part, ast.Subscript) and isinstance(part.value, ast.Name):
            return entries(part.value, part.slice)
        if isinstance(part, ast.Constant) and isinstance(part.value, float):
            return np.array(number(part.value))
        if isinstance(part, ast.BinOp) and type(part.op) in _OPERATORS:
            return each(_OPERATORS[type(part.op)], scalars(part.left), scalars(part.right))
        if isinstance(part, ast.UnaryOp) and isinstance(part.op, ast.USub | ast.UAdd):
            return each("neg" if isinstance(part.op, ast.USub) else "pos", scalars(part.operand))
        if function in _FUNCTIONS and len(arguments) == 1 and not keywords:
            return each(function, scalars(arguments[0].node))
        if function is not None and function not in _FUNCTIONS:
            raise fail(f"the function {function!r} is unknown. {suggest(function, _FUNCTIONS)}")
        raise fail(f"one side of a comparison is not arithmetic. {_GRAMMAR}")

    def statement(part: Any) -> Node:
        if isinstance(part, ast.BoolOp):
            kind = "all" if isinstance(part.op, ast.And) else "any"
            return node(kind, *map(statement, part.values))
        if isinstance(part, ast.UnaryOp) and isinstance(part.op, ast.Not):
            # A lone alternative marks what is no longer required outright.
            return node("any", negate(statement(part.operand)))
        if not isinstance(part, ast.Compare):
            raise fail(f"a comparison is missing. {_GRAMMAR}")
        sides, found = [scalars(side) for side in (part.left, *part.comparators)], []
        for sign, pair in zip(part.ops, itertools.pairwise(sides), strict=True):
            gaps = each("sub", *(pair[::-1] if isinstance(sign, ast.Lt | ast.LtE) else pair))
            gaps = each("inclusive", gaps) if isinstance(sign, ast.LtE | ast.GtE) else gaps
            found += [*each("zero" if isinstance(sign, ast.Eq) else "positive", gaps).flat]
        if not found:
            raise fail("an array has no entries. Check the model's inputs.")
        return node("all", *found)

    statements = list(_required(statement(condition.node)))
    require_few(sum(x.kind in ("positive", "zero") for own in statements for x in own.walk()))
    for own in statements:
        if own.kind == "zero" and _degree(own.parts[0], sites) > 1:
            raise fail(
                "an equality is not linear in the parameters, so the Bayes factor would depend on "
                "how it is written (the Borel-Kolmogorov paradox). Use a linear equality, such as "
                "'a = 2 * b', or test a narrow interval."
            )
        if own.kind != "zero" and any(part.kind == "zero" for part in own.walk()):
            raise fail(
                "an equality is negated or is one of several alternatives joined by |. Its prior "
                "probability is 0, so it would have no effect there. Make a separate model for "
                "each hypothesis, and use jaxbf.compare."
            )
    return statements


def _required(statement: Node) -> Iterator[Node]:
    for part in statement.parts if statement.kind == "all" else [statement]:
        yield from _required(part) if part.kind == "all" else [part]


def _degree(tree: Node, sites: Collection[str]) -> int:
    """0 for a constant, 1 for a linear function of the sites, and more for any other."""
    degrees = [_degree(child, sites) for child in tree.children]
    if not degrees:
        return int(tree.kind == "name" and tree.parts[0] in sites)
    if tree.kind in ("add", "sub", "neg", "pos"):
        return max(degrees)
    if tree.kind in ("mul", "truediv"):
        return degrees[0] + degrees[1] * (1 if tree.kind == "mul" else 2)
    return 2 * max(degrees)


def negate(statement: Node) -> Node:
    """The opposite statement. An equality is left as it is."""
    if statement.kind == "positive":
        (scalar,) = statement.parts
        if scalar.kind == "inclusive":
            return node("positive", node("neg", *scalar.parts))
        return node("positive", node("inclusive", node("neg", scalar)))
    if statement.kind == "zero":
        return statement
    return node("any" if statement.kind == "all" else "all", *map(negate, statement.parts))


def split_cases(
    statements: Sequence[Node], positive: Collection[str]
) -> tuple[list[list[Node]], list[Node]]:
    """Disjoint cases, each a list of scalars that are above 0, and what would make too many.

    ``positive`` names the sites that are known to be so.
    """
    cases: list[list[Node]] = [[]]
    rest = []
    for statement in statements:
        try:
            cases = _crossed([cases, _cases(statement, positive)])
        except OverflowError:
            rest.append(statement)
    return cases, rest


def _crossed(factors: Sequence[list[list[Node]]]) -> list[list[Node]]:
    if np.prod([float(len(own)) for own in factors]) > MAX_CASES:
        raise OverflowError
    return [list(itertools.chain(*choice)) for choice in itertools.product(*factors)]


def _cases(statement: Node, positive: Collection[str]) -> list[list[Node]]:
    if statement.kind == "positive":
        return _without_absolutes(statement.parts[0], positive)
    if statement.kind == "all":
        return _crossed([_cases(part, positive) for part in statement.parts])
    found: list[list[Node]] = []
    for at, part in enumerate(statement.parts):
        found += _cases(node("all", *map(negate, statement.parts[:at]), part), positive)
        found = _crossed([found])
    return found


def _without_absolutes(tree: Node, positive: Collection[str]) -> list[list[Node]]:
    absolutes = [part for part in tree.walk() if part.kind == "abs"]
    if not 0 < len(absolutes) <= _MAX_ABSOLUTES:
        return [[tree]]
    signed = [absolutes[0].parts[0], node("neg", *absolutes[0].parts)]
    either = [_without_absolutes(_replaced(tree, absolutes[0], x), positive) for x in signed]
    if _direction(tree, absolutes[0], positive) < 0:
        return _crossed(either)
    pairs = zip([node("inclusive", signed[0]), signed[1]], either, strict=True)
    return [case for x, own in pairs for case in _crossed([_without_absolutes(x, positive), own])]


def _replaced(tree: Node, old: Node, new: Node) -> Node:
    if tree is old or not tree.children:
        return new if tree is old else tree
    return node(tree.kind, *(_replaced(child, old, new) for child in tree.children))


def _direction(tree: Node, inner: Node, positive: Collection[str]) -> int:
    """1 or -1 if a scalar is known to rise or to fall with a part of it, and else 0."""
    if tree is inner:
        return 1
    at = next(at for at, child in enumerate(tree.children) if inner in child.walk())
    sign, other = _direction(tree.children[at], inner, positive), tree.children[at - 1]
    if tree.kind in ("add", "sub", "neg", "pos", "inclusive"):
        return -sign if (tree.kind, at) in (("neg", 0), ("sub", 1)) else sign
    is_positive = other.kind == "number" or (other.kind == "name" and other.parts[0] in positive)
    return sign * (is_positive and (tree.kind == "mul" or (tree.kind, at) == ("truediv", 0)))
