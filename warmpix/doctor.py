"""`warmpix doctor`: checks what the engine needs, and says how to mend what is missing."""

import ctypes
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import warmpix
from warmpix import selftest
from warmpix.device import native
from warmpix.errors import WarmpixError
from warmpix.settings import EngineSettings, MiB

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class Problem(Exception):
    """What is wrong, and the remedy."""


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _load_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_DRIVER)
    except OSError:
        return None


class Checks:
    """Each returns what it found, or raises Problem."""

    def __init__(self, settings: EngineSettings) -> None:
        self._settings = settings
        self._driver = _load_driver()
        version = ctypes.c_int()
        if self._driver is not None:
            self._driver.cuDriverGetVersion(ctypes.byref(version))
        self._version = version.value
        self._series = 12 if 0 < self._version < 13000 else 13
        # With a driver at hand, `auto` in host memory is a fault and not a choice.
        self.wants_gpu = settings.device.startswith("cuda") or (
            settings.device == "auto" and self._driver is not None
        )

    def _install(self, extra: str) -> str:
        return f'in a clone of warmpix, run: pip install ".[{extra}{self._series}]"'

    def driver(self) -> str:
        if self._driver is None:
            raise Problem(
                f"{_DRIVER} was not found",
                "to use a GPU, install NVIDIA's driver, and start containers with --gpus all",
            )
        count = ctypes.c_int()
        if status := self._driver.cuInit(0) or self._driver.cuDeviceGetCount(ctypes.byref(count)):
            raise Problem(
                f"it finds no usable GPU (CUDA error {status})",
                "check nvidia-smi and CUDA_VISIBLE_DEVICES; after updating the driver, reboot",
            )
        if self._version < 12000:
            raise Problem(
                f"it supports only CUDA {_dotted(self._version)}",
                "update the driver to 525 or later",
            )
        return f"CUDA {_dotted(self._version)}, {count.value} GPU(s)"

    def cupy(self) -> str:
        try:
            import cupy
        except ImportError as error:
            raise Problem(_first_line(error), self._install("cuda")) from None
        built_for = cupy.cuda.driver.get_build_version() // 1000
        if 0 < self._version // 1000 < built_for:
            raise Problem(
                f"it is built for CUDA {built_for}, but the driver has {_dotted(self._version)}",
                f"update the driver, or uninstall cupy-cuda{built_for}x and, "
                + self._install("cuda"),
            )
        return f"{cupy.__version__}, for CUDA {built_for}"

    def nvrtc(self) -> str:
        try:
            from cupy.cuda import nvrtc

            return ".".join(map(str, nvrtc.getVersion()))
        except (ImportError, OSError, RuntimeError) as error:
            raise Problem(_first_line(error), self._install("cuda")) from None

    def nvjpeg(self) -> str:
        try:
            from cuda.pathfinder import load_nvidia_dynamic_lib

            return str(load_nvidia_dynamic_lib("nvjpeg").abs_path)
        except (ImportError, OSError, RuntimeError):
            raise Problem(
                "libnvjpeg was not found; only --decoder nvjpeg needs it", self._install("nvjpeg")
            ) from None

    def helper(self) -> str:
        if native.helper is None:
            raise Problem(
                "it was not built, so misses on a GPU are slower",
                "install a C compiler and Python's headers, then install warmpix again",
            )
        return "built"

    def kernel_cache(self) -> str:
        folder = os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")
        path = Path(folder).absolute()
        try:  # CuPy makes the folder when it first needs it
            tempfile.TemporaryFile(dir=next(p for p in (path, *path.parents) if p.exists())).close()
        except OSError as error:
            raise Problem(
                f"{folder} cannot be written: {error.strerror}",
                "set CUPY_CACHE_DIR to a writable folder",
            ) from None
        return folder

    def decode(self) -> str:
        # A small cache, as a service may be holding most of the GPU.
        small = self._settings.model_copy(update={"cache_size": 16 * MiB})
        try:
            with warmpix.Engine(**dict(small)) as engine:
                selftest.check(engine)
                return f"right, by decoder {engine.decoder} on {engine.device}"
        except WarmpixError as error:
            raise Problem(
                str(error), "mend what failed above; --device cpu --decoder pillow needs no GPU"
            ) from None


def doctor(settings: EngineSettings) -> int:
    """Returns the exit status: 1 if something that these settings need is wrong."""
    checks = Checks(settings)
    rows: list[tuple[str, Callable[[], str], bool]] = [
        ("driver", checks.driver, checks.wants_gpu),
        ("CuPy", checks.cupy, checks.wants_gpu),
        ("NVRTC", checks.nvrtc, checks.wants_gpu),
        ("nvJPEG", checks.nvjpeg, settings.decoder == "nvjpeg"),
        ("C helper", checks.helper, False),
        ("kernel cache", checks.kernel_cache, checks.wants_gpu),
        ("test decode", checks.decode, True),
    ]
    print(f"warmpix {warmpix.__version__} in {Path(warmpix.__file__).parent}")
    failed = False
    for name, check, needed in rows:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # CuPy's own account of what is reported here
                print(f"ok    {name:13} {check()}", flush=True)
        except Problem as problem:
            failed |= needed
            finding, remedy = problem.args
            print(f"{'FAIL' if needed else 'note'}  {name:13} {finding}\n{'':19} -> {remedy}")
    return int(failed)
