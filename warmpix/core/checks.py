"""The values that a transform is given, checked and brought into one form."""

import enum
import math
import numbers
import re
from collections.abc import Iterable
from typing import Any, get_args

import numpy as np
from PIL import Image

from warmpix.errors import InvalidArgumentError

MAX_SIDE = 65535
SIZE_PATTERN = r"^([0-9]{1,6})(?:[x,]([0-9]{1,6}))?$"

_PILLOW_FILTERS = {int(member): member.name.lower() for member in Image.Resampling}
_OPENCV_FILTERS = {1: "bilinear"}


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def check_count(name: str, value: Any, most: int) -> int:
    if not is_whole(value):
        raise InvalidArgumentError(f"{name} takes whole numbers, not {value!r}")
    if not 1 <= int(value) <= most:
        raise InvalidArgumentError(f"{name} must be from 1 to {most}, not {value}")
    return int(value)


def check_side(name: str, value: object) -> int:
    return check_count(name, value, MAX_SIDE)


def check_size(name: str, value: Any) -> int | tuple[int, int] | None:
    """Checks a side or (height, width). A list of one side is that side, as in torchvision."""
    if not isinstance(value, tuple | list):
        return None if value is None else check_side(name, value)
    if len(value) == 1:
        return check_side(name, value[0])
    if len(value) != 2:
        raise InvalidArgumentError(f"{name} takes one number or (height, width), not {value!r}")
    return check_side(name, value[0]), check_side(name, value[1])


def check_pair(name: str, value: Any) -> tuple[int, int] | None:
    size = check_size(name, value)
    return (size, size) if isinstance(size, int) else size


def parse_size(text: str) -> int | tuple[int, int]:
    """Parses `224`, `224,160` or `224x160`."""
    if not (found := re.fullmatch(SIZE_PATTERN, text)):
        raise InvalidArgumentError(f"expected a side or HEIGHT,WIDTH, not {text!r}")
    return (int(found[1]), int(found[2])) if found[2] else int(found[1])


def check_choice(name: str, value: object, kind: Any) -> None:
    if value not in kind.__args__:
        raise InvalidArgumentError(f"{name} must be one of {get_args(kind)}, not {value!r}")


def check_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidArgumentError(f"{name} must be true or false, not {value!r:.80}")
    return bool(value)


def check_number(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise InvalidArgumentError(f"{name} takes a finite number, not {value!r:.80}")
    return None if value is None else float(value)


def check_per_channel(name: str, value: Any, channels: int) -> tuple[float, ...] | None:
    if value is None:
        return None
    try:
        given = value.tolist() if hasattr(value, "tolist") else value
        values = tuple(np.broadcast_to(np.asarray(given, np.float64), channels).tolist())
    except (TypeError, ValueError):
        expected = "one number or three" if channels == 3 else "one number for one channel"
        raise InvalidArgumentError(f"{name} takes {expected}, not {value!r:.80}") from None
    if not all(map(math.isfinite, values)) or (name == "std" and 0 in values):
        raise InvalidArgumentError(f"{name} cannot be {value!r}")
    return values


def check_colour(name: str, colour: Any) -> tuple[int, ...]:
    levels = tuple(colour) if isinstance(colour, Iterable) else ()
    if len(levels) != 3 or not all(is_whole(level) and 0 <= level <= 255 for level in levels):
        raise InvalidArgumentError(
            f"{name} takes (red, green, blue), each from 0 to 255, not {colour!r:.80}"
        )
    return tuple(map(int, levels))


def filter_name(value: Any, arithmetic: str) -> Any:
    """Names a filter, given Pillow's or torchvision's enum member, or a library's number for it."""
    if isinstance(value, enum.Enum):
        value = value.name.lower().replace("_", "-")
    elif is_whole(value):
        value = (_OPENCV_FILTERS if arithmetic == "opencv" else _PILLOW_FILTERS).get(value, value)
    return "nearest" if (value, arithmetic) == ("nearest-exact", "pillow") else value


def dtype_name(value: Any) -> str:
    """Names a type of NumPy's or torch's."""
    return (value.__name__ if isinstance(value, type) else str(value)).removeprefix("torch.")
