import os
from pathlib import Path

# Workers share the GPU, and a developer's default must not choose for the tests.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("VOLTUR_IMPLEMENTATION", None)
# Compiling takes most of the tests' time. Workers, their child processes and later runs share it.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / "build/jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import jax
import numpy as np
import pytest
import voltur
from skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401
from support import Kernels
from voltur._runtime import devices, dispatch

HOST = ["sm70-host", "sm75-host", "sm80-host"]
GPU = [f"sm{sm}" for sm in (70, 75, 80) if sm <= (voltur.compute_capability() or 0)]

if not GPU:  # most of a test's time would go to optimising code that runs once
    jax.config.update("jax_disable_most_optimizations", True)


def pytest_addoption(parser):
    parser.addoption("--stress", type=int, default=1, help="times as many random cases")
    parser.addoption("--host-seed", default="0", help="varies the host builds' order of threads")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("seeded"):
        metafunc.parametrize("seed", range(marker.args[0] * metafunc.config.getoption("stress")))


def pytest_report_header():
    return f"jax {jax.__version__}; GPU libraries under test: {', '.join(GPU) or 'none (no GPU)'}"


def placed(name):
    with jax.default_device(jax.devices("cpu" if name.endswith("-host") else None)[0]):
        yield Kernels(name)


@pytest.fixture(params=HOST + GPU)
def kernels(request):
    """Each library that can run here."""
    yield from placed(request.param)


@pytest.fixture(params=[name for name in HOST + GPU if "sm80" not in name])
def legacy(request):
    """Those for tensor cores that take only float16."""
    yield from placed(request.param)


@pytest.fixture(params=["xla", *HOST, *GPU])
def everywhere(request):
    """The same, and the reference."""
    yield from placed(request.param)


@pytest.fixture(params=GPU or [pytest.param(None, marks=pytest.mark.skip("needs a GPU"))])
def gpu(request):
    yield from placed(request.param)


@pytest.fixture
def host():
    """One library, for tests of the Python side."""
    yield from placed("sm75-host")


@pytest.fixture(params=[name for name in HOST + GPU if "sm75" in name])
def sm75(request):
    """The same, and on a GPU too: its compiler treats our calls in other ways."""
    yield from placed(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def pretend(monkeypatch):
    """Makes voltur see these GPUs, each a (name, capability)."""

    def pretend(*cards, shared_bytes=None):
        gpus = [devices.Gpu(name, capability, shared_bytes) for name, capability in cards]
        monkeypatch.setattr(devices, "gpus", lambda: gpus)
        monkeypatch.setattr(dispatch, "_warned", set())

    return pretend


@pytest.fixture(autouse=True)
def host_seed(request, monkeypatch):
    """Gives each test an order of threads of its own, the same in every run."""
    seed = f"{request.config.getoption('host_seed')} {request.path.name}::{request.node.name}"
    monkeypatch.setenv("VOLTUR_HOST_SEED", seed)
