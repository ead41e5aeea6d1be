"""What each part of a multipart body is: an image, a field that acts, or one that is ignored."""

import re
from collections.abc import Collection

from warmpix.errors import InvalidArgumentError
from warmpix.service.bodies.parts import BodyPart
from warmpix.sources import inline

_NETPBM = re.compile(r"P[1-6]\s+(#|[0-9]+\s+[0-9])")  # images that may be all text
_IMAGE_SUFFIX = re.compile(r"\.(jpe?g|png|gif|webp|bmp|tiff?|p[bgpn]m|avif|hei[cf])$", re.I)


def _holds_pixels(part: BodyPart) -> bool:
    return part.is_binary() or _NETPBM.match(part.ascii()) is not None


def is_inline(part: BodyPart) -> bool:
    """Whether it is to be read as base64, or as a data URL, if it is an image."""
    return part.field in ("images", "images[]") and not _holds_pixels(part)


def _is_file(part: BodyPart) -> bool:
    """Whether a part is a file, which need not have a filename (RFC 7578, 4.2)."""
    if part.name is not None or part.media_type.startswith(("image/", "application/octet-stream")):
        return True
    if is_inline(part):
        start = part.ascii()
        return inline.is_data_url(start) or inline.looks_like_base64(start.encode())
    return _holds_pixels(part)


def _is_unfilled(part: BodyPart) -> bool:
    """Whether this is what a browser sends for an <input type=file> with nothing chosen."""
    return part.name == "" and not part.size


def _is_list(part: BodyPart) -> bool:
    return part.ascii().startswith("[") and not part.is_binary()


def _is_value(part: BodyPart) -> bool:
    """Whether a part with a field's name is its value, which may come as a Blob or a file."""
    if part.field == "images":
        return _is_list(part)
    called_image = part.media_type.startswith("image/") or _IMAGE_SUFFIX.search(part.name or "")
    return part.is_json() or not (called_image or _holds_pixels(part))


def _describes_files(part: BodyPart) -> bool:
    """Whether a field that names images of its own is only a note about the files beside it."""
    if part.field == "keys":
        return not (_is_list(part) and "null" in part.ascii(part.size))
    return part.field in ("paths", "images")


def _series_of(part: BodyPart) -> str:
    """A field's name without its numbers, so `image1` and `image2` are of one series."""
    return re.sub(r"[0-9]+", "0", str(part.field))


class Form:
    """Sorts parts into files and the fields in `names`. Remove from `fields` each one that acts."""

    def __init__(self, parts: list[BodyPart], names: Collection[str]) -> None:
        values = [part for part in parts if part.field in names and _is_value(part)]
        known = set(values)
        self._unknown = [part for part in parts if part not in known]
        self._notes: list[BodyPart] = []
        self.fields: dict[str, BodyPart] = {}
        has_files = bool(values and self.files())
        for part in values:
            if has_files and _describes_files(part):
                self._notes.append(part)
            elif part.field in self.fields:
                raise InvalidArgumentError(f"the form has the field {part.field!r} twice")
            elif part.size:
                self.fields[str(part.field)] = part

    def files(self) -> list[BodyPart]:
        """The parts that are plainly meant as images."""
        return [part for part in self._unknown if _is_file(part) and not _is_unfilled(part)]

    def rows(self) -> list[BodyPart]:
        """The parts that each get a result, however damaged they are."""
        parts = self._unknown
        if all(part.name is None for part in parts):  # so nothing tells a note from a bad image
            return parts
        nameless = [part for part in parts if part.name is None and _is_file(part)]
        if nameless or any(part.name for part in parts):
            parts = [part for part in parts if not _is_unfilled(part)]
        series = set(map(_series_of, nameless))
        return [part for part in parts if part.name is not None or _series_of(part) in series]

    def likeliest(self) -> list[BodyPart]:
        """For a route that takes one image: the parts with the best claim to be it."""
        files = self.files()
        return [part for part in files if part.name is not None] or files or self.rows()

    def ignored(self, images: list[BodyPart]) -> list[str]:
        """The names of what is left over beside `images`."""
        used = set(images)
        left = [*self.fields.values(), *self._notes, *self._unknown]
        return [str(part.field) for part in left if part not in used]
