"""What each part of a multipart body is: an image, a field that acts, or one that is ignored."""

import re
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import quote

from fastapi import Request

from warmpix.errors import InvalidArgumentError
from warmpix.service.observing import MORE_HEADERS
from warmpix.service.uploads import Upload

_FILE_TYPES = ("image/", "application/octet-stream")
_MOST_NAMED, _LONGEST_NAME = 32, 64  # proxies refuse long headers


class Form(NamedTuple):
    files: list[Upload]
    fields: dict[str, Upload]
    others: list[Upload]  # text that means nothing to the route


def _is_file(part: Upload) -> bool:
    """A file need not have a filename (RFC 7578, 4.2)."""
    return part.name is not None or part.media_type.startswith(_FILE_TYPES) or part.is_binary()


def _series_of(part: Upload) -> str:
    """`image1` and `image2` are of one series, as are `files[0]` and `files[1]`."""
    return re.sub(r"[0-9]+", "0", str(part.field))


def _is_value(part: Upload) -> bool:
    """JSON may come as a Blob or a file."""
    return not part.is_binary() if part.name is None else part.is_json()


def sort_parts(parts: list[Upload], names: Collection[str]) -> Form:
    """`names` are the fields that the route takes. A blank one counts as not given."""
    fields: dict[str, Upload] = {}
    rest = []
    for part in parts:
        if part.field not in names or not _is_value(part):
            rest.append(part)
        elif part.field in fields:
            raise InvalidArgumentError(f"the form has the field {part.field!r} twice")
        elif part.size:
            fields[str(part.field)] = part
    # Whatever is of one series with a file keeps its row, however damaged it is.
    series = {_series_of(part) for part in rest if _is_file(part)}
    files = [part for part in rest if _series_of(part) in series]
    return Form(files, fields, [part for part in rest if _series_of(part) not in series])


def report_ignored(request: Request, parts: list[Upload]) -> None:
    """Names their fields in the answer, also if that is an error."""
    names = list(dict.fromkeys(quote(str(part.field)[:_LONGEST_NAME], safe="") for part in parts))
    if names:
        shown = names[:_MOST_NAMED] + ["..."] * (len(names) > _MOST_NAMED)
        request.scope[MORE_HEADERS] = [(b"x-ignored-fields", ",".join(shown).encode())]
