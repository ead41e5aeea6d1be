"""A test decode on an engine's own decoder and device, which leaves its cache alone."""

import io
import math

import numpy as np
from PIL import Image

from warmpix.device import Scratch
from warmpix.device.base import Bytes
from warmpix.engine.core import Core
from warmpix.engine.engine import Engine
from warmpix.errors import DeviceError
from warmpix.keys import digest_of

_TOLERANCE = {"nvjpeg": 8, "pynvjpeg": 8}  # their rounding is not Pillow's


def _sample(side: int, subsampling: str) -> bytes:
    noise = np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).save(file, "JPEG", quality=90, subsampling=subsampling)
    return file.getvalue()


def _decode(core: Core, data: bytes, pixels: Bytes) -> None:
    decoder, pillow = core.workshop.decoder, core.workshop.pillow
    if decoder is None:
        image, _ = pillow.decode(data, True, core.limits)
        with Scratch(core.device, [pixels.size], pillow.stream) as (target,):
            core.transfers.upload_array(target, np.array(image), pillow.stream)
            core.transfers.download(pixels, target, pillow.stream)
        return
    with decoder.open([data], digests=True, exif=True, eager=False) as batch:
        if batch.digests() != [digest_of(data)]:
            raise DeviceError("the test decode failed: the GPU's hash of the file is wrong")
        rounds, doubts = batch.plan([0])
        with Scratch(core.device, [pixels.size], batch.stream) as targets:
            if not doubts:
                batch.decode(rounds[0], targets)
                doubts = batch.verdicts(rounds[0], batch.stream.record())
            if doubts:
                raise DeviceError(f"the test decode failed: the file was declined as {doubts[0]}")
            core.transfers.download(pixels, targets[0], batch.stream)


def check(engine: Engine) -> None:
    """Raises a WarmpixError unless the pixels are Pillow's. Blocks."""
    tolerance = _TOLERANCE.get(engine.decoder, 0)
    side = min(256, math.isqrt(engine.limits.pixels))  # enough for several thread blocks
    data = _sample(side, "4:4:4" if tolerance else "4:2:0")
    expected = np.asarray(Image.open(io.BytesIO(data)))
    pixels = np.zeros_like(expected)
    with engine._call() as core:
        _decode(core, data, pixels)
    if (worst := np.abs(pixels - expected.astype(int)).max()) > tolerance:
        raise DeviceError(
            f"the test decode failed: {engine.description} differs from Pillow by {worst} levels"
        )
