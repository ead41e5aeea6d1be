"""Every error that warmpix raises. Each has a stable `code` and the HTTP status it maps to.

WarmpixError
  SourceError             one image failed; the rest of its batch is unharmed
    EmptyImageError, NotAnImageError, UnsupportedImageError, TruncatedImageError,
    CorruptImageError, TooLargeError, UnreadablePathError, ForbiddenPathError, NotCachedError,
    NoSourceError, TooMuchWorkError
  UsageError              the caller's mistake
    InvalidArgumentError, UnauthorizedError, StalledError, ClosedError, ForkedError,
    ForbiddenOriginError, PreconditionFailedError, ReadOnlyError
  OverloadedError         the service is full; the same request may pass later
  ResourceError           the process ran out of descriptors, threads or the like
  NotReadyError           the service cannot take requests
  DeviceError             the device failed
    DeviceUnavailableError, OutOfMemoryError, DeviceFaultError
  ServerError             a client could not reach its server, or not make sense of it
    SessionExpiredError
"""

import copy
import errno
from typing import Self, TypeVar

E = TypeVar("E", bound=BaseException)


class WarmpixError(Exception):
    code = "error"
    status = 500


class SourceError(WarmpixError):
    """One source could not be turned into pixels."""

    status = 422
    index: int | None = None  # the source's place, when a call with several raises

    def at(self, index: int) -> Self:
        error = type(self)(f"source {index}: {self}")
        error.index = index
        return error


class EmptyImageError(SourceError):
    code = "empty"
    status = 400


class NotAnImageError(SourceError):
    code = "not_an_image"
    status = 415


class UnsupportedImageError(SourceError):
    code = "unsupported"
    status = 415


class TruncatedImageError(SourceError):
    code = "truncated"


class CorruptImageError(SourceError):
    code = "corrupt"


class TooLargeError(SourceError):
    code = "too_large"
    status = 413

    @classmethod
    def of_output(cls, size: int, limit: int) -> "TooLargeError":
        return cls(f"the output would take {size:,} bytes; max_output_size is {limit:,}")

    @classmethod
    def of_transform(cls, height: int, width: int, limit: int) -> "TooLargeError":
        return cls(f"the transform gives images of {width}x{height}; max_pixels is {limit:,}")


class TooMuchWorkError(TooLargeError):
    """An item passed its share of `max_work`, which is larger in a smaller batch."""


class UnreadablePathError(SourceError):
    code = "unreadable_path"
    status = 404


class ForbiddenPathError(SourceError):
    code = "forbidden_path"
    status = 403


class NotCachedError(SourceError, KeyError):
    code = "not_cached"
    status = 404
    __str__ = Exception.__str__  # KeyError would put the message in quotes

    @classmethod
    def of(cls, key: str) -> "NotCachedError":
        return cls(f"no image is cached under key {key[:80]!r}: it was never added, or has left")


class UsageError(WarmpixError):
    """The call itself was wrong."""

    status = 400


class InvalidArgumentError(UsageError, ValueError):
    code = "invalid_argument"

    @classmethod
    def of_capture(cls) -> "InvalidArgumentError":
        return cls(
            "the stream is being captured, and a CUDA graph cannot hold this call; "
            "make it outside the graph, with `out=` for the graph's input"
        )


class NoSourceError(EmptyImageError, InvalidArgumentError):
    """None or NaN stood in a source's place, as in a table with gaps."""


class ForbiddenOriginError(UsageError):
    code = "forbidden_origin"
    status = 403


class PreconditionFailedError(UsageError):
    code = "precondition_failed"
    status = 412


class UnauthorizedError(UsageError):
    code = "unauthorized"
    status = 401


class ReadOnlyError(UsageError):
    code = "read_only"
    status = 403


class StalledError(UsageError):
    code = "stalled"
    status = 408


class ClosedError(UsageError, RuntimeError):
    code = "closed"
    status = 503

    @classmethod
    def of_service(cls) -> "ClosedError":
        return cls("the service is stopping, and its drain has ended")


class ForkedError(UsageError, RuntimeError):
    code = "forked"


class OverloadedError(WarmpixError):
    code = "overloaded"
    status = 429


class ResourceError(WarmpixError):
    """The process's own trouble. It says nothing about any image, so no image is skipped for it."""

    code = "out_of_resources"
    status = 503


class NotReadyError(WarmpixError):
    code = "not_ready"
    status = 503


class DeviceError(WarmpixError, RuntimeError):
    """A CUDA call failed."""

    code = "device_error"


class DeviceUnavailableError(DeviceError):
    code = "device_unavailable"


class OutOfMemoryError(DeviceError):
    code = "out_of_memory"
    status = 503


class DeviceFaultError(DeviceError):
    """The CUDA context is lost. Only a new process can use the GPU again."""

    code = "device_fault"
    status = 503


class ServerError(WarmpixError, ConnectionError):
    code = "server_error"
    status = 502


class SessionExpiredError(ServerError):
    """The server does not know a client's sharing session: it has restarted."""

    code = "session_expired"
    status = 409


_REMEDIES = {
    errno.EMFILE: "raise its limit on open files (ulimit -n)",
    errno.ENFILE: "raise the system's limit on open files (fs.file-max)",
    errno.ENOMEM: "give it more memory",
    errno.ENOBUFS: "give it more memory",
    errno.EAGAIN: "raise its limit on processes and threads (ulimit -u)",
}


def as_resource_error(error: BaseException) -> ResourceError | None:
    """The error to report if this one means that the process has run out of something."""
    if isinstance(error, OSError) and error.errno in _REMEDIES:
        cause, remedy = error.strerror, _REMEDIES[error.errno]
    elif isinstance(error, MemoryError):
        cause, remedy = "no memory is left", _REMEDIES[errno.ENOMEM]
    elif isinstance(error, RuntimeError) and "can't start new thread" in str(error):
        cause, remedy = "no thread can be started", _REMEDIES[errno.EAGAIN]
    else:
        return None
    return ResourceError(f"the process is out of resources ({cause}); {remedy}")


def without_traceback(error: E) -> E:
    """Copies one of our errors without its traceback, for keeping or for raising a kept one.

    A traceback's frames refer to whatever keeps the error. Leases and files in those frames would
    then wait for the garbage collector. Other errors are bugs, and keep theirs.
    """
    if not isinstance(error, WarmpixError):
        return error
    fresh: E = copy.copy(error)
    return fresh


def error_from(code: str, detail: str) -> WarmpixError:
    """The error that a server reported."""
    kinds = [kind for kind in globals().values() if "code" in getattr(kind, "__dict__", ())]
    error: WarmpixError = next((kind for kind in kinds if kind.code == code), ServerError)(detail)
    return error
