"""Files that come as text: base64, and data URLs."""

import base64
import re
from urllib.parse import unquote_to_bytes

from warmpix.errors import NotAnImageError

_DATA_URL = re.compile(r"data:(?:[\w.+-]+/[\w.+-]+)?(;[^,]{0,256})?,", re.IGNORECASE)
# How JPEG, PNG, GIF, RIFF, BMP, TIFF, PPM and the files of ISO boxes begin in base64.
_ENCODED_IMAGE = re.compile(
    rb"""(?:\xef\xbb\xbf)?[\s"']*(?:data:[^,]*,)?"""
    rb"(?:[/_]9j[/_]|iVBORw0K|R0lGOD|UklGR|Qk|SUkq|TU0A|UD|AAAA..Z0eX)[\w+/-]{40}"
)


def is_data_url(text: str) -> bool:
    return _DATA_URL.match(text) is not None


def any_is_data_url(texts: list[str]) -> bool:
    return ":" in "".join(texts) and any(map(_DATA_URL.match, texts))


def looks_like_base64(start: bytes) -> bool:
    """Whether this is the start of an image in base64, bare or in a data URL."""
    return _ENCODED_IMAGE.match(start) is not None


def bytes_of(text: str) -> bytes:
    """The file in a data URL, or in base64 of either alphabet, wrapped or not, padded or not."""
    text = text.strip()
    try:
        if url := _DATA_URL.match(text):
            data = unquote_to_bytes(text[url.end() :])
            if not (url[1] or "").lower().endswith(";base64"):
                return data
        else:
            data = text.encode()
        if re.search(rb"\S \S", data) and b"+" not in data and b"\n" not in data:
            raise ValueError("it has spaces, as a URL or a form makes of plus signs; escape those")
        data = b"".join(data.split()).rstrip(b"=")
        return base64.b64decode(data + b"=" * (-len(data) % 4), b"-_", validate=True)
    except ValueError as error:
        raise NotAnImageError(f"the text is neither base64 nor a data URL of it: {error}") from None
