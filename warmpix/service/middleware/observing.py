"""Gives each request an id, a log line, its place in the metrics, and default headers."""

import asyncio
import functools
import itertools
import logging
import re
import secrets
import time
from collections.abc import Callable
from http import HTTPMethod

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warmpix.errors import ClosedError
from warmpix.service.logs import request_id
from warmpix.service.metrics import REQUEST_SECONDS, REQUESTS
from warmpix.service.middleware.ignored import ignored_header
from warmpix.service.middleware.scope import CANCELLED_FOR, route_path
from warmpix.service.problems import CODE, problem_of

log = logging.getLogger("warmpix.requests")

_METHODS = frozenset(HTTPMethod)
_HEADER = b"x-request-id"
_PLAIN_ID = re.compile(rb"[\w.:=+/-]{1,128}")


@functools.cache
def _meters(
    method: str, route: str, status: int
) -> tuple[Callable[[], None], Callable[[float], None]]:
    return REQUESTS.labels(method, route, status).inc, REQUEST_SECONDS.labels(route).observe


class Observing:
    """Logs and counts requests, and answers uncaught errors. `quiet` paths log only failures."""

    def __init__(self, app: ASGIApp, quiet: frozenset[str]) -> None:
        self._app, self._quiet = app, quiet
        self._prefix, self._numbers = secrets.token_hex(6), itertools.count(1)
        self._answered: list[tuple[Scope, int, list[tuple[bytes, bytes]], float]] = []

    def _id_of(self, scope: Scope) -> bytes:
        for name, value in scope["headers"]:
            if name == _HEADER and _PLAIN_ID.fullmatch(value):
                return bytes(value)
        return f"{self._prefix}-{next(self._numbers)}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        start, identity, status = time.perf_counter(), self._id_of(scope), 0
        headers = [(_HEADER, identity)]

        async def send_with_id(message: Message) -> None:
            nonlocal status, headers
            if message["type"] == "http.response.start":
                status = message["status"]
                more = ignored_header(scope)
                if scope["method"] != "POST" and b"cache-control" not in dict(message["headers"]):
                    more.append((b"cache-control", b"no-cache"))  # or a proxy guesses a lifetime
                headers = message["headers"] = [*message["headers"], (_HEADER, identity), *more]
            await send(message)

        token = request_id.set(identity.decode())
        try:
            await self._app(scope, receive, send_with_id)
        except asyncio.CancelledError:  # which is how a server ends a request
            if not status:
                cause = scope.get(CANCELLED_FOR) or ClosedError.of_service()
                await problem_of(cause).send(scope, receive, send_with_id)
        except Exception as error:
            if status:
                raise
            await problem_of(error).send(scope, receive, send_with_id)
        finally:
            request_id.reset(token)
            if not self._answered:
                asyncio.get_running_loop().call_soon(self._note_all)
            self._answered.append((scope, status, headers, time.perf_counter() - start))

    def _note_all(self) -> None:
        """Logs and counts the answered requests together, while this code is in the CPU's cache."""
        answered, self._answered = self._answered, []
        for scope, status, headers, seconds in answered:
            self._note(scope, status, dict(headers), seconds)

    def _note(self, scope: Scope, status: int, headers: dict[bytes, bytes], seconds: float) -> None:
        """Logs and counts a request. Labels are from closed sets, so series cannot multiply."""
        method = scope["method"] if scope["method"] in _METHODS else "other"
        count, observe = _meters(method, getattr(scope.get("route"), "path", "none"), status)
        count()
        observe(seconds)
        routine = status < 400 and route_path(scope) in self._quiet
        level = logging.WARNING if status >= 500 else logging.DEBUG if routine else logging.INFO
        if log.isEnabledFor(level):
            trace = dict(scope["headers"]).get(b"traceparent", b"")
            record = logging.LogRecord(log.name, level, __file__, 0, "request", None, None)
            record.fields = {
                "request_id": headers[_HEADER].decode(),
                "traceparent": trace[:128].decode("latin-1") or None,
                "method": scope["method"],
                "path": scope["path"][:256],
                "status": status,
                "ms": round(seconds * 1000, 2),
                "client": (scope.get("client") or [None])[0],
                "cache": headers.get(b"x-cache", b"").decode() or None,
                "code": scope.get(CODE),
            }
            log.handle(record)  # `log.log` would walk the stack, too
