"""A request is made once more after its connection breaks."""

import asyncio
import socket
import socketserver
import threading
from contextlib import suppress

import pytest

import warmpix
from tests.support.images import assert_same, jpeg, reference
from tests.support.server import Server

BAD_GATEWAY = b"HTTP/1.1 502 Bad Gateway\r\nConnection: close\r\n\r\n"


class Relay(socketserver.BaseRequestHandler):
    """Passes a connection on, and cuts off the answers to the requests that start as in `cuts`.

    A cut gives how many bytes of the answer are kept, or other bytes to send in its place.
    """

    def handle(self):
        self.kept = None
        with suppress(OSError), self.server.target.connect() as upstream:
            threading.Thread(target=self.answer, args=[upstream], daemon=True).start()
            while data := self.request.recv(1 << 20):
                if self.server.cuts and data.startswith(self.server.cuts[0][0]):
                    self.kept = self.server.cuts.pop(0)[1]
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_RDWR)

    def answer(self, upstream):
        with suppress(OSError):
            while (data := upstream.recv(1 << 20)) and self.kept is None:
                self.request.sendall(data)
            if isinstance(self.kept, bytes):
                data, self.kept = self.kept, len(self.kept)
            while self.kept and data and len(data) < self.kept:
                data += upstream.recv(1 << 20)
            self.request.sendall(data[: self.kept])
            self.request.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def relay():
    with (
        Server("--device", "cpu", "--share", "true") as server,
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay,
    ):
        relay.target, relay.cuts, relay.daemon_threads = server, [], True
        relay.url = f"http://127.0.0.1:{relay.server_address[1]}"
        threading.Thread(target=relay.serve_forever, args=[0.01]).start()
        yield relay
        relay.shutdown()


@pytest.mark.parametrize(("share", "kept"), [(False, 0), (False, 4000), (True, 0)])
def test_pixels_come_after_one_break(relay, share, kept):
    first, second = jpeg(kept + share), jpeg(kept + share + 10)
    with warmpix.Client(relay.url, share=share) as client:
        relay.cuts[:] = [(b"POST /v1/decode", kept), (b"POST /v1/batch", kept)]
        assert_same(client.get(first).numpy(), reference(first))
        assert_same(client.batch([second]).numpy()[0], reference(second))
        assert not relay.cuts
        relay.target.await_stats(sharing_clients=int(share))  # and so no buffer stays lent


@pytest.mark.parametrize("kept", [0, BAD_GATEWAY], ids=["break", "502"])
def test_what_does_no_harm_twice_is_repeated(relay, kept):
    async def use():
        async with warmpix.AsyncClient(relay.url) as client:
            key = (await client.add(jpeg(30)))[0].key
            await client.pin(key)
            assert (await client.info(key)).pinned
            await client.unpin(key)
            assert (await client.stats())["pinned_entries"] == 0

    starts = b"POST /v1/images?", b"PUT", b"HEAD", b"DELETE", b"GET /v1/stats"
    relay.cuts[:] = [(start, kept) for start in starts]
    asyncio.run(use())
    assert not relay.cuts


def test_a_removal_is_not_repeated_and_nothing_is_twice(relay):
    with warmpix.Client(relay.url) as client:
        for call, cuts in [
            (lambda: client.batch([jpeg(31)]), [(b"POST /v1/batch", 0)] * 2),
            (client.keys, [(b"GET", 0)] * 2),
            (lambda: client.remove(warmpix.Key.of(jpeg(31))), [(b"DELETE", 0)]),
            (client.clear, [(b"DELETE", 0)]),
            (client.clear, [(b"DELETE", BAD_GATEWAY)]),
        ]:
            relay.cuts[:] = cuts
            with pytest.raises(warmpix.ServerError, match="no answer"):
                call()
            assert not relay.cuts
