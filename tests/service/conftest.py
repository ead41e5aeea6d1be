"""Headless Chromium, and a service for it to visit."""

import re
import shutil
import socket
import threading
from contextlib import ExitStack, contextmanager

import pytest
import uvicorn
from fastapi import FastAPI

from warmpix.service.app import create_app
from warmpix.settings import ServiceSettings

BLOCKED = re.compile("Security Policy|TrustedHTML")


@contextmanager
def serving(app, port):
    with socket.create_server(("127.0.0.1", port)) as listener:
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

    def start(prefix="", cache_size="1MiB", port=0, **settings):
        app = inner = create_app(open_engine("cpu", cache_size), ServiceSettings.load(**settings))
        if prefix:
            app = FastAPI(lifespan=inner.router.lifespan_context)
            app.mount(prefix, inner)
        return f"{stack.enter_context(serving(app, port))}{prefix}/"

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
        page.on("console", lambda line: BLOCKED.search(line.text) and faults.append(line))
        yield page
    assert not faults
