"""Notice a process that was forked after JAX had started, in which every computation hangs."""

import os

from jax._src.xla_bridge import backends_are_initialized

_had_started = _forked_after_start = False


def _before_fork() -> None:
    # Asking takes a lock, which in the child might be held for ever.
    global _had_started
    _had_started = _forked_after_start or backends_are_initialized()


def _after_fork() -> None:
    global _forked_after_start
    _forked_after_start = _had_started


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


def require_own_backend() -> None:
    """Raise if this process has inherited JAX's backend without its threads."""
    if _forked_after_start:
        raise RuntimeError(
            "This process was forked from one that had already computed with JAX, "
            "and JAX would hang here. Start the workers with "
            'multiprocessing.get_context("spawn"), or create the pool before any computation.'
        )
