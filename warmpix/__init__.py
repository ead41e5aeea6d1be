"""Decode JPEGs on the GPU to Pillow's exact pixels, and keep them there."""

import importlib
from typing import TYPE_CHECKING

from warmpix.api.results import Encoded, EntryInfo, Result
from warmpix.api.tensors import Batch, Lease, Tensor
from warmpix.errors import (
    ClosedError,
    CorruptImageError,
    DeviceError,
    DeviceFaultError,
    DeviceUnavailableError,
    EmptyImageError,
    ForbiddenOriginError,
    ForbiddenPathError,
    ForkedError,
    InvalidArgumentError,
    NoSourceError,
    NotAnImageError,
    NotCachedError,
    NotReadyError,
    OutOfMemoryError,
    OverloadedError,
    PreconditionFailedError,
    ReadOnlyError,
    ResourceError,
    ServerError,
    SourceError,
    StalledError,
    TooLargeError,
    TruncatedImageError,
    UnauthorizedError,
    UnreadablePathError,
    UnsupportedImageError,
    UsageError,
    WarmpixError,
)
from warmpix.frontends.boxes import RandomBoxes
from warmpix.frontends.transform import Transform
from warmpix.ops.grids import Patches, Tiles
from warmpix.pipeline.geometry import Geometry
from warmpix.sources.keys import Key

if TYPE_CHECKING:
    from warmpix.client.asynchronous import AsyncClient
    from warmpix.client.client import Client
    from warmpix.engine.engine import Engine

__version__ = "0.1.0"

__all__ = [
    "AsyncClient",
    "Batch",
    "Client",
    "ClosedError",
    "CorruptImageError",
    "DeviceError",
    "DeviceFaultError",
    "DeviceUnavailableError",
    "EmptyImageError",
    "Encoded",
    "Engine",
    "EntryInfo",
    "ForbiddenOriginError",
    "ForbiddenPathError",
    "ForkedError",
    "Geometry",
    "InvalidArgumentError",
    "Key",
    "Lease",
    "NoSourceError",
    "NotAnImageError",
    "NotCachedError",
    "NotReadyError",
    "OutOfMemoryError",
    "OverloadedError",
    "Patches",
    "PreconditionFailedError",
    "RandomBoxes",
    "ReadOnlyError",
    "ResourceError",
    "Result",
    "ServerError",
    "SourceError",
    "StalledError",
    "Tensor",
    "Tiles",
    "TooLargeError",
    "Transform",
    "TruncatedImageError",
    "UnauthorizedError",
    "UnreadablePathError",
    "UnsupportedImageError",
    "UsageError",
    "WarmpixError",
]

# Loaded on first use: a client needs no decoder, and an engine no HTTP.
_HOMES = {
    "AsyncClient": "warmpix.client.asynchronous",
    "Client": "warmpix.client.client",
    "Engine": "warmpix.engine.engine",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'warmpix' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
