"""An engine that lives in another process."""

import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, Self, cast

import numpy as np

from warmpix.api import wire
from warmpix.api.outputs import copy_into
from warmpix.api.result_table import ResultTable
from warmpix.api.results import Encoded, EntryInfo, Result
from warmpix.api.tensors import Batch, Lease, Tensor
from warmpix.client.connection import Connection, Frame
from warmpix.client.link import Arguments, Links
from warmpix.client.receiver import HttpRequest, Received, Receiver
from warmpix.client.upload import RequestBody
from warmpix.client.uploader import Resolved, Uploader
from warmpix.codecs.jpeg.format import JpegFormat, Subsampling
from warmpix.core.gate import Gate
from warmpix.core.interrupts import Deferred
from warmpix.device import Device
from warmpix.device.base import Ints
from warmpix.errors import NotCachedError, SourceError, TooLargeError, without_traceback
from warmpix.frontends.items import Boxes, Flips, Items, Sizes, StepLists
from warmpix.frontends.transform import OnError, Transform, check_call, check_encoding, check_views
from warmpix.ops.seeds import Seeds, seeds_of_views
from warmpix.sources.files import split
from warmpix.sources.keys import Colour, Key, Mode, Options, StoreFilter, keys_of, looks_like_key
from warmpix.sources.kinds import Source, as_list

_FILES_PER_REQUEST = 256
_BYTES_PER_REQUEST = 64 << 20


def _parameters(options: Options) -> dict[str, Any]:
    """Writes the options as a query's parameters."""
    given = {
        "store_size": options.store_size,
        "store_filter": options.store_filter,
        "allow_truncated": bool(options.allow_truncated),
        "background": ",".join(map(str, options.background or ())),
        "mode": options.unchanged and options.mode,
    }
    return {"exif": options.exif} | {name: value for name, value in given.items() if value}


def _listed(sources: object) -> list[Source]:
    """Runs a caller's iterator, which must stay interruptible. A list keeps its class."""
    return sources if isinstance(sources, list) else as_list(sources)


def _image_path(key: str) -> str:
    if not looks_like_key(key):
        raise NotCachedError.of(str(key))
    return f"/v1/images/{key}"


class Client:
    """The methods of `Engine`, on a server at http://host:port or unix:///path. Thread-safe.

    Paths are read here, and only files that the server lacks are uploaded. Every call blocks until
    its result is complete, so that it is valid on any stream. Results are in host memory and need
    no CUDA. With `share`, files go through memory that both map, and so do results, which are then
    on the server's device; name the stream that will read them, or take them through DLPack.
    `share` is True, or the path of the server's --share socket as it is seen from here.

    A pickled copy, or one in a forked process, makes connections of its own on first use. Only
    multiprocessing's pickles hold the key; whoever loads another reads WARMPIX_API_KEY.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        share: bool | str | os.PathLike[str] = False,
        api_key: str | None = None,
        timeout: float | None = 120,
    ) -> None:
        self._links = Links(Arguments.of(url, share, api_key, timeout))
        self._links.current().opened()  # so that a bad URL or socket fails here

    @classmethod
    def _unconnected(cls, arguments: Arguments) -> Self:
        client = object.__new__(cls)
        client._links = Links(arguments)
        return client

    @property
    def _gate(self) -> Gate:
        return self._links.current().gate

    @property
    def _connection(self) -> Connection:
        return self._links.current().connection

    @property
    def _uploader(self) -> Uploader:
        return self._links.current().uploader

    @property
    def _receiver(self) -> Receiver:
        return self._links.current().opened()

    @property
    def device(self) -> str:
        """Where results are: `cpu`, or `cuda:N` as this process numbers it."""
        return self._receiver.device.name

    @property
    def backend(self) -> Device:
        """The streams and memory of `device`, for the package's own loaders."""
        return self._receiver.device

    def _request(self, method: str, path: str) -> Any:
        with Deferred(), self._gate:
            return self._connection.request(method, path)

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
        options = Options(exif, store_size, allow_truncated, background, store_filter, mode)

        def send(upload: RequestBody) -> tuple[None, ResultTable]:
            request = HttpRequest("POST", "/v1/images", _parameters(options), upload)
            return None, self._links.current().receiver.frame(request).results

        def add_part(part: Resolved, rows: Ints) -> list[Result]:
            try:
                return self._uploader.exchange(part, rows, {}, send)[1].listed()
            except TooLargeError as error:  # the server's limits are below our request size
                if len(rows) == 1:
                    return [Result.failure(None, without_traceback(error))]
            return [result for half in np.array_split(rows, 2) for result in add_part(part, half)]

        listed = _listed(sources)
        with Deferred(), self._gate:
            return [r for part in self._parts(listed, options) for r in add_part(*part)]

    def _parts(self, sources: list[Source], options: Options) -> Iterator[tuple[Resolved, Ints]]:
        for first in range(0, len(sources), _FILES_PER_REQUEST):
            some = sources[first : first + _FILES_PER_REQUEST]
            resolved, sizes = self._uploader.resolve(some, options, first), np.zeros(len(some), int)
            files = np.setdiff1d(resolved.table.unnamed, list(resolved.table.errors))
            sizes[files] = resolved.table.files(files).sizes
            for places in split(sizes.tolist(), _BYTES_PER_REQUEST, _FILES_PER_REQUEST):
                yield resolved, np.arange(len(some))[places]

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
        """As `Engine.get`, but the lease is on a copy."""
        got = self._fetch(
            0,
            Key(source) if looks_like_key(source) else source,
            stream,
            Options(exif, store_size, allow_truncated, background, store_filter, mode),
        )
        (result,) = got.results.listed()
        return Lease(*got[:3], Key(result.key), str(result.decoder), result.cached)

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
        """As `Engine.read`, in a request for each image. `batch` takes one for all."""
        tensors, options = (
            [],
            Options(exif, store_size, allow_truncated, background, store_filter, mode),
        )
        for index, source in enumerate(as_list(sources)):
            try:
                tensors.append(Tensor(*self._fetch(index, source, stream, options)[:4]))
            except SourceError as error:
                raise error.at(index) from None
        return tensors

    def _fetch(self, index: int, source: Source, stream: object, options: Options) -> Received:
        with Deferred(), self._gate:
            if isinstance(source, Key):
                return self._receiver.receive(stream, HttpRequest("GET", _image_path(source), {}))
            table, rows = self._uploader.resolve([source], options, index).table, np.arange(1)
            if table.errors:
                raise table.errors.pop(0)
            (key,) = keys_of(table.keys)
            if table.keys.any() and not self._uploader.missing([key]):
                with suppress(NotCachedError):
                    return self._receiver.receive(stream, HttpRequest("GET", _image_path(key), {}))
            request = HttpRequest(
                "POST", "/v1/decode", _parameters(options), RequestBody(table, rows, None)
            )
            while True:
                try:
                    got = self._receiver.receive(stream, request)
                except SourceError as error:
                    if not len(self._uploader.stat_changed(table)):
                        raise without_traceback(table.errors.get(0, error)) from None
                else:
                    self._uploader.learn(table, rows, got.results.keys)
                    return got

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
        options = Options(exif, store_size, allow_truncated, background, store_filter, mode)
        spec, listed = check_call(transform, on_error), _listed(sources)
        with Deferred(), self._gate:
            resolved = self._uploader.resolve(listed, options)
            items = Items(len(resolved.table), boxes, flips, sizes, seeds, steps)
            (batch,) = self._batches(resolved, [(spec, items)], on_error, stream)
        if out is not None:
            copy_into(out, batch)
        return batch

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
        """As `Engine.views`, in a request for each view.

        The server decodes an image once if its cache keeps it.
        """
        options = Options(exif, store_size, allow_truncated, background, store_filter, mode)
        transforms, listed = check_views(transforms, on_error), _listed(sources)
        with Deferred(), self._gate:
            resolved = self._uploader.resolve(listed, options)
            own_seeds = seeds_of_views(seeds, len(resolved.table), len(transforms))
            items = [Items(len(own), seeds=own) for own in own_seeds]
            return self._batches(resolved, [*zip(transforms, items, strict=True)], on_error, stream)

    def _batches(
        self,
        resolved: Resolved,
        views: list[tuple[Transform, Items]],
        on_error: OnError,
        stream: object,
    ) -> list[Batch]:
        """Makes a batch for each view, all of the same sources.

        If a source fails in a later view, or its file has been replaced by then, the earlier views
        are made again.
        """
        table, rows = resolved.table, np.arange(len(resolved.table))

        def send(upload: RequestBody) -> tuple[Received, ResultTable]:
            request = HttpRequest("POST", "/v1/batch", _parameters(table.options), upload)
            got = self._receiver.receive(stream, request, is_batch=True)
            return got, got.results

        made: dict[int, Received] = {}
        failures: dict[int, Result] = {}
        first = None  # the results that tell which images were cached before the call
        while len(made) < len(views):
            view = next(view for view in range(len(views)) if view not in made)
            spec, items = views[view]
            body = {"transform": spec.to_dict(), "on_error": "skip", **items.as_json()}
            got, results = self._uploader.exchange(resolved, rows, body, send, first is not None)
            if first is None or _show_other_images(first, results):
                first = results
                made.clear()
            for row in sorted(results.failures.keys() - failures.keys()):
                failures[row] = results.failures[row]
                if not isinstance(error := failures[row].error, SourceError):
                    raise without_traceback(cast(Exception, error))
                table.errors[row] = error
                if on_error == "skip":
                    made.clear()
            made[view] = got
        if failures and on_error == "raise":
            raise table.errors[min(failures)].at(min(failures))
        assert first is not None
        shared = first._replace(failures=failures)
        return [_batch_of(made[view], spec, shared) for view, (spec, _) in enumerate(views)]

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
        """As `Engine.encode`, in one request."""
        options = Options(exif, store_size, allow_truncated, background, store_filter, mode)
        spec, listed = check_encoding(transform, on_error), _listed(sources)
        parameters = _parameters(options) | vars(JpegFormat(quality, subsampling))

        def send(upload: RequestBody) -> tuple[Frame, ResultTable]:
            request = HttpRequest("POST", "/v1/encode", parameters, upload)
            frame = self._links.current().receiver.frame(request)
            return frame, frame.results

        with Deferred(), self._gate:
            resolved = self._uploader.resolve(listed, options)
            items = Items(len(resolved.table), boxes, flips, sizes, seeds, steps)
            body = {"transform": spec.to_dict(), "on_error": "skip", **items.as_json()}
            frame, results = self._uploader.exchange(resolved, np.arange(items.count), body, send)
        files = wire.split_files(frame.payload.data, frame.fields["sizes"])
        encoded = Encoded(map(bytes, files), results.listed())
        for place, error in encoded.errors.items():
            if not isinstance(error, SourceError):
                raise without_traceback(error)
            if on_error == "raise":
                raise error.at(place)
        return encoded

    def __contains__(self, key: object) -> bool:
        return looks_like_key(key) and not self.missing([key])

    def missing(self, keys: str | Iterable[str]) -> list[Key]:
        with Deferred(), self._gate:
            return self._uploader.missing([keys] if isinstance(keys, str) else list(keys))

    def info(self, key: str) -> EntryInfo:
        headers = self._request("HEAD", _image_path(key)).headers
        height, width, channels = map(int, headers["x-image-shape"].split(","))
        reads, pinned = int(headers["x-reads"]), headers["x-pinned"] == "true"
        return EntryInfo(Key(key), (height, width, channels), headers["x-decoder"], reads, pinned)

    def keys(self) -> list[Key]:
        return list(map(Key, self._request("GET", "/v1/images").json()["keys"]))

    def pin(self, key: str) -> None:
        self._request("PUT", f"{_image_path(key)}/pin")

    def unpin(self, key: str) -> None:
        self._request("DELETE", f"{_image_path(key)}/pin")

    def remove(self, key: str) -> bool:
        try:
            self._request("DELETE", _image_path(key))
        except NotCachedError:
            return False
        return True

    def clear(self) -> None:
        self._request("DELETE", "/v1/images")

    def stats(self) -> dict[str, Any]:
        return dict(self._request("GET", "/v1/stats").json())

    def close(self) -> None:
        """Waits for running calls. Tensors stay valid."""
        self._links.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _show_other_images(earlier: ResultTable, later: ResultTable) -> bool:
    return bool(np.delete(earlier.keys != later.keys, list(later.failures), 0).any())


def _batch_of(got: Received, spec: Transform, results: ResultTable) -> Batch:
    table = functools.partial(wire.unpack_geometry, got.geometry)
    return Batch(*got[:3], spec, results.listed, results.keys, table, results.decoders.__contains__)
