"""Gets arrays from the server: in the response, or through shared memory."""

import threading
from typing import Any, NamedTuple

import numpy as np

from warmpix.api.gate import Gate
from warmpix.api.results import Result
from warmpix.api.tensors import MemoryHold, Tensor
from warmpix.client.connection import Connection
from warmpix.client.runtime import ClientRuntime
from warmpix.client.session import Session
from warmpix.device import Device, Scratch
from warmpix.device.base import address_of
from warmpix.device.dtypes import dtype_named
from warmpix.device.host import HostDevice
from warmpix.errors import OutOfMemoryError, SessionExpiredError, SourceError, UsageError


class Received(NamedTuple):
    hold: MemoryHold
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    results: list[Result]
    geometry: str | None  # of a batch, packed


class Receiver:
    def __init__(self, connection: Connection, gate: Gate, share: bool | str) -> None:
        self._connection, self._gate, self._share = connection, gate, share
        self._lock = threading.Lock()
        self._session: Session | None = None
        self.device: Device = HostDevice()
        if share:
            self._current_session()

    def _current_session(self) -> Session:
        with self._lock:
            if self._session is None:
                path = self._share
                if not isinstance(path, str):
                    path = self._connection.request("GET", "/v1/sharing").json()["socket"]
                self._session = Session(str(path), self._gate, self.device)
                self.device = self._session.producer.device
            return self._session

    def receive(self, stream: object, *request: Any, **options: Any) -> Received:
        if not self._share:
            results, fields, payload = self._connection.frame(*request, **options)
            hold = MemoryHold(
                ClientRuntime(self.device, self._gate, None), self.device.stream(None), payload
            )
            return _received(hold, address_of(payload), fields, results)
        try:
            return self._receive_shared(stream, *request, **options)
        except SessionExpiredError:  # the server has restarted
            return self._receive_shared(stream, *request, **options)

    def _receive_shared(self, stream: object, *request: Any, **options: Any) -> Received:
        session = self._current_session()
        device = session.producer.device
        with device.active():
            adopted = device.stream(stream)
        returned = session.take_returnable()
        try:
            frame = self._connection.frame(*request, headers=session.headers(returned), **options)
            with device.active():
                hold, address = session.hold(frame.fields["buffer"], adopted)
        except BaseException as error:
            if isinstance(error, SourceError | UsageError | OutOfMemoryError):
                session.keep_returnable(returned)
            elif self._session is session:
                self._session = None  # there is no knowing which buffers the server counts as lent
            raise
        return _received(hold, address, frame.fields, frame.results)

    def own(self, got: Received) -> Tensor:
        """Moves a result out of shared memory, which comes in too large a unit for small images."""
        lent = Tensor(*got[:4])
        if not self._share:
            return lent
        producer, stream = got.hold.producer, got.hold.stream
        with producer.device.active():
            memory = Scratch(producer.device, [lent.nbytes], stream)
            hold = MemoryHold(producer, stream, release=memory.free)
            producer.device.copy(memory.addresses[0], got.address, lent.nbytes, stream)
            stream.record().synchronize()
        return Tensor(hold, memory.addresses[0], got.shape, got.dtype)

    def close(self) -> None:
        self._session = None


def _received(
    hold: MemoryHold, address: int, fields: dict[str, Any], results: list[Result]
) -> Received:
    shape, dtype = tuple(fields["shape"]), dtype_named(fields["dtype"])
    return Received(hold, address, shape, dtype, results, fields.get("geometry"))
