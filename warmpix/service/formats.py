"""Device arrays as response bodies. All of this blocks, so it runs on worker threads."""

import io
from typing import Literal, TypeAlias

import numpy as np
from PIL import Image

from warmpix.engine.arrays import Tensor
from warmpix.errors import InvalidArgumentError

Format: TypeAlias = Literal["npy", "raw", "png", "jpeg", "json"]

MEDIA_TYPES: dict[Format, str] = {
    "npy": "application/x-npy",
    "raw": "application/octet-stream",
    "png": "image/png",
    "jpeg": "image/jpeg",
    "json": "application/json",
}

_LARGEST_JPEG_SIDE = 65500


def _npy_header(tensor: Tensor) -> bytes:
    header = io.BytesIO()
    fields = {"descr": tensor.dtype.str, "fortran_order": False, "shape": tensor.shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


def encode(tensor: Tensor, format: Format) -> memoryview:
    if format in ("npy", "raw"):
        header = _npy_header(tensor) if format == "npy" else b""
        body = np.empty(len(header) + tensor.nbytes, np.uint8)
        body.data[: len(header)] = header
        tensor.numpy(body[len(header) :].view(tensor.dtype).reshape(tensor.shape))
        return body.data
    if format == "jpeg" and max(tensor.shape) > _LARGEST_JPEG_SIDE:
        raise InvalidArgumentError(f"a JPEG's sides are at most {_LARGEST_JPEG_SIDE:,}; use png")
    file = io.BytesIO()
    options = {"compress_level": 1} if format == "png" else {"quality": 95}
    Image.fromarray(tensor.numpy()).save(file, format, **options)
    return file.getbuffer()
