"""Files on the page at `/`, while the service is away, full or stuck."""

import re
from contextlib import contextmanager

import httpx

from tests.support.browser import pick, send_once
from tests.support.images import jpeg

DECODE = "**/v1/decode*"
FILES = {f"{number}.jpg": jpeg(number) for number in range(3)}


@contextmanager
def stalling_an_upload(page):
    """The first upload that the block causes gets no answer. Ends when that has begun."""
    held = []
    page.route(DECODE, lambda route: route.fallback() if held else held.append(route))
    yield
    while not held:
        page.wait_for_timeout(5)


def test_files_and_cards_outlast_a_restart(page, expect, serve):
    page.goto(url := serve())
    pick(page, {"first.jpg": jpeg(9)})
    expect(page.locator("#totals")).to_have_text("1 file: 1 decoded · 0 failed")
    serve.stop()
    page.get_by_role("button", name="Send again").click()
    pick(page, FILES)
    expect(page.locator("#wait")).to_contain_text("cannot be reached. first.jpg is sent again")
    expect(page.locator("#status")).to_contain_text("cannot be reached")
    expect(page.locator("#totals")).to_have_text("4 files: 0 decoded · 0 failed · 4 waiting")
    expect(page.locator(".badge")).to_have_text(["MISS", "HIT"])

    serve(port=httpx.URL(url).port, presets={"new": {"fit": 8}})
    expect(page.locator("#totals")).to_have_text("4 files: 4 decoded · 0 failed")
    expect(page.locator("#wait")).to_be_hidden()
    expect(page.locator(".card").last.locator(".badge")).to_have_text(["MISS", "HIT"] * 2)
    expect(page.locator("#preset option")).to_have_text(["None", "new"])


def test_files_wait_while_the_service_is_full(page, expect, serve):
    page.goto(serve())
    page.route(DECODE, lambda route: route.fulfill(status=429))
    pick(page, FILES)
    for _ in range(4):  # more than a file is tried after other faults
        page.wait_for_event("response", lambda response: response.status == 429)
    expect(page.locator("#wait")).to_contain_text("The service is full. 0.jpg")
    page.unroute(DECODE)
    expect(page.locator("#totals")).to_have_text("3 files: 3 decoded · 0 failed")


def test_files_wait_until_the_service_is_ready(page, expect, serve):
    page.goto(serve())
    sent, closed = [], {"status": 503, "json": {"detail": "the service is stopping"}}
    page.route("**/readyz", lambda route: route.fulfill(**closed))
    page.route(DECODE, lambda route: (sent.append(route), route.fulfill(**closed)))
    pick(page, FILES)
    for _ in range(2):
        page.wait_for_event("response", lambda response: response.url.endswith("readyz"))
    assert len(sent) == 1
    page.unroute(DECODE)
    page.unroute("**/readyz")
    expect(page.locator("#totals")).to_have_text("3 files: 3 decoded · 0 failed")


def test_a_file_that_keeps_failing_on_a_ready_service_fails_alone(page, expect, serve):
    page.goto(serve())
    send_once(page)
    page.route(DECODE, lambda route: route.abort(), times=3)
    pick(page, FILES)
    expect(page.locator("#totals")).to_have_text("3 files: 2 decoded · 1 failed")
    expect(page.locator(".failure p")).to_have_text(["0.jpg", "The service cannot be reached."])
    page.locator(".failure").get_by_role("button", name="Send again").click()
    expect(page.locator("#totals")).to_have_text("3 files: 3 decoded · 0 failed")
    expect(page.locator("#failed")).to_be_hidden()


def test_a_stuck_upload_is_reported_and_can_be_skipped(page, expect, serve):
    page.clock.install()
    page.goto(serve())
    pick(page, {"first.jpg": jpeg(9)})
    expect(page.locator("#totals")).to_have_text("1 file: 1 decoded · 0 failed")
    with stalling_an_upload(page):
        page.get_by_role("button", name="Send again").click()
    pick(page, FILES)
    page.clock.run_for(3000)
    expect(page.locator("#wait")).to_contain_text("first.jpg has had no answer for")
    expect(page.locator("#status")).to_contain_text("no answer for a file")

    page.get_by_role("button", name="Skip this file").click()
    expect(page.locator("#totals")).to_have_text("4 files: 3 decoded · 1 failed")
    card = page.locator(".card").last
    expect(card.locator(".badge")).to_have_text(["MISS", "HIT"])
    expect(card.locator(".error")).to_have_text("Skipped.")
    expect(page.locator("#status")).to_have_text(re.compile("^device cpu"))


def test_an_upload_that_stays_stuck_is_sent_again(page, expect, serve):
    page.clock.install()
    page.goto(serve())
    with stalling_an_upload(page):
        pick(page, FILES)
    page.clock.fast_forward(61_000)
    expect(page.locator("#totals")).to_have_text("3 files: 3 decoded · 0 failed")
