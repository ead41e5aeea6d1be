"""How an image is named."""

import numbers
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypeGuard

from blake3 import blake3

from warmpix.errors import InvalidArgumentError
from warmpix.transform.spec import check_side

Colour: TypeAlias = Sequence[int]  # red, green and blue, each 0 to 255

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
        allow_truncated: bool = False,
        background: Colour | None = None,
    ) -> "Key":
        """The key that `data` is cached under with these options."""
        return Options(exif, store_size, allow_truncated, background).key(digest_of(data))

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


def _check_colour(colour: Any) -> tuple[int, ...]:
    levels = tuple(colour) if isinstance(colour, Iterable) else ()
    if len(levels) != 3 or not all(
        type(level) is not bool and isinstance(level, numbers.Integral) and 0 <= int(level) <= 255
        for level in levels
    ):
        raise InvalidArgumentError(
            f"background takes (red, green, blue), each from 0 to 255, not {colour!r:.80}"
        )
    return tuple(map(int, levels))


@dataclass(frozen=True)
class Options:
    """All that decides the cached pixels, besides the file."""

    exif: bool = True
    store_size: int | None = None  # scale down, bilinearly, to this shorter side
    allow_truncated: bool = False  # as under Pillow's LOAD_TRUNCATED_IMAGES
    background: Colour | None = None  # what shows through transparent pixels

    def __post_init__(self) -> None:
        if self.store_size is not None:
            object.__setattr__(self, "store_size", check_side("store_size", self.store_size))
        if self.background is not None:
            object.__setattr__(self, "background", _check_colour(self.background))

    @property
    def context(self) -> str:
        """The options in words that go into a key. Empty for the defaults."""
        more = " allow_truncated=1" if self.allow_truncated else ""
        if self.background:
            more += f" background={','.join(map(str, self.background))}"
        if self.exif and self.store_size is None and not more:
            return ""
        return f"warmpix exif={int(bool(self.exif))} store_size={self.store_size or 0}{more}"

    def keys(self, digests: Iterable[str]) -> list[Key]:
        return list(map(self.key if self.context else Key, digests))

    def key(self, digest: str) -> Key:
        """The file's digest itself for the default options, else a hash of both."""
        if not (context := self.context):
            return Key(digest)
        # BLAKE3's key derivation is a separate domain, so no file can have this as its digest.
        return Key(blake3(digest.encode(), derive_key_context=context).hexdigest())
