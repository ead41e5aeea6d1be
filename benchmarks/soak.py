"""Mixed requests against a real server, with every pixel checked and memory watched.

    python -m benchmarks.soak [DEVICE [REQUESTS [WORKERS]]]

A worker is killed at a random moment of each stage. It fails on a wrong pixel, a 5xx, more lost
requests than the kills explain, anything still held at the end, or memory or threads that grow
after the warm-up.
"""

import functools
import http.client
import json
import multiprocessing
import random
import re
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import psutil
from PIL import Image

from benchmarks.common import commented
from tests.engine.test_bad_input import BAD
from tests.support.images import exif_with, jpeg, reference, save
from tests.support.pipeline import expected_batch
from tests.support.server import IDLE, Server, post_head
from warmpix import Key, Transform

STAGES = 10  # memory is read after each; the first two are the warm-up
CONNECTIONS_EACH = 8
TRANSFORM = {"resize": 32, "crop": 24}
QUERY = urlencode(TRANSFORM)
MOST_GROWTH = 16 << 20  # between medians of three stages, as the allocator comes and goes
MOST_NEW_THREADS = 32  # between the same


@functools.cache
def samples():
    """Files, each with its pixels and its row of a batch. The last needs more than one slot."""
    kinds = [{}, {"subsampling": 0}, {"optimize": True}, {"exif": exif_with(6)}] * 2
    kinds += [{"progressive": True}]
    files = [jpeg(n, 40 + 6 * n, 200 - 4 * n, **kinds[n % len(kinds)]) for n in range(36)]
    files.append(jpeg(0, 1400, 1100))
    spec = Transform(**TRANSFORM)
    return [(f, reference(f).tobytes(), expected_batch([f], spec).tobytes()) for f in files]


@functools.cache
def thumbnail_of(number):
    side = TRANSFORM["crop"]
    return save(Image.frombytes("RGB", (side, side), samples()[number][2]))


class Visitor:
    def __init__(self, port, root, seed):
        self._root = root
        self._address, self._random = ("127.0.0.1", port), random.Random(seed)
        self._http = http.client.HTTPConnection(*self._address, timeout=60)

    def _ask(self, method, path, body=None):
        self._http.request(method, path, body)
        response = self._http.getresponse()
        body = response.read()
        assert response.status < 500, body
        return response, body

    def _pick(self, fresh=False):
        large = self._random.random() < 0.002
        data, *rest = samples()[-1] if large else self._random.choice(samples()[:-1])
        if fresh:
            data = commented(data, self._random.randbytes(8))
        return data, *rest

    def decode(self, fresh=False):
        data, *answers = self._pick(fresh)
        query, pixels = self._random.choice([*zip(("", QUERY), answers, strict=True)])
        response, body = self._ask("POST", f"/v1/decode?format=raw&{query}", data)
        assert body == pixels, f"wrong pixels, status {response.status}"
        return response.headers["x-cache"]

    def fetch(self):
        data, pixels, _ = self._pick()
        response, body = self._ask("GET", f"/v1/images/{Key.of(data)}?format=raw")
        assert response.status == 404 or body == pixels, "wrong pixels"
        return "fetch"

    def file(self):
        """One that never changes, or the one that another visitor may be replacing."""
        number, replaced = self._random.randrange(len(samples()) - 1), self._random.random() < 0.2
        if replaced:
            with tempfile.NamedTemporaryFile(dir=self._root, delete=False) as draft:
                draft.write(commented(samples()[0][0], self._random.randbytes(8)))
            Path(draft.name).replace(self._root / "changing.jpg")
        data, *answers = samples()[0 if replaced else number]
        query, pixels = self._random.choice([*zip(("", QUERY), answers, strict=True)])
        name = "changing" if replaced else number
        response, body = self._ask("GET", f"/v1/files/{name}.jpg?format=raw&{query}")
        if replaced and response.status != 200:  # it changed during each of the tries
            assert json.loads(body)["code"] == "unreadable_path", body
            return "changed"
        assert body == pixels, f"wrong pixels, status {response.status}"
        assert (response.headers["x-image-key"] == Key.of(data)) != replaced, "wrong key"
        return "file"

    def thumbnail(self):
        number = self._random.randrange(len(samples()) - 1)
        _, body = self._ask("GET", f"/v1/files/{number}.jpg?format=jpeg&quality=75&{QUERY}")
        assert body == thumbnail_of(number), "wrong file"
        return "thumbnail"

    def batch(self):
        picks = [self._pick() for _ in range(4)]
        body = {"keys": [*(Key.of(p[0]) for p in picks), None], "images": [None]}
        body |= {"transform": TRANSFORM, "on_error": "skip"}
        response, rows = self._ask("POST", "/v1/batch?format=raw", json.dumps(body))
        skipped = response.headers.get("x-skipped", "").split(",")
        assert rows == b"".join(p[2] for i, p in enumerate(picks) if str(i) not in skipped)
        return "batch"

    def bad(self):
        data = self._pick(True)[0]
        cut = data[: self._random.randrange(4, len(data) - 100)], "truncated"
        data, code, *_ = self._random.choice([cut, self._random.choice(BAD)])
        assert json.loads(self._ask("POST", "/v1/decode", data)[1])["code"] == code
        return "refused"

    def leave(self):
        """In mid-upload, or without the answer; politely, or with a reset."""
        data = self._pick(self._random.random() < 0.5)[0]
        request = post_head(self._random.choice(["/v1/decode", "/v1/decode?crop=9"]), len(data))
        with socket.create_connection(self._address, 60) as peer:
            if self._random.random() < 0.5:
                peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            peer.sendall((request + data)[: self._random.choice([len(data) // 2, None])])
        return "left"

    def _attempt(self, way):
        try:
            return way()
        except (ConnectionError, http.client.IncompleteRead):
            self._http.close()
            return "lost"

    def visit(self, count):
        miss = functools.partial(self.decode, True)
        ways = {
            self.decode: 30,
            self.file: 10,
            self.thumbnail: 5,
            miss: 30,
            self.fetch: 5,
            self.batch: 5,
            self.bad: 10,
            self.leave: 5,
        }
        chosen = self._random.choices([*ways], [*ways.values()], k=count)
        outcomes = Counter(map(self._attempt, chosen))
        self._http.close()
        return outcomes


def crowd(port, root, seed, count):
    def visit(number):
        return Visitor(port, root, f"{seed} {number}").visit(-(-count // CONNECTIONS_EACH))

    with ThreadPoolExecutor(CONNECTIONS_EACH) as threads:
        return sum(threads.map(visit, range(CONNECTIONS_EACH)), Counter())


def memory_of(server, spared, device):
    """The bytes on the host of the server and of its `spared` workers, and those on the card."""
    on_card = 0
    if device != "cpu":
        query = [
            "nvidia-smi",
            "--query-compute-apps=pid,used_memory",
            "--format=csv,noheader,nounits",
        ]
        rows = [line.split(", ") for line in subprocess.check_output(query, text=True).splitlines()]
        own = [size for pid, size in rows if int(pid) == server.process.pid]
        on_card = (
            sum(map(int, own or [size for _, size in rows])) << 20
        )  # a container's pids differ
    family = psutil.Process(server.process.pid), *spared
    return *(process.memory_info().rss for process in family), on_card


def kill_one(server, spared, crowds, rng, requests):
    """Once a random part of so many more requests has been served."""

    def served():
        stats = server.stats()
        return stats["hits"] + stats["misses"]

    moment = served() + rng.uniform(0, requests / 2)
    while served() < moment and not all(crowd.done() for crowd in crowds):
        time.sleep(0.05)
    rng.choice([worker for worker in server.workers() if worker not in spared]).kill()


def growth_of(stages):
    return np.median(stages[-3:], axis=0) - np.median(stages[2:5], axis=0)


def soak(device, requests, processes, workers):
    outcomes, memory, threads, rng = Counter(), [], [], random.Random(0)
    flags = "--device", device, "--cache-size", "64MiB", "--workers", workers
    with (
        tempfile.TemporaryDirectory() as root,
        Server(*flags, "--root", root) as server,
        ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool,
    ):
        for number, (data, *_) in enumerate(samples()):
            Path(root, f"{number}.jpg").write_bytes(data)
        server.http.headers["connection"] = "close"  # its worker may be the one to be killed
        spared = server.workers()[: workers // 4]  # or the kills would hide a leak
        place, share = (server.port, Path(root)), -(-requests // (STAGES * processes))
        for stage in range(STAGES):
            crowds = [pool.submit(crowd, *place, f"{stage} {n}", share) for n in range(processes)]
            if workers:
                kill_one(server, spared, crowds, rng, share * processes)
            outcomes += sum((future.result() for future in crowds), Counter())
            replaced = {"workers_up": workers, "worker_restarts": stage + 1} if workers else {}
            server.await_stats(**IDLE, **replaced)
            memory.append(memory_of(server, spared, device))
            *host, card = (size >> 20 for size in memory[-1])
            threads.append(psutil.Process(server.process.pid).num_threads())
            held = f"{host} MiB on the host, {card} on the card, {threads[-1]} threads"
            print(f"{outcomes.total():,} requests: {held}")
        assert growth_of(threads) <= MOST_NEW_THREADS, threads
        # A kill breaks each visitor's own connection at most, and one that it meant to leave.
        assert outcomes["lost"] <= bool(workers) * STAGES * 2 * processes * CONNECTIONS_EACH
        assert not re.search(r'"status": 5|"level": "error"', server.log)
        outcomes["evictions"] = server.stats()["evictions"]
    return outcomes, memory


def main(device="cuda:0", requests=200_000, workers=4):
    start = time.monotonic()
    outcomes, memory = soak(device, int(requests), 8, int(workers))
    print(f"{time.monotonic() - start:.0f} s, no wrong pixel and no 5xx: {dict(outcomes)}")
    if (growth_of(memory) > MOST_GROWTH).any():
        sys.exit("memory grew after the warm-up")


if __name__ == "__main__":
    main(*sys.argv[1:])
