"""The page's status line, figures and chart. The browser's clock moves only when told to."""

import re
import signal

import httpx
import pytest

from tests.support.images import jpeg
from tests.support.server import Server

HEALTHY = re.compile("^device cpu")
STALE = re.compile("stale")
# Counts the page's polls that have ended, by the timer that each sets for the next.
COUNT_POLLS = """{
  const set = setTimeout;
  window.polls = 0;
  window.setTimeout = (call, delay) => ((polls += delay === 1000), set(call, delay));
}"""
BOX_OF = "(path) => (({ x, width, height }) => [x, x + width, height])(path.getBBox())"


class Watcher:
    def __init__(self, page, url):
        self._page = page
        page.clock.install(time=0)
        page.clock.pause_at(1_000_000)
        page.add_init_script(COUNT_POLLS)
        page.goto(url)
        self._await_poll(1)

    def _await_poll(self, number):
        while self._page.evaluate("polls") < number:
            self._page.wait_for_timeout(5)

    def poll(self, cause=None):
        """Lets a second pass, or calls `cause`, and waits for the poll to end."""
        number = self._page.evaluate("polls") + 1
        cause() if cause else self._page.clock.run_for(1000)
        self._await_poll(number)

    def poll_after(self, seconds):
        """As in a background tab, whose timers are held back."""
        self.poll(lambda: self._page.clock.fast_forward(1000 * seconds))

    def box(self, name):
        """Its left and right in seconds from the chart's left, and its share of the height."""
        return pytest.approx(self._page.locator(f"#chart-{name}").evaluate(BOX_OF), abs=0.01)


def decode(url, times):
    with httpx.Client(base_url=url, trust_env=False) as http:
        for _ in range(times):
            http.post("v1/decode", content=jpeg(0)).raise_for_status()


def test_a_frozen_service_is_reported_and_stays_on_the_chart(page, expect):
    with Server("--device", "cpu", "--cache-size", "1MiB") as server:
        watcher, status = Watcher(page, server.url), page.locator("#status")
        decode(server.url, 8)
        watcher.poll()
        expect(page.locator("#hits-now")).to_contain_text("7 hits/s")
        server.process.send_signal(signal.SIGSTOP)
        try:
            page.clock.run_for(3000)
            expect(status).to_have_text(HEALTHY)
            page.clock.run_for(1000)
            expect(status).to_contain_text("The service does not answer. The figures are from")
            expect(page.locator("#stats")).to_have_class(STALE)
            expect(page.locator("#legend")).not_to_contain_text(re.compile(r"\d"))
            watcher.poll(lambda: page.clock.run_for(12_000))  # it gives that request up
            page.clock.run_for(4000)
        finally:
            watcher.poll(lambda: server.process.send_signal(signal.SIGCONT))
        expect(status).to_have_text(HEALTHY)
        expect(page.locator("#stats")).not_to_have_class(STALE)
        expect(page.locator("#outages")).to_be_visible()
        assert watcher.box("outages") == [40, 60, 1]
        assert watcher.box("hits") == [39, 40, 0.7]
        watcher.poll_after(50)
        assert watcher.box("outages") == [0, 10, 1]
        watcher.poll_after(11)
        expect(page.locator("#outages")).to_be_hidden()


def test_the_chart_has_a_scale_and_spans_60_seconds(page, expect, serve):
    url = serve()
    watcher, top = Watcher(page, url), page.locator("#chart-top")
    decode(url, 30)
    watcher.poll_after(2)
    expect(top).to_have_text("20/s")
    assert watcher.box("misses") == [58, 60, 15 / 20]
    assert watcher.box("hits") == [58, 60, 14.5 / 20]
    watcher.poll_after(57)
    expect(top).to_have_text("20/s")
    watcher.poll_after(4)
    expect(top).to_have_text("1/s")
    expect(page.locator("#outages")).to_be_hidden()


def test_a_stopped_service_is_reported(page, expect, serve):
    watcher = Watcher(page, serve())
    serve.stop()
    watcher.poll()
    expect(page.locator("#status")).to_contain_text("The service cannot be reached.")
    assert watcher.box("outages") == [59, 60, 1]


def test_a_service_that_answers_may_still_be_unhealthy(page, expect, serve):
    url = serve()
    watcher, status = Watcher(page, url), page.locator("#status")
    fault = {"code": "device_fault", "detail": "the GPU has failed"}
    page.route("**/healthz", lambda route: route.fulfill(status=503, json=fault))
    watcher.poll()
    expect(status).to_have_text("The service is unhealthy: the GPU has failed")
    stats = httpx.get(f"{url}v1/stats", trust_env=False).json()
    stats |= {"shards_up": 1, "shards": [{"up": True}, {"up": False}]}
    page.route("**/v1/stats", lambda route: route.fulfill(json=stats))
    watcher.poll()
    expect(status).to_have_text("Shards that answer: 1 of 2.")


def test_only_none_and_all_are_shown_as_0_and_100_percent(page, expect, serve):
    url = serve()
    watcher, stats = Watcher(page, url), httpx.get(f"{url}v1/stats", trust_env=False).json()
    page.route("**/v1/stats", lambda route: route.fulfill(json=stats))
    for hits, shown in [(99_996, ">99.9%"), (100_000, "100.0%"), (4, "<0.1%"), (0, "0.0%")]:
        stats.update(hits=hits, misses=100_000 - hits)
        watcher.poll()
        expect(page.locator("#hit-rate")).to_have_text(shown)
