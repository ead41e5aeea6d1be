"""Conditional requests, by RFC 9110, section 13."""

import functools
import json

from blake3 import blake3
from fastapi import Request

from warmpix.errors import PreconditionFailedError
from warmpix.frontends.transform import Transform
from warmpix.service.bodies.parameters import Viewing

_PLAIN_JPEG = Viewing.model_validate({"format": "jpeg"}).jpeg


@functools.lru_cache(1024)
def _digest_of(spec: Transform) -> str:
    return blake3(json.dumps(spec.to_dict(), sort_keys=True).encode()).hexdigest(12)


def is_repeatable(spec: Transform | None) -> bool:
    """Whether a transform has no steps, which may draw anew for each request."""
    return spec is None or not (spec.augment or spec.erase)


def etag_of(key: str, query: Viewing, spec: Transform | None) -> str:
    """The ETag of an image under `spec`, which is the query's and repeatable."""
    if spec is None:
        view = ""
    elif query.model_fields_set.isdisjoint(("fit", "preset", "transform")):
        view = f".{query.resize}.{query.crop}.{query.filter}"
    else:  # a preset's name may come to mean another
        view = f".{_digest_of(spec)}"
    if query.jpeg not in (None, _PLAIN_JPEG):
        view += f".q{query.quality}.{query.subsampling}"
    return f'"{key}.{query.format}{view}"'.replace(",", "x")


def _tags(request: Request, header: str) -> list[str]:
    return [tag.strip() for line in request.headers.getlist(header) for tag in line.split(",")]


def has_current_copy(request: Request, etag: str) -> bool:
    return any(tag.removeprefix("W/") in (etag, "*") for tag in _tags(request, "if-none-match"))


def is_unchanged(request: Request, etag: str | None) -> bool:
    """Whether to answer 304. Raises if If-Match fails. None stands for an answer with no ETag."""
    if fails_if_match(request, *filter(None, [etag])):
        raise PreconditionFailedError("If-Match names no current ETag of this image")
    return has_current_copy(request, etag or "*")


def is_conditional(request: Request) -> bool:
    return not {b"if-match", b"if-none-match"}.isdisjoint(dict(request.scope["headers"]))


def fails_if_match(request: Request, *starts: str) -> bool:
    """Whether If-Match names only tags that begin with none of `starts`. Weak ones never match."""
    tags = _tags(request, "if-match")
    return bool(tags) and not any(tag == "*" or tag.startswith(starts) for tag in tags)


async def refuse_if_match(request: Request) -> None:
    """Refuses any If-Match but *, on a route whose answers have no ETag."""
    if fails_if_match(request):
        raise PreconditionFailedError("this route has no ETag, so If-Match can only be *")
