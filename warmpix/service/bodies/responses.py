"""A store's answers as responses. Pixels are copied only to be encoded as a picture."""

import functools
import io
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
from fastapi import Response
from starlette.types import Receive, Scope, Send

from warmpix.api import wire
from warmpix.api.results import Result
from warmpix.api.store import Answer, HostArray, SharedArray
from warmpix.codecs.jpeg.format import JpegFormat
from warmpix.codecs.pillow.writing import image_to_save, save_jpeg
from warmpix.device.dtypes import name_of
from warmpix.errors import InvalidArgumentError
from warmpix.frontends.transform import Transform
from warmpix.service.bodies.schemas import ImageResult
from warmpix.service.metrics import timed
from warmpix.service.threads import StoppableFile, in_thread

Format: TypeAlias = Literal["npy", "raw", "png", "jpeg", "json", "frame"]
BatchFormat: TypeAlias = Literal["npy", "npz", "raw", "json", "frame"]

MEDIA_TYPES: dict[Format | BatchFormat, str] = {
    "npy": "application/x-npy",
    "npz": "application/x-npz",
    "raw": "application/octet-stream",
    "png": "image/png",
    "jpeg": "image/jpeg",
    "json": "application/json",
    "frame": "application/x-warmpix-frame",
}


class _Prefixed(Response):
    """Sends `prefix` before its body, without joining them."""

    def __init__(self, prefix: bytes, body: memoryview, headers: dict[str, str], kind: str) -> None:
        length = {"Content-Length": str(len(prefix) + len(body))}
        super().__init__(body, headers=headers | length, media_type=kind)
        self._prefix = prefix

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": self._prefix, "more_body": True})
        await send({"type": "http.response.body", "body": self.body})


def check_format(spec: Transform, format: Format) -> None:
    """Raises unless `format` can carry one image under this transform."""
    if format in ("png", "jpeg") and not spec.gives_pictures:
        raise InvalidArgumentError(
            f"format {format} takes one image of uint8, not BGR, with its channels last; "
            "this transform needs npy or raw"
        )


def image_headers(result: Result) -> dict[str, str]:
    return {
        "X-Image-Key": str(result.key),
        "X-Cache": "HIT" if result.cached else "MISS",
        "X-Decoder": str(result.decoder),
        "X-Image-Shape": ",".join(map(str, result.shape or ())),
    }


async def image_response(
    answer: Answer, format: Format, jpeg: JpegFormat | None, more: dict[str, str] | None = None
) -> Response:
    """Answers with one image. `more` are further headers."""
    (result,), array, _ = answer
    headers = image_headers(result) | (more or {})
    body: str | memoryview
    if array is None:
        body = ImageResult.of(result).model_dump_json(exclude_none=True)
    elif format in ("png", "jpeg") and isinstance(array, HostArray):
        body = array.data if array.is_of_files else await in_thread(_picture, array, jpeg)
    else:
        headers["X-Image-Dtype"] = name_of(array.dtype)
        return array_response(answer, format, headers)
    return Response(body, headers=headers, media_type=MEDIA_TYPES[format])


def results_response(results: Sequence[Result]) -> Response:
    """Answers with results alone, in the frame format."""
    line = wire.pack_line(results)
    return Response(
        line, headers={wire.LINE_LENGTH: str(len(line))}, media_type=MEDIA_TYPES["frame"]
    )


def array_response(
    answer: Answer, format: Format, headers: dict[str, str], **more: object
) -> Response:
    """Answers with an array. `more` are further members for a frame's line."""
    results, array, table = answer
    assert array is not None
    prefix, kind = b"", MEDIA_TYPES[format]
    if format == "npy":
        prefix = _npy_header(array.dtype, array.shape)
    elif format == "frame":
        loan = array.loan if isinstance(array, SharedArray) else None
        fields = {"shape": array.shape, "dtype": name_of(array.dtype), "buffer": loan}
        if table is not None:
            fields["geometry"] = wire.pack_geometry(table)
        prefix = wire.pack_line(results, **fields, **more)
        headers[wire.LINE_LENGTH] = str(len(prefix))
    if isinstance(array, SharedArray):
        return Response(prefix, headers=headers, media_type=kind)
    if len(prefix) > array.headroom:
        return _Prefixed(prefix, array.data, headers, kind)
    body = array.memory[array.headroom - len(prefix) :]
    if prefix:
        body[: len(prefix)] = prefix
    return Response(body, headers=headers, media_type=kind)


@functools.lru_cache(4096)
def _npy_header(dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    fields = {"descr": np.lib.format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def _picture(array: HostArray, jpeg: JpegFormat | None) -> memoryview:
    """Saves pixels as that JPEG file, or else as PNG."""
    file = StoppableFile()
    with timed("render"):
        if jpeg:
            save_jpeg(array.numpy(), jpeg, file)
        else:
            image_to_save(array.numpy(), "png").save(file, "png", compress_level=1)
    return file.getbuffer()
