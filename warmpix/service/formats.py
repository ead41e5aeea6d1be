"""Results as responses. `deliver` blocks, so it is called on worker threads."""

import functools
import io
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from fastapi import Response
from numpy.typing import NDArray
from PIL import Image

from warmpix.api import wire
from warmpix.api.results import Result
from warmpix.api.tensors import Tensor
from warmpix.engine.answers import HEADROOM
from warmpix.engine.batching import Admit, admit_all
from warmpix.errors import InvalidArgumentError
from warmpix.service.schemas import ImageResult
from warmpix.service.sharing import Session

Format: TypeAlias = Literal["npy", "raw", "png", "jpeg", "json", "frame"]

MEDIA_TYPES: dict[Format, str] = {
    "npy": "application/x-npy",
    "raw": "application/octet-stream",
    "png": "image/png",
    "jpeg": "image/jpeg",
    "json": "application/json",
    "frame": "application/x-warmpix-frame",
}

LARGEST_JPEG_SIDE = 65500


class Array(Protocol):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int: ...

    def numpy(self, out: NDArray[Any] | None = None) -> NDArray[Any]: ...


class Delivery(NamedTuple):
    """How a client wants an array."""

    format: Format
    admit: Admit = admit_all
    session: Session | None = None
    returned: tuple[int, ...] = ()


def image_headers(result: Result) -> dict[str, str]:
    return {
        "X-Image-Key": str(result.key),
        "X-Cache": "HIT" if result.cached else "MISS",
        "X-Decoder": str(result.decoder),
        "X-Image-Shape": ",".join(map(str, result.shape or ())),
    }


def describe(result: Result) -> Response:
    body = ImageResult.of(result).model_dump_json(exclude_none=True)
    return Response(body, headers=image_headers(result), media_type=MEDIA_TYPES["json"])


def wrap(pixels: memoryview, result: Result, format: Format) -> Response:
    """npy or raw, from pixels that follow HEADROOM spare bytes. Does not block."""
    header = _npy_header("|u1", result.shape) if format == "npy" else b""
    body = pixels[HEADROOM - len(header) :]
    body[: len(header)] = header
    return Response(body, headers=image_headers(result), media_type=MEDIA_TYPES[format])


def frame(results: Sequence[Result]) -> Response:
    """One with no array."""
    line = wire.pack_line(results)
    return Response(
        line, headers={wire.LINE_LENGTH: str(len(line))}, media_type=MEDIA_TYPES["frame"]
    )


def deliver_batch(tensor: Array, results: Sequence[Result], delivery: Delivery) -> Response:
    headers = {"X-Batch-Shape": ",".join(map(str, tensor.shape))}
    if tensor.shape[0] < len(results) and delivery.format != "frame":
        headers["X-Skipped"] = ",".join(str(i) for i, result in enumerate(results) if result.error)
    return deliver(tensor, results, delivery, headers)


def deliver(
    tensor: Array, results: Sequence[Result], delivery: Delivery, headers: dict[str, str]
) -> Response:
    format = delivery.format
    body: bytes | memoryview
    if format == "frame":
        buffer = None
        if delivery.session and isinstance(tensor, Tensor):
            buffer = delivery.session.lend(tensor, delivery.returned)
        line = wire.pack_line(results, shape=tensor.shape, dtype=tensor.dtype.name, buffer=buffer)
        headers[wire.LINE_LENGTH] = str(len(line))
        body = line if buffer else _after(line, tensor)
    elif format in ("npy", "raw"):
        body = _after(
            _npy_header(tensor.dtype.str, tensor.shape) if format == "npy" else b"", tensor
        )
    else:
        body = _picture(tensor, format)
    return Response(body, headers=headers, media_type=MEDIA_TYPES[format])


@functools.lru_cache(4096)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    fields = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def _after(header: bytes, tensor: Array) -> memoryview:
    body = np.empty(len(header) + tensor.nbytes, np.uint8)
    body.data[: len(header)] = header
    tensor.numpy(body[len(header) :].view(tensor.dtype).reshape(tensor.shape))
    return body.data


def _picture(tensor: Array, format: Format) -> memoryview:
    if format == "jpeg" and max(tensor.shape) > LARGEST_JPEG_SIDE:
        raise InvalidArgumentError(f"a JPEG's sides are at most {LARGEST_JPEG_SIDE:,}; use png")
    file = io.BytesIO()
    options = {"compress_level": 1} if format == "png" else {"quality": 95}
    Image.fromarray(tensor.numpy()).save(file, format, **options)
    return file.getbuffer()
