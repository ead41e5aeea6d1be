"""What each of a channel's 256 levels becomes. Any library's normalising is such a table."""

from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmpix.device.dtypes import BFLOAT16, dtype_named
from warmpix.errors import InvalidArgumentError

Scaling: TypeAlias = Literal["divide", "multiply", "fused", "none"]

_TOP = np.float32(255)


def normalised_levels(scaling: Scaling, mean: Any, std: Any, channels: int) -> NDArray[np.float32]:
    """A row for each channel. Every step is rounded to float32, in the library's own order."""
    levels = np.tile(np.arange(256, dtype=np.float32), (channels, 1))
    with np.errstate(all="ignore"):
        mean = np.array(mean or 0, np.float32).reshape(-1, 1)
        std = np.array(std or 1, np.float32).reshape(-1, 1)
        if scaling == "divide":
            levels /= _TOP
        elif scaling == "multiply":
            levels *= np.float32(1 / 255)
        elif scaling == "fused":
            mean, std = mean * _TOP, std * _TOP
        return np.asarray((levels - mean) / std)


def converted(values: NDArray[Any], dtype: str, cause: str) -> NDArray[Any]:
    """Rounded from float32 to nearest, with ties to even. Raises if `dtype` cannot hold one."""
    result: NDArray[Any]
    with np.errstate(all="ignore"):
        floats = values.astype(np.float32)
        if dtype_named(dtype) == BFLOAT16:
            bits = floats.view(np.uint32)
            high = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            result, rounded = high.astype(np.uint16).view(BFLOAT16), (high << 16).view(np.float32)
        else:
            result = rounded = floats.astype(dtype)
    if not np.all(rounded == floats if dtype == "uint8" else np.isfinite([floats, rounded])):
        worst = values.flat[np.abs(values).argmax()]
        raise InvalidArgumentError(f"{cause} would give {worst:g}, which {dtype} cannot hold")
    return result


def grey_of(red: Any, green: Any, blue: Any) -> Any:
    """Pillow's conversion to mode L."""
    return (19595 * red + 38470 * green + 7471 * blue + 32768) >> 16
