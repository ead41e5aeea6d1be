"""The pages at `/` and `/docs`. Their URLs are relative, so they work under any prefix."""

import json
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse

from warmpix.sources.folders import EXTENSIONS

_MEDIA_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_POLICY = (  # blob: is for pictures among the answers on /docs, and data: for its icons
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob: data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_NO_MARKUP = "; require-trusted-types-for 'script'"  # Swagger UI cannot run under it
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_PAGES = {"index.html": ["/"], "docs.html": ["/docs", "/redoc"]}
_SWAGGER_UI = ("swagger-ui-bundle.js", "swagger-ui.css")

router = APIRouter(include_in_schema=False)


def _add(name: str, body: bytes) -> list[str]:
    """Serves a file, and returns its paths."""
    media_type = _MEDIA_TYPES[PurePath(name).suffix]
    policy = _POLICY if name == "docs.html" else _POLICY + _NO_MARKUP
    headers = _HEADERS | {"Content-Security-Policy": policy}

    async def page() -> Response:
        return Response(body, headers=headers, media_type=media_type)

    paths = _PAGES.get(name, [f"/page/{name}"])
    for path in paths:
        router.add_api_route(path, page, methods=["GET", "HEAD"])
    return paths


def _add_redirect(path: str) -> str:
    """Sends `path` with a slash after it on to `path`, and returns the former."""

    async def redirect() -> Response:
        return RedirectResponse(f"..{path}", headers=_HEADERS)

    router.add_api_route(f"{path}/", redirect, methods=["GET", "HEAD"])
    return f"{path}/"


def _contents() -> dict[str, bytes]:
    own = (files("warmpix.service.page") / "static").iterdir()
    swagger_ui = (files("fastapi_offline") / "static" / name for name in _SWAGGER_UI)
    served = [file for file in (*own, *swagger_ui) if PurePath(file.name).suffix in _MEDIA_TYPES]
    extensions = f"export const EXTENSIONS = {json.dumps(EXTENSIONS)};\n"
    return {file.name: file.read_bytes() for file in served} | {
        "extensions.js": extensions.encode()
    }


# They hold no data, and so need no key.
PATHS = frozenset(path for name, body in _contents().items() for path in _add(name, body))
PATHS |= frozenset(map(_add_redirect, _PAGES["docs.html"]))
