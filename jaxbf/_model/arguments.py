"""Between a function's arguments and inputs by name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxbf._errors import ModelError


def name_arguments(
    title: str, signature: inspect.Signature, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """Every argument of a call by its name, defaulted ones too."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ModelError(f"The arguments do not fit {title}{signature}: {error}.") from None
    bound.apply_defaults()
    values = dict(bound.arguments)
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            values.update(values.pop(name))
    return values


def call_by_name(fn: Callable[..., Any], signature: inspect.Signature, values: Mapping) -> Any:
    """Call a function with what `name_arguments` gave, by position where it must be."""
    keywords, positional = dict(values), []
    parameters = signature.parameters.values()
    spread = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    for parameter in parameters:
        if parameter.kind is parameter.VAR_POSITIONAL:
            positional.extend(keywords.pop(parameter.name))
        elif parameter.kind is parameter.POSITIONAL_ONLY or (
            spread and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ):
            positional.append(keywords.pop(parameter.name))
    return fn(*positional, **keywords)
