"""The library's face."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

from warmpix.arrays import Batch, Lease, Tensor
from warmpix.device import Device, open_device
from warmpix.engine.batching import Order, Transforming
from warmpix.engine.core import Core
from warmpix.engine.notifying import Notify, Report, Want
from warmpix.engine.requests import Add, Admit, Get, Read
from warmpix.errors import DeviceFaultError, NotCachedError, detached
from warmpix.interrupts import Deferred
from warmpix.keys import Colour, Key, Options, looks_like_key
from warmpix.results import EntryInfo, Result
from warmpix.settings import EngineSettings
from warmpix.sources import Source, as_list
from warmpix.transform.items import Boxes, Flips, Items
from warmpix.transform.spec import OnError, Transform, check_call


def _name_of(device: object) -> object:
    """A torch.device prints as its name."""
    return str(device) if hasattr(device, "type") and hasattr(device, "index") else device


class Engine:
    """A decoder and a cache on one device. Any number of threads may share it.

    A source is encoded bytes, a path, a `Key` or an open file; docs/python.md has them all.

    A `stream` is one from CuPy or torch, an object
    with `__cuda_stream__`, or a raw handle; the default is the thread's current stream. Settings
    that are not given come from `WARMPIX_*` variables; docs/settings.md lists them.

    `exif=False` leaves images as they are stored, not upright. `store_size` scales larger ones
    down to that shorter side before they are cached. `allow_truncated` takes what there is of a
    file that is cut short, and `background` is the colour behind transparent pixels. Each gives
    an image another key.
    """

    def __init__(
        self,
        device: object = None,
        cache_size: int | str | None = None,
        cache_policy: str | None = None,
        **settings: Any,
    ) -> None:
        self.settings = EngineSettings.load(
            device=device.name if isinstance(device, Device) else _name_of(device),
            cache_size=cache_size,
            cache_policy=cache_policy,
            **settings,
        )
        if not isinstance(device, Device):
            device = open_device(self.settings.device, self.settings.scratch_budget)
        self._core = Core(self.settings, device)
        self.limits = self._core.limits
        self._finalizer = weakref.finalize(self, self._core.finalize)

    @property
    def device(self) -> str:
        """`cpu` or `cuda:N`."""
        return self._core.device.name

    @property
    def decoder(self) -> str:
        """The decoder that is tried first."""
        return self._core.decoder_name

    @property
    def description(self) -> str:
        """The device and decoder in words, with the reason if `auto` found no GPU."""
        core = self._core
        return f"decoder {core.decoder_name} on {core.device.name} ({core.device.description})"

    @property
    def fault(self) -> DeviceFaultError | None:
        """Set once the GPU has failed for good."""
        return self._core.device.fault

    @contextmanager
    def _call(self) -> Iterator[Core]:
        core = self._core
        with Deferred(), core.gate, core.device.active():
            if core.device.fault:
                raise detached(core.device.fault)
            yield core

    def add(
        self,
        sources: Source | Iterable[Source],
        *,
        exif: bool = True,
        store_size: int | None = None,
        allow_truncated: bool = False,
        background: Colour | None = None,
    ) -> list[Result]:
        """Decodes and caches what is not cached yet. A bad source gets a result with `error`.

        The host blocks until every outcome is known. Later reads are ordered after the writes,
        on any stream, with nothing for the caller to do.
        """
        listed = as_list(sources)
        with self._call() as core:
            request = Add(core.context, len(listed))
            core.ingest.run(listed, Options(exif, store_size, allow_truncated, background), request)
            request.wait()
            return request.reporter()()

    def get(
        self,
        source: Source,
        *,
        stream: object = None,
        exif: bool = True,
        store_size: int | None = None,
        allow_truncated: bool = False,
        background: Colour | None = None,
    ) -> Lease:
        """A lease on one image in cache memory, valid on `stream`. Raises if the source is bad.

        A hit does not block the host; a miss blocks while it is decoded. Here a str of 64 hex
        digits is a key. `stream` must outlive the lease.
        """
        if looks_like_key(source):
            source = Key(source)
        with self._call() as core:
            request = Get(core.context, core.device.stream(stream))
            core.ingest.run(
                [source], Options(exif, store_size, allow_truncated, background), request
            )
            request.wait()
            request.raise_first(name_index=False)
            return request.leases.pop()

    def read(
        self,
        sources: Source | Iterable[Source],
        *,
        stream: object = None,
        exif: bool = True,
        store_size: int | None = None,
        allow_truncated: bool = False,
        background: Colour | None = None,
    ) -> list[Tensor]:
        """The caller's own copies, valid on `stream`. Raises for the first bad source.

        Hits are copied in one launch and do not block the host; misses block while they are
        decoded. Copies made together share one allocation, which `stream` must outlive.
        """
        listed = as_list(sources)
        with self._call() as core:
            request = Read(core.context, len(listed), core.device.stream(stream))
            core.ingest.run(listed, Options(exif, store_size, allow_truncated, background), request)
            request.wait()
            tensors, request.tensors = request.tensors, []
            request.raise_first()
            return tensors

    def batch(
        self,
        sources: Source | Iterable[Source],
        transform: Transform | None = None,
        *,
        boxes: Boxes = None,
        flips: Flips = None,
        out: object = None,
        on_error: OnError = "raise",
        stream: object = None,
        exif: bool = True,
        store_size: int | None = None,
        allow_truncated: bool = False,
        background: Colour | None = None,
    ) -> Batch:
        """One tensor for a model, valid on `stream`, which must outlive it.

        Hits by key or path take three launches and do not block the host. Bytes block while they
        are hashed, and misses while they are decoded.
        `boxes` gives each item a (top, left, height, width) to cut out first, in pixels of the
        image as it is cached, and `flips` says whether to mirror it last. With `on_error="skip"`,
        bad items are left out and listed in the result's `errors`. `out`, a tensor of the batch's
        shape and type, is filled in place, and is then valid on the thread's current stream too.
        """
        listed = as_list(sources)
        order = Order(check_call(transform, on_error), Items(len(listed), boxes, flips), out)
        return self._batch(
            listed, order, Options(exif, store_size, allow_truncated, background), on_error, stream
        )

    def _batch(
        self,
        sources: Sequence[Source],
        order: Order,
        options: Options,
        on_error: OnError,
        stream: object = None,
    ) -> Batch:
        with self._call() as core:
            request = Transforming(core.context, self.settings, order, core.device.stream(stream))
            with request.writing():
                core.ingest.run(sources, options, request)
                request.wait()
                batch = request.take_batch()
            if on_error == "raise":
                request.raise_first()
            return batch

    def _transform(self, lease: Lease, transform: Transform, admit: Admit) -> Tensor:
        """For the service: transforms one image that it holds already."""
        claim = lease._live()
        with self._call() as core:
            order = Order(transform, Items(1), admit=admit)
            request = Transforming(core.context, self.settings, order, claim.stream)
            core.cache.share(claim.owner, hit=False)
            request.deliver([0], [claim.owner], lease.cached)
            request.wait()
            request.raise_first(name_index=False)
            image = request.take_batch()
            image.shape = image.shape[1:]
            return image

    def _submit(
        self, sources: Sequence[Source], options: Options, wants: Sequence[Want], report: Report
    ) -> None:
        """`add` for the service: reports by callback, and does not wait for Pillow."""
        with self._call() as core:
            request = Notify(core.context, wants, core.answer_stream, report)
            core.ingest.run(sources, options, request)

    def __contains__(self, key: object) -> bool:
        self._core.gate.check()
        return key in self._core.cache

    def missing(self, keys: str | Iterable[str]) -> list[Key]:
        """Those of `keys` that are not cached. Counts no hit or miss."""
        keys = [keys] if isinstance(keys, str) else keys
        return [Key(key) for key in keys if key not in self]

    def info(self, key: str) -> EntryInfo:
        """Describes an entry without counting a read. Raises NotCachedError."""
        self._core.gate.check()
        entry = self._core.cache.peek(key)
        if entry is None:
            raise NotCachedError.of(key)
        return EntryInfo(Key(key), entry.shape, entry.decoder, entry.reads, entry.pinned)

    def keys(self) -> list[Key]:
        with self._call() as core:
            return [Key(key) for key in core.cache.listing()]

    def pin(self, key: str) -> None:
        """Exempts an entry from eviction. Raises NotCachedError."""
        with self._call() as core:
            core.cache.set_pinned(key, True)

    def unpin(self, key: str) -> None:
        """Undoes any number of `pin` calls. Raises NotCachedError."""
        with self._call() as core:
            core.cache.set_pinned(key, False)

    def remove(self, key: str) -> bool:
        """Drops an entry, pinned or not, and tells whether there was one.

        Leases on it stay valid. Does not block.
        """
        with self._call() as core:
            return core.cache.remove(key)

    def clear(self) -> None:
        """Removes every entry, and starts the policy afresh. Counters go on. Does not block."""
        with self._call() as core:
            core.cache.clear()

    def stats(self) -> dict[str, Any]:
        """Live counters and memory use; docs/api.md explains each."""
        with self._call() as core:
            return core.stats()

    def close(self) -> None:
        """Ends running calls, synchronises the cache stream, and only then frees memory.

        Calls on other threads finish or fail with ClosedError.

        Raises what CUDA reports. An engine that is dropped or left at exit closes in the same
        way, and warns instead. Tensors made from leases stay valid.
        """
        self._core.close()
        self._finalizer.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
