"""What a batch should look like."""

import math
import numbers
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeAlias, get_args

import numpy as np
from numpy.typing import NDArray

from warmpix.errors import InvalidArgumentError

Filter: TypeAlias = Literal["nearest", "bilinear", "bicubic"]
Dtype: TypeAlias = Literal["uint8", "float16", "float32"]
Layout: TypeAlias = Literal["NHWC", "NCHW"]
Channels: TypeAlias = Literal["RGB", "BGR"]
OnError: TypeAlias = Literal["raise", "skip"]

MAX_SIDE = 65535
SIZE_PATTERN = r"^([0-9]{1,6})(?:[x,]([0-9]{1,6}))?$"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def check_side(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidArgumentError(f"{name} takes whole numbers, not {value!r}")
    if not 1 <= int(value) <= MAX_SIDE:
        raise InvalidArgumentError(f"{name} must be from 1 to {MAX_SIDE}, not {value}")
    return int(value)


def _size(name: str, value: Any) -> int | tuple[int, int] | None:
    if not isinstance(value, tuple | list):
        return None if value is None else check_side(name, value)
    if len(value) != 2:
        raise InvalidArgumentError(f"{name} takes one number or (height, width), not {value!r}")
    return check_side(name, value[0]), check_side(name, value[1])


def parse_size(text: str) -> int | tuple[int, int]:
    """From `224`, `224,160` or `224x160`."""
    if not (found := re.fullmatch(SIZE_PATTERN, text)):
        raise InvalidArgumentError(f"expected a side or HEIGHT,WIDTH, not {text!r}")
    return (int(found[1]), int(found[2])) if found[2] else int(found[1])


def _per_channel(name: str, value: Any) -> tuple[float, ...] | None:
    if value is None:
        return None
    try:
        values = tuple(np.broadcast_to(np.asarray(value, np.float64), 3).tolist())
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{name} takes one number or three, not {value!r}") from None
    if not all(map(math.isfinite, values)) or (name == "std" and 0 in values):
        raise InvalidArgumentError(f"{name} cannot be {value!r}")
    return values


@dataclass(frozen=True, kw_only=True)
class Transform:
    """The steps, in order: an item's box, `resize`, `crop`, an item's flip, and the conversion.

    resize: the shorter side, or the exact (height, width).
    crop: a centre crop, one side or (height, width). A smaller image is padded with black.
    mean, std: floats are `(pixel / 255 - mean) / std`, given in the output's channel order.
    """

    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid"}

    resize: int | tuple[int, int] | None = None
    crop: int | tuple[int, int] | None = None
    filter: Filter = "bilinear"
    channels: Channels = "RGB"
    mean: float | tuple[float, ...] | list[float] | None = None
    std: float | tuple[float, ...] | list[float] | None = None
    dtype: Dtype = "uint8"
    layout: Layout = "NHWC"

    def __post_init__(self) -> None:
        crop = _size("crop", self.crop)
        dtype = self.dtype.__name__ if isinstance(self.dtype, type) else str(self.dtype)
        normalised = {
            "resize": _size("resize", self.resize),
            "crop": (crop, crop) if isinstance(crop, int) else crop,
            "mean": _per_channel("mean", self.mean),
            "std": _per_channel("std", self.std),
            "dtype": dtype.removeprefix("torch."),
        }
        for name, value in normalised.items():
            object.__setattr__(self, name, value)
        choices = {"filter": Filter, "channels": Channels, "dtype": Dtype, "layout": Layout}
        for name, kind in choices.items():
            if getattr(self, name) not in get_args(kind):
                raise InvalidArgumentError(
                    f"{name} must be one of {get_args(kind)}, not {getattr(self, name)!r}"
                )
        if self.dtype == "uint8" and (self.mean or self.std):
            raise InvalidArgumentError("mean and std need dtype float16 or float32")

    @property
    def output_size(self) -> tuple[int, int] | None:
        """(height, width), unless that depends on the image."""
        size = self.crop or self.resize
        return size if isinstance(size, tuple) else None

    def shape_of(self, count: int, height: int, width: int) -> tuple[int, int, int, int]:
        return (count, height, width, 3) if self.layout == "NHWC" else (count, 3, height, width)

    @cached_property
    def values(self) -> NDArray[Any]:
        """What each byte becomes in each output channel, by torchvision's float32 arithmetic."""
        levels: NDArray[Any] = np.tile(np.arange(256, dtype=np.float32), (3, 1))
        with np.errstate(all="ignore"):
            if self.dtype != "uint8":
                mean = np.array(self.mean or 0, np.float32).reshape(-1, 1)
                std = np.array(self.std or 1, np.float32).reshape(-1, 1)
                levels = (levels / np.float32(255) - mean) / std
            return levels.astype(self.dtype)


def check_call(transform: object, on_error: object) -> Transform:
    """Checks the arguments that every `batch` takes, and fills in the default transform."""
    if on_error not in get_args(OnError):
        raise InvalidArgumentError(f"on_error must be raise or skip, not {on_error!r}")
    if transform is not None and not isinstance(transform, Transform):
        raise InvalidArgumentError(f"expected a warmpix.Transform, not {transform!r}")
    return transform or Transform()
