"""Calls of the CUDA driver that keep the GIL.

CuPy and cuda-bindings release it for each call. If another thread then takes it, getting it back
costs far more than the call. So these serve for calls that cannot wait on the device.
"""

import ctypes
import functools
import struct
from ctypes import c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import cupy

_SIGNATURES = {
    "cuStreamGetId": (c_void_p, c_void_p),
    "cuStreamWaitEvent": (c_void_p, c_void_p, c_uint),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuMemcpyAsync": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuMemAllocFromPoolAsync": (c_void_p, c_size_t, c_void_p, c_void_p),
    "cuMemFreeAsync": (c_uint64, c_void_p),
    "cuMemPoolGetAttribute": (c_void_p, c_uint, c_void_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
}
_MOST_ARGUMENTS = 24


@functools.cache
def _function(name: str) -> Any:
    function = getattr(ctypes.PyDLL("libcuda.so.1"), name)
    function.argtypes = _SIGNATURES[name]
    return function


def call(name: str, *args: object) -> None:
    if status := _function(name)(*args):
        raise cupy.cuda.driver.CUDADriverError(status)


def stream_id(stream: int) -> int:
    """Unlike its address, a stream's id is not reused after the stream is destroyed."""
    identity = c_uint64()
    call("cuStreamGetId", stream, ctypes.byref(identity))
    return identity.value


def allocate(size: int, pool: int, stream: int) -> int:
    address = c_uint64()
    call("cuMemAllocFromPoolAsync", ctypes.byref(address), size, pool, stream)
    return address.value


def pool_size(pool: int, attribute: int) -> int:
    size = c_uint64()
    call("cuMemPoolGetAttribute", pool, attribute, ctypes.byref(size))
    return size.value


class Launcher:
    """Launches kernels whose parameters are 64-bit words. For one thread at a time."""

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._words = (c_uint64 * _MOST_ARGUMENTS)()
        first = ctypes.addressof(self._words)
        self._pointers = (c_void_p * _MOST_ARGUMENTS)(*range(first, first + 8 * _MOST_ARGUMENTS, 8))

    def launch(
        self, function: int, blocks: int, threads: int, shared: int, args: tuple[int, ...]
    ) -> None:
        struct.pack_into(f"{len(args)}q", self._words, 0, *args)
        shape = blocks, 1, 1, threads, 1, 1
        call("cuLaunchKernel", function, *shape, shared, self._stream, self._pointers, None)
