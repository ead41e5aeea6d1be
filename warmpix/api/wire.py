"""The `frame` format, in which the service answers warmpix.Client.

A frame is one line of JSON, padded to a multiple of 64 bytes, and then the array's bytes. When
the array went to shared memory, the line names the buffer instead, and nothing follows.
"""

import base64
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from warmpix.api.keys import Key
from warmpix.api.results import Result
from warmpix.device.base import Ints
from warmpix.errors import WarmpixError, error_from
from warmpix.transform.geometry import PAIRS

LINE_LENGTH = "X-Frame-Line"
SESSION = "X-Share-Session"
RETURNED = "X-Share-Returned"  # loans that the client has finished with, as 1,2,3
FILES = "X-Share-Files"  # the number of an inbox, and the sizes of the files in it, with commas
INBOXES = 16  # of a session
MOST_SHARED_FILES = 4096  # so that their sizes fit a request's head
REQUEST_FIELD = "request"  # the multipart field that holds the JSON


def _describe(error: WarmpixError) -> tuple[str, str]:
    return error.code, str(error)


def pack_geometry(table: Ints) -> str:
    """A list of its numbers would take ten times as long to write and to read."""
    return base64.b64encode(table.astype("<i4").tobytes()).decode()


def unpack_geometry(text: str) -> Ints:
    return np.frombuffer(base64.b64decode(text), "<i4").astype(np.int64).reshape(-1, len(PAIRS), 2)


def pack_line(results: Sequence[Result], **fields: Any) -> bytes:
    line = json.dumps({"results": results, **fields}, default=_describe).encode()
    return line + b" " * (-(len(line) + 1) % 64) + b"\n"


def unpack_line(line: bytes) -> tuple[list[Result], dict[str, Any]]:
    fields = json.loads(line)
    return [
        Result(
            key and Key(key),
            shape and tuple(shape),
            cached,
            decoder,
            stored,
            error and error_from(*error),
        )
        for key, shape, cached, decoder, stored, error in fields.pop("results")
    ], fields
