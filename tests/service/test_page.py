"""The page at `/`, in headless Chromium."""

import shutil
import socket
import threading
from contextlib import ExitStack, contextmanager

import httpx
import numpy as np
import pytest
import uvicorn
from fastapi import FastAPI

import warmpix
from tests.support.images import assert_same, exif_with, jpeg
from tests.support.pipeline import transformed
from warmpix.service.app import create_app
from warmpix.service.page import router as served
from warmpix.settings import ServiceSettings

PHOTO = jpeg(1, 512, 256, exif=exif_with(6))
PIXELS_OF = """(canvas) => {
  const { width, height } = canvas;
  return [height, width, canvas.getContext("2d").getImageData(0, 0, width, height).data.join(" ")];
}"""
DROP = """(bytes) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([new Uint8Array(bytes)], "dropped.jpg"));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""


@contextmanager
def serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def serve(open_engine):
    """Starts a service, and returns the URL of its page."""

    def start(prefix="", **settings):
        app = inner = create_app(open_engine("cpu", "1MiB"), ServiceSettings.load(**settings))
        if prefix:
            app = FastAPI(lifespan=inner.router.lifespan_context)
            app.mount(prefix, inner)
        return f"{stack.enter_context(serving(app))}{prefix}/"

    with ExitStack() as stack:
        start.stop = stack.close
        yield start


@pytest.fixture(scope="module")
def playwright():
    return pytest.importorskip("playwright.sync_api")


@pytest.fixture(scope="module")
def browser(playwright):
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("Chromium is not installed")
    with playwright.sync_playwright() as driver:
        playwright.expect.set_options(timeout=30_000)
        yield driver.chromium.launch(executable_path=path, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def expect(playwright):
    return playwright.expect


@pytest.fixture
def page(browser):
    """Fails the test if a script throws, or if the security policy has to block anything."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line))
        yield page
    assert not faults


def pick(page, files):
    listed = [{"name": n, "mimeType": "image/jpeg", "buffer": data} for n, data in files.items()]
    page.set_input_files("#pick", listed)


def test_only_the_static_files_need_no_key(serve):
    with httpx.Client(base_url=serve(api_key="secret"), trust_env=False) as http:
        for path in served.PATHS:
            answer = http.get(path).raise_for_status()
            assert "default-src 'none'" in answer.headers["content-security-policy"]
        assert http.get("/page/other").status_code == http.get("/v1/stats").status_code == 401


@pytest.mark.parametrize("prefix", ["", "/behind/a/proxy"])
def test_a_miss_then_hits(page, expect, serve, prefix):
    url, asked = serve(prefix), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(url)
    expect(page.locator("#occupancy")).to_have_text("0.0%")
    pick(page, {"photo.jpg": PHOTO})
    expect(page.locator(".badge")).to_have_text(["MISS"])
    expect(page.locator(".decoder")).to_have_text("pillow")
    expect(page.locator(".facts")).to_contain_text("256 × 512")  # noqa: RUF001
    assert float(page.inner_text(".time").removesuffix(" ms")) > 0
    height, width, samples = page.locator(".card canvas").evaluate(PIXELS_OF)
    shown = np.array(samples.split(), np.uint8).reshape(height, width, 4)[..., :3]
    assert_same(shown, transformed(PHOTO, warmpix.Transform(resize=256)))

    page.get_by_role("button", name="Send again").click()
    page.evaluate(DROP, list(PHOTO))
    expect(page.locator(".badge")).to_have_text(["HIT", "MISS", "HIT"])
    expect(page.locator("#lookups")).to_contain_text("2 hits · 1 miss")
    expect(page.locator("#hit-rate")).to_have_text("66.7%")
    expect(page.locator("#occupancy")).to_have_text("37.5%")
    assert all(each.startswith(url) for each in asked)


def test_names_and_problems_are_shown_as_text(page, expect, serve):
    page.goto(serve())
    name = "<img src=x onerror=alert(1)>.jpg"
    pick(page, {name: b"<b>no image</b>", "cut.jpg": PHOTO[:900], "strip.jpg": jpeg(2, 9000, 1)})
    expect(page.locator(".badge")).to_have_count(1)
    expect(page.locator(".name")).to_have_text([name, "cut.jpg", "strip.jpg"])
    expect(page.locator(".card .error:visible")).to_contain_text(["not an image", "truncated"])
    refusal = {"code": "corrupt", "detail": "<b>markup</b>"}
    page.route("**/v1/decode*", lambda route: route.fulfill(status=422, json=refusal))
    pick(page, {"a.jpg": PHOTO})
    expect(page.locator(".card .error:visible")).to_contain_text(["<b>markup</b>"])
    serve.stop()
    expect(page.locator("#status")).to_have_text("The service cannot be reached.")


def test_it_asks_for_the_key_until_it_is_right(page, expect, serve):
    page.goto(serve("/prefix", api_key="secret"))
    expect(page.get_by_role("dialog")).to_be_visible()
    pick(page, {"photo.jpg": PHOTO})
    for key, note in [("wrong", "WARMPIX_API_KEY"), (" secret ", "refused")]:
        expect(page.locator("#login-note")).to_contain_text(note)
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
    expect(page.locator(".badge")).to_have_text(["MISS"])
    expect(page.locator("#bytes")).to_contain_text("1 image")
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert "secret" not in page.url
