"""What the server, the middleware and the routes learn from a request's scope."""

from starlette.types import Scope

CANCELS_ON_LEAVING = "warmpix.cancels"  # its server cancels it when the client leaves


def route_path(scope: Scope) -> str:
    """The path without the prefix that the application is mounted under."""
    path: str = scope["path"]
    return path.removeprefix(scope.get("root_path", "")) or "/"
