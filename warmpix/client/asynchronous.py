"""`Client` for asyncio."""

import asyncio
import functools
import os
import weakref
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import copy_context
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from warmpix.api.outputs import copy_into
from warmpix.client.client import Client
from warmpix.client.link import Arguments
from warmpix.core.threads import ThreadPool
from warmpix.device import Device

P = ParamSpec("P")
T = TypeVar("T")

_CALLS_AT_ONCE = 64


class _Calls:
    """The calls of one client that are being awaited on one event loop."""

    def __init__(self) -> None:
        # Not the pool's own bound: a call that was cancelled may keep its thread, stuck where no
        # cancellation reaches, as in connecting to a host that is down.
        self._permits = asyncio.Semaphore(_CALLS_AT_ONCE)
        self.threads = ThreadPool("warmpix client", keep_idle=False)
        self.awaited: set[asyncio.Event] = set()  # each is set when its call no longer is

    @contextmanager
    def awaiting(self) -> Iterator[Self]:
        self.awaited.add(ended := asyncio.Event())
        try:
            yield self
        finally:
            self.awaited.remove(ended)
            ended.set()

    async def run(self, call: Callable[[], T]) -> T:
        async with self._permits:
            return await self.threads.run(call, context=copy_context())


def _awaitable(
    method: Callable[Concatenate[Client, P], T], gives_arrays: bool = False
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: "AsyncClient", /, *args: Any, **options: Any) -> Any:
        out = options.pop("out", None) if method is Client.batch else None
        with self._calls().awaiting() as calls:
            if gives_arrays:  # the current stream is this thread's, and so is that of `out`
                device = await self._connect()
                with device.active():
                    options["stream"] = device.stream(options.get("stream"))
            made: Any = await calls.run(lambda: method(self._client, *args, **options))
        if out is not None:
            copy_into(out, made)
        return made

    return call


class AsyncClient:
    """`Client`'s arguments and methods, which are awaited. Calls run side by side.

    They read, hash and wait on threads, so none holds up the event loop. One that is cancelled
    returns at once, and its request is broken off.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        share: bool | str | os.PathLike[str] = False,
        api_key: str | None = None,
        timeout: float | None = 120,
    ) -> None:
        self._client = Client._unconnected(Arguments.of(url, share, api_key, timeout))

    def __getstate__(self) -> dict[str, Any]:
        return {"_client": self._client}

    @functools.cached_property
    def _by_loop(self) -> "weakref.WeakValueDictionary[asyncio.AbstractEventLoop, _Calls]":
        """The calls on each event loop. An entry lasts while a call refers to it."""
        return weakref.WeakValueDictionary()

    def _calls(self) -> _Calls:
        return self._by_loop.setdefault(asyncio.get_running_loop(), _Calls())

    async def _connect(self) -> Device:
        link = self._client._links.current()
        if not link.receiver.is_open:
            await self._calls().run(link.opened)
        return link.opened().device

    @property
    def device(self) -> str:
        """Where results are. With `share` it blocks, unless the client has connected."""
        return self._client.device

    add = _awaitable(Client.add)
    get = _awaitable(Client.get, gives_arrays=True)
    read = _awaitable(Client.read, gives_arrays=True)
    batch = _awaitable(Client.batch, gives_arrays=True)
    views = _awaitable(Client.views, gives_arrays=True)
    encode = _awaitable(Client.encode)
    contains = _awaitable(Client.__contains__)  # `in` cannot be awaited
    missing = _awaitable(Client.missing)
    info = _awaitable(Client.info)
    keys = _awaitable(Client.keys)
    pin = _awaitable(Client.pin)
    unpin = _awaitable(Client.unpin)
    remove = _awaitable(Client.remove)
    clear = _awaitable(Client.clear)
    stats = _awaitable(Client.stats)

    async def close(self) -> None:
        """Waits for calls that are still awaited, but not for cancelled ones. Tensors stay valid.

        If it is cancelled itself, those calls raise ClosedError.
        """
        try:
            for ended in list(self._calls().awaited):
                await ended.wait()
        finally:
            self._close_now()

    def _close_now(self) -> None:
        self._client._links.close(wait=False)
        self._calls().threads.give_up()

    async def __aenter__(self) -> Self:
        with self._calls().awaiting():
            await self._connect()
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *error: object) -> None:
        """Closes it. After an exception, running calls are not waited for but raise ClosedError."""
        if kind is None:
            await self.close()
        else:
            self._close_now()
