"""How an image is named."""

import re
from dataclasses import dataclass
from typing import Self

from blake3 import blake3

from warmpix.errors import InvalidArgumentError

_KEY = re.compile(r"[0-9a-f]{64}")


class Key(str):
    """The name of a decoded image: 64 hex digits. As a source, a plain str is a path."""

    __slots__ = ()

    @classmethod
    def of(cls, data: bytes | bytearray | memoryview, *, exif: bool = True) -> "Key":
        """The key that `data` is cached under with these options."""
        return Options(exif).key(digest_of(data))

    @classmethod
    def parse(cls, text: object) -> Self:
        """Like `Key(text)`, but checks the form."""
        if not isinstance(text, str) or not _KEY.fullmatch(text.lower()):
            raise InvalidArgumentError(f"{text!r:.80} is not a key, which has 64 hex digits")
        return cls(text.lower())


def looks_like_key(text: object) -> bool:
    return isinstance(text, str) and _KEY.fullmatch(text) is not None


def digest_of(data: bytes | bytearray | memoryview) -> str:
    return blake3(data).hexdigest()


@dataclass(frozen=True)
class Options:
    """All that decides the cached pixels, besides the file."""

    exif: bool = True

    def key(self, digest: str) -> Key:
        """The file's digest itself for the default options, else a hash of both."""
        if self.exif:
            return Key(digest)
        # BLAKE3's key derivation is a separate domain, so no file can have this as its digest.
        return Key(blake3(digest.encode(), derive_key_context="warmpix exif=false").hexdigest())
