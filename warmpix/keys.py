"""How an image is named."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self, TypeGuard

from blake3 import blake3

from warmpix.errors import InvalidArgumentError
from warmpix.transform.spec import check_side

_KEY = re.compile(r"[0-9a-f]{64}")


class Key(str):
    """The name of a decoded image: 64 hex digits. As a source, a plain str is a path."""

    __slots__ = ()

    @classmethod
    def of(
        cls,
        data: bytes | bytearray | memoryview,
        *,
        exif: bool = True,
        store_size: int | None = None,
    ) -> "Key":
        """The key that `data` is cached under with these options."""
        return Options(exif, store_size).key(digest_of(data))

    @classmethod
    def parse(cls, text: object) -> Self:
        """Like `Key(text)`, but checks the form."""
        if not isinstance(text, str) or not _KEY.fullmatch(text.lower()):
            raise InvalidArgumentError(f"{text!r:.80} is not a key, which has 64 hex digits")
        return cls(text.lower())


def looks_like_key(text: object) -> TypeGuard[str]:
    return isinstance(text, str) and _KEY.fullmatch(text) is not None


def digest_of(data: bytes | bytearray | memoryview) -> str:
    return blake3(data).hexdigest()


@dataclass(frozen=True)
class Options:
    """All that decides the cached pixels, besides the file."""

    exif: bool = True
    store_size: int | None = None  # scale down, bilinearly, to this shorter side

    def __post_init__(self) -> None:
        if self.store_size is not None:
            object.__setattr__(self, "store_size", check_side("store_size", self.store_size))

    def keys(self, digests: Iterable[str]) -> list[Key]:
        return list(map(Key if self.exif and self.store_size is None else self.key, digests))

    def key(self, digest: str) -> Key:
        """The file's digest itself for the default options, else a hash of both."""
        if self.exif and self.store_size is None:
            return Key(digest)
        # BLAKE3's key derivation is a separate domain, so no file can have this as its digest.
        context = f"warmpix exif={int(bool(self.exif))} store_size={self.store_size or 0}"
        return Key(blake3(digest.encode(), derive_key_context=context).hexdigest())
