"""What the service does when its device runs out, fails or lies, and when it is told to stop."""

import asyncio
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from fastapi.testclient import TestClient

import warmpix
from tests.conftest import GPU, WORKERS
from tests.support.emulated import EmulatedDevice
from tests.support.images import any_jpeg, assert_same, jpeg, reference
from tests.support.server import IDLE, Server, await_stats, pixels, post_head, problem, start_server
from tests.support.workers import before_each_decode
from warmpix.engine import selftest
from warmpix.service.app import create_app
from warmpix.service.local.store import LocalStore
from warmpix.sources.keys import Options

# The service, with a real failure on SIGUSR1. Without a GPU, a made-up one.
FAILING = """
import signal, sys
from warmpix.cli import main
from warmpix.engine import engine
if "cpu" in sys.argv:
    from tests.support.queued import QueuedDevice
    device = QueuedDevice()
    engine.open_device = lambda *args: device
    fail = device.fail
else:
    import cupy
    trap = cupy.RawKernel('extern "C" __global__ void k() { __trap(); }', "k")
    fail = lambda: trap((1,), (1,), ())
signal.signal(signal.SIGUSR1, lambda *args: fail())
sys.exit(main())
"""


def test_the_test_decode_passes_and_leaves_no_trace(engine):
    before = engine.stats()
    selftest.check(engine)
    after = engine.stats()
    assert all(after[name] == before[name] == 0 for name in ("misses", "decodes", "entries"))


@pytest.mark.parametrize(("part", "kernel"), [("codec", "write_pixels"), ("ingest", "hash_trees")])
def test_a_wrong_test_decode_keeps_the_service_unready(open_engine, part, kernel):
    engine = open_engine("emulated")
    with TestClient(create_app(engine)) as http:
        assert http.get("/readyz").json()["decoder"] == "cuda"
    engine = open_engine("emulated")
    getattr(engine._runtime, part).kernels[kernel] = lambda *args: None
    with TestClient(create_app(engine)) as http:
        assert "test decode" in problem(http.get("/readyz"), 503, "not_ready")
        assert http.get("/healthz").status_code == 200


def test_running_out_of_memory_fails_that_request_alone():
    class Small(EmulatedDevice):
        def allocate(self, size, stream):
            if size > 1 << 20:
                raise MemoryError
            return super().allocate(size, stream)

    files = [jpeg(0), jpeg(1, 1200, 900), jpeg(2)] * 3
    with warmpix.Engine(Small(), "16MiB") as engine, TestClient(create_app(engine)) as http:
        with ThreadPoolExecutor(len(files)) as clients:
            answers = list(clients.map(lambda data: http.post("/v1/decode", content=data), files))
        for data, answer in zip(files, answers, strict=True):
            if data is files[1]:
                problem(answer, 503, "out_of_memory")
            else:
                assert_same(pixels(answer), reference(data))
        problem(http.post("/v1/decode?resize=2000", content=files[0]), 503, "out_of_memory")
        assert http.get("/healthz").status_code == 200
        await_stats(http, **IDLE)


@pytest.mark.gpu
def test_a_batch_that_no_gpu_holds_fails_alone():
    with Server("--device", "cuda:0", "--max-output-size", "4TiB", "--max-work", 10**13) as server:
        key = server.http.post("/v1/decode", content=jpeg(0)).headers["x-image-key"]
        body = {"keys": [key] * 4096, "transform": {"resize": [10_000, 10_000]}}
        problem(server.http.post("/v1/batch", json=body), 503, "out_of_memory")
        assert_same(pixels(server.http.post("/v1/decode", content=jpeg(1))), reference(jpeg(1)))
        assert server.http.get("/healthz").status_code == 200


@pytest.mark.gpu
def test_a_batch_that_is_just_too_large_leaves_the_gpu_to_others(open_engine):
    import cupy

    engine = open_engine("cuda:0", max_output_size="4TiB", max_work=10**13)
    count = cupy.cuda.runtime.memGetInfo()[1] // (3 * 10_000**2) + 1
    with pytest.raises(warmpix.OutOfMemoryError):
        engine.batch([jpeg(0)] * count, warmpix.Transform(resize=(10_000, 10_000)))
    assert engine.stats()["scratch_peak_bytes"] < 2 << 30


@pytest.mark.parametrize("kind", ["cpu", GPU, *WORKERS])
def test_a_fatal_error_fails_waiting_requests_and_the_probes(kind):
    with start_server(kind, "--cache-size", "8MiB", program=("-c", FAILING)) as server:

        def post_until_refused(client):
            for turn in range(100_000):
                data = any_jpeg(client << 20 | turn)
                response = server.http.post(("/v1/decode", "/v1/images")[client // 4], content=data)
                if not response.is_success:
                    return problem(response, 503, "device_fault")

        with ThreadPoolExecutor(8) as clients:
            details = clients.map(post_until_refused, range(8))
            while server.stats()["decodes"] < 20:
                time.sleep(0.01)
            server.process.send_signal(signal.SIGUSR1)
            assert all(details)
        for probe in ("/healthz", "/readyz"):
            problem(server.http.get(probe), 503, "device_fault")
        assert "warmpix_up 0" in server.http.get("/metrics").text
        assert server.stop() == 1


@pytest.mark.parametrize("kind", ["cpu", GPU, *WORKERS])
def test_sigterm_lets_a_running_request_finish(kind):
    data = jpeg(0)
    with (
        start_server(kind, "--drain-timeout", 2) as server,
        server.connect() as finishing,
        server.connect() as stuck,
    ):
        for peer in (finishing, stuck):
            peer.sendall(post_head("/v1/decode?format=raw", len(data)) + data[:100])
        server.await_stats(requests_in_flight=2)
        server.process.terminate()
        with pytest.raises(ConnectionError):  # noqa: PT012
            while True:
                server.connect().close()
                time.sleep(0.01)
        finishing.sendall(data[100:])
        assert finishing.makefile("rb").read().endswith(reference(data).tobytes())
        assert b'"code":"closed"' in stuck.makefile("rb").read()
        assert server.process.wait(30) == 0


def test_stopping_drops_the_files_that_wait_for_pillow(open_engine, monkeypatch):
    engine, go_on = open_engine("cpu", pillow_threads=1), threading.Event()
    store, files = LocalStore(engine), list(map(jpeg, range(41)))
    before_each_decode(monkeypatch, lambda *args: go_on.wait(60))

    async def stop_beside_a_call():
        call = asyncio.create_task(store.add(files[:20], Options()))
        while engine.stats()["misses"] < 20:
            await asyncio.sleep(0.01)
        store.close()
        with pytest.raises(warmpix.ClosedError):
            await call

    asyncio.run(stop_beside_a_call())
    go_on.set()
    engine.add(files[20:])  # calls take turns, so the queue is empty after a longer one
    assert len(engine.missing(map(warmpix.Key.of, files))) >= 19
