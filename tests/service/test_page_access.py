"""The pages under an API key, and /docs with no other host to load from."""

import httpx
import pytest

from tests.support.browser import pick, type_key
from tests.support.images import jpeg
from warmpix.service.page import router as served


def test_only_the_static_files_need_no_key(serve):
    with httpx.Client(base_url=serve(api_key="secret"), trust_env=False) as http:
        for path in served.PATHS:
            answer = http.get(path, follow_redirects=True).raise_for_status()
            assert "default-src 'none'" in answer.headers["content-security-policy"]
        assert "require-trusted-types" in http.get("/").headers["content-security-policy"]
        for path in ("/page/other", "/v1/stats", "/openapi.json"):
            assert http.get(path).status_code == 401


def test_it_asks_for_the_key_until_it_is_right(page, expect, serve):
    page.goto(serve("/prefix", api_key="secret"))
    note = page.locator("#login-note")
    expect(note).to_contain_text("WARMPIX_API_KEY")
    pick(page, {"photo.jpg": jpeg(0)})  # which waits for the same answer
    page.keyboard.press("Escape")
    for key, said in [("wrong", "refused."), ("wrong", "(2 tries)"), ("other", "(3 tries)")]:
        type_key(page, key)
        expect(note).to_contain_text(said)
    type_key(page, " secret ")
    expect(page.locator(".badge")).to_have_text(["MISS", "HIT"])
    expect(page.locator("#bytes")).to_contain_text("1 image")
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert "secret" not in page.url


@pytest.mark.parametrize(
    ("prefix", "name", "key"), [("", "redoc", None), ("/behind/a/proxy", "docs/", "secret")]
)
def test_the_reference_loads_from_the_service_and_can_call_it(
    page, expect, serve, prefix, name, key
):
    url, asked = serve(prefix, api_key=key), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(url + name)
    if key:
        type_key(page, key)
    operation = page.locator("#operations-default-decode")
    operation.get_by_text("/v1/decode").click()
    operation.get_by_role("button", name="Try it out").click()
    image = {"name": "a.jpg", "mimeType": "image/jpeg", "buffer": jpeg(0)}
    operation.locator("input[type=file]").set_input_files(image)
    operation.get_by_role("button", name="Execute").click()
    expect(operation.locator(".live-responses-table")).to_contain_text("x-image-shape: 48,64,3")
    assert all(each.startswith((url, "blob:", "data:")) for each in asked)
