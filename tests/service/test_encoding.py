"""JPEG files from each kind of server, and from its clients, are Pillow's."""

import asyncio
import base64
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

import warmpix
from tests.conftest import GPU, WORKERS
from tests.support.images import jpeg, picture, reference_image, save
from tests.support.server import problem, start_server
from warmpix import Key, Transform

FILES = [jpeg(seed, 40 + 9 * seed, 90 - 7 * seed) for seed in range(8)]
SERVERS = [
    "cpu",
    "emulated",
    "emulated workers",
    GPU,
    *WORKERS[1:],
]  # test_service.py has the cluster


@pytest.fixture(scope="module", params=SERVERS)
def server(request):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--cache-size", "32MiB", "--max-output-size", "8MiB", "--share", f"{folder}/s"]
        with start_server(request.param, *flags) as running:
            yield running
            assert "Traceback" not in running.log


def thumbnail(file, side):
    image = reference_image(file)
    image.thumbnail((side, side), Image.Resampling.BILINEAR, reducing_gap=None)
    return image


def test_concurrent_requests_each_get_their_own_format(server):
    file, large = FILES[0], jpeg(9, 1300, 1100)  # whose pixels are more than a staging buffer
    whole, small = reference_image(file), thumbnail(file, 30)
    cases = [
        (file, "", whole, {"quality": 95}),
        (file, "quality=0", whole, {"quality": 0}),
        (file, "fit=30&quality=60&subsampling=4:2:2", small, {"quality": 60, "subsampling": 1}),
        (file, 'transform={"fit":30,"channels":"L"}', small.convert("L"), {"quality": 95}),
        (large, "quality=50", reference_image(large), {"quality": 50}),
    ]

    def ask(case):
        return server.http.post(f"/v1/decode?format=jpeg&{case[1]}", content=case[0])

    with ThreadPoolExecutor(len(cases)) as threads:
        answers = list(threads.map(ask, cases))
    for answer, (_, query, image, options) in zip(answers, cases, strict=True):
        is_equal = answer.content == save(image, **options)
        assert is_equal, query
        assert answer.headers["content-type"] == "image/jpeg"
        shape = f"{image.height},{image.width},{len(image.mode)}"
        assert answer.headers["x-image-shape"] == shape


def test_each_file_of_an_image_has_its_own_etag(server):
    server.http.post("/v1/images", content=FILES[1])
    path = f"/v1/images/{Key.of(FILES[1])}?format=jpeg"
    queries = "", "quality=94", "subsampling=4:4:4", "fit=20", "fit=20,9", "resize=20"
    answers = [server.http.get(f"{path}&{query}") for query in queries]
    assert len({answer.headers["etag"] for answer in answers}) == len(queries)
    assert answers[1].content == save(reference_image(FILES[1]), quality=94)
    current = {"if-none-match": answers[0].headers["etag"]}
    assert server.http.get(f"{path}&quality=95", headers=current).status_code == 304


def test_what_no_jpeg_can_be_is_refused(server):
    alpha = save(picture(0).convert("RGBA"), "PNG")
    for query, file, reason in [
        ("format=jpeg&quality=101", FILES[0], "quality"),
        ("format=png&quality=80", FILES[0], "quality needs format=jpeg"),
        ("format=jpeg&mode=unchanged", alpha, "alpha"),
        ("format=jpeg&resize=1,65501", FILES[0], "65,500"),
        ("fit=9&resize=9", FILES[0], "fit decides"),
    ]:
        answer = server.http.post(f"/v1/decode?{query}", content=file)
        assert reason in problem(answer, 400, "invalid_argument")


def test_many_files_as_json(server):
    files = [("files", (f"{n}.jpg", file)) for n, file in enumerate([FILES[0], b"junk", FILES[1]])]

    def ask(**fields):
        return server.http.post("/v1/encode?quality=40", files=files, data=fields)

    first, bad, last = ask(fit="32", on_error="skip").json()["images"]
    made = [base64.b64decode(item["data"]) for item in (first, last)]
    assert made == [save(thumbnail(file, 32), quality=40) for file in FILES[:2]]
    assert (bad["name"], bad["error"]["code"], "data" in bad) == ("1.jpg", "not_an_image", False)
    assert "source 1" in problem(ask(), 415, "not_an_image")
    assert "uint8" in problem(ask(transform='{"dtype": "float32"}'), 400, "invalid_argument")


def test_the_files_of_a_request_are_held_to_max_output_size(server):
    noise = save(picture(0, 600, 600, noise=255), "PNG", compress_level=0)
    with warmpix.Client(server.url) as client, pytest.raises(warmpix.TooLargeError, match="output"):
        client.encode([client.add(noise)[0].key] * 8, None, 100, subsampling="4:4:4")


@pytest.mark.parametrize("share", [False, True])
def test_clients_give_what_an_engine_gives(server, share, tmp_path, open_engine):
    (tmp_path / "a.jpg").write_bytes(FILES[2])
    alpha = save(picture(0).convert("RGBA"), "PNG")
    sources = [*FILES, tmp_path / "a.jpg", tmp_path / "missing", b"junk", alpha]
    given = sources, Transform(fit=50), 88
    more = {"flips": [n % 2 for n in range(12)], "subsampling": 0, "mode": "unchanged"}
    expected = open_engine("cpu").encode(*given, on_error="skip", **more)

    async def ask_asynchronously():
        async with warmpix.AsyncClient(server.url, share=share) as client:
            return await client.encode(*given, on_error="skip", **more)

    with warmpix.Client(server.url, share=share) as client:
        for got in (
            client.encode(*given, on_error="skip", **more),
            asyncio.run(ask_asynchronously()),
        ):
            assert (got, got.indices) == (expected, list(range(9)))
            assert [*map(type, got.errors.values())] == [*map(type, expected.errors.values())]
        with pytest.raises(warmpix.UnreadablePathError, match="source 9"):
            client.encode(*given, **more)
        assert client.encode([]) == client.encode([b"junk"], on_error="skip") == []
