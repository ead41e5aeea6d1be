"""`Client` for asyncio."""

import asyncio
import functools
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from warmpix.api.interrupts import stopping_when
from warmpix.client.client import Client, copy_into
from warmpix.client.link import Arguments
from warmpix.device import Device

P = ParamSpec("P")
T = TypeVar("T")

_CALLS_AT_ONCE = 64  # within httpx's hundred connections


def _awaitable(
    method: Callable[Concatenate[Client, P], T], gives_arrays: bool = False
) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: "AsyncClient", /, *args: Any, **options: Any) -> Any:
        out = options.pop("out", None) if method is Client.batch else None
        if gives_arrays:  # the current stream is this thread's, and so is that of `out`
            device = await self._connect()
            with device.active():
                options["stream"] = device.stream(options.get("stream"))
        made: Any = await self._run(lambda: method(self._client, *args, **options))
        if out is not None:
            copy_into(out, made)
        return made

    return call


class AsyncClient:
    """`Client`'s arguments and methods, which are awaited. Calls run side by side.

    They read, hash and wait on threads of this client's, so none holds up the event loop. One that
    is cancelled returns at once, and sends no further request.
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
        self._threads: dict[int, ThreadPoolExecutor] = {}  # by process

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_threads": {}}

    async def _run(self, call: Callable[[], T]) -> T:
        def run() -> T:
            with stopping_when(given_up.is_set):
                return call()

        if (pid := os.getpid()) not in self._threads:
            self._threads[pid] = ThreadPoolExecutor(_CALLS_AT_ONCE, "warmpix client")
        given_up = threading.Event()
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads[pid], run)
        finally:
            given_up.set()

    async def _connect(self) -> Device:
        link = self._client._links.current()
        return (link.receiver() if link.is_open else await self._run(link.receiver)).device

    @property
    def device(self) -> str:
        """As `Client`'s. With `share` it blocks, unless `async with` or a call has connected."""
        return self._client.device

    add = _awaitable(Client.add)
    get = _awaitable(Client.get, gives_arrays=True)
    read = _awaitable(Client.read, gives_arrays=True)
    batch = _awaitable(Client.batch, gives_arrays=True)
    views = _awaitable(Client.views, gives_arrays=True)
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
        """Waits for running calls. Tensors stay valid."""
        await self._run(self._client.close)
        if threads := self._threads.pop(os.getpid(), None):
            threads.shutdown(wait=False)

    async def __aenter__(self) -> Self:
        await self._connect()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
