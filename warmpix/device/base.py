"""The narrow interface that the cache, the decoder and the engine are written against."""

import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from warmpix.device.kernel_source import KernelSource
from warmpix.errors import DeviceError, DeviceFaultError, OutOfMemoryError

Bytes: TypeAlias = NDArray[np.uint8]
Ints: TypeAlias = NDArray[np.int64]

ALIGNMENT = 256
NO_ROWS: Ints = np.zeros(0, np.int64)

_serials = itertools.count()


_Size = TypeVar("_Size", int, Ints)
T = TypeVar("T")


def aligned(size: _Size) -> _Size:
    return (size + ALIGNMENT - 1) & -ALIGNMENT


def runs_within(sizes: Ints, budget: int) -> Iterator[slice]:
    """Cuts a list into runs whose sizes add up to at most `budget`. A larger item goes alone."""
    ends, start = sizes.cumsum(), 0
    while start < len(sizes):
        stop = int(ends.searchsorted(ends[start] - sizes[start] + budget, "right"))
        stop = max(stop, start + 1)
        yield slice(start, stop)
        start = stop


def address_of(array: NDArray[Any]) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


class Fence(ABC):
    """A point in a stream: a recorded event."""

    __slots__ = ("serial", "stream_id")

    def __init__(self, stream_id: Hashable) -> None:
        self.stream_id = stream_id
        # Drawn before the event is recorded. So of two fences of one stream, the higher serial
        # covers all the work that the other was recorded for, whichever threads recorded them.
        self.serial = next(_serials)

    @abstractmethod
    def done(self) -> bool:
        """Whether the stream has passed this point. Never blocks. Raises if the device failed."""

    def known_done(self) -> bool:
        """`done` for bookkeeping, which an error must not leave half done. Others report it."""
        try:
            return self.done()
        except RuntimeError:
            return False

    @abstractmethod
    def synchronize(self) -> None:
        """Blocks the host until the stream has passed this point."""


Fences: TypeAlias = Mapping[Hashable, Fence]  # the latest fence of each stream; never mutated
NO_FENCES: Fences = {}


def merge_fences(fences: Fences, more: Iterable[Fence]) -> Fences:
    """Keeps the latest fence of each stream. Once there are many, drops those that are done."""
    merged = dict(fences)
    if len(fences) >= 8:
        merged = {stream: fence for stream, fence in fences.items() if not fence.known_done()}
    for fence in more:
        known = merged.get(fence.stream_id)
        if known is None or known.serial < fence.serial:
            merged[fence.stream_id] = fence
    return merged


class Stream(ABC):
    """A queue of device work. No method here blocks the host."""

    __slots__ = ("id", "ptr")

    def __init__(self, identity: Hashable, ptr: int) -> None:
        self.id = identity
        self.ptr = ptr

    @abstractmethod
    def record(self) -> Fence:
        """Marks the work that has been queued so far."""

    @abstractmethod
    def wait(self, fence: Fence) -> None:
        """Holds later work of this stream back until `fence` is done."""

    def is_capturing(self) -> bool:
        """Whether what is queued now would go into a CUDA graph instead of being run."""
        return False

    def follow(self, other: "Stream") -> None:
        """Orders this stream after all that is queued on `other`."""
        if other.id != self.id:
            self.wait(other.record())


class Kernel(Protocol):
    def __call__(self, stream: Stream, blocks: int, *args: int, shared: int = 0) -> None:
        """Queues a launch of `blocks` thread blocks, each of the size the kernel declares."""


class _Translating:
    def __init__(self, device: "Device") -> None:
        self._device = weakref.proxy(device)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is not None and (translated := self._device.translate(error)):
            raise translated from error


class Device(ABC):
    """One engine's use of a GPU, or of host memory. Memory is named by plain addresses.

    Every call on a device, its streams or its fences belongs inside `with device.active()`.
    """

    name: str
    description: str
    bus_id = ""  # names a GPU alike in every process
    dlpack_id: tuple[int, int]
    has_kernels: bool  # whether `load` works
    pins_memory: bool  # whether `host_memory` is page-locked
    shared_memory_limit = 48 * 1024  # bytes per thread block

    def __init__(self) -> None:
        self.host_syncs = 0  # how often the host was made to wait for the device
        self.fault: DeviceFaultError | None = None
        # For memory checkers, which cannot see an overrun within one allocation.
        self.separate_scratch = False
        self.free_stream = self.new_stream()
        self.translating = _Translating(self)  # `active`'s errors alone, for use within it

    def translate(self, error: BaseException) -> DeviceError | None:
        """What an error means, if it is the device's."""
        if isinstance(error, MemoryError):
            return OutOfMemoryError(f"out of host memory: {error}")
        return None

    @abstractmethod
    def active(self) -> AbstractContextManager[object]:
        """Makes this the thread's device for the scope, and turns failures into DeviceErrors."""

    @abstractmethod
    def new_stream(self) -> Stream:
        """A stream that does not synchronise with the default stream."""

    def new_urgent_stream(self) -> Stream:
        """A high-priority stream, for work that the host waits for."""
        return self.new_stream()

    def lasting_stream(self, name: str) -> Stream:
        """The process's stream of that name on this GPU, which is never destroyed.

        torch's allocator goes on using a stream for as long as it keeps memory from it.
        """
        return self.new_stream()

    @abstractmethod
    def stream(self, given: object) -> Stream:
        """Adopts a caller's stream. None is the thread's current stream in torch or CuPy."""

    def ambient_streams(self) -> list[Stream]:
        """The streams that a consumer who names none may be using."""
        return []

    def with_room(self, allocate: Callable[..., T], *args: Any) -> T:
        """Calls a function that takes device memory. If there is none, it has torch release what
        that keeps for reuse, and calls the function once more."""
        return allocate(*args)

    def spare_memory(self) -> int:
        """The free bytes of a GPU, less what torch has given back of its peak. 0 on the host."""
        return 0

    @abstractmethod
    def reserve(self, size: int) -> int:
        """Makes one long-lived allocation."""

    @abstractmethod
    def unreserve(self, address: int) -> None:
        """Frees a reservation at once. No queued work may still use it."""

    @abstractmethod
    def allocate(self, size: int, stream: Stream) -> int:
        """Takes pooled memory, valid on `stream` from this point on. Does not block."""

    @abstractmethod
    def free(self, address: int, stream: Stream) -> None:
        """Returns pooled memory once `stream` reaches this point. Does not block."""

    @abstractmethod
    def host_memory(self, size: int) -> Bytes:
        """Host memory that queued copies and kernels can use. Dropping it does not block."""

    @abstractmethod
    def copy(self, target: int, source: int, size: int, stream: Stream) -> None:
        """Queues a copy. It may block if an end is host memory that is not page-locked."""

    def page_locked(self, memory: Bytes) -> AbstractContextManager[object]:
        """Locks host memory for a scope, if the device allows it. Its end may block."""
        return nullcontext()

    def is_page_locked(self, array: NDArray[Any]) -> bool:
        """Whether a C-ordered array lies in memory that `page_locked` has locked."""
        return False

    def load(self, program: KernelSource) -> Mapping[str, Kernel]:
        """Compiles `program` and returns its kernels. Blocks, so it belongs in set-up."""
        raise NotImplementedError(f"{self.name} runs no kernels")

    @abstractmethod
    def export(self, view: "View", **dlpack_options: Any) -> Any:
        """A DLPack capsule that keeps `view` alive. Orders nothing."""

    @abstractmethod
    def adopt(self, tensor: Any, channels_last: bool = False) -> "View | None":
        """Another library's tensor, if its memory is in that order."""

    @abstractmethod
    def memory_stats(self) -> dict[str, int]:
        """`scratch_bytes` (held by the pool), `scratch_used_bytes` and `pinned_bytes`."""

    @abstractmethod
    def close(self) -> None:
        """Gives pooled memory back. What is still allocated stays valid, and can be freed."""


def channels_first(stored: tuple[int, ...]) -> tuple[int, ...]:
    """The shape that an array has for its users, if in memory its channels come last."""
    return (*stored[:-3], stored[-1], *stored[-3:-1])


def as_stored(array: Any, channels_last: bool) -> Any:
    """A NumPy or CuPy array with its axes in the order that its memory should have."""
    if not channels_last or array.ndim < 3:
        return array
    return array.swapaxes(-3, -2).swapaxes(-2, -1)


class View(NamedTuple):
    """An array without gaps at an address, and whatever keeps that address valid."""

    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    owner: object = None
    read_only: bool = False  # a wish: neither torch nor CuPy can honour it
    channels_last: bool = False  # the third axis from the end is the innermost; else C-ordered

    def strides(self) -> tuple[int, ...] | None:
        if not self.channels_last:
            return None
        depth, height, width = self.shape[-3:]
        size = self.dtype.itemsize
        pixel = depth * size
        return (height * width * pixel, size, width * pixel, pixel)[-len(self.shape) :]

    def interface(self) -> dict[str, Any]:
        """What NumPy's and CUDA's array interfaces have in common."""
        data = (self.address, False)
        fields = {"version": 3, "shape": self.shape, "typestr": self.dtype.str, "data": data}
        return fields | {"strides": self.strides()} if self.channels_last else fields
