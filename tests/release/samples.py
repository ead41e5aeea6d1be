"""Files that give each error that a file can give."""

from tests.support.images import jpeg

MAX_PIXELS = 1_000_000  # for the server


def _patched(offset, value):
    """With one byte of the frame header changed."""
    data = bytearray(jpeg(0))
    data[data.index(b"\xff\xc0") + offset] = value
    return bytes(data)


BAD_FILES = {
    "empty": b"",
    "not_an_image": b"plain text, and no picture",
    "unsupported": _patched(4, 12),  # bits in a sample
    "truncated": jpeg(0, 200, 200)[:2000],
    "corrupt": _patched(11, 0),  # sampling factors
    "too_large": jpeg(0, 1100, 1000),
}
