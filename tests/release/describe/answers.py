"""What a server really answers: statuses, headers and fields."""

import json
import re

import warmpix
from tests.release.describe.shapes import shape_of
from tests.release.samples import BAD_FILES
from tests.support.images import jpeg

_DATA = jpeg(0)
_KEY, _ABSENT = warmpix.Key.of(_DATA), "0" * 64
_IMAGE = f"/v1/images/{_KEY}"
_FORMATS = ("npy", "raw", "png", "jpeg", "json", "frame")

_OF_TRANSPORT = {"content-length", "date", "server", "transfer-encoding"}
_VARYING = {"content-security-policy", "x-frame-line", "x-request-id"}


def _hide_keys(text):
    return re.sub(r"[0-9a-f]{64}", "KEY", text)


def _describe_header(name, value):
    if name == "allow":
        return sorted(value.split(", "))
    if name == "content-type":
        return value.partition(";")[0]
    return "varies" if name in _VARYING else _hide_keys(value)


def describe_answer(response):
    headers = {n: _describe_header(n, v) for n, v in response.headers.items()}
    described = {
        "status": response.status_code,
        "headers": {name: value for name, value in headers.items() if name not in _OF_TRANSPORT},
    }
    media_type = headers.get("content-type", "")
    if response.content and media_type.endswith("json"):
        body = response.json()
        described["body"] = shape_of(body)
        if "code" in body:
            described["code"] = body["code"]
    elif media_type.endswith("frame"):
        described["line"] = shape_of(json.loads(response.content.partition(b"\n")[0]))
    return described


def _requests():
    """Method, target, what sets the request apart, and its content. The order matters."""
    raw, one = {"content": _DATA}, {"json": {"keys": [_KEY]}}
    mixed = {"files": [("f", ("a.jpg", _DATA)), ("f", ("b.jpg", b"text"))]}
    yield "POST", "/v1/decode", "new", raw
    yield "POST", "/v1/decode", "multipart", {"files": {"file": ("a.jpg", _DATA)}}
    yield "POST", "/v1/decode?resize=24&crop=10,20&filter=bicubic", "", raw
    yield "POST", "/v1/decode?exif=false&store_size=24", "", raw
    for name in _FORMATS:
        yield "POST", f"/v1/decode?format={name}", "", raw
        yield "GET", f"{_IMAGE}?format={name}", "", {}
    yield "GET", f"{_IMAGE}?resize=10x20&filter=nearest", "", {}
    yield "GET", _IMAGE, "unchanged", {"headers": {"If-None-Match": f'"{_KEY}.npy"'}}
    yield "PUT", f"{_IMAGE}/pin", "", {}
    yield "HEAD", _IMAGE, "pinned", {}
    yield "DELETE", f"{_IMAGE}/pin", "", {}

    yield "POST", "/v1/images", "files", mixed
    yield "POST", "/v1/images?format=frame", "files", mixed
    yield "POST", "/v1/images", "keys", one
    yield "POST", "/v1/images", "paths", {"json": {"paths": ["a.jpg"]}}
    yield "POST", "/v1/images/missing", "", {"json": {"keys": [_KEY, _ABSENT]}}
    yield "GET", "/v1/images", "", {}

    for name in ("npy", "raw", "frame"):
        yield "POST", f"/v1/batch?format={name}", "keys", one
    whole = {
        "keys": [_KEY, None, None],
        "transform": {"resize": [8, 12], "dtype": "float16", "layout": "NCHW"},
        "boxes": [[1, 2, 30, 30], None, None],
        "flips": [True, False, False],
        "on_error": "skip",
    }
    yield "POST", "/v1/batch", "skipping", mixed | {"data": {"request": json.dumps(whole)}}
    yield "POST", "/v1/batch", "bad item", mixed
    for code, path in (("forbidden_path", "../a.jpg"), ("unreadable_path", "absent.jpg")):
        yield "POST", "/v1/batch", code, {"json": {"paths": [path]}}
    for code, data in BAD_FILES.items():
        yield "POST", "/v1/decode", code, {"content": data}
    yield "POST", "/v1/decode?resise=1", "", raw
    yield "GET", _IMAGE, "unknown session", {"headers": {"X-Share-Session": "0" * 32}}
    yield "GET", "/v1/absent", "", {}
    yield "PATCH", "/v1/images", "", {}

    yield "DELETE", _IMAGE, "", {}
    for method in ("GET", "HEAD", "DELETE"):
        yield method, _IMAGE, "absent", {}
    yield "DELETE", "/v1/images", "", {}
    for path in ("/v1/sharing", "/v1/stats", "/metrics"):
        yield "GET", path, "", {}
    for path in ("/healthz", "/readyz", "/"):
        yield "GET", path, "", {}
        yield "HEAD", path, "", {}


def describe_answers(http, root):
    """For a server that is new, and was given `root`."""
    (root / "a.jpg").write_bytes(_DATA)
    return {
        _hide_keys(f"{method} {target} {note}".strip()): describe_answer(
            http.request(method, target, **content)
        )
        for method, target, note, content in _requests()
    }
