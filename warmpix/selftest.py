"""A test decode and test resizes on an engine's own device, which leave its cache alone."""

import io
import math

import numpy as np
import PIL
from PIL import Image, features

from warmpix.device import Scratch
from warmpix.device.base import Bytes, aligned
from warmpix.engine.core import Core
from warmpix.engine.engine import Engine
from warmpix.errors import DeviceError
from warmpix.keys import Options, digest_of
from warmpix.transform.plan import make_plan
from warmpix.transform.spec import Filter, Transform

_TOLERANCE = {"nvjpeg": 8, "pynvjpeg": 8}  # their rounding is not Pillow's

# (height, width) before and after. Pillow's order of the two passes goes by shape and by version.
_RESIZES: list[tuple[tuple[int, int], tuple[int, int], Filter]] = [
    ((60, 90), (41, 37), "bilinear"),
    ((120, 30), (22, 23), "bilinear"),
    ((707, 7), (50, 5), "bicubic"),
    ((21, 30), (47, 53), "bicubic"),
    ((60, 90), (41, 37), "nearest"),
]


def pillow_problem() -> tuple[str, str] | None:
    """The cause and the remedy, if Pillow does not decode JPEGs as its own wheels do."""
    remedy = "install Pillow's own wheel: pip install --force-reinstall --only-binary :all: pillow"
    if not features.check_codec("jpg"):
        return "Pillow was built without JPEG support", remedy
    if not features.check_feature("libjpeg_turbo"):
        return "Pillow was built without libjpeg-turbo, whose pixels the GPU gives", remedy
    return None


def _noise(height: int, width: int) -> Bytes:
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def _difference(pixels: Bytes, expected: Image.Image) -> int:
    return int(np.abs(pixels - np.asarray(expected).astype(int)).max())


def _sample(side: int, subsampling: str) -> bytes:
    file = io.BytesIO()
    Image.fromarray(_noise(side, side)).save(file, "JPEG", quality=90, subsampling=subsampling)
    return file.getvalue()


def _decode(core: Core, data: bytes, pixels: Bytes) -> None:
    decoder, pillow = core.workshop.decoder, core.workshop.pillow
    if decoder is None:
        with (
            pillow.decode(data, Options()) as (decoded, _),
            Scratch(core.device, [pixels.size], pillow.stream) as (target,),
        ):
            core.transfers.upload(target, pixels.size, [0], [decoded.pixels], pillow.stream)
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


def _resize(core: Core, image: Bytes, size: tuple[int, int], filter: Filter) -> Bytes:
    stream, pixels = core.workshop.pillow.stream, np.zeros((*size, 3), np.uint8)
    spec, whole = Transform(resize=size, filter=filter), np.array([(0, 0, *image.shape[:2])])
    plan = make_plan(spec, whole[:, 2:], whole, np.zeros(1, bool))
    with Scratch(core.device, [aligned(image.size), pixels.size], stream) as (source, target):
        core.transfers.upload_array(source, image, stream)
        core.context.resampler.run(plan, spec, np.array([source]), np.array([target]), stream)
        core.transfers.download(pixels, target, stream)
    return pixels


def _check_decode(engine: Engine, core: Core) -> None:
    problem = pillow_problem()
    if problem and not features.check_codec("jpg"):
        raise DeviceError(f"the test decode failed: {'; '.join(problem)}")
    tolerance = _TOLERANCE.get(engine.decoder, 0)
    side = min(256, math.isqrt(engine.limits.pixels))  # enough for several thread blocks
    data = _sample(side, "4:4:4" if tolerance else "4:2:0")
    pixels = np.zeros((side, side, 3), np.uint8)
    _decode(core, data, pixels)
    if (worst := _difference(pixels, Image.open(io.BytesIO(data)))) > tolerance:
        raise DeviceError(
            f"the test decode failed: {engine.description} differs from Pillow by {worst} levels"
            + (f". {'; '.join(problem)}, or use decoder 'pillow'" if problem else "")
        )


def _check_resizes(core: Core) -> None:
    for shape, size, filter in _RESIZES:
        image = _noise(*shape)
        expected = Image.fromarray(image).resize(size[::-1], Image.Resampling[filter.upper()])
        if worst := _difference(_resize(core, image, size, filter), expected):
            raise DeviceError(
                f"the test resize failed: {filter} on {core.device.name} differs from Pillow "
                f"{PIL.__version__} by {worst} levels. That release may have changed its "
                'arithmetic; upgrade warmpix, or run: pip install "pillow>=11.3,<13.1"'
            )


def check(engine: Engine) -> None:
    """Raises a WarmpixError unless decoded and resized pixels are Pillow's. Blocks."""
    with engine._call() as core:
        _check_decode(engine, core)
        if core.device.has_kernels:  # else Pillow itself resizes
            _check_resizes(core)
