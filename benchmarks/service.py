"""/v1/decode beside a FastAPI route that only moves the same bytes, over 64 loopback connections.

The two take turns, as a shared machine's speed drifts.

python -m benchmarks.service FOLDER [DEVICE]
"""

import io
import itertools
import multiprocessing
import os
import re
import socket
import statistics
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from fastapi import FastAPI, Request, Response
from PIL import Image

from benchmarks.common import commented, read_folder
from tests.support.server import Server
from warmpix.service.server.sockets import bind_port

PROCESSES, CONNECTIONS_EACH = 8, 8
ROUNDS = 5
NPY_HEADER = 128


def serve_plainly(listener, sizes):
    """Each file has reply bytes of its own, as its pixels would be."""
    app, replies = FastAPI(), [os.urandom(size) for size in sizes]

    @app.post("/v1/decode")
    async def move(request: Request):
        await request.body()
        return Response(replies[int(request.headers["x-file"])])

    uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False)).run([listener])


def converse(port, files, number, fresh, start, end):
    """Returns the replies that arrived in the timed span."""
    reply, count = memoryview(bytearray(max(size for _, size in files) + 4096)), 0
    with socket.create_connection(("127.0.0.1", port), 30) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for turn in itertools.count():
            pick = (number + turn) % len(files)
            data, size = files[pick]
            serial = os.urandom(8) if fresh else bytes(8)
            head = f"POST /v1/decode HTTP/1.1\r\nHost: localhost\r\nX-File: {pick}\r\n"
            head += f"Content-Length: {len(data) + 12}\r\n\r\n"
            connection.sendall(commented(data, serial, prefix=head.encode()))
            got = connection.recv_into(reply)
            header = re.match(rb"HTTP/1.1 200 .*?\r\n\r\n", reply[: min(got, 1024)], re.DOTALL)
            if not header or b"content-length: %d\r" % size not in header[0]:
                raise RuntimeError(f"unexpected reply: {bytes(reply[:400])}")
            while got < header.end() + size:
                got += connection.recv_into(reply[got:]) or sys.exit("the server hung up")
            if (now := time.monotonic()) > end:
                return count
            count += now > start


def load(port, files, first, fresh, *span):
    with ThreadPoolExecutor(CONNECTIONS_EACH) as threads:
        numbers = range(first, first + CONNECTIONS_EACH)
        return sum(threads.map(lambda number: converse(port, files, number, fresh, *span), numbers))


def rate(port, files, fresh, warm_up=0.4, seconds=1):
    context = multiprocessing.get_context("fork")
    counts, start = context.Queue(), time.monotonic() + warm_up
    for first in range(0, PROCESSES * CONNECTIONS_EACH, CONNECTIONS_EACH):
        context.Process(
            target=lambda n=first: counts.put(load(port, files, n, fresh, start, start + seconds))
        ).start()
    return sum(counts.get(timeout=30) for _ in range(PROCESSES)) / seconds


def with_reply_sizes(folder):
    sizes = [(data, Image.open(io.BytesIO(data)).size) for data in read_folder(folder)]
    return [(data, NPY_HEADER + 3 * width * height) for data, (width, height) in sizes]


def warm(server, files):
    for data, _ in files:
        server.http.post("/v1/decode", content=commented(data, bytes(8)))


def main(folder, device="cuda:0"):
    files, rates = with_reply_sizes(folder), defaultdict(list)
    with bind_port("127.0.0.1", 0) as listener, Server("--device", device) as server:
        listener.listen()
        arguments = listener, [size for _, size in files]
        plain = multiprocessing.get_context("fork").Process(
            target=serve_plainly, args=arguments, daemon=True
        )
        plain.start()
        for _ in range(ROUNDS):
            warm(server, files)
            for name, other in (("hits", "misses"), ("plain", None), ("misses", "hits")):
                before = server.stats()
                port = server.port if other else listener.getsockname()[1]
                rates[name].append(rate(port, files, name == "misses"))
                if other and server.stats()[other] != before[other]:
                    raise RuntimeError(f"there were {other} among the {name}")
        plain.terminate()
    for name, own in rates.items():
        shares = sorted(ours / theirs for ours, theirs in zip(own, rates["plain"], strict=True))
        print(
            f"{name}: {statistics.median(own):,.0f} requests/s, {statistics.median(shares):.0%} "
            f"(rounds from {shares[0]:.0%} to {shares[-1]:.0%})"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
