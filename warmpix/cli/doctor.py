"""`warmpix doctor`: checks what the engine needs, and says how to mend what is missing."""

import ctypes
import functools
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import PIL

import warmpix
from warmpix import native
from warmpix.cli.streams import output
from warmpix.codecs.ingest import HASH_SOURCE
from warmpix.codecs.jpeg import layout
from warmpix.codecs.jpeg.encoding.recipes import ENCODER_SOURCE
from warmpix.codecs.png import layout as png_layout
from warmpix.device import KernelSource, compiler, extras
from warmpix.device.transfers import GATHER
from warmpix.engine import selftest
from warmpix.errors import WarmpixError
from warmpix.ops import op
from warmpix.settings import EngineSettings, MiB

KERNEL_SOURCES = {
    "decoder": layout.KERNEL_SOURCE,
    "gather": GATHER,
    "hash": HASH_SOURCE,
    "ops": op.KERNEL_SOURCE,
    "encoder": ENCODER_SOURCE,
    "PNG chunks": png_layout.HEADER_SOURCE,
    "PNG decoder": png_layout.DECODE_SOURCE,
}

Row = tuple[str, Callable[[], str], bool]  # a check's name, the check, and whether it must pass


class CheckError(Exception):
    """What is wrong, and the remedy."""


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


class Checks:
    """The doctor's checks. Each returns what it found, or raises CheckError."""

    def __init__(self, settings: EngineSettings, machine: extras.Machine) -> None:
        self._settings, self._machine = settings, machine
        self._driver = extras.load_driver()
        # With a driver at hand, `auto` in host memory is a fault and not a choice.
        self.wants_gpu = settings.device.startswith("cuda") or (
            settings.device == "auto" and self._driver is not None
        )

    def driver(self) -> str:
        if self._driver is None:
            raise CheckError(
                f"{extras.DRIVER} was not found",
                "to use a GPU, install NVIDIA's driver, and start containers with --gpus all",
            )
        count = ctypes.c_int()
        if status := self._driver.cuInit(0) or self._driver.cuDeviceGetCount(ctypes.byref(count)):
            raise CheckError(
                f"it finds no usable GPU (CUDA error {status})",
                "check nvidia-smi and CUDA_VISIBLE_DEVICES; after updating the driver, reboot",
            )
        if problem := extras.driver_problem(self._machine):
            raise CheckError(*problem)
        return f"CUDA {extras.dotted(self._machine.driver)}, {count.value} GPU(s)"

    def cupy(self) -> str:
        if len(self._machine.installed) > 1:
            raise CheckError(
                "its builds for CUDA 12 and 13 are installed over each other",
                extras.remedy(self._machine),
            )
        try:
            import cupy
        except ImportError as error:
            raise CheckError(_first_line(error), extras.remedy(self._machine)) from None
        return f"{cupy.__version__}, for CUDA {cupy.cuda.driver.get_build_version() // 1000}"

    def nvrtc(self) -> str:
        try:
            return compiler.version()
        except (ImportError, OSError, RuntimeError) as error:
            raise CheckError(_first_line(error), extras.remedy(self._machine)) from None

    def kernels(self, arch: int, program: KernelSource) -> str:
        try:
            compiler.compile_for(arch, program)
        except compiler.CompileError as error:
            raise CheckError(*compiler.explain_failure(arch, error)) from None
        return f"compiled for sm_{arch}: {', '.join(program.kernels())}"

    def nvjpeg(self) -> str:
        try:
            from cuda.pathfinder import load_nvidia_dynamic_lib

            return str(load_nvidia_dynamic_lib("nvjpeg").abs_path)
        except (ImportError, OSError, RuntimeError):
            raise CheckError(
                "libnvjpeg was not found; only --decoder nvjpeg needs it",
                extras.remedy(self._machine, "nvjpeg"),
            ) from None

    def pillow(self) -> str:
        if problem := selftest.pillow_problem():
            raise CheckError(*problem)
        return f"{PIL.__version__}, with libjpeg-turbo"

    def helper(self) -> str:
        if native.helper is None:
            raise CheckError(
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
            raise CheckError(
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
            raise CheckError(
                str(error), "mend what failed above; --device cpu --decoder pillow needs no GPU"
            ) from None


def _report(*rows: Row) -> bool:
    """Runs and prints the checks. Tells whether all passed that must."""
    passed = True
    for name, check, needed in rows:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # CuPy's own account of what is reported here
                output(f"ok    {name:13} {check()}\n")
        except CheckError as problem:
            passed &= not needed
            finding, remedy = problem.args
            output(f"{'FAIL' if needed else 'note'}  {name:13} {finding}\n{'':19} -> {remedy}\n")
    return passed


def doctor(settings: EngineSettings, arch: int | None = None) -> int:
    """Prints the checks. Returns the exit status: 1 if these settings lack something they need.

    With `arch`, such as 75, it only compiles every kernel for that card, which needs no GPU.
    """
    output(f"warmpix {warmpix.__version__} in {Path(warmpix.__file__).parent}\n")
    machine = extras.Machine.here()
    if arch is not None:
        checks = Checks(settings, machine._replace(arch=arch))
        passed = _report(("NVRTC", checks.nvrtc, True)) and all(
            _report((name, functools.partial(checks.kernels, arch, program), True))
            for name, program in KERNEL_SOURCES.items()
        )
        return int(not passed)
    checks = Checks(settings, machine)
    passed = _report(
        ("driver", checks.driver, checks.wants_gpu),
        ("CuPy", checks.cupy, checks.wants_gpu),
        ("NVRTC", checks.nvrtc, checks.wants_gpu),
        ("nvJPEG", checks.nvjpeg, settings.decoder == "nvjpeg"),
        ("Pillow", checks.pillow, False),
        ("C helper", checks.helper, False),
        ("kernel cache", checks.kernel_cache, checks.wants_gpu),
        ("test decode", checks.decode, True),
    )
    return int(not passed)
