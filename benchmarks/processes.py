"""Time a generator in a process of its own, so that its first item includes the cold start."""

import contextlib
import importlib
import json
import os
import platform
import resource
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path


def peak_gib():
    """The most memory that this process, or any one of its children, has held."""
    kinds = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    peak = max(resource.getrusage(kind).ru_maxrss for kind in kinds)
    return peak / (2**30 if sys.platform == "darwin" else 2**20)


def measure(
    module, function, *args, least=2, most=40, seconds=15, limit=None, folder=None, **kwargs
):
    """Each item of ``module.function(*args, **kwargs)``, with its ``seconds`` and ``peak``.

    It takes at least ``least`` items, and up to ``most`` while the later ones have taken less than
    ``seconds``. At ``limit`` seconds the process is stopped, and the items so far are returned.
    With ``folder`` the code is that of the checkout there.
    """
    order = json.dumps([module, function, args, kwargs, least, most, seconds])
    # As text, this file runs in any checkout, and imports from the folder that it is run in.
    command = [sys.executable, "-c", Path(__file__).read_text("utf-8"), order]
    start = time.time()
    options = {"stdout": subprocess.PIPE, "text": True, "process_group": 0, "cwd": folder}
    with subprocess.Popen(command, **options) as worker:
        try:
            output = worker.communicate(timeout=limit)[0]
            if worker.returncode:
                raise subprocess.CalledProcessError(worker.returncode, command)
        except subprocess.TimeoutExpired:
            os.killpg(worker.pid, signal.SIGKILL)
            output = worker.communicate()[0]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)
    items = [json.loads(line) for line in output.splitlines()]
    for item in items:
        item["seconds"], start = item["time"] - start, item["time"]
    return items


def machine():
    """A line on the hardware and the versions."""
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration), open("/proc/cpuinfo") as lines:
        processor = next(line.split(":")[1].strip() for line in lines if "model name" in line)
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "numpyro", "blackjax"))
    return f"{processor}, {os.cpu_count()} cores. Python {platform.python_version()}, {packages}."


def _work(module, function, args, kwargs, least, most, seconds):
    times = []
    for item in getattr(importlib.import_module(module), function)(*args, **kwargs):
        times.append(time.time())
        print(json.dumps(item | {"time": times[-1], "peak": peak_gib()}), flush=True)
        if len(times) >= most or (len(times) >= least and times[-1] - times[0] > seconds):
            return


if __name__ == "__main__":
    _work(*json.loads(sys.argv[1]))
