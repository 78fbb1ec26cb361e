"""The one place that compiles kernels, and maps lanes on to threads, ``vmap`` and devices."""

import functools
import gc
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from threadpoolctl import ThreadpoolController

from jaxbf._engine.clock import Clock, OutOfTime
from jaxbf._engine.devices import batchable, default_device
from jaxbf._errors import ModelError
from jaxbf._model import Cells, Density
from jaxbf._processes import require_own_backend

Item = TypeVar("Item")
Result = TypeVar("Result")

_SPLIT, _WHOLE = PartitionSpec("lanes"), PartitionSpec()
_CALLS_IN_FLIGHT = 2
_CPU_BYTES = 2**29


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

    def halved(self) -> "Kernel | None":
        """The same work in half the memory, or ``None`` if it cannot be split further."""
        if self.width > 1:
            return replace(self, width=self.width // 2)
        options = dict(self.options)
        if options.get("batch_size", 1) == 1:
            return None
        return replace(
            self, options=tuple((options | {"batch_size": options["batch_size"] // 2}).items())
        )


@dataclass(frozen=True)
class Engine:
    """Devices and a mapping. Arrays go in and come out as NumPy.

    Attributes
    ----------
    devices
        Each call of a program is sharded over them, lanes side by side.
    vectorized
        Whether cells and chains go under ``vmap``. Otherwise each is a call of its own, which
        on a CPU is faster: no chain waits for another's tree, and threads fill every core.
    """

    devices: tuple[Any, ...]
    vectorized: bool
    threads: ThreadPoolExecutor
    num_threads: int
    clock: Clock
    _shrunk: dict[tuple[Kernel, Density], Kernel] = field(default_factory=dict)

    @property
    def accelerated(self) -> bool:
        return self.devices[0].platform != "cpu"

    @functools.cached_property
    def memory(self) -> int:
        """The bytes that one call of a program may take on each device."""
        limit = (self.devices[0].memory_stats() or {}).get("bytes_limit")
        return limit // (2 * _CALLS_IN_FLIGHT) if limit else _CPU_BYTES

    def each(self, fn: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Apply a function on all cores."""
        items = list(items)
        if len(items) == 1:
            return [fn(items[0])]
        futures = [self.threads.submit(jax.enable_x64(True)(fn), item) for item in items]
        # After a failure, nothing is left running to hold memory or write to a result.
        wait(futures)
        return [future.result() for future in futures]

    def prepare(self, kernel: Kernel, cells: Cells, lanes: Any) -> Any:
        """Start compiling in the background, unless that has been done for these shapes.

        Returns the future of the program.
        """
        cells = self._canonical(kernel, cells)
        shapes = jax.tree.leaves(self._shapes(kernel, cells, lanes))
        varying = cells.varying if self._span(kernel) > 1 else None
        key = (
            kernel,
            self.devices,
            varying,
            jax.tree.structure(lanes),
            tuple((leaf.shape, leaf.dtype) for leaf in shapes),
        )
        programs = cells.density.programs
        if key not in programs or programs[key].cancelled():
            options = {} if self.accelerated else _cpu_options(kernel)
            lowered = self.trace(kernel, cells, lanes).lower()
            programs[key] = self.threads.submit(_compile, lowered, options)
        return programs[key]

    def trace(self, kernel: Kernel, cells: Cells, lanes: Any) -> Any:
        """The kernel's program, traced and ready to lower for any platform."""
        cells = self._canonical(kernel, cells)
        own = [at in cells.varying for at in range(len(cells.args))]

        def lane_fn(args: tuple, lane: Any) -> Any:
            return kernel.fn(cells.density, args, *lane, **dict(kernel.options))

        def lone_fn(args: tuple, lane: Any) -> Any:
            args = tuple(arg[0] if varies else arg for arg, varies in zip(args, own, strict=True))
            return jax.tree.map(
                lambda x: x[None], lane_fn(args, jax.tree.map(lambda x: x[0], lane))
            )

        program: Any = lane_fn
        if kernel.width > 1:
            axes = tuple(0 if varies else None for varies in own)
            program = jax.vmap(batchable(cells.density, lane_fn), in_axes=(axes, 0))
        if len(self.devices) > 1:
            program = jax.shard_map(
                program if kernel.width > 1 else lone_fn,
                mesh=self._mesh,
                in_specs=(tuple(_SPLIT if varies else _WHOLE for varies in own), _SPLIT),
                out_specs=_SPLIT,
                check_vma=False,
            )
        return jax.jit(program).trace(*self._shapes(kernel, cells, lanes))

    def run(
        self, kernel: Kernel, cells: Cells, lanes: Any, select: Callable[[Any], Any] = lambda x: x
    ) -> Any:
        """Run a kernel with one lane for each cell, in calls that are halved until they fit.

        Parameters
        ----------
        lanes
            The kernel's other inputs: a tuple of pytrees, with the lane as the leading axis.
        select
            Picks the outputs that are worth fetching from the device.
        """
        while True:
            fitted = self._shrunk.get((kernel, cells.density), kernel)
            smaller = fitted.halved()
            self.clock.check()
            try:
                compiling = self.prepare(fitted, cells, lanes)
                if not wait([compiling], self.clock.timeout).done:
                    raise OutOfTime
                program, num_bytes = compiling.result()
                if num_bytes <= self.memory or smaller is None:
                    return self._call(program, fitted, cells, lanes, select)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    _blame_the_model(error)
                    raise
                if smaller is None:
                    raise MemoryError(
                        f"One chain of this model does not fit in the memory of {self.devices[0]}. "
                        "Free that device, or use a larger one."
                    ) from error
            self._shrunk[kernel, cells.density] = smaller

    def _call(
        self, program: Any, kernel: Kernel, cells: Cells, lanes: Any, select: Callable[[Any], Any]
    ) -> Any:
        cells, span = self._canonical(kernel, cells), self._span(kernel)
        shared = {at: arg for at, arg in enumerate(cells.args) if at not in cells.varying}
        if cells.size > span:
            shared = jax.device_put(shared, self._sharding(_WHOLE))
        leaves, structure = jax.tree.flatten(lanes)
        shapes, result_structure = jax.tree.flatten(select(program.out_info))
        skip = int(span > 1)
        results = [np.empty((cells.size, *leaf.shape[skip:]), leaf.dtype) for leaf in shapes]
        # Batched LAPACK calls may not overlap: see `batchable`.
        most = _CALLS_IN_FLIGHT if self.accelerated else self.num_threads
        slots = threading.Semaphore(1 if cells.density.lapack_ndim > 2 else most)

        def call(start: int) -> None:
            stop = min(start + span, cells.size)
            rows: Any = slice(start, stop) if skip else start
            if stop - start < span:
                rows = np.minimum(np.arange(start, start + span), stop - 1)
            args = tuple(
                shared[at] if at in shared else arg[rows] for at, arg in enumerate(cells.args)
            )
            with slots:
                self.clock.check()
                outputs = program(args, jax.tree.unflatten(structure, [x[rows] for x in leaves]))
                for result, output in zip(results, jax.tree.leaves(select(outputs)), strict=True):
                    result[start:stop] = np.asarray(output)[: stop - start] if skip else output

        self.each(call, range(0, cells.size, span))
        return jax.tree.unflatten(result_structure, results)

    def _span(self, kernel: Kernel) -> int:
        return kernel.width * len(self.devices)

    @functools.cached_property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.devices), ("lanes",))

    def _sharding(self, spec: PartitionSpec) -> Any:
        # A lone device is the default one, for as long as the engine is open.
        return NamedSharding(self._mesh, spec) if len(self.devices) > 1 else None

    def _shapes(self, kernel: Kernel, cells: Cells, lanes: Any) -> tuple[tuple, Any]:
        lead = (self._span(kernel),) if self._span(kernel) > 1 else ()
        split, whole = self._sharding(_SPLIT), self._sharding(_WHOLE)

        def shape(array: np.ndarray, per_lane: bool = True) -> Any:
            extent = (*lead, *array.shape[1:]) if per_lane else array.shape
            return jax.ShapeDtypeStruct(extent, array.dtype, sharding=split if per_lane else whole)

        args = tuple(shape(arg, at in cells.varying) for at, arg in enumerate(cells.args))
        return args, jax.tree.map(shape, lanes)

    def _canonical(self, kernel: Kernel, cells: Cells) -> Cells:
        """Give every lane its own scalars, so that one program serves whichever of them vary."""
        if self._span(kernel) == 1:
            return cells
        scalars = {at for at, arg in enumerate(cells.args) if arg.ndim == 0}
        args = tuple(
            np.broadcast_to(arg, cells.size) if at in scalars else arg
            for at, arg in enumerate(cells.args)
        )
        return replace(cells, args=args, varying=cells.varying | scalars)


def _blame_the_model(error: Exception) -> None:
    """Raise if a program failed because the model's own code did, as a Diffrax solver can."""
    if reasons := re.findall(r"_EquinoxRuntimeError: (.*)", str(error)):
        raise ModelError(
            f"The model raised an error at one of the parameter values tried: {reasons[-1]} If it "
            "comes from a Diffrax, Optimistix or Lineax solver, pass throw=False to that, so that "
            "a solve which fails gives the point zero density."
        ) from error
    if "Expected: float64, Actual: float32" in str(error):
        raise ModelError(
            "The model has a callback, which JAX runs on a thread of its own, in float32. Call "
            "numpyro.enable_x64() at the start of the program."
        ) from error


def _compile(lowered: Any, options: dict[str, Any]) -> tuple[Any, int]:
    """A program, and the bytes that a call of it takes on each device."""
    program = lowered.compile(options)
    if (use := program.memory_analysis()) is None:
        # Some backends do not say. Running out of memory then shows when the program is called.
        return program, 0
    return program, use.temp_size_in_bytes + use.argument_size_in_bytes + use.output_size_in_bytes


def _cpu_options(kernel: Kernel) -> dict[str, Any]:
    options: dict[str, Any] = {"xla_backend_optimization_level": kernel.effort}
    if jax.__version_info__ < (0, 11):
        # The older code generator, where it still exists, compiles in about half the time.
        options["xla_cpu_use_fusion_emitters"] = False
    return options


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def open_engine(
    chain_method: str | None = None, devices: Sequence[Any] = (), max_seconds: float | None = None
) -> Iterator[Engine]:
    """The scope of one public call: float64, the devices, and a thread for each core."""
    require_own_backend()
    clock = Clock(max_seconds)
    devices = tuple(devices) or (default_device(),)
    vectorized = chain_method == "vectorized" if chain_method else devices[0].platform != "cpu"
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = ThreadPoolExecutor(cores, thread_name_prefix="jaxbf")
    thresholds = gc.get_threshold()
    try:
        # Tracing makes objects so fast that full collections would take a tenth of a first call.
        gc.set_threshold(20_000, *thresholds[1:])
        # The threads already fill the cores, and those of BLAS would spin against them.
        with (
            jax.enable_x64(True),
            jax.default_device(devices[0]),
            _blas().limit(limits=1, user_api="blas"),
        ):
            yield Engine(devices, vectorized, threads, cores or 1, clock)
    finally:
        gc.set_threshold(*thresholds)
        # A compilation cannot be stopped, so a late call leaves it to finish in the background.
        threads.shutdown(wait=not clock.is_late, cancel_futures=True)
