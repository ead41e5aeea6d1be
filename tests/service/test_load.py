"""Overload, stalls and disconnects, against a real server."""

import contextlib
import http.client
import io
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

import warmpix
from benchmarks.soak import soak
from tests.conftest import GPU, WORKERS
from tests.support.images import assert_same, assert_same_bytes, jpeg, reference, save, unfinished
from tests.support.server import IDLE, Server, pixels, post_head, problem, start_server

LARGE = save(Image.new("RGB", (4000, 3000), "teal"))  # its answer outgrows a socket's buffers


@pytest.fixture(scope="module", params=["cpu", GPU, *WORKERS])
def running(request):
    flags = ["--max-requests-in-flight", 4, "--max-bytes-in-flight", "1MiB"]
    flags += ["--max-pixels-in-flight", 30_000, "--cache-size", "64MiB"]
    with start_server(request.param, *flags) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def server(running):
    yield running
    running.await_stats(**IDLE)


def refused(response):
    assert int(response.headers["retry-after"]) > 0
    return problem(response, 429, "overloaded")


def test_too_many_requests(server):
    with contextlib.ExitStack() as peers:
        for _ in range(4):
            peers.enter_context(server.connect()).sendall(post_head("/v1/decode", 10))
        server.await_stats(requests_in_flight=4)
        assert "max_requests_in_flight" in refused(server.http.post("/v1/decode", content=jpeg(0)))
        for path in ("/healthz", "/readyz", "/metrics"):
            assert server.http.get(path).status_code == 200
        with pytest.raises(warmpix.OverloadedError):
            warmpix.Client(server.url, timeout=0.5).add(jpeg(0))
        threading.Timer(0.3, peers.close).start()
        assert warmpix.Client(server.url).add(jpeg(0))[0].stored  # it asks again


def test_too_many_bytes(server):
    padded = jpeg(1) + bytes(2 << 20)
    assert_same(pixels(server.http.post("/v1/decode", content=padded)), reference(padded))  # alone
    server.await_stats(**IDLE)
    with server.connect() as holder, server.connect() as other:
        holder.sendall(post_head("/v1/decode", 1 << 20) + bytes(900_000))
        server.await_stats(bytes_in_flight=900_000)
        other.sendall(post_head("/v1/decode", 300_000))
        assert other.recv(100).startswith(b"HTTP/1.1 429")  # before any of its body
        chunked = server.http.post("/v1/decode", content=iter([bytes(100_000)] * 3))
        assert "max_bytes_in_flight" in refused(chunked)
        assert server.http.post("/v1/decode", content=jpeg(1)).status_code == 200


def test_answers_that_are_not_read_count_as_pixels(server):
    http, small, medium = server.http, jpeg(2), jpeg(3, 200, 100)
    keys = [http.post("/v1/decode", content=f).headers["x-image-key"] for f in (small, medium)]
    with server.connect() as holder:
        holder.sendall(post_head("/v1/decode", len(LARGE)) + LARGE)
        holder.recv(1, socket.MSG_PEEK)  # between the engine and a worker, it counts for neither
        server.await_stats(pixels_in_flight=12_000_000)
        for response in (
            http.post("/v1/decode", content=medium),
            http.post("/v1/decode?format=png", content=medium),
            http.post("/v1/decode?resize=300", content=small),
            http.get(f"/v1/images/{keys[1]}"),
            http.post("/v1/batch", json={"keys": keys[1:]}),
            http.post("/v1/batch", json={"keys": keys, "transform": {"crop": 100}}),
        ):
            assert "max_pixels_in_flight" in refused(response)
        assert_same(pixels(http.post("/v1/decode", content=small)), reference(small))
        assert http.post("/v1/decode?format=json", content=medium).json()["cached"]


def test_clients_that_leave_at_any_point_leak_nothing(server):
    for number, path in enumerate(["decode", "decode?format=png", "batch?store_size=99", "images"]):
        for data in (jpeg(number), unfinished(number), LARGE):
            request = post_head(f"/v1/{path}", len(data)) + data
            for sent, read in ((30, 0), (-5, 0), (None, 0), (None, 1)):
                with server.connect() as peer:
                    peer.sendall(request[:sent])
                    assert len(peer.recv(read)) == read
            server.await_stats(**IDLE)


def test_a_large_request_is_served_beside_small_ones(server):
    with server.connect() as holder:
        holder.sendall(post_head("/v1/decode", 500) + b"x")
        server.await_stats(bytes_in_flight=1)
        assert server.http.post("/v1/decode", content=jpeg(1) + bytes(2 << 20)).status_code == 200


def test_what_pillow_resizes_on_the_way_counts_as_pixels():
    with Server("--device", "cpu", "--max-pixels-in-flight", 1_000_000) as server:
        assert server.http.post("/v1/decode?resize=2000&crop=1", content=jpeg(0)).is_success
        with server.connect() as holder:
            holder.sendall(post_head("/v1/decode", len(LARGE)) + LARGE)
            server.await_stats(pixels_in_flight=12_000_000)
            refused(server.http.post("/v1/decode?resize=2000&crop=1", content=jpeg(0)))


def test_refusals_come_before_the_body_ends():
    form = b'--b\r\nContent-Disposition: form-data; name="f"; filename="a"\r\n\r\n'
    multipart = b"\r\nContent-Type: multipart/form-data; boundary=b\r\n\r\n"
    with Server("--device", "cpu", "--max-file-size", "1MiB", "--max-items", 10) as server:
        for start, size, limit in (
            (post_head("/v1/decode", 1 << 29)[:-4] + multipart + form, 1_100_000, b"max_file_size"),
            (post_head("/v1/images/missing", 1 << 20), 20_000, b"max_items"),
            (post_head("/v1/batch", 1 << 20) + b"{", 20_000, b"max_items"),
        ):
            with server.connect() as peer:
                peer.sendall(start + b" " * size)
                answer = http.client.HTTPResponse(peer)
                answer.begin()
                assert (answer.status, limit in answer.read()) == (413, True)


def test_pipelining_is_bounded(server):
    request = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
    for count, answered in ((20, True), (1500, False)):
        with server.connect() as peer:
            peer.sendall(request * (count - 1) + request[:-2] + b"Connection: close\r\n\r\n")
            assert (until_closed(peer).count(b" 200 OK") == count) == answered


def test_a_flood_gets_right_pixels_or_429(server):
    files = [unfinished(seed, 300, 200) for seed in range(96)]
    with ThreadPoolExecutor(32) as clients:
        answers = list(clients.map(lambda f: server.http.post("/v1/decode", content=f), files))
    assert {answer.status_code for answer in answers} == {200, 429}
    for data, answer in zip(files, answers, strict=True):
        if answer.is_success:
            assert_same(pixels(answer), reference(data))


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.slow
def test_a_short_soak(device, workers):
    outcomes, _ = soak(device, 1500, 1, workers)
    assert min(outcomes[kind] for kind in ("HIT", "MISS", "refused", "left", "batch", "file")) > 20


def until_closed(peer):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := peer.recv(1 << 20):
            received += chunk
    return received


def test_stalls_end():
    with Server("--device", "cpu", "--stall-timeout", 0.5) as server:
        silent, headless, upload, deaf, verbose = peers = [server.connect() for _ in range(5)]
        headless.sendall(b"POST /v1/decode HTTP/1.1\r\nHo")
        upload.sendall(post_head("/v1/decode", 1000) + b"abc")
        deaf.sendall(post_head("/v1/decode", len(LARGE)) + LARGE)
        verbose.sendall(b"GET / HTTP/1.1\r\nX: " + b"x" * 100_000)
        assert until_closed(verbose).startswith(b"HTTP/1.1 400")
        assert until_closed(silent) == until_closed(headless) == b""
        answer = until_closed(upload)
        assert answer.startswith(b"HTTP/1.1 408")
        assert b"stall_timeout" in answer
        server.await_stats(decodes=1, **IDLE)
        assert len(until_closed(deaf)) < 36_000_000
        for peer in peers:
            peer.close()

        with server.connect() as reader:
            reader.sendall(post_head("/v1/decode", len(LARGE)) + LARGE)
            for _ in range(30):
                assert len(reader.recv(100_000, socket.MSG_WAITALL))
                time.sleep(0.1)
            assert server.stats()["requests_in_flight"] == 1

        def slowly(piece, count):
            for _ in range(count):
                yield piece
                time.sleep(0.1)

        steady = server.http.post("/v1/decode", content=slowly(bytes(70_000), 15))
        problem(steady, 415, "not_an_image")
        with server.connect() as trickle, contextlib.suppress(OSError):
            trickle.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            trickle.sendall(post_head("/v1/decode", 100))
            for piece in slowly(b"x", 100):
                trickle.sendall(piece)
        assert server.log.count('"code": "stalled"') == 2


@pytest.mark.gpu
def test_an_answer_of_more_than_2_gib_arrives_whole():
    with Server("--device", "cuda:0") as server:
        key = server.http.post("/v1/decode", content=jpeg(0)).headers["x-image-key"]
        body = {"keys": [key] * 768, "transform": {"resize": [1000, 1000]}}
        with server.http.stream("POST", "/v1/batch?format=raw", json=body) as response:
            assert sum(map(len, response.iter_raw())) == 768 * 3_000_000


@pytest.mark.gpu
def test_a_200_megapixel_photo_is_within_the_default_limits():
    data = save(Image.open(io.BytesIO(jpeg(0, 510, 383))).resize((16320, 12240), Image.NEAREST))
    with Server("--device", "cuda:0") as server:
        response = server.http.post("/v1/decode?format=raw", content=data)
    assert response.headers["x-decoder"] == "cuda"
    assert_same_bytes(response.content, JpegImageFile(io.BytesIO(data)).tobytes())
