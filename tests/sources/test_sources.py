"""All that may stand for an image, on an Engine and through a Client."""

import base64
import io
import os
import resource
import time
from contextlib import contextmanager
from urllib.parse import quote

import numpy as np
import pytest

import warmpix
from tests.support.images import assert_same, jpeg, picture, reference, save
from tests.support.server import Server

DATA = jpeg(0)


@pytest.fixture(scope="module")
def server():
    with Server("--device", "cpu", "--max-output-size", "1MiB") as running:
        yield running


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.jpg").write_bytes(DATA)
    return tmp_path / "a.jpg"


def test_each_kind_alone_and_in_a_list(store, path):
    written = io.BytesIO()
    written.write(DATA)
    with path.open("rb") as file:
        sources = [
            *(
                file,
                written,
                np.frombuffer(DATA, np.uint8),
                np.frombuffer(DATA, np.uint8).repeat(2)[::2],
            ),
            *({"bytes": DATA, "path": "elsewhere.jpg"}, {"bytes": None, "path": str(path)}),
            {"bytes": b"", "path": path},
            f"data:image/jpeg;base64,{base64.b64encode(DATA).decode()}",
            f"data:;base64,{base64.urlsafe_b64encode(DATA).decode().rstrip('=')}",
            f"DATA:image/jpeg;name=a.jpg;BASE64,{base64.encodebytes(DATA).decode()}",
            f"data:image/jpeg,{quote(DATA)}",
        ]
        for source in sources:
            assert [result.key for result in store.add(source)] == [warmpix.Key.of(DATA)]
            assert_same(store.get(source).numpy(), reference(DATA))
        store.clear()
        assert_same(store.batch(sources).numpy(), np.stack([reference(DATA)] * len(sources)))


def test_tensors_of_encoded_bytes(store):
    torch = pytest.importorskip("torch")
    tensor = torch.frombuffer(bytearray(DATA), dtype=torch.uint8).to(store.device)
    for copy in [*store.read(tensor), *store.read([tensor, tensor.cpu()])]:
        assert_same(copy.numpy(), reference(DATA))
    with pytest.raises(warmpix.InvalidArgumentError, match="source 0 is a Tensor"):
        store.add([tensor.float()])


def test_a_gap_is_one_bad_row(store):
    gaps = [None, float("nan"), np.float32("nan"), {"bytes": None, "path": None}]
    batch = store.batch([DATA, *gaps, "data:;base64,?", DATA], on_error="skip")
    assert batch.indices == [0, 6]
    assert [error.code for error in batch.errors.values()] == ["empty"] * 4 + ["not_an_image"]
    assert store.add(None)[0].error.code == "empty"
    with pytest.raises(warmpix.SourceError, match="source 1: there is no image") as raised:
        store.batch([DATA, None])
    assert isinstance(raised.value, warmpix.InvalidArgumentError)


def test_files_that_give_no_bytes(store, path):
    with path.open() as text, pytest.raises(warmpix.InvalidArgumentError, match='"rb"'):
        store.add(text)
    with path.open("rb") as closed:
        pass
    assert "closed file" in str(store.add([closed, DATA])[0].error)


def test_likely_mistakes_get_a_hint(store):
    with pytest.raises(warmpix.InvalidArgumentError, match="decode=False"):
        store.add([picture(0)])
    spaced = "data:;base64," + base64.b64encode(DATA).decode().replace("+", " ")
    url, text = store.add(["https://example.com/a.jpg", spaced])
    assert "URLs are not fetched" in str(url.error)
    assert "plus signs" in str(text.error)


def test_a_lone_key_is_one_key(store):
    key = warmpix.Key.of(DATA)
    assert store.missing(key) == store.missing(str(key)) == [key]
    store.add(DATA)
    assert store.missing(key) == []


@pytest.mark.parametrize("pause", [0, 0.05])
def test_a_file_replaced_with_its_size_and_mtime_is_read_again(store, path, pause):
    for seed in range(5):
        data = save(picture(seed), "BMP")
        path.write_bytes(data)
        os.utime(path, (1000, 1000))
        time.sleep(pause)
        assert_same(store.get(path).numpy(), reference(data))


def test_the_options_that_decide_pixels(store):
    cut, clear = DATA[:-300], save(picture(0).convert("RGBA").point(lambda _: 0), "PNG")
    got = store.batch([cut, clear], allow_truncated=True, background=(1, 2, 3)).numpy()
    assert_same(got[0], reference(cut + b"\xff\xd9"))
    assert (got[1] == (1, 2, 3)).all()
    assert (store.get(clear, background=(4, 5, 6)).numpy() == (4, 5, 6)).all()


def test_skip_does_not_hide_the_servers_output_limit(server):
    with warmpix.Client(server.url) as client, pytest.raises(warmpix.TooLargeError, match="output"):
        client.batch([DATA] * 200, on_error="skip")


@contextmanager
def no_descriptors_left():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_running_out_of_descriptors_is_not_the_images_fault(engine, path):
    for source in (path, save(picture(0), "BMP")):
        with pytest.raises(warmpix.ResourceError, match="ulimit -n"), no_descriptors_left():
            engine.batch([source], on_error="skip")
    assert engine.batch([path, save(picture(0), "BMP")]).shape == (2, 48, 64, 3)
    assert engine.stats()["leased_entries"] == 0


@pytest.mark.parametrize("padding", [0, 600_000])
def test_a_replaced_file_does_not_turn_the_former_one(open_engine, tmp_path, padding):
    xmp = b'<x:xmpmeta><rdf:Description tiff:Orientation="%d"/></x:xmpmeta>'
    first, old, new = (
        jpeg(seed, xmp=xmp % turn) + bytes(padding) for seed, turn in ((0, 1), (1, 1), (1, 6))
    )
    (path := tmp_path / "a.jpg").write_bytes(old)
    engine = open_engine("emulated")
    codec = engine._runtime.codec
    ask = codec.ask_orientation
    codec.ask_orientation = lambda data: (data == first and path.write_bytes(new), ask(data))[1]
    engine.add([first, path])
    assert path.read_bytes() == new
    for data in (old, new):
        assert_same(engine.read(data)[0].numpy(), reference(data))
