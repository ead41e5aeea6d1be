"""How an image is named."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias, TypeGuard

import numpy as np
from blake3 import blake3

from warmpix.core.checks import check_choice, check_colour, check_side, filter_name
from warmpix.device.base import Ints
from warmpix.errors import InvalidArgumentError
from warmpix.native import has_native
from warmpix.ops.resize.spec import ResizeSpec

Mode: TypeAlias = Literal["RGB", "unchanged"]
Colour: TypeAlias = Sequence[int]  # red, green and blue, each 0 to 255
StoreFilter: TypeAlias = ResizeSpec | str | None  # a Transform stands for its filter and arithmetic

_KEY_BYTES = 32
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
        store_filter: StoreFilter = None,
        allow_truncated: bool = False,
        background: Colour | None = None,
        mode: Mode = "RGB",
    ) -> "Key":
        """The key that `data` is cached under with these options."""
        options = Options(exif, store_size, allow_truncated, background, store_filter, mode)
        return keys_of(options.keys(digests_of([data])))[0]

    @classmethod
    def parse(cls, text: object) -> Self:
        """Like `Key(text)`, but checks the form."""
        if not isinstance(text, str) or not _KEY.fullmatch(text.lower()):
            raise InvalidArgumentError(f"{text!r:.80} is not a key, which has 64 hex digits")
        return cls(text.lower())


def looks_like_key(text: object) -> TypeGuard[str]:
    return isinstance(text, str) and _KEY.fullmatch(text) is not None


def checked_keys(texts: Sequence[str]) -> list[Key]:
    """`Key.parse` for each, but quicker."""
    return list(map(Key if parse_keys(texts).any(axis=1).all() else Key.parse, texts))


def _as_rows(packed: bytes) -> Ints:
    return np.ndarray((len(packed) // _KEY_BYTES, _KEY_BYTES // 8), np.int64, packed)


def digests_of(files: Iterable[bytes | bytearray | memoryview]) -> Ints:
    """Hashes each file to a row of four words. Inside the engine, keys are such rows too."""
    return _as_rows(b"".join(map(blake3.digest, map(blake3, files))))


def keys_of(rows: Ints) -> list[Key]:
    return list(map(Key, rows.tobytes().hex(" ", _KEY_BYTES).split()))


@has_native
def fill_keys(rows: Ints, texts: list[Any]) -> None:
    blank = "00" * _KEY_BYTES
    rows[:] = _as_rows(bytes.fromhex("".join(t if looks_like_key(t) else blank for t in texts)))


def parse_keys(texts: Sequence[Any]) -> Ints:
    """Turns keys into rows. Anything else becomes zeros, under which nothing is ever cached."""
    rows = np.empty((len(texts), _KEY_BYTES // 8), np.int64)
    fill_keys(rows, list(texts))
    return rows


@functools.lru_cache(64)
def _reduction(size: int | None, filter: str | None) -> ResizeSpec:
    arithmetic, _, name = (filter or "bilinear").rpartition(".")
    given: dict[str, Any] = {"filter": name, "arithmetic": arithmetic or "pillow"}
    return ResizeSpec(resize=size, **given)


def _name_of_filter(given: Any) -> str | None:
    """Names a filter, as in torch.bicubic. None for Pillow's bilinear, whose keys must stay."""
    if not isinstance(given, ResizeSpec):
        try:
            given = _reduction(None, str(filter_name(given, "pillow")))
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"store_filter: {error}") from None
    name = f"{given.arithmetic}.{given.filter}".removeprefix("pillow.")
    return None if name == "bilinear" else name


@has_native
def derive_keys(keys: Ints, digests: Ints, context: bytes) -> None:
    """Fills `keys` with a hash of each digest's hex digits and the context. BLAKE3's key derivation
    is a separate domain, so no file can have such a key as its digest."""
    derive = functools.partial(blake3, derive_key_context=context.decode())
    texts = digests.tobytes().hex(" ", _KEY_BYTES).encode().split()
    keys[:] = _as_rows(b"".join(map(blake3.digest, map(derive, texts))))


@dataclass(frozen=True)
class Options:
    """All that decides the cached pixels, besides the file."""

    exif: bool = True
    store_size: int | None = None  # scale down to this shorter side
    allow_truncated: bool = False  # as under Pillow's LOAD_TRUNCATED_IMAGES
    background: Colour | None = None  # what shows through transparent pixels
    store_filter: StoreFilter = None  # how to scale down; by default, as Pillow's bilinear
    mode: Mode = "RGB"  # "unchanged" keeps the file's own channels and values

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, Mode)
        if self.unchanged and self.background is not None:
            raise InvalidArgumentError('background needs mode "RGB": "unchanged" keeps the alpha')
        if self.store_size is not None:
            object.__setattr__(self, "store_size", check_side("store_size", self.store_size))
        if self.background is not None:
            object.__setattr__(self, "background", check_colour("background", self.background))
        if self.store_filter is not None:
            if self.store_size is None:
                raise InvalidArgumentError("store_filter needs a store_size")
            object.__setattr__(self, "store_filter", _name_of_filter(self.store_filter))

    @property
    def unchanged(self) -> bool:
        return self.mode == "unchanged"

    @property
    def reduction(self) -> ResizeSpec | None:
        """What `store_size` does to a larger image."""
        return _reduction(self.store_size, self.store_filter) if self.store_size else None

    @property
    def context(self) -> str:
        """The options in words that go into a key. Empty for the defaults."""
        more = " allow_truncated=1" if self.allow_truncated else ""
        if self.background:
            more += f" background={','.join(map(str, self.background))}"
        if self.store_filter:
            more += f" store_filter={self.store_filter}"
        if self.unchanged:
            more += " mode=unchanged"
        if self.exif and self.store_size is None and not more:
            return ""
        return f"warmpix exif={int(bool(self.exif))} store_size={self.store_size or 0}{more}"

    def keys(self, digests: Ints) -> Ints:
        """The files' digests themselves for the default options, else a hash of both."""
        if not (context := self.context):
            return digests
        keys = np.empty(digests.shape, np.int64)
        derive_keys(keys, np.ascontiguousarray(digests), context.encode())
        return keys
