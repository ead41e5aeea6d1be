import os
import signal
from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

import warmpix
from tests.support.emulated import EmulatedDevice
from warmpix.device import open_device
from warmpix.device.select import why_no_gpu

# Streams that share a hardware queue wait for each other, which would hide the forced races.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")

# NumPy's idle threads would take a fifth of the time that each server needs to start.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# With either set, pytest diffs a failed `==` in full, which for pixels outlasts the timeout.
for name in ("CI", "BUILD_NUMBER"):
    os.environ.pop(name, None)

# Some tests press Ctrl-C, which a shell has its background jobs ignore.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

PASSED = "warmpix/passed"  # in pytest's cache
GPU = pytest.param("cuda:0", marks=pytest.mark.gpu)
WORKERS = ["cpu workers", pytest.param("cuda:0 workers", marks=pytest.mark.gpu)]
CLUSTERS = ["cpu cluster", pytest.param("cuda:0 cluster", marks=pytest.mark.gpu)]


def pytest_addoption(parser):
    parser.addoption(
        "--separate-scratch",
        action="store_true",
        help="give each scratch array its own allocation, for compute-sanitizer",
    )
    parser.addoption(
        "--skip-passed", action="store_true", help="leave out the tests that the last run passed"
    )


def pytest_terminal_summary(terminalreporter, config):
    if cache := getattr(config, "cache", None):
        cache.set(PASSED, [report.nodeid for report in terminalreporter.stats.get("passed", ())])
    for title, outcomes in _tallies(terminalreporter).items():
        terminalreporter.section(title)
        for rank, (outcome, names) in enumerate(sorted(outcomes.items(), key=lambda o: -len(o[1]))):
            shown = f": {', '.join(sorted(names))}" if rank else ""
            terminalreporter.line(f"{len(names)} {outcome}{shown}")


def _tallies(reporter):
    """Sorts tests' last parameters by the last value that each gave to a user property."""
    tallies = {}
    for kind in ("passed", "failed", "skipped"):
        for report in reporter.stats.get(kind, ()):
            for title, outcome in dict(getattr(report, "user_properties", ())).items():
                name = report.nodeid.rstrip("]").rpartition("-")[2]
                tallies.setdefault(title, {}).setdefault(outcome, []).append(name)
    return tallies


def pytest_collection_modifyitems(config, items):
    if config.getoption("skip_passed"):
        passed = set(config.cache.get(PASSED, ()))
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
        items[:] = [item for item in items if item.nodeid not in passed]
    if reason := why_no_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(f"no GPU: {reason.split(';')[0]}"))


@pytest.fixture
def open_engine(request):
    """Opens engines that are closed when the test ends. The device may also be "emulated"."""

    def opener(device, cache_size="64MiB", **options):
        if device == "emulated":
            device = EmulatedDevice()
        elif device == "cuda:0" and request.config.getoption("separate_scratch"):
            device = open_device(device, 1 << 30)
            device.separate_scratch = True
        return engines.enter_context(warmpix.Engine(device, cache_size, **options))

    with ExitStack() as engines:
        yield opener


@pytest.fixture(params=["cpu", "emulated", GPU])
def device(request):
    return request.param


@pytest.fixture
def engine(open_engine, device):
    return open_engine(device)


@pytest.fixture
def on_device(engine):
    """Puts a NumPy array on the engine's device."""
    return np.asarray if engine.device == "cpu" else pytest.importorskip("cupy").asarray


@pytest.fixture(params=["emulated", GPU])
def kernel_device(request):
    return request.param


@pytest.fixture
def kernels(open_engine, kernel_device):
    """An engine that runs our kernels."""
    return open_engine(kernel_device, "512MiB")


@pytest.fixture(params=["cpu", "emulated", "client", GPU])
def store(request, open_engine):
    """An engine, or a client of the module's `server`."""
    if request.param != "client":
        yield open_engine(request.param)
        return
    with warmpix.Client(request.getfixturevalue("server").url) as client:
        client.clear()
        yield client
