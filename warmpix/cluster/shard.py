"""One engine, as a Ray actor."""

import asyncio
import dataclasses
import logging
import os
import secrets
import time
import weakref
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from prometheus_client import Metric

from warmpix.api.store import Answer, Delivery, HostArray
from warmpix.engine.engine import Engine
from warmpix.errors import (
    DeviceFaultError,
    NotReadyError,
    WarmpixError,
    as_resource_error,
    without_traceback,
)
from warmpix.service import logs
from warmpix.service.load import Load, Ticket
from warmpix.service.local.store import LocalStore
from warmpix.service.metrics import collect_own

_DELIVERING = ("image", "batch", "encode")
_REPORT_LIFE = 15  # seconds; a front end that has been silent for longer is gone
_RETRY_SECONDS = 10
_BUNDLE_SECONDS = 0.02  # how long a bundle's quick calls wait for its slow ones
_PARKED_SECONDS = 60  # how long a call waits for a front end that may have died

log = logging.getLogger("warmpix")


class Later(NamedTuple):
    """Stands for an answer that is not ready. `Shard.collect` gives it."""

    token: str


class Shard:
    """A store in an actor. It ends its process when its device fails, and Ray starts another."""

    def __init__(self, engine_settings: dict[str, Any], log_format: str, log_level: str) -> None:
        logs.configure(log_format, log_level)
        self._store: LocalStore | None = None
        self._reports: dict[str, tuple[float, list[Metric]]] = {}
        self._parked: dict[str, asyncio.Task[Any]] = {}
        try:
            store = LocalStore(Engine(**engine_settings))
        except WarmpixError as error:  # raising it here would stop Ray from ever trying again
            self._failure = str(error)
        else:
            self._failure, self._load = store.unfit, Load(store.settings.max_pixels_in_flight)
            self._store = None if store.unfit else store
        self._retry_at = time.monotonic() + _RETRY_SECONDS

    async def call(self, method: str, *args: Any) -> Any:
        """Runs a method of Store. A WarmpixError is returned, as Ray would wrap a raised one.

        In a Delivery's place come only its `pixels` and `jpeg`.
        """
        store = self._store
        if store is None:
            if time.monotonic() > self._retry_at:
                os._exit(1)
            return NotReadyError(self._failure)
        try:
            await store.health()
            if method in _DELIVERING:
                return await self._answer(getattr(store, method), *args)
            return await getattr(store, method)(*args)
        except DeviceFaultError:
            os._exit(1)
        except WarmpixError as error:
            return without_traceback(error)
        except Exception as error:
            if trouble := as_resource_error(error):
                return trouble
            log.exception("unexpected error")
            return WarmpixError(f"internal error in a shard: {type(error).__name__}")

    async def _answer(self, method: Callable[..., Awaitable[Answer]], *args: Any) -> Answer:
        """Runs a method that gives pixels, which count as in flight until Ray has taken them."""
        with ExitStack() as scope:
            ticket = scope.enter_context(Ticket(self._load))
            *asked, pixels, jpeg = args
            answer = await method(*asked, Delivery(pixels, ticket.take_answer, jpeg=jpeg))
            if not isinstance(answer.array, HostArray):
                return answer
            # Answers may share their memory's owner, so this one gets an owner of its own.
            own = np.frombuffer(answer.array.memory, np.uint8)
            weakref.finalize(own, scope.pop_all().close)
            return answer._replace(array=dataclasses.replace(answer.array, memory=own.data))

    async def call_all(self, bundle: list[tuple[Any, ...]]) -> list[Any]:
        """Runs many calls in one Ray call, which costs several times as much as a hit."""
        tasks = [asyncio.create_task(self.call(*call)) for call in bundle]
        try:
            await asyncio.wait(tasks, timeout=_BUNDLE_SECONDS)
        except asyncio.CancelledError:
            for task in tasks:
                task.cancel()
            raise
        return [task.result() if task.done() else self._park(task) for task in tasks]

    def _park(self, task: asyncio.Task[Any]) -> Later:
        token, loop = secrets.token_hex(8), asyncio.get_running_loop()
        self._parked[token] = task
        loop.call_later(_PARKED_SECONDS, self._drop, token)
        return Later(token)

    def _drop(self, token: str) -> None:
        if task := self._parked.pop(token, None):
            task.cancel()

    async def collect(self, token: str) -> Any:
        task = self._parked.pop(token, None)
        return NotReadyError("it has restarted") if task is None else await task

    async def give_up(self, token: str) -> None:
        self._drop(token)

    async def ping(self) -> None:
        pass

    async def stats(self) -> Any:
        stats = await self.call("stats")
        return stats | {"pid": os.getpid()} if isinstance(stats, dict) else stats

    async def metrics(self) -> Any:
        """The shard's own metrics, and the reports of front ends by their names."""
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
        if self._store is not None:
            store, self._store = self._store, None
            self._failure, self._retry_at = "the shard is closing", float("inf")
            await asyncio.to_thread(store.close)
            await asyncio.to_thread(store.engine.close)
