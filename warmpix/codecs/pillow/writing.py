"""Saves arrays through Pillow."""

import io
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO

import numpy as np
from PIL import Image

from warmpix.codecs.jpeg.format import JpegFormat, refusal_of
from warmpix.core.images import ADDRESS, shape_of
from warmpix.core.segments import Segment
from warmpix.core.threads import ThreadPool
from warmpix.device.base import Bytes, Ints, Stream, View
from warmpix.device.host import as_array
from warmpix.errors import InvalidArgumentError


def can_hold(format: str, channels: int) -> bool:
    return format != "jpeg" or channels in (1, 3)


def image_to_save(pixels: Bytes, format: str) -> Image.Image:
    """Returns height x width x channels as L, LA, RGB or RGBA. A palette's indices become L."""
    if format == "jpeg" and (refusal := refusal_of(*pixels.shape)):
        raise InvalidArgumentError(refusal)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def save_jpeg(pixels: Bytes, format: JpegFormat, file: IO[bytes]) -> None:
    """Writes the file that the kernels' encoder reproduces."""
    image = image_to_save(pixels, "jpeg")
    subsampling = format.subsampling if image.mode == "RGB" else "4:4:4"  # or grey's header has it
    image.save(file, "JPEG", quality=format.quality, subsampling=subsampling)


def _jpeg_of(pixels: Bytes, format: JpegFormat) -> bytes:
    """Saves to a descriptor if the process's limits allow, as only then other threads can run."""
    with (
        suppress(OSError),
        Segment.new("warmpix-jpeg") as segment,
        open(segment.descriptor, "w+b", buffering=0, closefd=False) as file,
    ):
        save_jpeg(pixels, format, file)
        file.seek(0)
        if (data := file.readall()).endswith(b"\xff\xd9"):  # Pillow overlooks a short write
            return data
    save_jpeg(pixels, format, memory := io.BytesIO())
    return memory.getvalue()


class PillowEncoder:
    """Encodes images in host memory, on up to `threads` threads."""

    def __init__(self, threads: int, checkpoint: Callable[[], None]) -> None:
        self._threads, self._checkpoint = threads, checkpoint

    def encode(self, images: Ints, formats: Sequence[JpegFormat], stream: Stream) -> list[bytes]:
        """Returns a file for each image. Blocks."""
        arrays = [
            as_array(View(image[ADDRESS], shape_of(image), np.dtype(np.uint8)))
            for image in images.tolist()
        ]
        if len(arrays) == 1:
            return [_jpeg_of(arrays[0], formats[0])]
        pool, files = ThreadPool("encode", self._threads, keep_idle=False), []
        try:
            for future in [
                pool.submit(_jpeg_of, *one) for one in zip(arrays, formats, strict=True)
            ]:
                files.append(future.result())
                self._checkpoint()
        finally:
            pool.shutdown(cancel_futures=True)  # and waits, as they read the caller's memory
        return files
