"""Clients that send requests over bare loopback sockets. An HTTP library would be too slow."""

import itertools
import multiprocessing
import os
import random
import re
import socket
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from typing import NamedTuple

PROCESSES, CONNECTIONS_EACH = 8, 8
_HEAD = re.compile(rb"HTTP/1.1 200 .*?content-length: (\d+)(?=\r).*?\r\n\r\n", re.DOTALL)
_COMMENT = slice(6, 14)  # of a file from `commented`


class Load(NamedTuple):
    port: int
    target: str  # in which {} stands for the body's number
    bodies: list  # taken in turn; an empty one makes a GET
    fresh: bool = False  # every upload has a new key
    warm_up: float = 0.4
    seconds: float = 1

    def _request(self, number):
        body = self.bodies[number]
        head = (
            f"{'POST' if body else 'GET'} {self.target.format(number)} HTTP/1.1\r\n"
            f"Host: localhost\r\nX-File: {number}\r\nContent-Length: {len(body)}\r\n\r\n"
        ).encode()
        if not self.fresh:
            return head + body
        rest = memoryview(body)[_COMMENT.stop :]
        return b"".join([head, body[: _COMMENT.start], os.urandom(8), rest])

    def _converse(self, number, start, pace):
        """The seconds that each request took, of those that were due in the timed span.

        With a `pace`, requests are due at random times, and their seconds count from then.
        """
        reply, times = memoryview(bytearray(1 << 20)), []
        with socket.create_connection(("127.0.0.1", self.port), 30) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            due, rng = time.monotonic(), random.Random(number)
            for turn in itertools.count():
                request = self._request((number + turn) % len(self.bodies))
                due = due + rng.expovariate(pace) if pace else time.monotonic()
                if due > start + self.seconds:
                    return times
                if pace:
                    time.sleep(max(due - time.monotonic(), 0))
                connection.sendall(request)
                got = connection.recv_into(reply)
                if not (header := _HEAD.match(reply[: min(got, 1024)])):
                    raise RuntimeError(f"unexpected reply: {bytes(reply[:400])}")
                left = header.end() + int(header[1]) - got
                while left:
                    left -= connection.recv_into(reply) or sys.exit("the server hung up")
                if due > start:
                    times.append(time.monotonic() - due)

    def _group(self, first, start, pace):
        with ThreadPoolExecutor(CONNECTIONS_EACH) as threads:
            numbers = range(first, first + CONNECTIONS_EACH)
            each = threads.map(lambda number: self._converse(number, start, pace), numbers)
            return list(itertools.chain(*each))

    def _crowd(self, pace=None):
        context, connections = multiprocessing.get_context("fork"), PROCESSES * CONNECTIONS_EACH
        given = time.monotonic() + self.warm_up, pace and pace / connections
        with ProcessPoolExecutor(PROCESSES, context, _inherit, [self]) as processes:
            firsts = range(0, connections, CONNECTIONS_EACH)
            groups = [processes.submit(_run_group, first, *given) for first in firsts]
            return [seconds for group in groups for seconds in group.result()]

    def rate(self):
        """Requests a second, when each connection sends its next as soon as it can."""
        return len(self._crowd()) / self.seconds

    def alone(self):
        """The median milliseconds on one connection."""
        return 1e3 * statistics.median(self._converse(0, time.monotonic() + self.warm_up, None))

    def tail(self, pace):
        """The 99th percentile in milliseconds, at so many requests a second."""
        times = sorted(self._crowd(pace))
        return 1e3 * times[len(times) * 99 // 100]


_inherited = []  # pickling the files for each process would outlast the warm-up
_inherit = _inherited.append


def _run_group(*arguments):
    return _inherited[0]._group(*arguments)
