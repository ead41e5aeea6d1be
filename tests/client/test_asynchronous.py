import asyncio
import inspect
import io
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, asynccontextmanager, suppress
from contextvars import ContextVar

import httpx
import numpy as np
import pytest
from fastapi import UploadFile

import warmpix
from tests.conftest import GPU
from tests.support.images import assert_same, jpeg, reference
from tests.support.pipeline import expected_batch
from tests.support.server import ROOT, start_server

SMALL = warmpix.Transform(resize=20, crop=16)
FILES = [jpeg(seed, 60 + seed, 50) for seed in range(24)]


@pytest.fixture(scope="module", params=["cpu", GPU])
def server(request):
    with (
        tempfile.TemporaryDirectory() as folder,
        start_server(request.param, "--cache-size", "4MiB", "--share", f"{folder}/s") as running,
    ):
        yield running


def test_a_request_is_sent_in_its_tasks_context(server, monkeypatch):
    span, seen, send = ContextVar("span", default=None), [], httpx.HTTPTransport.handle_request

    def traced(transport, request):
        seen.append(span.get())
        return send(transport, request)

    async def ask(client, name):
        span.set(name)
        await client.stats()

    async def use():
        async with warmpix.AsyncClient(server.url) as client:
            await asyncio.gather(ask(client, "a"), ask(client, "b"))
            await client.stats()

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", traced)
    asyncio.run(use())
    assert seen in (["a", "b", None], ["b", "a", None])


def test_it_has_the_clients_methods():
    assert inspect.signature(warmpix.AsyncClient) == inspect.signature(warmpix.Client)
    for name, method in inspect.getmembers(warmpix.Client, inspect.isfunction):
        if not name.startswith("_"):
            ours = getattr(warmpix.AsyncClient, name)
            assert inspect.iscoroutinefunction(ours), name
            assert inspect.signature(ours) == inspect.signature(method), name


@pytest.mark.parametrize("share", [False, True])
def test_calls_side_by_side(server, share):
    async def scenario():
        async with warmpix.AsyncClient(server.url, share=share) as client:
            await client.clear()
            leases = await asyncio.gather(*map(client.get, FILES))
            for data, lease in zip(FILES, leases, strict=True):
                assert_same(lease.numpy(), reference(data))
            assert await client.contains(leases[0].key)
            assert sorted(await client.keys()) == sorted(lease.key for lease in leases)
            arrays = np if client.device == "cpu" else pytest.importorskip("cupy")
            out = arrays.zeros((len(FILES), 16, 16, 3), "u1")
            await client.batch(FILES, SMALL, out=out)
            assert out.tolist() == expected_batch(FILES, SMALL).tolist()
            with pytest.raises(warmpix.NotAnImageError, match="source 1"):
                await client.read([FILES[0], b"junk"])
            async with pickle.loads(pickle.dumps(client)) as copy:
                assert (await copy.add(FILES[0]))[0].cached
        with pytest.raises(warmpix.ClosedError):
            await client.stats()

    asyncio.run(scenario())


@asynccontextmanager
async def silent_server(answer=b""):
    """Gives its address, and a function that waits for a request and returns its connection."""

    async def accept():
        peer, _ = await loop.sock_accept(listener)
        stack.enter_context(peer)
        await loop.sock_recv(peer, 1 << 16)
        await loop.sock_sendall(peer, answer)
        return peer

    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        listener.setblocking(False)
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(10):
            yield f"127.0.0.1:{listener.getsockname()[1]}", accept


async def calls_have_ended():
    while any(thread.name.startswith("warmpix client") for thread in threading.enumerate()):
        await asyncio.sleep(0.01)


BUSY = b"HTTP/1.1 429 Busy\r\nRetry-After: 12\r\nContent-Length: 0\r\n\r\n"
STALLED = b"HTTP/1.1 200 OK\r\nContent-Length: 100\r\n\r\n{"


@pytest.mark.parametrize("answer", [b"", BUSY, STALLED], ids=["silent", "busy", "stalled"])
@pytest.mark.parametrize("share", [False, True])
def test_a_cancelled_call_ends_at_once(answer, share):
    async def scenario():
        async with silent_server(answer) as (url, accept):
            client = warmpix.AsyncClient(url, share=share, timeout=20)
            call = asyncio.create_task(client.batch(FILES, SMALL))
            await accept()
            await asyncio.sleep(0.05)
            call.cancel()
            with pytest.raises(asyncio.CancelledError):
                await call
            await calls_have_ended()
            await client.close()

    asyncio.run(scenario())


def test_an_exception_leaves_the_block_without_waiting_for_other_calls():
    async def scenario():
        async with silent_server() as (url, accept):
            with suppress(LookupError):
                async with warmpix.AsyncClient(url, timeout=20) as client:
                    calls = [asyncio.create_task(client.stats()) for _ in range(70)]
                    await accept()
                    raise LookupError
            errors = await asyncio.gather(*calls, return_exceptions=True)
            assert set(map(type, errors)) == {warmpix.ClosedError}

    asyncio.run(scenario())


def test_closing_waits_for_a_call_that_is_awaited_unless_it_is_cancelled(server):
    async def scenario():
        async with warmpix.AsyncClient(server.url) as client:
            call = asyncio.create_task(client.batch(FILES, SMALL))
            await asyncio.sleep(0)
        assert_same((await call).numpy(), expected_batch(FILES, SMALL))
        async with silent_server() as (url, accept):
            client = warmpix.AsyncClient(url, timeout=20)
            call = asyncio.create_task(client.stats())
            await accept()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.close(), 0.05)
            with pytest.raises(warmpix.ClosedError):
                await call

    asyncio.run(scenario())


@pytest.mark.parametrize("share", [False, True])
def test_cancelled_calls_harm_no_others(server, share):
    async def scenario():
        async with warmpix.AsyncClient(server.url, share=share) as client:
            for turn in range(8):
                calls = [asyncio.create_task(client.batch(data, SMALL)) for data in FILES[:6]]
                await asyncio.sleep(0.002 * turn)
                for call in calls[3:]:
                    call.cancel()
                for data, call in zip(FILES[:3], calls, strict=False):
                    assert_same((await call).numpy(), expected_batch([data], SMALL))

    asyncio.run(scenario())


STUCK_IN_A_READ = """
import asyncio, contextlib, os, sys, warmpix
async def main():
    with contextlib.suppress(TimeoutError):
        async with warmpix.AsyncClient(sys.argv[1]) as client:
            await asyncio.wait_for(client.add(open(os.pipe()[0], "rb", buffering=0)), 0.3)
asyncio.run(main())
"""


def test_a_call_that_cannot_be_woken_holds_up_neither_the_block_nor_the_exit(server):
    command = [sys.executable, "-c", STUCK_IN_A_READ, server.url]
    subprocess.run(command, cwd=ROOT, check=True, timeout=30)


def test_what_cannot_be_awaited_for_the_caller_is_refused_by_name(server):
    client, upload = warmpix.AsyncClient(server.url), UploadFile(io.BytesIO(FILES[0]))
    with pytest.raises(warmpix.InvalidArgumentError, match=r"source 0 .* `await file.read"):
        asyncio.run(client.batch([upload], SMALL))
    asyncio.run(client.close())
    pytest.importorskip("torch")
    from warmpix.torch import DataLoader

    with pytest.raises(warmpix.InvalidArgumentError, match="an Engine or a Client"):
        DataLoader([0], engine=client)
