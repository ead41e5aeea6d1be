"""Turns a device name into a device, or into the reason why there is none."""

import warnings

from warmpix.device.base import Device
from warmpix.device.host import HostDevice
from warmpix.errors import DeviceUnavailableError

_INITIALISATION_FAILED = 3


def why_no_gpu(index: int = 0) -> str | None:
    """The cause and its remedy, or None if GPU `index` can be used."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # CuPy's own account of what is reported below
            from cupy.cuda import runtime
    except ImportError as error:
        return (
            f"CuPy cannot be imported ({str(error).strip().splitlines()[0]}); on a machine with an "
            'NVIDIA GPU, install warmpix with the extra for its driver: pip install ".[cuda13]" '
            'or ".[cuda12]"'
        )
    try:
        count = runtime.getDeviceCount()
    except RuntimeError as error:
        if getattr(error, "status", None) == _INITIALISATION_FAILED:
            return f"CUDA cannot start ({error}); after a fork, use the 'spawn' start method"
        return (
            f"CUDA finds no usable GPU ({error}); check that nvidia-smi works and shows a CUDA "
            "version as new as the installed extra, and run containers with --gpus all"
        )
    if index >= count:
        return f"CUDA sees {count} GPU(s), numbered from 0; pick one, or check CUDA_VISIBLE_DEVICES"
    return None


def find_gpu(name: str) -> int | HostDevice:
    """The number of the GPU that `name` means: auto, cpu, cuda or cuda:N. Or what stands in."""
    if name == "cpu":
        return HostDevice()
    index = int(name.partition(":")[2] or 0)
    if reason := why_no_gpu(index):
        if name == "auto":
            return HostDevice(f"host memory, because {reason}")
        raise DeviceUnavailableError(f"cannot use {name}: {reason}. Device 'cpu' needs no GPU.")
    return index


def open_device(name: str, scratch_budget: int) -> Device:
    if isinstance(found := find_gpu(name), HostDevice):
        return found
    from warmpix.device.cuda import CudaDevice

    return CudaDevice(found, scratch_budget)


def open_shared_device(bus_id: str) -> Device:
    """The device that another process knows by `bus_id`."""
    if not bus_id:
        return HostDevice()
    if reason := why_no_gpu():
        raise DeviceUnavailableError(f"cannot share the server's GPU: {reason}")
    from cupy.cuda import runtime

    for index in range(runtime.getDeviceCount()):
        if runtime.deviceGetPCIBusId(index) == bus_id:
            return open_device(f"cuda:{index}", 64 << 20)
    raise DeviceUnavailableError(f"the server's GPU, {bus_id}, is not visible to this process")
