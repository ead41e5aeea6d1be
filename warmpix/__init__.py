"""Decode JPEGs on the GPU to Pillow's exact pixels, and keep them there."""

from warmpix.engine.arrays import Lease, Tensor
from warmpix.engine.engine import Engine
from warmpix.errors import (
    ClosedError,
    CorruptImageError,
    DeviceError,
    DeviceFaultError,
    DeviceUnavailableError,
    EmptyImageError,
    ForkedError,
    InvalidArgumentError,
    NotAnImageError,
    NotCachedError,
    OutOfMemoryError,
    SourceError,
    TooLargeError,
    TruncatedImageError,
    UnreadablePathError,
    UnsupportedImageError,
    UsageError,
    WarmpixError,
)
from warmpix.keys import Key
from warmpix.results import EntryInfo, Result

__version__ = "0.1.0"

__all__ = [
    "ClosedError",
    "CorruptImageError",
    "DeviceError",
    "DeviceFaultError",
    "DeviceUnavailableError",
    "EmptyImageError",
    "Engine",
    "EntryInfo",
    "ForkedError",
    "InvalidArgumentError",
    "Key",
    "Lease",
    "NotAnImageError",
    "NotCachedError",
    "OutOfMemoryError",
    "Result",
    "SourceError",
    "Tensor",
    "TooLargeError",
    "TruncatedImageError",
    "UnreadablePathError",
    "UnsupportedImageError",
    "UsageError",
    "WarmpixError",
]
