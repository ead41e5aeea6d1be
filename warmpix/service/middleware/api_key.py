"""Bearer authentication."""

import hashlib
import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from warmpix.errors import UnauthorizedError
from warmpix.service.middleware.scope import route_path
from warmpix.service.problems import Problem


class RequireKey:
    """Refuses a request before its body is read."""

    def __init__(self, app: ASGIApp, key: str, open_paths: frozenset[str]) -> None:
        self._app, self._open_paths = app, open_paths
        self._digest = hashlib.sha256(key.encode()).digest()  # of one length, whatever the key's

    def _admits(self, scope: Scope) -> bool:
        given: bytes = dict(scope["headers"]).get(b"authorization", b"")
        scheme, _, token = given.partition(b" ")
        digest = hashlib.sha256(token.strip()).digest()
        return hmac.compare_digest(digest, self._digest) and scheme.lower() == b"bearer"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or route_path(scope) in self._open_paths or self._admits(scope):
            await self._app(scope, receive, send)
            return
        error = UnauthorizedError(
            "send the server's WARMPIX_API_KEY as 'Authorization: Bearer KEY'"
        )
        await Problem.of(error).send(scope, receive, send)
