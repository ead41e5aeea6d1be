"""Sends files and gets arrays: over HTTP, or through shared memory."""

import math
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from warmpix.api import wire
from warmpix.api.result_table import ResultTable
from warmpix.api.tensors import MemoryRef
from warmpix.client.connection import Connection, Frame, again_if_broken
from warmpix.client.session import ClientRuntime, Session
from warmpix.client.upload import RequestBody
from warmpix.core.gate import Gate
from warmpix.device import Device, Scratch
from warmpix.device.base import address_of
from warmpix.device.dtypes import dtype_named
from warmpix.device.host import HostDevice
from warmpix.errors import OutOfMemoryError, SessionExpiredError, SourceError, UsageError

T = TypeVar("T")

_REFUSALS = SourceError, UsageError, OutOfMemoryError  # after which the server has lent nothing


class HttpRequest(NamedTuple):
    method: str
    path: str
    params: dict[str, Any]
    upload: RequestBody | None = None


class Received(NamedTuple):
    ref: MemoryRef
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    results: ResultTable
    geometry: str  # of a batch, packed


class Receiver:
    """Sends requests, in a sharing session if `share` is set. One that fails is opened anew."""

    def __init__(self, connection: Connection, gate: Gate, share: bool | str) -> None:
        self._connection, self._gate, self._share = connection, gate, share
        self._lock = threading.Lock()
        self._session: Session | None = None
        self.device: Device = HostDevice()
        self.is_open = self.shares = False

    def open(self) -> None:
        """Opens the session, with `share`. Until then `frame` goes by HTTP, and needs no GPU."""
        if self._share:
            self._current_session()
        self.shares, self.is_open = bool(self._share), True

    def _current_session(self) -> Session:
        with self._lock:
            if self._session is None:
                path = self._share
                if not isinstance(path, str):
                    path = self._connection.request("GET", "/v1/sharing").json()["socket"]
                self._session = Session(self._connection, str(path), self._gate, self.device)
                self.device = self._session.producer.device
            return self._session

    def _in_session(self, call: Callable[[Session | None], T]) -> T:
        """Makes a call, and again in a new session if that has ended or the connection breaks."""

        def attempt() -> T:
            session = self._current_session()
            try:
                return call(session)
            except BaseException as error:
                if not isinstance(error, _REFUSALS) and self._session is session:
                    self._session = None  # there is no knowing which buffers count as lent
                raise

        if not self.shares:
            return again_if_broken(partial(call, None))
        try:
            return again_if_broken(attempt)
        except SessionExpiredError:  # the server has restarted
            return attempt()

    def _frame(self, request: HttpRequest, session: Session | None, returned: list[int]) -> Frame:
        method, path, params, upload = request
        headers = {wire.COLUMNS: "1"} | (session.headers(returned) if session else {})
        content: dict[str, Any] = {}
        with ExitStack() as scope:
            lend = session and partial(session.upload_segment, scope)
            if upload and lend and (files := upload.by_memory(lend)):
                headers[wire.FILES] = files
                content = {"json": upload.document}
            elif upload:
                content = upload.by_http()
                headers |= content.pop("headers", {})
            return self._connection.frame(method, path, params, headers=headers, **content)

    def frame(self, request: HttpRequest) -> Frame:
        """Sends a request whose answer comes by HTTP in any case."""
        return self._in_session(lambda session: self._frame(request, session, []))

    def receive(self, stream: object, request: HttpRequest, is_batch: bool = False) -> Received:
        """Gets an array. Only a batch on a GPU stays in shared memory.

        That comes in too large a unit for single images. And on the host a forked child would
        share it too, and so see it change.
        """
        got = self._in_session(partial(self._receive, stream, request))
        stays = is_batch and got.ref.producer.device.name != "cpu"
        return _copied(got) if self._share and not stays else got

    def _receive(self, stream: object, request: HttpRequest, session: Session | None) -> Received:
        if session is None:
            results, fields, payload = self._frame(request, None, [])
            producer = ClientRuntime(self.device, self._gate)
            ref = MemoryRef(producer, self.device.stream(None), payload)
            return _received(ref, address_of(payload), fields, results)
        device = session.producer.device
        with device.active():
            adopted = device.stream(stream)
        returned = session.take_returnable()
        try:
            frame = self._frame(request, session, returned)
        except _REFUSALS:
            session.keep_returnable(returned)
            raise
        with device.active():
            ref, address = session.reference(frame.fields["buffer"], adopted)
        return _received(ref, address, frame.fields, frame.results)

    def close(self) -> None:
        self._session = None


def _copied(lent: Received) -> Received:
    """Copies a result into this process's own memory. Blocks."""
    producer, stream = lent.ref.producer, lent.ref.stream
    size = math.prod(lent.shape) * lent.dtype.itemsize
    with producer.device.active():
        memory = Scratch(producer.device, [max(size, 1)], stream)
        ref = MemoryRef(producer, stream, release=memory.free)
        producer.device.copy(memory.addresses[0], lent.address, size, stream)
        stream.record().synchronize()
    return lent._replace(ref=ref, address=memory.addresses[0])


def _received(
    ref: MemoryRef, address: int, fields: dict[str, Any], results: ResultTable
) -> Received:
    shape, dtype = tuple(fields["shape"]), dtype_named(fields["dtype"])
    return Received(ref, address, shape, dtype, results, fields.get("geometry", ""))
