"""A CUDA GPU, through CuPy."""

import math
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import TracebackType
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from warmpix.core.finalizers import finalize
from warmpix.device import compiler
from warmpix.device.base import Bytes, Device, Kernel, Stream, T, View, address_of, as_stored
from warmpix.device.cuda_context import (
    CUDA_ERRORS,
    Context,
    Handle,
    PinnedBlock,
    check,
    driver_address,
    torch_in_use,
)
from warmpix.device.cuda_streams import CudaFence, CudaStream, current_streams, handle_of
from warmpix.device.kernel_source import OPTIONS, KernelSource
from warmpix.errors import (
    DeviceError,
    DeviceFaultError,
    DeviceUnavailableError,
    OutOfMemoryError,
)
from warmpix.native import helper

_TRIM_SECONDS = 0.25
_REGISTER_PORTABLE = 1
_OUT_OF_MEMORY = 2
_NO_BINARY_FOR_GPU = 209
# Statuses after which the context refuses all work: ECC and NVLink errors, and kernel traps.
_FATAL = frozenset({214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 999})


# Pools are reused, not destroyed: tensors may be freed into one long after its engine has closed.
_spare_pools: defaultdict[int, list[int]] = defaultdict(list)
_lasting_streams: dict[tuple[int, str], int] = {}  # by GPU and name


def _take_pool(index: int) -> int:
    try:
        return _spare_pools[index].pop()
    except IndexError:
        pinned_kind, no_handle, on_device = 1, 0, 1
        properties = runtime.MemPoolProps(pinned_kind, no_handle, on_device, index)
        return int(runtime.memPoolCreate(properties))


class _Active:
    __slots__ = ("_device", "_former", "_mode")

    def __init__(self, device: "CudaDevice") -> None:
        self._device = device

    def __enter__(self) -> None:
        try:
            self._former = self._device.context.enter()
        except CUDA_ERRORS as error:
            raise self._device.translate(error) or error from error
        self._mode = self._device.context.relax()

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._device.context.unrelax(self._mode)
        if self._former is not None:
            self._device.context.restore(self._former)
        if error is not None and (translated := self._device.translate(error)):
            raise translated from error


class CudaDevice(Device):
    has_kernels = True
    pins_memory = True

    def __init__(self, index: int, scratch_budget: int) -> None:
        self.index = index
        self._budget = scratch_budget
        self._trim_timer: threading.Timer | None = None
        self.name = f"cuda:{index}"
        self.dlpack_id = (2, index)
        try:
            self.context = Context(index)
        except CUDA_ERRORS as error:
            raise DeviceUnavailableError(
                f"cannot open {self.name} ({error}); see in nvidia-smi whether it is full, or "
                "held by another process in exclusive mode"
            ) from error
        with self.active():
            properties = runtime.getDeviceProperties(index)
            self.description = properties["name"].decode()
            self._arch = 10 * properties["major"] + properties["minor"]
            self.bus_id = runtime.deviceGetPCIBusId(index)
            self.shared_memory_limit = properties["sharedMemPerBlockOptin"]
            super().__init__()
            # CUDA's stream-ordered pool reuses a block on the same stream at once and on another
            # once its free has passed, and coalesces. Its own threshold would count memory in use,
            # and acts only when the freeing stream is synchronised; `free` trims it instead.
            self._pool = self.with_room(_take_pool, index)
            finalize(self, _spare_pools[index].append, self._pool)
            for attribute, value in (
                (runtime.cudaMemPoolAttrReleaseThreshold, (1 << 64) - 1),
                # Or it could make one caller's stream wait for another's, to save memory.
                (runtime.cudaMemPoolReuseAllowInternalDependencies, 0),
                (runtime.cudaMemPoolAttrReservedMemHigh, 0),
            ):
                runtime.memPoolSetAttribute(self._pool, attribute, value)
        # Freeing pinned memory synchronises the device, so outgrown blocks wait here for reuse.
        self._pinned = cupy.cuda.PinnedMemoryPool(self._pin)
        self._pinned_bytes = 0
        self._locked: list[range] = []  # of addresses

    def active(self) -> AbstractContextManager[object]:
        return _Active(self)

    def _out_of_memory(self) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"{self.name} is out of memory; lower cache_size, or stop other users of the GPU"
        )

    def translate(self, error: Any) -> DeviceError | None:
        if not isinstance(error, CUDA_ERRORS):
            return super().translate(error)
        if error.status == _OUT_OF_MEMORY:
            return self._out_of_memory()
        if error.status in _FATAL:
            self.fault = DeviceFaultError(f"{self.name} has failed ({error}); restart the process")
            return self.fault
        return DeviceError(f"a call on {self.name} failed: {error}")

    def with_room(self, allocate: Callable[..., T], *args: Any) -> T:
        try:
            return allocate(*args)
        except (*CUDA_ERRORS, OutOfMemoryError) as error:
            is_full = isinstance(error, OutOfMemoryError) or error.status == _OUT_OF_MEMORY
            if not (is_full and (torch := torch_in_use())):
                raise
        # Some versions of torch refuse while a graph is being captured.
        with self.context.current_in_torch(), suppress(RuntimeError):
            torch.cuda.empty_cache()
        return allocate(*args)

    def spare_memory(self) -> int:
        free, torch = int(runtime.memGetInfo()[0]), torch_in_use()
        if torch:
            with suppress(RuntimeError):  # a pluggable allocator has no statistics
                free -= torch.cuda.max_memory_reserved(self.index)
                free += torch.cuda.memory_reserved(self.index)
        return max(free, 0)

    def _own_stream(self, create: Callable[..., int], *priority: int) -> Stream:
        ptr = self.with_room(create, runtime.streamNonBlocking, *priority)
        return CudaStream(self, ptr, Handle(self.context, ptr, runtime.streamDestroy))

    def new_stream(self) -> Stream:
        return self._own_stream(runtime.streamCreateWithFlags)

    def new_urgent_stream(self) -> Stream:
        return self._own_stream(runtime.streamCreateWithPriority, -1)

    def lasting_stream(self, name: str) -> Stream:
        if (key := (self.index, name)) not in _lasting_streams:
            ptr = self.with_room(runtime.streamCreateWithFlags, runtime.streamNonBlocking)
            _lasting_streams[key] = ptr
        return CudaStream(self, _lasting_streams[key], None)

    def stream(self, given: object) -> Stream:
        if isinstance(given, CudaStream):
            return given
        if given is not None:
            return CudaStream(self, handle_of(given, self.index), given)
        streams = current_streams(self.index)
        return CudaStream(self, *next((pair for pair in streams if pair[0]), streams[0]))

    def ambient_streams(self) -> list[Stream]:
        return [CudaStream(self, *pair) for pair in current_streams(self.index)]

    def reserve(self, size: int) -> int:
        return int(self.with_room(runtime.malloc, size))

    def unreserve(self, address: int) -> None:
        self.host_syncs += 1
        runtime.free(address)

    def allocate(self, size: int, stream: Stream) -> int:
        return self.with_room(self._from_pool, size, stream)

    def _from_pool(self, size: int, stream: Stream) -> int:
        # The pool would take all of the GPU's memory in trying, and keep it after it had failed.
        if size > self._budget and size > runtime.memGetInfo()[0] + self._held() - self._used():
            raise self._out_of_memory()
        return int(runtime.mallocFromPoolAsync(size, self._pool, stream.ptr))

    def free(self, address: int, stream: Stream) -> None:
        runtime.freeAsync(address, stream.ptr)
        if self._trim_timer is None and self._has_too_much():
            self._trim_later(stream)

    def _held(self) -> int:
        reserved = runtime.cudaMemPoolAttrReservedMemCurrent
        return int(runtime.memPoolGetAttribute(self._pool, reserved))

    def _used(self) -> int:
        return int(runtime.memPoolGetAttribute(self._pool, runtime.cudaMemPoolAttrUsedMemCurrent))

    def _has_too_much(self) -> bool:
        held = self._held()
        return held > self._budget and held > self._used() + self._budget

    def _trim_later(self, stream: Stream) -> None:
        """Trims the pool after a delay: between batches little is in use, and growing is slow."""
        runtime.memPoolSetAttribute(self._pool, runtime.cudaMemPoolAttrUsedMemHigh, 0)
        self._trim_timer = threading.Timer(_TRIM_SECONDS, self._trim, [stream.record()])
        self._trim_timer.daemon = True
        with suppress(RuntimeError):  # the interpreter is ending, or has no thread to spare
            self._trim_timer.start()

    def _trim(self, freed: CudaFence) -> None:
        """Trims the pool to the peak use since the timer started, plus the budget."""
        with suppress(DeviceError), self.active():
            if freed.done():
                runtime.eventSynchronize(freed.event)  # lets the pool see that the free has passed
            peak = runtime.memPoolGetAttribute(self._pool, runtime.cudaMemPoolAttrUsedMemHigh)
            runtime.memPoolTrimTo(self._pool, peak + self._budget)
            self._trim_timer = None
            if self._has_too_much() and (peak > self._used() or not freed.done()):
                self._trim_later(self.free_stream)

    def _pin(self, size: int) -> Any:
        ptr = self.with_room(runtime.hostAlloc, size, runtime.hostAllocPortable)  # page tables
        memory = PinnedBlock(self.context, ptr, size)
        self._pinned_bytes += size
        return cupy.cuda.PinnedMemoryPointer(memory, 0)

    def host_memory(self, size: int) -> Bytes:
        return np.frombuffer(self._pinned.malloc(size), np.uint8, size)

    @contextmanager
    def page_locked(self, memory: Bytes) -> Iterator[None]:
        start = address_of(memory)
        with ExitStack() as undo:
            try:
                with self.active():
                    runtime.hostRegister(start, memory.nbytes, _REGISTER_PORTABLE)
            except DeviceError as error:
                slower = f"shared memory cannot be page-locked, so copies are slower: {error}"
                warnings.warn(slower, RuntimeWarning, stacklevel=1)
            else:
                self._pinned_bytes += memory.nbytes
                undo.callback(self._unlock, memory)
                self._locked.append(span := range(start, start + memory.nbytes))
                undo.callback(self._locked.remove, span)
            yield

    def is_page_locked(self, array: NDArray[Any]) -> bool:
        return any(
            (start := address_of(array)) in span and start + array.nbytes <= span.stop
            for span in self._locked
        )

    def _unlock(self, memory: Bytes) -> None:
        with suppress(DeviceFaultError), self.active():
            runtime.hostUnregister(address_of(memory))
        self._pinned_bytes -= memory.nbytes

    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        runtime.memcpyAsync(target, source, size, runtime.memcpyDefault, stream.ptr)

    def load(self, program: KernelSource) -> Mapping[str, Kernel]:
        try:
            module = cupy.RawModule(code=program.source(), options=OPTIONS)
            self.with_room(module.compile)
        except Exception as error:
            # For a card that is newer than its NVRTC, CuPy compiles for an older one.
            if isinstance(error, CUDA_ERRORS) and error.status != _NO_BINARY_FOR_GPU:
                raise
            cause, remedy = compiler.explain_failure(self._arch, error)
            raise DeviceUnavailableError(
                f"cannot use {self.name} ({self.description}): {cause}; {remedy}"
            ) from error
        return {
            name: self.with_room(self._launcher, module, name, threads)
            for name, threads in program.kernels().items()
        }

    def _launcher(self, module: Any, name: str, threads: int) -> Kernel:
        kernel = module.get_function(name)
        # This also loads the kernel now: a lazy load at first launch would synchronise the device.
        kernel.max_dynamic_shared_size_bytes = self.shared_memory_limit - kernel.shared_size_bytes
        function, block = kernel.kernel, (threads,)

        def through_cupy(stream: Stream, blocks: int, *args: int, shared: int = 0) -> None:
            self.with_room(function, (blocks,), block, args, shared, stream)

        if helper is None:
            return through_cupy
        launch, driver = helper.launch, driver_address("cuLaunchKernel")

        def directly(stream: Stream, blocks: int, *args: int, shared: int = 0) -> None:
            status = launch(driver, function.ptr, threads, stream.ptr, blocks, shared, *args)
            if status == _OUT_OF_MEMORY:  # a first launch may allocate its threads' local memory
                through_cupy(stream, blocks, *args, shared=shared)
            elif status:
                check(status)

        return directly

    def export(self, view: View, **dlpack_options: Any) -> Any:
        size = math.prod(view.shape) * view.dtype.itemsize
        memory = cupy.cuda.UnownedMemory(view.address, size, view, self.index)
        pointer = cupy.cuda.MemoryPointer(memory, 0)
        array = cupy.ndarray(view.shape, view.dtype, pointer, view.strides())
        return array.__dlpack__(stream=-1, **dlpack_options)

    def adopt(self, tensor: Any, channels_last: bool = False) -> View | None:
        with self.context.current_in_torch():
            array = tensor if isinstance(tensor, cupy.ndarray) else cupy.from_dlpack(tensor)
        view = View(array.data.ptr, array.shape, array.dtype, array, False, channels_last)
        return view if as_stored(array, channels_last).flags.c_contiguous else None

    def memory_stats(self) -> dict[str, int]:
        attributes = {
            "scratch_bytes": runtime.cudaMemPoolAttrReservedMemCurrent,
            "scratch_used_bytes": runtime.cudaMemPoolAttrUsedMemCurrent,
            "scratch_peak_bytes": runtime.cudaMemPoolAttrReservedMemHigh,
        }
        pooled = {
            name: runtime.memPoolGetAttribute(self._pool, a) for name, a in attributes.items()
        }
        return pooled | {"pinned_bytes": self._pinned_bytes}

    def close(self) -> None:
        self._budget = 0
        runtime.memPoolSetAttribute(self._pool, runtime.cudaMemPoolAttrReleaseThreshold, 0)
        runtime.memPoolTrimTo(self._pool, 0)
        self._pinned.free_all_blocks()
        self._pinned = None
