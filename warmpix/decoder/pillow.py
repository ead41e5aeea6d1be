"""Decoding on the CPU. Pillow is the reference, so this is right by definition."""

import hashlib
import io

from PIL import ExifTags, Image, ImageFile, JpegImagePlugin

from warmpix.decoder.limits import Limits
from warmpix.decoder.outline import SIGNATURE, Outline, outline
from warmpix.errors import (
    CorruptImageError,
    NotAnImageError,
    SourceError,
    TruncatedImageError,
    UnsupportedImageError,
)

# Not all that Pillow opens: some of its readers run other programs, and few see hostile input.
_OTHER_FORMATS = ("PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_END_MARKER = b"\xff\xd9"
_FILLER = hashlib.shake_128().digest(256).replace(b"\xff", b"\x7f")
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def decode(data: bytes, exif: bool, limits: Limits) -> Image.Image:
    """An RGB image, turned upright if `exif`. Bad input raises a SourceError."""
    try:
        image = (
            _load_jpeg(data, limits) if data.startswith(SIGNATURE) else _load_other(data, limits)
        )
        if exif:
            image = upright(image, _orientation(image))
        return image if image.mode == "RGB" else image.convert("RGB")
    except (SourceError, MemoryError):
        raise
    except Exception as error:  # Pillow's readers raise nearly every built-in type on bad input
        if "truncated" in str(error).lower():
            raise TruncatedImageError(f"the file is truncated: {error}") from None
        raise CorruptImageError(f"the image is corrupt: {error}") from None


def upright(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_TRANSPOSES[orientation]) if orientation in _TRANSPOSES else image


def jpeg_orientation(data: bytes) -> int:
    """The EXIF or XMP orientation, 1 to 8, read without decoding. 0 if Pillow refuses the file."""
    try:
        return _orientation(JpegImagePlugin.JpegImageFile(io.BytesIO(data)))
    except Exception:
        return 0


def _orientation(image: Image.Image) -> int:
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
        return int(value) if value in _TRANSPOSES else 1
    except Exception:
        return 1  # unreadable metadata counts as upright


def _load(image: ImageFile.ImageFile, limits: Limits) -> Image.Image:
    # The readers are called directly, since Image.open would apply Pillow's process-wide limit.
    limits.check_pixels(*image.size)
    image.load()
    return image


def _load_jpeg(data: bytes, limits: Limits) -> Image.Image:
    found = outline(data, limits)
    if found.ended:
        return _load(JpegImagePlugin.JpegImageFile(io.BytesIO(data)), limits)
    image = _load_unended_jpeg(data, found, limits)
    if image is None:
        place = "its image data" if found.scans else "its header"
        raise TruncatedImageError(
            f"the JPEG is truncated: it ends within {place}, at byte {len(data):,}"
        )
    return image


def _load_unended_jpeg(data: bytes, found: Outline, limits: Limits) -> Image.Image | None:
    """The picture if only the end marker is missing, else None.

    Given a marker, libjpeg fills in whatever is missing without a word. So the file is decoded
    twice, with different bytes before the marker: if they change the picture, they were needed.
    """
    if not (found.scans and found.has_every_scan() and found.reaches_last_interval(data)):
        return None
    body = data[: found.scans[-1].end].rstrip(b"\xff")
    image, other = (
        _load(JpegImagePlugin.JpegImageFile(io.BytesIO(body + filler + _END_MARKER)), limits)
        for filler in (b"", _FILLER)
    )
    return image if image.tobytes() == other.tobytes() else None


def _load_other(data: bytes, limits: Limits) -> Image.Image:
    Image.init()
    for name in _OTHER_FORMATS:
        reader, accepts = Image.OPEN.get(name, (None, None))
        if reader and accepts and (verdict := accepts(data[:16])):
            if isinstance(verdict, str):
                raise UnsupportedImageError(verdict)
            return _load(reader(io.BytesIO(data), ""), limits)
    if SIGNATURE.startswith(data):
        raise TruncatedImageError("the JPEG is truncated: it ends within its signature")
    if data.startswith(SIGNATURE[:2]):
        raise CorruptImageError("the JPEG is corrupt: no marker follows its start marker")
    raise NotAnImageError(
        f"not an image in a supported format (JPEG, {', '.join(_OTHER_FORMATS)}): "
        f"it starts with {data[:16]!r}"
    )
