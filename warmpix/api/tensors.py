"""Device arrays that other libraries can take, and what keeps them valid."""

import math
import os
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Protocol, Self, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from warmpix.api.results import Result
from warmpix.core.finalizers import finalize
from warmpix.core.gate import Gate
from warmpix.core.interrupts import Deferred
from warmpix.device import Device, Fence, Scratch, Stream, Transfers
from warmpix.device.base import Ints, View, address_of, as_stored, channels_first
from warmpix.device.dtypes import BFLOAT16, UINT16, as_bfloat16, name_of
from warmpix.errors import ClosedError, DeviceError, InvalidArgumentError, WarmpixError
from warmpix.frontends.arrangement import Arrangement
from warmpix.frontends.transform import Transform
from warmpix.pipeline.geometry import WINDOW, Geometry, is_known
from warmpix.sources.keys import Key

UINT8 = np.dtype(np.uint8)
_HOST = (1, 0)  # as DLPack names it
_NO_ORDERING = -1  # DLPack's stream value for "the consumer will see to it"


class Producer(Protocol):
    """Where arrays come from: an engine's runtime, or a client's."""

    @property
    def device(self) -> Device: ...

    @property
    def gate(self) -> Gate: ...

    @property
    def transfers(self) -> Transfers | None: ...


_Release: TypeAlias = Callable[[list[Fence]], None]
# Releases that have met a stream under capture. They are tried again when the next ref is made.
_postponed: deque[tuple[Producer, dict[Hashable, Stream], _Release]] = deque()


def _drop_ref(producer: Producer, streams: dict[Hashable, Stream], release: _Release) -> None:
    if os.getpid() != producer.gate.pid:
        return
    try:
        with producer.device.active():
            if any(stream.is_capturing() for stream in streams.values()):
                _postponed.append((producer, streams, release))  # a fence would never be done
            else:
                release([stream.record() for stream in streams.values()])
    except DeviceError as error:
        warnings.warn(f"device memory was not released: {error}", RuntimeWarning, stacklevel=1)


class MemoryRef:
    """Keeps memory valid for as long as anything refers to this object, exported tensors too.

    It lists the streams that use the memory. When the last reference goes, it records a fence on
    each and hands them to `release`.
    """

    __slots__ = ("__weakref__", "owner", "producer", "stream", "streams", "written")

    def __init__(
        self,
        producer: Producer,
        stream: Stream,
        owner: Any = None,
        release: _Release | None = None,
    ) -> None:
        self.producer, self.stream, self.owner = producer, stream, owner
        self.streams: dict[Hashable, Stream] = {stream.id: stream}
        self.written: Fence | None = None  # what a further stream must wait for
        if release is not None:
            finalize(self, _drop_ref, producer, self.streams, release)
        for _ in range(len(_postponed)):
            with Deferred(), suppress(IndexError):  # another thread took it
                _drop_ref(*_postponed.popleft())

    def use_on(self, stream: Stream) -> None:
        if self.written is not None and stream.id not in self.streams:
            stream.wait(self.written)  # guard: consumer-waits
        self.streams[stream.id] = stream  # guard: consumer-fenced


class Tensor:
    """An array on a device, which belongs to the caller. It is C-ordered, or else channels-last.

    It is valid on the stream of the call that made it. DLPack makes it valid on the consumer's
    stream as well, without blocking the host. Its memory is reused only after this object and all
    that were made from it are gone, and the work then queued on those streams is done.
    """

    __slots__ = (
        "__weakref__",
        "_address",
        "_channels_last",
        "_exported",
        "_ref",
        "dtype",
        "shape",
    )
    _read_only = False

    def __init__(
        self,
        ref: MemoryRef,
        address: int,
        stored: tuple[int, ...],  # the shape, in the order of the memory
        dtype: np.dtype[Any],
        channels_last: bool = False,
    ):
        self._ref: MemoryRef | None = ref
        self._exported: View | None = None
        self._address, self._channels_last = address, channels_last
        self.shape = channels_first(stored) if channels_last else stored
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"<warmpix.{type(self).__name__} {self.shape} {name_of(self.dtype)}>"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def device(self) -> str:
        return self._live().producer.device.name

    def _live(self) -> MemoryRef:
        ref = self._ref
        if ref is None:
            raise ClosedError("the lease was released; call Engine.get again")
        ref.producer.gate.check_process()
        return ref

    def _view(self, ref: MemoryRef) -> View:
        return View(
            self._address, self.shape, self.dtype, ref, self._read_only, self._channels_last
        )

    @property
    def _stored(self) -> tuple[int, ...]:
        shape = self.shape
        return (*shape[:-3], *shape[-2:], shape[-3]) if self._channels_last else shape

    def _part(self, offset: int, stored: tuple[int, ...]) -> "Tensor":
        return Tensor(self._live(), self._address + offset, stored, self.dtype, self._channels_last)

    def as_stored(self) -> "Tensor":
        """The same memory as a C-ordered array."""
        return Tensor(self._live(), self._address, self._stored, self.dtype)

    def copy_to(self, address: int) -> Fence:
        """Queues a copy to device memory that is valid on the array's stream, and returns a fence
        that follows it. Does not block."""
        ref = self._live()
        with Deferred(), ref.producer.device.active():
            if size := self.nbytes:
                ref.producer.device.copy(address, self._address, size, ref.stream)
            return ref.stream.record()

    def use_on(self, stream: object) -> None:
        """Makes the array valid on one more stream, and holds its memory for that stream's work.

        Call it before a tensor made from this one moves to a stream that warmpix has not been
        told of; torch's `record_stream` does nothing for foreign memory. Does not block.
        """
        ref = self._live()
        with Deferred(), ref.producer.device.active():
            self._use_on(ref, ref.producer.device.stream(stream))

    def _use_on(self, ref: MemoryRef, stream: Stream) -> None:
        ref.use_on(stream)

    def numpy(self, out: NDArray[Any] | None = None) -> NDArray[Any]:
        """A copy in host memory. Blocks until the array's stream has reached this point.

        NumPy has no bfloat16, so that comes as records of one uint16.
        """
        if self._channels_last:
            stored = self.as_stored().numpy(None if out is None else as_stored(out, True))
            return np.moveaxis(stored, -1, -3) if out is None else out
        ref = self._live()
        device, gate, transfers = ref.producer.device, ref.producer.gate, ref.producer.transfers
        with Deferred(), device.active():
            array = np.empty(self.shape, self.dtype) if out is None else out
            if (array.shape, array.dtype) != (self.shape, self.dtype) or not array.flags.carray:
                raise InvalidArgumentError(
                    f"out must be writable, C-ordered {self.dtype} {self.shape}"
                )
            if transfers is not None:
                with suppress(*(() if self._read_only else (ClosedError,))), gate:
                    transfers.download(array, self._address, ref.stream)
                    return array
            # The caller's own array outlives its engine, and so the staging pool.
            device.copy(address_of(array), self._address, array.nbytes, ref.stream)
            ref.stream.record().synchronize()
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("np.asarray copies a warmpix array; from_dlpack does not")
        return self.numpy().astype(dtype or self.dtype, copy=False)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._live().producer.device.dlpack_id

    def __dlpack__(
        self, *, stream: Any = None, copy: bool | None = None, dl_device: Any = None, **options: Any
    ) -> Any:
        """Exports the array, valid on the consumer's stream. Blocks only to copy to the host."""
        if self.dtype == BFLOAT16:
            bits = self._part(0, self._stored)
            bits.dtype = UINT16
            given = {"stream": stream, "copy": copy, "dl_device": dl_device}
            return as_bfloat16(bits.__dlpack__(**given, **options))
        ref = self._live()
        device = ref.producer.device
        if dl_device is not None and tuple(dl_device) != device.dlpack_id:
            if tuple(dl_device) != _HOST or copy is False:
                raise BufferError(f"the array is on {device.name}, and can be copied to the CPU")
            return self.numpy().__dlpack__(**options)
        with Deferred(), device.active():
            view = self._copy(ref) if copy else self._view(ref)
            if stream != _NO_ORDERING:
                cast(MemoryRef, view.owner).use_on(device.stream(1 if stream is None else stream))
            return device.export(view, **options)

    def _copy(self, ref: MemoryRef) -> View:
        """Copies the array into memory of its own, valid on the array's stream."""
        device, stream = ref.producer.device, ref.stream
        if any(known.is_capturing() for known in list(ref.streams.values())):
            raise InvalidArgumentError.of_capture()
        memory = Scratch(device, [max(self.nbytes, 1)], stream)
        own = MemoryRef(ref.producer, stream, release=memory.free)
        device.copy(memory.addresses[0], self._address, self.nbytes, stream)
        own.written = stream.record()  # guard: copy-written
        return View(memory.addresses[0], self.shape, self.dtype, own, False, self._channels_last)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Exports the array, valid on its stream and the current CuPy and torch streams.

        The protocol has no release signal; consumers keep this object alive instead. So from
        here on the memory is held until this object is gone, even past a lease's `release`. A lease
        gives all such consumers the same copy.
        """
        ref = self._live()
        device = ref.producer.device
        if device.name == "cpu":
            raise AttributeError("the array is in host memory")
        with Deferred(), device.active():
            if self._exported is None:  # consumers ask more than once
                self._exported = self._view_to_write(ref)
            for stream in device.ambient_streams():
                cast(MemoryRef, self._exported.owner).use_on(stream)
        return {**self._exported.interface(), "stream": ref.stream.ptr}

    def _view_to_write(self, ref: MemoryRef) -> View:
        """A view for a consumer that may write, as it ignores the read-only flag."""
        return self._view(ref)


class _Uncopied(Tensor):
    __slots__ = ()
    _read_only = True


def _is_numpy(request: dict[str, Any]) -> bool:
    """Whether these arguments of `__dlpack__` are NumPy's, which honours the read-only flag.

    DLPack does not name the consumer, and torch and CuPy speak the version that has the flag but
    ignore it. Unlike NumPy, torch leaves out what is None, and CuPy always gives a stream.
    """
    has_flag = (request.get("max_version") or (0,))[0] >= 1
    return has_flag and request.keys() == {"copy", "dl_device", "max_version"}


class Lease(Tensor):
    """A decoded image in cache memory, uint8 height x width x channels.

    It is valid on the stream given to `Engine.get`, and is not evicted while leased. NumPy gets a
    read-only array on that memory. Other consumers could write to it, so they get a copy, unless
    they pass `copy=False` or are given `no_copy()`. Tensors made from it stay valid for as long as
    they live: past `release`, removal, and the engine's close.
    """

    __slots__ = ("_copies", "_last_copy", "_mode", "cached", "decoder", "key")
    _read_only = True

    def __init__(
        self,
        ref: MemoryRef,
        address: int,
        shape: tuple[int, ...],
        key: Key,
        decoder: str,
        cached: bool,
        mode: int = 0,  # as core/images.py numbers it; only the engine knows
    ) -> None:
        super().__init__(ref, address, shape, UINT8)
        self.key, self.decoder, self.cached, self._mode = key, decoder, cached, mode
        self._copies: list[weakref.ref[MemoryRef]] = []
        self._last_copy: View | None = None  # JAX relies on the lease to keep what it reads

    def no_copy(self) -> Tensor:
        """The cache's own memory, for any consumer, who must not write to it.

        It is `copy=False` for those that cannot pass that. Valid on the lease's streams, it keeps
        the entry from eviction for as long as it lives. Does not block.
        """
        return _Uncopied(self._live(), self._address, self.shape, self.dtype)

    def __dlpack__(self, **request: Any) -> Any:
        """Exports the array, valid on the consumer's stream. Blocks only to copy to the host."""
        if request.get("copy") is None and not (self.device == "cpu" and _is_numpy(request)):
            request["copy"] = True
        return super().__dlpack__(**request)

    def _view_to_write(self, ref: MemoryRef) -> View:
        return self._copy(ref)

    def _copy(self, ref: MemoryRef) -> View:
        """Copies the image, valid on all the lease's streams: its consumer may not know of it."""
        view = self._last_copy = super()._copy(ref)
        own = cast(MemoryRef, view.owner)
        self._copies = [*(copy for copy in self._copies if copy()), weakref.ref(own)]
        for stream in list(ref.streams.values()):
            own.use_on(stream)  # guard: copy-inherits
        return view

    def _use_on(self, ref: MemoryRef, stream: Stream) -> None:
        ref.use_on(stream)
        for own in filter(None, [copy() for copy in self._copies]):
            own.use_on(stream)  # guard: copy-follows

    def release(self) -> None:
        """Ends the lease. Reads that are already queued stay safe. Does not block."""
        self._ref = self._last_copy = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.release()


class Batch(Tensor):
    """The tensor that `batch` makes: one row for each source that was not skipped, in order.

    With tiles, patches or ragged images, a source has `counts` rows instead.
    """

    __slots__ = ("_keys", "_results", "_table", "decoded_by", "transform")

    def __init__(
        self,
        ref: MemoryRef,
        address: int,
        stored: tuple[int, ...],
        transform: Transform,
        results: Callable[[], list[Result]],
        keys: Ints,
        table: Callable[[], Ints],
        decoded_by: Callable[[str], bool] = lambda decoder: False,
    ) -> None:
        channels_last = transform.layout == "channels_last"
        super().__init__(ref, address, stored, transform.values.dtype, channels_last)
        self.transform = transform
        self._table: Callable[[], Ints] | Ints = table
        self._results: Callable[[], list[Result]] | list[Result] = results
        self._keys = keys  # a row for every source
        self.decoded_by = decoded_by  # whether a decoder made any image; quicker than `results`

    @property
    def holder(self) -> Any:
        """The object whose memory this is, if it came from `out`."""
        owner = self._live().owner
        return owner.owner if isinstance(owner, View) else None

    def lazy_results(self) -> Callable[[], list[Result]]:
        """Returns a function that gives `results`, and does not keep the batch's memory."""
        return self._results if callable(self._results) else self._results.copy

    def geometry_table(self) -> Ints:
        """The numbers behind `geometry`, as the service sends them."""
        if callable(table := self._table):
            table = self._table = table()
        return table

    def _arrangement(self) -> Arrangement:
        return Arrangement.of_array(self.transform, self.geometry_table()[:, WINDOW], self.shape)

    @property
    def geometry(self) -> Geometry:
        """For each source that was kept, what the batch shows of its image."""
        if not is_known(self.geometry_table()):
            raise InvalidArgumentError(
                "a batch has no geometry if its steps may rotate, shear or shift an image; "
                "crops, padding, flips and resizes have one"
            )
        return Geometry(self.geometry_table(), self._arrangement().canvases)

    @property
    def counts(self) -> Ints:
        """For each source that was kept, how many entries of the first axis are its."""
        return self._arrangement().counts

    def split(self) -> list[Tensor]:
        """For each source that was kept, its image, tiles or patches. They are not copied."""
        arrangement = self._arrangement()
        return [
            self._part(start * arrangement.entry_bytes, arrangement.shape_of_item(item))
            for item, start in enumerate(arrangement.starts.tolist())
        ]

    @property
    def results(self) -> list[Result]:
        """For every source, what `add` would report."""
        if callable(results := self._results):
            results = self._results = results()
        return results

    @property
    def indices(self) -> list[int]:
        """For each row, the place of its source."""
        errors = self.errors
        return [index for index in range(len(self._keys)) if index not in errors]

    @property
    def errors(self) -> dict[int, WarmpixError]:
        """Why sources were skipped, by their places."""
        if self.transform.has_row_for_each and self.shape[0] == len(self._keys):
            return {}  # without the time that listing the results takes
        return {i: result.error for i, result in enumerate(self.results) if result.error}
