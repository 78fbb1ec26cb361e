from pathlib import Path

import jax
import matplotlib
import matplotlib.pyplot as plt
import pytest
from hypothesis import settings

from benchmarks.models import read_data

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=30)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """slow.txt names single cases that are left to `-m slow`, to keep the default run short."""
    listed = set((Path(__file__).parent / "slow.txt").read_text("utf-8").splitlines())
    for item in items:
        if f"{item.path.name}::{item.name}" in listed:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory, worker_id):
    """The workers of one run share their compiled programs."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder if worker_id == "master" else folder.parent
    jax.config.update("jax_compilation_cache_dir", str(folder / "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture
def public_data():
    def read(name):
        frame = read_data(name)
        if frame is None:
            pytest.skip(f"needs {name}.csv in the folder that JAXBF_DATA names")
        return frame

    return read


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
