"""Trying the routes on /docs, in headless Chromium."""

import base64
import json
import re

import httpx
import numpy as np
import pytest

from tests.support.images import assert_same, jpeg, reference
from tests.support.server import problem

PHOTO = jpeg(0, 400, 300)


class Operation:
    """One route's part of the page, opened and given a photo."""

    def __init__(self, page, name):
        self._page, self.view = page, page.locator(f"#operations-default-{name}")
        self.answer = self.view.locator(".live-responses-table")
        self.view.locator(".opblock-summary-control").click()
        self.view.get_by_role("button", name="Try it out").click()

    def attach(self, data):
        file = {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": data}
        self.view.locator("input[type=file]").set_input_files(file)

    def choose(self, parameter, value):
        self.view.locator(f"[data-param-name={parameter}] select").select_option(value)

    def execute(self):
        with self._page.expect_response("**/v1/**") as answered:
            self.view.get_by_role("button", name="Execute").click()
        return answered.value

    def download(self, name):
        with self._page.expect_download() as saving:
            self.answer.get_by_role("link", name=f"Download {name}").click()
        assert saving.value.suggested_filename == name
        return saving.value.path()


def test_binary_answers_are_downloads(page, expect, serve):
    page.goto(serve() + "docs")
    decode = Operation(page, "decode")
    expect(decode.view.locator("[data-param-name=format]")).to_contain_text("default: npy")
    decode.attach(PHOTO)
    assert "?" not in decode.execute().url
    assert_same(np.load(decode.download("answer.npy")), reference(PHOTO))
    assert len(decode.answer.inner_text()) < 2000

    decode.choose("format", "png")
    decode.execute()
    assert_same(reference(decode.download("answer.png").read_bytes()), reference(PHOTO))
    expect(decode.answer.locator("img")).to_have_js_property("naturalWidth", 400)

    decode.choose("format", "json")
    decode.execute()
    expect(decode.answer).to_contain_text('"cached": true')
    expect(decode.answer.get_by_role("link")).to_have_count(0)


def test_a_form_needs_only_a_photo(page, expect, serve):
    page.goto(serve() + "docs")
    for name in ("decode", "add_images", "encode", "batch"):
        operation = Operation(page, name)
        if name == "decode":
            operation.view.locator(".body-param-content-type select").select_option(index=1)
            expect(operation.view.locator("[data-property-name]")).to_have_count(1)
        operation.attach(PHOTO)
        if name == "batch":  # a place for a second file, which stays empty
            operation.view.get_by_role("button", name="Add string item").click()
        answer = operation.execute()
        assert answer.status == 200, answer.text()
        expect(operation.view.locator(".curl")).to_contain_text("=@a.jpg")
        expect(operation.view.locator(".curl")).not_to_contain_text(re.compile(r"-F '\w+=[^@']"))
        expect(operation.answer).not_to_contain_text('"error"')

    operation.choose("format", "json")  # whose text is too long to show
    operation.execute()
    batch = json.loads(operation.download("answer.json").read_bytes())
    assert base64.b64decode(batch["data"]) == reference(PHOTO).tobytes()


@pytest.mark.parametrize("junk", ["string", "-1"])
def test_the_refusal_of_a_form_names_its_field(serve, junk):
    with httpx.Client(base_url=serve(), trust_env=False) as http:
        paths = http.get("openapi.json").json()["paths"]
        for path in ("/v1/decode", "/v1/images", "/v1/batch", "/v1/encode"):
            form = paths[path]["post"]["requestBody"]["content"]["multipart/form-data"]
            for field in form["schema"]["properties"].keys() - {"file", "files"}:
                answer = http.post(path, data={field: junk}, files={"file": jpeg(0)})
                assert field in problem(answer, 400, "invalid_argument"), (path, field)


def test_the_examples_of_json_bodies_are_taken(serve):
    with httpx.Client(base_url=serve(), trust_env=False) as http:
        key = http.post("v1/decode", content=PHOTO).headers["x-image-key"]
        paths = http.get("openapi.json").json()["paths"]
        for path in ("/v1/images", "/v1/batch", "/v1/encode", "/v1/images/missing"):
            example = paths[path]["post"]["requestBody"]["content"]["application/json"]["example"]
            http.post(path, json=example | {"keys": [key]}).raise_for_status()
