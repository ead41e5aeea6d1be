"""The page at `/`. Its URLs are relative, so it works under any prefix."""

from pathlib import Path

from fastapi import APIRouter, Response

_FILES = {
    "/": ("index.html", "text/html"),
    "/page/app.js": ("app.js", "text/javascript"),
    "/page/style.css": ("style.css", "text/css"),
    "/page/icon.svg": ("icon.svg", "image/svg+xml"),
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}

PATHS = frozenset(_FILES)  # they hold no data, and so need no key
router = APIRouter(include_in_schema=False)


def _add(path: str, name: str, media_type: str) -> None:
    body = (Path(__file__).parent / "static" / name).read_bytes()

    @router.api_route(path, methods=["GET", "HEAD"])
    async def page() -> Response:
        return Response(body, headers=_HEADERS, media_type=media_type)


for _path, _file in _FILES.items():
    _add(_path, *_file)
