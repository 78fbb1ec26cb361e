"""BlackJAX, imported when it is first needed.

Importing it starts JAX's backend, after which a process can no longer be forked.
"""

import functools
from typing import Any

import jax


@functools.cache
def blackjax() -> Any:
    """The package."""
    # The first need arises inside a trace, which the arrays made at import must not belong to.
    with jax.ensure_compile_time_eval():
        import blackjax as package

    return package
