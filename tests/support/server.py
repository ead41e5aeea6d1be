"""A real `warmpix` process on a loopback port."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

ROOT = Path(__file__).parents[2]


class Server:
    def __init__(self, *flags, command="serve", env=None):
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-m", "warmpix", command, "--port", "0", *map(str, flags)],
            cwd=ROOT,
            env={**os.environ, **(env or {})},
            stdout=self._log,
            stderr=self._log,
        )
        deadline = time.monotonic() + 120
        while not (found := re.search(r"listening on (\S+)\n", self.log)):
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

    def stats(self):
        return self.http.get("/v1/stats").json()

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
