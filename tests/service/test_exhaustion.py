"""A service that has run out of descriptors or memory blames no image."""

import errno
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from PIL import Image

from tests.support.images import jpeg, unfinished
from tests.support.server import Server, problem
from warmpix.service.app import create_app


@contextmanager
def few_descriptors(server, spare):
    pid = server.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    used = {int(path.name) for path in Path(f"/proc/{pid}/fd").iterdir()}
    first_free = min(set(range(len(used) + 1)) - used)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (first_free + spare, limits[1]))
    yield
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("spare", [0, 1])
def test_no_descriptors_left_is_a_503_for_the_whole_request(tmp_path, spare):
    """One spare descriptor opens the root, but not the folder in it."""
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/a.jpg").write_bytes(jpeg(0))
    body = {"paths": ["folder/a.jpg"]}
    with Server("--device", "cpu", "--root", tmp_path) as server:
        assert server.http.post("/v1/images", content=jpeg(1)).is_success  # connects
        with few_descriptors(server, spare):
            for path, more in (("images", {}), ("batch", {}), ("batch", {"on_error": "skip"})):
                refused = server.http.post(f"/v1/{path}", json=body | more)
                assert "ulimit -n" in problem(refused, 503, "out_of_resources")
            assert server.http.get("/healthz").status_code == 200
        assert server.http.post("/v1/batch", json=body).headers["x-batch-shape"] == "1,48,64,3"


@pytest.mark.parametrize("trouble", [OSError(errno.EMFILE, "Too many open files"), MemoryError()])
def test_trouble_while_an_answer_is_encoded_is_a_503(open_engine, monkeypatch, trouble):
    def fail(*args, **options):
        raise trouble

    data = jpeg(0)
    with TestClient(create_app(open_engine("cpu"))) as http:
        monkeypatch.setattr(Image.Image, "save", fail)
        problem(http.post("/v1/decode?format=png", content=data), 503, "out_of_resources")


def test_pillow_that_cannot_start_fails_the_whole_request():
    files = [("f", unfinished(seed, 600, 400)) for seed in range(16)]
    with Server("--device", "cpu", "--pillow-threads", 16) as server:
        assert server.http.post("/v1/images", content=jpeg(1)).is_success  # connects
        with few_descriptors(server, 0):
            for path in ("images", "batch"):
                refused = server.http.post(f"/v1/{path}", files=files, data={"on_error": "skip"})
                problem(refused, 503, "out_of_resources")
                server.http.delete("/v1/images")
        assert server.http.post("/v1/batch", files=files).headers["x-batch-shape"] == "16,400,600,3"
