"""A real `warmpix` process on a loopback port."""

import importlib.util
import io
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import psutil

ROOT = Path(__file__).parents[2]
IDLE = dict.fromkeys(
    ["requests_in_flight", "bytes_in_flight", "pixels_in_flight", "leased_entries"], 0
) | {"staging_slots_in_use": 0, "scratch_used_bytes": 0}


# `warmpix`, with the kernels as host C++ in the place of any device.
EMULATED = """
import sys
from tests.support.emulated import EmulatedDevice
from warmpix.cli import main
from warmpix.engine import engine
engine.open_device = lambda *args: EmulatedDevice()
sys.exit(main())
"""


def pixels(response):
    assert response.status_code == 200, response.text
    return np.load(io.BytesIO(response.content))


def problem(response, status, code):
    assert response.headers["content-type"] == "application/problem+json"
    body = response.json()
    assert (response.status_code, body["status"], body["code"]) == (status, status, code)
    return body["detail"]


def await_stats(http, **expected):
    deadline = time.monotonic() + 90
    while True:
        stats = http.get("/v1/stats").json()
        found = {name: stats[name] for name in expected}
        if found == expected:
            return
        assert time.monotonic() < deadline, found
        time.sleep(0.02)


def post_head(path, length):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode()


class Server:
    def __init__(self, *flags, command="serve", env=None, program=("-m", "warmpix")):
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, *program, command, "--port", "0", *map(str, flags)],
            cwd=ROOT,
            env={**os.environ, **(env or {})},
            stdout=self._log,
            stderr=self._log,
        )
        deadline = time.monotonic() + 120
        while not (found := re.search(r'listening on ([^\s"]+)["\n]', self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise RuntimeError(f"the server did not start:\n{self.log}")
            time.sleep(0.05)
        self.url = found[1]
        path = self.url.removeprefix("unix://") if self.url.startswith("unix") else None
        self.http = httpx.Client(
            base_url="http://localhost" if path else self.url,
            transport=httpx.HTTPTransport(uds=path),
            timeout=60,
            trust_env=False,
        )

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])

    def workers(self):
        """The processes that serve HTTP under --workers."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                found += [child] * ("workers.worker" in " ".join(child.cmdline()))
        return found

    def stats(self):
        return self.http.get("/v1/stats").json()

    def connect(self):
        """A bare socket, for what a well-behaved client cannot do."""
        return socket.create_connection(("127.0.0.1", self.port), 30)

    def await_stats(self, **expected):
        await_stats(self.http, **expected)

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.http.close()
        self.stop()
        self._log.close()


class Cluster(Server):
    """Three shards and two replicas, unless the flags say otherwise. Skips the test without Ray."""

    def __init__(self, *flags, env=None):
        if importlib.util.find_spec("ray") is None:
            import pytest

            pytest.skip("Ray is not installed")
        super().__init__("--shards", 3, *flags, command="cluster", env=env)


def start_server(kind, *flags, **more):
    """`kind` is a device or "emulated", and after a space perhaps "workers" or "cluster"."""
    device, _, form = kind.partition(" ")
    if device == "emulated":
        device, more["program"] = "cpu", ("-c", EMULATED)
    if form == "cluster":
        return Cluster("--device", device, *flags, **more)
    return Server("--device", device, "--workers", 2 if form else 0, *flags, **more)
