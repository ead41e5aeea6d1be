"""A client's ties to its server, of which each process has its own."""

import functools
import os
import threading
import weakref
from typing import Any, NamedTuple

from pydantic import SecretStr

from warmpix.api.gate import Gate
from warmpix.api.result_table import ResultTable
from warmpix.client.connection import Connection
from warmpix.client.receiver import Receiver, Request
from warmpix.client.uploader import Uploader
from warmpix.errors import ForkedError
from warmpix.settings import Credentials


class Arguments(NamedTuple):
    """As `Client` was given them."""

    url: str
    share: bool | str
    api_key: str | None
    timeout: float | None

    @classmethod
    def of(
        cls, url: str, share: bool | str | os.PathLike[str], key: str | None, timeout: float | None
    ) -> "Arguments":
        return cls(url, share if isinstance(share, bool) else os.fspath(share), key, timeout)


class Link:
    """One process's sockets, locks and sharing session. None is opened before it is needed."""

    def __init__(self, arguments: Arguments, key: SecretStr | None, forked_from_gpu: bool) -> None:
        self.gate = Gate("client")
        self.connection = Connection(arguments.url, arguments.timeout, key)
        self.uploader = Uploader(
            self.connection, functools.partial(_has_inboxes, weakref.ref(self))
        )
        self._share, self._forked_from_gpu = arguments.share, forked_from_gpu
        self._lock = threading.Lock()
        self._receiver: Receiver | None = None

    @property
    def is_open(self) -> bool:
        """Whether `receiver` gives one at once."""
        return self._receiver is not None

    @property
    def uses_gpu(self) -> bool:
        return self._receiver is not None and self._receiver.device.name != "cpu"

    def results(self, request: Request) -> ResultTable:
        """For a request that gives no array. It opens no session, which would need the GPU."""
        return (self._receiver or Receiver(self.connection, self.gate, False)).results(request)

    def receiver(self) -> Receiver:
        """With `share`, the first call opens the session."""
        if self._forked_from_gpu:
            raise ForkedError(
                "this client shared a GPU before the process was forked, and CUDA does not survive "
                "a fork; start the child with 'spawn', or give it a client without `share`"
            )
        with self._lock:
            if self._receiver is None:
                with self.gate:
                    self._receiver = Receiver(self.connection, self.gate, self._share)
            return self._receiver

    def close(self) -> None:
        self.gate.shut()
        self.gate.wait_until_empty()
        if self._receiver is not None:
            self._receiver.close()
        self.connection.close()


def _has_inboxes(reference: weakref.ref[Link]) -> bool:
    """Weakly, so that a dropped client ends its session at once."""
    link = reference()
    return bool(link and link._receiver and link._receiver.has_inboxes)


class Links:
    """Gives each process its link. A pickle holds only the arguments, and whether it is closed.

    A forked child leaves its parent's link alone: its sockets are the parent's too, its locks may
    have been copied while they were taken, and its CUDA objects cannot even be destroyed.
    """

    def __init__(self, arguments: Arguments, closed: bool = False) -> None:
        self._arguments, self._closed = arguments, closed
        self._key = Credentials.load(api_key=arguments.api_key).api_key
        self._by_process: dict[int, Link] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Links, (self._arguments, self._closed)  # so a key from the environment stays there

    def current(self) -> Link:
        pid = os.getpid()
        if pid not in self._by_process:
            inherited = [link for owner, link in self._by_process.copy().items() if owner != pid]
            link = Link(self._arguments, self._key, any(link.uses_gpu for link in inherited))
            if self._closed:
                link.close()
            if self._by_process.setdefault(pid, link) is not link:  # another thread was first
                link.close()
        return self._by_process[pid]

    def close(self) -> None:
        """For this process, and for its later children and pickles."""
        self._closed = True
        self.current().close()
