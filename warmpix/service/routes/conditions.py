"""Conditional requests, by RFC 9110, section 13."""

from fastapi import Request

from warmpix.errors import PreconditionFailedError
from warmpix.service.bodies.parameters import Viewing

_PLAIN_JPEG = Viewing.model_validate({"format": "jpeg"}).jpeg


def etag_of(key: str, query: Viewing) -> str:
    view = f".{query.resize}.{query.crop}.{query.filter}" if query.spec else ""
    if query.fit:
        view += f".fit{query.fit}"
    if query.jpeg not in (None, _PLAIN_JPEG):
        view += f".q{query.quality}.{query.subsampling}"
    return f'"{key}.{query.format}{view}"'.replace(",", "x")


def _tags(request: Request, header: str) -> list[str]:
    return [tag.strip() for line in request.headers.getlist(header) for tag in line.split(",")]


def has_current_copy(request: Request, etag: str) -> bool:
    return any(tag.removeprefix("W/") in (etag, "*") for tag in _tags(request, "if-none-match"))


def fails_if_match(request: Request, *starts: str) -> bool:
    """Whether If-Match names only tags that begin with none of `starts`. Weak ones never match."""
    tags = _tags(request, "if-match")
    return bool(tags) and not any(tag == "*" or tag.startswith(starts) for tag in tags)


async def refuse_if_match(request: Request) -> None:
    """Refuses any If-Match but *, on a route whose answers have no ETag."""
    if fails_if_match(request):
        raise PreconditionFailedError("this route has no ETag, so If-Match can only be *")
