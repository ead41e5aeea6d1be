"""Gets arrays from the server: in the response, or through shared memory."""

import threading
from typing import Any, NamedTuple

import numpy as np

from warmpix.arrays import Claim, Port, Tensor
from warmpix.client.connection import Connection
from warmpix.client.session import Session
from warmpix.device import Device, Scratch
from warmpix.device.base import address_of
from warmpix.device.host import HostDevice
from warmpix.errors import OutOfMemoryError, SessionExpiredError, SourceError, UsageError
from warmpix.gate import Gate
from warmpix.results import Result


class Received(NamedTuple):
    claim: Claim
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    results: list[Result]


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
                self.device = self._session.port.device
            return self._session

    def receive(self, stream: object, *request: Any, **options: Any) -> Received:
        if not self._share:
            results, fields, payload = self._connection.frame(*request, **options)
            claim = Claim(Port(self.device, self._gate, None), self.device.stream(None), payload)
            return _received(claim, address_of(payload), fields, results)
        try:
            return self._receive_shared(stream, *request, **options)
        except SessionExpiredError:  # the server has restarted
            return self._receive_shared(stream, *request, **options)

    def _receive_shared(self, stream: object, *request: Any, **options: Any) -> Received:
        session = self._current_session()
        device = session.port.device
        with device.active():
            adopted = device.stream(stream)
        returned = session.take_returnable()
        try:
            frame = self._connection.frame(*request, headers=session.headers(returned), **options)
            with device.active():
                claim, address = session.claim(frame.fields["buffer"], adopted)
        except BaseException as error:
            if isinstance(error, SourceError | UsageError | OutOfMemoryError):
                session.keep_returnable(returned)
            elif self._session is session:
                self._session = None  # there is no knowing which buffers the server counts as lent
            raise
        return _received(claim, address, frame.fields, frame.results)

    def own(self, got: Received) -> Tensor:
        """Moves a result out of shared memory, which comes in too large a unit for small images."""
        lent = Tensor(*got[:4])
        if not self._share:
            return lent
        port, stream = got.claim.port, got.claim.stream
        with port.device.active():
            memory = Scratch(port.device, [lent.nbytes], stream)
            claim = Claim(port, stream, release=memory.free)
            port.device.copy(memory.addresses[0], got.address, lent.nbytes, stream)
            stream.record().synchronize()
        return Tensor(claim, memory.addresses[0], got.shape, got.dtype)

    def close(self) -> None:
        self._session = None


def _received(
    claim: Claim, address: int, fields: dict[str, Any], results: list[Result]
) -> Received:
    return Received(claim, address, tuple(fields["shape"]), np.dtype(fields["dtype"]), results)
