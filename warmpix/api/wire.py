"""The `frame` format, in which the service answers warmpix.Client.

A frame is one line of JSON, padded to a multiple of 64 bytes, and then the array's bytes. When
the array went to shared memory, the line names the buffer instead, and nothing follows. The
array of /v1/encode is its files, one after another, and the line has their sizes.
"""

import base64
import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from warmpix.api.result_table import FACTS, ResultTable
from warmpix.api.results import Result
from warmpix.cache.columns import KEY_WORDS
from warmpix.device.base import Ints
from warmpix.errors import WarmpixError, error_from
from warmpix.pipeline.geometry import PAIRS
from warmpix.sources.keys import Key

LINE_LENGTH = "X-Frame-Line"
COLUMNS = "X-Frame-Columns"  # says that the client reads results as columns, as it must
SESSION = "X-Share-Session"
RETURNED = "X-Share-Returned"  # loans that the client has finished with, as 1,2,3
FILES = "X-Share-Files"  # the number of a segment, and the sizes of the files in it, with commas
UPLOAD_SEGMENTS = 16  # of a session
MOST_SHARED_FILES = 4096  # so that their sizes fit a request's head
REQUEST_FIELD = "request"  # the multipart field that holds the JSON


def _describe(error: WarmpixError) -> tuple[str, str]:
    return error.code, str(error)


def _pack(table: Ints, dtype: str) -> str:
    """Encodes a table as base64, which is ten times as quick to write and read as a list."""
    return base64.b64encode(table.astype(dtype).tobytes()).decode()


def _unpack(text: str, dtype: str, *shape: int) -> Ints:
    return np.frombuffer(base64.b64decode(text), dtype).astype(np.int64).reshape(-1, *shape)


def pack_geometry(table: Ints) -> str:
    return _pack(table, "<i4")


def unpack_geometry(text: str) -> Ints:
    return _unpack(text, "<i4", len(PAIRS), 2)


def split_files(joined: memoryview, sizes: Sequence[int]) -> list[memoryview]:
    """Takes apart what `encode` answers with."""
    ends = list(itertools.accumulate(sizes))
    return [joined[end - size : end] for size, end in zip(sizes, ends, strict=True)]


def pack_line(results: Sequence[Result], **fields: Any) -> bytes:
    """Writes a frame's line. All results are in "columns", and those that failed in "results".

    Their channels are a member of their own, which is left out if all have three.
    """
    keys, facts, decoders, failures = ResultTable.of(results)
    fields["columns"] = _pack(keys, "<i8"), _pack(facts[:, :-1], "<i4"), decoders, list(failures)
    if (facts[:, -1] != 3).any():
        fields["channels"] = _pack(facts[:, -1], "<i4")
    line = json.dumps({"results": [*failures.values()], **fields}, default=_describe).encode()
    return line + b" " * (-(len(line) + 1) % 64) + b"\n"


def unpack_line(line: bytes) -> tuple[ResultTable, dict[str, Any]]:
    fields = json.loads(line)
    results = [
        Result(key and Key(key), shape, cached, decoder, stored, error and error_from(*error))
        for key, shape, cached, decoder, stored, error in fields.pop("results")
    ]
    keys, facts, decoders, failed = fields.pop("columns")
    facts = _unpack(facts, "<i4", len(FACTS) - 1)
    channels = (
        _unpack(fields["channels"], "<i4") if "channels" in fields else np.full(len(facts), 3)
    )
    tables = _unpack(keys, "<i8", KEY_WORDS), np.column_stack((facts, channels))
    return ResultTable(*tables, decoders, dict(zip(failed, results, strict=True))), fields
