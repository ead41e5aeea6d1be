import asyncio
import inspect
import io
import pickle
import socket
import tempfile

import numpy as np
import pytest
from fastapi import UploadFile

import warmpix
from tests.conftest import GPU
from tests.support.images import assert_same, jpeg, reference
from tests.support.pipeline import expected_batch
from tests.support.server import start_server

SMALL = warmpix.Transform(resize=20, crop=16)
FILES = [jpeg(seed, 60 + seed, 50) for seed in range(24)]


@pytest.fixture(scope="module", params=["cpu", GPU])
def server(request):
    with (
        tempfile.TemporaryDirectory() as folder,
        start_server(request.param, "--cache-size", "4MiB", "--share", f"{folder}/s") as running,
    ):
        yield running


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


def test_a_silent_server_holds_up_neither_the_loop_nor_a_cancellation():
    async def scenario():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setblocking(False)
            client = warmpix.AsyncClient(f"127.0.0.1:{listener.getsockname()[1]}", share=True)
            call = asyncio.create_task(client.batch(FILES, SMALL))
            peer, _ = await asyncio.get_running_loop().sock_accept(listener)
            with peer:
                call.cancel()
                with pytest.raises(asyncio.CancelledError):
                    await call
        await client.close()

    asyncio.run(scenario())


def test_what_cannot_be_awaited_for_the_caller_is_refused_by_name(server):
    client, upload = warmpix.AsyncClient(server.url), UploadFile(io.BytesIO(FILES[0]))
    with pytest.raises(warmpix.InvalidArgumentError, match=r"source 0 .* `await file.read"):
        asyncio.run(client.batch([upload], SMALL))
    asyncio.run(client.close())
    pytest.importorskip("torch")
    from warmpix.torch import DataLoader

    with pytest.raises(warmpix.InvalidArgumentError, match="an Engine or a Client"):
        DataLoader([0], engine=client)
