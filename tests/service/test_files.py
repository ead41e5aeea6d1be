"""GET /v1/files, and presets on every route."""

import base64
import io
import json
import os
import time

import numpy as np
import pytest
from blake3 import blake3
from fastapi.testclient import TestClient
from PIL import Image

from tests.conftest import CLUSTERS, GPU, WORKERS
from tests.support.images import assert_same, jpeg, reference
from tests.support.pipeline import expected_batch
from tests.support.server import pixels, problem, start_server
from warmpix import Transform
from warmpix.cli import main
from warmpix.cluster.config import ClusterConfig
from warmpix.errors import InvalidArgumentError
from warmpix.service.app import create_app
from warmpix.service.bodies import path_sandbox
from warmpix.settings import ServiceSettings

MODEL = {"resize": 32, "crop": 24, "filter": "bicubic", "dtype": "float32", "layout": "NCHW"}
PRESETS = {
    "org/Model-1.5": MODEL,
    "small": {"fit": 16},
    "drawn": {"augment": [{"step": "flip"}]},
}
SETTLING = 0.05  # seconds after which a file's times show any change


@pytest.fixture(scope="module", params=["cpu", GPU, "emulated workers", *WORKERS[1:], *CLUSTERS])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (root := folder / "root").mkdir()
    (presets := folder / "presets.json").write_text(json.dumps(PRESETS))
    flags = "--root", root, "--presets", presets, "--cache-control", "max-age=5"
    with start_server(request.param, "--cache-size", "8MiB", *flags) as running:
        presets.unlink()  # it is read once
        running.root = root
        yield running
        assert "Traceback" not in running.log


def put(server, name, data):
    path = server.root / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(data)
    time.sleep(SETTLING)
    return path


def get(server, name, **headers):
    headers = {key.replace("_", "-"): value for key, value in headers.items()}
    return server.http.get(f"/v1/files/{name}", headers=headers)


def test_a_file_is_a_miss_and_then_hits_until_it_is_dropped(server):
    put(server, "in here/été 100%?.jpg", data := jpeg(1))
    name, before = "in%20here/%C3%A9t%C3%A9%20100%25%3F.jpg", server.stats()
    answers = [get(server, name) for _ in range(4)]
    assert [answer.headers["x-cache"] for answer in answers] == ["MISS", "HIT", "HIT", "HIT"]
    assert [server.stats()[count] - before[count] for count in ("misses", "hits")] == [1, 3]
    assert server.http.delete(f"/v1/images/{blake3(data).hexdigest()}").status_code == 204
    answers.append(get(server, name))
    assert answers[-1].headers["x-cache"] == "MISS"
    for answer in answers:
        assert_same(pixels(answer), reference(data))
        assert answer.headers["cache-control"] == "max-age=5"
        assert answer.headers["etag"] == answers[0].headers["etag"]


def test_a_name_that_is_not_utf8_leads_to_its_own_file(server):
    names = {"caf%E9.jpg": "caf\udce9.jpg", "caf%EF%BF%BD.jpg": "caf\ufffd.jpg"}
    for seed, (quoted, name) in enumerate(names.items(), 30):
        put(server, name, data := jpeg(seed))
        for _ in range(3):
            assert_same(pixels(get(server, quoted)), reference(data))
    problem(get(server, "caf%E8.jpg"), 404, "unreadable_path")


def test_a_proxy_is_left_no_lifetime_to_guess(server):
    put(server, "kept.jpg", jpeg(32))
    by_key = f"/v1/images/{get(server, 'kept.jpg').headers['x-image-key']}"
    for path in ("/v1/files/absent.jpg", by_key, "/v1/images", "/v1/stats", "/healthz", "/none"):
        for method in ("GET", "HEAD"):
            assert server.http.request(method, path).headers["cache-control"] == "no-cache"


@pytest.mark.parametrize(
    ("key", "cache_control", "vary"),
    [
        ("secret", "max-age=5", "Authorization"),
        ("secret", "Public, max-age=5", None),
        (None, "max-age=5", None),
    ],
)
def test_a_proxys_copy_needs_the_key_unless_it_is_public(
    open_engine, tmp_path, key, cache_control, vary
):
    (tmp_path / "a.jpg").write_bytes(jpeg(33))
    settings = ServiceSettings.load(root=tmp_path, read_key=key, cache_control=cache_control)
    with TestClient(create_app(open_engine("cpu"), settings)) as http:
        for status, tag in {200: '"other"', 304: "*"}.items():
            headers = {"authorization": f"Bearer {key}", "if-none-match": tag}
            answer = http.get("/v1/files/a.jpg", headers=headers)
            assert (answer.status_code, answer.headers.get("vary")) == (status, vary)


def test_it_takes_the_parameters_of_decode_and_each_has_its_etag(server):
    put(server, "views.jpg", data := jpeg(2))
    queries = [
        *("", "format=raw", "format=png", "format=jpeg", "format=jpeg&quality=40", "fit=20"),
        *("fit=20&filter=box", "resize=20", "resize=20&crop=8", "store_size=16", "preset=small"),
        *('transform={"dtype":"float16"}', 'transform={"channels":"BGR"}', "preset=org/model-1.5"),
    ]
    tags = set()
    for query in queries * 2:
        answer, head = get(server, f"views.jpg?{query}"), server.http.head
        assert answer.status_code == 200
        assert answer.content == server.http.post(f"/v1/decode?{query}", content=data).content
        for name in ("etag", "content-length", "x-image-shape"):
            assert head(f"/v1/files/views.jpg?{query}").headers[name] == answer.headers[name]
        tags.add(answer.headers["etag"])
    assert len(tags) == len(queries)


def test_the_etag_follows_the_content(server):
    first, second = (data.ljust(9000, b"\0") for data in (jpeg(3), jpeg(4)))
    path = put(server, "changing.jpg", first)
    (etag,) = {get(server, "changing.jpg").headers["etag"] for _ in range(3)}
    put(server, "copy.jpg", first)
    for name in ("changing.jpg", "copy.jpg"):
        same = get(server, name, if_none_match=f'"other", W/{etag}')
        assert (same.status_code, same.content, same.headers["etag"]) == (304, b"", etag)
        assert same.headers["cache-control"] == "max-age=5"
        assert get(server, name, if_match=etag).status_code == 200
    before = path.stat()
    path.write_bytes(second)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    problem(get(server, "changing.jpg", if_match=etag), 412, "precondition_failed")
    assert_same(pixels(get(server, "changing.jpg", if_none_match=etag)), reference(second))
    path.unlink()
    problem(get(server, "changing.jpg", if_none_match=etag), 404, "unreadable_path")


def test_a_file_that_is_replaced_after_its_check_is_checked_again(
    open_engine, tmp_path, monkeypatch
):
    (tmp_path / "live.jpg").write_bytes(jpeg(20))
    later, vet = [jpeg(22), jpeg(21)], path_sandbox.PathSandbox.vet

    def vet_and_replace(sandbox, name):
        found = vet(sandbox, name)
        if later:
            (tmp_path / "draft").write_bytes(later.pop())
            (tmp_path / "draft").replace(tmp_path / name)
        return found

    monkeypatch.setattr(path_sandbox.PathSandbox, "vet", vet_and_replace)
    with TestClient(create_app(open_engine("cpu"), ServiceSettings.load(root=tmp_path))) as http:
        assert_same(pixels(answer := http.get("/v1/files/live.jpg")), reference(jpeg(22)))
        assert blake3(jpeg(22)).hexdigest() in answer.headers["etag"]
        assert answer.headers["cache-control"] == "no-cache"
        later += [jpeg(seed) for seed in range(9)]
        assert "it changed" in problem(http.get("/v1/files/live.jpg"), 404, "unreadable_path")


def test_without_a_root_no_file_is_served(open_engine):
    with TestClient(create_app(open_engine("cpu"))) as http:
        assert "--root" in problem(http.get("/v1/files/README.md"), 403, "forbidden_path")
        assert http.get("/v1/presets").json() == {"presets": {}}


def test_what_is_drawn_anew_is_not_to_be_cached(server):
    put(server, "drawn.jpg", jpeg(5))
    answer = get(server, "drawn.jpg?preset=drawn")
    by_key = server.http.get(f"/v1/images/{answer.headers['x-image-key']}?preset=drawn")
    for headers in (answer.headers, by_key.headers):
        assert (headers.get("etag"), headers["cache-control"]) == (None, "no-store")


def test_no_name_or_link_leads_out_of_the_root(server):
    inner, outside = put(server, "album/a.jpg", data := jpeg(6)), server.root.parent / "outside"
    (server.root / "inside.jpg").symlink_to(inner)
    for name in ["album/a.jpg", "inside.jpg"] * 3:
        assert_same(pixels(get(server, name)), reference(data))
    inner.parent.rename(outside)  # the file itself is as it was, and cached
    inner.parent.symlink_to(outside)
    for name in ("album/a.jpg", "album/absent", "inside.jpg", "%2E%2E/outside/a.jpg", outside):
        problem(get(server, name), 403, "forbidden_path")


def test_what_is_no_image_is_named(server):
    put(server, "notes/text.jpg", b"private words")
    os.mkfifo(server.root / "pipe")
    assert "private" not in problem(get(server, "notes/text.jpg"), 415, "not_an_image")
    for name in ("", "notes", "notes/", "pipe", "absent.jpg", "a%00b", "x" * 5000):
        assert str(server.root) not in problem(get(server, name), 404, "unreadable_path")
    problem(get(server, "notes/text.jpg?size=3"), 400, "invalid_argument")
    assert server.http.delete("/v1/files/notes/text.jpg").headers["allow"] == "GET, HEAD"


def test_a_preset_is_its_transform_on_every_route(server):
    http, data, name = server.http, jpeg(7), "org/Model-1.5"
    assert http.get("/v1/presets").json()["presets"][name] == Transform(**MODEL).to_dict()
    put(server, "model.jpg", data)
    expected, given = expected_batch([data], Transform(**MODEL)), {"preset": name}
    key = blake3(data).hexdigest()
    for answer in (
        http.post("/v1/decode", params=given, content=data),
        http.post("/v1/decode", data=given, files={"file": data}),
        http.get("/v1/files/model.jpg", params=given),
        http.get(f"/v1/images/{key}", params=given),
    ):
        assert_same(pixels(answer), expected[0])
    assert http.head(f"/v1/images/{key}", params=given).headers["x-image-shape"] == "3,24,24"
    for answer in (
        http.post("/v1/batch", params=given, json={"keys": [key]}),
        http.post("/v1/batch", json={"keys": [key], **given}),
        http.post("/v1/batch", data=given, files={"file": data}),
    ):
        assert_same(pixels(answer), expected)


@pytest.mark.parametrize("asked", ["fit=16", "preset=small"])
def test_a_thumbnail_is_the_same_on_every_route(server, asked):
    put(server, "thumbnail.jpg", data := jpeg(9))
    http, image, saved = server.http, Image.fromarray(reference(data)), io.BytesIO()
    (small := image.resize((16, 12), Image.BILINEAR)).save(saved, "JPEG", quality=40)
    query, key = f"?{asked}&quality=40", blake3(data).hexdigest()
    (encoded,) = http.post(f"/v1/encode{query}", content=data).json()["images"]
    assert {
        base64.b64decode(encoded["data"]),
        http.post(f"/v1/decode{query}&format=jpeg", content=data).content,
        http.get(f"/v1/files/thumbnail.jpg{query}&format=jpeg").content,
        http.get(f"/v1/images/{key}{query}&format=jpeg").content,
    } == {saved.getvalue()}
    assert_same(pixels(http.post(f"/v1/batch?{asked}", content=data))[0], np.asarray(small))


def test_what_is_given_beside_a_preset_replaces_its_members(server):
    data, http = jpeg(8), server.http
    spec = Transform(**MODEL | {"filter": "bilinear", "dtype": "float16"})
    expected, url = expected_batch([data], spec), "?preset=org/model-1.5"
    form = {"data": {"transform": '{"dtype": "float16"}'}, "files": {"file": data}}
    assert (pixels(http.post(f"/v1/decode{url}", **form)) != expected[0]).any()
    form["data"]["filter"] = "bilinear"
    assert_same(pixels(http.post(f"/v1/decode{url}", **form)), expected[0])
    assert_same(pixels(http.post(f"/v1/batch{url}", **form)), expected)


def test_a_preset_that_cannot_be_used_is_explained(server):
    for path, body, words in [
        ("decode?preset=large", {}, "no preset 'large'; it has org/Model-1.5, small, drawn"),
        ("decode?preset=org/model-1.5&format=png", {}, "needs npy or raw"),
        ("batch?preset=small", {"preset": "drawn"}, "one value in the JSON"),
        ("batch?fit=8", {"transform": {"fit": 9}}, "one value in transform"),
        ("batch", {"preset": 3}, "preset"),
        ("images?preset=small", {}, "a route that gives pixels"),
    ]:
        answer = server.http.post(f"/v1/{path}", json=body)
        assert words in problem(answer, 400, "invalid_argument")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (None, "No such file"),
        ('{"a": {},\n}', "not valid JSON"),
        ("[]", "an object of transforms"),
        ('{"resize": 256}', "'resize': expected a transform"),
        ('{"a": {"fit": 1}, "a": {}}', "'a' twice"),
        ('{"a": {}, "A": {}}', "only in case"),
        ('{"a b": {}}', "letters, digits"),
        ('{"a": {"size": 3}}', "'a': transform.size"),
    ],
)
def test_a_bad_presets_file_stops_the_start(tmp_path, capsys, text, words):
    path = tmp_path / "presets.json"
    if text:
        path.write_text(text)
    assert main(["serve", "--port", "0", "--presets", str(path)]) == 1
    assert words in capsys.readouterr().err
    with pytest.raises(InvalidArgumentError, match=words):
        ClusterConfig.load(presets=path)


def test_a_root_with_a_file_server_in_it_is_not_local(tmp_path, monkeypatch):
    mounts = tmp_path / "mounts"
    mounts.write_text(f"a / ext4 rw 0 0\nb {tmp_path}/x/my\\040share nfs4 rw 0 0\n")
    monkeypatch.setattr(path_sandbox, "_MOUNTS", mounts)
    for name, expected in {"y": True, "x": False, "x/my share/z": False, "x/my": True}.items():
        assert path_sandbox.PathSandbox(tmp_path / name).is_local == expected
