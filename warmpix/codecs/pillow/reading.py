"""From a file to an image. Pillow is the reference, but for deep greyscale that becomes RGB.

`decode` sets Pillow's global switches, so it belongs in a worker process.
"""

import hashlib
import io
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from PIL import ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin, TiffImagePlugin

from warmpix.codecs.jpeg.outline import Outline, outline
from warmpix.codecs.limits import Limits
from warmpix.codecs.pillow import greyscale, unchanged, webp
from warmpix.codecs.pillow.formats import format_of, is_cut
from warmpix.codecs.pillow.worker import ALPHA_DROPPED, HIGH_BYTE_ONLY
from warmpix.device.base import Bytes
from warmpix.errors import (
    CorruptImageError,
    TooLargeError,
    TruncatedImageError,
    UnsupportedImageError,
    WarmpixError,
    as_resource_error,
)
from warmpix.sources.keys import Options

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


class Picture(NamedTuple):
    image: Image.Image
    losses: tuple[str, ...] = ()  # what the file had and the image has not, for the statistics


def decode(data: bytes, options: Options, limits: Limits) -> Picture:
    """Decodes a file with all options but `store_size`. Bad input raises a SourceError."""
    ImageFile.LOAD_TRUNCATED_IMAGES = options.allow_truncated
    Image.MAX_IMAGE_PIXELS = limits.pixels  # for readers that take memory while they open a file
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    format = format_of(data)
    if options.allow_truncated and format == "HEIC" and is_cut(format, data):
        raise _truncated(format, data)  # its reader would give a black picture
    try:
        if format == "JPEG":
            image = _load_jpeg(data, options, limits)
        else:
            image = _open(format, data)
            if options.unchanged:
                unchanged.check_depth(image)
            _load(image, limits)  # TIFF's and HEIC's readers turn it upright
        losses, orientation = _losses(image, options), _orientation(image) if options.exif else 1
        if options.unchanged:
            return Picture(upright(unchanged.as_bytes(image), orientation), losses)
        if (bits := greyscale.bits_of(image)) > 8:
            image = greyscale.unchanged_bytes(image) if bits > 16 else greyscale.high_byte(image)
        return Picture(_as_rgb(upright(image, orientation), options), losses)
    except WarmpixError:
        raise
    except Exception as error:  # Pillow's readers raise nearly every built-in type on bad input
        raise as_resource_error(error) or _explained(error, format, data, limits) from None


def decode_in_place(
    data: bytes, options: Options, limits: Limits, room: Callable[[tuple[int, int, int]], Bytes]
) -> tuple[Bytes, tuple[str, ...]] | None:
    """Decodes a file into the array that `room` gives for its shape, if that needs no copy.

    Returns the pixels and the losses of `decode`, or None for a file that is left to that.
    """
    if (still := webp.still_of(data)) is None:
        return None
    Image.MAX_IMAGE_PIXELS = limits.pixels
    try:
        size, has_alpha, losses = still.bare_size, False, tuple[str, ...]()
        if size is None:  # opening clears two canvases, which takes a fifteenth of a decode's time
            image = _open("WEBP", data)
            size, has_alpha, losses = image.size, image.mode == "RGBA", _losses(image, options)
            if (has_alpha and options.background) or (options.exif and _orientation(image) != 1):
                return None
        limits.check_pixels(*size)
        pixels = room((size[1], size[0], 4 if has_alpha and options.unchanged else 3))
        webp.decode_into(still.file, pixels)
    except Exception:  # `decode` says why
        return None
    return pixels, losses


def _explained(error: Exception, format: str, data: bytes, limits: Limits) -> WarmpixError:
    # Pillow's own words come first. What follows them may be a piece of the file.
    words = re.split(r"[^A-Za-z_. ]|\bb['\"]", str(error))[0].strip() or type(error).__name__
    if isinstance(error, Image.DecompressionBombError):
        return TooLargeError(f"the image has more pixels than max_pixels, {limits.pixels:,}")
    if "MAX_TEXT" in str(error):
        return TooLargeError(
            f"the PNG's text chunks unpack to more than {PngImagePlugin.MAX_TEXT_MEMORY:,} bytes"
        )
    if re.search("(?i)truncated|not enough|reached EOF", words) or is_cut(format, data):
        return _truncated(format, data)
    return CorruptImageError(f"the image is corrupt: {words}")


def _truncated(format: str, data: bytes) -> WarmpixError:
    return TruncatedImageError(f"the {format} is truncated: it ends at byte {len(data):,}")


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
    except Exception as error:
        if as_resource_error(error):
            raise
        return 1  # unreadable metadata counts as upright


def _losses(image: Image.Image, options: Options) -> tuple[str, ...]:
    keeps_alpha = options.background or (options.unchanged and image.mode in ("LA", "RGBA"))
    found = {
        ALPHA_DROPPED: image.has_transparency_data and not keeps_alpha,
        HIGH_BYTE_ONLY: 8 < greyscale.bits_of(image) <= 16 and not options.unchanged,
    }
    with suppress(Exception):  # a GIF's later frames may be damaged
        found["first_frame_only"] = getattr(image, "is_animated", False)
    return tuple(kind for kind, lost in found.items() if lost)


def _as_rgb(image: Image.Image, options: Options) -> Image.Image:
    if options.background and image.has_transparency_data:
        behind = Image.new("RGBA", image.size, (*options.background, 255))
        image = Image.alpha_composite(behind, image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _open(format: str, data: bytes) -> Image.Image:
    """Opens a file by its format's own reader, since Image.open would hide why it refuses one."""
    if format == "HEIC":
        return _open_heic(data)
    Image.init()
    reader, accepts = Image.OPEN[format]
    if accepts and isinstance(verdict := accepts(data[:16]), str):
        raise UnsupportedImageError(verdict)  # this Pillow was built without the format
    image = reader(io.BytesIO(data), "")
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        greyscale.mend_byte_order(image)
    return image


def _open_heic(data: bytes) -> Image.Image:
    try:
        from pillow_heif import HeifImageFile
    except ImportError:
        raise UnsupportedImageError(
            'HEIC needs the extra "heif": in a clone of warmpix, run pip install ".[heif]"'
        ) from None
    try:
        image: Image.Image = HeifImageFile(io.BytesIO(data))
    except (SyntaxError, ValueError, EOFError, RuntimeError):
        if is_cut("HEIC", data):
            raise
        raise UnsupportedImageError(
            'the HEIC reader of the extra "heif" finds no picture in the file that it can read'
        ) from None
    return image


def _load(image: Image.Image, limits: Limits) -> Image.Image:
    limits.check_pixels(*image.size)
    image.load()
    return image


def _load_jpeg(data: bytes, options: Options, limits: Limits) -> Image.Image:
    found = outline(data, limits)
    if found.ended or (options.allow_truncated and found.scans):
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
