"""HTTP to one server, with its failures turned into warmpix errors."""

import functools
import itertools
import json
import math
import random
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.cookiejar import CookieJar
from typing import Any, NamedTuple, TypeVar

import httpx
import numpy as np
from pydantic import SecretStr

from warmpix.api import wire
from warmpix.api.result_table import ResultTable
from warmpix.core.interrupts import Interruptible, checkpoint, sleep, woken_by
from warmpix.core.signals import Interrupted
from warmpix.device.base import Bytes
from warmpix.errors import (
    InvalidArgumentError,
    NotCachedError,
    ServerError,
    UnauthorizedError,
    error_from,
    without_traceback,
)

T = TypeVar("T")

_IDLE_LINES = 64
_BROKEN = httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError
_CONNECTED = ".connect_tcp.complete", ".connect_unix_socket.complete", ".start_tls.complete"


def again_if_broken(call: Callable[[], T]) -> T:
    """Makes a call, and once more if its connection breaks, as when a worker dies."""
    try:
        return call()
    except ServerError as error:
        if not isinstance(error.__cause__, _BROKEN):
            raise
    return call()


class Frame(NamedTuple):
    results: ResultTable
    fields: dict[str, Any]
    payload: Bytes


class _Line:
    """An HTTP client for one request at a time, so that its socket is known to be that one's."""

    def __init__(self, http: httpx.Client) -> None:
        self.http, self.broken = http, False
        self._socket: socket.socket | None = None
        self._wait: Interruptible | None = None

    def trace(self, event: str, details: dict[str, Any]) -> None:
        """Takes httpcore's events, to learn of each new socket and of each wait for the server.

        Signal handlers run only in those waits, as one that raised could leave the pool locked.
        """
        self.end_wait()
        if event.endswith(_CONNECTED):
            self._socket = details["return_value"].get_extra_info("socket")
            if self.broken:
                self.interrupt()
        elif event.endswith(".started") and "close" not in event:
            self._wait = Interruptible()
            self._wait.__enter__()

    def end_wait(self) -> None:
        if self._wait is not None:
            self._wait.__exit__()
            self._wait = None

    def interrupt(self) -> None:
        """Fails the request under way. Any thread may call it."""
        self.broken = True
        if self._socket is not None:
            with suppress(OSError):  # SSLSocket's own method would turn encryption off first
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)


class Connection:
    """A pool of HTTP connections. `advice` says what to do if the server refuses `key`."""

    def __init__(self, url: str, timeout: float | None, key: SecretStr | None, advice: str) -> None:
        self.url, self._timeout, self._advice = url, timeout, advice
        self._path = (
            url.removeprefix("unix:").removeprefix("//") if url.startswith(("unix:", "/")) else None
        )
        try:
            base = httpx.URL(
                "http://localhost" if self._path else url if "://" in url else f"http://{url}"
            )
        except httpx.InvalidURL as error:
            raise InvalidArgumentError(f"{url!r} is not a URL: {error}") from None
        trust_env = base.host not in ("localhost", "127.0.0.1", "::1")  # no proxy for those
        self._tls = httpx.create_ssl_context(trust_env=trust_env)  # too slow to make for each line
        self._new_client = functools.partial(
            httpx.Client,
            base_url=base,
            timeout=timeout,
            headers={"Authorization": f"Bearer {key.get_secret_value()}"} if key else None,
            cookies=CookieJar(),
            verify=self._tls,
            trust_env=trust_env,
        )
        self._idle, self._closed = [self._new_line()], False

    def _new_line(self) -> _Line:
        transport = httpx.HTTPTransport(self._tls, uds=self._path) if self._path else None
        return _Line(self._new_client(transport=transport))

    @contextmanager
    def _stream(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            line = self._idle.pop()
        except IndexError:
            line = self._new_line()
        try:
            with (
                woken_by(line.interrupt),
                line.http.stream(method, path, extensions={"trace": line.trace}, **options) as got,
            ):
                yield got
        except Interrupted:
            line.broken = True
            raise
        finally:
            line.end_wait()
            if line.broken or self._closed or len(self._idle) >= _IDLE_LINES:
                line.http.close()
            else:
                self._idle.append(line)

    @contextmanager
    def _exchange(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """Makes a request, and repeats it until the timeout while the server is overloaded."""
        deadline = time.monotonic() + (math.inf if self._timeout is None else self._timeout)
        try:
            for attempt in itertools.count():
                with self._stream(method, path, **options) as response:
                    if response.is_success:
                        yield response
                        return
                    refusal, asked = (
                        self._error_of(response),
                        response.headers.get("retry-after", ""),
                    )
                pause = (
                    int(asked) if asked.isdecimal() else 2**attempt
                ) * random.SystemRandom().uniform(1, 1.5)
                if response.status_code != 429 or time.monotonic() + pause > deadline:
                    raise without_traceback(refusal)
                sleep(pause)
        except httpx.HTTPError as error:
            checkpoint()  # a connection that cancelling broke is not the server's fault
            raise ServerError(f"no answer from {self.url}: {error!r}") from error

    def _error_of(self, response: httpx.Response) -> Exception:
        if response.status_code == 401:
            return UnauthorizedError(f"{self.url} wants its key{self._advice}")
        if response.request.method == "HEAD" and response.status_code == 404:
            return NotCachedError.of(response.url.path.rpartition("/")[2])
        body = response.read()
        try:
            problem = json.loads(body)
            if problem["code"] == "not_found":
                return ServerError(
                    f"{self.url} has no route {response.url.path}; check the URL, or upgrade "
                    "warmpix on the server"
                )
            return error_from(problem["code"], problem["detail"])
        except (ValueError, LookupError, TypeError):
            if response.status_code == 502:  # a proxy's own connection broke
                return httpx.RemoteProtocolError(f"a proxy answered 502: {body[:200]!r}")
            return ServerError(f"{self.url} answered {response.status_code}: {body[:200]!r}")

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        """Makes a request, which is repeated after a broken connection unless it removes images."""

        def ask() -> httpx.Response:
            with self._exchange(method, path, **options) as response:
                response.read()
                return response

        removes = method == "DELETE" and not path.endswith("/pin")
        return ask() if removes else again_if_broken(ask)

    def frame(self, method: str, path: str, params: dict[str, Any], **options: Any) -> Frame:
        """Reads the body straight into one writable array. Repeating it is the caller's to do."""
        with self._exchange(
            method, path, params={**params, "format": "frame"}, **options
        ) as response:
            if wire.LINE_LENGTH not in response.headers:
                raise ServerError(f"{self.url} does not answer as a warmpix server does")
            length = response.headers.get("content-length")
            if length is None or "content-encoding" in response.headers:  # a proxy's doing
                body = np.frombuffer(bytearray(response.read()), np.uint8)
            else:
                body, at = np.empty(int(length), np.uint8), 0
                for chunk in response.iter_raw():
                    body.data[at : at + len(chunk)] = chunk
                    at += len(chunk)
        line = int(response.headers[wire.LINE_LENGTH])
        return Frame(*wire.unpack_line(body[:line].tobytes()), body[line:])

    def close(self) -> None:
        """Closes the idle sockets. Requests under way keep theirs until they end."""
        self._closed = True
        idle, self._idle = self._idle, []
        for line in idle:
            line.http.close()
