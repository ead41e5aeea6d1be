"""Requests whose files wait for Pillow, which is frozen, and so would wait for ever."""

import http.client
import itertools
import json
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx
import psutil
import pytest

from tests.conftest import CLUSTERS, GPU
from tests.support.images import assert_same, reference, unfinished
from tests.support.server import pixels, start_server
from warmpix import Key

ROUTES = ["/v1/images", "/v1/batch"]
PROMISED_SECONDS = 2  # "a second or so", on a busy machine
_seeds = itertools.count()


def new_files(count):
    return [unfinished(next(_seeds)) for _ in range(count)]


def add(server, files):
    server.http.post("/v1/images", files=[("f", data) for data in files]).raise_for_status()


def start(kind, *flags):
    """With one worker in each engine, which is running."""
    flags = ["--cache-size", "32MiB", "--pillow-threads", 1, *flags]
    server = start_server(kind, *flags, *["--shards", 2, "--replicas", 1] * ("cluster" in kind))
    add(server, new_files(24))
    return server


@contextmanager
def pillow_frozen(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    workers = []
    for process in family:
        with suppress(psutil.NoSuchProcess):
            if "pillow.child" in " ".join(process.cmdline()):
                workers.append(process)
    assert workers
    for worker in workers:
        worker.suspend()
    try:
        yield
    finally:
        for worker in workers:
            with suppress(psutil.NoSuchProcess):
                worker.resume()


def send(server, route, *batches):
    """A connection for each batch of files. Returns once they all wait for Pillow."""
    misses, peers = server.stats()["misses"] + sum(map(len, batches)), []
    for files in batches:
        request = httpx.Request("POST", server.url + route, files=[("f", data) for data in files])
        peers.append(http.client.HTTPConnection("127.0.0.1", server.port, timeout=60))
        peers[-1].request("POST", route, request.read(), dict(request.headers))
    server.await_stats(misses=misses)
    return peers


@pytest.fixture(scope="module", params=["cpu", GPU, "cpu workers", *CLUSTERS])
def server(request):
    with start(request.param) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.mark.parametrize("route", ROUTES)
def test_a_client_that_leaves_stops_its_own_work(server, route):
    abandoned, wanted = new_files(20), new_files(20)
    with pillow_frozen(server):
        leaving, staying = send(server, route, abandoned, wanted)
        leaving.close()
        server.await_stats(requests_in_flight=1)
        time.sleep(PROMISED_SECONDS)  # nothing shows that an engine has given a call up
    assert staying.getresponse().status == 200
    staying.close()
    add(server, new_files(100))  # calls take turns, so the queue is empty after a longer one
    missing = server.http.post("/v1/images/missing", json={"keys": list(map(Key.of, abandoned))})
    assert len(missing.json()["missing"]) >= 18  # each worker may have begun one


def test_hits_do_not_wait_for_other_keys_decodes(server):
    (data,), post = new_files(1), server.http.post
    key = post("/v1/decode", content=data).headers["x-image-key"]
    with pillow_frozen(server), ExitStack() as connections:
        for route, count in itertools.product(ROUTES, (1, 12)):
            for peer in send(server, route, *(new_files(count) for _ in range(10))):
                connections.callback(peer.close)
        for peer in send(server, "/v1/decode?resize=8", *(new_files(1) for _ in range(10))):
            connections.callback(peer.close)
        for view in ("", "?crop=48,64"):
            assert_same(pixels(post(f"/v1/decode{view}", content=data)), reference(data))
            assert_same(pixels(server.http.get(f"/v1/images/{key}{view}")), reference(data))
        assert_same(reference(post("/v1/decode?format=png", content=data).content), reference(data))
        for named in ({"files": [("f", data)] * 12}, {"content": data}, {"json": {"keys": [key]}}):
            assert post("/v1/images", **named).json()["images"][0]["cached"]
            assert_same(pixels(post("/v1/batch", **named))[0], reference(data))
        assert server.stats()["requests_in_flight"] >= 50
    server.await_stats(requests_in_flight=0)


@pytest.mark.parametrize("kind", ["cpu", GPU, "cpu workers", "cpu cluster"])
def test_sigterm_ends_them_after_the_drain_timeout(kind):
    with start(kind, "--drain-timeout", 1) as server, pillow_frozen(server):
        peers = [peer for route in ROUTES for peer in send(server, route, new_files(20))]
        server.process.terminate()
        for peer in peers:
            assert json.load(peer.getresponse())["code"] == "closed"
            peer.close()
        assert server.process.wait(30) == 0  # far less than pillow_timeout
