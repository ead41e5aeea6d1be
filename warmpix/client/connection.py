"""HTTP to one server, with its failures turned into warmpix errors."""

import itertools
import json
import math
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import httpx
import numpy as np
from pydantic import SecretStr

from warmpix.api import wire
from warmpix.api.interrupts import checkpoint
from warmpix.api.result_table import ResultTable
from warmpix.device.base import Bytes
from warmpix.errors import (
    InvalidArgumentError,
    NotCachedError,
    ServerError,
    UnauthorizedError,
    detached,
    error_from,
)


class Frame(NamedTuple):
    results: ResultTable
    fields: dict[str, Any]
    payload: Bytes


class Connection:
    def __init__(self, url: str, timeout: float | None, key: SecretStr | None) -> None:
        self.url, self._timeout = url, timeout
        path = (
            url.removeprefix("unix:").removeprefix("//") if url.startswith(("unix:", "/")) else None
        )
        try:
            base = httpx.URL(
                "http://localhost" if path else url if "://" in url else f"http://{url}"
            )
        except httpx.InvalidURL as error:
            raise InvalidArgumentError(f"{url!r} is not a URL: {error}") from None
        self._http = httpx.Client(
            base_url=base,
            transport=httpx.HTTPTransport(uds=path) if path else None,
            timeout=timeout,
            headers={"Authorization": f"Bearer {key.get_secret_value()}"} if key else None,
            trust_env=base.host not in ("localhost", "127.0.0.1", "::1"),  # no proxy for those
        )

    @contextmanager
    def _exchange(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        """A server that is overloaded is asked again, until the timeout has passed."""
        deadline = time.monotonic() + (math.inf if self._timeout is None else self._timeout)
        try:
            for attempt in itertools.count():
                checkpoint()
                with self._http.stream(method, path, **options) as response:
                    if response.is_success:
                        yield response
                        return
                    refusal, asked = (
                        self._error_of(response),
                        response.headers.get("retry-after", ""),
                    )
                pause = (
                    int(asked) if asked.isdecimal() else 2**attempt
                ) * random.SystemRandom().uniform(1, 1.5)
                if response.status_code != 429 or time.monotonic() + pause > deadline:
                    raise detached(refusal)
                time.sleep(pause)
        except httpx.HTTPError as error:
            raise ServerError(f"no answer from {self.url}: {error!r}") from error

    def _error_of(self, response: httpx.Response) -> Exception:
        if response.status_code == 401:
            return UnauthorizedError(f"{self.url} wants its key, as api_key or WARMPIX_API_KEY")
        if response.request.method == "HEAD" and response.status_code == 404:
            return NotCachedError.of(response.url.path.rpartition("/")[2])
        body = response.read()
        try:
            problem = json.loads(body)
            return error_from(problem["code"], problem["detail"])
        except (ValueError, LookupError, TypeError):
            return ServerError(f"{self.url} answered {response.status_code}: {body[:200]!r}")

    def request(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self._exchange(method, path, **options) as response:
            response.read()
            return response

    def frame(self, method: str, path: str, params: dict[str, Any], **options: Any) -> Frame:
        """Reads the body straight into one writable array."""
        with self._exchange(
            method, path, params={**params, "format": "frame"}, **options
        ) as response:
            if wire.LINE_LENGTH not in response.headers:
                raise ServerError(f"{self.url} does not answer as a warmpix server does")
            length = response.headers.get("content-length")
            if length is None or "content-encoding" in response.headers:  # a proxy's doing
                body = np.frombuffer(bytearray(response.read()), np.uint8)
            else:
                body, at = np.empty(int(length), np.uint8), 0
                for chunk in response.iter_raw():
                    body.data[at : at + len(chunk)] = chunk
                    at += len(chunk)
        line = int(response.headers[wire.LINE_LENGTH])
        return Frame(*wire.unpack_line(body[:line].tobytes()), body[line:])

    def close(self) -> None:
        self._http.close()
