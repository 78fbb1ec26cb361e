"""The one place that compiles, and that calls programs on threads and devices."""

import functools
import gc
import operator
import os
import re
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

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
_SIGNATURE = operator.attrgetter("shape", "dtype")
_CALLS_IN_FLIGHT = 2
_CPU_BYTES = 2**29


@dataclass(frozen=True)
class Kernel:
    """One cell's work that returns to the host: ``fn(density, args, *inputs, **options)``.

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


class Compiling(NamedTuple):
    """The future of a program and of the bytes that a call takes, and its results' shapes."""

    future: Future
    results: Any


@dataclass(frozen=True)
class Engine:
    """Devices and a mapping.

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

    def compile(
        self, density: Density, name: Hashable, fn: Any, whole: tuple, split: tuple = ()
    ) -> Compiling:
        """Start compiling ``fn(*whole, *split)``, unless that is done for this name and shapes.

        The rows of ``split`` are dealt out to the devices.
        """
        leaves, structure = jax.tree.flatten((whole, split))
        key = name, self.devices, structure, *map(_SIGNATURE, leaves)
        if (found := density.programs.get(key)) is None or found.future.cancelled():
            lowered = self.trace(fn, whole, split).lower()
            options = _compiler_options(self.devices[0].platform, getattr(name, "effort", 1))
            found = Compiling(self.threads.submit(_compile, lowered, options), lowered.out_info)
            density.programs[key] = found
        return found

    def trace(self, fn: Any, whole: tuple, split: tuple) -> Any:
        """The program of `compile`, ready to lower for any platform."""
        specs = (*[_WHOLE] * len(whole), *[_SPLIT] * len(split))
        is_sharded = len(self.devices) > 1 and bool(split)
        if is_sharded:
            fn = jax.shard_map(
                fn, mesh=self._mesh, in_specs=specs, out_specs=_SPLIT, check_vma=False
            )

        def shapes(tree: Any, spec: PartitionSpec) -> Any:
            sharding = self._sharding(spec) if is_sharded else None
            return jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree
            )

        return jax.jit(fn).trace(*map(shapes, (*whole, *split), specs))

    def wait_for(self, compiling: Compiling) -> Any:
        """The program, once it is compiled."""
        self.clock.check()
        if not compiling.future.done() and not wait([compiling.future], self.clock.timeout).done:
            raise OutOfTime
        with _explaining_failures():
            return compiling.future.result()[0]

    def call(self, program: Any, *inputs: Any) -> Any:
        """A program's results, once they are there. Raises `MemoryError` if it does not fit."""
        self.clock.check()
        with _explaining_failures():
            results = program(*inputs)
            # A program's results all arrive together.
            jax.block_until_ready(jax.tree.leaves(results)[:1])
        return results

    def slots(self, density: Density) -> threading.Semaphore:
        """Limits the calls that run at once. Batched LAPACK calls may not overlap."""
        most = _CALLS_IN_FLIGHT if self.accelerated else self.num_threads
        return threading.Semaphore(1 if density.lapack_ndim > 2 else most)

    def to_device(self, tree: Any, is_split: bool = True) -> Any:
        """Arrays on the devices, with their rows dealt out or whole on each."""
        return jax.device_put(tree, self._sharding(_SPLIT if is_split else _WHOLE))

    def prepare(self, kernel: Kernel, cells: Cells, lanes: Any) -> Compiling:
        """Start compiling a kernel for the inputs of `run`."""
        span = self._span(kernel)

        def lane_fn(whole: dict, own: dict, lane: Any) -> Any:
            return kernel.fn(cells.density, in_order(whole, own), *lane, **dict(kernel.options))

        def program(whole: dict, *split: Any) -> Any:
            if kernel.width > 1:
                return jax.vmap(batchable(cells.density, functools.partial(lane_fn, whole)))(*split)
            results = lane_fn(whole, *jax.tree.map(lambda x: x[0], split))
            return jax.tree.map(lambda x: x[None], results)

        whole, own = cells.by_position()
        split = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((span, *x.shape[1:]), x.dtype), (own, lanes)
        )
        return self.compile(cells.density, kernel, program, (whole,), split)

    def run(
        self, kernel: Kernel, cells: Cells, lanes: Any, select: Callable[[Any], Any] = lambda x: x
    ) -> Any:
        """Run a kernel on NumPy arrays, a lane for each cell, in calls that are halved to fit.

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
            try:
                compiling = self.prepare(fitted, cells, lanes)
                program = self.wait_for(compiling)
                if compiling.future.result()[1] <= self.memory or smaller is None:
                    return self._call(program, fitted, cells, lanes, select)
            except MemoryError:
                if smaller is None:
                    raise
            self._shrunk[kernel, cells.density] = smaller

    def _call(
        self, program: Any, kernel: Kernel, cells: Cells, lanes: Any, select: Callable[[Any], Any]
    ) -> Any:
        (whole, own), span = cells.by_position(), self._span(kernel)
        if cells.size > span:
            whole = self.to_device(whole, is_split=False)
        leaves, structure = jax.tree.flatten((own, lanes))
        shapes, result_structure = jax.tree.flatten(select(program.out_info))
        results = [np.empty((cells.size, *leaf.shape[1:]), leaf.dtype) for leaf in shapes]
        slots = self.slots(cells.density)

        def call(start: int) -> None:
            stop = min(start + span, cells.size)
            rows: Any = slice(start, stop)
            if stop - start < span:
                rows = pad(np.arange(start, stop), span)
            with slots:
                outputs = self.call(
                    program, whole, *jax.tree.unflatten(structure, [x[rows] for x in leaves])
                )
                for result, output in zip(
                    results, jax.device_get(jax.tree.leaves(select(outputs))), strict=True
                ):
                    result[start:stop] = output[: stop - start]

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


def pad(rows: Any, length: int) -> Any:
    """Rows, and as many copies of the last as make up the length."""
    return rows if len(rows) == length else rows[np.minimum(np.arange(length), len(rows) - 1)]


def in_order(whole: dict, own: dict) -> tuple:
    """A density's arguments, from the two parts of `Cells.by_position`."""
    return tuple(arg for _, arg in sorted((whole | own).items()))


@contextmanager
def _explaining_failures() -> Iterator[None]:
    try:
        yield
    # After a program's first call, JAX raises the second kind.
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" in str(error):
            raise MemoryError(
                f"The chains of this model do not fit in the memory of {default_device()}. Free "
                "that device, use a larger one, or lower NUTS(num_chains=)."
            ) from error
        _blame_the_model(error)
        raise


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


def _compiler_options(platform: str, effort: int) -> dict[str, Any]:
    if platform != "cpu":
        # Trying out several versions of each matrix product takes longer than it saves.
        return {"xla_gpu_autotune_level": 0} if platform == "gpu" else {}
    options: dict[str, Any] = {"xla_backend_optimization_level": effort}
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
    # Threads fill the cores of a CPU, however many devices it has been cut into.
    devices = devices if vectorized else devices[:1]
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
