"""A real uvicorn process, over a socket, on each device; and a real cluster."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from blake3 import blake3
from PIL import Image

from tests.conftest import CLUSTERS, GPU, WORKERS
from tests.engine.test_bad_input import BAD
from tests.support.images import (
    any_jpeg,
    assert_same,
    assert_same_bytes,
    corpus,
    exif_with,
    jpeg,
    picture,
    reference,
    save,
)
from tests.support.masks import opened, png_in, unchanged, values_of
from tests.support.pipeline import expected_batch, transformed
from tests.support.server import ROOT, Server, pixels, problem, start_server
from warmpix import Client, Transform
from warmpix.device.select import why_no_gpu
from warmpix.settings import usable_cores

CACHE_BYTES = 4 << 20


@pytest.fixture(scope="module", params=["cpu", GPU, *WORKERS, *CLUSTERS])
def server(request):
    size = CACHE_BYTES // (2 if "cluster" in request.param else 1)
    flags = ["--cache-size", size, "--max-file-size", "3MiB", "--max-items", 64]
    with start_server(request.param, *flags) as running:
        running.decoder = "pillow" if request.param.startswith("cpu") else "cuda"
        yield running
        assert "Traceback" not in running.log


def test_miss_then_hit(server):
    data, before = jpeg(1), server.stats()
    miss, hit = (server.http.post("/v1/decode", content=data) for _ in range(2))
    assert (miss.headers["x-cache"], hit.headers["x-cache"]) == ("MISS", "HIT")
    assert_same_bytes(miss.content, hit.content)
    assert_same(pixels(hit), reference(data))
    for response in (miss, hit):
        assert response.headers["x-image-key"] == blake3(data).hexdigest()
        assert response.headers["x-image-shape"] == "48,64,3"
        assert response.headers["x-decoder"] == server.decoder
    after = server.stats()
    assert [after[name] - before[name] for name in ("hits", "misses", "decodes")] == [1, 1, 1]


@pytest.mark.parametrize("mode", ["L", "P", "LA", "RGBA"])
def test_an_unchanged_image_in_each_format(server, mode):
    data = png_in(mode, 0)
    expected, small = unchanged(data), values_of(opened(data).resize((30, 20), Image.BILINEAR))

    def ask(query):
        return server.http.post(f"/v1/decode?mode=unchanged&{query}", content=data)

    raw, shape = ask("format=raw"), f"48,64,{expected.shape[2]}"
    assert_same_bytes(raw.content, expected.tobytes())
    assert raw.headers["x-image-shape"] == shape
    assert_same(pixels(ask("format=npy")), expected)
    assert_same(unchanged(ask("format=png").content), expected)
    assert_same(pixels(ask("resize=20,30")), small)
    assert ask("format=json&resize=20,30").json()["shape"] == list(small.shape)
    path = f"/v1/images/{raw.headers['x-image-key']}"
    assert_same(pixels(server.http.get(f"{path}?resize=20,30")), small)
    assert server.http.head(path).headers["x-image-shape"] == shape
    assert server.http.head(f"{path}?crop=8").headers["x-image-shape"] == f"8,8,{shape[-1]}"
    if "A" in mode:
        assert "alpha" in problem(ask("format=jpeg"), 400, "invalid_argument")
        assert server.http.head(f"{path}?format=jpeg").status_code == 400
    else:
        assert opened(ask("format=jpeg").content).mode == "L"


def test_a_batch_of_masks_from_a_form(server):
    masks = [png_in("P", seed, 50 + seed, 40) for seed in range(8)]
    files = [("files", data) for data in masks]
    fields = {"mode": "Unchanged", "resize": "20,30"}
    answer = server.http.post("/v1/batch", files=files, data=fields)
    assert answer.headers["x-batch-shape"] == "8,20,30,1"
    for got, data in zip(pixels(answer), masks, strict=True):
        assert_same(got, values_of(opened(data).resize((30, 20))))
    for mode, channels in (("unchanged", 1), ("rgb", 3)):
        added = server.http.post(f"/v1/images?mode={mode}", files=files).json()["images"]
        assert {image["shape"][2] for image in added} == {channels}
    mixed = [*files, *(("files", jpeg(seed)) for seed in range(8))]
    refused = server.http.post("/v1/batch", files=mixed, data=fields)
    assert "channel" in problem(refused, 400, "invalid_argument")
    refused = server.http.post("/v1/images?mode=p", files=files)
    assert "'RGB' or 'unchanged'" in problem(refused, 400, "invalid_argument")
    refused = server.http.post("/v1/images", json={"keys": [], "mode": "unchanged"})
    assert "belongs in the URL" in problem(refused, 400, "invalid_argument")


def test_eviction(server):
    files = [jpeg(100 + seed, 400, 300) for seed in range(40)]
    keys = [server.http.post("/v1/decode", content=f).headers["x-image-key"] for f in files]
    stats = server.stats()
    assert stats["evictions"] > 0
    assert CACHE_BYTES / 2 < stats["used_bytes"] <= stats["capacity_bytes"]
    problem(server.http.get(f"/v1/images/{keys[0]}"), 404, "not_cached")
    assert_same(pixels(server.http.get(f"/v1/images/{keys[-1]}")), reference(files[-1]))
    again = server.http.post("/v1/decode", content=files[0])
    assert again.headers["x-cache"] == "MISS"
    assert_same(pixels(again), reference(files[0]))


def test_many_clients_at_once(server):
    files = [any_jpeg(200 + seed, 90, 60, every=5) for seed in range(20)]
    before = server.stats()

    def post(number):
        response = server.http.post("/v1/decode", content=files[number // 16])
        assert_same(pixels(response), reference(files[number // 16]))
        return response.headers["x-cache"]

    with ThreadPoolExecutor(32) as clients:
        outcomes = list(clients.map(post, range(16 * len(files))))
    after = server.stats()
    assert outcomes.count("MISS") == after["decodes"] - before["decodes"] == len(files)
    assert after["leased_entries"] == 0


def test_an_image_larger_than_the_cache(server):
    data = jpeg(2, 1400, 1100)
    for _ in range(2):
        response = server.http.post("/v1/decode", content=data)
        assert response.headers["x-cache"] == "MISS"
        assert_same(pixels(response), reference(data))


def test_formats(server):
    data = jpeg(3, exif=exif_with(6))
    expected = reference(data)

    def post(**params):
        return server.http.post("/v1/decode", content=data, params=params)

    assert post(format="json").json() == {
        "key": blake3(data).hexdigest(),
        "shape": [64, 48, 3],
        "cached": False,
        "stored": True,
        "decoder": server.decoder,
    }
    assert_same_bytes(post(format="raw").content, expected.tobytes())
    assert_same(reference(post(format="png").content), expected)
    assert Image.open(io.BytesIO(post(format="jpeg").content)).size == (48, 64)
    assert_same(pixels(post(exif="false")), reference(data, exif=False))
    assert "format" in problem(post(format="bmp"), 400, "invalid_argument")


def test_jpeg_files_are_pillows(server):
    files = [jpeg(seed, 30 + seed, 20) for seed in range(40, 49)]
    expected = [save(Image.fromarray(reference(data)), quality=60) for data in files]
    answer = server.http.post("/v1/decode?format=jpeg&quality=60", content=files[0])
    assert (answer.content, answer.headers["x-image-shape"]) == (expected[0], "20,70,3")
    with Client(server.url) as client:
        made = client.encode([*files[:4], b"junk", *files[4:]], quality=60, on_error="skip")
    assert (made, list(made.errors)) == (expected, [4])


def test_ways_to_upload(server):
    data = jpeg(4)
    ways = [
        {"content": data, "headers": {"content-type": kind}}
        for kind in ("application/x-www-form-urlencoded", "application/json", "multipart/form-data")
    ]
    ways += [
        {"content": data, "headers": {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c"}},
        {"content": iter([data[:100], data[100:]])},
        {"files": {"any": ("a.jpg", data)}, "data": {"note": "not an image"}},
        {"files": {"any": (None, data)}},
    ]
    for way in ways:
        assert_same(pixels(server.http.post("/v1/decode", **way)), reference(data))


def test_images_are_answered_in_order(server):
    files = {"a.jpg": jpeg(5), "<b>é.jpg": b"junk", "c.jpg": save(picture(5, 9, 7), "BMP")}
    files |= {"empty.jpg": b"", "huge.jpg": bytes((3 << 20) + 1), "again.jpg": jpeg(5)}
    response = server.http.post("/v1/images", files=[("files", item) for item in files.items()])
    images = response.json()["images"]
    assert [image["name"] for image in images] == list(files)
    assert [image.get("decoder") or image["error"]["code"] for image in images] == [
        *(server.decoder, "not_an_image", "pillow", "empty", "too_large", server.decoder)
    ]
    assert (images[0]["cached"], images[5]["cached"], images[2]["shape"]) == (
        False,
        True,
        [7, 9, 3],
    )


def test_probe_read_and_drop(server):
    http, data = server.http, jpeg(6)
    key = http.post("/v1/images", content=data).json()["images"][0]["key"]
    url, other = f"/v1/images/{key}", "0" * 64
    assert http.post("/v1/images/missing", json={"keys": [key, other]}).json() == {
        "missing": [other]
    }
    head, got = http.head(url), http.get(url)
    assert (head.status_code, head.headers["x-image-shape"]) == (200, "48,64,3")
    assert_same(pixels(got), reference(data))
    assert (
        got.headers["etag"] == head.headers["etag"] != http.get(f"{url}?format=raw").headers["etag"]
    )
    assert http.get(url, headers={"if-none-match": got.headers["etag"]}).status_code == 304
    assert http.delete(url).status_code == 204
    assert [http.request(m, url).status_code for m in ("GET", "HEAD", "DELETE")] == [404] * 3


def test_bad_images(server):
    for data, code, words in BAD:
        response = server.http.post("/v1/decode", content=data)
        assert 400 <= response.status_code < 500
        assert words in problem(response, response.status_code, code)
    assert server.http.get("/healthz").json()["status"] == "ok"


def test_bad_requests(server):
    http, multipart = server.http, {"content-type": "multipart/form-data; boundary=b"}
    two = [("f", ("a", jpeg(0))), ("f", ("b", jpeg(1)))]
    assert "got 2" in problem(http.post("/v1/decode", files=two), 400, "invalid_argument")
    assert "max_items" in problem(http.post("/v1/images", files=two * 33), 413, "too_large")
    for content in (bytes(4 << 20), iter([bytes(1 << 20)] * 4)):
        assert "max_file_size" in problem(
            http.post("/v1/decode", content=content), 413, "too_large"
        )
    for body in (b"junk", b"--b\r\n\r\ncut short"):
        problem(http.post("/v1/images", content=body, headers=multipart), 400, "invalid_argument")
    problem(http.post("/v1/images/missing", json={"keys": ["short"]}), 400, "invalid_argument")
    problem(http.get("/v1/images/%0d%0aX:1"), 404, "not_cached")
    problem(http.get("/nowhere"), 404, "not_found")
    problem(http.get("/v1/decode"), 405, "method_not_allowed")
    assert http.patch("/v1/images/abc").headers["allow"] == "DELETE, GET, HEAD"
    problem(http.post("/v1/images/missing", content=b" " * 100_000), 413, "too_large")


def test_resize_and_crop(server):
    data = jpeg(7, 90, 70)
    for query, spec in (
        ("resize=32&crop=24", Transform(resize=32, crop=24)),
        ("resize=20,50&filter=bicubic", Transform(resize=(20, 50), filter="bicubic")),
        ("crop=80x10", Transform(crop=(80, 10))),
    ):
        posted = server.http.post(f"/v1/decode?{query}", content=data)
        got = server.http.get(f"/v1/images/{posted.headers['x-image-key']}?{query}")
        for response in (posted, got):
            assert_same(pixels(response), transformed(data, spec))
        assert got.headers["x-image-shape"] == ",".join(map(str, pixels(got).shape))
    reduced = server.http.post("/v1/decode?store_size=35", content=data)
    assert_same(pixels(reduced), transformed(data, Transform(resize=35)))
    for query in ("resize=0", "crop=big", "resise=3", "store_size=-1"):
        problem(server.http.post(f"/v1/decode?{query}", content=data), 400, "invalid_argument")


def test_batch(server):
    http, files = server.http, [jpeg(8), jpeg(9, 50, 90)]
    keys = [http.post("/v1/decode", content=data).headers["x-image-key"] for data in files]
    transform = {"resize": 32, "crop": [20, 24], "dtype": "float16", "layout": "NCHW", "std": 0.5}
    extras = {"boxes": [None, [5, 5, 40, 30]], "flips": [True, False]}
    got = pixels(http.post("/v1/batch", json={"keys": keys, "transform": transform, **extras}))
    assert_same(got, expected_batch(files, Transform(**transform), **extras))

    body = {"keys": [keys[0], "0" * 64, keys[1]], "transform": {"crop": 8}}
    refused = http.post("/v1/batch", json=body)
    assert (problem(refused, 404, "not_cached")[:8], refused.json()["index"]) == ("source 1", 1)
    skipped = http.post("/v1/batch", json=body | {"on_error": "skip"})
    assert skipped.headers["x-skipped"] == "1"
    assert_same(pixels(skipped), expected_batch(files, Transform(crop=8)))
    for bad in ({"transform": {"size": 8}}, {"transform": {}}, {"flips": []}, {"keys": [None]}):
        problem(http.post("/v1/batch", json={"keys": keys} | bad), 400, "invalid_argument")
    problem(http.post("/v1/batch", json={"paths": ["a.jpg"]}), 403, "forbidden_path")


def test_real_photos(server):
    for row in corpus("photos")[:24] + corpus("large")[:1]:
        response = server.http.post("/v1/decode", content=row["data"])
        assert response.headers["x-decoder"] == server.decoder
        assert_same(pixels(response), reference(row["data"]))


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_the_whole_corpus(device):
    rows = [row for folder in ("conformance", "photos", "large", "web") for row in corpus(folder)]
    readable = [row for row in rows if row.get("pillow_result", "ok") == "ok"]
    with Server("--device", device, "--cache-size", "256MiB") as server:
        for row in readable:
            response = server.http.post("/v1/decode", content=row["data"])
            assert_same(pixels(response), reference(row["data"]), row["file"])
        on_gpu = server.stats()["decodes_by_decoder"].get("cuda", 0)
    assert (on_gpu > len(readable) / 2) == (device != "cpu")


def test_auto_says_what_it_chose_and_stops_cleanly():
    with Server(env={"WARMPIX_CACHE_SIZE": "1MiB"}) as server:
        assert server.stats()["capacity_bytes"] == 1 << 20
        assert ("host memory, because" if why_no_gpu() else "decoder cuda on cuda:0") in server.log
        assert len(server.workers()) == (0 if why_no_gpu() or usable_cores() < 8 else 4)
        assert server.stop() == 0


def test_an_absent_gpu_is_refused_with_cause_and_remedy():
    command = [sys.executable, "-m", "warmpix", "serve", "--port", "0", "--device", "cuda:99"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ended.returncode == 1
    assert ended.stderr.startswith("warmpix: cannot use cuda:99: ")
    assert "Device 'cpu' needs no GPU" in ended.stderr
