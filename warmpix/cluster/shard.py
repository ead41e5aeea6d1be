"""One engine, as a Ray actor."""

import asyncio
import logging
import os
import secrets
import time
import weakref
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from fastapi import Response
from prometheus_client import Metric

from warmpix.device.base import Bytes
from warmpix.engine.engine import Engine
from warmpix.errors import DeviceFaultError, NotReadyError, WarmpixError, detached, own_trouble
from warmpix.service import logs
from warmpix.service.formats import Delivery
from warmpix.service.load import Load, Ticket
from warmpix.service.local import LocalBackend
from warmpix.service.metrics import collect_own
from warmpix.settings import ServiceSettings

_REPORT_LIFE = 15  # seconds; a front end that has been silent for longer is gone
_RETRY_SECONDS = 10
_BUNDLE_SECONDS = 0.02  # how long a bundle's quick calls wait for its slow ones
_PARKED_SECONDS = 60  # how long an answer waits for a front end that may have died

log = logging.getLogger("warmpix")


class Answer(NamedTuple):
    """A Response on its way. Ray does not copy an array to pickle it."""

    headers: list[tuple[bytes, bytes]]
    body: Bytes


class Later(NamedTuple):
    """Stands for an answer that is not ready. `Shard.collect` gives it."""

    token: str


class Shard:
    """It ends its process when its device fails, and Ray starts another."""

    def __init__(self, engine_settings: dict[str, Any], settings: ServiceSettings) -> None:
        logs.configure(settings)
        self._backend: LocalBackend | None = None
        self._reports: dict[str, tuple[float, list[Metric]]] = {}
        self._parked: dict[str, asyncio.Task[Any]] = {}
        try:
            backend = LocalBackend(Engine(**engine_settings))
        except WarmpixError as error:  # raising it here would stop Ray from ever trying again
            self._failure = str(error)
        else:
            self._failure, self._load = backend.unfit, Load(settings, backend.settings)
            self._backend = None if backend.unfit else backend
        self._retry_at = time.monotonic() + _RETRY_SECONDS

    async def call(self, method: str, *args: Any) -> Any:
        """Runs a method of Backend. A WarmpixError is returned, as Ray would wrap a raised one."""
        backend = self._backend
        if backend is None:
            if time.monotonic() > self._retry_at:
                os._exit(1)
            return NotReadyError(self._failure)
        try:
            await backend.health()
            if args and isinstance(args[-1], Delivery):
                return await self._answer(getattr(backend, method), *args)
            return await getattr(backend, method)(*args)
        except DeviceFaultError:
            os._exit(1)
        except WarmpixError as error:
            return detached(error)
        except Exception as error:
            if trouble := own_trouble(error):
                return trouble
            log.exception("unexpected error")
            return WarmpixError(f"internal error in a shard: {type(error).__name__}")

    async def _answer(self, method: Callable[..., Awaitable[Response]], *args: Any) -> Answer:
        """Its pixels count as in flight until Ray has taken them."""
        with ExitStack() as scope:
            ticket = scope.enter_context(Ticket(self._load))
            response = await method(*args[:-1], Delivery(args[-1].format, ticket.take_answer))
            body = np.frombuffer(response.body, np.uint8)
            weakref.finalize(body, scope.pop_all().close)
            return Answer(response.raw_headers, body)

    async def call_all(self, bundle: list[tuple[Any, ...]]) -> list[Any]:
        """Many calls for the price of one, which is several times that of a hit."""
        tasks = [asyncio.create_task(self.call(*call)) for call in bundle]
        await asyncio.wait(tasks, timeout=_BUNDLE_SECONDS)
        return [task.result() if task.done() else self._park(task) for task in tasks]

    def _park(self, task: asyncio.Task[Any]) -> Later:
        token, loop = secrets.token_hex(8), asyncio.get_running_loop()
        self._parked[token] = task
        task.add_done_callback(
            lambda _: loop.call_later(_PARKED_SECONDS, self._parked.pop, token, None)
        )
        return Later(token)

    async def collect(self, token: str) -> Any:
        task = self._parked.pop(token, None)
        return NotReadyError("it has restarted") if task is None else await task

    async def ping(self) -> None:
        pass

    async def stats(self) -> Any:
        stats = await self.call("stats")
        return stats | {"pid": os.getpid()} if isinstance(stats, dict) else stats

    async def metrics(self) -> Any:
        """Its own, and the reports of front ends by their names."""
        own = await self.call("metrics", collect_own())
        if isinstance(own, WarmpixError):
            return own
        return own, {name: families for name, (_, families) in self._fresh_reports().items()}

    async def report(self, front_end: str, families: list[Metric]) -> None:
        """Keeps a front end's metrics, so that a scrape of any other can include them."""
        self._reports = self._fresh_reports() | {front_end: (time.monotonic(), families)}

    def _fresh_reports(self) -> dict[str, tuple[float, list[Metric]]]:
        oldest = time.monotonic() - _REPORT_LIFE
        return {name: report for name, report in self._reports.items() if report[0] > oldest}

    async def close(self) -> None:
        if self._backend is not None:
            backend, self._backend = self._backend, None
            self._failure, self._retry_at = "the shard is closing", float("inf")
            await asyncio.to_thread(backend.close)
            await asyncio.to_thread(backend.engine.close)
