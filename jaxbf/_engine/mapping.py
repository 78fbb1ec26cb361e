"""The one place that compiles kernels, and maps their lanes on to threads or ``vmap``."""

import functools
import gc
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from jaxbf._model import Cells, Density

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Kernel:
    """The work of one lane: ``fn(density, args, *lane_inputs, **options)``.

    Attributes
    ----------
    width
        Lanes in one call of the compiled program. More than one go under ``vmap``.
    effort
        The CPU compiler's optimisation level: low for a program that runs only briefly.
    """

    fn: Callable[..., Any]
    options: tuple[tuple[str, Any], ...] = ()
    width: int = 1
    effort: int = 1


@dataclass(frozen=True)
class Engine:
    """A device and a mapping. Arrays go in and come out as NumPy.

    Attributes
    ----------
    vectorized
        Whether cells and chains go under ``vmap``. Otherwise each is a call of its own, which
        on a CPU is faster: no chain waits for another's tree, and threads fill every core.
    """

    device: Any
    vectorized: bool
    threads: ThreadPoolExecutor

    @property
    def accelerated(self) -> bool:
        return self.device.platform != "cpu"

    def each(self, fn: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply a function on all cores."""
        items = list(items)
        if len(items) == 1:
            return [fn(items[0])]
        return list(self.threads.map(jax.enable_x64(True)(fn), items))

    def prepare(self, kernel: Kernel, cells: Cells, lanes: Any, start: bool = True) -> Any:
        """Start compiling in the background, unless that has been done for these shapes.

        Returns the future of the program. Without ``start`` it is only lowered.
        """
        cells = _canonical(kernel, cells)
        shapes = jax.tree.leaves(self._shapes(kernel, cells, lanes))
        varying = cells.varying if kernel.width > 1 else None
        key = (
            kernel,
            self.device,
            varying,
            jax.tree.structure(lanes),
            tuple((leaf.shape, leaf.dtype) for leaf in shapes),
        )
        programs = cells.density.programs
        if key not in programs or (isinstance(programs[key], Future) and programs[key].cancelled()):
            programs[key] = self.trace(kernel, cells, lanes).lower()
        if start and not isinstance(programs[key], Future):
            options = {} if self.accelerated else _cpu_options(kernel)
            programs[key] = self.threads.submit(programs[key].compile, options)
        return programs[key]

    def trace(self, kernel: Kernel, cells: Cells, lanes: Any) -> Any:
        """The kernel's program, traced and ready to lower for any platform."""
        cells = _canonical(kernel, cells)

        def lane_fn(args: tuple, lane: Any) -> Any:
            return kernel.fn(cells.density, args, *lane, **dict(kernel.options))

        axes = tuple(0 if at in cells.varying else None for at in range(len(cells.args)))
        program = (
            jax.vmap(batchable(cells.density, lane_fn), in_axes=(axes, 0))
            if kernel.width > 1
            else lane_fn
        )
        return jax.jit(program).trace(*self._shapes(kernel, cells, lanes))

    def run(
        self, kernel: Kernel, cells: Cells, lanes: Any, select: Callable[[Any], Any] = lambda x: x
    ) -> Any:
        """Run a kernel with one lane for each cell.

        Parameters
        ----------
        lanes
            The kernel's other inputs: a tuple of pytrees, with the lane as the leading axis.
        select
            Picks the outputs that are worth fetching from the device.
        """
        program = self.prepare(kernel, cells, lanes).result()
        cells = _canonical(kernel, cells)
        shared = {at: arg for at, arg in enumerate(cells.args) if at not in cells.varying}
        if cells.size > kernel.width:
            shared = jax.device_put(shared, self.device)
        leaves, structure = jax.tree.flatten(lanes)
        shapes, result_structure = jax.tree.flatten(select(program.out_info))
        skip = int(kernel.width > 1)
        results = [np.empty((cells.size, *leaf.shape[skip:]), leaf.dtype) for leaf in shapes]

        def call(start: int) -> None:
            stop = min(start + kernel.width, cells.size)
            rows: Any = slice(start, stop) if skip else start
            if stop - start < kernel.width:
                rows = np.minimum(np.arange(start, start + kernel.width), stop - 1)
            args = tuple(
                shared[at] if at in shared else arg[rows] for at, arg in enumerate(cells.args)
            )
            outputs = program(args, jax.tree.unflatten(structure, [leaf[rows] for leaf in leaves]))
            for result, output in zip(results, jax.tree.leaves(select(outputs)), strict=True):
                result[start:stop] = np.asarray(output)[: stop - start] if skip else output

        starts = range(0, cells.size, kernel.width)
        if cells.density.lapack_ndim > 2:
            # The model batches LAPACK calls itself: see `batchable`.
            for start in starts:
                call(start)
        else:
            self.each(call, starts)
        return jax.tree.unflatten(result_structure, results)

    def _shapes(self, kernel: Kernel, cells: Cells, lanes: Any) -> tuple[tuple, Any]:
        lead = (kernel.width,) if kernel.width > 1 else ()

        def shape(array: np.ndarray, per_lane: bool = True) -> Any:
            extent = (*lead, *array.shape[1:]) if per_lane else array.shape
            return jax.ShapeDtypeStruct(extent, array.dtype)

        args = tuple(shape(arg, at in cells.varying) for at, arg in enumerate(cells.args))
        return args, jax.tree.map(shape, lanes)


def batchable(density: Density, fn: Callable[..., Any]) -> Callable[..., Any]:
    """A function of a density, made safe to put under ``vmap``.

    On a CPU, a batched LAPACK call hands its matrices to XLA's thread pool and waits for them,
    from a thread of that pool. As many such calls at once as there are cores never return, so
    densities with linear algebra are mapped one point after another.
    """

    def one_by_one(*args: Any) -> Any:
        # A custom batching rule cannot close over tracers, so they become its arguments.
        closed, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
        flat_fn = jax.custom_batching.sequential_vmap(
            functools.partial(jax.core.eval_jaxpr, closed.jaxpr)
        )
        return jax.tree.unflatten(
            jax.tree.structure(shapes), flat_fn(list(closed.consts), *jax.tree.leaves(args))
        )

    return one_by_one if density.lapack_ndim and _default_device().platform == "cpu" else fn


def _default_device() -> Any:
    device = jax.default_device.value or jax.devices()[0]
    return jax.devices(device)[0] if isinstance(device, str) else device


def _cpu_options(kernel: Kernel) -> dict[str, Any]:
    options: dict[str, Any] = {"xla_backend_optimization_level": kernel.effort}
    if jax.__version_info__ < (0, 11):
        # The older code generator, where it still exists, compiles in about half the time.
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def _canonical(kernel: Kernel, cells: Cells) -> Cells:
    """Give every lane its own scalars, so that one program serves whichever of them vary."""
    scalars = {at for at, arg in enumerate(cells.args) if arg.ndim == 0 and kernel.width > 1}
    args = tuple(
        np.broadcast_to(arg, cells.size) if at in scalars else arg
        for at, arg in enumerate(cells.args)
    )
    return replace(cells, args=args, varying=cells.varying | scalars)


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def open_engine(chain_method: str | None = None) -> Iterator[Engine]:
    """The scope of one public call: float64, JAX's default device, and a thread for each core."""
    device = _default_device()
    vectorized = chain_method == "vectorized" if chain_method else device.platform != "cpu"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = ThreadPoolExecutor(cores, thread_name_prefix="jaxbf")
    thresholds = gc.get_threshold()
    try:
        # Tracing makes objects so fast that full collections would take a tenth of a first call.
        gc.set_threshold(20_000, *thresholds[1:])
        # The threads already fill the cores, and those of BLAS would spin against them.
        with jax.enable_x64(True), _blas().limit(limits=1, user_api="blas"):
            yield Engine(device, vectorized, threads)
    finally:
        gc.set_threshold(*thresholds)
        threads.shutdown(cancel_futures=True)
