import asyncio
import os
import random
import socket

import pytest

from warmpix.service.server.transport import DirectTransport


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request):
    with asyncio.Runner(loop_factory=pytest.importorskip(request.param).new_event_loop) as runner:
        yield runner.run


async def connected():
    ours, theirs = socket.socketpair()
    theirs.setblocking(False)
    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_connection(asyncio.Protocol, sock=ours)
    return DirectTransport(transport), theirs


def test_writes_arrive_whole_and_in_order_however_they_are_read(run, monkeypatch):
    rng, write, direct = random.Random(0), os.write, []
    monkeypatch.setattr(os, "write", lambda *args: direct.append(1) or write(*args))

    async def scenario():
        direct, peer = await connected()
        sent, received = bytearray(), bytearray()
        with peer:
            for _ in range(200):
                data = rng.randbytes(rng.choice([0, 100, 70_000, 900_000]))
                direct.write(rng.choice([bytes, memoryview])(data))
                sent += data
                wanted = rng.choice([len(received), len(sent) // 2, len(sent) - 1, len(sent)])
                while len(received) < wanted:
                    received += await asyncio.get_running_loop().sock_recv(peer, 1 << 18)
            direct.close()
            while piece := await asyncio.get_running_loop().sock_recv(peer, 1 << 18):
                received += piece
        return sent == received

    assert run(scenario())
    assert len(direct) > 10


def test_a_peer_that_has_left_closes_the_transport(run):
    async def scenario():
        direct, peer = await connected()
        direct.pause_reading()  # or the end of the input would close it
        peer.close()
        direct.write(bytes(100_000))
        await asyncio.sleep(0.01)
        return direct.is_closing()

    assert run(scenario())


def test_a_late_answer_does_not_reach_the_next_owner_of_its_descriptor(run):
    async def scenario():
        direct, peer = await connected()
        descriptor = direct.get_extra_info("socket").fileno()
        ours, stranger = socket.socketpair()
        direct.abort()
        await asyncio.sleep(0.01)
        with peer, ours, stranger, socket.socket(fileno=os.dup2(ours.fileno(), descriptor)):
            direct.write(bytes(100_000))
            with pytest.raises(BlockingIOError):
                stranger.recv(1, socket.MSG_DONTWAIT)

    run(scenario())
