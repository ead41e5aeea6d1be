"""Readies a processor's inputs: all are on the host, and files become PIL images, which are lazy
while recording."""

import copy
import io
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from warmpix.errors import (
    CorruptImageError,
    EmptyImageError,
    InvalidArgumentError,
    NotAnImageError,
    SourceError,
    TooLargeError,
    TruncatedImageError,
)
from warmpix.sources.keys import Key, Options
from warmpix.sources.kinds import as_list, plain, unreadable
from warmpix.torch.containers import replaced

_NESTED_KEYWORDS = ("processor_kwargs", "images_kwargs", "text_kwargs", "common_kwargs")
_IN_MESSAGES = ("image", "url", "path", "base64")
AS_OPENED: Any = object()  # a `background` that leaves transparent pixels to the processor


def _is_decoded(value: Any) -> bool:
    return isinstance(value, Image.Image) or getattr(value, "ndim", 0) > 1


def _is_url(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(("http://", "https://"))


def listed(images: Any) -> Any:
    """Makes a list of any other iterable of images, such as a generator or a column."""
    is_one = _is_decoded(images) or not hasattr(images, "__iter__")
    if is_one or isinstance(images, list):
        return images
    return images if len(members := as_list(images)) == 1 and members[0] is images else members


def are_files(members: list[Any]) -> bool:
    """Tells whether an engine can take these as they are."""
    return {bytes}.issuperset(map(type, members)) or not any(
        isinstance(one, list | tuple) or _is_decoded(one) or _is_url(one) for one in members
    )


def unnested(images: Any) -> tuple[list[Any], list[int] | None]:
    """Joins a list of lists, and gives their lengths. Anything else has none."""
    if not isinstance(images, list):
        return [images], None
    if not all(isinstance(some, list | tuple) for some in images):
        return images, None
    return [one for some in images for one in some], list(map(len, images))


def has_keys(images: Any) -> bool:
    return any(isinstance(one, Key) for one in unnested(images)[0])


def with_defaults(keywords: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Adds the defaults that a call does not give itself, at any depth. Beside those, transformers
    5.17 would drop a chat's `processor_kwargs`, so they are unpacked."""
    keywords = dict(keywords)
    if defaults:
        keywords = (keywords.pop("processor_kwargs", None) or {}) | keywords
    nested = {name for kind in _NESTED_KEYWORDS for name in keywords.get(kind) or ()}
    return {name: value for name, value in defaults.items() if name not in nested} | keywords


def taken_device(keywords: dict[str, Any]) -> Any:
    """Takes `device` out of a call's keywords, and out of copies of those nested in them."""
    device = keywords.pop("device", None)
    for name in filter(keywords.get, _NESTED_KEYWORDS):
        keywords[name] = dict(keywords[name])
        device = taken_device(keywords[name]) or device
    return device


def without_device(processor: Any) -> Any:
    """Gives the processor, or if it is set to work on a device, a copy that is not."""
    own = getattr(processor, "image_processor", processor)
    if getattr(own, "device", None) is None:
        return processor
    other = copy.copy(processor)
    if own is processor:
        other.device = None
    else:
        other.image_processor = without_device(own)
    return other


def with_host_tensors(inputs: Any) -> Any:
    """Copies tensors from a GPU, whose arithmetic the processor would use on them."""

    def on_host(one: Any) -> Any:
        return one if getattr(one, "is_cpu", True) else one.cpu()

    return replaced(inputs, (torch.Tensor, Image.Image), on_host)  # an image need not be searched


def _error_for(error: Exception, data: bytes) -> SourceError:
    if isinstance(error, UnidentifiedImageError):
        return NotAnImageError("it is not an image") if data else EmptyImageError("it is empty")
    if isinstance(error, Image.DecompressionBombError):
        return TooLargeError(str(error))
    return (TruncatedImageError if "truncated" in str(error) else CorruptImageError)(str(error))


class Opener:
    """Opens the files of one call, and counts them for its errors.

    converts: whether images become RGB here, as the processor will not convert them.
    loads_text: whether a str is left to transformers' `load_image`, as a URL always is.
    """

    def __init__(
        self, converts: bool, loads_text: bool, exif: bool = True, background: Any = AS_OPENED
    ) -> None:
        self._converts = converts or background is not AS_OPENED
        self._loads_text = loads_text and exif and background is AS_OPENED
        colour = None if background is AS_OPENED else background
        self._options, self._count = Options(exif, background=colour), 0

    def images(self, given: Any) -> Any:
        """Keeps the nesting of lists."""
        if isinstance(given, list | tuple):
            return [None if one is None and self._loads_text else self.images(one) for one in given]
        index, self._count = self._count, self._count + 1
        if _is_decoded(given):
            return given
        if _is_url(given) or (self._loads_text and isinstance(given, str)):
            from transformers.image_utils import load_image

            return load_image(given)
        try:
            return self._opened(given, index)
        except SourceError as error:
            raise error.at(index) from error.__cause__

    def messages(self, given: Any) -> Any:
        """Copies a conversation, or a list of them, with images in place of files."""
        if isinstance(given, list | tuple):
            return list(map(self.messages, given))
        if not isinstance(given, Mapping):
            return given
        if "content" in given:
            return {**given, "content": self.messages(given["content"])}
        return {**given, **dict(self._in_content(given))}

    def _in_content(self, part: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        if part.get("type") == "image":
            yield from ((key, self.images(part[key])) for key in _IN_MESSAGES if _has(part, key))
        elif part.get("type") == "image_url" and _has(inner := part.get("image_url"), "url"):
            yield "image_url", {**inner, "url": self.images(inner["url"])}  # type: ignore[index, dict-item]

    def _opened(self, source: Any, index: int) -> Image.Image:
        if isinstance(source, Key):
            raise InvalidArgumentError(
                f"source {index} is a Key, but this call runs the processor's own code, on files"
            )
        data: Any = plain(source, index)
        if not isinstance(data, bytes):
            try:
                with open(data, "rb") as file:
                    data = file.read()
            except (OSError, ValueError) as error:
                raise unreadable(os.fsdecode(data), error) from None
        try:
            image: Image.Image = Image.open(io.BytesIO(data))
            image.load()
        except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
            raise _error_for(error, data) from error
        if self._options.exif:
            ImageOps.exif_transpose(image, in_place=True)
        if self._options.background and image.has_transparency_data:
            behind = Image.new("RGBA", image.size, tuple(self._options.background))
            image = Image.alpha_composite(behind, image.convert("RGBA"))
        if self._converts and image.has_transparency_data | (image.mode != "RGB"):
            image = image.convert("RGB")
            image.info.pop("transparency", None)
        return image


def _has(part: Any, key: str) -> bool:
    return isinstance(part, Mapping) and part.get(key) is not None
