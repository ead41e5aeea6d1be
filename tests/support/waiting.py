"""Waiting for what another thread does."""

import time


def wait_until(condition, pause=0.005):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)
