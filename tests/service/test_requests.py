"""What clients really send: forms, JSON in any encoding, base64, and conditional requests."""

import base64
import http.client
import io
import json

import numpy as np
import pytest
from openapi_spec_validator import validate
from PIL import Image

from tests.conftest import CLUSTERS, GPU
from tests.support.images import assert_same, assert_same_bytes, jpeg, picture, reference, save
from tests.support.pipeline import expected_batch, transformed
from tests.support.server import pixels, post_head, problem, start_server
from warmpix import Key, Patches, Transform

FILES = [jpeg(seed, 64 + seed, 48) for seed in range(3)]
KEYS = [Key.of(data) for data in FILES]
PNG = save(picture(0, 9, 7), "PNG")
PGM = b"P2\n2 1\n255\n0 200\n"
JSON = {"content-type": "application/json"}
CROP = Transform(crop=8)
SECRET = "hunter2-and-more-of-a-password"


@pytest.fixture(scope="module", params=["cpu", GPU, "emulated workers", *CLUSTERS])
def server(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    (root / "notes.txt").write_text(SECRET)
    (root / "é.jpg").write_bytes(FILES[0])
    flags = ["--cache-size", "16MiB", "--root", root, "--max-items", 16]
    flags += ["--max-file-size", "1MiB", "--max-json-size", "4MiB", "--max-pixels", 500_000]
    with start_server(request.param, *flags, "--max-output-size", "2MiB") as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def post(server):
    """With FILES in the cache."""
    server.http.post("/v1/images", files=[("f", ("a", data)) for data in FILES]).raise_for_status()
    return server.http.post


def rows(response):
    """Each image's key, or its error's code."""
    assert response.status_code == 200, response.text
    return [image.get("key") or image["error"]["code"] for image in response.json()["images"]]


def text_of(data):
    return base64.b64encode(data).decode()


def fields(**values):
    return [(name, (None, value)) for name, value in values.items()]


def test_a_file_needs_no_filename(post):
    parts = [("a", ("a.jpg", FILES[0])), ("b", (None, FILES[1])), ("b", (None, b"junk"))]
    parts += [("c", (None, b"", "image/jpeg")), ("d", (None, bytes(2 << 20))), ("e", (None, PNG))]
    answer = post("/v1/images", files=parts)
    assert rows(answer) == [*KEYS[:2], "not_an_image", "empty", "too_large", Key.of(PNG)]
    assert "x-ignored-fields" not in answer.headers
    numbered = fields(image0=FILES[0], image1=b"<html>Not found", image2=b"", image10=FILES[1])
    assert rows(post("/v1/images", files=numbered)) == [KEYS[0], "not_an_image", "empty", KEYS[1]]
    assert rows(post("/v1/images", files=fields(a=b"junk"))) == ["not_an_image"]
    two = fields(a=FILES[0], b=FILES[1])
    assert "got 2" in problem(post("/v1/decode", files=two), 400, "invalid_argument")


@pytest.mark.parametrize(
    ("dog", "row"), [(b"", "empty"), (b"<html>404</html>", "not_an_image"), (PGM, Key.of(PGM))]
)
def test_without_filenames_every_unknown_part_is_a_row(post, dog, row):
    form = fields(cat=FILES[0], dog=dog, exif="true", fox=FILES[1])
    assert rows(post("/v1/images", files=form)) == [KEYS[0], row, KEYS[1]]


@pytest.mark.parametrize(
    "notes",
    [
        [("2", "a caption")],
        [("0", "a caption")],
        [("log", "\x1b[1mbold\x1b[0m \x1f")],
        [("paths", "a/b.jpg"), ("paths", "a/c.jpg")],
        [("paths", '["a/b.jpg"]'), ("keys", "cat"), ("images", '["b.jpg"]')],
        [("images", "2")],
    ],
)
def test_notes_beside_files_are_no_images(post, notes):
    files = [(str(number), ("a.jpg", FILES[number])) for number in range(2)]
    form = [(name, (None, text)) for name, text in notes]
    many, one = post("/v1/images", files=files + form), post("/v1/decode", files=files[:1] + form)
    assert rows(many) == KEYS[:2]
    assert_same(pixels(one), reference(FILES[0]))
    for answer in (many, one):
        assert answer.headers["x-ignored-fields"].split(",") == list(dict(notes))


def test_decode_takes_the_part_with_a_filename(post):
    answer = post("/v1/decode", files=[*fields(thumbnail=FILES[1]), ("f", ("a.jpg", FILES[0]))])
    assert_same(pixels(answer), reference(FILES[0]))
    assert answer.headers["x-ignored-fields"] == "thumbnail"


def test_an_unfilled_file_input_is_no_image(post):
    def send(path, *files):
        head = b'--b\r\nContent-Disposition: form-data; name="f"; filename="%s"\r\n'
        head += b"Content-Type: application/octet-stream\r\n\r\n"
        body = b"".join(head % name + data + b"\r\n" for name, data in files) + b"--b--\r\n"
        return post(path, content=body, headers={"content-type": "multipart/form-data; boundary=b"})

    unfilled, real = (b"", b""), (b"a.jpg", FILES[0])
    assert rows(send("/v1/images", unfilled, real, (b"b.jpg", b""))) == [KEYS[0], "empty"]
    assert_same(pixels(send("/v1/decode", real, unfilled)), reference(FILES[0]))
    assert rows(send("/v1/images", unfilled, (b"", FILES[0]))) == ["empty", KEYS[0]]
    problem(send("/v1/decode", unfilled), 400, "empty")


def test_base64_in_a_form(post):
    large = FILES[2] + bytes(1_000_000)
    texts = [f"data:image/jpeg;base64,{text_of(FILES[0])}", "not base64!", text_of(large)]
    form, expected = [("images", (None, text)) for text in texts], [KEYS[0], "not_an_image"]
    assert rows(post("/v1/images", files=form)) == [*expected, Key.of(large)]
    assert rows(post("/v1/images", files=fields(images=json.dumps(texts[:2])))) == expected
    files = [("images", ("a.jpg", FILES[1])), ("images", ("a.pgm", PGM))]
    assert rows(post("/v1/images", files=form[:2] + files)) == [*expected, KEYS[1], Key.of(PGM)]
    assert_same(pixels(post("/v1/decode", files=form[:1])), reference(FILES[0]))


@pytest.mark.parametrize("kind", ["text/plain", "application/octet-stream"])
def test_a_field_as_a_blob_is_that_field(post, kind):
    form = [("f", ("a.jpg", FILES[0])), ("crop", ("blob", b"8", kind))]
    assert_same(pixels(post("/v1/decode", files=form)), transformed(FILES[0], CROP))
    form += [("f", ("b.jpg", b"junk")), ("on_error", ("choice.txt", b"skip\n", kind))]
    assert_same(pixels(post("/v1/batch", files=form)), expected_batch(FILES[:1], CROP))
    damaged = [("background", ("sky.jpg", b"<html>404</html>", kind))]
    assert rows(post("/v1/images", files=damaged)) == ["not_an_image"]


def test_a_batch_takes_resize_crop_and_filter_as_fields(post):
    files = [("f", ("a", data)) for data in FILES]
    form = fields(resize="20", crop="8, 12", filter="bicubic", transform='{"layout": "NCHW"}')
    spec = Transform(resize=20, crop=(8, 12), filter="bicubic", layout="NCHW")
    assert_same(pixels(post("/v1/batch", files=files + form)), expected_batch(FILES, spec))
    beaten = post("/v1/batch", files=files + fields(request='{"transform": {"crop": 8}}', crop="4"))
    assert_same(pixels(beaten), expected_batch(FILES, CROP))
    assert beaten.headers["x-ignored-fields"] == "crop"


@pytest.mark.parametrize(
    "spec",
    [
        Transform(resize=(20, 30), crop=8, filter="nearest"),
        Transform(dtype="float16", layout="NCHW", mean=0.5, channels="BGR"),
        Transform(resize=20, pad=40, channels="L"),
        Transform(resize=(32, 48), patches=Patches(16)),
    ],
)
def test_decode_takes_a_whole_transform(post, spec):
    text = json.dumps(spec.to_dict())
    rows = pixels(post("/v1/batch", json={"keys": KEYS[:1], "transform": spec.to_dict()}))
    expected = rows if spec.patches else rows[0]
    in_form = post("/v1/decode", files=[("f", ("a", FILES[0])), *fields(transform=text)])
    for answer in (in_form, post("/v1/decode", params={"transform": text}, content=FILES[0])):
        assert_same(pixels(answer), expected)
        assert answer.headers["x-image-shape"] == ",".join(map(str, expected.shape))
        assert answer.headers["x-image-dtype"] == spec.dtype
    described = post("/v1/decode", params={"transform": text, "format": "json"}, content=FILES[0])
    assert described.json()["shape"] == list(expected.shape)


def test_a_transform_goes_with_the_other_parameters_or_says_why_not(post):
    def send(transform, **more):
        return post("/v1/decode", params={"transform": transform, **more}, content=FILES[0])

    assert_same(pixels(send("null", crop=8)), transformed(FILES[0], CROP))
    grey = Image.open(io.BytesIO(send('{"channels": "L"}', crop=8, format="png").content))
    expected = Image.fromarray(transformed(FILES[0], CROP)).convert("L")
    assert (grey.mode, grey.tobytes()) == ("L", expected.tobytes())
    for answer, words in (
        (send('{"crop": 9}', crop=8), "crop has one value"),
        (send("{crop: 9}"), "'transform' is not valid JSON"),
        (send("[]"), "transform"),
        (send('{"antialias": true}'), "transform.antialias"),
        (send('{"layout": "NCHW"}', format="png"), "needs npy or raw"),
        (send('{"dtype": "float32"}', format="jpeg"), "needs npy or raw"),
    ):
        assert words in problem(answer, 400, "invalid_argument")


def test_a_batch_tells_what_became_of_each_item(post):
    spec, absent = Transform(resize=24, pad="largest", dtype="float16"), "0" * 64
    body = {"keys": [KEYS[2], absent, None, KEYS[0]], "images": [text_of(b"junk")]}
    body |= {"transform": spec.to_dict(), "on_error": "skip", "flips": [True] + [False] * 3}
    plain, archive, document = (
        post(f"/v1/batch?format={format}", json=body) for format in ("npy", "npz", "json")
    )
    tensor, codes = pixels(plain), ["not_cached", "not_an_image"]
    for answer in (plain, archive, document):
        assert (answer.headers["x-batch-dtype"], answer.headers["x-skipped"]) == ("float16", "1,2")
        assert answer.headers["x-skipped-codes"] == "not_cached=1,not_an_image=1"

    arrays = np.load(io.BytesIO(archive.content))
    assert_same(arrays["images"], tensor)
    assert (arrays["keys"].tolist(), arrays["indices"].tolist()) == ([KEYS[2], KEYS[0]], [0, 3])
    assert (arrays["skipped"].tolist(), arrays["skipped_codes"].tolist()) == ([1, 2], codes)
    assert absent in arrays["skipped_details"][0]

    document = document.json()
    data = np.frombuffer(base64.b64decode(document["data"]), document["dtype"])
    assert_same(data.reshape(document["shape"]), tensor)
    first, *skipped, last = document["images"]
    assert [item["error"]["code"] for item in skipped] == codes
    assert [(i["key"], i["start"], i["count"]) for i in (first, last)] == [
        (KEYS[2], 0, 1),
        (KEYS[0], 1, 1),
    ]
    assert first["geometry"]["flip"]
    assert last["geometry"] == {
        "original_size": [48, 64],
        "box": [0, 0, 48, 64],
        "scale": [0.5, 0.5],
        "size": [24, 32],
        "padding": [0, 0, 0, 1],
        "flip": False,
        "vertical_flip": False,
    }


def test_one_long_reason_does_not_swell_an_archive(post):
    paths = ["../" + "x/" * 1500, *["../a"] * 15]
    answer = post("/v1/batch?format=npz", json={"paths": paths, "on_error": "skip"})
    assert np.load(io.BytesIO(answer.content))["skipped_codes"].tolist() == ["forbidden_path"] * 16
    assert len(answer.content) < 30_000


def test_a_repeated_parameter_is_named(server, post):
    answers = [post("/v1/decode?crop=4&crop=8", content=FILES[0]) for _ in range(2)]
    for answer in (*answers, server.http.get(f"/v1/images/{KEYS[0]}?crop=4&crop=8")):
        assert_same(pixels(answer), transformed(FILES[0], CROP))
        assert answer.headers["x-ignored-fields"] == "crop"
    both = post("/v1/decode?crop=4&crop=8", files=[("f", ("a", FILES[0])), *fields(label="cat")])
    assert both.headers["x-ignored-fields"] == "crop,label"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("format=jpg", "format=jpeg"),
        ("format=PNG&filter=Nearest&resize=9", "format=png&filter=nearest&resize=9"),
        *[(f"resize={sides}", "resize=64,96") for sides in ("64, 96", "64 X 96", "(64, 96)")],
        ("resize=&crop=%20&format=", ""),
    ],
)
def test_parameters_as_typed(server, post, typed, meant):
    first, second = (server.http.get(f"/v1/images/{KEYS[0]}?{query}") for query in (typed, meant))
    assert first.headers["etag"] == second.headers["etag"]
    assert_same_bytes(first.content, second.content)


@pytest.mark.parametrize(
    ("target", "body", "words"),
    [
        ("batch", {"background": [0, 0, 0]}, "belongs in the URL"),
        ("batch", {"transform": {"exif": 0}}, "belongs in the URL"),
        ("batch", {"resize": 8}, 'belongs inside "transform"'),
        ("batch?dtype=float16", {}, 'belongs inside "transform"'),
        ("batch?on_error=skip", {}, "belongs at the top of the JSON body"),
        ("images", {"on_error": "skip"}, "of /v1/batch"),
        ("images?background=white", {}, "background: expected red,green,blue, not 'white'"),
        ("decode?resize=64 96", {}, "resize: expected a side, or height,width, not '64 96'"),
    ],
)
def test_a_refused_option_is_explained(post, target, body, words):
    refused = post(f"/v1/{target}", json={"keys": KEYS[:1], **body})
    assert words in problem(refused, 400, "invalid_argument")


def test_a_body_of_the_wrong_kind_gets_a_hint(post):
    text = text_of(FILES[0])
    assert "/v1/images" in problem(post("/v1/decode", json={"images": [text]}), 415, "not_an_image")
    for path in ("/v1/decode", "/v1/batch"):
        assert "urlencoded" in problem(post(path, data={"images": text}), 415, "not_an_image")
    (image,) = post("/v1/images", data={"paths": "a.jpg"}).json()["images"]
    assert "urlencoded" in image["error"]["detail"]


def test_head_is_refused_as_get_is(server, post):
    sliver = post("/v1/decode", content=save(picture(0, 900, 1), "PNG")).headers["x-image-key"]
    for target, status in (
        (f"{KEYS[0]}?crop=20000", 413),
        (f"{KEYS[0]}?resize=700", 413),
        (f"{sliver}?resize=20000&crop=1", 413),
        (f"{sliver}?resize=1,65535&format=jpeg", 400),
        (f"{sliver}?resize=1,65535", 200),
    ):
        answers = [server.http.request(m, f"/v1/images/{target}") for m in ("GET", "HEAD")]
        assert [answer.status_code for answer in answers] == [status] * 2, target


@pytest.mark.parametrize("field", ["request", "format", "transform"])
@pytest.mark.parametrize("filename", [None, "a.jpg"])
def test_an_image_is_an_image_under_any_fields_name(post, field, filename):
    part = [(field, (filename, FILES[0], "application/json"))]
    assert_same(pixels(post("/v1/batch", files=part))[0], reference(FILES[0]))
    assert_same(pixels(post("/v1/decode", files=part)), reference(FILES[0]))


def test_form_fields_act(post):
    file = [("file", ("a.jpg", FILES[0]))]
    form = fields(resize="32", crop="20,24\r\n", filter="bicubic", format="raw", store_size="")
    answer = post("/v1/decode", files=file + form)
    spec = Transform(resize=32, crop=(20, 24), filter="bicubic")
    assert_same_bytes(answer.content, transformed(FILES[0], spec).tobytes())
    assert "x-ignored-fields" not in answer.headers
    stored = post("/v1/images", files=fields(store_size="20", exif="false") + file)
    assert rows(stored) == [Key.of(FILES[0], store_size=20, exif=False)]
    for bad in (fields(resize="big"), fields(format="bmp"), fields(crop="1") * 2):
        assert bad[0][0] in problem(post("/v1/decode", files=file + bad), 400, "invalid_argument")


def test_a_batchs_form_fields_act(post):
    extras = {"boxes": [[1, 2, 30, 20], None, None], "flips": [True, False, False]}
    form = fields(on_error="skip", format="raw", **{n: json.dumps(v) for n, v in extras.items()})
    form += [("transform", ("blob", '{"crop": 8}', "application/json"))]
    files = [("f", ("a", data)) for data in (*FILES[:2], b"junk")]
    answer = post("/v1/batch", files=form + files)
    expected = expected_batch(FILES[:2], CROP, **{n: v[:2] for n, v in extras.items()})
    assert_same_bytes(answer.content, expected.tobytes())
    assert answer.headers["x-skipped"] == "2"
    refused = post("/v1/batch", files=files + fields(transform="{crop: 8}"))
    assert "'transform' is not valid JSON" in problem(refused, 400, "invalid_argument")


def test_fields_do_not_count_as_items(post):
    files = [("f", ("a", FILES[0]))] * 16
    assert rows(post("/v1/images", files=fields(a="1", b="2", exif="1") + files)) == KEYS[:1] * 16


def test_ignored_fields_are_named(post):
    file = [("file", ("a.jpg", FILES[0]))]
    form = fields(label="cat", crop="4", **{"é, <b>": "x", "note": "café".encode("latin-1")})
    answer = post("/v1/decode?crop=8", files=file + form)
    assert_same(pixels(answer), transformed(FILES[0], CROP))
    assert answer.headers["x-ignored-fields"] == "crop,label,%C3%A9%2C%20%3Cb%3E,note"
    two_sizes = [("f", ("a", data)) for data in FILES]
    refused = post("/v1/batch", files=two_sizes + fields(size="8,8"))
    assert (refused.status_code, refused.headers["x-ignored-fields"]) == (400, "size")
    by_key = post("/v1/images", files=fields(request=json.dumps({"keys": KEYS}), note="x"))
    assert (rows(by_key), by_key.headers["x-ignored-fields"]) == (KEYS, "note")
    many = post("/v1/decode", files=file + fields(**{f"{n}{'x' * 200}": "" for n in range(60)}))
    assert len(many.headers["x-ignored-fields"]) < 2200
    assert many.headers["x-ignored-fields"].endswith(",...")


@pytest.mark.parametrize(
    ("filename", "kind"),
    [(None, None), ("blob", "application/json"), ("blob", "application/octet-stream")],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_request_as_a_field_a_blob_or_a_file(post, filename, kind, encoding):
    body = json.dumps({"keys": [KEYS[0], None], "transform": {"crop": 8}}).encode(encoding)
    parts = [("f", ("a.jpg", FILES[1])), ("request", (filename, body, kind))]
    assert_same(pixels(post("/v1/batch", files=parts)), expected_batch(FILES[:2], CROP))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("kind", ["application/json; charset=x", "text/plain"])
def test_json_in_any_encoding(post, encoding, kind):
    def send(path, body):
        data = ("\r\n\n" + json.dumps(body, ensure_ascii=False)).encode(encoding)
        return post(path, content=iter([data[:1], data[1:]]), headers={"content-type": kind})

    assert rows(send("/v1/images", {"paths": ["é.jpg"]})) == KEYS[:1]
    assert rows(send("/v1/images", {"images": [text_of(FILES[1] + bytes(50_000))]})) == [
        Key.of(FILES[1] + bytes(50_000))
    ]
    batch = send("/v1/batch", {"keys": KEYS, "transform": {"crop": 8}})
    assert_same(pixels(batch), expected_batch(FILES, CROP))
    assert send("/v1/images/missing", {"keys": KEYS}).json() == {"missing": []}


def test_what_is_declared_as_json_is_json_unless_it_is_an_image(post):
    padded = "\n" * 10_000 + json.dumps({"keys": KEYS})
    assert rows(post("/v1/images", content=padded, headers=JSON)) == KEYS
    for body in (b"", b"[]", b"keys=1", b'{"keys": [', b'{"paths": ["\xe9"]}', b"[" * 9000):
        assert "JSON" in problem(
            post("/v1/images", content=body, headers=JSON), 400, "invalid_argument"
        )
    problem(post("/v1/images", content=rb'{"paths": ["\ud800"]}'), 400, "invalid_argument")
    for kind in ("JPEG", "PNG", "GIF", "BMP", "TIFF", "WEBP"):
        data = save(picture(1, 9, 7), kind)
        assert rows(post("/v1/images", content=data, headers=JSON)) == [Key.of(data)]
    too_large = post("/v1/images", content=FILES[0] + bytes(2 << 20), headers=JSON)
    assert "max_file_size" in problem(too_large, 413, "too_large")


@pytest.mark.parametrize(
    "body",
    [
        *[{"transform": {name: True}} for name in ("resize", "crop")],
        {"transform": {"resize": [8, True]}},
        {"transform": {"dtype": "float32", "mean": False}},
        {"transform": {"dtype": "float32", "std": [1, True, 1]}},
        {"boxes": [[False, 0, 8, 8]]},
        {"boxes": {"seeds": [True]}},
        {"boxes": {"seeds": [1], "scale": [0.5, True]}},
    ],
)
def test_a_boolean_is_not_a_number(post, body):
    refused = post("/v1/batch", json={"keys": KEYS[:1], **body})
    assert "not numbers" in problem(refused, 400, "invalid_argument")


def test_a_transform_that_was_read_before_hides_no_fault(post):
    def send(**body):
        return post("/v1/batch", json={"keys": KEYS[:1], **body})

    assert pixels(send(transform={"crop": 1})).shape == (1, 1, 1, 3)
    for _ in range(2):
        detail = problem(send(transform={"crop": True}, flips=3), 400, "invalid_argument")
        assert ("not numbers" in detail, "body.flips" in detail) == (True, True)


def test_numbers_as_other_programs_write_them(post):
    body = {"keys": KEYS[:1], "transform": {"resize": 16.0, "crop": "8"}, "flips": [1]}
    expected = expected_batch(FILES[:1], Transform(resize=16, crop=8), flips=[True])
    assert_same(pixels(post("/v1/batch", json=body)), expected)


def test_images_as_base64(post):
    texts = [text_of(FILES[0]), f"data:image/jpeg;base64,{text_of(FILES[1])}"]
    texts += ["not base64!", None, "", base64.encodebytes(FILES[2]).decode()]
    assert rows(post("/v1/images", json={"images": texts})) == [
        *(*KEYS[:2], "not_an_image", "empty", "empty", KEYS[2])
    ]
    body = {"images": texts, "transform": {"crop": 8}}
    assert post("/v1/batch", json=body).json()["index"] == 2
    skipped = post("/v1/batch", json=body | {"on_error": "skip"})
    assert_same(pixels(skipped), expected_batch(FILES, CROP))
    assert skipped.headers["x-skipped"] == "2,3,4"
    mixed = post("/v1/images", json={"keys": [KEYS[2], None], "images": texts[:1]})
    assert rows(mixed) == [KEYS[2], KEYS[0]]
    for bad in ({"images": texts[0]}, {"images": [1]}, {"images": [], "paths": []}):
        assert "images" in problem(post("/v1/images", json=bad), 400, "invalid_argument")
    both = [("f", ("a", FILES[0])), *fields(request=json.dumps({"images": texts}))]
    assert "mixed" in problem(post("/v1/images", files=both), 400, "invalid_argument")


def test_limits_on_base64(post):
    large, too_large = (FILES[0] + bytes(size) for size in (1_000_000, 1 << 20))
    body = {"images": [text_of(large), text_of(too_large)]}
    as_part = fields(request=json.dumps(body))
    for answer in (post("/v1/images", json=body), post("/v1/images", files=as_part)):
        assert rows(answer) == [Key.of(large), "too_large"]
    for body, limit in (
        ({"images": [text_of(large)] * 4}, "max_json_size"),
        ({"images": [""] * 17}, "max_items"),
        ({"images": [], "boxes": [[]] * 100_000}, "max_items"),
        ({"images": None, "paths": ["x" * 100_000]}, "max_items"),
    ):
        assert limit in problem(post("/v1/batch", json=body), 413, "too_large")
        assert limit in problem(
            post("/v1/batch", files=fields(request=json.dumps(body))), 413, "too_large"
        )


def test_background_and_allow_truncated(post):
    clear = save(Image.new("RGBA", (4, 3), (9, 9, 9, 0)), "PNG")
    expected = np.full((3, 4, 3), (255, 128, 0), np.uint8)
    assert_same(pixels(post("/v1/decode?background=255,128,0", content=clear)), expected)
    form = fields(background="255, 128, 0", file=clear)
    assert_same(pixels(post("/v1/batch", files=form))[0], expected)
    for bad in ("white", "1,2", "0,0,256"):
        problem(post(f"/v1/decode?background={bad}", content=clear), 400, "invalid_argument")
    cut = FILES[0][:-200]
    assert rows(post("/v1/images", content=cut)) == ["truncated"]
    allowed = post("/v1/images?allow_truncated=true", content=cut)
    assert rows(allowed) == [Key.of(cut, allow_truncated=True)]


def test_lossy_conversions_are_counted(server):
    before = server.stats()["lossy_conversions"].get("alpha_dropped", 0)
    server.http.post("/v1/decode", content=save(Image.new("RGBA", (5, 3), (1, 2, 3, 4)), "PNG"))
    assert server.stats()["lossy_conversions"]["alpha_dropped"] == before + 1
    assert (
        'warmpix_lossy_conversions_total{kind="alpha_dropped"' in server.http.get("/metrics").text
    )


def test_errors_show_nothing_of_a_files_content(post):
    for path in ("/v1/images", "/v1/batch"):
        text = post(path, json={"paths": ["notes.txt"]}).text
        assert "not_an_image" in text
        assert SECRET[:4] not in text
        assert SECRET[:4].encode().hex() not in text.replace(" ", "")


def test_a_crop_is_within_max_pixels(post):
    assert pixels(post("/v1/decode?crop=700", content=FILES[0])).shape == (700, 700, 3)
    assert "max_pixels" in problem(post("/v1/decode?crop=800", content=FILES[0]), 413, "too_large")
    refused = post("/v1/batch", json={"keys": KEYS[:1], "transform": {"crop": 800}})
    assert "max_pixels" in problem(refused, 413, "too_large")


@pytest.mark.parametrize("transform", [{"resize": 500}, {"resize": [500, 500]}])
def test_skip_does_not_hide_max_output_size(post, transform):
    body = {"keys": KEYS[:1] * 4, "transform": transform, "on_error": "skip"}
    assert "max_output_size" in problem(post("/v1/batch", json=body), 413, "too_large")


@pytest.mark.parametrize("view", ["", "resize=25", "resize=9,7", "resize=30&crop=70,5&format=png"])
def test_a_304_and_head_describe_the_view(server, post, view):
    url = f"/v1/images/{KEYS[1]}?{view}"
    got = server.http.get(url)
    unchanged = server.http.get(url, headers={"if-none-match": f'"x", W/{got.headers["etag"]}'})
    assert unchanged.status_code == 304
    for answer in (unchanged, server.http.head(url)):
        for name in ("etag", "content-type", "x-image-shape", "x-image-key", "x-decoder"):
            assert answer.headers[name] == got.headers[name]


def test_if_match(server, post):
    def status(method, url, tags):
        return server.http.request(method, url, headers={"if-match": tags}).status_code

    url = f"/v1/images/{KEYS[0]}"
    etag = server.http.head(url).headers["etag"]
    for method in ("GET", "HEAD"):
        tags = [etag, "*", f'"x", {etag}', '"x"', f"W/{etag}"]
        assert [status(method, url, tag) for tag in tags] == [200, 200, 200, 412, 412]
        assert status(method, f"{url}?resize=8", etag) == 412
        assert [status(method, "/v1/stats", tag) for tag in ("*", etag)] == [200, 412]
    both = {"if-match": '"x"', "if-none-match": etag}
    problem(server.http.get(url, headers=both), 412, "precondition_failed")
    assert [status("PUT", f"{url}/pin", '"x"'), status("DELETE", url, '"x"')] == [412, 412]
    assert [status("DELETE", url, etag), status("GET", url, '"x"')] == [204, 404]


def test_every_get_route_takes_head(server, post):
    paths = server.http.get("/openapi.json").json()["paths"]
    for path in [*(path for path in paths if "get" in paths[path]), "/openapi.json", "/"]:
        url = path.format(key=KEYS[0], path="é.jpg")
        head, got = server.http.head(url), server.http.get(url)
        assert head.status_code == got.status_code == (400 if path == "/v1/sharing" else 200)
        assert head.headers["content-type"] == got.headers["content-type"]


def expecting(path, length):
    return post_head(path, length)[:-2] + b"Expect: 100-continue\r\n\r\n"


@pytest.mark.parametrize(
    ("path", "length", "status"),
    [("/v1/decode", 2 << 20, 413), ("/v1/images?exif=x", 9, 400), ("/nowhere", 9, 404)],
)
def test_refusing_to_continue_closes_the_connection(server, path, length, status):
    with server.connect() as peer:
        peer.sendall(expecting(path, length))
        answer = http.client.HTTPResponse(peer)
        answer.begin()
        assert (answer.status, answer.getheader("connection")) == (status, "close")
        answer.read()
        assert peer.recv(1) == b""


def test_pipelined_answers_with_and_without_bodies_come_whole(server):
    """The pixels look like an answer's head, and the upload comes in pieces."""
    text = b"HTTP/1.1 200 OK"
    data = save(Image.frombytes("RGB", (5, 1), text), "BMP")
    pieces = b"".join(b"1\r\n%c\r\n" % byte for byte in data) + b"0\r\n\r\n"
    post = b"POST /v1/decode?format=raw HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked"
    head = b"HEAD /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with server.connect() as peer, peer.makefile("rb") as answers:
        peer.sendall((post + b"\r\n\r\n" + pieces + head) * 2)
        for body in (text, b"") * 2:
            assert answers.readline() == text + b"\r\n"
            http.client.parse_headers(answers)
            assert answers.read(len(body)) == body


def test_continuing_keeps_the_connection(server):
    with server.connect() as peer:
        for data, status in ((b"junk", 415), (FILES[0], 200)):
            peer.sendall(expecting("/v1/decode", len(data)))
            assert peer.recv(100).startswith(b"HTTP/1.1 100")
            peer.sendall(data)
            answer = http.client.HTTPResponse(peer)
            answer.begin()
            assert (answer.status, answer.getheader("connection")) == (status, None)
            answer.read()


def test_the_schema_is_valid(server):
    schema = server.http.get("/openapi.json").json()
    validate(schema)
    assert "images" in schema["components"]["schemas"]["BatchBody"]["properties"]
