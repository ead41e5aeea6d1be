"""Bearer authentication."""

import hashlib
import hmac

from starlette.types import Scope

from warmpix.errors import ReadOnlyError, UnauthorizedError
from warmpix.settings import ServiceSettings

_READING = frozenset({"GET", "HEAD", "POST"})  # so no route may remove, pin or clear by these


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()  # of one length, whatever the key's


class RequireKey:
    """An access check that refuses requests without a key, and changes with the read key."""

    def __init__(self, settings: ServiceSettings) -> None:
        self._full, self._reading = (
            _digest(key.get_secret_value().encode()) if key else b""
            for key in (settings.api_key, settings.read_key)
        )

    def __call__(self, scope: Scope) -> None:
        given: bytes = dict(scope["headers"]).get(b"authorization", b"")
        scheme, _, token = given.partition(b" ")
        digest = _digest(token.strip())
        is_full = hmac.compare_digest(digest, self._full)
        is_known = is_full | hmac.compare_digest(digest, self._reading)
        if not is_known or scheme.lower() != b"bearer":
            raise UnauthorizedError(
                "send the server's WARMPIX_API_KEY or WARMPIX_READ_KEY as "
                "'Authorization: Bearer KEY'"
            )
        if not (is_full or scope["method"] in _READING):
            raise ReadOnlyError(
                "this is the server's WARMPIX_READ_KEY, which cannot remove, pin, unpin or clear; "
                "that needs its WARMPIX_API_KEY"
            )
