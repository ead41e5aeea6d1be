"""Request bodies as lists of parts, read into memory within the limits."""

import asyncio
import dataclasses
import re
from collections.abc import Callable
from dataclasses import dataclass

from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.requests import ClientDisconnect

from warmpix.errors import InvalidArgumentError, StalledError, TooLargeError
from warmpix.service.bodies.limits import BodyLimits
from warmpix.service.metrics import timed
from warmpix.service.middleware.admission import PROGRESS_BYTES, ticket_of

_START = 4096  # bytes by which a part's kind is judged
_CONTROL = re.compile(rb"[\0-\x08\x0e-\x1f]")
_JPEG_START = b"\xff\xd8"
_SPARE_PARTS = 64  # for a form's fields


def _is_json_type(media_type: str) -> bool:
    return media_type.partition(";")[0].strip().endswith(("/json", "+json"))


@dataclass(eq=False)
class BodyPart:
    field: str | None = None  # None for a body that is not multipart
    name: str | None = None
    media_type: str = ""  # as declared, in lower case
    pieces: list[bytes] = dataclasses.field(default_factory=list)
    size: int = 0  # goes on counting when the file is too large to keep
    dropped: bool = False  # it was too large to keep
    holds_images: bool = False  # text that is kept whole, though larger than a file may be

    def _start(self, size: int = _START) -> bytearray:
        start = bytearray()
        for piece in self.pieces:
            if len(start) == size:
                break
            start += piece[: size - len(start)]
        return start

    def ascii(self, size: int = _START) -> str:
        """The ASCII in the first `size` bytes. It tells a part's kind, whatever its encoding."""
        return self._start(size).decode("ascii", "ignore").replace("\0", "").lstrip()

    def is_binary(self) -> bool:
        """Whether it has bytes that text has not, and does not open as JSON does."""
        if self.dropped or (start := self._start()).startswith(_JPEG_START):
            return True
        is_odd = 0 in start or (not start.isascii() and _CONTROL.search(start) is not None)
        return is_odd and not self.ascii().startswith(("{", "["))

    def is_json(self) -> bool:
        """Whether it looks like JSON. Clients' content types cannot be trusted for that."""
        is_meant = _is_json_type(self.media_type) or self.ascii().startswith("{")
        return is_meant and not self.is_binary()

    def take(self) -> bytes:
        data, self.pieces = b"".join(self.pieces), []
        return data


async def _read(
    request: Request, limit: int, setting: str, patience: float, take: Callable[[bytes], object]
) -> None:
    def check(size: int) -> None:
        if size > limit:
            raise TooLargeError(f"the request body is larger than {setting}, {limit:,} bytes")

    ticket, declared = ticket_of(request), int(request.headers.get("content-length", 0))
    check(declared)
    ticket.take_body(declared, keep=False)  # counted as it comes, or mere promises could fill us
    size, more = 0, True
    try:
        with timed("upload"):
            while more:
                milestone = size + PROGRESS_BYTES
                async with asyncio.timeout(patience):
                    while more and size < milestone:
                        message = await request.receive()
                        if message["type"] != "http.request":
                            raise ClientDisconnect
                        chunk, more = message.get("body", b""), message.get("more_body", False)
                        size += len(chunk)
                        check(size)
                        ticket.take_body(len(chunk))
                        if chunk:
                            take(chunk)
    except TimeoutError:
        raise StalledError(
            f"the upload stalled after {size:,} bytes; stall_timeout is {patience:g} seconds"
        ) from None


async def read_parts(
    request: Request,
    limits: BodyLimits,
    check: Callable[[BodyPart], None],
    may_be_json: bool = False,
) -> list[BodyPart]:
    """The parts of a multipart body. Any other body is one part. `check` sees each as it grows."""
    header = request.headers.get("content-type", "")
    whole = BodyPart(media_type=header.lower())
    is_form = whole.media_type.startswith("multipart/form-data")
    options = parse_options_header(header)[1] if is_form else {}
    if not options.get(b"boundary"):
        limit = limits.file_size, "max_file_size"
        if may_be_json and _is_json_type(whole.media_type):
            limit = max(limit, (limits.json_size, "max_json_size"))
        limit = min(limit, (limits.request_size, "max_request_size"))

        def add(chunk: bytes) -> None:
            whole.pieces.append(chunk)
            whole.size += len(chunk)
            check(whole)

        await _read(request, *limit, limits.stall_timeout, add)
        return [whole]
    try:
        form = _MultipartReader(options[b"boundary"], limits, check)
        limit = limits.request_size, "max_request_size"
        await _read(request, *limit, limits.stall_timeout, form.parser.write)
    except FormParserError as error:
        raise InvalidArgumentError(f"the multipart body is malformed: {error}") from None
    if not form.ended:
        raise InvalidArgumentError("the multipart body ends before its closing boundary")
    return form.parts


class _MultipartReader:
    """Reads multipart bodies. Starlette would spool files to disk, and decode unnamed ones."""

    def __init__(
        self, boundary: bytes, limits: BodyLimits, check: Callable[[BodyPart], None]
    ) -> None:
        self.parts: list[BodyPart] = []
        self.ended = False
        self._limits, self._check = limits, check
        self._header = bytearray()
        self._value = bytearray()
        self.parser = MultipartParser(
            boundary,
            {
                "on_part_begin": self._begin,
                "on_header_field": lambda data, start, end: self._header.extend(data[start:end]),
                "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                "on_header_end": self._end_header,
                "on_part_data": self._add,
                "on_end": self._end,
            },
        )

    def _begin(self) -> None:
        self.parts.append(BodyPart(""))
        self._limits.check_items(len(self.parts) - _SPARE_PARTS)

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            options = parse_options_header(bytes(self._value))[1]
            texts = {key: value.decode(errors="replace") for key, value in options.items()}
            self.parts[-1].field, self.parts[-1].name = (
                texts.get(b"name", ""),
                texts.get(b"filename"),
            )
        elif self._header.lower() == b"content-type":
            self.parts[-1].media_type = self._value.decode("latin-1").lower()
        self._header.clear()
        self._value.clear()

    def _add(self, data: bytes, start: int, end: int) -> None:
        part = self.parts[-1]
        part.size += end - start
        part.pieces.append(data[start:end])
        self._check(part)
        if part.size > self._limits.file_size and not part.holds_images:
            part.pieces.clear()
            part.dropped = True

    def _end(self) -> None:
        self.ended = True
