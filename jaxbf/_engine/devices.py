"""Which devices a call uses, and what is safe to batch on them."""

import functools
from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax

from jaxbf._model import Density
from jaxbf._model.graph import lapack_ndim


def default_device() -> Any:
    """The device that JAX would use."""
    device = jax.default_device.value or jax.local_devices()[0]
    return jax.local_devices(backend=device)[0] if isinstance(device, str) else device


def read_devices(devices: Any) -> tuple[tuple[Any, ...], bool]:
    """This process's devices for a sweep, and whether other processes take part."""
    local = jax.local_devices()
    if devices is None:
        chosen = [default_device()] if jax.default_device.value else local
        return tuple(chosen), jax.process_count() > 1
    if isinstance(devices, Integral) and 1 <= int(devices) <= len(local):
        return tuple(local[: int(devices)]), False
    given = list(devices) if isinstance(devices, list | tuple) else [devices]
    if all(isinstance(device, jax.Device) for device in given):
        own = tuple(dict.fromkeys(d for d in given if d.process_index == jax.process_index()))
        num_processes = len({device.process_index for device in given})
        if len({device.platform for device in own}) == 1 and num_processes in (
            1,
            jax.process_count(),
        ):
            return own, num_processes > 1
    raise ValueError(
        f"devices={devices!r}: give a number from 1 to {len(local)}, or a list of JAX devices of "
        "one kind, from this process or from every process."
    )


def batchable(density: Density, fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function of a density, made safe to put under ``vmap``."""
    return without_batched_lapack(fn) if density.lapack_ndim else fn


def without_batched_lapack(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function that, on a CPU, is mapped one row after another if it has linear algebra.

    There a batched LAPACK call hands its matrices to XLA's thread pool and waits for them, from
    a thread of that pool. As many such calls at once as there are cores never return.
    """

    def safe_fn(*args: Any) -> Any:
        # A custom batching rule cannot close over tracers, so they become its arguments.
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        flat_fn = functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
        if lapack_ndim(closed.eqns):
            flat_fn = jax.custom_batching.sequential_vmap(flat_fn)
        return jax.tree.unflatten(
            jax.tree.structure(shapes), flat_fn(list(closed.consts), *jax.tree.leaves(args))
        )

    return safe_fn if default_device().platform == "cpu" else fn
