"""What a JPEG file is written with, and which images one can hold."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from warmpix.core import checks
from warmpix.errors import InvalidArgumentError

Subsampling: TypeAlias = Literal["4:4:4", "4:2:2", "4:2:0"]  # in the order of Pillow's numbers

LARGEST_SIDE = 65500  # libjpeg's


@dataclass(frozen=True)
class JpegFormat:
    """The arguments of Pillow's `save`, checked. `subsampling` may be given as its number."""

    quality: int = 75
    subsampling: Subsampling | int = "4:2:0"

    def __post_init__(self) -> None:
        quality, subsampling, names = self.quality, self.subsampling, get_args(Subsampling)
        if not (checks.is_whole(quality) and 0 <= quality <= 100):
            raise InvalidArgumentError(f"quality is a whole number from 0 to 100, not {quality!r}")
        object.__setattr__(self, "quality", int(quality))
        if checks.is_whole(subsampling) and subsampling in range(len(names)):
            object.__setattr__(self, "subsampling", names[int(subsampling)])
        checks.check_choice("subsampling", self.subsampling, Subsampling)


def refusal_of(height: int, width: int, channels: int) -> str | None:
    """Says why a JPEG file cannot hold such an image, if it cannot."""
    if channels not in (1, 3):
        return "the image has an alpha channel, which JPEG lacks; use png"
    if max(height, width) > LARGEST_SIDE:
        return f"a JPEG's sides are at most {LARGEST_SIDE:,}; use png"
    return None
