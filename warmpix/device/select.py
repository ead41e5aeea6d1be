"""Turns a device name into a device, or into the reason why there is none."""

import sys
import warnings

from warmpix.device import extras
from warmpix.device.base import Device
from warmpix.device.host import HostDevice
from warmpix.errors import DeviceUnavailableError

_INITIALISATION_FAILED = 3


def _why_no_cuda() -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # CuPy's own account of what is reported below
            from cupy.cuda import runtime
    except ImportError as error:
        return (
            f"CuPy cannot be imported ({str(error).strip().splitlines()[0]}); on a machine with an "
            f"NVIDIA GPU, {extras.remedy(extras.Machine.here())}"
        )
    try:
        runtime.getDeviceCount()
    except RuntimeError as error:
        if getattr(error, "status", None) == _INITIALISATION_FAILED:
            return f"CUDA cannot start ({error}); after a fork, use the 'spawn' start method"
        if problem := extras.driver_problem(extras.Machine.here()):
            return "; ".join(problem)
        return (
            f"CUDA finds no usable GPU ({error}); check that nvidia-smi works and that "
            "CUDA_VISIBLE_DEVICES names a GPU, and run containers with --gpus all"
        )
    return None


def _why_not_card(index: int) -> str | None:
    from cupy.cuda import runtime

    if index >= (count := runtime.getDeviceCount()):
        return f"CUDA sees {count} GPU(s), numbered from 0; pick one, or check CUDA_VISIBLE_DEVICES"
    if not runtime.deviceGetAttribute(runtime.cudaDevAttrMemoryPoolsSupported, index):
        return (
            f"GPU {index} has no stream-ordered memory pools, as some virtual GPUs do not; have "
            "unified memory enabled for the virtual GPU, or the whole card passed through"
        )
    return None


def why_no_gpu(index: int = 0) -> str | None:
    """The cause and its remedy, or None if GPU `index` can be used. Opens no context."""
    return _why_no_cuda() or _why_not_card(index)


def _current_gpu() -> int:
    """What `cuda` means to this thread in torch, if that is in use, or in CuPy; by default 0."""
    from cupy.cuda import runtime

    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return int(runtime.getDevice())


def find_gpu(name: str) -> int | HostDevice:
    """The number of the GPU that `name` means: auto, cpu, cuda or cuda:N. Or what stands in."""
    if name == "cpu":
        return HostDevice()
    if not (reason := _why_no_cuda()):
        number = name.partition(":")[2]
        index = int(number) if number else _current_gpu()
        if not (reason := _why_not_card(index)):
            return index
    if name == "auto":
        return HostDevice(f"host memory, because {reason}")
    raise DeviceUnavailableError(f"cannot use {name}: {reason}. Device 'cpu' needs no GPU.")


def open_device(name: str, scratch_budget: int) -> Device:
    if isinstance(found := find_gpu(name), HostDevice):
        return found
    from warmpix.device.cuda import CudaDevice

    return CudaDevice(found, scratch_budget)


def open_shared_device(bus_id: str) -> Device:
    """The device that another process knows by `bus_id`."""
    if not bus_id:
        return HostDevice()
    if reason := _why_no_cuda():
        raise DeviceUnavailableError(f"cannot share the server's GPU: {reason}")
    from cupy.cuda import runtime

    for index in range(runtime.getDeviceCount()):
        if runtime.deviceGetPCIBusId(index) == bus_id:
            return open_device(f"cuda:{index}", 64 << 20)
    raise DeviceUnavailableError(f"the server's GPU, {bus_id}, is not visible to this process")
