"""Arithmetic in formulas, priors and conditions. It is parsed, and never run as code."""

import ast
import operator
import re
import unicodedata
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from jaxbf._errors import ModelError, suggest

NAME = r"`[^`]+`|[^\W\d][\w.]*"
NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_MAX_LENGTH, _MAX_DEPTH = 4000, 20
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}


def normalise(name: Any) -> str:
    """A name without outer spaces, and with accents in one encoding."""
    return unicodedata.normalize("NFC", str(name)).strip()


def require_modest(text: Any, what: str) -> str:
    """The text, normalised, if it is of a size that can be parsed at once."""
    if not isinstance(text, str):
        raise ModelError(f"The {what} must be a string, but is {text!r}.")
    depth = np.cumsum([(letter in "([") - (letter in ")]") for letter in text[:_MAX_LENGTH]])
    if len(text) > _MAX_LENGTH or depth.max(initial=0) > _MAX_DEPTH:
        raise ModelError(
            f"The {what} is over {_MAX_LENGTH} characters long, or {_MAX_DEPTH} brackets deep. "
            "Simplify it."
        )
    return normalise(text)


class Expression(NamedTuple):
    """A parsed expression. R's names can hold dots and spaces, so the tree has their numbers."""

    text: str
    node: Any
    names: tuple[str, ...]

    @property
    def name(self) -> str | None:
        """The name, if the expression is nothing else."""
        return self.names[int(self.node.id[1:])] if isinstance(self.node, ast.Name) else None

    def call(self) -> tuple[str | None, list["Expression"], dict[str, "Expression"]]:
        """The function's name and its arguments, if the expression is a call."""
        if not isinstance(self.node, ast.Call):
            return None, [], {}
        keywords = {
            self.names[int(k.arg[1:])] if k.arg else "": self._replace(node=k.value)
            for k in self.node.keywords
        }
        return (
            self._replace(node=self.node.func).name,
            [self._replace(node=a) for a in self.node.args],
            keywords,
        )

    def evaluate(self, look_up: Callable[[str], Any], functions: Mapping[str, Callable]) -> Any:
        """The value, given those of the names and some functions of one argument."""
        node = self.node

        def part(child: Any) -> Any:
            return self._replace(node=child).evaluate(look_up, functions)

        function, arguments, keywords = self.call()
        if self.name is not None:
            return look_up(self.name)
        if isinstance(node, ast.Constant) and isinstance(node.value, float):
            return np.float64(node.value)
        try:
            fn = None if function is None else functions[function]
        except KeyError:
            raise ModelError(
                f"In {self.text!r}, the function {function!r} is unknown. "
                f"{suggest(str(function), functions)}"
            ) from None
        with np.errstate(all="ignore"):
            if fn is not None and len(arguments) == 1 and not keywords:
                return fn(part(arguments[0].node))
            if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](part(node.left), part(node.right))
            if isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
                return _OPERATORS[type(node.op)](part(node.operand))
        raise ModelError(
            f"Cannot compute {self.text!r}. Use numbers, names, + - * / ^ and functions of one "
            "argument."
        )


def parse_expression(
    text: str, symbols: Mapping[str, str] = MappingProxyType({"=": "="}), name: str = NAME
) -> Expression:
    """Parse arithmetic and calls in R's spelling. ``symbols`` maps further ones to Python's."""
    names: list[str] = []
    symbols = {"^": "**", **{sign: sign for sign in "+-*/(),"}, **symbols}

    def translate(match: re.Match) -> str:
        if match["number"]:
            return f" {min(float(match['number']), 1e308)!r} "
        if match["other"]:
            return symbols.get(match["other"], "$")
        names.append(normalise(match[0].strip("`\"'")))
        return f" n{len(names) - 1} "

    tokens = rf"(?P<number>{NUMBER})|{name}|\"[^\"]*\"|'[^']*'|(?P<other>[<>=!]=|&&|\|\||\S)"
    source = " ".join(re.sub(tokens, translate, text).split())
    try:
        # So many operators would overflow the stack of any recursive reader.
        node = (
            ast.parse(source, mode="eval").body
            if len(re.findall(r"[-+*/[]|not|\) ?\(", source)) < 100
            else None
        )
    except SyntaxError:
        node = None
    if node is None:
        raise ModelError(f"Cannot read {text!r}. Check its brackets, commas and operators.")
    return Expression(text, node, tuple(names))
