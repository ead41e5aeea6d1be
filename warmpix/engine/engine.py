"""The library's face."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Self, TypeVar

from warmpix.api.results import Encoded, EntryInfo, Result
from warmpix.api.tensors import Batch, Lease, Tensor
from warmpix.cache.columns import DECODER, DECODERS
from warmpix.codecs.jpeg.format import JpegFormat, Subsampling
from warmpix.core import finalizers
from warmpix.core.images import shape_of
from warmpix.core.interrupts import Deferred
from warmpix.device import Device, open_device
from warmpix.engine.batch_writer import BatchSpec
from warmpix.engine.combining import Combiner
from warmpix.engine.copies import lease_by_key
from warmpix.engine.given_images import TransformTask
from warmpix.engine.resolution import Resolution, Task
from warmpix.engine.resolve import Resolver, resolve
from warmpix.engine.runtime import Runtime
from warmpix.engine.task_queue import TaskQueue
from warmpix.engine.tasks import AddTask, BatchTask, EncodeTask, GetTask, ReadTask
from warmpix.errors import (
    DeviceFaultError,
    NotCachedError,
)
from warmpix.frontends.items import Boxes, Flips, Items, Sizes, StepLists
from warmpix.frontends.transform import OnError, Transform, check_call, check_encoding, check_views
from warmpix.ops.seeds import Seeds
from warmpix.settings import EngineSettings
from warmpix.sources.keys import (
    Colour,
    Key,
    Mode,
    Options,
    StoreFilter,
    keys_of,
    looks_like_key,
    parse_keys,
)
from warmpix.sources.kinds import Source, as_list

T = TypeVar("T")


def _name_of(device: object) -> object:
    """Turns a torch.device into its name, and leaves anything else as it is."""
    return str(device) if hasattr(device, "type") and hasattr(device, "index") else device


class Engine:
    """A decoder and a cache on one device. Any number of threads may share it.

    A source is encoded bytes, a path, a `Key` or an open file; docs/python.md has them all.

    A `stream` is one from CuPy or torch, an object
    with `__cuda_stream__`, or a raw handle; the default is the thread's current stream. Settings
    that are not given come from `WARMPIX_*` variables; docs/settings.md lists them.

    `exif=False` leaves images as they are stored, not upright. `store_size` scales larger ones
    down to that shorter side before they are cached, by `store_filter`: a filter's name, or a
    Transform whose resize it is to match. `allow_truncated` takes what there is of a file that is
    cut short, and `background` is the colour behind transparent pixels. `mode="unchanged"` keeps
    grey, a palette's indices and alpha, where the default makes RGB. Each gives an image another
    key.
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
        with Deferred():
            if not isinstance(device, Device):
                device = open_device(self.settings.device, self.settings.scratch_budget)
            self._runtime = Runtime(self.settings, device)
            self._finalizer = finalizers.finalize(self, self._runtime.finalize, at_exit=True)
        self.limits, self._combiner = self._runtime.limits, Combiner(self._runtime)

    @property
    def device(self) -> str:
        """`cpu` or `cuda:N`."""
        return self._runtime.device.name

    @property
    def decoder(self) -> str:
        """The decoder that is tried first."""
        return self._runtime.decoder_name

    @property
    def description(self) -> str:
        """The device and decoder in words, with the reason if `auto` found no GPU."""
        return f"decoder {self.decoder} on {self.device} ({self._runtime.device.description})"

    @property
    def fault(self) -> DeviceFaultError | None:
        """Set once the GPU has failed for good."""
        return self._runtime.device.fault

    @property
    def backend(self) -> Device:
        """The device's streams and memory, for the package's own loaders and service."""
        with self._runtime.call() as runtime:
            return runtime.device

    def run(self, task: Task[T]) -> T:
        """Carries a task out on this thread. The methods that take sources are each one task."""
        call = Resolution(self._runtime, task)
        with self._runtime.call() as runtime:
            return resolve(runtime, call)

    def _run_or_combine(self, task: Task[T]) -> T:
        return self._combiner.run(task) if self._combiner.can_take(task) else self.run(task)

    def start(self, task: Task[None]) -> Callable[[], None] | None:
        """Carries a task out as far as it needs no wait for other threads' decodes.

        If any of it is left, returns a function that does the rest, and must be called.
        """
        runtime = self._runtime
        call, resolver = Resolution(runtime, task, paced=False), Resolver(runtime)
        with runtime.call(), ExitStack() as ending:
            ending.enter_context(resolver).add(call)
            resolver.work(wait=False)
            if not resolver.calls:
                return None
            ending.pop_all()

        def finish() -> None:
            with runtime.device.active(), resolver, runtime.call():  # also if the engine has closed
                resolver.work(wait=True)

        return finish

    def new_queue(self) -> TaskQueue:
        """Starts a thread that overlaps the stages of the tasks that it is given. Close it."""
        return TaskQueue(self._runtime)

    def add(
        self,
        sources: Source | Iterable[Source],
        *,
        exif: bool = True,
        store_size: int | None = None,
        store_filter: StoreFilter = None,
        allow_truncated: bool = False,
        background: Colour | None = None,
        mode: Mode = "RGB",
    ) -> list[Result]:
        """Decodes and caches what is not cached yet. A bad source gets a result with `error`.

        The host blocks until every outcome is known. Later reads are ordered after the writes,
        on any stream, with nothing for the caller to do.
        """
        options = Options(exif, store_size, allow_truncated, background, store_filter, mode)
        return self._run_or_combine(AddTask(sources, options))

    def get(
        self,
        source: Source,
        *,
        stream: object = None,
        exif: bool = True,
        store_size: int | None = None,
        store_filter: StoreFilter = None,
        allow_truncated: bool = False,
        background: Colour | None = None,
        mode: Mode = "RGB",
    ) -> Lease:
        """A lease on one image in cache memory, valid on `stream`. Raises if the source is bad.

        A hit does not block the host; a miss blocks while it is decoded. Here a str of 64 hex
        digits is a key. `stream` must outlive the lease.
        """
        if isinstance(source, Key) or looks_like_key(source):
            with self._runtime.call() as runtime:
                return lease_by_key(runtime, Key(source), runtime.device.stream(stream))
        options = Options(exif, store_size, allow_truncated, background, store_filter, mode)
        return self._run_or_combine(GetTask([source], options, stream))

    def read(
        self,
        sources: Source | Iterable[Source],
        *,
        stream: object = None,
        exif: bool = True,
        store_size: int | None = None,
        store_filter: StoreFilter = None,
        allow_truncated: bool = False,
        background: Colour | None = None,
        mode: Mode = "RGB",
    ) -> list[Tensor]:
        """The caller's own copies, valid on `stream`. Raises for the first bad source.

        Hits are copied in one launch and do not block the host; misses block while they are
        decoded. Copies made together share one allocation, which `stream` must outlive.
        """
        options = Options(exif, store_size, allow_truncated, background, store_filter, mode)
        return self._run_or_combine(ReadTask(sources, options, stream))

    def batch(
        self,
        sources: Source | Iterable[Source],
        transform: Transform | None = None,
        *,
        boxes: Boxes = None,
        flips: Flips = None,
        sizes: Sizes = None,
        seeds: Seeds = None,
        steps: StepLists = None,
        out: object = None,
        on_error: OnError = "raise",
        stream: object = None,
        exif: bool = True,
        store_size: int | None = None,
        store_filter: StoreFilter = None,
        allow_truncated: bool = False,
        background: Colour | None = None,
        mode: Mode = "RGB",
    ) -> Batch:
        """One tensor for a model, valid on `stream`, which must outlive it.

        Hits by key or path take a few launches and do not block the host. Bytes block while
        they are hashed, and misses while they are decoded.
        `boxes` gives each item a (top, left, height, width) to cut out first, in pixels of the
        image as it is cached, `sizes` a (height, width) to resize it to, and `flips` says whether
        to mirror it. `steps` gives each a list of its own, which follows its box. `seeds` decide
        random draws, which are otherwise new in each call.
        With `on_error="skip"`, bad items are left out and listed in the result's `errors`.
        `out`, a tensor of the batch's shape and type or a function from that shape to one, is
        filled in place, and is then valid on the thread's current stream too.
        """
        options = Options(exif, store_size, allow_truncated, background, store_filter, mode)
        listed, transform = as_list(sources), check_call(transform, on_error)
        spec = BatchSpec(transform, Items(len(listed), boxes, flips, sizes, seeds, steps), out)
        return self._run_or_combine(BatchTask(listed, options, [spec], on_error, stream))[0]

    def views(
        self,
        sources: Source | Iterable[Source],
        transforms: Sequence[Transform],
        *,
        seeds: Seeds = None,
        on_error: OnError = "raise",
        stream: object = None,
        exif: bool = True,
        store_size: int | None = None,
        store_filter: StoreFilter = None,
        allow_truncated: bool = False,
        background: Colour | None = None,
        mode: Mode = "RGB",
    ) -> list[Batch]:
        """A `batch` for each transform, from one decode of each source.

        The views draw independently, also where they have the same transform.
        """
        options = Options(exif, store_size, allow_truncated, background, store_filter, mode)
        listed, transforms = as_list(sources), check_views(transforms, on_error)
        return self.run(BatchTask.of_views(listed, options, transforms, seeds, on_error, stream))

    def encode(
        self,
        sources: Source | Iterable[Source],
        transform: Transform | None = None,
        quality: int = 75,
        *,
        subsampling: Subsampling | int = "4:2:0",
        boxes: Boxes = None,
        flips: Flips = None,
        sizes: Sizes = None,
        seeds: Seeds = None,
        steps: StepLists = None,
        on_error: OnError = "raise",
        exif: bool = True,
        store_size: int | None = None,
        store_filter: StoreFilter = None,
        allow_truncated: bool = False,
        background: Colour | None = None,
        mode: Mode = "RGB",
    ) -> Encoded:
        """A list with a JPEG file's bytes for each source: what Pillow saves of its `batch` row.

        The images may differ in size, and those of one channel become grey files. The host blocks
        until the files are in its memory; no stream of the caller's takes part.
        It raises the SourceError of the first bad source, which includes an image with alpha or
        with a side over 65,500. With `on_error="skip"`, such items are left out instead: the
        list's `errors` has their errors by place, and its `indices` each file's place.
        """
        options = Options(exif, store_size, allow_truncated, background, store_filter, mode)
        listed, transform = as_list(sources), check_encoding(transform, on_error)
        spec = BatchSpec(transform, Items(len(listed), boxes, flips, sizes, seeds, steps))
        format = JpegFormat(quality, subsampling)
        return self.run(EncodeTask(listed, options, spec, format, on_error))

    def transform(
        self,
        images: Any,
        transform: Transform | None = None,
        *,
        boxes: Boxes = None,
        flips: Flips = None,
        sizes: Sizes = None,
        seeds: Seeds = None,
        steps: StepLists = None,
        out: object = None,
        on_error: OnError = "raise",
        stream: object = None,
    ) -> Batch:
        """Makes a `batch` of images that are on the engine's device already. Does not block a GPU.

        Each is a C-ordered uint8 tensor of any library, (height, width) or (height, width,
        channels) with 1 to 4 channels. `images` is one, a list, or one with a first axis more.
        They are read after what the thread's current stream has queued, and before what it queues
        next, so they may be freed or changed on that stream as soon as this returns.
        """
        transform = check_call(transform, on_error)

        def spec_for(count: int) -> BatchSpec:
            return BatchSpec(transform, Items(count, boxes, flips, sizes, seeds, steps), out)

        return self.run(TransformTask(images, spec_for, on_error, stream))

    def __contains__(self, key: object) -> bool:
        with Deferred(), self._runtime.gate:
            return bool(self._runtime.cache.contains(parse_keys([key]))[0])

    def missing(self, keys: str | Iterable[str]) -> list[Key]:
        """Those of `keys` that are not cached. Counts no hit or miss."""
        listed = [keys] if isinstance(keys, str) else list(keys)
        with Deferred(), self._runtime.gate:
            absent = ~self._runtime.cache.contains(parse_keys(listed))
        return [Key(listed[place]) for place in absent.nonzero()[0].tolist()]

    def info(self, key: str) -> EntryInfo:
        """Describes an entry without counting a read. Raises NotCachedError."""
        with Deferred(), self._runtime.gate:
            found = self._runtime.cache.describe(parse_keys([key]))
        if found is None:
            raise NotCachedError.of(key)
        layout, reads, pinned = found
        return EntryInfo(Key(key), shape_of(layout), DECODERS[layout[DECODER]], reads, pinned)

    def keys(self) -> list[Key]:
        with self._runtime.call() as runtime:
            return keys_of(runtime.cache.listing())

    def pin(self, key: str) -> None:
        """Exempts an entry from eviction. Raises NotCachedError."""
        self._set_pinned(key, True)

    def unpin(self, key: str) -> None:
        """Undoes any number of `pin` calls. Raises NotCachedError."""
        self._set_pinned(key, False)

    def _set_pinned(self, key: str, pinned: bool) -> None:
        with self._runtime.call() as runtime:
            if not runtime.cache.set_pinned(parse_keys([key]), pinned):
                raise NotCachedError.of(key)

    def remove(self, key: str) -> bool:
        """Drops an entry, pinned or not, and tells whether there was one.

        Leases on it stay valid. Does not block.
        """
        with self._runtime.call() as runtime:
            return runtime.cache.remove(parse_keys([key]))

    def clear(self) -> None:
        """Removes every entry, and starts the policy afresh. Counters go on. Does not block."""
        with self._runtime.call() as runtime:
            runtime.cache.clear()

    def stats(self) -> dict[str, Any]:
        """Live counters and memory use; docs/api.md explains each."""
        with self._runtime.call() as runtime:
            return runtime.stats()

    def close(self) -> None:
        """Ends running calls, synchronises the cache stream, and only then frees memory.

        Calls on other threads finish or fail with ClosedError. In a signal handler that has
        interrupted a call, it returns at once, and the rest follows when that call has ended.

        Raises what CUDA reports. An engine that is dropped or left at exit closes in the same
        way, and warns instead. Tensors made from leases stay valid.
        """
        self._runtime.close()
        finalizers.cancel(self._finalizer)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
