"""A batch as a response: the tensor alone or with what became of each item, or its files."""

import base64
import math
from collections import Counter
from typing import Any, Literal

import numpy as np
from fastapi import Response

from warmpix.api.results import Result
from warmpix.api.store import Answer, HostArray
from warmpix.api.wire import split_files
from warmpix.core.admit import Admit
from warmpix.device.base import Ints
from warmpix.device.dtypes import name_of
from warmpix.frontends.arrangement import Arrangement
from warmpix.frontends.transform import Transform
from warmpix.pipeline.geometry import WINDOW, Geometry, is_known
from warmpix.service.bodies.responses import MEDIA_TYPES, BatchFormat, array_response
from warmpix.service.bodies.schemas import BatchAnswer, BatchItem, ImageResult
from warmpix.service.metrics import timed
from warmpix.service.threads import StoppableFile, in_thread

_BASE64_PIECE = 3 << 20  # encoding holds the GIL
_LONGEST_DETAIL = 256
_ITEM_BYTES = 400  # of a key and a geometry


def _write_base64(data: memoryview, file: StoppableFile) -> None:
    for start in range(0, len(data), _BASE64_PIECE):
        file.write(base64.b64encode(data[start : start + _BASE64_PIECE]))


class _Described:
    def __init__(
        self, results: list[Result], array: HostArray, table: Ints, spec: Transform
    ) -> None:
        self._results, self._array = results, array
        self._arrangement = Arrangement.of_array(spec, table[:, WINDOW], array.shape)
        self._geometry = Geometry(table, self._arrangement.canvases) if is_known(table) else None
        self._kept = [place for place, result in enumerate(results) if result.error is None]

    def _details(self) -> dict[int, tuple[str, str]]:
        """The skipped items' codes and messages, cut short: an array pads each to the longest."""
        errors = ((place, result.error) for place, result in enumerate(self._results))
        return {at: (error.code, str(error)[:_LONGEST_DETAIL]) for at, error in errors if error}

    def size_as(self, format: BatchFormat) -> int:
        """Estimates the response's size in bytes, for admission before it is built."""
        described = _ITEM_BYTES * len(self._results)
        if format == "json":
            return described + 4 * -(-self._array.nbytes // 3)
        described += 4 * _LONGEST_DETAIL * (len(self._results) - len(self._kept))
        mask = len(self._kept) * math.prod(self._arrangement.canvas or (0,))
        return described + mask + self._array.nbytes

    def archive(self) -> memoryview:
        details = self._details()
        arrays: dict[str, Any] = {
            "images": self._array.numpy(),
            "counts": self._arrangement.counts,
            "indices": np.array(self._kept, np.int64),
            "keys": np.array([self._results[place].key for place in self._kept], str),
            "skipped": np.array(list(details), np.int64),
            "skipped_codes": np.array([code for code, _ in details.values()], str),
            "skipped_details": np.array([detail for _, detail in details.values()], str),
        }
        with timed("render"):
            if self._geometry is not None:
                arrays |= self._geometry.arrays()
                if self._arrangement.canvas:
                    arrays["mask"] = self._geometry.mask()
            np.savez(file := StoppableFile(), **arrays)
        return file.getbuffer()

    def document(self, names: list[str | None]) -> memoryview:
        array, arrangement = self._array, self._arrangement
        items = [dict(item) for item in map(ImageResult.of, self._results, names)]
        columns = {} if self._geometry is None else self._geometry.arrays()
        for row, place in enumerate(self._kept):
            items[place] |= {
                "start": int(arrangement.starts[row]),
                "count": int(arrangement.counts[row]),
                "geometry": {name: values[row].tolist() for name, values in columns.items()}
                or None,
            }
        head = BatchAnswer(
            shape=list(array.shape),
            dtype=name_of(array.dtype),
            images=list(map(BatchItem.model_validate, items)),
            data="",
        )
        file = StoppableFile()
        with timed("render"):
            file.write(head.model_dump_json(exclude_none=True).removesuffix('"}').encode())
            _write_base64(array.data, file)
            file.write(b'"}')
        return file.getbuffer()


def _document_of_files(
    results: list[Result], names: list[str | None], files: list[memoryview]
) -> memoryview:
    file, remaining = StoppableFile(), iter(files)
    with timed("render"):
        file.write(b'{"images":[')
        for place, item in enumerate(map(ImageResult.of, results, names)):
            text = b"," * bool(place) + item.model_dump_json(exclude_none=True).encode()
            if item.error:
                file.write(text)
                continue
            file.write(text[:-1] + b',"data":"')
            _write_base64(next(remaining), file)
            file.write(b'"}')
        file.write(b"]}")
    return file.getbuffer()


async def files_response(
    answer: Answer, names: list[str | None], format: Literal["json", "frame"], admit: Admit
) -> Response:
    """Builds the response to `encode`. `admit` is asked for JSON, which is a copy."""
    results, array, sizes = answer
    assert isinstance(array, HostArray)
    assert sizes is not None
    if format == "frame":
        return array_response(Answer(results, array), format, {}, sizes=sizes.tolist())
    admit(_ITEM_BYTES * len(results) + 4 * -(-array.nbytes // 3))
    files = split_files(array.data, sizes.tolist())
    body = await in_thread(_document_of_files, results, names, files)
    return Response(body, media_type=MEDIA_TYPES[format])


async def batch_response(
    answer: Answer, names: list[str | None], spec: Transform, format: BatchFormat, admit: Admit
) -> Response:
    """Builds a batch's response. `admit` is asked for an archive or JSON, which is a copy."""
    results, array, table = answer
    assert array is not None
    assert table is not None
    shape = ",".join(map(str, array.shape))
    headers = {"X-Batch-Shape": shape, "X-Batch-Dtype": name_of(array.dtype)}
    if len(table) < len(results) and format != "frame":
        codes = {place: result.error.code for place, result in enumerate(results) if result.error}
        counts = Counter(codes.values())
        headers["X-Skipped"] = ",".join(map(str, codes))
        headers["X-Skipped-Codes"] = ",".join(f"{code}={count}" for code, count in counts.items())
    if format != "npz" and format != "json":
        return array_response(answer, format, headers)
    assert isinstance(array, HostArray)
    described = _Described(results, array, table, spec)
    admit(described.size_as(format))
    if format == "npz":
        body = await in_thread(described.archive)
    else:
        body = await in_thread(described.document, names)
    return Response(body, headers=headers, media_type=MEDIA_TYPES[format])
