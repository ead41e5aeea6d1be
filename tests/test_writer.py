import asyncio
import random
import socket

import pytest

from warmpix.service.writer import Writer


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request):
    with asyncio.Runner(loop_factory=pytest.importorskip(request.param).new_event_loop) as runner:
        yield runner.run


async def connected():
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_connection(asyncio.Protocol, sock=ours)
    return Writer(transport), theirs


def test_writes_arrive_whole_and_in_order_however_they_are_read(run):
    rng = random.Random(0)

    async def scenario():
        writer, peer = await connected()
        sent, received = bytearray(), bytearray()
        with peer:
            for _ in range(200):
                data = rng.randbytes(rng.choice([0, 100, 70_000, 900_000]))
                writer.write(rng.choice([bytes, memoryview])(data))
                sent += data
                wanted = rng.choice([len(received), len(sent) // 2, len(sent) - 1, len(sent)])
                while len(received) < wanted:
                    received += await asyncio.get_running_loop().sock_recv(peer, 1 << 18)
            writer.close()
            while piece := await asyncio.get_running_loop().sock_recv(peer, 1 << 18):
                received += piece
        return sent == received

    assert run(scenario())


def test_a_peer_that_has_left_closes_the_transport(run):
    async def scenario():
        writer, peer = await connected()
        peer.close()
        writer.write(bytes(100_000))
        await asyncio.sleep(0.01)
        return writer.is_closing()

    assert run(scenario())
