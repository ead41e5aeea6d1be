"""What a service asks of one engine, or of many: decoded images, as data.

But for the functions in a `Delivery`, arguments, answers and errors can all be pickled. So a store
may pass its calls on to another process.
"""

import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmpix.api.results import EntryInfo, Result
from warmpix.codecs.jpeg.format import JpegFormat
from warmpix.core.admit import Admit, admit_all
from warmpix.device.base import Ints
from warmpix.errors import InvalidArgumentError
from warmpix.frontends.items import Boxes, Flips, Items, Share, Sizes, StepLists
from warmpix.frontends.transform import OnError, Transform
from warmpix.ops.seeds import Seeds
from warmpix.settings import EngineSettings
from warmpix.sources.keys import Key, Options
from warmpix.sources.kinds import Source

if TYPE_CHECKING:
    from prometheus_client import Metric

HEADROOM = 128  # bytes that a store leaves before an array where it can, for a header

# Gives host memory of so many bytes and its address, on any thread, or raises a WarmpixError.
Place: TypeAlias = Callable[[int], tuple[memoryview, int]]


@dataclass(slots=True)
class HostArray:
    """A C-ordered array in host memory, after `headroom` bytes that its receiver may overwrite.

    A header that fits there joins the array without a copy.
    """

    memory: memoryview
    headroom: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @classmethod
    def empty(cls, shape: tuple[int, ...], dtype: np.dtype[Any], headroom: int = 0) -> "HostArray":
        memory = np.empty(headroom + math.prod(shape) * dtype.itemsize, np.uint8)
        return cls(memory.data, headroom, shape, dtype)

    @classmethod
    def of(cls, array: NDArray[Any]) -> "HostArray":
        return cls(array.reshape(-1).view(np.uint8).data, 0, array.shape, array.dtype)

    @classmethod
    def of_files(
        cls, files: Sequence[bytes | memoryview], place: Place | None = None
    ) -> "HostArray":
        """Joins files into an array of one axis, in `place` if there is one."""
        shape, dtype = (sum(map(len, files)),), np.dtype(np.uint8)
        if place is None:
            return cls(memoryview(b"".join(files)), 0, shape, dtype)
        (memory, _), end = place(HEADROOM + shape[0]), HEADROOM
        for file in files:
            memory[end : (end := end + len(file))] = file
        return cls(memory, HEADROOM, shape, dtype)

    @property
    def is_of_files(self) -> bool:
        """Tells an image's file from its pixels, which have more axes."""
        return len(self.shape) == 1

    @property
    def data(self) -> memoryview:
        return self.memory[self.headroom :]

    @property
    def nbytes(self) -> int:
        return len(self.memory) - self.headroom

    def numpy(self) -> NDArray[Any]:
        """A view, which may be read-only."""
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        return HostArray.of, (self.numpy(),)  # pickle's protocol 5 need not copy an ndarray


class SharedArray(NamedTuple):
    """An array that was copied into memory of a sharing session's."""

    loan: dict[str, Any]  # tells the session's client where
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Answer(NamedTuple):
    results: list[Result]  # one for each source
    array: HostArray | SharedArray | None  # with its axes in the order of its memory
    table: Ints | None = None  # behind a batch's `Geometry`; or the sizes of `encode`'s files

    @classmethod
    def of_image(cls, result: Result, array: HostArray | SharedArray | None) -> "Answer":
        """One image's answer, whose result gets the shape of any pixels on the host."""
        if isinstance(array, HostArray) and not array.is_of_files and array.shape != result.shape:
            result = Result._make((result.key, array.shape, *result[2:]))
        return cls([result], array)


class Delivery(NamedTuple):
    """How the caller wants an array."""

    pixels: bool = True  # else only the result of one image, with its shape after any transform
    admit: Admit = admit_all
    session: str | None = None  # the sharing session whose memory is to hold it
    returned: tuple[int, ...] = ()  # loans that the session's client has finished with
    place: Place | None = None  # where a store in this process is to put that of a batch
    jpeg: JpegFormat | None = None  # it is wanted as such a file, and in no session's memory


class Payload(enum.Enum):
    NOTHING = enum.auto()
    TENSOR = enum.auto()  # on the device
    PIXELS = enum.auto()  # in host memory


class Want(NamedTuple):
    """What is to be made of one image."""

    payload: Payload
    transform: Transform | None = None
    jpeg: JpegFormat | None = None  # with kernels, PIXELS then come as such a file

    @classmethod
    def of(cls, spec: Transform | None, delivery: Delivery) -> "Want":
        if not delivery.pixels:
            return cls(Payload.TENSOR if spec else Payload.NOTHING, spec)
        payload = Payload.PIXELS if delivery.session is None else Payload.TENSOR
        return cls(payload, spec, delivery.jpeg)


class BatchRequest(NamedTuple):
    """The arguments of `Engine.batch` that a store is given with its sources."""

    transform: Transform
    boxes: Boxes = None
    flips: Flips = None
    on_error: OnError = "raise"
    share: Share | None = None
    sizes: Sizes = None
    seeds: Seeds = None
    steps: StepLists = None

    def items(self, count: int) -> Items:
        return Items(count, self.boxes, self.flips, self.sizes, self.seeds, self.steps)


class Backing(NamedTuple):
    """What a store runs on."""

    device: str
    decoder: str


class Store(ABC):
    """The routes' interface to engines. Methods raise WarmpixErrors, and never block the loop.

    Cancelling a call gives up its work. Arrays are complete when they are returned. A file may be
    a memoryview, which must not change for as long as anything refers to it.
    """

    settings: EngineSettings

    @abstractmethod
    async def image(
        self, source: Source, options: Options, spec: Transform | None, delivery: Delivery
    ) -> Answer:
        """One image, by its key or from a file. Its result has the shape of its pixels.

        With `delivery.jpeg`, the array is that file. But a store without kernels gives the pixels,
        so that its callers' cores share the encoding.
        """

    @abstractmethod
    async def add(self, sources: Sequence[Source], options: Options) -> list[Result]:
        """Decodes and caches sources. A bad one gets an `error`; a ResourceError is raised."""

    @abstractmethod
    async def batch(
        self, sources: Sequence[Source], options: Options, request: BatchRequest, delivery: Delivery
    ) -> Answer: ...

    @abstractmethod
    async def encode(
        self, sources: Sequence[Source], options: Options, request: BatchRequest, delivery: Delivery
    ) -> Answer:
        """A `delivery.jpeg` file for each source that is not skipped, joined into the array."""

    @abstractmethod
    async def missing(self, keys: Sequence[Key]) -> list[Key]: ...

    @abstractmethod
    async def info(self, key: Key) -> EntryInfo: ...

    @abstractmethod
    async def keys(self) -> list[Key]: ...

    @abstractmethod
    async def set_pinned(self, key: Key, pinned: bool) -> None: ...

    @abstractmethod
    async def remove(self, key: Key) -> bool: ...

    @abstractmethod
    async def clear(self) -> None: ...

    async def sharing_socket(self) -> str:
        """Where a client on this machine gets a sharing session."""
        raise InvalidArgumentError("the server was not started with --share")

    async def prove_session(self, session: str) -> None:
        """Notes that a sharing session's client has been let in. Raises if there is none such."""
        await self.sharing_socket()

    @abstractmethod
    async def stats(self) -> dict[str, Any]: ...

    @abstractmethod
    async def metrics(self, own: "list[Metric]") -> "list[Metric]":
        """Collects all metrics, with the caller's `own`, even when a device has failed."""

    @abstractmethod
    async def health(self) -> Backing:
        """Checks liveness: raises if only a restart of this process can help."""

    @abstractmethod
    async def readiness(self) -> Backing:
        """Checks readiness: raises unless images can be decoded."""

    @abstractmethod
    def close(self) -> None:
        """Gives up the work in progress, and blocks until that has ended."""
